"""Runs an env's steps on a background thread."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchenv.core.attempt import NOTHING, UNKNOWN, Attempt, OnceOnly
from batchenv.core.calls import SET_STATE
from batchenv.core.env import Ending, Env, Observed, SourceCall
from batchenv.core.info import InfoColumns
from batchenv.core.layout import ActionCheck
from batchenv.core.progress import Progress
from batchenv.core.reset import ResetRequest
from batchenv.core.saved import Restore
from batchenv.core.traits import Traits
from batchenv.core.wrapper import Wrapper
from batchenv.errors import RecordingError, WorkerTimeoutError
from batchenv.system.executor import SerialExecutor, Submission
from batchenv.system.interrupts import Uninterrupted
from batchenv.system.locks import Locks, one_thread_at_a_time

_CLOSE_SECONDS = 5.0
_MAX_QUEUED = 1024


class _Promise:
    """A step, which is taken only if the one before it has been."""

    def __init__(self, step: OnceOnly, before: _Promise | None) -> None:
        self.step = step
        self.before = before
        self.task: Submission | None = None
        self.is_kept = False

    def keep(self) -> None:
        if self.before is None or self.before.is_kept:
            self.before = None
            self.step.finish()
            self.is_kept = True


class _ThreadedProgress(Progress):
    def __init__(self, env: Env) -> None:
        super().__init__()
        self._env = env

    def is_fresh(self) -> bool:
        return super().is_fresh() and self._env._stack_progress.is_fresh()

    def lost_rows(self) -> np.ndarray | None:
        return self._env._stack_progress.lost_rows()


class AsynchronousWrapper(Wrapper, changes=()):
    """Steps the env on a thread, so that ``act`` returns at once.

    This helps when the env releases the GIL, as C envs do. Up to 1,024 actions can be queued. Any
    other call waits for the queued steps, for at most ``timeout`` seconds each. If a step raised an
    exception, that call raises it, and the actions queued after that step are dropped.
    """

    _can_be_copied = False

    _stack_progress = Env._stack_progress  # type: ignore[assignment]  # it has its own, unlike a `Wrapper`

    def __init__(self, env: Env, *, timeout: float | None = 120.0) -> None:
        super().__init__(env)
        self._stack_progress = _ThreadedProgress(env)  # type: ignore[misc]
        self._locks = Locks()
        self._timeout = timeout
        self._check = ActionCheck(self.ac_space, self.num, self._stack_traits.reals)
        # The steps that `act` has promised, until they have been taken, each with the thread's try.
        self._steps: collections.deque[_Promise] = collections.deque()
        self._reset: Attempt | None = None  # until it has been counted
        self._executor = SerialExecutor("batchenv-stepper")
        self._stop = weakref.finalize(self, self._executor.stop)

    def _own_traits(self, derived: Traits) -> Traits:
        return derived.replace(counts_moves=True, splits_steps=False)

    @one_thread_at_a_time
    def act(self, ac: Any) -> None:
        own = self._check.layout.build([array.copy() for array in self._check(ac)])
        steps = self._steps
        while steps and (len(steps) >= _MAX_QUEUED or not steps[0].task or steps[0].task.is_done):
            self._wait_for_oldest()
        self._count_reset()
        with Uninterrupted():
            step = OnceOnly.step(self.env, own, self._stack_progress.options)
            promise = _Promise(step, steps[-1] if steps else None)
            steps.append(promise)
            self._stack_progress.moves += 1
            promise.task = self._executor.submit(promise.keep)

    @one_thread_at_a_time
    def observe(self) -> Observed:
        self._wait()
        return self.env.observe()

    @one_thread_at_a_time
    def ending(self) -> Ending:
        self._wait()
        return self.env.ending()

    @one_thread_at_a_time
    def get_info(self) -> list[dict[str, Any]]:
        self._wait()
        return self.env.get_info()

    @one_thread_at_a_time
    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        self._wait_for_step()
        request = ResetRequest.parse(self.num, method, args, kwargs)
        if request is None or not request.is_of_every_row:  # which needs no state to start from
            self._count_reset()
        if method == SET_STATE:
            self._stack_progress.moves += 1
        if request is None or not request.mask.any():
            return self.env.callmethod(method, *args, **kwargs)
        self._reset = Attempt(self.env)
        results = self._reset.call(method, args, kwargs)
        self._stack_progress.moves += 1
        self._reset = None
        return results

    @one_thread_at_a_time
    def _call_source(self, call: SourceCall) -> list[Any]:
        self._wait()
        return super()._call_source(call)

    def _info_columns(self) -> InfoColumns | None:
        self._wait()
        return self.env._info_columns()

    def _finish_calls(self) -> None:
        self._wait()

    def _restore_with(self, restore: Restore, was_saved: bool) -> None:
        self._stack_progress.moves += 1
        restore()

    def _truncated(self) -> np.ndarray:
        return self.ending().truncated

    def _wait(self) -> None:
        self._wait_for_step()
        self._count_reset()

    def _count_reset(self) -> None:
        """Find out what became of a reset that an exception has passed through."""
        if self._reset is not None:
            self.env.observe()
            outcome = self._reset.outcome()
            if outcome is not NOTHING:
                self._stack_progress.moves += 1
            if outcome is UNKNOWN:
                self._stack_progress.gaps += 1
            self._reset = None

    def _wait_for_step(self) -> None:
        while self._steps:
            self._wait_for_oldest()

    def _wait_for_oldest(self) -> None:
        promise = self._steps[0]
        if promise.task is None:  # its last try, or one before it, met a full disk
            with Uninterrupted():
                promise.task = self._executor.submit(promise.keep)
        if not promise.task.wait(self._timeout):
            raise WorkerTimeoutError(
                f"act did not return in {self._timeout:g} s. Raise timeout= if the env is that "
                "slow, or run it in a PoolEnv, which can stop it",
                range(self.num),
            )
        error = promise.task.error
        if promise.is_kept:
            self._steps.popleft()
            return
        assert error is not None
        with Uninterrupted():
            for waiting in self._steps:
                waiting.task = None
            if not isinstance(error, RecordingError):
                self._steps.clear()
                # The step that was promised has not been taken whole.
                self._stack_progress.gaps += 1
        raise error

    def _release(self) -> None:
        self._stop()
        if not self._executor.join(min(self._timeout or _CLOSE_SECONDS, _CLOSE_SECONDS)):
            return  # closing the env under a running step could crash the process
        try:
            if self._steps and self._steps[0].task is not None:
                self._wait_for_step()
        finally:
            self.env.close()
