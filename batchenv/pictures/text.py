"""Finds fonts, and draws a terminal's text as a picture."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import re
from typing import Any

import numpy as np

from batchenv.system.extras import require

CELL_WIDTH, CELL_HEIGHT = 6, 12
_MAX_COLUMNS, _MAX_LINES = 200, 100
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


# The fonts of most systems, with those that have the most scripts first.
_FONTS = ("DejaVuSans.ttf", "NotoSans-Regular.ttf", "Arial Unicode.ttf", "segoeui.ttf", "Arial.ttf")
_EAST_ASIAN_FONTS = (
    *("NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "DroidSansFallbackFull.ttf"),
    *("Arial Unicode.ttf", "msyh.ttc"),
)
_FIRST_EAST_ASIAN = "\u2e80"


@functools.cache
def _font(names: tuple[str, ...], size: int) -> Any:
    fonts = require("PIL.ImageFont", "drawing text")
    plots = importlib.util.find_spec("matplotlib")  # which brings DejaVu to a system that lacks it
    folders = [
        "",
        *(f"{x}/mpl-data/fonts/ttf/" for x in (plots and plots.submodule_search_locations) or ()),
    ]
    for folder, name in itertools.product(folders, names):
        with contextlib.suppress(OSError):
            return fonts.truetype(folder + name, size, layout_engine=fonts.Layout.BASIC)
    return fonts.load_default(size)


def font_for(text: str, size: int) -> Any:
    """One of the system's that is likely to have these characters, or else Pillow's own."""
    is_east_asian = max(text, default="") >= _FIRST_EAST_ASIAN
    return _font(_EAST_ASIAN_FONTS + _FONTS if is_east_asian else _FONTS, size)


@functools.lru_cache(4096)
def _glyph(character: str) -> np.ndarray:
    """Latin-1 is in Pillow's fixed-width font, so that it needs no other."""
    image, draw, fonts = (require(f"PIL.Image{x}", "drawing text") for x in ("", "Draw", "Font"))
    font = (
        fonts.load_default_imagefont()
        if ord(character) < 256
        else _font(("DejaVuSansMono.ttf",), 10)
    )
    cell = image.new("1", (CELL_WIDTH, CELL_HEIGHT))
    draw.Draw(cell).text((0, 0), character if character.isprintable() else " ", 1, font)
    return np.asarray(cell)


def draw_text(text: str) -> np.ndarray:
    """White on black, with a terminal's colour codes obeyed."""
    lines = text.strip("\n").translate(_LOOK_ALIKES).expandtabs().split("\n")[:_MAX_LINES]
    width = min(max(1, *(len(_ESCAPE.sub("", line)) for line in lines)), _MAX_COLUMNS)
    glyphs = np.zeros((len(lines), width, CELL_HEIGHT, CELL_WIDTH), bool)
    inks, papers = np.zeros((2, len(lines), width), np.uint8)
    ink, paper = _WHITE, _BLACK
    for row, line in enumerate(lines):
        column, pieces = 0, ["", "", *_ESCAPE.split(line)]
        for numbers, command, plain in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
            for number in [int(n[:4] or 0) for n in numbers.split(";")] if command == "m" else ():
                ink = _WHITE if number in (0, 39) else number % 10 if 30 <= number <= 37 else ink
                paper = (
                    _BLACK if number in (0, 49) else number % 10 if 40 <= number <= 47 else paper
                )
            letters = plain[: width - column]
            cells = row, slice(column, column + len(letters))
            if letters:
                glyphs[cells] = list(map(_glyph, letters))
            inks[cells], papers[cells] = ink, paper
            column += len(letters)
    colours = np.where(glyphs, inks[..., None, None], papers[..., None, None])
    page = colours.transpose(0, 2, 1, 3).reshape(len(lines) * CELL_HEIGHT, -1)
    return _COLOURS.take(np.pad(page, _MARGIN), 0)
