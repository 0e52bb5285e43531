"""A worker process's life: it serves requests, closes its env, and never outlives its caller."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import os
import pickle
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from batchenv.core.env import Env
from batchenv.core.layout import Layout
from batchenv.pool.channel import CLOSE_FAILED, CLOSED, CLOSING, Channel
from batchenv.pool.flags import LOGGED, MESSAGE, SPIN
from batchenv.pool.log_pipe import LogWriter
from batchenv.pool.memory import Shared
from batchenv.pool.messages import Failure
from batchenv.pool.runner import EnvRunner
from batchenv.system.guard import WORKER_MARK, end_processes

# How long a worker that was told to stop may take to finish its call, and then to close its env.
FINISH_SECONDS = 1.0
CLOSE_SECONDS = 25.0


class _Terminated(BaseException):
    """SIGTERM, as an exception that an env's ``except Exception`` lets through."""


def run(fds: Sequence[int], core: int, make: Callable[[range], Env] | None = None) -> None:
    """Serve until the caller hangs up. ``core`` is the one to stay on while spinning, or -1."""
    *ends, log_fd, shared_file = fds
    for fd in fds:
        os.set_inheritable(fd, False)

    def find_arrays(ob: Layout, ac: Layout, num: int, rows: range) -> Shared:
        return Shared.in_file(shared_file, ob, ac, num, create=False)[rows.start : rows.stop]

    channel = Channel(ends, is_worker=True)
    logs = LogWriter(log_fd, channel.ring)
    runner = EnvRunner(find_arrays, make, lambda surroundings: surroundings.enter_spawned(logs))
    closing = threading.Event()

    def terminate(*_: Any) -> None:
        if not closing.is_set():
            closing.set()
            raise _Terminated

    # A process group of its own: Ctrl-C reaches only the caller, which then closes the pool in
    # order, and one signal ends whatever the env has started.
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, terminate)
    # A process that the env forks must end quietly when the env terminates it.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    with contextlib.suppress(Exception):  # stderr may not be a real file
        faulthandler.enable()
    with contextlib.suppress(Exception):  # in a notebook it is a pipe, which Python would buffer
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    _follow_caller(channel.lifeline)
    lifeline = select.poll()
    lifeline.register(channel.lifeline, select.POLLIN)
    terminated = False
    try:
        _serve(channel, runner, logs, core)
    except _Terminated:
        terminated = True
    finally:
        closing.set()
        _close(channel, runner)
        # With the caller gone, nobody else will end what the env has started. Its pipes close one
        # by one, so allow it a few milliseconds.
        if lifeline.poll(5):
            _end_everything()
    if terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def _end_everything() -> None:
    """Kill all that the env has started, and then this process."""
    end_processes([], WORKER_MARK, os.environ[WORKER_MARK])
    os.killpg(0, signal.SIGKILL)


def _serve(channel: Channel, runner: EnvRunner, logs: LogWriter, core: int) -> None:
    seen = spin = 0
    everywhere = os.sched_getaffinity(0) if core >= 0 else set()
    wait = channel.wait
    post = channel.post
    answer = runner.answer
    while True:
        word = wait(seen, spin, None)
        if word == seen:
            if channel.hung_up:
                return
            continue
        seen = word
        if word & SPIN != spin:
            spin = word & SPIN
            # Spinners are always runnable, so the scheduler sees no gain in parting two that it
            # has put on one core.
            if core >= 0:
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(0, {core} if spin else everywhere)
        word, message = answer(word, channel.read_message() if word & MESSAGE else None)
        if message is not None:
            channel.write_message(message)
        if logs.has_written:
            logs.has_written = False
            word |= LOGGED
        post(word)


def _close(channel: Channel, runner: EnvRunner) -> None:
    channel.set_stage(CLOSING)
    try:
        runner.close()
    except Exception as error:
        channel.write_message(pickle.dumps(Failure.of(error, "close")))
        channel.set_stage(CLOSE_FAILED)
    else:
        channel.set_stage(CLOSED)
    finally:
        flush_streams()


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


def _follow_caller(lifeline: int) -> None:
    """Arrange to exit if the caller is killed while this process is stuck in its env."""
    main = threading.get_ident()

    def watch() -> None:
        os.read(lifeline, 1)  # nothing is ever written: this returns when the caller is gone
        time.sleep(FINISH_SECONDS)
        signal.pthread_kill(main, signal.SIGTERM)
        time.sleep(CLOSE_SECONDS)
        _end_everything()

    threading.Thread(target=watch, name="batchenv-lifeline", daemon=True).start()
    if sys.platform == "linux":
        # That thread cannot run if C code is stuck holding the GIL. So the kernel also sends
        # SIGIO when the lifeline breaks, with libc's alarm() as the handler: it is called with the
        # signal's number, 29, and SIGALRM ends the process that many seconds later.
        import fcntl

        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGIO, libc.alarm)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
