"""Adapts an ``Env`` to the real gym3 package."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from batchenv.adapters.zero_based import zero_based
from batchenv.checkpoints.adapters import Adapter
from batchenv.core.env import Env, expect_env
from batchenv.core.saved import Columns, Restore
from batchenv.errors import UsageError
from batchenv.system.extras import require
from batchenv.types import DictType, Discrete, TensorType, ValType

if TYPE_CHECKING:
    import gym3
else:
    gym3 = require("gym3", "ToGym3Env")


class ToGym3Env(Adapter, gym3.Env):  # type: ignore[misc]
    """A real ``gym3.Env`` with gym3's own spaces, for its wrappers and for code that checks types.

    Discrete spaces that do not start at 0 are shifted to do so. gym3 has no spaces for tuples or
    objects.
    """

    def __init__(self, env: Env) -> None:
        expect_env(env, "env")
        self._adapt(env)
        self.env = env = zero_based(env)
        super().__init__(_space(env.ob_space), _space(env.ac_space), env.num)

    def observe(self) -> tuple[np.ndarray, Any, np.ndarray]:
        return self.env.observe()

    def act(self, ac: Any) -> None:
        self.env.act(ac)

    def get_info(self) -> list[dict[str, Any]]:
        return self.env.get_info()

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        return self.env.callmethod(method, *args, **kwargs)

    def close(self) -> None:
        self.env.close()

    # Checkpoints. This adapter has no state of its own.

    def _is_between_steps(self) -> bool:
        return True

    def _save_adapter(self) -> Columns:
        return {}

    def _plan_load_adapter(self, rows: Columns) -> Restore:
        return lambda: None


def _space(space: ValType) -> Any:
    if isinstance(space, DictType):
        return gym3.types.DictType(**{key: _space(child) for key, child in space.items()})
    eltype = getattr(space, "eltype", None)
    is_discrete = isinstance(eltype, Discrete)
    if not isinstance(space, TensorType) or (is_discrete and np.any(np.less(eltype.start, 0))):  # type: ignore[union-attr]
        raise UsageError(
            f"gym3 has no space like {space}; turn it into dicts of floats, or of integers from 0, "
            "with FlattenObservation, TransformObservation or TransformAction"
        )
    name = space.eltype.dtype_name
    if isinstance(eltype, Discrete):
        return gym3.types.TensorType(
            gym3.types.Discrete(int(np.max(eltype.high)) + 1, name), space.shape
        )
    return gym3.types.TensorType(gym3.types.Real(name), space.shape)
