"""Reads what the perf programs, nccl-tests and rccl-tests print, as people save it."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from .model import (
    UNKNOWN,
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

_LONGEST_LINE = 2000
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Open MPI tags each piece of output, so its tags also land inside a line.
_TAG = re.compile(r"\[[^\[\]\s]{1,80}\](?:\[[^\[\]\s]{1,80}\])?<std(?:out|err)>: ?")
_DEBUG = re.compile(r":\d+:\d+ (?:\[-?\d+\] (?:\S+ ){0,4}?(?:[NR]CCL [A-Z]+|INFO|WARN)|NCCL CALL)\b")
_FIRST_DEBUG = re.compile(r"(?<=[\dA])\s*(?:INFO|WARN) .*")  # NCCL 1 named no host
_BANNER = re.compile(r"[NR]CCL version :? ?\d.*")
_HOST = re.compile(r"(?:(?<=N/A)|(?<!N/)(?!N/A))[A-Za-z][\w.\-]{0,80}$")
_TIME = re.compile(r"\[[^\[\]]{1,60}\] ?$")
_CALENDAR = re.compile(r"\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun|Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec|[AP]M)\b")

# Copying often loses the # that starts these lines.
_TITLES = re.compile(r"(?:#\s*)?\b((?:size\s+count|bytes\s+N)\s+type\s.*)")
_HALVES = re.compile(r"(?:#|^)\s*(out-of-place|in-place)\b")
_START = re.compile(r"\bnThread\s+\d+\s+nGpus")
_RANK = re.compile(r"(?:#|^)\s*Rank\s+(\d{1,9})\s+(?:Group\s+(\d+)\s+)?(?:Pid\s+\d+\s+)?on\s+(\S+)")
_PROGRAM = re.compile(r"Collective test starting: (.+)|\b(\w{1,40}_perf)(?:_mpi)?\b")
_LIBRARY = re.compile(r"(?:#|^) ?Library: (.+?) \(|nccl-library=(\d{1,9})|([NR]CCL) version :? ?([\d.]+)")
_FOOTER = re.compile(r"Out of bounds values\s*:\s*(\d{1,18})\s")
_ROW = re.compile(r"\s*\d+\s+\d+\s+(?:u?int\d*|char|half|float|double|bfloat16|fp?8\w+)(?:\s|$)")
_ROW_INSIDE = re.compile(rf"(?<!\S)(?=\d){_ROW.pattern}\s*(?:[a-z]+\s+)?(?:-?\d+\s+)?\d+\.\d")
_FIGURES = re.compile(r"(?:(?<!\S)\d+[.,]\d+\s+){2}\d+[.,]\d")
_VALUE = re.compile(r"-?\d[\d.]*(?:e[+-]?\d+)?|N/A|inf|-?nan")
_OLD_TITLES = {"bytes": "size", "N": "count", "op": "redop", "res": "error"}
_LAST_TITLES = ("#wrong", "error", "i_cv%")  # what follows these, such as the algorithm, is not read


def looks_like_log(text: str) -> bool:
    return bool(_TITLES.search(text) or _START.search(text) or "Collective test starting" in text)


def _generalized(prefix: str) -> str:
    pattern = re.sub(r"(?:\\ )+", r"\\s+", re.sub(r"\d+", r"\\d+", re.escape(prefix)))
    return _CALENDAR.sub(r"[A-Z]\\w+", pattern)


def _prefix_pattern(lines: list[str]) -> re.Pattern[str]:
    """Learns what a launcher or a logger puts before each line, from what stands before the column titles."""
    prefixes = {line[: match.start()].strip() for line in lines if (match := _TITLES.search(line))}
    patterns = {_generalized(prefix) for prefix in prefixes if prefix}
    return re.compile(rf"^\s*(?:{'|'.join(sorted(patterns, key=len, reverse=True))})" if patterns else "^")


def _without_debug(line: str, hosts: set[str]) -> str:
    """A debug message can begin in the middle of a row, with no space before its host's name."""
    match = _DEBUG.search(line)
    if not match:
        return _FIRST_DEBUG.sub("", line) if line.lstrip()[:1].isdigit() else line
    before = line[: match.start()]
    for length in range(min(len(before), 80), 0, -1):
        if before[-length:] in hosts:
            return _TIME.sub("", before[:-length])
    return _TIME.sub("", before[:-100] + _HOST.sub("", before[-100:]))


def _clean_lines(text: str) -> Iterator[tuple[int, str]]:
    lines = [_TAG.sub("", _COLOURS.sub("", line[:_LONGEST_LINE])) for line in text.split("\n")]
    prefix = _prefix_pattern(lines)
    lines = [prefix.sub("", line) for line in lines]
    hosts = {match[3] for line in lines if (match := _RANK.search(line))}
    for index, line in enumerate(lines):
        # Output that did not end its line can stand before a row.
        row = None if _ROW.match(line) or line.lstrip().startswith("#") else _ROW_INSIDE.search(line)
        for part in (line[: row.start()], line[row.start() :]) if row else (line,):
            yield index + 1, _without_debug(part, hosts)


class _Reader:
    def __init__(self, results: Results, collective: str | None, guess: str, partial: bool) -> None:
        self.results = results
        self.partial = partial
        self.default_collective = self.collective = collective
        self.guess = guess
        self.first = len(results.measurements)  # of the run that is open
        self.began = 0  # the first line of the run that is open
        self.groups: dict[int, str | None] = {}
        self.titles: list[str] = []
        self.unit = 1
        self.first_in_place = False
        self.row: list[str] = []  # upstream prints a row in pieces, and other output can come between them
        self.row_line = 0

    def cut_short(self, cause: str) -> None:
        if not self.partial:
            raise BadInput(f"{cause}. The log is truncated, or the run failed; --partial takes the rows that are whole")
        self.results.notes.append(cause)

    def end_row(self) -> None:
        if self.row:
            self.cut_short(f"the row on line {self.row_line} is cut short")
        self.row = []

    def end_run(self, finished: bool) -> None:
        self.end_row()
        if self.began and not finished:
            self.cut_short(f"the run that begins on line {self.began} has no 'Out of bounds values' line")
        if run := self.results.measurements[self.first :]:
            self.check_ranks()
            if not self.collective:
                self.check_unnamed(run)
        self.began, self.groups, self.titles, self.first_in_place = 0, {}, [], False
        self.first = len(self.results.measurements)

    def check_ranks(self) -> None:
        if self.groups and len(self.groups) <= max(self.groups):
            self.results.warnings.append(
                f"the run on line {self.began} lists only {len(self.groups)} of the ranks up to {max(self.groups)}, "
                "so its number of ranks is unknown"
            )

    def check_unnamed(self, run: list[Measurement]) -> None:
        """Runs that look alike and name no collective may be of different ones."""
        measured = {(one.case, one.size) for one in run}
        if measured & self.results.unnamed:
            self.results.ambiguous_runs += 1
            name = self.guess if self.guess != UNKNOWN else f"{UNKNOWN} {self.results.ambiguous_runs + 1}"
            self.results.measurements[self.first :] = [
                replace(one, case=replace(one.case, collective=name)) for one in run
            ]
            self.results.warnings.append(
                f"the run on line {self.began} names no collective, like an earlier one, and counts as {name}. "
                "If they are repeats, say so with --collective"
            )
        self.results.unnamed |= measured

    def ranks(self) -> int:
        """Those of the first group, or 0 if the list has gaps."""
        if len(self.groups) <= max(self.groups, default=0):
            return 0
        return next(iter(Counter(self.groups.values()).values()))

    def read_titles(self, text: str) -> None:
        words = text.split()
        if "cputime" in words:
            raise BadInput("this run (-C 1) timed the making of calls, not the collectives")
        self.titles = [_OLD_TITLES.get(word, word) for word in words]
        while self.titles and self.titles[-1] not in _LAST_TITLES:
            self.titles.pop()
        if self.titles.count("time") not in (1, 2) or self.titles.count("time") != self.titles.count("busbw"):
            raise BadInput("the column titles are cut short, or of an unknown layout")
        self.unit = 1000 if words[0] == "bytes" else 1  # the first versions printed milliseconds

    def extend_row(self, words: list[str]) -> None:
        self.row += words
        values = self.row.copy()
        if "redop" in self.titles and len(values) > 3 and _VALUE.fullmatch(values[3]):
            values.insert(3, "")
        if len(values) < len(self.titles):
            return
        halves: list[dict[str, str]] = [{}]
        for title, value in zip(self.titles, values, strict=False):
            if title == "time":
                halves.append({})
            halves[-1][title] = value
        front = halves.pop(0)
        root = whole(front.get("root", -1), "root", -1)
        case = Case.of(self.collective or self.guess, self.ranks(), front["type"], front.get("redop", ""), root)
        for index, half in enumerate(halves):
            self.results.measurements.append(
                Measurement(
                    case,
                    whole(front["size"], "size"),
                    index > 0 or self.first_in_place,
                    number(half["time"], "time") * self.unit,
                    number(half["busbw"], "busbw"),
                    wrong_count(half.get("#wrong")),
                )
            )
        self.row = []

    def read_line(self, line_number: int, line: str) -> None:
        if match := _LIBRARY.search(line):
            name = match[1] or (library_of_version(int(match[2])) if match[2] else f"{match[3]} {match[4]}")
            if "tutti perf suite" not in line:
                self.results.libraries.add(name)
            line = _BANNER.sub("", line)
        words = line.split()
        if _ROW.match(line):
            if not self.titles:
                raise BadInput("a row comes with no column titles before it. Is the start missing, or are jobs mixed?")
            self.end_row()
            self.row_line = line_number
            self.extend_row(words)
        elif self.row and words and _VALUE.fullmatch(words[0]) and all(map(_VALUE.fullmatch, words[:4])):
            self.extend_row(words)
        elif match := _FOOTER.search(line + " "):
            self.results.failed_checks += int(match[1])
            self.end_run(finished=True)
            self.collective = self.default_collective
        elif _START.search(line):
            self.end_run(finished=False)
            self.began = line_number
        elif match := _RANK.search(line):
            self.groups[int(match[1])] = match[2]
        elif match := _HALVES.search(line):
            self.first_in_place = match[1] == "in-place"
        elif match := _TITLES.search(line):
            self.began = self.began or line_number
            self.read_titles(match[1])
        elif (match := _PROGRAM.search(line)) and "concluded" not in line and (match[1] or not self.began):
            self.collective = collective_named(match[1] or match[2])
        elif self.titles and len(words) >= len(self.titles) and words[0][0].isdigit() and "." in words[-2]:
            raise BadInput("this looks like a row, but does not begin with a size, a count and a type")
        elif self.titles and _FIGURES.search(line):
            self.results.warnings.append(f"line {line_number} has figures, but was not read as a row")


def read_log(text: str, results: Results, collective: str | None, guess: str, partial: bool) -> None:
    """`collective`, or else `guess`, serves for runs that do not name theirs."""
    reader = _Reader(results, collective, guess, partial)
    for line_number, line in _clean_lines(text):
        try:
            reader.read_line(line_number, line)
        except BadInput as error:
            raise BadInput(f"line {line_number}: {error}") from None
    reader.end_run(finished=False)
