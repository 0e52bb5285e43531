"""A policy that plays until a person takes over, and the states that the person can go back to."""

from __future__ import annotations

import collections
import warnings
from typing import Any

import numpy as np

from batchenv.checkpoints.state import EnvState, get_state
from batchenv.core.env import Env
from batchenv.core.layout import ActionCheck
from batchenv.core.policy import Policy, told_of_first
from batchenv.core.wrapper import layers
from batchenv.errors import BatchEnvError
from batchenv.interactive.status import Score

_REWIND_SECONDS, _SAVE_SECONDS, _MOST_STATES = 3.0, 0.5, 60


class Autopilot:
    """The policy is asked at every step, so a recurrent one sees what the person does too."""

    def __init__(self, env: Env, policy: Policy) -> None:
        self._env = env
        self._choose = told_of_first(policy)
        self._check = ActionCheck(env.ac_space, 1)
        self._recorders: list[Any] = [x for x in layers(env) if hasattr(type(x), "annotate")]
        self.is_overruled = False
        if self._recorders and any(leaf.is_object for leaf in self._check.layout.leaves):
            warnings.warn(
                "these actions are not numbers, so the recording will say who acted, but not what "
                "the policy would have done",
                stacklevel=3,
            )

    def action(self, persons: Any) -> Any:
        """That of the person, unless it is ``None``. Recorders are told of both."""
        _, ob, first = self._env.observe()
        own = self._choose(ob, first)
        self.is_overruled = persons is not None
        extras = {"human": np.array([self.is_overruled])}
        for leaf, values in zip(self._check.layout.leaves, self._check(own), strict=True):
            if not leaf.is_object:  # extras are numbers
                extras[leaf.name.replace("action", "policy_act", 1)] = values.astype(leaf.dtype)
        for recorder in self._recorders:
            recorder.annotate(**extras)
        return persons if self.is_overruled else own


class History:
    """States of the last half minute of play. Its times are seconds of the game."""

    def __init__(self, env: Env) -> None:
        self._env = env
        self._states: collections.deque[tuple[float, EnvState, Score]] = collections.deque(
            maxlen=_MOST_STATES
        )
        self._now = 0.0
        self.refusal = ""  # why the env cannot be saved, once that is known

    def before_step(self, seconds: float, score: Score) -> None:
        if not self.refusal and (
            not self._states or self._now - self._states[-1][0] >= _SAVE_SECONDS
        ):
            try:
                self._states.append((self._now, get_state(self._env), score))
            except BatchEnvError as error:
                self.refusal = error.message
        self._now += seconds

    def back(self) -> tuple[EnvState, Score] | None:
        """The state of a few seconds ago, or the oldest. The later ones are forgotten."""
        while len(self._states) > 1 and self._now - self._states[-1][0] < _REWIND_SECONDS:
            self._states.pop()
        if not self._states:
            return None
        self._now, state, score = self._states[-1]
        return state, score
