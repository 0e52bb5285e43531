"""Keeps one remote connected: the tries at the start, and again after a failure."""

from __future__ import annotations

import asyncio
import concurrent.futures
import itertools
import logging
import time
from collections.abc import Callable

from batchenv.errors import ProtocolError, RefusedError, RemoteError
from batchenv.remote.address import Address
from batchenv.remote.connection import Connection, ConnectionSettings

_log = logging.getLogger("batchenv")


def _pause(tries: int) -> float:
    return min(2 * tries + 1, 10)


class Reconnector:
    """``connection`` is the newest that was opened. ``failure`` is set once none will follow."""

    connection: Connection

    def __init__(
        self, address: Address, settings: ConnectionSettings, on_news: Callable[[], None]
    ) -> None:
        self.address, self._settings, self._on_news = address, settings, on_news
        self.opened: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.failure: RemoteError | None = None

    async def run(self, seed: int | None, start_timeout: float, reconnects: bool) -> None:
        deadline = time.monotonic() + start_timeout
        tries = itertools.count()
        while True:
            is_start = not self.opened.done()
            connection = Connection(self.address, self._settings, self._on_news)
            try:
                seconds = deadline - time.monotonic() if is_start else start_timeout
                await connection.open(seed, seconds)
                if connection.failure is None:
                    self.connection, seed, began = connection, None, time.monotonic()
                    if is_start:
                        self.opened.set_result(None)
                    self._on_news()
                    await connection.watch()
                    if is_start or time.monotonic() - began > _pause(5):
                        tries = itertools.count()
            finally:
                await connection.close()
            failure, pause = connection.failure, _pause(next(tries))
            assert failure is not None
            if not self.opened.done():
                is_hopeless = isinstance(failure, RefusedError | ProtocolError)
                if is_hopeless or time.monotonic() + pause >= deadline:
                    self.opened.set_exception(failure)
                    return
            elif not reconnects or (
                isinstance(failure, RefusedError) and connection is not self.connection
            ):
                self.failure = failure
                self._on_news()
                return
            else:
                _log.warning("%s; trying again in %g s", failure.message, pause)
            await asyncio.sleep(pause)
