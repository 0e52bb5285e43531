"""The eleven v5 tasks, each for a whole batch at once.

Every sum uses the real env's order and precision, so that it rounds in the same way.
"""

from __future__ import annotations

import functools
from typing import Any, ClassVar

import numpy as np

from batchenv.twins.mujoco.task import Columns, MujocoTask, Outcome, Simulations

lengths = MujocoTask.lengths


def weighted_squares(weight: Any, values: np.ndarray) -> np.ndarray:
    sums = np.add.reduce(np.square(values.reshape(len(values), -1)), axis=1)
    # The real env has a scalar here, which NumPy 1 promotes when multiplied by a Python number.
    return weight * sums.astype((weight * sums.dtype.type(0)).dtype, copy=False)  # type: ignore[no-any-return]


def squares(values: np.ndarray) -> np.ndarray:
    """Square ``values`` with the C library's ``pow``, as NumPy does for a scalar."""
    return np.float_power(values, 2)  # type: ignore[no-any-return]


def within(values: np.ndarray, bounds: tuple[float, float]) -> np.ndarray:
    return (bounds[0] < values) & (values < bounds[1])


class _Arguments:
    """Reads the real env's arguments, which it stores with a leading underscore."""

    def __init__(self, env: Any, fixed: dict[str, Any]) -> None:
        self._env = env
        vars(self).update(fixed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, f"_{name}")


class GymnasiumTask(MujocoTask):
    """One of Gymnasium's own tasks.

    It also implements the reset, so a batch of it needs no real env for each row.
    """

    is_compiled = _has_spare_infos = True
    outputs: ClassVar[tuple[str, ...]] = ()  # the derived fields of `MjData` that it reads
    has_normal_speeds: ClassVar[bool] = False
    fixed: ClassVar[dict[str, Any]] = {}  # the settings that this version has no argument for

    def __init__(self, simulations: Simulations) -> None:
        super().__init__(simulations)
        self.given = _Arguments(self.env, self.fixed)
        self.qpos: np.ndarray = self.data.qpos
        self.qvel: np.ndarray = self.data.qvel
        self.ctrl: np.ndarray = self.data.ctrl

    @functools.cached_property
    def init_qpos(self) -> np.ndarray:
        return self.env.init_qpos.copy()  # type: ignore[no-any-return]

    @functools.cached_property
    def init_qvel(self) -> np.ndarray:
        return self.env.init_qvel.copy()  # type: ignore[no-any-return]

    def start(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return one row's initial positions and velocities."""
        noise, speeds = self.given.reset_noise_scale, len(self.init_qvel)
        qpos = self.init_qpos + rng.uniform(-noise, noise, len(self.init_qpos))
        if self.has_normal_speeds:
            return qpos, self.init_qvel + noise * rng.standard_normal(speeds)
        return qpos, self.init_qvel + rng.uniform(-noise, noise, speeds)

    def write_start(self, core: Any, qpos: np.ndarray) -> None:
        """Set the attributes that a real env derives from its episode's initial positions."""

    def load_start(self, core: Any, qpos: np.ndarray) -> None:
        """Do the reverse of ``write_start``: fill in ``qpos`` from those attributes."""

    def observation(self) -> list[np.ndarray]:
        return [self.qpos, self.qvel]


class _Traveller(GymnasiumTask):
    """A body that is rewarded for its velocity along x."""

    hidden: ClassVar[int] = 1  # how many leading entries of `qpos` are only its location

    def place(self) -> np.ndarray:
        return self.qpos[:, : self.hidden].copy()

    def before_step(self) -> None:
        self._before = self.place()

    def travel(self) -> tuple[np.ndarray, Columns]:
        """Return the forward reward, and the velocities for the info."""
        velocity = (self.place() - self._before) / self.env.dt
        columns = {"x_velocity": velocity[:, 0]}
        if self.hidden == 2:
            columns["y_velocity"] = velocity[:, 1]
        return self.given.forward_reward_weight * columns["x_velocity"], columns

    def outcome(self, ac: np.ndarray) -> Outcome:
        forward, columns = self.travel()
        effort = weighted_squares(self.given.ctrl_cost_weight, ac)
        return (
            forward - effort,
            False,
            {**columns, "reward_forward": forward, "reward_ctrl": -effort},
        )

    def survival(self, is_healthy: np.ndarray) -> tuple[np.ndarray, np.ndarray | bool]:
        """Return the reward for being healthy, and whether the episode has terminated."""
        terminated = ~is_healthy if self.given.terminate_when_unhealthy else False
        return is_healthy * self.given.healthy_reward, terminated

    def positions(self) -> np.ndarray:
        is_excluded = self.given.exclude_current_positions_from_observation
        return self.qpos[:, self.hidden :] if is_excluded else self.qpos

    def observation(self) -> list[np.ndarray]:
        return [self.positions(), self.qvel]

    def position_info(self) -> Columns:
        columns = {"x_position": self.qpos[:, 0].copy()}
        if self.hidden == 2:
            columns["y_position"] = self.qpos[:, 1].copy()
            columns["distance_from_origin"] = lengths(self.qpos[:, :2])
        return columns


class HalfCheetah(_Traveller):
    has_normal_speeds = True


class Swimmer(_Traveller):
    hidden = 2


class Walker2d(_Traveller):
    def is_healthy(self) -> np.ndarray:
        is_high = within(self.qpos[:, 1], self.given.healthy_z_range)
        return is_high & within(self.qpos[:, 2], self.given.healthy_angle_range)  # type: ignore[no-any-return]

    def outcome(self, ac: np.ndarray) -> Outcome:
        forward, columns = self.travel()
        alive, terminated = self.survival(self.is_healthy())
        effort = weighted_squares(self.given.ctrl_cost_weight, ac)
        columns |= {"reward_forward": forward, "reward_ctrl": -effort, "reward_survive": alive}
        return forward + alive - effort, terminated, columns

    def observation(self) -> list[np.ndarray]:
        return [self.positions(), self.qvel.clip(-10, 10)]

    def position_info(self) -> Columns:
        height = self.qpos[:, 1] - self.init_qpos[1]
        return {**super().position_info(), "z_distance_from_origin": height}


class Hopper(Walker2d):
    def is_healthy(self) -> np.ndarray:
        state = np.concatenate([self.qpos[:, 2:], self.qvel], axis=1)
        return super().is_healthy() & within(state, self.given.healthy_state_range).all(axis=1)  # type: ignore[no-any-return]


class Ant(_Traveller):
    outputs = ("xpos", "cfrc_ext")
    hidden = 2
    has_normal_speeds = True

    def place(self) -> np.ndarray:
        return self.data.body(self.given.main_body).xpos[:, :2].copy()  # type: ignore[no-any-return]

    def forces(self) -> np.ndarray:
        return self.data.cfrc_ext.clip(*self.given.contact_force_range)  # type: ignore[no-any-return]

    def is_healthy(self) -> np.ndarray:
        (low, high), height = self.given.healthy_z_range, self.qpos[:, 2]
        is_finite = np.isfinite(self.qpos).all(axis=1) & np.isfinite(self.qvel).all(axis=1)
        return is_finite & (low <= height) & (height <= high)  # type: ignore[no-any-return]

    def outcome(self, ac: np.ndarray) -> Outcome:
        forward, columns = self.travel()
        alive, terminated = self.survival(self.is_healthy())
        effort = weighted_squares(self.given.ctrl_cost_weight, ac)
        impact = weighted_squares(self.given.contact_cost_weight, self.forces())
        columns |= {"reward_forward": forward, "reward_ctrl": -effort}
        columns |= {"reward_contact": -impact, "reward_survive": alive}
        return forward + alive - (effort + impact), terminated, columns

    def observation(self) -> list[np.ndarray]:
        parts = super().observation()
        if self.given.include_cfrc_ext_in_observation:
            parts.append(self.forces()[:, 1:])
        return parts


class Humanoid(_Traveller):
    outputs: ClassVar[tuple[str, ...]] = (
        "xipos",
        "cinert",
        "cvel",
        "qfrc_actuator",
        "cfrc_ext",
        "ten_length",
        "ten_velocity",
    )
    hidden = 2

    def place(self) -> np.ndarray:
        """Return the x and y of the centre of mass."""
        moments = np.einsum("nb,nbj->nj", self.model.body_mass, self.data.xipos)
        return moments[:, :2] / self.model.body_mass.sum(axis=1)[:, None]  # type: ignore[no-any-return]

    def outcome(self, ac: np.ndarray) -> Outcome:
        given = self.given
        forward, columns = self.travel()
        alive, terminated = self.survival(within(self.qpos[:, 2], given.healthy_z_range))
        effort = weighted_squares(given.ctrl_cost_weight, self.ctrl)
        impact = weighted_squares(given.contact_cost_weight, self.data.cfrc_ext)
        impact = impact.clip(*given.contact_cost_range)
        columns |= {"reward_survive": alive, "reward_forward": forward}
        columns |= {"reward_ctrl": -effort, "reward_contact": -impact}
        return forward + alive - (effort + impact), terminated, columns

    def observation(self) -> list[np.ndarray]:
        parts = super().observation()
        # Leave out the world, which is body 0, and the six degrees of freedom of the root.
        for name, start in (("cinert", 1), ("cvel", 1), ("qfrc_actuator", 6), ("cfrc_ext", 1)):
            if getattr(self.given, f"include_{name}_in_observation") is True:
                parts.append(getattr(self.data, name)[:, start:])
        return parts

    def position_info(self) -> Columns:
        return {
            **super().position_info(),
            "tendon_length": self.data.ten_length.copy(),
            "tendon_velocity": self.data.ten_velocity.copy(),
        }


class HumanoidStandup(Humanoid):
    def before_step(self) -> None:
        pass

    def outcome(self, ac: np.ndarray) -> Outcome:
        given = self.given
        rise = self.qpos[:, 2] / self.env.model.opt.timestep
        effort = weighted_squares(given.ctrl_cost_weight, self.ctrl)
        impact = weighted_squares(given.impact_cost_weight, self.data.cfrc_ext)
        impact = impact.clip(*given.impact_cost_range)
        columns = {"reward_linup": rise, "reward_quadctrl": -effort, "reward_impact": -impact}
        return rise - effort - impact + 1, False, columns

    def position_info(self) -> Columns:
        columns = super().position_info()
        del columns["distance_from_origin"]
        return {**columns, "z_distance_from_origin": self.qpos[:, 2] - self.init_qpos[2]}


class InvertedPendulum(GymnasiumTask):
    def outcome(self, ac: np.ndarray) -> Outcome:
        is_finite = np.isfinite(self.qpos).all(axis=1) & np.isfinite(self.qvel).all(axis=1)
        is_up = is_finite & (np.abs(self.qpos[:, 1]) <= 0.2)
        return is_up, ~is_up, {"reward_survive": is_up.astype(int)}


class InvertedDoublePendulum(GymnasiumTask):
    outputs = ("site_xpos", "qfrc_constraint")
    has_normal_speeds = True

    def outcome(self, ac: np.ndarray) -> Outcome:
        x, height = self.data.site_xpos[:, 0, 0], self.data.site_xpos[:, 0, 2]
        terminated = height <= 1
        astray = 0.01 * squares(x) + squares(height - 2)
        haste = 0.001 * squares(self.qvel[:, 1]) + 0.005 * squares(self.qvel[:, 2])
        alive = self.given.healthy_reward * (~terminated).astype(int)
        columns = {"reward_survive": alive, "distance_penalty": -astray, "velocity_penalty": -haste}
        return alive - astray - haste, terminated, columns

    def observation(self) -> list[np.ndarray]:
        angles = self.qpos[:, 1:]
        speeds, force = self.qvel.clip(-10, 10), self.data.qfrc_constraint[:, :1].clip(-10, 10)
        return [self.qpos[:, :1], np.sin(angles), np.cos(angles), speeds, force]


class _Arm(GymnasiumTask):
    outputs = ("xpos",)

    def at(self, body: str) -> np.ndarray:
        return self.data.body(body).xpos  # type: ignore[no-any-return]

    def speeds(self, rng: np.random.Generator, still: int) -> np.ndarray:
        """Return initial velocities. The last ``still`` are zero, for objects at rest."""
        qvel = self.init_qvel + rng.uniform(-0.005, 0.005, len(self.init_qvel))
        qvel[-still:] = 0
        return qvel  # type: ignore[no-any-return]


class Reacher(_Arm):
    def write_start(self, core: Any, qpos: np.ndarray) -> None:
        core.goal = qpos[-2:].copy()

    def load_start(self, core: Any, qpos: np.ndarray) -> None:
        qpos[-2:] = core.goal

    def start(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        qpos = rng.uniform(-0.1, 0.1, len(self.init_qpos)) + self.init_qpos
        qpos[-2:] = rng.uniform(-0.2, 0.2, 2)
        while np.linalg.norm(qpos[-2:]) >= 0.2:
            qpos[-2:] = rng.uniform(-0.2, 0.2, 2)
        return qpos, self.speeds(rng, 2)

    def outcome(self, ac: np.ndarray) -> Outcome:
        miss = -lengths(self.at("fingertip") - self.at("target")) * self.given.reward_dist_weight
        effort = -weighted_squares(self.given.reward_control_weight, ac)
        return miss + effort, False, {"reward_dist": miss, "reward_ctrl": effort}

    def observation(self) -> list[np.ndarray]:
        angles, miss = self.qpos[:, :2], self.at("fingertip") - self.at("target")
        return [np.cos(angles), np.sin(angles), self.qpos[:, 2:], self.qvel[:, :2], miss[:, :2]]


class Pusher(_Arm):
    def write_start(self, core: Any, qpos: np.ndarray) -> None:
        core.cylinder_pos = qpos[-4:-2].copy()
        core.init_qpos[-4:] = qpos[-4:]  # the real reset overwrites these in place

    def load_start(self, core: Any, qpos: np.ndarray) -> None:
        qpos[-4:-2] = core.cylinder_pos

    def start(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        qpos = self.init_qpos.copy()
        qpos[-4:] = 0
        while np.linalg.norm(qpos[-4:-2]) <= 0.17:
            qpos[-4:-2] = rng.uniform(-0.3, 0), rng.uniform(-0.2, 0.2)
        return qpos, self.speeds(rng, 4)

    def outcome(self, ac: np.ndarray) -> Outcome:
        given = self.given
        near = -lengths(self.at("object") - self.at("tips_arm")) * given.reward_near_weight
        miss = -lengths(self.at("object") - self.at("goal")) * given.reward_dist_weight
        effort = -weighted_squares(given.reward_control_weight, ac)
        columns = {"reward_dist": miss, "reward_ctrl": effort, "reward_near": near}
        return miss + effort + near, False, columns

    def observation(self) -> list[np.ndarray]:
        return [self.qpos[:, :7], self.qvel[:, :7], *map(self.at, ("tips_arm", "object", "goal"))]
