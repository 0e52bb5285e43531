"""Combines the spaces of several envs into the spaces of one batch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from batchenv.errors import SpaceError
from batchenv.types import DictType, ObjectType, Real, TensorType, TupleType, ValType, tensor_of


def join_spaces(ob_space: ValType, ac_space: ValType, other: Any, rows: Iterable[int]) -> ValType:
    """Return the observation space of a batch with these spaces, after ``other`` joins it.

    Observations only need to fit the same arrays, so their bounds are widened to cover every row.
    One policy acts in all rows, so the action spaces must be equal.
    """
    try:
        if ac_space != other.ac_space:
            raise SpaceError(_difference("ac_space", ac_space, other.ac_space))
        return _widened("ob_space", ob_space, other.ob_space)
    except SpaceError as error:
        raise SpaceError(
            f"{error.message}; all rows of a batch need the same spaces, except for the bounds of "
            "observations. Wrap the envs so that their spaces match, or make a batch of each kind",
            rows,
        ) from None


def _keys(space: ValType) -> list[Any]:
    if isinstance(space, DictType):
        return list(space)
    return list(range(len(space))) if isinstance(space, TupleType) else []


def _is_alike(head: ValType, other: ValType) -> bool:
    """Return True if the two are the same kind of space, with the same keys."""
    kinds = (DictType, TupleType, TensorType, ObjectType)
    is_same_kind = any(isinstance(head, kind) and isinstance(other, kind) for kind in kinds)
    return is_same_kind and set(_keys(head)) == set(_keys(other))


def _widened(name: str, head: Any, other: Any) -> ValType:
    if head == other:
        return head  # type: ignore[no-any-return]
    if not _is_alike(head, other):
        raise SpaceError(_difference(name, head, other))
    children = {key: _widened(f"{name}[{key!r}]", head[key], other[key]) for key in _keys(head)}
    if isinstance(head, DictType):
        return DictType(children)
    if isinstance(head, TupleType):
        return TupleType(*children.values())
    if isinstance(head, ObjectType):
        return head
    if (head.shape, head.eltype.dtype_name) != (other.shape, other.eltype.dtype_name):
        raise SpaceError(_difference(name, head, other))
    dtype = head.eltype.dtype_name
    lows, highs = zip(head.eltype._limits(), other.eltype._limits(), strict=True)
    low = np.minimum(*(np.asarray(bound, dtype) for bound in lows))
    high = np.maximum(*(np.asarray(bound, dtype) for bound in highs))
    space = tensor_of(dtype, head.shape, low, high)
    space._origin = head._origin
    return space


def _difference(name: str, head: Any, other: Any) -> str:
    """Return a description of the first difference between two spaces."""
    if _is_alike(head, other):
        for key in _keys(head):
            if head[key] != other[key]:
                return _difference(f"{name}[{key!r}]", head[key], other[key])
    return f"{name} is {_in_full(other)}, which differs from row 0's {_in_full(head)}"


def _in_full(space: Any) -> str:
    if isinstance(space, ObjectType):
        return f"Object({space.space!r})"
    if not isinstance(space, TensorType):
        return str(space)
    eltype: Any = space.eltype
    if not isinstance(eltype, Real):
        return f"{space} of {eltype.dtype_name}"
    low, high = eltype._limits()
    return f"{space} of {eltype.dtype_name}, from {low} to {high}"
