"""Compiled MiniGrid steps in levels that the real envs generate. Subclasses get this twin."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from batchenv.core.snapshot import same
from batchenv.envs.native.blueprint import Blueprint
from batchenv.twins import pcg
from batchenv.twins.base import Twin
from batchenv.twins.compiled_steps import StepRules
from batchenv.twins.minigrid import things, world
from batchenv.twins.minigrid.base import PARAMS, MiniGridTwin, write_agent
from batchenv.twins.real_envs import NoTwinError, RealEnvs
from batchenv.types import DictType


def _no_reset(s: Any) -> None:
    """Do nothing, since the real env starts every episode."""


def _within_grid(step: Callable[[Any, int], Any]) -> Callable[[Any, int], Any]:
    def checked_step(s: Any, ac: int) -> Any:
        x, y = world.ahead(s)
        if not (0 <= x < s.width and 0 <= y < s.height):
            raise IndexError("the agent faces the edge of the grid, which has no wall there")
        return step(s, ac)

    return checked_step


class LevelRules(StepRules):
    """The rules of an env whose ``step`` is that of ``MiniGridEnv``."""

    pure_methods = MiniGridTwin.pure_methods
    state: ClassVar[dict[str, Any]] = things.STATE
    kept_state: ClassVar[dict[str, Any]] = {key: type(value) for key, value in PARAMS.items()}
    reset = staticmethod(_no_reset)

    def __init__(self, real: RealEnvs) -> None:
        super().__init__(real)
        self._things: dict[int, list[Any]] = {}  # by the id of each row's real env
        self.blueprint = self._blueprint_of(self.state, self.kept_state, self.step)

    def _blueprint_of(self, state: dict[str, Any], kept: dict[str, Any], step: Any) -> Blueprint:
        space: Any = self.real.ob_space
        if not isinstance(space, DictType) or set(space) != {"image", "direction", "mission"}:
            raise self.real.refusal("its observation space is not MiniGrid's own")
        members = {
            "ob_space": DictType({key: space[key] for key in ("direction", "image")}),
            "ac_space": self.real.ac_space,
            "state": state,
            "params": {},
            "info": {},
            "agents": 1,
            "reset": self.reset,
            "step": _within_grid(step),
            "write_ob": world.write_view,
        }
        return Blueprint.of(type(type(self).__name__, (), members)(), kept, Twin.traits)

    @staticmethod
    def step(s: Any, ac: int) -> tuple[float, bool, bool]:
        reward, terminated = things.act(s, ac)
        return reward, terminated, world.is_last_step(s)

    def load(self, s: np.ndarray, core: Any) -> None:
        self._load_settings(s, core)
        self._things[id(core)] = listed = things.list_things(core)
        things.load(s, core, listed)
        s["x"], s["y"] = core.agent_pos
        s["direction"], s["steps"] = core.agent_dir, core.step_count

    def unchanging_leaves(self, core: Any) -> list[Any]:
        return [core.mission]

    def _load_settings(self, s: np.ndarray, core: Any) -> None:
        sample = self.real.core
        if max(core.grid.width, core.grid.height, core.agent_view_size) > world.LARGEST:
            raise NoTwinError(f"its grid and its view may be {world.LARGEST} cells wide")
        if type(core.grid).__module__ != "minigrid.core.grid":
            raise NoTwinError(f"its grid is a {type(core.grid).__name__}")
        if core.actions.__module__ != "minigrid.core.actions" or core.action_space.n > 7:
            raise NoTwinError("it has actions of its own")
        if core.agent_view_size != sample.agent_view_size or core.agent_dir not in range(4):
            raise NoTwinError("its view has changed its size, or its agent has no direction")
        if not isinstance(core.max_steps, int | np.integer) or core.max_steps < 1:
            raise NoTwinError(f"its max_steps is {core.max_steps!r}")
        s["width"], s["height"] = core.grid.width, core.grid.height
        s["max_steps"], s["see_through_walls"] = core.max_steps, core.see_through_walls

    def write(self, s: np.ndarray, core: Any) -> None:
        things.write(s, core, self._things[id(core)])
        write_agent(s, core)


class TaskLevelRules(LevelRules):
    """The rules of an env that inherits ``step`` from the stock task whose twin is ``kind``.

    That ``step`` adds the task's own rules to those of ``MiniGridEnv``.
    """

    def __init__(self, kind: type[MiniGridTwin], real: RealEnvs) -> None:
        self.real = real
        self._task = kind(real)
        kept = {key: type(value) for key, value in kind.params.items()} | pcg.FIELDS
        self.blueprint = self._blueprint_of(kind.state, kept, kind.step)

    def load(self, s: np.ndarray, core: Any) -> None:
        for each in filter(None, (*core.grid.grid, core.carrying)):
            things.cell_of(each)  # this rejects an object that is not MiniGrid's own
        try:
            for key, value in self._task.params_of(core).items():
                s[key] = value
            self._load_settings(s, core)
            self._task.load_level(s, core)
            for key, value in pcg.fields_of(core.np_random.bit_generator.state).items():
                s[key] = value
            # The record is designed for the stock levels. To check that it has lost nothing, write
            # it back into a copy of the env and compare.
            written = object.__new__(type(core))
            vars(written).update(vars(core))
            self._task.write_task(s, written)
        except (AttributeError, KeyError, ValueError, StopIteration, AssertionError) as error:
            raise NoTwinError(
                f"its level differs from the levels of its base class ({error})"
            ) from error
        for name, value in vars(written).items():
            if value is not vars(core).get(name) and not same(value, vars(core).get(name)):
                raise NoTwinError(f"its {name} differs from that of its base class's levels")

    def write(self, s: np.ndarray, core: Any) -> None:
        self._task.write_level(s, core)
        core.np_random.bit_generator.state = pcg.present_state(s)
