"""Reads the JSON and CSV files of the perf programs, nccl-tests (-J) and rccl-tests (-X)."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from .model import (
    BadInput,
    Case,
    Measurement,
    Results,
    collective_named,
    library_of_version,
    number,
    whole,
    wrong_count,
)

FORMAT_VERSION = 1
_CSV_TITLES = re.compile(r"^.{0,2000}?\binplace\"? *([,;\t|]).*$", re.I | re.M)
_SPACE = re.compile(r"\s*")


def looks_like_json(text: str) -> bool:
    return bool(re.match(r'\s*(\[\s*)?(\{\s*("|$)|$)|\s*\[\s*\]', text))


def looks_like_csv(text: str) -> bool:
    return bool(_CSV_TITLES.search(text[:100000]))


def _check_version(fields: dict[str, Any]) -> None:
    if (version := whole(fields.get("tutti_format", FORMAT_VERSION), "tutti_format")) > FORMAT_VERSION:
        raise BadInput(f"its format is version {version}, and this tutti-report reads up to {FORMAT_VERSION}")


def _read_record(record: dict[str, Any], results: Results) -> None:
    fields = {key.lower().strip().lstrip("#"): value for key, value in record.items()}
    _check_version(fields)
    if "groupsize" in fields or "gpus" in fields:
        ranks = whole(fields.get("groupsize", fields.get("gpus")), "the number of ranks")
    else:
        ranks = whole(fields["ranks"], "ranks") * whole(fields["gpusperrank"], "gpusperrank")
    name = collective_named(str(fields["name"] if "name" in fields else fields["collective"]))
    case = Case.of(name, ranks, str(fields["type"]), str(fields["redop"]), whole(fields.get("root", -1), "root", -1))
    size, time = whole(fields["size"], "size"), number(fields["time"], "time")
    # A spreadsheet of another locale can turn 1.234 into 1234 without a trace.
    bandwidth = number(fields["algbw"], "algbw")
    if bandwidth > 0.01 and not size / 4 <= bandwidth * time * 1000 <= size * 4:
        raise BadInput(
            f"size {size}, time {time:g} and algbw {bandwidth:g} do not agree: were the numbers reformatted?"
        )
    in_place = whole(fields["inplace"], "inplace") != 0
    bus_bandwidth = number(fields["busbw"], "busbw")
    results.measurements.append(Measurement(case, size, in_place, time, bus_bandwidth, wrong_count(fields["wrong"])))
    if "library" in fields:
        results.libraries.add(str(fields["library"]))


def _ranks_of(config: dict[str, Any]) -> int:
    """Those of the first group. Tutti lists every rank, and nccl-tests the first of each process."""
    devices = config["devices"]
    listed = next(iter(Counter(device["group"] for device in devices).values()), 0)
    per_process = whole(config.get("nthreads", 1), "nthreads", 1) * whole(config.get("ngpus", 1), "ngpus", 1)
    lists_processes = all(whole(device["rank"], "rank") % per_process == 0 for device in devices)
    return listed * per_process if lists_processes else listed


def _read_document(document: dict[str, Any], results: Results) -> None:
    _check_version(document)
    collective = collective_named(str(document.get("program") or document["args"][0]).rsplit("/", 1)[-1])
    results.libraries.add(str(document.get("library") or library_of_version(document["nccl_version"])))
    results.failed_checks += whole(document["out_of_bounds"]["count"], "out_of_bounds")
    ranks = _ranks_of(document["config"])
    for row in document["results"]:
        case = Case.of(collective, ranks, str(row["type"]), str(row["redop"]), whole(row["root"], "root", -1))
        for in_place, half in enumerate((row["out_of_place"], row["in_place"])):
            if half is not None:
                time, bandwidth = number(half["time"], "time"), number(half["bus_bw"], "bus_bw")
                results.measurements.append(
                    Measurement(
                        case, whole(row["size"], "size"), bool(in_place), time, bandwidth, wrong_count(half["nwrong"])
                    )
                )


def _json_values(text: str) -> Iterator[Any]:
    """Files are often joined, and some versions of rccl-tests write a value on each line."""
    decoder, position = json.JSONDecoder(), 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        value, position = decoder.raw_decode(text, space.end())
        yield from value if isinstance(value, list) else [value]


def read_json(text: str, results: Results) -> None:
    try:
        for value in _json_values(text):
            (_read_document if "results" in value else _read_record)(value, results)
    except json.JSONDecodeError as error:
        raise BadInput(f"line {error.lineno}: the JSON is truncated or damaged ({error.msg})") from None
    except KeyError as error:
        raise BadInput(f"this JSON is not a perf program's results: it has no {error}") from None
    except (TypeError, AttributeError, IndexError, ValueError, RecursionError):
        raise BadInput("this JSON is not a perf program's results: it has another shape") from None


def read_csv(text: str, results: Results) -> None:
    header = _CSV_TITLES.search(text)
    assert header
    reader = csv.reader(text.split("\n"), delimiter=header[1], skipinitialspace=True)
    titles: list[str] = []
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if "inplace" in (lower := [cell.lower() for cell in cells]):
                titles = lower
            elif titles and any(cells):
                # rccl-tests writes the number of nodes in each row, and no title for it.
                if len(cells) == len(titles) + 1 and "nodes" not in titles and "ranks" in titles:
                    del cells[titles.index("ranks")]
                if len(cells) < len(titles) or any(cells[len(titles) :]):
                    raise BadInput(
                        f"{len(cells)} cells under {len(titles)} titles: the file is truncated or was edited"
                    )
                _read_record(dict(zip(titles, cells, strict=False)), results)
    except KeyError as error:
        raise BadInput(f"there is no column {error}") from None
    except (BadInput, csv.Error) as error:
        raise BadInput(f"line {reader.line_num}: {error}") from None
