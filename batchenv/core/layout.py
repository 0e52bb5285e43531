"""Flattens a space into leaves once, so that a step can check and move values without recursion."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchenv import types_np
from batchenv.core.snapshot import snapshot
from batchenv.errors import SpaceError, UsageError
from batchenv.types import (
    DictType,
    Discrete,
    ObjectType,
    TensorType,
    TupleType,
    ValType,
    dtype_range,
)

RowWriter = Callable[[int, Any], None]


class Reals(enum.IntEnum):
    """Which continuous actions an env accepts, from the most permissive to the strictest."""

    UNCHECKED = -1  # the range of discrete actions is not checked either
    ANY = 0
    NOT_NAN = 1
    IN_BOUNDS = 2  # within the bounds, and finite


class Leaf:
    """One array of a space. ``name`` is its name in errors, such as ``action['arm'][0]``."""

    def __init__(self, space: TensorType | ObjectType, name: str) -> None:
        self.space = space
        self.name = name
        self.shape: tuple[int, ...] = space.shape
        self.dtype = types_np.dtype(space)
        self.is_object = isinstance(space, ObjectType)

    def fit(self, value: Any, num: int | None, *, whole_floats: bool = True) -> np.ndarray:
        """Return ``value`` as an array that can be cast to this leaf, losing only float precision.

        ``num`` is the number of rows, or ``None`` for a single row's value.
        """
        shape = self.shape if num is None else (num, *self.shape)
        if self.is_object and num is not None:
            return self._fit_objects(value, num)
        try:
            array = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise self._ragged(value, num, error) from None
        if array.dtype.kind not in "biuf":
            found = type(value).__name__ if array.ndim == 0 else f"dtype {array.dtype}"
            raise SpaceError(f"{self.name} must be numbers of shape {shape}; got {found}")
        if array.shape == () and shape == (1,) and num == 1:  # gym3's programs write `act(0)`
            array = array.reshape(1)
        if array.shape != shape:
            note = "" if num is None else f" (one item for each of the {num} rows)"
            raise SpaceError(f"{self.name} must have shape {shape}{note}; got {array.shape}")
        if self.dtype.kind == "f" or np.can_cast(array.dtype, self.dtype):
            return array
        with np.errstate(invalid="ignore"):
            cast = array.astype(self.dtype)
        lost = (cast != array) | ((cast < 0) != (array < 0))
        if lost.any():
            raise self._refuse(array, lost, num, f"which {self.dtype} cannot hold")
        if array.dtype.kind == "f" and array.size and not whole_floats:
            raise SpaceError(
                f"{self.name} must be integers; got {array.dtype}. "
                f"Convert it with .astype(np.{self.dtype})"
            )
        return cast

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each element's lower and upper bound. Unbounded floats get the finite limits."""
        eltype: Any = getattr(self.space, "eltype", None)
        if isinstance(eltype, Discrete):
            low, high = eltype.start, eltype.high
        else:
            largest = np.finfo(self.dtype).max
            low = -largest if eltype.low is None else np.maximum(eltype.low, -largest)
            high = largest if eltype.high is None else np.minimum(eltype.high, largest)
        return np.full(self.shape, low, self.dtype), np.full(self.shape, high, self.dtype)

    def expect_in_range(self, batch: np.ndarray, num: int) -> None:
        """Raise a ``SpaceError`` if any value is outside ``bounds``."""
        low, high = self.bounds()
        if self.dtype.kind == "f":
            with np.errstate(over="ignore"):
                batch = batch.astype(self.dtype)
        outside = ~((batch >= low) & (batch <= high))
        if outside.any():
            index = tuple(np.argwhere(outside)[0])
            fix = "; clip it first" if self.dtype.kind == "f" else ""
            why = f"outside its range of {low[index[1:]]!s} to {high[index[1:]]!s}{fix}"
            raise self._refuse(
                batch, outside, num, why if np.isfinite(batch[index]) else "which is not finite"
            )

    def _refuse(self, array: np.ndarray, bad: np.ndarray, num: int | None, why: str) -> SpaceError:
        """Return the error for the first element of ``array`` where ``bad`` is true."""
        index = tuple(np.argwhere(bad)[0])
        rows = () if num is None else index[:1]
        return SpaceError(f"{self.name} holds {array[index]!s}, {why}", rows)

    def _ragged(self, value: Any, num: int | None, error: Exception) -> SpaceError:
        if num is not None and isinstance(value, list | tuple):
            for row, item in enumerate(value):
                try:
                    self.fit(item, None)
                except SpaceError as cause:
                    return SpaceError(cause.message, [row])
        return SpaceError(f"{self.name} cannot be read as an array: {error}")

    def _fit_objects(self, value: Any, num: int) -> np.ndarray:
        is_batch = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        if not is_batch or len(value) != num:
            raise SpaceError(f"{self.name} must be a list of {num} items, one for each row")
        array = np.empty(num, object)
        for row, item in enumerate(value):
            array[row] = item
        return array

    def batch_writer(self, out: np.ndarray) -> Callable[[Any], None]:
        """Return a function that checks a whole batch and stores it in ``out``."""
        dtype, shape = self.dtype, out.shape

        def write(value: Any) -> None:
            if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
                value = self.fit(value, shape[0])
            out[...] = value

        return write

    def row_writer(self, out: np.ndarray) -> RowWriter:
        """Return a function that checks one row's value and stores a copy of it in ``out``."""
        dtype = self.dtype
        shape = self.shape
        fit = self.fit

        def write_object(row: int, value: Any) -> None:
            out[row] = snapshot(value)

        def write_array(row: int, value: Any) -> None:
            if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
                value = fit(value, None)
            out[row] = value

        if self.is_object:
            return write_object
        if shape or dtype.kind == "f":
            return write_array
        low, high = dtype_range(dtype)
        exact = dtype.type

        def write_integer(row: int, value: Any) -> None:
            kind = type(value)
            if kind is exact or (kind is int and low <= value <= high):
                out[row] = value
            else:
                out[row] = fit(value, None)

        return write_integer


class Layout:
    """Converts between the nested values of ``space`` and a list of leaves in a fixed order."""

    def __init__(self, space: ValType, name: str) -> None:
        self._arguments = space, name
        self.leaves: list[Leaf] = []
        self.is_leaf = not isinstance(space, DictType | TupleType)
        self._flatten, self._build = self._plan(space, name)
        is_flat = isinstance(space, DictType) and not any(
            isinstance(child, DictType | TupleType) for child in space.values()
        )
        self._flat_keys = list(space) if is_flat else None  # type: ignore[call-overload]

    def __reduce__(self) -> tuple[Any, ...]:
        return Layout, self._arguments

    def flatten(self, value: Any) -> list[Any]:
        """Return the leaves of ``value``. Raise an error if it is not nested like the space."""
        if self.is_leaf:
            return [value]
        out: list[Any] = []
        self._flatten(value, out)
        return out

    def build(self, leaves: Sequence[Any]) -> Any:
        """Return the nested value that has these leaves."""
        if self.is_leaf:
            return leaves[0]
        if self._flat_keys is not None:
            return dict(zip(self._flat_keys, leaves))  # noqa: B905 (strict would double the cost)
        return self._build(iter(leaves))

    def row(self, batch: Any, row: int) -> Any:
        """Return a copy of one row of a batch."""
        if self.is_leaf:
            return snapshot(batch[row])
        return self.build([snapshot(leaf[row]) for leaf in self.flatten(batch)])

    def rows(self, arrays: Sequence[np.ndarray], num: int) -> list[Any]:
        """Return each row's value, as views of ``arrays``."""
        return [self.build([array[row] for array in arrays]) for row in range(num)]

    def batch_of_one(self, value: Any) -> Any:
        """Return one row's value as a batch of one."""
        pairs = zip(self.leaves, self.flatten(value), strict=True)
        return self.build([leaf.fit([item], 1, whole_floats=False) for leaf, item in pairs])

    def batch_writer(self, out: Sequence[np.ndarray]) -> Callable[[Any], None]:
        """Return a function that checks a whole batch and stores it in ``out``."""
        writers = [leaf.batch_writer(array) for leaf, array in zip(self.leaves, out, strict=True)]
        if self.is_leaf:
            return writers[0]

        def write(batch: Any) -> None:
            for writer, value in zip(writers, self.flatten(batch), strict=True):
                writer(value)

        return write

    def row_writer(self, out: Sequence[np.ndarray]) -> RowWriter:
        """Return a function that checks one row's value and stores a copy of it in ``out``."""
        writers = [leaf.row_writer(array) for leaf, array in zip(self.leaves, out, strict=True)]
        if self.is_leaf:
            return writers[0]
        flatten = self.flatten

        def write(row: int, value: Any) -> None:
            for writer, item in zip(writers, flatten(value), strict=True):
                writer(row, item)

        return write

    def _plan(
        self, space: ValType, name: str
    ) -> tuple[Callable[[Any, list[Any]], None], Callable[[Iterator[Any]], Any]]:
        if isinstance(space, TensorType | ObjectType):
            self.leaves.append(Leaf(space, name))
            return (lambda value, out: out.append(value)), next
        if not isinstance(space, DictType | TupleType):
            raise UsageError(
                f"the space of {name} must be one of batchenv.types; got {space!r}. "
                "For a Gymnasium env, use FromGymEnv"
            )
        is_dict = isinstance(space, DictType)
        keys: Any = space.keys() if isinstance(space, DictType) else range(len(space))
        children = [(key, *self._plan(space[key], f"{name}[{key!r}]")) for key in keys]

        def flatten(value: Any, out: list[Any]) -> None:
            if is_dict:
                if not isinstance(value, dict | Mapping) or value.keys() != keys:
                    found = list(value) if isinstance(value, Mapping) else type(value).__name__
                    raise SpaceError(f"{name} must be a dict with keys {list(keys)}; got {found}")
            elif not _is_sequence(value) or len(value) != len(keys):
                size = f" of {len(value)}" if _is_sequence(value) else ""
                raise SpaceError(
                    f"{name} must be a tuple of {len(keys)}; got {type(value).__name__}{size}"
                )
            for key, flatten_child, _ in children:
                flatten_child(value[key], out)

        def build(leaves: Iterator[Any]) -> Any:
            if is_dict:
                return {key: build_child(leaves) for key, _, build_child in children}
            return tuple([build_child(leaves) for _, _, build_child in children])

        return flatten, build


def plain_form(space: ValType) -> Callable[[Any], Any] | None:
    """Return an object space's function to check a value and convert it to plain data, if any."""
    return getattr(getattr(space, "space", None), "as_plain_data", None)


def _is_sequence(value: Any) -> bool:
    # Some envs return a row's tuple as a vector. A matrix is rejected, since either axis could be
    # the tuple's.
    return isinstance(value, tuple | list) or getattr(value, "ndim", 0) == 1


_FEW_ROWS, _FEW_CHOICES = 24, 256


class ActionCheck:
    """Validates a batch of actions: its structure, shapes, types and the range of integers.

    ``reals`` says which continuous actions are accepted.

    Calling it returns the leaves as arrays. They may be the caller's own arrays, and may still need
    a cast.
    """

    def __init__(self, space: ValType, num: int, reals: Reals = Reals.ANY) -> None:
        self._arguments = space, num, reals
        self.layout = Layout(space, "action")
        self._checks = [_leaf_check(leaf, num, reals) for leaf in self.layout.leaves]
        self._only = self._checks[0] if self.layout.is_leaf else None

    def __reduce__(self) -> tuple[Any, ...]:
        return ActionCheck, self._arguments

    def __call__(self, ac: Any) -> list[np.ndarray]:
        if self._only is not None:
            return [self._only(ac)]
        values = self.layout.flatten(ac)
        return [check(value) for check, value in zip(self._checks, values, strict=True)]


def _leaf_check(leaf: Leaf, num: int, reals: Reals) -> Callable[[Any], np.ndarray]:
    space = leaf.space
    dtype = leaf.dtype
    shape = (num, *leaf.shape)

    if isinstance(space, ObjectType):
        kind = space.kind
        own_copy = plain_form(space) or snapshot

        def check_objects(value: Any) -> np.ndarray:
            array = leaf.fit(value, num)
            for row, item in enumerate(array):
                if not isinstance(item, kind):
                    raise SpaceError(f"{leaf.name} must be {kind.__name__}; got {item!r}", [row])
                try:
                    array[row] = own_copy(item)
                except SpaceError as error:
                    raise SpaceError(error.message, [row]) from None
            return array

        return check_objects

    is_discrete = isinstance(space.eltype, Discrete) and reals is not Reals.UNCHECKED
    ranged = (reals is Reals.IN_BOUNDS or is_discrete) and space.size > 0
    refuses_nan = reals is Reals.NOT_NAN and not is_discrete
    # Values between these are valid for every element, so they need no elementwise comparison.
    low, high = (leaf.bounds()[0].max().item(), leaf.bounds()[1].min().item()) if ranged else (0, 0)
    # For a few rows of discrete actions, a lookup in a set of Python ints is fastest.
    are_few = is_discrete and shape == (num,) and num <= _FEW_ROWS and high - low < _FEW_CHOICES
    choices = frozenset(range(low, high + 1)) if are_few else None

    def check_numbers(value: Any) -> np.ndarray:
        if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
            value = leaf.fit(value, num, whole_floats=False)
        if choices is not None and choices.issuperset(value.tolist()):
            return value  # type: ignore[no-any-return]
        # argmin and argmax skip the ufunc machinery of min and max: 5 times faster on few rows.
        if ranged and not low <= value.item(value.argmin()) <= value.item(value.argmax()) <= high:
            leaf.expect_in_range(value, num)
        if refuses_nan and np.isnan(value).any():
            rows = np.isnan(value).reshape(num, -1).any(axis=1).nonzero()[0]
            raise SpaceError(f"{leaf.name} holds NaN", rows)
        return value  # type: ignore[no-any-return]

    return check_numbers
