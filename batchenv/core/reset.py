"""Forced resets, which travel down a stack as ``callmethod("restart", seeds, mask)``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchenv.core.calls import expect_per_row
from batchenv.core.env import Env
from batchenv.core.seeds import Seed, row_seeds
from batchenv.errors import NoMethodError, RecordingError, UsageError

RESTART = "restart"


class ResetRequest(NamedTuple):
    """The arguments of a reset, in a normalized form. Each has an item for each row."""

    seeds: list[int | None]
    mask: np.ndarray
    options: list[dict[str, Any] | None]

    @classmethod
    def of(
        cls, num: int, seeds: Sequence[Any], mask: Sequence[Any], options: Sequence[Any] | None
    ) -> ResetRequest:
        """Build a request from the arguments of a ``restart`` method."""
        if options is None or all(item is None for item in options):
            options = [None] * num
        expect_per_row([seeds, mask], {"options": options}, num)
        return cls(list(seeds), np.array(mask, bool), list(options))

    @classmethod
    def unseeded(cls, mask: np.ndarray) -> ResetRequest:
        return cls([None] * len(mask), mask, [None] * len(mask))

    @classmethod
    def parse(
        cls, num: int, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> ResetRequest | None:
        """Build a request from the arguments of a ``callmethod``; ``None`` if it is not a reset."""
        if method != RESTART:
            return None
        named = {**dict(zip(("seeds", "mask", "options"), args, strict=False)), **kwargs}
        if "seeds" not in named or "mask" not in named:
            return None
        return cls.of(num, named["seeds"], named["mask"], named.get("options"))

    @property
    def rows(self) -> list[int]:
        return self.mask.nonzero()[0].tolist()  # type: ignore[no-any-return]

    @property
    def is_of_every_row(self) -> bool:
        return bool(self.mask.all())

    @property
    def is_plain(self) -> bool:
        """Whether the request has neither seeds nor options."""
        return self.seeds.count(None) == len(self.seeds) and not any(self.options)

    def only(self, mask: np.ndarray) -> ResetRequest:
        """Return the same request for other rows."""
        return ResetRequest(self.seeds, mask, self.options)

    def recovers_from(self, error: Exception) -> bool:
        """Return True if this reset can recover from ``error``, which the last step has raised.

        A reset of every row recovers from a failed step. A ``RecordingError``, such as a full disk,
        is not a reason to discard the step.
        """
        return self.is_of_every_row and not isinstance(error, RecordingError)


def reset(
    env: Env,
    seed: Seed = None,
    mask: Sequence[bool] | np.ndarray | None = None,
    *,
    options: dict[str, Any] | Sequence[dict[str, Any] | None] | None = None,
) -> None:
    """Start new episodes now, in the rows of ``mask`` or in all of them.

    Those rows then report an ordinary episode boundary: ``first`` is true, ``rew`` is 0 and
    ``ending().truncated`` is true. The other rows do not change. ``options`` is passed to a
    Gymnasium env's ``reset``. It is one dict, or a list with one for each row.

    To support this, an env defines a method ``restart(seeds, mask)``, which takes two lists.
    """
    flags = row_mask(mask, env.num)
    each = [options] * env.num if isinstance(options, dict) else options
    extra = {} if each is None else {"options": each}
    env.callmethod(RESTART, row_seeds(seed, env.num), flags.tolist(), **extra)


def row_mask(mask: Sequence[bool] | np.ndarray | None, num: int) -> np.ndarray:
    """Return ``mask`` as an array of bools. ``None`` selects every row."""
    flags = np.ones(num, bool) if mask is None else np.asarray(mask)
    if flags.dtype != bool or flags.shape != (num,):
        raise UsageError(
            f"mask must be {num} bools, one for each row; got {flags.dtype} of shape {flags.shape}"
        )
    return flags


def can_restart(env: Env, one_by_one: bool = True) -> bool:
    """Return True if ``reset`` works on ``env``, which is tested by resetting no rows.

    With ``one_by_one``, the env must also be able to reset only some of its rows.
    """
    try:
        reset(env, mask=np.zeros(env.num, bool))
    except NoMethodError:
        return False
    except UsageError:
        return not one_by_one
    return True
