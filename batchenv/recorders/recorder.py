"""The base of recorders, which must finish their files however the program ends."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeAlias

from batchenv.core.step_wrapper import StepWrapper
from batchenv.errors import whole_number
from batchenv.system.interrupts import Uninterrupted

Schedule: TypeAlias = "int | Callable[[int], bool] | None"

_log = logging.getLogger("batchenv")
# How long SIGTERM waits for a moment at which the recorders are whole.
_SECONDS_FOR_A_STEP, _SECONDS_FOR_A_WRITE = 0.5, 10.0
_terminations: list[float] = []  # the times at which it has come


class Recorder(StepWrapper, changes=()):
    """A subclass calls ``_start_recording`` when it is made, and defines ``_finish``."""

    _can_be_copied = False

    _is_recording = False

    def _start_recording(self) -> None:
        self._pid = os.getpid()
        self._is_recording = True
        _recorders.add(self)
        atexit.unregister(_finish_all)  # to run before the exit handler that stops any pool
        atexit.register(_finish_all)
        _finish_when_a_child_process_ends()
        _set_terminate_handler(signal.SIG_DFL, _save_and_terminate)

    def _save_finished(self) -> None:
        """Put the finished episodes on the disk. It must not touch the env, which may be in a
        step."""

    def _finish(self, is_caught_up: bool) -> None:
        """Save what is under way. Unless ``is_caught_up``, the env has failed, or is in a step that
        the recorder has not seen. It is called again if it raises."""
        raise NotImplementedError

    def _stop_recording(self) -> None:
        if not self._is_recording or self._pid != os.getpid():
            return
        is_caught_up = False
        try:
            is_caught_up = self.catch_up(insist=False)
        finally:
            with Uninterrupted():
                self._finish(is_caught_up)
                self._is_recording = False
                if not any(recorder._is_recording for recorder in _recorders):
                    _set_terminate_handler(_save_and_terminate, signal.SIG_DFL)

    def close(self) -> None:
        if self.closed:
            self._stop_recording()  # what could not be saved then may be now
        super().close()

    def _release(self) -> None:
        try:
            self._stop_recording()
        finally:
            self.env.close()

    def __del__(self) -> None:
        try:
            self._stop_recording()
        except Exception as error:
            _log.error("a recording could not be finished: %s", str(error))


_recorders: weakref.WeakSet[Recorder] = weakref.WeakSet()


def _finish_all() -> None:
    for recorder in list(_recorders):
        recorder.__del__()


def _finish_when_a_child_process_ends() -> None:
    """A process of ``multiprocessing`` skips ``atexit``, and runs that library's finalizers."""
    library = sys.modules.get("multiprocessing")
    if library is not None and library.parent_process() is not None:
        _register_finalizer(os.getpid())


@functools.cache
def _register_finalizer(pid: int) -> None:
    from multiprocessing.util import Finalize

    Finalize(None, _finish_all, exitpriority=100)


def _set_terminate_handler(old: Any, new: Any) -> None:
    """A program that has its own handler decides itself how it ends."""
    if signal.getsignal(signal.SIGTERM) == old:
        with contextlib.suppress(ValueError):  # only the main thread may
            signal.signal(signal.SIGTERM, new)


def _save_and_terminate(number: int, frame: FrameType | None) -> None:
    """Let SIGTERM end the program as it would have, but save the finished episodes first."""
    _terminations.append(time.monotonic())
    waited = _terminations[-1] - _terminations[0]
    is_between_calls = not _is_within("batchenv.", frame)
    is_writing = _is_within("batchenv.recorders.", frame)
    if not is_between_calls and waited < (
        _SECONDS_FOR_A_WRITE if is_writing else _SECONDS_FOR_A_STEP
    ):
        threading.Timer(0.001, os.kill, (os.getpid(), number)).start()
        return
    signal.signal(number, signal.SIG_DFL)  # so that a second one ends a write that is stuck
    try:
        for recorder in list(_recorders):
            if recorder._is_recording and recorder._pid == os.getpid():
                try:
                    if is_between_calls:
                        recorder.catch_up(insist=False)
                    recorder._save_finished()
                except Exception as error:
                    _log.error("a recording could not be finished: %s", str(error))
    finally:
        signal.raise_signal(number)


def _is_within(package: str, frame: FrameType | None) -> bool:
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(package):
            return True
        frame = frame.f_back
    return False


def as_schedule(episodes: Schedule) -> Callable[[int], bool]:
    """A test of an episode's number, from ``None`` for all, ``n`` for every nth, or such a test."""
    if callable(episodes):
        return episodes
    period = 1 if episodes is None else whole_number("episodes", episodes, 1)
    return lambda episode: episode % period == 0
