"""Finds all the Python that an env's functions depend on, and digests it for the disk cache."""

from __future__ import annotations

import hashlib
import itertools
import pickle
import sys
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from batchenv.envs.native import maths

# Numba has its own versions of what these define.
_BUILT_IN = frozenset({"builtins", "cmath", "math", "numba", "numpy", "operator", "random"})


class Fingerprint:
    """Numba freezes the globals that a function reads, so they are as much its code as its text is.

    ``digest`` is ``None`` if something could not be digested, and the result must not be cached.
    """

    def __init__(self, values: Iterable[Any]) -> None:
        self._hash = hashlib.sha256()
        self._seen: set[int] = set()
        self._is_whole = True
        for value in values:
            self._add(value, ())
        self.digest = self._hash.hexdigest()[:32] if self._is_whole else None

    def _note(self, *parts: object) -> None:
        self._hash.update(repr(parts).encode())

    def _add(self, value: Any, names: tuple[str, ...]) -> None:
        """``names`` are those that the code which reads ``value`` could look up in it."""
        if isinstance(value, ModuleType):
            self._note(value.__name__)
            if not is_built_in(value.__name__):
                for name in names:
                    if name in vars(value):
                        self._note(name)
                        self._add(vars(value)[name], tuple(n for n in names if n != name))
        elif isinstance(value, FunctionType) or hasattr(value, "py_func"):
            self._add_function(value)
        elif _is_users_class(value):
            self._add_class(value)
        elif isinstance(value, CodeType):
            self._note(value.co_code, value.co_names, value.co_varnames, value.co_argcount)
            self._add(value.co_consts, ())
        elif isinstance(value, tuple):
            self._note(len(value), getattr(value, "_fields", None))
            for item in value:
                self._add(item, names)
        elif isinstance(value, np.ndarray):
            self._note(value.dtype, value.shape, value.strides)
            self._hash.update(value.tobytes())
        elif value is None or isinstance(value, int | float | str | bytes | np.generic | np.dtype):
            self._note(type(value).__name__, value)
        elif callable(value) and not isinstance(value, type) and not _is_built_in_routine(value):
            self._is_whole = False  # it would be pickled by its name, and not by what it does
        else:
            try:
                self._hash.update(cloudpickle.dumps(value))
            except (pickle.PicklingError, TypeError, ValueError):
                self._is_whole = False
            if hasattr(value, "__members__"):  # an enum is pickled by name, without its values
                self._note(value.__members__)

    def _add_class(self, kind: Any) -> None:
        """A class is pickled by its name, which says nothing of a ``jitclass``'s methods."""
        self._note(
            kind.__qualname__,
            getattr(kind, "_fields", None),
            getattr(kind, "_field_defaults", None),
        )
        if id(kind) in self._seen or hasattr(kind, "_fields"):
            return
        self._seen.add(id(kind))
        compiled = getattr(kind, "class_type", None)
        if compiled is None:
            self._is_whole = False
            return
        self._note(list(compiled.struct.items()))
        accessors = {
            f"{x} {name}": f for name, pair in compiled.jit_props.items() for x, f in pair.items()
        }
        for name, function in {
            **compiled.jit_methods,
            **compiled.jit_static_methods,
            **accessors,
        }.items():
            self._note(name)
            self._add(function, ())

    def _add_function(self, value: Any) -> None:
        function = getattr(value, "py_func", value)
        self._note(function.__qualname__, getattr(value, "locals", None))
        if not getattr(value, "_can_compile", True):  # it was given signatures
            self._note(value.nopython_signatures)
        if id(value) in self._seen or is_built_in(function.__module__) or value in maths.INTRINSICS:
            return
        self._seen.add(id(value))
        if has_overload(value):
            self._is_whole = False
        names = names_in(function.__code__)
        cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
        self._add((function.__code__, function.__defaults__, cells), names)
        for name in names:
            if name in function.__globals__:
                self._note(name)
                self._add(function.__globals__[name], names)


def is_built_in(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _BUILT_IN


def _is_users_class(value: Any) -> bool:
    if not isinstance(value, type) or hasattr(value, "__members__"):
        return False
    return hasattr(value, "class_type") or not is_built_in(value.__module__)


def _is_built_in_routine(value: Any) -> bool:
    """Return whether it is one of NumPy's or Python's own functions, or one of Numba's types."""
    module = getattr(value, "__module__", None) or type(value).__module__
    return (
        is_built_in(module) and not hasattr(value, "_dispatcher") and not hasattr(value, "_pyfunc")
    )


def has_overload(function: Any) -> bool:
    """Whether Numba has been told to compile something else in this function's place."""
    if function in maths.INTRINSICS:
        return True
    templates = sys.modules.get("numba.core.typing.templates")
    return templates is not None and any(
        f is function for f, _ in templates.builtin_registry.globals
    )


def names_in(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that it, or a function inside it, names."""
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return tuple(dict.fromkeys(itertools.chain(code.co_names, *inner)))
