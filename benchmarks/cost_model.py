"""Fits the time of a step to env time, bytes and the number of parts, and extrapolates."""

from __future__ import annotations

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import batchenv
from batchenv.cli.terminal import table
from batchenv.pool.cores import usable_cores
from batchenv.testing import TimingEnv
from batchenv.types import Discrete, TensorType
from benchmarks.case import brief

_ROWS = 8
_ROW_BYTES = (16, 50_000, 400_000)
_ROW_SECONDS = (0.0, 0.0003, 0.002)
_NETWORK_SECONDS_PER_BYTE = 8 / 10e9  # assumed: 10 Gbit/s into the caller
_WORKLOADS = {
    "CartPole": (10e-6, 16),
    "MuJoCo-like": (100e-6, 3000),
    "Preprocessed Pong": (500e-6, 28_224),
    "Raw Pong": (400e-6, 100_800),
    "A slow simulator": (20e-3, 28_224),
}


class Burner(TimingEnv):
    """Keeps a core busy for a set time for each row, and changes every byte of its observation."""

    def __init__(self, row_bytes: int, rows: range) -> None:
        super().__init__(TensorType(Discrete(256, "uint8"), (row_bytes,)), num=len(rows))
        self._seconds, self._ob = 0.0, self.observe()[1]

    def burn(self, seconds: list[float]) -> None:
        self._seconds = sum(seconds)

    def act(self, ac: Any) -> None:
        end = time.thread_time() + self._seconds
        self._ob[:] = self._ob[0, 0] ^ 1
        while time.thread_time() < end:
            pass


class Model(NamedTuple):
    round_trip: float
    per_part: float
    per_byte: float
    slowdown: float

    def seconds(self, parts: int, size: float, env_seconds: float) -> float:
        return float(np.dot(self, [1, parts, size, env_seconds]))


def _step_seconds(env: batchenv.Env) -> float:
    ac, times = np.zeros(env.num, np.int64), []
    while sum(times) < brief(0.5, 0) or len(times) < brief(20, 1):
        start = time.perf_counter()
        env.act(ac)
        env.observe()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _fit(build: Callable[..., batchenv.Env], counts: tuple[int, ...]) -> tuple[Model, np.ndarray]:
    terms, times = [], []
    for parts, row_bytes in itertools.product(counts, _ROW_BYTES):
        with build(partial(Burner, row_bytes), _ROWS, parts) as env:
            for seconds in _ROW_SECONDS:
                env.callmethod("burn", [seconds] * _ROWS)
                rows_per_core = math.ceil(_ROWS / min(parts, usable_cores()))
                terms.append([1, parts, row_bytes * _ROWS, seconds * rows_per_core])
                times.append(_step_seconds(env))
    relative = np.array(terms) / np.array(times)[:, None]  # so that each point counts alike
    kept = np.ones(4, bool)
    for _ in kept:  # a cost that comes out negative is too small to see, and is dropped
        weights = np.linalg.lstsq(relative * kept, np.ones(len(times)), rcond=None)[0] * kept
        kept &= weights >= 0
    return Model(*weights), np.abs(relative @ weights - 1)


def fit_and_predict() -> str:
    from batchenv.pool.cluster.connection import RayLease

    fits = {"pool": _fit(batchenv.PoolEnv, brief((1, 2, 4, 8), (1,)))}
    with contextlib.closing(RayLease("local")):
        fits["Ray"] = _fit(partial(batchenv.RayEnv, workers=1), brief((1, 2, 4), (1,)))
    lines = [
        f"{name}: {model.round_trip * 1e6:.0f} us + {model.per_part * 1e6:.0f} us a part + "
        f"{model.per_byte * 1e9:.2f} ns a byte + {model.slowdown:.2f} x env time; over "
        f"{len(errors)} points the median error is {np.median(errors):.0%}, the worst "
        f"{errors.max():.0%}"
        for name, (model, errors) in fits.items()
    ]
    pool, ray = fits["pool"][0], fits["Ray"][0]
    rows = [("predicted steps/s, 8 rows a core", "1 core", "64 cores", "32 hosts of 64")]
    for name, (seconds, size) in _WORKLOADS.items():
        one_host = pool.seconds(64, 512 * size, 8 * seconds)
        all_bytes = 32 * 512 * size
        cluster = ray.seconds(32, all_bytes, one_host) + all_bytes * _NETWORK_SECONDS_PER_BYTE
        rates = (1 / seconds, 512 / one_host, 32 * 512 / cluster)
        rows.append((name, *(f"{float(f'{rate:.2g}'):,.0f}" for rate in rates)))
    return "\n".join([*lines, table(rows)])
