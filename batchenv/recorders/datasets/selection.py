"""Some episodes of a recording with their index, from which windows of steps are read."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from batchenv.recorders.datasets.store import ENTRY, LostEpisodesError, scatter
from batchenv.recorders.datasets.trees import map_leaves
from batchenv.recorders.loading import Trajectories

FLAGS = ("terminated", "truncated", "has_next_ob")


class Selection:
    """Its episodes never change, so one thread may read it while another opens the recording anew.

    ``split_values`` has a number from 0 to 1 for each episode, which depends on nothing else in the
    recording. The numbers are spread evenly, so a threshold on them takes its share of any part.
    """

    def __init__(self, episodes: Trajectories) -> None:
        self._stores = stores = episodes._stores
        self._starts = episodes._starts
        self._all_entries = np.concatenate([np.zeros(0, ENTRY), *(x.index for x in stores)])
        self._is_lost = np.zeros(len(self._all_entries), bool)  # which its parts share
        self.extras = list(dict.fromkeys(name for store in stores for name in store.extras))
        self.damaged = [reason for store in stores for reason in store.damaged]
        self._choose(episodes._take(self._all_entries["length"][episodes._numbers] > 0))
        values = np.concatenate([np.zeros(0), *(store.split_values() for store in stores)])
        self.split_values = values[self.episodes._numbers]

    def _choose(self, episodes: Trajectories) -> None:
        self.episodes = episodes
        self.entries = self._all_entries[episodes._numbers]
        self.knows_every_ob = bool(self.entries["has_last_ob"].all())
        self._window_ends: dict[tuple[int, bool], np.ndarray] = {}

    def take(self, chosen: Any) -> Selection:
        part = copy.copy(self)
        part._choose(self.episodes._take(chosen))
        part.split_values = self.split_values[chosen].ravel()
        return part

    def leave_out(self, error: LostEpisodesError) -> None:
        self._is_lost[error.episodes] = True
        self._window_ends = {}

    def window_ends(self, size: int, keys: list[str]) -> np.ndarray:
        """Return 0, and then for each episode the number of windows up to and with its own."""
        key = size, "next_ob" in keys
        ends = self._window_ends.get(key)
        if ends is None:
            # A learner bootstraps from the observation after a truncation, so it cannot be made up.
            is_unknown = self.entries["truncated"] & ~self.entries["has_last_ob"] & key[1]
            counts = np.maximum(self.entries["length"] - is_unknown - size + 1, 0)
            ends = np.cumsum(np.append(0, counts * ~self._is_lost[self.episodes._numbers]))
            self._window_ends[key] = ends
        return ends

    def read(
        self, numbers: np.ndarray, ends: np.ndarray, window: int | None, keys: list[str]
    ) -> dict[str, Any]:
        """Return the windows that have those ``numbers``, as ``ends`` counts them."""
        size = window or 1
        chosen = np.searchsorted(ends, numbers, "right") - 1
        episodes, starts = self.episodes._numbers[chosen], numbers - ends[chosen]
        batch = self._read_stored(episodes, starts, size, [k for k in keys if k not in FLAGS])
        entries = self.entries[chosen]
        is_at_end = starts + size == entries["length"]
        for key in FLAGS:
            if key in keys:
                batch[key] = np.full((len(numbers), size), key == "has_next_ob")
                batch[key][is_at_end, -1] = entries[key.replace("next", "last")][is_at_end]
        batch = {key: batch[key] for key in keys}
        return batch if window else map_leaves(lambda array: array[:, 0], batch)  # type: ignore[no-any-return]

    def _read_stored(
        self, episodes: Any, starts: Any, size: int, keys: list[str]
    ) -> dict[str, Any]:
        owners = np.searchsorted(self._starts, episodes, "right") - 1
        batch = None
        for owner in np.unique(owners).tolist():
            places, first = np.flatnonzero(owners == owner), self._starts[owner]
            try:
                part = self._stores[owner].windows(
                    episodes[places] - first, starts[places], size, keys
                )
            except LostEpisodesError as error:
                error.episodes = [first + episode for episode in error.episodes]
                raise
            is_all = len(places) == len(episodes)
            batch = part if is_all else scatter(batch, part, places, len(episodes))
        return batch or {}
