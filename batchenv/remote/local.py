"""Remotes on this machine, each in a pool's worker, which ends them however its caller ends."""

from __future__ import annotations

import contextlib
import functools
import secrets
import threading
from collections.abc import Callable
from typing import Any

from batchenv.errors import BatchEnvError
from batchenv.pool.guarded import GuardedProcesses
from batchenv.remote.address import Address

_START_SECONDS = 300.0
_STOP_SECONDS = 15.0


class _Serving(contextlib.AbstractContextManager):  # type: ignore[type-arg]
    """Keeps a server running on a thread, while its process waits for calls."""

    def __init__(self, build: Callable[..., Any], password: str) -> None:
        self.server = build(password=password)
        self.error = ""
        self._thread = threading.Thread(target=self._run, name="batchenv-server", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with self.server:
            try:
                self.server.run()
            except Exception as error:
                self.error = f". Its server stopped: {str(error) or repr(error)}"

    def __exit__(self, *exc_info: object) -> None:
        self.server.stop()
        self._thread.join(_STOP_SECONDS)


class LocalRemotes(GuardedProcesses):
    """``count`` servers from ``build(password=...)``, on free ports of loopback."""

    def __init__(self, build: Callable[..., Any], count: int) -> None:
        self.password = secrets.token_urlsafe(18)
        super().__init__(
            functools.partial(_Serving, build, self.password), count, timeout=_START_SECONDS
        )
        self.addresses: list[Address] = [
            self.run(lambda serving: serving.server.address, row) for row in range(count)
        ]

    def why_it_stopped(self, row: int) -> str:
        try:
            return self.run(lambda serving: serving.error, row)  # type: ignore[no-any-return]
        except BatchEnvError as error:
            return f". Its server stopped: {error.message}"
