"""The loops over pixels, compiled. They run without the GIL.

A picture is passed as flat bytes, with the index of its first byte and the length of a line. The
callers see to it that a rectangle lies within its picture; the input is checked here.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from batchenv.system.extras import require

_numba = require("numba", "VNC")
_IN, _OUT = (_numba.types.Array(_numba.uint8, 1, "C", readonly=fixed) for fixed in (True, False))


def _compiled(numbers: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    signature = _numba.int64(_IN, _OUT, *[_numba.int64] * numbers)

    def compile(function: Callable[..., Any]) -> Callable[..., Any]:
        try:
            return _numba.njit(signature, nogil=True, cache=True)(function)  # type: ignore[no-any-return]
        except RuntimeError:  # there is nowhere to keep the cache
            return _numba.njit(signature, nogil=True)(function)  # type: ignore[no-any-return]

    return compile


@_compiled(8)
def pick_channels(
    data: Any, out: Any, start: int, line: int, w: int, h: int, size: int, r: int, g: int, b: int
) -> int:
    """From pixels of ``size`` bytes, the three at these places."""
    if len(data) < w * h * size:
        return -1
    for y in range(h):
        source, target = data[y * w * size :], out[start + y * line :]
        if size == 4 and r == 0 and g == 1 and b == 2:  # with constants, it becomes vector shuffles
            for x in range(w):
                target[3 * x] = source[4 * x]
                target[3 * x + 1] = source[4 * x + 1]
                target[3 * x + 2] = source[4 * x + 2]
        else:
            for x in range(w):
                target[3 * x] = source[size * x + r]
                target[3 * x + 1] = source[size * x + g]
                target[3 * x + 2] = source[size * x + b]
    return 0


@_compiled(6)
def look_up(data: Any, out: Any, start: int, line: int, w: int, h: int, n: int, bits: int) -> int:
    """A palette of ``n`` RGB colours, then lines of indices of 1 or 8 bits, each padded to
    bytes."""
    stride = (w * bits + 7) // 8
    if len(data) < 3 * n + h * stride:
        return -1
    for y in range(h):
        source, target = data[3 * n + y * stride :], out[start + y * line :]
        for x in range(w):
            index = np.int64(source[x] if bits == 8 else source[x >> 3] >> (7 - (x & 7)) & 1)
            if index >= n:
                return -1
            for channel in range(3):
                target[3 * x + channel] = data[3 * index + channel]
    return 0


@_compiled(4)
def undo_gradient(data: Any, out: Any, start: int, line: int, w: int, h: int) -> int:
    if len(data) < w * h * 3:
        return -1
    for y in range(h):
        for x in range(3 * w):
            at = start + y * line + x
            left = np.int64(out[at - 3]) if x >= 3 else 0
            up = np.int64(out[at - line]) if y else 0
            corner = np.int64(out[at - line - 3]) if y and x >= 3 else 0
            out[at] = (data[3 * w * y + x] + min(max(left + up - corner, 0), 255)) & 255
    return 0


@_compiled(5)
def zrle(data: Any, out: Any, start: int, line: int, w: int, h: int, size: int) -> int:
    """Tiles of pixels of ``size`` bytes. Gives how much of ``data`` they took, or -1."""
    at: Any = 0
    end = len(data)
    for top in range(0, h, 64):
        for left in range(0, w, 64):
            wide, high = min(64, w - left), min(64, h - top)
            origin = start + top * line + left * size
            if at >= end:
                return -1
            kind = np.int64(data[at])
            colours, palette = kind & 127, at + 1
            at = palette + colours * size
            if at > end or 16 < kind < 128 or kind == 129:
                return -1
            if kind == 0:
                if at + wide * high * size > end:
                    return -1
                for y in range(high):
                    source, target = data[at:], out[origin + y * line :]
                    for i in range(wide * size):
                        target[i] = source[i]
                    at += wide * size
            elif 2 <= kind <= 16:
                bits = 1 if kind == 2 else 2 if kind <= 4 else 4
                stride = (wide * bits + 7) // 8
                if at + high * stride > end:
                    return -1
                for y in range(high):
                    for x in range(wide):
                        byte = np.int64(data[at + (x * bits >> 3)])
                        index = byte >> (8 - bits - (x * bits & 7)) & ((1 << bits) - 1)
                        if index >= colours:
                            return -1
                        for i in range(size):
                            out[origin + y * line + x * size + i] = data[palette + index * size + i]
                    at += stride
            else:
                x, y, left_over = 0, 0, wide * high
                while left_over:
                    colour, run, has_length = palette, left_over, kind == 128
                    if kind == 128:
                        colour, at = at, at + size
                    elif kind != 1:
                        if at >= end or data[at] & 127 >= colours:
                            return -1
                        colour, run = palette + np.int64(data[at] & 127) * size, 1
                        has_length, at = data[at] >= 128, at + 1
                    run = 1 if has_length else run
                    while has_length:
                        if at >= end:
                            return -1
                        run, has_length, at = run + data[at], data[at] == 255, at + 1
                    if run > left_over:
                        return -1
                    left_over -= run
                    while run:
                        count, target = min(run, wide - x), out[origin + y * line + x * size :]
                        if size == 3:
                            r, g, b = data[colour], data[colour + 1], data[colour + 2]
                            for i in range(count):
                                target[3 * i], target[3 * i + 1], target[3 * i + 2] = r, g, b
                        else:
                            for i in range(count * size):
                                target[i] = data[colour + i % size]
                        run, x = run - count, x + count
                        if x == wide:
                            x, y = 0, y + 1
    return at  # type: ignore[no-any-return]
