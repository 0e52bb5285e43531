"""Saves the player's picture to a file."""

from __future__ import annotations

import itertools
from pathlib import Path

import numpy as np

from batchenv.system.extras import require


def save_screenshot(picture: np.ndarray) -> str:
    """Write a new PNG into the current directory, and return a notice of how that went."""
    image = require("PIL.Image", "a screenshot").fromarray(picture)
    names = (Path(f"screenshot-{number:03d}.png") for number in itertools.count())
    path = next(name for name in names if not name.exists())
    try:
        with path.open("xb") as file:
            image.save(file, "png")
    except OSError as error:  # this is not worth ending the game for
        return f"cannot write {path}: {error.strerror}"
    return f"saved {path}"
