"""The accelerated envs and preprocessed Atari, beside EnvPool, ale-py and our own pool."""

from __future__ import annotations

import contextlib
import itertools
from functools import partial
from typing import Any

import gymnasium
import numpy as np

import batchenv
from batchenv.pool.cores import usable_cores
from batchenv.pool.guarded import GuardedProcesses
from batchenv.registry.ids import gym_maker
from batchenv.tools import compare
from batchenv.types import discrete_scalar
from benchmarks import minigrid_solver
from benchmarks.case import Case, Target, atari_rows, brief
from benchmarks.peers import Entry

OURS, POOL, ENVPOOL, ALE, BARE = "accelerated", "our pool", "EnvPool", "ale-py", "bare"


def ours(id: str, num: int, **options: Any) -> compare.Contestant:
    # A contestant's process is a pool's worker, which would otherwise keep to one thread.
    return partial(compare.batch_steps, partial(compare.on_every_core, id, num, **options))


@contextlib.contextmanager
def bare_physics(id: str, num: int) -> Entry:
    """``mujoco.batch`` alone, from the states and actions that the task goes through."""
    from mujoco.batch import Batch

    core = gym_maker(id)().unwrapped
    with batchenv.make(id, num, 0, accelerate=True) as env:
        states = []
        for ac in compare.action_cycle(env.ac_space, num) * brief(4, 1):
            env._backend._physics.ctrl[:] = ac
            states.append(env._backend._physics.state.copy())
            env.act(ac)
    batch, cycle = Batch(core.model, num, usable_cores()), itertools.cycle(states)

    def step() -> None:
        batch.state[:] = next(cycle)
        batch.step(nstep=core.frame_skip)

    yield step, num


def race(id: str, num: int, ratio: float | None, *, with_pool: bool = True) -> Case:
    contestants = {
        OURS: ours(id, num, accelerate=True),
        ENVPOOL: partial(compare.envpool_steps, id, num),
    }
    targets = [Target(OURS, ENVPOOL, ratio)]
    if with_pool:
        contestants[POOL] = ours(id, num, workers=None)
        targets.append(Target(OURS, POOL, None))
    if id.endswith("-v5"):
        contestants[BARE] = partial(bare_physics, id, num)
        targets.append(Target(OURS, BARE, 0.9))
    return Case(contestants, targets)


@contextlib.contextmanager
def solved(id: str, num: int) -> Entry:
    """A solver's actions for 8 seeds, worked out on the real env, and played in rows of those."""
    games = [gym_maker(id)() for _ in range(8)]
    script = np.zeros((brief(500, 5), len(games)), int)
    for seed, game in enumerate(games):
        game.reset(seed=seed)
        for time in range(len(script)):
            script[time, seed] = minigrid_solver.choose(game.unwrapped)
            if any(game.step(script[time, seed])[2:4]):
                game.reset()
    script = np.tile(script, num // len(games))
    with batchenv.make(
        id, num, list(range(len(games))) * (num // len(games)), accelerate=True
    ) as env:
        start = batchenv.get_state(env)

        def play() -> None:
            batchenv.set_state(env, start)
            for ac in script:
                env.act(ac)
                env.observe()

        yield play, script.size


def minigrid(id: str) -> Case:
    case = race(id, 64, 12)
    case.contestants["with a solver"] = partial(solved, id, 64)
    case.targets.append(Target("with a solver", ENVPOOL, None))
    return case


@contextlib.contextmanager
def ale_vector(game: str, num: int) -> Entry:
    gym_maker(f"ALE/{game}-v5")
    options = {"repeat_action_probability": 0.25, "use_fire_reset": False, "reward_clipping": False}
    envs = gymnasium.make_vec(f"ALE/{game}-v5", num, autoreset_mode="SameStep", **options)
    with contextlib.closing(envs):
        envs.reset(seed=0)
        space = discrete_scalar(int(envs.single_action_space.n))
        actions = itertools.cycle(compare.action_cycle(space, num))
        yield (lambda: envs.step(next(actions))), num


@contextlib.contextmanager
def _emulators(game: str, num: int) -> Any:
    games = [gym_maker(f"ALE/{game}-v5")(frameskip=1).unwrapped for _ in range(num)]
    yield [(each.ale, each._action_set) for each in games]


def _emulate(emulators: list[Any], steps: int) -> None:
    for draws in np.random.default_rng().random((steps, len(emulators))).tolist():
        for (ale, actions), draw in zip(emulators, draws, strict=True):
            for _ in range(4):
                ale.act(actions[int(draw * len(actions))], 1.0)
            if ale.game_over():
                ale.reset_game()


@contextlib.contextmanager
def bare_emulators(game: str, num: int) -> Entry:
    """A process for each core, which looks at no screen and never waits for another."""
    from concurrent.futures import ThreadPoolExecutor

    count, steps = min(usable_cores(), num), brief(50, 1)
    opener = partial(_emulators, game, num // count)
    with GuardedProcesses(opener, count, timeout=300) as processes, ThreadPoolExecutor() as threads:
        run = partial(processes.run, partial(_emulate, steps=steps))
        yield (lambda: list(threads.map(run, range(count)))), steps * (num // count) * count


def atari(game: str) -> Case:
    name, options = "atari=True", {"repeat_action_probability": 0.25}
    num = atari_rows()
    contestants = {
        name: ours(f"ALE/{game}-v5", num, atari=True),
        ALE: partial(ale_vector, game, num),
        ENVPOOL: partial(compare.envpool_steps, f"{game}-v5", num, **options),
        BARE: partial(bare_emulators, game, num),
    }
    targets = [Target(name, ALE, 1.15), Target(name, ENVPOOL, 1.15), Target(name, BARE, 0.92)]
    return Case(contestants, targets, round_seconds=0.4)


_MUJOCO = {"HalfCheetah": 1.6, "Hopper": 1.25, "Walker2d": 1.2, "Ant": 1.2, "Humanoid": 1.2}
_GRIDS = ("MiniGrid-DoorKey-8x8-v0", "MiniGrid-LavaCrossingS9N1-v0")
_CHEAP = ("CartPole-v1", "Pendulum-v1", "FrozenLake-v1")
CASES = {
    **{f"twin-{name}-v5-32": partial(race, f"{name}-v5", 32, x) for name, x in _MUJOCO.items()},
    **{f"twin-{id}-64": partial(minigrid, id) for id in _GRIDS},
    **{f"twin-{id}-1024": partial(race, id, 1024, None, with_pool=False) for id in _GRIDS},
    **{f"twin-{id}-64": partial(race, id, 64, 15) for id in _CHEAP},
    **{f"twin-{id}-4096": partial(race, id, 4096, None, with_pool=False) for id in _CHEAP},
    **{f"atari-{game}-8": partial(atari, game) for game in ("Pong", "Breakout", "MsPacman")},
}
