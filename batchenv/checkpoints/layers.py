"""Saves a stack layer by layer, and plans its restore.

A layer's state is the arrays of our own sources, the attributes that its class has declared, and
whatever else a user's class has stored on the object. Nothing says which row that last part is of.
So it is put back as a whole, and only if it seems to be of no row, or the rows stay as they were.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import types
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from batchenv.checkpoints import kinds, version1
from batchenv.checkpoints.attributes import Attributes, Visit
from batchenv.checkpoints.inventory import Inventory
from batchenv.checkpoints.layer_proof import LayerSubject
from batchenv.checkpoints.proof import prove
from batchenv.checkpoints.settings import Settings, arguments_of, expect_same_settings, settings_of
from batchenv.checkpoints.tree import Joined, Layer, Saved, split
from batchenv.core.batch import Batch
from batchenv.core.concat import ConcatEnv
from batchenv.core.declaration import AS_MADE, MADE_BY_US, is_ours
from batchenv.core.env import Env
from batchenv.core.saved import Restore, Saveable, StateError, expect_like, in_turn, plan_by_methods
from batchenv.core.snapshot import snapshot
from batchenv.core.step_wrapper import StepWrapper
from batchenv.core.wrapper import Wrapper, layers
from batchenv.system.locks import holding, locks_of

_NOTES = "_checkpoint_notes"
_OF_EVERY_ENV = {
    "env",
    "ob_space",
    "ac_space",
    "num",
    "closed",
    "act",
    "callmethod",
    AS_MADE,
    MADE_BY_US,
    _NOTES,
}
_BY_METHODS = "get_state()"


class SavedElsewhere:
    """The base of envs whose rows are in other processes, which do their own saving."""

    def _save(self) -> Saved:
        raise NotImplementedError

    def _plan_restore(self, saved: Saved, trusted: bool) -> Restore:
        raise NotImplementedError


class _Defaults(Saveable):
    def __init__(self, env: Env) -> None:
        self._kind = type(env).__name__

    def _state_kind(self) -> str:
        return self._kind


def hooks_of(env: Env) -> Saveable:
    return env if isinstance(env, Saveable) else _Defaults(env)


def save(env: Env) -> Saved:
    """Return the state of ``env`` and of all that is beneath it."""
    if isinstance(env, SavedElsewhere):
        return env._save()
    with holding(locks_of(env)):
        hooks_of(env)._finish_calls()
        if isinstance(env, ConcatEnv):
            return Joined.of(env._gather(save))
        inner = save(env.env) if isinstance(env, Wrapper) else None
        if inner is not None and not _has_state(env) and hooks_of(env)._state_settings() is None:
            return inner
        layer = _save_layer(env, inner)
        notes = _notes_of(env)
        if not notes.is_proved:
            if _needs_proof(env):
                prove(
                    LayerSubject(env, lambda: _plan_layer(env, layer, True)(), _saves_itself(env))
                )
            notes.is_proved = True
        return layer


def plan_restore(env: Env, saved: Saved, trusted: bool) -> Restore:
    """Check that a state fits, and return a function that puts it back."""
    if isinstance(env, SavedElsewhere):
        return env._plan_restore(saved, trusted)
    with holding(locks_of(env)):
        hooks_of(env)._finish_calls()
        if isinstance(env, ConcatEnv):
            shares = iter(split(saved, env._slices))
            restores = env._gather(lambda part: plan_restore(part, next(shares), trusted))
        elif not isinstance(env, Wrapper):
            restores = [_plan_layer(env, saved.as_layer(), trusted)]
        elif not _has_state(env) and (
            hooks_of(env)._state_settings() is None or saved.is_version_1
        ):
            restores = [plan_restore(env.env, saved, trusted)]
        else:
            layer = saved.as_layer()
            own = _plan_layer(env, layer, trusted)
            assert layer.inner is not None
            restores = [plan_restore(env.env, layer.inner, trusted), own]
    was_saved = not isinstance(env, Wrapper) or _has_state(env)
    return functools.partial(hooks_of(env)._restore_with, in_turn(restores), was_saved)


def keep_wrappers(env: Env) -> Restore:
    """Save the wrappers of an env whose source cannot be saved, as far as they can be, and return a
    function that puts them back. Their rows must then be reset."""
    kept = []
    for wrapper in layers(env)[:-1]:
        if _has_state(wrapper):
            hooks_of(wrapper)._finish_calls()
            with contextlib.suppress(StateError):
                kept.append((wrapper, _save_layer(wrapper, None)))

    def restore() -> None:
        env.observe()  # so that every wrapper has seen the last step
        for wrapper, layer in kept:
            _plan_layer(wrapper, layer, True)()

    return restore


def _has_state(env: Env) -> bool:
    """A wrapper that has no state and no settings leaves no trace, and so may come and go."""
    has_own_state = type(hooks_of(env))._own_state not in (
        Saveable._own_state,
        StepWrapper._own_state,
    )
    is_declared = bool(env._declared.row_state or env._declared.shared_state)
    return has_own_state or is_declared or not is_ours(type(env))


def _needs_proof(env: Env) -> bool:
    """A user's class needs it, unless all that the class adds is compiled, or declares
    constants."""
    return any(
        isinstance(member, types.FunctionType) and "self" in member.__code__.co_varnames[:1]
        for base in type(env).__mro__
        if not is_ours(base)
        for name, member in vars(base).items()
        if name != "__init__"
    )


class _Notes:
    """What the checkpoints of one layer have worked out, and need again."""

    def __init__(self, env: Env) -> None:
        self.is_proved = False
        self.settings: Settings | None = None
        names = {*env._declared.shared_state, *undeclared(env)}
        as_made = vars(env).pop(AS_MADE, {})
        first_names = {*env._declared.shared_state, *(names & as_made.keys())}
        # Only an object that the env has had since it was made can be one that it was given.
        given = [name for name in names & as_made.keys() if id(getattr(env, name)) == as_made[name]]
        inventory = Inventory([env], lambda _: _values_of(env, given), layers(env)[1:])
        inventory.names = [first_names]
        inventory.as_given.clear()  # it may have changed by now
        self.attributes = Attributes(inventory, {})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the env makes its own


def _notes_of(env: Env) -> _Notes:
    if vars(env).get(_NOTES) is None:
        vars(env)[_NOTES] = _Notes(env)
    return vars(env)[_NOTES]  # type: ignore[no-any-return]


def _values_of(env: Env, names: Any) -> dict[str, Any]:
    return {name: getattr(env, name) for name in names}


def described_settings(env: Env) -> Settings:
    """A twin's constructor has defaults, which a later version of the real env may add to."""
    notes = _notes_of(env)
    values = dict(hooks_of(env)._state_settings() or {})
    if "arguments" not in values:
        return settings_of(values)
    if notes.settings is not None:
        return notes.settings
    arguments, at_default = arguments_of(values.pop("class"), values.pop("arguments"))
    notes.settings = settings_of({**arguments, **values}, at_default)
    return notes.settings


def _save_layer(env: Env, inner: Saved | None) -> Layer:
    kind, settings = hooks_of(env)._state_kind(), described_settings(env)
    if isinstance(env, Wrapper) and not _has_state(env):
        return Layer(kind, env.num, {}, inner=inner, settings=settings)
    rows = hooks_of(env)._own_state()
    if _saves_itself(env):
        rows[_BY_METHODS] = snapshot(list(cast(Any, env).get_state()))
    elif hooks_of(env)._is_opaque:
        raise StateError(
            f"{type(env).__name__} cannot be saved: its state is in another library or on another "
            "machine, and it has no methods get_state and set_state"
        )
    for name in env._declared.row_state:
        rows[name] = value = snapshot(getattr(env, name))
        if not isinstance(value, np.ndarray | list) or len(value) != env.num:
            raise StateError(
                f"{type(env).__name__}.{name} is in row_state, so it must be an array or a list "
                f"with an item for each of the {env.num} rows"
            )
    others = undeclared(env)
    values = _values_of(env, [*env._declared.shared_state, *others])
    shared = _notes_of(env).attributes.dump([values], {}, Visit()) if values else b""
    together, why = _rows_that_stay_together(env, others, inner)
    learns = bool(env._declared.shared_state)
    return Layer(kind, env.num, rows, shared, learns, together, why, inner, settings)


def _plan_layer(env: Env, layer: Layer, trusted: bool) -> Restore:
    kind = hooks_of(env)._state_kind()
    if layer.num == env.num and layer.kind != kind and isinstance(env, Batch):
        load = env._backend.plan_load_of_other_kind(layer, trusted)
        if load is not None:
            return env._counted(load)
    if layer.num != env.num or (layer.kind != kind and not layer.is_version_1):
        raise StateError(
            f"the saved env had {layer.kind} ({layer.num} rows) where this env has {kind} "
            f"({env.num} rows); make the env, and its wrappers, as when the state was saved"
        )
    if layer.settings is None:
        version1.expect_same_text(
            layer.kind, version1.kind_as_text(kind, hooks_of(env)._state_settings() or {})
        )
    else:
        expect_same_settings(kind, layer.settings, described_settings(env))
    if isinstance(env, Wrapper) and not _has_state(env):
        return lambda: None
    restores = [hooks_of(env)._plan_own_state(layer.rows, trusted)]
    if _saves_itself(env):
        get, put = cast(Any, env).get_state, cast(Any, env).set_state
        restores.append(plan_by_methods(type(env).__name__, get, put, layer.rows[_BY_METHODS]))
    for name in env._declared.row_state:
        own, saved = getattr(env, name, None), layer.rows[name]
        if isinstance(own, np.ndarray):
            expect_like(f"{type(env).__name__}.{name}", saved, own)
        restores.append(functools.partial(setattr, env, name, snapshot(saved)))
    if layer.shared:
        attributes = _notes_of(env).attributes
        values = [_values_of(env, [*env._declared.shared_state, *undeclared(env)])]
        if layer.is_version_1:
            beneath = layers(env)[1:]
            restore = version1.plan_attributes(attributes, layer.shared, values, beneath, trusted)
        else:
            restore = attributes.plan_load(layer.shared, values, {}, trusted, Visit())
        restores.append(restore)
    return in_turn(restores)


def takes_only(function: Any, count: int) -> bool:
    """Whether it can be called with so many arguments. MuJoCo's ``set_state``, for one, takes two
    arrays, and so is not the other half of a ``get_state``."""
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True


def undeclared(env: Env) -> list[str]:
    """The attributes that a user's classes have given it, and have not declared."""
    if is_ours(type(env)) or _saves_itself(env):
        return []
    declared = {*_OF_EVERY_ENV, *env._declared.row_state, *env._declared.shared_state}
    ours = vars(env).get(MADE_BY_US, frozenset()) | _named_by_our_classes(type(env))
    return [
        name
        for name, value in vars(env).items()
        if name not in declared and (name not in ours or _is_a_setting(name, value))
    ]


def _is_a_setting(name: str, value: Any) -> bool:
    """Return whether an attribute of our own classes is one that a subclass may assign to."""
    return not name.startswith("_") and isinstance(value, int | float)


def _saves_itself(env: Env) -> bool:
    if not hooks_of(env)._may_have_state_methods:
        return False
    get, put = getattr(env, "get_state", None), getattr(env, "set_state", None)
    return takes_only(get, 0) and takes_only(put, 1)


@kinds.by_class
def _named_by_our_classes(kind: type) -> frozenset[str]:
    """Return the attributes that our classes set outside their constructors. They declare those."""
    ours = [base for base in kind.__mro__ if is_ours(base)]
    names = (name for base in ours for name in (*vars(base), *inspect.get_annotations(base)))
    return frozenset(name for name in names if name.startswith("_"))


def _rows_that_stay_together(env: Env, others: list[str], inner: Saved | None) -> tuple[int, str]:
    if inner is not None and inner.num != env.num:
        return env.num, "it regroups the rows of its env"
    for name in others if env.num > 1 else ():
        if seems_per_row(getattr(env, name), env.num):
            return env.num, (
                f"its attribute {name!r} may have an item for each row. If so, declare it "
                f"as in `class {type(env).__name__}(..., row_state={name!r})`, and otherwise "
                "declare it with shared_state"
            )
    return hooks_of(env)._rows_that_stay_together()  # type: ignore[no-any-return]


def seems_per_row(value: Any, num: int, depth: int = 4) -> bool:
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
    return depth > 0 and any(seems_per_row(item, num, depth - 1) for item in items)
