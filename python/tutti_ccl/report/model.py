"""What every kind of input is read into."""

import math
import re
from dataclasses import dataclass, field

REDUCING = ("all_reduce", "reduce_scatter", "reduce")
ROOTED = ("broadcast", "reduce", "gather", "scatter")
COLLECTIVES = (
    *REDUCING,
    "all_gather",
    "broadcast",
    "gather",
    "scatter",
    "alltoallv",
    "alltoall",
    "sendrecv",
    "hypercube",
)
UNKNOWN = "unknown collective"

_BY_LETTERS = {name.replace("_", ""): name for name in COLLECTIVES}
_NAME = re.compile("|".join(sorted((name.replace("_", "[_-]?") for name in COLLECTIVES), key=len, reverse=True)), re.I)
_TYPE_SYNONYMS = {"fp8_e4m3": "f8e4m3", "fp8_e5m2": "f8e5m2", "char": "int8", "int": "int32"}


class BadInput(Exception):
    """The message names the cause."""


@dataclass(frozen=True, order=True)
class Case:
    """Measurements of one case are comparable."""

    collective: str
    ranks: int  # 0 if the input does not say
    type: str
    op: str  # empty where nothing is reduced
    root: int  # -1 where there is none

    @classmethod
    def of(cls, collective: str, ranks: int, type: str, op: str, root: int) -> "Case":
        """Evens out what versions of the suites print for an operator or a root that plays no part."""
        known = collective in COLLECTIVES
        op = "" if op == "none" or (known and collective not in REDUCING) else op
        root = max(root, 0) if collective in ROOTED else -1 if known else root
        return cls(collective, ranks, _TYPE_SYNONYMS.get(type, type), op, root)

    def __str__(self) -> str:
        ranks = f"{self.ranks} rank{'s' * (self.ranks > 1)}" if self.ranks else ""
        parts = (self.collective, ranks, f"{self.type} {self.op}".strip(), f"root {self.root}" * (self.root >= 0))
        return ", ".join(part for part in parts if part)


@dataclass(frozen=True)
class Measurement:
    case: Case
    size: int
    in_place: bool
    microseconds: float
    bus_bandwidth: float
    wrong: int


@dataclass
class Results:
    """One file, or the files of one folder."""

    measurements: list[Measurement] = field(default_factory=list)
    libraries: set[str] = field(default_factory=set)
    failed_checks: int = 0
    notes: list[str] = field(default_factory=list)  # where it is cut short
    warnings: list[str] = field(default_factory=list)
    unnamed: set[tuple[Case, int]] = field(default_factory=set)  # the sizes of runs that named no collective
    ambiguous_runs: int = 0


def find_collective(text: str) -> str | None:
    match = _NAME.search(text)
    return _BY_LETTERS[re.sub("[_-]", "", match[0].lower())] if match else None


def collective_named(name: str) -> str:
    """Keeps a name that is none of the eleven, such as rccl-tests' all_reduce_bias, apart from them."""
    name = name.strip().removesuffix("_mpi").removesuffix("_perf")
    return _BY_LETTERS.get(re.sub("[_-]", "", name.lower()), name)


def library_of_version(code: int) -> str:
    major = 1000 if code < 10000 else 10000
    return f"version {code // major}.{code % major // 100}.{code % 100}"


def number(value: object, what: str) -> float:
    try:
        result = float(str(value))
    except ValueError:
        result = math.nan
    if not 0 <= result < 1e18:
        raise BadInput(f"{what} is {str(value)[:40]!r}: expected a number such as 1234.5")
    return result


def whole(value: object, what: str, least: int = 0) -> int:
    text = str(value).strip().removesuffix(".0")
    if not re.fullmatch(r"-?\d{1,18}", text) or int(text) < least:
        raise BadInput(f"{what} is {text[:40]!r}: expected a whole number such as 1024")
    return int(text)


def wrong_count(value: object) -> int:
    return 0 if value is None or value == "N/A" else int(number(value, "#wrong"))
