"""Lets one thread at a time into an object's methods, and stays sound under Ctrl-C."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from batchenv.errors import ClosedError
from batchenv.system.timeouts import CHECK_SECONDS, Timeout

_Method = TypeVar("_Method", bound=Callable[..., Any])
_WAIT_SECONDS = 300.0


class Locks:
    """Re-entrant locks that are taken together; by default, one new lock."""

    def __init__(self, locks: Iterable[Any] | None = None) -> None:
        self.each = (threading.RLock(),) if locks is None else tuple(locks)

    def __reduce__(self) -> tuple[Any, ...]:
        return Locks, ()  # a copy of the object that has them gets its own


def one_thread_at_a_time(method: _Method) -> _Method:
    """Has ``method`` hold ``self._locks``, so that a call from a second thread waits its turn.

    A ``with`` statement would not do: on Python 3.14, a Ctrl-C can land between its taking a lock
    and its entering the block, and then the lock is never released.
    """

    @functools.wraps(method)
    def guarded(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        locks = self._locks.each
        try:
            for lock in locks:
                if not lock.acquire(False):
                    _wait_for(lock)
            return method(self, *args, **kwargs)
        finally:
            try:
                for lock in locks:
                    lock.release()
            except RuntimeError:
                pass  # the wait for this one was given up, so the rest were not taken either
            except BaseException:
                _release_those_held(locks)
                raise

    return cast(_Method, guarded)


def _wait_for(lock: Any) -> None:
    timeout = Timeout(_WAIT_SECONDS)
    while not lock.acquire(timeout=CHECK_SECONDS):
        if timeout.has_run_out():
            raise ClosedError(
                f"another thread has been in a call to this env for {_WAIT_SECONDS:g} s; "
                "use an env from one thread at a time"
            )


def _release_those_held(locks: Iterable[Any]) -> None:
    for lock in locks:
        with contextlib.suppress(RuntimeError):
            lock.release()
