"""Accepts WebSockets, and lets in those that know the password."""

from __future__ import annotations

import contextlib
import hmac
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import Any

from batchenv.remote.rewarder import messages
from batchenv.system.extras import require

MAX_CONNECTIONS = 256
_QUIET = logging.Logger("batchenv.websockets", logging.CRITICAL)  # probes come and go by design


async def reject(websocket: Any, compose: messages.Composer, reason: str) -> None:
    with contextlib.suppress(Exception):
        await websocket.send(compose(messages.CLOSE, {"message": reason})[1])
        await websocket.close(1000, reason.encode()[:123].decode(errors="ignore"))


def is_observer(websocket: Any) -> bool:
    values = websocket.request.headers.get_all(messages.OBSERVER_HEADER)
    return [value.lower() for value in values] == ["true"]


async def serve_websockets(
    listener: socket.socket,
    password: str,
    attend: Callable[[Any], Awaitable[None]],
    clock: Callable[[], float],
) -> None:
    """Until it is cancelled."""
    expected = messages.authorization(password).encode()

    async def handle(websocket: Any) -> None:
        given = ",".join(websocket.request.headers.get_all("authorization"))
        if not hmac.compare_digest(given.encode(errors="replace"), expected):
            await reject(websocket, messages.Composer(clock), "the password is wrong")
        elif len(server.connections) > MAX_CONNECTIONS:
            await reject(websocket, messages.Composer(clock), "there are too many connections")
        else:
            await attend(websocket)

    server = await require("websockets.asyncio.server", "a rewarder").serve(
        handle,
        sock=listener,
        compression=None,
        max_size=messages.MAX_BYTES,
        close_timeout=0.5,
        logger=_QUIET,
    )
    await server.serve_forever()
