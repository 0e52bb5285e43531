"""Drives an ``Env`` by ``reset`` and ``step``, for adapters to libraries that think so."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import numpy as np

from batchenv.env import Env, expect_env, reset
from batchenv.errors import NoMethodError, UsageError
from batchenv.info import without_unread_frame
from batchenv.layout import Layout
from batchenv.seeds import Seed
from batchenv.snapshot import snapshot


class Step(NamedTuple):
    """``ob`` already belongs to the next episode in the rows that ended. ``last_ob`` is a batch
    that holds their last observations, or ``None`` if no row ended."""

    ob: Any
    rew: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    last_ob: Any


class Stepper:
    def __init__(self, env: Env) -> None:
        expect_env(env, "env")
        self.env = env
        self.ob_layout = Layout(env.ob_space, "observation")
        # True while every row stands at the start of an episode that no reset has handed out.
        self.unclaimed = bool(np.all(env.observe()[2]))
        self._is_blind = env.ending().ob is None

    def reset(
        self, seed: Seed = None, mask: Any = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, list[dict[str, Any]]]:
        """Start episodes, and give the observation and each row's reset info."""
        if not self.unclaimed or seed is not None or options:
            try:
                reset(self.env, seed, mask, options=options or None)
            except NoMethodError:
                if seed is not None or not np.all(self.env.observe()[2]):
                    warnings.warn(
                        "reset is ignored, seed included: the env has no restart(seeds, mask)",
                        stacklevel=3,
                    )
        self.unclaimed = False
        return self.env.observe()[1], [info.get("reset_info", {}) for info in self.env.get_info()]

    def step(self, ac: Any) -> Step:
        # Where the last observation cannot be known, the one before it stands in, as in gym3:
        # it is at least of the same episode.
        previous = snapshot(self.env.observe()[1]) if self._is_blind else None
        self.env.act(ac)
        self.unclaimed = False
        rew, ob, first = self.env.observe()
        first = np.array(first, bool)
        if not first.any():
            return Step(ob, rew, first, first.copy(), None)
        truncated, last_ob = self.env.ending()
        return Step(
            ob, rew, first & ~truncated, truncated, previous if last_ob is None else last_ob
        )

    def infos(self) -> list[dict[str, Any]]:
        """Each row's info, without rendering its frame."""
        return [without_unread_frame(info) for info in self.env.get_info()]

    def frames(self) -> list[Any]:
        return [info.get("rgb") for info in self.env.get_info()]

    def render_mode(self) -> str | None:
        return "rgb_array" if "rgb" in self.env.get_info()[0] else None


class SingleStepper(Stepper):
    """For a batch of one row, with values that have no batch axis."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        if env.num != 1:
            raise UsageError(
                f"a single env needs num=1; got num={env.num}. Use ToGymnasiumVectorEnv"
            )
        self._ac_layout = Layout(env.ac_space, "action")

    def reset_one(self, seed: Seed, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        ob, infos = self.reset(seed, None, options)
        return self.ob_layout.row(ob, 0), infos[0]

    def step_one(self, ac: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self.step(self._ac_layout.batch_of_one(ac))
        info = self.infos()[0]
        info.pop("reset_info", None)
        self.unclaimed = step.last_ob is not None
        ob = self.ob_layout.row(step.last_ob if self.unclaimed else step.ob, 0)
        return ob, float(step.rew[0]), bool(step.terminated[0]), bool(step.truncated[0]), info
