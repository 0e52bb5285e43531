"""Episodes from any recording, with an index, and batches of their steps to train on."""

from __future__ import annotations

import copy
import functools
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.errors import UsageError, number, whole_number
from batchenv.recorders.datasets.other_stores import minari_directory
from batchenv.recorders.datasets.selection import FLAGS, Selection
from batchenv.recorders.datasets.store import STORED_KEYS, LostEpisodesError
from batchenv.recorders.datasets.trees import map_leaves
from batchenv.recorders.episode_file import DamagedFileError
from batchenv.recorders.loading import open_recording, warn_if_other_files
from batchenv.system.notebooks import html_table

_MAX_STEPS = 1 << 28  # in one sample


class Dataset:
    """The recorded episodes at ``path``.

    ``path`` is a dataset, a directory of batchenv's or gym3's pickles, or a Minari dataset.
    ``ds[i]`` is an episode, as the same dict that ``load_trajectories`` returns.

    The dataset has the episodes that were complete when it was opened, so it is safe to open while
    a recorder is still writing. ``damaged`` lists what has been found unreadable.

    Args:
        unfinished: Also include incomplete episodes, after the complete ones.
        trusted: Unpickle anything. By default only plain data and NumPy values are read.
    """

    def __init__(self, path: Any, *, unfinished: bool = False, trusted: bool = False) -> None:
        # A part of a `MinariDataset` has the whole one's storage, and lists its own episodes.
        ids = getattr(path, "episode_indices", None)
        self._arguments: Any = _directory_of(path), unfinished, trusted, ids
        self.refresh()

    def refresh(self) -> None:
        """Reopen the dataset, to include the episodes that have been written since.

        Another thread may be sampling meanwhile.
        """
        if self._arguments is None:
            raise UsageError(
                "this is a selection from a dataset; refresh the full dataset, and select again"
            )
        episodes = open_recording(*self._arguments)
        if not episodes._stores:
            warn_if_other_files(self._arguments[0])
        # Each method reads this attribute only once, so that it sees the old one or the new one.
        self._selection = Selection(episodes)
        self.damaged = self._selection.damaged
        for reason in self.damaged:
            warnings.warn(f"episodes are left out: {reason}", stacklevel=3)

    def __len__(self) -> int:
        return len(self._selection.episodes)

    def __getitem__(self, index: Any) -> Any:
        """Return an episode, or a ``Dataset`` for a slice, a mask or a list of indices."""
        if isinstance(index, slice) or np.ndim(index):
            return self.filter(index)
        return self._selection.episodes[index]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Iterate over the episodes. A damaged episode is skipped with a warning."""
        return (episode for _, episode in self._numbered(self._selection))

    def _numbered(self, selection: Selection) -> Iterator[tuple[int, dict[str, Any]]]:
        for index in range(len(selection.episodes)):
            try:
                yield index, selection.episodes[index]
            except DamagedFileError as error:
                self._note_damage(error)

    def _note_damage(self, error: DamagedFileError) -> None:
        if str(error) not in self.damaged:
            self.damaged.append(str(error))
            warnings.warn(f"episodes are left out: {error}", stacklevel=4)

    def __repr__(self) -> str:
        return f"<Dataset of {len(self):,} episodes, {self.lengths.sum():,} steps>"

    def _repr_html_(self) -> str:
        returns = self.returns
        rows = {"episodes": f"{len(returns):,}", "steps": f"{self.lengths.sum():,}"}
        if len(returns):
            rows["mean return"] = f"{returns.mean():.5g}"
            rows["lowest and highest"] = f"{returns.min():.5g} and {returns.max():.5g}"
        if self.damaged:
            rows["damaged parts"] = f"{len(self.damaged):,}"
        return html_table("Dataset", rows)

    @property
    def returns(self) -> np.ndarray:
        return self._selection.entries["return"].copy()  # type: ignore[no-any-return]

    @property
    def lengths(self) -> np.ndarray:
        return self._selection.entries["length"].copy()  # type: ignore[no-any-return]

    def filter(self, keep: Any) -> Dataset:
        """Return a ``Dataset`` of the episodes that ``keep`` selects.

        ``keep`` is a mask, as in ``ds.filter(ds.returns > 100)``, or a list of indices, or a
        function of an episode's dict. With a function, every episode is read.
        """
        selection = self._selection
        if callable(keep):
            keep = [index for index, episode in self._numbered(selection) if keep(episode)]
        try:
            chosen = selection.take(keep if isinstance(keep, slice) or len(keep) else slice(0))
        except (IndexError, TypeError) as error:
            raise UsageError(
                f"cannot choose from {len(self)} episodes with that index: {error}"
            ) from None
        return self._part(chosen)

    def _part(self, selection: Selection) -> Dataset:
        part = copy.copy(self)
        part._arguments, part._selection = None, selection
        return part

    def split(self, fraction: float = 0.9, seed: int | None = 0) -> tuple[Dataset, Dataset]:
        """Split the episodes at random into two datasets, with about ``fraction`` in the first.

        With the same ``seed``, an episode stays in the same part even if the recording grows or is
        filtered. As a result, the fraction may be off by a few episodes.
        """
        share, selection = number("fraction", fraction, 0, 1), self._selection
        values = (selection.split_values + _generator("seed", seed).random()) % 1
        first, rest = selection.take(values < share), selection.take(values >= share)
        # Each side's values are spread from 0 to 1 again, so that it can be split in its turn.
        first.split_values = values[values < share] / (share or 1)
        rest.split_values = (values[values >= share] - share) / (1 - share or 1)
        return self._part(first), self._part(rest)

    def sample(
        self,
        count: int,
        window: int | None = None,
        rng: np.random.Generator | int | None = None,
        keys: Iterable[str] | None = None,
    ) -> dict[str, Any]:
        """Sample ``count`` windows of ``window`` consecutive steps.

        Every window that lies within one episode is equally likely. The result has ``ob``, ``act``,
        ``reward``, ``next_ob``, ``terminated``, ``truncated`` and any arrays added by ``annotate``,
        or only ``keys`` if that is given. Each array begins with the axes ``(count, window)``, or
        with ``(count,)`` if there is no ``window``.

        If a recording lacks an episode's final observation, its last step has no ``next_ob``. That
        step is left out if the episode was truncated. If the episode terminated, nothing is
        bootstrapped from the step, so it is kept, with ``has_next_ob`` false and ``ob`` as
        ``next_ob``.
        """
        size = 1 if window is None else whole_number("window", window, 1, _MAX_STEPS)
        count = whole_number("count", count, 1, _MAX_STEPS // size)
        selection, generator = self._selection, _generator("rng", rng)
        names = _keys_of(selection, keys)
        while True:  # each turn leaves out some more of the episodes, until none are left
            ends = selection.window_ends(size, names)
            if not ends[-1]:
                raise UsageError(
                    f"none of these {len(self)} episodes has {size} readable steps to sample"
                )
            try:
                return selection.read(generator.integers(ends[-1], size=count), ends, window, names)
            except LostEpisodesError as error:
                self._note_damage(error)
                selection.leave_out(error)

    def windows(self, window: int | None = None, keys: Iterable[str] | None = None) -> Windows:
        """Return all windows of ``window`` steps, as a sequence for a torch ``DataLoader``."""
        if window is not None:
            whole_number("window", window, 1, _MAX_STEPS)
        dataset = self[:]
        return Windows(dataset, window, _keys_of(dataset._selection, keys))


def _keys_of(selection: Selection, keys: Iterable[str] | None) -> list[str]:
    known = [*STORED_KEYS, *FLAGS, *selection.extras]
    if keys is None:
        return [key for key in known if key != "has_next_ob" or not selection.knows_every_ob]
    names = [keys] if isinstance(keys, str) else list(keys)
    if not names or any(name not in known for name in names):
        raise UsageError(f"keys must be some of {known}; got {names}")
    return names


class Windows:
    """What ``Dataset.windows`` gives. An item is a dict as from ``sample``, without the first
    axis, and with text as lists. One that is damaged is replaced by another, with a warning."""

    def __init__(self, dataset: Dataset, window: int | None, keys: list[str]) -> None:
        self._dataset = dataset
        # Sampling renumbers the windows when it meets damage, but these numbers stay.
        self._ends = dataset._selection.window_ends(window or 1, keys)
        self._numbers = range(int(self._ends[-1]))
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
            batch = self._dataset._selection.read(numbers, self._ends, self._window, self._keys)
        except LostEpisodesError as error:
            self._dataset._note_damage(error)
            if len(numbers) > 1:
                return [self[index] for index in indices]
            batch = self._dataset.sample(1, self._window, int(numbers[0]), self._keys)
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
