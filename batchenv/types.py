"""Spaces: descriptions of one row's observation or action."""

from __future__ import annotations

import math
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import Any

import numpy as np

from batchenv.errors import SpaceError, UsageError

__all__ = [
    "FLOAT_DTYPE_NAMES",
    "INTEGER_DTYPE_NAMES",
    "DictType",
    "Discrete",
    "ObjectType",
    "Real",
    "ScalarType",
    "TensorType",
    "TupleType",
    "ValType",
    "discrete_scalar",
    "multimap",
]

INTEGER_DTYPE_NAMES = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
FLOAT_DTYPE_NAMES = {"float16", "float32", "float64"}


def _compact(values: Any) -> Any:
    """One Python number when all of ``values`` are equal, and otherwise an array of our own."""
    array = np.array(values)
    if array.size and (array == array.flat[0]).all():
        return array.item(0)
    return array


def _same(a: Any, b: Any) -> bool:
    return bool(np.array_equiv(a, b))  # a bound may be stated once for a whole axis


class ScalarType:
    """The type of a tensor's elements."""

    dtype_name: str


class Real(ScalarType):
    """A floating-point element.

    ``low`` and ``high`` are numbers, or arrays that broadcast to the tensor's shape. Sampling and
    adapters use them, but they are not enforced. An omitted bound compares equal to any bound, so
    ``Real()`` still matches every float32 space, as it does in gym3.

    >>> Real(low=-1, high=1) == Real()
    True
    >>> Real(low=-1, high=1) == Real(low=0, high=1)
    False
    """

    def __init__(self, dtype_name: str = "float32", *, low: Any = None, high: Any = None) -> None:
        self.dtype_name = np.dtype(dtype_name).name
        if np.dtype(dtype_name).kind != "f":
            raise UsageError(f"Real needs a float dtype, not {dtype_name!r}; use Discrete")
        self.low: Any
        self.high: Any
        self.low, self.high = (
            None if bound is None else _compact(np.asarray(bound, dtype_name))
            for bound in (low, high)
        )
        if low is not None and high is not None and np.any(self.low > self.high):
            raise UsageError(f"Real needs low <= high; got low={low} and high={high}")

    def _limits(self) -> tuple[Any, Any]:
        return -np.inf if self.low is None else self.low, np.inf if self.high is None else self.high

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Real)
            and self.dtype_name == other.dtype_name
            and all(
                a is None or b is None or _same(a, b)
                for a, b in ((self.low, other.low), (self.high, other.high))
            )
        )

    def __repr__(self) -> str:
        return "<Real>"

    def __str__(self) -> str:
        return "R"


class Discrete(ScalarType):
    """An integer element that takes the ``n`` values from ``start`` to ``high``.

    ``n`` and ``start`` are numbers, or arrays that broadcast to the tensor's shape.

    >>> Discrete(3, start=-1).high
    1
    """

    def __init__(self, n: Any, dtype_name: str = "int64", *, start: Any = 0) -> None:
        dtype = np.dtype(dtype_name)
        if dtype.kind not in "iub":
            raise UsageError(f"Discrete needs an integer dtype, not {dtype_name!r}; use Real")
        self.dtype_name = dtype.name
        # Python ints, since the size of a dtype's full range does not fit that dtype.
        exact = np.frompyfunc(int, 1, 1)
        n, start = (exact(np.asarray(_compact(x), object)) for x in (n, start))
        high = start + n - 1
        lowest, highest = dtype_range(dtype)
        if np.any(n < 1):
            raise UsageError(f"Discrete needs n >= 1; got {n}")
        if np.any(start < lowest) or np.any(high > highest):
            raise UsageError(
                f"values from {start} to {high} do not fit {dtype.name}; use a wider dtype_name"
            )
        self.n: Any = n if isinstance(n, int) or np.any(n >= 2**63) else n.astype(np.int64)
        self.start: Any = start if isinstance(start, int) else start.astype(dtype)
        self.high: Any = high if isinstance(high, int) else _compact(high.astype(dtype))

    def _limits(self) -> tuple[Any, Any]:
        return self.start, self.high

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Discrete)
            and self.dtype_name == other.dtype_name
            and _same(self.n, other.n)
            and _same(self.start, other.start)
        )

    def __repr__(self) -> str:
        return f"<Discrete: {self}>"

    def __str__(self) -> str:
        return f"D{self.n}" + (f"(start={self.start})" if np.any(self.start) else "")


def dtype_range(dtype: np.dtype) -> tuple[int, int]:
    """The least and greatest value of an integer or bool dtype."""
    if dtype.kind == "b":
        return 0, 1
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)


class ValType:
    """A space: a tensor, an object, or a dict or tuple of spaces."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self}>"

    def __str__(self) -> str:
        return "?"


class TensorType(ValType):
    """An array of one element type. A batch of them has one more axis in front.

    >>> TensorType(Discrete(256, "uint8"), (64, 64, 3))
    <TensorType: D256[64,64,3]>
    """

    # Several Gymnasium spaces describe the same integer tensor. The adapter notes here which one
    # it was given, to give the same one back. It plays no part in equality.
    _origin: tuple[Any, ...] = ()

    def __init__(self, eltype: ScalarType, shape: tuple[int, ...]) -> None:
        if not isinstance(eltype, ScalarType):
            raise UsageError(f"eltype must be Real(...) or Discrete(...); got {eltype!r}")
        if not isinstance(shape, tuple | list) or any(size < 0 for size in shape):
            raise UsageError(f"shape must be a tuple of sizes, such as (4,); got {shape!r}")
        self.eltype = eltype
        self.shape = tuple(int(size) for size in shape)
        for name, value in vars(eltype).items():
            try:
                np.broadcast_to(value, self.shape)
            except ValueError:
                raise UsageError(
                    f"{name} has shape {np.shape(value)}, which does not fit shape {self.shape}"
                ) from None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, TensorType)
            and self.shape == other.shape
            and self.eltype == other.eltype
        )

    def __str__(self) -> str:
        return f"{self.eltype}[{','.join(map(str, self.shape))}]"


class ObjectType(ValType):
    """An opaque Python value, such as text, a graph or a sequence. A batch is an object array.

    ``space`` is the Gymnasium space that describes the value, if there is one; ``kind`` is the
    Python class that an action must have.
    """

    shape = ()

    def __init__(self, space: Any = None, *, kind: type = object) -> None:
        self.space = space
        self.kind = kind

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ObjectType) or self.kind is not other.kind:
            return False
        # A custom space without __eq__ would differ from its own twin in the next row.
        if all("__eq__" not in vars(cls) for cls in type(self.space).__mro__[:-1]):
            return type(self.space).__qualname__ == type(other.space).__qualname__
        return bool(self.space == other.space)

    def __str__(self) -> str:
        return "Object" if self.space is None else f"Object({type(self.space).__name__})"


class DictType(ValType):
    """A dict of spaces. For keys that are not strings, pass a mapping as the first argument.

    >>> DictType(speed=TensorType(Real(), ()), gear=discrete_scalar(5))["gear"]
    <TensorType: D5[]>
    """

    def __init__(self, mapping: Mapping[Any, ValType] | None = None, /, **types: ValType) -> None:
        self._types: dict[Any, ValType] = {**(mapping or {}), **types}

    def keys(self) -> KeysView[Any]:
        return self._types.keys()

    def values(self) -> ValuesView[ValType]:
        return self._types.values()

    def items(self) -> ItemsView[Any, ValType]:
        return self._types.items()

    def __getitem__(self, key: Any) -> ValType:
        return self._types[key]

    def __contains__(self, key: Any) -> bool:
        return key in self._types

    def __iter__(self) -> Iterator[Any]:
        return iter(self._types)

    def __len__(self) -> int:
        return len(self._types)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DictType) and self._types == other._types

    def __str__(self) -> str:
        return "Dict(" + ", ".join(f"{key}={space}" for key, space in self.items()) + ")"


class TupleType(ValType):
    """A tuple of spaces. A batch is a tuple of batches.

    >>> TupleType(discrete_scalar(32), discrete_scalar(11))
    <TupleType: Tuple(D32[], D11[])>
    """

    def __init__(self, *types: ValType) -> None:
        self._types = types

    def __getitem__(self, index: int) -> ValType:
        return self._types[index]

    def __iter__(self) -> Iterator[ValType]:
        return iter(self._types)

    def __len__(self) -> int:
        return len(self._types)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TupleType) and self._types == other._types

    def __str__(self) -> str:
        return "Tuple(" + ", ".join(map(str, self._types)) + ")"


def discrete_scalar(n: int) -> TensorType:
    """Return the space of a single integer from 0 to ``n - 1``."""
    return TensorType(Discrete(n), ())


def gym_kind(space: TensorType) -> tuple[Any, ...]:
    """The name of the Gymnasium space that stands for a tensor, and what else that needs."""
    eltype = space.eltype
    if space._origin or not isinstance(eltype, Discrete):
        return space._origin or ("Box",)
    dtype = np.dtype(eltype.dtype_name)
    if dtype.kind == "b" or np.max(eltype.n) > dtype_range(dtype)[1]:
        return ("Box",)
    if not space.shape:
        return ("Discrete",)
    return ("MultiDiscrete" if np.ndim(eltype.n) else "Box",)


def tensor_of(dtype: Any, shape: tuple[int, ...], low: Any = None, high: Any = None) -> TensorType:
    """The space of arrays from ``low`` to ``high``. A missing bound is the dtype's own."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return TensorType(Real(dtype.name, low=low, high=high), shape)
    if dtype.kind not in "iub":
        raise UsageError(f"a space holds numbers, not {dtype}; use ObjectType")
    low, high = (  # as Python ints, on which `high - low + 1` cannot overflow
        limit if bound is None or not np.size(bound) else np.asarray(_compact(bound), object) + 0
        for bound, limit in zip((low, high), dtype_range(dtype), strict=True)
    )
    return TensorType(Discrete(high - low + 1, dtype.name, start=low), shape)


def map_space(f: Callable[[Any], ValType], space: ValType) -> ValType:
    """``space`` with ``f(leaf)`` in place of each leaf, visited in their own order."""
    if isinstance(space, DictType):
        return DictType({key: map_space(f, child) for key, child in space.items()})
    if isinstance(space, TupleType):
        return TupleType(*(map_space(f, child) for child in space))
    return f(space)


def _is_tuple_node(x: Any) -> bool:
    # A tuple of plain numbers, such as a shape, stays a leaf as it is in gym3.
    return isinstance(x, TupleType) or (
        type(x) is tuple
        and (
            not x
            or any(hasattr(i, "__array__") or isinstance(i, dict) or _is_tuple_node(i) for i in x)
        )
    )


def multimap(f: Callable[..., Any], *xs: Any) -> Any:
    """Apply ``f`` to the matching leaves of spaces or values, and keep their structure.

    It descends into dicts and into tuples of arrays. Keys are visited in sorted order.

    >>> multimap(lambda a, b: a + b, {"x": 1, "y": {"z": 2}}, {"x": 10, "y": {"z": 20}})
    {'x': 11, 'y': {'z': 22}}
    """
    head = xs[0]
    if isinstance(head, dict | DictType):
        for x in xs[1:]:
            if not isinstance(x, dict | DictType) or x.keys() != head.keys():
                found = list(x) if isinstance(x, dict | DictType) else type(x).__name__
                raise SpaceError(f"expected a dict with the keys {list(head)}; got {found}")
        try:
            keys = sorted(head)
        except TypeError:
            keys = list(head)
        return {key: multimap(f, *(x[key] for x in xs)) for key in keys}
    if _is_tuple_node(head):
        for x in xs[1:]:
            if not isinstance(x, tuple | list | TupleType) or len(x) != len(head):
                raise SpaceError(f"expected a tuple of {len(head)} items; got {x!r}")
        return tuple(multimap(f, *items) for items in zip(*xs, strict=True))
    return f(*xs)
