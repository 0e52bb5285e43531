"""Turns the arrays that RL code calls frames into uint8 RGB pictures."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchenv.errors import UsageError
from batchenv.extras import require

# h and w are the picture's axes, c its colour channels, and t a stack whose newest frame is last.
LAYOUTS = ("hw", "hwc", "chw", "thw", "hwt", "thwc", "tchw")
_GAP = 2
_LINE_HEIGHT = 12


class Converter:
    """Settles the layout and the range of values at the first frame, and holds the rest to them."""

    def __init__(self, name: str, layout: str | None, value_range: Sequence[float] | None) -> None:
        if layout is not None and layout not in LAYOUTS:
            raise UsageError(f"layout must be one of {LAYOUTS}; got {layout!r}")
        if value_range is not None and not (
            np.shape(value_range) == (2,) and -math.inf < value_range[0] < value_range[1] < math.inf
        ):
            raise UsageError(f"value_range must be (low, high); got {value_range!r}")
        self._name, self._layout, self._range = name, layout, value_range
        self._clips = value_range is not None

    def __call__(self, frame: Any) -> np.ndarray:
        if frame is None:
            raise UsageError(f"{self._name} is None. Make the env with render_mode='rgb_array'")
        array = np.asarray(frame.detach().cpu() if hasattr(frame, "detach") else frame)
        if array.dtype.kind not in "biuf" or not array.size:
            raise UsageError(f"{self._name} must be an array of pixels; got {frame!r:.80}")
        self._layout = layout = self._layout or guess_layout(array, self._name)
        if array.ndim != len(layout) or (
            "c" in layout and array.shape[layout.index("c")] not in (1, 3, 4)
        ):
            raise UsageError(
                f"{self._name} has shape {array.shape}, which is not the layout {layout!r}"
            )
        if "t" in layout:
            array, layout = array.take(-1, layout.index("t")), layout.replace("t", "")
        array = array[..., None] if layout == "hw" else np.moveaxis(array, layout.index("c"), -1)
        array = self._to_bytes(array[..., :3])
        return array if array.shape[2] == 3 else array.repeat(3, 2)

    def _to_bytes(self, array: np.ndarray) -> np.ndarray:
        if array.dtype == np.uint8 and not self._clips:
            return array
        least, most = float(array.min()), float(array.max())
        if self._range is None:
            is_unit = array.dtype.kind in "bf" and most <= 1.001
            self._range = (0, 255) if not is_unit else (-1, 1) if least < -0.001 else (0, 1)
        low, high = self._range
        slack = (high - low) / 1000
        if not self._clips and not low - slack <= least <= most <= high + slack:
            raise UsageError(
                f"{self._name} has values from {least:g} to {most:g}, where {low} to {high} were "
                "expected. Pass value_range=(low, high)"
            )
        scaled = (np.nan_to_num(array.astype(np.float32)) - low) * (255 / (high - low))
        return np.asarray(np.rint(scaled.clip(0, 255)), np.uint8)


def guess_layout(array: np.ndarray, name: str) -> str:
    shape = array.shape
    options: dict[str, str] = {}
    if array.ndim == 2:
        return "hw"
    if array.ndim == 3:
        if shape[2] in (1, 3, 4):
            options["hwc"] = "channels last"
        if shape[0] in (1, 3):
            options["chw"] = "channels first"
        is_opaque = (
            shape[2] == 4 and (array[..., 3] == (1 if array.dtype.kind == "f" else 255)).all()
        )
        if shape[2] not in (1, 3) and not is_opaque and shape[2] <= min(shape[:2]):
            options["hwt"] = "a stack of grey frames, last"
        if (
            shape[0] not in (1, 3)
            and shape[2] not in (1, 3)
            and not is_opaque
            and shape[0] <= min(shape[1:])
        ):
            options["thw"] = "a stack of grey frames, first"
    elif array.ndim == 4:
        if shape[3] in (1, 3, 4):
            options["thwc"] = "a stack with channels last"
        if shape[1] in (1, 3):
            options["tchw"] = "a stack with channels first"
    if not options:
        raise UsageError(
            f"{name} has shape {shape}, which is not a picture. Choose one with ob_key or "
            "info_key, or make the env with render_mode='rgb_array'"
        )
    if len(options) > 1:
        choices = ", or ".join(f"layout={key!r} for {words}" for key, words in options.items())
        raise UsageError(f"{name} has shape {shape}, which is ambiguous. Pass {choices}")
    return next(iter(options))


def enlarge(picture: np.ndarray, scale: int) -> np.ndarray:
    return picture if scale == 1 else picture.repeat(scale, 0).repeat(scale, 1)


def caption(picture: np.ndarray, parts: Sequence[str]) -> np.ndarray:
    """The picture with a strip of text under it, so that none of its pixels is covered."""
    image_module, draw_module = (
        require(f"PIL.{name}", "an overlay") for name in ("Image", "ImageDraw")
    )
    zoom = max(1, picture.shape[1] // 300)
    width = max(picture.shape[1], 84)
    lines = ["   ".join(parts)] if width >= 168 else parts
    strip = image_module.new("L", (-(-width // zoom), _LINE_HEIGHT * len(lines) + 2))
    for index, line in enumerate(lines):
        draw_module.Draw(strip).text((2, _LINE_HEIGHT * index), line, 255, _font())
    text = enlarge(np.asarray(strip), zoom)[:, :width, None].repeat(3, 2)
    return np.concatenate([pad(picture, picture.shape[0], width), text])


@functools.cache
def _font() -> Any:
    return require("PIL.ImageFont", "an overlay").load_default_imagefont()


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
