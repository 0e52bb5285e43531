"""Compares the rules of two real envs, which are the settings that no step changes."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchenv.core.snapshot import IMMUTABLE, same
from batchenv.interop.gym_api import GymRow
from batchenv.twins.harmless_calls import DESCRIPTIONS

# When a twin loads from a real env, these attributes may differ from those of a new env.
NOT_RULES = (*DESCRIPTIONS, "_np_random", "_np_random_seed", "_ezpickle_args", "_ezpickle_kwargs")


def are_rules_same(core: Any, fresh: Any, state_names: Sequence[str]) -> bool:
    """Return True if the env ``core`` differs from the new env ``fresh`` only in its state."""
    own, first = vars(core), vars(fresh)
    if any(callable(own[name]) for name in own.keys() - first.keys()):
        return False
    names = first.keys() - {*state_names, *NOT_RULES}
    # An attribute that starts as None and later holds an object is assumed to be a window or an
    # image, and is ignored.
    rules = [name for name in names if first[name] is not None or _is_data(own.get(name))]
    return all(same(own.get(name), first[name]) for name in rules)


def _is_data(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_data, value))
    return type(value) in IMMUTABLE or type(value) is np.ndarray or inspect.isroutine(value)


def time_limits_of(gym_row: GymRow) -> list[Any]:
    return [layer for layer in gym_row.layers() if type(layer).__name__ == "TimeLimit"]
