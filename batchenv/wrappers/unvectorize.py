"""One row by ``reset`` and ``step``."""

from __future__ import annotations

from typing import Any

from batchenv.core.env import Env
from batchenv.core.stepper import SingleStepper


class Unvectorize:
    """An env of one row with Gymnasium's calls and no batch axis, which needs no Gymnasium.

    >>> from batchenv.testing import CountingEnv
    >>> env = Unvectorize(CountingEnv(episode_len=1))
    >>> env.reset()[1], env.step(1)[1:]
    ({}, (1.0, False, True, {}))
    """

    def __init__(self, env: Env) -> None:
        self._stepper = SingleStepper(env)
        self.env = env
        self.ob_space = env.ob_space
        self.ac_space = env.ac_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        return self._stepper.reset_one(seed, options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._stepper.hand_over(self._stepper.step_one(action))

    def close(self) -> None:
        self.env.close()
