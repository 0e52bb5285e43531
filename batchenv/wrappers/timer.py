"""Times each step."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from batchenv import profile
from batchenv.core.env import Env, Observed
from batchenv.core.info import with_items
from batchenv.core.reset import RESTART
from batchenv.core.wrapper import Wrapper, layers
from batchenv.wrappers.throttle import Throttle


class Timer(Wrapper, changes="infos"):
    """Times ``act`` together with the ``observe`` after it, with and without a Throttle's sleep.

    The times go to ``batchenv.profile`` under ``name``, and into the infos, as
    ``stats.timer.step`` and ``stats.timer.step.excluding_sleep``.
    """

    def __init__(self, env: Env, name: str = "vnc_env.Timer") -> None:
        super().__init__(env)
        self._name = name
        self._may_sleep = any(isinstance(layer, Throttle) for layer in layers(env))
        self._seconds: float | None = None  # of the act that has not been reported yet
        self._notes: dict[str, float] = {}

    def act(self, ac: Any) -> None:
        self._report(0)
        start = time.perf_counter()
        self.env.act(ac)
        self._seconds = time.perf_counter() - start

    def observe(self) -> Observed:
        start = time.perf_counter()
        observed = self.env.observe()
        self._report(time.perf_counter() - start)
        return observed

    def _report(self, more: float) -> None:
        if self._seconds is None:
            return
        seconds = self._seconds + more
        self._seconds = None
        slept = self.env.get_info()[0].get("stats.throttle.sleep", 0) if self._may_sleep else 0
        times = {"step": seconds, "step.excluding_sleep": seconds - slept}
        self._notes = {f"stats.timer.{what}": value for what, value in times.items()}
        for what, value in times.items():
            profile.timing(f"{self._name}.{what}", value)

    def get_info(self) -> list[dict[str, Any]]:
        if self._seconds is not None:
            self.observe()
        return with_items(self.env.get_info(), [self._notes] * self.num)

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        start = time.perf_counter()
        results = self.env.callmethod(method, *args, **kwargs)
        if method == RESTART:
            profile.timing(f"{self._name}.reset", time.perf_counter() - start)
        return results
