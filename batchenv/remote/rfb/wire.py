"""What both sides share: numbers, limits, and a parser that is fed bytes in any pieces."""

from __future__ import annotations

import struct
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

from batchenv.errors import ProtocolError
from batchenv.system.extras import require

_T = TypeVar("_T")

# A parsing routine yields an int to be sent that many bytes; anything else that it yields is an
# event for the caller, and an event that is bytes is to be sent to the other side.
Steps: TypeAlias = Generator[Any, Any, _T]

RAW, COPY_RECT, ZLIB, TIGHT, ZRLE = 0, 1, 6, 7, 16
DESKTOP_SIZE, LAST_RECT, CURSOR, FENCE, CONTINUOUS = -223, -224, -239, -312, -313
NO_SECURITY, VNC_SECURITY = 1, 2
FENCE_REQUEST, FENCE_FLAGS = 1 << 31, 0b011  # handling messages in order meets both blocking flags

LONGEST_SIDE = 8192
MAX_TEXT_BYTES = 1 << 16  # of a desktop's name, or a reason for a refusal
MAX_CLIPBOARD_BYTES = 1 << 26  # which are skipped, not stored


class Rect(NamedTuple):
    x: int
    y: int
    width: int
    height: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)

    def clipped(self, width: int, height: int) -> Rect:
        x, y = min(self.x, width), min(self.y, height)
        return Rect(x, y, min(self.width, width - x), min(self.height, height - y))


def bounding(rects: list[Rect]) -> Rect:
    x, y = min(r.x for r in rects), min(r.y for r in rects)
    right, bottom = max(r.x + r.width for r in rects), max(r.y + r.height for r in rects)
    return Rect(x, y, right - x, bottom - y)


class Parser:
    """Runs ``steps`` over a stream. After it has raised, it takes nothing more."""

    def __init__(self, steps: Steps[None]) -> None:
        self._steps, self._buffer = steps, bytearray()
        self._wanted: int | None = None
        self.consumed = 0

    def feed(self, data: bytes) -> Iterator[Any]:
        """The events that ``data`` completes. Nothing after one is parsed until it is taken."""
        buffer = self._buffer
        buffer += data
        while self._wanted is None or self._wanted <= len(buffer):
            piece = None
            if self._wanted is not None:
                piece = buffer[: self._wanted]
                del buffer[: self._wanted]
                self.consumed += self._wanted
            self._wanted = None
            try:
                step = self._steps.send(piece)
            except StopIteration:
                buffer.clear()
                raise ProtocolError("it sent more after the connection had ended") from None
            if type(step) is int:
                self._wanted = step
            else:
                yield step


def unpack(layout: str) -> Steps[tuple[Any, ...]]:
    """Big-endian fields."""
    return struct.unpack(">" + layout, (yield struct.calcsize(">" + layout)))


def pack(layout: str, *fields: Any) -> bytes:
    return struct.pack(">" + layout, *fields)


def sized(what: str, limit: int) -> Steps[bytearray]:
    """Bytes that follow their own length."""
    (length,) = yield from unpack("I")
    expect_at_most(what, length, limit)
    data: bytearray = yield length
    return data


def text(what: str) -> Steps[str]:
    raw = (yield from sized(what, MAX_TEXT_BYTES)).decode("utf-8", "replace")
    return "".join(filter(str.isprintable, raw))[:500]  # it may be shown on a terminal


def skip(length: int) -> Steps[None]:
    while length > 0:
        length -= len((yield min(length, 1 << 16)))


def skip_clipboard() -> Steps[None]:
    (length,) = yield from unpack("3xI")
    expect_at_most("a clipboard text", length, MAX_CLIPBOARD_BYTES)
    yield from skip(length)


def read_fence() -> Steps[tuple[int, bytes]]:
    flags, length = yield from unpack("3xIB")
    expect_at_most("a fence", length, 64)
    return flags, bytes((yield length))


def read_version(side: str) -> Steps[int]:
    """The minor version: 3, 7 or 8."""
    start = yield 4  # so that another protocol's shorter greeting is refused at once
    greeting = start + (yield 8) if start == b"RFB " else start
    major, minor = greeting[4:7], greeting[8:11]
    if not (major.isdigit() and minor.isdigit() and int(major) >= 3):
        raise ProtocolError(f"it is not a VNC {side}: it began with {bytes(greeting)!r}")
    return 8 if int(major) > 3 else int(minor) if int(minor) in (7, 8) else 3


def expect_at_most(what: str, length: int, limit: int) -> None:
    if length > limit:
        raise ProtocolError(f"it sent {what} of {length:,} bytes, over the limit of {limit:,}")


def answer_challenge(password: str, challenge: bytes) -> bytes:
    """VNC authentication, for which only a password's first 8 bytes count."""
    des = require("Crypto.Cipher.DES", "a VNC password")
    key = bytes(int(f"{byte:08b}"[::-1], 2) for byte in password.encode()[:8].ljust(8, b"\0"))
    return bytes(des.new(key, des.MODE_ECB).encrypt(bytes(challenge)))
