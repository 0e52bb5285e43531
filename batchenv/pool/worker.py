"""The main loop of a worker: it serves requests, closes its env, and exits with its caller."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pickle
import sys
import threading
from collections.abc import Callable, Sequence

from batchenv.core.env import Env
from batchenv.core.layout import Layout
from batchenv.pool.channel import CLOSE_FAILED, CLOSED, CLOSING, Channel
from batchenv.pool.flags import LOGGED, MESSAGE, SPIN
from batchenv.pool.log_pipe import LogWriter
from batchenv.pool.memory import Shared
from batchenv.pool.messages import Failure
from batchenv.pool.runner import EnvRunner
from batchenv.system.host import host

# How long a worker that was told to stop may take to finish its call, and then to close its env.
FINISH_SECONDS = 1.0
CLOSE_SECONDS = 25.0


class _Terminated(BaseException):
    """A request to stop. As a ``BaseException``, it passes an env's ``except Exception``."""


def run(descriptors: Sequence[int], core: int, make: Callable[[range], Env] | None = None) -> None:
    """Serve until the caller hangs up. ``core`` is the core to pin to while spinning, or -1."""
    channel_file, log_pipe, shared_file, *of_parent = descriptors
    for descriptor in descriptors:
        host.keep_from_children(descriptor)
    closing = threading.Event()

    def terminate() -> None:
        if not closing.is_set():
            closing.set()
            raise _Terminated

    def find_arrays(ob: Layout, ac: Layout, num: int, rows: range) -> Shared:
        return Shared.in_file(shared_file, ob, ac, num, create=False)[rows.start : rows.stop]

    parent = host.Parent(of_parent, terminate, FINISH_SECONDS, CLOSE_SECONDS)
    channel = Channel(channel_file, parent.bell, is_worker=True)
    logs = LogWriter(log_pipe, channel.ring)
    runner = EnvRunner(find_arrays, make, lambda surroundings: surroundings.enter_spawned(logs))
    with contextlib.suppress(Exception):  # stderr may not be a real file
        faulthandler.enable()
    # In a notebook stdout is a pipe, which Python would buffer.
    with contextlib.suppress(Exception):
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    was_interrupted = False
    try:
        _serve(channel, runner, logs, core)
    except _Terminated:
        was_interrupted = True
    finally:
        closing.set()
        _close(channel, runner)
        parent.leave(was_interrupted)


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
            # Pin the worker while it spins. Spinning processes are always runnable, so the
            # scheduler sees no gain in separating two that it has put on one core.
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
