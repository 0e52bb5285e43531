"""Workers as processes of this machine, with their arrays in shared memory."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from batchenv.core.env import Env
from batchenv.core.layout import Layout
from batchenv.errors import BatchEnvError, UsageError, whole_number
from batchenv.pool import memory
from batchenv.pool.cores import allowed_cores, split_rows, usable_cores
from batchenv.pool.launcher import Launcher
from batchenv.pool.process import Process, stop
from batchenv.pool.surroundings import Surroundings
from batchenv.system.host import host

MAX_WORKERS = 4096


class LocalLauncher(Launcher):
    """Starts local processes. With ``fork``, they are forked and call it to build their envs."""

    def __init__(
        self,
        num: int,
        workers: int | None,
        timeout: float | None,
        surroundings: Surroundings,
        fork: Callable[[range], Env] | None,
        agents: int,
    ) -> None:
        if fork is not None and not hasattr(os, "fork"):
            raise UsageError("start_method='fork' needs Linux or macOS; leave it out on Windows")
        cores = usable_cores()
        count = cores if workers is None else whole_number("workers", workers, 1)
        if min(count, num) > MAX_WORKERS:
            raise UsageError(f"workers must be at most {MAX_WORKERS:,}; got {count:,}")
        super().__init__(split_rows(num, count, whole_number("agents", agents, 1)), timeout)
        self.may_spin = 1 < cores >= len(self.shares)
        ids = allowed_cores()
        pin = hasattr(os, "sched_setaffinity") and len(ids) == len(self.shares)
        self._cores = {rows.start: ids[i] if pin else -1 for i, rows in enumerate(self.shares)}
        self._surroundings = surroundings
        self._fork = fork
        self._file = host.open_nameless_file()

    def start(self, rows: range) -> Process:
        try:
            process = Process(self._file, self._cores[rows.start], self._surroundings, self._fork)
        except OSError as error:
            raise BatchEnvError(
                f"cannot start a worker: {error}. Use fewer workers, or raise the limits on "
                "processes and open files (ulimit)",
                rows,
            ) from error
        self.workers.append(process)
        return process

    def share(self, ob: Layout, ac: Layout, num: int) -> memory.Shared:
        return memory.Shared.in_file(self._file, ob, ac, num, create=True)

    def stop(self, workers: Sequence[Process]) -> None:
        stop(workers, self.timeout)

    def release(self) -> None:
        try:
            self.stop(self.workers)
        finally:
            host.close(self._file)
