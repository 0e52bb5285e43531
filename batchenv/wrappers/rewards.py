"""Wrappers that map rewards."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from batchenv.core.env import Ending, Env, Observed, Tickets, Wrapper, restart_mask
from batchenv.core.layout import Leaf
from batchenv.errors import UsageError
from batchenv.types import Real, TensorType

_REWARD = Leaf(TensorType(Real(), ()), "the reward from func")


class TransformReward(Wrapper):
    """Gives ``func(rew)``, where ``func`` maps a whole batch and leaves its argument alone.

    The 0 of a new env or a forced reset is no step's reward, and stays 0.

    >>> from batchenv.testing import CountingEnv
    >>> env = TransformReward(CountingEnv(), lambda rew: rew - 0.5)
    >>> before = env.observe()[0]
    >>> env.act([1])
    >>> before, env.observe()[0]
    (array([0.], dtype=float32), array([0.5], dtype=float32))
    """

    _passes_steps_on = True

    def __init__(self, env: Env, func: Callable[[np.ndarray], Any]) -> None:
        super().__init__(env)
        self._func = func
        rew, _, first = env.observe()
        self._unearned: np.ndarray | None = np.asarray(first, bool) & (np.asarray(rew) == 0)

    def act(self, ac: Any) -> None:
        if self._unearned is None:
            return self.env.act(ac)
        tickets = Tickets(self.env)
        before = tickets.now()
        try:
            self.env.act(ac)
            self._unearned = None
        except KeyboardInterrupt:
            if tickets.now() != before:
                self._unearned = None
            raise

    def _act_except(self, ac: Any, held: np.ndarray) -> None:
        self.env._act_except(ac, held)
        self._unearned = None if self._unearned is None else self._unearned & held

    def observe(self) -> Observed:
        rew, ob, first = self.env.observe()
        rew = _REWARD.fit(self._func(rew), self.num).astype(np.float32)
        if self._unearned is not None:
            rew[self._unearned] = 0
        return rew, ob, first

    def ending(self) -> Ending:
        return self.env.ending()

    def callmethod(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        results = self.env.callmethod(method, *args, **kwargs)
        if method == "restart":
            mask = restart_mask(args, kwargs)
            self._unearned = mask if self._unearned is None else self._unearned | mask
        return results


class ClipReward(TransformReward):
    """Clips rewards to ``low`` and ``high``. ``None`` is no bound."""

    def __init__(self, env: Env, low: float | None = -1.0, high: float | None = 1.0) -> None:
        least, most = -np.inf if low is None else low, np.inf if high is None else high
        if not least <= most:
            raise UsageError(f"ClipReward needs low <= high; got {low} and {high}")
        super().__init__(env, lambda rew: np.minimum(np.maximum(rew, least), most))
