"""The rules that all of MiniGrid's tasks share, for one game's state ``s``."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.twins.pcg import integers

LARGEST = 32  # the maximum side of a grid, or of the view
STATE = {
    "grid": (np.uint8, (LARGEST, LARGEST)),
    **dict.fromkeys(["x", "y", "direction", "carrying", "mission"], int),
}

# A cell is one byte: its kind, plus its colour, plus WANTED on the task's target object.
EMPTY, WALL, OPEN, CLOSED, LOCKED, KEY, BALL, BOX, GOAL, LAVA, FLOOR = range(0, 88, 8)
KIND, COLOUR, WANTED = 0x78, 0x07, 0x80
COLOURS = ("red", "green", "blue", "purple", "yellow", "grey")
RED, GREEN, BLUE, PURPLE, YELLOW, GREY = range(6)
BY_NAME = (BLUE, GREEN, GREY, PURPLE, RED, YELLOW)  # the order used for a random colour
PLAIN_WALL, GREEN_GOAL = WALL + GREY, GOAL + GREEN

LEFT, RIGHT, FORWARD, PICK_UP, DROP, TOGGLE, DONE = range(7)
DX, DY = (1, 0, -1, 0), (0, 1, 0, -1)
NO_LIMIT = 10**7  # the limit on tries where the real env would try for ever

# For each kind, MiniGrid's number for its type and for its state.
_TYPES = np.array([1, 2, 4, 4, 4, 5, 6, 7, 8, 9, 3, *[0] * 5])
_STATES = np.array([0, 0, 0, 1, 2, *[0] * 11])
_CELLS = np.arange(256)
ENCODING = np.stack(
    [_TYPES[(_CELLS & KIND) // 8], _CELLS & COLOUR, _STATES[(_CELLS & KIND) // 8]], axis=1
).astype(np.uint8)
IS_CLEAR = (~np.isin(_CELLS & KIND, (WALL, CLOSED, LOCKED))).astype(np.uint8)


def fill(s: Any, left: int, top: int, width: int, height: int, cell: int) -> None:
    for x in range(left, left + width):
        for y in range(top, top + height):
            s.grid[x, y] = cell


def enclose(s: Any, left: int, top: int, width: int, height: int) -> None:
    for x in range(left, left + width):
        s.grid[x, top] = s.grid[x, top + height - 1] = PLAIN_WALL
    for y in range(top, top + height):
        s.grid[left, y] = s.grid[left + width - 1, y] = PLAIN_WALL


def any_colour(s: Any) -> int:
    return BY_NAME[integers(s, 0, 6)]


def find_room(s: Any, area: tuple[int, int, int, int], tries: int, gap: int) -> tuple[int, int]:
    """Return a random empty cell of ``area`` at least ``gap`` steps from the agent, or -1, -1."""
    left, top = max(area[0], 0), max(area[1], 0)
    for _ in range(tries + 1):
        x = integers(s, left, min(left + area[2], s.width))
        y = integers(s, top, min(top + area[3], s.height))
        if s.grid[x, y] == EMPTY and abs(x - s.x) + abs(y - s.y) >= gap:
            return x, y
    return -1, -1


def place(
    s: Any, cell: int, area: tuple[int, int, int, int], tries: int, gap: int
) -> tuple[int, int]:
    x, y = find_room(s, area, tries, gap)
    if x < 0:
        raise RuntimeError("the level has no room for all that it needs")
    s.grid[x, y] = cell
    return x, y


def place_agent(s: Any, area: tuple[int, int, int, int], tries: int) -> None:
    s.x, s.y = place(s, EMPTY, area, tries, 0)
    s.direction = integers(s, 0, 4)


def everywhere(s: Any) -> tuple[int, int, int, int]:
    return 0, 0, s.width, s.height


def ahead(s: Any) -> tuple[int, int]:
    return s.x + DX[s.direction], s.y + DY[s.direction]


def prize(s: Any) -> float:
    """Return the reward for succeeding in the current step."""
    return 1 - 0.9 * ((s.steps + 1) / s.max_steps)  # type: ignore[no-any-return]


def is_last_step(s: Any) -> bool:
    return s.steps + 1 >= s.max_steps  # type: ignore[no-any-return]


def act(s: Any, ac: int) -> tuple[float, bool]:
    """Apply an action, and return the reward and whether the episode has terminated."""
    x, y = ahead(s)
    cell = np.int64(s.grid[x, y])
    kind = cell & KIND
    if ac == LEFT:
        s.direction = (s.direction + 3) & 3
    elif ac == RIGHT:
        s.direction = (s.direction + 1) & 3
    elif ac == FORWARD:
        if kind in (EMPTY, OPEN, GOAL, LAVA, FLOOR):
            s.x, s.y = x, y
            return prize(s) if kind == GOAL else 0.0, kind in (GOAL, LAVA)
    elif ac == PICK_UP:
        if KEY <= kind <= BOX and not s.carrying:
            s.carrying, s.grid[x, y] = cell, EMPTY
    elif ac == DROP:
        if kind == EMPTY:
            s.carrying, s.grid[x, y] = EMPTY, s.carrying
    elif ac == TOGGLE:
        has_key = s.carrying & ~WANTED == KEY + (cell & COLOUR)
        if kind == CLOSED or (kind == LOCKED and has_key):
            s.grid[x, y] = OPEN + (cell & COLOUR)
        elif kind == OPEN:
            s.grid[x, y] = CLOSED + (cell & COLOUR)
        elif kind == BOX:
            s.grid[x, y] = EMPTY
    return 0.0, False


def seen_at(s: Any, x: int, y: int) -> int:
    is_inside = (x >= 0) & (x < s.width) & (y >= 0) & (y < s.height)
    return s.grid[x & (LARGEST - 1), y & (LARGEST - 1)] if is_inside else PLAIN_WALL  # type: ignore[no-any-return]


def spread(seen: int, clear: int, side: int) -> tuple[int, int]:
    """Propagate visibility through the ``clear`` cells of one line of the view.

    It spreads to the right, then to the left, and into the next line. ``seen`` and ``clear`` are
    bit masks. Return the masks of the visible cells in this line and in the next.
    """
    whole = (1 << side) - 1
    for _ in range(side - 1):
        seen |= (seen & clear) << 1 & whole
    rightwards = seen & clear & (whole >> 1)
    for _ in range(side - 1):
        seen |= (seen & clear) >> 1
    leftwards = seen & clear & ~1
    return seen, rightwards | rightwards << 1 | leftwards | leftwards >> 1


def write_ob(s: Any, ob: Any) -> None:
    ob.mission = s.mission
    write_view(s, ob)


def write_view(s: Any, ob: Any) -> None:
    """Write the agent's view. The agent is in the middle of the bottom line, facing up."""
    ob.direction = s.direction
    side = ob.image.shape[0]
    dx, dy = DX[s.direction], DY[s.direction]
    reached = 1 << side // 2
    for distance in range(side):
        x, y = s.x + dx * distance + dy * (side // 2), s.y + dy * distance - dx * (side // 2)
        seen = -1
        if not s.see_through_walls:
            clear = 0
            for column in range(side):
                clear |= IS_CLEAR[seen_at(s, x - dy * column, y + dx * column)] << column
            seen, reached = spread(reached, clear, side)
        for column in range(side):
            if seen >> column & 1:
                cell = seen_at(s, x - dy * column, y + dx * column)
                for channel in range(3):
                    ob.image[column, side - 1 - distance, channel] = ENCODING[cell, channel]
        if not reached:
            break
    for channel in range(3):
        ob.image[side // 2, side - 1, channel] = ENCODING[s.carrying, channel]
