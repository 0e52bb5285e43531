"""Reads what ``writer.py`` has pickled, and links it to the objects of a live env.

A saved state calls the builders of this module by name, so their names are part of its format.
Reading changes no live object: it returns their saved contents, to be written when all is checked.
"""

from __future__ import annotations

import enum
import functools
import importlib
import io
import itertools
import marshal
import pickle
import random
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from batchenv.checkpoints import functions, kinds, memory
from batchenv.checkpoints.contents import bit_generator, make_empty, recipe_of
from batchenv.checkpoints.inventory import Inventory
from batchenv.core.saved import StateError
from batchenv.core.snapshot import snapshot
from batchenv.system.plain_pickle import NotPlainError, PlainUnpickler, TrustingUnpickler

# Version 1 of the format has the builders under this module's earlier name.
_MODULES = (__name__, "batchenv.core.attributes")
_HARMLESS = {
    *(("builtins", name) for name in ("bool", "int", "float", "str", "list", "dict", "tuple")),
    *(("collections", name) for name in ("Counter", "defaultdict")),
    ("types", "SimpleNamespace"),
}


def array(data: bytes, dtype: Any, shape: tuple[int, ...], writeable: bool = True) -> np.ndarray:
    result = np.frombuffer(data, dtype).reshape(shape).copy()
    if not writeable:
        result.flags.writeable = False
    return result


def view(
    base: np.ndarray, shape: Any, dtype: Any, offset: int, strides: Any, writeable: bool = True
) -> np.ndarray:
    if base.dtype.hasobject or np.dtype(dtype).hasobject:
        raise NotPlainError("view of objects")
    buffer = base if base.flags.c_contiguous else memory.span_of(base)
    result = np.ndarray(shape, dtype, buffer, offset, strides)
    if not writeable:
        result.flags.writeable = False
    return result


def bits(state: dict[str, Any], seeds: dict[str, Any] | None) -> Any:
    result = bit_generator(state["bit_generator"], np.random.SeedSequence(**seeds) if seeds else 0)
    result.state = state
    return result


def generator_of(bits: Any) -> np.random.Generator:
    return np.random.Generator(bits)


def generator(state: dict[str, Any], seeds: dict[str, Any] | None) -> np.random.Generator:
    """Only version 1 of the format uses this."""
    return np.random.Generator(bits(state, seeds))


def random_state(state: dict[str, Any]) -> np.random.RandomState:
    rng = np.random.RandomState(bit_generator(state["bit_generator"], 0))
    rng.set_state(state)
    return rng


def python_random(state: tuple[Any, ...]) -> random.Random:
    rng = random.Random(0)
    rng.setstate(state)
    return rng


# These stand for the methods of `Reader` that have the same names.
def live() -> None: ...
def kept() -> None: ...
def instance() -> None: ...
def member() -> None: ...
def named() -> None: ...
def function() -> None: ...
def method() -> None: ...
def partial() -> None: ...


_PLAIN_BUILDERS = (array, view, bits, generator_of, generator, random_state, python_random)
_LINKING_BUILDERS = (live, kept, instance, member, named, function, method, partial)
BUILDERS: dict[str, Any] = {f.__name__: f for f in (*_PLAIN_BUILDERS, *_LINKING_BUILDERS)}


class Reader:
    """Reads one env's attributes.

    Args:
        live: The objects that someone else restores, by the names that the state has for them.
        new_names: By class, the attributes that its objects have gained since the save.
        unlinked: The paths whose live objects must not be used.
    """

    def __init__(
        self,
        inventory: Inventory,
        live: Any,
        trusted: bool,
        new_names: Mapping[str, Collection[str]] = {},
        unlinked: Collection[str] = (),
    ) -> None:
        self._inventory = inventory
        self._live = live
        self._trusted = trusted
        self._new_names = new_names
        self._unlinked = unlinked
        self._by_path: dict[str, Any] = {}
        self._guards_calls = False
        self.code: dict[int, Any] = {}  # by id, what it has returned that could be called

    def read(self, data: bytes, has_code: bool) -> Iterator[Any]:
        """Yield the values of a series of pickles, which may refer to the earlier ones."""
        self._guards_calls = has_code and not self._trusted
        kind = _GuardedUnpickler if self._guards_calls else _LinkingUnpickler
        unpickler = kind(io.BytesIO(data))
        unpickler.reader = self
        while (value := unpickler.load()) is not None:
            yield value

    def find_global(self, module: str, name: str) -> Any:
        if module in _MODULES:
            return BUILDERS[name] if BUILDERS[name] in _PLAIN_BUILDERS else getattr(self, name)
        is_allowed = self._trusted or (module, name) in _HARMLESS
        return (_TRUSTING if is_allowed else _WARY).find_class(module, name)

    def _as_code(self, value: Any) -> Any:
        if not (self._trusted or self._guards_calls):
            raise NotPlainError("function that it has not declared")
        self.code[id(value)] = value
        return value

    def _expect_own_package(self, module: str, name: str) -> None:
        package = module.partition(".")[0]
        is_own = package in self._inventory.packages and package not in sys.stdlib_module_names
        if not (self._trusted or is_own):
            raise NotPlainError(f"{module}.{name}")

    def _class(self, module: str, name: str) -> Any:
        kind = self._inventory.classes.get((module, name)) or functions.find_class(module, name)
        if kind is None:
            raise StateError(f"the state holds a {module}.{name}, which is not defined; import it")
        return kind

    def live(self, name: Any) -> Any:
        return self._live[name]

    def kept(self, path: str | None, recipe: tuple[Any, ...] | None) -> Any:
        """Return the live object at ``path``; or if that does not fit, an empty one to be
        filled."""
        if path in self._by_path:
            return self._by_path[path]
        inventory = self._inventory
        if recipe is None:
            found = inventory.unsaved.get(path or "", inventory.compared.get(path or ""))
            if found is None:
                raise StateError(f"the saved env had an object at {path}, and this one has none")
            return self._as_code(found) if callable(found) or _is_module(found) else found
        found = None if path in self._unlinked else inventory.in_place.get(path or "")
        if found is None or recipe_of(found) != recipe:
            found = make_empty(recipe, self.instance)
        if path is not None:
            self._by_path[path] = found
        return self._as_code(found) if callable(found) else found

    def instance(self, module: str, name: str, *items: Any) -> Any:
        self._expect_own_package(module, name)
        kind = self._class(module, name)
        if not (self._trusted or kinds.is_inert(kind)):
            raise NotPlainError(f"{module}.{name}")
        if issubclass(kind, tuple):
            return tuple.__new__(kind, items if hasattr(kind, "_fields") else items[0])
        base: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        result = base.__new__(kind, *items)
        for attribute in self._new_names.get(name, ()):
            value = snapshot(self._inventory.examples[name][attribute])
            object.__setattr__(result, attribute, value)
        return result

    def member(self, module: str, name: str, value: Any) -> Any:
        kind = self._class(module, name)
        if not issubclass(kind, enum.Enum):
            raise NotPlainError(f"{module}.{name}")
        for each in kind.__members__.values():
            if each.value == value:
                return each
        self._expect_own_package(module, name)  # since its class decides what other values mean
        return kind(value)

    def named(self, module: str, name: str, path: str | None = None) -> Any:
        """Return a class, or a function that has no state."""
        inventory = self._inventory
        held: list[Any] = [inventory.unsaved.get(path or ""), inventory.in_place.get(path or "")]
        attributes = (value for owner in inventory.owners for value in vars(owner).values())
        for value in itertools.chain(held, attributes):
            is_code = isinstance(value, types.FunctionType | type)
            if is_code and (value.__module__, value.__qualname__) == (module, name):
                return self._as_code(value)
        if self._trusted and module not in sys.modules:
            importlib.import_module(module)
        found = kinds.find_by_name(module, name)
        is_arithmetic = isinstance(found, np.ufunc) or module == "math"
        if not (is_arithmetic or (isinstance(found, type) and issubclass(found, np.generic))):
            self._expect_own_package(module, name)
            if found is not None:  # a module also has the names that it has imported
                self._expect_own_package(getattr(found, "__module__", ""), name)
        if found is None:  # it may have come to this worker by value
            own = functions.functions_in(inventory.classes.values())
            found = next((f.__globals__[name] for f in own if name in f.__globals__), None)
            if getattr(found, "__module__", None) != module:
                found = self._class(module, name)
        return self._as_code(found)

    def function(
        self, module: str, name: str, path: str | None, digest: str, source: Any, cells: Any
    ) -> Any:
        """Return a closure or a lambda. Its code is that of the program that is running now."""
        inventory = self._inventory
        own = inventory.in_place.get(path or "", inventory.unsaved.get(path or ""))
        if getattr(own, "__qualname__", None) != name:
            own = None
        if own is not None and functions.digest_of_code(own.__code__) == digest:
            return self._as_code(own)
        found = functions.find_code(digest, self._functions(module))
        if found is None and own is not None:  # its code has been edited, or Python upgraded
            return self._as_code(own)
        if found is None:
            if not self._trusted:
                raise NotPlainError(f"function {name}")
            if tuple(source[0]) != sys.version_info[:2] or module not in sys.modules:
                raise StateError(f"the state holds the function {name}, which is not defined here")
            found = marshal.loads(source[1]), vars(sys.modules[module])
        result = types.FunctionType(*found, closure=cells)
        result.__qualname__ = name
        return self._as_code(result)

    def _functions(self, module: str) -> Iterator[types.FunctionType]:
        inventory = self._inventory
        attributes = [value for owner in inventory.owners for value in vars(owner).values()]
        held = [*attributes, *inventory.in_place.values(), *inventory.unsaved.values()]
        yield from (x for x in held if isinstance(x, types.FunctionType))
        classes = [x for x in inventory.classes.values() if x.__module__ == module]
        yield from functions.functions_in(classes)
        if self._trusted or module.partition(".")[0] in inventory.packages:
            found = functions.functions_in(functions.namespaces_of(module))
            yield from (x for x in found if x.__module__ == module)

    def method(self, owner: Any, name: Any) -> Any:
        if not isinstance(name, str):
            return self._as_code(types.MethodType(name, owner))
        is_data = isinstance(owner, (*kinds.GENERATORS, *kinds.COLLECTIONS, dict))
        if not is_data:
            kind = owner if isinstance(owner, type) else type(owner)
            self._expect_own_package(kind.__module__, f"{kind.__qualname__}.{name}")
        found = getattr(owner, name)
        if not self._trusted and getattr(found, "__self__", None) is not owner:
            raise NotPlainError(f"attribute {name}")
        return self._as_code(found)

    def partial(self, function: Any, args: Any, keywords: dict[str, Any]) -> Any:
        return self._as_code(functools.partial(function, *args, **keywords))


def _is_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType)


_TRUSTING, _WARY = TrustingUnpickler(io.BytesIO()), PlainUnpickler(io.BytesIO())


class _Linking:
    reader: Reader

    def find_class(self, module: str, name: str) -> Any:
        return self.reader.find_global(module, name)

    def persistent_load(self, arguments: Any) -> Any:
        return self.reader.kept(*arguments)


class _LinkingUnpickler(_Linking, pickle.Unpickler):
    pass


def _guarded(load: Callable[[Any], None], place: int) -> Callable[[Any], None]:
    """Wrap one of pickle's instructions, whose target is at ``place`` on the stack."""

    def guarded(self: _GuardedUnpickler) -> None:
        if id(self.stack[place]) in self.reader.code:  # type: ignore[attr-defined]
            raise NotPlainError("call of a function")
        load(self)

    return guarded


class _GuardedUnpickler(_Linking, pickle._Unpickler):
    """Lets an untrusted state refer to an env's functions, but not call or change them.

    Only the unpickler that is written in Python can be told that, and it is many times slower.
    """

    dispatch = dict(pickle._Unpickler.dispatch)
    for _opcode, _place in (
        *((opcode, -2) for opcode in (pickle.REDUCE, pickle.NEWOBJ, pickle.BUILD)),
        (pickle.NEWOBJ_EX, -3),
    ):
        dispatch[_opcode[0]] = _guarded(dispatch[_opcode[0]], _place)
    del dispatch[pickle.OBJ[0]], dispatch[pickle.INST[0]]
