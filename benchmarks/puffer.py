"""Beside PufferLib, where it can be imported. It builds from source, so no extra installs it."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import itertools
import os
import tempfile
import time
from functools import partial
from typing import Any

import batchenv
from batchenv.core.gym_spaces import from_gym_space
from batchenv.pool.cores import usable_cores
from batchenv.registry.ids import gym_maker
from batchenv.tools import compare
from benchmarks.case import Case, Target
from benchmarks.peers import Entry
from benchmarks.stepping import CARTPOLE, PONG, ours

OURS, SHARING, PUFFER = "batchenv", "batchenv, copy=False", "PufferLib"


def _module(name: str) -> Any:
    here = os.getcwd()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)  # importing it leaves a link there
        try:
            return importlib.import_module(f"pufferlib.{name}")
        finally:
            os.chdir(here)


def _steps(envs: Any, num: int) -> Entry:
    with contextlib.closing(envs):
        envs.reset(seed=0)
        actions = itertools.cycle(
            compare.action_cycle(from_gym_space(envs.single_action_space), num)
        )
        yield (lambda: envs.step(next(actions))), num


@contextlib.contextmanager
def in_c(num: int) -> Entry:
    yield from _steps(_module("ocean.cartpole.cartpole").Cartpole(num, report_interval=128), num)


@contextlib.contextmanager
def in_workers(id: str, num: int, workers: int) -> Entry:
    wrap, make_one = _module("emulation").GymnasiumPufferEnv, gym_maker(id)
    envs = _module("vector").make(
        lambda buf=None, seed=0: wrap(make_one(), buf=buf),
        backend="Multiprocessing",
        num_envs=num,
        num_workers=workers,
        batch_size=num,
        overwork=True,  # or it refuses more workers than physical cores
    )
    yield from _steps(envs, num)


@contextlib.contextmanager
def rest() -> Entry:
    """Its idle workers spin for half a second, which would slow the next turn."""
    yield partial(time.sleep, 0.3), 1


def pools(id: str, num: int) -> Case:
    contestants, targets = {OURS: ours(id, num, None)}, []
    # Its caller spins too, so it may do best with a core to spare.
    for workers in {usable_cores(), max(1, usable_cores() // 2)}:
        name = f"{PUFFER}, workers={workers}"
        contestants |= {name: partial(in_workers, id, num, workers), f"a rest ({workers})": rest}
        targets.append(Target(OURS, name, None))
    return Case(contestants, targets, round_seconds=0.3)


def compiled(num: int) -> Case:
    build = partial(batchenv.make, f"native/{CARTPOLE}", num, 0)
    contestants = {
        OURS: partial(compare.batch_steps, build),
        SHARING: partial(compare.batch_steps, partial(build, copy=False)),  # as PufferLib does
        PUFFER: partial(in_c, num),
    }
    targets = [Target(name, PUFFER, None) for name in (OURS, SHARING)]
    return Case(contestants, targets, round_seconds=0.1)


_CASES = {
    "puffer-cartpole-64": partial(pools, CARTPOLE, 64),
    "puffer-pong-8": partial(pools, PONG, 8),
    "puffer-compiled-16": partial(compiled, 16),
    "puffer-compiled-4096": partial(compiled, 4096),
}
CASES = _CASES if importlib.util.find_spec("pufferlib") else {}
