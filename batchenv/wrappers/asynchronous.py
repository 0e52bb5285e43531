"""Runs an env's steps on a background thread."""

from __future__ import annotations

import contextlib
import queue
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchenv.core.env import Ending, Env, Wrapper
from batchenv.core.layout import ActionCheck
from batchenv.errors import WorkerTimeoutError
from batchenv.system.interrupts import Uninterrupted

_CLOSE_SECONDS = 5.0


class _Step:
    def __init__(self, ac: Any) -> None:
        self.ac = ac
        self.is_done = False
        self.bell: queue.SimpleQueue[None] = queue.SimpleQueue()  # Ctrl-C can break an Event
        self.error: BaseException | None = None


def _take_steps(env: Env, steps: queue.SimpleQueue[_Step | None]) -> None:
    while (step := steps.get()) is not None:
        try:
            env.act(step.ac)
        except BaseException as error:
            step.error = error
        step.is_done = True
        step.bell.put(None)


class AsynchronousWrapper(Wrapper):
    """Makes ``act`` return at once. It pays when the env releases the GIL, as C envs do.

    The next call waits for the step, for at most ``timeout`` seconds, and raises what it raised.
    """

    _changes_nothing = _passes_steps_on = True
    _ticket: int = 0

    def __init__(self, env: Env, *, timeout: float | None = 120.0) -> None:
        super().__init__(env)
        self._timeout = timeout
        self._check = ActionCheck(self.ac_space, self.num, self._strict_actions)
        self._running: _Step | None = None
        self._steps: queue.SimpleQueue[_Step | None] = queue.SimpleQueue()
        # A daemon, so that a step that never returns cannot keep the program alive.
        self._thread = threading.Thread(target=_take_steps, args=(env, self._steps), daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, self._steps.put, None)

    def act(self, ac: Any) -> None:
        own = self._check.layout.build([array.copy() for array in self._check(ac)])
        self._wait(self._timeout)
        with Uninterrupted():
            self._running = _Step(own)
            self._ticket += 1
            self._steps.put(self._running)

    def observe(self) -> tuple[np.ndarray, Any, np.ndarray]:
        self._wait(self._timeout)
        return self.env.observe()

    def ending(self) -> Ending:
        self._wait(self._timeout)
        return self.env.ending()

    def get_info(self) -> list[dict[str, Any]]:
        self._wait(self._timeout)
        return self.env.get_info()

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        self._wait(self._timeout)
        return self.env.callmethod(method, *args, **kwargs)

    def _wait(self, timeout: float | None) -> None:
        step = self._running
        if step is None:
            return
        if not step.is_done:
            with contextlib.suppress(queue.Empty):
                step.bell.get(timeout=timeout)
        if not step.is_done:
            raise WorkerTimeoutError(
                f"act did not return in {timeout:g} s. Raise timeout= if the env is that slow, "
                "or run it in a PoolEnv, which can stop it",
                range(self.num),
            )
        self._running = None
        if step.error is not None:
            raise step.error

    def _release(self) -> None:
        self._stop()
        self._thread.join(min(self._timeout or _CLOSE_SECONDS, _CLOSE_SECONDS))
        if self._thread.is_alive():
            return  # closing the env under a running step could crash the process
        try:
            self._wait(0)
        finally:
            self.env.close()
