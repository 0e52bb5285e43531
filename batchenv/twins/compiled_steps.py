"""A twin with compiled steps, whose episodes are started by the real envs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.core.buffers import Buffers
from batchenv.core.layout import Layout
from batchenv.core.reset import ResetRequest
from batchenv.core.step_options import StepOptions
from batchenv.envs.native.blueprint import Blueprint
from batchenv.envs.native.rows import CompiledRows
from batchenv.twins.base import Twin
from batchenv.twins.real_envs import RealEnvs
from batchenv.twins.real_resets import RealResetTwin


class StepRules:
    """An env's compiled step, and the conversions between a row's record ``s`` and the real env.

    The observation of ``blueprint`` may omit the leaves of the real observation that no step
    changes.
    """

    blueprint: Blueprint
    settings: Mapping[str, Any] = {}  # as in `RealResetTwin`
    pure_methods: Sequence[str] = ()
    # If true, the compiled `reset` handles the resets that have neither a seed nor options.
    can_reset = False

    def __init__(self, real: RealEnvs) -> None:
        self.real = real

    def load(self, s: np.ndarray, core: Any) -> None:
        """Fill in ``s``, which starts with only its steps set. This may raise ``NoTwinError``."""
        raise NotImplementedError

    def write(self, s: np.ndarray, core: Any) -> None:
        raise NotImplementedError

    def unchanging_leaves(self, core: Any) -> list[Any]:
        """Return the leaves of the current observation that the blueprint omits."""
        return []

    def finish_resets(self, twin: CompiledStepTwin, rows: np.ndarray) -> None:
        """Finish the resets of ``rows``, after the compiled part has run."""


class CompiledStepTwin(RealResetTwin):
    def __init__(
        self,
        make_rules: Callable[[RealEnvs], StepRules],
        real: RealEnvs,
        seeds: Sequence[int | None],
        threads: int | None,
        copy: bool,
    ) -> None:
        self._make_rules, self._threads = make_rules, threads
        self._rules = rules = make_rules(real)
        self.pure_methods = rules.pure_methods
        blueprint = rules.blueprint
        limit = real.time_limit
        self.games = CompiledRows(
            blueprint, blueprint.ob_space, len(seeds), limit, {}, threads, True
        )
        self.memory = self.games.memory
        super().__init__(real, seeds)
        self._has_float_actions = any(leaf.dtype.kind == "f" for leaf in self.ac_layout.leaves)

    def bind(self, buffers: Buffers) -> None:
        super().bind(buffers)
        names = [leaf.name for leaf in self.ob_layout.leaves]
        compiled = Layout(self.games.ob_space, "observation").leaves
        places = [names.index(leaf.name) for leaf in compiled]
        self._other_leaves = [place for place in range(len(names)) if place not in places]
        self.games.bind(buffers.with_leaves(places))

    def make_like_new(self) -> Twin:
        return CompiledStepTwin(self._make_rules, self.real, self._first_seeds, self._threads, True)

    def release(self) -> None:
        self.games.close()

    def why_not_to_step(self, casts_actions: bool) -> str | None:
        if self._has_float_actions and not casts_actions:
            return "compiled code needs actions in their space's dtype, and these have another one"
        return super().why_not_to_step(casts_actions)

    def settings(self) -> Mapping[str, Any]:
        return self._rules.settings

    def step_rows(self, actions: list[np.ndarray], options: StepOptions) -> None:
        buffers = self.buffers
        # The compiled code writes every row's observation, even for a held row whose new episode
        # could not be loaded. Keep the observations of such rows.
        kept = [leaf[~self.is_loaded] for leaf in buffers.ob] if self.obstacle else []
        self.games.step(actions, StepOptions(options.held, autoreset=False))
        for leaf, values in zip(buffers.ob, kept, strict=False):
            leaf[~self.is_loaded] = values
        for place in self._other_leaves:
            np.copyto(buffers.last_ob[place], buffers.ob[place], where=buffers.waiting)

    def step_infos(self) -> Mapping[str, np.ndarray]:
        return self.games.present_infos()

    def reset_without_real_envs(self, request: ResetRequest) -> list[int]:
        if not self._rules.can_reset or self.obstacle is not None:
            return request.rows
        own = request.mask & self.is_loaded
        for row in () if request.is_plain else request.rows:
            own[row] &= request.seeds[row] is None and not request.options[row]
        rows = own.nonzero()[0]
        if len(rows):
            self.games.reset_games(own)
            self._rules.finish_resets(self, rows)
        return (request.mask > own).nonzero()[0].tolist()  # type: ignore[no-any-return]

    def load_row(self, row: int, core: Any, steps: int, info: Mapping[str, Any]) -> None:
        record = np.zeros((), self.memory.blueprint.record)
        record["steps"] = steps
        self._rules.load(record, core)
        self.memory.write(row, record)
        for place, leaf in zip(
            self._other_leaves, self._rules.unchanging_leaves(core), strict=True
        ):
            self.buffers.ob[place][row] = leaf

    def write_row(self, row: int, core: Any) -> None:
        self._rules.write(self.memory.read(row), core)

    def steps_of(self, row: int) -> int:
        block, lane = divmod(row, self.memory.blueprint.lanes)
        return int(self.memory.blocks["steps"][block, lane])
