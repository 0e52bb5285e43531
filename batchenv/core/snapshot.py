"""Copies a value that an env may go on to change, and compares such copies."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

IMMUTABLE = frozenset(
    {type(None), bool, int, float, complex, str, bytes}
    | {kind for kind in np.sctypeDict.values() if kind is not np.void}
)


def snapshot(value: Any) -> Any:
    """A deep copy, several times faster than ``copy.deepcopy`` on what infos usually hold."""
    try:
        return _copy(value)
    except RecursionError:  # it holds itself
        return _copy_anything(value)


def _copy(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return {k: v if type(v) in IMMUTABLE else _copy(v) for k, v in value.items()}
    if kind in IMMUTABLE:
        return value
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if kind is list or kind is tuple:
        return kind([_copy(item) for item in value])
    return _copy_anything(value)


def _copy_anything(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception:  # a lock, a socket, a simulator's handle: there is only the one
        return value


def copy_rows(array: np.ndarray) -> np.ndarray:
    """Return a copy of an array. If it holds objects, those are copied too."""
    if not array.dtype.hasobject:
        return array.copy()
    return np.fromiter(map(snapshot, array), object, len(array))


def same(a: Any, b: Any) -> bool:
    """Whether two nested values are equal, in dtypes too. NaN equals NaN."""
    if isinstance(a, dict):
        return isinstance(b, dict) and a.keys() == b.keys() and all(same(a[k], b[k]) for k in a)
    if isinstance(a, tuple | list):
        return isinstance(b, tuple | list) and len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, np.ndarray | np.generic):
        if not isinstance(b, np.ndarray | np.generic) or (a.dtype, a.shape) != (b.dtype, b.shape):
            return False
        if a.dtype == object:
            return all(map(same, a.flat, b.flat))
        return np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
    return bool(a == b) or (a != a and b != b)
