"""Has an env's code work on a range of games, on one thread or several."""

from __future__ import annotations

import concurrent.futures
import functools
import os
import time

import numpy as np

from batchenv.envs.native import words
from batchenv.envs.native.engine import Engine
from batchenv.pool.cores import split_rows, usable_cores

# Handing work to a thread and back costs about 50 us, so each needs a few times that to do.
_SECONDS_PER_THREAD = 150e-6
_TIMED_RUNS = 4


class Job:
    """``run()`` gives 0 unless the code raised; ``words[STATUS]`` is then its result. Otherwise
    ``error()`` says what it raised."""

    def __init__(self, engine: Engine, tasks: int, games: range, template: np.ndarray) -> None:
        self._array = template.copy()
        self._array[[words.TASKS, words.START, words.STOP]] = tasks, games.start, games.stop
        self.words = self._array.data
        self.run = engine.prepare(self._array)
        self.error = functools.partial(engine.error, self._array)


class Team:
    """The same tasks for every game, shared among threads.

    With ``threads=None`` it times its first runs, and then takes as many as the work can feed.
    """

    def __init__(
        self, engine: Engine, tasks: int, template: np.ndarray, threads: int | None
    ) -> None:
        self._job = functools.partial(Job, engine, tasks, template=template)
        self._memory = engine.memory
        self._timings: list[float] | None = [] if threads is None else None
        self._executor: concurrent.futures.ThreadPoolExecutor | None = None
        self._pid = 0
        self._share(threads or 1)

    @property
    def is_alone(self) -> bool:
        """Whether it has settled on one thread."""
        return self._timings is None and len(self.jobs) == 1

    def _share(self, threads: int) -> None:
        shares = split_rows(self._memory.games, threads, self._memory.blueprint.lanes)
        self.jobs = list(map(self._job, shares))

    def set_tasks(self, tasks: int) -> None:
        for job in self.jobs:
            job.words[words.TASKS] = tasks

    def run(self, ob: list[np.ndarray] | None = None) -> None:
        """Do the tasks; with ``ob``, write the observation's leaves there."""
        if ob is None and self.is_alone:
            if self.jobs[0].run():
                raise self.jobs[0].error()
            return
        for word, leaf in enumerate(ob or (), self._memory.leaf_words.ob):
            address = leaf.__array_interface__["data"][0]
            for job in self.jobs:
                job.words[word] = address
        start = time.perf_counter()
        statuses = [self.jobs[0].run()] if len(self.jobs) == 1 else self._run_on_threads(ob)
        if any(statuses):
            raise next(job for job, bad in zip(self.jobs, statuses, strict=True) if bad).error()
        if self._timings is not None:
            self._timings.append(time.perf_counter() - start)
            if len(self._timings) == _TIMED_RUNS:
                fed, self._timings = int(min(self._timings) / _SECONDS_PER_THREAD), None
                if fed > 1:
                    limit = os.environ.get("NUMBA_NUM_THREADS", "")
                    self._share(max(1, min(fed, int(limit) if limit.isdigit() else usable_cores())))

    def _run_on_threads(self, ob: list[np.ndarray] | None) -> list[int]:
        if self._executor is None or self._pid != os.getpid():  # a fork does not copy threads
            self._executor = concurrent.futures.ThreadPoolExecutor(len(self.jobs) - 1, "batchenv")
            self._pid = os.getpid()
        try:
            futures = [self._executor.submit(_run_holding, job, ob) for job in self.jobs[1:]]
            return [self.jobs[0].run(), *(future.result() for future in futures)]
        except BaseException:  # a Ctrl-C: no thread may still be writing when the caller goes on
            self.close()
            raise

    def close(self) -> None:
        if self._executor is not None and self._pid == os.getpid():
            self._executor.shutdown()
        self._executor = None


def _run_holding(job: Job, ob: list[np.ndarray] | None) -> int:
    """``ob`` is passed only to keep it alive while this thread writes to it."""
    return job.run()  # type: ignore[no-any-return]
