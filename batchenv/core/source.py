"""The arrays that a step writes in place, and the base of envs that keep their state in them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchenv.core.env import Ending, Env
from batchenv.core.layout import ActionCheck, Layout
from batchenv.core.snapshot import snapshot
from batchenv.types import ValType

Allocator = Callable[[tuple[int, ...], np.dtype], np.ndarray]


@dataclass(frozen=True)
class Buffers:
    """A step's outputs, with an array for each leaf. The ending is valid only where ``first``."""

    rew: np.ndarray
    first: np.ndarray
    truncated: np.ndarray
    ob: list[np.ndarray]
    last_ob: list[np.ndarray]

    @classmethod
    def allocate(cls, layout: Layout, num: int, allocator: Allocator) -> Buffers:
        return cls(
            allocator((num,), np.dtype(np.float32)),
            allocator((num,), np.dtype(bool)),
            allocator((num,), np.dtype(bool)),
            allocate_leaves(layout, num, allocator),
            allocate_leaves(layout, num, allocator),
        )

    def arrays(self) -> list[np.ndarray]:
        return [self.rew, self.first, self.truncated, *self.ob, *self.last_ob]

    def __getitem__(self, rows: slice) -> Buffers:
        return Buffers(
            self.rew[rows],
            self.first[rows],
            self.truncated[rows],
            [array[rows] for array in self.ob],
            [array[rows] for array in self.last_ob],
        )

    def cut_short(self, rows: Any) -> None:
        """Mark a forced boundary in ``rows``, whose current observation becomes their last."""
        self.rew[rows] = 0
        self.first[rows] = self.truncated[rows] = True
        for last, current in zip(self.last_ob, self.ob, strict=True):
            last[rows] = current[rows]


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    memory = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)


def allocate_leaves(layout: Layout, num: int, allocator: Allocator) -> list[np.ndarray]:
    """An array of ``num`` rows for each leaf. Objects always live in this process."""
    return [
        np.empty(num, object) if leaf.is_object else allocator((num, *leaf.shape), leaf.dtype)
        for leaf in layout.leaves
    ]


class BufferedEnv(Env):
    """An ``Env`` whose ``observe`` and ``ending`` read from ``Buffers``."""

    _buffers: Buffers

    def __init__(self, ob_space: ValType, ac_space: ValType, num: int, copy: bool) -> None:
        super().__init__(ob_space, ac_space, num)
        self._ob_layout = Layout(ob_space, "observation")
        self._check = ActionCheck(ac_space, self.num, self._strict_actions)
        self._copy = copy
        self._is_tensor = self._ob_layout.is_leaf and not self._ob_layout.leaves[0].is_object
        # True while the buffers do not hold a whole step; `_settle` must mend that or raise.
        self._unsettled = False

    def _settle(self) -> None:
        raise NotImplementedError

    def observe(self) -> tuple[np.ndarray, Any, np.ndarray]:
        if self._unsettled:
            self._settle()
        buffers = self._buffers
        if not self._copy:
            return buffers.rew, self._ob_layout.build(buffers.ob), buffers.first
        if self._is_tensor:
            return buffers.rew.copy(), buffers.ob[0].copy(), buffers.first.copy()
        ob = self._ob_layout.build([_copy_leaf(array) for array in buffers.ob])
        return buffers.rew.copy(), ob, buffers.first.copy()

    def ending(self) -> Ending:
        if self._unsettled:
            self._settle()
        buffers = self._buffers
        rows = buffers.first.nonzero()[0]
        leaves = [_copy_leaf(array) for array in buffers.ob]
        # A few rows go quicker one by one than through NumPy's indexing by an array.
        for index in rows.tolist() if len(rows) <= 8 else [rows]:
            for leaf, last in zip(leaves, buffers.last_ob, strict=True):
                leaf[index] = last[index]
        return Ending(buffers.truncated & buffers.first, self._ob_layout.build(leaves))

    def _truncated(self) -> np.ndarray:
        if self._unsettled:
            self._settle()
        return self._buffers.truncated & self._buffers.first  # type: ignore[no-any-return]


def _copy_leaf(array: np.ndarray) -> np.ndarray:
    if not array.dtype.hasobject:
        return array.copy()
    return np.fromiter(map(snapshot, array), object, len(array))


class Source(BufferedEnv):
    """A ``BufferedEnv`` that computes its own steps. A pool has it write to shared memory."""

    _is_movable = True  # not so if it may lack last observations, which the buffers cannot say

    def __init__(self, ob_space: ValType, ac_space: ValType, num: int, copy: bool) -> None:
        super().__init__(ob_space, ac_space, num, copy)
        self._bind(Buffers.allocate(self._ob_layout, self.num, aligned_zeros))

    def _bind(self, buffers: Buffers) -> None:
        """Write to ``buffers`` from now on."""
        self._buffers = buffers

    def _write_in_place(self, buffers: Buffers) -> None:
        """Carry the current step over to ``buffers``, and go on there."""
        for target, current in zip(buffers.arrays(), self._buffers.arrays(), strict=True):
            target[...] = current
        self._bind(buffers)

    def _advance(self, actions: list[np.ndarray]) -> None:
        """Step every row. ``actions`` are checked leaves, which stay the caller's."""
        raise NotImplementedError

    def act(self, ac: Any) -> None:
        self._advance(self._check(ac))

    def _act_except(self, ac: Any, held: np.ndarray) -> None:
        raise NotImplementedError  # a source that can hold rows says so in `_idling`

    def _open_episodes(self) -> None:
        """Flag the observations that a new env has just written as first ones."""
        self._buffers.first[:] = True
        for last, current in zip(self._buffers.last_ob, self._buffers.ob, strict=True):
            last[...] = current


def move_into(env: Env, buffers: Buffers) -> Callable[[list[np.ndarray]], None] | None:
    """Have ``env`` keep its state in ``buffers`` if it can, and give its unchecked step."""
    if (
        not isinstance(env, Source)
        or not env._is_movable
        or any(
            # A user's subclass that changes one of these must be stepped through them.
            not str(getattr(getattr(env, name), "__module__", "")).startswith("batchenv.")
            for name in ("act", "observe", "ending")
        )
    ):
        return None
    env._write_in_place(buffers)
    return env._advance
