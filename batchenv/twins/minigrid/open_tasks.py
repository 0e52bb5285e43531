"""The tasks whose levels are one room, or have walls that the task places itself."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.twins.minigrid import world
from batchenv.twins.minigrid.base import PARAMS, MiniGridTwin, position_of
from batchenv.twins.minigrid.world import (
    BALL,
    CLOSED,
    EMPTY,
    GREEN_GOAL,
    KEY,
    KIND,
    LARGEST,
    NO_LIMIT,
    OPEN,
    PLAIN_WALL,
    act,
    any_colour,
    enclose,
    everywhere,
    fill,
    is_last_step,
    place,
    place_agent,
    prize,
)
from batchenv.twins.pcg import integers, shuffle

Outcome = tuple[float, bool, bool]


def room_with_goal(s: Any) -> None:
    enclose(s, 0, 0, s.width, s.height)
    s.grid[s.width - 2, s.height - 2] = GREEN_GOAL


def start(s: Any) -> None:
    if s.start_x < 0:
        place_agent(s, everywhere(s), NO_LIMIT)
    else:
        s.x, s.y, s.direction = s.start_x, s.start_y, s.agent_start_dir


class _GivenStart(MiniGridTwin):
    params = {**PARAMS, "start_x": 0, "start_y": 0, "agent_start_dir": 0}

    def params_of(self, core: Any) -> dict[str, Any]:
        return {**super().params_of(core), **self._inner_cell(core, "start", core.agent_start_pos)}


class EmptyTwin(_GivenStart):
    @staticmethod
    def reset(s: Any) -> None:
        room_with_goal(s)
        start(s)


class DistShiftTwin(_GivenStart):
    params = {**_GivenStart.params, "strip2_row": 0}

    @staticmethod
    def reset(s: Any) -> None:
        enclose(s, 0, 0, s.width, s.height)
        s.grid[s.width - 2, 1] = GREEN_GOAL
        for x in range(3, s.width - 3):
            s.grid[x, 1] = s.grid[x, s.strip2_row] = world.LAVA
        start(s)


class DynamicObstaclesTwin(_GivenStart):
    state = {**world.STATE, "balls": (np.int8, (LARGEST, 2))}
    params = {**_GivenStart.params, "n_obstacles": 0}

    def write_task(self, s: np.ndarray, core: Any) -> None:
        core.obstacles = []
        for x, y in s["balls"][: s["n_obstacles"]].tolist():
            core.obstacles.append(core.grid.get(x, y))
            core.obstacles[-1].cur_pos = x, y

    def load_task(self, s: np.ndarray, core: Any) -> None:
        for index, ball in enumerate(core.obstacles):
            s["balls"][index] = ball.cur_pos

    @staticmethod
    def reset(s: Any) -> None:
        room_with_goal(s)
        start(s)
        for ball in range(s.n_obstacles):
            x, y = place(s, BALL + world.BLUE, everywhere(s), 100, 1)
            s.balls[ball, 0], s.balls[ball, 1] = x, y

    @staticmethod
    def step(s: Any, ac: int) -> Outcome:
        front = s.grid[world.ahead(s)]
        for ball in range(s.n_obstacles):
            old_x, old_y = np.int64(s.balls[ball, 0]), np.int64(s.balls[ball, 1])
            x, y = world.find_room(s, (old_x - 1, old_y - 1, 3, 3), 100, 1)  # type: ignore[arg-type]
            if x >= 0:
                s.grid[x, y], s.grid[old_x, old_y] = s.grid[old_x, old_y], EMPTY
                s.balls[ball, 0], s.balls[ball, 1] = x, y
        reward, terminated = act(s, ac)
        if ac == world.FORWARD and front != EMPTY and front & KIND != world.GOAL:
            return -1.0, True, is_last_step(s)
        return reward, terminated, is_last_step(s)


class DoorKeyTwin(MiniGridTwin):
    @staticmethod
    def reset(s: Any) -> None:
        room_with_goal(s)
        wall = integers(s, 2, s.width - 2)
        fill(s, wall, 0, 1, s.height, PLAIN_WALL)
        place_agent(s, (0, 0, wall, s.height), NO_LIMIT)
        s.grid[wall, integers(s, 1, s.height - 2)] = world.LOCKED + world.YELLOW
        place(s, KEY + world.YELLOW, (0, 0, wall, s.height), NO_LIMIT, 1)


class FourRoomsTwin(MiniGridTwin):
    params = {**PARAMS, **dict.fromkeys(["start_x", "start_y", "goal_x", "goal_y"], 0)}

    def params_of(self, core: Any) -> dict[str, Any]:
        return {
            **super().params_of(core),
            **self._inner_cell(core, "start", core._agent_default_pos),
            **self._inner_cell(core, "goal", core._goal_default_pos),
        }

    @staticmethod
    def reset(s: Any) -> None:
        enclose(s, 0, 0, s.width, s.height)
        half = s.width // 2
        fill(s, half, 0, 1, s.height, PLAIN_WALL)
        fill(s, 0, half, s.width, 1, PLAIN_WALL)
        s.grid[half, integers(s, 1, half)] = EMPTY
        s.grid[integers(s, 1, half), half] = EMPTY
        s.grid[integers(s, half + 1, 2 * half), half] = EMPTY
        s.grid[half, integers(s, half + 1, 2 * half)] = EMPTY
        if s.start_x < 0:
            place_agent(s, everywhere(s), NO_LIMIT)
        else:
            s.x, s.y, s.direction = s.start_x, s.start_y, integers(s, 0, 4)
            s.grid[s.x, s.y] = EMPTY
        if s.goal_x < 0:
            place(s, GREEN_GOAL, everywhere(s), NO_LIMIT, 1)
        else:
            s.grid[s.goal_x, s.goal_y] = GREEN_GOAL


class _Obstructed(MiniGridTwin):
    params = {**PARAMS, "obstacle": 0}

    def params_of(self, core: Any) -> dict[str, Any]:
        return {**super().params_of(core), "obstacle": self._obstacle(core)}


class LavaGapTwin(_Obstructed):
    @staticmethod
    def reset(s: Any) -> None:
        room_with_goal(s)
        s.x = s.y = 1
        x, y = integers(s, 2, s.width - 2), integers(s, 1, s.height - 1)
        fill(s, x, 1, 1, s.height - 2, s.obstacle)
        s.grid[x, y] = EMPTY


def next_river(rivers: int, after: int, side: int) -> int:
    """Return the first line beyond ``after`` whose bit is in ``rivers``, or else the far wall."""
    line = after + 1
    while line < side - 1 and not rivers >> line & 1:
        line += 1
    return line


class CrossingTwin(_Obstructed):
    state = {**world.STATE, "order": (np.uint8, LARGEST)}
    params = {**_Obstructed.params, "num_crossings": 0}

    @staticmethod
    def reset(s: Any) -> None:
        room_with_goal(s)
        s.x = s.y = 1
        side = s.width
        lines = (side - 3) // 2  # the possible river positions in each direction
        for river in range(2 * lines):
            s.order[river] = river
        shuffle(s, s.order, 2 * lines)
        count = min(s.num_crossings, 2 * lines)
        downwards = across = down_count = 0  # the first two are bit masks of the rivers' lines
        for index in range(count):
            line = 2 + 2 * (np.int64(s.order[index]) % lines)
            if s.order[index] < lines:
                fill(s, line, 1, 1, side - 2, s.obstacle)
                downwards |= 1 << line
                down_count += 1
            else:
                fill(s, 1, line, side - 2, 1, s.obstacle)
                across |= 1 << line
        # A path to the goal crosses each river once, in some order.
        for index in range(count):
            s.order[index] = index < down_count
        shuffle(s, s.order, count)
        left = top = 0
        for index in range(count):
            right, bottom = next_river(downwards, left, side), next_river(across, top, side)
            if s.order[index]:
                s.grid[right, integers(s, top + 1, bottom)] = EMPTY
                left = right
            else:
                s.grid[integers(s, left + 1, right), bottom] = EMPTY
                top = bottom


_MAX_OBJECTS = LARGEST * LARGEST


class FetchTwin(MiniGridTwin):
    state = {**world.STATE, "target": int, "objects": (np.uint8, _MAX_OBJECTS)}
    params = {**PARAMS, "numObjs": 0}

    def missions(self, core: Any) -> list[str]:
        verbs = ("get a", "go get a", "fetch a", "go fetch a", "you must fetch a")
        things = [f"{colour} {kind}" for kind in ("key", "ball") for colour in world.COLOURS]
        return [f"{verb} {thing}" for verb in verbs for thing in things]

    def write_task(self, s: np.ndarray, core: Any) -> None:
        core.targetType = "ball" if s["target"] & KIND == BALL else "key"
        core.targetColor = world.COLOURS[s["target"] & world.COLOUR]

    def load_task(self, s: np.ndarray, core: Any) -> None:
        s["target"] = {"ball": BALL, "key": KEY}[core.targetType]
        s["target"] += world.COLOURS.index(core.targetColor)

    @staticmethod
    def reset(s: Any) -> None:
        enclose(s, 0, 0, s.width, s.height)
        s.x = s.y = -1
        for index in range(s.numObjs):
            s.objects[index] = (KEY, BALL)[integers(s, 0, 2)] + any_colour(s)
            place(s, np.int64(s.objects[index]), everywhere(s), NO_LIMIT, 1)  # type: ignore[arg-type]
        place_agent(s, everywhere(s), NO_LIMIT)
        s.target = s.objects[integers(s, 0, s.numObjs)]
        thing = 6 * (s.target & KIND == BALL) + (s.target & world.COLOUR)
        s.mission = 12 * integers(s, 0, 5) + thing

    @staticmethod
    def step(s: Any, ac: int) -> Outcome:
        reward, terminated = act(s, ac)
        if s.carrying != EMPTY:
            reward, terminated = prize(s) if s.carrying == s.target else 0.0, True
        return reward, terminated, is_last_step(s)


class GoToDoorTwin(MiniGridTwin):
    state = {**world.STATE, "door_x": int, "door_y": int}

    def missions(self, core: Any) -> list[str]:
        return [f"go to the {colour} door" for colour in world.COLOURS]

    def write_task(self, s: np.ndarray, core: Any) -> None:
        core.target_pos = int(s["door_x"]), int(s["door_y"])
        core.target_color = world.COLOURS[s["grid"][core.target_pos] & world.COLOUR]

    def load_task(self, s: np.ndarray, core: Any) -> None:
        s["door_x"], s["door_y"] = core.target_pos

    @staticmethod
    def reset(s: Any) -> None:
        width, height = integers(s, 5, s.width + 1), integers(s, 5, s.height + 1)
        enclose(s, 0, 0, width, height)
        xs = integers(s, 2, width - 2), integers(s, 2, width - 2), 0, width - 1
        ys = 0, height - 1, integers(s, 2, height - 2), integers(s, 2, height - 2)
        used = doors = 0
        while doors < 4:
            colour = any_colour(s)
            if not used >> colour & 1:
                s.grid[xs[doors], ys[doors]] = CLOSED + colour
                used |= 1 << colour
                doors += 1
        place_agent(s, (0, 0, width, height), NO_LIMIT)
        door = integers(s, 0, 4)
        s.door_x, s.door_y = xs[door], ys[door]
        s.mission = s.grid[s.door_x, s.door_y] & world.COLOUR

    @staticmethod
    def step(s: Any, ac: int) -> Outcome:
        reward, terminated = act(s, ac)
        has_won = ac == world.DONE and abs(s.x - s.door_x) + abs(s.y - s.door_y) == 1
        return prize(s) if has_won else reward, terminated or ac >= world.TOGGLE, is_last_step(s)


class MemoryTwin(MiniGridTwin):
    state = {**world.STATE, "end_x": int, "right_way": int}
    params = {**PARAMS, "random_length": False}

    def write_task(self, s: np.ndarray, core: Any) -> None:
        x, middle, way = int(s["end_x"]), core.height // 2, int(s["right_way"])
        core.success_pos = x, middle + way
        core.failure_pos = x, middle - way

    def load_task(self, s: np.ndarray, core: Any) -> None:
        s["end_x"] = core.success_pos[0]
        s["right_way"] = core.success_pos[1] - core.height // 2

    @staticmethod
    def reset(s: Any) -> None:
        enclose(s, 0, 0, s.width, s.height)
        middle = s.height // 2
        fork = integers(s, 4, s.width - 2) if s.random_length else s.width - 3
        for way in (-1, 1):
            fill(s, 1, middle + 2 * way, 4, 1, PLAIN_WALL)
            fill(s, 4, middle + way, max(fork - 4, 1), 1, PLAIN_WALL)
        fill(s, fork, 0, 1, middle, PLAIN_WALL)
        fill(s, fork, middle + 1, 1, middle, PLAIN_WALL)
        fill(s, fork + 2, 0, 1, s.height, PLAIN_WALL)
        s.x, s.y, s.end_x = integers(s, 1, fork + 1), middle, fork + 1
        cue, upper = (KEY, BALL)[integers(s, 0, 2)], (BALL, KEY)[integers(s, 0, 2)]
        s.grid[1, middle - 1] = cue + world.GREEN
        s.grid[s.end_x, middle - 2] = upper + world.GREEN
        s.grid[s.end_x, middle + 2] = KEY + BALL - upper + world.GREEN
        s.right_way = -1 if cue == upper else 1

    @staticmethod
    def step(s: Any, ac: int) -> Outcome:
        reward, terminated = act(s, world.TOGGLE if ac == world.PICK_UP else ac)
        way = s.y - s.height // 2
        if s.x == s.end_x and abs(way) == abs(s.right_way):
            reward, terminated = 0.0 if way == -s.right_way else prize(s), True
        return reward, terminated, is_last_step(s)


class RedBlueDoorTwin(MiniGridTwin):
    state = {**world.STATE, "red_y": int, "blue_y": int}

    def write_task(self, s: np.ndarray, core: Any) -> None:
        left = core.height // 2
        core.red_door = core.grid.get(left, int(s["red_y"]))
        core.blue_door = core.grid.get(left + core.height - 1, int(s["blue_y"]))

    def load_task(self, s: np.ndarray, core: Any) -> None:
        s["red_y"] = position_of(core.red_door, core)[1]
        s["blue_y"] = position_of(core.blue_door, core)[1]

    @staticmethod
    def reset(s: Any) -> None:
        side = s.height
        enclose(s, 0, 0, s.width, side)
        enclose(s, side // 2, 0, side, side)
        place_agent(s, (side // 2, 0, side, side), NO_LIMIT)
        s.red_y, s.blue_y = integers(s, 1, side - 1), integers(s, 1, side - 1)
        s.grid[side // 2, s.red_y] = CLOSED + world.RED
        s.grid[side // 2 + side - 1, s.blue_y] = CLOSED + world.BLUE

    @staticmethod
    def step(s: Any, ac: int) -> Outcome:
        left = s.height // 2
        red_was_open = s.grid[left, s.red_y] & KIND == OPEN
        blue = left + s.height - 1, s.blue_y
        blue_was_open = s.grid[blue] & KIND == OPEN
        reward, terminated = act(s, ac)
        if s.grid[blue] & KIND == OPEN:
            reward, terminated = prize(s) if red_was_open else 0.0, True
        elif blue_was_open and s.grid[left, s.red_y] & KIND == OPEN:
            reward, terminated = 0.0, True
        return reward, terminated, is_last_step(s)
