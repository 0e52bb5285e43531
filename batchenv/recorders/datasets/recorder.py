"""Records episodes to a dataset."""

from __future__ import annotations

import os
from collections.abc import Iterable

import numpy as np

from batchenv.core.env import Env
from batchenv.core.events import Step
from batchenv.core.info import STEP_LOST, WORKER_ERROR
from batchenv.recorders.datasets.chunks import zstandard
from batchenv.recorders.datasets.tape import Tape
from batchenv.recorders.episode_recorder import EpisodeRecorder
from batchenv.recorders.recorder import Schedule, as_schedule
from batchenv.system.files import prepare_directory
from batchenv.system.locks import one_thread_at_a_time


class DatasetRecorderWrapper(EpisodeRecorder, changes=()):
    """Saves what ``TrajectoryRecorderWrapper`` does, compressed without loss, in one file that
    ``Dataset`` can sample from at once. It writes as it goes, on a thread, and is never more than a
    second behind. The options are that recorder's.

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
        super().__init__(env, rows, drop_info, eager=True)
        zstandard()
        schedule = None if episodes is None else as_schedule(episodes)
        self._tape = Tape(env, self._rows, schedule, prepare_directory(directory))
        self._start(self._tape)

    @one_thread_at_a_time
    def flush(self) -> None:
        """Return once every step so far is on the disk."""
        self.catch_up()
        self._expect_own_process()
        if self._is_recording:
            self._tape.flush()

    def before_step(self) -> None:
        super().before_step()
        if self._tape.writes.waiting:  # after a failed write, no step until there is room for it
            self._tape.make_room()

    def on_step(self, step: Step) -> None:
        tape, infos, places = self._tape, self._infos, self._places
        moved = None if step.all_moved else step.moved[places].copy()
        ended = step.ended[places].copy()
        kept = last_infos = None
        with_new_worker = []
        if infos:
            kept = self._kept_infos(
                step.ended if step.all_moved else step.ended | ~step.moved, infos
            )
            last_infos = {}
            for index in ended.nonzero()[0].tolist():
                info = infos[self._rows[index]]
                last_infos[index] = self._last_info(info)
                if STEP_LOST in info:  # by a pool that is out of sight, behind another library
                    tape.cut(index, truncated=True)
                    moved = np.ones_like(ended) if moved is None else moved
                    moved[index] = ended[index] = False
                if WORKER_ERROR in info:
                    with_new_worker.append(index)
        tape.add_step(step, moved, ended, self._ending, self._take_extras(), kept, last_infos)
        for index in with_new_worker:
            tape.lose_history(index)

    def _finish(self, is_caught_up: bool) -> None:
        self._tape.close()
