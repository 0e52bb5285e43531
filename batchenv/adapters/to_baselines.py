"""Adapts an ``Env`` to the ``VecEnv`` interface of OpenAI Baselines, which SB3's extends."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.adapters.to_gym import old_spaces
from batchenv.checkpoints.adapters import Adapter
from batchenv.core.env import Env
from batchenv.core.gym_spaces import to_gym_space
from batchenv.core.stepper import Stepper, StepResult
from batchenv.interop.from_baselines import LAST_OB, TRUNCATED


class VecStepper(Stepper):
    def finish_vec(self, always: dict[str, Any]) -> tuple[StepResult, list[dict[str, Any]]]:
        """Finish the step, and return it with ``VecEnv``-style infos that include ``always``."""
        step = self.finish()
        if self.env._has_no_infos():
            infos = list(map(dict.copy, [always] * self.env.num))
        else:
            infos = self.infos()
            for info in infos:
                info.update(always)
        for row in step.rows:
            infos[row][LAST_OB] = self.ob_layout.row(step.last_ob, row)
            infos[row][TRUNCATED] = step.truncated.item(row)
        return step, infos


class ToBaselinesVecEnv(Adapter):
    """An env with the interface of a Baselines ``VecEnv``. For SB3, use ``ToSB3VecEnv``.

    Its spaces are gym's if the program has imported gym, and otherwise Gymnasium's.

    >>> from batchenv.testing import CountingEnv
    >>> envs = ToBaselinesVecEnv(CountingEnv(2, episode_len=[1, 2]))
    >>> envs.reset(), envs.step([0, 0])[2]
    (array([0, 0]), array([ True, False]))
    """

    _stepper: VecStepper
    _row_attributes = ("reset_infos",)

    def __init__(self, env: Env) -> None:
        spaces = old_spaces("ToBaselinesVecEnv")
        self._stepper = VecStepper(env, uncast_actions=True)
        self._adapt(env)
        self.env, self.num_envs = env, env.num
        self.observation_space = to_gym_space(env.ob_space, spaces)
        self.action_space = to_gym_space(env.ac_space, spaces)
        self.reset_infos: list[dict[str, Any]] = [{} for _ in range(env.num)]  # as in SB3

    def reset(self) -> Any:
        ob, self.reset_infos = self._stepper.reset()
        return self._stepper.deliver(ob)

    def step_async(self, ac: Any) -> None:
        self._stepper.start(ac)

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        step, infos = self._stepper.finish_vec({})
        for row in step.rows:
            self.reset_infos[row] = infos[row].get("reset_info", {})
        return self._stepper.deliver((step.ob, step.rew, step.ended, infos))

    def step(self, ac: Any) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        self.step_async(ac)
        return self.step_wait()

    def get_images(self) -> list[Any]:
        return self._stepper.frames()

    def render(self, mode: str = "human") -> Any:
        return self.env.get_info()[0].get("rgb") if mode == "rgb_array" else None

    def close(self) -> None:
        self.env.close()

    @property
    def unwrapped(self) -> ToBaselinesVecEnv:
        return self
