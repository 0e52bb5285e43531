"""A MuJoCo env of your own, and its twin: a puck that is pushed to a goal.

python examples/mujoco_twin.py
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.mujoco import MujocoEnv

import batchenv
from batchenv.twins import MujocoTask, register


class PuckEnv(MujocoEnv):
    """An ordinary Gymnasium env, which knows nothing of batchenv."""

    metadata = {"render_modes": ["human", "rgb_array", "depth_array"], "render_fps": 20}

    def __init__(self, effort_weight: float = 0.1, **kwargs: Any) -> None:
        self.effort_weight = effort_weight
        space = gymnasium.spaces.Box(-np.inf, np.inf, (7,), np.float64)
        super().__init__(str(Path(__file__).with_name("puck.xml").resolve()), 5, space, **kwargs)

    def reset_model(self) -> np.ndarray:
        self.goal = self.np_random.uniform(-0.8, 0.8, 2)
        self.model.site("goal").pos[:2] = self.goal
        self.set_state(self.np_random.uniform(-0.5, 0.5, 2), self.init_qvel)
        return self.observation()

    def to_goal(self) -> np.ndarray:
        return self.goal - self.data.body("puck").xpos[:2]  # type: ignore[no-any-return]

    def observation(self) -> np.ndarray:
        touch = self.data.sensor("touch").data
        return np.concatenate([self.data.qpos, self.data.qvel, self.to_goal(), touch])

    def step(self, action: Any) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        self.do_simulation(action, self.frame_skip)
        distance = np.linalg.norm(self.to_goal())
        reward = -distance - self.effort_weight * np.square(action).sum()
        return self.observation(), reward, bool(distance < 0.05), False, {"distance": distance}


class PuckTask(MujocoTask):
    """The same step for a whole batch. Each array has one more axis, at the front."""

    def to_goal(self) -> Any:
        return self.attribute("goal") - self.data.body("puck").xpos[:, :2]

    def observation(self) -> list[Any]:
        return [self.data.qpos, self.data.qvel, self.to_goal(), self.data.sensor("touch").data]

    def reward(self, action: Any) -> Any:
        effort = self.env.effort_weight * np.square(action).sum(axis=1)
        return -self.lengths(self.to_goal()) - effort

    def terminated(self) -> Any:
        return self.lengths(self.to_goal()) < 0.05

    def info(self, action: Any) -> dict[str, Any]:
        return {"distance": self.lengths(self.to_goal())}


gymnasium.register("Puck-v0", PuckEnv, max_episode_steps=200)
register(PuckEnv, PuckTask)

if __name__ == "__main__":
    # Steering to the goal reaches the endings that random actions seldom do.
    batchenv.twins.check("Puck-v0", policy=lambda ob: np.clip(4 * ob[:, 4:6] - ob[:, 2:4], -1, 1))
    with batchenv.make("Puck-v0", num=32, seed=0) as env:
        print(batchenv.explain(env))
