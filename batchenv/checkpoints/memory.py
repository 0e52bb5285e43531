"""Finds which arrays share memory, so that they can be saved as views of one block of bytes.

An array's strides are part of its state too: NumPy adds numbers in the order in which they are
stored, and the order changes the rounding.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

import numpy as np


class _ByteRange:
    """Presents a range of addresses to NumPy, and keeps their owner alive."""

    def __init__(self, start: int, stop: int, owner: np.ndarray) -> None:
        self.base = owner
        self.__array_interface__ = {
            "data": (start, not owner.flags.writeable),
            "shape": (stop - start,),
            "typestr": "|u1",
            "version": 3,
        }


def address_of(array: np.ndarray) -> int:
    """Return the address of the first item."""
    return array.__array_interface__["data"][0]  # type: ignore[no-any-return]


def bounds_of(array: np.ndarray) -> tuple[int, int]:
    """Return the lowest address of a non-empty array, and the one after its highest."""
    start = stop = address_of(array)
    for length, stride in zip(array.shape, array.strides, strict=True):
        if stride < 0:
            start += (length - 1) * stride
        else:
            stop += (length - 1) * stride
    return start, stop + array.itemsize


def span_of(array: np.ndarray) -> np.ndarray:
    """Return a view of all the bytes between the bounds of ``array``."""
    return np.asarray(_ByteRange(*bounds_of(array), array))


def owner_of(array: np.ndarray) -> Any:
    """Return the object that owns the memory of ``array``."""
    owner: Any = array
    while True:
        base = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
        if base is None:
            return owner
        owner = base


def overlapping_blocks(arrays: Iterable[np.ndarray]) -> dict[int, np.ndarray]:
    """Return a block of bytes, by the array's id, for each array that overlaps another one."""
    by_owner = collections.defaultdict(list)
    for array in arrays:
        by_owner[id(array if array.base is None else owner_of(array))].append(array)
    blocks: dict[int, np.ndarray] = {}
    for group in by_owner.values():
        if len(group) == 1:
            continue
        runs: list[tuple[int, int, list[np.ndarray]]] = []
        for (start, stop), array in sorted(((bounds_of(x), x) for x in group), key=lambda x: x[0]):
            if runs and start < runs[-1][1]:
                runs[-1][2].append(array)
                runs[-1] = runs[-1][0], max(stop, runs[-1][1]), runs[-1][2]
            else:
                runs.append((start, stop, [array]))
        for start, stop, members in runs:
            if len(members) > 1:
                block = np.asarray(_ByteRange(start, stop, members[0]))
                blocks.update(dict.fromkeys(map(id, members), block))
    return blocks
