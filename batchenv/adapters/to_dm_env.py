"""Shows one row as a ``dm_env.Environment``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from batchenv import types_np
from batchenv.checkpoints.adapters import Adapter
from batchenv.core.env import Env
from batchenv.core.stepper import SingleStepper
from batchenv.errors import UsageError
from batchenv.system.extras import require
from batchenv.types import Discrete, ObjectType, TensorType, gym_kind, multimap

if TYPE_CHECKING:
    import dm_env
else:
    dm_env = require("dm_env", "ToDmEnv")


class ToDmEnv(Adapter, dm_env.Environment):  # type: ignore[misc]
    """An env of one row as a ``dm_env.Environment``. A truncated episode ends with discount 1.

    >>> from batchenv.testing import CountingEnv
    >>> env = ToDmEnv(CountingEnv(episode_len=1))
    >>> env.reset().first(), env.step(1).last()
    (True, True)
    """

    _stepper: SingleStepper
    _whole_attributes = ("_is_between_episodes",)

    def __init__(self, env: Env) -> None:
        self._stepper = SingleStepper(env)
        self._adapt(env)
        self.env = env
        self._specs = multimap(_spec, env.ob_space), multimap(_spec, env.ac_space)
        self._is_between_episodes = True

    def reset(self) -> Any:
        ob = self._stepper.reset_one(None, None)[0]
        self._is_between_episodes = False
        return dm_env.restart(ob)

    def step(self, action: Any) -> Any:
        if self._is_between_episodes:
            return self.reset()
        ob, rew, terminated, truncated, info = self._stepper.step_one(action)
        self._is_between_episodes = terminated or truncated
        kind = dm_env.StepType.LAST if self._is_between_episodes else dm_env.StepType.MID
        discount = info.get("discount", 1.0)  # as FromDmEnv leaves it
        step = dm_env.TimeStep(kind, np.float64(rew), np.float64(0 if terminated else discount), ob)
        return self._stepper.deliver(step)

    def observation_spec(self) -> Any:
        return self._specs[0]

    def action_spec(self) -> Any:
        return self._specs[1]

    def close(self) -> None:
        self.env.close()


def _spec(leaf: TensorType | ObjectType) -> Any:
    specs = require("dm_env.specs", "ToDmEnv")
    if isinstance(leaf, ObjectType):
        if leaf.kind not in (str, bytes):
            raise UsageError(f"dm_env has no spec for {leaf}; drop it with TransformObservation")
        return specs.StringArray((), leaf.kind)
    eltype: Any = leaf.eltype
    dtype = types_np.dtype(leaf)
    if isinstance(eltype, Discrete):
        if gym_kind(leaf)[0] == "Discrete" and eltype.start == 0:
            return specs.DiscreteArray(eltype.n, dtype)
        return specs.BoundedArray(leaf.shape, dtype, eltype.start, eltype.high)
    if eltype.low is None and eltype.high is None:
        return specs.Array(leaf.shape, dtype)
    return specs.BoundedArray(leaf.shape, dtype, *eltype._limits())
