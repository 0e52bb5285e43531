"""The twin that runs a ``MujocoTask`` over the real envs' own simulations."""

from __future__ import annotations

import functools
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.core.buffers import Buffers, aligned_zeros, any_of
from batchenv.core.layout import Layout
from batchenv.core.step_options import StepOptions
from batchenv.errors import BatchEnvError, EnvError
from batchenv.system.extras import require
from batchenv.twins.base import Twin
from batchenv.twins.mujoco import physics
from batchenv.twins.mujoco.simulations import RealSimulations
from batchenv.twins.mujoco.task import Columns, MujocoTask
from batchenv.twins.mujoco.task_runner import TaskRunner
from batchenv.twins.real_envs import RealEnvs
from batchenv.twins.real_resets import RealResetTwin


def twin_of_task(kind: type[MujocoTask], real: RealEnvs) -> Callable[..., Twin]:
    """Return a factory for twins of ``real``, or raise ``NoTwinError``."""
    physics.expect_batches(real)
    try:
        settings = _settings_read_by(kind, real)
    except Exception as error:
        raise real.refusal(_failure_of(kind, error)) from error
    return functools.partial(TaskTwin, kind, settings)


def _failure_of(kind: type[MujocoTask], error: Exception) -> str:
    """Describe an exception, with the innermost line of the task's own code in its traceback."""
    methods = (member for base in kind.__mro__[:-2] for member in vars(base).values())
    files = {method.__code__.co_filename for method in methods if inspect.isfunction(method)}
    frames = [x for x in traceback.extract_tb(error.__traceback__) if x.filename in files]
    place = f", at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    advice = ". A task can only read data and model" if "read-only" in str(error) else ""
    return f"{kind.__name__} raised {type(error).__name__}: {error}{place}{advice}"


def _settings_read_by(kind: type[MujocoTask], real: RealEnvs) -> dict[str, Any]:
    """Step the spare env once with the task, and return the settings that the task read."""
    action = np.array([real.first_results.action])
    simulations = RealSimulations(kind, real.core, 1, 1, {})
    simulations.load(0, real.core)
    task, layout = kind(simulations), Layout(real.ob_space, "the twin's observation")
    simulations.set_physics(task.physics())
    buffers = Buffers.allocate(layout, 1, aligned_zeros)
    runner = TaskRunner(task, buffers, layout, np.zeros(1, np.int64), None)
    simulations.controls[...] = runner.before_step(action)
    simulations.step(None)
    runner.after_step()
    runner.position_info()
    return simulations.settings


class TaskTwin(RealResetTwin):
    def __init__(
        self,
        kind: type[MujocoTask],
        settings: dict[str, Any],
        real: RealEnvs,
        seeds: Sequence[int | None],
        threads: int | None,
        copy: bool,
    ) -> None:
        num = len(seeds)
        self._threads = physics.thread_count(threads, num)
        self.uses_threads = self._threads > 1
        self._simulations = RealSimulations(kind, real.core, num, self._threads, settings)
        self._task = kind(self._simulations)
        self._simulations.set_physics(self._task.physics())
        self.pure_methods = kind.pure_methods
        self._steps = np.zeros(num, np.int64)
        self._time_limit = real.time_limit
        self._infos: Columns = {}
        super().__init__(real, seeds)
        self._ac_dtype = self.ac_layout.leaves[0].dtype

    def bind(self, buffers: Buffers) -> None:
        super().bind(buffers)
        self._runner = TaskRunner(
            self._task, buffers, self.ob_layout, self._steps, self._time_limit
        )

    def make_like_new(self) -> Twin:
        kind, settings = type(self._task), self._simulations.settings
        return TaskTwin(kind, settings, self.real, self._first_seeds, self._threads, True)

    def release(self) -> None:
        for name in ("_simulations", "_task", "_runner"):
            vars(self).pop(name, None)

    def step_rows(self, actions: list[np.ndarray], options: StepOptions) -> None:
        ac = actions[0].astype(self._ac_dtype, copy=False) if options.casts_actions else actions[0]
        buffers, held = self.buffers, options.held
        if held is None:
            self._steps += 1
            self._run_task(ac, None)
        else:
            # The task computes all rows, so save the values of the held rows and restore them.
            self._steps += ~held
            arrays = [*buffers.arrays(), *self._simulations.attributes.values()]
            kept = [array[held] for array in arrays]
            self._run_task(ac, (~held).nonzero()[0])
            for array, values in zip(arrays, kept, strict=True):
                array[held] = values
        if any_of(buffers.first):
            ended = buffers.first if held is None else buffers.first > held
            for last, current in zip(buffers.last_ob, buffers.ob, strict=True):
                last[ended] = current[ended]

    def _run_task(self, ac: np.ndarray, rows: np.ndarray | None) -> None:
        simulations = self._simulations
        warnings_before = simulations.warnings.tobytes()
        try:
            simulations.controls[...] = self._runner.before_step(ac)
            simulations.step(rows)
            self._infos = self._runner.after_step()
        except BatchEnvError:
            raise
        except Exception as error:
            raise EnvError(_failure_of(type(self._task), error)) from error
        if self._task.raises_on_warnings and simulations.warnings.tobytes() != warnings_before:
            before = np.frombuffer(warnings_before, np.int32).reshape(self.num, -1)
            failed, kinds = (simulations.warnings > before).nonzero()
            name = require("mujoco", "accelerating MuJoCo").mjtWarning(kinds[0]).name
            raise EnvError(f"the physics state is invalid: MuJoCo warns of {name}", set(failed))

    def step_infos(self) -> Mapping[str, np.ndarray]:
        infos = {**self._runner.position_info(), **self._infos}
        known = self.real.first_results.info
        keys = known if self._task._has_spare_infos else {**known, **infos}
        return {key: _for_each_row(infos[key], self.num) for key in keys if key in infos}

    def settings(self) -> Mapping[str, Any]:
        return self._simulations.settings

    def load_row(self, row: int, core: Any, steps: int, info: Mapping[str, Any]) -> None:
        self._simulations.load(row, core)
        self._steps[row] = steps

    def write_row(self, row: int, core: Any) -> None:
        self._simulations.write(row, core)

    def steps_of(self, row: int) -> int:
        return int(self._steps[row])


def _for_each_row(value: Any, num: int) -> np.ndarray:
    return value if getattr(value, "ndim", 0) else np.full(num, value)  # type: ignore[no-any-return]
