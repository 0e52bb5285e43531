"""Rock a weak car out of a valley (Moore, 1990), with Gymnasium's constants."""

import math
from typing import Any

import numpy as np

from batchenv.envs.games.scenery import GOLD, GREY, INK, PAPER, TEAL, within
from batchenv.envs.native import draw
from batchenv.envs.native.base import NativeEnv
from batchenv.envs.native.maths import clip, cos, sin, uniform
from batchenv.types import Real, TensorType, discrete_scalar

LEFT_WALL, RIGHT_WALL, TOP_SPEED = -1.2, 0.6, 0.07
GOAL, CONTINUOUS_GOAL = 0.5, 0.45
PIXELS = 600 / (RIGHT_WALL - LEFT_WALL)


def drive(s: Any, push: float, steepness: float, goal: float) -> bool:
    """Move the car, and tell whether it has arrived."""
    velocity = clip(s.velocity + (push - s.gravity * steepness), -TOP_SPEED, TOP_SPEED)
    s.position = clip(s.position + velocity, LEFT_WALL, RIGHT_WALL)
    s.velocity = 0.0 if (s.position == LEFT_WALL) & (velocity < 0) else velocity
    return (s.position >= goal) & (s.velocity >= s.goal_velocity)  # type: ignore[no-any-return]


def ground(position: float) -> tuple[float, float]:
    """Where the hillside is in the frame."""
    return (position - LEFT_WALL) * PIXELS, 400 - PIXELS * (0.55 + 0.45 * sin(3 * position))


def paint(s: Any, frame: np.ndarray, goal: float) -> None:
    draw.fill(frame, PAPER)
    for column in range(600):
        draw.box(frame, column, round(ground(LEFT_WALL + column / PIXELS)[1]), 1, 400, GREY)
    x, y = ground(goal)
    draw.line(frame, x, y, x, y - 48, 2.0, INK)
    draw.line(frame, x + 7, y - 42, x + 20, y - 42, 12.0, GOLD)
    x, y = ground(s.position)
    slope = 1.35 * cos(3 * s.position)
    dx = 1 / math.sqrt(1 + slope**2)
    dy = -slope * dx  # (dx, dy) runs along the road, and (dy, -dx) away from it
    x, y = x + 7 * dy, y - 7 * dx
    draw.line(
        frame,
        x + 9 * dy - 13 * dx,
        y - 9 * dx - 13 * dy,
        x + 9 * dy + 13 * dx,
        y - 9 * dx + 13 * dy,
        18.0,
        TEAL,
    )
    for side in (-12, 12):
        draw.disc(frame, x + side * dx, y + side * dy, 7.0, INK)


class _Valley(NativeEnv):
    ob_space = TensorType(Real(low=[LEFT_WALL, -TOP_SPEED], high=[RIGHT_WALL, TOP_SPEED]), (2,))
    state = {"position": float, "velocity": float}
    frame_shape = (400, 600, 3)
    tps = 30

    @staticmethod
    def reset(s: Any) -> None:
        s.position = uniform(s, -0.6, -0.4)

    @staticmethod
    def write_ob(s: Any, ob: np.ndarray) -> None:
        ob[0], ob[1] = s.position, s.velocity


class MountainCar(_Valley):
    """Actions push left (0), not at all (1) or right (2). Every step costs 1."""

    ac_space = discrete_scalar(3)
    params = {"force": 0.001, "gravity": 0.0025, "goal_velocity": 0.0}
    max_episode_steps = 200
    keys, action_meanings = {"LEFT": 0, (): 1, "RIGHT": 2}, ("left", "rest", "right")

    @staticmethod
    def step(s: Any, ac: int) -> tuple[float, bool]:
        return -1.0, drive(s, s.force * (ac - 1), cos(3 * s.position), GOAL)

    @staticmethod
    def write_frame(s: Any, frame: np.ndarray) -> None:
        paint(s, frame, GOAL)


class MountainCarContinuous(_Valley):
    """The action is the push, whose square costs reward. Arriving earns 100."""

    ac_space = within([1])
    params = {"power": 0.0015, "gravity": 0.0025, "goal_velocity": 0.0}
    max_episode_steps = 999

    @staticmethod
    def step(s: Any, ac: np.ndarray) -> tuple[float, bool]:
        push = float(np.float64(ac[0]))
        arrived = drive(s, s.power * push, cos(3 * s.position), CONTINUOUS_GOAL)
        return 100.0 * arrived - 0.1 * push**2, arrived

    @staticmethod
    def write_frame(s: Any, frame: np.ndarray) -> None:
        paint(s, frame, CONTINUOUS_GOAL)
