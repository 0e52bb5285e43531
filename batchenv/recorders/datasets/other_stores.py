"""Pickles and Minari's datasets, for a ``Dataset``."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.errors import RecordingError
from batchenv.recorders.datasets.store import Store
from batchenv.recorders.datasets.trees import map_leaves
from batchenv.recorders.episode_file import DamagedFileError, UntrustedFileError, read_episode
from batchenv.system.extras import require


class PickleStore(Store):
    """They have no index, so each is read once as it is opened."""

    def __init__(self, paths: list[Path], trusted: bool) -> None:
        self._trusted = trusted
        self._paths: list[Path] = []
        self.damaged = []

        def readable() -> Any:
            for path in paths:
                try:
                    yield read_episode(path, trusted)
                    self._paths.append(path.absolute())
                except DamagedFileError as error:
                    self.damaged.append(str(error))

        self._build_index(readable())

    def episode(self, number: int) -> dict[str, Any]:
        return read_episode(self._paths[number], self._trusted)


def minari_directory(root: Path) -> Path | None:
    """That of the data, if ``root`` is a Minari dataset's directory."""
    return next((x for x in (root / "data", root) if (x / "metadata.json").is_file()), None)


class MinariStore(Store):
    def __init__(self, directory: Path, trusted: bool) -> None:
        self._directory = directory.absolute()
        self.damaged = []
        try:
            about = json.loads((directory / "metadata.json").read_bytes())
            if not (trusted or about.keys() >= {"observation_space", "action_space"}):
                raise UntrustedFileError(
                    f"Minari would make the env of {directory} to learn its spaces, which could "
                    "run any code. If you trust it, pass trusted=True"
                )
            self._dataset = require("minari", "reading a Minari dataset").MinariDataset(
                self._directory
            )
        except (ValueError, KeyError, AttributeError) as error:
            raise RecordingError(f"{directory} is no Minari dataset: {error!r}") from error
        self._build_index(map(self.episode, range(len(self._dataset))))

    def episode(self, number: int) -> dict[str, Any]:
        data = self._dataset[number]
        obs = map_leaves(_as_array, data.observations)
        length = len(data.rewards)
        infos = [_info_at(data.infos or {}, step) for step in range(length + 1)]
        has_ended = bool(data.terminations[-1] or data.truncations[-1])
        return {
            "ob": map_leaves(lambda leaf: leaf[:-1], obs),
            "act": map_leaves(_as_array, data.actions),
            "reward": np.asarray(data.rewards),
            "info": infos[:-1],
            "version": 0,
            "last_ob": map_leaves(lambda leaf: leaf[-1], obs),
            "last_info": infos[-1],
            "truncated": not (has_ended and data.terminations[-1]),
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
