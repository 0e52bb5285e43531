"""The two times that a server draws into its frames: now, and when the last probe came."""

from __future__ import annotations

import concurrent.futures
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from batchenv.errors import UsageError, whole_number
from batchenv.remote.rfb.wire import Rect
from batchenv.system.extras import require

PROBE_KEY = 0xBEEF1
WIDTH, HEIGHT = 6, 2
_TOP, _BOTTOM = bytes.fromhex("1234567890ab"), bytes.fromhex("234567890abc")
_SEARCH_SECONDS = 1.0
_MAX_CANDIDATES = 1000


class Stamp(NamedTuple):
    """Two times by the remote's clock, and when the frame arrived by ours."""

    now: float
    probe: float
    arrived: float


def draw_pixels(frame: np.ndarray, x: int, y: int, now_ms: int, probe_ms: int) -> None:
    line = _TOP + now_ms.to_bytes(6, "big") + probe_ms.to_bytes(6, "big")
    frame[y, x : x + WIDTH] = np.frombuffer(line, np.uint8).reshape(-1, 3)
    frame[y + 1, x : x + 2] = np.frombuffer(_BOTTOM, np.uint8).reshape(-1, 3)


class StampReader:
    """``look`` is called with each new frame. ``latest`` is ``None`` until a stamp is found."""

    latest: Stamp | None = None

    def look(self, frame: np.ndarray, arrived: float) -> None:
        """With no metadata there is nothing to read."""

    def _found(self, now_ms: int, probe_ms: int, arrived: float) -> None:
        if self.latest is None or self.latest[:2] != (now_ms / 1000, probe_ms / 1000):
            self.latest = Stamp(now_ms / 1000, probe_ms / 1000, arrived)

    def close(self) -> None:
        pass


class _Pixels(StampReader):
    def __init__(self) -> None:
        self._place: tuple[int, int] | None = None
        self._searched = -np.inf

    def look(self, frame: np.ndarray, arrived: float) -> None:
        if self._place is None or not _is_anchor(frame, *self._place):
            if abs(arrived - self._searched) < _SEARCH_SECONDS:
                return
            self._searched, self._place = arrived, _search(frame)
        if self._place is not None:
            x, y = self._place
            data = frame[y, x + 2 : x + WIDTH].tobytes()
            self._found(int.from_bytes(data[:6], "big"), int.from_bytes(data[6:], "big"), arrived)


def _is_anchor(frame: np.ndarray, x: int, y: int) -> bool:
    return x + WIDTH <= frame.shape[1] and frame[y : y + 2, x : x + 2].tobytes() == _TOP + _BOTTOM


def _search(frame: np.ndarray) -> tuple[int, int] | None:
    data, at = frame.tobytes(), -1
    for _ in range(_MAX_CANDIDATES):
        if (at := data.find(_TOP, at + 1)) < 0:
            break
        y, x = divmod(at // 3, frame.shape[1])
        if _is_anchor(frame, x, y):
            return x, y
    return None


class _QrCode(StampReader):
    def __init__(self, box: Rect) -> None:
        self._zxing, self._box = require("zxingcpp", "reading QR timestamps"), box
        self._worker = concurrent.futures.ThreadPoolExecutor(1, "batchenv-qr")
        self._seen = np.zeros(0)
        self._job: concurrent.futures.Future[None] | None = None

    def look(self, frame: np.ndarray, arrived: float) -> None:
        crop = frame[self._box.slices]
        if crop.size and not np.array_equal(crop, self._seen):
            self._seen = crop.copy()
            if self._job is not None:
                self._job.cancel()  # so that at most one waits
            self._job = self._worker.submit(self._decode, self._seen, arrived)

    def _decode(self, crop: np.ndarray, arrived: float) -> None:
        code = self._zxing.read_barcode(crop, formats=self._zxing.BarcodeFormat.QRCode)
        if code and (match := re.fullmatch("v1:" + "([0-9a-fA-F]{12})" * 2, code.text)):
            self._found(int(match[1], 16), int(match[2], 16), arrived)

    def close(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)


def reader_for(encoding: str | Mapping[str, Any] | None) -> StampReader:
    given = {"type": encoding} if isinstance(encoding, str) else encoding
    if given is None:
        return StampReader()
    if isinstance(given, Mapping) and given.get("type") == "pixels":
        return _Pixels()
    if (
        isinstance(given, Mapping)
        and given.get("type") == "qrcode"
        and set(Rect._fields) <= set(given)
    ):
        return _QrCode(Rect(*(whole_number(side, given[side], 0) for side in Rect._fields)))
    raise UsageError(
        "metadata_encoding must be 'pixels', None, or {'type': 'qrcode', 'x': ..., 'y': ..., "
        f"'width': ..., 'height': ...}}; got {encoding!r}"
    )
