"""Calls the machine code over a range of rows, on one thread or several."""

from __future__ import annotations

import concurrent.futures
import ctypes
import functools
import os
import pickle
import time

import numpy as np

from batchenv.envs.native import blueprint as words
from batchenv.envs.native.machine_code import Code
from batchenv.errors import EnvError
from batchenv.pool.cores import split_rows, usable_cores

# Handing work to a thread and back costs about 50 us, so each needs a few times that to do.
_SECONDS_PER_THREAD = 150e-6
_TIMED_RUNS = 4


class _Raised(ctypes.Structure):
    """The start of Numba's record of an exception."""

    _fields_ = (
        ("pickle", ctypes.c_void_p),
        ("size", ctypes.c_int32),
        ("hash", ctypes.c_void_p),
        ("function", ctypes.c_void_p),
        ("dynamic_arguments", ctypes.c_int32),
    )


class Job:
    """``run()`` gives 0 unless the code raised; ``words[STATUS]`` is then its result."""

    def __init__(
        self, code: Code, tasks: int, rows: range, lanes: int, template: np.ndarray
    ) -> None:
        self._code, self._lanes = code, lanes
        self._array = template.copy()
        self.words = self._array.data
        self._array[[words.TASKS, words.START, words.STOP]] = tasks, rows.start, rows.stop
        at = self._array.ctypes.data
        arguments = [ctypes.c_void_p(at + 8 * w) for w in (words.STATUS, words.EXCEPTION, 0)]
        self.run = functools.partial(ctypes.CFUNCTYPE(ctypes.c_int)(code.address), *arguments)

    def error(self) -> EnvError:
        """What the code raised. A vectorized loop knows only the block of rows that it was in."""
        what = "an exception, whose message is lost because it is not a constant"
        if self.words[words.EXCEPTION]:
            raised = _Raised.from_address(self.words[words.EXCEPTION])
            if raised.dynamic_arguments <= 0:
                kind, args, _ = pickle.loads(ctypes.string_at(raised.pickle, raised.size))
                what = f"{kind.__name__}: {', '.join(map(str, args or ()))}"
        row = self.words[words.ROW]
        rows = range(row, min(row + self._lanes, self.words[words.STOP]))
        return EnvError(f"the compiled code raised {what}", rows)


class Team:
    """The same tasks for every row, shared among threads.

    With ``threads=None`` it times its first runs, and then takes as many as the work can feed.
    """

    def __init__(
        self,
        code: Code,
        tasks: int,
        num: int,
        lanes: int,
        template: np.ndarray,
        threads: int | None,
    ) -> None:
        self._job = functools.partial(Job, code, tasks, lanes=lanes, template=template)
        self._num, self._lanes = num, lanes
        self._timings: list[float] | None = [] if threads is None else None
        self._executor: concurrent.futures.ThreadPoolExecutor | None = None
        self._pid = 0
        self._share(threads or 1)

    @property
    def is_alone(self) -> bool:
        """Whether it has settled on one thread."""
        return self._timings is None and len(self.jobs) == 1

    def _share(self, threads: int) -> None:
        num, lanes = self._num, self._lanes
        shares = split_rows(-(-num // lanes), threads)
        self.jobs = [self._job(range(s.start * lanes, min(s.stop * lanes, num))) for s in shares]

    def run(self, ob: np.ndarray | None = None) -> None:
        """Do the tasks; with ``ob``, write observations there."""
        if ob is not None:
            address = ob.__array_interface__["data"][0]
            for job in self.jobs:
                job.words[words.OB] = address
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

    def _run_on_threads(self, ob: np.ndarray | None) -> list[int]:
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


def _run_holding(job: Job, ob: np.ndarray | None) -> int:
    """``ob`` is passed only to keep it alive while this thread writes to it."""
    return job.run()  # type: ignore[no-any-return]
