"""Chooses between this process and a pool, by timing a spare env."""

from __future__ import annotations

import functools
import itertools
import logging
import math
import random
import time
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from batchenv.core.env import Env
from batchenv.core.layout import Layout
from batchenv.core.random_actions import random_actions
from batchenv.errors import BatchEnvError, SubprocError
from batchenv.pool.cores import usable_cores
from batchenv.pool.group import UnpicklableFactoryError

Factory = Callable[[range], Env]
Pool = Callable[[Factory, "int | None"], Env]

_log = logging.getLogger("batchenv")

_PROBE_SECONDS = 0.03
_PROBE_STEPS = 200

# What a step through the pool costs beyond the env's own time, rounded well up so that a close
# call stays in-process.
_ROUND_TRIP_SECONDS = 60e-6
_SECONDS_PER_WORKER = 20e-6
_SECONDS_PER_BYTE = 0.2e-9
_SECONDS_PER_OBJECT = 20e-6
# The cost of a batch of one, which a larger batch pays once rather than for each row.
_BATCH_SECONDS = 2e-6


class _DiffersInWorkerError(BatchEnvError):
    pass


class _Timing(NamedTuple):
    seconds: float  # of one step
    transfer_seconds: float
    steps: int
    checksum: int


def place(
    make: Factory, make_spare: Callable[[], Env], num: int, pool: Pool, wants_pool: bool = False
) -> Env:
    """Build ``num`` rows wherever they step fastest, provided that the results are the same.

    ``make_spare`` builds one seeded row, and ``pool(make, workers)`` builds a pool. With
    ``wants_pool``, the rows go to one even if it is slower.
    """
    cores = min(usable_cores(), num)
    trial = _try_out(make_spare) if cores > 1 or wants_pool else None
    workers = best_workers(trial.seconds, trial.transfer_seconds, num, cores) if trial else 0
    if workers or wants_pool:
        workers = workers or cores
        try:
            if trial is None:
                return pool(make, workers)
            try:
                return pool(functools.partial(_make_if_same, make, make_spare, trial), workers)
            except _DiffersInWorkerError:
                if _repeats(make_spare, trial):
                    raise
                return pool(make, workers)  # it differs here too, so there is nothing to keep
        except (UnpicklableFactoryError, SubprocError, _DiffersInWorkerError) as error:
            _log.warning("the env stays in this process, because in a worker: %s", str(error))
    return make(range(num))


def _make_if_same(make: Factory, make_spare: Callable[[], Env], trial: _Timing, rows: range) -> Env:
    if rows.start == 0 and not _repeats(make_spare, trial):
        raise _DiffersInWorkerError(
            "it gives other results. It seems to depend on state of this process, such as a "
            "module's variable or a global random generator. Pass that as an argument instead"
        )
    return make(rows)


def best_workers(step_seconds: float, transfer_seconds: float, num: int, cores: int) -> int:
    """The fastest number of workers, or 0, given what one row costs to step and to move."""

    def cost(workers: int) -> float:
        if workers == 0:
            return num * step_seconds
        overhead = _ROUND_TRIP_SECONDS + workers * _SECONDS_PER_WORKER + num * transfer_seconds
        return 1.15 * math.ceil(num / workers) * step_seconds + overhead  # cores slow each other

    return min([0, *range(2, cores + 1)], key=cost)


def _repeats(make_spare: Callable[[], Env], trial: _Timing) -> bool:
    again = _try_out(make_spare, trial.steps)
    return again is not None and again.checksum == trial.checksum


def _try_out(make_spare: Callable[[], Env], steps: int | None = None) -> _Timing | None:
    """Take ``steps`` random steps, or what fits the time allowed. ``None`` if the env refuses."""
    states = random.getstate(), np.random.get_state()  # some envs draw from these
    try:
        with make_spare() as env:
            try:
                return _walk(env, steps)
            except Exception:
                return None
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def _walk(env: Env, steps: int | None) -> _Timing:
    layout, checksum, times = Layout(env.ob_space, "observation"), 0, []
    for ac in itertools.islice(random_actions(env.ac_space, 1, 0), steps or _PROBE_STEPS):
        start = time.perf_counter()
        env.act(ac)
        times.append(time.perf_counter() - start)
        rew, ob, first = env.observe()
        for array in (rew, first, *layout.flatten(ob)):
            checksum = checksum if array.dtype == object else zlib.crc32(array.tobytes(), checksum)
        if steps is None and sum(times[1:]) > _PROBE_SECONDS:  # the first step warms up
            break
    seconds = float(np.median(times[1:])) - _BATCH_SECONDS
    return _Timing(seconds, _transfer_seconds(env), len(times), checksum)


def _transfer_seconds(env: Env) -> float:
    leaves = Layout(env.ob_space, "observation").leaves + Layout(env.ac_space, "action").leaves
    return sum(
        _SECONDS_PER_OBJECT
        if leaf.is_object
        else math.prod(leaf.shape) * leaf.dtype.itemsize * _SECONDS_PER_BYTE
        for leaf in leaves
    )
