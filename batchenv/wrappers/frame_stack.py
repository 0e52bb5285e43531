"""Observes the last few observations at once."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.core.env import Ending, Env, Observed
from batchenv.core.layout import Layout
from batchenv.errors import UsageError, whole_number
from batchenv.types import TensorType, ValType, map_space, tensor_of
from batchenv.wrappers.tracker import Tracker


class FrameStack(Tracker):
    """Gives each leaf a new first axis with its last ``size`` values, oldest first.

    An episode starts with copies of its first observation, or with ``padding="zero"``, zeros.

    >>> from batchenv.testing import CountingEnv
    >>> env = FrameStack(CountingEnv(episode_len=3), 3)
    >>> for _ in range(3):
    ...     env.act([0])
    >>> env.observe()[1], env.ending().ob
    (array([[0, 0, 0]]), array([[1, 2, 3]]))
    """

    def __init__(self, env: Env, size: int, padding: str = "reset") -> None:
        super().__init__(env)
        self._size = size = whole_number("size", size, 1)
        if padding not in ("reset", "zero"):
            raise UsageError(f"padding must be 'reset' or 'zero'; got {padding!r}")
        self._pads_zeros = padding == "zero"
        self._strict_actions = env._strict_actions
        self._layout = Layout(env.ob_space, "observation")
        self.ob_space = map_space(self._stacked, env.ob_space)
        # A ring for each leaf, so that a step stores one frame. `_order` lists it oldest first.
        self._rings = [
            np.zeros((self.num, size, *leaf.shape), leaf.dtype) for leaf in self._layout.leaves
        ]
        self._order = list(range(size))
        # In rows on a boundary, the ended episode's last stack, all but its newest frame.
        self._tails = [np.zeros_like(ring[:, 1:]) for ring in self._rings]
        self._first = np.ones(self.num, bool)
        self._begin(np.arange(self.num), env.observe()[1])
        self._tails = [ring[:, :-1].copy() for ring in self._rings]

    def _stacked(self, leaf: ValType) -> TensorType:
        if not isinstance(leaf, TensorType):
            raise UsageError(
                f"FrameStack stacks arrays, but the observation has {leaf}; "
                "drop that with ExtractDictObWrapper or TransformObservation"
            )
        eltype: Any = leaf.eltype
        shape = (self._size, *leaf.shape)
        if not self._pads_zeros:
            return TensorType(eltype, shape)
        low, high = eltype._limits()
        return tensor_of(eltype.dtype_name, shape, np.minimum(low, 0), np.maximum(high, 0))

    def _begin(self, rows: np.ndarray, ob: Any) -> None:
        older = self._order[:-1]
        for ring, tail, leaf in zip(
            self._rings, self._tails, self._layout.flatten(ob), strict=True
        ):
            tail[rows] = ring[rows[:, None], older]
            ring[rows] = 0 if self._pads_zeros else leaf[rows, None]
            ring[rows, self._order[-1]] = leaf[rows]

    def _store_newest(self, ob: Any) -> None:
        for ring, leaf in zip(self._rings, self._layout.flatten(ob), strict=True):
            ring[:, self._order[-1]] = leaf

    def _on_step(self, observed: Observed, moved: np.ndarray | None) -> Observed:
        _, ob, first = observed
        self._first = first = np.array(first, bool)
        self._order = [*self._order[1:], self._order[0]]
        if moved is not None:  # the others turn with the ring, and so keep their order
            for ring in self._rings:
                ring[~moved] = np.roll(ring[~moved], 1, axis=1)
            first = first & moved
        self._store_newest(ob)
        if first.any():
            self._begin(first.nonzero()[0], ob)
        return observed

    def _on_restart(self, mask: np.ndarray) -> None:
        self._first |= mask
        self._begin(mask.nonzero()[0], self.env.observe()[1])

    def _on_jump(self, mask: np.ndarray) -> None:
        _, ob, first = self.env.observe()
        self._first = np.array(first, bool)
        self._begin(mask.nonzero()[0], ob)

    def _on_call(self) -> None:
        self._store_newest(self.env.observe()[1])

    def _stacks(self) -> list[np.ndarray]:
        return [ring.take(self._order, axis=1, mode="wrap") for ring in self._rings]

    def _show(self, observed: Observed) -> Observed:
        return observed[0], self._layout.build(self._stacks()), observed[2]

    def _show_ending(self, ending: Ending) -> Ending:
        if ending.ob is None:
            return ending
        stacks, rows = self._stacks(), self._first.nonzero()[0]
        for stack, tail, last in zip(
            stacks, self._tails, self._layout.flatten(ending.ob), strict=True
        ):
            stack[rows, :-1], stack[rows, -1] = tail[rows], last[rows]
        return Ending(ending.truncated, self._layout.build(stacks))
