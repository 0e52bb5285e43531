"""Copies a value that an env may go on to change."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

_IMMUTABLE = frozenset(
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
        return {k: v if type(v) in _IMMUTABLE else _copy(v) for k, v in value.items()}
    if kind in _IMMUTABLE:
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
