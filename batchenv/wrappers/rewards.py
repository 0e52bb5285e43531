"""Wrappers that map rewards."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from batchenv.core.env import Env, Observed
from batchenv.core.events import Jump, Reset, Step
from batchenv.core.layout import Leaf
from batchenv.core.saved import Columns, Restore, in_turn
from batchenv.core.step_wrapper import StepWrapper
from batchenv.errors import UsageError
from batchenv.types import Real, TensorType

_REWARD = Leaf(TensorType(Real(), ()), "the reward from func")


class TransformReward(StepWrapper, changes="rewards"):
    """Replaces rewards with ``func(rew)``. ``func`` maps a whole batch, and must not modify it.

    A new env or a forced reset reports a reward of 0. That is not the reward of a step, so it stays
    0.

    >>> from batchenv.testing import CountingEnv
    >>> env = TransformReward(CountingEnv(), lambda rew: rew - 0.5)
    >>> before = env.observe()[0]
    >>> env.act([1])
    >>> before, env.observe()[0]
    (array([0.], dtype=float32), array([0.5], dtype=float32))
    """

    def __init__(self, env: Env, func: Callable[[np.ndarray], Any]) -> None:
        super().__init__(env, keeps="nothing", actions=False)
        self._func = func
        rew, _, first = env.observe()
        # The rows whose reward is no step's, or None if there are none.
        self._unearned: np.ndarray | None = np.asarray(first, bool) & (np.asarray(rew) == 0)

    def on_step(self, step: Step) -> None:
        if self._unearned is not None:
            self._unearned = None if step.all_moved else self._unearned & ~step.moved

    def on_reset(self, reset: Reset) -> None:
        self._unearned = reset.mask if self._unearned is None else self._unearned | reset.mask

    def on_jump(self, jump: Jump) -> None:
        if jump.after_failure:
            self._unearned = None

    def show_observed(self, rew: np.ndarray, ob: Any, first: np.ndarray) -> Observed:
        rew = _REWARD.fit(self._func(rew), self.num).astype(np.float32)
        if self._unearned is not None:
            rew[self._unearned] = 0
        return rew, ob, first

    def _state_settings(self) -> dict[str, Any]:
        return {"func": self._func}

    def _own_state(self) -> Columns:
        unearned = np.zeros(self.num, bool) if self._unearned is None else self._unearned.copy()
        return {**super()._own_state(), "unearned": unearned}

    def _plan_own_state(self, rows: Columns, trusted: bool) -> Restore:
        own = functools.partial(setattr, self, "_unearned", rows["unearned"].copy())
        return in_turn([super()._plan_own_state(rows, trusted), own])


class ClipReward(TransformReward):
    """Clips rewards to the range from ``low`` to ``high``. ``None`` means no bound."""

    def __init__(self, env: Env, low: float | None = -1.0, high: float | None = 1.0) -> None:
        least = -np.inf if low is None else low
        most = np.inf if high is None else high
        if not least <= most:
            raise UsageError(f"ClipReward needs low <= high; got {low} and {high}")
        super().__init__(env, functools.partial(_clip, least, most))


def _clip(least: float, most: float, rew: np.ndarray) -> np.ndarray:
    return np.minimum(np.maximum(rew, least), most)  # type: ignore[no-any-return]
