"""Writes the page: one file, with no script and nothing to fetch."""

import base64
from html import escape
from itertools import groupby

from . import plots
from .comparison import Line, has_wrong_values, mean_speedup, size_text, speedups
from .model import Results

MAX_PLOTS = 100
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>TITLE</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 66em; margin: 2em auto;
       padding: 0 1em; overflow-wrap: break-word }
h2 { margin: 1.8em 0 .3em; padding-top: .8em; border-top: 1px solid #ddd; font-size: 1.2em }
img { width: 100% }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: .5em 0 }
th, td { padding: .15em .7em; text-align: right; border-bottom: 1px solid #eee }
.text { text-align: left }
.good { color: #00694d }
.bad { color: #b3261e; font-weight: 600 }
.quiet { color: #666 }
summary { cursor: pointer }
</style>
<h1>TITLE</h1>
"""


def head(title: str) -> str:
    return _HEAD.replace("TITLE", title)


def _label(names: list[str], index: int) -> str:
    return f'<span style="color: {plots.COLOURS[index]}">●</span>&nbsp;{escape(names[index])}'


def _speedup_cell(value: float | None, is_noise: bool = False) -> str:
    if value is None:
        return "<td>–"
    if is_noise:
        return f'<td class="quiet">{value:.2f}×'
    return f'<td class="{"good" if value >= 1.05 else "bad" if value <= 0.95 else ""}">{value:.2f}×'


def table(rows: list[str]) -> str:
    return '<div class="scroll"><table>\n' + "".join(f"<tr>{row}\n" for row in rows) + "</table></div>\n"


def _overview(names: list[str], sets: list[Results], lines: list[Line]) -> str:
    compares = len(sets) > 1
    rows = ['<th class="text">Input<th class="text">Library<th>Points<th>Wrong values']
    rows[0] += "<th>Compared<th>Mean speed-up<th>Worst" * compares
    for index, results in enumerate(sets):
        row = f'<td class="text">{_label(names, index)}<td class="text">{escape(", ".join(sorted(results.libraries)))}'
        row += f"<td>{sum(line.points[index] is not None for line in lines)}"
        row += '<td class="bad">found' if has_wrong_values(results) else "<td>none reported"
        if index:
            compared = speedups(lines, index)
            row += f"<td>{len(compared)}{_speedup_cell(mean_speedup(lines, index))}"
            row += _speedup_cell(compared[0][0], compared[0][1].is_noise(index)) if compared else _speedup_cell(None)
        rows.append(row + '<td colspan="3" class="quiet">baseline' * (compares and not index))
    legend = "Solid lines are out of place, and dashed ones in place."
    legend += " Repeated measurements give their median, and their range as a band."
    legend += " A speed-up is the baseline's time over the other's; the mean is geometric." * compares
    legend += " It is grey where the two ranges overlap." * compares
    return f'{table(rows)}<p class="quiet">{legend}</p>\n'


def _figures(names: list[str], lines: list[Line], present: list[int]) -> str:
    compares = present[0] == 0
    top, titles = "<th>", "<th>Size"
    for index in present:
        top += f'<th colspan="{3 if index and compares else 2}">{_label(names, index)}'
        titles += "<th>µs<th>GB/s" + "<th>Speed-up" * (index > 0 and compares)
    rows = [top, titles]
    for line in lines:
        row = f"<td>{size_text(line.size)}"
        for index in present:
            if point := line.points[index]:
                wrong = f' <span class="bad">({point.wrong} wrong)</span>' * (point.wrong > 0)
                spread = f' <span class="quiet">({point.fastest:,.2f}–{point.slowest:,.2f})</span>'
                spread *= point.fastest < point.slowest
                row += f"<td>{point.microseconds:,.2f}{spread}{wrong}<td>{point.bus_bandwidth:,.2f}"
            else:
                row += "<td>–<td>–"
            row += _speedup_cell(line.speedup(index), line.is_noise(index)) * (index > 0 and compares)
        rows.append(row)
    return table(rows)


def _section(names: list[str], lines: list[Line], plotted: bool) -> str:
    present = [index for index in range(len(names)) if any(line.points[index] for line in lines)]
    html = f"<h2>{escape(str(lines[0].case))}</h2>\n<p>"
    for index in present:
        mean = mean_speedup(lines, index) if index else None
        html += _label(names, index) + (f" ({mean:.2f}×)" if mean else "") + " &emsp;"
    if plotted and any(line.size and point and point.microseconds for line in lines for point in line.points):
        image = base64.b64encode(plots.draw(lines)).decode()
        html += f'\n<img alt="Time and bus bandwidth by size" src="data:image/svg+xml;base64,{image}">\n'
    for index, (placement, part) in enumerate(groupby(lines, key=lambda line: line.placement)):
        html += f"<details{' open' * (index == 0)}><summary>{placement.capitalize()}</summary>\n"
        html += f"{_figures(names, list(part), present)}</details>\n"
    return html


def render(names: list[str], sets: list[Results], lines: list[Line], notes: list[str]) -> str:
    cases = [list(group) for _, group in groupby(lines, key=lambda line: line.case)]
    html = head("Collective performance") + _overview(names, sets, lines)
    html += "".join(f'<p class="bad">{escape(note)}</p>\n' for note in notes)
    if len(cases) > MAX_PLOTS:
        html += f'<p class="quiet">The first {MAX_PLOTS} of the {len(cases)} cases have plots.</p>\n'
    return html + "".join(_section(names, case, index < MAX_PLOTS) for index, case in enumerate(cases)) + "</html>\n"
