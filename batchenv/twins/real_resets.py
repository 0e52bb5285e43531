"""Twins that implement only the steps. Each row has a real env, which does its resets.

Such a twin need not know how a level is generated or a goal is sampled. So it also works for a
subclass that changes those, and it is the kind of twin that users write::

    reset:  the twin writes the row into its real env, resets that, and loads the row from it
    step:   the twin alone

If the twin cannot load the state after a reset, the real envs replace it before the next step.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.core.buffers import Buffers, any_of
from batchenv.core.info import InfoColumns
from batchenv.core.reset import ResetRequest
from batchenv.core.snapshot import snapshot
from batchenv.core.step_options import StepOptions
from batchenv.errors import blame
from batchenv.interop.gym_api import GymRow
from batchenv.interop.gym_rows import GymRows
from batchenv.interop.isolation import is_immutable
from batchenv.twins.attributes import has_setting
from batchenv.twins.base import TwinSavedAsRealEnvs
from batchenv.twins.real_envs import NoTwinError, RealEnvs
from batchenv.twins.rules import time_limits_of
from batchenv.twins.shared_state import SharedState


class RealResetTwin(TwinSavedAsRealEnvs):
    """The base class of twins whose real envs do the resets.

    A subclass defines the three methods below, ``write_row``, ``load_row`` and ``steps_of``. Its
    ``load_row`` raises ``NoTwinError`` for a state that it cannot represent.
    """

    may_hang = True  # a user's reset can block

    def step_rows(self, actions: list[np.ndarray], options: StepOptions) -> None:
        """Step all the rows that are not held, with no autoreset, and fill in the buffers."""
        raise NotImplementedError

    def step_infos(self) -> Mapping[str, np.ndarray]:
        """Return an array for each key of the last step's info. They need not be copies."""
        return {}

    def reset_without_real_envs(self, request: ResetRequest) -> list[int]:
        """Reset the requested rows that need no real env, and return the others."""
        return request.rows

    def settings(self) -> Mapping[str, Any]:
        """Return the attributes that the twin assumes are equal in all rows, by their paths."""
        return {}

    def __init__(self, real: RealEnvs, seeds: Sequence[int | None]) -> None:
        super().__init__(real.ob_space, real.ac_space, len(seeds))
        example = real.first_results.info
        self._numpy_keys = [key for key, value in example.items() if isinstance(value, np.generic)]
        self._has_step = np.zeros(self.num, bool)
        # The step's infos, kept across a reset.
        self._kept_infos: Mapping[str, np.ndarray] | None = None
        self.reset_infos: dict[int, dict[str, Any]] = {}  # by row; empty ones are omitted
        self.is_loaded = np.zeros(self.num, bool)  # where false, the state is in the real env only
        # What the program could change without the twin noticing. `_shared` watches modules and
        # classes. `_shared_settings` maps the id of an object that others also hold, and the path
        # of a setting in it, to a real env that has this setting.
        self._shared = SharedState([type(real.core)] if real.has_a_users_twin else [])
        self._shared_settings: dict[tuple[int, str], Any] = {}
        self._begin(real, seeds)

    def bind(self, buffers: Buffers) -> None:
        super().bind(buffers)
        self._write_ob = self.ob_layout.row_writer(buffers.ob)

    def adopt(self, bases: dict[int, GymRow]) -> None:
        for base in bases.values():
            self.real.expect_same_twin(base.env.unwrapped)
        self.real.rows = bases

    # Steps and resets.

    def why_not_to_step(self, casts_actions: bool) -> str | None:
        if self.obstacle is not None or not self.real.has_a_users_twin:
            return self.obstacle
        changed = self._shared.first_change()
        for (_, path), core in self._shared_settings.items():
            changed = changed if has_setting(core, path, self.settings()[path]) else path
        return (
            changed and f"the program has changed {changed}, which the twin assumes to be constant"
        )

    def step(self, actions: list[np.ndarray], options: StepOptions) -> None:
        if not self.is_lifted and (reason := self.why_not_to_step(options.casts_actions)):
            self.step_real_envs_instead(reason, actions, options)
            return
        buffers, held = self.buffers, options.held
        if held is None:
            self.reset_infos = {}
            self._has_step.fill(True)
        else:
            if any_of(buffers.waiting):
                self._reset_rows(ResetRequest.unseeded(buffers.waiting.copy()))
            self.reset_infos = {row: x for row, x in self.reset_infos.items() if held[row]}
            np.logical_not(held, out=self._has_step)
            if not any_of(self._has_step):
                return
        self.step_rows(actions, options)
        self._kept_infos = None
        ended = buffers.first if held is None else buffers.first > held
        if options.autoreset and any_of(ended):
            for row in ended.nonzero()[0].tolist() if options.before_autoreset else ():
                options.before_autoreset(row)  # type: ignore[misc]
            self._reset_rows(ResetRequest.unseeded(ended.copy()))

    def check_reset(self, request: ResetRequest) -> None:
        """Accept any reset, since the real env validates the options."""

    def cut_short(self, mask: np.ndarray) -> None:
        self._has_step &= ~(mask & self.buffers.first)
        super().cut_short(mask)

    def reset(self, request: ResetRequest) -> None:
        self._reset_rows(request)

    def _reset_rows(self, request: ResetRequest) -> None:
        if self._kept_infos is None:
            self._kept_infos = self._copy_of_step_infos()
        for row in request.rows if self.reset_infos else ():
            self.reset_infos.pop(row, None)
        for row in self.reset_without_real_envs(request):
            self._reset_real_env(row, request.seeds[row], request.options[row])
        self.buffers.waiting[request.mask] = False

    def _reset_real_env(self, row: int, seed: int | None, options: dict[str, Any] | None) -> None:
        if seed is None and row in self.never_reset:
            seed = self._first_seeds[row]
        gym_row = self.real_row(row)
        self.is_loaded[row] = False
        try:
            ob, info = gym_row.reset(seed, options)
            self._write_ob(row, ob)
        except Exception as error:
            raise blame(error, row, "reset") from error
        self.real.have_been_reset.add(row)
        if info:
            self.reset_infos[row] = snapshot(info)
        self._load(row, gym_row, 0)

    def _load(self, row: int, gym_row: GymRow, steps: int) -> None:
        core = gym_row.env.unwrapped
        try:
            _expect_own_methods(core)
            self.real.expect_same_twin(core)
            limits = [limit._max_episode_steps for limit in time_limits_of(gym_row)]
            if limits != ([] if self.real.time_limit is None else [self.real.time_limit]):
                raise NoTwinError("its time limit has been changed")
            self.load_row(row, core, steps, {})
            self.is_loaded[row] = True
            for path in self.settings() if self.real.has_a_users_twin else ():
                if (key := _id_if_shared(core, path.partition(".")[0])) is not None:
                    self._shared_settings[key, path] = core
        except NoTwinError as error:
            self.obstacle = f"its twin cannot represent row {row}: {error.message}"

    # Infos.

    def _copy_of_step_infos(self) -> dict[str, np.ndarray]:
        infos = self.step_infos() if any_of(self._has_step) else {}
        return {key: np.array(values) for key, values in infos.items()}

    def has_no_infos(self) -> bool:
        return not (self.real.first_results.info or self.reset_infos)

    def _step_columns(self) -> InfoColumns:
        kept = self._kept_infos
        columns = self._copy_of_step_infos() if kept is None else snapshot(kept)
        return InfoColumns(columns, self._has_step.copy(), {}, self._numpy_keys)

    def info_columns(self) -> InfoColumns | None:
        return None if self.reset_infos else self._step_columns()

    def infos(self) -> list[dict[str, Any]]:
        infos = self._step_columns().as_dicts(self.buffers.first)
        for row, info in self.reset_infos.items():
            infos[row]["reset_info"] = snapshot(info)
        return infos

    # The real envs.

    def real_row(self, row: int) -> GymRow:
        gym_row = self.real.row(row, reset=False)
        if self.is_loaded[row]:
            self.write_row(row, gym_row.env.unwrapped)
            for limit in time_limits_of(gym_row):
                limit._elapsed_steps = self.steps_of(row)
        return gym_row

    def load_rows(self, rows: GymRows) -> bool:
        if rows.never_reset or rows.unknown_rows():
            return False
        for row, gym_row in self.real.rows.items():
            counts = [limit._elapsed_steps for limit in time_limits_of(gym_row)]
            self._load(row, gym_row, counts[0] if counts else 0)
        self.never_reset.clear()
        return self.obstacle is None


def _id_if_shared(core: Any, name: str) -> int | None:
    """Return the id of a mutable attribute if anything besides its env refers to it."""
    own = vars(core)
    if name not in own or name == "model" or is_immutable(own[name]):
        return None
    return id(own[name]) if sys.getrefcount(own[name]) > _references_of_the_unshared() else None


def _references_of_the_unshared() -> int:
    own = {"name": object()}
    return sys.getrefcount(own["name"])


def _expect_own_methods(core: Any) -> None:
    kind = type(core)
    for name, value in vars(core).items():
        if callable(value) and hasattr(kind, name):
            raise NoTwinError(f"its {name} has been replaced")
