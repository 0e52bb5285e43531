"""The arrays that a step writes in place."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from batchenv.core.layout import Layout
from batchenv.errors import UsageError

Allocator = Callable[[tuple[int, ...], np.dtype], np.ndarray]
LARGEST_BATCH_BYTES = 2**36
SCALARS = ("rew", "first", "truncated", "exact_rew", "exact_truncated", "waiting")


@dataclass(frozen=True)
class Buffers:
    """The results of a step, with an item for each row in every array.

    ``truncated`` and ``last_ob`` are valid only where ``first`` is true. The two exact arrays are
    filled in only by a backend whose traits say ``is_exact``.
    """

    rew: np.ndarray
    first: np.ndarray
    truncated: np.ndarray
    ob: list[np.ndarray]  # an array for each leaf of the observation space
    last_ob: list[np.ndarray]
    exact_rew: np.ndarray  # the rewards in float64
    exact_truncated: np.ndarray  # as in Gymnasium, a terminated episode can be truncated too
    # The rows that are waiting for a reset. Such a row has never been reset, or its episode has
    # ended in a step without autoreset. In the second case, `ob` has its last observation.
    waiting: np.ndarray

    @classmethod
    def allocate(cls, layout: Layout, num: int, allocator: Allocator) -> Buffers:
        expect_room(layout, num)
        return cls(
            allocator((num,), np.dtype(np.float32)),
            allocator((num,), np.dtype(bool)),
            allocator((num,), np.dtype(bool)),
            allocate_leaves(layout, num, allocator),
            allocate_leaves(layout, num, allocator),
            allocator((num,), np.dtype(np.float64)),
            allocator((num,), np.dtype(bool)),
            allocator((num,), np.dtype(bool)),
        )

    def arrays(self) -> list[np.ndarray]:
        return [*self.scalars(), *self.ob, *self.last_ob]

    def scalars(self) -> list[np.ndarray]:
        """Return the arrays that have one number for each row."""
        return [getattr(self, name) for name in SCALARS]

    def __getitem__(self, rows: slice) -> Buffers:
        return Buffers(
            self.rew[rows],
            self.first[rows],
            self.truncated[rows],
            [array[rows] for array in self.ob],
            [array[rows] for array in self.last_ob],
            self.exact_rew[rows],
            self.exact_truncated[rows],
            self.waiting[rows],
        )

    def with_leaves(self, places: list[int]) -> Buffers:
        """Return a view of these buffers with only the observation leaves at ``places``."""
        ob, last_ob = ([leaves[place] for place in places] for leaves in (self.ob, self.last_ob))
        return replace(self, ob=ob, last_ob=last_ob)

    def cut_short(self, rows: Any) -> None:
        """Mark ``rows`` as truncated, with their current observation as the final one."""
        self.rew[rows] = self.exact_rew[rows] = 0
        self.first[rows] = self.truncated[rows] = self.exact_truncated[rows] = True
        self.waiting[rows] = False
        for last, current in zip(self.last_ob, self.ob, strict=True):
            last[rows] = current[rows]


def any_of(mask: np.ndarray) -> bool:
    """Return ``mask.any()``. For a few rows, this is ten times faster."""
    return 1 in mask.tobytes()


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return zeros that start on a cache line, so that no vector load straddles two lines."""
    memory = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)


def expect_room(layout: Layout, num: int) -> None:
    """Raise an error for an implausibly large batch, before the system runs out of memory."""
    size = num * sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in layout.leaves)
    if size > LARGEST_BATCH_BYTES:
        raise UsageError(
            f"the observations of {num:,} rows would take {size / 2**30:,.0f} GiB, and the limit "
            f"is {LARGEST_BATCH_BYTES >> 30} GiB; use fewer rows, or smaller observations"
        )


def allocate_leaves(layout: Layout, num: int, allocator: Allocator) -> list[np.ndarray]:
    """Return an array of ``num`` rows for each leaf. Object arrays are never in shared memory."""
    return [
        np.empty(num, object) if leaf.is_object else allocator((num, *leaf.shape), leaf.dtype)
        for leaf in layout.leaves
    ]
