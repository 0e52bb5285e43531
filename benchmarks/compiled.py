"""The compiled envs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np

import batchenv
from batchenv.envs import games
from batchenv.tools import compare
from batchenv.types import Discrete, TensorType, discrete_scalar
from benchmarks import peers
from benchmarks.case import Case, Target
from examples.gridworld import PARTNER, RED, SIGHT, VIEW, Rendezvous, can_move

OURS, NUMPY, ENVPOOL, COPY = "batchenv", "Gymnasium (NumPy)", "EnvPool", "copying the frames"
PACKED = "one vector"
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
    contestants = {OURS: ours(name, num), ENVPOOL: partial(compare.envpool_steps, name, num)}
    targets = [Target(OURS, ENVPOOL, 20)]
    if name == "CartPole-v1":
        contestants[NUMPY] = partial(numpy_cartpole, num)
        targets.append(Target(OURS, NUMPY, 15 if num == 16 else 8))
    return Case(contestants, targets, round_seconds=0.1)


def pixels(name: str) -> Case:
    contestants = {OURS: ours(name, 256), COPY: partial(frame_copies, 256)}
    return Case(contestants, [Target(OURS, COPY, 0.5)], round_seconds=0.1)


class Packed(Rendezvous):
    """The same game with one vector for an observation, and no info."""

    ob_space = TensorType(Discrete(5, "uint8"), (VIEW * VIEW + 6,))
    info = {}
    write_info = None

    def write_ob(s, ob):
        for agent in range(2):
            left, top = s.x[agent] - SIGHT, s.y[agent] - SIGHT
            for y in range(VIEW):
                for x in range(VIEW):
                    ob[agent, y * VIEW + x] = s.grid[top + y, left + x]
            x, y = s.x[1 - agent] - left, s.y[1 - agent] - top
            if 0 <= x < VIEW and 0 <= y < VIEW:
                ob[agent, y * VIEW + x] = PARTNER
            for move in range(5):
                ob[agent, VIEW * VIEW + move] = can_move(s, agent, move)
            ob[agent, -1] = s.goal - RED


def gridworld(num: int) -> Case:
    contestants = {
        name: partial(compare.batch_steps, partial(kind, num, 0))
        for name, kind in ((OURS, Rendezvous), (PACKED, Packed))
    }
    return Case(contestants, [Target(OURS, PACKED, 0.8)], round_seconds=0.1)


@contextlib.contextmanager
def setting(make: Callable[[], Any], method: str, field: str) -> peers.Entry:
    with make() as env:
        values = np.array([state[field] for state in env.get_state()])
        yield (lambda: env.callmethod(method, **{field: values})), env.num


def setters(id: str, param: str, field: str) -> Case:
    make = partial(batchenv.make, id, 4096, 0)
    contestants = {
        "a step": partial(compare.batch_steps, make),
        "set_params": partial(setting, make, "set_params", param),
        "set_state": partial(setting, make, "set_state", field),
    }
    targets = [Target(name, "a step", 0.5) for name in ("set_params", "set_state")]
    return Case(contestants, targets, round_seconds=0.1)


CASES = {
    **{f"native-gridworld-{num}": partial(gridworld, num) for num in (256, 4096)},
    "native-set-gridworld": partial(
        setters, "native/examples.gridworld:Rendezvous", "size", "goal"
    ),
    "native-set-CartPole": partial(setters, "native/CartPole-v1", "gravity", "theta"),
    **{
        f"native-{name}-{num}": partial(classic, name, num)
        for name in games.CLASSES
        if name not in PIXELS
        for num in (16, 4096)
    },
    **{f"native-{name}-256": partial(pixels, name) for name in PIXELS},
}
