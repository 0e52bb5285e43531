"""Chooses between this process and a pool, by timing a spare env."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable

import numpy as np

from batchenv import types_np
from batchenv.env import Env
from batchenv.layout import Layout
from batchenv.pool.cores import usable_cores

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


def choose_workers(make_one: Callable[[], Env], num: int) -> int:
    """The number of workers that should step ``num`` rows fastest, or 0 for this process."""
    cores = min(usable_cores(), num)
    if cores < 2:
        return 0
    states = random.getstate(), np.random.get_state()  # some envs draw from these
    try:
        with make_one() as env:
            try:
                seconds = _time_step(env)
            except Exception:  # some envs refuse random actions
                return 0
            return best_workers(seconds, _transfer_seconds(env), num, cores)
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def best_workers(step_seconds: float, transfer_seconds: float, num: int, cores: int) -> int:
    """The same choice, from what one row costs to step and to move between processes."""

    def cost(workers: int) -> float:
        if workers == 0:
            return num * step_seconds
        overhead = _ROUND_TRIP_SECONDS + workers * _SECONDS_PER_WORKER + num * transfer_seconds
        return 1.15 * math.ceil(num / workers) * step_seconds + overhead  # cores slow each other

    return min([0, *range(2, cores + 1)], key=cost)


def _time_step(env: Env) -> float:
    layout = Layout(env.ac_space, "action")
    batches = types_np.sample(env.ac_space, (_PROBE_STEPS, 1), np.random.default_rng(0))
    warm_up, *actions = layout.rows(layout.flatten(batches), _PROBE_STEPS)
    env.act(warm_up)
    marks = [time.perf_counter()]
    for ac in actions:
        env.act(ac)
        marks.append(time.perf_counter())
        if marks[-1] - marks[0] > _PROBE_SECONDS:
            break
    return float(np.median(np.diff(marks))) - _BATCH_SECONDS


def _transfer_seconds(env: Env) -> float:
    leaves = Layout(env.ob_space, "observation").leaves + Layout(env.ac_space, "action").leaves
    return sum(
        _SECONDS_PER_OBJECT
        if leaf.is_object
        else math.prod(leaf.shape) * leaf.dtype.itemsize * _SECONDS_PER_BYTE
        for leaf in leaves
    )
