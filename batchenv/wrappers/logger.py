"""Logs how an env is doing, one line at a time."""

from __future__ import annotations

import collections
import logging
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from batchenv.core.env import Env, Observed
from batchenv.errors import number
from batchenv.wrappers.tracker import Tracker

_log = logging.getLogger("batchenv")
_LAGS = ("observation", "action", "reward", "rewarder_message")
_TRAFFIC = {"updates": "n", "bytes": "bytes", "pixels": "pixels"}
_REACTION = ("observation", "processing", "thinking", "action")


class Logger(Tracker):
    """Gives ``log`` a line every ``print_frequency`` seconds: speed, rewards, and where the infos
    have them, a remote's traffic and lags. By default, that is ``logging`` at level INFO."""

    _passes_steps_on = True

    def __init__(
        self,
        env: Env,
        print_frequency: float = 5.0,
        *,
        log: Callable[[str], object] = _log.info,
        clock: Callable[[], float] = time.time,
    ) -> None:
        super().__init__(env)
        self._strict_actions, self._recipe = env._strict_actions, env._recipe
        self._period = number("print_frequency", print_frequency, 0)
        self._log, self._clock = log, clock
        self._total = 0.0
        self._returned: float | None = None
        self._start_period(clock())

    def _start_period(self, now: float) -> None:
        self._began = now
        self._sums: collections.Counter[str] = collections.Counter()
        self._lags: dict[str, list[float]] = collections.defaultdict(lambda: [0, 0.0, 0.0])

    def _add_lag(self, name: str, seconds: float) -> None:
        moments = self._lags[name]
        moments[:] = moments[0] + 1, moments[1] + seconds, moments[2] + seconds * seconds

    def act(self, ac: Any) -> None:
        if self._returned is not None and not self._is_behind:
            self._add_lag("thinking", self._clock() - self._returned)
        super().act(ac)

    def _on_step(self, observed: Observed, moved: np.ndarray | None) -> Observed:
        self._returned = now = self._clock()
        rew = observed[0] if moved is None else observed[0][moved]
        self._total += (reward := float(np.sum(rew)))
        self._sums.update({"steps": 1, "reward": reward})  # type: ignore[arg-type]
        for info in () if self.env._has_no_infos() else self.env.get_info():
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
        return observed

    def _on_restart(self, mask: np.ndarray) -> None:
        self._returned = None

    def _line(self, seconds: float) -> str:
        sums, means = self._sums, {}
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
