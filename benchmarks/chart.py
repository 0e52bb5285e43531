"""Draws the chart of docs/performance.md from its table of twins."""

from __future__ import annotations

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
OURS, PEER = "#1f6fb4", "#a9b0b8"


def _table_of_twins() -> list[list[str]]:
    """As rows of cells, without its rule."""
    section = (DOCS / "performance.md").read_text("utf-8").partition("## Accelerated envs")[2]
    block = re.findall(r"(?:^\|.*\n)+", section, re.M)[0]
    head, _, *rows = [line[1:-1].split("|") for line in block.splitlines()]
    return [[re.sub(r"[*`]", "", cell).strip() for cell in row] for row in (head, *rows)]


def rates() -> Figure:
    head, *rows = _table_of_twins()
    figure = Figure(figsize=(11, 5.5), layout="constrained")
    for axes, (name, *cells) in zip(figure.subplots(4, 3).flat, rows, strict=False):
        shown = [(who, cell) for who, cell in zip(head[1:], cells, strict=True) if cell]
        names, labels = zip(*shown, strict=True)
        colours = [OURS if "batchenv" in who else PEER for who in names]
        bars = axes.barh(names, [float(cell.replace(",", "")) for cell in labels], color=colours)
        axes.bar_label(bars, labels, padding=3, fontsize=8)
        axes.set(title=name, xticks=[], xmargin=0.45)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.invert_yaxis()
    return figure


if __name__ == "__main__":
    rates().savefig(DOCS / "images" / "rates.png", dpi=80)
