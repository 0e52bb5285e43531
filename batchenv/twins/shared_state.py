"""Watches the state that a user's env shares with the rest of its program.

That state is whatever the env's code refers to in a module, a class or a closure. It matters for
two reasons. A spare env must not change it, or the program would be affected. And if the program
changes it, a twin does not see the change.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import sysconfig
import types
from collections.abc import Iterable
from typing import Any

from batchenv.checkpoints.kinds import attributes_of
from batchenv.core.snapshot import same, snapshot
from batchenv.envs.native.fingerprint import names_in
from batchenv.twins.attributes import is_plain_data

_LIBRARIES = ("batchenv", "gymnasium", "minigrid", "mujoco", "numpy", "torch", "scipy", "shimmy")
_MAX_DEPTH = 6


@functools.cache
def _is_a_librarys(module: str | None) -> bool:
    package = (module or "builtins").partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    is_standard = package in sys.stdlib_module_names and (
        not path or path.startswith(sysconfig.get_path("stdlib"))
    )
    return is_standard or package.startswith(_LIBRARIES)


def data_in(value: Any, depth: int = 0) -> Any:
    """Return a copy of the plain data in ``value``, including that in objects of user classes."""
    if is_plain_data(value):
        return snapshot(value)
    if depth == _MAX_DEPTH or isinstance(value, type | types.ModuleType | types.FunctionType):
        return None
    if isinstance(value, dict):
        return {str(key): data_in(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple | collections.deque):
        return [data_in(item, depth + 1) for item in value]
    if isinstance(value, set):
        return sorted(repr(data_in(item, depth + 1)) for item in value)
    if hasattr(value, "bit_generator"):
        return value.bit_generator.state
    is_open = type(value) is types.SimpleNamespace or not _is_a_librarys(type(value).__module__)
    return data_in(dict(attributes_of(value)), depth + 1) if is_open else None


class SharedState:
    """A snapshot of the data that ``roots`` refer to. A root is a class, function or object."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._seen: set[int] = set()
        # For each watched value: its name, a function that reads it, and its original data.
        self._watched: list[tuple[str, Any, Any]] = []
        for root in roots:
            self._note("an argument of the env", lambda root=root: root, ())

    def first_change(self) -> str | None:
        """Return the name of the first watched value that has changed, or ``None``."""
        for name, read, data in self._watched:
            if (value := read()) is not data and not same(data_in(value), data):
                return name
        return None

    def _note(self, name: str, read: Any, names: tuple[str, ...]) -> None:
        """Watch the value of ``read()``. ``names`` are the attributes that may be read from it."""
        value = read()
        if isinstance(value, staticmethod | classmethod | types.MethodType):
            value = value.__func__
        elif isinstance(value, property):
            value = value.fget
        if isinstance(value, types.ModuleType):
            keys = () if _is_a_librarys(value.__name__) else vars(value).keys() & names
            for key in keys:
                self._note(key, functools.partial(getattr, value, key), tuple(set(names) - {key}))
        elif not isinstance(value, type | types.FunctionType):
            if (data := data_in(value)) is not None or value is None:
                self._watched.append((name, read, data))
        elif id(value) not in self._seen and not _is_a_librarys(value.__module__):
            self._seen.add(id(value))
            self._note_class(value) if isinstance(value, type) else self._note_function(value)

    def _note_class(self, kind: type) -> None:
        for base in kind.__bases__:
            self._note(base.__name__, lambda base=base: base, ())
        for key, member in list(vars(kind).items()):
            is_pythons = key.startswith("__") and not callable(member)
            if not is_pythons and key != "metadata":
                self._note(f"{kind.__name__}.{key}", functools.partial(vars(kind).get, key), ())

    def _note_function(self, function: types.FunctionType) -> None:
        names = names_in(function.__code__)
        for key in function.__globals__.keys() & names:
            self._note(key, functools.partial(function.__globals__.get, key), names)
        for key, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # the cell may be empty
                self._note(key, functools.partial(getattr, cell, "cell_contents"), names)
        for default in function.__defaults__ or ():
            if not is_plain_data(default) or isinstance(default, list | dict):
                self._note(f"a default of {function.__name__}", lambda x=default: x, names)
