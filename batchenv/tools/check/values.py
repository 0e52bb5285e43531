"""Holds one result of an env to its spaces."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from typing import Any

import cloudpickle
import numpy as np

from batchenv.core.layout import Leaf
from batchenv.errors import SpaceError
from batchenv.tools.check.problems import Problem
from batchenv.tools.check.subjects import CallResult, Subject
from batchenv.types import ObjectType

# Each problem comes with the name of the value at fault, so that one is reported for each.
Findings = Iterator[tuple[str, Problem]]


def check_result(subject: Subject, result: CallResult) -> Findings:
    try:
        values = subject.ob_layout.flatten(result.ob)
    except SpaceError as error:
        yield "", Problem("space", f"{error}. Make {result.call} and the space agree")
    else:
        for leaf, value in zip(subject.ob_layout.leaves, values, strict=True):
            for problem in _check_leaf(leaf, value, subject.num, result.call):
                yield leaf.name, problem
    yield from _check_outcome(result, subject.num)
    for info in result.infos:
        yield from _check_info(info)


def _check_leaf(leaf: Leaf, value: Any, num: int | None, call: str) -> Iterator[Problem]:
    name = f"{leaf.name} from {call}"
    if isinstance(leaf.space, ObjectType):
        space = leaf.space.space
        for item in [] if space is None else [value] if num is None else value:
            if not space.contains(item):
                yield Problem("space", f"{name} is {item!r:.80}, which is not in {space}. Widen it")
        return
    shape = leaf.shape if num is None else (num, *leaf.shape)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        array = np.empty((), object)
    if array.dtype.kind not in "biuf" or array.shape != shape:
        found = f"shape {array.shape}" if array.dtype.kind in "biuf" else f"{value!r:.80}"
        yield Problem(
            "space",
            f"{name} must be numbers of shape {shape}, but is {found}. Reshape it, or change the "
            "space",
        )
        return
    # A lone number may be of any width, as Gymnasium's Discrete allows.
    is_right = array.dtype == leaf.dtype or (
        not shape and np.can_cast(array.dtype, leaf.dtype, "same_kind")
    )
    if not is_right:
        yield Problem(
            "dtype",
            f"{name} is {array.dtype}, but its space says {leaf.dtype}. Return "
            f"np.asarray(value, np.{leaf.dtype}), or change the space's dtype",
        )
    low, high = leaf.space.eltype._limits()  # type: ignore[attr-defined]
    if not np.isfinite(array).all():
        yield _not_finite(name, array)
    elif leaf.dtype.kind == "f" and not is_right:
        array = array.astype(leaf.dtype)
    outside = np.isfinite(array) & ((array < low) | (array > high))
    if outside.any():
        index = tuple(np.argwhere(outside)[0].tolist())
        low, high = (np.broadcast_to(limit, shape)[index] for limit in (low, high))
        yield Problem(
            "space",
            f"{name} holds {array[index]!s}{f' at {list(index)}' if index else ''}, outside its "
            f"range of {low!s} to {high!s}. Widen the space, or clip the value",
        )


def _not_finite(name: str, array: np.ndarray) -> Problem:
    return Problem(
        "nan",
        f"{name} holds {array[~np.isfinite(array)][0]!s}, which spreads to a network's weights. "
        "Look for a division by zero, a root or logarithm of a negative, or a simulation that "
        "blows up",
    )


def _check_outcome(result: CallResult, num: int | None) -> Findings:
    shape, rew = () if num is None else (num,), np.asarray(result.rew)
    if rew.shape != shape or rew.dtype.kind not in "biuf":
        fix = "one number: return float(reward)" if num is None else f"float32 of shape {shape}"
        yield "reward", Problem("dtype", f"the reward is {result.rew!r:.80}, but must be {fix}")
    elif not np.isfinite(rew).all():
        yield "reward", _not_finite("the reward", rew)
    names = ("terminated", "truncated") if num is None else ("first",)
    for name, flag in zip(names, result.flags, strict=False):
        if np.shape(flag) != shape or np.asarray(flag).dtype != bool:
            yield name, Problem("dtype", f"{name} is {flag!r:.80}; convert it to bool")


def _check_info(info: Any) -> Findings:
    if not isinstance(info, dict):
        yield "info", Problem("info", f"an info is {info!r:.80}; return a dict, even an empty one")
        return
    for key, value in info.items():
        try:
            pickle.loads(cloudpickle.dumps(value))
        except Exception as error:
            fault = f"info[{key!r}] cannot be sent to another process ({error})"
            fix = "Put plain data there: numbers, text, arrays, lists and dicts"
            yield repr(key), Problem("info", f"{fault}. {fix}")
