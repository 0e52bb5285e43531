"""Holds an env to a number of steps a second."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from batchenv import profile
from batchenv.core.calls import EXTEND
from batchenv.core.env import Env
from batchenv.core.info import with_items
from batchenv.core.reset import RESTART
from batchenv.core.step_wrapper import StepWrapper
from batchenv.core.wrapper import layers
from batchenv.errors import UsageError, per_second

_SLICE_SECONDS = 0.016


def expect_extensible(env: Env, wrapper: Env) -> None:
    """Refuse a layer that would count a step before it is over."""
    for part in getattr(layers(env)[-1], "envs", ()):  # of a ConcatEnv
        expect_extensible(part, wrapper)
    for layer in layers(env)[:-1]:
        if isinstance(layer, StepWrapper) and layer._keeps != "nothing":
            raise UsageError(
                f"{type(layer).__name__} would miss what arrives while {type(wrapper).__name__} "
                f"waits; put {type(wrapper).__name__} beneath it"
            )


class Throttle(StepWrapper, changes="infos"):
    """Limits the env to ``fps`` steps per second.

    ``act`` sends the action at once, and returns when the step is due. A late step restarts the
    schedule, and ``fps=None`` never waits. Anything that a remote env sends during the wait becomes
    part of the step.

    Infos gain ``stats.throttle.sleep``, ``throttle.action.available_at`` and
    ``throttle.observation.available_at``.
    """

    def __init__(
        self,
        env: Env,
        fps: float | None = 60,
        *,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        super().__init__(env, keeps="nothing", actions=False)
        self._period = 0.0 if fps is None else 1 / per_second("fps", fps)
        self._clock = clock
        self._sleep = sleep
        self._due: float | None = None
        self._notes: dict[str, float] = {}
        self._is_real_time = env._stack_traits.is_real_time
        if self._is_real_time:
            expect_extensible(env, self)

    def act(self, ac: Any) -> None:
        with profile.push("vnc_env.Throttle.step"):
            began = self._clock()
            acted_at = time.time()
            super().act(ac)
            self._due = (began if self._due is None else self._due) + self._period
            slept = self._wait(self._due)
            self._notes = {
                "stats.throttle.sleep": slept,
                "throttle.action.available_at": acted_at,
                "throttle.observation.available_at": time.time(),
            }

    def _wait(self, due: float) -> float:
        slept = 0.0
        now = self._clock()
        if now > due and self._period:
            profile.timing("vnc_env.Throttle.lost_sleep", now - due)
            self._due = now
        while (left := due - now) > 1e-9:
            # Equal slices, so that none is too short to be worth its sub-step.
            slices = math.ceil(left / _SLICE_SECONDS) if self._is_real_time else 1
            self._sleep(left / slices)
            slept += self._clock() - now
            if self._is_real_time:
                self.env.callmethod(EXTEND)
            now = self._clock()
        profile.timing("vnc_env.Throttle.sleep", slept)
        return slept

    def show_infos(self, infos: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return with_items(infos, [self._notes] * self.num)

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        results = super().callmethod(method, *args, **kwargs)
        if method == RESTART:
            self._due = None
            if self._is_real_time:
                self.env.callmethod(EXTEND)
        return results
