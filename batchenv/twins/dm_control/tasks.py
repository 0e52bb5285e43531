"""The tasks of the dm_control suite, each for a whole batch at once."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.system.extras import require
from batchenv.twins import MujocoTask, NoTwinError
from batchenv.twins.dm_control.suite_task import (
    NO_BOUND,
    X_AND_Z,
    XZ,
    ZX,
    ZZ,
    SuiteTask,
    in_frame,
    inside,
    mean,
    tolerance,
)

Parts = dict[str, Any]
lengths = MujocoTask.lengths


class AcrobotSwingUp(SuiteTask):
    def parts(self) -> Parts:
        arms = [self.data.body(name).xmat for name in ("upper_arm", "lower_arm")]
        orientations = [arm[:, entry] for entry in (XZ, ZZ) for arm in arms]
        return {"orientations": orientations, "velocity": self.data.qvel}

    def reward(self, action: Any) -> Any:
        distance = lengths(self.data.site("target").xpos - self.data.site("tip").xpos)
        radius = self.model.site("target").size[:, 0]
        if self.task._sparse:
            return inside(distance, 0, radius)
        return tolerance(distance, 0, radius, 1)


class BallInCupCatch(SuiteTask):
    def parts(self) -> Parts:
        return {"position": self.data.qpos, "velocity": self.data.qvel}

    def reward(self, action: Any) -> Any:
        offset = self.data.site("target").xpos - self.data.body("ball").xpos
        room = self.model.site("target").size - self.model.geom("ball").size[:, :1]
        return (np.abs(offset) < room)[:, X_AND_Z].all(axis=1)


class CartpoleBalance(SuiteTask):
    def parts(self) -> Parts:
        poles = range(2, self.data.xmat.shape[1])
        directions = [self.data.xmat[:, pole, entry] for pole in poles for entry in (ZZ, XZ)]
        position = [self.data.joint("slider").qpos, *directions]
        return {"position": position, "velocity": self.data.qvel}

    def reward(self, action: Any) -> Any:
        cart, cosines = self.data.joint("slider").qpos[:, 0], self.data.xmat[:, 2:, ZZ]
        if self.task._sparse:
            is_up = ((cosines >= 0.995) & (cosines <= 1)).all(axis=1)
            return inside(cart, -0.25, 0.25) * is_up
        centred = (1 + tolerance(cart, 0, 0, 2)) / 2
        calm = (4 + self.small_controls()) / 5
        slow = (1 + np.min(tolerance(self.data.qvel[:, 1:], 0, 0, 5), axis=1)) / 2
        return mean((cosines + 1) / 2) * calm * slow * centred


class CheetahRun(SuiteTask):
    def parts(self) -> Parts:
        return {"position": self.data.qpos[:, 1:], "velocity": self.data.qvel}

    def reward(self, action: Any) -> Any:
        speed = self.data.sensor("torso_subtreelinvel").data[:, 0]
        return tolerance(speed, 10, NO_BOUND, 10, "linear", 0)


class FingerSpin(SuiteTask):
    def from_hinge(self, sensor: str) -> Any:
        return (self.data.sensor(sensor).data - self.data.sensor("spinner").data)[:, X_AND_Z]

    def parts(self) -> Parts:
        return {
            "position": [self.sensors("proximal", "distal"), self.from_hinge("tip")],
            "velocity": self.sensors("proximal_velocity", "distal_velocity", "hinge_velocity"),
            "touch": np.log1p(self.sensors("touchtop", "touchbottom")),
        }

    def reward(self, action: Any) -> Any:
        return self.data.sensor("hinge_velocity").data[:, 0] <= -15.0


class FingerTurn(FingerSpin):
    def gap(self) -> Any:
        """Return how far the tip is outside the target."""
        distance = lengths(self.from_hinge("target") - self.from_hinge("tip"))
        return distance - self.model.site("target").size[:, 0]

    def parts(self) -> Parts:
        target = {"target_position": self.from_hinge("target"), "dist_to_target": self.gap()}
        return super().parts() | target

    def reward(self, action: Any) -> Any:
        return self.gap() <= 0


class FishUpright(SuiteTask):
    def pose(self) -> Parts:
        tail = ("tail1", "tail_twist", "tail2")
        fins = [f"fin{side}_{way}" for side in ("right", "left") for way in ("roll", "pitch")]
        return {"joint_angles": self.joints("qpos", [*tail, *fins]), "upright": self.upright()}

    def upright(self) -> Any:
        return self.data.body("torso").xmat[:, ZZ]

    def parts(self) -> Parts:
        return {**self.pose(), "velocity": self.data.qvel}

    def reward(self, action: Any) -> Any:
        return tolerance(self.upright(), 1, 1, 1)


class FishSwim(FishUpright):
    def to_target(self) -> Any:
        mouth = self.data.geom("mouth")
        return in_frame(self.data.geom("target").xpos - mouth.xpos, mouth.xmat)

    def parts(self) -> Parts:
        return {**self.pose(), "target": self.to_target(), "velocity": self.data.qvel}

    def reward(self, action: Any) -> Any:
        reach = self.model.geom("mouth").size[:, 0] + self.model.geom("target").size[:, 0]
        near = tolerance(lengths(self.to_target()), 0, reach, 2 * reach)
        return (7 * near + 0.5 * (self.upright() + 1)) / 8


class HopperHop(SuiteTask):
    def parts(self) -> Parts:
        touch = np.log1p(self.sensors("touch_toe", "touch_heel"))
        return {"position": self.data.qpos[:, 1:], "velocity": self.data.qvel, "touch": touch}

    def reward(self, action: Any) -> Any:
        height = self.data.body("torso").xipos[:, 2] - self.data.body("foot").xipos[:, 2]
        standing = inside(height, 0.6, 2)
        if not self.task._hopping:
            return standing * ((self.small_controls() + 4) / 5)
        speed = self.data.sensor("torso_subtreelinvel").data[:, 0]
        return standing * tolerance(speed, 2, NO_BOUND, 1, "linear", 0.5)


class HumanoidWalk(SuiteTask):
    def parts(self) -> Parts:
        data, torso = self.data, self.data.body("torso")
        if self.task._pure_state:
            return {"position": data.qpos, "velocity": data.qvel}
        limbs = [f"{side}_{limb}" for side in ("left", "right") for limb in ("hand", "foot")]
        return {
            "joint_angles": data.qpos[:, 7:],
            "head_height": data.body("head").xpos[:, 2],
            "extremities": [in_frame(data.body(x).xpos - torso.xpos, torso.xmat) for x in limbs],
            "torso_vertical": torso.xmat[:, ZX:],
            "com_velocity": data.sensor("torso_subtreelinvel").data,
            "velocity": data.qvel,
        }

    def reward(self, action: Any) -> Any:
        tall = tolerance(self.data.body("head").xpos[:, 2], 1.4, NO_BOUND, 1.4 / 4)
        upright = tolerance(self.data.body("torso").xmat[:, ZZ], 0.9, NO_BOUND, 1.9, "linear", 0)
        standing = (4 + self.small_controls()) / 5 * (tall * upright)
        velocity, wanted = (
            self.data.sensor("torso_subtreelinvel").data[:, :2],
            self.task._move_speed,
        )
        if wanted == 0:
            return standing * mean(tolerance(velocity, 0, 0, 2))
        moving = tolerance(lengths(velocity), wanted, NO_BOUND, wanted, "linear", 0)
        return standing * ((5 * moving + 1) / 6)


class ManipulatorBring(SuiteTask):
    def pose(self, name: str) -> list[Any]:
        body = self.data.body(name)
        return [body.xpos[:, X_AND_Z], body.xquat[:, 0], body.xquat[:, 2]]

    def parts(self) -> Parts:
        arm = [f"arm_{name}" for name in ("root", "shoulder", "elbow", "wrist")]
        arm += ["finger", "fingertip", "thumb", "thumbtip"]
        pads = [f"{name}_touch" for name in ("palm", "finger", "thumb", "fingertip", "thumbtip")]
        angles = self.joints("qpos", arm)[:, :, None]
        parts = {
            "arm_pos": np.concatenate([np.sin(angles), np.cos(angles)], axis=2),
            "arm_vel": self.joints("qvel", arm),
            "touch": np.log1p(self.sensors(*pads)),
        }
        if not self.task._fully_observable:
            return parts
        return parts | {
            "hand_pos": self.pose("hand"),
            "object_pos": self.pose(self.task._object),
            "object_vel": self.joints("qvel", self.task._object_joints),
            "target_pos": self.pose(self.task._target),
        }

    def closeness(self, site: str, other: str) -> Any:
        distance = lengths(self.data.site(site).xpos - self.data.site(other).xpos)
        return tolerance(distance, 0, 0.01, 0.02)

    def reward(self, action: Any) -> Any:
        if not self.task._use_peg:
            return self.closeness("ball", "target_ball")
        grasping = (self.closeness("peg_grasp", "grasp") + self.closeness("peg_pinch", "pinch")) / 2
        bringing = self.closeness("peg", "target_peg") + self.closeness("target_peg_tip", "peg_tip")
        return np.maximum(bringing / 2, grasping / 3)


class PendulumSwingUp(SuiteTask):
    def parts(self) -> Parts:
        pole = self.data.body("pole").xmat
        return {
            "orientation": [pole[:, ZZ], pole[:, XZ]],
            "velocity": self.data.joint("hinge").qvel,
        }

    def reward(self, action: Any) -> Any:
        return inside(self.data.body("pole").xmat[:, ZZ], np.cos(np.deg2rad(8)), 1)


class PointMassReach(SuiteTask):
    def parts(self) -> Parts:
        return {"position": self.data.qpos, "velocity": self.data.qvel}

    def reward(self, action: Any) -> Any:
        distance = lengths(self.data.geom("target").xpos - self.data.geom("pointmass").xpos)
        radius = self.model.geom("target").size[:, 0]
        return tolerance(distance, 0, radius, radius) * ((self.small_controls() + 4) / 5)


class ReacherReach(SuiteTask):
    def to_target(self) -> Any:
        return self.data.geom("target").xpos[:, :2] - self.data.geom("finger").xpos[:, :2]

    def parts(self) -> Parts:
        data = self.data
        return {"position": data.qpos, "to_target": self.to_target(), "velocity": data.qvel}

    def reward(self, action: Any) -> Any:
        reach = self.model.geom("target").size[:, 0] + self.model.geom("finger").size[:, 0]
        return inside(lengths(self.to_target()), 0, reach)


class SwimmerSwim(SuiteTask):
    def to_target(self) -> Any:
        offset = self.data.geom("target").xpos - self.data.geom("nose").xpos
        return in_frame(offset, self.data.body("head").xmat)[:, :2]

    def parts(self) -> Parts:
        # Each segment has a velocimeter and a gyro, of which only the planar entries count.
        segments = self.data.sensordata[:, 12:].reshape(self.num, -1, 6)
        velocities = np.concatenate([segments[:, :, :2], segments[:, :, 5:]], axis=2)
        return {
            "joints": self.data.qpos[:, 3:],
            "to_target": self.to_target(),
            "body_velocities": [velocities],
        }

    def reward(self, action: Any) -> Any:
        radius = self.model.geom("target").size[:, 0]
        return tolerance(lengths(self.to_target()), 0, radius, 5 * radius, "long_tail")


class WalkerWalk(SuiteTask):
    def parts(self) -> Parts:
        return {
            "orientations": [self.data.xmat[:, 1:, X_AND_Z]],
            "height": self.data.body("torso").xpos[:, 2],
            "velocity": self.data.qvel,
        }

    def reward(self, action: Any) -> Any:
        torso, wanted = self.data.body("torso"), self.task._move_speed
        tall = tolerance(torso.xpos[:, 2], 1.2, NO_BOUND, 0.6)
        standing = (3 * tall + (1 + torso.xmat[:, ZZ]) / 2) / 4
        if wanted == 0:
            return standing
        speed = self.data.sensor("torso_subtreelinvel").data[:, 0]
        return (
            standing * (5 * tolerance(speed, wanted, NO_BOUND, wanted / 2, "linear", 0.5) + 1) / 6
        )


class _Animal(SuiteTask):
    @property
    def structure(self) -> Any:
        return self.env._env._physics.model

    def hinges(self) -> tuple[Any, Any]:
        """Return the angles and the speeds of all the hinge joints."""
        model = self.structure
        is_hinge = model.jnt_type == require("mujoco", "dm_control").mjtJoint.mjJNT_HINGE.value
        angles = self.data.qpos[:, model.jnt_qposadr[is_hinge]]
        return angles, self.data.qvel[:, model.jnt_dofadr[is_hinge]]


class QuadrupedMove(_Animal):
    def sensors_of_kinds(self, *names: str) -> Any:
        kinds = require("mujoco", "dm_control").mjtSensor
        wanted = [getattr(kinds, f"mjSENS_{name}").value for name in names]
        return self.sensors(*np.isin(self.structure.sensor_type, wanted).nonzero()[0].tolist())

    def parts(self) -> Parts:
        return {
            "egocentric_state": [*self.hinges(), self.data.act],
            "torso_velocity": self.data.sensor("velocimeter").data,
            "torso_upright": self.data.body("torso").xmat[:, ZZ],
            "imu": self.sensors_of_kinds("GYRO", "ACCELEROMETER"),
            "force_torque": np.arcsinh(self.sensors_of_kinds("FORCE", "TORQUE")),
        }

    def reward(self, action: Any) -> Any:
        upright = tolerance(self.data.body("torso").xmat[:, ZZ], 1, NO_BOUND, 2, "linear", 0)
        speed, wanted = self.data.sensor("velocimeter").data[:, 0], self.task._desired_speed
        return upright * tolerance(speed, wanted, NO_BOUND, wanted, "linear", 0.5)


class DogStand(_Animal):
    def heights(self) -> list[Any]:
        return [self.data.body(name).xpos[:, 2] for name in ("torso", "pelvis")]

    def verticals(self) -> list[Any]:
        return [self.data.body(name).xmat[:, ZX:] for name in ("skull", "torso", "pelvis")]

    def touch(self) -> Any:
        return self.sensors("palm_L", "palm_R", "sole_L", "sole_R")

    def velocity(self) -> Any:
        return in_frame(self.data.sensor("torso_linvel").data, self.data.body("torso").xmat)

    def parts(self) -> Parts:
        angles, speeds = self.hinges()
        parts = {
            "joint_angles": angles,
            "joint_velocites": speeds,  # the suite's own spelling
            "torso_pelvis_height": self.heights(),
            "z_projection": self.verticals(),
            "torso_com_velocity": self.velocity(),
            "inertial_sensors": self.sensors("accelerometer", "velocimeter", "gyro"),
            "foot_forces": self.sensors("foot_L", "foot_R", "hand_L", "hand_R"),
            "touch_sensors": self.touch(),
            "actuator_state": self.data.act,
        }
        if self.task._observe_reward_factors:
            parts["reward_factors"] = self.factors()
        return parts

    def factors(self) -> list[Any]:
        wanted, weight = self.attribute("task._stand_height"), self.attribute("task._body_weight")
        tall = [
            tolerance(height, wanted[:, index], NO_BOUND, wanted[:, index])
            for index, height in enumerate(self.heights())
        ]
        least = np.cos(np.deg2rad(30))
        upright = [
            tolerance(vertical[:, 2], least, NO_BOUND, least + 1, "linear", 0)
            for vertical in self.verticals()
        ]
        carried = tolerance(self.touch().sum(axis=1), weight, NO_BOUND, weight, "linear", 0.9)
        return [*tall, *upright, carried]

    def reward(self, action: Any) -> Any:
        product, *factors = self.factors()
        for factor in factors:
            product = product * factor
        return product


class DogMove(DogStand):
    def factors(self) -> list[Any]:
        wanted = self.task._move_speed
        forward = tolerance(
            self.velocity()[:, 0], wanted, 2 * wanted, max(1.0, wanted), "linear", 0
        )
        return [*super().factors(), (4 * forward + 1) / 5]


# By the suite's domain, and the name of its task's class.
TASKS: dict[tuple[str, str], type[SuiteTask]] = {
    ("acrobot", "Balance"): AcrobotSwingUp,
    ("ball_in_cup", "BallInCup"): BallInCupCatch,
    ("cartpole", "Balance"): CartpoleBalance,
    ("cheetah", "Cheetah"): CheetahRun,
    ("dog", "Move"): DogMove,
    ("dog", "Stand"): DogStand,
    ("finger", "Spin"): FingerSpin,
    ("finger", "Turn"): FingerTurn,
    ("fish", "Swim"): FishSwim,
    ("fish", "Upright"): FishUpright,
    ("hopper", "Hopper"): HopperHop,
    ("humanoid", "Humanoid"): HumanoidWalk,
    ("manipulator", "Bring"): ManipulatorBring,
    ("pendulum", "SwingUp"): PendulumSwingUp,
    ("point_mass", "PointMass"): PointMassReach,
    ("quadruped", "Move"): QuadrupedMove,
    ("reacher", "Reacher"): ReacherReach,
    ("swimmer", "Swimmer"): SwimmerSwim,
    ("walker", "PlanarWalker"): WalkerWalk,
}
_WITHOUT_TWINS = ("dog-fetch", "quadruped-escape", "quadruped-fetch")


def is_twinned(name: str) -> bool:
    """Return whether a task of the suite, named as in ``"cheetah-run"``, has a twin."""
    return name not in _WITHOUT_TWINS and name.partition("-")[0] in {domain for domain, _ in TASKS}


def task_for(core: Any) -> type[SuiteTask]:
    """Return the task class for one of Shimmy's envs. This has the form that ``register`` takes."""
    env = core._env
    if type(env) is not require("dm_control.rl.control", "dm_control").Environment:
        raise NoTwinError(f"dm_control's {type(env).__name__} is not a plain env of the suite")
    module, name = type(env.task).__module__, type(env.task).__name__
    key = module.removeprefix("dm_control.suite."), name
    if key not in TASKS or type(env.physics).__module__ != module:
        raise NoTwinError(f"dm_control's task {module}.{name} has no twin")
    if env.task.visualize_reward:
        raise NoTwinError("visualize_reward changes the model in every step")
    for part in (env, env.task, env.physics):
        for replaced in (key for key, value in vars(part).items() if callable(value)):
            raise NoTwinError(f"the {replaced} of its {type(part).__name__} has been replaced")
    return TASKS[key]
