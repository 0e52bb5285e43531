"""Finds what ties an env, or a function of a user's, to the rest of the program.

An env may be replaced by a twin or moved to another process only if nothing else can notice. A
function may be called in another order only if it has no state. The checks read bytecode, and
take any name or object that they do not know for a tie.
"""

from __future__ import annotations

import collections
import dis
import enum
import functools
import gc
import inspect
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from batchenv.checkpoints.kinds import attributes_of, is_known_function, is_space, package_of
from batchenv.core.snapshot import IMMUTABLE

# The functions of these packages keep no state between calls, but for those that draw at random.
_STATELESS = frozenset(
    {"builtins", "math", "cmath", "numpy", "operator", "_operator", "cv2", "time", "typing", "abc"}
    | {"collections", "itertools", "functools", "_functools", "copy", "dataclasses", "enum"}
    | {"gymnasium", "minigrid", "ale_py", "mujoco", "Box2D", "pygame", "stable_baselines3"}
    | {"batchenv", "warnings", "_warnings"}
)
_OWN_GENERATORS = ("default_rng", "Generator", "RandomState", "SeedSequence", "PCG64")
_REACHES_OUT = ("open", "input", "globals", "eval", "exec", "__import__", "breakpoint")
# The attributes of a layer that change as it steps, and that a program might have kept.
_MOVING = ("data", "model", "_np_random", "grid", "ale", "obs_rms", "return_rms", "obs_queue")
_DESCRIBING = ("spec", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs")
_MAX_DEPTH, _MAX_ITEMS = 8, 256


class Ties:
    """Reads code, and all that it refers to. ``reason`` names the first tie that was found.

    ``constants`` lists the numbers and texts that the code reads from modules, classes and
    closures. The program may assign others to those later. With ``is_function``, the code may read
    arrays of the program's, but may not write to anything that outlasts its call.
    """

    def __init__(self, *, is_function: bool) -> None:
        self._is_function = is_function
        self._seen: set[int] = set()
        self.reason: str | None = None
        self._samples = self._shares_a_space = False
        self._stored_names: set[str] = set()  # of attributes that may not be the object's own
        self.constants: list[tuple[Any, str]] = []  # each as an owner and an attribute's name

    def follow(self, value: Any, name: str) -> None:
        if self.reason is not None or id(value) in self._seen or is_immutable(value):
            return
        self._seen.add(id(value))
        if isinstance(value, functools.partial):
            for each in (value.func, *value.args, *value.keywords.values()):
                self.follow(each, name)
        elif isinstance(value, tuple | frozenset):
            for each in value:
                self.follow(each, name)
        elif isinstance(value, types.MethodType):
            self.follow(value.__self__, name)
            self.follow(value.__func__, name)
        elif _is_of_a_stateless_package(value):
            return
        elif isinstance(value, types.FunctionType):
            self._follow_function(value)
        elif isinstance(value, type):
            self._follow_class(value)
        elif not (self._is_function and (type(value) is np.ndarray or is_space(value))):
            self.reason = f"uses {name}, which it shares with the rest of the program"

    def follow_held(self, value: Any, name: str, depth: int = 0) -> None:
        """Follow the code of an object that an env has for its own, and of all that this holds."""
        if self.reason is not None or is_immutable(value):
            return
        if id(value) in self._seen:
            self._shares_a_space |= is_space(value)
            return
        if isinstance(value, types.MethodType):
            self.follow_held(value.__self__, name, depth)
            value = value.__func__
        if isinstance(value, type | types.ModuleType | functools.partial) or inspect.isroutine(
            value
        ):
            if not is_known_function(value):
                self.follow(value, name)
            return
        self._seen.add(id(value))
        self.follow(type(value), name)
        if depth > _MAX_DEPTH:
            self.reason = f"has objects nested too deeply to be checked, in {name}"
        for item in _items_of(value):
            self.follow_held(item, name, depth + 1)

    def pass_over(self, values: Iterable[Any]) -> None:
        self._seen.update(map(id, values))

    def finish(self) -> None:
        """Look for the ties that only show once all the code has been read."""
        for owner, name in self.constants:
            if isinstance(owner, type) and name in self._stored_names:
                self.reason = self.reason or f"keeps state in {owner.__name__}.{name}"
        if self._samples and self._shares_a_space:
            self.reason = self.reason or "samples a space that it may share with other rows"

    def _follow_class(self, kind: type) -> None:
        for base in kind.__mro__:
            for name, member in vars(base).items() if package_of(base) not in _STATELESS else ():
                if isinstance(member, property):
                    member = member.fget, member.fset
                elif isinstance(member, staticmethod | classmethod):
                    member = member.__func__
                elif name.startswith(("__", "_abc_")) or name == "metadata" or is_space(member):
                    self._shares_a_space |= is_space(member)
                    member = member if isinstance(member, types.FunctionType) else None
                elif is_immutable(member):
                    self.constants.append((base, name))
                if name != "__init__":  # it has run already
                    self.follow(member, f"{base.__name__}.{name}")

    def _follow_function(self, function: types.FunctionType) -> None:
        name = function.__qualname__
        read = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for value in read:
            self.follow(value, f"a default argument of {name}")
        for key, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            read.append(self._follow_attribute(cell, "cell_contents", key))
        steps = list(_instructions_of(function.__code__))
        names = {step.argval for step in steps if isinstance(step.argval, str)}
        self._samples |= "sample" in names
        for index, step in enumerate(steps):
            if step.opname == "STORE_ATTR":
                self._note_store(step.argval, steps[index - 1], name)
            elif step.opname == "IMPORT_NAME" and any(
                "random" in each.split(".") for each in names
            ):
                self.reason = f"imports a module and may draw from it, in {name}"
            elif step.opname == "LOAD_GLOBAL":
                read.append(self._follow_global(function, steps[index:]))
            elif step.opname == "IMPORT_NAME" and step.argval.partition(".")[0] not in _STATELESS:
                self.reason = f"imports {step.argval} in {name}"
        reads_arrays = any(type(value) is np.ndarray for value in read)
        if any(self._is_a_write(step, function, reads_arrays) for step in steps):
            self.reason = self.reason or f"keeps state outside itself, in {name}"

    def _note_store(self, attribute: str, owner: dis.Instruction, function: str) -> None:
        """``owner`` is the instruction before the store, which usually loads the object."""
        if owner.opname == "LOAD_GLOBAL" or owner.argval in ("cls", "__class__"):
            self.reason = f"keeps state outside itself, in {function}"
        elif owner.argval != "self":
            self._stored_names.add(attribute)

    def _is_a_write(self, step: dis.Instruction, function: Any, reads_arrays: bool) -> bool:
        if step.opname == "STORE_DEREF":
            return step.argval in function.__code__.co_freevars
        if step.opname == "STORE_GLOBAL":
            return True
        if not self._is_function:
            return False
        is_in_place = step.opname.startswith(("INPLACE_", "STORE_SUBSCR", "STORE_SLICE")) or (
            step.opname == "BINARY_OP" and step.argrepr.endswith("=")
        )
        draws = step.argval in ("sample", "np_random")
        return draws or step.opname == "STORE_ATTR" or (is_in_place and reads_arrays)

    def _follow_global(self, function: types.FunctionType, steps: Sequence[dis.Instruction]) -> Any:
        """Follow a dotted name such as ``np.random.normal`` to its end, and return its value."""
        name = steps[0].argval
        if name not in function.__globals__:
            if name in _REACHES_OUT or name not in function.__builtins__:  # type: ignore[attr-defined]
                self.reason = f"uses {name} in {function.__qualname__}"
            return None
        owner: Any = _Namespace(function.__globals__)
        key = name
        for step in steps[1:]:
            value = getattr(owner, key, None)
            is_dotted = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
            if not (is_dotted and isinstance(value, types.ModuleType)):
                break
            owner, key, name = value, step.argval, f"{name}.{step.argval}"
        return self._follow_attribute(owner, key, name)

    def _follow_attribute(self, owner: Any, key: str, name: str) -> Any:
        try:
            value = getattr(owner, key)
        except (AttributeError, ValueError):
            self.reason = f"uses {name}, which has no value yet"
            return None
        is_of_a_library = isinstance(owner, types.ModuleType) and _is_of_a_stateless_package(owner)
        if is_immutable(value) and not is_of_a_library:
            self.constants.append((owner, key))
        self.follow(value, name)
        return value


class _Namespace:
    """A function's globals, as attributes."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


def _instructions_of(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions_of(constant)


def is_immutable(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_immutable, value))
    return type(value) in IMMUTABLE or isinstance(value, enum.Enum | np.dtype | range)


def _is_of_a_stateless_package(value: Any) -> bool:
    if isinstance(value, types.ModuleType):
        module = value.__name__
    elif isinstance(value, np.ufunc):
        return True
    elif isinstance(value, types.FunctionType):
        module = value.__globals__.get("__name__", "")
    elif callable(value):
        owner = getattr(value, "__self__", None)
        if not (owner is None or isinstance(owner, types.ModuleType)):
            return False  # a method of some object, such as NumPy's global generator
        module = getattr(value, "__module__", None) or ""
    else:
        return False
    if module.startswith("numpy.random"):
        return getattr(value, "__name__", "") in _OWN_GENERATORS
    return module.partition(".")[0] in _STATELESS


def why_function_is_tied(function: Any) -> str | None:
    """Return why the order of calls to ``function`` may matter, if it may."""
    ties = Ties(is_function=True)
    ties.follow(function, "its function")
    return ties.reason


def ties_of_layers(layers: Sequence[Any], ties: Ties) -> None:
    """Have ``ties`` follow the code of an env and its wrappers, and of the objects that they
    hold."""
    for layer in layers:
        ties.follow(type(layer), type(layer).__name__)
    ties.pass_over(layers)
    for layer in layers:
        is_a_librarys = package_of(type(layer)) in _STATELESS
        for name, value in vars(layer).items():
            if name not in _DESCRIBING and (callable(value) or not is_a_librarys):
                ties.follow_held(value, f"{type(layer).__name__}.{name}")
    ties.finish()


def _items_of(value: Any) -> Iterable[Any]:
    """Return what an object holds, unless it is of a library that we know."""
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, np.ndarray):
        return value.flat if value.dtype.hasobject else ()
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        return value
    is_a_librarys = package_of(type(value)) in _STATELESS
    return () if is_a_librarys else attributes_of(value).values()


def count_outside_references(envs: list[Any]) -> list[dict[str, int]]:
    """Return, for each env, how many references from outside each of its moving parts has.

    The list ``envs`` must be the caller's only reference to them.
    """
    return [_count_outside_references(envs, index) for index in range(len(envs))]


def _count_outside_references(envs: list[Any], index: int) -> dict[str, int]:
    parts = _moving_parts(envs[index])
    inside = _count_references_within(envs[index])
    inside[id(envs[index])] += 1  # the list
    # `parts` has one reference to each, and `getrefcount` has another.
    parts["nothing"] = object()
    counts = {name: sys.getrefcount(parts[name]) - inside[id(parts[name])] for name in parts}
    return {name: count - counts["nothing"] for name, count in counts.items()}


def _moving_parts(env: Any) -> dict[str, Any]:
    parts, depth = {}, 0
    while True:
        name = type(env).__name__
        parts[f"{name} at depth {depth}"] = env
        own = vars(env)
        parts |= {f"{name}.{key}": own[key] for key in _MOVING if not is_immutable(own.get(key))}
        if "env" not in own:
            return parts
        env, depth = own["env"], depth + 1


def _count_references_within(env: Any) -> collections.Counter[int]:
    counts: collections.Counter[int] = collections.Counter()
    seen = {id(env)}
    layers = [env]
    while "env" in vars(layers[-1]):
        layers.append(layers[-1].env)
    seen.update(map(id, layers))
    level = layers
    for _ in range(_MAX_DEPTH):
        found = [each for holder in level for each in _referents_of(holder)]
        counts.update(map(id, found))
        level = list(
            {id(x): x for x in found if id(x) not in seen and _may_hold_a_part(x)}.values()
        )
        seen.update(map(id, level))
    return counts


def _referents_of(holder: Any) -> list[Any]:
    if isinstance(holder, types.FunctionType):  # but not its globals, which are the program's
        return list(holder.__closure__ or ())
    return gc.get_referents(holder)


def _may_hold_a_part(value: Any) -> bool:
    if not gc.is_tracked(value) or isinstance(value, type | types.ModuleType):
        return False
    return not isinstance(value, dict | list | tuple) or len(value) <= _MAX_ITEMS


def part_held_elsewhere(envs: list[Any]) -> str | None:
    """Return the name of a part of an env to which the program has kept a reference, if any."""
    for is_final in (False, True):
        for counts in count_outside_references(envs):
            # MuJoCo's data keeps its model alive, by a reference that Python cannot see.
            held = [name for name, count in counts.items() if count > name.endswith(".model")]
            if held:
                break
        else:
            return None
        if not is_final:
            gc.collect()  # the reference may be from garbage
    return held[0].partition(" at depth")[0]
