"""Gymnasium envs, in this process and in the pool."""

from __future__ import annotations

from functools import partial

import batchenv
from batchenv.pool.pacer import Pacer
from batchenv.registry.ids import gym_maker
from batchenv.tools import compare
from batchenv.tools.compare import Contestant
from benchmarks import peers
from benchmarks.case import Case, Target, atari_rows, brief

CARTPOLE, PONG = "CartPole-v1", "ALE/Pong-v5"
LOOP, LOCAL, POOL, CEILING = "bare loop", "in-process", "pool", "a bare loop on each core"
SYNC, ASYNC, BLOCKING = "SyncVectorEnv", "AsyncVectorEnv", "pool, always blocking"
FORKED = "unchecked forked pool"


def ours(id: str, num: int, workers: int | None) -> Contestant:
    return partial(compare.batch_steps, partial(batchenv.make, id, num, 0, workers))


def _blocking_pool(id: str, num: int) -> batchenv.Env:
    pool = batchenv.make(id, num, 0, None)
    pool._group.pacer = Pacer(may_spin=False)
    return pool


def everyone(id: str, num: int, envpool: Contestant, stride: int) -> dict[str, Contestant]:
    one, few = gym_maker(id), min(num, brief(16, 2))
    return {
        LOOP: partial(compare.loop_steps, one, num),
        LOCAL: ours(id, num, 0),
        POOL: ours(id, num, None),
        CEILING: partial(peers.ceiling, one, num, stride),
        SYNC: partial(compare.vector_steps, one, num, SYNC),
        ASYNC: partial(compare.vector_steps, one, few, ASYNC),
        "gym3, in-process": partial(peers.gym3_steps, partial(peers.gym3_batch, one, num, False)),
        "gym3, subprocesses": partial(peers.gym3_steps, partial(peers.gym3_batch, one, few, True)),
        "EnvPool (C++)": envpool,
    }


def cartpole(num: int, targets: list[Target]) -> Case:
    envpool = partial(compare.envpool_steps, CARTPOLE, num)
    contestants = everyone(CARTPOLE, num, envpool, 3200 // num)
    return Case(contestants, [*targets, Target(CEILING, LOOP, None)])


def pong() -> Case:
    raw = {"img_height": 210, "img_width": 160, "gray_scale": False, "stack_num": 1}
    num = atari_rows()
    envpool = partial(compare.envpool_steps, "Pong-v5", num, repeat_action_probability=0.25, **raw)
    targets = [Target(POOL, LOOP, 1.8), Target(CEILING, LOOP, None), Target(POOL, ASYNC, None)]
    return Case(everyone(PONG, num, envpool, 25), targets, round_seconds=0.3)


def timing(kind: str, ratio: float) -> Case:
    contestants = {name: partial(peers.thousand_acts, name, kind) for name in ("gym3", "batchenv")}
    return Case(dict(contestants), [Target("batchenv", "gym3", ratio)], round_seconds=0.1)


def busy(id: str, num: int) -> Case:
    contestants = {
        POOL: ours(id, num, None),
        BLOCKING: partial(compare.batch_steps, partial(_blocking_pool, id, num)),
        FORKED: partial(peers.blocking_pipes, gym_maker(id), num),
    }
    targets = [Target(POOL, BLOCKING, 1.0), Target(POOL, FORKED, None)]
    return Case(contestants, targets, busy=2, round_seconds=0.3)


def scaling() -> Case:
    contestants = {
        f"{name}, {num} rows": ours(CARTPOLE, num, workers)
        for name, workers in ((LOCAL, 0), (POOL, None))
        for num in (64, 640)
    }
    targets = [Target(f"{name}, 640 rows", f"{name}, 64 rows", 0.9) for name in (LOCAL, POOL)]
    return Case(contestants, targets)


CASES = {
    "cartpole-64": lambda: cartpole(
        64, [Target(LOCAL, LOOP, 0.95), Target(LOCAL, SYNC, 1.0), Target(POOL, LOOP, 1.6)]
    ),
    "cartpole-8": lambda: cartpole(8, [Target(POOL, ASYNC, 10)]),
    "pong-8": pong,
    "timing-bare": lambda: timing("bare", 1),
    "timing-concat": lambda: timing("concat", 1),
    "timing-subprocess": lambda: timing("subprocess", 3),
    "busy-cartpole-8": lambda: busy(CARTPOLE, 8),
    "busy-cartpole-64": lambda: busy(CARTPOLE, 64),
    "busy-pong-8": lambda: busy(PONG, atari_rows()),
    "scaling": scaling,
}
