"""Draws random actions for a batch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchenv import types_np
from batchenv.core.layout import Layout
from batchenv.types import ValType

_CHUNK_ELEMENTS = 1 << 14


def random_actions(space: ValType, num: int, seed: int | None) -> Iterator[Any]:
    """Yield batches of random actions forever. They are sampled in bulk, for speed."""
    layout = Layout(space, "action")
    rng = np.random.default_rng(seed)
    size = sum(64 if leaf.is_object else math.prod(leaf.shape) for leaf in layout.leaves)
    chunk = max(1, _CHUNK_ELEMENTS // max(1, num * size))
    while True:
        yield from layout.rows(layout.flatten(types_np.sample(space, (chunk, num), rng)), chunk)
