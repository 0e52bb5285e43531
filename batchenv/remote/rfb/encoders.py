"""Finds what has changed between two frames, and encodes it for one viewer."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np

from batchenv.remote.rfb import wire
from batchenv.remote.rfb.pixels import PixelFormat
from batchenv.remote.rfb.wire import Rect, pack

_GAP = 16  # unchanged lines, fewer than which do not part two rectangles
_TIGHT_WIDTH, _TIGHT_PIXELS = 2048, 65536  # what viewers expect of one rectangle at most


def changes(old: np.ndarray, new: np.ndarray, within: Rect) -> list[Rect]:
    lines, columns = within.slices
    differs = (old[lines, columns] != new[lines, columns]).reshape(within.height, within.width * 3)
    changed = differs.any(axis=1).nonzero()[0]
    cuts = (np.diff(changed) > _GAP).nonzero()[0].tolist()
    rects = []
    for start, stop in (
        zip([-1, *cuts], [*cuts, len(changed) - 1], strict=True) if len(changed) else ()
    ):
        top, bottom = changed.item(start + 1), changed.item(stop) + 1
        across = differs[top:bottom].any(axis=0).nonzero()[0]
        left, right = across.item(0) // 3, across.item(-1) // 3 + 1
        rects.append(Rect(within.x + left, within.y + top, right - left, bottom - top))
    return rects


class UpdateEncoder:
    """Raw, Zlib or Tight, whichever the viewer lists first. All are lossless."""

    def __init__(self) -> None:
        self.format, self._encoding = PixelFormat(), wire.RAW
        self._streams: dict[int, zlib._Compress] = {}

    def choose(self, encodings: Sequence[int]) -> None:
        known = (wire.RAW, wire.ZLIB, wire.TIGHT)
        self._encoding = next((code for code in encodings if code in known), wire.RAW)

    def update(self, frame: np.ndarray, rects: list[Rect]) -> bytes:
        if self._encoding == wire.TIGHT:
            rects = [piece for rect in rects for piece in _pieces(rect)]
        parts = [pack("BxH", 0, len(rects))]
        for rect in rects:
            parts += [pack("4Hi", *rect, self._encoding), self._encode(frame[rect.slices])]
        return b"".join(parts)

    def _encode(self, rgb: np.ndarray) -> bytes:
        is_tight = self._encoding == wire.TIGHT
        data = (
            rgb if is_tight and self.format.tight_is_rgb else self.format.from_rgb(rgb)
        ).tobytes()
        if self._encoding == wire.RAW or (is_tight and len(data) < 12):
            return b"\0" + data if is_tight else data
        if self._encoding not in self._streams:
            self._streams[self._encoding] = zlib.compressobj(1)
        stream = self._streams[self._encoding]
        data = stream.compress(data) + stream.flush(zlib.Z_SYNC_FLUSH)
        return (b"\0" + _compact(len(data)) if is_tight else pack("I", len(data))) + data


def _pieces(rect: Rect) -> list[Rect]:
    width = min(rect.width, _TIGHT_WIDTH)
    height, right, bottom = _TIGHT_PIXELS // width, rect.x + rect.width, rect.y + rect.height
    return [
        Rect(x, y, width, height).clipped(right, bottom)
        for y in range(rect.y, bottom, height)
        for x in range(rect.x, right, width)
    ]


def _compact(length: int) -> bytes:
    if length < 1 << 7:
        return bytes([length])
    if length < 1 << 14:
        return bytes([length & 127 | 128, length >> 7])
    return bytes([length & 127 | 128, length >> 7 & 127 | 128, length >> 14])
