"""Snake, on a board of 15 by 15 cells."""

from typing import Any

import numpy as np

from batchenv.envs.native import draw
from batchenv.envs.native.base import NativeEnv
from batchenv.envs.native.maths import integer
from batchenv.types import Discrete, TensorType, discrete_scalar

SIDE, CELL, WALL = 15, 4, 2
STRAIGHT, UP, RIGHT, DOWN, LEFT = range(5)
DX, DY = (0, 0, 1, 0, -1), (0, -1, 0, 1, 0)
BODY, HEAD, APPLE, LEAF = (70, 190, 90), (190, 250, 140), (240, 70, 70), (250, 210, 90)


def _board() -> np.ndarray:
    image = np.full((64, 64, 3), (80, 90, 120), np.uint8)
    squares = np.indices((SIDE, SIDE)).sum(0).repeat(CELL, 0).repeat(CELL, 1) % 2
    image[WALL:-WALL, WALL:-WALL] = np.where(squares[..., None], (24, 28, 38), (18, 21, 30))
    return image


BOARD = _board()


def place_apple(s: Any) -> None:
    """On a free cell, each as likely as any other."""
    skip = integer(s, SIDE * SIDE - s.length)
    for y in range(SIDE):
        for x in range(SIDE):
            if s.trail[y, x] == 0:
                if skip == 0:
                    s.apple_x, s.apple_y = x, y
                    return
                skip -= 1


class Snake(NativeEnv):
    """Actions go straight on (0), or turn up (1), right (2), down (3) or left (4).

    An apple earns 1 and adds a cell. The episode ends at a wall, on a bite, or with a full board.
    """

    ob_space = TensorType(Discrete(256, "uint8"), (64, 64, 3))
    ac_space = discrete_scalar(5)
    state = {
        "trail": (np.uint8, (SIDE, SIDE)),  # in each cell of the snake, the way to its head
        **dict.fromkeys(["x", "y", "tail_x", "tail_y", "apple_x", "apple_y", "length"], int),
    }
    max_episode_steps = 10_000
    action_meanings, tps = ("NOOP", "UP", "RIGHT", "DOWN", "LEFT"), 8

    @staticmethod
    def reset(s: Any) -> None:
        s.tail_x, s.x, s.length = 2, 4, 3
        s.tail_y = s.y = SIDE // 2
        for x in range(s.tail_x, s.x + 1):
            s.trail[s.y, x] = RIGHT
        place_apple(s)

    @staticmethod
    def step(s: Any, ac: int) -> tuple[float, bool]:
        heading = int(s.trail[s.y, s.x])
        if ac != STRAIGHT and ac % 2 != heading % 2:  # turning back on itself is ignored
            heading = ac
        x, y = s.x + DX[heading], s.y + DY[heading]
        if not (0 <= x < SIDE and 0 <= y < SIDE):
            return 0.0, True
        if s.trail[y, x] and (x != s.tail_x or y != s.tail_y):  # the tail moves out of the way
            return 0.0, True
        s.trail[s.y, s.x] = heading
        eats = x == s.apple_x and y == s.apple_y
        if not eats:
            way = s.trail[s.tail_y, s.tail_x]
            s.trail[s.tail_y, s.tail_x] = 0
            s.tail_x, s.tail_y = s.tail_x + DX[way], s.tail_y + DY[way]
        s.x, s.y, s.trail[y, x] = x, y, heading
        if eats:
            s.length += 1
            place_apple(s)
        return 1.0 * eats, s.length == SIDE * SIDE

    @staticmethod
    def write_ob(s: Any, ob: np.ndarray) -> None:
        draw.paste(ob, BOARD)
        left, top = WALL + CELL * s.apple_x, WALL + CELL * s.apple_y
        draw.box(ob, left, top, 3, 3, APPLE)
        draw.box(ob, left + 1, top, 1, 1, LEAF)
        # Cells are drawn a pixel short and joined along the snake, so that its coils can be read.
        x, y = s.tail_x, s.tail_y
        for _ in range(s.length - 1):
            dx, dy = DX[s.trail[y, x]], DY[s.trail[y, x]]
            left, top = WALL + CELL * x + min(dx, 0), WALL + CELL * y + min(dy, 0)
            draw.box(ob, left, top, 3 + abs(dx), 3 + abs(dy), BODY)
            x, y = x + dx, y + dy
        draw.box(ob, WALL + CELL * s.x, WALL + CELL * s.y, 3, 3, HEAD)
