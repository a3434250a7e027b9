"""Writes the page for a job's traces: who waited for whom, and when each rank was in a call."""

from collections import defaultdict
from html import escape
from itertools import groupby

from .page import head, table
from .traces import MEETINGS, Track, Wait, waits

MAX_COMMUNICATORS, MAX_ROWS, MAX_LISTED = 50, 64, 10
LEFT, WIDTH, ROW = 80, 900, 18
COLLECTIVE, TRANSFER, UNFINISHED = "#0072b2", "#009e73", "#d55e00"


def _span(microseconds: float) -> str:
    scale, unit = (1e6, "s") if microseconds >= 1e6 else (1e3, "ms") if microseconds >= 1e3 else (1, "µs")
    return f"{microseconds / scale:.4g} {unit}"


def _row(track: Track, top: int, start: float, length: float) -> str:
    """A call within what is drawn already is left out, which bounds the page's size."""
    svg, drawn = f'<text x="0" y="{top + 12}">rank {track.rank}</text>', -1.0
    for call in sorted(track.calls, key=lambda call: call.start):
        left = (call.start - start) / length * WIDTH
        right = min(left + (call.length or 0) / length * WIDTH, WIDTH)
        if right < 0 or left > WIDTH or right < drawn + 0.5:
            continue
        left = max(left, 0)
        drawn = max(right, left + 1)
        colour = UNFINISHED if call.length is None else COLLECTIVE if call.peer is None else TRANSFER
        took = "no end on record" if call.length is None else _span(call.length)
        svg += f'<rect x="{LEFT + left:.1f}" y="{top}" width="{drawn - left:.1f}" height="{ROW - 4}" fill="{colour}">'
        svg += f"<title>{escape(call.name)} {call.number}: {took}</title></rect>"
    return svg + "\n"


def _timeline(tracks: list[Track], origin: float, start: float, end: float) -> str:
    length, bottom = max(end - start, 1), ROW * len(tracks)
    svg = f'<svg viewBox="0 0 {LEFT + WIDTH + 40} {bottom + 20}" font-size="12" role="img" aria-label="Timeline">\n'
    for mark in range(5):
        x, label = LEFT + mark * WIDTH // 4, _span(start - origin + mark * length / 4)
        svg += f'<path d="M{x} 0v{bottom}" stroke="#ddd"/>'
        svg += f'<text x="{x}" y="{bottom + 14}" text-anchor="middle">{label}</text>\n'
    return svg + "".join(_row(track, ROW * row, start, length) for row, track in enumerate(tracks)) + "</svg>\n"


def _blame(found: list[Wait]) -> tuple[str, list[int]]:
    """The table, and its ranks."""
    by_awaited: dict[int, list[Wait]] = defaultdict(list)
    for wait in found:
        by_awaited[wait.awaited.rank].append(wait)
    totals = {rank: sum(wait.microseconds for wait in caused) for rank, caused in by_awaited.items()}
    worst = sorted(totals, key=lambda rank: -totals[rank])[:MAX_LISTED]
    rows = ['<th class="text">Waited for<th>Came last in<th>Others\' time lost<th>Longest<th class="text">Who waited']
    for rank in worst:
        caused = by_awaited[rank]
        calls = {
            (wait.call.number, wait.call.name in MEETINGS or (wait.call.name, wait.waiter.rank)) for wait in caused
        }
        waiters = sorted({wait.waiter.rank for wait in caused})
        rows.append(
            f'<td class="text">rank {rank}<td>{len(calls)} call{"s" * (len(calls) != 1)}<td>{_span(totals[rank])}'
            f'<td>{_span(max(wait.microseconds for wait in caused))}<td class="text">'
            + ", ".join(map(str, waiters[:MAX_LISTED]))
            + f" and {len(waiters) - MAX_LISTED} more" * (len(waiters) > MAX_LISTED)
        )
    return table(rows), worst


def _section(tracks: list[Track]) -> str:
    first, found = tracks[0], waits(tracks)
    html = f"<h2>Communicator {escape(first.name or first.communicator)}: {len(tracks)} of {first.size} ranks</h2>\n"
    calls = [call for track in tracks for call in track.calls]
    if not calls:
        return html + "<p>It has made no call.</p>\n"
    blame, worst = _blame(found)
    html += blame if found else "<p>No call has its start and end on record for all the ranks that took part.</p>\n"
    if len(tracks) > MAX_ROWS:
        html += f'<p class="quiet">The timelines show {MAX_ROWS} ranks, those most waited for first.</p>\n'
        tracks = sorted(tracks, key=lambda track: track.rank not in worst)[:MAX_ROWS]
    start, end = min(call.start for call in calls), max(call.start + (call.length or 0) for call in calls)
    html += f"<h3>All calls</h3>\n{_timeline(tracks, start, start, end)}"
    if found:
        call = max(found, key=lambda wait: wait.microseconds).call
        margin = 2 * (call.length or 0)
        html += f"<h3>Around the longest wait: {escape(call.name)} {call.number}</h3>\n"
        html += _timeline(tracks, start, max(call.start - margin, start), min(call.start + 1.5 * margin, end))
    return html


def render(tracks: list[Track], notes: list[str]) -> str:
    communicators = [list(group) for _, group in groupby(tracks, key=lambda track: track.communicator)]
    html = head("Who waited for whom") + '<p class="quiet">'
    for colour, meaning in (COLLECTIVE, "collective"), (TRANSFER, "send or receive"), (UNFINISHED, "no end on record"):
        html += f'<span style="color: {colour}">■</span>&nbsp;{meaning} &emsp;'
    html += "<br>A rank's wait is how much longer its call took than that of the rank that came last.</p>\n"
    if len(communicators) > MAX_COMMUNICATORS:
        notes = [*notes, f"The largest {MAX_COMMUNICATORS} of the {len(communicators)} communicators are shown."]
    html += "".join(f'<p class="bad">{escape(note)}</p>\n' for note in dict.fromkeys(notes))
    return html + "".join(map(_section, communicators[:MAX_COMMUNICATORS])) + "</html>\n"
