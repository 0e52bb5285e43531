"""Where a group's workers run, and what the group needs of each."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any, Protocol

from batchenv.core.layout import Layout
from batchenv.errors import BatchEnvError
from batchenv.pool.memory import Shared
from batchenv.pool.messages import Failure

# Starting an interpreter and importing libraries is not the env's doing, so a short timeout does
# not apply to it.
IMPORT_SECONDS = 120.0
IMPORTING, BUILDING = "start-up", "make"


class Transport(Protocol):
    """The caller's end of the exchange with one worker. ``Channel`` says what each call does."""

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
    """One worker, for as long as it lives."""

    close_failure: Failure | None
    last_reply: tuple[int, bytes]  # its word and message, once it has stopped

    @property
    def channel(self) -> Transport: ...
    def has_exited(self) -> bool: ...
    def fate(self) -> str: ...
    def relay_logs(self) -> None: ...


class Launcher(abc.ABC):
    """It must not refer to its group, since it cleans up after one that is garbage."""

    may_spin = False
    first_row = 0  # where its rows stand in the user's batch, if that is larger

    def __init__(self, shares: list[range], timeout: float | None) -> None:
        self.shares = shares
        self.timeout = timeout
        self.workers: list[Any] = []

    @abc.abstractmethod
    def start(self, rows: range) -> Worker:
        """A new worker for one of ``shares``, added to ``workers``."""

    @abc.abstractmethod
    def share(self, ob: Layout, ac: Layout, num: int) -> Shared:
        """The arrays from which the workers get actions, and in which their results appear."""

    @abc.abstractmethod
    def stop(self, workers: Sequence[Any]) -> None:
        """End ``workers``, letting each close its env if it can. It always returns."""

    @abc.abstractmethod
    def release(self) -> None:
        """Stop every member, and free all else."""

    def limit(self, call: str) -> float | None:
        """The seconds that a worker may take over ``call``."""
        if call == IMPORTING and self.timeout is not None:
            return max(self.timeout, IMPORT_SECONDS)
        return self.timeout

    def explain(self, error: BatchEnvError) -> BatchEnvError:
        """The error to give when a worker has failed to start with ``error``."""
        return error
