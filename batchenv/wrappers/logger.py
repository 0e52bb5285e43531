"""Logs how an env is doing, one line at a time."""

from __future__ import annotations

import collections
import logging
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from batchenv.core.env import Env
from batchenv.core.events import Event, Reset, Step
from batchenv.core.step_wrapper import StepWrapper
from batchenv.errors import number

_log = logging.getLogger("batchenv")
_LAGS = ("observation", "action", "reward", "rewarder_message")
_TRAFFIC = {"updates": "n", "bytes": "bytes", "pixels": "pixels"}
_REACTION = ("observation", "processing", "thinking", "action")


class Logger(StepWrapper, changes=()):
    """Calls ``log`` with a line of statistics every ``print_frequency`` seconds.

    The line has the speed and the rewards, and a remote env's traffic and lags if the infos report
    them. By default, ``log`` writes to ``logging`` at level INFO.
    """

    _infos: list[dict[str, Any]]  # set by `prefetch`; a checkpoint must know it for ours

    def __init__(
        self,
        env: Env,
        print_frequency: float = 5.0,
        *,
        log: Callable[[str], object] = _log.info,
        clock: Callable[[], float] = time.time,
    ) -> None:
        super().__init__(env, actions=False)
        self._period = number("print_frequency", print_frequency, 0)
        self._log = log
        self._clock = clock
        self._total = 0.0
        self._returned: float | None = None  # when the last step was seen
        self._start_period(clock())

    def _start_period(self, now: float) -> None:
        self._began = now
        self._sums: collections.Counter[str] = collections.Counter()
        # For each kind of lag: how many there were, their sum, and the sum of their squares.
        self._lags: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(3))

    def _add_lag(self, name: str, seconds: float) -> None:
        self._lags[name] += 1, seconds, seconds * seconds

    def before_step(self) -> None:
        if self._returned is not None:
            self._add_lag("thinking", self._clock() - self._returned)

    def prefetch(self, event: Event) -> None:
        self._infos = event.infos if isinstance(event, Step) and event.has_infos else []

    def on_step(self, step: Step) -> None:
        self._returned = now = self._clock()
        reward = float(np.sum(step.rew))
        self._total += reward
        self._sums.update({"steps": 1, "reward": reward})  # type: ignore[arg-type]
        for info in self._infos:
            for name, key in _TRAFFIC.items():
                if (count := info.get(f"stats.vnc.updates.{key}")) is not None:
                    self._sums[name] += count
            for name in _LAGS:
                if (bounds := info.get(f"stats.gauges.diagnostics.lag.{name}")) is not None:
                    self._add_lag(name, bounds[1])
            if (available := info.get("throttle.observation.available_at")) is not None:
                self._add_lag("processing", now - available)
        if now - self._began >= max(self._period, 1e-9):
            self._log(self._line(now - self._began))
            self._start_period(now)

    def on_reset(self, reset: Reset) -> None:
        self._returned = None

    def _line(self, seconds: float) -> str:
        sums = self._sums
        means = {}
        parts = [f"fps={sums['steps'] / seconds:.2f}", f"n={self.num}"]
        parts += [f"vnc_{name}_ps={sums[name] / seconds:.1f}" for name in _TRAFFIC if name in sums]
        parts += [f"reward_ps={sums['reward'] / seconds:.4g}", f"reward_total={self._total:.6g}"]
        for name, (count, total, squares) in sorted(self._lags.items()):
            means[name] = mean = total / count
            spread = max(squares / count - mean * mean, 0) ** 0.5
            parts.append(f"{name}_lag={mean * 1e3:.2f}±{spread * 1e3:.2f}ms")
        if "observation" in means and "action" in means:
            parts.append(f"reaction_time={sum(means.get(n, 0) for n in _REACTION) * 1e3:.2f}ms")
        return " ".join(parts)
