"""Adapts an env of one row to the old gym interface, as gym3 does."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from batchenv.checkpoints.adapters import Adapter
from batchenv.core.env import Env
from batchenv.core.gym_spaces import to_gym_space
from batchenv.core.stepper import SingleStepper
from batchenv.interop.gym3 import is_installed
from batchenv.system.extras import require


def old_spaces(purpose: str) -> Any:
    """Return gym's ``spaces`` if the program has imported gym, and otherwise Gymnasium's."""
    return (sys.modules.get("gym") or require("gymnasium", purpose)).spaces


class ToGymEnv(Adapter):
    """An env of one row with gym 0.21's interface.

    ``reset()`` returns only the observation, and ``step`` returns four values. For Gymnasium's
    interface, use ``ToGymnasiumEnv``.

    Its spaces are gym's if the program has imported gym, and otherwise Gymnasium's.

    >>> from batchenv.testing import CountingEnv
    >>> env = ToGymEnv(CountingEnv(episode_len=1))
    >>> int(env.reset()), env.step(0)[2]
    (0, True)
    """

    reward_range = (-float("inf"), float("inf"))
    spec = None
    _stepper: SingleStepper
    _whole_attributes = ("_seed",)

    def __init__(self, env: Env) -> None:
        spaces = old_spaces("ToGymEnv")
        self.env = env
        self._stepper = SingleStepper(env)
        self._adapt(env)
        self._seed: int | None = None
        self.observation_space = to_gym_space(env.ob_space, spaces)
        self.action_space = to_gym_space(env.ac_space, spaces)
        self.metadata = {"render.modes": ["human", "rgb_array"]}

    def seed(self, seed: int | None = None) -> list[int | None]:
        """Set the seed of the next ``reset``."""
        self._seed = seed
        return [seed]

    def reset(self, *, seed: int | None = None) -> Any:
        seed, self._seed = self._seed if seed is None else seed, None
        return self._stepper.reset_one(seed, None)[0]

    def step(self, ac: Any) -> tuple[Any, float, bool, dict[str, Any]]:
        ob, rew, terminated, truncated, info = self._stepper.step_one(ac)
        if truncated and not terminated:
            info["TimeLimit.truncated"] = True
        done: Any = terminated or truncated
        if is_installed():  # gym3 returns a NumPy bool, but gym's own checks need a Python bool.
            done = np.bool_(done)
        return self._stepper.deliver((ob, np.float64(rew), done, info))

    def render(self, mode: str = "human") -> Any:
        return self._stepper.frames()[0] if mode == "rgb_array" else None

    def close(self) -> None:
        self.env.close()

    @property
    def unwrapped(self) -> ToGymEnv:
        return self
