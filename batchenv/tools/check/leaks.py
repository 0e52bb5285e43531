"""Looks for what an env leaves behind when it is closed, or piles up as it steps."""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

from batchenv.tools.check.problems import Problem

_ENVS = 3
_BYTES_A_STEP = 100
_LEAST_BYTES = 32_000  # below this, the interpreter's own caches could be the cause
_SECONDS_TO_END = 1.0


def _holdings() -> dict[str, int]:
    gc.collect()
    found = {"threads": threading.active_count()}
    with contextlib.suppress(OSError):
        found["open files or sockets"] = len(os.listdir("/dev/fd"))
    with contextlib.suppress(OSError):
        lists = Path("/proc/self/task").glob("*/children")
        found["processes"] = sum(len(path.read_text().split()) for path in lists)
    return found


def left_behind(live_once: Callable[[], object]) -> Iterator[Problem]:
    """``live_once`` makes, steps and closes an env, and gives it back."""
    before = _holdings()
    # They are kept, since a file that only the garbage collector closes is a leak too.
    closed = [live_once() for _ in range(_ENVS)]
    deadline = time.monotonic() + _SECONDS_TO_END
    while grown := [
        what for what, n in _holdings().items() if n - before.get(what, n) >= len(closed)
    ]:
        if time.monotonic() > deadline:
            break
        time.sleep(0.05)
    for what in grown:
        yield Problem("leak", f"every env leaves {what} behind after close(). End them in close()")


def piling_up(advance: Callable[[], int], steps: int) -> Iterator[Problem]:
    """``advance`` takes ``steps`` steps and starts a new episode."""
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        sizes = []
        for _ in range(4):
            advance()
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        if not was_tracing:
            tracemalloc.stop()
    least = min(after - before for before, after in itertools.pairwise(sizes))
    if least > max(_BYTES_A_STEP * steps, _LEAST_BYTES):
        yield Problem(
            "leak",
            f"memory grows by {least:,} bytes with each reset and {steps} steps. Look for a list "
            "or a cache that is only ever added to, and clear it in reset()",
        )
