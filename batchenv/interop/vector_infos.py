"""Converts between a dict for each row and Gymnasium's one dict of arrays.

In that dict, ``infos["_key"]`` is a mask of the rows that have ``"key"``.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from batchenv.core.env import Env, expect_env
from batchenv.core.info import InfoParts, without_unread_frame
from batchenv.core.layout import Layout
from batchenv.core.snapshot import snapshot
from batchenv.errors import UsageError

_PYTHON_NUMBERS = (bool, int, float)
_USUAL_NUMBERS = frozenset({*_PYTHON_NUMBERS, np.float32, np.float64, np.int64})


def join_infos(infos: Iterable[tuple[int, dict[Any, Any]]], num: int) -> dict[Any, Any]:
    """From rows and their infos, what Gymnasium's vector envs would make of them.

    Those give a key the type of its first value, and so turn ``0.7`` into ``0`` after an int. Here
    a key gets a type that holds all its values.

    >>> join_infos([(0, {"x": 0}), (2, {"x": 0.7})], 3)
    {'x': array([0. , 0. , 0.7]), '_x': array([ True, False,  True])}
    """
    infos = list(infos)
    if len(infos) == 1 and (joined := _spread(*infos[0], num)) is not None:
        return joined
    columns: dict[Any, dict[int, Any]] = {}
    for row, info in infos:
        for key, value in info.items():
            if key in columns:
                columns[key][row] = value
            else:
                columns[key] = {row: value}
    joined = {}
    for key, column in columns.items():
        if f"_{key}" in columns:
            raise UsageError(
                f"an info has both {key!r} and '_{key}', but Gymnasium's vector envs use the "
                "second name for the mask of the first; rename one of them",
                columns[f"_{key}"],
            )
        joined[key] = _objects(column, num) if key == "final_obs" else _join_column(column, num)
        joined[f"_{key}"] = _mask(column, num)
    return joined


def _spread(row: int, info: dict[Any, Any], num: int) -> dict[Any, Any] | None:
    """Do as ``join_infos`` does, in half the time, if one row has an info and it has only numbers.
    That is so whenever an episode's statistics are reported."""
    mask = np.zeros(num, bool)
    mask[row] = True
    joined: dict[Any, Any] = {}
    for key, value in info.items():
        kind = type(value)
        if key == "final_obs" or f"_{key}" in info:
            return None
        if kind is dict:
            joined[key] = join_infos([(row, value)], num)
        elif kind in _USUAL_NUMBERS and (kind is not int or abs(value) < 2**63):
            joined[key] = array = np.zeros(num, kind)
            array[row] = value
        else:
            return None
        joined[f"_{key}"] = mask.copy()
    return joined


def join_columns(*parts: tuple[dict[str, np.ndarray], np.ndarray]) -> dict[str, Any]:
    """``join_infos``, from arrays by key, each set with a mask of the rows that it holds for."""
    joined: dict[str, Any] = {}
    for columns, mask in parts:
        count = mask.tobytes().count(1)
        for key, values in columns.items() if count else ():
            if key not in joined and count == len(mask):
                joined[key], joined[f"_{key}"] = values, mask.copy()
                continue
            rows = mask if values.ndim == 1 else mask.reshape(-1, *[1] * (values.ndim - 1))
            if key in joined:
                joined[key] = np.where(rows, values, joined[key])
                joined[f"_{key}"] |= mask
            else:
                joined[key] = np.where(rows, values, np.zeros((), values.dtype))
                joined[f"_{key}"] = mask.copy()
    return joined


def waiting_infos(parts: InfoParts, held: np.ndarray | None, num: int) -> dict[str, Any]:
    """Return the infos of a step. A row of ``held`` has had a reset instead, and gets its info."""
    columns, each, of_reset = parts
    if held is not None and (each or of_reset):
        flags = held.tolist()
        each = {row: info for row, info in each.items() if not flags[row]}
        each |= {row: info for row, info in of_reset.items() if info and flags[row]}
        each = dict(sorted(each.items()))
    infos = join_infos(each.items(), num) if each else {}
    if columns is None:
        return infos
    if held is None:
        return join_columns((columns.of_step, columns.has_step)) | infos
    stepped = columns.has_step > held
    return join_columns((columns.of_step, stepped), (columns.of_reset, held)) | infos


def same_step_infos(
    parts: InfoParts | None, ended: np.ndarray, last_ob: Any, ob_layout: Layout
) -> dict[str, Any]:
    """Return the infos of a step in which the rows of ``ended`` have also been reset."""
    num, rows = len(ended), ended.nonzero()[0].tolist()
    final_obs = np.empty(num, object)
    for row in rows:
        final_obs[row] = ob_layout.row(last_ob, row)
    final_info, current = {}, {}
    if parts is not None:
        current = waiting_infos(parts, ended, num)
        final_info = join_infos([(x, parts.of_step[x]) for x in rows if x in parts.of_step], num)
        if (columns := parts.columns) is not None:
            final_info = join_columns((columns.of_step, ended & columns.has_step)) | final_info
    return {
        "final_obs": final_obs,
        "_final_obs": ended,
        "final_info": final_info,
        "_final_info": ended.copy(),
        **current,
    }


def get_info_arrays(env: Env) -> dict[Any, Any]:
    """The infos of the last step as an array for each key, with a mask of the rows that have it
    under ``"_key"``. On a boundary they are the ended episode's, without ``"reset_info"``.

    Over a compiled or accelerated env in this process, no dict is made for any row.

    >>> import batchenv
    >>> env = batchenv.make("FrozenLake-v1", 2, is_slippery=False)
    >>> env.act([0, 0])
    >>> get_info_arrays(env)["prob"]
    array([1., 1.])
    """
    expect_env(env, "env")
    if (columns := env._info_columns()) is not None:
        return join_columns((columns.of_step, columns.has_step))
    infos = list(map(without_unread_frame, env.get_info()))
    for info in infos:
        info.pop("reset_info", None)
    return join_infos(enumerate(infos), env.num)


def _mask(column: dict[int, Any], num: int) -> np.ndarray:
    if len(column) == num:
        return _all_true(num).copy()
    mask = np.zeros(num, bool)
    for row in column:
        mask[row] = True
    return mask


@functools.lru_cache(maxsize=8)
def _all_true(num: int) -> np.ndarray:
    return np.ones(num, bool)


def _join_column(column: dict[int, Any], num: int) -> Any:
    values = list(column.values())
    kinds = set(map(type, values))
    if len(kinds) == 1 and (kind := type(values[0])) in _USUAL_NUMBERS:
        try:
            if len(values) == num:
                return np.array(values, kind)
            array = np.zeros(num, kind)
            for row, value in column.items():
                array[row] = value
            return array
        except OverflowError:
            return _objects(column, num)
    if kinds == {int, float} and len(values) == num and max(map(abs, values)) < 2**53:
        return np.array(values, float)
    if all(issubclass(kind, dict) for kind in kinds):
        return join_infos(column.items(), num)
    stacked = _stacked(values, kinds)
    if stacked is None:
        return _objects(column, num)
    if len(values) == num:
        return stacked
    array = np.zeros((num, *stacked.shape[1:]), stacked.dtype)
    array[list(column)] = stacked
    return array


def _stacked(values: list[Any], kinds: set[type]) -> np.ndarray | None:
    """``values`` as one array, if they are all numbers or all arrays, and it changes none."""
    if all(issubclass(kind, np.ndarray) for kind in kinds):
        if len({value.shape for value in values}) > 1:
            return None
        is_uniform = len({value.dtype for value in values}) == 1
    elif all(kind in _PYTHON_NUMBERS or issubclass(kind, np.number) for kind in kinds):
        is_uniform = len(kinds) == 1
    else:
        return None
    with contextlib.suppress(OverflowError, TypeError):
        array = np.array(values, int if kinds == {int} else None)
        # Python compares an int with a float exactly, and NumPy does not.
        if is_uniform or all(map(_is_kept, array, values)):
            return array
    return None


def _is_kept(stored: Any, value: Any) -> bool:
    given = np.asarray(value)
    return given.dtype.kind in "fc" or bool(stored.tolist() == given.tolist())


def _objects(column: dict[int, Any], num: int) -> np.ndarray:
    array = np.empty(num, object)
    for row, value in column.items():
        array[row] = value
    return array


def row_info(infos: Any, row: int) -> dict[Any, Any]:
    """One row's share of a dict of arrays, or of the list that ``DictInfoToList`` makes of one."""
    if isinstance(infos, list | tuple):
        return snapshot(dict(infos[row]))  # type: ignore[no-any-return]
    return dict(_row_items(infos, row))


def _row_items(infos: dict[Any, Any], row: int) -> Iterator[tuple[Any, Any]]:
    for key, values in infos.items():
        is_mask = isinstance(key, str) and key[:1] == "_" and key[1:] in infos
        mask = infos.get(f"_{key}")
        if is_mask or (mask is not None and not mask[row]):
            continue
        if isinstance(values, dict):
            yield key, row_info(values, row)
        else:
            is_column = isinstance(values, list | tuple) or np.ndim(values) > 0
            yield key, snapshot(values[row] if is_column else values)
