"""Lets a spare env be tried in this process, without a trace in the program that it is tried
for."""

from __future__ import annotations

import contextlib
import io
import os
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from batchenv.system.host import host

_KEPT_SIGNALS = ("INT", "TERM", "BREAK", "HUP", "QUIT", "ALRM", "USR1", "USR2", "URG")


class TrialTimeout(BaseException):
    """An env's own ``except Exception`` lets this through."""


class EmptyInput(io.StringIO):
    """Stands in for standard input, and notes whether the env has used it."""

    was_read = False

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("read") or name in ("buffer", "fileno"):
            self.was_read = True
        return super().__getattribute__(name)

    def __next__(self) -> Any:
        self.was_read = True
        raise StopIteration


@contextlib.contextmanager
def keeping_global_generators() -> Iterator[None]:
    """Afterwards, the global generators of Python, NumPy and torch are as they were before."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield


@contextlib.contextmanager
def leaving_no_trace(timeout: float | None) -> Iterator[EmptyInput]:
    """Hide standard input, and afterwards restore signal handlers and the global generators.

    In the main thread, ``TrialTimeout`` is raised after ``timeout`` seconds. That ends a sleep, a
    wait or a loop in Python, but not a loop in C.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(keeping_global_generators())
        stdin = _hide_standard_input(stack)
        if threading.current_thread() is threading.main_thread():
            _keep_signal_handlers(stack)
            if timeout is not None:
                _start_alarm(stack, timeout)
        yield stdin


def _hide_standard_input(stack: contextlib.ExitStack) -> EmptyInput:
    stack.callback(setattr, sys, "stdin", sys.stdin)
    sys.stdin = stdin = EmptyInput()
    with contextlib.suppress(OSError), open(os.devnull) as nothing:  # it may have been closed
        kept = os.dup(0)
        stack.callback(os.close, kept)
        stack.callback(os.dup2, kept, 0)
        os.dup2(nothing.fileno(), 0)
    return stdin


def _keep_signal_handlers(stack: contextlib.ExitStack) -> None:
    """Python has a table of its own handlers, and the system has another, which C code can set."""

    def restore(number: int, handler: Any, restore_in_c: Callable[[], object]) -> None:
        if signal.getsignal(number) is not handler and handler is not None:
            signal.signal(number, handler)
        restore_in_c()

    for name in _KEPT_SIGNALS:
        if number := int(getattr(signal, f"SIG{name}", 0)):
            stack.callback(
                restore, number, signal.getsignal(number), host.note_handler_in_c(number)
            )


def _start_alarm(stack: contextlib.ExitStack, seconds: float) -> None:
    """The program's own alarm is left alone."""
    is_due, is_over = threading.Event(), threading.Event()
    earlier = signal.getsignal(host.WAKING_SIGNAL)

    def give_up(*arguments: Any) -> None:
        if not is_due.is_set():
            if callable(earlier):  # on Windows, this is a Ctrl-C
                earlier(*arguments)
        elif not is_over.is_set():
            raise TrialTimeout

    def watch() -> None:
        while not is_over.wait(seconds):  # again and again, since the env's `close` may hang too
            is_due.set()
            host.wake_main_thread()

    signal.signal(host.WAKING_SIGNAL, give_up)
    watcher = threading.Thread(target=watch, name="batchenv-trial", daemon=True)
    stack.callback(watcher.join, 1)
    stack.callback(is_over.set)
    watcher.start()
