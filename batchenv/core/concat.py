"""Joins several envs into one batch."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from batchenv import types_np
from batchenv.core.env import (
    CHANGES_STATE,
    Ending,
    Env,
    Idling,
    common_idling,
    expect_env,
    idling_of,
    is_per_row,
    slice_arguments,
)
from batchenv.core.layout import ActionCheck
from batchenv.errors import BatchEnvError, ClosedError, SpaceError, UsageError


class ConcatEnv(Env):
    """The rows of ``envs``, one after another. They must all have the same spaces.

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
        for env, rows in zip(self.envs, self._slices, strict=True):
            expect_same_spaces(head, env, range(rows.start, rows.stop))
        super().__init__(head.ob_space, head.ac_space, ends[-1])
        self._strict_actions = any(env._strict_actions for env in self.envs)
        self._steps_apart = any(env._steps_apart for env in self.envs)
        self._check = ActionCheck(self.ac_space, self.num, self._strict_actions)
        self._out_of_step = False

    def observe(self) -> tuple[np.ndarray, Any, np.ndarray]:
        rews, obs, firsts = zip(*self._gather(lambda env: env.observe()), strict=True)
        ob = np.concatenate(obs) if type(obs[0]) is np.ndarray else types_np.concat(obs)
        return np.concatenate(rews), ob, np.concatenate(firsts)

    def act(self, ac: Any) -> None:
        self._act_except(ac, None)

    def _idling(self) -> Idling:
        return idling_of(self, common_idling(env._idling() for env in self.envs))

    def _act_except(self, ac: Any, held: np.ndarray | None) -> None:
        arrays = self._check(ac)
        self._expect_in_step()
        build = self._check.layout.build
        self._is_as_made = False
        self._out_of_step = True  # until every env has taken its action
        for env, rows in zip(self.envs, self._slices, strict=True):
            try:
                if held is None:
                    env.act(build([array[rows] for array in arrays]))
                else:
                    env._act_except(build([array[rows] for array in arrays]), held[rows])
            except BatchEnvError as error:
                error.shift(rows.start)
                raise
        self._out_of_step = False

    def ending(self) -> Ending:
        truncated, obs = zip(*self._gather(lambda env: env.ending()), strict=True)
        known = all(ob is not None for ob in obs)
        return Ending(np.concatenate(truncated), types_np.concat(obs) if known else None)

    def get_info(self) -> list[dict[str, Any]]:
        return [info for infos in self._gather(lambda env: env.get_info()) for info in infos]

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        shares = iter(slice_arguments(args, kwargs, self.num, self._slices))
        self._is_as_made &= method not in CHANGES_STATE

        def call(env: Env) -> list[Any]:
            some_args, some_kwargs = next(shares)
            result = env.callmethod(method, *some_args, **some_kwargs)
            self._out_of_step |= resets_a_row(method, some_args)  # until the others have followed
            return per_row_results(method, result, env.num)

        results = self._gather(call, even_out_of_step=resets_every_row(method, args))
        self._out_of_step = False
        return [item for items in results for item in items]

    def _gather(self, call: Callable[[Env], Any], even_out_of_step: bool = False) -> list[Any]:
        if not even_out_of_step:
            self._expect_in_step()
        results: list[Any] = []
        try:
            for env in self.envs:
                results.append(call(env))
        except BatchEnvError as error:
            error.shift(self._slices[len(results)].start)
            raise
        return results

    def _expect_in_step(self) -> None:
        if self._out_of_step:
            raise out_of_step()

    def _release(self) -> None:
        with contextlib.ExitStack() as stack:  # closes them all, even if one raises
            for env in reversed(self.envs):
                stack.callback(env.close)


def out_of_step() -> ClosedError:
    """The error for a batch of which only some rows took the last action."""
    return ClosedError(
        "an earlier call failed or was interrupted after only some rows had moved; "
        "call batchenv.reset(env) to start new episodes, or make a new env"
    )


def resets_every_row(method: str, args: Sequence[Any]) -> bool:
    """Whether this ``callmethod`` is the one that mends a batch that is out of step."""
    return method == "restart" and len(args) > 1 and all(args[1])


def resets_a_row(method: str, args: Sequence[Any]) -> bool:
    return method == "restart" and len(args) > 1 and any(args[1])


def per_row_results(method: str, result: Any, num: int) -> list[Any]:
    """What a ``callmethod`` returned, as a list. A method with nothing to say gives ``None``s."""
    if result is None:
        return [None] * num
    if not is_per_row(result, num):
        raise UsageError(
            f"{method} must return a list with an item for each of its env's {num} rows, or None; "
            f"got {type(result).__name__}"
        )
    return list(result)


def expect_same_spaces(head: Any, other: Any, rows: Iterable[int]) -> None:
    """Refuse ``other``, which stands for ``rows``, unless its spaces are those of ``head``."""
    for name in ("ob_space", "ac_space"):
        expected, found = getattr(head, name), getattr(other, name)
        if expected != found:
            detail = " in dtype or bounds" if str(expected) == str(found) else ""
            raise SpaceError(
                f"{name} is {found}, which differs{detail} from row 0's {expected}; "
                "all rows of a batch need the same spaces",
                rows,
            )
