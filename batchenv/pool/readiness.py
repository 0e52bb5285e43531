"""Finds the parts of a pool that have finished their step."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from typing import Any, TypeVar

from batchenv.core.concat import ConcatEnv
from batchenv.core.env import Env, expect_env
from batchenv.core.wrapper import Wrapper
from batchenv.errors import UsageError, number, whole_number
from batchenv.pool.env import WorkerBatch
from batchenv.pool.group import WorkerGroup
from batchenv.pool.handle import READY, WorkerHandle
from batchenv.system.locks import Locks, one_thread_at_a_time
from batchenv.system.timeouts import CHECK_SECONDS
from batchenv.wrappers import AsynchronousWrapper

_E = TypeVar("_E", bound=Env)
_MIXED_SECONDS = 0.001  # the polling interval, since no call can wait on both local and Ray workers


def ready(parts: Iterable[_E], n: int = 1, timeout: float | None = None) -> list[_E]:
    """Wait until at least ``n`` of ``parts`` have finished their step, and return all that have.

    The part that was stepped longest ago comes first, so a caller that takes only the first ``n``
    starves none. After ``timeout`` seconds, the parts that are ready are returned even if there are
    fewer than ``n``. Parts may be wrapped or joined, and may belong to different pools. An env in
    this process is always ready.

    >>> from batchenv import PoolEnv
    >>> from batchenv.testing import CountingEnv
    >>> with PoolEnv(lambda rows: CountingEnv(num=len(rows)), num=4, workers=2) as pool:
    ...     for _ in range(10):
    ...         for part in ready(pool.parts, 1):
    ...             rew, ob, first = part.observe()
    ...             part.act([0, 0])
    """
    if isinstance(parts, Env):
        raise UsageError("ready takes a list of envs; pass pool.parts")
    parts = list(parts)
    if whole_number("n", n, 0) > len(parts):
        raise UsageError(f"n is {n}, but there are only {len(parts)} parts")
    if timeout is not None and timeout != math.inf:
        number("timeout", timeout, 0)
    watch = _Watch([_workers(part) for part in parts])
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    return [parts[index] for index in watch.wait(n, deadline)]


class _Watch:
    """Waits on the workers of several parts at once."""

    def __init__(self, workers: list[list[tuple[WorkerGroup, WorkerHandle]]]) -> None:
        self._workers = workers
        handles = {handle for pairs in workers for _, handle in pairs}
        # Take the locks in the order of their rows, as every other call does, to avoid deadlock.
        self._locks = Locks(h.lock for h in sorted(handles, key=lambda h: h.rows.start))

    @one_thread_at_a_time
    def wait(self, n: int, deadline: float) -> list[int]:
        """Return the indices of the finished parts, once there are ``n`` or time is up."""
        return _wait(self._workers, n, deadline)


def _wait(
    workers: list[list[tuple[WorkerGroup, WorkerHandle]]], n: int, deadline: float
) -> list[int]:
    while True:
        kinds: dict[Any, list[WorkerHandle]] = {}
        for pairs in workers:
            for _, handle in pairs:
                if handle.owes_a_reply:
                    kinds.setdefault(type(handle.channel), []).append(handle)
        for kind, handles in kinds.items():
            kind.refresh([handle.channel for handle in handles])
        now = time.monotonic()
        finished = []
        for index, pairs in enumerate(workers):
            for group, handle in pairs:
                if handle.state is not READY and handle.needs_check(now):
                    group.check(handle)  # this also enforces the pool's timeout
            if not any(handle.owes_a_reply for _, handle in pairs):
                finished.append((pairs[0][1].stepped_at if pairs else 0.0, index))
        if len(finished) >= n or now >= deadline:
            return [index for _, index in sorted(finished)]
        seconds = min(deadline - now, CHECK_SECONDS if len(kinds) == 1 else _MIXED_SECONDS)
        for kind, handles in kinds.items():
            if waits := [
                (handle.channel, handle.seen) for handle in handles if handle.owes_a_reply
            ]:
                kind.wait_for_any(waits, seconds)


def _workers(part: Env) -> list[tuple[WorkerGroup, WorkerHandle]]:
    """Return the workers that ``part`` has to wait for."""
    expect_env(part, "each of parts")
    while isinstance(part, Wrapper):
        if isinstance(part, AsynchronousWrapper):
            raise UsageError(
                "ready does not support an AsynchronousWrapper; a pool's parts do not need one, "
                "since their act returns at once"
            )
        part = part.env
    if isinstance(part, ConcatEnv):
        return [pair for env in part.envs for pair in _workers(env)]
    if not isinstance(part, WorkerBatch):
        return []
    return [(part._workers.group, handle) for handle in part._workers.handles]
