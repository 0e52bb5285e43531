"""Reads a directory of episodes, one at a time."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from batchenv.errors import RecordingError, UsageError
from batchenv.recorders import episode_file
from batchenv.recorders.datasets import archive
from batchenv.recorders.datasets.shard import Shard, open_shards
from batchenv.recorders.episode_file import DamagedFileError, read_episode


class NoRecordingError(RecordingError, UsageError):
    """A path does not lead to any episode."""


class Trajectories(Sequence[dict[str, Any]]):
    """Episodes that are read when they are reached. ``paths`` are their files; in a dataset,
    each is its file's name with ``#`` and a number.

    Indexing a damaged file raises. Iterating warns, notes it in ``damaged``, and goes on.
    """

    def __init__(
        self, paths: list[Path], trusted: bool, in_shards: Mapping[Path, tuple[Shard, int]] = {}
    ) -> None:
        self.paths = paths
        self.damaged: dict[Path, str] = {}
        self._trusted = trusted
        self._in_shards = in_shards

    def __len__(self) -> int:
        return len(self.paths)

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> Trajectories: ...
    def __getitem__(self, index: int | slice) -> dict[str, Any] | Trajectories:
        if isinstance(index, slice):
            return Trajectories(self.paths[index], self._trusted, self._in_shards)
        if self.paths[index] in self._in_shards:
            shard, number = self._in_shards[self.paths[index]]
            return shard.episode(number)
        return read_episode(self.paths[index], self._trusted)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for path in self.damaged.keys() - self.paths:
            warnings.warn(f"episodes are left out: {self.damaged[path]}", stacklevel=2)
        for index, path in enumerate(self.paths):
            episode = self._readable(index)
            if episode is None:
                warnings.warn(f"skipping a file: {self.damaged[path]}", stacklevel=2)
            else:
                yield episode

    def _bytes(self) -> int:
        files = {self._in_shards[x][0].path if x in self._in_shards else x for x in self.paths}
        return sum(file.stat().st_size for file in files)

    def _readable(self, index: int) -> dict[str, Any] | None:
        try:
            return self[index]
        except DamagedFileError as error:
            self.damaged[self.paths[index]] = str(error)
            return None

    def _numbered(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """The readable episodes with their indices, for a caller that reports the rest."""
        for index in range(len(self)):
            if (episode := self._readable(index)) is not None:
                yield index, episode


def load_trajectories(
    path: str | os.PathLike[str], *, unfinished: bool = False, trusted: bool = False
) -> Trajectories:
    """The episodes in a directory, or in one file: pickles by their names, and a dataset's in
    order.

    Args:
        unfinished: Also give those that are not whole, after the rest.
        trusted: Unpickle anything. By default only plain data and NumPy values are read.
    """
    episodes = _load(Path(path).expanduser(), unfinished, trusted)
    if not episodes and not episodes.damaged:
        warn_if_other_files(Path(path).expanduser())
    return episodes


def _load(root: Path, unfinished: bool, trusted: bool) -> Trajectories:
    if not root.exists():
        raise NoRecordingError(f"there is no recording at {root}")
    shards = open_shards(root, trusted)
    whole = pickle_paths(root, unfinished=False)
    rest = pickle_paths(root, unfinished)[len(whole) :] if unfinished else []
    in_shards = {}
    for shard in shards:
        for number, is_whole in enumerate(shard.index["complete"].tolist()):
            if is_whole or unfinished:
                name = Path(f"{shard.path}#{number}")
                in_shards[name] = shard, number
                (whole if is_whole else rest).append(name)
    episodes = Trajectories(whole + rest, trusted, in_shards)
    for shard in shards:
        episodes.damaged |= {Path(f"{shard.path}#lost-{i}"): x for i, x in enumerate(shard.damaged)}
    return episodes


def pickle_paths(root: Path, unfinished: bool) -> list[Path]:
    if not root.is_dir():
        return [] if root.name.endswith(archive.SUFFIX) else [root]
    paths = _files(root, episode_file.SUFFIX)
    apart = root / episode_file.UNFINISHED_DIRECTORY
    if unfinished and apart.is_dir():
        paths += _files(apart, episode_file.UNFINISHED_SUFFIX)
    return paths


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
    episodes = _load(Path(path).expanduser(), unfinished, trusted)
    if not episodes:
        for reason in episodes.damaged.values():
            raise RecordingError(f"no episode can be read: {reason}")
        if not unfinished and _load(Path(path).expanduser(), True, trusted):
            raise NoRecordingError(f"{path} holds only unfinished episodes; see --unfinished")
        is_apart = Path(path).name == episode_file.UNFINISHED_DIRECTORY
        hint = "; give the directory above it" if is_apart else ""
        raise NoRecordingError(f"{path} holds no episodes (*{episode_file.SUFFIX}){hint}")
    return episodes
