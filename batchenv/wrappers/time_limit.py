"""Cuts episodes short at a number of steps."""

from __future__ import annotations

import numpy as np

from batchenv.core.env import EXTEND, Env, Observed, can_restart, is_real_time, reset
from batchenv.errors import UsageError, whole_number
from batchenv.wrappers.tracker import Tracker


class TimeLimit(Tracker):
    """Truncates each episode after ``max_episode_steps`` steps, by ``batchenv.reset``.

    >>> from batchenv.testing import CountingEnv
    >>> env = TimeLimit(CountingEnv(episode_len=100), 1)
    >>> env.act([1])
    >>> env.observe(), env.ending().ob
    ((array([1.], dtype=float32), array([0]), array([ True])), array([1]))
    """

    def __init__(self, env: Env, max_episode_steps: int) -> None:
        super().__init__(env)
        self._limit = whole_number("max_episode_steps", max_episode_steps, 1)
        if not can_restart(env):
            raise UsageError(
                f"TimeLimit cannot end the episodes of {type(env).__name__} one by one. "
                "Put the limit on the envs inside it, or give it a method restart(seeds, mask)"
            )
        self._strict_actions = env._strict_actions
        self._is_real_time = is_real_time(env)
        self._steps = np.zeros(self.num, np.int64)
        self._rew: np.ndarray | None = None  # of the step, where a reset has since zeroed some

    def _on_step(self, observed: Observed, moved: np.ndarray | None) -> Observed:
        rew, _, first = observed
        if moved is not None and self._rew is not None:
            rew = self._rew = np.where(moved, rew, self._rew)
        else:
            self._rew = None
        self._steps += 1
        self._steps[np.asarray(first, bool)] = 0
        over = self._steps >= self._limit
        if not over.any():
            return observed
        self._rew = np.array(rew)
        reset(self.env, mask=over)
        self._steps[over] = 0
        if self._is_real_time:
            self.env.callmethod(EXTEND)
        observed = self.env.observe()
        if self._is_real_time:  # rewards and endings may have come meanwhile
            self._rew = np.where(over, self._rew + observed[0], observed[0])
            self._steps[observed[2]] = 0
        return observed

    def _on_restart(self, mask: np.ndarray) -> None:
        self._steps[mask] = 0
        if self._rew is not None:
            self._rew[mask] = 0

    def _show(self, observed: Observed) -> Observed:
        return observed if self._rew is None else (self._rew.copy(), *observed[1:])
