"""Copies what an env reports into values that are sure to be written, and to be read back."""

from __future__ import annotations

import logging
import pickle
from typing import Any

import numpy as np

from batchenv.core.snapshot import IMMUTABLE
from batchenv.system.plain_pickle import PROTOCOL

_MAX_DEPTH = 30  # of dicts and lists, which may hold themselves
_MAX_WARNINGS = 100
_log = logging.getLogger("batchenv")


class Copier:
    """Makes deep copies. Any part that does not survive pickling becomes its ``repr``, and is named
    in one warning."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def copy(self, value: Any, name: str = "an observation or action", depth: int = 0) -> Any:
        kind = type(value)
        if kind in IMMUTABLE:
            return value
        if kind is np.ndarray and not value.dtype.hasobject:
            return value.copy()
        if depth == _MAX_DEPTH:
            return "..."
        if kind is dict and depth < 2:
            return self._copy_items(value, name, depth + 1)
        try:
            return pickle.loads(pickle.dumps(value, PROTOCOL))
        except Exception:
            has_items = isinstance(value, dict | list | tuple | np.ndarray)
            if has_items and getattr(value, "ndim", None) != 0:
                return self._copy_items(value, name, depth + 1)
        if name not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(name)
            _log.warning("%s cannot be pickled, so its repr is recorded. See drop_info", name)
        try:
            return repr(value)
        except Exception:
            return object.__repr__(value)

    def _copy_items(self, value: Any, name: str, depth: int) -> Any:
        if not isinstance(value, dict):
            items = [self.copy(item, name, depth) for item in value]
            if isinstance(value, np.ndarray):
                return np.fromiter(items, object, len(items))
            return tuple(items) if isinstance(value, tuple) else items
        copied = {}
        for key, item in list(value.items()):
            own_key = key if type(key) is str else self.copy(key, name, depth)
            is_plain = type(item) in IMMUTABLE
            copied[own_key] = item if is_plain else self.copy(item, f"{name}[{own_key!r}]", depth)
        return copied
