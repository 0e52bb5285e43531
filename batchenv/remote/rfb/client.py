"""The viewer's side: the handshake, the server's messages, and what a viewer says."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from batchenv.errors import ProtocolError, RefusedError
from batchenv.remote.events import KeyEvent, PointerEvent
from batchenv.remote.rfb import wire
from batchenv.remote.rfb.decoders import Canvas
from batchenv.remote.rfb.pixels import PixelFormat
from batchenv.remote.rfb.wire import Rect, Steps, pack, unpack

_MAX_RECTS = 256  # beyond which an update's damage is told as one box
_LARGEST_CURSOR = 1024


class Desktop(NamedTuple):
    width: int
    height: int
    pixel_format: bytes
    name: str

    def __bytes__(self) -> bytes:
        name = self.name.encode()
        return pack("HH16sI", self.width, self.height, self.pixel_format, len(name)) + name


class Updated(NamedTuple):
    """The canvas holds a whole update, and stays so until the next event is taken."""

    rects: list[Rect]
    pixels: int
    resized: bool


class Fence(NamedTuple):
    flags: int
    payload: bytes


class CanStream(NamedTuple):
    """The server offers continuous updates."""


def log_in(password: str, highest: int = 8) -> Steps[bool]:
    """The handshake up to, and without, ClientInit. Gives whether it took a password."""
    minor = min((yield from wire.read_version("server")), highest)
    yield b"RFB 003.%03d\n" % minor
    offered = list((yield from unpack("I")) if minor == 3 else (yield (yield 1)[0]))
    if not any(offered):
        raise RefusedError(f"it refused the connection: {(yield from wire.text('a reason'))}")
    security = next((s for s in (wire.NO_SECURITY, wire.VNC_SECURITY) if s in offered), None)
    if security is None:
        raise RefusedError(
            f"it offers only the security types {offered}; set it to VncAuth or to None, and "
            "reach it through an SSH tunnel"
        )
    if minor > 3:
        yield bytes([security])
    if security == wire.VNC_SECURITY:
        yield wire.answer_challenge(password, (yield 16))
    if (security == wire.VNC_SECURITY or minor == 8) and (yield from unpack("I")) != (0,):
        # Its own reason is left out: that is no more than this, and might quote the password.
        raise RefusedError("it refused the password; give the right one as ?password=...")
    return security == wire.VNC_SECURITY


def read_desktop() -> Steps[Desktop]:
    width, height, pixel_format = yield from unpack("HH16s")
    return Desktop(width, height, pixel_format, (yield from wire.text("a desktop's name")))


def read_message(kind: int, canvas: Canvas) -> Steps[Updated | Fence | CanStream | None]:
    """The rest of a server's message, whose first byte was ``kind``."""
    if kind == 0:
        return (yield from _read_update(canvas))
    if kind == 1:  # a colour map, of no use with true colour
        yield from wire.skip(6 * (yield from unpack("xHH"))[1])
    elif kind == 3:
        yield from wire.skip_clipboard()
    elif kind == 150:
        return CanStream()
    elif kind == 248:
        return Fence(*(yield from wire.read_fence()))
    elif kind != 2:  # the bell
        raise ProtocolError(f"it sent a message of the unknown type {kind}")
    return None


def _read_update(canvas: Canvas) -> Steps[Updated]:
    rects: list[Rect] = []
    pixels, resized = 0, False
    for _ in range((yield from unpack("xH"))[0]):
        *box, encoding = yield from unpack("HHHHi")
        rect = Rect(*box)
        if encoding == wire.LAST_RECT:
            break
        if encoding == wire.DESKTOP_SIZE:
            if resized:
                raise ProtocolError("it resized its desktop twice in one update")
            resized = (rect.width, rect.height) != (canvas.width, canvas.height)
            if resized:
                canvas.resize(rect.width, rect.height)
        elif encoding == wire.CURSOR:
            if max(rect.width, rect.height) > _LARGEST_CURSOR:
                raise ProtocolError(f"it sent a cursor of {rect.width}x{rect.height}")
            line = rect.width * canvas.format.size + (rect.width + 7) // 8
            yield from wire.skip(line * rect.height)
        else:
            yield from canvas.draw(rect, encoding)
            pixels += rect.width * rect.height
            rects.append(rect)
            if len(rects) > _MAX_RECTS:
                rects = [wire.bounding(rects)]
    return Updated(rects, pixels, resized)


class RfbClient(wire.Parser):
    """Its events are bytes to send, one ``Desktop``, and then ``Updated``s of ``canvas``."""

    canvas: Canvas

    def __init__(self, password: str, encodings: Sequence[int], highest_version: int = 8) -> None:
        super().__init__(self._run(password, encodings, highest_version))

    def _run(self, password: str, encodings: Sequence[int], highest: int) -> Steps[None]:
        yield from log_in(password, highest)
        yield b"\1"  # shared, or other viewers would be dropped
        desktop = yield from read_desktop()
        self.canvas = canvas = Canvas(desktop.width, desktop.height, PixelFormat())
        yield desktop
        yield b"\0\0\0\0" + bytes(canvas.format) + set_encodings(encodings) + self._request(False)
        is_streaming = False
        while True:
            message = yield from read_message((yield 1)[0], canvas)
            if isinstance(message, Updated):
                # Asked for first, so that the server works while this update is handed on.
                if message.resized:
                    yield (self._stream() if is_streaming else b"") + self._request(False)
                elif not is_streaming:
                    yield self._request(True)
                yield message
            elif isinstance(message, Fence) and message.flags & wire.FENCE_REQUEST:
                flags, payload = message.flags & wire.FENCE_FLAGS, message.payload
                yield pack("B3xIB", 248, flags, len(payload)) + payload
            elif isinstance(message, CanStream):  # a second one says that the stream has stopped
                is_streaming = not is_streaming and wire.CONTINUOUS in encodings
                yield self._stream() if is_streaming else self._request(True)

    def _request(self, incremental: bool) -> bytes:
        return pack("B?4H", 3, incremental, 0, 0, self.canvas.width, self.canvas.height)

    def _stream(self) -> bytes:
        return pack("B?4H", 150, True, 0, 0, self.canvas.width, self.canvas.height)


# A request for one pixel, which a server that is alive must answer.
HEARTBEAT = pack("B?4H", 3, False, 0, 0, 1, 1)


def set_encodings(encodings: Sequence[int]) -> bytes:
    return pack(f"BxH{len(encodings)}i", 2, len(encodings), *encodings)


def input_messages(events: Iterable[KeyEvent | PointerEvent]) -> bytes:
    return b"".join(
        pack("B?2xI", 4, event.down, event.keysym)
        if isinstance(event, KeyEvent)
        else pack("BBHH", 5, event.buttonmask, event.x, event.y)
        for event in events
    )
