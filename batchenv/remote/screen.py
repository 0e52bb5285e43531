"""The newest whole frame of a remote, handed from the I/O thread to the stepping one."""

from __future__ import annotations

import threading
from typing import NamedTuple

import numpy as np

from batchenv import profile
from batchenv.remote.rfb.client import Updated
from batchenv.remote.rfb.wire import Rect, bounding
from batchenv.remote.stamps import Stamp, StampReader

_MAX_RECTS = 64


class Taken(NamedTuple):
    """The counts are of what has come since the last take."""

    updates: int
    bytes: int
    pixels: int
    size: tuple[int, int]
    stamp: Stamp | None


class FrameBuffer:
    """Updates are decoded elsewhere, and copied here only when they are whole."""

    def __init__(self, stamps: StampReader) -> None:
        self.stamps = stamps
        self.size = (0, 0)  # as (width, height)
        self.is_complete = False  # whether every pixel has come once
        self._lock = threading.Lock()
        self._frame = np.zeros((0, 0, 3), np.uint8)
        self._missing: np.ndarray = np.ones((0, 0), bool)
        self._stale: list[Rect] | None = None  # where the taker's copy differs; None for all of it
        self._counts = [0, 0, 0]

    def publish(self, frame: np.ndarray, update: Updated, size: int, now: float) -> None:
        with self._lock:
            if self._frame.shape != frame.shape:
                self._frame, self._stale = frame.copy(), None
                self.size = frame.shape[1], frame.shape[0]
                self._missing = np.ones(() if self.is_complete else frame.shape[:2], bool)
            else:
                for rect in update.rects:
                    self._frame[rect.slices] = frame[rect.slices]
            if self._stale is not None:
                self._stale += update.rects
                if len(self._stale) > _MAX_RECTS:
                    self._stale = [bounding(self._stale)]
            if not self.is_complete:
                for rect in update.rects:
                    self._missing[rect.slices] = False
                self.is_complete = not self._missing.any()
            if update.pixels:
                self._counts = [
                    a + b for a, b in zip(self._counts, (1, size, update.pixels), strict=True)
                ]
                if self.is_complete:
                    self.stamps.look(self._frame, now)

    def take(self, out: np.ndarray | None) -> Taken:
        """Bring ``out``, which holds the last take, up to date. A desktop of another size is cut
        or padded with black at the right and the bottom. ``None`` takes no picture."""
        with self._lock, profile.push("vncdriver.numpy_screen.flip_bitmap"):
            if out is not None:
                rects, (height, width) = self._stale, out.shape[:2]
                if rects is None and out.shape != self._frame.shape:
                    out.fill(0)
                if rects is None or sum(r.width * r.height for r in rects) > width * height:
                    rects = [Rect(0, 0, *self.size)]
                for rect in rects:
                    slices = rect.clipped(width, height).slices
                    out[slices] = self._frame[slices]
            self._stale = None if out is None else []
            (updates, size, pixels), self._counts = self._counts, [0, 0, 0]
            return Taken(updates, size, pixels, self.size, self.stamps.latest)
