"""A thread that makes calls one at a time, in the order in which they were submitted.

It is built on ``SimpleQueue`` alone. A Ctrl-C in the caller can leave a ``Condition``, an ``Event``
or a ``Future`` locked for ever, but not that.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Callable

from batchenv.system.timeouts import CHECK_SECONDS, Timeout


class Submission:
    """One submitted call. Once ``is_done``, ``error`` is what it raised, if anything."""

    def __init__(self, call: Callable[[], object], size: int) -> None:
        self.is_done = False
        self.error: BaseException | None = None
        self.size = size
        self._call: Callable[[], object] | None = call
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()

    def wait(self, seconds: float | None) -> bool:
        """Whether it is done, after at most that long."""
        if not self.is_done:
            timeout = Timeout(seconds)
            while not self.is_done and not timeout.has_run_out():
                with contextlib.suppress(queue.Empty):
                    self._bell.get(timeout=CHECK_SECONDS)
        return self.is_done

    def _run(self) -> None:
        call, self._call = self._call, None  # so that what the call holds is freed with it
        assert call is not None
        try:
            call()
        except BaseException as error:
            self.error = error

    def _announce(self) -> None:
        self.is_done = True
        self._bell.put(None)


class SerialExecutor:
    """Its thread is a daemon, so that a call which never returns cannot keep the program alive."""

    def __init__(self, name: str) -> None:
        self._tasks: queue.SimpleQueue[Submission | None] = queue.SimpleQueue()
        # Each total has one writer, so they need no lock.
        self._submitted_size = self._finished_size = 0
        self.is_busy = False
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def submit(self, call: Callable[[], object], size: int = 0) -> Submission:
        """``size`` is whatever the caller wants ``backlog_size`` to add up, such as bytes."""
        task = Submission(call, size)
        self._submitted_size += size
        self._tasks.put(task)
        return task

    @property
    def backlog(self) -> int:
        """How many calls have not been started."""
        return self._tasks.qsize()

    @property
    def backlog_size(self) -> int:
        """The sum of the sizes of the calls that have not finished."""
        return self._submitted_size - self._finished_size

    def stop(self) -> None:
        """Have the thread end after the calls that it has been given."""
        self._tasks.put(None)

    def join(self, seconds: float) -> bool:
        """Whether the thread has ended, after at most that long."""
        if self._thread is not threading.current_thread():
            self._thread.join(max(seconds, 0))
        return not self._thread.is_alive()

    def _work(self) -> None:
        while (task := self._tasks.get()) is not None:
            self.is_busy = True
            task._run()
            self.is_busy = False
            self._finished_size += task.size
            task._announce()
            del task
