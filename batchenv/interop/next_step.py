"""Lets rows whose episodes have just ended sit out a step, as next-step autoreset has them do."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.core.env import Env, Idling, can_restart, reset
from batchenv.core.stepper import Stepper, StepResult
from batchenv.errors import UsageError


class NextStepper(Stepper):
    def __init__(self, env: Env, advice: str | None = None) -> None:
        super().__init__(env)
        self._idling = env._idling()
        self._must_restart = False
        if env.num == 1 or Idling.BY_HOLDING in self._idling:
            return
        if self._idling is Idling.NEVER:
            why = (
                "a recorder, a viewer or EpisodeStatistics in this env would take it for a real one"
            )
            fix = "Use Gymnasium's own wrapper for that, above the adapter, or"
        elif not can_restart(env):
            why = "this env's rows can neither wait nor be reset one by one"
            fix = "Give it restart(), or"
        else:
            return
        advice = advice or f"{fix} autoreset_mode='SameStep'"
        raise UsageError(
            f"next-step mode has a filler step after each episode, and {why}. {advice}"
        )

    def step_except(self, ac: Any, held: np.ndarray) -> StepResult:
        """Step all but the rows of ``held``, which give a first observation and a reward of 0."""
        self.start_except(ac, held)
        return self.finish_except(held)

    def start_except(self, ac: Any, held: np.ndarray) -> None:
        flags = held.tolist()
        self._must_restart = False
        if all(flags):
            self.unclaimed = ~held
        elif any(flags) and Idling.BY_HOLDING in self._idling:
            self.start(ac, held)
        else:
            self.start(ac)
            self._must_restart = any(flags)

    def finish_except(self, held: np.ndarray) -> StepResult:
        if self._must_restart:
            reset(self.env, mask=held)
        step = self.finish(held)
        rew = np.array(step.rew)
        rew[held] = 0
        return StepResult(step.ob, rew, *step[2:])
