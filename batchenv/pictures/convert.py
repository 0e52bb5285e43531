"""Turns the arrays that RL code calls frames into uint8 RGB pictures."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchenv.errors import UsageError
from batchenv.system.extras import require

# h and w are the picture's axes, c its colour channels, and t a stack whose newest frame is last.
LAYOUTS = ("hw", "hwc", "chw", "thw", "hwt", "thwc", "tchw")


class Converter:
    """Settles the layout and the range of values at the first frame, and holds the rest to them."""

    def __init__(
        self,
        name: str,
        layout: str | None,
        value_range: Sequence[float] | None,
        lenient: bool = False,
    ) -> None:
        if layout is not None and layout not in LAYOUTS:
            raise UsageError(f"layout must be one of {LAYOUTS}; got {layout!r}")
        if value_range is not None and not (
            np.shape(value_range) == (2,) and -math.inf < value_range[0] < value_range[1] < math.inf
        ):
            raise UsageError(f"value_range must be (low, high); got {value_range!r}")
        self._name, self._layout, self._range = name, layout, value_range
        self._is_lenient = lenient  # guess the layout, and widen the range, rather than raise
        self._clips = value_range is not None

    def __call__(self, frame: Any) -> np.ndarray:
        if frame is None:
            raise UsageError(
                f"{self._name} is None. Make the env with render_mode='rgb_array', and have its "
                "render() return the pixels"
            )
        array = np.asarray(frame.detach().cpu() if hasattr(frame, "detach") else frame)
        if array.dtype.kind not in "biuf" or not array.size:
            raise UsageError(f"{self._name} must be an array of pixels; got {frame!r:.80}")
        self._layout = layout = self._layout or guess_layout(array, self._name, self._is_lenient)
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
            if self._is_lenient and array.dtype != np.uint8 and not is_unit and most < 64:
                self._range = 0, max(most, 1)  # as bytes, it would be black
        low, high = self._range
        if self._is_lenient and not self._clips and math.isfinite(most - least):
            self._range = low, high = min(low, least), max(high, most)
        slack = (high - low) / 1000
        if not self._clips and not low - slack <= least <= most <= high + slack:
            raise UsageError(
                f"{self._name} has values from {least:g} to {most:g}, where {low} to {high} were "
                "expected. Pass value_range=(low, high)"
            )
        scaled = (np.nan_to_num(array.astype(np.float32)) - low) * (255 / (high - low))
        return np.asarray(np.rint(scaled.clip(0, 255)), np.uint8)


def guess_layout(array: np.ndarray, name: str, lenient: bool) -> str:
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
    if lenient and "hwt" in options:
        return "hwt"
    if len(options) > 1 and not lenient:
        choices = ", or ".join(f"layout={key!r} for {words}" for key, words in options.items())
        raise UsageError(f"{name} has shape {shape}, which is ambiguous. Pass {choices}")
    return next(iter(options))


def png(picture: np.ndarray) -> bytes:
    file = io.BytesIO()
    require("PIL.Image", "a PNG").fromarray(picture).save(file, "png", compress_level=1)
    return file.getvalue()
