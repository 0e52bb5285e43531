"""Swing a pendulum up and hold it there, with Gymnasium's constants."""

import math
from typing import Any

import numpy as np

from batchenv.envs.games.scenery import INK, PAPER, WOOD, positive, within
from batchenv.envs.native import draw
from batchenv.envs.native.base import NativeEnv
from batchenv.envs.native.maths import clip, sin, sin_cos, uniform, wrap_angle

TOP_SPEED, TOP_TORQUE = 8.0, 2.0


def turn(s: Any, acceleration: float) -> None:
    s.theta_dot = clip(s.theta_dot + s.dt * acceleration, -TOP_SPEED, TOP_SPEED)
    s.theta += s.dt * s.theta_dot


class Pendulum(NativeEnv):
    """The action is a torque. Angle from upright, speed and torque all cost reward."""

    ob_space = within([1, 1, TOP_SPEED])
    ac_space = within([TOP_TORQUE])
    state = {"theta": float, "theta_dot": float}
    params = {"g": 10.0, "m": positive(1.0), "l": positive(1.0), "dt": positive(0.05)}
    max_episode_steps = 200
    tps = 30
    frame_shape = (500, 500, 3)

    @staticmethod
    def reset(s: Any) -> None:
        s.theta, s.theta_dot = uniform(s, -math.pi, math.pi), uniform(s, -1.0, 1.0)

    @staticmethod
    def step(s: Any, ac: np.ndarray) -> tuple[float, bool]:
        torque = np.float64(ac[0])
        cost = wrap_angle(s.theta) ** 2 + 0.1 * s.theta_dot**2 + 0.001 * torque**2
        turn(s, 1.5 * s.g / s.l * sin(s.theta) + 3 / (s.m * s.l**2) * torque)
        return -cost, False

    @staticmethod
    def write_ob(s: Any, ob: np.ndarray) -> None:
        ob[1], ob[0] = sin_cos(s.theta)
        ob[2] = s.theta_dot

    @staticmethod
    def write_frame(s: Any, frame: np.ndarray) -> None:
        sine, cosine = sin_cos(s.theta)
        draw.fill(frame, PAPER)
        draw.line(frame, 250.0, 250.0, 250 - 170 * sine, 250 - 170 * cosine, 26.0, WOOD)
        draw.disc(frame, 250.0, 250.0, 7.0, INK)
