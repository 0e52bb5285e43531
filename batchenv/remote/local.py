"""Remotes on this machine, each in a pool's worker, which ends them however its caller ends."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable
from typing import Any

from batchenv.envs.testing import TimingEnv
from batchenv.errors import BatchEnvError
from batchenv.pool.env import PoolEnv
from batchenv.remote.address import Address
from batchenv.types import discrete_scalar

_START_SECONDS = 300.0
_STOP_SECONDS = 15.0


class _Host(TimingEnv):
    """Keeps a server running on a thread, while the worker waits for calls."""

    def __init__(self, build: Callable[..., Any], password: str) -> None:
        super().__init__(discrete_scalar(1))
        self._server, self._error = build(password=password), ""
        self._thread = threading.Thread(target=self._run, name="batchenv-server", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with self._server:
            try:
                self._server.run()
            except Exception as error:
                self._error = f". Its server stopped: {str(error) or repr(error)}"

    def address(self) -> list[Address]:
        return [self._server.address]

    def error(self) -> list[str]:
        return [self._error]

    def _release(self) -> None:
        self._server.stop()
        self._thread.join(_STOP_SECONDS)


class LocalRemotes:
    """``count`` servers from ``build(password=...)``, on free ports of loopback."""

    def __init__(self, build: Callable[..., Any], count: int) -> None:
        self.password = password = secrets.token_urlsafe(18)
        self._pool = PoolEnv(
            lambda rows: _Host(build, password), count, count, timeout=_START_SECONDS
        )
        self.addresses: list[Address] = self._pool.callmethod("address")

    def why_it_stopped(self, row: int) -> str:
        try:
            return self._pool.parts[row].callmethod("error")[0]  # type: ignore[no-any-return]
        except BatchEnvError as error:
            return f". Its server stopped: {error.message}"

    def __enter__(self) -> LocalRemotes:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._pool.close()
