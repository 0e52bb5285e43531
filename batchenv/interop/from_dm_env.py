"""``dm_env`` environments as rows."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchenv.core.batch import Batch
from batchenv.errors import UsageError
from batchenv.interop.gym_rows import GymRows
from batchenv.types import DictType, ObjectType, TupleType, ValType, tensor_of


class FromDmEnv(Batch, changes=()):
    """A ``dm_env.Environment`` as one row, or a list of them as a row each. They are reset now.

    An episode whose last discount is 0 has terminated, and any other is truncated. Each discount is
    in ``info["discount"]``. With ``render_mode="rgb_array"``, frames come from
    ``physics.render()``, as dm_control has it, or from ``render()``.
    """

    def __init__(self, dm_env: Any, render_mode: str | None = None, *, copy: bool = True) -> None:
        envs = dm_env if isinstance(dm_env, list | tuple) else [dm_env]
        if not envs or not all(hasattr(env, "observation_spec") for env in envs):
            raise UsageError("expected a dm_env.Environment, or a list of them")
        super().__init__(GymRows([_AsGym(env) for env in envs], render_mode, None), copy)
        self.dm_env = dm_env
        self._reset_every_waiting_row()


class _AsGym:
    def __init__(self, env: Any) -> None:
        self._env = env
        self._action_spec = env.action_spec()
        self.observation_space = _space(env.observation_spec())
        self.action_space = _space(self._action_spec)
        self.render_mode = None

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None or options:
            warnings.warn(
                "a dm_env takes no seed or options at a reset; give them when you make it",
                stacklevel=2,
            )
        return self._env.reset().observation, {}

    def step(self, ac: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        step = self._env.step(ac if type(ac) is np.ndarray else _like(self._action_spec, ac))
        is_last = step.last()
        terminated = is_last and not np.any(step.discount)
        truncated = is_last and not terminated
        return step.observation, step.reward, terminated, truncated, {"discount": step.discount}

    def render(self) -> Any:
        return getattr(self._env, "physics", self._env).render()

    def __getattr__(self, name: str) -> Any:
        if name in ("unwrapped", "seed", "metadata", "_env"):
            raise AttributeError(name)
        return getattr(self._env, name)


def _space(spec: Any) -> ValType:
    if isinstance(spec, Mapping):
        return DictType({key: _space(child) for key, child in spec.items()})
    if isinstance(spec, list | tuple):
        return TupleType(*map(_space, spec))
    if spec.dtype == object:
        return ObjectType(kind=getattr(spec, "string_type", object))
    bounds = getattr(spec, "minimum", None), getattr(spec, "maximum", None)
    return tensor_of(spec.dtype, tuple(spec.shape), *bounds)


def _like(spec: Any, value: Any) -> Any:
    """``value`` in the spec's own containers, which may be lists or named tuples."""
    if isinstance(spec, Mapping):
        return {key: _like(child, value[key]) for key, child in spec.items()}
    if isinstance(spec, list | tuple):
        return getattr(type(spec), "_make", type(spec))(map(_like, spec, value))
    return value
