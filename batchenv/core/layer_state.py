"""Saves and restores what one layer keeps itself, apart from the env beneath it.

That is the arrays of our own sources, the attributes that a class has declared, and whatever else
a user's class has stored on the object. Nothing says which row that last part is of, so it is put
back as a whole, and only if it seems to be of no row, or the rows stay as they were.
"""

from __future__ import annotations

import collections
import dis
import functools
import inspect
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from batchenv.core.saved import Columns, Layer, Restore, Saved, StateError, expect_like, in_turn
from batchenv.core.snapshot import snapshot

Env: TypeAlias = Any  # `core/env.py` imports this module

_OF_EVERY_ENV = {"env", "ob_space", "ac_space", "num", "closed"}
_BY_METHODS = "get_state()"


def _attributes(env: Env, names: Any) -> Any:
    # It is imported on use, since it would make `import batchenv` three times as slow.
    from batchenv.core.attributes import Attributes

    return Attributes([env], [names], _beneath(env))


def save_layer(env: Env, inner: Saved | None = None) -> Layer:
    rows = env._own_state()
    if _saves_itself(env):
        rows[_BY_METHODS] = snapshot(list(env.get_state()))
    elif env._is_opaque:
        raise StateError(
            f"{type(env).__name__} cannot be saved: its state is in another library or on another "
            "machine, and it has no methods get_state and set_state"
        )
    for name in env._row_state:
        rows[name] = value = snapshot(getattr(env, name))
        if not isinstance(value, np.ndarray | list) or len(value) != env.num:
            raise StateError(
                f"{type(env).__name__}.{name} is in row_state, so it must be an array or a list "
                f"with an item for each of the {env.num} rows"
            )
    others = undeclared(env)
    names = [*env._shared_state, *others]
    shared = _attributes(env, names).dump() if names else b""
    together, why = _rows_that_stay_together(env, others, inner)
    kind = env._state_kind()
    return Layer(kind, env.num, rows, shared, bool(env._shared_state), together, why, inner)


def plan_layer(env: Env, layer: Layer, trusted: bool) -> Restore:
    if layer.kind != env._state_kind() or layer.num != env.num:
        raise StateError(
            f"the state is of {layer.num} rows of {layer.kind}, where this env has {env.num} of "
            f"{env._state_kind()}; make the env as it was made when the state was saved"
        )
    restores = [env._plan_own_state(layer.rows, trusted)]
    if _saves_itself(env):
        get, put = env.get_state, env.set_state
        restores.append(plan_by_methods(type(env).__name__, get, put, layer.rows[_BY_METHODS]))
    for name in env._row_state:
        own, saved = getattr(env, name, None), layer.rows[name]
        if isinstance(own, np.ndarray):
            expect_like(f"{type(env).__name__}.{name}", saved, own)
        restores.append(functools.partial(setattr, env, name, snapshot(saved)))
    if layer.shared:
        names = [*env._shared_state, *undeclared(env)]
        restores.append(_attributes(env, names).plan_load(layer.shared, trusted))
    return in_turn(restores)


def plan_by_methods(name: str, get_state: Any, set_state: Any, state: Any) -> Restore:
    """Only trying tells whether a foreign ``set_state`` takes a state, so it tries and undoes."""
    before = snapshot(get_state())
    try:
        set_state(snapshot(state))
    except Exception as error:
        raise StateError(f"{name}.set_state raised {type(error).__name__}: {error}") from error
    finally:
        set_state(before)
    return functools.partial(set_state, snapshot(state))


def takes_only(function: Any, count: int) -> bool:
    """Whether it can be called with so many arguments. MuJoCo's ``set_state``, for one, takes two
    arrays, and so is not the other half of a ``get_state``."""
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


def describe_arguments(arguments: Mapping[str, Any]) -> str:
    """As text that is the same in another process. How an env is drawn is no part of its state."""
    each = [f"{key}={arguments[key]!r}" for key in sorted(arguments) if key != "render_mode"]
    return re.sub(r" at 0x\w+", "", ", ".join(each))


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("batchenv.")


def undeclared(env: Env) -> list[str]:
    """The attributes that a user's classes have given it, and have not declared."""
    if is_ours(type(env)) or _saves_itself(env):
        return []
    known = _stored_only_by_us(type(env)) | {*_OF_EVERY_ENV, *env._row_state, *env._shared_state}  # type: ignore[arg-type]
    return [name for name in vars(env) if name not in known]


def store(targets: Mapping[str, np.ndarray], rows: Columns) -> Restore:
    """For ``_plan_own_state``: copies each column into the array of its name."""
    pairs = [(own, expect_like(name, rows[name], own)) for name, own in targets.items()]

    def restore() -> None:
        for own, saved in pairs:
            own[...] = copy_rows(saved) if saved.dtype.hasobject else saved

    return restore


def copy_rows(array: np.ndarray) -> np.ndarray:
    if not array.dtype.hasobject:
        return array.copy()
    return np.fromiter(map(snapshot, array), object, len(array))


def _beneath(env: Env) -> list[Any]:
    inner = getattr(env, "env", None)
    return [inner, *_beneath(inner)] if hasattr(inner, "_stack_traits") else []


def _saves_itself(env: Env) -> bool:
    if not env._may_have_state_methods:
        return False
    get, put = getattr(env, "get_state", None), getattr(env, "set_state", None)
    return takes_only(get, 0) and takes_only(put, 1)


@functools.cache
def _stored_only_by_us(kind: type) -> frozenset[str]:
    """The names that our classes assign to, and that the user's classes do not."""
    ours, theirs = set[str](), set[str]()
    for base in kind.__mro__:
        (ours if is_ours(base) else theirs).update(_assigned_in(base))
    return frozenset(ours - theirs)


def _assigned_in(kind: type) -> Iterator[str]:
    for member in vars(kind).values():
        function = inspect.unwrap(member.fset or len if type(member) is property else member)
        if isinstance(function, types.FunctionType):
            steps = dis.get_instructions(function)
            yield from (step.argval for step in steps if step.opname == "STORE_ATTR")


def _rows_that_stay_together(env: Env, others: list[str], inner: Saved | None) -> tuple[int, str]:
    if inner is not None and inner.num != env.num:
        return env.num, "it regroups the rows of its env"
    for name in others if env.num > 1 else ():
        if _seems_per_row(getattr(env, name), env.num):
            return env.num, (
                f"its attribute {name!r} may have an item for each row. Say which it is, as in "
                f"`class {type(env).__name__}(..., row_state={name!r})`, or with shared_state"
            )
    return env._rows_that_stay_together()  # type: ignore[no-any-return]


def _seems_per_row(value: Any, num: int, depth: int = 4) -> bool:
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return num in value.shape
    if isinstance(value, Mapping | set):
        if any(isinstance(key, int | np.integer) for key in value):
            return True
        items = list(value.values()) if isinstance(value, Mapping) else []
    elif isinstance(value, list | tuple | collections.deque):
        if len(value) == num and not isinstance(value, tuple):
            return True
        items = list(value)
    else:
        is_plain = not (callable(value) or is_ours(type(value)))
        items = list(getattr(value, "__dict__", {}).values()) if is_plain else []
    return depth > 0 and any(_seems_per_row(item, num, depth - 1) for item in items)
