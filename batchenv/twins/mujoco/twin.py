"""The twin of a MuJoCo env: a task in NumPy, over a batch of simulations."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.core.buffers import Buffers, any_of
from batchenv.core.info import InfoColumns
from batchenv.core.per_row import PerRow
from batchenv.core.reset import ResetRequest
from batchenv.core.saved import Columns, Restore, StateError
from batchenv.core.step_options import StepOptions
from batchenv.interop.mujoco_state import Model
from batchenv.system.extras import require
from batchenv.twins.base import Twin
from batchenv.twins.mujoco import physics, tasks, tasks_v4
from batchenv.twins.mujoco.models import LEAST, RowModels
from batchenv.twins.mujoco.task import Columns as Infos
from batchenv.twins.mujoco.task_runner import TaskRunner
from batchenv.twins.real_envs import RealEnvs
from batchenv.twins.tracing import Compiled, traced


class MujocoTwin(Twin):
    """The twin of one of Gymnasium's MuJoCo envs, including its resets.

    ``params`` are fields of the model, each with one value for all rows or a ``PerRow``.

    After a step, the positions and contacts that MuJoCo derives lag behind its state. So each row
    also keeps the state from before its last step, and ``write_row`` repeats that step in the real
    env.
    """

    own_arguments = tuple(LEAST)
    state_names = ("goal", "cylinder_pos", "model", "data", "mujoco_renderer")
    pure_methods = ("state_vector",)
    params: RowModels

    def __init__(
        self,
        real: RealEnvs,
        seeds: Sequence[int | None],
        threads: int | None,
        copy: bool,
        **params: Any,
    ) -> None:
        super().__init__(real.ob_space, real.ac_space, len(seeds))
        self.real = real
        num = self.num
        self._threads = physics.thread_count(threads, num)
        self.uses_threads = self._threads > 1
        self._steps = np.zeros(num, np.int64)
        self._build_physics()
        self._ac_dtype = self.ac_layout.leaves[0].dtype
        self._rngs = [np.random.default_rng(seed) for seed in seeds]
        self._first_qpos = np.zeros_like(self._physics.qpos)
        self._has_previous = np.zeros(num, bool)
        self._drawn: Infos = {}  # checkpoints of version 1 have this instead of `_previous`

        # The last step's info: its reward terms, and its position info. The position info is stored
        # only if some rows have been reset since. Otherwise it is computed on request.
        self._terms: Infos = {}
        self._position_info: Infos | None = None
        self._has_step = np.zeros(num, bool)
        example = real.first_results.info
        self._info_keys = list(example)
        self._numpy_keys = [key for key, value in example.items() if isinstance(value, np.generic)]

        each = {
            k: v.for_rows(k, num) if isinstance(v, PerRow) else [v] * num for k, v in params.items()
        }
        self.params.set_upcoming(self.params.check(None, each))
        self.params.begin_episodes(np.arange(num))
        self._begin(real, seeds)

    def _build_physics(self) -> None:
        """Create the simulations from the real env's current model."""
        core = self.real.core
        kind = task_of(type(core))
        needs_forces = "cfrc_ext" in kind.outputs
        self._physics = simulations = physics.Physics(core, self.num, self._threads, needs_forces)
        self._derived = {name: simulations.data_field(name) for name in kind.outputs}
        self._task = kind(simulations)
        self._previous = np.zeros_like(simulations.state)
        self._count_step = Compiled(self._note_step_of_every_row)
        self.params = RowModels(core.model, simulations, self.num, lambda: self.progress)
        self._saved_model: dict[str, Any] | None = None
        self.bind(self.buffers)

    def bind(self, buffers: Buffers) -> None:
        super().bind(buffers)
        if "_task" in vars(self):
            self._runner = TaskRunner(
                self._task, buffers, self.ob_layout, self._steps, self.real.time_limit
            )

    @classmethod
    def for_real_envs(cls, real: RealEnvs) -> Callable[..., Twin]:
        physics.expect_batches(real)
        if real.varies:
            raise real.refusal(f"its rows cannot each have their own {real.varies}")
        if real.core.model.nplugin:
            raise real.refusal("its model has a plugin, whose state a batch may not hold")
        return cls

    def make_like_new(self) -> Twin:
        return MujocoTwin(self.real, [0] * self.num, self._threads, True)

    def release(self) -> None:
        # The threads stop when the last view of the batch's memory is freed.
        for name in ("_physics", "_task", "_runner", "_count_step", "params", "_terms"):
            vars(self).pop(name, None)

    # Steps and resets.

    def step(self, actions: list[np.ndarray], options: StepOptions) -> None:
        ac = actions[0].astype(self._ac_dtype, copy=False) if options.casts_actions else actions[0]
        held = options.held
        if held is None:
            self._step_rows(ac, options)
            return
        buffers = self.buffers
        if any_of(buffers.waiting):
            self._begin_episodes(buffers.waiting.nonzero()[0])
        if held.all():
            return
        kept = [array[held] for array in buffers.arrays()]
        self._step_rows(ac, options)
        for array, values in zip(buffers.arrays(), kept, strict=True):
            array[held] = values

    def _step_rows(self, ac: np.ndarray, options: StepOptions) -> None:
        simulation, buffers, held = self._physics, self.buffers, options.held
        control = self._runner.before_step(ac)
        if held is None:
            simulation.ctrl[...] = control
            self._count_step()
            simulation.step()
        else:
            moving = ~held
            simulation.ctrl[moving] = control[moving]
            self._previous[moving] = simulation.state[moving]
            self._steps += moving
            self._has_step[...] = moving
            self._has_previous |= moving
            simulation.step(moving.nonzero()[0])
        self._terms = self._runner.after_step()
        self._position_info = None
        if held is not None:
            buffers.first[held] = False
        if any_of(buffers.first):
            rows = buffers.first.nonzero()[0]
            buffers.last_ob[0][rows] = buffers.ob[0][rows]
            self._position_info = self._present_position_info()
            if options.before_autoreset is not None:
                for row in rows.tolist():
                    options.before_autoreset(row)
            if options.autoreset:
                self._begin_episodes(rows)

    def _note_step_of_every_row(self) -> None:
        traced(self._previous)[...] = self._physics.state
        traced(self._steps)[...] += 1
        traced(self._has_step)[...] = True
        traced(self._has_previous)[...] = True

    def _present_position_info(self) -> Infos:
        return {key: values.copy() for key, values in self._runner.position_info().items()}

    def _begin_episodes(self, rows: np.ndarray) -> None:
        simulation = self._physics
        self.params.begin_episodes(rows)
        for row in rows.tolist():
            simulation.state[row] = simulation.blank_state
            simulation.qpos[row], simulation.qvel[row] = self._task.start(self._rngs[row])
        self._first_qpos[rows] = simulation.qpos[rows]
        simulation.forward(rows)
        if "cfrc_ext" in self._derived:  # only a step computes these forces
            self._derived["cfrc_ext"][rows] = 0
        self._steps[rows] = 0
        self._runner.observe()

    def check_reset(self, request: ResetRequest) -> None:
        """Accept any reset, since the real env ignores the options."""

    def cut_short(self, mask: np.ndarray) -> None:
        self._has_step &= ~(mask & self.buffers.first)
        super().cut_short(mask)

    def reset(self, request: ResetRequest) -> None:
        self._note_reset(request)
        for row in request.rows:
            if request.seeds[row] is not None:
                self._rngs[row] = np.random.default_rng(request.seeds[row])
        self._position_info = self._position_info or self._present_position_info()
        self._begin_episodes(request.mask.nonzero()[0])

    def has_no_infos(self) -> bool:
        return False

    def info_columns(self) -> InfoColumns:
        now = self._runner.position_info()
        columns = {**(self._position_info or now), **self._terms}
        of_step = {key: columns[key].copy() for key in self._info_keys if key in columns}
        is_at_boundary = any_of(self.buffers.first) or not all(self._has_step.tolist())
        of_reset = {key: values.copy() for key, values in now.items()} if is_at_boundary else {}
        return InfoColumns(of_step, self._has_step.copy(), of_reset, self._numpy_keys)

    def infos(self) -> list[dict[str, Any]]:
        return self.info_columns().as_dicts(self.buffers.first)

    # The real envs.

    def write_row(self, row: int, core: Any) -> None:
        mujoco, model, data = _mujoco(), core.model, core.data
        self.params.write_row(row, core)
        self._task.write_start(core, self._first_qpos[row])
        mujoco.mj_resetData(model, data)
        if self._steps[row] and self._has_previous[row]:
            mujoco.mj_setState(model, data, self._previous[row], _whole_state())
            mujoco.mj_step(model, data, core.frame_skip)
            mujoco.mj_rnePostConstraint(model, data)
        else:
            mujoco.mj_setState(model, data, self._physics.state[row], _whole_state())
            mujoco.mj_forward(model, data)
            lagging = {**self._drawn, **self._derived} if self._steps[row] else {}
            for name, values in lagging.items():
                getattr(data, name)[...] = values[row]
        mujoco.mj_setState(model, data, self._physics.state[row], _whole_state())

    def load_row(self, row: int, core: Any, steps: int, info: Mapping[str, Any]) -> None:
        _mujoco().mj_getState(core.model, core.data, self._physics.state[row], _whole_state())
        for name, values in self._derived.items():
            values[row] = getattr(core.data, name)
        self._task.load_start(core, self._first_qpos[row])
        self._steps[row] = steps

    def has_same_rules(self, core: Any, fresh: Any) -> bool:
        first_qpos = np.zeros_like(self._first_qpos[0])
        with contextlib.suppress(AttributeError):  # an env has no start before its first reset
            self._task.load_start(core, first_qpos)
            self._task.write_start(fresh, first_qpos)  # so that only the rules can differ
        return (
            super().has_same_rules(core, fresh) and Model(core.model).save() == self._base_model()
        )

    def has_state_of(self, core: Any, row: int) -> bool:
        return np.array_equal(core.data.qpos, self._physics.qpos[row], equal_nan=True)

    def steps_of(self, row: int) -> int:
        return int(self._steps[row])

    def generator_state(self, row: int) -> Mapping[str, Any]:
        return self._rngs[row].bit_generator.state

    def set_generator_state(self, row: int, state: Mapping[str, Any]) -> None:
        self._rngs[row].bit_generator.state = state

    def why_real_envs_cannot_follow(self) -> str | None:
        if self.params.has_changes_to_come():
            return "set_params has changed the models of episodes that have not yet begun"
        if self.never_reset and self.params.current:
            return "its rows have models of their own, and have not been reset yet"
        return None

    # Checkpoints.

    def state_arrays(self) -> dict[str, np.ndarray]:
        return {
            **super().state_arrays(),
            **self._derived,
            "physics": self._physics.state,
            "previous physics": self._previous,
            "has previous physics": self._has_previous,
            "first qpos": self._first_qpos,
            "steps": self._steps,
            "has step": self._has_step,
        }

    def save(self) -> Columns:
        position_info = self._position_info or self._present_position_info()
        return {
            **super().save(),
            **{f"drawn {name}": values.copy() for name, values in self._drawn.items()},
            **{f"term {key}": values.copy() for key, values in self._terms.items()},
            **{f"where {key}": values.copy() for key, values in position_info.items()},
            "generator": [rng.bit_generator.state for rng in self._rngs],
            "model": self.params.save(),
            "base model": [self._base_model()] * self.num,
        }

    def _base_model(self) -> dict[str, Any]:
        """Return the saved form of the model that all rows start from."""
        if self._saved_model is None:
            self._saved_model = Model(self.real.core.model).save()
        return self._saved_model

    def _plan_base_model(self, saved: list[dict[str, Any]] | None) -> Restore | None:
        """Return a function that adopts the saved model, or ``None`` if it equals ours.

        The models differ once the XML file has been edited, for example.
        """
        if saved is None:  # version 1 of the format has none
            return None
        if saved.count(saved[0]) != len(saved):
            raise StateError("the saved rows have different MuJoCo models, and a twin has one")
        if saved[0] == self._base_model():
            return None
        Model(self.real.core.model).plan_restore(saved[0])  # this checks that it fits

        def take_over(core: Any) -> None:
            Model(core.model).plan_restore(saved[0])()
            core.init_qpos = core.model.qpos0.copy()

        def restore() -> None:
            self.real.change_every_env(take_over)
            self._build_physics()

        return restore

    def plan_load(self, rows: Columns, trusted: bool) -> Restore:
        def named(word: str) -> Infos:
            keys = [key for key in rows if key.startswith(word)]
            return {key.removeprefix(word): rows[key].copy() for key in keys}

        if "previous physics" not in rows:  # in version 1 of the format
            rows = {
                "previous physics": rows["physics"],
                "has previous physics": np.zeros(self.num, bool),
                "first qpos": rows["physics"][:, 1 : 1 + self._first_qpos.shape[1]],
                **rows,
            }
        restore_base_model = self._plan_base_model(rows.get("base model"))
        restore_arrays = super().plan_load(rows, trusted)
        restore_models = self.params.plan_restore(rows["model"])

        def restore() -> None:
            if restore_base_model is not None:
                restore_base_model()
                self.plan_load(rows, trusted)()  # plan again, for the new simulations
                return
            restore_models()
            restore_arrays()
            self._drawn = named("drawn ")
            self._terms, self._position_info = named("term "), named("where ")
            for rng, state in zip(self._rngs, rows["generator"], strict=True):
                rng.bit_generator.state = state

        return restore


def task_of(real_class: type) -> type[tasks.GymnasiumTask]:
    """Return the task of one of Gymnasium's own classes."""
    name = real_class.__name__.removesuffix("Env")
    is_v4 = real_class.__module__.endswith("_v4")
    return getattr(tasks_v4, f"{name}V4") if is_v4 else getattr(tasks, name)  # type: ignore[no-any-return]


def _mujoco() -> Any:
    return require("mujoco", "accelerating MuJoCo")


@functools.cache
def _whole_state() -> Any:
    return _mujoco().mjtState.mjSTATE_INTEGRATION
