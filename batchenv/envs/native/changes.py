"""Checks the new values that ``set_state`` and ``set_params`` are given, before any is stored."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from batchenv.core.calls import expect_per_row
from batchenv.core.layout import Leaf
from batchenv.envs.native.blueprint import Param, space_of
from batchenv.envs.native.memory import EVERY_GAME
from batchenv.errors import SpaceError, UsageError


class NewValues(NamedTuple):
    """One field's new values."""

    rows: Any  # an array of them, or a slice of all
    values: np.ndarray


class FieldCheck:
    """For the fields ``dtypes``, of what errors call ``name``. Some are ``params``."""

    def __init__(
        self, name: str, dtypes: Mapping[str, np.dtype], params: Mapping[str, Param], num: int
    ) -> None:
        self._name = name
        self._owner = "the state has" if name == "state" else "the params have"
        self._leaves = {k: Leaf(space_of(dtype), f"{name}[{k!r}]") for k, dtype in dtypes.items()}
        self._params = params
        self._num = num

    def __call__(
        self, dicts: Sequence[Any] | None, arrays: Mapping[str, Any]
    ) -> dict[str, NewValues]:
        """From a dict or ``None`` for each row; or from a value for each row, by field."""
        if dicts is not None and arrays:
            raise UsageError("give a dict for each row, or fields as keywords, but not both")
        if isinstance(dicts, Mapping):
            raise UsageError(
                f"{self._name} must be a list with a dict for each row; or give each field as a "
                "keyword, with a value for each row"
            )
        expect_per_row([] if dicts is None else [dicts], arrays, self._num)
        if dicts is None:
            for key in arrays:
                self._expect_known(key, ())
            return {
                key: NewValues(EVERY_GAME, self._fit(key, v, None)) for key, v in arrays.items()
            }
        gathered: dict[str, tuple[list[int], list[Any]]] = {}
        for row, fields in enumerate(dicts):
            if fields is not None and not isinstance(fields, dict | Mapping):
                got = type(fields).__name__
                raise UsageError(f"a row's {self._name} must be a dict; got {got}", [row])
            for key, value in (fields or {}).items():
                if key not in gathered:
                    self._expect_known(key, [row])
                    gathered[key] = [], []
                rows, values = gathered[key]
                rows.append(row)
                values.append(value)
        return {
            key: NewValues(np.array(rows), self._fit(key, values, rows))
            for key, (rows, values) in gathered.items()
        }

    def _expect_known(self, key: Any, rows: Sequence[int]) -> None:
        if key not in self._leaves:
            near = difflib.get_close_matches(str(key), self._leaves, 1)
            hint = f"did you mean {near[0]!r}?" if near else f"it has {list(self._leaves)}"
            raise UsageError(f"{self._owner} no field {key!r}; {hint}", rows)

    def _fit(self, key: str, values: Any, rows: list[int] | None) -> np.ndarray:
        leaf = self._leaves[key]
        try:
            array = _fit_rows(leaf, values)
            if key in self._params:
                _expect_within(leaf, array, self._params[key])
        except SpaceError as error:
            at_fault = error.rows if rows is None else [rows[index] for index in error.rows]
            raise SpaceError(error.message, at_fault) from None
        return array


def _fit_rows(leaf: Leaf, values: Any) -> np.ndarray:
    with contextlib.suppress(SpaceError, ValueError, TypeError):  # the slow way says which row
        array = np.asarray(values)
        # NumPy turns a list into floats if one item is, and large integers would lose bits.
        if array is values or array.dtype.kind != "f" or leaf.dtype.kind == "f":
            return leaf.fit(array, len(values)).astype(leaf.dtype, copy=False)
    array = np.empty((len(values), *leaf.shape), leaf.dtype)
    for row, value in enumerate(values):
        try:
            array[row] = leaf.fit(value, None)
        except SpaceError as error:
            raise SpaceError(error.message, [row]) from None
    return array


def _expect_within(leaf: Leaf, array: np.ndarray, param: Param) -> None:
    if array.size and not param.low <= array.min() <= array.max() <= param.high:
        index = tuple(np.argwhere(~((array >= param.low) & (array <= param.high)))[0])
        why = f"outside its range of {param.low:g} to {param.high:g}"
        raise SpaceError(f"{leaf.name} holds {array[index]}, {why}", index[:1])


def by_game(key: str, column: NewValues, agents: int) -> NewValues:
    """``column`` with an item for each game, whose rows must all have been given the same."""
    if agents == 1:
        return column
    rows = np.arange(len(column.values)) if column.rows is EVERY_GAME else column.rows
    games, starts, counts = np.unique(rows // agents, return_index=True, return_counts=True)
    values = column.values[starts]
    given, shared = column.values.reshape(len(rows), -1), values.repeat(counts, 0)
    shared = shared.reshape(given.shape)
    differs = ((given != shared) & (given == given)).any(axis=1)
    at_fault = [*rows[differs], *rows[starts][counts < agents]]
    if at_fault:
        raise UsageError(
            f"the {agents} rows of a game share its {key!r}, so give them all the same value",
            at_fault[:1],
        )
    return NewValues(EVERY_GAME if column.rows is EVERY_GAME else games, values)
