"""Exports a recording as a Minari dataset."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np

from batchenv.core.gym_spaces import to_gym_space
from batchenv.core.layout import Layout
from batchenv.core.snapshot import same
from batchenv.errors import BatchEnvError, RecordingError, UsageError
from batchenv.interop import gym_ids
from batchenv.recorders.episode_file import extras_of, named_leaves
from batchenv.recorders.loading import Trajectories, load_some
from batchenv.recorders.replay import why_not_makeable
from batchenv.recorders.space_text import load_space
from batchenv.registry.ids import is_gymnasium
from batchenv.system.extras import require
from batchenv.system.files import writing
from batchenv.types import (
    DictType,
    Discrete,
    ObjectType,
    Real,
    TensorType,
    TupleType,
    ValType,
    dtype_range,
)

_ROOT_VARIABLE = "MINARI_DATASETS_PATH"
_PURPOSE = "exporting to Minari"
_log = logging.getLogger("batchenv")


def export_minari(
    path: str | os.PathLike[str], name: str, *, unfinished: bool = False, trusted: bool = False
) -> Any:
    """Store the episodes at ``path`` as the local Minari dataset ``name``, and return it.

    ``name`` has the form ``"cartpole/random-v0"``. If it has no version, ``-v0`` is added. With
    ``unfinished``, incomplete episodes are included, and marked as truncated if their end is
    missing. Images are not compressed.
    """
    minari, spaces = require("minari", _PURPOSE), require("gymnasium.spaces", _PURPOSE)
    require("h5py", _PURPOSE)
    if not re.fullmatch(r"([-\w]{2,}/)*[-\w]+", name, re.ASCII):
        raise UsageError(f"a Minari name is like 'cartpole/random-v0'; got {name!r}")
    name += "" if re.search(r"-v\d+$", name) else "-v0"
    episodes = load_some(path, unfinished, trusted)
    ob_space, ac_space, origin = _survey(episodes)
    target = minari.storage.get_dataset_path(name)
    if target.exists():
        raise RecordingError(
            f"the Minari dataset {name} is already at {target}; choose another name"
        )
    buffers = _buffers(episodes, Layout(ob_space, "ob"), Layout(ac_space, "act"))
    try:
        with warnings.catch_warnings(), writing(target), _absolute_root():
            warnings.filterwarnings("ignore", module="minari")  # each piece of metadata we lack
            return minari.create_dataset_from_buffers(
                name,
                buffers,
                env=_spec(origin, trusted),
                observation_space=to_gym_space(_without_slashes(ob_space), spaces),
                action_space=to_gym_space(_without_slashes(ac_space), spaces),
                description="Recorded with batchenv",
                data_format="hdf5",
                jpeg_encoding=False,
            )
    except BaseException:
        shutil.rmtree(target, ignore_errors=True)  # half a dataset would pass for a whole one
        raise


def _absolute_root() -> contextlib.AbstractContextManager[Any]:
    """Minari joins a relative root to itself, and then misses its own files."""
    root = os.environ.get(_ROOT_VARIABLE)
    return mock.patch.dict(os.environ, {_ROOT_VARIABLE: os.path.abspath(root)} if root else {})


def _survey(episodes: Trajectories) -> tuple[ValType, ValType, Any]:
    """The spaces that all the episodes share, and the origin of the first if it is that of all."""
    texts: dict[str, set[str]] = {}
    head: Any = None
    has_changed_params = False
    for index, episode in episodes._numbered():
        origin = episode["origin"] or {}
        has_changed_params |= bool(origin.get("params"))
        kind = [origin.get(key) for key in ("id", "kwargs", "ob_space", "ac_space")]
        guesses = [_guess_space(episode[key], key, texts) for key in ("ob", "act")]
        for name, leaf in named_leaves(episode["last_ob"], "ob"):
            if isinstance(leaf, str):
                texts.setdefault(name, set()).add(leaf)
        head = head or (index, kind, guesses, episode["origin"])
        if not same(kind, head[1]) or (
            list(map(str, guesses)) != list(map(str, head[2])) and not origin
        ):
            raise RecordingError(
                f"{episodes.paths[index]} has a different env or arguments from "
                f"{episodes.paths[head[0]]}; a dataset holds one, so put them in separate "
                "directories"
            )
    for reason in episodes.damaged.values():
        _log.warning("left out: %s", reason)
    if head is None:
        raise RecordingError("every file is damaged")
    _, (_, _, *declared), guesses, origin = head
    ob_space, ac_space = (
        _with_texts(guess if text is None else load_space(text), key, texts)
        for key, text, guess in zip(("ob", "act"), declared, guesses, strict=True)
    )
    return ob_space, ac_space, None if has_changed_params else origin


def _guess_space(value: Any, name: str, texts: dict[str, set[str]]) -> ValType:
    """The widest space for values whose own is not known, as in gym3's files."""
    if isinstance(value, dict):
        return DictType({k: _guess_space(v, f"{name}[{k!r}]", texts) for k, v in value.items()})
    if isinstance(value, tuple):
        return TupleType(*(_guess_space(v, f"{name}[{i}]", texts) for i, v in enumerate(value)))
    if value.dtype.kind == "f":
        return TensorType(Real(value.dtype.name), value.shape[1:])
    if value.dtype.kind in "biu":
        low, high = dtype_range(value.dtype)
        return TensorType(Discrete(high - low + 1, value.dtype.name, start=low), value.shape[1:])
    if not all(isinstance(item, str) for item in value):
        raise RecordingError(f"Minari stores arrays and text, and {name} holds {value[0]!r:.80}")
    texts.setdefault(name, set()).update(value)
    return ObjectType()


def _with_texts(space: ValType, name: str, texts: dict[str, set[str]]) -> ValType:
    """Describe leaves such as MiniGrid's missions by the strings that were seen in them."""
    for leaf in Layout(space, name).leaves:
        if isinstance(leaf.space, ObjectType) and leaf.space.space is None:
            seen = texts[leaf.name]
            charset = "".join(sorted(set("".join(seen))))
            text = require("gymnasium.spaces", _PURPOSE).Text
            leaf.space.space = text(max(map(len, seen)), min_length=0, charset=charset)
    return space


def _spec(origin: Any, trusted: bool) -> Any:
    """What lets Minari's ``recover_environment`` make the env again, if it is Gymnasium's."""
    if (
        why_not_makeable(origin, trusted)
        or origin.get("wrappers")
        or not is_gymnasium(origin["id"])
    ):
        return None
    try:
        spec = gym_ids.find_spec(origin["id"])
    except BatchEnvError:
        return None
    if spec is None or not isinstance(spec.entry_point, str) or origin["kwargs"].get("atari"):
        return None
    try:
        kwargs = json.loads(json.dumps(origin["kwargs"], default=lambda value: value.tolist()))
    except (TypeError, AttributeError):
        _log.warning("the env's arguments are not JSON, so Minari will not be able to make it")
        return None
    limit = kwargs.pop("max_episode_steps", spec.max_episode_steps)
    spec = dataclasses.replace(spec, kwargs={**spec.kwargs, **kwargs}, max_episode_steps=limit)
    try:
        require("gymnasium", _PURPOSE).make(spec).close()
    except Exception as error:  # a twin takes arguments that the real env does not
        _log.warning("Minari will not be able to make the env: %s", error)
        return None
    return spec


def _buffers(episodes: Trajectories, ob_layout: Layout, ac_layout: Layout) -> Iterator[Any]:
    buffer = require("minari.data_collector", _PURPOSE).EpisodeBuffer
    warned = False
    left_out: set[Any] = set()
    for _, episode in episodes._numbered():
        origin = episode["origin"] or {}
        length = len(episode["reward"])
        truncated = episode["truncated"] or not origin.get("ended_by_env", True)
        obs = [list(leaf) for leaf in ob_layout.flatten(episode["ob"])]
        if episode["last_ob"] is not None:
            for values, last in zip(obs, ob_layout.flatten(episode["last_ob"]), strict=True):
                values.append(last)
        elif truncated:  # it will be bootstrapped from, so it cannot be made up
            length -= 1
        else:
            for values in obs:
                values.append(values[-1])
            if not warned:
                warned = True
                _log.warning(
                    "some episodes lack their last observation; the one before it is used instead"
                )
        if length:
            is_last = np.arange(length) == length - 1
            infos = [*episode["info"], episode["last_info"] or {}][: length + 1]
            for name in extras_of(episode):  # Minari has no other place for them
                pairs = zip(infos, [*episode[name], None], strict=False)
                infos = [{**info, name: value} for info, value in pairs]
            yield buffer(
                observations=_stack(ob_layout, obs),
                actions=_stack(
                    ac_layout, [leaf[:length] for leaf in ac_layout.flatten(episode["act"])]
                ),
                rewards=np.asarray(episode["reward"][:length]),
                terminations=is_last & (not truncated),
                truncations=is_last & truncated,
                infos=_info_columns(infos, left_out),
            )


def _without_slashes(value: Any) -> Any:
    """A space or a value with ``|`` for each ``/`` of its keys, which HDF5 would take for
    nesting."""
    if isinstance(value, DictType | dict):
        items = {str(key).replace("/", "|"): _without_slashes(x) for key, x in value.items()}
        if len(items) < len(value):
            raise RecordingError(f"Minari cannot tell the keys {list(value.keys())} apart")
        return DictType(items) if isinstance(value, DictType) else items
    if isinstance(value, TupleType | tuple):
        children = map(_without_slashes, value)
        return TupleType(*children) if isinstance(value, TupleType) else tuple(children)
    return value


def _stack(layout: Layout, columns: list[Any]) -> Any:
    pairs = zip(layout.leaves, columns, strict=True)
    leaves = [list(x) if leaf.is_object else np.asarray(x, leaf.dtype) for leaf, x in pairs]
    return _without_slashes(layout.build(leaves))


def _info_columns(infos: list[dict[str, Any]], left_out: set[Any]) -> dict[str, Any]:
    """As Minari stores infos: an array for each key, with NaN where a step lacks it."""
    columns: dict[str, Any] = {}
    column: Any
    for key in dict.fromkeys(key for info in infos for key in info):
        values = [info[key] for info in infos if key in info]
        if all(isinstance(value, dict) for value in values):
            column = _info_columns([info.get(key, {}) for info in infos], left_out) or None
        else:
            column = _column([info.get(key) for info in infos])
        if column is not None and isinstance(key, str) and key:
            columns[key] = column
        elif key not in left_out:
            left_out.add(key)
            _log.warning("the info %r is left out, since Minari stores only arrays of numbers", key)
    return _without_slashes(columns)  # type: ignore[no-any-return]


def _column(values: list[Any]) -> np.ndarray | None:
    try:
        blank = np.full(np.shape(next(x for x in values if x is not None)), np.nan)
        column = np.array([blank if value is None else value for value in values])
    except (ValueError, StopIteration):
        return None
    return column if column.dtype.kind in "biuf" else None
