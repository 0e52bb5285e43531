"""Whole training programs, set up as RL Zoo and CleanRL set them up.

``python -m benchmarks.training NAME WAY`` runs one of them, and prints its figures as JSON.
"""

from __future__ import annotations

import functools
import hashlib
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import batchenv
from benchmarks.case import brief

STOCK, OURS, ENVPOOL = "stock", "batchenv", "envpool"
Figures = dict[str, Any]


def sb3(way: str, id: str, num: int, steps: int, batch: int, epochs: int, rounds: int) -> Figures:
    """PPO under ``VecNormalize``, learning included. Its first round is not timed."""
    from minigrid.wrappers import ImgObsWrapper
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    kind: Any = DummyVecEnv if way == STOCK else batchenv.ToSB3VecEnv
    wrapper = ImgObsWrapper if id.startswith("MiniGrid") else None
    start = time.perf_counter()
    if way == ENVPOOL:
        envs = _envpool_for_sb3(id, num)
    else:
        envs = make_vec_env(id, num, 0, wrapper_class=wrapper, vec_env_cls=kind)
    making = time.perf_counter() - start
    steps, rounds = brief(steps, 16), brief(rounds, 1)
    model = PPO(
        "MlpPolicy", VecNormalize(envs), 3e-4, steps, min(batch, steps * num), epochs, seed=0
    )
    model.learn(steps * num)
    start = time.perf_counter()
    model.learn(rounds * steps * num, reset_num_timesteps=False)
    rate = rounds * steps * num / (time.perf_counter() - start)
    envs.close()
    weights = b"".join(x.detach().numpy().tobytes() for x in model.policy.parameters())
    return {"rate": rate, "making": making, "digest": hashlib.sha256(weights).hexdigest()}


def _envpool_for_sb3(id: str, num: int) -> Any:
    """Return EnvPool's own env as a ``VecEnv``, which resets a row in the step that ends it."""
    import envpool
    from stable_baselines3.common.vec_env import VecEnv, VecMonitor

    pool = envpool.make(id, "gymnasium", num_envs=num)
    is_grid = id.startswith("MiniGrid")
    space = pool.observation_space["image"] if is_grid else pool.observation_space

    def seen(ob: Any) -> Any:
        return ob["image"] if is_grid else ob

    def step_wait(envs: Any) -> Any:
        ob, reward, terminated, truncated, _ = pool.recv()
        ob, ended = seen(ob), terminated | truncated
        infos = [{"TimeLimit.truncated": flag} for flag in (truncated > terminated).tolist()]
        for row in ended.nonzero()[0]:
            infos[row]["terminal_observation"] = ob[row].copy()
            ob[row] = seen(pool.reset(np.array([row]))[0])[0]
        return ob, reward, ended, infos

    methods = {
        **dict.fromkeys(VecEnv.__abstractmethods__, lambda *_: [None] * num),
        "reset": lambda envs: seen(pool.reset()[0]),
        "step_async": lambda envs, ac: pool.send(ac),
        "step_wait": step_wait,
        "env_is_wrapped": lambda *_: [False] * num,
    }
    return VecMonitor(type("EnvPoolVecEnv", (VecEnv,), methods)(num, space, pool.action_space))


def _classic(id: str) -> Any:
    import gymnasium

    return gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make(id))


def _continuous(id: str) -> Any:
    import gymnasium
    from gymnasium import wrappers

    env: Any = wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(gymnasium.make(id)))
    env = wrappers.NormalizeObservation(wrappers.ClipAction(env))
    env = wrappers.TransformObservation(env, lambda ob: np.clip(ob, -10, 10), env.observation_space)
    env = wrappers.NormalizeReward(env, gamma=0.99)
    return wrappers.TransformReward(env, lambda reward: np.clip(reward, -10, 10))  # type: ignore[call-overload]


def _atari(id: str) -> Any:
    import ale_py  # noqa: F401
    from gymnasium import wrappers
    from stable_baselines3.common import atari_wrappers as atari

    env: Any = atari.MaxAndSkipEnv(atari.NoopResetEnv(_classic(id), 30), 4)
    env = atari.ClipRewardEnv(atari.FireResetEnv(atari.EpisodicLifeEnv(env)))
    env = wrappers.GrayscaleObservation(wrappers.ResizeObservation(env, (84, 84)))
    return wrappers.FrameStackObservation(env, 4)


def _envpool(make: Callable[[str], Any], id: str, num: int) -> Any:
    """EnvPool's own env, under Gymnasium's batched wrappers where the stack has such."""
    import envpool
    from gymnasium.wrappers.utils import RunningMeanStd

    if make is _atari:
        return envpool.make(
            "Breakout-v5", "gymnasium", num_envs=num, episodic_life=True, reward_clip=True
        )
    envs = envpool.make(id, "gymnasium", num_envs=num)
    if make is _classic:
        return envs
    of_obs, of_returns = RunningMeanStd(shape=envs.observation_space.shape), RunningMeanStd()
    returns, step = np.zeros(num), envs.step

    def normalized_step(ac: np.ndarray) -> Any:
        ob, reward, terminated, truncated, info = step(ac.clip(-1, 1))
        returns[:] = returns * 0.99 * ~terminated + reward
        of_obs.update(ob)
        of_returns.update(returns)
        ob = ((ob - of_obs.mean) / np.sqrt(of_obs.var + 1e-8)).clip(-10, 10)
        return (
            ob,
            (reward / np.sqrt(of_returns.var + 1e-8)).clip(-10, 10),
            terminated,
            truncated,
            info,
        )

    envs.step = normalized_step
    return envs


def cleanrl(way: str, make: Callable[[str], Any], id: str, num: int, steps: int) -> Figures:
    """Collecting with a small torch policy. The first fifth of the steps is not timed."""
    import gymnasium
    import torch

    with make(id) as sample:
        size, space = (
            min(sample.observation_space.shape[-1] ** len(sample.observation_space.shape), 441),
            sample.action_space,
        )
    kind: Any = gymnasium.vector.SyncVectorEnv if way == STOCK else batchenv.ToGymnasiumVectorEnv
    start = time.perf_counter()
    functions = [functools.partial(make, id)] * num
    envs = _envpool(make, id, num) if way == ENVPOOL else kind(functions, autoreset_mode="NextStep")
    making = time.perf_counter() - start

    torch.manual_seed(0)
    nn, width = torch.nn, space.shape[0] if space.shape else space.n
    policy = nn.Sequential(
        nn.Linear(size, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, width)
    )
    ob, digest = envs.reset(**({} if way == ENVPOOL else {"seed": 0}))[0], hashlib.sha256()
    steps = brief(steps, 10)
    for step in range(-steps // 4, steps):
        if step == 0:
            start = time.perf_counter()
        seen = ob[:, -1, ::4, ::4].reshape(num, -1) / 255 if make is _atari else ob
        with torch.no_grad():
            out = policy(torch.as_tensor(seen, dtype=torch.float32))
            ac = (
                out + torch.randn_like(out)
                if space.shape
                else torch.multinomial(out.softmax(-1), 1)[:, 0]
            )
        ob, reward, _, _, infos = envs.step(ac.numpy())
        digest.update(
            reward.tobytes() + (infos["episode"]["r"].tobytes() if "episode" in infos else b"")
        )
    rate = steps * num / (time.perf_counter() - start)
    digest.update(ob.tobytes())
    envs.close()
    return {"rate": rate, "making": making, "digest": digest.hexdigest()}


# By name: the program, its arguments, and the ratio to the stock class that it is to reach.
PROGRAMS: dict[str, tuple[Callable[..., Figures], tuple[Any, ...], float]] = {
    "sb3-halfcheetah": (sb3, ("HalfCheetah-v4", 16, 512, 512, 5, 2), 1.35),
    "sb3-hopper": (sb3, ("Hopper-v5", 16, 512, 512, 5, 2), 1.6),
    "sb3-doorkey": (sb3, ("MiniGrid-DoorKey-8x8-v0", 16, 128, 256, 4, 5), 2.4),
    "sb3-lunarlander": (sb3, ("LunarLander-v3", 16, 1024, 64, 4, 1), 1.05),
    "sb3-cartpole": (sb3, ("CartPole-v1", 8, 32, 256, 20, 30), 1.0),
    "cleanrl-halfcheetah-32": (cleanrl, (_continuous, "HalfCheetah-v4", 32, 500), 4),
    "cleanrl-halfcheetah-1": (cleanrl, (_continuous, "HalfCheetah-v4", 1, 5000), 1.2),
    "cleanrl-cartpole": (cleanrl, (_classic, "CartPole-v1", 4, 8000), 1.15),
    "cleanrl-breakout": (cleanrl, (_atari, "BreakoutNoFrameskip-v4", 8, 300), 2.5),
}

if __name__ == "__main__":
    program, arguments, _ = PROGRAMS[sys.argv[1]]
    print(json.dumps(program(sys.argv[2], *arguments)))
