"""Implements next-step autoreset, in which a row skips the step after its episode ends."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.core.env import Env
from batchenv.core.reset import can_restart, reset
from batchenv.core.stepper import Stepper, StepResult
from batchenv.errors import UsageError


class NextStepper(Stepper):
    """A ``Stepper`` in which chosen rows skip a step.

    If the env cannot skip rows, they take a dummy step instead, and are then reset.
    """

    def __init__(
        self, env: Env, advice: str | None = None, *, uncast_actions: bool = False
    ) -> None:
        super().__init__(env, autoreset=False, uncast_actions=uncast_actions)
        self._must_restart = False
        if env.num == 1 or env._stack_traits.can_hold:
            return
        if not env._stack_traits.allows_dummy_steps:
            why = "a recorder or EpisodeStatistics in this env would count it as a real step"
            fix = "Use Gymnasium's own wrapper for that, above the adapter, or"
        elif not can_restart(env):
            why = "this env cannot skip a step in one row, or reset one row alone"
            fix = "Give it restart(), or"
        else:
            return
        advice = advice or f"{fix} autoreset_mode='SameStep'"
        raise UsageError(f"next-step mode has a dummy step after each episode, and {why}. {advice}")

    def step_except(self, ac: Any, held: np.ndarray) -> StepResult:
        """Step all rows except ``held``, which return a first observation and a reward of 0."""
        self.start_except(ac, held)
        return self.finish_except(held)

    def start_except(self, ac: Any, held: np.ndarray) -> None:
        flags = held.tolist()
        self._must_restart = False
        if all(flags):
            self.skip()
        elif any(flags):
            self.start(ac, held)
            self._must_restart = not self.env._stack_traits.can_hold
        else:
            self.start(ac)

    def finish_except(self, held: np.ndarray) -> StepResult:
        if self._must_restart:
            reset(self.env, mask=held)
            self._must_restart = False
        step = self.finish(held)
        rew = np.array(step.rew)
        rew[held] = 0
        return StepResult(step.ob, rew, *step[2:])
