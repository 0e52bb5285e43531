"""The base of recorders, which must finish their files however the program ends."""

from __future__ import annotations

import atexit
import logging
import os
import weakref
from collections.abc import Callable
from typing import TypeAlias

from batchenv.core.step_wrapper import StepWrapper
from batchenv.errors import whole_number
from batchenv.system.interrupts import Uninterrupted

Schedule: TypeAlias = "int | Callable[[int], bool] | None"

_log = logging.getLogger("batchenv")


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


def as_schedule(episodes: Schedule) -> Callable[[int], bool]:
    """A test of an episode's number, from ``None`` for all, ``n`` for every nth, or such a test."""
    if callable(episodes):
        return episodes
    period = 1 if episodes is None else whole_number("episodes", episodes, 1)
    return lambda episode: episode % period == 0
