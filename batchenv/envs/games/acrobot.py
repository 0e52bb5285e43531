"""Swing two links above a line (Sutton and Barto's equations), with Gymnasium's constants."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from batchenv.envs.games.scenery import GOLD, GREY, PAPER, TEAL, positive, within
from batchenv.envs.native import draw
from batchenv.envs.native.base import NativeEnv
from batchenv.envs.native.maths import clip, cos, sin_cos, uniform, wrap_angle
from batchenv.types import discrete_scalar

TOP_SPEED_1, TOP_SPEED_2 = 4 * math.pi, 9 * math.pi

Motion = tuple[float, float, float, float]  # both angles, then both speeds


def rates(s: Any, motion: Motion, torque: float) -> Motion:
    angle_1, angle_2, speed_1, speed_2 = motion
    (sin_1, cos_1), (sin_2, cos_2) = sin_cos(angle_1), sin_cos(angle_2)
    mass_1, mass_2, length = s.link_mass_1, s.link_mass_2, s.link_length_1
    arm_1, arm_2 = s.link_com_pos_1, s.link_com_pos_2  # from each joint to its link's weight
    lever = mass_2 * length * arm_2
    outer = mass_2 * arm_2**2 + s.link_moi
    inertia = mass_1 * arm_1**2 + mass_2 * length**2 + s.link_moi + outer + 2 * lever * cos_2
    coupling = outer + lever * cos_2
    pull_2 = mass_2 * arm_2 * s.gravity * (sin_1 * cos_2 + cos_1 * sin_2)
    pull_1 = (mass_1 * arm_1 + mass_2 * length) * s.gravity * sin_1 + pull_2
    pull_1 -= sin_2 * speed_2 * (lever * speed_2 + 2 * lever * speed_1)
    net_2 = torque - pull_2 - lever * sin_2 * speed_1**2
    scale = 1 / (outer * inertia - coupling**2)  # the mass matrix, inverted by its determinant
    gain_1 = -(outer * pull_1 + coupling * net_2) * scale
    return speed_1, speed_2, gain_1, (inertia * net_2 + coupling * pull_1) * scale


def ahead(motion: Motion, rate: Motion, time: float) -> Motion:
    a, b, c, d = motion
    return a + time * rate[0], b + time * rate[1], c + time * rate[2], d + time * rate[3]


def stepper(rates: Callable[[Any, Motion, float], Motion], wrap: Callable[[float], float]) -> Any:
    """A function that takes one step of fourth-order Runge-Kutta, with the equations ``rates``."""

    def swing(s: Any, torque: float) -> None:
        now = (s.theta1, s.theta2, s.theta1_dot, s.theta2_dot)
        k1 = rates(s, now, torque)
        k2 = rates(s, ahead(now, k1, s.dt / 2), torque)
        k3 = rates(s, ahead(now, k2, s.dt / 2), torque)
        k4 = rates(s, ahead(now, k3, s.dt), torque)
        after = ahead(now, ahead(ahead(ahead(k1, k2, 2.0), k3, 2.0), k4, 1.0), s.dt / 6)
        s.theta1, s.theta2 = wrap(after[0]), wrap(after[1])
        s.theta1_dot = clip(after[2], -TOP_SPEED_1, TOP_SPEED_1)
        s.theta2_dot = clip(after[3], -TOP_SPEED_2, TOP_SPEED_2)

    return swing


swing = stepper(rates, wrap_angle)


class Acrobot(NativeEnv):
    """Actions 0 to 2 are torques of -1 to 1 at the elbow. Steps cost 1 until the tip is up."""

    ob_space = within([1, 1, 1, 1, TOP_SPEED_1, TOP_SPEED_2])
    ac_space = discrete_scalar(3)
    state = {"theta1": float, "theta2": float, "theta1_dot": float, "theta2_dot": float}
    params = {
        "gravity": 9.8,
        **dict.fromkeys(["link_mass_1", "link_mass_2", "link_length_1", "link_moi"], positive(1.0)),
        **dict.fromkeys(["link_com_pos_1", "link_com_pos_2"], positive(0.5)),
        "dt": positive(0.2),
    }
    max_episode_steps = 500
    keys, action_meanings, tps = {"LEFT": 0, (): 1, "RIGHT": 2}, ("left", "rest", "right"), 15
    frame_shape = (500, 500, 3)

    @staticmethod
    def reset(s: Any) -> None:
        s.theta1, s.theta2 = uniform(s, -0.1, 0.1), uniform(s, -0.1, 0.1)
        s.theta1_dot, s.theta2_dot = uniform(s, -0.1, 0.1), uniform(s, -0.1, 0.1)

    @staticmethod
    def step(s: Any, ac: int) -> tuple[float, bool]:
        swing(s, ac - 1.0)
        is_up = -cos(s.theta1) - cos(s.theta1 + s.theta2) > 1
        return 0.0 if is_up else -1.0, is_up

    @staticmethod
    def write_ob(s: Any, ob: np.ndarray) -> None:
        ob[1], ob[0] = sin_cos(s.theta1)
        ob[3], ob[2] = sin_cos(s.theta2)
        ob[4], ob[5] = s.theta1_dot, s.theta2_dot

    @staticmethod
    def write_frame(s: Any, frame: np.ndarray) -> None:
        upper, lower = sin_cos(s.theta1), sin_cos(s.theta1 + s.theta2)
        x, y = 250 + 112 * upper[0], 250 + 112 * upper[1]
        draw.fill(frame, PAPER)
        draw.box(frame, 0, 137, 500, 2, GREY)
        draw.line(frame, 250.0, 250.0, x, y, 20.0, TEAL)
        draw.line(frame, x, y, x + 112 * lower[0], y + 112 * lower[1], 20.0, TEAL)
        draw.disc(frame, 250.0, 250.0, 7.0, GOLD)
        draw.disc(frame, x, y, 7.0, GOLD)
