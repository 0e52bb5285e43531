"""One kept-alive HTTP connection, with a time limit on each request and a limit on its reply."""

from __future__ import annotations

import http.client
import select
import time
import urllib.parse

from batchenv.errors import RemoteError, UsageError

LARGEST_REPLY = 1 << 31


class HttpLink:
    """It uses no proxy, follows no redirect, and never sends a request twice."""

    def __init__(self, url: str, timeout: float | None, port: int | None = None) -> None:
        try:
            parts = urllib.parse.urlsplit(url)
            kind = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}[
                parts.scheme
            ]
            if not parts.hostname or parts.query or parts.username is not None:
                raise ValueError
            self._connection = kind(parts.hostname, parts.port or port, timeout=timeout)
        except (ValueError, KeyError, TypeError, AttributeError, http.client.InvalidURL):
            raise UsageError(
                "an address must be like http://localhost:5000, with no ? or @"
            ) from None
        self._prefix, self._timeout = parts.path.rstrip("/"), timeout
        self._name = f"{parts.scheme}://{parts.hostname}:{self._connection.port}{self._prefix}"

    def __str__(self) -> str:
        return self._name

    def request(
        self,
        method: str,
        path: str,
        body: bytes | None = None,
        headers: dict[str, str] | None = None,
    ) -> tuple[int, bytes]:
        connection, began = self._connection, time.monotonic()
        try:
            if connection.sock is not None and _has_news(connection.sock.fileno()):
                connection.close()  # the server has hung up since the last reply
            connection.request(method, self._prefix + path or "/", body, headers or {})
            reply, pieces, size = connection.getresponse(), [], 0
            for piece in iter(lambda: reply.read(1 << 24), b""):
                if (size := size + len(piece)) > LARGEST_REPLY:
                    raise OSError(f"its reply is over the limit of {LARGEST_REPLY:,} bytes")
                if self._timeout is not None and time.monotonic() - began > self._timeout:
                    raise TimeoutError
                pieces.append(piece)
            if reply.length:
                raise OSError("its reply was cut short")
            return reply.status, b"".join(pieces)
        except BaseException as error:
            connection.close()
            if isinstance(error, TimeoutError):
                raise RemoteError(f"{self} has not answered in {self._timeout:g} s") from None
            if isinstance(error, OSError | http.client.HTTPException):
                raise RemoteError(f"the request to {self} failed: {error}") from None
            raise

    def close(self) -> None:
        self._connection.close()


def _has_news(fd: int) -> bool:
    if not hasattr(select, "poll"):
        return bool(select.select([fd], [], [], 0)[0])
    poller = select.poll()  # select refuses a descriptor above 1023
    poller.register(fd, select.POLLIN)
    return bool(poller.poll(0))
