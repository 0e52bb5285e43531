"""Records each episode to a pickle."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

from batchenv.core.env import Env
from batchenv.core.events import Step
from batchenv.core.info import STEP_LOST, WORKER_ERROR
from batchenv.errors import whole_number
from batchenv.recorders import episode_file
from batchenv.recorders.episode_builder import EpisodeBuilder
from batchenv.recorders.episode_recorder import EpisodeRecorder
from batchenv.recorders.recorder import Schedule, as_schedule
from batchenv.system.files import prepare_directory
from batchenv.system.write_queue import WriteQueue


class TrajectoryRecorderWrapper(EpisodeRecorder, changes=()):
    """Saves each episode as ``{filename_prefix}{number}.pickle``, in gym3's format with more keys.

    Args:
        rows: The rows to record; by default all.
        episodes: Which of each row's episodes, counted from 0: every nth, or a test of the number.
        drop_info: The info keys to leave out, such as ``["rgb"]``; or ``True`` for all.
        background: Write on a thread. Otherwise an episode is saved by the ``act`` that ends it;
            or, over a pool's part, by the call after that.
        queue_bytes: How far that thread may fall behind before steps wait for it.

    >>> import batchenv, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     with TrajectoryRecorderWrapper(batchenv.testing.CountingEnv(), directory) as env:
    ...         for ac in (1, 0, 1, 1):
    ...             env.act([ac])
    ...     (episode,) = batchenv.load_trajectories(directory)
    >>> episode["ob"], episode["act"], int(episode["last_ob"])
    (array([0, 1, 2]), array([1, 0, 1]), 3)
    """

    def __init__(
        self,
        env: Env,
        directory: str | os.PathLike[str],
        filename_prefix: str = "",
        *,
        rows: Iterable[int] | None = None,
        episodes: Schedule = None,
        drop_info: Iterable[str] | bool = (),
        background: bool = False,
        queue_bytes: int = 1 << 30,
    ) -> None:
        super().__init__(env, rows, drop_info, eager=not background)
        self._in_background = background
        schedule = as_schedule(episodes)
        limit = whole_number("queue_bytes", queue_bytes, 0)
        path = prepare_directory(directory)
        files = episode_file.EpisodeFiles(path, filename_prefix)

        def send(episode: dict[str, Any], size: int, done: Callable[[], None]) -> None:
            def write() -> None:
                files.write(episode)
                done()

            writes.add(write, size)

        self._builder = EpisodeBuilder(env, self._rows, schedule, send)
        self._writes = writes = WriteQueue(path, limit if background else None)
        self._start(self._builder)

    def before_step(self) -> None:
        super().before_step()
        if self._writes.waiting:  # after a failed write, no step until there is room for it
            self._writes.drain()

    def on_step(self, step: Step) -> None:
        builder, infos = self._builder, self._infos
        lengths = builder.add_step(step.ac, step.rew, self._take_extras())
        if not step.all_moved:  # the others have a new worker, and this action had no result
            lengths[~step.moved[self._places]] = 0
        for index in step.ended[self._places].nonzero()[0].tolist():
            row = self._rows[index]
            info = infos[row] if infos else {}
            if STEP_LOST in info:  # by a pool that is out of sight, behind another library
                builder.cut(index, truncated=True)
            else:
                self._end(index, int(lengths[index]), info)
            if WORKER_ERROR in info:
                builder.tracks[index].resets = None
            lengths[index] = builder.lengths[index] = 0
        first = step.ended if step.all_moved else step.ended | ~step.moved
        builder.commit(lengths, step.ob, self._kept_infos(first, infos))

    def _end(self, index: int, length: int, info: dict[str, Any]) -> None:
        assert self._ending is not None
        truncated = bool(self._ending[0][self._rows[index]])
        last_ob = self._builder.row_of(index, self._ending[1])
        self._builder.end(index, length, last_ob, self._last_info(info), truncated=truncated)

    def afterwards(self) -> None:
        if self._writes.waiting and not self._in_background:
            self._writes.drain()

    def _finish(self, is_caught_up: bool) -> None:
        for index in self._builder.lengths.nonzero()[0].tolist():
            self._builder.cut(index, truncated=False)
        self._writes.close()
