"""Holds finished episodes until they are on disk, which a failed write does not change."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

from batchenv.errors import RecordingError

_STALL_SECONDS = 300.0  # for one file


class WriteQueue:
    """Runs writes in order: at once, or with ``limit`` on a thread, behind that many bytes at most.

    A write that fails stays first in line. Its error is raised by ``drain``, and the next ``drain``
    tries it again.
    """

    def __init__(self, directory: Path, limit: int | None) -> None:
        self._directory, self._limit = directory, limit
        self.waiting: deque[tuple[Callable[[], None], int]] = deque()
        self._bytes = 0
        self._changed = threading.Condition()
        self._error: BaseException | None = None
        self._is_open = True
        self._thread: threading.Thread | None = None
        if limit is not None:
            # Started now, since no thread can be at exit.
            self._thread = threading.Thread(target=self._work, name="batchenv-writer", daemon=True)
            self._thread.start()

    def add(self, write: Callable[[], None], size: int) -> None:
        if self._thread is None:
            self.waiting.append((write, size))
            return
        with self._changed:
            self.waiting.append((write, size))
            self._bytes += size
            self._changed.notify_all()

    def drain(self, fully: bool = False) -> None:
        """Return when the queue is within its limit, or with ``fully`` when it is empty."""
        if self._thread is None:
            while self.waiting:
                self.waiting[0][0]()
                self.waiting.popleft()
            return
        with self._changed:
            if self._error is not None:
                self._error, fully = None, True  # try again, and see it through
                self._changed.notify_all()
            while self.waiting and (fully or self._bytes > (self._limit or 0)):
                if not self._changed.wait(_STALL_SECONDS):
                    raise RecordingError(
                        f"a write to {self._directory} has not finished in {_STALL_SECONDS:g} s"
                    )
                if self._error is not None:
                    raise self._error

    def close(self) -> None:
        try:
            self.drain(fully=True)
        except RecordingError as error:
            raise RecordingError(
                f"{error}. Episodes that are still in memory: {len(self.waiting)}. Another "
                "close(), or the program's exit, tries them again"
            ) from error
        finally:
            with self._changed:
                self._is_open = False
                if self._error is not None:  # the thread is idle, and the rest is up to the caller
                    self._thread = None
                self._changed.notify_all()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(
                    lambda: not self._is_open or (self.waiting and not self._error)
                )
                if not self._is_open:
                    return
                write, size = self.waiting[0]
            error = None
            try:
                write()
            except BaseException as caught:
                error = caught
            del write
            with self._changed:
                self._error = error
                if error is None:
                    self.waiting.popleft()
                    self._bytes -= size
                self._changed.notify_all()
