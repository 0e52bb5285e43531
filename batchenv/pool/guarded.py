"""Runs code that may crash or hang in a pool's worker, to get its timeout and clean-up."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from batchenv.core.env import Env, Observed
from batchenv.pool.env import PoolEnv
from batchenv.types import discrete_scalar

Opener = Callable[[], contextlib.AbstractContextManager[Any]]


class GuardedProcesses(contextlib.AbstractContextManager):  # type: ignore[type-arg]
    """``count`` processes, each of which enters ``open()`` and holds the result until closed.

    Any failure in a process is raised as a ``SubprocError``.
    """

    def __init__(self, open: Opener, count: int = 1, *, timeout: float | None) -> None:
        self._pool = PoolEnv(lambda rows: _Holder(open), count, count, timeout=timeout)

    def run(self, function: Callable[[Any], Any], index: int = 0) -> Any:
        """Return ``function(held)``, where ``held`` is the object that process ``index`` holds."""
        return self._pool.parts[index].callmethod("run", [function])[0]

    def close(self) -> None:
        self._pool.close()

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class _Holder(Env):
    """A dummy env that holds the opened object. It is never stepped."""

    def __init__(self, open: Opener) -> None:
        super().__init__(discrete_scalar(1), discrete_scalar(1), 1)
        self._stack = contextlib.ExitStack()
        self._held = self._stack.enter_context(open())

    def observe(self) -> Observed:
        return np.zeros(1, np.float32), np.zeros(1, np.int64), np.ones(1, bool)

    def run(self, functions: list[Callable[[Any], Any]]) -> list[Any]:
        return [functions[0](self._held)]

    def _release(self) -> None:
        self._stack.close()
