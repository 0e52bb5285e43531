"""Draws text as a picture, in Pillow's built-in fixed-width font, so that it needs no other."""

from __future__ import annotations

import contextlib
import functools
import re
from typing import Any

import numpy as np

from batchenv.system.extras import require

CELL_WIDTH, CELL_HEIGHT = 6, 12
_MOST_COLUMNS, _MOST_LINES = 200, 100
_MARGIN = 3
_ESCAPE = re.compile(r"\x1b\[([0-9;]*)([A-Za-z])")
# The eight colours of a terminal.
_COLOURS = np.array(
    [(0, 0, 0), (220, 60, 60), (60, 180, 80), (210, 180, 50)]
    + [(70, 120, 240), (200, 80, 200), (60, 190, 200), (255, 255, 255)],
    np.uint8,
)
_BLACK, _WHITE = 0, 7
_LOOK_ALIKES = str.maketrans("─━═│┃║┌┐└┘├┤┬┴┼█←→↑↓", "---|||+++++++++#<>^v")


# Those of most systems, the widest in scripts first.
_FONTS = ("DejaVuSans.ttf", "NotoSans-Regular.ttf", "Arial Unicode.ttf", "segoeui.ttf", "Arial.ttf")


@functools.cache
def font(size: int) -> Any:
    """For labels: one of the system's, or else Pillow's own."""
    fonts = require("PIL.ImageFont", "drawing text")
    for name in _FONTS:
        with contextlib.suppress(OSError):
            return fonts.truetype(name, size)
    return fonts.load_default(size)


@functools.cache
def _glyphs() -> np.ndarray:
    image, draw, fonts = (require(f"PIL.Image{x}", "drawing text") for x in ("", "Draw", "Font"))
    font, glyphs = fonts.load_default_imagefont(), []
    for code in range(256):
        cell = image.new("1", (CELL_WIDTH, CELL_HEIGHT))
        draw.Draw(cell).text((0, 0), chr(code) if chr(code).isprintable() else " ", 1, font)
        glyphs.append(np.asarray(cell))
    return np.array(glyphs, bool)


def draw_text(text: str) -> np.ndarray:
    """White on black, with a terminal's colour codes obeyed. What is not Latin-1 shows as ``?``."""
    lines = text.strip("\n").translate(_LOOK_ALIKES).expandtabs().split("\n")[:_MOST_LINES]
    width = min(max(1, *(len(_ESCAPE.sub("", line)) for line in lines)), _MOST_COLUMNS)
    codes, inks, papers = np.zeros((3, len(lines), width), np.uint8)
    ink, paper = _WHITE, _BLACK
    for row, line in enumerate(lines):
        column, pieces = 0, ["", "", *_ESCAPE.split(line)]
        for numbers, command, plain in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
            for number in [int(n[:4] or 0) for n in numbers.split(";")] if command == "m" else ():
                ink = _WHITE if number in (0, 39) else number % 10 if 30 <= number <= 37 else ink
                paper = (
                    _BLACK if number in (0, 49) else number % 10 if 40 <= number <= 47 else paper
                )
            letters = np.frombuffer(plain.encode("latin-1", "replace"), np.uint8)[: width - column]
            cells = row, slice(column, column + len(letters))
            codes[cells], inks[cells], papers[cells] = letters, ink, paper
            column += len(letters)
    colours = np.where(_glyphs()[codes], inks[..., None, None], papers[..., None, None])
    page = colours.transpose(0, 2, 1, 3).reshape(len(lines) * CELL_HEIGHT, -1)
    return _COLOURS.take(np.pad(page, _MARGIN), 0)
