"""Saves the attributes of live objects, and puts them back into objects of the same classes.

The objects themselves are never pickled, so one that pickles as its constructor's arguments, as
Gymnasium's ``EzPickle`` does, cannot come back fresh. What is set-up and not state stays as the
live object has it: spaces, windows and specs. The usual values (numbers, arrays, containers,
generators, and plain objects of the env's own packages) are written so that reading them calls no
code but ours. Anything else is pickled as usual, and is read only from a state that is trusted.
"""

from __future__ import annotations

import collections
import copyreg
import enum
import functools
import io
import pickle
import random
import sys
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from batchenv.core.saved import Restore, StateError
from batchenv.system.plain_pickle import PROTOCOL, NotPlainError, PlainUnpickler, TrustingUnpickler

# Classes whose objects are set-up, by their top package and their name.
_SET_UP = {
    *(("batchenv", name) for name in ("ValType", "Layout", "ActionCheck")),
    *((gym, name) for gym in ("gym", "gymnasium") for name in ("Space", "EnvSpec")),
    *(("pygame", name) for name in ("Surface", "Clock", "Font", "Sound")),
    *(("mujoco", name) for name in ("Renderer", "MjrContext")),
    ("gymnasium", "MujocoRenderer"),
    ("logging", "Logger"),
    ("builtins", "module"),
    ("_thread", "lock"),
    ("_thread", "RLock"),
}
_CODE = (types.FunctionType, types.BuiltinFunctionType, types.MethodType, type, functools.partial)
_HARMLESS = {
    *(("builtins", name) for name in ("int", "float", "list", "dict")),  # of a `defaultdict`
    *(("collections", name) for name in ("Counter", "defaultdict")),
    ("types", "SimpleNamespace"),
}
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__del__", "__call__")


class _Role(enum.Enum):
    DATA = enum.auto()
    SET_UP = enum.auto()
    CODE = enum.auto()


@functools.cache
def _role_of_class(kind: Any) -> _Role:
    if any((_package(base), base.__name__) in _SET_UP for base in kind.__mro__):
        return _Role.SET_UP
    return _Role.CODE if issubclass(kind, (*_CODE, np.ufunc)) else _Role.DATA


def _role(value: Any) -> _Role:
    kind = type(value)
    if kind in (list, tuple, dict) and value:
        items = value.values() if kind is dict else value
        head = type(next(iter(items)))
        if head not in _ATOMS and all(_role_of_class(type(x)) is _Role.SET_UP for x in items):  # type: ignore[arg-type]
            return _Role.SET_UP
    return _role_of_class(kind)  # type: ignore[arg-type]


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


class Attributes:
    """Those of some objects, which are saved together so that what they share stays shared.

    ``names`` has the attributes to look at in each owner. ``handles`` are other live objects, which
    someone else saves, and ``memory`` is theirs. An attribute that refers to one of those, or is a
    view of that memory, does so again when it is put back.
    """

    def __init__(
        self,
        owners: Sequence[Any],
        names: Sequence[Collection[str]],
        handles: Sequence[Any] = (),
        memory: Sequence[np.ndarray] = (),
    ) -> None:
        self._owners = owners
        self._names = names
        self._live = [*owners, *handles, *memory]
        self._memory = memory

    def dump(self) -> bytes:
        saved = [self._of(*pair) for pair in zip(self._owners, self._names, strict=True)]
        try:
            return self._pickle(saved)
        except Exception as error:
            raise self._blame(saved, error) from None

    def _of(self, owner: Any, names: Collection[str]) -> tuple[dict, dict]:
        """Its data, and where each attribute that holds a function or a class got that."""
        data, code = {}, {}
        for name in names:
            value = getattr(owner, name)
            role = _Role.DATA if type(value) in _ATOMS else _role(value)
            if role is _Role.DATA:
                data[name] = value
            elif role is _Role.CODE:
                code[name] = self._address_of(value)
        return data, code

    def _address_of(self, code: Any) -> tuple[Any, str]:
        for index, owner in enumerate(self._owners):
            if getattr(code, "__self__", None) is owner:
                return index, code.__name__
        named = getattr(code, "func", code)
        return None, getattr(named, "__qualname__", type(named).__name__)

    def _pickle(self, value: Any) -> bytes:
        file = io.BytesIO()
        pickler = _AttributePickler(file, self._live, self._memory)
        pickler.dump(value)
        if bases := pickler.shared_bases():
            file = io.BytesIO()
            _AttributePickler(file, self._live, [*self._memory, *bases]).dump(value)
        return file.getvalue()

    def _blame(self, saved: list[tuple[dict, dict]], error: Exception) -> StateError:
        for owner, (data, _) in zip(self._owners, saved, strict=True):
            for name, value in data.items():
                try:
                    self._pickle(value)
                except Exception as cause:
                    return StateError(
                        f"{type(owner).__name__} cannot be saved, because of its attribute "
                        f"{name!r} ({cause}). Give it methods get_state and set_state"
                    )
        return StateError(f"{type(self._owners[-1]).__name__} cannot be saved: {error}")

    def plan_load(self, dumped: bytes, trusted: bool) -> Restore:
        changes = []
        for owner, names, (data, code) in zip(
            self._owners, self._names, self._read(dumped, trusted), strict=True
        ):
            data.update(self._code_to_set(owner, code))
            kept = {name for name in names if _role(getattr(owner, name)) is _Role.SET_UP}
            # An attribute that the saved object had yet to make must be made again.
            missing = [name for name in names if name not in data and name not in code]
            changes.append((owner, data, kept, missing))

        def restore() -> None:
            for owner, data, kept, missing in changes:
                for name in missing:
                    if name not in kept and not _awaits_set_up(getattr(owner, name)):
                        object.__delattr__(owner, name)
                for name, value in data.items():
                    if name not in kept:
                        object.__setattr__(owner, name, value)

        return restore

    def _code_to_set(self, owner: Any, code: Mapping[str, tuple[Any, str]]) -> dict[str, Any]:
        changed = {}
        for name, address in code.items():
            if hasattr(owner, name) and self._address_of(getattr(owner, name)) == address:
                continue
            index, function = address
            method = None if index is None else getattr(self._owners[index], function, None)
            if not isinstance(method, types.MethodType):
                raise StateError(f"the saved {type(owner).__name__} had {function} as its {name}")
            changed[name] = method
        return changed

    def _read(self, dumped: bytes, trusted: bool) -> Any:
        unpickler = (_Trusting if trusted else _Wary)(io.BytesIO(dumped))
        unpickler.live = self._live
        unpickler.owners = self._owners
        try:
            return unpickler.load()
        except NotPlainError as error:
            raise untrusted(f"the state of {type(self._owners[-1]).__name__}", error) from None


def _awaits_set_up(value: Any) -> bool:
    """Whether it may be where a window goes, which the saved object had opened and this has not."""
    return value is None or (type(value) in (list, dict) and not value)


def untrusted(what: str, error: NotPlainError) -> StateError:
    return StateError(
        f"{what} holds a {error}, and reading that could run any code. If you trust the file, load "
        "it with trusted=True"
    )


class _AttributePickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, live: Sequence[Any], bases: Sequence[np.ndarray]) -> None:
        super().__init__(file, PROTOCOL)
        self._live = {id(value): index for index, value in enumerate(live)}
        self._bases = bases  # the arrays of which a view is to stay a view
        self._by_base: dict[int, list[np.ndarray]] = collections.defaultdict(list)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._live:
            return live, (self._live[id(value)],)
        if kind is np.ndarray:
            return self._reduce_array(value)
        if kind in _GENERATORS:
            return _GENERATORS[kind](value)
        if kind is types.FunctionType and value.__module__ == __name__:
            return NotImplemented
        if isinstance(value, enum.Enum):
            return member, (kind.__module__, kind.__qualname__, value.value)
        if _package(kind) == "Box2D" or "_ezpickle_args" in getattr(value, "__dict__", ()):
            raise pickle.PicklingError(f"a {_package(kind)} {kind.__name__} cannot be copied")
        if _is_plain_class(kind):  # type: ignore[arg-type]
            builder, arguments, *contents = value.__reduce_ex__(PROTOCOL)
            if builder is copyreg.__newobj__:  # type: ignore[attr-defined]
                return instance, (kind.__module__, kind.__qualname__, *arguments[1:]), *contents
        return super().reducer_override(value)

    def _reduce_array(self, value: np.ndarray) -> Any:
        if value.dtype.kind not in "biuf":
            return NotImplemented
        self._by_base[id(_base_of(value))].append(value)
        for base in self._bases:
            if base is not value and np.may_share_memory(base, value):
                offset = value.ctypes.data - base.ctypes.data
                return view, (base, value.shape, value.dtype.str, offset, value.strides)
        return array, (value.tobytes(), value.dtype.str, value.shape)

    def shared_bases(self) -> list[np.ndarray]:
        """The arrays whose memory is in more than one of those that were written."""
        groups = [group for group in self._by_base.values() if len(group) > 1]
        return [
            _base_of(group[0])
            for group in groups
            if _base_of(group[0]).flags.c_contiguous
            and any(np.may_share_memory(a, b) for i, a in enumerate(group) for b in group[:i])
        ]


def _base_of(value: np.ndarray) -> np.ndarray:
    while isinstance(value.base, np.ndarray):
        value = value.base
    return value


@functools.cache
def _is_plain_class(kind: type) -> bool:
    """Whether making an object of it, and setting its attributes, runs none of its code."""
    if _package(kind) in ("builtins", "collections", "numpy", "types") or issubclass(kind, _CODE):
        return False
    return not any(hook in vars(base) for base in kind.__mro__[:-1] for hook in _HOOKS)


def _reduce_generator(rng: np.random.Generator) -> tuple[Any, ...]:
    bits = rng.bit_generator
    seeds = getattr(bits.seed_seq, "state", None)  # from which `spawn` makes others
    return generator, (bits.state, seeds)


_GENERATORS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    np.random.Generator: _reduce_generator,
    np.random.RandomState: lambda rng: (random_state, (rng.get_state(legacy=False),)),
    random.Random: lambda rng: (python_random, (rng.getstate(),)),
}


# A saved state calls the functions from here on by name, so their names are part of its format.


def array(data: bytes, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(data, dtype).reshape(shape).copy()


def view(base: np.ndarray, shape: Any, dtype: str, offset: int, strides: Any) -> np.ndarray:
    if base.dtype.hasobject or np.dtype(dtype).hasobject:
        raise NotPlainError("view of objects")
    return np.ndarray(shape, dtype, base, offset, strides)


def generator(state: dict[str, Any], seeds: dict[str, Any] | None) -> np.random.Generator:
    bits = _bit_generator(state, np.random.SeedSequence(**seeds) if seeds else 0)
    bits.state = state
    return np.random.Generator(bits)


def random_state(state: dict[str, Any]) -> np.random.RandomState:
    rng = np.random.RandomState(_bit_generator(state, 0))
    rng.set_state(state)
    return rng


def python_random(state: tuple[Any, ...]) -> random.Random:
    rng = random.Random(0)
    rng.setstate(state)
    return rng


def live(index: int) -> Any:
    """This and the next two stand for the methods of ``_Reader``."""


def instance(module: str, name: str, *items: Any) -> Any: ...


def member(module: str, name: str, value: Any) -> Any: ...


def _bit_generator(state: dict[str, Any], seed: Any) -> Any:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise NotPlainError(state["bit_generator"])
    return getattr(np.random, state["bit_generator"])(seed)


_BUILDERS = {f.__name__: f for f in (array, view, generator, random_state, python_random)}


class _Reader(pickle.Unpickler):
    live: Sequence[Any]
    owners: Sequence[Any]

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__:
            own = {"live": self.live.__getitem__, "instance": self._new, "member": self._member}
            return own.get(name) or _BUILDERS[name]
        if (module, name) in _HARMLESS:
            return pickle.Unpickler.find_class(self, module, name)
        return super().find_class(module, name)

    def _class(self, module: str, name: str) -> Any:
        return _find_class(module, name)

    def _new(self, module: str, name: str, *items: Any) -> Any:
        kind = self._class(module, name)
        if not _is_plain_class(kind):
            raise NotPlainError(f"{module}.{name}")
        if issubclass(kind, tuple):
            return tuple.__new__(kind, items if hasattr(kind, "_fields") else items[0])
        base: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
        return base.__new__(kind, *items)

    def _member(self, module: str, name: str, value: Any) -> Any:
        kind = self._class(module, name)
        if not issubclass(kind, enum.Enum):
            raise NotPlainError(f"{module}.{name}")
        return kind(value)


class _Trusting(_Reader, TrustingUnpickler):
    pass


class _Wary(_Reader, PlainUnpickler):
    def _class(self, module: str, name: str) -> Any:
        own = {_package(base) for owner in self.owners for base in type(owner).__mro__}
        if module.partition(".")[0] not in own - {"builtins", "typing"}:
            raise NotPlainError(f"{module}.{name}")
        return _find_class(module, name)


def _find_class(module: str, name: str) -> type:
    """It imports nothing, since the env that is being restored has imported what it uses."""
    found = functools.reduce(
        lambda outer, part: getattr(outer, part, None), name.split("."), sys.modules.get(module)
    )
    if isinstance(found, type):
        return found
    # One that was defined in a function, or came to a worker by value, is in no module.
    seen: set[type] = set()
    due = [object]
    while due:
        kind = due.pop()
        if (kind.__qualname__, kind.__module__) == (name, module):
            return kind
        new = [child for child in type.__subclasses__(kind) if child not in seen]
        seen.update(new)
        due += new
    raise StateError(f"the state holds a {module}.{name}, which is not defined here; import it")
