"""Drawing, for use inside a compiled env's functions.

Frames are uint8 ``(height, width, 3)``, colours are ``(r, g, b)``, ``y`` grows downwards, and what
falls outside the frame is left out.
"""

from __future__ import annotations

import math

import numpy as np

__all__ = ["box", "disc", "fill", "line", "paste"]

Colour = tuple[int, int, int]


def paste(frame: np.ndarray, image: np.ndarray) -> None:
    """Cover the frame with an image of the same shape: the quickest way to a background."""
    if frame.shape != image.shape:
        raise ValueError("paste needs an image of the frame's shape")
    for index in range(frame.size):
        frame.flat[index] = image.flat[index]


def box(frame: np.ndarray, x: int, y: int, width: int, height: int, colour: Colour) -> None:
    """Fill whole pixels, from the top left corner ``(x, y)``."""
    for row in range(max(y, 0), min(y + height, frame.shape[0])):
        for column in range(max(x, 0), min(x + width, frame.shape[1])):
            frame[row, column, 0], frame[row, column, 1], frame[row, column, 2] = colour


def fill(frame: np.ndarray, colour: Colour) -> None:
    """Cover the frame with one colour."""
    box(frame, 0, 0, frame.shape[1], frame.shape[0], colour)


def line(
    frame: np.ndarray, x0: float, y0: float, x1: float, y1: float, width: float, colour: Colour
) -> None:
    """A smooth line with round ends."""
    dx, dy, reach = x1 - x0, y1 - y0, width / 2 + 0.5
    if not math.isfinite(dx + dy):
        return
    top, bottom = max(min(y0, y1) - reach, 0), min(max(y0, y1) + reach + 1, frame.shape[0])
    left, right = max(min(x0, x1) - reach, 0), min(max(x0, x1) + reach + 1, frame.shape[1])
    for row in range(int(min(top, frame.shape[0])), int(max(bottom, 0))):
        for column in range(int(min(left, frame.shape[1])), int(max(right, 0))):
            px, py = column + 0.5 - x0, row + 0.5 - y0
            along = min(max((px * dx + py * dy) / max(dx * dx + dy * dy, 1e-9), 0.0), 1.0)
            off_x, off_y = px - along * dx, py - along * dy
            cover = min(reach - math.sqrt(off_x * off_x + off_y * off_y), 1.0)
            if cover > 0:
                for channel in range(3):
                    under = frame[row, column, channel]
                    frame[row, column, channel] = int(
                        under * (1 - cover) + colour[channel] * cover + 0.5
                    )


def disc(frame: np.ndarray, x: float, y: float, radius: float, colour: Colour) -> None:
    """A smooth disc around ``(x, y)``."""
    line(frame, x, y, x, y, 2 * radius, colour)
