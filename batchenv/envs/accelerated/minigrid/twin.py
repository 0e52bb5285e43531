"""What the twins of MiniGrid's tasks have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.envs.accelerated.compiled import CompiledTwin
from batchenv.envs.accelerated.minigrid import world
from batchenv.envs.accelerated.original import Original
from batchenv.envs.native.slots import Text
from batchenv.errors import UsageError
from batchenv.system.extras import require
from batchenv.types import DictType

PARAMS = {"width": 0, "height": 0, "max_steps": 0, "see_through_walls": False}


class MiniGridTwin(CompiledTwin, changes=()):
    """A subclass lays out its levels in ``reset``. Its parameters are the real env's attributes."""

    state = world.STATE
    params = PARAMS
    write_ob = staticmethod(world.write_ob)

    def missions(self, core: Any) -> list[str]:
        """In the order of their numbers in ``s.mission``."""
        return [core.mission]

    def _ob_space_of(self, original: Original) -> Any:
        real: Any = original.ob_space
        self._missions = self.missions(original.core)
        mission = Text(self._missions)
        mission.space, mission.kind = real["mission"].space, real["mission"].kind
        return DictType({**dict(real.items()), "mission": mission})

    def params_of(self, core: Any) -> dict[str, Any]:
        if max(core.width, core.height, core.agent_view_size) > world.LARGEST:
            raise self._original.refusal(f"its grid and its view may be {world.LARGEST} cells wide")
        return {key: getattr(core, key) for key in self.params if hasattr(core, key)}

    def _inner_cell(self, core: Any, prefix: str, position: Any) -> dict[str, int]:
        """The parameters for a place that an argument may give, with -1 if it does not."""
        x, y = (-1, -1) if position is None else position
        if position is not None and not (0 < x < core.width - 1 and 0 < y < core.height - 1):
            raise self._original.refusal(f"the position {position} is not inside its walls")
        return {f"{prefix}_x": x, f"{prefix}_y": y}

    def _obstacle(self, core: Any) -> int:
        cells = {"Lava": world.LAVA, "Wall": world.PLAIN_WALL}
        kind = core.obstacle_type
        if (
            not getattr(kind, "__module__", "").startswith("minigrid.")
            or kind.__name__ not in cells
        ):
            raise self._original.refusal("its obstacle_type must be Lava or Wall")
        return cells[kind.__name__]

    def check_params(self, params: Any = None, **arrays: Any) -> list[None]:
        raise UsageError(f"{self._original.name} has no parameters; give its arguments to make")

    def set_params(
        self, params: Sequence[Mapping[str, Any] | None] | None = None, **arrays: Any
    ) -> list[None]:
        return self.check_params()

    def _encoded(self, row: int) -> np.ndarray:
        record = self._memory.read(row)
        return world.ENCODING[record["grid"][: record["width"], : record["height"]]]  # type: ignore[no-any-return]

    def pose(self, core: Any, row: int) -> None:
        library = require("minigrid.core.grid", "drawing MiniGrid")
        record = self._memory.read(row)
        core.grid = library.Grid.decode(self._encoded(row))[0]
        core.agent_pos = int(record["x"]), int(record["y"])
        core.agent_dir = int(record["direction"])
        core.carrying = library.WorldObj.decode(*world.ENCODING[record["carrying"]].tolist())
        core.mission = self._missions[record["mission"]]

    def has_state_of(self, core: Any, row: int) -> bool:
        return np.array_equal(core.grid.encode(), self._encoded(row))

    @staticmethod
    def step(s: Any, ac: int) -> tuple[float, bool, bool]:
        reward, terminated = world.act(s, ac)
        return reward, terminated, world.is_last_step(s)
