"""Copies episodes from one format to another."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.recorders import episode_file
from batchenv.recorders.datasets import archive
from batchenv.recorders.datasets.chunks import Coding
from batchenv.recorders.datasets.trees import column_names, leaves_of, map_leaves
from batchenv.recorders.episode_file import BY_ENV, COMPLETE, ENDS, NO_LAST_OB, TRUNCATED, extras_of
from batchenv.recorders.tape import size_of
from batchenv.system.files import prepare_directory

_BLOCK_BYTES, _BLOCK_EPISODES = 1 << 24, 2048


def write_pickles(episodes: Iterable[dict[str, Any]], directory: str | os.PathLike[str]) -> None:
    files = episode_file.EpisodeFiles(prepare_directory(directory), "")
    for episode in episodes:
        files.write(episode)
    files.sync()


def write_dataset(episodes: Iterable[dict[str, Any]], directory: str | os.PathLike[str]) -> None:
    """Episodes whose arrays differ in their names, shapes or dtypes go to separate files."""
    path = prepare_directory(directory)
    writers: dict[str, _EpisodeWriter] = {}
    with contextlib.ExitStack() as stack:
        for episode in episodes:
            stored = {key: episode[key] for key in ("ob", "act", "reward", *extras_of(episode))}
            arrays = map_leaves(np.asarray, stored)
            kind = repr(map_leaves(lambda array: f"{array.dtype} {array.shape[1:]}", arrays))
            if kind not in writers:
                writers[kind] = stack.enter_context(
                    contextlib.closing(_EpisodeWriter(path, arrays))
                )
            writers[kind].add(episode, arrays)


class _EpisodeWriter:
    """Each episode is one piece, whose notes have all that its arrays and flags do not say."""

    def __init__(self, directory: Path, arrays: dict[str, Any]) -> None:
        trees = {stem: column_names(arrays[stem], stem) for stem in ("ob", "act")}
        self._extras = {name: f"extra.{i}" for i, name in enumerate(list(arrays)[3:])}
        self._tree = {**trees, "reward": "reward", **self._extras}
        self._file = archive.ArchiveWriter(directory, {**trees, "origins": []})
        self._count = 0
        self._clear()

    def _clear(self) -> None:
        self._pieces: list[tuple[Any, ...]] = []
        self._notes: dict[int, dict[str, Any]] = {}
        self._parts: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        self._infos: list[Any] = []
        self._bytes = 0

    def add(self, episode: dict[str, Any], arrays: dict[str, Any]) -> None:
        length, last_ob = len(episode["reward"]), episode["last_ob"]
        obs = leaves_of(self._tree["ob"], arrays["ob"])
        lasts = [x[-1] for x in obs] if last_ob is None else leaves_of(self._tree["ob"], last_ob)
        names = leaves_of(self._tree, self._tree)
        for name, values, last in itertools.zip_longest(
            names, leaves_of(self._tree, arrays), lasts
        ):
            record = np.zeros_like(values[:1])
            if last is not None:
                record[0] = last
            self._parts[name] += [values, record]
            self._bytes += values.nbytes
        self._infos += [*episode["info"], episode["last_info"]]
        self._bytes += size_of(episode["info"]) + size_of(episode["origin"])
        flags = ENDS + TRUNCATED * bool(episode["truncated"]) + COMPLETE * bool(episode["complete"])
        flags += BY_ENV * bool((episode["origin"] or {}).get("ended_by_env", True))
        flags += NO_LAST_OB * (last_ob is None)
        total = np.sum(arrays["reward"], dtype=np.float64)
        place = len(self._pieces)
        self._pieces.append((0, self._count, 0, length + 1, place, total, flags))
        stored = {*arrays, "info", "last_ob", "truncated", "complete"}
        self._notes[place] = {"episode": {k: v for k, v in episode.items() if k not in stored}}
        self._count += 1
        if self._bytes >= _BLOCK_BYTES or len(self._pieces) >= _BLOCK_EPISODES:
            self._write()

    def _write(self) -> None:
        columns: dict[str, tuple[Coding, Any]] = {}
        for name, parts in self._parts.items():
            values = np.concatenate(parts)
            columns[name] = Coding.for_values(values.dtype, values.shape[1:]), values
        if any(self._infos):
            columns["info"] = Coding.for_infos(self._infos), self._infos
        contents = archive.Contents(
            np.array(self._pieces, archive.PIECE), columns, self._extras, self._notes
        )
        self._clear()
        self._file.append(contents)

    def close(self) -> None:
        if self._pieces:
            self._write()
        self._file.close()
