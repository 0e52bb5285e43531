"""The fields of a MuJoCo model that can differ from row to row."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.core.progress import Progress
from batchenv.core.saved import Restore
from batchenv.envs.native.blueprint import Param
from batchenv.envs.native.changes import FieldCheck, NewValues
from batchenv.system.extras import require
from batchenv.system.interrupts import Uninterrupted
from batchenv.twins.mujoco.physics import Physics

_LARGEST = 1e12
# Each field by its MuJoCo name, with its minimum value. Sizes and positions are left out, since
# MuJoCo's compiler derives values from them that a batch cannot recompute.
LEAST = {
    **dict.fromkeys(["body_mass", "body_inertia", "geom_friction", "jnt_stiffness"], 0.0),
    **dict.fromkeys(["dof_damping", "dof_armature", "dof_frictionloss"], 0.0),
    **dict.fromkeys(["density", "viscosity"], 0.0),
    **dict.fromkeys(["actuator_gear", "actuator_gainprm", "geom_solref", "geom_solimp"], -_LARGEST),
    **dict.fromkeys(["gravity", "wind"], -_LARGEST),
}
_OPTIONS = ("gravity", "wind", "density", "viscosity")


class RowModels:
    """Each row's model fields. Until a field is first set, every row has the model's value."""

    def __init__(
        self, model: Any, physics: Physics, num: int, progress: Callable[[], Progress]
    ) -> None:
        self._progress = progress
        self._physics, self._num = physics, num
        self._defaults = {
            key: np.array(getattr(model.opt if key in _OPTIONS else model, key)) for key in LEAST
        }
        dtypes = {key: np.dtype((x.dtype, x.shape)) for key, x in self._defaults.items()}
        params = {key: Param(None, least, _LARGEST) for key, least in LEAST.items()}
        self.check = FieldCheck("params", dtypes, params, num)
        self.current: dict[str, np.ndarray] = {}
        self.upcoming: dict[str, np.ndarray] = {}
        self._is_due = np.zeros(num, bool)

    def get_params(self) -> list[dict[str, Any]]:
        """Return each row's model fields for its current episode."""
        return self.as_rows(self.current, list(LEAST))

    def get_next_params(self) -> list[dict[str, Any]]:
        """Return each row's values for its next episode, for the fields that have been set."""
        return self.as_rows(self.upcoming, list(self.upcoming))

    def check_params(self, params: Any = None, **arrays: Any) -> list[None]:
        self.check(params, arrays)
        return [None] * self._num

    def set_params(self, params: Any = None, **arrays: Any) -> list[None]:
        changes = self.check(params, arrays)
        with Uninterrupted():
            self.set_upcoming(changes)
            self._progress().param_changes += 1
        return [None] * self._num

    def has_changes_to_come(self) -> bool:
        return any((self.current[key] != self.upcoming[key]).any() for key in self.current)

    def write_row(self, row: int, core: Any) -> None:
        """Give a real env's model the fields of ``row``."""
        for key, values in self.current.items():
            owner = core.model.opt if key in _OPTIONS else core.model
            if values.ndim == 1:
                setattr(owner, key, values[row])
            else:
                getattr(owner, key)[...] = values[row]
        if self.current:
            require("mujoco", "accelerating MuJoCo").mj_setConst(core.model, core.data)

    def set_upcoming(self, changes: Mapping[str, NewValues]) -> None:
        for key, (rows, values) in changes.items():
            if key not in self.current:
                name = f"opt.{key}" if key in _OPTIONS else key
                self.current[key] = self._physics.model_field(name)
                self.upcoming[key] = self.current[key].copy()
            self.upcoming[key][rows] = values
            self._is_due[rows] = True

    def begin_episodes(self, rows: np.ndarray) -> None:
        due = rows[self._is_due[rows]] if self.current else ()
        if len(due):
            for key, values in self.current.items():
                values[due] = self.upcoming[key][due]
            self._physics.derive_constants(np.asarray(due))
            self._is_due[due] = False

    def save(self) -> list[Any]:
        """Return each row's current and upcoming values of the fields that have been set."""
        keys = list(self.current)
        if not keys:
            return [({}, {})] * self._num
        pairs = self.as_rows(self.current, keys), self.as_rows(self.upcoming, keys)
        return list(zip(*pairs, strict=True))

    def plan_restore(self, saved: list[Any]) -> Restore:
        keys = {*self.current, *(key for current, _ in saved for key in current)}
        if not keys:
            return lambda: None
        defaults = {key: self._defaults[key] for key in keys}
        current, upcoming = (
            self.check([{**defaults, **pair[which]} for pair in saved], {}) for which in (0, 1)
        )

        def restore() -> None:
            self.set_upcoming(current)
            self.begin_episodes(np.arange(self._num))
            self.set_upcoming(upcoming)

        return restore

    def as_rows(self, changed: dict[str, np.ndarray], keys: Sequence[str]) -> list[dict[str, Any]]:
        return [
            {
                key: (changed[key][row] if key in changed else self._defaults[key]).copy()
                for key in keys
            }
            for row in range(self._num)
        ]
