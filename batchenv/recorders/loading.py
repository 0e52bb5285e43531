"""Reads a directory of episodes, one at a time."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, overload

from batchenv.errors import RecordingError, UsageError
from batchenv.recorders import episode_file
from batchenv.recorders.episode_file import DamagedFileError, read_episode


class NoRecordingError(RecordingError, UsageError):
    """A path does not lead to any episode."""


class Trajectories(Sequence[dict[str, Any]]):
    """Episodes that are read when they are reached. ``paths`` are their files.

    Indexing a damaged file raises. Iterating warns, notes it in ``damaged``, and goes on.
    """

    def __init__(self, paths: list[Path], trusted: bool) -> None:
        self.paths = paths
        self.damaged: dict[Path, str] = {}
        self._trusted = trusted

    def __len__(self) -> int:
        return len(self.paths)

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> Trajectories: ...
    def __getitem__(self, index: int | slice) -> dict[str, Any] | Trajectories:
        if isinstance(index, slice):
            return Trajectories(self.paths[index], self._trusted)
        return read_episode(self.paths[index], self._trusted)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for index, path in enumerate(self.paths):
            episode = self._readable(index)
            if episode is None:
                warnings.warn(f"skipping a file: {self.damaged[path]}", stacklevel=2)
            else:
                yield episode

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
    """The episodes in a directory, or in one file, in the order of their names.

    Args:
        unfinished: Also give those that are not whole, after the rest.
        trusted: Unpickle anything. By default only plain data and NumPy values are read.
    """
    root = Path(path).expanduser()
    if root.is_file():
        return Trajectories([root], trusted)
    if not root.is_dir():
        raise NoRecordingError(f"there is no recording at {root}")
    paths = _files(root, episode_file.SUFFIX)
    apart = root / episode_file.UNFINISHED_DIRECTORY
    if unfinished and apart.is_dir():
        paths += _files(apart, episode_file.UNFINISHED_SUFFIX)
    return Trajectories(paths, trusted)


def _files(directory: Path, suffix: str) -> list[Path]:
    try:
        return [directory / name for name in sorted(os.listdir(directory)) if name.endswith(suffix)]
    except OSError as error:
        raise RecordingError(f"cannot read {directory}: {error.strerror}") from error


def load_some(path: str | os.PathLike[str], unfinished: bool, trusted: bool) -> Trajectories:
    """``load_trajectories``, for a caller that can do nothing with none."""
    episodes = load_trajectories(path, unfinished=unfinished, trusted=trusted)
    if not episodes:
        if not unfinished and load_trajectories(path, unfinished=True):
            raise NoRecordingError(f"{path} holds only unfinished episodes; see --unfinished")
        is_apart = Path(path).name == episode_file.UNFINISHED_DIRECTORY
        hint = "; give the directory above it" if is_apart else ""
        raise NoRecordingError(f"{path} holds no episodes (*{episode_file.SUFFIX}){hint}")
    return episodes
