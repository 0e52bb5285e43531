"""Turns one seed into a seed for each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from batchenv.errors import UsageError, row_count, whole_number

Seed: TypeAlias = "int | Sequence[int | None] | None"


def row_seeds(seed: Seed, num: int) -> list[int | None]:
    """Return each row's seed: ``seed + row`` for an int, as in Gymnasium, or a list's items."""
    if seed is None:
        return [None] * num
    if isinstance(seed, list | tuple | range) or getattr(seed, "ndim", 0) == 1:
        seeds = list(seed)  # type: ignore[arg-type]
        if len(seeds) != num:
            raise UsageError(f"seed must be an int or a list of {num} seeds; got {len(seeds)}")
        return [s if s is None else whole_number(f"seed[{i}]", s, 0) for i, s in enumerate(seeds)]
    start = whole_number("seed", seed, 0)
    return list(range(start, start + num))


def spawn_seeds(seed: int | None, num: int) -> list[int]:
    """Return ``num`` unrelated seeds, derived from ``seed``.

    Batches made with ``seed=0`` and ``seed=1`` share the seeds of all rows but one. Batches made
    with ``spawn_seeds(0, num)`` and ``spawn_seeds(1, num)`` share none.

    A row's seed does not depend on ``num``. ``seed=None`` draws from the operating system.

    >>> spawn_seeds(0, 2) == spawn_seeds(0, 4)[:2]
    True
    """
    entropy = None if seed is None else whole_number("seed", seed, 0)
    words = np.random.SeedSequence(entropy).generate_state(row_count(num), np.uint32)
    # The seeds have 32 bits, since many envs pass theirs to RandomState or to C. A duplicate would
    # give two rows the same random stream, so it is replaced by the next unused value.
    seeds: dict[int, None] = {}
    for word in words.tolist():
        while word in seeds:
            word = (word + 1) % 2**32
        seeds[word] = None
    return list(seeds)
