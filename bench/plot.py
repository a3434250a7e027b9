"""Draws docs/speed.png from the tables of docs/performance.md, so that each figure is written once."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parent.parent / "docs"
PANELS = (
    "Two ranks, shared memory",
    "All-reduce on 2 cores",
    "Two ranks, loopback TCP",
    "Threads, all-reduce",
    "Four threads, other operations",
    "Processes, a kernel between calls",
)


def table_under(heading: str, page: str) -> list[list[str]]:
    section = page.split(f"### {heading}\n")[1].split("\n#")[0]
    rows = [line for line in section.splitlines() if line.startswith("|") and "---" not in line]
    return [[cell.strip() for cell in row.strip("|").split("|")] for row in rows]


def main() -> None:
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    figure = Figure(figsize=(14, 7.5), layout="constrained")
    for index, heading in enumerate(PANELS):
        axes = figure.add_subplot(2, 3, index + 1)
        header, *rows = table_under(heading, page)
        for name, *cells in rows:
            ratios = [float(ratio) for ratio in re.findall(r"\(([\d.]+)×\)", " ".join(cells))]
            axes.plot(header[1 : len(ratios) + 1], ratios, marker="o", label=name)
        axes.axhline(1, color="black", linewidth=1)
        axes.set_ylim(bottom=0)
        axes.set(title=f"{'Host' if index < 3 else 'GPU'}. {heading}", ylabel="speed ÷ the best peer's")
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    figure.savefig(DOCS / "speed.png", dpi=80)


if __name__ == "__main__":
    main()
