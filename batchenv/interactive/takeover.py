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

_REWIND_SECONDS, _SAVE_SECONDS, _MAX_STATES = 3.0, 0.5, 60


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
    """States of the last half minute of play, or of the last moves of a turn-based game."""

    def __init__(self, env: Env, is_turn_based: bool) -> None:
        self._env = env
        self._is_turn_based = is_turn_based
        # Time is counted in moves, or else in seconds of the game.
        self._save_every = 1 if is_turn_based else _SAVE_SECONDS
        self._rewind_by = 1 if is_turn_based else _REWIND_SECONDS
        self._states: collections.deque[tuple[float, EnvState, Score]] = collections.deque(
            maxlen=_MAX_STATES
        )
        self._now = 0.0
        self.refusal = ""  # why the env cannot be saved, once that is known

    def save_if_due(self, score: Score) -> None:
        is_due = not self._states or self._now - self._states[-1][0] >= self._save_every
        if is_due and not self.refusal:
            try:
                self._states.append((self._now, get_state(self._env), score))
            except BatchEnvError as error:
                self.refusal = error.message

    def before_step(self, seconds: float, score: Score) -> None:
        self.save_if_due(score)
        self._now += 1 if self._is_turn_based else seconds

    def forget(self) -> None:
        """The game so far has been abandoned, so a rewind must not lead back into it."""
        self._states.clear()

    def back(self) -> tuple[EnvState, Score] | None:
        """Return the state of a move or a few seconds ago, or the oldest. Forget the later ones."""
        while len(self._states) > 1 and self._now - self._states[-1][0] < self._rewind_by:
            self._states.pop()
        if not self._states or self._states[-1][0] == self._now:
            return None
        self._now, state, score = self._states[-1]
        return state, score
