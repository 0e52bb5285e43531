"""Rows on Ray, and stepping out of lock-step."""

from __future__ import annotations

import contextlib
import itertools
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import batchenv
from batchenv.pool.pacer import Pacer
from batchenv.registry.ids import gym_maker
from batchenv.testing import TimingEnv
from batchenv.tools import compare
from batchenv.tools.compare import StepFunction
from batchenv.types import discrete_scalar
from benchmarks.case import Case, Target, atari_rows, brief
from benchmarks.stepping import PONG, POOL, ours

RAY, ACTORS, BARE = "on Ray", "one Ray actor per env", "an empty Ray call around the pool"


@contextlib.contextmanager
def actor_per_env(make_one: Callable[[], Any], num: int) -> Iterator[tuple[StepFunction, int]]:
    from batchenv.pool.cluster.connection import RayLease, ray

    @ray.remote(num_cpus=0, enable_task_events=False)
    class One:
        def __init__(self, seed: int) -> None:
            self.env = make_one()
            self.env.reset(seed=seed)

        def step(self, ac: int) -> tuple[Any, float, bool]:
            ob, rew, terminated, truncated, _ = self.env.step(ac)
            done = terminated or truncated
            return self.env.reset()[0] if done else ob, rew, done

    with contextlib.closing(RayLease("local")):
        actors = [One.remote(seed) for seed in range(num)]
        actions = itertools.cycle(compare.action_cycle(discrete_scalar(6), num))

        def step() -> object:
            pairs = zip(actors, next(actions).tolist(), strict=True)
            obs, rews, dones = zip(*ray.get([a.step.remote(ac) for a, ac in pairs]), strict=True)
            return np.array(rews), np.stack(obs), np.array(dones)

        yield step, num


@contextlib.contextmanager
def bare_call(num: int) -> Iterator[tuple[StepFunction, int]]:
    """The limit on Ray: an actor steps the pool, and neither actions nor results travel."""
    from batchenv.pool.cluster.connection import RayLease, ray

    @ray.remote(num_cpus=0, enable_task_events=False)
    class Host:
        def __init__(self) -> None:
            self.env = batchenv.make(PONG, num, 0, None, copy=False)
            self.env._group.pacer = Pacer(may_spin=False)
            self.actions = itertools.cycle(compare.action_cycle(self.env.ac_space, num))

        def step(self) -> None:
            self.env.act(next(self.actions))
            self.env.observe()

    with contextlib.closing(RayLease("local")):
        host = Host.remote()
        yield (lambda: ray.get(host.step.remote())), num


def pong(peers: dict[str, compare.Contestant], targets: list[Target]) -> Case:
    on_ray = partial(
        compare.batch_steps, partial(batchenv.make, PONG, atari_rows(32), 0, cluster="local")
    )
    return Case({RAY: on_ray, **peers}, targets, round_seconds=1.0)


class Uneven(TimingEnv):
    """A step takes 1 ms, but one time in 50 it takes 50 ms."""

    def __init__(self, rows: range) -> None:
        super().__init__(discrete_scalar(1), num=len(rows))
        self._random = random.Random(rows.start)

    def act(self, ac: Any) -> None:
        time.sleep(0.05 if self._random.random() < 1 / 50 else 0.001)


@contextlib.contextmanager
def whichever_is_ready(build: Callable[[], Any]) -> Iterator[tuple[StepFunction, int]]:
    with build() as env:
        ac, queue = np.zeros(1, np.int64), []

        def step() -> None:
            if not queue:
                queue.extend(reversed(batchenv.ready(env.parts, 1)))
            part = queue.pop()
            part.observe()
            part.act(ac)

        yield step, 1


def uneven(build: Callable[[], Any]) -> Case:
    contestants = {
        "lock-step": partial(compare.batch_steps, build),
        "ready": partial(whichever_is_ready, build),
    }
    return Case(contestants, [Target("ready", "lock-step", 2)], round_seconds=0.5)


@contextlib.contextmanager
def buffered(num: int, count: int, cluster: str | None) -> Iterator[tuple[StepFunction, int]]:
    """``count`` batches in turn, under a policy that sleeps as long as one whole batch steps."""

    def make(rows: int, seed: int) -> batchenv.Env:
        return batchenv.make(PONG, rows, seed, None, cluster=cluster)

    with contextlib.ExitStack() as stack:
        whole, _ = stack.enter_context(compare.batch_steps(partial(make, num, 0)))
        times = []
        for _ in range(brief(200, 1)):
            start = time.perf_counter()
            whole()
            times.append(time.perf_counter() - start)
        rows, seconds = num // count, float(np.median(times)) / count
        batches = [stack.enter_context(make(rows, i * rows)) for i in range(count)]
        actions = itertools.cycle(compare.action_cycle(batches[0].ac_space, rows))

        def step() -> None:
            for batch in batches:
                batch.observe()
                time.sleep(seconds)
                batch.act(next(actions))

        yield step, num


def double(cluster: str | None) -> Case:
    names = {"lock-step": 1, "double-buffered": 2}
    contestants = {
        name: partial(buffered, atari_rows(32), count, cluster) for name, count in names.items()
    }
    return Case(dict(contestants), [Target("double-buffered", "lock-step", 1.7)], round_seconds=0.4)


CASES = {
    "ray-pong-pool": lambda: pong(
        {POOL: ours(PONG, atari_rows(32), None), BARE: partial(bare_call, atari_rows(32))},
        [Target(RAY, POOL, 0.8), Target(BARE, POOL, None)],
    ),
    # Apart, since 32 idle actors take a good part of a core from everyone's turn.
    "ray-pong-actors": lambda: pong(
        {ACTORS: partial(actor_per_env, gym_maker(PONG), atari_rows(32))},
        [Target(RAY, ACTORS, 1.5)],
    ),
    "uneven-pool": lambda: uneven(partial(batchenv.PoolEnv, Uneven, brief(8, 2), brief(8, 2))),
    "uneven-ray": lambda: uneven(
        partial(batchenv.RayEnv, Uneven, brief(8, 2), brief(8, 2), 1, address="local")
    ),
    "double-pool": lambda: double(None),
    "double-ray": lambda: double("local"),
}
