"""The kernel of ``CompiledScreens``. It adds in the order of OpenCV's resizing by area."""

from __future__ import annotations

from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from batchenv.interop import atari_job as words
from batchenv.interop.atari_job import BEFORE, DRAW, JOB_WORDS, LAST

_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
_Function = TypeVar("_Function")


def _jit(function: _Function) -> _Function:
    return cast(_Function, numba.njit(**_OPTIONS)(function))


@intrinsic  # type: ignore[untyped-decorator]
def _pointer(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], ir.IntType(8).as_pointer())

    return types.voidptr(types.int64), generate


@_jit
def _read(job: Any) -> int:
    """Keep what has changed of the screen, and tell whether that has a new colour."""
    height, width = job[words.HEIGHT], job[words.WIDTH]
    screen = numba.carray(_pointer(job[words.SCREEN]), (height, width), np.uint8)
    # Compared eight pixels at a time.
    eights = numba.carray(_pointer(job[words.SCREEN]), (height, width // 8), np.uint64)
    kept = numba.carray(_pointer(job[words.SCREENS]), (2, height, width // 8), np.uint64)
    changes = numba.carray(_pointer(job[words.CHANGES]), height, np.uint64)
    is_known = numba.carray(_pointer(job[words.IS_KNOWN]), 256, np.uint8)
    are_known = 1
    for y in range(height):
        new, old = eights[y], kept[job[words.TASK], y]
        difference = np.uint64(0)
        for place in range(len(new)):
            difference |= new[place] ^ old[place]
        for place in range(len(new) if difference else 0):
            if new[place] != old[place]:
                old[place] = new[place]
                changes[y] |= np.uint64(1 << place)
                for x in range(8 * place, 8 * place + 8):
                    are_known &= is_known[screen[y, x]]
    if job[words.TASK] == LAST:
        job[words.HAS_NEW_LAST] = True
    elif not job[words.HAS_BEFORE]:
        job[words.HAS_BEFORE] = job[words.MERGES_ALL] = True
    return 1 - are_known


@_jit
def _merge_and_narrow(job: Any) -> None:
    """Afterwards, ``changes`` is 0 for the lines whose narrowed form is as it was."""
    height, width, side = job[words.HEIGHT], job[words.WIDTH], job[words.SIDE]
    channels, taps = job[words.CHANNELS], job[words.COLUMN_TAPS]
    screens = numba.carray(_pointer(job[words.SCREENS]), (2, height, width), np.uint8)
    palette = numba.carray(_pointer(job[words.PALETTE]), (256, channels), np.uint8)
    changes = numba.carray(_pointer(job[words.CHANGES]), height, np.int64)
    merged = numba.carray(_pointer(job[words.MERGED]), (height, channels, width), np.uint8)
    narrowed = numba.carray(_pointer(job[words.NARROWED]), (height, side, channels), np.float32)
    starts = numba.carray(_pointer(job[words.COLUMN_STARTS]), side, np.uint64)
    weights = numba.carray(_pointer(job[words.COLUMN_WEIGHTS]), (taps, side), np.float32)
    touched = numba.carray(_pointer(job[words.TOUCHED]), (width // 8, 2), np.int64)
    pairs = numba.carray(_pointer(job[words.PAIRS]), (256, 256), np.uint8)
    has_pairs = job[words.PAIRS] != 0
    # If the game ended before its last screen was read, the merged one still stands for that.
    has_new_last, has_before = job[words.HAS_NEW_LAST], job[words.HAS_BEFORE]
    merges_all = job[words.MERGES_ALL] or not has_new_last
    for y in range(height):
        places, changes[y] = -1 if merges_all else changes[y], 0
        for channel in range(channels if places else 0):
            before, last, line = screens[BEFORE, y], screens[LAST, y], merged[y, channel]
            for place in range(width // 8):
                if not places >> place & 1:
                    continue
                difference = 0
                for x in range(8 * place, 8 * place + 8):
                    value = palette[last[x], channel] if has_new_last else line[x]
                    if has_pairs:
                        value = pairs[last[x], before[x]]
                    elif has_before:
                        value = max(value, palette[before[x], channel])
                    difference |= value ^ line[x]
                    line[x] = value
                changes[y] |= difference
                for x in range(touched[place, 0], touched[place, 1] if difference else 0):
                    total = np.float32(0)
                    for tap in range(taps):
                        source = min(starts[x] + np.uint64(tap), np.uint64(width - 1))
                        total += np.float32(line[source]) * weights[tap, x]
                    narrowed[y, x, channel] = total
    job[words.MERGES_ALL], job[words.HAS_NEW_LAST] = not has_new_last, False


@_jit
def _shorten(job: Any) -> None:
    height, side, taps = job[words.HEIGHT], job[words.SIDE], job[words.LINE_TAPS]
    size = side * job[words.CHANNELS]
    changes = numba.carray(_pointer(job[words.CHANGES]), height, np.int64)
    narrowed = numba.carray(_pointer(job[words.NARROWED]), (height, size), np.float32)
    total = numba.carray(_pointer(job[words.SUMS]), size, np.float32)
    starts = numba.carray(_pointer(job[words.LINE_STARTS]), side, np.int64)
    weights = numba.carray(_pointer(job[words.LINE_WEIGHTS]), (taps, side), np.float32)
    frame = numba.carray(_pointer(job[words.FRAME]), (side, size), np.uint8)
    for y in range(side):
        count = min(taps, height - starts[y])
        is_stale = 0
        for tap in range(count):
            is_stale |= changes[starts[y] + tap]
        if not is_stale:
            continue
        for x in range(size):
            total[x] = 0
        for tap in range(count):
            line, weight = narrowed[starts[y] + tap], weights[tap, y]
            for x in range(size):
                total[x] += weight * line[x]
        out = frame[y]
        for x in range(size):
            out[x] = np.uint8(min(np.int32(np.rint(total[x])), 255))  # type: ignore[arg-type]
    for y in range(height):
        changes[y] = 0


def _run(address: Any) -> int:
    job = numba.carray(address, JOB_WORDS, np.int64)
    if job[words.TASK] != DRAW:
        return _read(job)
    _merge_and_narrow(job)
    _shorten(job)
    return 0


def compile_kernel() -> Any:
    compiled = numba.njit(types.int64(types.voidptr), **_OPTIONS)(_run)
    return next(iter(compiled.overloads.values()))
