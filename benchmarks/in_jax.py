"""Steps inside JAX's ``scan``, beside EnvPool's XLA interface."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any

import numpy as np

import batchenv
from batchenv.core.gym_spaces import from_gym_space
from batchenv.tools import compare
from benchmarks.case import Case, Target, atari_rows, brief
from benchmarks.peers import Entry

OURS, ENVPOOL = "ToJaxEnv", "EnvPool's XLA"


def _scan(step: Any, handle: Any, space: Any, num: int, steps: int) -> Any:
    """Return a function that plays ``steps`` random actions, and keeps every step's results."""
    import jax

    drawn = np.stack(compare.action_cycle(space, num)[:steps])
    actions = jax.numpy.asarray(drawn, space.eltype.dtype_name if drawn.dtype.kind == "f" else None)
    play = jax.jit(lambda handle: jax.lax.scan(step, handle, actions))
    handles = [handle]

    def run() -> None:
        handles[0], _ = jax.block_until_ready(play(handles[0]))

    return run, num * len(actions)


@contextlib.contextmanager
def ours(id: str, num: int, steps: int, **options: Any) -> Entry:
    with batchenv.ToJaxEnv(compare.on_every_core(id, num, **options)) as envs:

        def step(handle: Any, ac: Any) -> Any:
            handle, results = envs.step(handle, ac)
            return handle, results[:4]

        yield _scan(step, envs.reset()[0], envs.ac_space, num, steps)


@contextlib.contextmanager
def envpool_xla(id: str, num: int, steps: int, **options: Any) -> Entry:
    import envpool
    import jax

    envs = envpool.make(id, env_type="gymnasium", num_envs=num, seed=0, **options)
    # Its MuJoCo takes only float64 actions, and crashes unless this is set before `xla`.
    jax.config.update("jax_enable_x64", bool(envs.action_space.dtype == np.float64))
    handle, _, _, xla_step = envs.xla()
    envs.reset()

    def step(handle: Any, ac: Any) -> Any:
        handle, results = xla_step(handle, ac)
        return handle, results[:4]

    yield _scan(step, handle, from_gym_space(envs.action_space), num, steps)


def race(id: str, num: int, ratio: float) -> Case:
    steps = brief(250, 2)
    contestants = {
        OURS: partial(ours, id, num, steps),
        ENVPOOL: partial(envpool_xla, id, num, steps),
    }
    return Case(contestants, [Target(OURS, ENVPOOL, ratio)])


def pong() -> Case:
    num, steps = atari_rows(), brief(100, 2)
    contestants = {
        OURS: partial(ours, "ALE/Pong-v5", num, steps, atari=True),
        ENVPOOL: partial(envpool_xla, "Pong-v5", num, steps, repeat_action_probability=0.25),
    }
    return Case(contestants, [Target(OURS, ENVPOOL, 1.1)], round_seconds=0.4)


CASES = {
    "jax-cartpole-64": partial(race, "CartPole-v1", 64, 5),
    "jax-doorkey-64": partial(race, "MiniGrid-DoorKey-8x8-v0", 64, 5),
    "jax-halfcheetah-32": partial(race, "HalfCheetah-v5", 32, 1.3),
    "jax-pong-8": pong,
}
