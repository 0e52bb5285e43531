"""What a ``Dataset`` needs of the files of one format."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.errors import UsageError
from batchenv.recorders.datasets.trees import map_leaves
from batchenv.recorders.episode_file import DamagedFileError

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
    """The episodes of one archive, one directory of pickles, or one Minari dataset."""

    path: Path
    is_whole: np.ndarray  # for each episode; it is known without reading any
    index: np.ndarray  # an entry for each episode
    extras: list[str]  # it is complete once `index` has been read
    damaged: list[str]  # what could not be read at all

    def path_of(self, number: int) -> Path:
        """Return the name by which messages call an episode."""
        return Path(f"{self.path}#{number}")

    def file_of(self, number: int) -> Path:
        return self.path

    def split_values(self) -> np.ndarray:
        """Return what ``spread_evenly`` makes of numbers that the episodes have for good."""
        raise NotImplementedError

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


def spread_evenly(episodes: Any, rows: Any, series: Any) -> np.ndarray:
    """Return a number from 0 to 1 for each episode, from its own three numbers alone.

    Multiples of irrational numbers fill that range more evenly than random numbers would, and
    follow no period that a batch could have.
    """
    terms = zip((episodes, rows, series), ((5**0.5 - 1) / 2, 2**0.5 - 1, 3**0.5 - 1), strict=True)
    return sum(np.multiply(count, step) % 1 for count, step in terms) % 1  # type: ignore[return-value]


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
            f"these episodes have different spaces ({error}), so one batch cannot hold them; "
            "filter the dataset, or put them in separate directories"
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
