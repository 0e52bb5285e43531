"""dm_control, BabyAI and a user's own MuJoCo task, beside ``SyncVectorEnv`` and EnvPool."""

from __future__ import annotations

import contextlib
import importlib
from functools import partial
from typing import Any

from batchenv.registry.ids import gym_maker
from batchenv.tools import compare
from benchmarks.accelerated import ENVPOOL, OURS
from benchmarks.case import Case, Target, brief
from benchmarks.peers import Entry

SYNC = "SyncVectorEnv"
_ROWS = 32


@contextlib.contextmanager
def _with_resets(contestant: compare.Contestant, steps: int) -> Entry:
    """Time whole episodes, since a reset of every row costs as much as many steps."""
    with contestant() as (step, rows):

        def play() -> None:
            for _ in range(steps):
                step()

        yield play, rows * steps


def _maker(id: str) -> Any:
    if id == "Puck-v0":
        importlib.import_module("examples.mujoco_twin")
    return gym_maker(id)


def _ours(id: str, num: int) -> Any:
    _maker(id)
    return compare.batch_steps(partial(compare.on_every_core, id, num, accelerate=True))


def _sync(id: str, num: int) -> Any:
    return compare.vector_steps(_maker(id), num, SYNC)


def race(id: str, in_envpool: str | None, ratios: tuple[float, float | None], steps: int) -> Case:
    """A round of ours or EnvPool's has ``steps`` steps. The slow ``SyncVectorEnv`` is timed by
    single steps, and so is spared most of its resets."""
    num, steps = brief(_ROWS, 2), brief(steps, 1)
    contestants: dict[str, compare.Contestant] = {
        OURS: partial(_with_resets, partial(_ours, id, num), steps),
        SYNC: partial(_sync, id, num),
    }
    targets = [Target(OURS, SYNC, ratios[0])]
    if in_envpool is not None:
        envpool = partial(compare.envpool_steps, in_envpool, num)
        contestants[ENVPOOL] = partial(_with_resets, envpool, steps)
        targets.append(Target(OURS, ENVPOOL, ratios[1]))
    return Case(contestants, targets, round_seconds=0.4)


def dm_control(task: str, ratios: tuple[float, float]) -> Case:
    name = "".join(word.capitalize() for word in task.split("-"))
    in_envpool = None if task.startswith("dog") else f"{name}-v1"  # its dog needs the meshes
    return race(f"dm_control/{task}-v0", in_envpool, ratios, 1000)


_LIGHT, _HEAVY = (6, 1.2), (3.5, 1.1)
_TASKS = {
    **dict.fromkeys(["cartpole-swingup", "cheetah-run", "finger-spin"], _LIGHT),
    **dict.fromkeys(["walker-walk", "quadruped-run", "humanoid-run", "dog-run"], _HEAVY),
}
_GO_TO, _BOSS = "BabyAI-GoToLocal-v0", "BabyAI-BossLevel-v0"
CASES = {
    **{f"suite-dm-{task}": partial(dm_control, task, ratios) for task, ratios in _TASKS.items()},
    "suite-babyai-GoToLocal": partial(race, _GO_TO, _GO_TO, (8, 1), 64),
    "suite-babyai-BossLevel": partial(race, _BOSS, _BOSS, (8, None), 1200),
    "suite-own-task": partial(race, "Puck-v0", None, (2.5, None), 200),
}
