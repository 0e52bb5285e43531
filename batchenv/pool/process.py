"""Starts worker processes, and stops them even if they hang."""

from __future__ import annotations

import contextlib
import os
import pickle
import time
import weakref
from collections.abc import Callable, Sequence

from batchenv.core.env import Env
from batchenv.pool import worker
from batchenv.pool.channel import CLOSE_FAILED, CLOSED, CLOSING, SERVING, Channel
from batchenv.pool.log_pipe import LogReader
from batchenv.pool.messages import Failure
from batchenv.pool.surroundings import Surroundings
from batchenv.system.host import host

_BOOTSTRAP = (
    "import sys; core, *descriptors = map(int, sys.argv[1].split()); sys.path[:] = sys.argv[2:]; "
    "del sys.argv[1:]; from batchenv.pool.worker import run; run(descriptors, core)"
)
_EXIT_SECONDS = 2.0


class Process:
    """One worker process and the caller's end of its channel."""

    def __init__(
        self,
        shared_file: int,
        core: int,
        surroundings: Surroundings,
        fork: Callable[[range], Env] | None,
    ) -> None:
        """Spawn an interpreter. If ``fork`` is given, fork instead, and build the env with it."""
        self.close_failure: Failure | None = None
        self.last_reply = 0, b""  # the word and message of its last reply, once it has stopped
        with contextlib.ExitStack() as on_failure, contextlib.ExitStack() as after_the_start:
            self._held = contextlib.ExitStack()
            on_failure.callback(self._held.close)
            file = host.open_nameless_file()
            self._held.callback(host.close, file)
            workers_file = host.duplicate(file)
            after_the_start.callback(host.close, workers_file)
            log_reader, log_writer = host.open_pipe()
            after_the_start.callback(host.close, log_writer)
            logs = self._held.enter_context(contextlib.closing(LogReader(log_reader)))
            self.relay_logs = logs.relay
            self.child = self._held.enter_context(contextlib.closing(host.Child()))
            self.has_exited = self.child.has_exited
            self.channel = Channel(file, self.child.bell, is_worker=False)
            self._held.callback(self.channel.unmap)
            _live.add(self)
            on_failure.callback(self.kill)
            self._start([workers_file, log_writer, shared_file], core, surroundings, fork)
            on_failure.pop_all()

    def _start(
        self,
        files: list[int],
        core: int,
        surroundings: Surroundings,
        fork: Callable[[range], Env] | None,
    ) -> None:
        descriptors = [*files, *self.child.descriptors]
        if fork is None:
            numbers = " ".join(map(str, [core, *descriptors]))
            self.child.spawn(
                [*surroundings.interpreter, "-c", _BOOTSTRAP, numbers, *surroundings.path],
                surroundings.directory_to_enter(),
                surroundings.environ_to_spawn_with(),
                [*files, *surroundings.fds],
            )
        else:
            worker.flush_streams()
            self.child.fork(surroundings.enter_forked, lambda: worker.run(descriptors, core, fork))

    @property
    def pid(self) -> int:
        return self.child.pid

    def _wait_for_exit(self) -> None:
        deadline = time.monotonic() + _EXIT_SECONDS
        while not self.has_exited() and time.monotonic() < deadline:
            time.sleep(0.001)

    def kill(self) -> None:
        with self._held:
            self.child.kill()
            self._wait_for_exit()
            self.relay_logs()

    def fate(self) -> str:
        """Return a description of how the process ended."""
        self._wait_for_exit()
        return self.child.fate()


def close_seconds(timeout: float | None) -> float:
    """Return how many seconds an env may take to close."""
    return min(max(timeout or worker.CLOSE_SECONDS, 5), worker.CLOSE_SECONDS)


def stop(processes: Sequence[Process], timeout: float | None) -> None:
    """Stop ``processes`` in parallel, letting each close its env if it can. This never hangs."""
    running = [process for process in processes if process.pid]
    allowed = {
        SERVING: worker.FINISH_SECONDS + _EXIT_SECONDS,
        CLOSING: close_seconds(timeout),
    }
    start = time.monotonic()
    stages = dict.fromkeys(running, (SERVING, start))
    warned = False
    try:
        for process in running:
            process.channel.hang_up()
        while stages:
            now = time.monotonic()
            if not warned and now - start > worker.FINISH_SECONDS:
                warned = True
                for process in stages:
                    if process.channel.their_stage() == SERVING:
                        process.child.interrupt()
            for process, (stage, since) in list(stages.items()):
                process.relay_logs()
                if process.channel.their_stage() != stage:
                    stages[process] = process.channel.their_stage(), now
                elif process.has_exited() or now - since > allowed.get(stage, _EXIT_SECONDS):
                    del stages[process]
            time.sleep(0.002)
        for process in running:
            if process.channel.their_stage() == CLOSE_FAILED:
                process.close_failure = pickle.loads(process.channel.read_message())
            elif process.channel.their_stage() == CLOSED:
                process.last_reply = process.channel.peek(), process.channel.read_message()
            elif process.channel.their_stage() == CLOSING:
                process.close_failure = Failure.of(TimeoutError("it did not finish"), "close")
    finally:
        for process in running:
            process.child.kill()
        for process in running:
            process.kill()


_live: weakref.WeakSet[Process] = weakref.WeakSet()


def _disown_all() -> None:
    # This runs in a forked child, such as a data loader. The child's copies of the pipes would hide
    # the caller's death from the workers, and the child's exit must not stop them.
    for process in _live:
        process.child.disown()
        process._held.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
