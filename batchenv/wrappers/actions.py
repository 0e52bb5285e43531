"""Wrappers that map actions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from batchenv import types_np
from batchenv.core.env import Env, expect_env
from batchenv.core.layout import ActionCheck, Reals
from batchenv.core.wrapper import Wrapper
from batchenv.errors import SpaceError, UsageError
from batchenv.types import Real, TensorType, ValType
from batchenv.wrappers.map_ob import LeafMap, LeafMaps


class TransformAction(Wrapper, changes="actions"):
    """Takes actions of ``ac_space``, and passes on ``func(ac)``. ``func`` maps a whole batch.

    >>> from batchenv.testing import CountingEnv
    >>> env = TransformAction(CountingEnv(), lambda ac: 1 - ac)
    >>> env.act([0])
    >>> env.observe()[0]
    array([1.], dtype=float32)
    """

    def __init__(
        self, env: Env, func: Callable[[Any], Any], ac_space: ValType | None = None
    ) -> None:
        super().__init__(env, ac_space=ac_space)
        self._func = func
        self._check = ActionCheck(self.ac_space, self.num)

    def act(self, ac: Any) -> None:
        self.env.act(self._func(self._check.layout.build(self._check(ac))))

    def _state_settings(self) -> dict[str, Any]:
        return {"func": self._func}


class _MapReals(TransformAction):
    """``reals`` are those that it can map to actions which ``env`` takes."""

    def __init__(self, env: Env, plan: Callable[[TensorType, Real], LeafMap], reals: Reals) -> None:
        maps = LeafMaps(
            env.ac_space,
            "action",
            lambda leaf: plan(leaf, leaf.eltype) if isinstance(leaf.eltype, Real) else None,
            f"{type(self).__name__} needs real actions",
        )
        super().__init__(env, maps.of_batch, maps.space)
        self._stack_traits = self._stack_traits.replace(reals=reals)

    def _state_settings(self) -> dict[str, Any]:
        leaves = self._check.layout.leaves
        return {"bounds": [leaf.bounds() for leaf in leaves if not leaf.is_object]}


class ClipAction(_MapReals):
    """Clips continuous actions to the env's bounds. NaN raises an error."""

    def __init__(self, env: Env) -> None:
        def plan(leaf: TensorType, real: Real) -> LeafMap:
            low, high = real._limits()

            def clip(ac: np.ndarray) -> np.ndarray:
                if np.isnan(ac).any():
                    rows = np.isnan(ac).reshape(len(ac), -1).any(axis=1).nonzero()[0]
                    raise SpaceError("the action holds NaN, which cannot be clipped", rows)
                return np.minimum(np.maximum(ac, low), high).astype(real.dtype_name, copy=False)  # type: ignore[no-any-return]

            return TensorType(Real(real.dtype_name, low=-np.inf, high=np.inf), leaf.shape), clip

        expect_env(env, "env")
        super().__init__(env, plan, Reals.NOT_NAN)


class RescaleAction(_MapReals):
    """Maps continuous actions linearly from the range ``low`` to ``high`` to the env's bounds.

    Rounding never puts an action that is in range outside the bounds. An action that is out of
    range is not clipped, and stays proportionally as far outside.
    """

    def __init__(self, env: Env, low: Any = -1.0, high: Any = 1.0) -> None:
        if not (np.all(np.less(low, high)) and np.isfinite(np.subtract(high, low)).all()):
            raise UsageError(f"RescaleAction needs finite low < high; got {low} and {high}")

        def plan(leaf: TensorType, real: Real) -> LeafMap:
            space = TensorType(Real(real.dtype_name, low=low, high=high), leaf.shape)
            dtype = types_np.dtype(leaf)
            start, stop = (np.asarray(bound, dtype).astype(float) for bound in (low, high))
            least, most = (np.asarray(bound, float) for bound in real._limits())
            if not (np.isfinite(least).all() and np.isfinite(most).all()):
                raise UsageError(
                    f"RescaleAction needs the env's actions to be bounded; they go from {least} to "
                    f"{most}. Use TransformAction"
                )

            def rescale(ac: np.ndarray) -> np.ndarray:
                share = (ac - start) / (stop - start)
                exact = least * (1 - share) + most * share
                inside = (share >= 0) & (share <= 1)
                return np.where(inside, exact.clip(least, most), exact).astype(dtype)  # type: ignore[no-any-return]

            return space, rescale

        expect_env(env, "env")
        super().__init__(env, plan, env._stack_traits.reals)
