"""Records each episode to a pickle."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

from batchenv.core.env import Env
from batchenv.errors import whole_number
from batchenv.recorders import episode_file
from batchenv.recorders.episode_recorder import EpisodeRecorder
from batchenv.recorders.pickle_sink import PickleSink
from batchenv.recorders.recorder import Schedule
from batchenv.system.files import prepare_directory
from batchenv.system.write_queue import WriteQueue


class TrajectoryRecorderWrapper(EpisodeRecorder, changes=()):
    """Saves each episode as ``{filename_prefix}{number}.pickle``, in gym3's format with more keys.

    Args:
        rows: The rows to record; by default all.
        episodes: Which of each row's episodes to record, counting from 0. An int ``n`` selects
            every nth. A function takes the episode's number and returns whether to record it.
        drop_info: The info keys to leave out, such as ``["rgb"]``; or ``True`` for all.
        background: Write on a thread. Otherwise an episode is saved during the ``act`` that ends
            it, or during the following call if the env is one of a pool's ``parts``.
        queue_bytes: How many bytes may be queued for that thread before steps wait for it.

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
        super().__init__(env, rows, episodes, drop_info, eager=not background)
        self._in_background = background
        limit = whole_number("queue_bytes", queue_bytes, 0)
        path = prepare_directory(directory)
        self._files = files = episode_file.EpisodeFiles(path, filename_prefix)

        def send(episode: dict[str, Any], size: int, done: Callable[[], None]) -> None:
            def write() -> None:
                files.write(episode)
                done()

            writes.add(write, size)

        self._tape.sink = PickleSink(self._tape, send)
        self._writes = writes = WriteQueue(path, limit if background else None)
        self._start()

    def before_step(self) -> None:
        super().before_step()
        if self._writes.waiting:  # after a failed write, no step until there is room for it
            self._writes.drain()

    def afterwards(self) -> None:
        if self._writes.waiting and not self._in_background:
            self._writes.drain()

    def _finish(self, is_caught_up: bool) -> None:
        self._tape.close()
        self._writes.close()
        self._files.sync()

    def _save_finished(self) -> None:
        self._writes.drain(fully=True)
        self._files.sync()
