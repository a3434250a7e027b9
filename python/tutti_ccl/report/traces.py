"""Reads a job's traces (TUTTI_TRACE_FILE), and works out who waited for whom."""

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .inputs import MAX_BYTES
from .model import BadInput

VERSION = 1
# In these no rank can end before all have come.
MEETINGS = {"AllReduce", "AllGather", "ReduceScatter", "AlltoAll", "Barrier"}


@dataclass
class Call:
    name: str
    number: int
    peer: int | None
    start: float  # microseconds
    length: float | None = None  # None if the trace does not say when it ended


@dataclass
class Track:
    """One rank of one communicator."""

    communicator: str
    name: str
    rank: int
    size: int
    calls: list[Call] = field(default_factory=list)


@dataclass
class Wait:
    waiter: Track
    awaited: Track
    call: Call
    microseconds: float


def files_of(paths: list[Path]) -> list[Path]:
    found = [sorted(path.glob("[!.]*")) if path.is_dir() else [path] for path in paths]
    return [file for files in found for file in files if not file.is_dir()]


def is_trace(path: Path) -> bool:
    """A pipe is never taken for one, since looking would use it up."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(200)
    return head.lstrip().startswith(b"[") and b'"tutti_trace"' in head


def _time(value: Any) -> float:
    if not (math.isfinite(value) and 0 <= value < 1e18):
        raise ValueError
    return float(value)


def _track(arguments: dict[str, Any]) -> Track:
    match = re.fullmatch(r"(.*?) ?rank (\d+) of (\d+)", arguments["name"], re.DOTALL)
    if not match:
        raise ValueError
    # A trace escapes each byte of a name by itself.
    name = match[1].encode("latin-1", "replace").decode(errors="replace")
    return Track(str(arguments["job"]), name, int(match[2]), int(match[3]))


def _read_events(events: list[dict[str, Any]], notes: list[str]) -> list[Track]:
    found: list[Track] = []
    tracks: dict[object, Track] = {}
    begun: dict[object, list[Call]] = defaultdict(list)
    issued: dict[object, list[Call]] = defaultdict(list)
    for event in events:
        place, phase, name = (event["pid"], event.get("tid")), event["ph"], event.get("name")
        if name == "tutti_trace" and event["args"]["version"] != VERSION:
            raise BadInput(f"it has format {event['args']['version']}, and this program reads format {VERSION}")
        if name == "tutti_trace_cut":
            notes.append("A trace ends early, at TUTTI_TRACE_LIMIT.")
        elif name == "thread_name":
            found.append(track := _track(event["args"]))
            tracks[place] = track
        elif phase == "E":
            call = begun[place].pop()
            call.length = max(_time(event["ts"]) - call.start, 0)
        elif phase in ("B", "i", "X"):
            peer = event["args"].get("peer")
            call = Call(str(name), int(event["args"]["number"]), peer and int(peer), _time(event["ts"]))
            key = place, call.name, call.number, call.peer
            if phase == "X" and issued[key]:
                start, call = call.start, issued[key].pop(0)
                call.start, call.length = start, _time(event["dur"])
            elif phase != "X":
                tracks[place].calls.append(call)
                (begun[place] if phase == "B" else issued[key]).append(call)
    return found


def read(files: list[Path], notes: list[str]) -> list[Track]:
    tracks = []
    for file in files:
        try:
            if not is_trace(file):
                raise BadInput("it is not a trace, but another input is")
            if file.stat().st_size > MAX_BYTES:
                raise BadInput(f"it is larger than {MAX_BYTES >> 20} MiB")
            tracks += _read_events(json.loads(file.read_bytes()), notes)
        except BadInput as error:
            raise BadInput(f"{file}: {error}") from None
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise BadInput(f"{file}: the trace is damaged") from None
    return sorted(tracks, key=lambda track: (-track.size, track.communicator, track.rank))


def waits(tracks: list[Track]) -> list[Wait]:
    """Ranks end a call together, so the one whose call was shortest came last. No two clocks are compared."""
    matched: dict[object, list[tuple[float, Track, Call]]] = defaultdict(list)
    for track in tracks:
        for call in track.calls:
            pair = {"Send": (track.rank, call.peer), "Recv": (call.peer, track.rank)}.get(call.name)
            if call.length is not None and (pair or call.name in MEETINGS):
                matched[track.communicator, call.number, pair].append((call.length, track, call))
    found = []
    for parts in matched.values():
        shortest, last, call = min(parts, key=lambda part: part[0])
        if len(parts) == (last.size if call.name in MEETINGS else 2):
            found += [Wait(track, last, own, length - shortest) for length, track, own in parts if track is not last]
    return found
