"""Balance a pole on a cart (Barto, Sutton and Anderson, 1983), with Gymnasium's constants."""

import math
from typing import Any

import numpy as np

from batchenv.envs.games.scenery import GREY, INK, PAPER, WOOD, within
from batchenv.envs.native import draw
from batchenv.envs.native.base import NativeEnv
from batchenv.envs.native.maths import sin_cos, uniform
from batchenv.types import discrete_scalar

GRAVITY, PUSH, TICK = 9.8, 10.0, 0.02
POLE_MASS, TOTAL_MASS, HALF_POLE = 0.1, 1.1, 0.5
TRACK_END, FALLEN = 2.4, 12 * 2 * math.pi / 360


class CartPole(NativeEnv):
    """Actions push left (0) or right (1). Every step earns 1."""

    ob_space = within([2 * TRACK_END, math.inf, 2 * FALLEN, math.inf])
    ac_space = discrete_scalar(2)
    state = {"x": float, "x_dot": float, "theta": float, "theta_dot": float}
    max_episode_steps = 500
    keys, action_meanings, tps = {"LEFT": 0, "RIGHT": 1}, ("left", "right"), 50
    frame_shape = (400, 600, 3)

    @staticmethod
    def reset(s: Any) -> None:
        s.x, s.x_dot = uniform(s, -0.05, 0.05), uniform(s, -0.05, 0.05)
        s.theta, s.theta_dot = uniform(s, -0.05, 0.05), uniform(s, -0.05, 0.05)

    @staticmethod
    def step(s: Any, ac: int) -> tuple[float, bool]:
        sine, cosine = sin_cos(s.theta)
        share = POLE_MASS / TOTAL_MASS
        push = PUSH / TOTAL_MASS if ac == 1 else -PUSH / TOTAL_MASS
        drive = push + share * HALF_POLE * s.theta_dot**2 * sine
        swing = (GRAVITY * sine - cosine * drive) / (HALF_POLE * (4 / 3 - share * cosine**2))
        s.x += TICK * s.x_dot
        s.x_dot += TICK * (drive - share * HALF_POLE * swing * cosine)
        s.theta += TICK * s.theta_dot
        s.theta_dot += TICK * swing
        return 1.0, (abs(s.x) > TRACK_END) | (abs(s.theta) > FALLEN)

    @staticmethod
    def write_ob(s: Any, ob: np.ndarray) -> None:
        ob[0], ob[1], ob[2], ob[3] = s.x, s.x_dot, s.theta, s.theta_dot

    @staticmethod
    def write_frame(s: Any, frame: np.ndarray) -> None:
        x, (sine, cosine) = 300 + 125 * s.x, sin_cos(s.theta)
        draw.fill(frame, PAPER)
        draw.box(frame, 0, 316, 600, 2, GREY)
        draw.line(frame, x - 18, 298.0, x + 18, 298.0, 26.0, INK)
        draw.disc(frame, x - 16, 309.0, 7.0, GREY)
        draw.disc(frame, x + 16, 309.0, 7.0, GREY)
        draw.line(frame, x, 292.0, x + 125 * sine, 292 - 125 * cosine, 10.0, WOOD)
        draw.disc(frame, x, 292.0, 3.0, PAPER)
