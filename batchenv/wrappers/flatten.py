"""Observes everything as one vector."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.core.env import Env
from batchenv.core.layout import Layout, Leaf
from batchenv.errors import UsageError
from batchenv.types import TensorType, gym_kind, tensor_of
from batchenv.wrappers.map_ob import MapOb

_MAX_CLASSES = 1 << 20


class FlattenObservation(MapOb):
    """Flattens each observation into one vector, as Gymnasium does. Discrete values are one-hot.

    >>> import batchenv
    >>> FlattenObservation(batchenv.make("Blackjack-v1")).ob_space
    <TensorType: D2[45]>
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._layout = Layout(env.ob_space, "observation")
        # For each leaf: its columns, or for choices, what to add to a value to find its column.
        self._places: list[slice | np.ndarray] = []
        bounds = []
        self._width = 0
        for leaf in self._layout.leaves:
            low, high = self._place(leaf)
            bounds.append((low, high))
            self._width += len(low)
        if not bounds:
            raise UsageError(f"there is nothing to flatten in {env.ob_space}")
        self._dtype = np.result_type(*(leaf.dtype for leaf in self._layout.leaves))
        low, high = (np.concatenate(side).astype(self._dtype) for side in zip(*bounds, strict=True))
        self.ob_space = space = tensor_of(self._dtype, (self._width,), low, high)
        space._origin = ("Box",)
        self._rows = np.arange(self.num)[:, None]

    def _place(self, leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
        space = leaf.space
        if not isinstance(space, TensorType):
            raise UsageError(f"{leaf.name} is {space}, which has no fixed size; drop it first")
        eltype: Any = space.eltype

        def each(value: Any) -> np.ndarray:
            return np.broadcast_to(value, space.shape).reshape(-1)

        if gym_kind(space)[0] not in ("Discrete", "MultiDiscrete"):
            self._places.append(slice(self._width, self._width + space.size))
            low, high = eltype._limits()
            return each(low), each(high)
        sizes = each(eltype.n)
        if (total := sum(sizes.tolist())) > _MAX_CLASSES:
            raise UsageError(
                f"{leaf.name} would be one-hot in {total:,} columns, over the limit of "
                f"{_MAX_CLASSES:,}; convert it to floats with TransformObservation first"
            )
        self._places.append(self._width + sizes.cumsum() - sizes - each(eltype.start))
        return np.zeros(total, leaf.dtype), np.ones(total, leaf.dtype)

    def map_ob(self, ob: Any) -> np.ndarray:
        flat = np.zeros((self.num, self._width), self._dtype)
        values = self._layout.flatten(ob)
        for leaf, place, value in zip(self._layout.leaves, self._places, values, strict=True):
            if isinstance(place, slice):
                flat[:, place] = value.reshape(self.num, place.stop - place.start)
            else:
                leaf.expect_in_range(value, self.num)  # it would set another leaf's column
                flat[self._rows, value.reshape(self.num, -1).astype(np.int64) + place] = 1
        return flat
