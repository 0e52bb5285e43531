"""The running mean and variance of a stream of batches."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from batchenv.errors import SpaceError, UsageError

_PRIOR_COUNT = 1e-4  # the weight of the starting guess, as in Gymnasium and SB3
_RUN = 256  # NumPy is quick only along a last axis of about this many elements, or more


class Moments:
    """Of values with ``shape``, which come ``num`` at a time. Errors call them ``name``."""

    def __init__(self, shape: tuple[int, ...], num: int, name: str) -> None:
        self.shape, self.name = shape, name
        self._size = size = math.prod(shape)
        self.mean, self.var, self.count = np.zeros(size), np.ones(size), _PRIOR_COUNT
        # Short rows are laid side by side, this many at a time, and the moments repeated to match.
        # Scalars are one run as they are.
        most = min(num, max(1, _RUN // size)) if size > 1 else 1
        self._fold = next(k for k in range(most, 0, -1) if num % k == 0)
        self._repeated = np.empty((self._fold, size))
        self._work = np.empty((num // self._fold, self._fold * size))

    def _repeat(self, values: np.ndarray) -> np.ndarray:
        self._repeated[...] = values
        return self._repeated.reshape(-1)

    def update(self, batch: np.ndarray, mask: np.ndarray | None = None) -> None:
        """Take in the rows of ``mask``, or all. A value that is not finite is refused."""
        fold, size = self._fold, self._size
        if mask is None:
            count, work = len(batch), self._work
            work[...] = batch.reshape(work.shape)
        else:
            work = batch[mask].reshape(np.count_nonzero(mask), size).astype(np.float64)
            count, fold = len(work), 1
        mean = _unfold(np.add.reduce(work), fold)
        mean /= float(max(count, 1))
        if not math.isfinite(mean.item() if size == 1 else np.add.reduce(mean)):
            bad = ~np.isfinite(batch.reshape(len(batch), size)).all(axis=1)
            raise SpaceError(
                f"{self.name} is NaN or infinite, which would spoil the running statistics for "
                "good; they have left this step out. Mend the env, or map such values first",
                bad.nonzero()[0],
            )
        work -= mean if fold == 1 else self._repeat(mean)
        squares = _unfold(np.einsum("ij,ij->j", work, work), fold)
        values: Any = mean, squares, self.mean, self.var
        if size == 1:  # Python's floats give the same, several times sooner
            values = map(np.ndarray.item, values)
        mean, squares, old_mean, old_var = values
        total, delta = self.count + count, mean - old_mean
        spread = old_var * self.count + squares + delta * delta * (self.count * count / total)
        self.mean = np.array(old_mean + delta * (count / total), ndmin=1)
        self.var, self.count = np.array(spread / total, ndmin=1), total

    def standardize(self, batch: np.ndarray, epsilon: float) -> np.ndarray:
        """A whole batch less the mean, over the standard deviation, as float32."""
        work = self._work
        work[...] = batch.reshape(work.shape)
        work -= self._repeat(self.mean)
        work *= self._repeat((self.var + epsilon) ** -0.5)
        return work.astype(np.float32).reshape(batch.shape)

    def state(self) -> dict[str, Any]:
        mean, var = (values.reshape(self.shape).tolist() for values in (self.mean, self.var))
        return {"count": self.count, "mean": mean, "var": var}

    def read(self, state: Any) -> tuple[np.ndarray, np.ndarray, float]:
        """The mean, variance and count in what ``state()`` gave, checked."""
        try:
            mean, var = (np.array(state[key], np.float64) for key in ("mean", "var"))
            count = float(state["count"])
        except (KeyError, TypeError, ValueError, IndexError, OverflowError):
            raise UsageError(f"{self.name} needs numbers for count, mean and var") from None
        if mean.shape != self.shape or var.shape != self.shape:
            raise UsageError(
                f"{self.name} has shape {self.shape} here, but the statistics are for {mean.shape}"
            )
        if not (np.isfinite([mean, var]).all() and (var >= 0).all() and 0 < count < math.inf):
            raise UsageError(f"the statistics of {self.name} must be finite, and not negative")
        return mean.reshape(-1), var.reshape(-1), count


def _unfold(sums: np.ndarray, fold: int) -> np.ndarray:
    return sums if fold == 1 else np.add.reduce(sums.reshape(fold, -1))  # type: ignore[no-any-return]
