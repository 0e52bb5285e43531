"""The thread of one instance, whose calls the event loop awaits as futures."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from batchenv.errors import BatchEnvError, EnvError
from batchenv.system.executor import SerialExecutor

_MAX_WAITING = 256


class BusyError(BatchEnvError):
    """A limit has been reached, and a later request may succeed."""


def submit(thread: SerialExecutor, function: Callable[[], Any]) -> Future[Any]:
    """Have ``function`` called, unless whoever asked has given up by then."""
    if thread.backlog >= _MAX_WAITING:
        raise BusyError(f"{_MAX_WAITING} requests are waiting for this instance already")
    future: Future[Any] = Future()

    def call() -> None:
        if future.set_running_or_notify_cancel():
            _resolve(future, function)

    thread.submit(call)
    return future


def submit_last(thread: SerialExecutor, function: Callable[[], Any]) -> Future[Any]:
    """Have ``function`` called whatever happens, and then let the thread end."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()  # after which it cannot be cancelled
    thread.submit(functools.partial(_resolve, future, function))
    thread.stop()
    return future


def _resolve(future: Future[Any], function: Callable[[], Any]) -> None:
    try:
        future.set_result(function())
    except BatchEnvError as error:
        future.set_exception(error)
    except BaseException as error:  # even a SystemExit is only this env's
        failure = EnvError(f"the env raised {type(error).__name__}: {error}")
        failure.__cause__ = error
        future.set_exception(failure)
