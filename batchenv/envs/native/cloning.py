"""Makes fresh copies of an env's functions, and of every helper that they reach.

Numba compiles a function once, with the globals that it had then. Copies see today's globals, and
all are treated alike, whether or not their author used ``njit``.
"""

from __future__ import annotations

from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from batchenv.envs.native.fingerprint import has_overload, is_built_in, names_in


class Cloner:
    """``recode(function, scope)`` gives a copy's code, and ``wrap(original, copy)`` what is to be
    called in the original's place."""

    def __init__(
        self,
        recode: Callable[[FunctionType, dict[str, Any]], CodeType],
        wrap: Callable[[Any, FunctionType], Any],
    ) -> None:
        self._recode = recode
        self._wrap = wrap
        self._clones: dict[int, Any] = {}
        self.pairs: list[tuple[Any, Any]] = []  # each original and its clone, helpers first

    def __call__(self, value: Any, names: tuple[str, ...] = ()) -> Any:
        """``names`` are those that the code which reads ``value`` could look up in it."""
        if isinstance(value, ModuleType) and not is_built_in(value.__name__):
            module = ModuleType(value.__name__)
            vars(module).update(vars(value))
            for name in set(names) & vars(value).keys():
                setattr(module, name, self(vars(value)[name], tuple(set(names) - {name})))
            return module
        function = getattr(value, "py_func", value)
        if not isinstance(function, FunctionType) or is_built_in(function.__module__):
            return value
        if has_overload(value):
            return value
        if id(value) not in self._clones:
            self._clone(value, function)
        return self._clones[id(value)]

    def _clone(self, original: Any, function: FunctionType) -> None:
        cells = tuple(CellType() for _ in function.__closure__ or ())
        scope = dict(function.__globals__)
        code = self._recode(function, scope)
        copy = FunctionType(code, scope, None, function.__defaults__, cells or None)
        copy.__qualname__ = function.__qualname__
        copy.__kwdefaults__ = function.__kwdefaults__
        # Noted before its globals are filled, since it may call itself.
        self._clones[id(original)] = clone = self._wrap(original, copy)
        names = names_in(function.__code__)
        scope.update({name: self(scope[name], names) for name in names if name in scope})
        for cell, source in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self(source.cell_contents, names)
        self.pairs.append((original, clone))
