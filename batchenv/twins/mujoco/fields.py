"""MuJoCo's named access to fields, for a batch of simulations."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from batchenv.errors import UsageError

_PREFIXES = {"joint": "jnt", "camera": "cam", "tendon": "ten", "equality": "eq"}


class BatchedFields:
    """Has the fields of ``template``, an ``MjData`` or ``MjModel``, with a leading axis for rows.

    ``field(name)`` returns the batch's array of a field, and ``wrap`` is applied to each result.
    """

    def __init__(
        self, template: Any, field: Callable[[str], np.ndarray], wrap: Callable[[np.ndarray], Any]
    ) -> None:
        self._template, self._any_field, self._wrap = template, field, wrap

    def _field(self, name: str) -> np.ndarray:
        """Return a read-only view. The array is a copy, so a write would have no effect."""
        view = self._any_field(name).view()
        view.flags.writeable = False
        return view

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        own = getattr(self._template, name)
        if callable(own):
            value: Any = functools.cache(lambda key: _Named(self, name, own(key)))
        elif isinstance(own, np.ndarray) or name == "time":
            value = self._wrap(self._field(name))
        else:
            raise UsageError(
                f"{name} is not an array, so a twin lacks it. Read a constant from self.env, and "
                "contacts through a touch sensor or cfrc_ext"
            )
        setattr(self, name, value)  # cache it, so the next read skips `__getattr__`
        return value

    def part(self, kind: str, name: str, view: np.ndarray) -> Any:
        """Return the batched form of ``view``, which is a slice of one of the template's fields."""
        likely = [f"{_PREFIXES.get(kind, kind)}_{name}", f"{kind}_{name}", name, f"{kind}{name}"]
        for field in (*likely, f"dof_{name}"):
            whole = getattr(self._template, field, None)
            if isinstance(whole, np.ndarray) and np.shares_memory(whole, view):
                start = (view.ctypes.data - whole.ctypes.data) // whole.itemsize
                batch = self._field(field)
                columns = batch.reshape(len(batch), -1)[:, start : start + view.size]
                return self._wrap(columns.reshape(len(batch), *view.shape))
        raise UsageError(f"a {kind}'s {name} cannot be read by name; index the whole field")


class _Named:
    """One body, joint, sensor or the like."""

    def __init__(self, fields: BatchedFields, kind: str, own: Any) -> None:
        self._fields, self._kind, self._own = fields, kind, own

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._own, name)
        if isinstance(value, np.ndarray):
            value = self._fields.part(self._kind, name, value)
        setattr(self, name, value)
        return value
