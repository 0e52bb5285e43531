"""The interfaces through which a ``WorkerGroup`` starts workers and talks to them."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, Protocol

from batchenv.core.layout import Layout
from batchenv.errors import BatchEnvError
from batchenv.pool.memory import Shared
from batchenv.pool.messages import Failure

# The env is not responsible for the time to start an interpreter and import libraries, so a short
# timeout does not apply to that.
IMPORT_SECONDS = 120.0
IMPORTING, BUILDING = "start-up", "make"


class Transport(Protocol):
    """The caller's end of the exchange with one worker. ``Channel`` documents the methods."""

    hung_up: bool

    def post(self, word: int) -> None: ...
    def peek(self) -> int: ...
    def wait(self, seen: int, spin: int, seconds: float) -> int: ...
    def write_message(self, data: bytes) -> None: ...
    def read_message(self) -> bytes: ...
    @staticmethod
    def refresh(transports: Sequence[Any]) -> None: ...
    @staticmethod
    def wait_for_any(waits: Sequence[tuple[Any, int]], seconds: float) -> None: ...


class Worker(Protocol):
    """One worker process or actor. A restart creates a new one."""

    close_failure: Failure | None
    last_reply: tuple[int, bytes]  # the word and message of its last reply, once it has stopped

    @property
    def channel(self) -> Transport: ...
    def has_exited(self) -> bool: ...
    def fate(self) -> str: ...
    def relay_logs(self) -> None: ...


class Launcher(abc.ABC):
    """Starts and stops the workers of a group, and provides their arrays.

    It must not refer to its group, since it cleans up after the group is garbage collected.
    """

    may_spin = False
    first_row = 0  # the index of its first row, if it serves only a part of the user's batch

    def __init__(self, shares: list[range], timeout: float | None) -> None:
        self.shares = shares
        self.timeout = timeout
        self.workers: list[Any] = []

    @abc.abstractmethod
    def start(self, rows: range) -> Worker:
        """Start a worker for one of ``shares``, add it to ``workers``, and return it."""

    @abc.abstractmethod
    def share(self, ob: Layout, ac: Layout, num: int) -> Shared:
        """Allocate the arrays that carry actions to the workers, and results back."""

    @abc.abstractmethod
    def stop(self, workers: Sequence[Any]) -> None:
        """Stop ``workers``, letting each close its env if it can. This never hangs."""

    @abc.abstractmethod
    def release(self) -> None:
        """Stop every worker, and free all other resources."""

    def limit(self, call: str) -> float | None:
        """Return a worker's time limit for ``call``, in seconds."""
        if call == IMPORTING and self.timeout is not None:
            return max(self.timeout, IMPORT_SECONDS)
        return self.timeout

    def explain(self, error: BatchEnvError) -> BatchEnvError:
        """Return the error to raise when a worker has failed to start with ``error``."""
        return error
