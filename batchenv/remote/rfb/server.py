"""The server's side: the handshake, and what viewers say."""

from __future__ import annotations

import hmac
import secrets
from typing import NamedTuple

from batchenv.errors import ProtocolError, RefusedError
from batchenv.remote.events import KeyEvent, PointerEvent
from batchenv.remote.rfb import wire
from batchenv.remote.rfb.pixels import PixelFormat
from batchenv.remote.rfb.wire import Rect, Steps, pack, unpack

_MAX_ENCODINGS = 1024


class Encodings(NamedTuple):
    codes: tuple[int, ...]


class Request(NamedTuple):
    incremental: bool
    rect: Rect


class Admitted(NamedTuple):
    """The viewer has given the password, and waits for the desktop's description."""


def admit(password: str, highest: int = 8) -> Steps[None]:
    """The handshake up to, and with, ClientInit. Every viewer shares the desktop."""
    yield b"RFB 003.%03d\n" % highest
    minor = min((yield from wire.read_version("viewer")), highest)
    if minor == 3:
        yield pack("I", wire.VNC_SECURITY)
    else:
        yield bytes([1, wire.VNC_SECURITY])
        if (yield 1)[0] != wire.VNC_SECURITY:
            raise RefusedError("it did not offer a password")
    yield (challenge := secrets.token_bytes(16))
    if not hmac.compare_digest((yield 16), wire.answer_challenge(password, challenge)):
        reason = b"wrong password"
        yield pack("I", 1) + (pack("I", len(reason)) + reason if minor == 8 else b"")
        raise RefusedError("it gave a wrong password")
    yield pack("I", 0)
    yield 1


def read_messages() -> Steps[None]:
    """Yields what the viewer says. The clipboard, and what we never offer, is skipped."""
    while True:
        (kind,) = yield 1
        if kind == 0:
            yield PixelFormat.read((yield 19)[3:])
        elif kind == 2:
            (count,) = yield from unpack("xH")
            wire.expect_at_most("a list of encodings", 4 * count, 4 * _MAX_ENCODINGS)
            yield Encodings((yield from unpack(f"{count}i")))
        elif kind == 3:
            incremental, *box = yield from unpack("?4H")
            yield Request(incremental, Rect(*box))
        elif kind == 4:
            down, code = yield from unpack("?2xI")
            yield KeyEvent(code, down)
        elif kind == 5:
            mask, x, y = yield from unpack("BHH")
            yield PointerEvent(x, y, mask)
        elif kind == 6:
            yield from wire.skip_clipboard()
        elif kind == 150:
            yield 9
        elif kind == 248:
            yield from wire.read_fence()
        else:
            raise ProtocolError(f"it sent a message of the unknown type {kind}")


class RfbServer(wire.Parser):
    """Its events are bytes to send, ``Admitted``, and then the viewer's messages. Feed it nothing
    to have it say hello."""

    def __init__(self, password: str, highest_version: int = 8) -> None:
        super().__init__(self._run(password, highest_version))

    def _run(self, password: str, highest: int) -> Steps[None]:
        yield from admit(password, highest)
        yield Admitted()
        yield from read_messages()
