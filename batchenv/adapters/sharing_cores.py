"""Pauses torch's idle threads while the envs step, if timing shows that to be faster.

After each operation, torch's OpenMP threads spin for a while, which slows down workers and a twin's
threads. OpenMP can be told to release its threads. It then has to start them again, which costs the
learner time. The number of threads is never changed, since that could change the learner's results.
"""

from __future__ import annotations

import ctypes
import functools
import math
import statistics
import sys
from collections.abc import Callable
from typing import Any

_SOFT_PAUSE = 1
_BLOCK_STEPS, _TRIAL_BLOCKS = 8, 8
_STEPS_BETWEEN_TRIALS = 4000


def learner_has_threads() -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and torch.get_num_threads() > 1


@functools.cache
def _pause_function(torch: Any) -> Callable[[int], int] | None:
    """Return the pause function of the OpenMP library that torch is linked with, or ``None``."""
    try:
        return ctypes.CDLL(torch._C.__file__).omp_pause_resource_all  # type: ignore[no-any-return]
    except (AttributeError, OSError):
        return None


class ThreadPauser:
    """Times the program's loop alternately with and without the pause, and keeps the faster."""

    def __init__(self) -> None:
        self.pauses = False
        self._pause: Callable[[int], int] | None = None
        self._steps = 0  # since the last trial began
        self._last_start = 0.0
        self._periods: tuple[list[float], list[float]] = [], []

    def before_step(self, now: float) -> None:
        self._steps += 1
        if self._steps <= _BLOCK_STEPS * _TRIAL_BLOCKS + 1:
            self._take_part_in_trial(now)
        elif self._steps == _STEPS_BETWEEN_TRIALS:
            self._steps = 0
        if self.pauses and self._pause is not None:
            self._pause(_SOFT_PAUSE)

    def _take_part_in_trial(self, now: float) -> None:
        if self._steps == 1:
            self._pause = _pause_function(sys.modules["torch"]) if learner_has_threads() else None
            self._periods = [], []
        else:
            self._periods[self.pauses].append(now - self._last_start)
        self._last_start = now
        block = (self._steps - 1) // _BLOCK_STEPS
        if block < _TRIAL_BLOCKS:
            self.pauses = self._pause is not None and bool(block % 2)
        else:
            # Use medians, since some of the periods include a whole round of learning.
            without, paused = (statistics.median(each or [math.inf]) for each in self._periods)
            self.pauses = paused < without
