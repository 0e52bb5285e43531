"""The tasks whose levels are rooms joined by doors, in a grid or in a chain."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.twins.minigrid import world
from batchenv.twins.minigrid.base import PARAMS, MiniGridTwin, position_of
from batchenv.twins.minigrid.world import (
    BY_NAME,
    CLOSED,
    DX,
    DY,
    EMPTY,
    KEY,
    KIND,
    LARGEST,
    LOCKED,
    NO_LIMIT,
    WANTED,
    act,
    any_colour,
    enclose,
    is_last_step,
    place,
    place_agent,
    prize,
)
from batchenv.twins.pcg import integers

Outcome = tuple[float, bool, bool]
EAST, SOUTH, WEST, NORTH = range(4)
_TRIES, _TRIES_TO_CONNECT = 1000, 5000
_MAX_COLUMNS, _MAX_ROWS = 3, LARGEST // 2


def area_of(s: Any, column: int, row: int) -> tuple[int, int, int, int]:
    return column * (s.room_size - 1), row * (s.room_size - 1), s.room_size, s.room_size


def lay_out_rooms(s: Any) -> None:
    """Build the rooms, and choose random door positions in their east and south walls."""
    for row in range(s.num_rows):
        for column in range(s.num_cols):
            left, top, side, _ = area_of(s, column, row)
            enclose(s, left, top, side, side)
            if column < s.num_cols - 1:
                s.doorways[column, row, EAST] = integers(s, top + 1, top + side - 1)
            if row < s.num_rows - 1:
                s.doorways[column, row, SOUTH] = integers(s, left + 1, left + side - 1)
    # Objects are placed away from this position, although the agent is moved afterwards.
    left, top, side, _ = area_of(s, s.num_cols // 2, s.num_rows // 2)
    s.x, s.y = left + side // 2, top + side // 2


def doorway(s: Any, column: int, row: int, way: int) -> tuple[int, int]:
    """Return the position of the door between a room and its neighbour."""
    if way >= WEST:
        column, row, way = column + DX[way], row + DY[way], way - WEST
    left, top, side, _ = area_of(s, column, row)
    along = int(np.int64(s.doorways[column, row, way]))
    return (left + side - 1, along) if way == EAST else (along, top + side - 1)


def has_neighbour(s: Any, column: int, row: int, way: int) -> bool:
    return 0 <= column + DX[way] < s.num_cols and 0 <= row + DY[way] < s.num_rows  # type: ignore[no-any-return]


def is_joined(s: Any, column: int, row: int, way: int) -> bool:
    return s.grid[doorway(s, column, row, way)] != world.PLAIN_WALL  # type: ignore[no-any-return]


def lock(s: Any, column: int, row: int, way: int) -> int:
    """Add a locked door, and return its colour."""
    colour = any_colour(s)
    s.grid[doorway(s, column, row, way)] = LOCKED + colour
    return colour


def add_object(s: Any, column: int, row: int, cell: int) -> None:
    place(s, cell, area_of(s, column, row), _TRIES, 2)


def add_target(s: Any, column: int, row: int, kind: int) -> None:
    s.mission = any_colour(s)
    add_object(s, column, row, WANTED + kind + s.mission)


def start_in(s: Any, column: int, row: int) -> None:
    """Place the agent in a room, so that it does not face an object or a door."""
    for _ in range(NO_LIMIT):
        place_agent(s, area_of(s, column, row), _TRIES)
        if s.grid[world.ahead(s)] <= world.PLAIN_WALL:
            return
    raise RuntimeError("the level has no room for the agent")


def are_all_joined(s: Any) -> bool:
    reached, before = 1, 0  # a bit for each room
    while reached != before:
        before = reached
        for room in range(s.num_cols * s.num_rows):
            row, column = divmod(room, s.num_cols)
            for way in range(4 if reached >> room & 1 else 0):
                if has_neighbour(s, column, row, way) and is_joined(s, column, row, way):
                    reached |= 1 << (room + DX[way] + DY[way] * s.num_cols)
    return reached == (1 << s.num_cols * s.num_rows) - 1  # type: ignore[no-any-return]


def join_all(s: Any, locked_room: tuple[int, int]) -> None:
    """Add random doors until every room can be reached, but none to the locked room."""
    is_done = are_all_joined(s)
    for _ in range(_TRIES_TO_CONNECT + 1):
        if is_done:
            return
        column, row, way = integers(s, 0, s.num_cols), integers(s, 0, s.num_rows), integers(s, 0, 4)
        if not has_neighbour(s, column, row, way) or is_joined(s, column, row, way):
            continue
        if (column, row) != locked_room and (column + DX[way], row + DY[way]) != locked_room:
            s.grid[doorway(s, column, row, way)] = CLOSED + any_colour(s)
            is_done = are_all_joined(s)
    raise RuntimeError("the level's rooms cannot be joined")


def fetch_target(s: Any, ac: int) -> Outcome:
    reward, terminated = act(s, ac)
    has_won = ac == world.PICK_UP and s.carrying >= WANTED
    return prize(s) if has_won else reward, terminated or has_won, is_last_step(s)


class _RoomGrid(MiniGridTwin):
    state = {**world.STATE, "doorways": (np.uint8, (_MAX_COLUMNS, _MAX_ROWS, 2))}
    params = {**PARAMS, "room_size": 0, "num_rows": 0, "num_cols": 0}


class UnlockTwin(_RoomGrid):
    def write_task(self, s: np.ndarray, core: Any) -> None:
        core.door = core.grid.get(core.room_size - 1, int(s["doorways"][0, 0, EAST]))

    def load_task(self, s: np.ndarray, core: Any) -> None:
        s["doorways"][0, 0, EAST] = position_of(core.door, core)[1]

    @staticmethod
    def reset(s: Any) -> None:
        lay_out_rooms(s)
        add_object(s, 0, 0, KEY + lock(s, 0, 0, EAST))
        start_in(s, 0, 0)

    @staticmethod
    def step(s: Any, ac: int) -> Outcome:
        reward, terminated = act(s, ac)
        has_won = ac == world.TOGGLE and s.grid[doorway(s, 0, 0, EAST)] & KIND == world.OPEN
        return prize(s) if has_won else reward, terminated or has_won, is_last_step(s)


class _PickUp(_RoomGrid):
    """The task is to pick up one object, which is the real env's ``obj``."""

    step = staticmethod(fetch_target)

    def write_task(self, s: np.ndarray, core: Any) -> None:
        places = np.argwhere(s["grid"] >= WANTED).tolist()
        if places or s["carrying"] >= WANTED:
            core.obj = core.grid.get(*places[0]) if places else core.carrying

    def load_task(self, s: np.ndarray, core: Any) -> None:
        if core.carrying is core.obj:
            s["carrying"] += WANTED
        elif any(each is core.obj for each in core.grid.grid):  # a box vanishes when it is opened
            s["grid"][position_of(core.obj, core)] += WANTED


class UnlockPickupTwin(_PickUp):
    def missions(self, core: Any) -> list[str]:
        return [f"pick up the {colour} box" for colour in world.COLOURS]

    @staticmethod
    def reset(s: Any) -> None:
        lay_out_rooms(s)
        add_target(s, 1, 0, world.BOX)
        add_object(s, 0, 0, KEY + lock(s, 0, 0, EAST))
        start_in(s, 0, 0)


class KeyCorridorTwin(_PickUp):
    params = {**_RoomGrid.params, "target_kind": 0}

    def missions(self, core: Any) -> list[str]:
        return [f"pick up the {colour} {core.obj_type}" for colour in world.COLOURS]

    def params_of(self, core: Any) -> dict[str, Any]:
        kinds = {"key": KEY, "ball": world.BALL, "box": world.BOX}
        return {**super().params_of(core), "target_kind": kinds[core.obj_type]}

    @staticmethod
    def reset(s: Any) -> None:
        lay_out_rooms(s)
        world.fill(s, s.room_size, 1, s.room_size - 2, s.height - 2, EMPTY)  # the corridor
        row = integers(s, 0, s.num_rows)
        colour = lock(s, 2, row, WEST)
        add_target(s, 2, row, s.target_kind)
        add_object(s, 0, integers(s, 0, s.num_rows), KEY + colour)
        start_in(s, 1, s.num_rows // 2)
        join_all(s, (2, row))


# The fields of each room in a chain.
LEFT, TOP, WIDTH, HEIGHT, DOOR_X, DOOR_Y = range(6)
_LONGEST_CHAIN = 64


def try_room(s: Any, index: int, entry: int, x: int, y: int) -> bool:
    """Add a room whose wall ``entry`` has a door at ``x``, ``y``, unless it would not fit."""
    width, height = integers(s, 4, s.maxRoomSize + 1), integers(s, 4, s.maxRoomSize + 1)
    left, top = x, y
    if index and entry in (EAST, WEST):
        left, top = x - width + 1 if entry == EAST else x, integers(s, y - height + 2, y)
    elif index:
        left, top = integers(s, x - width + 2, x), y - height + 1 if entry == SOUTH else y
    if left < 0 or top < 0 or left + width > s.width or top + height >= s.height:
        return False
    for other in range(index - 1):
        room = s.rooms[other]
        overlaps_across = left + width >= room[LEFT] and room[LEFT] + room[WIDTH] > left
        if overlaps_across and top + height >= room[TOP] and room[TOP] + room[HEIGHT] > top:
            return False
    for field, value in enumerate((left, top, width, height, x, y)):
        s.rooms[index, field] = value
    return True


def try_chain(s: Any, count: int) -> bool:
    """Try to place a chain of ``count`` rooms, and return True on success.

    Each room gets eight tries. It may adjoin any wall of the previous room except that room's
    entry.
    """
    entry = WEST
    if not try_room(s, 0, entry, integers(s, 0, s.width - 2), integers(s, 0, s.width - 2)):
        return False
    for index in range(1, count):
        left, top, width, height = area_in_chain(s, index - 1)
        is_placed = False
        for _ in range(8):
            wall = integers(s, 0, 3)
            wall += wall >= entry
            if wall in (EAST, WEST):
                x, y = left + (width - 1) * (wall == EAST), top + integers(s, 1, height - 1)
            else:
                x, y = left + integers(s, 1, width - 1), top + (height - 1) * (wall == SOUTH)
            if try_room(s, index, (wall + 2) % 4, x, y):
                entry, is_placed = (wall + 2) % 4, True
                break
        if not is_placed:
            return False
    return True


def area_in_chain(s: Any, index: int) -> tuple[int, int, int, int]:
    room = s.rooms[index]
    return room[LEFT], room[TOP], room[WIDTH], room[HEIGHT]


class MultiRoomTwin(MiniGridTwin):
    state = {**world.STATE, "rooms": (int, (_LONGEST_CHAIN, 6))}
    params = {**PARAMS, "minNumRooms": 0, "maxNumRooms": 0, "maxRoomSize": 0}

    @staticmethod
    def reset(s: Any) -> None:
        count = integers(s, s.minNumRooms, s.maxNumRooms + 1)
        tries = 0
        while not try_chain(s, count):
            tries += 1
            if tries > NO_LIMIT:
                raise RuntimeError("the level has no room for so many rooms")
        last_colour = len(BY_NAME)
        for index in range(count):
            left, top, width, height = area_in_chain(s, index)
            enclose(s, left, top, width, height)
            if index:  # the door's colour must differ from the previous door's
                colour = integers(s, 0, len(BY_NAME) - (index > 1))
                last_colour = colour + (colour >= last_colour)
                s.grid[s.rooms[index, DOOR_X], s.rooms[index, DOOR_Y]] = (
                    CLOSED + BY_NAME[last_colour]
                )
        place_agent(s, area_in_chain(s, 0), NO_LIMIT)
        place(s, world.GREEN_GOAL, area_in_chain(s, count - 1), NO_LIMIT, 1)
