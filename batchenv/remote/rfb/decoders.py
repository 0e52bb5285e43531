"""Draws encoded rectangles onto a frame."""

from __future__ import annotations

import io
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from batchenv.errors import ProtocolError
from batchenv.remote.rfb import kernels, wire
from batchenv.remote.rfb.pixels import PixelFormat
from batchenv.remote.rfb.wire import Rect, Steps
from batchenv.system.extras import require

_BAND_BYTES = 1 << 17  # Raw is drawn as it arrives, in pieces that stay in the cache


def _room(size: int) -> int:
    """The most that ``size`` bytes may take when compressed badly."""
    return 2 * size + 4096


class _Stream:
    """One zlib stream, which lasts as long as its connection."""

    def __init__(self) -> None:
        self._zlib = zlib.decompressobj()

    def inflate(self, data: bytearray, limit: int) -> np.ndarray:
        try:
            plain = self._zlib.decompress(data, limit + 1)
        except zlib.error as error:
            raise ProtocolError(f"it sent a rectangle that does not inflate ({error})") from None
        if len(plain) > limit or self._zlib.eof:
            raise ProtocolError("it sent a rectangle that inflates to more than its pixels")
        return np.frombuffer(plain, np.uint8)


class Canvas:
    """``frame`` is uint8 of shape (height, width, 3), and is replaced only by ``resize``."""

    def __init__(self, width: int, height: int, pixel_format: PixelFormat) -> None:
        self.format = pixel_format
        self._zlib, self._zrle = _Stream(), _Stream()
        self._tight = [_Stream() for _ in range(4)]
        self._decoders: dict[int, Callable[[Rect], Steps[None]]] = {
            wire.RAW: self._raw,
            wire.COPY_RECT: self._copy,
            wire.ZLIB: self._deflated,
            wire.ZRLE: self._tiles,
            wire.TIGHT: self._tight_rect,
        }
        self.frame = np.zeros((0, 0, 3), np.uint8)
        self.resize(width, height)

    def resize(self, width: int, height: int) -> None:
        if not (0 < width <= wire.LONGEST_SIDE and 0 < height <= wire.LONGEST_SIDE):
            raise ProtocolError(
                f"its desktop is {width}x{height}; each side must be from 1 to {wire.LONGEST_SIDE}"
            )
        old, self.frame = self.frame, np.zeros((height, width, 3), np.uint8)
        self.frame[: old.shape[0], : old.shape[1]] = old[:height, :width]
        self.width, self.height, self._flat = width, height, self.frame.reshape(-1)

    def draw(self, rect: Rect, encoding: int) -> Steps[None]:
        if encoding not in self._decoders:
            raise ProtocolError(f"it used the encoding {encoding}, which was not asked for")
        self._expect_inside(rect)
        return self._decoders[encoding](rect)

    def _expect_inside(self, rect: Rect) -> None:
        if rect.x + rect.width > self.width or rect.y + rect.height > self.height:
            raise ProtocolError(
                f"it sent {rect}, outside its desktop of {self.width}x{self.height}"
            )

    def _run(self, kernel: Callable[..., int], data: Any, rect: Rect, *numbers: int) -> int:
        start, line = 3 * (rect.y * self.width + rect.x), 3 * self.width
        data = np.frombuffer(data, np.uint8)
        return _expect_whole(kernel(data, self._flat, start, line, *rect[2:], *numbers))

    def _put(self, data: Any, rect: Rect) -> None:
        """Draw plain pixels."""
        size, places = self.format.size, self.format.places
        if places is not None:
            self._run(kernels.pick_channels, data, rect, size, *places)
        else:
            self.frame[rect.slices] = self.format.to_rgb(_shaped(data, rect, size))

    def _raw(self, rect: Rect) -> Steps[None]:
        line = rect.width * self.format.size
        lines = max(1, _BAND_BYTES // max(line, 1))
        for top in range(0, rect.height, lines):
            band = Rect(rect.x, rect.y + top, rect.width, min(lines, rect.height - top))
            self._put((yield line * band.height), band)

    def _copy(self, rect: Rect) -> Steps[None]:
        x, y = yield from wire.unpack("HH")
        source = rect._replace(x=x, y=y)
        self._expect_inside(source)
        self.frame[rect.slices] = self.frame[source.slices]  # NumPy allows for an overlap

    def _deflated(self, rect: Rect) -> Steps[None]:
        size = rect.width * rect.height * self.format.size
        self._put(
            self._zlib.inflate((yield from wire.sized("a rectangle", _room(size))), size), rect
        )

    def _tiles(self, rect: Rect) -> Steps[None]:
        kept, tiles = self.format.compact, -(-rect.width // 64) * -(-rect.height // 64)
        size = kept.stop - kept.start
        most = rect.width * rect.height * (size + 1) + tiles * (1 + 127 * size)
        data = self._zrle.inflate((yield from wire.sized("a rectangle", _room(most))), most)
        if self.format.places == (0, 1, 2) and size == 3:
            self._run(kernels.zrle, data, rect, size)
            return
        compact = np.zeros((rect.height, rect.width, size), np.uint8)
        _expect_whole(
            kernels.zrle(data, compact.reshape(-1), 0, rect.width * size, *rect[2:], size)
        )
        pixels = np.zeros((rect.height, rect.width, self.format.size), np.uint8)
        pixels[..., kept] = compact
        self._put(pixels.reshape(-1), rect)

    def _tight_rect(self, rect: Rect) -> Steps[None]:
        (control,) = yield 1
        for index in range(4):
            if control >> index & 1:
                self._tight[index] = _Stream()
        kind, area = control >> 4, rect.width * rect.height
        size = 3 if self.format.tight_is_rgb else self.format.size
        if kind == 8:
            colour = self._tight_colours((yield size))
            self.frame[rect.slices] = np.tile(colour, (rect.width, 1))  # whole lines copy fastest
            return
        if kind == 9:
            self.frame[rect.slices] = _jpeg((yield from _compact_sized()), rect)
            return
        is_plain = kind in (10, 14)  # like kinds 0 and 4, but without zlib
        (method,) = (yield 1) if kind & 4 and (kind < 8 or is_plain) else (0,)
        if (kind > 9 and not is_plain) or method > 2 or (method == 2 and size != 3):
            raise ProtocolError(f"it used an unknown kind of Tight rectangle ({kind}, {method})")
        stream = None if is_plain else self._tight[kind & 3]
        if method == 1:
            count = (yield 1)[0] + 1
            palette = self._tight_colours((yield count * size)).tobytes()
            bits = 1 if count == 2 else 8
            indices = yield from _tight_data(stream, (rect.width * bits + 7) // 8 * rect.height)
            self._run(kernels.look_up, palette + bytes(indices), rect, count, bits)
            return
        data = yield from _tight_data(stream, area * size)
        if method == 2:
            self._run(kernels.undo_gradient, data, rect)
        elif size == 3:
            self.frame[rect.slices] = _shaped(data, rect, 3)
        else:
            self._put(data, rect)

    def _tight_colours(self, data: bytearray) -> np.ndarray:
        if self.format.tight_is_rgb:
            return np.frombuffer(data, np.uint8).reshape(-1, 3)
        return self.format.to_rgb(np.frombuffer(data, np.uint8).reshape(-1, self.format.size))


def _expect_whole(status: int) -> int:
    if status < 0:
        raise ProtocolError("it sent a rectangle whose data is damaged or too short")
    return status


def _shaped(data: Any, rect: Rect, size: int) -> np.ndarray:
    _expect_whole(0 if len(data) == rect.width * rect.height * size else -1)
    return np.frombuffer(data, np.uint8).reshape(rect.height, rect.width, size)


def _compact_sized() -> Steps[bytearray]:
    """Bytes after a length of 7, 7 and 8 bits, which cannot exceed 4 MiB."""
    length = 0
    for shift in (0, 7, 14):
        (byte,) = yield 1
        length |= (byte if shift == 14 else byte & 127) << shift
        if byte < 128:
            break
    data: bytearray = yield length
    return data


def _tight_data(stream: _Stream | None, size: int) -> Steps[Any]:
    if size < 12:
        return (yield size)
    data = yield from _compact_sized()
    return data if stream is None else stream.inflate(data, size)


def _jpeg(data: bytearray, rect: Rect) -> np.ndarray:
    reader = require("PIL.JpegImagePlugin", "JPEG over VNC").JpegImageFile
    try:
        image = reader(io.BytesIO(data))
        if image.size == (rect.width, rect.height):
            return np.asarray(image.convert("RGB"))
    except Exception as error:  # Pillow raises many kinds
        raise ProtocolError(f"it sent a damaged JPEG ({error})") from None
    raise ProtocolError(f"it sent a JPEG of size {image.size} for {rect}")
