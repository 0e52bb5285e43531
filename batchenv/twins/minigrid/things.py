"""Tracks each movable object of a level, so that the real env gets its own objects back.

A *thing* is a key, a ball, a box, or whatever a box holds. Things are numbered from 1, in row-major
order of the grid. Walls, doors and the like never move, and need no number.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from batchenv.system.extras import require
from batchenv.twins.minigrid import world
from batchenv.twins.minigrid.world import BOX, EMPTY, KEY, KIND, LARGEST, TOGGLE, ahead
from batchenv.twins.real_envs import NoTwinError

MAX_THINGS = 255
NOWHERE = -2  # the place of a thing whose real object has no `cur_pos`
STATE = {
    **world.STATE,
    "things": (np.uint8, (LARGEST, LARGEST)),
    "held": int,
    # For each thing: its cell value, the thing inside it, and its last position (-1 while held).
    "thing_cells": (np.uint8, MAX_THINGS + 1),
    "contents": (np.uint8, MAX_THINGS + 1),
    "places": (np.int8, (MAX_THINGS + 1, 2)),
}
_KINDS = {
    **{"Wall": world.WALL, "Floor": world.FLOOR, "Goal": world.GOAL, "Lava": world.LAVA},
    **{"Door": world.CLOSED, "Key": KEY, "Ball": world.BALL, "Box": BOX},
}
_USUAL_ATTRIBUTES = frozenset({"type", "color", "contains", "init_pos", "cur_pos"})


def act(s: Any, ac: int) -> tuple[float, bool]:
    """Apply ``world.act``, and update the positions of the things."""
    x, y = ahead(s)
    carried, faces_box = s.carrying, s.grid[x, y] & KIND == BOX
    result = world.act(s, ac)
    if s.carrying != carried and carried == EMPTY:
        s.held, s.things[x, y] = s.things[x, y], 0
        s.places[s.held, 0] = s.places[s.held, 1] = -1
    elif s.carrying != carried:
        s.places[s.held, 0], s.places[s.held, 1] = x, y
        s.things[x, y], s.held = s.held, 0
    elif ac == TOGGLE and faces_box:
        s.things[x, y] = s.contents[s.things[x, y]]
        s.grid[x, y] = s.thing_cells[s.things[x, y]]
    return result


def number_things(s: Any) -> None:
    """Number the things of a level that compiled code generated, as ``list_things`` would."""
    count = 0
    for y in range(s.height):
        for x in range(s.width):
            if KEY <= s.grid[x, y] & KIND <= BOX:
                count += 1
                s.things[x, y], s.thing_cells[count] = count, s.grid[x, y]
                s.places[count, 0], s.places[count, 1] = x, y


@functools.cache
def _kinds_by_class() -> dict[type, int]:
    objects = require("minigrid.core.world_object", "MiniGrid")
    return {getattr(objects, name): kind for name, kind in _KINDS.items()}


def cell_of(thing: Any) -> int:
    """Return the twin's cell for a stock MiniGrid object. Raise ``NoTwinError`` for any other."""
    kind = _kinds_by_class().get(type(thing))
    own = vars(thing)
    if (
        kind is None
        or thing.color not in world.COLOURS
        or thing.type != type(thing).__name__.lower()
    ):
        raise NoTwinError(f"its level has a {type(thing).__name__} that is not MiniGrid's own")
    if not own.keys() <= _USUAL_ATTRIBUTES and any(map(callable, own.values())):
        raise NoTwinError(f"a method of a {type(thing).__name__} has been replaced")
    if kind == world.CLOSED:
        if thing.is_open and thing.is_locked:
            raise NoTwinError("its level has a door that is both open and locked")
        kind = world.OPEN if thing.is_open else world.LOCKED if thing.is_locked else kind
    return kind + world.COLOURS.index(thing.color)


def list_things(core: Any) -> list[Any]:
    """Return the real object of each thing, after a ``None`` for the number 0."""
    loose = [x for x in (*core.grid.grid, core.carrying) if x is not None and x.can_pickup()]
    for thing in loose:  # the list grows, so that nested boxes are opened too
        if thing.type == "box" and thing.contains is not None:
            loose.append(thing.contains)
        if len(loose) > MAX_THINGS:
            raise NoTwinError(f"its level has more than {MAX_THINGS} objects that can be moved")
    if len(set(map(id, loose))) < len(loose):
        raise NoTwinError("its level has one object in two places")
    return [None, *loose]


def load(s: np.ndarray, core: Any, things: list[Any]) -> None:
    """Fill in the grid and the things."""
    numbers = {id(thing): number for number, thing in enumerate(things)}
    width, height = core.grid.width, core.grid.height
    cells = [EMPTY if each is None else cell_of(each) for each in core.grid.grid]
    s["grid"][:width, :height] = np.reshape(cells, (height, width)).T
    owners = [numbers.get(id(each), 0) for each in core.grid.grid]
    s["things"][:width, :height] = np.reshape(owners, (height, width)).T
    doors = [id(each) for each in core.grid.grid if each is not None and each.type == "door"]
    if len(set(doors)) < len(doors):
        raise NoTwinError("its level has one door in two places")
    for number, thing in enumerate(things[1:], 1):
        s["thing_cells"][number] = cell_of(thing)
        s["contents"][number] = numbers[id(thing.contains)] if thing.type == "box" else 0
        s["places"][number] = NOWHERE if thing.cur_pos is None else thing.cur_pos
    s["held"] = numbers[id(core.carrying)]
    s["carrying"] = s["thing_cells"][s["held"]]


def write(s: np.ndarray, core: Any, things: list[Any]) -> None:
    """Put the real objects where the twin has them."""
    width, height = core.grid.width, core.grid.height
    real_cells, movable = core.grid.grid, set(map(id, things[1:]))
    real_cells[:] = [None if id(each) in movable else each for each in real_cells]
    owners = s["things"][:width, :height].T.ravel()
    for index in owners.nonzero()[0].tolist():
        real_cells[index] = things[owners[index]]
    kinds = s["grid"][:width, :height].T.ravel() & KIND
    for index in ((kinds >= world.OPEN) & (kinds <= world.LOCKED)).nonzero()[0].tolist():
        real_cells[index].is_open = bool(kinds[index] == world.OPEN)
        real_cells[index].is_locked = bool(kinds[index] == world.LOCKED)
    for thing, place in zip(things[1:], s["places"][1:].tolist(), strict=False):
        if place[0] != NOWHERE and (thing.cur_pos is None or list(thing.cur_pos) != place):
            thing.cur_pos = np.array(place)
    core.carrying = things[s["held"]]
