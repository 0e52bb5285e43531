"""An agent that solves MiniGrid's tasks by looking at the real env's whole grid."""

from __future__ import annotations

import collections
from typing import Any

LEFT, RIGHT, FORWARD, PICK_UP, DROP, TOGGLE, DONE = range(7)
_MOVES = ((1, 0), (0, 1), (-1, 0), (0, -1))


def choose(game: Any) -> int:
    """The next action in an unwrapped env."""
    cells = [(x, y) for x in range(game.width) for y in range(game.height)]
    things = {cell: thing for cell in cells if (thing := game.grid.get(*cell)) is not None}

    def where(kind: str, **fields: Any) -> set[tuple[int, int]]:
        return {
            cell
            for cell, thing in things.items()
            if thing.type == kind and all(getattr(thing, k) == v for k, v in fields.items())
        }

    locked = where("door", is_locked=True)
    closed = where("door", is_open=False, is_locked=False)
    wishes = [(where("goal"), FORWARD)]
    if hasattr(game, "success_pos"):
        wishes.append(({game.success_pos}, FORWARD))
    elif hasattr(game, "target_pos"):
        wishes.append(({game.target_pos}, DONE))
    elif hasattr(game, "targetType"):
        wishes.append((where(game.targetType, color=game.targetColor), PICK_UP))
    elif locked:
        wishes.append((locked, TOGGLE) if game.carrying else (where("key"), PICK_UP))
    elif hasattr(game, "obj") and game.carrying:
        wishes.append(({cell for cell in cells if cell not in things and cell[0] < 4}, DROP))
    elif hasattr(game, "obj"):
        wishes.append(({tuple(game.obj.cur_pos)}, PICK_UP))
    wishes += [(closed & where("door", color="red"), TOGGLE), (closed, TOGGLE)]
    for targets, action in wishes:
        if targets and (move := _first_move(game, things, targets, action)) is not None:
            return move
    return LEFT


def _first_move(game: Any, things: dict[Any, Any], targets: set[Any], action: int) -> int | None:
    """Of a shortest way to face one of ``targets``, where ``action`` is then taken."""
    start = (*map(int, game.agent_pos), int(game.agent_dir))
    first_moves: dict[tuple[int, ...], int | None] = {start: None}
    queue = collections.deque([start])
    while queue:
        x, y, direction = pose = queue.popleft()
        front = x + _MOVES[direction][0], y + _MOVES[direction][1]
        if front in targets:
            return action if pose == start else first_moves[pose]
        steps = {LEFT: (x, y, (direction + 3) % 4), RIGHT: (x, y, (direction + 1) % 4)}
        if front not in things or getattr(things[front], "is_open", False):
            steps[FORWARD] = (*front, direction)
        for move, after in steps.items():
            if after not in first_moves:
                first_moves[after] = move if pose == start else first_moves[pose]
                queue.append(after)
    return None
