"""Pickles and Minari's datasets. They have no index, so making one reads and checks them
through."""

from __future__ import annotations

import functools
import json
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.errors import RecordingError
from batchenv.recorders.datasets.store import ENTRY, Store, spread_evenly
from batchenv.recorders.datasets.trees import map_leaves
from batchenv.recorders.episode_file import (
    DamagedFileError,
    UntrustedFileError,
    extras_of,
    named_leaves,
    read_episode,
    why_malformed,
)
from batchenv.system.extras import require


class _UnindexedStore(Store):
    @functools.cached_property
    def index(self) -> np.ndarray:  # type: ignore[override]
        """A damaged episode gets the length 0, and its fault is added to ``damaged``."""
        index = np.zeros(len(self.is_whole), ENTRY)
        for number in range(len(index)):
            try:
                episode = self.episode(number)
            except DamagedFileError as error:
                self.damaged.append(str(error))
                continue
            by_env = (episode["origin"] or {}).get("ended_by_env", True)
            is_cut = episode["truncated"] or not by_env
            total = np.sum(episode["reward"], dtype=np.float64)
            ending = not is_cut, is_cut, episode["last_ob"] is not None
            index[number] = len(episode["reward"]), total, episode["complete"], *ending
            self.extras = list(dict.fromkeys([*self.extras, *extras_of(episode)]))
        return index


class PickleStore(_UnindexedStore):
    def __init__(self, whole: list[Path], unfinished: list[Path], trusted: bool) -> None:
        self._paths = [*whole, *unfinished]
        self._directory = Path.cwd() if not self._paths[0].is_absolute() else Path()
        self._trusted = trusted
        self.path = self._paths[0].parent
        self.is_whole = np.arange(len(self._paths)) < len(whole)
        self.extras, self.damaged = [], []

    def path_of(self, number: int) -> Path:
        return self._paths[number]

    def file_of(self, number: int) -> Path:
        return self._directory / self._paths[number]  # the program may have left its directory

    def episode(self, number: int) -> dict[str, Any]:
        return read_episode(self.file_of(number), self._trusted)

    def split_values(self) -> np.ndarray:
        """A file's name is its prefix and its number, neither of which changes."""
        parts = [
            re.split(r"(\d{0,15})(?=\.[^.]*$|$)", path.name, maxsplit=1) for path in self._paths
        ]
        series = [
            zlib.crc32((prefix + suffix).encode(errors="replace")) for prefix, _, suffix in parts
        ]
        return spread_evenly(np.array([int(part[1] or 0) for part in parts]), 0, np.array(series))


def minari_directory(root: Path) -> Path | None:
    """That of the data, if ``root`` is a Minari dataset's directory."""
    return next((x for x in (root / "data", root) if (x / "metadata.json").is_file()), None)


class MinariStore(_UnindexedStore):
    """``ids`` are those of the episodes to take, as in a part from ``minari.split_dataset``."""

    def __init__(self, directory: Path, trusted: bool, ids: Sequence[int] | None) -> None:
        self.path = directory.absolute()
        self.extras, self.damaged = [], []
        try:
            about = json.loads((directory / "metadata.json").read_bytes())
            if not (trusted or about.keys() >= {"observation_space", "action_space"}):
                raise UntrustedFileError(
                    f"Minari would make the env of {directory} to learn its spaces, which could "
                    "run any code. If you trust it, pass trusted=True"
                )
            self._dataset = require("minari", "reading a Minari dataset").MinariDataset(self.path)
        except (ValueError, KeyError, AttributeError) as error:
            raise RecordingError(f"{directory} is not a Minari dataset: {error!r}") from error
        self._ids = np.arange(len(self._dataset)) if ids is None else np.array(ids, np.int64)
        self.is_whole = np.ones(len(self._ids), bool)

    def file_of(self, number: int) -> Path:
        return max((x for x in self.path.iterdir() if x.is_file()), key=lambda x: x.stat().st_size)

    def split_values(self) -> np.ndarray:
        return spread_evenly(self._ids, 0, 0)

    def episode(self, number: int) -> dict[str, Any]:
        name = f"episode {self._ids[number]} of {self.path}"
        try:
            data = self._dataset[int(self._ids[number])]
            obs = map_leaves(_as_array, data.observations)
            fault = _why_not_whole(data, obs)
            episode = {} if fault else _as_episode(data, obs)
        except Exception as error:
            raise DamagedFileError(f"{name} is damaged: {type(error).__name__}: {error}") from error
        if fault := fault or why_malformed(episode):
            raise DamagedFileError(f"{name} is damaged: {fault}")
        return episode


def _why_not_whole(data: Any, obs: Any) -> str | None:
    steps = len(data.rewards)
    for name, leaf in named_leaves(obs, "observations"):
        if len(leaf) != steps + 1:
            return f"it has {len(leaf)} {name} for {steps} rewards, and needs {steps + 1}"
    if not steps or not len(data.terminations) == len(data.truncations) == steps:
        return f"it has {len(data.terminations)} terminations for {steps} rewards"
    if np.any(data.terminations[:-1]) or np.any(data.truncations[:-1]):
        return "it has more steps after a terminated or truncated one"
    return None


def _as_episode(data: Any, obs: Any) -> dict[str, Any]:
    infos = [_info_at(data.infos or {}, step) for step in range(len(data.rewards) + 1)]
    return {
        "ob": map_leaves(lambda leaf: leaf[:-1], obs),
        "act": map_leaves(_as_array, data.actions),
        "reward": np.asarray(data.rewards),
        "info": infos[:-1],
        "version": 0,
        "last_ob": map_leaves(lambda leaf: leaf[-1], obs),
        "last_info": infos[-1],
        "truncated": not data.terminations[-1],
        "complete": True,
        "origin": None,
    }


def _as_array(leaf: Any) -> np.ndarray:
    return leaf if isinstance(leaf, np.ndarray) else np.fromiter(leaf, object, len(leaf))


def _info_at(columns: dict[str, Any], step: int) -> dict[str, Any]:
    return {
        key: _info_at(column, step) if isinstance(column, dict) else column[step]
        for key, column in columns.items()
        if isinstance(column, dict) or step < len(column)
    }
