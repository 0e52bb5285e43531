"""The v4 tasks, as differences from v5. Pusher-v4 needs an older MuJoCo than the twins do."""

from __future__ import annotations

import numpy as np

from batchenv.twins.mujoco import tasks
from batchenv.twins.mujoco.task import Columns, Outcome
from batchenv.twins.mujoco.tasks import GymnasiumTask, lengths, weighted_squares


class _Version4(GymnasiumTask):
    """The base class of the v4 tasks, whose resets return an empty info."""

    def position_info(self) -> Columns:
        return {}

    def survival(self, is_healthy: np.ndarray) -> tuple[np.ndarray, np.ndarray | bool]:
        """Return the healthy reward and termination. In v4, the final step gets the reward too."""
        if self.given.terminate_when_unhealthy:
            return np.full(len(is_healthy), float(self.given.healthy_reward)), ~is_healthy
        return is_healthy * float(self.given.healthy_reward), False


def _place_info(place: np.ndarray) -> Columns:
    return {
        "x_position": place[:, 0],
        "y_position": place[:, 1],
        "distance_from_origin": lengths(place),
    }


class HalfCheetahV4(_Version4, tasks.HalfCheetah):
    def outcome(self, ac: np.ndarray) -> Outcome:
        reward, terminated, columns = super().outcome(ac)
        columns["reward_run"] = columns["reward_forward"]
        columns["x_position"] = self.qpos[:, 0].copy()
        return reward, terminated, columns


class SwimmerV4(_Version4, tasks.Swimmer):
    def outcome(self, ac: np.ndarray) -> Outcome:
        reward, terminated, columns = super().outcome(ac)
        columns["reward_fwd"] = columns["forward_reward"] = columns["reward_forward"]
        return reward, terminated, columns | _place_info(self.place())


class Walker2dV4(_Version4, tasks.Walker2d):
    def outcome(self, ac: np.ndarray) -> Outcome:
        reward, terminated, columns = super().outcome(ac)
        columns["x_position"] = self.qpos[:, 0].copy()
        return reward, terminated, columns


class HopperV4(Walker2dV4, tasks.Hopper):
    pass


class AntV4(_Version4, tasks.Ant):
    fixed = {"main_body": "torso", "forward_reward_weight": 1}

    def outcome(self, ac: np.ndarray) -> Outcome:
        forward, columns = self.travel()
        alive, terminated = self.survival(self.is_healthy())
        costs = shown = weighted_squares(self.given.ctrl_cost_weight, ac)
        if self.given.use_contact_forces:
            shown = weighted_squares(self.given.contact_cost_weight, self.forces())
            costs = costs + shown
        columns |= {"reward_forward": forward, "forward_reward": forward}
        columns |= {"reward_ctrl": -shown, "reward_survive": alive}
        return forward + alive - costs, terminated, columns | _place_info(self.place())

    def observation(self) -> list[np.ndarray]:
        parts = [self.positions(), self.qvel]
        if self.given.use_contact_forces:
            parts.append(self.forces())
        return parts


class HumanoidV4(_Version4, tasks.Humanoid):
    outputs = ("xipos", "cinert", "cvel", "qfrc_actuator", "cfrc_ext")

    def outcome(self, ac: np.ndarray) -> Outcome:
        forward, columns = self.travel()
        alive, terminated = self.survival(tasks.within(self.qpos[:, 2], self.given.healthy_z_range))
        effort = weighted_squares(self.given.ctrl_cost_weight, self.ctrl)
        columns |= {"reward_linvel": forward, "forward_reward": forward}
        columns |= {"reward_quadctrl": -effort, "reward_alive": alive}
        return forward + alive - effort, terminated, columns | _place_info(self.place())

    def observation(self) -> list[np.ndarray]:
        derived = [getattr(self.data, name) for name in self.outputs[1:]]
        return [self.positions(), self.qvel, *derived]


class HumanoidStandupV4(HumanoidV4):
    fixed = {
        "reset_noise_scale": 0.01,
        "exclude_current_positions_from_observation": True,
        "ctrl_cost_weight": 0.1,
        "impact_cost_weight": 5e-7,
    }

    def before_step(self) -> None:
        pass

    def outcome(self, ac: np.ndarray) -> Outcome:
        rise = self.qpos[:, 2] / self.env.model.opt.timestep
        effort = weighted_squares(0.1, self.ctrl)
        impact = np.minimum(weighted_squares(5e-7, self.data.cfrc_ext), 10)
        columns = {"reward_linup": rise, "reward_quadctrl": -effort, "reward_impact": -impact}
        return rise - effort - impact + 1, False, columns


class InvertedPendulumV4(_Version4, tasks.InvertedPendulum):
    fixed = {"reset_noise_scale": 0.01}

    def outcome(self, ac: np.ndarray) -> Outcome:
        return np.ones(len(self.qpos)), super().outcome(ac)[1], {}


class InvertedDoublePendulumV4(_Version4, tasks.InvertedDoublePendulum):
    fixed = {"reset_noise_scale": 0.1, "healthy_reward": 10}

    def outcome(self, ac: np.ndarray) -> Outcome:
        _, terminated, columns = super().outcome(ac)
        return 10 + columns["distance_penalty"] + columns["velocity_penalty"], terminated, {}

    def observation(self) -> list[np.ndarray]:
        return [*super().observation()[:-1], self.data.qfrc_constraint.clip(-10, 10)]


class ReacherV4(_Version4, tasks.Reacher):
    """Reacher-v4, whose reward uses the fingertip's position from before the step."""

    def before_step(self) -> None:
        self._miss = -lengths(self.at("fingertip") - self.at("target"))

    def outcome(self, ac: np.ndarray) -> Outcome:
        effort = -np.add.reduce(np.square(ac), axis=1)
        return self._miss + effort, False, {"reward_dist": self._miss, "reward_ctrl": effort}

    def observation(self) -> list[np.ndarray]:
        return [*super().observation()[:-1], self.at("fingertip") - self.at("target")]
