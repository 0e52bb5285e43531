"""Wrappers that change images: each applies to every uint8 leaf of a fitting shape."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from batchenv.core.env import Env
from batchenv.errors import UsageError, whole_number
from batchenv.types import Discrete, TensorType
from batchenv.wrappers.map_ob import LeafMaps, MapOb

_Plan = tuple[tuple[int, ...], Callable[[np.ndarray], np.ndarray]]
_LUMA = (0.2125, 0.7154, 0.0721)  # Gymnasium's weights
_LONGEST_SIDE = 16384


class _MapImages(MapOb):
    def __init__(self, env: Env, plan: Callable[[Any], _Plan | None], shapes: str) -> None:
        super().__init__(env)

        def plan_leaf(leaf: TensorType) -> Any:
            planned = plan(leaf.shape) if leaf.eltype.dtype_name == "uint8" else None
            return planned and (TensorType(Discrete(256, "uint8"), planned[0]), planned[1])

        needs = f"{type(self).__name__} needs uint8 images of shape {shapes}"
        self._maps = LeafMaps(env.ob_space, "observation", plan_leaf, needs)
        self.ob_space = self._maps.space

    def map_ob(self, ob: Any) -> Any:
        return self._maps(self._maps.layout.flatten(ob))


class GrayscaleObservation(_MapImages):
    """Converts RGB images to grayscale. ``keep_dim`` keeps a channel axis of size 1."""

    def __init__(self, env: Env, keep_dim: bool = False) -> None:
        def plan(shape: tuple[int, ...]) -> _Plan | None:
            if len(shape) < 3 or shape[-1] != 3:
                return None
            return (*shape[:-1], *[1] * keep_dim), grey

        def grey(images: np.ndarray) -> np.ndarray:
            total = np.multiply(images[..., 0], _LUMA[0], dtype=np.float64)
            for channel in (1, 2):
                total += np.multiply(images[..., channel], _LUMA[channel], dtype=np.float64)
            return (total[..., None] if keep_dim else total).astype(np.uint8)  # type: ignore[no-any-return]

        super().__init__(env, plan, "(height, width, 3)")


class ResizeObservation(_MapImages):
    """Resizes images to ``shape``, as (height, width). A pixel is the mean of the area it covers.

    >>> import batchenv
    >>> ResizeObservation(batchenv.make("native/Snake-v0"), (16, 24)).ob_space
    <TensorType: D256[16,24,3]>
    """

    def __init__(self, env: Env, shape: tuple[int, int]) -> None:
        if not isinstance(shape, tuple | list) or len(shape) != 2:
            raise UsageError(f"shape must be (height, width); got {shape!r}")
        height, width = (
            whole_number("each side of shape", side, 1, _LONGEST_SIDE) for side in shape
        )

        def plan(old: tuple[int, ...]) -> _Plan | None:
            if len(old) != 2 and (len(old) != 3 or old[2] > 4):
                return None
            return (height, width, *old[2:]), _resizer(old, height, width)

        super().__init__(env, plan, "(height, width), or with up to 4 channels last")


class CropObservation(_MapImages):
    """Keeps the box of ``width`` by ``height`` pixels whose top left corner is at ``x``, ``y``."""

    def __init__(self, env: Env, x: int, y: int, width: int, height: int) -> None:
        left, top = whole_number("x", x, 0), whole_number("y", y, 0)
        right = left + whole_number("width", width, 1)
        bottom = top + whole_number("height", height, 1)

        def plan(old: tuple[int, ...]) -> _Plan | None:
            if len(old) not in (2, 3) or old[0] < bottom or old[1] < right:
                return None
            return (height, width, *old[2:]), lambda images: images[
                :, top:bottom, left:right
            ].copy()

        super().__init__(env, plan, f"at least ({bottom}, {right})")
        self._corner = {"x": left, "y": top}

    def _state_settings(self) -> dict[str, Any]:
        return self._corner


def _overlaps(old: int, new: int) -> np.ndarray:
    """How much of each new cell each old one covers, in whole numbers."""
    unit = math.gcd(old, new)
    olds = np.arange(old + 1) * (new // unit)
    news = np.arange(new + 1)[:, None] * (old // unit)
    return np.maximum(np.minimum(olds[1:], news[1:]) - np.maximum(olds[:-1], news[:-1]), 0)  # type: ignore[no-any-return]


def _resizer(old: tuple[int, ...], height: int, width: int) -> Callable[[np.ndarray], np.ndarray]:
    down, across = _overlaps(old[0], height), _overlaps(old[1], width)
    area = int(down[0].sum() * across[0].sum())
    # The sums are whole numbers that the float holds exactly, so no result depends on the order in
    # which BLAS adds, and thereby on the size of the batch.
    dtype = np.float32 if 256 * area < 2**24 else np.float64
    down = down.astype(dtype)
    across = across.T.astype(dtype)

    def resize(images: np.ndarray) -> np.ndarray:
        num = len(images)
        short = down @ images.reshape(num, old[0], -1).astype(dtype)
        planes = short.reshape(num * height, old[1], -1).transpose(0, 2, 1)
        sums = (planes.reshape(-1, old[1]) @ across).reshape(num * height, -1, width)
        means = np.rint(sums / area).transpose(0, 2, 1)
        return means.astype(np.uint8, order="C").reshape(num, height, width, *old[2:])  # type: ignore[no-any-return]

    return resize


def _moving_axis(source: int, target: int) -> Callable[[tuple[int, ...]], _Plan | None]:
    def plan(shape: tuple[int, ...]) -> _Plan | None:
        if len(shape) < 3:
            return None
        moved = np.moveaxis(np.broadcast_to(0, shape), source, target).shape
        return moved, lambda images: np.ascontiguousarray(np.moveaxis(images, source, target))

    return plan


class ChannelsFirst(_MapImages):
    """Turns images of shape (height, width, channels) into (channels, height, width)."""

    def __init__(self, env: Env) -> None:
        super().__init__(env, _moving_axis(-1, -3), "(height, width, channels)")


class ChannelsLast(_MapImages):
    """Turns images of shape (channels, height, width) into (height, width, channels)."""

    def __init__(self, env: Env) -> None:
        super().__init__(env, _moving_axis(-3, -1), "(channels, height, width)")
