"""A thread for one instance, which does its calls one at a time."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from batchenv.errors import BatchEnvError, EnvError

_MOST_WAITING = 256


class BusyError(BatchEnvError):
    """A limit has been reached, and a later request may succeed."""


class Lane:
    """A daemon, so that an env which never returns cannot keep the program alive."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.is_busy = False
        threading.Thread(target=self._work, name="batchenv-instance", daemon=True).start()

    def submit(self, function: Callable[[], Any], is_last: bool = False) -> Future[Any]:
        if self._calls.qsize() >= _MOST_WAITING and not is_last:
            raise BusyError(f"{_MOST_WAITING} requests are waiting for this instance already")
        future: Future[Any] = Future()
        self._calls.put((function, future, is_last))
        return future

    def _work(self) -> None:
        is_last = False
        while not is_last:
            function, future, is_last = self._calls.get()
            if not future.set_running_or_notify_cancel():  # whoever asked has given up
                if not is_last:
                    continue
                future = Future()
            self.is_busy = True
            try:
                future.set_result(function())
            except BatchEnvError as error:
                future.set_exception(error)
            except BaseException as error:  # even a SystemExit is only this env's
                failure = EnvError(f"the env raised {type(error).__name__}: {error}")
                failure.__cause__ = error
                future.set_exception(failure)
            self.is_busy = False
            del function, future
