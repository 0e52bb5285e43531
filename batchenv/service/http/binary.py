"""The binary encoding: a JSON tree, and the bytes of its arrays. Reading it runs no code.

``BEV1``, the tree's length as 4 bytes, little-endian, the tree, and then the arrays. In the tree,
an object stands for what JSON lacks: ``{"array": [dtype, shape, offset]}``, ``{"scalar": ...}``
alike, ``{"dict": [[key, value], ...]}``, ``{"tuple": [...]}``, ``{"objects": [...]}``, ``{"graph":
[...]}`` and ``{"bytes": [length, offset]}``.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchenv.errors import UsageError
from batchenv.service.http.json_values import MAX_NESTING
from batchenv.system.extras import require

MEDIA_TYPE = "application/vnd.batchenv"
_MAGIC = b"BEV1"
_DTYPE = re.compile(r"[<|](b1|[iu][1248]|f[248]|c8|c16)")


def pack(value: Any) -> bytes:
    """What it does not know goes as its ``repr``."""
    pieces: list[Any] = []
    size = 0

    def store(data: Any, length: int) -> int:
        nonlocal size
        pieces.extend((data, bytes(-length % 8)))
        start, size = size, size + length + -length % 8
        return start

    def node(item: Any, depth: int) -> Any:
        if isinstance(item, np.ndarray | np.generic) and _DTYPE.fullmatch(item.dtype.str):
            data = np.ascontiguousarray(item).reshape(-1).view(np.uint8).data
            kind = "array" if isinstance(item, np.ndarray) else "scalar"
            return {kind: [item.dtype.str, item.shape, store(data, item.nbytes)]}
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if isinstance(item, bytes):
            return {"bytes": [len(item), store(item, len(item))]}
        if depth < MAX_NESTING and isinstance(item, Mapping):
            return {"dict": [[node(k, depth + 1), node(v, depth + 1)] for k, v in item.items()]}
        if depth < MAX_NESTING and (isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0):
            children = [node(child, depth + 1) for child in item]
            if isinstance(item, list):
                return children
            if not isinstance(item, tuple):
                return {"objects": children}
            return {"graph" if hasattr(item, "edge_links") else "tuple": children}
        return repr(item)[:1000]

    tree = json.dumps(node(value, 0), separators=(",", ":")).encode()
    tree += b" " * (-len(tree) % 8)
    return b"".join([_MAGIC, len(tree).to_bytes(4, "little"), tree, *pieces])


def unpack(data: bytes) -> Any:
    """Its arrays are read-only views of ``data``. Together they are no larger than it."""
    start = 8 + int.from_bytes(data[4:8], "little")
    left = len(data) - start

    def take(length: int, offset: int) -> memoryview:
        nonlocal left
        if (left := left - length) < 0 or not 0 <= offset <= offset + length <= len(data) - start:
            raise ValueError("an array lies outside it")
        return memoryview(data)[start + offset : start + offset + length]

    def value(node: Any, depth: int) -> Any:
        if depth > MAX_NESTING + 1:
            raise ValueError(f"it is nested more than {MAX_NESTING} deep")
        if not isinstance(node, dict):
            return [value(child, depth + 1) for child in node] if isinstance(node, list) else node
        ((kind, content),) = node.items()
        if kind in ("array", "scalar"):
            code, shape, offset = content
            if (
                not _DTYPE.fullmatch(code)
                or not all(type(n) is int and 0 <= n < 2**31 for n in shape)
                or len(shape) > 32
            ):
                raise ValueError(f"there is no array of {code!r:.20} and {shape!r:.60}")
            array = np.frombuffer(take(math.prod(shape) * np.dtype(code).itemsize, offset), code)
            return array.reshape(shape) if kind == "array" else array.reshape(())[()]
        if kind == "bytes":
            return bytes(take(*content))
        if kind == "dict":
            return {value(key, depth + 1): value(item, depth + 1) for key, item in content}
        children = [value(child, depth + 1) for child in content]
        if kind == "graph":
            return require("gymnasium.spaces", "a graph").GraphInstance(*children)
        if kind not in ("tuple", "objects"):
            raise ValueError(f"there is no kind of value {kind!r:.20}")
        return tuple(children) if kind == "tuple" else np.fromiter(children, object, len(children))

    try:
        if data[:4] != _MAGIC or left < 0:
            raise ValueError(f"it must begin with {_MAGIC.decode()} and its tree's length")
        return value(json.loads(data[8:start]), 0)
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise UsageError(f"the body is not in batchenv's binary encoding: {error}") from None
