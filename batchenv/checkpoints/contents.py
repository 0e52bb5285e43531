"""Reads the contents of an object, and writes saved contents into an object that already exists.

A *recipe* is plain data that says how to make an empty object of some kind. Saved contents fit a
live object if it has the same recipe as the saved one had.
"""

from __future__ import annotations

import collections
import random
import types
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from batchenv.checkpoints.inventory import is_filled
from batchenv.checkpoints.kinds import COLLECTIONS, MAPPINGS, attributes_of
from batchenv.core.saved import StateError
from batchenv.system.plain_pickle import NotPlainError

_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_BY_NAME = {
    kind.__name__: kind
    for kind in (*MAPPINGS, *COLLECTIONS, types.CellType, types.SimpleNamespace, random.Random)
}


def recipe_of(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    if kind is collections.deque:
        return "deque", (), value.maxlen
    if _BY_NAME.get(kind.__name__) is kind:
        return (kind.__name__,)
    if isinstance(value, np.ndarray):
        return "array", value.shape, value.dtype, value.strides
    if kind is np.random.Generator:
        return "Generator", type(value.bit_generator).__name__
    if kind is np.random.RandomState:
        return "RandomState", value.get_state(legacy=False)["bit_generator"]
    if isinstance(value, np.random.BitGenerator):
        return "BitGenerator", kind.__name__
    return "instance", kind.__module__, kind.__qualname__


def make_empty(recipe: tuple[Any, ...], make_instance: Callable[[str, str], Any]) -> Any:
    tag, *details = recipe
    if tag in _BY_NAME:
        return _BY_NAME[tag](*details)
    if tag == "array":
        shape, dtype, strides = details
        order = np.argsort([-abs(stride) for stride in strides], kind="stable")
        return np.zeros([shape[axis] for axis in order], dtype).transpose(np.argsort(order))
    if tag == "instance":
        return make_instance(*details)
    bits = bit_generator(details[0], 0)
    return bits if tag == "BitGenerator" else getattr(np.random, tag)(bits)


def bit_generator(name: str, seed: Any) -> Any:
    if name not in _BIT_GENERATORS:
        raise NotPlainError(name)
    return getattr(np.random, name)(seed)


def seeds_of(bits: Any) -> dict[str, Any] | None:
    """Return the state of the seed sequence from which a generator spawns others."""
    return getattr(bits.seed_seq, "state", None)


def contents_of(value: Any) -> Any:
    """Return what ``fill`` needs. The objects within it are not copied."""
    kind = type(value)
    if kind in MAPPINGS:
        return list(value.items()), getattr(value, "default_factory", None)
    if kind in COLLECTIONS:
        return list(value)
    if isinstance(value, np.ndarray):
        return value.ravel().tolist() if value.dtype.hasobject else value.tobytes()
    if kind is types.CellType:
        return [value.cell_contents] if is_filled(value) else []
    if kind is types.FunctionType:
        return value.__defaults__, value.__kwdefaults__, dict(vars(value))
    if isinstance(value, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(value, "bit_generator", value)
        return bits.state, seeds_of(bits)
    if kind is np.random.RandomState:
        return value.get_state(legacy=False)
    if kind is random.Random:
        return value.getstate()
    return attributes_of(value)


def expect_fillable(path: str, value: Any, contents: Any) -> None:
    is_read_only = isinstance(value, np.ndarray) and not value.flags.writeable
    if is_read_only and contents != contents_of(value):
        raise StateError(f"the read-only array {path} has different values from the saved one")


def fill(value: Any, contents: Any, kept_names: Collection[str] = ()) -> None:
    """Give ``value`` the saved contents. An instance keeps the attributes in ``kept_names``."""
    kind = type(value)
    if kind in MAPPINGS:
        items, factory = contents
        value.clear()
        value.update(dict(items))
        if kind is collections.defaultdict:
            value.default_factory = factory
    elif kind in COLLECTIONS:
        value.clear()
        (value.update if kind is set else value.extend)(contents)
    elif isinstance(value, np.ndarray):
        _fill_array(value, contents)
    elif kind is types.CellType:
        if contents:
            value.cell_contents = contents[0]
        elif is_filled(value):
            del value.cell_contents
    elif kind is types.FunctionType:
        value.__defaults__, value.__kwdefaults__, value.__dict__ = contents
    elif isinstance(value, np.random.Generator | np.random.BitGenerator):
        _fill_bit_generator(getattr(value, "bit_generator", value), *contents)
    elif kind is np.random.RandomState:
        value.set_state(contents)
    elif kind is random.Random:
        value.setstate(contents)
    else:
        for name in attributes_of(value).keys() - contents.keys() - set(kept_names):
            object.__delattr__(value, name)
        for name, item in contents.items():
            object.__setattr__(value, name, item)


def _fill_array(array: np.ndarray, contents: Any) -> None:
    if not array.flags.writeable:
        return  # `expect_fillable` has seen that it is right as it is
    if array.dtype.hasobject:
        saved = np.fromiter(contents, object, array.size)
    else:
        saved = np.frombuffer(contents, array.dtype)
    array[...] = saved.reshape(array.shape)


def _fill_bit_generator(bits: Any, state: dict[str, Any], seeds: dict[str, Any] | None) -> None:
    if seeds and seeds != seeds_of(bits):
        # NumPy has no way to replace a seed sequence, but its constructor can be run again.
        bits.seed_seq.__init__(**seeds)
    bits.state = state
