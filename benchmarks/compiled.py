"""The compiled envs."""

from __future__ import annotations

import contextlib
import itertools
from functools import partial

import gymnasium
import numpy as np

import batchenv
from batchenv.envs import games
from batchenv.tools import compare
from batchenv.types import discrete_scalar
from benchmarks import peers
from benchmarks.case import Case, Target

OURS, NUMPY, ENVPOOL, COPY = "batchenv", "Gymnasium (NumPy)", "EnvPool", "copying the frames"
PIXELS = ("Snake-v0", "Breakout-v0")


@contextlib.contextmanager
def numpy_cartpole(num: int) -> peers.Entry:
    envs = gymnasium.make_vec("CartPole-v1", num, vectorization_mode="vector_entry_point")
    envs.reset(seed=0)
    actions = itertools.cycle(compare.action_cycle(discrete_scalar(2), num))
    yield (lambda: envs.step(next(actions))), num


@contextlib.contextmanager
def frame_copies(num: int) -> peers.Entry:
    yield np.ones((num, 64, 64, 3), np.uint8).copy, num


def ours(name: str, num: int) -> compare.Contestant:
    return partial(compare.batch_steps, partial(batchenv.make, f"native/{name}", num, 0))


def classic(name: str, num: int) -> Case:
    contestants = {OURS: ours(name, num), ENVPOOL: partial(peers.envpool_steps, name, num)}
    targets = [Target(OURS, ENVPOOL, 20)]
    if name == "CartPole-v1":
        contestants[NUMPY] = partial(numpy_cartpole, num)
        targets.append(Target(OURS, NUMPY, 15 if num == 16 else 8))
    return Case(contestants, targets, round_seconds=0.1)


def pixels(name: str) -> Case:
    contestants = {OURS: ours(name, 256), COPY: partial(frame_copies, 256)}
    return Case(contestants, [Target(OURS, COPY, 0.5)], round_seconds=0.1)


CASES = {
    **{
        f"native-{name}-{num}": partial(classic, name, num)
        for name in games.CLASSES
        if name not in PIXELS
        for num in (16, 4096)
    },
    **{f"native-{name}-256": partial(pixels, name) for name in PIXELS},
}
