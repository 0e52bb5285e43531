"""Decides, by timing both, whether a pool should spin or sleep between steps."""

from __future__ import annotations

import statistics
from collections import deque

_WINDOW_SECONDS = 0.02
_MAX_WINDOWS_BETWEEN_TRIALS = 128


class Pacer:
    """Chooses between spinning and sleeping.

    Spinning saves the cost of waking up on idle cores, but is many times slower on busy ones.
    Inside a container, the system does not report which is the case. So the pacer times the
    caller's whole loop, and occasionally tries the other mode for one window of time. Each failed
    trial delays the next one further, until trials take under 1% of the time.
    """

    def __init__(self, may_spin: bool) -> None:
        self.spin = False
        self._window_start = 0.0
        self._window_end = 0.0 if may_spin else float("inf")
        self._steps = 0
        self._costs: deque[float] = deque(maxlen=5)  # seconds per step, outside of trials
        self._on_trial = False
        self._patience = self._windows_left = 1

    def tick(self, now: float) -> bool:
        """Count a step that starts at ``now``, and return whether to spin for it."""
        if now >= self._window_end:
            if self._steps:
                self._judge((now - self._window_start) / self._steps)
            self._window_start = now
            self._window_end = now + _WINDOW_SECONDS
            self._steps = 0
        self._steps += 1
        return self.spin

    def _judge(self, cost: float) -> None:
        if self._on_trial:
            self._on_trial = False
            if cost < statistics.median_low(self._costs):
                self._costs.clear()
                self._costs.append(cost)
                self._patience = 2  # the win may have been luck, so run another trial soon
            else:
                self.spin = not self.spin
                self._patience = min(4 * self._patience, _MAX_WINDOWS_BETWEEN_TRIALS)
            self._windows_left = self._patience
            return
        # One slow window may be a pause in the caller's loop. Two mean that another program is
        # using the cores.
        self._costs.append(cost)
        *earlier, previous, _ = [cost, cost, *self._costs]
        slowed = min(previous, cost) > 2 * min(earlier)
        if slowed and self.spin:
            self._costs = deque([previous, cost], maxlen=5)
            self._windows_left = 1
        self._windows_left -= 1
        if self._windows_left == 0:
            self._on_trial = True
            self.spin = not self.spin
