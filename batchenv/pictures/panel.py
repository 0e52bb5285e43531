"""Draws the panel that stands beside a game."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np

from batchenv.pictures.text import font_for
from batchenv.system.extras import require

WIDTH = 256  # in points
_MARGIN, _FONT, _LINE, _GAP = 12, 13, 18, 9
_LABEL_SHARE = 0.47
_LONGEST_LINE = 600
_PAPER, _INK, _DIM, _BRIGHT = (30, 33, 39), (230, 232, 236), (140, 190, 250), (255, 210, 100)


def draw_panel(text: str, banner: str, width: int, height: int) -> np.ndarray:
    """``banner`` comes first, and stands out. A line like ``key: meaning`` is set in two columns,
    and an empty one is a gap. What does not fit is cut off."""
    lines = [(line, _BRIGHT) for line in [*banner.split("\n"), ""] if banner]
    lines += [(line, _INK) for line in text.split("\n")]
    panel = _paper(width, height).copy()
    top = round(_MARGIN * width / WIDTH)
    for line, ink in lines:
        if top < height:
            strip = _strip(line[:_LONGEST_LINE], ink, width)[: height - top]
            panel[top : top + len(strip)] = strip
            top += len(strip)
    return panel


@functools.lru_cache(8)
def _paper(width: int, height: int) -> np.ndarray:
    return np.full((height, width, 3), _PAPER, np.uint8)


@functools.lru_cache(256)  # most lines are the same in every frame
def _strip(line: str, ink: tuple[int, int, int], width: int) -> np.ndarray:
    scale = width / WIDTH
    if not line:
        return _paper(width, round(_GAP * scale))
    font = font_for(line, max(round(_FONT * scale), 1))
    margin, pitch = _MARGIN * scale, round(_LINE * scale)
    label, colon, rest = line.partition(": ")
    room = width - 2 * margin
    indent = room * _LABEL_SHARE
    if not colon or ink != _INK or font.getlength(f"{label} ") > indent:
        label, rest, indent = "", line, 0
    rows = list(_wrapped(rest, room - indent, font.getlength)) or [""]
    image = require("PIL.Image", "a panel").new("RGB", (width, pitch * len(rows)), _PAPER)
    pen = require("PIL.ImageDraw", "a panel").Draw(image)
    pen.text((margin, 0), label, _DIM, font)
    for number, row in enumerate(rows):
        pen.text((margin + indent, pitch * number), row, ink, font)
    return np.asarray(image)


def _wrapped(text: str, room: float, measure: Callable[[str], float]) -> Iterator[str]:
    """At spaces, or within a word that has a row to itself."""
    while text:
        end = len(text)
        while end > 1 and (length := measure(text[:end])) > room:
            space = text.rfind(" ", 0, end)
            end = space if space > 0 else min(int(end * room / length), end - 1) or 1
        yield text[:end]
        text = text[end:].lstrip()
