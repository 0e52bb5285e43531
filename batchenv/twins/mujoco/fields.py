"""MuJoCo's own way of reading fields, by name, for a batch of simulations."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from batchenv.errors import UsageError

_PREFIXES = {"joint": "jnt", "camera": "cam", "tendon": "ten", "equality": "eq"}


class BatchedFields:
    """Reads like ``template``, which is an ``MjData`` or an ``MjModel``, but with an axis for rows.

    ``field(name)`` returns the batch's array of a field, and ``wrap`` is applied to each result.
    """

    def __init__(
        self, template: Any, field: Callable[[str], np.ndarray], wrap: Callable[[np.ndarray], Any]
    ) -> None:
        self._template, self._any_field, self._wrap = template, field, wrap

    def _field(self, name: str) -> np.ndarray:
        """The arrays are copies, so a write to one would never reach the simulation."""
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
        setattr(self, name, value)  # so the next read is a plain one
        return value

    def part(self, kind: str, name: str, view: np.ndarray) -> Any:
        """Return the batch's form of ``view``, which is a part of one of the template's fields."""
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
