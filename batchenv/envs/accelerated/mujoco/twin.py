"""A MuJoCo task and its physics as an ``Env``."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.core.calls import KEEP_LAST_FRAMES, LAST_FRAMES
from batchenv.core.info import InfoColumns, with_frames
from batchenv.core.per_row import PerRow
from batchenv.core.reset import ResetRequest
from batchenv.core.saved import Columns, Restore, StateError
from batchenv.core.source import Source
from batchenv.core.traits import Traits
from batchenv.envs.accelerated.mujoco import physics, tasks
from batchenv.envs.accelerated.mujoco.models import LEAST, RowModels
from batchenv.envs.accelerated.original import Original
from batchenv.errors import whole_number
from batchenv.interop.mujoco_state import Model
from batchenv.pool.cores import usable_cores
from batchenv.system.extras import require
from batchenv.system.interrupts import Uninterrupted

_OWN_CALLS = ("restart", "render", "get_params", "get_next_params", "set_params", "check_params")
# What a frame is drawn from. After a step these lag behind the state, in the real env too.
_DRAWN = (
    *("xpos", "xmat", "xquat", "xipos", "ximat", "subtree_com", "xanchor", "xaxis"),
    *("geom_xpos", "geom_xmat", "site_xpos", "site_xmat"),
    *("cam_xpos", "cam_xmat", "light_xpos", "light_xdir"),
    *("ten_wrapadr", "ten_wrapnum", "wrap_obj", "wrap_xpos"),
)


class MujocoTwin(Source, changes=()):
    """``params`` are fields of the model, each with a value for all rows or a ``PerRow``."""

    _stack_traits = Traits(counts_moves=True, can_hold=True, is_exact=True)
    _can_be_copied = False
    own_arguments = tuple(LEAST)

    def __init__(
        self,
        original: Original,
        seeds: list[int],
        *,
        threads: int | None,
        copy: bool,
        **params: Any,
    ) -> None:
        super().__init__(original.ob_space, original.ac_space, len(seeds), copy)
        self._original = original
        core, num = original.core, self.num
        self._threads = _thread_count(threads, num)
        self._build_physics()
        self._ac_dtype = self._check.layout.leaves[0].dtype
        self._time_limit = original.time_limit or np.inf
        self._rngs = [np.random.default_rng(seed) for seed in seeds]
        self._steps = np.zeros(num, np.int64)

        # The last step's info: the terms of its reward, and where the rows were, if some have been
        # reset since. Otherwise that is worked out when it is asked for.
        self._terms: tasks.Columns = {}
        self._whereabouts: tasks.Columns | None = None
        self._has_step = np.zeros(num, bool)
        example = core.step(np.zeros(core.action_space.shape, self._ac_dtype))[4]
        self._info_keys = list(example)
        self._numpy_keys = [key for key, value in example.items() if isinstance(value, np.generic)]

        each = {
            k: v.for_rows(k, num) if isinstance(v, PerRow) else [v] * num for k, v in params.items()
        }
        self._models.set_upcoming(self._models.check(None, each))
        self._begin_episodes(np.arange(num))
        self._open_episodes()

    def _build_physics(self) -> None:
        """Make the simulations of the real env's model, as that is now."""
        core = self._original.core
        kind = getattr(tasks, type(core).__name__.removesuffix("Env"))
        needs_forces = "cfrc_ext" in kind.outputs
        self._physics = physics.Physics(
            core.model, self.num, self._threads, core.frame_skip, needs_forces
        )
        self._task: tasks.MujocoTask = kind(core, self._original.arguments(), self._physics)
        drawn = _DRAWN if self._original.render_mode else ()
        self._drawn = {name: self._physics.output(name) for name in drawn}
        self._models = RowModels(core.model, self._physics, self.num)
        self._saved_model: dict[str, Any] | None = None

    @classmethod
    def for_original(cls, original: Original) -> type[MujocoTwin]:
        if physics.library() is None:
            raise original.refusal("it needs MuJoCo 3.17 or newer: run `pip install -U mujoco`")
        if require("numba", "accelerating MuJoCo").version_info.short < (0, 62):
            raise original.refusal("it needs Numba 0.62 or newer: run `pip install -U numba`")
        if original.varies:
            raise original.refusal(f"its rows cannot each have their own {original.varies}")
        if original.core.model.nplugin:
            raise original.refusal("its model has a plugin, whose state a batch may not hold")
        return cls

    def has_state_of(self, core: Any, row: int) -> bool:
        return np.array_equal(core.data.qpos, self._physics.qpos[row], equal_nan=True)

    def _step(self, actions: list[np.ndarray]) -> None:
        self._step_rows(actions[0], None)

    def _step_holding(self, actions: list[np.ndarray], held: np.ndarray) -> None:
        kept = [array[held] for array in self._buffers.arrays()]
        self._step_rows(actions[0], held)
        for array, values in zip(self._buffers.arrays(), kept, strict=True):
            array[held] = values

    def _step_rows(self, ac: np.ndarray, held: np.ndarray | None) -> None:
        task, buffers, steps = self._task, self._buffers, self._steps
        ac = np.ascontiguousarray(ac, self._stack_progress.real_dtype or self._ac_dtype)
        task.before_step()
        if held is None:
            self._physics.ctrl[...] = ac
            self._physics.step()
            steps += 1
            self._has_step.fill(True)
        else:
            self._physics.ctrl[~held] = ac[~held]
            self._physics.step((~held).nonzero()[0])
            steps += ~held
            self._has_step = ~held
        reward, terminated, self._terms = task.outcome(ac)
        self._whereabouts = None
        buffers.rew[...] = buffers.exact_rew[...] = reward
        np.greater_equal(steps, self._time_limit, out=buffers.exact_truncated)
        np.logical_or(buffers.exact_truncated, terminated, out=buffers.first)
        self._observe_all()
        if held is not None:
            buffers.first[held] = False
        if np.count_nonzero(buffers.first):
            np.logical_not(terminated, out=buffers.truncated)
            rows = buffers.first.nonzero()[0]
            buffers.last_ob[0][rows] = buffers.ob[0][rows]
            self._whereabouts = task.whereabouts()
            self._begin_episodes(rows)

    def _observe_all(self) -> None:
        np.concatenate(self._task.observation(), axis=1, out=self._buffers.ob[0])

    def _begin_episodes(self, rows: np.ndarray) -> None:
        simulation, task = self._physics, self._task
        self._render_last_frames(rows.tolist(), self._frame)
        self._models.begin_episodes(rows)
        task.body_mass = self._models.current.get("body_mass", task.body_mass)
        for row in rows.tolist():
            simulation.state[row] = simulation.blank_state
            simulation.qpos[row], simulation.qvel[row] = task.start(self._rngs[row])
        simulation.forward(rows)
        if "cfrc_ext" in task.outputs:  # only a step works them out
            task.data.cfrc_ext[rows] = 0
        self._steps[rows] = 0
        self._observe_all()

    def restart(
        self, seeds: Sequence[int | None], mask: Sequence[bool], options: Sequence[Any] = ()
    ) -> list[None]:
        """What ``batchenv.reset`` calls. The real env ignores the options."""
        request = ResetRequest.of(self.num, seeds, mask, options)
        if request.mask.any():
            with Uninterrupted(), self._resetting(request):
                for row in request.rows:
                    if request.seeds[row] is not None:
                        self._rngs[row] = np.random.default_rng(request.seeds[row])
                self._whereabouts = self._whereabouts or self._task.whereabouts()
                self._has_step &= ~(request.mask & self._buffers.first)
                self._buffers.cut_short(request.mask)
                self._begin_episodes(request.mask.nonzero()[0])
        return [None] * self.num

    def _has_no_infos(self) -> bool:
        return False

    def _info_columns(self) -> InfoColumns:
        self._stack_progress.expect_whole()
        now = self._task.whereabouts()
        columns = {**(self._whereabouts or now), **self._terms}
        of_step = {key: columns[key].copy() for key in self._info_keys if key in columns}
        return InfoColumns(of_step, self._has_step.copy(), now, self._numpy_keys)

    def get_info(self) -> list[dict[str, Any]]:
        infos = self._info_columns().as_dicts(self._buffers.first)
        if self._original.render_mode != "rgb_array":
            return infos
        return with_frames(infos, self._frame, self._stack_progress)

    def render(self) -> list[Any]:
        return [self._frame(row) for row in range(self.num)]

    def _frame(self, row: int) -> Any:
        return self._original.frame(row, self._pose)

    def _pose(self, core: Any, row: int) -> None:
        core.data.qpos[:] = self._physics.qpos[row]
        for name, values in self._drawn.items():
            getattr(core.data, name)[...] = values[row]

    def get_params(self) -> list[dict[str, Any]]:
        """Each row's fields of the model, as its current episode has them."""
        return self._models.as_rows(self._models.current, list(LEAST))

    def get_next_params(self) -> list[dict[str, Any]]:
        """Those that have ever been set, as each row's next episode will have them."""
        return self._models.as_rows(self._models.upcoming, list(self._models.upcoming))

    def check_params(self, params: Any = None, **arrays: Any) -> list[None]:
        self._models.check(params, arrays)
        return [None] * self.num

    def set_params(
        self, params: Sequence[Mapping[str, Any] | None] | None = None, **arrays: Any
    ) -> list[None]:
        """As a compiled env's."""
        changes = self._models.check(params, arrays)
        with Uninterrupted():
            self._models.set_upcoming(changes)
            self._stack_progress.param_changes += 1
        return [None] * self.num

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        if method in (*_OWN_CALLS, KEEP_LAST_FRAMES, LAST_FRAMES):
            return super().callmethod(method, *args, **kwargs)
        return [self._original.constant(method)] * self.num

    def _state_kind(self) -> str:
        return f"the accelerated {self._original.name}"

    def _state_settings(self) -> dict[str, Any]:
        return self._original.settings()

    def _state_arrays(self) -> dict[str, np.ndarray]:
        outputs = {name: getattr(self._task.data, name) for name in self._task.outputs}
        own = {"physics": self._physics.state, "steps": self._steps, "has step": self._has_step}
        return {**super()._state_arrays(), **outputs, **own}

    def _own_state(self) -> Columns:
        whereabouts = self._whereabouts or self._task.whereabouts()
        return {
            **super()._own_state(),
            **{f"drawn {name}": values.copy() for name, values in self._drawn.items()},
            **{f"term {key}": values.copy() for key, values in self._terms.items()},
            **{f"where {key}": values.copy() for key, values in whereabouts.items()},
            "generator": [rng.bit_generator.state for rng in self._rngs],
            "model": self._models.save(),
            "base model": [self._base_model()] * self.num,
        }

    def _base_model(self) -> dict[str, Any]:
        """Return the saved form of the model that all rows start from."""
        if self._saved_model is None:
            self._saved_model = Model(self._original.core.model).save()
        return self._saved_model

    def _plan_base_model(self, saved: list[dict[str, Any]] | None) -> Restore | None:
        """Plan to take over the saved model, if it differs, as it does once an XML is edited."""
        if saved is None:  # version 1 of the format has none
            return None
        if any(each is not saved[0] and each != saved[0] for each in saved):
            raise StateError("the saved rows have different MuJoCo models, and a twin has one")
        if saved[0] == self._base_model():
            return None
        Model(self._original.core.model).plan_restore(saved[0])  # which checks that it fits

        def take_over(core: Any) -> None:
            Model(core.model).plan_restore(saved[0])()
            core.init_qpos = core.model.qpos0.copy()

        def restore() -> None:
            self._original.change_every_env(take_over)
            self._build_physics()

        return restore

    def _plan_own_state(self, rows: Columns, trusted: bool) -> Restore:
        def named(word: str) -> tasks.Columns:
            keys = [key for key in rows if key.startswith(word)]
            return {key.removeprefix(word): rows[key].copy() for key in keys}

        restore_base_model = self._plan_base_model(rows.get("base model"))
        restore_arrays = super()._plan_own_state(rows, trusted)
        restore_models = self._models.plan_restore(rows["model"])
        drawn = named("drawn ")

        def restore() -> None:
            if restore_base_model is not None:
                restore_base_model()
                self._plan_own_state(rows, trusted)()  # anew, for the new simulations
                return
            restore_models()
            self._task.body_mass = self._models.current.get("body_mass", self._task.body_mass)
            if self._drawn and not drawn:  # it was saved from an env that drew nothing
                self._physics.state[...] = rows["physics"]
                self._physics.forward(np.arange(self.num))
            restore_arrays()
            for name in self._drawn.keys() & drawn.keys():
                self._drawn[name][...] = drawn[name]
            self._terms, self._whereabouts = named("term "), named("where ")
            for rng, state in zip(self._rngs, rows["generator"], strict=True):
                rng.bit_generator.state = state

        return restore

    def _release(self) -> None:
        super()._release()
        # The threads end with the last view of the batch's memory.
        for name in ("_physics", "_task", "_models", "_drawn", "_terms"):
            vars(self).pop(name, None)
        self._original.close()


def _thread_count(threads: int | None, num: int) -> int:
    if threads is None:
        limit = os.environ.get("NUMBA_NUM_THREADS", "")  # as a pool sets it for its workers
        threads = max(int(limit), 1) if limit.isdigit() else usable_cores()
    return min(whole_number("threads", threads, 1, 4096), num)
