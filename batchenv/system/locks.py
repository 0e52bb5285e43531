"""Lets one thread at a time into an object's methods, and stays sound under Ctrl-C."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

from batchenv.errors import ClosedError
from batchenv.system.timeouts import CHECK_SECONDS, Timeout

_Method = TypeVar("_Method", bound=Callable[..., Any])
_WAIT_SECONDS = 300.0


class _Several:
    """Locks that are taken together, and always in the same order."""

    def __init__(self, locks: Sequence[Any]) -> None:
        self._locks = locks

    def acquire(self, blocking: bool) -> bool:
        for lock in self._locks:
            if not lock.acquire(False):
                _wait_for(lock)
        return True

    def release(self) -> None:
        for lock in self._locks:
            try:  # noqa: SIM105 (suppress() would double the cost)
                lock.release()
            except RuntimeError:
                pass  # it was never taken, or was released before a Ctrl-C


class Locks:
    """Re-entrant locks that are taken together; by default, one new lock."""

    def __init__(self, locks: Iterable[Any] | None = None) -> None:
        each = [threading.RLock()] if locks is None else list(locks)
        self.joined: Any = each[0] if len(each) == 1 else _Several(each)

    def __reduce__(self) -> tuple[Any, ...]:
        return Locks, ()  # a copy of the object that has them gets its own


def one_thread_at_a_time(method: _Method) -> _Method:
    """Has ``method`` hold ``self._locks``, so that a call from a second thread waits its turn.

    A ``with`` statement would not do: on Python 3.14, a Ctrl-C can land between its taking a lock
    and its entering the block, and then the lock is never released.
    """

    @functools.wraps(method)
    def guarded(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        lock = self._locks.joined
        try:
            if not lock.acquire(False):
                _wait_for(lock)
            # A step makes several of these calls, and Python is quicker with plain ones.
            if kwargs or len(args) > 1:
                return method(self, *args, **kwargs)
            return method(self, args[0]) if args else method(self)
        finally:
            try:
                lock.release()
            except RuntimeError:
                pass  # the wait for it was given up
            except BaseException:  # a Ctrl-C, which may have come between two locks
                with contextlib.suppress(RuntimeError):
                    lock.release()
                raise

    return cast(_Method, guarded)


def locks_of(owner: object) -> Locks | None:
    """Return the locks that its methods take, if it has any. A user's class may use that name."""
    locks = getattr(owner, "_locks", None)
    return locks if isinstance(locks, Locks) else None


@contextlib.contextmanager
def holding(locks: Locks | None) -> Iterator[None]:
    """Hold ``locks``, if there are any. It is too slow for a step."""
    lock = threading.RLock() if locks is None else locks.joined
    try:
        if not lock.acquire(False):
            _wait_for(lock)
        yield
    finally:
        with contextlib.suppress(RuntimeError):  # the wait for it was given up
            lock.release()


def _wait_for(lock: Any) -> None:
    timeout = Timeout(_WAIT_SECONDS)
    while not lock.acquire(timeout=CHECK_SECONDS):
        if timeout.has_run_out():
            raise ClosedError(
                f"another thread has been in a call to this env for {_WAIT_SECONDS:g} s; "
                "use an env from one thread at a time"
            )
