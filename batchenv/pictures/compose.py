"""Enlarges, pads, captions and tiles pictures."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from batchenv.pictures.text import CELL_WIDTH, draw_text

_GAP = 2
_CAPTION_COLUMNS = 14


def enlarge(picture: np.ndarray, scale: int) -> np.ndarray:
    return picture if scale == 1 else picture.repeat(scale, 0).repeat(scale, 1)


def caption(picture: np.ndarray, parts: Sequence[str]) -> np.ndarray:
    """The picture with a strip of text under it, so that none of its pixels is covered."""
    width = max(picture.shape[1], _CAPTION_COLUMNS * CELL_WIDTH)
    separator = "   " if width >= 2 * _CAPTION_COLUMNS * CELL_WIDTH else "\n"
    text = enlarge(draw_text(separator.join(parts)), max(1, width // 300))[:, :width]
    return np.concatenate([pad(picture, picture.shape[0], width), pad(text, len(text), width)])


def pad(picture: np.ndarray, height: int, width: int) -> np.ndarray:
    """Add black at the bottom and on the right."""
    if picture.shape[:2] == (height, width):
        return picture
    padded = np.zeros((height, width, 3), np.uint8)
    padded[: picture.shape[0], : picture.shape[1]] = picture
    return padded


def tile(pictures: Sequence[np.ndarray]) -> np.ndarray:
    """A grid, as nearly square as may be, filled row by row."""
    if len(pictures) == 1:
        return pictures[0]
    columns = math.ceil(math.sqrt(len(pictures)))
    height, width = (max(p.shape[axis] for p in pictures) + _GAP for axis in (0, 1))
    grid = np.zeros(
        (-(-len(pictures) // columns) * height - _GAP, columns * width - _GAP, 3), np.uint8
    )
    for index, picture in enumerate(pictures):
        top, left = index // columns * height, index % columns * width
        grid[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
    return grid
