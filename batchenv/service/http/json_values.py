"""Values and spaces as strict JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchenv.core.gym_spaces import from_gym_space
from batchenv.core.layout import Leaf
from batchenv.errors import SpaceError, UsageError
from batchenv.system.extras import require
from batchenv.system.nesting import nesting
from batchenv.types import DictType, ObjectType, TensorType, TupleType, ValType

MAX_NESTING = 32
_HUGE = 1e100  # for infinity, as in gym-http-api


def _refuse(word: str) -> None:
    raise ValueError(f"{word} is no JSON")


_decode = json.JSONDecoder(parse_constant=_refuse).decode  # `json.loads` would build one each time


def loads(data: bytes, what: str = "the body") -> Any:
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
        value = _decode(text) if data.strip() else None
        if data.count(b"[") + data.count(b"{") > MAX_NESTING and nesting(value) > MAX_NESTING:
            raise RecursionError
    except ValueError as error:
        raise UsageError(f"{what} is not valid JSON: {error}") from None
    except RecursionError:
        raise UsageError(f"{what} is nested more than {MAX_NESTING} deep") from None
    return value


def plain(value: Any, depth: int = 0) -> Any:
    """Lists, dicts, finite numbers and text. NaN becomes null, and what is unknown its ``repr``."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        if math.isnan(value):
            return None
        return float(value) if math.isfinite(value) else math.copysign(_HUGE, value)
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "biu" or (value.dtype.char in "efd" and np.isfinite(value).all()):
            return value.tolist()
        return plain((value.astype(float) if value.dtype.kind == "f" else value).tolist(), depth)
    if depth < MAX_NESTING:
        value = value._asdict() if hasattr(value, "edge_links") else value
        if isinstance(value, Mapping):
            return {str(key): plain(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item, depth + 1) for item in value]
    return repr(value)[:1000]


def read_value(space: ValType, data: Any, num: int | None = None, name: str = "action") -> Any:
    """One row's value of ``space`` from JSON, or with ``num`` a batch, with the space's dtypes."""
    if isinstance(space, DictType):
        if not isinstance(data, dict) or set(data) != set(map(str, space)):
            raise SpaceError(f"{name} must be an object with the keys {list(map(str, space))}")
        return {
            k: read_value(child, data[str(k)], num, f"{name}[{k!r}]") for k, child in space.items()
        }
    if isinstance(space, TupleType):
        items = _list(data, len(space), name)
        return tuple(
            read_value(child, items[i], num, f"{name}[{i}]") for i, child in enumerate(space)
        )
    if isinstance(space, ObjectType):
        if num is None:
            return _read_object(space.space, data, name)
        return [_read_object(space.space, item, name) for item in _list(data, num, name)]
    assert isinstance(space, TensorType)
    leaf = Leaf(space, name)
    with np.errstate(over="ignore"):
        array = leaf.fit(data, num).astype(leaf.dtype)
    if leaf.dtype.kind == "f" and not np.isfinite(array).all():
        raise SpaceError(f"{name} holds a number that is not finite as {leaf.dtype}")
    return array[()]


def _list(data: Any, length: int | None, name: str) -> Any:
    if not isinstance(data, list | tuple) or length not in (None, len(data)):
        raise SpaceError(f"{name} must be a list{'' if length is None else f' of {length}'}")
    return data


def _read_object(space: Any, data: Any, name: str) -> Any:
    def many(inner: Any, items: Any, what: str) -> Any:
        values = [
            read_value(from_gym_space(inner), item, None, what) for item in _list(items, None, what)
        ]
        tools = require("gymnasium.vector.utils", "a space of objects")
        out = tools.create_empty_array(inner, len(values))
        return tools.concatenate(inner, values, out) if values else out

    value = data
    if hasattr(space, "feature_space") and space.stack:
        if isinstance(data, dict):  # as it is written: stacked
            raise SpaceError(f"{name} must be a list, with an item for each element")
        value = many(space.feature_space, data, name)
    elif hasattr(space, "feature_space"):
        value = tuple(
            read_value(from_gym_space(space.feature_space), item, None, name)
            for item in _list(data, None, name)
        )
    elif hasattr(space, "node_space"):
        if not isinstance(data, dict) or "nodes" not in data:
            raise SpaceError(f"{name} must be an object with nodes, edges and edge_links")
        edges = links = None
        if data.get("edges") is not None and space.edge_space is not None:
            edges = many(space.edge_space, data["edges"], f"{name}.edges")
            pairs = from_gym_space(
                require("gymnasium", "graphs").spaces.Box(0, 2**31 - 1, (2,), np.int32)
            )
            links = np.array(
                [
                    read_value(pairs, pair, None, f"{name}.edge_links")
                    for pair in _list(data.get("edge_links"), len(edges), f"{name}.edge_links")
                ],
                np.int32,
            ).reshape(-1, 2)
        value = require("gymnasium", "graphs").spaces.GraphInstance(
            many(space.node_space, data["nodes"], f"{name}.nodes"), edges, links
        )
    elif type(space).__name__ == "OneOf":
        index, inner = _list(data, 2, name)
        if type(index) is not int or not 0 <= index < len(space.spaces):
            raise SpaceError(f"{name} must start with a choice from 0 to {len(space.spaces) - 1}")
        value = np.int64(index), read_value(from_gym_space(space.spaces[index]), inner, None, name)
    if space is not None and not space.contains(value):
        raise SpaceError(f"{name} is not in {space}")
    return value


def space_info(space: Any) -> dict[str, Any]:
    """A Gymnasium space, as gym-http-api describes it, and the newer ones in the same manner."""
    info: dict[str, Any] = {"name": type(space).__name__}
    if hasattr(space, "low"):
        info |= {
            "shape": space.shape,
            "low": space.low.reshape(-1),
            "high": space.high.reshape(-1),
            "dtype": space.dtype.name,
        }
    for key in ("n", "nvec", "start", "min_length", "max_length", "characters", "stack"):
        if hasattr(space, key) and (key != "start" or np.any(space.start)):
            info[key] = getattr(space, key)
    for key in ("feature_space", "node_space", "edge_space"):
        if getattr(space, key, None) is not None:
            info[key] = space_info(getattr(space, key))
    if isinstance(children := getattr(space, "spaces", None), Mapping):
        info["spaces"] = {key: space_info(child) for key, child in children.items()}
    elif children is not None:
        info["spaces"] = list(map(space_info, children))
    return plain(info)  # type: ignore[no-any-return]
