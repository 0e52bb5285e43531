"""The ``s``, ``ob``, ``info`` and ``ac`` that an env's functions get in plain Python."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np


class FractionError(ValueError):
    """A fraction was stored in an integer, where compiled code would silently cut it off."""


def _store(array: np.ndarray, index: Any, value: Any, name: str) -> None:
    given = np.asarray(value)
    if array.dtype.kind in "iub" and given.dtype.kind == "f" and (given != np.trunc(given)).any():
        raise FractionError(
            f"{name} holds {array.dtype}, and was given {value}. Declare it as float, or round the "
            "value yourself"
        )
    np.ndarray.__setitem__(array, index, given.astype(array.dtype))  # which wraps, as compiled


class View(np.ndarray):
    """An array that refuses to cut off a fraction."""

    name = "an array"

    def __setitem__(self, index: Any, value: Any) -> None:
        _store(self, index, value, self.name)


class Fields:
    """Arrays by name, or by place. One with no axes is read and written as a number."""

    def __init__(
        self, name: str, children: dict[Any, Any], read_only: Collection[str] = ()
    ) -> None:
        # Under names that no field has, since any other attribute is a field.
        vars(self).update({"<name>": name, "<children>": children, "<read only>": read_only})

    def __getitem__(self, key: Any) -> Any:
        child = _child(self, key)
        if isinstance(child, Fields):
            return child
        if not child.shape:
            return child[()]
        view = child.view(View)
        view.name = _name(self, key)
        if key in vars(self)["<read only>"]:
            view.flags.writeable = False
        return view

    def __setitem__(self, key: Any, value: Any) -> None:
        if key in vars(self)["<read only>"]:
            raise TypeError(f"{_name(self, key)} is a parameter, which only set_params may change")
        _store(_child(self, key), ..., value, _name(self, key))

    __getattr__ = __getitem__
    __setattr__ = __setitem__

    def __repr__(self) -> str:
        with np.printoptions(threshold=256):
            return ", ".join(f"{key}={child}" for key, child in vars(self)["<children>"].items())


def _name(fields: Fields, key: Any) -> str:
    name = vars(fields)["<name>"]
    return f"{name}.{key}" if isinstance(key, str) else f"{name}[{key}]"


def _child(fields: Fields, key: Any) -> Any:
    children = vars(fields)["<children>"]
    if key not in children:
        raise AttributeError(f"{_name(fields, key)} is not declared; there are {list(children)}")
    return children[key]
