"""Moves a running batch of real envs into worker processes, if timing shows that to be faster.

The envs start in the program's own process, and their steps are timed as the program takes them.
The workers are forked, so each gets its envs in exactly their current state, whatever their class.
Envs are moved only if they have no *ties*, that is, if they share no state with the rest of the
program.
"""

from __future__ import annotations

import functools
import os
import sys
import warnings
from typing import Any

from batchenv.adapters.sharing_cores import learner_has_threads
from batchenv.checkpoints.kinds import package_of
from batchenv.core.batch import Batch
from batchenv.core.env import Env
from batchenv.interop.gym_api import GymRow
from batchenv.interop.gym_rows import GymRows
from batchenv.interop.isolation import Ties, part_held_elsewhere, ties_of_layers
from batchenv.pool.cores import usable_cores
from batchenv.pool.env import PoolEnv
from batchenv.registry.placement import best_workers, transfer_seconds

_MIN_STEPS, _MIN_SECONDS = 12, 0.03  # how long to time the envs
_INFO_SECONDS = 6e-6  # the time to send one row's info from a worker
# The cost of a step in workers, beyond the pool's round trip. A learner's threads increase it.
_HANDICAP_SECONDS, _HANDICAP_BESIDE_THREADS = 100e-6, 250e-6
# Packages whose objects can be forked: the logs, files and idle renderers that a library's wrapper
# or env may hold. SB3's `Monitor` flushes every line. A file in a user's class counts as a tie, so
# such an env is ruled out before this check.
_SURVIVE_A_FORK = ("logging", "_io", "_csv", "csv", "stable_baselines3", "gymnasium")
# The constants that each `Mover`'s envs read, by the mover's id. A forked worker inherits a copy.
_constants: dict[int, list[tuple[Any, str]]] = {}


def why_tied(envs: list[Any]) -> tuple[str | None, Ties]:
    """Return why these new envs must stay in this process, or ``None``, and their ``Ties``.

    The list ``envs`` must be the caller's only reference to them.
    """
    ties = Ties(is_function=False)
    if (reason := _why_code_is_tied(envs, ties)) is not None:
        return reason, ties
    if (part := part_held_elsewhere(envs)) is not None:
        return f"the program keeps a reference to an env's {part}", ties
    return None, ties


def _why_code_is_tied(envs: list[Any], ties: Ties) -> str | None:
    for env in envs:
        row = GymRow(env, None)
        if row.render_mode == "human":
            return "the envs have windows"
        ties_of_layers(row.layers(), ties)
    return ties.reason and f"an env {ties.reason}"


class Mover:
    """Times the steps of a batch, and moves it to workers when that is faster.

    ``reason`` says why the batch may not be moved, or is ``None``.
    """

    def __init__(self, reason: str | None, ties: Ties) -> None:
        self.reason = reason
        if sys.platform != "linux" or not hasattr(os, "fork"):
            self.reason = "moving them needs fork, which is safe only on Linux"
        self.is_timing = self.reason is None
        self._constants = ties.constants
        self._values: list[Any] = []
        self._steps = -1  # the first step warms up, and is not timed
        self._seconds = 0.0

    def forbid(self, reason: str) -> None:
        if self.is_timing:
            self.reason, self.is_timing = reason, False

    def note_step(self, seconds: float) -> None:
        self._steps += 1
        self._seconds += seconds if self._steps else 0

    def move_if_worth_it(self, batch: Batch) -> PoolEnv | None:
        """Return a pool that replaces ``batch``, or ``None`` if it should not move now."""
        if self._steps < _MIN_STEPS or self._seconds < _MIN_SECONDS:
            return None
        rows = batch._backend
        seconds = self._seconds / self._steps
        self.is_timing = False
        if not isinstance(rows, GymRows):
            return None
        self.reason = _obstacle_in(rows)
        if self.reason is not None:
            return None
        handicap = _HANDICAP_BESIDE_THREADS if learner_has_threads() else _HANDICAP_SECONDS
        per_row = transfer_seconds(batch) + _INFO_SECONDS + handicap / batch.num
        workers = best_workers(
            seconds / batch.num, per_row, batch.num, min(usable_cores(), batch.num)
        )
        if not workers:
            self.reason = (
                f"a step of all the envs takes {seconds * 1e6:,.0f} µs, too short for workers"
            )
            return None
        return self._fork(rows, workers)

    def _fork(self, rows: GymRows, workers: int) -> PoolEnv:
        _constants[id(self)] = self._constants
        self._values = [getattr(owner, name, None) for owner, name in self._constants]
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python and JAX warn about forks with threads
                make = functools.partial(_share_of, rows)
                pool = PoolEnv(make, rows.num, workers, timeout=None, start_method="fork")
        finally:
            del _constants[id(self)]
        rows.abandon()
        return pool

    def pass_on_constants(self, pool: PoolEnv) -> None:
        """Update the workers' copy of any constant that the envs read and the program has set."""
        for index, (owner, name) in enumerate(self._constants):
            if (value := getattr(owner, name, None)) is not self._values[index]:
                pool._apply(functools.partial(_assign, id(self), index, value))
                self._values[index] = value


def _obstacle_in(rows: GymRows) -> str | None:
    for row, state in zip(rows.rows, rows.checkpoints.states, strict=True):
        for path in state.inventory.in_place:
            return (
                f"an env shares its {path.partition('.')[2] or path} with the rest of the program"
            )
        if getattr(row.peek("mujoco_renderer"), "viewer", None) is not None:
            return "an env has drawn with OpenGL, which does not survive a fork"
        for value in state.inventory.unsaved.values():
            if not callable(value) and package_of(type(value)) not in _SURVIVE_A_FORK:
                return f"an env has a {type(value).__name__}, which may not survive a fork"
    return None


def _share_of(rows: GymRows, share: range) -> Env:
    return Batch(rows.share(share), copy=True)


def _assign(key: int, index: int, value: Any, env: Env) -> None:
    setattr(*_constants[key][index], value)
