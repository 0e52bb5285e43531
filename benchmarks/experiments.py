"""Checkpoints beside the simulators' own calls, and ``evaluate`` beside bare steps."""

from __future__ import annotations

import contextlib
import itertools
from functools import partial
from typing import Any

import numpy as np

import batchenv
from batchenv.core.random_actions import random_actions
from batchenv.tools import compare
from benchmarks import peers
from benchmarks.case import Case, Target, atari_rows, brief

OURS, OWN, BARE = "batchenv", "the simulator's own calls", "bare steps"


@contextlib.contextmanager
def round_trips(id: str, num: int, **options: Any) -> peers.Entry:
    with batchenv.make(id, num, 0, 0, **options) as env:
        env.act(next(random_actions(env.ac_space, num, 0)))
        yield lambda: batchenv.set_state(env, batchenv.get_state(env)), num


@contextlib.contextmanager
def ale_round_trips(id: str, num: int) -> peers.Entry:
    with batchenv.make(id, num, 0, 0) as env:
        emulators = env.callmethod("ale")
        yield lambda: [ale.restoreState(ale.cloneState(True)) for ale in emulators], num


@contextlib.contextmanager
def mujoco_round_trips(id: str, num: int) -> peers.Entry:
    import mujoco

    whole = mujoco.mjtState.mjSTATE_INTEGRATION

    def round_trip(model: Any, data: Any) -> None:
        state = np.empty(mujoco.mj_stateSize(model, whole))
        mujoco.mj_getState(model, data, state, whole)
        mujoco.mj_setState(model, data, state, whole)
        mujoco.mj_forward(model, data)

    with batchenv.make(id, num, 0, 0) as env:
        simulations = list(zip(env.callmethod("model"), env.callmethod("data"), strict=True))
        yield lambda: list(itertools.starmap(round_trip, simulations)), num


def atari() -> Case:
    id, num = "ALE/Breakout-v5", atari_rows()
    contestants = {
        OURS: partial(round_trips, id, num),
        "preprocessed": partial(round_trips, id, num, atari=True),
        OWN: partial(ale_round_trips, id, num),
    }
    return Case(contestants, [Target(OURS, OWN, 0.5), Target("preprocessed", OWN, 0.5)])


def mujoco(id: str) -> Case:
    contestants = {
        OURS: partial(round_trips, id, 64),
        "accelerated": partial(round_trips, id, 64, accelerate=True),
        OWN: partial(mujoco_round_trips, id, 64),
    }
    return Case(contestants, [Target(OURS, OWN, 0.5), Target("accelerated", OWN, 0.5)])


def growth(id: str, **options: Any) -> Case:
    sizes = {"100 rows": 100, "10,000 rows": brief(10_000, 200)}
    contestants = {name: partial(round_trips, id, num, **options) for name, num in sizes.items()}
    return Case(contestants, [Target("10,000 rows", "100 rows", 0.7)])


@contextlib.contextmanager
def evaluations(id: str, num: int, **options: Any) -> peers.Entry:
    """Only the steps of the episodes that were asked for count."""
    with batchenv.make(id, num, 0, **options) as env:
        actions = list(itertools.islice(random_actions(env.ac_space, num, 0), 997))

        def run() -> Any:
            each = itertools.cycle(actions)
            return batchenv.evaluate(env, lambda ob: next(each), brief(10, 1) * num)

        yield run, int(run().lengths.sum())


def evaluation(id: str, num: int, target: float = 0.8, **options: Any) -> Case:
    contestants = {
        OURS: partial(evaluations, id, num, **options),
        BARE: partial(compare.batch_steps, partial(batchenv.make, id, num, 0, **options)),
    }
    return Case(contestants, [Target(OURS, BARE, target)])


CASES = {
    "state-atari": atari,
    "state-halfcheetah": partial(mujoco, "HalfCheetah-v5"),
    "state-humanoid": partial(mujoco, "Humanoid-v5"),
    "state-growth-cartpole": partial(growth, "CartPole-v1"),
    "state-growth-twin": partial(growth, "HalfCheetah-v5", accelerate=True),
    "evaluate-halfcheetah": partial(
        evaluation, "HalfCheetah-v5", 8, max_episode_steps=200, accelerate=False
    ),
    "evaluate-hopper": partial(evaluation, "Hopper-v5", 16, 0.85, accelerate=False),
    "evaluate-hopper-twin": partial(evaluation, "Hopper-v5", 16, 0.85),
    "evaluate-lunarlander": partial(evaluation, "LunarLander-v3", 16),
    "evaluate-cartpole": partial(evaluation, "CartPole-v1", 64, workers=0),
    "evaluate-compiled": partial(evaluation, "native/CartPole-v1", 64, 0.3),
}
