"""Copies the attributes of a real env into a twin's arrays, and back."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from batchenv.checkpoints.settings import describe
from batchenv.core.snapshot import IMMUTABLE, same, snapshot
from batchenv.twins.real_envs import NoTwinError

MISSING = "missing"  # what `read_attribute` returns for an attribute that is not there


def is_plain_data(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(is_plain_data, value))
    if type(value) is dict:
        return all(map(is_plain_data, value.values()))
    return type(value) in IMMUTABLE or (type(value) is np.ndarray and not value.dtype.hasobject)


def read_attribute(core: Any, path: str) -> Any:
    """Return an attribute, whose name may have dots in it."""
    try:
        return functools.reduce(getattr, path.split("."), core)
    except AttributeError:
        return MISSING


def setting_of(value: Any) -> Any:
    """Return a copy of plain data, or a description of a function, for later comparison."""
    return snapshot(value) if is_plain_data(value) else describe(value)


def has_setting(core: Any, path: str, setting: Any) -> bool:
    value = read_attribute(core, path)
    return same(value if is_plain_data(value) else describe(value), setting)


def load_attribute(core: Any, path: str, target: np.ndarray) -> None:
    """Copy an attribute into ``target``. Raise ``NoTwinError`` if the copy would be inexact."""
    value = read_attribute(core, path)
    given = np.asarray(value if is_plain_data(value) else None)
    if given.dtype.kind in "biuf" and given.shape == target.shape:
        with np.errstate(invalid="ignore"):
            target[...] = given
        if np.array_equal(target, given, equal_nan=given.dtype.kind == "f"):
            return
    shape = f" of shape {target.shape}" if target.shape else ""
    raise NoTwinError(
        f"its {path} is {value!r:.80}, and the twin keeps it as {target.dtype}{shape}"
    )


def write_attribute(core: Any, path: str, source: np.ndarray, like: Any) -> None:
    """Set an attribute to the value of ``source``, with the type of ``like``.

    The type matters: arithmetic on a float32 rounds differently with a Python float than with a
    NumPy float.
    """
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, core)
    if np.array_equal(getattr(owner, name), source):
        return
    if isinstance(like, np.ndarray | np.generic):
        is_exact = np.array_equal(source.astype(like.dtype), source)
        value: Any = source.astype(like.dtype if is_exact else source.dtype)
        value = value if isinstance(like, np.ndarray) else value[()]
    else:
        value = tuple(source.tolist()) if isinstance(like, tuple) else source.tolist()
    setattr(owner, name, value)
