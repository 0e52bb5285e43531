"""Converts between the spaces of Gymnasium or gym and ours."""

from __future__ import annotations

import copy
from collections import OrderedDict
from typing import Any

import numpy as np

from batchenv import types_np
from batchenv.errors import UsageError
from batchenv.types import (
    DictType,
    Discrete,
    ObjectType,
    Real,
    TensorType,
    TupleType,
    ValType,
    gym_kind,
    tensor_of,
)

_STANDARD = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple", "Text")


def _standard_name(space: Any) -> str | None:
    # Match by name, so that one path serves gym and Gymnasium, and neither has to be imported.
    for cls in type(space).__mro__:
        if cls.__name__ in _STANDARD and cls.__module__.startswith(("gymnasium.", "gym.")):
            return cls.__name__
    return None


def from_gym_space(space: Any) -> ValType:
    """Convert a Gymnasium or gym space to ours. A non-array space becomes an ``ObjectType``."""
    if isinstance(space, ValType):
        return space
    name = _standard_name(space)
    if name == "Dict":
        return DictType({key: from_gym_space(child) for key, child in space.spaces.items()})
    if name == "Tuple":
        return TupleType(*map(from_gym_space, space.spaces))
    if name is None or name == "Text":
        if not hasattr(space, "contains"):
            raise UsageError(f"expected a Gymnasium space; got {space!r}")
        return ObjectType(space, kind=object if name is None else str)

    dtype, start = np.dtype(space.dtype), getattr(space, "start", 0)
    if name == "Box" and dtype.kind == "f":
        return TensorType(Real(dtype.name, low=space.low, high=space.high), space.shape)
    origin: tuple[Any, ...] = (name,)
    if name == "Box":
        eltype = tensor_of(dtype, space.shape, space.low, space.high).eltype
        if not space.is_bounded():
            origin += (space.bounded_below, space.bounded_above)
    elif name == "MultiBinary":
        eltype, origin = Discrete(2, dtype.name), (name, space.n)
    else:
        eltype = Discrete(space.n if name == "Discrete" else space.nvec, dtype.name, start=start)
    tensor = TensorType(eltype, tuple(space.shape))
    tensor._origin = origin
    return tensor


def to_gym_space(space: ValType, spaces: Any) -> Any:
    """Convert one of our spaces, using the module ``gymnasium.spaces`` or ``gym.spaces``."""
    if isinstance(space, DictType):
        return spaces.Dict(OrderedDict((k, to_gym_space(v, spaces)) for k, v in space.items()))
    if isinstance(space, TupleType):
        return spaces.Tuple([to_gym_space(child, spaces) for child in space])
    if isinstance(space, ObjectType):
        if space.space is None:
            raise UsageError(
                "this ObjectType has no Gymnasium space; give it one, as ObjectType(space)"
            )
        return copy.deepcopy(space.space)
    if not isinstance(space, TensorType):
        raise UsageError(f"expected one of batchenv.types; got {space!r}")

    eltype: Any = space.eltype
    dtype, shape = types_np.dtype(space), space.shape

    def full(value: Any) -> np.ndarray:
        return np.full(shape, value, dtype)

    if isinstance(eltype, Real):
        low, high = eltype._limits()
        return spaces.Box(full(low), full(high), shape, dtype)
    name, *details = gym_kind(space)
    if name == "MultiBinary":
        return spaces.MultiBinary(*details)
    if name == "Box":
        box = spaces.Box(full(eltype.start), full(eltype.high), shape, dtype)
        if details:
            box.bounded_below, box.bounded_above = (flags.copy() for flags in details)
        return box
    # Older versions lack these keywords, so they are passed only when they matter.
    options: dict[str, Any] = {} if dtype == np.int64 else {"dtype": dtype}
    if np.any(eltype.start):
        options["start"] = full(eltype.start) if shape else eltype.start
    if name == "MultiDiscrete":
        return spaces.MultiDiscrete(full(eltype.n), **options)
    try:
        return spaces.Discrete(eltype.n, **options)
    except TypeError:
        options.pop("dtype")
        return spaces.Discrete(eltype.n, **options)
