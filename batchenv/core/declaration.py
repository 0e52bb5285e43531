"""Handles the class keywords of an ``Env``, as in ``class Clip(Wrapper, changes="actions")``."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from batchenv.core.traits import Change

# An instance of a user's class has these two attributes, which checkpoints read. The first holds
# the `id` of each attribute at the end of `__init__`. The second holds the names of the attributes
# that our base classes set.
AS_MADE, MADE_BY_US = "_attributes_as_made", "_attributes_of_our_bases"

_SHOWN = Change.OBSERVATIONS | Change.REWARDS | Change.BOUNDARIES
# What a class without `changes=` is assumed to change when it overrides each method. The last four
# are hooks of `StepWrapper`, and are ignored in a class whose bases lack them.
_MAY_CHANGE = {
    "observe": _SHOWN,
    "act": Change.ACTIONS | Change.STEPS,
    "ending": Change.BOUNDARIES,
    "get_info": Change.INFOS,
    "on_step": Change.REWARDS | Change.BOUNDARIES,
    "show_observed": _SHOWN,
    "show_ending": Change.BOUNDARIES,
    "show_infos": Change.INFOS,
}


@dataclass(frozen=True)
class Declaration:
    """What a class declares about itself, or is assumed to do.

    The first four fields cover the class and all its bases. The others cover the class alone.
    """

    changes: Change = Change.NOTHING
    row_state: tuple[str, ...] = ()
    shared_state: tuple[str, ...] = ()
    hides_last_ob: str | None = None  # the name of the class that hides final observations

    overrides: frozenset[str] = frozenset()
    moves_boundaries: bool = False
    # True if the class transforms observations but not final observations, which must be hidden.
    hides_inherited_last_ob: bool = False


def declare(
    cls: Any,
    root: Any,
    changes: str | Iterable[str] | None,
    row_state: str | Iterable[str],
    shared_state: str | Iterable[str],
) -> Declaration:
    """Return the declaration of ``cls``, a new subclass of ``root``, from its class keywords."""
    inherited: Declaration = cls._declared
    bases = [base for base in cls.__bases__ if issubclass(base, root)]
    overrides = frozenset(
        name
        for name in _MAY_CHANGE
        if is_own(cls, root, name) and any(hasattr(base, name) for base in bases)
    )
    own = Change.NOTHING if changes is None else Change.parse(changes)
    for name in overrides if changes is None else ():
        own |= _MAY_CHANGE[name]
    every = own
    for base in bases:
        every |= base._declared.changes

    has_own_ending = bool(overrides & {"ending", "show_ending"})
    has_own_observe = bool(overrides & {"observe", "show_observed"})
    changes_what_ends = bool(own & (Change.OBSERVATIONS | Change.BOUNDARIES))
    hides = has_own_observe and changes_what_ends and not has_own_ending
    hider = None if has_own_ending else inherited.hides_last_ob
    if hides and cls.ending is not root.ending:
        hider = cls.__name__
    return Declaration(
        changes=every,
        row_state=inherited.row_state + _names(row_state),
        shared_state=inherited.shared_state + _names(shared_state),
        hides_last_ob=hider,
        overrides=overrides,
        moves_boundaries=Change.BOUNDARIES in own,
        hides_inherited_last_ob=hides,
    )


def _names(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def is_own(cls: type, root: type, name: str) -> bool:
    """Return True if the method is defined in ``cls`` itself, or in a mixin outside ``root``."""
    owner = next((kind for kind in cls.__mro__ if name in vars(kind)), root)
    return owner is cls or not issubclass(owner, root)


def is_ours(kind: type) -> bool:
    """Return True if ``kind`` is a class of this package, and not a user's."""
    return kind.__module__.startswith("batchenv.")


def note_attributes(cls: Any) -> None:
    """Wrap ``cls.__init__`` to record the attributes that it sets on instances of user classes.

    A checkpoint saves the attributes that the user's classes set, and must skip those set by ours.
    """
    if "__init__" not in vars(cls):
        return
    init = cls.__init__

    @functools.wraps(init)
    def init_and_note(self: Any, /, *args: Any, **kwargs: Any) -> None:
        before = set(vars(self))
        init(self, *args, **kwargs)
        own = vars(self)
        if not is_ours(cls):
            own[AS_MADE] = {name: id(value) for name, value in own.items()}
        elif not is_ours(type(self)):
            own[MADE_BY_US] = own.get(MADE_BY_US, frozenset()) | (own.keys() - before)

    cls.__init__ = init_and_note
