"""Finds the parts of a pool that have finished their step."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import TypeVar

from batchenv.env import Env, Wrapper, expect_env
from batchenv.errors import UsageError, whole_number
from batchenv.pool.channel import wait_for_any
from batchenv.pool.env import _Span
from batchenv.pool.handle import CHECK_SECONDS
from batchenv.wrappers import AsynchronousWrapper

_E = TypeVar("_E", bound=Env)


def ready(parts: Iterable[_E], n: int = 1, timeout: float | None = None) -> list[_E]:
    """Wait until at least ``n`` of ``parts`` have finished their step, and give all that have.

    The one that was stepped longest ago comes first, so a caller that takes only the first ``n``
    starves none. After ``timeout`` seconds it gives what there is. Parts may be wrapped, and may
    belong to different pools; an env in this process is always ready.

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
    spans = [_source(part) for part in parts]
    owners = [(span._crew, span._handles) if isinstance(span, _Span) else None for span in spans]
    deadline = float("inf") if timeout is None else time.monotonic() + timeout
    while True:
        finished, waits = [], []
        for index, owner in enumerate(owners):
            if owner is None:
                finished.append((0.0, index))
                continue
            crew, handles = owner
            for handle in handles:
                crew.check(handle)  # which also holds each worker to its pool's timeout
            busy = [(handle.channel, handle.seen) for handle in handles if handle.pending]
            waits += busy
            if not busy:
                finished.append((handles[0].stepped, index))
        left = deadline - time.monotonic()
        if len(finished) >= n or left <= 0:
            return [parts[index] for _, index in sorted(finished)]
        wait_for_any(waits, min(left, CHECK_SECONDS))


def _source(part: Env) -> Env:
    expect_env(part, "each of parts")
    while isinstance(part, Wrapper):
        if isinstance(part, AsynchronousWrapper):
            raise UsageError(
                "ready cannot see through an AsynchronousWrapper; a pool's parts need none, since "
                "their act returns at once"
            )
        part = part.env
    return part
