"""Counts the cores that this process may use, and shares rows among workers."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path


def allowed_cores() -> list[int]:
    """Return the ids of the cores in this process's affinity mask."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def usable_cores(root: Path = Path("/")) -> int:
    """Return the size of the affinity mask, or a container's CPU quota if that is less."""
    return max(1, min([len(allowed_cores()), *map(math.ceil, _quotas(root))]))


def _quotas(root: Path) -> Iterator[float]:
    base = root / "sys/fs/cgroup"
    groups = {Path()}
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            controllers, _, path = line.partition(":")[2].partition(":")
            if not controllers or "cpu" in controllers.split(","):
                own = Path(path.lstrip("/"))
                groups |= {own, *own.parents}
    for group in groups:
        version_2 = [base / group / "cpu.max"]
        version_1 = [base / "cpu" / group / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in (version_2, version_1):
            # A cgroup without a limit has "max" or -1 as its quota.
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0 and period > 0:
                    yield quota / period


def split_rows(num: int, workers: int, together: int = 1) -> list[range]:
    """Split ``num`` rows into at most ``workers`` non-empty ranges, as evenly as possible.

    Each range starts at a multiple of ``together``.

    >>> split_rows(7, 3), split_rows(6, 2, together=2)
    ([range(0, 2), range(2, 4), range(4, 7)], [range(0, 2), range(2, 6)])
    """
    groups = -(-num // together)
    workers = min(workers, groups)
    starts = [groups * index // workers * together for index in range(workers)]
    return list(map(range, starts, [*starts[1:], num]))
