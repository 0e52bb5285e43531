"""The running mean and variance of a stream of batches."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from batchenv.errors import SpaceError, UsageError

_PRIOR_COUNT = 1e-4  # the weight of the starting guess, as in Gymnasium and SB3
_RUN = 256  # NumPy is quick only along a last axis of about this many elements, or more
_MANY_ROWS = 128
# BLAS sums several times sooner than NumPy. Beyond these sizes it would start threads, which spin
# on the cores that the envs need.
_LONGEST_BLAS_VECTOR, _LARGEST_BLAS_MATRIX = 10_000, 100_000


class Moments:
    """Of values with ``shape``, which come ``num`` at a time. Errors call them ``name``."""

    def __init__(self, shape: tuple[int, ...], num: int, name: str) -> None:
        self.shape, self.name = shape, name
        self._size = size = math.prod(shape)
        self.mean = np.zeros(size)
        self.var = np.ones(size)
        self.count = _PRIOR_COUNT
        # Short rows are laid side by side, this many at a time, and the moments repeated to match.
        # That takes more calls, which a small batch does not repay.
        most = min(num, max(1, _RUN // size)) if size > 1 and num >= _MANY_ROWS else 1
        self._fold = next(k for k in range(most, 0, -1) if num % k == 0)
        self._repeated = np.empty((self._fold, size))
        self._work = np.empty((num // self._fold, self._fold * size))
        self._uses_blas = num <= _LONGEST_BLAS_VECTOR and num * size <= _LARGEST_BLAS_MATRIX
        self._ones = np.ones(num)
        self._squares = np.empty_like(self._work) if self._uses_blas else None
        # The batch that `_work` holds less the mean, which spares `standardize` half its passes.
        self._centered: np.ndarray | None = None

    def _repeat(self, values: np.ndarray) -> np.ndarray:
        self._repeated[...] = values
        return self._repeated.reshape(-1)

    def forget_batch(self) -> None:
        """Call it when the array that ``update`` last got may have been given other values."""
        self._centered = None

    def update(self, batch: np.ndarray, mask: np.ndarray | None = None) -> None:
        """Take in the rows of ``mask``, or all. A value that is not finite is refused."""
        self._centered = None
        if self._size == 1:
            self._update_scalar(batch.ravel() if mask is None else batch[mask].ravel(), batch)
            return
        if mask is None:
            work = self._work
            count = len(batch)
            fold = self._fold
            work[...] = batch.reshape(work.shape)
        else:
            count = int(np.count_nonzero(mask))
            fold = 1
            work = batch[mask].reshape(count, self._size).astype(np.float64)
        sums = self._sum_rows(work, fold)
        if np.count_nonzero(np.isfinite(sums)) < self._size:
            raise self._not_finite(batch)
        total = self.count + count
        shift = (sums - self.mean * float(count)) / total
        mean = self.mean + shift
        work -= mean if fold == 1 else self._repeat(mean)
        # Every term is a sum of squares about the new mean, so nothing cancels.
        spread = (self.var + shift * shift) * self.count + self._sum_squares(work, fold)
        self.mean = mean
        self.var = spread / total
        self.count = total
        self._centered = batch if mask is None else None

    def _update_scalar(self, values: np.ndarray, batch: np.ndarray) -> None:
        """The same in Python's floats, which are several times quicker than arrays of one."""
        values = values.astype(np.float64, copy=False)
        count = len(values)
        old_mean = self.mean.item()
        total = self.count + count
        shift = (float(self._sum_rows(values, 1)) - old_mean * count) / total
        if not math.isfinite(shift):
            raise self._not_finite(batch)
        values = values - (old_mean + shift)
        squares = float(values.dot(values) if self._uses_blas else np.square(values).sum())
        self.mean[0] = old_mean + shift
        self.var[0] = ((self.var.item() + shift * shift) * self.count + squares) / total
        self.count = total

    def _sum_rows(self, work: np.ndarray, fold: int) -> Any:
        ones = self._ones if len(work) == len(self._ones) else self._ones[: len(work)]
        sums = ones.dot(work) if self._uses_blas else np.add.reduce(work)
        return sums if fold == 1 else self._sum_rows(sums.reshape(fold, -1), 1)

    def _sum_squares(self, work: np.ndarray, fold: int) -> Any:
        if self._squares is not None and work is self._work:
            return self._sum_rows(np.square(work, self._squares), fold)
        return np.einsum("ij,ij->j", work, work).reshape(fold, -1).sum(axis=0)

    def _not_finite(self, batch: np.ndarray) -> SpaceError:
        is_bad = ~np.isfinite(batch.reshape(len(batch), self._size)).all(axis=1)
        return SpaceError(
            f"{self.name} is NaN or infinite, which would ruin the running statistics, so "
            "this step was left out of them. Fix the env, or replace such values first",
            is_bad.nonzero()[0],
        )

    def standardize(self, batch: np.ndarray, epsilon: float) -> np.ndarray:
        """A whole batch less the mean, over the standard deviation, as float32."""
        work = self._work
        is_folded = self._fold > 1
        scale = (self.var + epsilon) ** -0.5
        if batch is not self._centered:
            work[...] = batch.reshape(work.shape)
            work -= self._repeat(self.mean) if is_folded else self.mean
        self._centered = None
        work *= self._repeat(scale) if is_folded else scale
        return work.astype(np.float32).reshape(batch.shape)

    def state(self) -> dict[str, Any]:
        mean, var = (values.reshape(self.shape).tolist() for values in (self.mean, self.var))
        return {"count": self.count, "mean": mean, "var": var}

    def load(self, mean: np.ndarray, var: np.ndarray, count: float) -> None:
        self.mean = mean
        self.var = var
        self.count = count
        self._centered = None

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
