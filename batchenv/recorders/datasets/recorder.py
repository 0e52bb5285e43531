"""Records episodes to a dataset."""

from __future__ import annotations

import os
from collections.abc import Iterable

from batchenv.core.env import Env
from batchenv.recorders.datasets.blocks import BlockSink
from batchenv.recorders.datasets.chunks import zstandard
from batchenv.recorders.episode_recorder import EpisodeRecorder
from batchenv.recorders.recorder import Schedule
from batchenv.system.files import prepare_directory
from batchenv.system.locks import one_thread_at_a_time


class DatasetRecorderWrapper(EpisodeRecorder, changes=()):
    """Records episodes in one losslessly compressed file, which ``Dataset`` can sample directly.

    It saves the same data as ``TrajectoryRecorderWrapper``, and its options mean the same. It
    writes continuously on a thread, and is never more than a second behind.

    >>> import batchenv, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     with DatasetRecorderWrapper(batchenv.testing.CountingEnv(), directory) as env:
    ...         for ac in (1, 0, 1, 1):
    ...             env.act([ac])
    ...     batchenv.Dataset(directory)[0]["act"]
    array([1, 0, 1])
    """

    def __init__(
        self,
        env: Env,
        directory: str | os.PathLike[str],
        *,
        rows: Iterable[int] | None = None,
        episodes: Schedule = None,
        drop_info: Iterable[str] | bool = (),
    ) -> None:
        super().__init__(env, rows, episodes, drop_info, eager=True)
        zstandard()
        self._tape.sink = self._sink = BlockSink(self._tape, prepare_directory(directory))
        self._start()

    @one_thread_at_a_time
    def flush(self) -> None:
        """Return once every step so far is on the disk."""
        self.catch_up()
        self._expect_own_process()
        if self._is_recording:
            self._sink.flush()

    def before_step(self) -> None:
        super().before_step()
        if self._sink.writes.waiting:  # after a failed write, no step until there is room for it
            self._sink.make_room()

    def _finish(self, is_caught_up: bool) -> None:
        self._tape.close()
        self._sink.close()

    def _save_finished(self) -> None:
        self._sink.flush()
