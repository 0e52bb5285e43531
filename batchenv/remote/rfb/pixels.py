"""Pixel formats, and the way between them and RGB."""

from __future__ import annotations

import functools
import struct
from dataclasses import dataclass

import numpy as np

from batchenv.errors import ProtocolError

_LAYOUT = struct.Struct(">BB??HHHBBB3x")


@dataclass(frozen=True)
class PixelFormat:
    """A true-colour format. The default is the bytes red, green, blue and one unused."""

    bits: int = 32
    depth: int = 24
    big_endian: bool = False
    maxima: tuple[int, ...] = (255, 255, 255)
    shifts: tuple[int, ...] = (0, 8, 16)
    is_mapped: bool = False  # whether it stands for a colour map with these very colours

    @classmethod
    def read(cls, data: bytes) -> PixelFormat:
        bits, depth, big_endian, true_colour, *rest = _LAYOUT.unpack(data)
        if not true_colour and bits in (8, 16, 32):
            return cls(bits, depth, big_endian, (7, 7, 3), (0, 3, 6), is_mapped=True)
        maxima, shifts = tuple(rest[:3]), tuple(rest[3:])
        fits = all(
            0 < most << shift < 1 << bits for most, shift in zip(maxima, shifts, strict=True)
        )
        if bits not in (8, 16, 32) or not fits:
            raise ProtocolError(
                "it wants a pixel format that is not true colour of 8, 16 or 32 bits"
            )
        return cls(bits, depth, big_endian, maxima, shifts)

    def expect_true_colour(self) -> PixelFormat:
        if self.is_mapped:
            raise ProtocolError("it wants a colour map, which cannot be recorded; use true colour")
        return self

    def colour_map(self) -> bytes:
        """The SetColourMapEntries message that gives a viewer the colours of a mapped format."""
        levels = np.arange(256)[:, None] >> self.shifts & self.maxima
        colours = (levels * 65535 // self.maxima).astype(">u2")
        return struct.pack(">BxHH", 1, 0, 256) + colours.tobytes()  # type: ignore[no-any-return]

    def __bytes__(self) -> bytes:
        return _LAYOUT.pack(
            self.bits, self.depth, self.big_endian, True, *self.maxima, *self.shifts
        )

    @property
    def size(self) -> int:
        return self.bits // 8

    @functools.cached_property
    def places(self) -> tuple[int, ...] | None:
        """Which bytes are red, green and blue, if each is a byte."""
        if self.bits < 32 or set(self.maxima) != {255} or any(s % 8 for s in self.shifts):
            return None
        return tuple(3 - s // 8 if self.big_endian else s // 8 for s in self.shifts)

    @functools.cached_property
    def compact(self) -> slice:
        """The bytes of a pixel that ZRLE sends."""
        used = max(most << shift for most, shift in zip(self.maxima, self.shifts, strict=True))
        is_low = used < 1 << 24
        if self.bits < 32 or self.depth > 24 or not (is_low or min(self.shifts) >= 8):
            return slice(0, self.size)
        return slice(0, 3) if is_low != self.big_endian else slice(1, 4)

    @property
    def tight_is_rgb(self) -> bool:
        return self.bits == 32 and self.depth == 24 and set(self.maxima) == {255}

    @property
    def _dtype(self) -> str:
        return f"{'>' if self.big_endian else '<'}u{self.size}"

    def to_rgb(self, pixels: np.ndarray) -> np.ndarray:
        """From uint8 with a last axis of ``size``."""
        values = np.ascontiguousarray(pixels).view(self._dtype).astype(np.int64)
        maxima = np.array(self.maxima)
        return (((values >> self.shifts & maxima) * 255 + maxima // 2) // maxima).astype(np.uint8)  # type: ignore[no-any-return]

    def from_rgb(self, rgb: np.ndarray) -> np.ndarray:
        if self.places is not None:
            pixels = np.zeros((*rgb.shape[:-1], 4), np.uint8)
            for channel, place in enumerate(self.places):
                pixels[..., place] = rgb[..., channel]
            return pixels
        levels = (rgb * np.array(self.maxima) + 127) // 255
        values = np.bitwise_or.reduce(levels << self.shifts, axis=-1, keepdims=True)
        return values.astype(self._dtype).view(np.uint8)
