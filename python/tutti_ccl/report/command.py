"""The command line."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from . import inputs, traces
from .comparison import Line, as_csv, has_wrong_values, line_up, mean_speedup, size_text, speedups
from .model import COLLECTIVES, BadInput, Results

MAX_INPUTS = 8


def _arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tutti-report",
        description="Plots and compares results of Tutti's perf programs, nccl-tests and rccl-tests. "
        "Given a job's traces instead, it shows a timeline and who waited for whom.",
        epilog="The exit status is 1 for a regression or wrong values, and 2 for bad input.",
    )
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        type=Path,
        metavar="INPUT",
        help="a log, JSON, CSV or a folder of them; first, the baseline",
    )
    add("-o", "--output", type=Path, default=Path("report.html"), help="the page [report.html]")
    add("--csv", type=Path, help="also write the comparison as CSV")
    add("--max-slowdown", type=float, metavar="PERCENT", help="fail if any time is this much above the baseline's")
    add("--collective", choices=COLLECTIVES, metavar="NAME", help="for old logs that do not name theirs")
    add("--partial", action="store_true", help="take the whole rows of a truncated log")
    arguments = parser.parse_args(words)
    arguments.has_traces = any(map(traces.is_trace, traces.files_of(arguments.inputs)))
    if arguments.has_traces and (arguments.csv or arguments.max_slowdown is not None):
        parser.error("--csv and --max-slowdown are for results, not for traces")
    if len(arguments.inputs) > MAX_INPUTS and not arguments.has_traces:
        parser.error(f"at most {MAX_INPUTS} inputs can be compared. Put the files that belong together in a folder")
    if arguments.max_slowdown is not None and not (arguments.max_slowdown >= 0 and len(arguments.inputs) > 1):
        parser.error("--max-slowdown takes a percentage of 0 or more, and needs a baseline and another input")
    taken = {path.resolve() for path in arguments.inputs}
    for path in filter(None, (arguments.output, arguments.csv)):
        if path.resolve() in taken or path.resolve().parent in taken:
            parser.error(f"writing {path} would overwrite or add to an input, or the other output")
        taken.add(path.resolve())
    return arguments


def _regressions(name: str, lines: list[Line], index: int, percent: float, notes: list[str]) -> list[str]:
    compared = speedups(lines, index)
    missing = [line for line in lines if line.points[0] and not line.points[index]]
    above = [(value, line) for value, line in compared if 1 / value > 1 + percent / 100 + 1e-9]
    slow = [(value, line) for value, line in above if not line.is_noise(index)]
    if noisy := len(above) - len(slow):
        notes.append(f"{noisy} of the times in {name} are over {percent:g}% above, but within the spread of repeats.")
    found = []
    if slow:
        value, line = slow[0]
        found.append(
            f"Regression: {len(slow)} of {len(compared)} times in {name} are over {percent:g}% above the baseline's. "
            f"The worst is {100 / value - 100:.1f}% above: {line.case}, {size_text(line.size)}, {line.placement}."
        )
    if missing:
        example = f"{missing[0].case}, {size_text(missing[0].size)}"
        found.append(f"{name} lacks {len(missing)} of the baseline's measurements, such as {example}.")
    elif not compared:
        found.append(f"{name} has no time that can be compared with the baseline's.")
    return found


def _say(text: str) -> None:
    print("".join(letter if letter.isprintable() else "?" for letter in text), file=sys.stderr)


def _report(arguments: argparse.Namespace) -> int:
    sets: list[Results] = [inputs.read(path, arguments.collective, arguments.partial) for path in arguments.inputs]
    names = [path.name for path in arguments.inputs]
    if len(set(names)) < len(names) or not all(names):
        names = [str(path) for path in arguments.inputs]
    lines = line_up(sets)
    notes, failures = [], []
    for index, (name, results) in enumerate(zip(names, sets, strict=True)):
        notes += [f"{name} is partial: {note}." for note in results.notes] + results.warnings
        if has_wrong_values(results):
            failures.append(f"{name} reports wrong values.")
        if index and arguments.max_slowdown is not None:
            failures += _regressions(name, lines, index, arguments.max_slowdown, notes)
        if index and (mean := mean_speedup(lines, index)):
            _say(f"{name} is {mean:.2f} times as fast as {names[0]} (geometric mean).")
        elif index:
            notes.append(f"{name} shares no collective, rank count, type and size with {names[0]}.")

    from .page import render  # matplotlib takes a second to load, which bad input need not wait for

    arguments.output.write_text(render(names, sets, lines, failures + notes), encoding="utf-8", errors="replace")
    if arguments.csv:
        arguments.csv.write_text(as_csv(names, lines), encoding="utf-8", errors="replace", newline="")
    for text in (*notes, *failures, f"Wrote {arguments.output}."):
        _say(text)
    return 1 if failures else 0


def _report_traces(arguments: argparse.Namespace) -> int:
    notes: list[str] = []
    tracks = traces.read(traces.files_of(arguments.inputs), notes)

    from .timeline import render  # as in _report

    arguments.output.write_text(render(tracks, notes), encoding="utf-8", errors="replace")
    _say(f"Wrote {arguments.output}.")
    return 0


def main(words: Sequence[str] | None = None) -> int:
    try:
        arguments = _arguments(words)
        return _report_traces(arguments) if arguments.has_traces else _report(arguments)
    except BadInput as error:
        _say(f"tutti-report: {error}")
    except OSError as error:
        _say(f"tutti-report: {error.filename or 'cannot write'}: {error.strerror}")
    except ModuleNotFoundError as error:
        _say(f"tutti-report: the plots need {error.name}: pip install matplotlib")
    return 2
