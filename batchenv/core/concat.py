"""Joins several envs into one batch."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from batchenv import types_np
from batchenv.core.attempt import REFUSALS, OnceOnly
from batchenv.core.calls import (
    SET_PARAMS,
    SET_STATE,
    check_everywhere,
    per_row_results,
    slice_arguments,
)
from batchenv.core.env import Ending, Env, Observed, SourceCall, expect_env
from batchenv.core.joined_spaces import join_spaces
from batchenv.core.layout import ActionCheck
from batchenv.core.progress import Progress, join_lost_rows
from batchenv.core.reset import ResetRequest
from batchenv.core.saved import Restore, Saveable
from batchenv.core.traits import Traits
from batchenv.errors import BatchEnvError, RecordingError, UsageError
from batchenv.system.locks import Locks, one_thread_at_a_time


class _JoinedProgress(Progress):
    def __init__(self, envs: list[Env]) -> None:
        self._envs = envs
        super().__init__()

    @property
    def gaps(self) -> int:
        return sum([env._stack_progress.gaps for env in self._envs])

    @gaps.setter
    def gaps(self, count: int) -> None:
        """Ignore the assignment, since ``gaps`` is always the sum over the joined envs."""

    def lost_rows(self) -> np.ndarray | None:
        return join_lost_rows([(env._stack_progress.lost_rows(), env.num) for env in self._envs])


class ConcatEnv(Saveable, Env, changes=()):
    """Joins ``envs`` into one batch, with their rows in order.

    All the envs need the same spaces, except that the bounds of their observations may differ.

    >>> from batchenv.testing import TimingEnv
    >>> ConcatEnv([TimingEnv(num=2), TimingEnv(num=3)]).num
    5
    """

    def __init__(self, envs: Iterable[Env]) -> None:
        self.envs = list(envs)
        if not self.envs:
            raise UsageError("ConcatEnv needs at least one env")
        for index, env in enumerate(self.envs):
            expect_env(env, f"envs[{index}]")
        if len(set(map(id, self.envs))) < len(self.envs):
            raise UsageError("ConcatEnv got the same env twice; build a new one for each place")
        ends = list(itertools.accumulate(env.num for env in self.envs))
        self._slices = list(map(slice, [0, *ends], ends))
        head = self.envs[0]
        ob_space = head.ob_space
        for env, rows in zip(self.envs, self._slices, strict=True):
            ob_space = join_spaces(ob_space, head.ac_space, env, range(rows.start, rows.stop))
        traits = Traits.join([env._stack_traits for env in self.envs])
        self._stack_traits = traits.replace(is_exact=False)  # it has no buffers with exact values
        super().__init__(ob_space, head.ac_space, ends[-1])
        self._check = ActionCheck(self.ac_space, self.num, self._stack_traits.reals)
        self._stack_progress = _JoinedProgress(self.envs)
        self._locks = Locks()
        # Each env's part of the step or reset in progress. If Ctrl-C or a full disk interrupts it
        # between two envs, the next call finishes it.
        self._move: list[OnceOnly] = []

    @one_thread_at_a_time
    def observe(self) -> Observed:
        rews, obs, firsts = zip(*self._gather(lambda env: env.observe()), strict=True)
        ob = np.concatenate(obs) if type(obs[0]) is np.ndarray else types_np.concat(obs)
        return np.concatenate(rews), ob, np.concatenate(firsts)

    @one_thread_at_a_time
    def act(self, ac: Any) -> None:
        # Copy the actions, since the step may be finished after the caller has reused its arrays.
        arrays = [array.copy() for array in self._check(ac)]
        self._finish_move()
        build, options = self._check.layout.build, self._stack_progress.options
        self._move = [
            OnceOnly.step(env, build([array[rows] for array in arrays]), options.of(rows))
            for env, rows in zip(self.envs, self._slices, strict=True)
        ]
        self._finish_move()

    @one_thread_at_a_time
    def ending(self) -> Ending:
        truncated, obs = zip(*self._gather(lambda env: env.ending()), strict=True)
        known = all(ob is not None for ob in obs)
        return Ending(np.concatenate(truncated), types_np.concat(obs) if known else None)

    @one_thread_at_a_time
    def get_info(self) -> list[dict[str, Any]]:
        return [info for infos in self._gather(lambda env: env.get_info()) for info in infos]

    @one_thread_at_a_time
    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        shares = slice_arguments(args, kwargs, self.num, self._slices)
        if method == SET_PARAMS:
            check_everywhere(self, args, kwargs)
        reset = ResetRequest.parse(self.num, method, args, kwargs)
        calls = [
            OnceOnly.call(env, method, *share) for env, share in zip(self.envs, shares, strict=True)
        ]
        if reset is not None and reset.mask.any():
            self._reset(reset, calls)
        else:
            if method == SET_STATE:
                self._stack_progress.moves += 1
            remaining = iter(calls)
            self._gather(lambda env: next(remaining).finish())
        results = []
        for call, env in zip(calls, self.envs, strict=True):
            results += per_row_results(method, call.result, env.num)
        return results

    @one_thread_at_a_time
    def _call_source(self, call: SourceCall) -> list[Any]:
        shares = (call._replace(items=call.items[rows]) for rows in self._slices)
        results = self._gather(lambda env: env._call_source(next(shares)))
        return list(itertools.chain(*results))

    def _restore_with(self, restore: Restore, was_saved: bool) -> None:
        self._stack_progress.moves += 1
        restore()

    def _reset(self, reset: ResetRequest, calls: list[OnceOnly]) -> None:
        try:
            self._finish_move()
        except BatchEnvError as error:
            if not reset.recovers_from(error):
                raise
        for call, rows in zip(calls, self._slices, strict=True):
            call.moves_rows = bool(reset.mask[rows].any())
        self._move = calls
        self._finish_move()

    def _finish_move(self) -> None:
        if not self._move:
            self._stack_progress.expect_whole()
            return
        for index, share in enumerate(self._move):
            try:
                share.finish()
            except Exception as error:
                if isinstance(error, BatchEnvError):
                    error.shift(self._slices[index].start)
                if not isinstance(error, RecordingError):  # only a RecordingError is worth a retry
                    self._give_up(index, error)
                raise
        self._stack_progress.moves += 1
        self._stack_progress.is_whole = True
        self._move = []

    def _give_up(self, index: int, error: Exception) -> None:
        """Abandon the current step or reset, because the env at ``index`` has failed in it."""
        others_moved = any(share.moves_rows for share in self._move[:index])
        was_refused = isinstance(error, REFUSALS) and self._move[index].did_nothing()
        if others_moved or not was_refused:
            self._stack_progress.begin_move()  # the batch is now unusable until a reset
        self._move = []

    def _gather(self, call: Callable[[Env], Any]) -> list[Any]:
        self._finish_move()
        results: list[Any] = []
        try:
            for env in self.envs:
                results.append(call(env))
        except BatchEnvError as error:
            error.shift(self._slices[len(results)].start)
            raise
        return results

    def _release(self) -> None:
        with contextlib.ExitStack() as stack:  # closes them all, even if one raises
            for env in reversed(self.envs):
                stack.callback(env.close)


def join(makers: Iterable[Callable[[], Env]]) -> Env:
    """Call each of ``makers`` and join the envs. On failure, close those already made."""
    with contextlib.ExitStack() as stack:
        envs = [stack.enter_context(make()) for make in makers]
        joined = envs[0] if len(envs) == 1 else ConcatEnv(envs)
        stack.pop_all()
    return joined
