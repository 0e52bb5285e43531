"""Balance a pole on a cart (Barto, Sutton and Anderson, 1983), with Gymnasium's constants."""

import math
from typing import Any

import numpy as np

from batchenv.envs.games.scenery import GREY, INK, PAPER, WOOD, positive, within
from batchenv.envs.native import draw
from batchenv.envs.native.base import NativeEnv
from batchenv.envs.native.maths import sin_cos, uniform
from batchenv.types import discrete_scalar

TRACK_END, FALLEN = 2.4, 12 * 2 * math.pi / 360


def move(s: Any, acceleration: float, swing: float) -> bool:
    """Take one of Euler's steps, and tell whether the pole is lost."""
    s.x += s.tau * s.x_dot
    s.x_dot += s.tau * acceleration
    s.theta += s.tau * s.theta_dot
    s.theta_dot += s.tau * swing
    return (abs(s.x) > TRACK_END) | (abs(s.theta) > FALLEN)  # type: ignore[no-any-return]


class CartPole(NativeEnv):
    """Actions push left (0) or right (1). Every step earns 1."""

    ob_space = within([2 * TRACK_END, math.inf, 2 * FALLEN, math.inf])
    ac_space = discrete_scalar(2)
    state = {"x": float, "x_dot": float, "theta": float, "theta_dot": float}
    params = {
        "gravity": 9.8,
        "masscart": positive(1.0),
        "masspole": positive(0.1),
        "length": positive(0.5),  # of half the pole
        "force_mag": 10.0,
        "tau": positive(0.02),
    }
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
        total_mass = s.masspole + s.masscart
        share = s.masspole / total_mass
        push = s.force_mag / total_mass if ac == 1 else -s.force_mag / total_mass
        drive = push + share * s.length * s.theta_dot**2 * sine
        swing = (s.gravity * sine - cosine * drive) / (s.length * (4 / 3 - share * cosine**2))
        return 1.0, move(s, drive - share * s.length * swing * cosine, swing)

    @staticmethod
    def write_ob(s: Any, ob: np.ndarray) -> None:
        ob[0], ob[1], ob[2], ob[3] = s.x, s.x_dot, s.theta, s.theta_dot

    @staticmethod
    def write_frame(s: Any, frame: np.ndarray) -> None:
        x, (sine, cosine) = 300 + 125 * s.x, sin_cos(s.theta)
        pole = 250 * s.length
        draw.fill(frame, PAPER)
        draw.box(frame, 0, 316, 600, 2, GREY)
        draw.line(frame, x - 18, 298.0, x + 18, 298.0, 26.0, INK)
        draw.disc(frame, x - 16, 309.0, 7.0, GREY)
        draw.disc(frame, x + 16, 309.0, 7.0, GREY)
        draw.line(frame, x, 292.0, x + pole * sine, 292 - pole * cosine, 10.0, WOOD)
        draw.disc(frame, x, 292.0, 3.0, PAPER)
