"""Accepts VNC viewers, as far as their password."""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import Callable
from typing import Any

from batchenv.errors import RemoteError
from batchenv.remote.rfb.server import Admitted, RfbServer

_log = logging.getLogger("batchenv.server")
MAX_VIEWERS = 64
HANDSHAKE_SECONDS = 60.0  # a person may have to type the password


class Viewer(asyncio.Protocol):
    """A subclass hears of the viewer only once it has given the password."""

    highest_version = 8

    def __init__(self, password: str, viewers: list[Any]) -> None:
        self._rfb, self._viewers = RfbServer(password, self.highest_version), viewers
        self.is_admitted = False

    def on_admitted(self) -> None:
        raise NotImplementedError

    def on_message(self, message: Any) -> None:
        raise NotImplementedError

    def write(self, data: bytes) -> None:
        self.transport.write(data)

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self._deadline = asyncio.get_running_loop().call_later(HANDSHAKE_SECONDS, transport.abort)
        if len(self._viewers) >= MAX_VIEWERS:  # strangers must not be able to keep others out
            next((v for v in self._viewers if not v.is_admitted), self).drop()
        self._viewers.append(self)
        self.data_received(b"")

    def drop(self) -> None:
        self.transport.abort()
        if self in self._viewers:
            self._viewers.remove(self)

    def data_received(self, data: bytes) -> None:
        try:
            for event in () if self.transport.is_closing() else self._rfb.feed(data):
                if isinstance(event, bytes):
                    self.write(event)
                elif isinstance(event, Admitted):
                    self._deadline.cancel()
                    self.is_admitted = True
                    self.on_admitted()
                else:
                    self.on_message(event)
        except RemoteError as error:
            _log.info("dropped a viewer: %s", error)
            self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self._deadline.cancel()
        self.drop()


async def serve_viewers(
    listener: socket.socket, new: Callable[[], Viewer], viewers: list[Any]
) -> None:
    """Until it is cancelled."""
    server = await asyncio.get_running_loop().create_server(new, sock=listener)
    try:
        await asyncio.Event().wait()
    finally:
        server.close()
        for viewer in list(viewers):
            viewer.drop()
