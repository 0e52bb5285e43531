"""The one thread on which an env or a server does all its networking."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any

_CLOSE_SECONDS = 5.0


class IoThread:
    """An event loop. ``close`` cancels what runs on it, and gives that a moment to say goodbye."""

    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self._started: list[Any] = []  # the loop itself would let a waiting task be collected
        stop = asyncio.Event()
        thread = threading.Thread(
            target=_run, args=(self.loop, stop), name="batchenv-io", daemon=True
        )
        thread.start()
        self.close = weakref.finalize(self, _stop, self.loop, stop, thread, os.getpid())

    def start(self, work: Coroutine[Any, Any, Any]) -> Any:
        """Gives a ``concurrent.futures.Future``."""
        self._started.append(future := asyncio.run_coroutine_threadsafe(work, self.loop))
        return future


def call_soon(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *args: Any) -> None:
    """From any thread. Once the loop has closed, there is nobody left to tell."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(function, *args)


def _run(loop: asyncio.AbstractEventLoop, stop: asyncio.Event) -> None:
    async def serve() -> None:
        await stop.wait()
        for _ in range(2):  # a second round for those that have waited too long in the first
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in others:
                    task.cancel()
                await asyncio.wait(others, timeout=_CLOSE_SECONDS / 3)
        await asyncio.sleep(0)  # transports close their sockets one turn later

    with contextlib.closing(loop):
        loop.run_until_complete(serve())


def _stop(
    loop: asyncio.AbstractEventLoop, stop: asyncio.Event, thread: threading.Thread, pid: int
) -> None:
    if os.getpid() == pid:
        call_soon(loop, stop.set)
        if thread is not threading.current_thread():
            thread.join(_CLOSE_SECONDS)
