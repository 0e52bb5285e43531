"""Makes, joins and splits the NumPy values of a space."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchenv.errors import UsageError
from batchenv.types import Discrete, ObjectType, Real, TensorType, ValType, multimap

__all__ = ["concat", "dtype", "sample", "split", "stack", "zeros"]


def concat(xs: Sequence[Any], axis: int = 0) -> Any:
    """Concatenate values that have the same structure, along an existing axis."""
    return multimap(lambda *leaves: np.concatenate(leaves, axis=axis), *xs)


def stack(xs: Sequence[Any], axis: int = 0) -> Any:
    """Stack values that have the same structure, along a new axis."""
    return multimap(lambda *leaves: np.stack(leaves, axis=axis), *xs)


def split(x: Any, sections: Sequence[int]) -> list[Any]:
    """Cut a batch along its first axis. ``sections`` holds the end of each piece.

    >>> split(np.arange(5), [2, 5])
    [array([0, 1]), array([2, 3, 4])]
    """
    cuts = map(slice, [0, *sections], sections)
    return [multimap(lambda leaf, cut=cut: leaf[cut], x) for cut in cuts]


def dtype(tt: TensorType | ObjectType) -> np.dtype:
    """Return the dtype of a leaf's arrays."""
    if isinstance(tt, ObjectType):
        return np.dtype(object)
    if not isinstance(tt, TensorType):
        raise UsageError(f"expected a TensorType or ObjectType; got {tt!r}")
    return np.dtype(tt.eltype.dtype_name)


def zeros(vt: ValType, bshape: tuple[int, ...]) -> Any:
    """Return zeros with the batch shape ``bshape``. Object leaves hold ``None``."""

    def leaf(tt: TensorType | ObjectType) -> np.ndarray:
        shape = (*bshape, *tt.shape)
        return np.full(shape, None) if isinstance(tt, ObjectType) else np.zeros(shape, dtype(tt))

    return multimap(leaf, vt)


def sample(
    vt: ValType,
    bshape: tuple[int, ...],
    rng: np.random.RandomState | np.random.Generator | None = None,
) -> Any:
    """Return random values with the batch shape ``bshape``.

    Integers and bounded floats are uniform. Floats with one bound are exponential, and unbounded
    floats are normal. ``rng`` defaults to NumPy's global generator.

    >>> from batchenv.types import discrete_scalar
    >>> sample(discrete_scalar(4), (3,), np.random.default_rng(0))
    array([3, 2, 2])
    """
    source: Any = np.random if rng is None else rng
    integers = getattr(source, "integers", None) or source.randint

    def leaf(tt: TensorType | ObjectType) -> np.ndarray:
        shape = (*bshape, *tt.shape)
        if isinstance(tt, ObjectType):
            return _sample_objects(tt, shape, int(integers(2**31)))
        eltype = tt.eltype
        if isinstance(eltype, Discrete):
            stop = np.asarray(eltype.high, object) + 1
            return np.asarray(integers(eltype.start, stop, size=shape, dtype=dtype(tt)))
        if isinstance(eltype, Real):
            return _sample_reals(eltype, shape, source).astype(dtype(tt))
        raise UsageError(f"cannot sample elements of type {eltype!r}")

    return multimap(leaf, vt)


def _sample_reals(real: Real, shape: tuple[int, ...], rng: Any) -> np.ndarray:
    low, high = (np.asarray(limit, np.float64) for limit in real._limits())
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    if not (has_low | has_high).any():
        return np.asarray(rng.standard_normal(shape))
    floor, ceiling = np.where(has_low, low, 0), np.where(has_high, high, 0)
    share = rng.random(shape)
    values = floor * (1 - share) + ceiling * share  # high - low may overflow
    if not (has_low & has_high).all():
        tail = rng.standard_exponential(shape)
        values = np.select(
            [has_low & has_high, has_low, has_high],
            [values, floor + tail, ceiling - tail],
            rng.standard_normal(shape),
        )
    return np.asarray(np.clip(values, low, high))


def _sample_objects(leaf: ObjectType, shape: tuple[int, ...], seed: int) -> np.ndarray:
    if leaf.space is None:
        raise UsageError("cannot sample an ObjectType without a space; use ObjectType(space)")
    space = copy.deepcopy(leaf.space)  # the env may draw from the original's generator
    space.seed(seed)
    values = np.empty(shape, object)
    for index in np.ndindex(shape):
        values[index] = space.sample()
    return values
