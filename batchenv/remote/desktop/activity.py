"""Tells whether a program is at work, from the states of its threads."""

from __future__ import annotations

import os
import time

_POLL_SECONDS = 0.004
_CALM_LOOKS = 3


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4096)
    except OSError:  # it has ended meanwhile, or this system has no /proc
        return b""


def _threads(pid: int) -> list[str]:
    try:
        return [f"/proc/{pid}/task/{name}" for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


class Activity:
    """Of some processes, and those that they have started."""

    def __init__(self, *pids: int) -> None:
        self._pids = pids

    def is_busy(self) -> bool:
        """Whether a thread runs, or waits for a core or for the disk."""
        due = list(self._pids)
        while due:
            threads = _threads(due.pop())
            for thread in threads:
                if _read(f"{thread}/stat").rpartition(b") ")[2][:1] in (b"R", b"D"):
                    return True
                due += map(int, _read(f"{thread}/children").split())
        return False

    def wait_until_calm(self, seconds: float) -> None:
        """One look is not enough, since work may pass from thread to thread while it is taken."""
        deadline, calm = time.monotonic() + seconds, 0
        while calm < _CALM_LOOKS and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            calm = 0 if self.is_busy() else calm + 1
