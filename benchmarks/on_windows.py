"""Races the pool against the vector envs that start processes. It needs no other benchmark's peers,
so that ``scripts/benchmark --windows`` can run it under Wine."""

from __future__ import annotations

import importlib.util
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np

import batchenv

_ROUNDS, _SECONDS = 7, 0.5


def _vector_envs(id: str, num: int) -> dict[str, Any]:
    functions = [partial(gymnasium.make, id)] * num
    envs: dict[str, Any] = {
        "pool": batchenv.ToGymnasiumVectorEnv(functions, workers=None),
        "AsyncVectorEnv": gymnasium.vector.AsyncVectorEnv(functions),
    }
    if importlib.util.find_spec("stable_baselines3"):
        from stable_baselines3.common.vec_env import SubprocVecEnv

        envs["SubprocVecEnv"] = SubprocVecEnv(functions)
    return envs


def _steps_a_second(step: Callable[[], Any]) -> float:
    start, steps = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < _SECONDS:
        step()
        steps += 1
    return steps / seconds


def main() -> None:
    for id, num in (("ale_py:ALE/Pong-v5", 8), ("LunarLander-v3", 16)):
        envs = _vector_envs(id, num)
        rates: dict[str, list[float]] = {name: [] for name in envs}
        for env in envs.values():
            env.reset()
        for _ in range(_ROUNDS):
            for name, env in envs.items():
                rates[name].append(num * _steps_a_second(partial(env.step, np.zeros(num, int))))
        for name, env in envs.items():
            env.close()
            ratio = statistics.median(np.divide(rates["pool"], rates[name]))
            rate = statistics.median(rates[name])
            print(f"{num} {id}, {name}: {rate:,.0f} steps/s; pool {ratio:.2f}x, target 1x")


if __name__ == "__main__":
    main()
