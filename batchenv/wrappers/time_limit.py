"""Cuts episodes short at a number of steps."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.core.env import Env
from batchenv.core.events import Jump, Reset, Step
from batchenv.core.reset import can_restart
from batchenv.core.step_wrapper import StepWrapper
from batchenv.errors import UsageError, whole_number


class TimeLimit(StepWrapper, changes="boundaries", row_state="_steps"):
    """Truncates each episode after ``max_episode_steps`` steps, using ``batchenv.reset``.

    >>> from batchenv.testing import CountingEnv
    >>> env = TimeLimit(CountingEnv(episode_len=100), 1)
    >>> env.act([1])
    >>> env.observe(), env.ending().ob
    ((array([1.], dtype=float32), array([0]), array([ True])), array([1]))
    """

    def __init__(self, env: Env, max_episode_steps: int) -> None:
        super().__init__(env, actions=False)
        self._limit = whole_number("max_episode_steps", max_episode_steps, 1)
        if not can_restart(env):
            raise UsageError(
                f"TimeLimit cannot end the episodes of {type(env).__name__} one by one. "
                "Put the limit on the envs inside it, or give it a method restart(seeds, mask)"
            )
        self._steps = np.zeros(self.num, np.int64)

    def _state_settings(self) -> dict[str, Any]:
        return {"max_episode_steps": self._limit}

    def on_step(self, step: Step) -> None:
        self._steps += 1 if step.all_moved else step.moved
        self._steps[step.ended] = 0
        over = self._steps >= self._limit
        if over.any():
            self.truncate(over)

    def on_reset(self, reset: Reset) -> None:
        self._steps[reset.mask] = 0

    def on_jump(self, jump: Jump) -> None:
        self._steps[jump.mask & jump.first] = 0
