"""The twins whose rules are compiled: classic control, toy text and MiniGrid."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from batchenv.core.buffers import Buffers, any_of
from batchenv.core.info import InfoColumns
from batchenv.core.per_row import per_row
from batchenv.core.reset import ResetRequest
from batchenv.core.saved import Columns, Restore
from batchenv.core.step_options import StepOptions
from batchenv.envs.native.blueprint import Blueprint
from batchenv.envs.native.editor import Editor
from batchenv.envs.native.memory import EVERY_GAME, Memory
from batchenv.envs.native.rows import CompiledRows
from batchenv.interop.gym_rows import GymRows
from batchenv.twins import pcg
from batchenv.twins.base import Twin
from batchenv.twins.real_envs import RealEnvs

# Fields that version 1 of the checkpoint format lacks. Zero says that their value is unknown.
_LATER_FIELDS = (*pcg.OPENING, "torque_is_wide", "cards", "more_cards", "dealer_cards")


class CompiledTask:
    """The rules of one env, written as for a ``NativeEnv``, with random numbers from ``pcg``.

    ``s`` is always the state record of one row. ``write`` and ``load`` convert between that record
    and a real env.
    """

    state: ClassVar[dict[str, Any]]
    params: ClassVar[dict[str, Any]] = {}
    info: ClassVar[dict[str, Any]] = {}
    agents = 1
    kept_state: ClassVar[dict[str, Any]] = pcg.FIELDS  # the fields that a reset does not clear
    state_names: ClassVar[tuple[str, ...]]  # as in `Twin`
    pure_methods: ClassVar[tuple[str, ...]] = ()
    has_own_params: ClassVar[bool] = False  # whether `set_params` may change the parameters
    # True if every argument becomes a parameter, so that rows can have different arguments.
    varies_by_row: ClassVar[bool] = True
    # If true, the record keeps the RNG's state from the start of the episode, and a real env
    # regenerates the level from that.
    replays_opening: ClassVar[bool] = False
    # `finish_resets(memory, games)` does the part of a reset that compiled code cannot.
    finish_resets: Callable[[Memory, np.ndarray], None] | None = None

    def __init__(self, real: RealEnvs) -> None:
        self.real = real
        self.ob_space: Any = real.ob_space
        self.ac_space = real.ac_space

    @classmethod
    def for_real_envs(cls, real: RealEnvs) -> Callable[..., Twin]:
        """Return a factory for twins of ``real``, or raise ``NoTwinError``."""
        return lambda real, seeds, **options: CompiledTwin(cls(real), seeds, **options)

    def params_of(self, core: Any) -> dict[str, Any]:
        """Return the parameters that correspond to a real env's arguments."""
        return {}

    def write(self, s: np.ndarray, core: Any) -> None:
        """Put a real env in the state ``s``. Any change to ``s`` is kept."""
        raise NotImplementedError

    def load(self, s: np.ndarray, core: Any, info: Mapping[str, Any]) -> None:
        """Fill in ``s`` from a real env. ``s`` starts with only its steps and parameters set."""
        raise NotImplementedError

    def has_state_of(self, s: np.ndarray, core: Any) -> bool:
        return True

    def forget_level(self, core: Any) -> None:
        """Delete a real env's leftovers from generating the level of another episode."""

    def read_options(self, options: Mapping[str, Any], row: int) -> dict[str, Any]:
        """Return the fields that carry a reset's options. Most real envs ignore options."""
        return {}

    def unwritable_param(self, memory: Memory) -> str | None:
        """Return the name of a changed parameter that the real env has no attribute for."""
        return None

    def adjust_infos(self, columns: InfoColumns) -> None:
        """Convert the infos to the types that the real env uses."""


class CompiledTwin(Twin, CompiledRows):
    def __init__(
        self, task: CompiledTask, seeds: Sequence[int | None], threads: int | None, copy: bool
    ) -> None:
        real = task.real
        self._task = task
        self._options = threads, copy
        self._lent = []
        self.state_names = task.state_names
        self.pure_methods = task.pure_methods
        # By row: the RNG state from which its real env's level was generated, or None if the row
        # was loaded from the real env.
        self._levels: dict[int, Any] = {}
        params = self._params_by_row(len(seeds)) if real.varies else task.params_of(real.core)
        super().__init__(
            _blueprint_of(task), task.ob_space, len(seeds), real.time_limit, params, threads, True
        )
        self._seed(np.arange(self.num), seeds)
        self.params = Editor(self) if task.has_own_params else None
        if copy:
            self.choose_how_to_copy()
        self._begin(real, seeds)

    def _params_by_row(self, num: int) -> dict[str, Any]:
        real, rows = self._task.real, []
        for row in range(num):
            with contextlib.closing(real.make(row)) as env:
                is_alike = env.spec.max_episode_steps == real.time_limit and (
                    env.observation_space == real.env.observation_space
                )
                if not (self._task.varies_by_row and is_alike):
                    raise real.refusal(f"its rows cannot each have their own {real.varies}")
                rows.append(self._task.params_of(env.unwrapped))
        return {key: per_row([params[key] for params in rows]) for key in rows[0]}

    def make_like_new(self) -> Twin:
        return CompiledTwin(self._task, [0] * self.num, *self._options)

    def release(self) -> None:
        self.quick_step = None
        CompiledRows.close(self)

    # Steps and resets.

    def _make_quick_step(self) -> Callable[[Any, StepOptions], bool]:
        quick_step = super()._make_quick_step()
        if self._task.finish_resets is None:
            return quick_step

        def step_and_finish_resets(ac: Any, options: StepOptions) -> bool:
            is_done = quick_step(ac, options)
            if is_done and options.autoreset:
                self._after_autoreset(None)
            return is_done

        return step_and_finish_resets

    def step(self, actions: list[np.ndarray], options: StepOptions) -> None:
        fields = self.memory.blueprint.fields
        if options.casts_actions or "wide_ac" not in fields or actions[0].dtype != np.float64:
            super().step(actions, options)
            return
        # The real env computes in float64 if its action is float64.
        self.memory.put("wide_ac", EVERY_GAME, actions[0][:, 0])
        try:
            self.memory.blocks["is_wide"] = True
            super().step(actions, options)
        finally:
            self.memory.blocks["is_wide"] = False

    def _after_autoreset(self, held: np.ndarray | None) -> None:
        if self._task.finish_resets is not None and any_of(self.buffers.first):
            self._after_reset(self.buffers.first)
            self.write_obs()

    def _after_reset(self, mask: np.ndarray) -> None:
        if self._task.finish_resets is not None:
            self._task.finish_resets(self.memory, mask.nonzero()[0])

    def note_endings(self, ended: np.ndarray) -> None:
        memory = self.memory
        if ended.tobytes() == self.buffers.waiting.tobytes():
            return  # the compiled code has ended these episodes itself
        if any_of(by_wrappers := ended & ~self.buffers.first):
            self.present_infos()  # this updates the infos in `memory`
            for last, current in zip(memory.last_infos, memory.infos, strict=True):
                last[by_wrappers] = current[by_wrappers]
            memory.has_last_info[by_wrappers] = True
        super().note_endings(ended)

    def check_reset(self, request: ResetRequest) -> None:
        self._fields_for(request)

    def _fields_for(self, request: ResetRequest) -> dict[int, dict[str, Any]]:
        if not any(request.options):
            return {}
        given = {row: request.options[row] for row in request.rows}
        return {row: self._task.read_options(x, row) for row, x in given.items() if x}

    def reset(self, request: ResetRequest) -> None:
        self._note_reset(request)
        for row, fields in self._fields_for(request).items():
            for key, value in fields.items():
                self.memory.put(key, np.array([row]), value)
        super().reset(request)

    def _seed(self, games: np.ndarray, seeds: Sequence[int | None]) -> None:
        for key, values in pcg.seeded(seeds).items():
            self.memory.put(key, games, values)

    def info_columns(self) -> InfoColumns:
        columns = super().info_columns()
        self._task.adjust_infos(columns)
        return columns

    def infos(self) -> list[dict[str, Any]]:
        infos = super().infos()
        if self.has_no_infos():
            for row in self.buffers.first.nonzero()[0].tolist():
                infos[row]["reset_info"] = {}
        return infos

    # The real envs.

    def write_row(self, row: int, core: Any) -> None:
        record = self.memory.read(row)
        if self._task.replays_opening:
            self._make_level(row, record, core)
        self._task.write(record, core)
        self.memory.write(row, record)
        if hasattr(core, "steps_beyond_terminated"):  # CartPole has this
            has_terminated = self.buffers.waiting[row] and not self.buffers.truncated[row]
            core.steps_beyond_terminated = 0 if has_terminated else None

    def _make_level(self, row: int, record: np.ndarray, core: Any) -> None:
        opening = pcg.opening_state(record)
        if row in self._levels and self._levels[row] == opening:
            return
        if opening is None:
            self._task.forget_level(core)
        else:
            core.np_random.bit_generator.state = opening
            core.reset()
        self._levels[row] = opening

    def load_row(self, row: int, core: Any, steps: int, info: Mapping[str, Any]) -> None:
        record = np.zeros((), self.memory.blueprint.record)
        record["steps"] = steps
        for key in self.memory.blueprint.params:
            record[key] = self.memory.next_params[key][row]
        self._task.load(record, core, info)
        self.memory.write(row, record)
        self._levels[row] = None

    def continue_from(self, rows: GymRows) -> None:
        if self.is_movable:
            self.bind(rows.buffers)
        else:
            self._copy_numbered(rows.buffers)

    def _copy_numbered(self, source: Buffers) -> None:
        """Copy ``source`` into our buffers, replacing each text with its index."""
        for target, values in zip(self.buffers.arrays(), source.arrays(), strict=True):
            if values.dtype.hasobject:
                texts = self._texts[0][2].tolist()
                target[...] = [texts.index(text) if text in texts else 0 for text in values]
            else:
                target[...] = values

    def has_state_of(self, core: Any, row: int) -> bool:
        return self._task.has_state_of(self.memory.read(row), core)

    def steps_of(self, row: int) -> int:
        return int(self.memory.get("steps", np.array([row]))[0])

    def generator_state(self, row: int) -> Mapping[str, Any]:
        return pcg.present_state(self.memory.read(row))

    def set_generator_state(self, row: int, state: Mapping[str, Any]) -> None:
        for key, value in pcg.fields_of(state).items():
            self.memory.put(key, np.array([row]), value)

    def why_real_envs_cannot_follow(self) -> str | None:
        if self.params is None:
            return None
        started = np.array([row not in self.never_reset for row in range(self.num)])
        if started.any() and self.params.has_changed_next_params(started):
            return "set_params has changed the parameters of episodes that have not yet begun"
        name = self._task.unwritable_param(self.memory)
        return name and f"set_params has changed {name}, which is fixed in the real env"

    def plan_load(self, rows: Columns, trusted: bool) -> Restore:
        fields = self.memory.blueprint.fields
        later = {f"field {k}": np.zeros(self.num, fields[k]) for k in fields.keys() & _LATER_FIELDS}
        load = super().plan_load({**later, **rows}, trusted)

        def restore() -> None:
            self._levels.clear()
            load()

        return restore


def _blueprint_of(task: CompiledTask) -> Blueprint:
    if not task.replays_opening:
        return Blueprint.of(task, task.kept_state, Twin.traits)
    blueprint = Blueprint.of(task, {**task.kept_state, **pcg.OPENING}, Twin.traits)
    reset = blueprint.functions["reset"]

    def note_opening_and_reset(s: Any) -> None:
        pcg.note_opening(s)
        reset(s)

    functions = {**blueprint.functions, "reset": note_opening_and_reset}
    return dataclasses.replace(blueprint, functions=functions)
