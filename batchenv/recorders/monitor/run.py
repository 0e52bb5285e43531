"""One run's files: its manifest, its statistics and its videos."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import logging
import os
import re
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from batchenv import __version__
from batchenv.errors import ClosedError, RecordingError, UsageError
from batchenv.pictures.compose import pad
from batchenv.recorders.encoder import Encoder, Settings, expect_filmable
from batchenv.recorders.monitor.results import PREFIX, VERSION, manifests_in, read_json
from batchenv.recorders.monitor.stats_file import StatsFile
from batchenv.system.files import prepare_directory, replace_file, writing
from batchenv.system.interrupts import Uninterrupted
from batchenv.system.write_queue import WriteQueue
from batchenv.wrappers.recording import is_cube
from batchenv.wrappers.statistics import Episodes

_log = logging.getLogger("batchenv")
_MODES = {None: "t", "training": "t", "evaluation": "e"}
_started: weakref.WeakSet[Run] = weakref.WeakSet()
# Pixels below and beside an episode's first page of text, since later ones vary.
_TEXT_ROOM = 48, 96
_MAX_FILMS = 16  # at one time, since each has an ffmpeg


def _cubes(episode: int) -> bool:
    return is_cube(episode) if episode < 1000 else episode % 1000 == 0


@dataclass
class _Film:
    episode: int
    encoder: Encoder | None = None  # from its first frame
    page_size: list[int] | None = None  # if it is of text


class Run:
    """Episodes are numbered as they begin, across rows. ``on_video`` gets each finished film's
    episode and path, and ``on_close`` is called last."""

    def __init__(
        self,
        env_id: str,
        directory: str | os.PathLike[str],
        video_callable: Any,
        force: bool,
        resume: bool,
        uid: object,
        mode: str | None,
    ) -> None:
        if video_callable not in (None, False) and not callable(video_callable):
            raise UsageError(
                f"video_callable must be a function, None or False; got {video_callable!r}"
            )
        if mode not in _MODES:
            raise UsageError(f"mode must be 'training' or 'evaluation'; got {mode!r}")
        if not re.fullmatch(r"[\w.-]{1,100}", name := str(os.getpid() if uid is None else uid)):
            raise UsageError(f"uid may have only letters, digits, and . _ -; got {uid!r}")
        self.directory = prepare_directory(directory)
        self._pid = os.getpid()
        self._writes = WriteQueue(self.directory, None)
        self._request = env_id, force, resume, name, _MODES[mode]
        self.schedule: Callable[[int], bool] | None = (
            _cubes if video_callable is None else video_callable or None
        )
        self._insists = callable(video_callable)
        self._settings: Settings | None = None
        self.on_video: Callable[[int, Path], object] = lambda episode, path: None
        self.on_close: Callable[[], object] = lambda: None
        self.next_episode = 0
        self.is_open = False
        self.videos: list[Path] = []
        self.films: dict[int, _Film] = {}  # by row
        self._films_text = False
        self._has_warned = False

    def start(self, prepare: Callable[[], tuple[float, bool]]) -> None:
        """``prepare`` gives the frame rate, and whether the pictures are of text. It raises if
        there are none, which is an error only if videos were asked for. Nothing is deleted
        before."""
        try:
            if self.schedule is not None:
                fps, self._films_text = prepare()
                self._settings = Settings("mp4", fps, {})
        except (UsageError, ImportError) as error:
            if self._insists:
                raise
            _log.warning(
                "the Monitor makes no videos (pass video_callable=False to silence this): %s", error
            )
            self.schedule = None
        env_id, force, resume, name, kind = self._request
        self._env_info = self._make_room(env_id, force, resume)
        self.stats = self._claim(name, kind)
        self.is_open = True
        _started.add(self)
        self._write_manifest([])

    def expect_open(self) -> None:
        if not self.is_open:
            raise ClosedError("this Monitor is closed, or another has replaced it by force=True")

    def _make_room(self, env_id: str, force: bool, resume: bool) -> dict[str, Any]:
        earlier = manifests_in(self.directory)
        if force:
            for run in list(_started):  # or it would write its files again, over ours
                if run.directory.resolve() == self.directory.resolve():
                    run.close()
            with writing(self.directory):
                for path in self.directory.glob(f"{PREFIX}.*"):
                    if path.is_symlink() or not path.is_dir():
                        path.unlink(missing_ok=True)
        elif earlier and not resume:
            raise UsageError(
                f"{self.directory} holds the results of an earlier run; pass resume=True to add to "
                "them or force=True to delete them, or choose another directory"
            )
        elif earlier:
            info = read_json(earlier[0]).get("env_info")
            if not isinstance(info, dict) or info.get("env_id") != env_id:
                raise UsageError(
                    f"{self.directory} holds the results of another env than {env_id}: {info}"
                )
            return info  # gym merges runs only if these are equal
        return {"gym_version": f"batchenv {__version__}", "env_id": env_id}

    def _claim(self, name: str, kind: str) -> StatsFile:
        for number in itertools.count():
            self.infix = f"{number}.{name}"
            path = self.directory / f"{PREFIX}.episode_batch.{self.infix}.stats.json"
            with writing(path), contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)
                break
        return StatsFile(path, kind)

    def _write_manifest(self, videos: list[Path]) -> None:
        manifest = {
            "stats": self.stats.path.name,
            "videos": [[path.name, path.with_suffix(".meta.json").name] for path in videos],
            "env_info": self._env_info,
            "batchenv_version": VERSION,
        }
        path = self.directory / f"{PREFIX}.manifest.{self.infix}.manifest.json"
        replace_file(path, json.dumps(manifest).encode())

    def base_path(self, episode: int) -> str:
        return str(self.directory / f"{PREFIX}.video.{self.infix}.video{episode:06}")

    def begin(self, row: int) -> None:
        """A new episode; the row's last film ends."""
        self.expect_open()
        self.next_episode += 1
        self.start_film(row, self.next_episode - 1)

    def start_film(self, row: int, episode: int) -> None:
        """End the row's film, and start that of ``episode`` if it is due."""
        self.end_film(row)
        if self.schedule is None or not self.schedule(episode):
            return
        if len(self.films) < _MAX_FILMS:
            self.films[row] = _Film(episode)
        elif not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%d episodes are being recorded as videos at once, so some others are skipped",
                _MAX_FILMS,
            )

    def add_frame(self, row: int, picture: np.ndarray) -> None:
        film = self.films[row]
        assert self._settings is not None
        if self._films_text:
            film.page_size = film.page_size or np.add(picture.shape[:2], _TEXT_ROOM).tolist()
            height, width = film.page_size
            picture = pad(picture[:height, :width], height, width)
        try:
            with Uninterrupted():
                if film.encoder is None:
                    expect_filmable(picture)
                    path = Path(self.base_path(film.episode) + ".mp4")
                    replace_file(path, b"")  # so that no link is followed
                    film.encoder = Encoder(path, self._settings, picture)
                film.encoder.write(picture)
        except RecordingError:
            del self.films[row]
            raise

    def end_film(self, row: int) -> None:
        film = self.films.pop(row, None)
        if film is not None and film.encoder is not None:
            film.encoder.close()
            self._writes.add(
                functools.partial(self._list_video, film.episode, film.encoder.path), 0
            )
            self.save()

    def _list_video(self, episode: int, path: Path) -> None:
        meta = {"episode_id": episode, "content_type": "video/mp4"}
        replace_file(path.with_suffix(".meta.json"), json.dumps(meta).encode())
        self._write_manifest([*self.videos, path])
        self.videos.append(path)
        self.on_video(episode, path)

    def note(self, episodes: Episodes) -> None:
        """Have the next ``save`` add ``episodes`` to the statistics."""
        self.expect_open()
        lengths = episodes.lengths.tolist()
        returns = episodes.returns.tolist()
        self._writes.add(functools.partial(self.stats.add, lengths, returns), 0)

    def save(self) -> None:
        """Write what has been noted. What cannot be written stays in line for the next time."""
        if self._writes.waiting and self.is_open:
            self._writes.drain()

    def close(self) -> None:
        if self.is_open and os.getpid() == self._pid:
            self.is_open = False
            with contextlib.ExitStack() as stack:
                stack.callback(self.on_close)
                stack.callback(self.stats.close)
                stack.callback(self._writes.drain)
                for row in list(self.films):
                    stack.callback(self.end_film, row)
