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
    """Return a deep copy. On typical infos this is several times faster than ``copy.deepcopy``."""
    try:
        return _copy(value)
    except RecursionError:  # the value contains itself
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
    except Exception:  # a lock, a socket or a simulator's handle cannot be copied, so share it
        return value


def copy_rows(array: np.ndarray) -> np.ndarray:
    """Return a copy of an array. If it holds objects, those are copied too."""
    if not array.dtype.hasobject:
        return array.copy()
    return np.fromiter(map(snapshot, array), object, len(array))


def same(a: Any, b: Any) -> bool:
    """Return True if two nested values are equal, including their dtypes. NaN equals NaN."""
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
