"""The base of twins that are compiled envs."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from batchenv.core.calls import KEEP_LAST_FRAMES, LAST_FRAMES
from batchenv.core.info import with_frames
from batchenv.core.layout import Reals
from batchenv.core.per_row import per_row
from batchenv.core.reset import ResetRequest
from batchenv.core.traits import Traits
from batchenv.envs.accelerated import pcg
from batchenv.envs.accelerated.original import Original
from batchenv.envs.native.base import NativeEnv

_OWN_CALLS = (
    *("restart", "render", "get_state", "set_state", KEEP_LAST_FRAMES, LAST_FRAMES),
    *("get_params", "get_next_params", "set_params", "check_params"),
)


class CompiledTwin(NativeEnv, changes=()):
    """A subclass has the functions of a compiled env, which draw their chances from ``pcg``."""

    _kept_state: ClassVar[dict[str, Any]] = pcg.FIELDS
    _stack_traits = Traits(reals=Reals.ANY, counts_moves=True, can_hold=True, is_exact=True)
    varies_by_row: ClassVar[bool] = True  # whether every argument ends up in a parameter

    def __init__(
        self, original: Original, seeds: list[int], *, threads: int | None, copy: bool
    ) -> None:
        self._original = original
        self.ob_space = self._ob_space_of(original)
        self.ac_space = original.ac_space
        self.max_episode_steps = original.time_limit
        params = (
            self._params_by_row(len(seeds)) if original.varies else self.params_of(original.core)
        )
        super().__init__(len(seeds), seeds, threads=threads, copy=copy, **params)

    @classmethod
    def for_original(cls, original: Original) -> type[CompiledTwin]:
        """The class for this env, which may have its constants built in; or a refusal."""
        return cls

    def _ob_space_of(self, original: Original) -> Any:
        return original.ob_space

    def params_of(self, core: Any) -> dict[str, Any]:
        """The parameters that stand for a real env's arguments."""
        return {}

    def pose(self, core: Any, row: int) -> None:
        """Put a real env in the state of ``row``, as far as its ``render`` can tell."""
        raise NotImplementedError

    def has_state_of(self, core: Any, row: int) -> bool:
        """Whether what the observations do not show of ``row`` is as in a real env."""
        return True

    def _params_by_row(self, num: int) -> dict[str, Any]:
        original, rows = self._original, []
        for row in range(num):
            with contextlib.closing(original.make(row)) as env:
                is_alike = env.spec.max_episode_steps == original.time_limit and (
                    env.observation_space == original.env.observation_space
                )
                if not (self.varies_by_row and is_alike):
                    raise original.refusal(f"its rows cannot each have their own {original.varies}")
                rows.append(self.params_of(env.unwrapped))
        return {key: per_row([params[key] for params in rows]) for key in rows[0]}

    def _seed(self, games: np.ndarray, seeds: list[int]) -> None:
        for key, values in pcg.seeded(seeds).items():
            self._memory.put(key, games, values)

    def _expect_options(self, request: ResetRequest) -> None:
        """The real env ignores them."""

    def _advance(self, actions: list[np.ndarray]) -> None:
        self.act(actions[0])

    def get_info(self) -> list[dict[str, Any]]:
        infos = super().get_info()
        if self._has_no_infos():
            for row in self._buffers.first.nonzero()[0].tolist():
                infos[row]["reset_info"] = {}
        if self._original.render_mode != "rgb_array":
            return infos
        return with_frames(infos, self._frame, self._stack_progress)

    # Overriding `get_info` would otherwise take these short cuts away.
    _has_no_infos = NativeEnv._has_no_infos
    _info_columns = NativeEnv._info_columns

    def _frame(self, row: int) -> Any:
        return self._original.frame(row, self.pose)

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        if method in _OWN_CALLS:
            return super().callmethod(method, *args, **kwargs)
        return [self._original.constant(method)] * self.num

    def _state_kind(self) -> str:
        return f"the accelerated {self._original.name}"

    def _state_settings(self) -> dict[str, Any]:
        return self._original.settings()

    def _release(self) -> None:
        super()._release()
        self._original.close()
