"""Holds one leaf of every recorded row's episode, at a constant cost for each step."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from batchenv.core.snapshot import snapshot
from batchenv.errors import SpaceError

_LARGE_BYTES = 2048  # of one row's value
_FIRST_CAPACITY = 64
_SPARE_BYTES = 1 << 24


class Column:
    """``put`` stores row ``i``'s value at ``times[i]``; ``take`` gives a row's first values.

    The shape and dtype are those of the values, whatever the space says.
    """

    def __init__(self, name: str, rows: list[int], num: int, is_object: bool) -> None:
        self._name = name
        self._num = num
        self._is_object = is_object
        self._rows: Any = slice(None) if rows == list(range(num)) else rows
        self._sources = rows
        self._store: _Together | _Apart | None = None
        self._kind: tuple[Any, ...] = ()

    def put(self, times: np.ndarray, latest: int, batch: Any) -> None:
        """``latest`` is no less than any of ``times``."""
        if self._is_object:
            batch = np.fromiter(map(snapshot, batch), object, len(batch))
        elif type(batch) is not np.ndarray:
            batch = np.asarray(batch)
        if (batch.dtype, batch.shape) != self._kind:
            self._adapt(batch)
        store = self._store
        if type(store) is _Together and latest >= store.capacity and store.is_wasteful(times):
            arrays = store.split(times)
            self._store = store = _Apart(self._sources, self._rows, batch)
            store.arrays = arrays
        assert store is not None
        store.put(times, latest, batch)

    def _adapt(self, batch: np.ndarray) -> None:
        if batch.shape[:1] != (self._num,) or (self._kind and batch.shape != self._kind[1]):
            expected = self._kind[1] if self._kind else f"({self._num}, ...)"
            raise SpaceError(f"{self._name} must keep the shape {expected}; got {batch.shape}")
        if self._store is None:
            kind = _Apart if batch[:1].nbytes >= _LARGE_BYTES else _Together
            self._store = kind(self._sources, self._rows, batch)
        else:
            self._store.widen(batch.dtype)
        self._kind = batch.dtype, batch.shape

    def at(self, index: int, time: int) -> Any:
        assert self._store is not None
        return snapshot(self._store.arrays[index][time])

    def take(self, index: int, length: int) -> np.ndarray:
        """The values become the caller's."""
        assert self._store is not None
        return self._store.take(index, length)

    def give_back(self, values: np.ndarray) -> None:
        """Reuse what ``take`` gave: fresh pages cost more than the copy into them."""
        if isinstance(self._store, _Apart):
            self._store.spares.append(values.base)


class _Together:
    """Small values: one array, and one assignment for all rows."""

    def __init__(self, sources: list[int], rows: Any, batch: np.ndarray) -> None:
        self._rows = rows
        self._places = np.arange(len(sources))
        self.arrays = np.zeros((len(sources), _FIRST_CAPACITY, *batch.shape[1:]), batch.dtype)

    @property
    def capacity(self) -> int:
        return int(self.arrays.shape[1])

    def is_wasteful(self, times: np.ndarray) -> bool:
        """Whether it must grow, for the sake of a few rows, to a size that matters."""
        is_large = self.arrays.nbytes > _SPARE_BYTES
        return is_large and bool(times.max() >= self.capacity > 4 * times.mean())

    def split(self, times: np.ndarray) -> list[np.ndarray]:
        ends = np.maximum(times + 1, _FIRST_CAPACITY).tolist()
        return [values[:end].copy() for values, end in zip(self.arrays, ends, strict=True)]

    def put(self, times: np.ndarray, latest: int, batch: np.ndarray) -> None:
        old = self.arrays
        if latest >= old.shape[1] and (needed := int(times.max())) >= old.shape[1]:
            new = np.zeros((len(old), 2 * needed, *old.shape[2:]), old.dtype)
            for index, time in enumerate(times.tolist()):  # the rest stays untouched, and so free
                new[index, : time + 1][: old.shape[1]] = old[index, : time + 1]
            self.arrays = new
        self.arrays[self._places, times] = batch[self._rows]

    def widen(self, dtype: np.dtype) -> None:
        self.arrays = self.arrays.astype(np.result_type(self.arrays.dtype, dtype), copy=False)

    def take(self, index: int, length: int) -> np.ndarray:
        return self.arrays[index, :length].copy()


class _Apart:
    """Large values: an array for each row, which is handed over without a copy."""

    def __init__(self, sources: list[int], rows: Any, batch: np.ndarray) -> None:
        self._sources = sources
        self.arrays = [np.empty((_FIRST_CAPACITY, *batch.shape[1:]), batch.dtype) for _ in sources]
        self.spares: deque[Any] = deque(maxlen=len(sources))

    def put(self, times: np.ndarray, latest: int, batch: np.ndarray) -> None:
        for index, time in enumerate(times.tolist()):
            array = self.arrays[index]
            if time >= len(array):
                self.arrays[index] = grown = np.empty((2 * time, *array.shape[1:]), array.dtype)
                grown[: len(array)] = array
                array = grown
            array[time] = batch[self._sources[index]]

    def widen(self, dtype: np.dtype) -> None:
        self.arrays = [a.astype(np.result_type(a.dtype, dtype), copy=False) for a in self.arrays]

    def take(self, index: int, length: int) -> np.ndarray:
        full = self.arrays[index]
        spare: Any = self.spares.pop() if self.spares else None
        fits = spare is not None and spare.dtype == full.dtype
        # A long episode's array is not replaced by one as long, which the next may not need.
        self.arrays[index] = spare if fits else np.empty_like(full[: max(length, _FIRST_CAPACITY)])
        return full[:length]
