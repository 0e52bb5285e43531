"""What a layer needs in order to save its own state, and to plan its restore."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from batchenv.core.snapshot import copy_rows, snapshot
from batchenv.errors import UsageError

Columns: TypeAlias = dict[str, Any]  # each is an array or a list, with an item for each row
# Puts back a state that has been checked. Nothing has changed until it is called.
Restore: TypeAlias = Callable[[], None]


class StateError(UsageError):
    """A state cannot be saved, or does not fit the env."""


def in_turn(restores: Iterable[Restore]) -> Restore:
    each = list(restores)

    def restore_all() -> None:
        for restore in each:
            restore()

    return restore_all


def expect_like(name: str, saved: Any, own: np.ndarray) -> np.ndarray:
    """``saved``, if it could be stored in ``own`` as it is."""
    if not isinstance(saved, np.ndarray) or (saved.shape, saved.dtype) != (own.shape, own.dtype):
        found = np.asarray(saved)
        raise StateError(
            f"the state's {name} is {found.dtype} of shape {found.shape[1:]}, and this env's is "
            f"{own.dtype} of shape {own.shape[1:]}"
        )
    return saved


def store(targets: Mapping[str, np.ndarray], rows: Columns) -> Restore:
    """For ``_plan_own_state``: copies each column into the array of its name."""
    pairs = [(own, expect_like(name, rows[name], own)) for name, own in targets.items()]

    def restore() -> None:
        for own, saved in pairs:
            own[...] = copy_rows(saved) if saved.dtype.hasobject else saved

    return restore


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
