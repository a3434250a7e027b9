"""tutti-report. The logs here are made up, in the layouts that the suites have had."""

import csv
import json
import os
import random
import subprocess
from collections.abc import Callable
from html.parser import HTMLParser
from pathlib import Path

import pytest
from tutti_ccl.report import inputs, main
from tutti_ccl.report.model import BadInput, Case, Measurement

LOG = """\
# Collective test starting: all_reduce_perf
# nThread 1 nGpus 2 minBytes 1024 maxBytes 1048576 step: 1024(factor) warmup iters: 1 iters: 20
#
# Using devices
#  Rank  0 Group  0 Pid    100 on     3f2a1b device  0 [0000:01:00] GPU
#  Rank  1 Group  0 Pid    100 on     3f2a1b device  1 [0000:02:00] GPU
#
#                                                              out-of-place                       in-place
#       size         count      type   redop    root     time   algbw   busbw  #wrong     time   algbw   busbw  #wrong
#        (B)    (elements)                               (us)  (GB/s)  (GB/s)             (us)  (GB/s)  (GB/s)
        1024           256     float     sum      -1    10.00    0.10    0.10       0    20.00    0.05    0.05     N/A
     1048576        262144     float     sum      -1   100.00   10.49   10.49       0   200.00    5.24    5.24       0
# Out of bounds values : 0 OK
# Avg bus bandwidth    : 3.97
#
# Collective test concluded: all_reduce_perf
"""
LOG_WITH_ERROR_COLUMN = """\
$ mpirun -np 2 ./build/all_reduce_perf -b 1K -e 1M -f 1024
# nThread 1 nGpus 1 minBytes 1024 maxBytes 1048576 step: 1024(factor) warmup iters: 5 iters: 20 validation: 1
#   Rank  0 Pid    100 on          a device  0 [0x01] GPU
#   Rank  1 Pid    101 on          a device  1 [0x02] GPU
#                                                     out-of-place                       in-place
#       size         count    type   redop     time   algbw   busbw  error     time   algbw   busbw  error
        1024           256   float     sum    10.00    0.10    0.10  2e-07    20.00    0.05    0.05  0e+00
     1048576        262144   float     sum    100.0   10.49   10.49  2e-07    200.0    5.24    5.24  2e-07
# Out of bounds values : 0 OK
"""
LOG_IN_MILLISECONDS = """\
./all_reduce_perf -g 2
#   Rank  0 on          a device  0 [0x01] GPU
#   Rank  1 on          a device  1 [0x02] GPU
#      bytes             N    type      op     time  algbw  busbw      res     time  algbw  busbw      res
        1024           256   float     sum    0.010   0.10   0.10    0e+00    0.020   0.05   0.05    0e+00
     1048576        262144   float     sum    0.100  10.49  10.49    0e+00    0.200   5.24   5.24    0e+00
 Out of bounds values : 0 OK
"""
RCCL_CSV = """\
numCycle,collective,ranks,rankspernode,gpusperrank,size,type,redop,inplace,time,algbw,busbw,#wrong
0,"AllReduce",1,2,2,1,1024,"float","sum",0,10,0.1,0.1,"0"
0,"AllReduce",1,2,2,1,1024,"float","sum",1,20,0.05,0.05,"N/A"
0,"AllReduce",1,2,2,1,1048576,"float","sum",0,100,10.49,10.49,"0"
0,"AllReduce",1,2,2,1,1048576,"float","sum",1,200,5.24,5.24,"0"
"""
CASE = Case("all_reduce", 2, "float", "sum", -1)
EXPECTED = [
    Measurement(CASE, 1024, False, 10, 0.1, 0),
    Measurement(CASE, 1024, True, 20, 0.05, 0),
    Measurement(CASE, 1048576, False, 100, 10.49, 0),
    Measurement(CASE, 1048576, True, 200, 5.24, 0),
]

Save = Callable[..., Path]


@pytest.fixture
def save(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Save:
    monkeypatch.chdir(tmp_path)

    def write(text: str, name: str = "input") -> Path:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(text.encode())
        return Path(name)

    return write


def prefixed(prefix: str, text: str) -> str:
    return "".join(prefix.format(index) + line for index, line in enumerate(text.splitlines(keepends=True)))


def interrupted(host: str, form: str = "{}:100:105 [0] NCCL INFO") -> str:
    message = form.format(host) + " 8 2 float channels\n"
    text = LOG.replace("-1    10.00", f"-1{message}{message}    10.00").replace("N/A\n", f"N/A{message}\n")
    return text.replace("0   200.00", f"0{message}NCCL version 2.18.1+cuda12.1\n   200.00")


@pytest.mark.parametrize(
    "text",
    [
        LOG,
        LOG_WITH_ERROR_COLUMN,
        LOG_IN_MILLISECONDS,
        RCCL_CSV,
        RCCL_CSV.replace('"AllReduce"', '" AllReduce "'),
        "Results\n\n" + RCCL_CSV.replace(",", ";") + ";;;\n",
        "\ufeff" + LOG.replace("\n", "\r\n"),
        prefixed("\x1b[32m", LOG),
        interrupted("3f2a1b"),
        interrupted("ip-10-0-0-1"),
        interrupted("3f2a1b", "{}:100:105 [0] INFO NET :"),
        interrupted("3f2a1b", "{}:100:105 [0] misc/wrap.cu:61 WARN"),
        interrupted("3f2a1b", "{}:100:105 NCCL CALL"),
        interrupted("3f2a1b", "[2026-01-02 03:04:05] {}:100:105 [0] init.cc:7 (open) NCCL WARN"),
        interrupted("", "INFO"),
        LOG.replace("\n#", "\n")[1:],
        LOG.replace("     1048576  ", "b:5:5 [0] NCCL INFO Connected ring 1     1048576  "),
        LOG.replace("     1048576  ", "loading...     1048576  "),
        prefixed("[Mon Mar 31 23:59:59] ", LOG).replace("Mon Mar 31 23:59:59]    ", "Tue Apr  1 00:00:01]    "),
        LOG.replace("#wrong\n", "#wrong  algo  proto  nchannels\n").replace("0\n#", "0  RING  LL  2\n#"),
        *(
            prefixed(prefix, text)
            for prefix in ("[1,0]<stdout>:", " 0: ", "[0] ", "[default0]:", "node-1: ", "2026-01-02T03:04:{}.5Z ")
            for text in (LOG, interrupted("3f2a1b"))
        ),
    ],
    ids=lambda _: "",
)
def test_saved_forms_read_alike(save: Save, text: str) -> None:
    results = inputs.read(save(text))
    assert (results.measurements, results.warnings) == (EXPECTED, [])


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (LOG.replace("     1048576  ", "# 1048576  "), "line 12 has figures"),
        (LOG.replace("Rank  1", "Rank  7"), "only 2 of the ranks up to 7"),
    ],
    ids=lambda _: "",
)
def test_doubts_are_reported(save: Save, capsys: pytest.CaptureFixture[str], text: str, warning: str) -> None:
    assert main([str(save(text))]) == 0
    assert warning in capsys.readouterr().err


def test_unnamed_runs_stay_apart(save: Save) -> None:
    text = LOG_WITH_ERROR_COLUMN.split("\n", 1)[1]
    save(text, "folder/a")
    save(text, "folder/b")
    for path in save(text * 2), Path("folder"):
        results = inputs.read(path)
        assert {one.case.collective for one in results.measurements} == {"unknown collective", "unknown collective 2"}
        assert "names no collective" in results.warnings[0]
        results = inputs.read(path, collective="all_reduce")
        assert (results.measurements, results.warnings) == (EXPECTED * 2, [])


@pytest.mark.parametrize(("listed", "ranks"), [([0], 8), ([0, 8], 16), (range(8), 8)])
def test_json_lists_processes_or_ranks(save: Save, listed: list[int], ranks: int) -> None:
    half = {"time": 10, "bus_bw": 0.1, "nwrong": 0}
    document = {
        "args": ["all_reduce_perf"],
        "nccl_version": 22803,
        "config": {"nthreads": 2, "ngpus": 4, "devices": [{"rank": rank, "group": 0} for rank in listed]},
        "results": [{"size": 8, "type": "float", "redop": "sum", "root": -1, "out_of_place": half, "in_place": half}],
        "out_of_bounds": {"count": 0},
    }
    assert {one.case.ranks for one in inputs.read(save(json.dumps(document))).measurements} == {ranks}


def test_noise_is_no_regression(save: Save, capsys: pytest.CaptureFixture[str]) -> None:
    def repeats(*times: int) -> str:
        return "".join(LOG.replace("100.00", f"{time}.00") for time in times)

    save(repeats(90, 100, 130), "before")
    assert main(["before", str(save(repeats(125, 140, 150))), "--max-slowdown", "10"]) == 0
    assert "within the spread" in capsys.readouterr().err
    assert "(90.00–130.00)" in Path("report.html").read_text()
    assert main(["before", str(save(repeats(135, 140, 150))), "--max-slowdown", "10"]) == 1


def test_several_runs_in_a_file(save: Save) -> None:
    hypercube = LOG.replace("all_reduce", "hypercube").replace("sum", "   ")
    found = inputs.read(save(LOG + "noise\n" + hypercube + LOG_WITH_ERROR_COLUMN)).measurements
    assert found[:4] == found[8:] == EXPECTED
    assert {one.case for one in found[4:8]} == {Case("hypercube", 2, "float", "", -1)}


def test_collective_of_an_old_log(save: Save) -> None:
    text = LOG_WITH_ERROR_COLUMN.split("\n", 1)[1]
    assert inputs.read(save(text, "AllReduce-8.txt")).measurements == EXPECTED
    assert inputs.read(save(text), collective="all_reduce").measurements == EXPECTED
    assert inputs.read(save(text)).measurements[0].case.collective == "unknown collective"


@pytest.mark.parametrize("flags", ["-I 1 -S 1 -A 1", "-O 0"])
def test_all_outputs_of_one_run_agree(tmp_path: Path, flags: str) -> None:
    program = Path(os.environ["BUILD"], "bin/reduce_perf")
    files = [tmp_path / name for name in ("log", "document.json", "records")]
    for records in ("csv", "json"):
        files[1].unlink(missing_ok=True)
        words = f"-g 2 -b 8 -e 64K -f 8 -n 2 -r all -Z {records} {flags}".split()
        environment = os.environ | {"TUTTI_DEVICE": "host", "NCCL_SOCKET_IFNAME": "lo"}
        files[0].write_bytes(
            subprocess.check_output([program, *words, "-J", files[1], "-X", files[2]], env=environment)
        )
        log, *others = (inputs.read(file).measurements for file in files)
        assert {one.case for one in log} == {Case("reduce", 2, "float", "sum", root) for root in (0, 1)}
        assert others[0] == others[1]
        for printed, exact in zip(log, others[0], strict=True):
            assert (printed.case, printed.size, printed.in_place) == (exact.case, exact.size, exact.in_place)
            assert printed.microseconds == pytest.approx(exact.microseconds, abs=0.0051, rel=1e-4)


def test_a_log_cut_anywhere_is_refused(save: Save) -> None:
    for length in range(LOG.index("0 OK")):
        with pytest.raises(BadInput):
            inputs.read(save(LOG[:length]))


def test_partial_takes_whole_rows(save: Save) -> None:
    results = inputs.read(save(LOG[: LOG.index("200.00")]), partial=True)
    assert results.measurements == EXPECTED[:2]
    assert "line 12" in results.notes[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("Dear all,\n", "not the log"),
        ("\x1f\0\0", "not UTF-8"),
        (LOG[: LOG.index("# Out")], "no 'Out of bounds values' line"),
        (LOG.replace("100.00", "100,00"), "line 12: time is '100,00'"),
        (LOG.replace("1048576        262144", "1,048,576 262,144"), "line 12: this looks like a row"),
        (LOG.replace(" time ", " cputime "), "-C 1"),
        ('{"results": [{"size": 8', "truncated"),
        ('{"name": "package"}', "not a perf program's"),
        ('{"results": [], "tutti_format": 2}', "version 2"),
        (RCCL_CSV[:-20], "line 5: .* truncated"),
        (RCCL_CSV.replace("100,10.49", "100000,10.49"), "do not agree"),
    ],
    ids=lambda _: "",
)
def test_bad_input_names_its_cause(save: Save, text: str, cause: str) -> None:
    with pytest.raises(BadInput, match=cause):
        inputs.read(save(text))
    assert main(["input"]) == 2
    assert not Path("report.html").exists()


def test_damage_never_crashes(save: Save) -> None:
    generator = random.Random(1)
    records = json.dumps(list(csv.DictReader(RCCL_CSV.replace(",1,2,2,", ",2,2,").splitlines())))
    assert inputs.read(save(records)).measurements == EXPECTED
    refused = 0
    for _ in range(1500):
        text = generator.choice((LOG, RCCL_CSV, records))
        start = generator.randrange(len(text))
        try:
            inputs.read(save(text[:start] + generator.choice('\n#",[{ 9-e') + text[start + generator.randrange(30) :]))
        except BadInput:
            refused += 1
    assert refused > 300


def test_gate(save: Save, capsys: pytest.CaptureFixture[str]) -> None:
    save(LOG, "before/a.log")
    save(LOG.replace("100.00", "110.00"), "after")
    assert main(["before", "after", "--max-slowdown", "10"]) == 0
    assert main(["before", "after", "--max-slowdown", "9"]) == 1
    assert "10.0% above: all_reduce, 2 ranks, float sum, 1 MiB, out of place" in capsys.readouterr().err
    save(LOG.replace("float", "half"), "after")
    assert main(["before", "after", "--max-slowdown", "10"]) == 1
    assert main([str(save(LOG.replace("0 OK", "1 FAILED")))]) == 1


def test_an_input_is_never_overwritten(save: Save) -> None:
    with pytest.raises(SystemExit):
        main([str(save(LOG)), "-o", "./input"])
    assert Path("input").read_text() == LOG


def test_text_stays_text(save: Save) -> None:
    markup = "=1+1<script>alert(1)</script>"
    save(LOG.replace("all_reduce_perf", markup) + f"# Library: {markup} (x)\n", "@<u>$x$")
    assert main(["@<u>$x$", "--csv", "out.csv"]) == 0

    tags: list[tuple[str, dict[str, str | None]]] = []
    texts: list[str] = []

    class Collector(HTMLParser):
        def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
            tags.append((tag, dict(attrs)))

        def handle_data(self, data: str) -> None:
            texts.append(data)

    Collector().feed(Path("report.html").read_text())
    assert not {"script", "u", "link"} & {tag for tag, _ in tags}
    assert [str(attributes["src"])[:5] for _, attributes in tags if "src" in attributes] == ["data:"]
    assert markup in texts
    assert list(csv.reader(Path("out.csv").read_text().splitlines()))[1][:2] == ["'@<u>$x$", f"'{markup}"]
