"""Stands between a person's viewer and a VNC server, and records both directions."""

from __future__ import annotations

import asyncio
import logging
from typing import Any, Protocol

from batchenv.errors import RecordingError, RemoteError
from batchenv.remote.address import Address
from batchenv.remote.connection import explain
from batchenv.remote.demo.session import Session
from batchenv.remote.rfb import client, wire
from batchenv.remote.rfb.pixels import PixelFormat
from batchenv.remote.rfb.server import Encodings, Request
from batchenv.remote.server.viewers import Viewer

_log = logging.getLogger("batchenv.server")
_CONNECT_SECONDS = 10.0
_MAX_UNSENT_BYTES = 1 << 22
# What playback can decode, and the levels of compression. With no quality, there is no JPEG.
_PLAYABLE = {
    wire.RAW,
    wire.COPY_RECT,
    wire.ZLIB,
    wire.TIGHT,
    wire.ZRLE,
    wire.DESKTOP_SIZE,
    wire.LAST_RECT,
    *range(-256, -246),
}
# The handshakes as they are recorded: challenge and response are blank, so no password is in them.
_SERVER_HELLO = b"RFB 003.003\n" + wire.pack("I16xI", wire.VNC_SECURITY, 0)
_CLIENT_HELLO = b"RFB 003.003\n"


class SessionKeeper(Protocol):
    """What a proxied viewer needs of the recorder that it belongs to."""

    upstream: Address

    def open_session(self, has_password: bool) -> Session: ...
    def close_session(self, session: Session) -> None: ...
    def fail(self, error: RecordingError) -> None: ...


class ProxiedViewer(Viewer):
    highest_version = 3

    def __init__(self, recorder: SessionKeeper, password: str, viewers: list[Any]) -> None:
        super().__init__(password, viewers)
        self._recorder, self._password = recorder, password
        self._session: Session | None = None
        self._upstream: asyncio.StreamWriter | None = None
        self._relay: asyncio.Task[None] | None = None
        self._can_write = asyncio.Event()
        self._can_write.set()

    def on_admitted(self) -> None:
        self._relay = asyncio.get_running_loop().create_task(self._run())

    async def _run(self) -> None:
        recorder = self._recorder
        try:
            reader, has_password = await asyncio.wait_for(self._log_in(), _CONNECT_SECONDS)
            self._session = session = recorder.open_session(has_password)
            session.server.write(_SERVER_HELLO)
            session.client.write(_CLIENT_HELLO + bytes(16 * has_password) + b"\1")
            while data := await reader.read(1 << 18):
                session.server.write(data)
                self.write(data)
                await self._can_write.wait()
        except RecordingError as error:
            recorder.fail(error)
        except (OSError, asyncio.TimeoutError, asyncio.IncompleteReadError) as error:
            _log.warning(
                "a viewer cannot be connected to %s: %s", recorder.upstream, explain(error)
            )
        finally:
            self.transport.close()
            if self._upstream is not None:
                self._upstream.close()
            if self._session is not None:
                ended, self._session = self._session, None
                recorder.close_session(ended)

    async def _log_in(self) -> tuple[asyncio.StreamReader, bool]:
        upstream = self._recorder.upstream
        reader, self._upstream = await asyncio.open_connection(upstream.host, upstream.vnc_port)
        steps, piece = client.log_in(self._password, 3), None
        try:
            while True:
                step, piece = steps.send(piece), None
                if isinstance(step, bytes):
                    self._upstream.write(step)
                else:
                    piece = await reader.readexactly(step)
        except StopIteration as end:
            self._upstream.write(b"\1")  # always shared, or the rewarder would lose its view
            return reader, end.value

    def on_message(self, message: Any) -> None:
        if self._session is None or self._upstream is None:
            raise RemoteError("it sent a message before the handshake had finished")
        if isinstance(message, PixelFormat):
            data = bytes(4) + bytes(message.expect_true_colour())
        elif isinstance(message, Encodings):
            # The cursor always, which keeps it out of the frames.
            data = client.set_encodings(
                [*filter(_PLAYABLE.__contains__, message.codes), wire.CURSOR]
            )
        elif isinstance(message, Request):
            data = wire.pack("B?4H", 3, message.incremental, *message.rect)
        else:
            data = client.input_messages([message])
        try:
            self._session.client.write(data)
        except RecordingError as error:
            self._recorder.fail(error)
        self._upstream.write(data)
        if self._upstream.transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
            raise RemoteError("the server has stopped reading")

    def pause_writing(self) -> None:
        self._can_write.clear()

    def resume_writing(self) -> None:
        self._can_write.set()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        if self._relay is not None:
            self._relay.cancel()
