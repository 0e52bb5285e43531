"""Time limits that do not count the time for which the program was stopped."""

from __future__ import annotations

import math
import time

# The longest sleep between two looks at whether what is awaited is still alive and on time.
CHECK_SECONDS = 0.05


class Timeout:
    """A limit of ``seconds``, or none, for a wait that calls ``has_run_out`` as it goes.

    A scheduler may stop a whole job for hours and then resume it, and so may Ctrl-Z or a laptop's
    lid. The clock runs on meanwhile, but whoever is awaited has had no chance to answer. So a long
    gap between two looks counts for only a small part of the limit.
    """

    def __init__(self, seconds: float | None) -> None:
        self._left = math.inf if seconds is None else seconds
        self._longest_gap = min(self._left / 4, 1.0)
        self._last_look = time.monotonic()

    def has_run_out(self) -> bool:
        now = time.monotonic()
        self._left -= min(now - self._last_look, self._longest_gap)
        self._last_look = now
        return self._left <= 0
