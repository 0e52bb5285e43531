"""The base class of the twins of MiniGrid's tasks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from batchenv.envs.native.slots import Text
from batchenv.system.extras import require
from batchenv.twins.compiled import CompiledTask
from batchenv.twins.minigrid import world
from batchenv.twins.real_envs import RealEnvs
from batchenv.types import DictType

PARAMS = {"width": 0, "height": 0, "max_steps": 0, "see_through_walls": False}
# The twin's cell for each of MiniGrid's encodings. If cells share an encoding, the first is used.
_CELLS = {tuple(code): cell for cell, code in reversed(list(enumerate(world.ENCODING.tolist())))}
# The real envs set these attributes while generating a level, and their steps do not read them.
_OF_THE_LEVEL = ("room_grid", "rooms", "gap_pos")
_OF_A_TASK = (
    *("obstacles", "targetType", "targetColor", "target_pos", "target_color"),
    *("success_pos", "failure_pos", "red_door", "blue_door", "door", "obj", "goal_pos"),
)


class MiniGridTwin(CompiledTask):
    """A subclass generates its levels in ``reset``. Its parameters are real env attributes."""

    state: ClassVar[dict[str, Any]] = world.STATE
    params = PARAMS
    state_names = (
        *("grid", "agent_pos", "agent_dir", "carrying", "step_count", "mission"),
        *_OF_A_TASK,
        *_OF_THE_LEVEL,
    )
    pure_methods = ("hash", "gen_obs", "get_frame", "pprint_grid", "in_view", "agent_sees")
    replays_opening = True
    write_ob = staticmethod(world.write_ob)

    def __init__(self, real: RealEnvs) -> None:
        super().__init__(real)
        self._missions = self.missions(real.core)
        mission = Text(self._missions)
        mission.space, mission.kind = self.ob_space["mission"].space, self.ob_space["mission"].kind
        self.ob_space = DictType({**dict(self.ob_space.items()), "mission": mission})

    def missions(self, core: Any) -> list[str]:
        """Return the missions, in the order of their numbers in ``s.mission``."""
        return [core.mission]

    def params_of(self, core: Any) -> dict[str, Any]:
        if max(core.width, core.height, core.agent_view_size) > world.LARGEST:
            raise self.real.refusal(f"its grid and its view may be {world.LARGEST} cells wide")
        return {key: getattr(core, key) for key in self.params if hasattr(core, key)}

    def _inner_cell(self, core: Any, prefix: str, position: Any) -> dict[str, int]:
        """Return the x and y parameters for an optional position argument, with -1 for ``None``."""
        x, y = (-1, -1) if position is None else position
        if position is not None and not (0 < x < core.width - 1 and 0 < y < core.height - 1):
            raise self.real.refusal(f"the position {position} is not inside its walls")
        return {f"{prefix}_x": x, f"{prefix}_y": y}

    def _obstacle(self, core: Any) -> int:
        cells = {"Lava": world.LAVA, "Wall": world.PLAIN_WALL}
        kind = core.obstacle_type
        if (
            not getattr(kind, "__module__", "").startswith("minigrid.")
            or kind.__name__ not in cells
        ):
            raise self.real.refusal("its obstacle_type must be Lava or Wall")
        return cells[kind.__name__]

    def write(self, s: np.ndarray, core: Any) -> None:
        self.write_level(s, core)
        core.mission = self._missions[s["mission"]]

    def load(self, s: np.ndarray, core: Any, info: Mapping[str, Any]) -> None:
        self.load_level(s, core)
        s["mission"] = self._missions.index(core.mission)

    def write_level(self, s: np.ndarray, core: Any) -> None:
        cells = s["grid"][: s["width"], : s["height"]]
        changed = np.argwhere((core.grid.encode() != world.ENCODING[cells]).any(axis=2)).tolist()
        # Reuse the real env's own objects, since its other attributes refer to them.
        loose = [core.carrying, *(core.grid.get(x, y) for x, y in changed)]
        for x, y in changed:
            core.grid.set(x, y, _object_for(int(cells[x, y]), loose, (x, y)))
        core.carrying = _object_for(int(s["carrying"]), loose, (-1, -1))
        write_agent(s, core)
        self.write_task(s, core)

    def load_level(self, s: np.ndarray, core: Any) -> None:
        if any(each is not None and each.contains for each in (*core.grid.grid, core.carrying)):
            raise ValueError("a twin supports only empty boxes")
        for x, column in enumerate(core.grid.encode().tolist()):
            s["grid"][x, : len(column)] = [_CELLS[tuple(code)] for code in column]
        s["carrying"] = world.EMPTY if core.carrying is None else _CELLS[core.carrying.encode()]
        s["x"], s["y"] = core.agent_pos
        s["direction"] = core.agent_dir
        s["steps"] = core.step_count
        self.load_task(s, core)

    def write_task(self, s: np.ndarray, core: Any) -> None:
        """Set the attributes that the real task's own ``step`` reads."""

    def load_task(self, s: np.ndarray, core: Any) -> None:
        """Fill in the fields that the twin's own ``step`` reads."""

    def forget_level(self, core: Any) -> None:
        for name in _OF_THE_LEVEL:
            vars(core).pop(name, None)

    def has_state_of(self, s: np.ndarray, core: Any) -> bool:
        cells = s["grid"][: s["width"], : s["height"]]
        return np.array_equal(core.grid.encode(), world.ENCODING[cells])

    @staticmethod
    def step(s: Any, ac: int) -> tuple[float, bool, bool]:
        reward, terminated = world.act(s, ac)
        return reward, terminated, world.is_last_step(s)


def write_agent(s: np.ndarray, core: Any) -> None:
    if tuple(core.agent_pos) != (s["x"], s["y"]):
        core.agent_pos = np.int64(s["x"]), np.int64(s["y"])
    core.agent_dir = int(s["direction"])
    core.step_count = int(s["steps"])


def position_of(thing: Any, core: Any) -> tuple[int, int]:
    """Return where one of a real env's objects is in its grid."""
    index = next(index for index, each in enumerate(core.grid.grid) if each is thing)
    return index % core.grid.width, index // core.grid.width


def _object_for(cell: int, loose: list[Any], position: tuple[int, int]) -> Any:
    """Return MiniGrid's object for a cell, taking a matching one from ``loose`` if possible."""
    code = world.ENCODING[cell].tolist()
    new = require("minigrid.core.world_object", "MiniGrid").WorldObj.decode(*code)
    if new is None:
        return None
    alike = [each for each in loose if each is not None and list(each.encode()[:2]) == code[:2]]
    thing = alike[0] if alike else new
    if alike:
        loose[:] = [each for each in loose if each is not thing]
    if new.type == "door":
        thing.is_open, thing.is_locked = new.is_open, new.is_locked
    else:
        thing.cur_pos = np.array(position)
    return thing
