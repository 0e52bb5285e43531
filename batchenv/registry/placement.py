"""Puts rows in this process, in a pool or on a cluster. It may time a spare env to choose."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batchenv.core.env import Env
from batchenv.core.layout import Layout
from batchenv.core.random_actions import random_actions
from batchenv.errors import (
    BatchEnvError,
    SubprocError,
    UsageError,
    WorkerTimeoutError,
    whole_number,
)
from batchenv.pool.cluster.env import RayEnv
from batchenv.pool.cores import usable_cores
from batchenv.pool.env import DEFAULT_TIMEOUT, PoolEnv
from batchenv.pool.group import UnpicklableFactoryError, check_limits
from batchenv.system.trial import TrialTimeout, leaving_no_trace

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


@dataclass(frozen=True)
class Placement:
    """The arguments of ``make`` that say where the rows go."""

    workers: Any
    copy: bool
    timeout: float | None
    restarts: int
    start_method: str | None
    cluster: str | None

    def __post_init__(self) -> None:
        if self.workers not in ("auto", None):
            if isinstance(self.workers, str):
                raise UsageError(f"workers must be 'auto', None or a number; got {self.workers!r}")
            whole_number("workers", self.workers, 0)
        check_limits(self.timeout, self.restarts, self.workers if self.cluster is None else None)
        if self.cluster is not None and self.start_method is not None:
            raise UsageError("start_method is for a local pool; drop it, or drop cluster")

    @property
    def is_left_to_us(self) -> bool:
        """Whether nothing has been asked for that takes a pool, or that rules one out."""
        asks_for_a_pool = self.restarts or self.start_method or self.cluster
        return (
            self.workers == "auto"
            and not asks_for_a_pool
            and self.timeout in (DEFAULT_TIMEOUT, None)
        )

    def put(self, make: Factory, name: str, num: int, agents: int, *, stays_here: bool) -> Env:
        """Build ``num`` rows. With ``stays_here``, ``workers="auto"`` means this process."""

        def pool(make_rows: Factory, workers: int | None) -> Env:
            options = self.copy, self.timeout, self.restarts, self.start_method
            return PoolEnv(make_rows, num, workers, *options, agents=agents)

        if self.cluster is not None:
            each = None if self.workers == "auto" else self.workers
            limits: dict[str, Any] = {"timeout": self.timeout, "restarts": self.restarts}
            return RayEnv(
                make, num, None, each, address=self.cluster, agents=agents, copy=self.copy, **limits
            )
        if self.workers != "auto":
            return make(range(num)) if self.workers == 0 else pool(make, self.workers)
        if self.restarts:
            return pool(make, None)
        if stays_here:
            if self.timeout not in (DEFAULT_TIMEOUT, None):
                _log.warning(
                    "%s steps in this process, so its timeout needs workers=1 or more", name
                )
            return make(range(num))
        return _place(make, num, pool, self.timeout)


def _place(make: Factory, num: int, pool: Pool, timeout: float | None) -> Env:
    """Build ``num`` rows wherever they step fastest, provided that the results are the same.

    A timeout of the user's own needs a pool, so the rows then go to one even if it is slower.
    """
    cores = min(usable_cores(), num)
    wants_pool = timeout not in (DEFAULT_TIMEOUT, None)
    try_out = functools.partial(_try_out, functools.partial(make, range(1)), timeout)
    try:
        trial = try_out() if cores > 1 or wants_pool else None
    except TrialTimeout:
        _log.warning(
            "a spare env hung for %g s, so the rows run in workers, where the timeout applies",
            timeout,
        )
        trial, wants_pool = None, True
    workers = best_workers(trial.seconds, trial.transfer_seconds, num, cores) if trial else 0
    if workers or wants_pool:
        workers = workers or cores
        try:
            if trial is None:
                return pool(make, workers)
            try:
                return pool(functools.partial(_make_if_same, make, trial), workers)
            except _DiffersInWorkerError:
                if _repeats(try_out, trial):
                    raise
                return pool(make, workers)  # it differs here too, so there is nothing to keep
        except WorkerTimeoutError:
            raise
        except (UnpicklableFactoryError, SubprocError, _DiffersInWorkerError) as error:
            _log.warning("the env stays in this process, because in a worker: %s", str(error))
    return make(range(num))


def _make_if_same(make: Factory, trial: _Timing, rows: range) -> Env:
    try_out = functools.partial(_try_out, functools.partial(make, range(1)), None)
    if rows.start == 0 and not _repeats(try_out, trial):
        raise _DiffersInWorkerError(
            "it returns different results. It seems to depend on state of this process, such as a "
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


def _repeats(try_out: Callable[[int], _Timing | None], trial: _Timing) -> bool:
    with contextlib.suppress(TrialTimeout):
        again = try_out(trial.steps)
        return again is not None and again.checksum == trial.checksum
    return False


def _try_out(
    make_spare: Callable[[], Env], timeout: float | None, steps: int | None = None
) -> _Timing | None:
    """Take ``steps`` random steps, or as many as fit the time allowed.

    Return ``None`` if the env raises, or reads standard input, which a worker does not have.
    """
    timing = None
    with leaving_no_trace(timeout) as stdin, contextlib.suppress(Exception), make_spare() as env:
        timing = _walk(env, steps)
    return None if stdin.was_read else timing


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
    return _Timing(seconds, transfer_seconds(env), len(times), checksum)


def transfer_seconds(env: Env) -> float:
    """Return what it takes to pass one row's action to a worker, and its observation back."""
    leaves = Layout(env.ob_space, "observation").leaves + Layout(env.ac_space, "action").leaves
    return sum(
        _SECONDS_PER_OBJECT
        if leaf.is_object
        else math.prod(leaf.shape) * leaf.dtype.itemsize * _SECONDS_PER_BYTE
        for leaf in leaves
    )
