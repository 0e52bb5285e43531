"""Swing two links above a line (Sutton and Barto's equations), with Gymnasium's constants."""

import math
from typing import Any

import numpy as np

from batchenv.envs.games.scenery import GOLD, GREY, PAPER, TEAL, within
from batchenv.envs.native import draw
from batchenv.envs.native.base import NativeEnv
from batchenv.envs.native.maths import clip, cos, sin_cos, uniform, wrap_angle
from batchenv.types import discrete_scalar

GRAVITY, TICK = 9.8, 0.2
TOP_SPEED_1, TOP_SPEED_2 = 4 * math.pi, 9 * math.pi

Motion = tuple[float, float, float, float]  # both angles, then both speeds


def rates(motion: Motion, torque: float) -> Motion:
    """For links of unit mass, length and inertia, whose weight is at their middles."""
    angle_1, angle_2, speed_1, speed_2 = motion
    (sin_1, cos_1), (sin_2, cos_2) = sin_cos(angle_1), sin_cos(angle_2)
    inertia, coupling = 3.5 + cos_2, 1.25 + 0.5 * cos_2
    pull_2 = 0.5 * GRAVITY * (sin_1 * cos_2 + cos_1 * sin_2)
    pull_1 = 1.5 * GRAVITY * sin_1 + pull_2 - sin_2 * speed_2 * (0.5 * speed_2 + speed_1)
    net_2 = torque - pull_2 - 0.5 * sin_2 * speed_1**2
    scale = 1 / (1.25 * inertia - coupling**2)  # the mass matrix, inverted by its determinant
    gain_1 = -(1.25 * pull_1 + coupling * net_2) * scale
    return speed_1, speed_2, gain_1, (inertia * net_2 + coupling * pull_1) * scale


def ahead(motion: Motion, rate: Motion, time: float) -> Motion:
    a, b, c, d = motion
    return a + time * rate[0], b + time * rate[1], c + time * rate[2], d + time * rate[3]


class Acrobot(NativeEnv):
    """Actions 0 to 2 are torques of -1 to 1 at the elbow. Steps cost 1 until the tip is up."""

    ob_space = within([1, 1, 1, 1, TOP_SPEED_1, TOP_SPEED_2])
    ac_space = discrete_scalar(3)
    state = {"theta1": float, "theta2": float, "theta1_dot": float, "theta2_dot": float}
    max_episode_steps = 500
    keys, action_meanings, tps = {"LEFT": 0, (): 1, "RIGHT": 2}, ("left", "rest", "right"), 15
    frame_shape = (500, 500, 3)

    @staticmethod
    def reset(s: Any) -> None:
        s.theta1, s.theta2 = uniform(s, -0.1, 0.1), uniform(s, -0.1, 0.1)
        s.theta1_dot, s.theta2_dot = uniform(s, -0.1, 0.1), uniform(s, -0.1, 0.1)

    @staticmethod
    def step(s: Any, ac: int) -> tuple[float, bool]:
        # One step of fourth-order Runge-Kutta.
        now, torque = (s.theta1, s.theta2, s.theta1_dot, s.theta2_dot), ac - 1.0
        k1 = rates(now, torque)
        k2 = rates(ahead(now, k1, TICK / 2), torque)
        k3 = rates(ahead(now, k2, TICK / 2), torque)
        k4 = rates(ahead(now, k3, TICK), torque)
        after = ahead(now, ahead(ahead(ahead(k1, k2, 2.0), k3, 2.0), k4, 1.0), TICK / 6)
        s.theta1, s.theta2 = wrap_angle(after[0]), wrap_angle(after[1])
        s.theta1_dot = clip(after[2], -TOP_SPEED_1, TOP_SPEED_1)
        s.theta2_dot = clip(after[3], -TOP_SPEED_2, TOP_SPEED_2)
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
