"""Sorts the objects that an env may hold by how a checkpoint has to treat them."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import io
import random
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})
MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
COLLECTIONS = (list, set, collections.deque, bytearray)
GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)

# The classes of these packages keep all their state where we look for it, so they need no proof.
_KNOWN_PACKAGES = frozenset(
    {"batchenv", "gymnasium", "ale_py", "minigrid", "stable_baselines3", "builtins", "typing"}
)
# These classes are set-up and not state. They are named by their top package and their own name.
_SET_UP = {
    *(("batchenv", name) for name in ("ValType", "Layout", "ActionCheck")),
    *((gym, "EnvSpec") for gym in ("gym", "gymnasium")),
    *(("pygame", name) for name in ("Surface", "Clock", "Font", "Sound")),
    *(("mujoco", name) for name in ("Renderer", "MjrContext")),
    *(("_csv", name) for name in ("writer", "Writer")),
    *(("_thread", name) for name in ("lock", "RLock")),
    ("builtins", "module"),
    ("csv", "DictWriter"),
    ("gymnasium", "MujocoRenderer"),
    ("logging", "Logger"),
    ("stable_baselines3", "ResultsWriter"),
}
# The objects of these packages stand for something outside the program's own memory.
_HANDLE_PACKAGES = frozenset(
    {"threading", "queue", "_queue", "multiprocessing", "socket", "subprocess", "_io", "Box2D"}
)
_PICKLE_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


_Function = TypeVar("_Function", bound=Callable[..., Any])


def by_class(function: _Function) -> _Function:
    """Cache a function of a class. To a type checker, ``functools.cache`` takes no classes."""
    return cast(_Function, functools.cache(function))


def package_of(value: Any) -> str:
    """Return the top package in which a class or a function is defined."""
    return (getattr(value, "__module__", None) or "").partition(".")[0]


@by_class
def names_of_bases(kind: type) -> frozenset[tuple[str, str]]:
    """Return the package and name of a class and of its bases. This imports no library."""
    return frozenset((package_of(base), base.__name__) for base in kind.__mro__)


def is_known_class(kind: type) -> bool:
    """Return whether it is a class of a library that we know, with its own methods."""
    return package_of(kind) in _KNOWN_PACKAGES and all(
        is_known_function(member)
        for name in ("step", "reset")
        if (member := getattr(kind, name, None)) is not None
    )


def is_known_function(function: Any) -> bool:
    # `functools.wraps` copies `__module__` onto a patch, but not the globals.
    module = getattr(function, "__globals__", {}).get("__name__") or package_of(function)
    package = module.partition(".")[0]
    return package in _KNOWN_PACKAGES and (package != "builtins" or isinstance(function, type))


def is_space(value: Any) -> bool:
    return _is_space_class(type(value))


def give_generator(space: Any) -> None:
    """Make the generator that a space would make at its first sample, so that it can be saved."""
    if vars(space).get("_np_random", 0) is None:
        space._np_random = np.random.default_rng()  # `seed` would also reseed the spaces within


@by_class
def _is_space_class(kind: type) -> bool:
    return bool(names_of_bases(kind) & {("gym", "Space"), ("gymnasium", "Space")})


@by_class
def _is_set_up_class(kind: type) -> bool:
    return bool(names_of_bases(kind) & _SET_UP)


def is_set_up(value: Any) -> bool:
    """Return whether a restore leaves it alone: a window, a lock, a log, or a list of those."""
    kind: Any = type(value)
    if kind in (list, tuple, dict):
        items = value.values() if kind is dict else value
        return bool(value) and all(_is_set_up_class(type(item)) for item in items)
    if _is_set_up_class(kind):
        return True
    if kind in (io.TextIOWrapper, io.BufferedWriter):
        return value.closed or not value.readable()  # type: ignore[no-any-return]
    return False


def is_handle(value: Any) -> bool:
    """Return whether it stands for something that cannot be copied, as a thread or a socket do."""
    kind: Any = type(value)
    if kind in (io.StringIO, io.BytesIO):
        return False
    if hasattr(kind, "_is_opaque"):  # a batch of ours
        return kind._is_opaque or not kind._can_be_copied  # type: ignore[no-any-return]
    return any(package in _HANDLE_PACKAGES for package, _ in names_of_bases(kind))


@by_class
def is_transparent(kind: type) -> bool:
    """Return whether an object of this class is no more than its attributes."""
    if kind is types.SimpleNamespace:
        return True
    bases = kind.__mro__[:-1]
    if not bases or issubclass(kind, type | enum.Enum):
        return False
    if any(base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE for base in bases):
        return False  # a base is written in C
    if any("__new__" in vars(base) and not hasattr(base.__new__, "__code__") for base in bases):
        return False  # so is this one, by a binding generator
    return _is_space_class(kind) or not any(
        # A dataclass with slots gets hooks that only list its fields.
        hook in vars(base) and package_of(vars(base)[hook]) != "dataclasses"
        for base in bases
        for hook in _PICKLE_HOOKS
    )


@by_class
def is_inert(kind: type) -> bool:
    """Return whether a file can hold an object of this class and yet run none of its code."""
    if package_of(kind) in ("builtins", "collections", "numpy", "types"):
        return False
    hooks = ("__del__", "__call__", *(() if is_transparent(kind) else _PICKLE_HOOKS))
    return not any(hook in vars(base) for base in kind.__mro__[:-1] for hook in hooks)


def is_value(value: Any) -> bool:
    """Return whether it cannot change, so that nobody can tell a copy of it from the original."""
    kind: Any = type(value)
    if isinstance(value, np.generic | np.dtype | enum.Enum | type | np.ufunc):
        return True
    has_own_equality = kind.__eq__ is not object.__eq__ and kind.__hash__ is not None
    is_frozen = getattr(getattr(kind, "__dataclass_params__", None), "frozen", False)
    return is_frozen or (
        has_own_equality and not is_transparent(kind) and not hasattr(kind, "__array__")
    )


@by_class
def _slots_of(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def attributes_of(value: Any) -> dict[str, Any]:
    """Return a new dict of an object's own attributes, those in slots included."""
    attributes = dict(getattr(value, "__dict__", ()))
    for name in _slots_of(type(value)):
        with contextlib.suppress(AttributeError):
            attributes[name] = object.__getattribute__(value, name)
    return attributes


def find_by_name(module: str, name: str) -> Any:
    """Return what a module that is already imported has under a dotted name, or ``None``."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def is_importable(function: Any) -> bool:
    return find_by_name(function.__module__, function.__qualname__) is function


def is_global_generator(value: Any) -> bool:
    """Return whether it is the generator behind the functions of ``np.random`` or ``random``."""
    return value is np.random.mtrand._rand or value is random.random.__self__  # type: ignore[attr-defined]
