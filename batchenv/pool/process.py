"""Starts worker processes, and stops them however they behave."""

from __future__ import annotations

import os
import pickle
import secrets
import signal
import subprocess
import time
import traceback
import weakref
from collections.abc import Callable, Sequence

from batchenv.core.env import Env
from batchenv.pool import worker
from batchenv.pool.channel import CLOSE_FAILED, CLOSED, CLOSING, SERVING, Channel, open_ends
from batchenv.pool.log_pipe import LogReader
from batchenv.pool.messages import Failure
from batchenv.pool.surroundings import Surroundings
from batchenv.system.guard import WORKER_MARK, end_processes

_BOOTSTRAP = (
    "import sys; core, *fds = map(int, sys.argv[1].split()); sys.path[:] = sys.argv[2:]; "
    "del sys.argv[1:]; from batchenv.pool.worker import run; run(fds, core)"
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
        """Start a fresh interpreter; or, given ``fork``, a copy of this one that builds with it."""
        self.pid = 0
        self.status: int | None = None
        self.close_failure: Failure | None = None
        self.last_reply = 0, b""  # its word and message, once it has stopped
        self._popen: subprocess.Popen[bytes] | None = None
        # It starts with the mark of the worker that this process may be, and so ends with that one.
        self._mark = f"{os.environ.get(WORKER_MARK, '')}{secrets.token_hex(8)}/"
        mine, theirs = open_ends()
        self.channel = Channel(mine[:-1], is_worker=False)
        self._logs = LogReader(mine[-1])
        self.relay_logs = self._logs.relay
        _live.add(self)
        # The worker inherits the mask, so that a Ctrl-C cannot hit it before it can ignore one.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            try:
                fds = [*theirs, shared_file]
                if fork is None:
                    self.pid = self._spawn(fds, core, surroundings)
                else:
                    self.pid = _fork(fds, core, surroundings, self._mark, fork)
            finally:
                for fd in theirs:
                    os.close(fd)
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        except BaseException:
            self.kill()
            raise

    def _spawn(self, fds: list[int], core: int, surroundings: Surroundings) -> int:
        numbers = " ".join(map(str, [core, *fds]))
        self._popen = subprocess.Popen(
            [*surroundings.interpreter, "-c", _BOOTSTRAP, numbers, *surroundings.path],
            stdin=subprocess.DEVNULL,
            cwd=surroundings.directory_to_enter(),
            env={**surroundings.environ_to_spawn_with(), WORKER_MARK: self._mark},
            pass_fds=[*fds, *surroundings.fds],
        )
        return self._popen.pid

    def has_exited(self) -> bool:
        """Reap the process if it has exited, and end what it left running."""
        if self.status is None and self.pid:
            if self._popen is not None:
                self.status = self._popen.poll()
            else:
                try:
                    pid, status = os.waitpid(self.pid, os.WNOHANG)
                    self.status = os.waitstatus_to_exitcode(status) if pid else None
                except ChildProcessError:  # the program reaps its children itself
                    self.status = 0
            if self.status is not None:
                end_processes([self.pid], WORKER_MARK, self._mark)
        return self.status is not None or not self.pid

    def send(self, signum: int) -> None:
        if not self.has_exited():
            os.kill(self.pid, signum)

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.has_exited() and time.monotonic() < deadline:
            time.sleep(0.001)

    def kill(self) -> None:
        try:
            self.send(signal.SIGKILL)
            self.wait(_EXIT_SECONDS)
            self.relay_logs()
        finally:
            self.channel.close()
            self._logs.close()

    def fate(self) -> str:
        """How the process ended, in words."""
        self.wait(_EXIT_SECONDS)
        if self.status is None:
            return "closed its pipes"
        if self.status >= 0:
            return f"exited with status {self.status}"
        names = {member.value: member.name for member in signal.Signals}
        hint = " (out of memory?)" if self.status == -signal.SIGKILL else ""
        return f"was killed by {names.get(-self.status, f'signal {-self.status}')}{hint}"


def _fork(
    fds: list[int], core: int, surroundings: Surroundings, mark: str, make: Callable[[range], Env]
) -> int:
    worker.flush_streams()
    pid = os.fork()
    if pid:
        return pid
    status = 1
    try:
        surroundings.enter_forked()
        os.environ[WORKER_MARK] = mark
        worker.run(fds, core, make)
        status = 0
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def close_seconds(timeout: float | None) -> float:
    """How long an env may take to close."""
    return min(max(timeout or worker.CLOSE_SECONDS, 5), worker.CLOSE_SECONDS)


def stop(processes: Sequence[Process], timeout: float | None) -> None:
    """End ``processes`` side by side, letting each close its env if it can. It always returns."""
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
                        process.send(signal.SIGTERM)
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
            process.send(signal.SIGKILL)
        for process in running:
            process.kill()


_live: weakref.WeakSet[Process] = weakref.WeakSet()


def _disown_all() -> None:
    # In a forked child, such as a data loader. Its copies of the pipes would hide the caller's
    # death from the workers, and its exit must not stop them.
    for process in _live:
        process.pid = 0
        process.channel.close()
        process._logs.close()
        if process._popen is not None:
            process._popen.returncode = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
