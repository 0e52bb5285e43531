"""The real envs that have replaced a twin, and their switch back to it after a restore."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.core.backend import Backend
from batchenv.core.calls import SET_PARAMS
from batchenv.core.row_calls import RowCall
from batchenv.core.step_options import StepOptions
from batchenv.interop.gym_rows import GymRows
from batchenv.twins.harmless_calls import changes_nothing
from batchenv.twins.real_envs import RealEnvs

_log = logging.getLogger("batchenv")

PARAM_CALLS = ("get_params", "get_next_params", "set_params", "check_params")


class Replaceable(Backend):
    """The part of a twin that its real envs use, in order to switch back to it."""

    pure_methods: Sequence[str] = ()  # the real env's methods that have no side effects
    params: Any = None  # an object with the methods of `PARAM_CALLS`, if the rows have parameters

    def load_from(self, rows: GymRows) -> bool:
        """Load every row from its real env. Return False if the twin cannot represent one."""
        raise NotImplementedError

    def release(self) -> None:
        """Free what the twin holds, but not the real envs."""


class HandedOverRows(GymRows):
    """Real envs that have replaced a twin.

    After a checkpoint of real envs has been restored, they replace it only until the next step.
    They are needed that long because they hold the infos of the last step. ``next_twin`` then loads
    from them, and takes over again.
    """

    next_twin: Replaceable | None = None

    def __init__(self, envs: list[Any], real: RealEnvs, seeds: list[int | None]) -> None:
        super().__init__(envs, None, seeds, real.make_again)
        self._real = real

    def give_back(self) -> Replaceable | None:
        """Switch back to the twin and return it, or return ``None`` if that is not possible."""
        twin, self.next_twin = self.next_twin, None
        if twin is None:
            return None
        if not twin.load_from(self):
            _log.info(
                "the twin of %s cannot represent the state of the restored envs", self._real.name
            )
            self.why_no_twin = "it cannot represent the state of the restored envs"
            twin.release()
            return None
        self.replace_with(twin)
        return twin

    def step(self, actions: list[np.ndarray], options: StepOptions) -> None:
        if self.next_twin is not None:
            keeps_infos = options.held is not None and (options.held & ~self.buffers.waiting).any()
            if not keeps_infos and (twin := self.give_back()) is not None:
                twin.step(actions, options)
                return
        super().step(actions, options)

    def call(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        twin = self.next_twin
        if twin is not None and twin.params is not None and method in PARAM_CALLS:
            if method == SET_PARAMS or method == "get_params":
                twin = self.give_back()
            if twin is not None:
                return twin.call(method, args, kwargs)
        is_call = args or kwargs or callable(self.rows[0].peek(method))
        if method == "set_attr" or self.rows[0].has_attribute(method):
            self._note(
                RowCall("call", (method, (), {})) if is_call else RowCall("peek", (method,)), 0
            )
        return super().call(method, args, kwargs)

    def call_real_envs(self, calls: Sequence[RowCall | None]) -> list[Any]:
        for row, call in enumerate(calls):
            if call is not None:
                self._note(call, row)
        return super().call_real_envs(calls)

    def _note(self, call: RowCall, row: int) -> None:
        """Cancel the switch back to the twin if ``call`` may change or expose the env's state."""
        twin = self.next_twin
        if twin is not None and not changes_nothing(call, self.rows[row], twin.pure_methods):
            self.keep_for_good()

    def keep_for_good(self) -> None:
        """Cancel any planned switch back to the twin, so that the real envs stay in use."""
        twin, self.next_twin = self.next_twin, None
        if twin is not None:
            twin.release()

    def close(self) -> None:
        self.keep_for_good()
        super().close()
        if self._real.owns_sample:
            self._real.sample.env.close()
