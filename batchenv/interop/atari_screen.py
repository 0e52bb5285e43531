"""From the emulator's last two screens to one small frame: by OpenCV, or by one compiled kernel
that gives the same bits."""

from __future__ import annotations

import functools
import hashlib
import importlib
import importlib.util
import math
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.core.saved import Restore, StateError, store
from batchenv.interop.atari_job import (
    BEFORE,
    CHANGES,
    CHANNELS,
    COLUMN_STARTS,
    COLUMN_TAPS,
    COLUMN_WEIGHTS,
    DRAW,
    FRAME,
    HAS_BEFORE,
    HEIGHT,
    IS_KNOWN,
    JOB_WORDS,
    LAST,
    LINE_STARTS,
    LINE_TAPS,
    LINE_WEIGHTS,
    MERGED,
    MERGES_ALL,
    NARROWED,
    PAIRS,
    PALETTE,
    SCREEN,
    SCREENS,
    SIDE,
    SUMS,
    TASK,
    TOUCHED,
    WIDTH,
)
from batchenv.system import machine_code
from batchenv.system.extras import require

_WIDTH = 160  # of every game's screen


class PlainScreens:
    """As Gymnasium's ``AtariPreprocessing`` has it: the merged screen replaces the last one."""

    def __init__(self, ale: Any, side: int, is_grey: bool) -> None:
        self._cv2 = require("cv2", "Atari preprocessing")
        self._read = ale.getScreenGrayscale if is_grey else ale.getScreenRGB
        self._screens = np.zeros((2, *ale.getScreenDims(), *([] if is_grey else [3])), np.uint8)
        self._size = side, side
        self.live, self.memory = [self], list[np.ndarray]()

    def save(self) -> dict[str, np.ndarray]:
        return {"screens": self._screens.copy()}

    def plan_restore(self, saved: dict[str, np.ndarray]) -> Restore:
        return _plan_restore({"screens": self._screens}, saved)

    def read(self, which: int) -> None:
        self._read(self._screens[which])

    def forget_before(self) -> None:
        self._screens[BEFORE] = 0

    def draw(self, frame: np.ndarray) -> None:
        before, last = self._screens
        np.maximum(last, before, out=last)  # sprites flicker
        self._cv2.resize(last, self._size, dst=frame, interpolation=self._cv2.INTER_AREA)


class CompiledScreens:
    """It reads the screens as indices into the palette, which takes a fortieth of the time, and
    works only on the pixels that have changed. A colour is learnt when it first appears.

    With ``merges_colours``, two screens are merged in colour and then made grey, as SB3 does it.
    """

    def __init__(self, ale: Any, side: int, is_grey: bool, merges_colours: bool = False) -> None:
        self._read_indices = ale.getScreen
        reads_grey = is_grey and not merges_colours
        self._read_colours = ale.getScreenGrayscale if reads_grey else ale.getScreenRGB
        self._pairs = np.zeros((256, 256), np.uint8) if merges_colours else None
        height, width = ale.getScreenDims()
        channels = 1 if is_grey else 3
        self._screen = np.zeros((height, width), np.uint8)
        self._palette = np.zeros((256, 1 if reads_grey else 3), np.uint8)
        self._is_known = np.zeros(256, np.uint8)
        self._frame = np.zeros((side, side, *([] if is_grey else [3])), np.uint8)
        columns, lines = _area_weights(width, side), _area_weights(height, side)
        self._arrays = {
            SCREEN: self._screen,
            SCREENS: np.ones((2, height, width), np.uint8),  # no colour has an odd index
            PALETTE: self._palette,
            IS_KNOWN: self._is_known,
            CHANGES: np.zeros(height, np.int64),  # for each line, a bit for every eight pixels
            MERGED: np.zeros((height, channels, width), np.uint8),
            NARROWED: np.zeros((height, side * channels), np.float32),
            SUMS: np.zeros(side * channels, np.float32),
            TOUCHED: _touched(*columns, width),
            FRAME: self._frame,
            **dict(zip((COLUMN_STARTS, COLUMN_WEIGHTS), columns, strict=True)),
            **dict(zip((LINE_STARTS, LINE_WEIGHTS), lines, strict=True)),
        }
        self._job = job = np.zeros(JOB_WORDS, np.int64)
        job[[HEIGHT, WIDTH, CHANNELS, SIDE]] = height, width, channels, side
        job[[COLUMN_TAPS, LINE_TAPS]] = len(columns[1]), len(lines[1])
        job[list(self._arrays)] = [array.ctypes.data for array in self._arrays.values()]
        job[PAIRS] = 0 if self._pairs is None else self._pairs.ctypes.data
        self._words = job.data
        self._run = machine_code.bind(_kernel(), job)
        self.live, self.memory = [self], list[np.ndarray]()
        changing = (SCREENS, PALETTE, IS_KNOWN, CHANGES, MERGED, NARROWED, FRAME)
        self._state = {f"array {i}": self._arrays[word] for i, word in enumerate(changing)}
        self._state["flags"] = job[HAS_BEFORE : MERGES_ALL + 1]

    def save(self) -> dict[str, np.ndarray]:
        return {name: array.copy() for name, array in self._state.items()}

    def plan_restore(self, saved: dict[str, np.ndarray]) -> Restore:
        return _plan_restore(self._state, saved)

    def read(self, which: int) -> None:
        self._read_indices(self._screen)
        self._words[TASK] = which
        self._run()
        if self._words[0]:  # it has met a new colour
            colours = self._read_colours()
            self._palette[self._screen] = colours.reshape(*self._screen.shape, -1)
            self._is_known[self._screen] = True
            if self._pairs is not None:
                cv2 = require("cv2", "Atari preprocessing")
                merged = np.maximum(self._palette[:, None], self._palette)
                self._pairs[...] = cv2.cvtColor(merged, cv2.COLOR_RGB2GRAY)

    def indices(self) -> np.ndarray:
        """Return the screen that was read last."""
        return self._screen.copy()

    def colours(self, indices: np.ndarray) -> np.ndarray:
        return self._palette.take(indices, axis=0)

    def frame(self) -> np.ndarray:
        frame = np.empty_like(self._frame)
        self.draw(frame)
        return frame

    def forget_before(self) -> None:
        self._words[HAS_BEFORE] = False
        self._words[MERGES_ALL] = True

    def draw(self, frame: np.ndarray) -> None:
        self._words[TASK] = DRAW
        self._run()
        frame[...] = self._frame


def _plan_restore(own: dict[str, np.ndarray], saved: dict[str, np.ndarray]) -> Restore:
    if own.keys() != saved.keys():
        raise StateError(
            "the saved game and this one must both be preprocessed with Numba, or both without it"
        )
    return store(own, saved)


def _area_weights(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    """For each new pixel, the first old one that it covers; and how much of that, and of each of
    the next. OpenCV leaves out a sliver of less than a thousandth."""
    scale = 1 / (new / old)
    starts, weights = np.zeros(new, np.int64), np.zeros((math.ceil(scale) + 1, new), np.float32)
    for index in range(new):
        left = index * scale
        right, size = left + scale, min(scale, old - left)
        stop = min(math.floor(right), old - 1)
        start = min(math.ceil(left), stop)
        shares = [1.0] * (stop - start)
        if right - stop > 1e-3:
            shares.append(min(right - stop, 1.0, size))
        if start - left > 1e-3:
            shares.insert(0, start - left)
            start -= 1
        starts[index] = start
        weights[: len(shares), index] = [share / size for share in shares]
    return starts, weights[weights.any(axis=1)]


def _touched(starts: np.ndarray, weights: np.ndarray, width: int) -> np.ndarray:
    """For every eight old pixels of a line, the range of new ones that they have a share in."""
    lefts = np.arange(0, width, 8)
    firsts = np.searchsorted(starts + len(weights), lefts, "right")
    return np.stack([firsts, np.searchsorted(starts, lefts + 8)], axis=1).astype(np.int64)


@functools.cache
def _kernel() -> machine_code.Code:
    folder = Path(__file__).parent
    sources = b"".join((folder / f"atari_{x}.py").read_bytes() for x in ("screen", "job", "kernel"))
    return machine_code.get(
        "Atari's preprocessing",
        hashlib.sha256(sources).hexdigest(),
        lambda: importlib.import_module("batchenv.interop.atari_kernel").compile_kernel(),
    )


class _Noise:
    """Stands for an emulator whose screen is every colour at random."""

    def __init__(self, shape: tuple[int, int]) -> None:
        rng = np.random.default_rng(0)
        self._indices = 2 * rng.integers(0, 128, shape, np.uint8)
        self._palette = rng.integers(0, 256, (256, 3), np.uint8)

    def getScreenDims(self) -> tuple[int, ...]:
        return tuple(self._indices.shape)

    def getScreen(self, out: np.ndarray) -> None:
        out[...] = self._indices

    def getScreenRGB(self, out: np.ndarray | None = None) -> np.ndarray:
        return self._palette.take(self._indices, axis=0, out=out)

    def getScreenGrayscale(self, out: np.ndarray | None = None) -> np.ndarray:
        return self._palette[:, 0].take(self._indices, out=out)


@functools.cache
def _kernel_is_exact(shape: tuple[int, int], side: int, is_grey: bool) -> bool:
    """OpenCV has other ways for some sizes, and may round otherwise on another processor."""
    if side > min(shape) or shape[1] != _WIDTH or not importlib.util.find_spec("numba"):
        return False
    frames = np.zeros((2, side, side, *([] if is_grey else [3])), np.uint8)
    for kind, frame in zip((PlainScreens, CompiledScreens), frames, strict=True):
        screens: Any = kind(_Noise(shape), side, is_grey)
        screens.read(LAST)
        screens.draw(frame)
    return np.array_equal(*frames)


def screens_of(
    ale: Any, side: int, is_grey: bool, merges_colours: bool = False
) -> PlainScreens | CompiledScreens:
    """Return the fastest screens that are exact. Only compiled ones heed ``merges_colours``."""
    has_palette = not ale.getBool("color_averaging")
    if has_palette and _kernel_is_exact(tuple(ale.getScreenDims()), side, is_grey):
        return CompiledScreens(ale, side, is_grey, merges_colours)
    return PlainScreens(ale, side, is_grey)
