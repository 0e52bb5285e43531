"""Calls the Gymnasium envs of selected rows, through any wrappers and workers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from batchenv.core.batch import Batch
from batchenv.core.env import Env, SourceCall


class RowCall(NamedTuple):
    """A call of a method of ``GymRow``. Its first argument is usually an attribute's name."""

    method: str
    args: tuple[Any, ...]


def call_real_envs(env: Env, call: RowCall, rows: Sequence[int]) -> list[Any]:
    """Make ``call`` in each of ``rows``, and return the results. No waiting row is reset.

    It raises ``NoMethodError`` if the rows are not Gymnasium envs or twins of them.
    """
    chosen = set(rows)
    calls = [call if row in chosen else None for row in range(env.num)]
    is_write = call.method.startswith("set_")
    is_change = is_write or call.method.startswith("call")
    key = (call.method, call.args[0], *rows) if is_change else None
    results = env._call_source(SourceCall(_apply, calls, key, is_write))
    return [results[row] for row in rows]


def _apply(batch: Batch, calls: list[RowCall | None]) -> list[Any]:
    return batch._backend.call_real_envs(calls)
