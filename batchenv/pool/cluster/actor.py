"""The Ray actor that runs on a node: an ``EnvRunner`` whose arrays are sent in messages."""

from __future__ import annotations

import dataclasses
import logging
import pickle
import sys
import threading
from collections.abc import Callable
from typing import Any

from batchenv.core.buffers import aligned_zeros
from batchenv.core.env import Env
from batchenv.core.layout import Layout
from batchenv.pool.cluster.transfer import Results, unpack_inputs
from batchenv.pool.cores import usable_cores
from batchenv.pool.env import PoolEnv
from batchenv.pool.flags import FAILED, FATAL, STEP
from batchenv.pool.group import WorkerGroup, load_request
from batchenv.pool.local import LocalLauncher
from batchenv.pool.memory import Shared
from batchenv.pool.messages import Failure
from batchenv.pool.runner import EnvRunner
from batchenv.pool.settings import InterpreterSettings
from batchenv.pool.surroundings import Surroundings
from batchenv.pool.worker import FINISH_SECONDS

_WRITING_CALLS = ("attach", "ending", "callmethod", "call_source", "reset_waiting", "restore")


class _HostPool(PoolEnv):
    """The pool that a host runs for its rows, as opposed to one built by a user's ``make``."""

    def __init__(
        self,
        make: Callable[[range], Env],
        rows: range,
        workers: int,
        timeout: float | None,
        restarts: int,
        agents: int,
    ) -> None:
        surroundings = Surroundings.capture()
        load = load_request(lambda some: make(rows[some.start : some.stop]), surroundings)
        launcher = LocalLauncher(len(rows), workers, timeout, surroundings, None, agents)
        # Do not spin: the next step is a network round trip away, and Ray's threads need the cores
        # meanwhile.
        launcher.may_spin = False
        launcher.first_row = rows.start
        self._open(WorkerGroup(launcher, load, len(rows), restarts), copy=False)


def build_host(
    make: Callable[[range], Env],
    workers: int | None,
    cores: Callable[[], int],
    timeout: float | None,
    restarts: int,
    agents: int,
    rows: range,
) -> Env:
    """Build the env of one host. ``cores()`` returns the host's share of the node's CPUs."""
    if workers == 0:
        return make(rows)
    return _HostPool(make, rows, workers or min(cores(), usable_cores()), timeout, restarts, agents)


def _take_on(settings: InterpreterSettings) -> None:
    settings.apply()
    # The caller's log handlers cannot be reached, but Ray forwards what an actor prints.
    logging.basicConfig()


class Actor:
    """A host's actor. ``serve`` and ``close`` run on one thread, and ``interrupt`` on another."""

    def __init__(self, path: list[str]) -> None:
        sys.path += [entry for entry in path if entry not in sys.path]
        self._runner = EnvRunner(self._allocate, None, _take_on)
        self._word = 0
        self._reply: list[Any] = []
        self._results: Results | None = None
        self._closing = threading.Event()

    @property
    def _pool(self) -> _HostPool | None:
        env = getattr(self._runner, "built", None)
        return env if isinstance(env, _HostPool) else None

    def _allocate(self, ob: Layout, ac: Layout, num: int, rows: range) -> Shared:
        shared = Shared.allocate(ob, ac, len(rows), aligned_zeros)
        if (pool := self._pool) is not None:
            # Reuse the pool's own arrays. NumPy skips a copy of an array onto itself.
            buffers = dataclasses.replace(shared.buffers, ob=list(pool._workers.buffers.ob))
            shared = dataclasses.replace(shared, buffers=buffers)
        self._shared = shared
        self._results = Results(shared.buffers)
        return shared

    def serve(self, request: list[Any]) -> list[Any]:
        """Answer a request ``[word, message, inputs]`` with ``[word, message, results]``."""
        word, message, inputs = request
        if word == self._word:  # after a Ctrl-C, the caller may send a request twice
            return self._reply
        if word & STEP:
            unpack_inputs(inputs, self._shared, word)
        reply, message = self._runner.answer(word, message)
        results = None
        if (pool := self._pool) is not None and pool._group.is_closed:
            if reply & FAILED:
                reply |= FATAL
        elif self._results and (word & STEP or self._runner.last_call in _WRITING_CALLS):
            results = self._results.pack()
        self._word = word
        self._reply = [reply, message, results]
        return self._reply

    def interrupt(self) -> bool:
        """Interrupt the running call, and return True if ``close`` will now be able to run."""
        if (pool := self._pool) is not None:
            pool._group.is_wanted = False
        return pool is not None or self._closing.wait(FINISH_SECONDS)

    def close(self) -> bytes:
        """Close the env. Return a pickled ``Failure`` if that raises, or else empty bytes."""
        self._closing.set()
        try:
            self._runner.close()
        except Exception as error:
            return pickle.dumps(Failure.of(error, "close"))
        return b""
