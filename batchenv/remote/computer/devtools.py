"""Chromium's DevTools protocol, over the socket that it was started with. No port is opened."""

from __future__ import annotations

import itertools
import json
import socket
from collections.abc import Callable
from typing import Any

from batchenv.errors import EnvError

_SECONDS = 30.0
_LARGEST_BYTES = 1 << 26


class LinkError(EnvError):
    """Chromium has refused a call, or is gone."""


class DevTools:
    """``on_event(method, params, session)`` hears of what comes while a call waits."""

    def __init__(self, link: socket.socket, on_event: Callable[[str, Any, Any], None]) -> None:
        link.settimeout(_SECONDS)
        self._link = link
        self._on_event = on_event
        self._numbers = itertools.count(1)
        self._unread = bytearray()

    def tell(self, method: str, session: str | None = None, /, **params: Any) -> int:
        """Make a call, without waiting for its result."""
        message = {"id": next(self._numbers), "method": method, "params": params}
        message |= {"sessionId": session} if session else {}
        try:
            self._link.sendall(json.dumps(message).encode() + b"\0")
        except OSError as error:
            raise LinkError(f"Chromium has died ({error})") from error
        return message["id"]  # type: ignore[return-value]

    def call(self, method: str, session: str | None = None, /, **params: Any) -> Any:
        number = self.tell(method, session, **params)
        while (message := self._next_message(method)).get("id") != number:
            if "method" in message:
                self._on_event(
                    message["method"], message.get("params", {}), message.get("sessionId")
                )
        if "error" in message:
            raise LinkError(f"Chromium refused {method}: {message['error'].get('message')}")
        return message["result"]

    def _next_message(self, method: str) -> Any:
        try:
            while (end := self._unread.find(0)) < 0:
                if not (more := self._link.recv(1 << 20)):
                    raise ConnectionError("it has closed the connection")
                self._unread += more
                if len(self._unread) > _LARGEST_BYTES:
                    raise ConnectionError(f"its answer is over {_LARGEST_BYTES >> 20} MiB")
        except TimeoutError:
            raise EnvError(f"Chromium has not answered {method} in {_SECONDS:g} s") from None
        except OSError as error:
            raise LinkError(f"Chromium has died ({error})") from error
        message = json.loads(self._unread[:end])
        del self._unread[: end + 1]
        return message

    def close(self) -> None:
        self._link.close()
