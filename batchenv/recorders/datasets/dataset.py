"""Episodes from any recording, with an index, and batches of their steps to train on."""

from __future__ import annotations

import copy
import functools
import operator
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.errors import UsageError, number, whole_number
from batchenv.recorders.datasets.other_stores import MinariStore, PickleStore, minari_directory
from batchenv.recorders.datasets.shard import open_shards
from batchenv.recorders.datasets.store import ENTRY, STORED_KEYS, LostEpisodesError, Store, scatter
from batchenv.recorders.datasets.trees import map_leaves
from batchenv.recorders.episode_file import DamagedFileError
from batchenv.recorders.loading import NoRecordingError, pickle_paths, warn_if_other_files

_FLAGS = ("terminated", "truncated", "has_next_ob")
_MOST_STEPS = 1 << 28  # in one sample


class Dataset:
    """The episodes at ``path``: a dataset, a directory of our or gym3's pickles, or a Minari
    dataset. ``ds[i]`` is the dict that ``load_trajectories`` gives.

    It has the episodes that were whole when it was opened, so a recorder may still be writing.
    ``damaged`` lists what has been found unreadable.

    Args:
        unfinished: Also give those that are not whole, after the rest.
        trusted: Unpickle anything. By default only plain data and NumPy values are read.
    """

    def __init__(self, path: Any, *, unfinished: bool = False, trusted: bool = False) -> None:
        self._arguments = _directory_of(path), unfinished, trusted
        self.refresh()

    def refresh(self) -> None:
        """Open it again, with the episodes that have been written since."""
        if self._arguments is None:
            raise UsageError("this is a part of a dataset; refresh the whole, and choose again")
        root, unfinished, trusted = self._arguments
        self._stores = stores = _open_stores(root, unfinished, trusted)
        self.damaged = [reason for store in stores for reason in store.damaged]
        for reason in self.damaged:
            warnings.warn(f"episodes are left out: {reason}", stacklevel=3)
        self._entries = np.concatenate([np.zeros(0, ENTRY), *(store.index for store in stores)])
        self._store_starts = np.cumsum([0, *(len(store.index) for store in stores)])
        self._is_lost = np.zeros(len(self._entries), bool)
        self._extras = list(dict.fromkeys(name for store in stores for name in store.extras))
        is_whole = self._entries["complete"]
        self._choose(np.append(np.flatnonzero(is_whole), np.flatnonzero(~is_whole & unfinished)))

    def _choose(self, episodes: np.ndarray) -> None:
        self._episodes = episodes
        self._window_ends: dict[int, np.ndarray] = {}
        self._knows_every_ob = bool(self._entries["has_last_ob"][episodes].all())

    def __len__(self) -> int:
        return len(self._episodes)

    def __getitem__(self, index: Any) -> Any:
        """An episode; or for a slice, a mask or several indices, a ``Dataset`` of those."""
        if isinstance(index, slice) or np.ndim(index):
            return self.filter(index)
        episode = self._episodes[operator.index(index)]
        place = int(np.searchsorted(self._store_starts, episode, "right")) - 1
        return self._stores[place].episode(int(episode - self._store_starts[place]))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """It warns of a damaged episode, and goes on."""
        return (episode for _, episode in self._numbered())

    def _numbered(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for index in range(len(self)):
            try:
                yield index, self[index]
            except DamagedFileError as error:
                self._note_damage(error)

    def _note_damage(self, error: DamagedFileError) -> None:
        if str(error) not in self.damaged:
            self.damaged.append(str(error))
            warnings.warn(f"episodes are left out: {error}", stacklevel=4)

    def __repr__(self) -> str:
        return f"<Dataset of {len(self):,} episodes, {self.lengths.sum():,} steps>"

    @property
    def returns(self) -> np.ndarray:
        return self._entries["return"][self._episodes]  # type: ignore[no-any-return]

    @property
    def lengths(self) -> np.ndarray:
        return self._entries["length"][self._episodes]  # type: ignore[no-any-return]

    def filter(self, keep: Any) -> Dataset:
        """Some of the episodes: by a mask, as in ``ds.filter(ds.returns > 100)``, by their indices,
        or by a function of an episode's dict, which reads them all."""
        if callable(keep):
            keep = [index for index, episode in self._numbered() if keep(episode)]
        try:
            episodes = self._episodes[keep if isinstance(keep, slice) or len(keep) else slice(0)]
        except (IndexError, TypeError) as error:
            raise UsageError(f"cannot choose from {len(self)} episodes by that: {error}") from None
        part = copy.copy(self)
        part._arguments = None  # type: ignore[assignment]
        part._choose(episodes.ravel())
        return part

    def split(self, fraction: float = 0.9, seed: int | None = 0) -> tuple[Dataset, Dataset]:
        """That share of the episodes, chosen at random, and the rest."""
        count = round(number("fraction", fraction, 0, 1) * len(self))
        is_first = _generator("seed", seed).permutation(len(self)) < count
        return self.filter(is_first), self.filter(~is_first)

    def sample(
        self,
        count: int,
        window: int | None = None,
        rng: np.random.Generator | int | None = None,
        keys: Iterable[str] | None = None,
    ) -> dict[str, Any]:
        """``count`` runs of ``window`` steps, each as likely as any other that lies in one episode.

        It gives ``ob``, ``act``, ``reward``, ``next_ob``, ``terminated``, ``truncated`` and the
        extras, or only ``keys``. Each array begins with the axes ``(count, window)``; or without a
        ``window``, with ``(count,)``. If some episodes lack their last observation, the one before
        stands in, and ``has_next_ob`` is false there.
        """
        size = 1 if window is None else whole_number("window", window, 1, _MOST_STEPS)
        count = whole_number("count", count, 1, _MOST_STEPS // size)
        names, generator = self._keys(keys), _generator("rng", rng)
        while True:  # each turn leaves out some more of the episodes, until none are left
            total = self._count_windows(size)
            if not total:
                raise UsageError(
                    f"none of these {len(self)} episodes has {size} readable steps to sample"
                )
            try:
                return self._read(generator.integers(total, size=count), window, names)
            except LostEpisodesError as error:
                self._note_damage(error)
                self._is_lost[error.episodes] = True
                self._window_ends = {}

    def windows(self, window: int | None = None, keys: Iterable[str] | None = None) -> Windows:
        """Every run of ``window`` steps, as a sequence for a torch ``DataLoader``."""
        if window is not None:
            whole_number("window", window, 1, _MOST_STEPS)
        return Windows(self, window, self._keys(keys))

    def _keys(self, keys: Iterable[str] | None) -> list[str]:
        known = [*STORED_KEYS, *_FLAGS, *self._extras]
        if keys is None:
            return [key for key in known if key != "has_next_ob" or not self._knows_every_ob]
        names = [keys] if isinstance(keys, str) else list(keys)
        if not names or any(name not in known for name in names):
            raise UsageError(f"keys must be some of {known}; got {names}")
        return names

    def _count_windows(self, size: int) -> int:
        if size not in self._window_ends:
            counts = np.maximum(self.lengths - size + 1, 0) * ~self._is_lost[self._episodes]
            self._window_ends[size] = np.cumsum(np.append(0, counts))
        return int(self._window_ends[size][-1])

    def _read(self, numbers: np.ndarray, window: int | None, keys: list[str]) -> dict[str, Any]:
        size = window or 1
        self._count_windows(size)
        ends = self._window_ends[size]
        chosen = np.searchsorted(ends, numbers, "right") - 1
        episodes, starts = self._episodes[chosen], numbers - ends[chosen]
        batch = self._read_stored(episodes, starts, size, [k for k in keys if k not in _FLAGS])
        entries = self._entries[episodes]
        is_at_end = starts + size == entries["length"]
        for key in _FLAGS:
            if key in keys:
                batch[key] = np.full((len(numbers), size), key == "has_next_ob")
                batch[key][is_at_end, -1] = entries[key.replace("next", "last")][is_at_end]
        batch = {key: batch[key] for key in keys}
        return batch if window else map_leaves(lambda array: array[:, 0], batch)  # type: ignore[no-any-return]

    def _read_stored(
        self, episodes: Any, starts: Any, size: int, keys: list[str]
    ) -> dict[str, Any]:
        owners = np.searchsorted(self._store_starts, episodes, "right") - 1
        batch = None
        for owner in np.unique(owners).tolist():
            places, first = np.flatnonzero(owners == owner), self._store_starts[owner]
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


class Windows:
    """What ``Dataset.windows`` gives. An item is a dict as from ``sample``, without the first
    axis, and with text as lists. One that is damaged is replaced by another, with a warning."""

    def __init__(self, dataset: Dataset, window: int | None, keys: list[str]) -> None:
        # Sampling renumbers the windows when it meets damage, so it gets a copy of its own.
        self._dataset, self._spares = dataset[:], dataset[:]
        self._numbers = range(self._dataset._count_windows(window or 1))
        self._window = window
        self._keys = keys

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """A ``DataLoader`` asks for a whole batch by this."""
        numbers = np.array([self._numbers[index] for index in indices])
        try:
            batch = self._dataset._read(numbers, self._window, self._keys)
        except LostEpisodesError as error:
            self._spares._note_damage(error)
            if len(numbers) > 1:
                return [self[index] for index in indices]
            batch = self._spares.sample(1, self._window, int(numbers[0]), self._keys)
        return [map_leaves(functools.partial(_item, i), batch) for i in range(len(numbers))]


def _item(index: int, array: np.ndarray) -> Any:
    """Torch cannot collate arrays of objects, but can lists of strings."""
    return array[index].tolist() if array.dtype == object and array.ndim > 1 else array[index]


def _generator(name: str, seed: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise UsageError(f"{name} must be a seed from 0 up, or a generator; got {seed!r}") from None


def _directory_of(path: Any) -> Path:
    """It may also be a ``MinariDataset``, or the name of one that is stored here."""
    if hasattr(path, "storage"):
        return Path(path.storage.data_path)
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"path must be that of a recording; got {type(path).__name__}")
    root = Path(path).expanduser()
    named = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser() / root
    return (named if not root.exists() and minari_directory(named) else root).absolute()


def _open_stores(root: Path, unfinished: bool, trusted: bool) -> list[Store]:
    if not root.exists():
        raise NoRecordingError(f"there is no recording at {root}")
    stores: list[Store] = [*open_shards(root, trusted)]
    if root.is_dir() and not stores and (directory := minari_directory(root)):
        return [MinariStore(directory, trusted)]
    if paths := pickle_paths(root, unfinished):
        stores.append(PickleStore(paths, trusted))
    if not stores:
        warn_if_other_files(root)
    return stores
