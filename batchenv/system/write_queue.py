"""Holds what has been recorded until it is on disk, which a failed write does not change."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from pathlib import Path

from batchenv.errors import RecordingError
from batchenv.system.executor import SerialExecutor, Submission
from batchenv.system.interrupts import Uninterrupted

_STALL_SECONDS = 300.0  # for one file


class WriteQueue:
    """Runs writes in order: in ``drain``, or with ``limit`` on a thread, which may fall behind by
    that many bytes.

    A write that fails stays first in line. Its error is raised by ``drain``, and the next ``drain``
    tries it again.
    """

    def __init__(self, directory: Path, limit: int | None) -> None:
        self._directory, self._limit = directory, limit or 0
        self.waiting: deque[Callable[[], None]] = deque()
        self._tasks: deque[Submission] = deque()  # the thread's turns that `drain` has not seen end
        self._error: BaseException | None = None  # of the write at which the thread has halted
        # Started now, since no thread can be started at exit.
        self._executor = None if limit is None else SerialExecutor("batchenv-writer")

    def add(self, write: Callable[[], None], size: int) -> None:
        self.waiting.append(write)
        if self._executor is not None:
            self._tasks.append(self._executor.submit(self._write_next, size))

    def drain(self, fully: bool = False) -> None:
        """Return when the queue is within its limit, or with ``fully`` when it is empty."""
        if self._executor is None:
            self._write_all()
            return
        if self._error is not None:
            # The thread skips its turns while there is an error. Once it is idle, the caller tries
            # again, and so hears at once whether there is still no room.
            self._wait_for_thread(self._executor, fully=True)
            self._write_all()
            self._error = None
            return
        self._wait_for_thread(self._executor, fully)
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        try:
            self.drain(fully=True)
        except RecordingError as error:
            raise RecordingError(
                f"{error}. Episodes or blocks still in memory: {len(self.waiting)}. "
                "They are written again at the next close(), or when the program exits"
            ) from error
        finally:
            if self._executor is not None and not self._tasks:
                self._executor.stop()
                self._executor = None

    def _wait_for_thread(self, executor: SerialExecutor, fully: bool) -> None:
        tasks = self._tasks
        while tasks and (tasks[0].is_done or fully or executor.backlog_size > self._limit):
            if not tasks[0].wait(_STALL_SECONDS):
                raise RecordingError(
                    f"a write to {self._directory} has not finished in {_STALL_SECONDS:g} s"
                )
            tasks.popleft()

    def _write_all(self) -> None:
        while self.waiting:
            with Uninterrupted():  # or a file could be written, and stay in line for another time
                self.waiting[0]()
                self.waiting.popleft()

    def _write_next(self) -> None:
        if self._error is None:
            try:
                self.waiting[0]()
                self.waiting.popleft()
            except BaseException as error:
                self._error = error
