"""The base class of the suite's tasks. Like them, it uses only the public ``MujocoTask``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchenv.system.extras import require
from batchenv.twins import MujocoTask

NO_BOUND = float("inf")
# Indices into a rotation matrix, which MuJoCo stores as nine numbers.
XX, XZ, ZX, ZZ = 0, 2, 6, 8
X_AND_Z = slice(0, 3, 2)


class SuiteTask(MujocoTask):
    """The base class of the suite's tasks. A subclass defines ``parts`` and ``reward``.

    ``parts`` returns the observation, in the suite's order. To read settings, use ``self.env``,
    which is Shimmy's env, and ``self.task``, which is the suite's own task.
    """

    is_compiled = True
    raises_on_warnings = True
    pure_methods = ("observation_spec", "action_spec", "control_timestep")

    def parts(self) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def task(self) -> Any:
        return self.env._env._task

    @staticmethod
    def simulator(env: Any) -> tuple[Any, Any]:
        return env._env.physics.model.ptr, env._env.physics.data.ptr

    def physics(self) -> Sequence[tuple[str, int]]:
        """Return the suite's calls, which split a step so that positions and sensors are fresh."""
        count, physics = self.env._env._n_sub_steps, self.env._env._physics
        runge_kutta = require("mujoco", "dm_control").mjtIntegrator.mjINT_RK4.value
        if not physics.legacy_step:
            return [("mj_step", count)]
        if physics.model.opt.integrator == runge_kutta:
            return [("mj_step", count), ("mj_step1", 1)]
        return [("mj_step2", 1), ("mj_step", count - 1), ("mj_step1", 1)]

    def before_step(self) -> None:
        self.attribute("_env._step_count")[...] += 1
        self.attribute("_env._reset_next_step")[...] = self.truncated()

    def truncated(self) -> Any:
        return self.attribute("_env._step_count") >= self.env._env._step_limit

    def observation(self) -> dict[str, Any]:
        parts = self.parts()
        if not self.env._env._flat_observation:
            return parts
        pieces = [part if isinstance(part, list) else [part] for part in parts.values()]
        return {"observations": [piece for each in pieces for piece in each]}

    def position_info(self) -> dict[str, Any]:
        kinds = require("dm_env", "dm_control").StepType
        last, middle = np.array(kinds.LAST, object), np.array(kinds.MID, object)
        step_type = np.where(self.truncated(), last, middle)
        return {"timestep.discount": 1.0, "timestep.step_type": step_type}

    def sensors(self, *names: str | int) -> Any:
        return np.concatenate([self.data.sensor(name).data for name in names], axis=1)

    def joints(self, field: str, names: Sequence[str]) -> Any:
        return np.concatenate([getattr(self.data.joint(name), field) for name in names], axis=1)

    def small_controls(self) -> Any:
        """Return the mean of a score for each control, which is 1 at rest and 0 at full power."""
        return mean(tolerance(self.data.ctrl, 0, 0, 1, "quadratic", 0))


def tolerance(
    x: Any, low: Any, high: Any, margin: Any, shape: str = "gaussian", at_margin: float = 0.1
) -> Any:
    """Return 1 between ``low`` and ``high``, falling to ``at_margin`` at a distance ``margin``."""
    distance = np.maximum(np.maximum(low - x, x - high), 0) / margin
    if shape == "linear":
        return np.fmax(1 - distance * (1 - at_margin), 0)
    if shape == "quadratic":
        return np.fmax(1 - _square(distance * np.sqrt(1 - at_margin)), 0)
    if shape == "long_tail":
        return 1 / (_square(distance * np.sqrt(1 / at_margin - 1)) + 1)
    return np.exp(-0.5 * _square(distance * np.sqrt(-2 * np.log(at_margin))))


def _square(values: Any) -> Any:
    """Square ``values``. A real env's scalar is squared by ``pow``, which can round differently."""
    return np.float_power(values, 2) if values.ndim == 1 else np.square(values)


def inside(x: Any, low: Any, high: Any) -> Any:
    return ((low <= x) & (x <= high)).astype(float)


def mean(values: Any) -> Any:
    return values.sum(axis=1) / values.shape[1]


def in_frame(vectors: Any, rotations: Any) -> Any:
    """Return each row's vector along the axes of that row's rotation matrix."""
    return (vectors.copy()[:, None] @ rotations.reshape(-1, 3, 3))[:, 0]
