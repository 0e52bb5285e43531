"""Draws a computer's action on the screen that it was taken on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from batchenv.pictures.text import font_for
from batchenv.system.extras import require

_RED, _WHITE = (230, 30, 50), (255, 255, 255)
_MAX_CHARACTERS = 60


def describe(action: Mapping[str, Any]) -> str:
    """In a few words. ``action`` is as a recording keeps it."""
    if action["type"] == "several":
        words = [", ".join(map(describe, action["actions"]))]
    elif action["type"] == "click":
        count = "triple " if action["triple"] else "double " if action["double"] else ""
        words = [action["keys"], count + action["button"].replace("left", ""), "click"]
    elif action["type"] == "scroll":
        words = [action["keys"], f"scroll {action['dx']}, {action['dy']}"]
    else:
        given = [repr(action[key]) for key in ("text", "answer") if action.get(key) is not None]
        words = [action["type"], *given, action.get("keys", "")]
    return " ".join(" ".join(words).split())[:_MAX_CHARACTERS]


def mark(picture: np.ndarray, action: Mapping[str, Any]) -> np.ndarray:
    """A copy, with a ring where it points, a line along a drag, and its name at the bottom."""
    image = require("PIL.Image", "marking an action").fromarray(picture)
    pen = require("PIL.ImageDraw", "marking an action").Draw(image)
    size = max(min(picture.shape[:2]) // 30, 7)
    ringed = []
    for part in action.get("actions", [action]):
        points = [] if part.get("x") is None else [(part["x"], part["y"])]
        if part["type"] == "drag":
            points += [*map(tuple, part["via"]), (part["to_x"], part["to_y"])]
            pen.line(points, _RED, 2)
        ringed += points[:1] + points[-1:]
    for x, y in ringed:
        pen.ellipse((x - size - 1, y - size - 1, x + size + 1, y + size + 1), None, _WHITE, 4)
        pen.ellipse((x - size, y - size, x + size, y + size), None, _RED, 2)
    label: dict[str, Any] = {
        "text": (text := describe(action)),
        "font": font_for(text, size + 4),
        "anchor": "ld",
    }
    corner = (2, image.height - 1)
    left, top, right, _ = pen.textbbox(corner, **label)
    pen.rectangle((left - 2, top - 2, right + 2, image.height), _RED)
    pen.text(corner, fill=_WHITE, **label)
    return np.asarray(image)
