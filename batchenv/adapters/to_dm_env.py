"""Adapts an env of one row to ``dm_env.Environment``."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import numpy as np

from batchenv import types_np
from batchenv.checkpoints.adapters import Adapter
from batchenv.core.env import Env
from batchenv.core.gym_spaces import from_gym_space
from batchenv.core.row_calls import RowCall, call_real_envs
from batchenv.core.stepper import SingleStepper
from batchenv.core.wrapper import unwrap
from batchenv.errors import BatchEnvError, UsageError
from batchenv.system.extras import require
from batchenv.types import Discrete, ObjectType, TensorType, ValType, gym_kind, multimap

if TYPE_CHECKING:
    import dm_env
else:
    dm_env = require("dm_env", "ToDmEnv")

_SHIMMY = "shimmy.dm_control_compatibility", "DmControlCompatibilityV0"


class ToDmEnv(Adapter, dm_env.Environment):  # type: ignore[misc]
    """An env of one row as a ``dm_env.Environment``. A truncated episode ends with discount 1.

    For a ``dm_control/`` id, the specs and time steps are the same as with ``suite.load``.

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
        source = unwrap(env)
        self._own_observation_spec = _own_spec(source, "observation_spec", env.ob_space)
        self._specs = (
            self._own_observation_spec or multimap(_spec, env.ob_space),
            _own_spec(source, "action_spec", env.ac_space) or multimap(_spec, env.ac_space),
        )
        self._is_between_episodes = True

    def reset(self) -> Any:
        ob = self._stepper.reset_one(None, None)[0]
        self._is_between_episodes = False
        return dm_env.restart(self._in_order(ob))

    def step(self, action: Any) -> Any:
        if self._is_between_episodes:
            return self.reset()
        ob, rew, terminated, truncated, info = self._stepper.step_one(action)
        self._is_between_episodes = terminated or truncated
        kind = dm_env.StepType.LAST if self._is_between_episodes else dm_env.StepType.MID
        discount = info.get("discount", 1.0)  # FromDmEnv puts it there
        discount = np.float64(0 if terminated else discount)
        step = dm_env.TimeStep(kind, np.float64(rew), discount, self._in_order(ob))
        return self._stepper.deliver(step)

    def _in_order(self, ob: Any) -> Any:
        """Restore the suite's order of keys, which agents rely on. Gymnasium sorts them."""
        spec = self._own_observation_spec
        return type(spec)((key, ob[key]) for key in spec) if isinstance(spec, dict) else ob

    def observation_spec(self) -> Any:
        return self._specs[0]

    def action_spec(self) -> Any:
        return self._specs[1]

    def close(self) -> None:
        self.env.close()


def _own_spec(source: Env, method: str, space: ValType) -> Any:
    """Return the spec of the dm_env inside a Gymnasium env, if it matches ``space``."""
    if space != (source.ob_space if method == "observation_spec" else source.ac_space):
        return None
    with contextlib.suppress(BatchEnvError):
        if call_real_envs(source, RowCall("is_wrapped", _SHIMMY), [0])[0]:
            (spec,) = call_real_envs(source, RowCall("call", (method, (), {})), [0])
            # A Gymnasium wrapper may have changed the space.
            convert = require("shimmy.utils.dm_env", "ToDmEnv").dm_spec2gym_space
            return spec if from_gym_space(convert(spec)) == space else None
    return None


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
