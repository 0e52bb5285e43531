"""What a recording holds, in figures and as a plot."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.recorders.episode_file import extras_of, named_leaves
from batchenv.recorders.loading import load_some
from batchenv.system.extras import require
from batchenv.system.files import writing


def summarize(path: str | os.PathLike[str], trusted: bool) -> dict[str, Any]:
    """``returns`` and ``lengths`` are of the whole episodes, in order; the sizes are of all."""
    episodes = load_some(path, True, trusted)
    summary: dict[str, Any] = {"ids": {}, "arrays": {}, "returns": [], "lengths": []}
    summary |= dict.fromkeys(("episodes", "truncated", "unfinished", "steps", "bytes"), 0)
    summary["bytes"] = episodes._bytes()
    for _, episode in episodes._numbered():
        summary["steps"] += len(episode["reward"])
        summary["ids"][(episode["origin"] or {}).get("id")] = None
        for key in ("ob", "act", *extras_of(episode)):
            _add_arrays(summary["arrays"], key, episode[key])
        summary["episodes" if episode["complete"] else "unfinished"] += 1
        if episode["complete"]:
            summary["truncated"] += bool(episode["truncated"])
            summary["returns"].append(float(np.sum(episode["reward"], dtype=float)))
            summary["lengths"].append(len(episode["reward"]))
    summary["ids"] = [id for id in summary["ids"] if id is not None]
    summary["damaged"] = list(dict.fromkeys(episodes.damaged.values()))
    return summary


def _add_arrays(arrays: dict[str, dict[str, Any]], name: str, value: Any) -> None:
    for path, leaf in named_leaves(value, name):
        array = np.asarray(leaf)
        entry = {"dtype": str(array.dtype), "shape": array.shape[1:], "bytes": 0}
        arrays.setdefault(path, entry)["bytes"] += array.nbytes


def plot(summary: dict[str, Any], path: Path) -> None:
    figure = require("matplotlib.figure", "a plot").Figure(figsize=(7, 4.5), layout="constrained")
    upper, lower = figure.subplots(2, sharex=True)
    for axes, key in ((upper, "returns"), (lower, "lengths")):
        values = np.array(summary[key], float)
        axes.plot(values, ".", alpha=0.5, label="episode")
        if (window := len(values) // 10) > 1:
            smooth = np.convolve(values, np.ones(window) / window, "valid")
            axes.plot(
                np.arange(window - 1, len(values)), smooth, label=f"mean of the last {window}"
            )
        axes.set_ylabel(key[:-1])
    upper.set_title(", ".join(summary["ids"]), parse_math=False)
    upper.legend(fontsize="small")
    lower.set_xlabel("episode")
    lower.xaxis.get_major_locator().set_params(integer=True)
    with writing(path), path.open("xb") as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)
