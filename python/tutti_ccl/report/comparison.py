"""Lines up several sets of results. The first is the baseline."""

import csv
import io
from collections import defaultdict
from dataclasses import dataclass
from statistics import geometric_mean, median

from .model import Case, Measurement, Results


@dataclass(frozen=True)
class Point:
    """Of repeated measurements: the median time and bandwidth, the most wrong elements, and the range of times."""

    microseconds: float
    bus_bandwidth: float
    wrong: int
    fastest: float
    slowest: float


@dataclass(frozen=True)
class Line:
    case: Case
    in_place: bool
    size: int
    points: tuple[Point | None, ...]  # one for each set

    def speedup(self, index: int) -> float | None:
        base, other = self.points[0], self.points[index]
        if base and other and self.size and base.microseconds and other.microseconds:
            return base.microseconds / other.microseconds
        return None

    def is_noise(self, index: int) -> bool:
        """Whether the range of a set's times overlaps the baseline's."""
        base, other = self.points[0], self.points[index]
        return bool(base and other and other.fastest <= base.slowest and base.fastest <= other.slowest)

    @property
    def placement(self) -> str:
        return "in place" if self.in_place else "out of place"


def _point(repeats: list[Measurement]) -> Point | None:
    if not repeats:
        return None
    return Point(
        median(one.microseconds for one in repeats),
        median(one.bus_bandwidth for one in repeats),
        max(one.wrong for one in repeats),
        min(one.microseconds for one in repeats),
        max(one.microseconds for one in repeats),
    )


def line_up(sets: list[Results]) -> list[Line]:
    found: defaultdict[tuple[Case, bool, int], list[list[Measurement]]] = defaultdict(lambda: [[] for _ in sets])
    for index, results in enumerate(sets):
        for one in results.measurements:
            found[one.case, one.in_place, one.size][index].append(one)
    return [Line(*key, tuple(map(_point, found[key]))) for key in sorted(found)]


def speedups(lines: list[Line], index: int) -> list[tuple[float, Line]]:
    """The worst first."""
    return sorted(((value, line) for line in lines if (value := line.speedup(index))), key=lambda pair: pair[0])


def mean_speedup(lines: list[Line], index: int) -> float | None:
    values = [value for value, _ in speedups(lines, index)]
    return geometric_mean(values) if values else None


def has_wrong_values(results: Results) -> bool:
    return results.failed_checks > 0 or any(one.wrong for one in results.measurements)


def size_text(size: float) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size >= 1 << shift and size % (1 << shift - 2) == 0:
            return f"{size / (1 << shift):g} {unit}"
    return f"{size:,.0f} B"


def _as_text(cell: str) -> str:
    """Keeps a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if cell.lstrip()[:1] in tuple("=+-@") or cell[:1] in tuple("\t\r\n") else cell


def as_csv(names: list[str], lines: list[Line]) -> str:
    out = io.StringIO()
    writer = csv.writer(out)
    titles = "input collective ranks type op root in_place bytes time_us busbw_gb_s wrong speedup report_format"
    writer.writerow(titles.split())
    for line in lines:
        case = line.case
        for index, point in enumerate(line.points):
            if point:
                what = (names[index], case.collective, case.ranks, case.type, case.op, case.root, int(line.in_place))
                figures = (line.size, point.microseconds, point.bus_bandwidth, point.wrong, line.speedup(index), 1)
                writer.writerow([_as_text(cell) if isinstance(cell, str) else cell for cell in (*what, *figures)])
    return out.getvalue()
