"""tutti-report on traces."""

import json
from pathlib import Path

import pytest
from tutti_ccl.report import traces
from tutti_ccl.report.command import main

RELEASED = Path(__file__).parents[1] / "release/bb8707a/trace.json"


def write_job(folder, on_gpu, name="world"):
    """Rank 2 comes 20 ms late to each of 5 calls. The hosts' clocks are an hour apart."""
    folder.mkdir()
    for rank in range(3):
        place = {"pid": 7, "tid": 1}
        events = [
            {"ph": "M", "name": "tutti_trace", "pid": 7, "args": {"version": 1}},
            {"ph": "M", "name": "thread_name", **place, "args": {"name": f"{name} rank {rank} of 3", "job": "ab"}},
        ]
        for number in range(1, 6):
            end, length = 3.6e9 * rank + 50_000 * number, 100 if rank == 2 else 20_100
            call = {**place, "name": "AllReduce", "args": {"number": number}}
            if on_gpu:
                events += [{"ph": "i", "ts": 0, **call}, {"ph": "X", "ts": end - length, "dur": length, **call}]
            else:
                events += [{"ph": "B", "ts": end - length, **call}, {"ph": "E", "ts": end, **place}]
        (folder / f"{rank}.json").write_text(json.dumps(events))


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_late_rank_is_blamed(tmp_path, on_gpu):
    write_job(tmp_path / "job", on_gpu, name="<script>")
    found = traces.waits(traces.read(traces.files_of([tmp_path / "job"]), []))
    blamed = sorted((wait.waiter.rank, wait.awaited.rank, wait.microseconds) for wait in found)
    assert blamed == [(0, 2, 20_000)] * 5 + [(1, 2, 20_000)] * 5
    assert main([str(tmp_path / "job"), "-o", str(tmp_path / "page.html")]) == 0
    page = (tmp_path / "page.html").read_text()
    assert "rank 2<td>5 calls<td>200 ms<td>20 ms" in page
    assert "&lt;script&gt;" in page
    assert "<script" not in page


def test_a_released_trace_opens(tmp_path):
    assert main([str(RELEASED), "-o", str(tmp_path / "page.html")]) == 0
    assert "<title>Broadcast 2: 74" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [('"version":1', '"version":2', "format 2"), ("\n]", "", "damaged"), ('"ph":"B"', '"ph":"E"', "damaged")],
)
def test_bad_traces_are_refused(tmp_path, capsys, old, new, complaint):
    (tmp_path / "trace.json").write_text(RELEASED.read_text().replace(old, new))
    assert main([str(tmp_path / "trace.json"), "-o", str(tmp_path / "page.html")]) == 2
    assert complaint in capsys.readouterr().err
