"""What a ``Dataset`` needs of the files of one format."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from batchenv.errors import UsageError
from batchenv.recorders.datasets.trees import map_leaves
from batchenv.recorders.episode_file import DamagedFileError, extras_of

ENTRY = np.dtype(
    [
        ("length", np.int64),
        ("return", np.float64),
        ("complete", bool),
        ("terminated", bool),
        ("truncated", bool),  # which here is also true of an episode that is unfinished
        ("has_last_ob", bool),
    ]
)
STORED_KEYS = ("ob", "next_ob", "act", "reward")


class LostEpisodesError(DamagedFileError):
    """``episodes`` are those of its store that the damage costs."""

    episodes: Sequence[int] = ()


class Store:
    """``index`` has an entry for each episode. ``damaged`` says what could not be read at all."""

    index: np.ndarray
    extras: list[str]
    damaged: list[str]

    def episode(self, number: int) -> dict[str, Any]:
        raise NotImplementedError

    def windows(
        self, episodes: np.ndarray, starts: np.ndarray, size: int, keys: Collection[str]
    ) -> dict[str, Any]:
        """``size`` steps from each start. Where a last observation is not known, the one before it
        stands in. This way reads each episode whole."""
        result: dict[str, Any] = {}
        for number in np.unique(episodes).tolist():
            episode, chosen = self._episode_or_loss(number), np.flatnonzero(episodes == number)
            steps = starts[chosen, None] + np.arange(size)
            for key in keys:
                if key != "next_ob" and key not in episode:
                    raise UsageError(f"episode {number} has no {key!r}; choose others with keys=")
                part = _next_obs(episode, steps) if key == "next_ob" else _take(episode[key], steps)
                result[key] = scatter(result.get(key), part, chosen, len(episodes))
        return result

    def _episode_or_loss(self, number: int) -> dict[str, Any]:
        try:
            return self.episode(number)
        except DamagedFileError as error:
            loss = LostEpisodesError(error.message)
            loss.episodes = [number]
            raise loss from error

    def _build_index(self, episodes: Any) -> None:
        entries = []
        self.extras = []
        for episode in episodes:
            by_env = (episode["origin"] or {}).get("ended_by_env", True)
            is_cut = episode["truncated"] or not by_env
            total = np.sum(episode["reward"], dtype=np.float64)
            has_last = episode["last_ob"] is not None
            entries.append(
                (len(episode["reward"]), total, episode["complete"], not is_cut, is_cut, has_last)
            )
            self.extras = list(dict.fromkeys([*self.extras, *extras_of(episode)]))
        self.index = np.array(entries, ENTRY)


def scatter(whole: Any, part: Any, places: np.ndarray, count: int) -> Any:
    """``whole``, or a new one of ``count`` windows, with ``part`` in ``places``."""

    def put(values: np.ndarray, target: np.ndarray) -> np.ndarray:
        if target.shape[1:] != values.shape[1:]:
            raise ValueError(f"{target.shape[2:]} and {values.shape[2:]}")
        target = target.astype(np.result_type(target, values), copy=False)
        target[places] = values
        return target

    if whole is None:
        whole = map_leaves(lambda x: np.zeros((count, *x.shape[1:]), x.dtype), part)
    try:
        if map_leaves(type, whole) != map_leaves(type, part):
            raise ValueError("they are nested differently")
        return map_leaves(put, part, whole)
    except ValueError as error:
        raise UsageError(
            f"these episodes are of different spaces ({error}), so one batch cannot hold them; "
            "filter the dataset, or move them apart"
        ) from None


def _take(value: Any, steps: np.ndarray) -> Any:
    return map_leaves(lambda leaf: np.asarray(leaf)[steps], value)


def _next_obs(episode: dict[str, Any], steps: np.ndarray) -> Any:
    length = len(episode["reward"])
    following = _take(episode["ob"], np.minimum(steps + 1, length - 1))

    def put_last(leaf: np.ndarray, last: Any) -> None:
        for place in np.argwhere(steps == length - 1):
            leaf[tuple(place)] = last

    if episode["last_ob"] is not None:
        map_leaves(put_last, following, episode["last_ob"])
    return following
