"""Shared memory, backed by unnamed files so that it cannot be leaked."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass

import numpy as np

from batchenv.core.buffers import Allocator, Buffers, allocate_leaves
from batchenv.core.layout import Layout
from batchenv.errors import BatchEnvError
from batchenv.pool.flags import AS_FLOAT32, AS_FLOAT64
from batchenv.system.host import host

_ALIGNMENT = 128  # no two arrays on one cache line


def map_file(descriptor: int, size: int, *, create: bool) -> np.ndarray:
    """Return the file's first bytes as an array. They stay mapped while any view of it lives.

    With ``create``, the file is first given that much space.
    """
    try:
        if create:
            host.reserve(descriptor, size)
        address, unmap = host.map_file(descriptor, size)
    except OSError as error:
        raise BatchEnvError(
            f"cannot reserve {size / 1e6:,.0f} MB of shared memory: {error}. "
            "Use fewer rows or smaller observations"
        ) from error
    region = _Region(address, size)
    weakref.finalize(region, unmap).atexit = False
    return np.asarray(region)


class _Region:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }


@dataclass(frozen=True)
class Shared:
    """The arrays that the caller and the workers both see."""

    buffers: Buffers
    actions: list[np.ndarray]
    held: np.ndarray
    # The same arrays as `actions`, but with float64 arrays for the continuous leaves.
    wide_actions: list[np.ndarray]

    @classmethod
    def allocate(cls, ob: Layout, ac: Layout, num: int, allocator: Allocator) -> Shared:
        buffers = Buffers.allocate(ob, num, allocator)
        actions = allocate_leaves(ac, num, allocator)
        wide_actions = [
            allocator((num, *leaf.shape), np.dtype(np.float64)) if leaf.dtype.kind == "f" else array
            for leaf, array in zip(ac.leaves, actions, strict=True)
        ]
        return cls(buffers, actions, allocator((num,), np.dtype(bool)), wide_actions)

    def actions_for(self, word: int) -> list[np.ndarray]:
        """Return the arrays that carry the actions for the step request ``word``."""
        return self.wide_actions if word & (AS_FLOAT32 | AS_FLOAT64) else self.actions

    @classmethod
    def in_file(cls, fd: int, ob: Layout, ac: Layout, num: int, *, create: bool) -> Shared:
        """Map the arrays onto a file. Every process computes the same offsets."""
        offsets = [0]

        def measure(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
            size = math.prod(shape) * dtype.itemsize
            offsets.append(offsets[-1] + size + -size % _ALIGNMENT)
            return np.empty(0)

        cls.allocate(ob, ac, num, measure)
        memory = map_file(fd, offsets[-1], create=create)
        starts = iter(offsets)
        return cls.allocate(
            ob, ac, num, lambda shape, dtype: np.ndarray(shape, dtype, memory, next(starts))
        )

    def __getitem__(self, rows: slice) -> Shared:
        return Shared(
            self.buffers[rows],
            [array[rows] for array in self.actions],
            self.held[rows],
            [array[rows] for array in self.wide_actions],
        )


def objects_in(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """Return the object arrays, which cannot be shared and are sent in messages instead."""
    return [array for array in arrays if array.dtype.hasobject]


def numbers_in(arrays: list[np.ndarray]) -> list[np.ndarray]:
    return [array for array in arrays if not array.dtype.hasobject]
