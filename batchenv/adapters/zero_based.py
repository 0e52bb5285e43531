"""Shifts discrete spaces to start at 0, for libraries that support no other start."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from batchenv.core.env import Env
from batchenv.core.layout import Layout
from batchenv.types import Discrete, TensorType, ValType, gym_kind
from batchenv.wrappers.actions import TransformAction
from batchenv.wrappers.map_ob import LeafMap, LeafMaps, TransformObservation


def zero_based(env: Env) -> Env:
    """Return ``env``, wrapped if a ``Discrete`` or ``MultiDiscrete`` does not start at 0."""
    if (obs := shifts(env.ob_space, "observation", np.subtract)) is not None:
        env = TransformObservation(env, obs.of_batch, obs.space)
    if (acs := shifts(env.ac_space, "action", np.add)) is not None:
        env = TransformAction(env, acs.of_batch, acs.space)
    return env


def shifts(space: ValType, name: str, shift: Any) -> LeafMaps | None:
    """Return the maps that apply ``shift(values, start)``, or ``None`` if all start at 0."""
    plan = functools.partial(_plan, shift)
    leaves = [leaf.space for leaf in Layout(space, name).leaves]
    is_due = any(isinstance(leaf, TensorType) and plan(leaf) for leaf in leaves)
    return LeafMaps(space, name, plan, "") if is_due else None


def _plan(shift: Any, leaf: TensorType) -> LeafMap | None:
    eltype: Any = leaf.eltype
    if gym_kind(leaf)[0] not in ("Discrete", "MultiDiscrete") or not np.any(eltype.start):
        return None
    space = TensorType(Discrete(eltype.n), leaf.shape)
    space._origin = gym_kind(leaf)
    return space, lambda batch: shift(batch.astype(np.int64), eltype.start)
