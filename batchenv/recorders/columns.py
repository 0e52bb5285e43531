"""Holds one leaf of every recorded row's episode, at a constant cost for each step."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

_LARGE_BYTES = 2048  # of one row's value
_FIRST_CAPACITY = 64
_SPARE_BYTES = 1 << 24


class Column:
    """``put`` stores row ``i``'s value at ``times[i]``; ``take`` gives a row's first values.

    The shape and dtype are those of the values, whatever the space says.
    """

    def __init__(self) -> None:
        self._store: _Together | _Apart | None = None
        self._dtype: np.dtype | None = None

    def put(self, times: np.ndarray, latest: int, batch: np.ndarray) -> None:
        """``latest`` is no less than any of ``times``."""
        if batch.dtype != self._dtype or self._store is None:
            self._adapt(batch)
        store = self._store
        if type(store) is _Together and latest >= store.capacity and store.is_wasteful(times):
            arrays = store.split(times)
            self._store = store = _Apart(batch)
            store.arrays = arrays
        assert store is not None
        store.put(times, latest, batch)

    def _adapt(self, batch: np.ndarray) -> None:
        if self._store is None:
            kind = _Apart if batch[:1].nbytes >= _LARGE_BYTES else _Together
            self._store = kind(batch)
        else:
            self._store.widen(batch.dtype)
        self._dtype = batch.dtype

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

    def __init__(self, batch: np.ndarray) -> None:
        self._places = np.arange(len(batch))
        self.arrays = np.zeros((len(batch), _FIRST_CAPACITY, *batch.shape[1:]), batch.dtype)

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
        self.arrays[self._places, times] = batch

    def widen(self, dtype: np.dtype) -> None:
        self.arrays = self.arrays.astype(np.result_type(self.arrays.dtype, dtype), copy=False)

    def take(self, index: int, length: int) -> np.ndarray:
        return self.arrays[index, :length].copy()


class _Apart:
    """Large values: an array for each row, which is handed over without a copy."""

    def __init__(self, batch: np.ndarray) -> None:
        self.arrays = [np.empty((_FIRST_CAPACITY, *batch.shape[1:]), batch.dtype) for _ in batch]
        self.spares: deque[Any] = deque(maxlen=len(batch))

    def put(self, times: np.ndarray, latest: int, batch: np.ndarray) -> None:
        for index, time in enumerate(times.tolist()):
            array = self.arrays[index]
            if time >= len(array):
                self.arrays[index] = grown = np.empty((2 * time, *array.shape[1:]), array.dtype)
                grown[: len(array)] = array
                array = grown
            array[time] = batch[index]

    def widen(self, dtype: np.dtype) -> None:
        self.arrays = [a.astype(np.result_type(a.dtype, dtype), copy=False) for a in self.arrays]

    def take(self, index: int, length: int) -> np.ndarray:
        full = self.arrays[index]
        spare: Any = self.spares.pop() if self.spares else None
        fits = spare is not None and spare.dtype == full.dtype
        # A long episode's array is not replaced by one as long, which the next may not need.
        self.arrays[index] = spare if fits else np.empty_like(full[: max(length, _FIRST_CAPACITY)])
        return full[:length]
