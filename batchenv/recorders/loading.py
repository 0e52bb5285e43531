"""Reads the episodes of a recording, in any of its formats, one at a time."""

from __future__ import annotations

import functools
import operator
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np

from batchenv.errors import RecordingError, UsageError
from batchenv.recorders import episode_file
from batchenv.recorders.datasets import archive
from batchenv.recorders.datasets.other_stores import MinariStore, PickleStore, minari_directory
from batchenv.recorders.datasets.shard import open_shards
from batchenv.recorders.datasets.store import Store
from batchenv.recorders.episode_file import DamagedFileError


class NoRecordingError(RecordingError, UsageError):
    """A path does not lead to any episode."""


class Trajectories(Sequence[dict[str, Any]]):
    """Episodes that are read when they are reached. ``paths`` are their files; in a dataset,
    each is its file's name with ``#`` and a number.

    Indexing a damaged file raises. Iterating warns, notes it in ``damaged``, and goes on.
    """

    def __init__(self, stores: list[Store], numbers: np.ndarray, trusted: bool) -> None:
        """``numbers`` are those of its episodes, counted through all the stores."""
        self._stores = stores
        self._starts = np.cumsum([0, *(len(store.is_whole) for store in stores)])
        self._numbers = numbers
        self._trusted = trusted
        self.damaged: dict[Path, str] = {}

    @functools.cached_property
    def paths(self) -> list[Path]:
        return [store.path_of(number) for store, number in map(self._locate, range(len(self)))]

    def _locate(self, index: int) -> tuple[Store, int]:
        number = self._numbers[operator.index(index)]
        place = int(np.searchsorted(self._starts, number, "right")) - 1
        return self._stores[place], int(number - self._starts[place])

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> Trajectories: ...
    def __getitem__(self, index: int | slice) -> dict[str, Any] | Trajectories:
        if isinstance(index, slice):
            return self._take(index)
        store, number = self._locate(index)
        return store.episode(number)

    def _take(self, chosen: Any) -> Trajectories:
        return Trajectories(self._stores, self._numbers[chosen].ravel(), self._trusted)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for path in self.damaged.keys() - self.paths if self.damaged else ():
            warnings.warn(f"episodes are left out: {self.damaged[path]}", stacklevel=2)
        for index in range(len(self)):
            episode = self._readable(index)
            if episode is None:
                warnings.warn(f"skipping a file: {self.damaged[self.paths[index]]}", stacklevel=2)
            else:
                yield episode

    def _bytes(self) -> int:
        files = {store.file_of(number) for store, number in map(self._locate, range(len(self)))}
        return sum(file.stat().st_size for file in files)

    def _readable(self, index: int) -> dict[str, Any] | None:
        try:
            return self[index]
        except DamagedFileError as error:
            self.damaged[self.paths[index]] = str(error)
            return None

    def _numbered(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield the readable episodes with their indices, for a caller that reports the rest."""
        for index in range(len(self)):
            if (episode := self._readable(index)) is not None:
                yield index, episode


def load_trajectories(
    path: str | os.PathLike[str], *, unfinished: bool = False, trusted: bool = False
) -> Trajectories:
    """Return the episodes in a directory, or in one file.

    Pickles are ordered by file name, and a dataset's episodes keep their order.

    Args:
        unfinished: Also include incomplete episodes, after the complete ones.
        trusted: Unpickle anything. By default only plain data and NumPy values are read.
    """
    root = Path(path).expanduser()
    episodes = open_recording(root, unfinished, trusted)
    if not episodes and not episodes.damaged:
        warn_if_other_files(root)
    return episodes


def open_recording(
    root: Path, unfinished: bool, trusted: bool, minari_ids: Sequence[int] | None = None
) -> Trajectories:
    """Every reader of episodes begins here. ``minari_ids`` choose some of a Minari dataset's."""
    if not root.exists():
        raise NoRecordingError(f"there is no recording at {root}")
    stores: list[Store] = [*open_shards(root, trusted)]
    if root.is_dir() and not stores and (directory := minari_directory(root)):
        stores = [MinariStore(directory, trusted, minari_ids)]
    elif any(paths := _pickle_paths(root, unfinished)):
        stores.insert(0, PickleStore(*paths, trusted))
    is_whole = np.concatenate([np.zeros(0, bool), *(store.is_whole for store in stores)])
    numbers = np.append(np.flatnonzero(is_whole), np.flatnonzero(~is_whole & unfinished))
    episodes = Trajectories(stores, numbers, trusted)
    for store in stores:
        episodes.damaged |= {Path(f"{store.path}#lost-{i}"): x for i, x in enumerate(store.damaged)}
    return episodes


def _pickle_paths(root: Path, unfinished: bool) -> tuple[list[Path], list[Path]]:
    """Return the files of the whole episodes, and those of the unfinished ones if they are
    wanted."""
    if not root.is_dir():
        return [] if root.name.endswith(archive.SUFFIX) else [root], []
    apart = root / episode_file.UNFINISHED_DIRECTORY
    rest = _files(apart, episode_file.UNFINISHED_SUFFIX) if unfinished and apart.is_dir() else []
    return _files(root, episode_file.SUFFIX), rest


def warn_if_other_files(root: Path) -> None:
    """For a directory in which no episode was found, and which may be the wrong one."""
    ours = (archive.SUFFIX, archive.HEAD_SUFFIX, episode_file.UNFINISHED_DIRECTORY)
    names = [path.name for path in _files(root, "")] if root.is_dir() else []
    if others := [name for name in names if not name.endswith(ours) and name[0] != "."]:
        more = f" and {len(others) - 3} more" if len(others) > 3 else ""
        warnings.warn(
            f"{root} holds no episodes (*{episode_file.SUFFIX} or *{archive.SUFFIX}), but "
            f"{', '.join(others[:3])}{more}",
            stacklevel=3,
        )


def _files(directory: Path, suffix: str) -> list[Path]:
    try:
        return [directory / name for name in sorted(os.listdir(directory)) if name.endswith(suffix)]
    except OSError as error:
        raise RecordingError(f"cannot read {directory}: {error.strerror}") from error


def load_some(path: str | os.PathLike[str], unfinished: bool, trusted: bool) -> Trajectories:
    """``load_trajectories``, for a caller that can do nothing with none."""
    episodes = open_recording(Path(path).expanduser(), unfinished, trusted)
    if not episodes:
        for reason in episodes.damaged.values():
            raise RecordingError(f"no episode can be read: {reason}")
        if not unfinished and open_recording(Path(path).expanduser(), True, trusted):
            raise NoRecordingError(f"{path} holds only unfinished episodes; see --unfinished")
        is_apart = Path(path).name == episode_file.UNFINISHED_DIRECTORY
        hint = "; give the directory above it" if is_apart else ""
        raise NoRecordingError(f"{path} holds no episodes (*{episode_file.SUFFIX}){hint}")
    return episodes
