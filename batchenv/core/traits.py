"""What a layer changes, and what a stack of layers can do as a result."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from batchenv.core.layout import Reals
from batchenv.errors import UsageError


class Change(enum.Flag):
    """What a layer may show or do differently from the env beneath it."""

    NOTHING = 0
    OBSERVATIONS = enum.auto()
    REWARDS = enum.auto()
    BOUNDARIES = enum.auto()
    INFOS = enum.auto()
    ACTIONS = enum.auto()
    STEPS = enum.auto()  # one `act` of the layer is not always one `act` of its env

    @classmethod
    def parse(cls, names: str | Iterable[str]) -> Change:
        """From a class's ``changes=``: one name in lower case, or any number of them."""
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
    """What ``make`` was given, which is enough to make any one row again."""

    id: str
    kwargs: dict[str, Any]
    seeds: Sequence[int | None]
    agents: int = 1  # how many neighbouring rows play one game
    is_accelerated: bool = False
    start: int = 0  # where these rows stand in the batch that was made
    row_ids: Sequence[str] = ()  # of a batch of several tasks, whose `id` then lists them
    wrappers: Any = ()  # Gymnasium's; a list, or a `PerRow` of lists
    render_mode: str | None = None


@dataclasses.dataclass(frozen=True)
class Traits:
    """What a stack can do. The defaults are all that may be assumed of an unknown env."""

    # The real actions that `act` takes. A layer that joins envs must refuse the others itself, or
    # some of its envs would step before another refused.
    reals: Reals = Reals.ANY
    # Whether a row can sit out a step, as next-step autoreset needs.
    can_hold: bool = False
    # Whether such a row may instead take a dummy step and be reset. It may not under a layer that
    # would report that step.
    allows_dummy_steps: bool = True
    # Whether a row can be empty for a while, as that of an agent which has left its game is.
    has_empty_rows: bool = False
    # Whether it moves on by itself, as a remote does.
    is_real_time: bool = False
    # Whether it is a part of a pool, over which no layer may wait in `act`.
    steps_apart: bool = False
    # Whether its `Progress` counts every step and reset.
    counts_moves: bool = False
    # Whether one `act` may be any number of those moves.
    splits_steps: bool = False
    # Whether its source's `Buffers` hold the env's own float64 rewards and truncation flags.
    is_exact: bool = False
    # The name of a class that keeps `ending().ob` from being known, though the source knows it.
    last_ob_hidden_by: str | None = None
    # How to make it again, if it gives the very transitions of something that `make` built.
    origin: Origin | None = None

    def replace(self, **fields: Any) -> Traits:
        return dataclasses.replace(self, **fields)

    def under(self, changes: Change, hides_last_ob: str | None) -> Traits:
        """The traits of this stack with one more layer on top."""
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
        """The traits of a batch that is made of ``parts``. Whatever joins them moves them all or
        refuses to go on, so it counts its own moves."""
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
