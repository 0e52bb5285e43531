"""What a layer changes, and what a stack of layers can do as a result."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from batchenv.core.layout import Reals
from batchenv.errors import UsageError


class Change(enum.Flag):
    """The ways in which a layer may differ from the env that it wraps."""

    NOTHING = 0
    OBSERVATIONS = enum.auto()
    REWARDS = enum.auto()
    BOUNDARIES = enum.auto()
    INFOS = enum.auto()
    ACTIONS = enum.auto()
    STEPS = enum.auto()  # one `act` of the layer is not always one `act` of its env

    @classmethod
    def parse(cls, names: str | Iterable[str]) -> Change:
        """Parse a class's ``changes=``, which is one lower-case name or any number of them."""
        known = {name.lower(): flag for name, flag in cls.__members__.items() if flag}
        changes = cls.NOTHING
        is_list = isinstance(names, Iterable) and not isinstance(names, str)
        for name in names if is_list else [names]:
            if not isinstance(name, str) or name not in known:
                raise UsageError(f"changes must be () or some of {list(known)}; got {name!r}")
            changes |= known[name]
        return changes


_INEXACT = Change.REWARDS | Change.BOUNDARIES | Change.STEPS


class Origin(NamedTuple):
    """The arguments that ``make`` was given, which are enough to recreate any one row."""

    id: str
    kwargs: dict[str, Any]
    seeds: Sequence[int | None]
    agents: int = 1  # how many neighbouring rows play one game
    is_accelerated: bool = False
    start: int = 0  # the index of the first of these rows in the batch that `make` built
    row_ids: Sequence[str] = ()  # each row's id in a batch of several tasks, whose `id` lists them
    wrappers: Any = ()  # Gymnasium wrappers: a list, or a `PerRow` of lists
    render_mode: str | None = None


@dataclasses.dataclass(frozen=True)
class Traits:
    """What an env with its wrappers can do. The defaults are safe for an unknown env."""

    # The continuous actions that `act` accepts. A layer that joins envs must reject other actions
    # itself. Otherwise some of its envs would step before another one raised.
    reals: Reals = Reals.ANY
    # Whether a row can skip a step, as next-step autoreset needs.
    can_hold: bool = False
    # Whether such a row may instead take a dummy step and then be reset. This is false if a layer
    # would report the dummy step.
    allows_dummy_steps: bool = True
    # Whether a row can be without an agent for a while, as when an agent has left its game.
    has_empty_rows: bool = False
    # Whether the env advances without waiting for actions, as a remote desktop does.
    is_real_time: bool = False
    # Whether the env is a part of a pool. A wrapper around it must not wait in `act`.
    steps_apart: bool = False
    # Whether its `Progress` counts every step and reset.
    counts_moves: bool = False
    # Whether one `act` may count as any number of steps and resets.
    splits_steps: bool = False
    # Whether the batch's `Buffers` hold the env's own float64 rewards and truncation flags.
    is_exact: bool = False
    # The name of a class that hides `ending().ob`, although the unwrapped env provides it.
    last_ob_hidden_by: str | None = None
    # The arguments of `make`, if the env still produces exactly the transitions that it did then.
    origin: Origin | None = None

    def replace(self, **fields: Any) -> Traits:
        return dataclasses.replace(self, **fields)

    def under(self, changes: Change, hides_last_ob: str | None) -> Traits:
        """Return the traits after adding a wrapper that makes ``changes``."""
        changes_steps = Change.STEPS in changes
        return self.replace(
            reals=min(self.reals, Reals.ANY) if Change.ACTIONS in changes else self.reals,
            can_hold=self.can_hold and not changes_steps,
            splits_steps=self.splits_steps or changes_steps,
            is_exact=self.is_exact and not changes & _INEXACT,
            last_ob_hidden_by=self.last_ob_hidden_by or hides_last_ob,
            origin=None if changes & ~Change.INFOS else self.origin,
        )

    @staticmethod
    def join(parts: Sequence[Traits]) -> Traits:
        """Return the traits of a batch that is made of ``parts``.

        The layer that joins them either advances them all or stops with an error, so it always has
        ``counts_moves``.
        """
        hiders = [part.last_ob_hidden_by for part in parts if part.last_ob_hidden_by]
        return Traits(
            reals=max(part.reals for part in parts),
            can_hold=all(part.can_hold for part in parts),
            allows_dummy_steps=all(part.allows_dummy_steps for part in parts),
            has_empty_rows=all(part.has_empty_rows for part in parts),
            is_real_time=all(part.is_real_time for part in parts),
            steps_apart=any(part.steps_apart for part in parts),
            counts_moves=True,
            is_exact=all(part.is_exact for part in parts),
            last_ob_hidden_by=hiders[0] if hiders else None,
        )
