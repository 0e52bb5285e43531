"""Breakout, with six rows of ten bricks and three balls."""

import math
from typing import Any

import numpy as np

from batchenv.envs.native import draw
from batchenv.envs.native.base import NativeEnv
from batchenv.envs.native.maths import clip, sin_cos, uniform
from batchenv.types import Discrete, TensorType, discrete_scalar

ROWS, COLUMNS, BRICK_WIDTH, BRICK_HEIGHT, BRICKS_TOP = 6, 10, 6, 3, 12
LEFT, RIGHT, CEILING, FLOOR = 2, 62, 6, 64  # the field's edges; positions are of centres
PADDLE_TOP, PADDLE_HALF, PADDLE_SPEED = 59, 6, 2
SLOWEST, FASTEST, SERVE_STEPS, WIDEST_ANGLE = 0.8, 1.7, 20, math.radians(60)
NIGHT, WHITE, TRAIL, PADDLE = (14, 16, 26), (255, 255, 255), (110, 115, 135), (110, 200, 250)
RAINBOW = [
    (230, 70, 80),
    (240, 140, 60),
    (240, 210, 80),
    (90, 200, 110),
    (70, 150, 240),
    (160, 110, 230),
]


def _full_wall() -> np.ndarray:
    image = np.full((64, 64, 3), (80, 90, 120), np.uint8)
    image[CEILING:, LEFT:RIGHT] = NIGHT
    for row, column in np.ndindex(ROWS, COLUMNS):
        x, y = LEFT + column * BRICK_WIDTH, BRICKS_TOP + row * BRICK_HEIGHT
        image[y : y + BRICK_HEIGHT - 1, x : x + BRICK_WIDTH - 1] = RAINBOW[row]
    return image


FULL_WALL = _full_wall()


def launch(s: Any, angle: float) -> None:
    """Send the ball up, ``angle`` to the right of straight."""
    sine, cosine = sin_cos(angle)
    s.dx, s.dy = s.speed * sine, -s.speed * cosine


def serve(s: Any) -> None:
    s.speed, s.wait, s.dx, s.dy = SLOWEST, SERVE_STEPS, 0.0, 0.0
    s.x, s.y = s.paddle, PADDLE_TOP - 1.0


def strike(s: Any, x: float, y: float) -> int:
    """Break the brick at a point, if there is one, and give its worth."""
    row, column = math.floor((y - BRICKS_TOP) / BRICK_HEIGHT), math.floor((x - LEFT) / BRICK_WIDTH)
    if not (0 <= row < ROWS and 0 <= column < COLUMNS) or s.broken[row, column]:
        return 0
    s.broken[row, column] = True
    s.count += 1
    return 3 - row // 2


class Breakout(NativeEnv):
    """Actions stay (0), or move left (1) or right (2). The ball is served by itself.

    Where the ball meets the paddle sets its angle, and each return speeds it up. Bricks earn 1, 2
    or 3 by height. The episode ends with the third lost ball or the last brick, at 120 points.
    """

    ob_space = TensorType(Discrete(256, "uint8"), (64, 64, 3))
    ac_space = discrete_scalar(3)
    state = {
        "broken": (bool, (ROWS, COLUMNS)),
        **dict.fromkeys(["x", "y", "dx", "dy", "speed", "paddle"], float),
        **dict.fromkeys(["balls", "wait", "count"], int),
    }
    max_episode_steps = 10_000
    action_meanings, tps = ("NOOP", "LEFT", "RIGHT"), 30

    @staticmethod
    def reset(s: Any) -> None:
        s.paddle, s.balls = 32.0, 3
        serve(s)

    @staticmethod
    def step(s: Any, ac: int) -> tuple[float, bool]:
        moved = s.paddle + (0, -PADDLE_SPEED, PADDLE_SPEED)[ac]
        s.paddle = clip(moved, LEFT + PADDLE_HALF, RIGHT - PADDLE_HALF)
        if s.wait:
            s.x, s.wait = s.paddle, s.wait - 1
            if s.wait == 0:
                launch(s, uniform(s, -0.7, 0.7))
            return 0.0, False

        # One axis at a time, so that the ball turns back along the one on which it was stopped.
        across = strike(s, s.x + s.dx + math.copysign(0.5, s.dx), s.y)
        if across or not LEFT + 1 <= s.x + s.dx <= RIGHT - 1:
            s.dx = -s.dx
        else:
            s.x += s.dx
        down = strike(s, s.x, s.y + s.dy + math.copysign(0.5, s.dy))
        offset = (s.x - s.paddle) / (PADDLE_HALF + 1)
        if down or s.y + s.dy < CEILING + 1:
            s.dy = -s.dy
        elif s.dy > 0 and PADDLE_TOP - 1 < s.y + s.dy <= PADDLE_TOP + 2 and abs(offset) <= 1:
            s.y, s.speed = PADDLE_TOP - 1.0, min(s.speed + 0.04, FASTEST)
            launch(s, offset * WIDEST_ANGLE + uniform(s, -0.05, 0.05))  # never the same loop twice
        else:
            s.y += s.dy
        if s.y > FLOOR + 1:
            s.balls -= 1
            if s.balls:
                serve(s)
        return float(across + down), s.balls == 0 or s.count == ROWS * COLUMNS

    @staticmethod
    def write_ob(s: Any, ob: np.ndarray) -> None:
        draw.paste(ob, FULL_WALL)
        for row in range(ROWS):
            for column in range(COLUMNS):
                if s.broken[row, column]:
                    x, y = LEFT + column * BRICK_WIDTH, BRICKS_TOP + row * BRICK_HEIGHT
                    draw.box(ob, x, y, BRICK_WIDTH - 1, BRICK_HEIGHT - 1, NIGHT)
        for ball in range(s.balls):
            draw.box(ob, LEFT + 1 + 4 * ball, 2, 2, 2, WHITE)
        draw.box(ob, int(s.paddle) - PADDLE_HALF, PADDLE_TOP, 2 * PADDLE_HALF, 2, PADDLE)
        # The trail shows the ball's direction in a single frame.
        draw.box(ob, int(s.x - 2 * s.dx - 0.5), int(s.y - 2 * s.dy - 0.5), 2, 2, TRAIL)
        draw.box(ob, int(s.x - 0.5), int(s.y - 0.5), 2, 2, WHITE)
