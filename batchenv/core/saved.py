"""The hooks and helpers with which a layer saves and restores its own state."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, SupportsIndex, TypeAlias

import numpy as np

from batchenv.core.snapshot import copy_rows, snapshot
from batchenv.errors import UsageError

Columns: TypeAlias = dict[str, Any]  # each is an array or a list, with an item for each row
# Restores a state that has been validated. Nothing changes until it is called.
Restore: TypeAlias = Callable[[], None]


class StateError(UsageError):
    """A state cannot be saved, or does not fit the env."""


class NoCopyError(UsageError, TypeError):
    """An env cannot be pickled or copied. This is a ``TypeError``, as pickle's own error is."""


class Saveable:
    """The hooks by which one of our layers takes part in a checkpoint.

    ``checkpoints/layers.py`` calls them. An ``Env`` without this base gets these defaults.
    """

    # Whether the layer may have its own `get_state` and `set_state` that cover its state.
    _may_have_state_methods: ClassVar[bool] = True
    _is_opaque: bool = False  # whether it has state outside its attributes
    _can_be_copied: ClassVar[bool] = True

    def _finish_calls(self) -> None:
        """Wait for the calls that this layer has passed on, before a save or a restore."""

    def _restore_with(self, restore: Restore, was_saved: bool) -> None:
        """Call ``restore``, which restores the inner layers, and this one if it ``was_saved``."""
        restore()

    def _own_state(self) -> Columns:
        """Return copies of this layer's per-row state, other than its declared attributes."""
        return {}

    def _plan_own_state(self, rows: Columns, trusted: bool) -> Restore:
        """Validate a result of ``_own_state``, and return a function that restores it."""
        return lambda: None

    def _state_kind(self) -> str:
        """Return the name that a saved layer must have, for its state to fit this one."""
        return type(self).__name__

    def _state_settings(self) -> dict[str, Any] | None:
        """Return the arguments that must have the same values in a saved layer.

        For a wrapper without state, ``None`` means that it has no effect on future results.
        """
        return None

    def _rows_that_stay_together(self) -> tuple[int, str]:
        """Return how many neighbouring rows must be restored together, and why."""
        return 1, ""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if self._is_opaque or not self._can_be_copied:
            raise NoCopyError(
                f"a {type(self).__name__} cannot be pickled or copied. Make another env, and give "
                "it this one's state: batchenv.set_state(other, batchenv.get_state(env))"
            )
        return super().__reduce_ex__(protocol)


def in_turn(restores: Iterable[Restore]) -> Restore:
    each = list(restores)

    def restore_all() -> None:
        for restore in each:
            restore()

    return restore_all


def expect_like(name: str, saved: Any, own: np.ndarray) -> np.ndarray:
    """Return ``saved``, after checking that it has the shape and dtype of ``own``."""
    if not isinstance(saved, np.ndarray) or (saved.shape, saved.dtype) != (own.shape, own.dtype):
        found = np.asarray(saved)
        raise StateError(
            f"the state's {name} is {found.dtype} of shape {found.shape[1:]}, and this env's is "
            f"{own.dtype} of shape {own.shape[1:]}"
        )
    return saved


def store(targets: Mapping[str, np.ndarray], rows: Columns) -> Restore:
    """Return a function that copies each saved column into the target array of the same name."""
    pairs = [(own, expect_like(name, rows[name], own)) for name, own in targets.items()]

    def restore() -> None:
        for own, saved in pairs:
            own[...] = copy_rows(saved) if saved.dtype.hasobject else saved

    return restore


def plan_by_methods(name: str, get_state: Any, set_state: Any, state: Any) -> Restore:
    """Return a function that restores ``state`` through a third-party ``set_state``.

    The only way to validate the state is to try it, so this sets it once and then undoes that.
    """
    before = snapshot(get_state())
    try:
        set_state(snapshot(state))
    except Exception as error:
        raise StateError(f"{name}.set_state raised {type(error).__name__}: {error}") from error
    finally:
        set_state(before)
    return functools.partial(set_state, snapshot(state))
