"""The nesting of observations and actions, which a recording knows without their spaces."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """``tree`` with each leaf replaced by ``function`` of it, and of its like in the others."""
    if isinstance(tree, dict):
        return {
            k: map_leaves(function, v, *(other[k] for other in others)) for k, v in tree.items()
        }
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, *group) for group in zip(tree, *others, strict=True))
    return function(tree, *others)


def leaves_of(tree: Any, value: Any) -> list[Any]:
    """The leaves of ``value``, which is nested as ``tree`` is."""
    leaves: list[Any] = []
    map_leaves(lambda _, leaf: leaves.append(leaf), tree, value)
    return leaves


def column_names(tree: Any, stem: str) -> Any:
    """``tree`` with the name of a column for each leaf: the stem, and a number if it has
    several."""
    if not isinstance(tree, dict | tuple):
        return stem
    numbers = itertools.count()
    return map_leaves(lambda _: f"{stem}.{next(numbers)}", tree)
