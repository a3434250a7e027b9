"""Draws a case. No text of the inputs enters a plot: the page has the legend."""

import io

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .comparison import Line, size_text

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#777777")


def _dress(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_locator(LogLocator(base=2, numticks=7))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: size_text(size)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axes.grid(color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)


def draw(lines: list[Line]) -> bytes:
    """Latency beside bus bandwidth, as SVG."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tutti", "font.size": 9}):
        figure = Figure(figsize=(10, 3.2))
        figure.subplots_adjust(left=0.07, right=0.97, bottom=0.1, top=0.9)
        latency, bandwidth = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
        for index in range(len(lines[0].points)):
            for in_place in (False, True):
                chosen = [(line.size, line.points[index]) for line in lines if line.in_place == in_place]
                points = [(size, point) for size, point in chosen if point and size and point.microseconds]
                for axes, values in (
                    (latency, [point.microseconds for _, point in points]),
                    (bandwidth, [point.bus_bandwidth for _, point in points]),
                ):
                    style = "x--" if in_place else "o-"
                    axes.plot([size for size, _ in points], values, style, color=COLOURS[index], markersize=3.5, lw=1.3)
                if ranges := [(size, one.fastest, one.slowest) for size, one in points if one.fastest]:
                    sizes, fastest, slowest = zip(*ranges, strict=True)
                    latency.fill_between(sizes, fastest, slowest, color=COLOURS[index], alpha=0.15, lw=0)
        latency.set_yscale("log")
        low, high = latency.get_ylim()
        latency.set_ylim(low / 1.3, high * 1.3)
        latency.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        latency.yaxis.set_minor_formatter(NullFormatter())
        bandwidth.set_ylim(bottom=0)
        _dress(latency, "Time (µs)")
        _dress(bandwidth, "Bus bandwidth (GB/s)")
        out = io.BytesIO()
        figure.savefig(out, format="svg", metadata={"Date": None, "Creator": None})
    return out.getvalue()
