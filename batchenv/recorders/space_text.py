"""Spaces as JSON, so that a recording can describe itself in plain data."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from batchenv.core.gym_spaces import from_gym_space, to_gym_space
from batchenv.system.extras import require
from batchenv.types import DictType, Discrete, ObjectType, Real, TensorType, TupleType, ValType


def dump_space(space: ValType) -> str:
    return json.dumps(_describe(space), separators=(",", ":"), default=_plain)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _describe(space: Any) -> dict[str, Any]:
    if isinstance(space, DictType):
        return {"dict": [[key, _describe(child)] for key, child in space.items()]}
    if isinstance(space, TupleType):
        return {"tuple": [_describe(child) for child in space]}
    if isinstance(space, ObjectType):
        return _describe_object(space.space)
    eltype = space.eltype
    common = {"dtype": eltype.dtype_name, "shape": space.shape}
    if isinstance(eltype, Discrete):
        return {**common, "n": eltype.n, "start": eltype.start, "gym": space._origin}
    return {**common, "low": getattr(eltype, "low", None), "high": getattr(eltype, "high", None)}


def _describe_object(space: Any) -> dict[str, Any]:
    def each(*children: Any) -> list[Any]:
        return [None if child is None else _describe(from_gym_space(child)) for child in children]

    if hasattr(space, "character_list"):
        return {"text": [space.min_length, space.max_length, "".join(sorted(space.character_list))]}
    if hasattr(space, "feature_space"):
        return {"sequence": each(space.feature_space), "stack": getattr(space, "stack", False)}
    if hasattr(space, "node_space"):
        return {"graph": each(space.node_space, space.edge_space)}
    return {"one_of": each(*space.spaces)} if type(space).__name__ == "OneOf" else {}


def load_space(text: str) -> ValType:
    """The space again. An object leaf keeps its description only if that is one of Gymnasium's."""
    return _build(json.loads(text))


def _build(node: dict[str, Any]) -> ValType:
    if "dict" in node:
        return DictType({key: _build(child) for key, child in node["dict"]})
    if "tuple" in node:
        return TupleType(*map(_build, node["tuple"]))
    if "text" in node:
        shortest, longest, charset = node["text"]
        spaces = require("gymnasium.spaces", "reading a text space")
        return ObjectType(spaces.Text(longest, min_length=shortest, charset=charset), kind=str)
    for kind in node.keys() & {"sequence", "graph", "one_of"}:
        spaces = require("gymnasium.spaces", "reading a space of objects")
        inner = [child and to_gym_space(_build(child), spaces) for child in node[kind]]
        if kind == "sequence":
            return ObjectType(spaces.Sequence(*inner, stack=node["stack"]))
        return ObjectType(spaces.Graph(*inner) if kind == "graph" else spaces.OneOf(inner))
    if not node:
        return ObjectType()
    if "n" not in node:
        return TensorType(Real(node["dtype"], low=node["low"], high=node["high"]), node["shape"])
    n, start = (np.array(node[key], object) for key in ("n", "start"))
    tensor = TensorType(Discrete(n, node["dtype"], start=start), node["shape"])
    tensor._origin = tuple(node["gym"][:1]) + tuple(
        np.array(x) if node["gym"][0] == "Box" else x for x in node["gym"][1:]
    )
    return tensor
