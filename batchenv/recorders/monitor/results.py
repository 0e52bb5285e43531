"""Reads a monitor's directory, be it ours or gym's."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from batchenv.errors import RecordingError
from batchenv.recorders.monitor.stats_file import COLUMNS

PREFIX, VERSION = "openaigym", 1
_LARGEST_FILE = 1 << 31


def manifests_in(directory: Path) -> list[Path]:
    return sorted(directory.glob(f"{PREFIX}.manifest.*.manifest.json"))


def read_json(path: Path) -> dict[str, Any]:
    for tries_left in (2, 1, 0):  # a run may be adding to it just as it is read
        try:
            if path.stat().st_size > _LARGEST_FILE:
                raise ValueError(f"it is over the limit of {_LARGEST_FILE:,} bytes")
            if isinstance(found := json.loads(path.read_bytes()), dict):
                return found
            raise ValueError("it is not a JSON object")
        except (OSError, ValueError, RecursionError) as error:
            if not tries_left:
                raise RecordingError(f"cannot read {path}: {error}") from error
    raise AssertionError


def load_results(directory: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the results of every run in a Monitor's directory, with the same keys as in gym.

    ``timestamps``, ``episode_lengths``, ``episode_rewards``, ``episode_types`` and ``data_sources``
    have an item for each episode, in the order in which the episodes ended. ``videos`` pairs each
    video file with its ``.meta.json``.
    """
    place = Path(directory).expanduser()
    if not (manifests := manifests_in(place)):
        raise RecordingError(f"there are no results of a Monitor in {place}")
    rows: list[tuple[Any, ...]] = []
    videos = []
    starts = []
    infos = []
    for source, path in enumerate(manifests):
        manifest = read_json(path)
        try:
            if manifest.get("batchenv_version", VERSION) > VERSION:
                raise ValueError("a newer batchenv wrote it; upgrade")
            stats = read_json(place / Path(manifest["stats"]).name)
            videos += [
                tuple(str(place / Path(name).name) for name in pair) for pair in manifest["videos"]
            ]
            infos.append(manifest["env_info"])
            if infos[-1].get("env_id") != infos[0].get("env_id"):
                raise ValueError(
                    f"it is of {infos[-1].get('env_id')}, and others of {infos[0].get('env_id')}"
                )
            times = list(map(float, stats["timestamps"]))
            stats.setdefault("episode_types", ["t"] * len(times))  # the oldest have none
            if min(len(stats[name]) for name in COLUMNS) < len(times):
                raise ValueError("its lists of statistics differ in length")
            rows += zip(
                times, *(stats[name] for name in COLUMNS[1:]), [source] * len(times), strict=False
            )
            starts += [float(stats["initial_reset_timestamp"])] if times else []
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            what = f"it has no {error}" if isinstance(error, KeyError) else error
            raise RecordingError(f"cannot read the run of {path}: {what}") from error
    rows.sort(key=lambda row: row[0])
    return {
        "manifests": list(map(str, manifests)),
        "env_info": infos[0],
        **{name: [row[i] for row in rows] for i, name in enumerate((*COLUMNS, "data_sources"))},
        "initial_reset_timestamps": starts,
        "initial_reset_timestamp": min(starts, default=0),
        "videos": videos,
    }
