"""Draws the charts of docs/performance.md from its own tables."""

from __future__ import annotations

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
OURS, PEER, MISSED = "#1f6fb4", "#a9b0b8", "#d9642b"


def _tables(first_heading: str) -> list[list[list[str]]]:
    """Each table that starts with that cell, as rows of cells without its rule."""
    blocks = re.findall(r"(?:^\|.*\n)+", (DOCS / "performance.md").read_text(), re.M)
    tables = [
        [[cell.strip() for cell in line[1:-1].split("|")] for line in block.splitlines()]
        for block in blocks
    ]
    return [[table[0], *table[2:]] for table in tables if table[0][0] == first_heading]


def _plain(cell: str) -> str:
    return re.sub(r"[*`]", "", cell)


def rates() -> Figure:
    head, *rows = _tables("Steps a second")[0]
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    names = [_plain(row[0]) for row in rows]
    colours = [OURS if "batchenv" in name else PEER for name in names]
    for column, axes in enumerate(figure.subplots(1, len(head) - 1, sharey=True), 1):
        cells = [row[column] for row in rows]
        bars = axes.barh(names, [float(cell.replace(",", "")) for cell in cells], color=colours)
        axes.bar_label(bars, cells, padding=3, fontsize=8)
        axes.set(title=head[column], xticks=[], xlabel="steps a second", xmargin=0.3)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.invert_yaxis()
    return figure


def targets() -> Figure:
    rows = [row for table in _tables("Ratio") for row in table[1:] if row[2]]
    shares = [float(row[1]) / float(row[2].partition(",")[0]) for row in rows]
    figure = Figure(figsize=(11, 0.22 * len(rows) + 0.8), layout="constrained")
    axes = figure.subplots()
    colours = [MISSED if "missed" in row[2] else OURS for row in rows]
    bars = axes.barh(range(len(rows)), shares, color=colours)
    axes.bar_label(bars, [row[1] for row in rows], label_type="center", color="white", fontsize=8)
    axes.set_yticks(range(len(rows)), [_plain(row[0]) for row in rows], fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set(xlabel="measured / target; orange is missed", ylim=(len(rows), -1))
    axes.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    for draw in (rates, targets):
        draw().savefig(DOCS / "images" / f"{draw.__name__}.png", dpi=80)
