"""Adapters, wrappers and preprocessed Atari."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np

import batchenv
from batchenv import wrappers
from batchenv.core.gym_spaces import from_gym_space
from batchenv.registry.ids import gym_maker
from batchenv.tools import compare
from benchmarks.case import Case, Target, atari_rows
from benchmarks.peers import Entry
from benchmarks.stepping import CARTPOLE, PONG


@contextlib.contextmanager
def stepped(build: Callable[[], Any]) -> Entry:
    """Anything with a vector env's ``reset`` and ``step``."""
    with contextlib.closing(build()) as envs:
        envs.reset()
        space = getattr(envs, "single_action_space", envs.action_space)
        actions = itertools.cycle(compare.action_cycle(from_gym_space(space), envs.num_envs))
        yield (lambda: envs.step(next(actions))), envs.num_envs


@contextlib.contextmanager
def tensors(build: Callable[[], batchenv.Env]) -> Entry:
    import torch

    with batchenv.TorchWrapper(build()) as env:
        actions = itertools.cycle(
            map(torch.from_numpy, compare.action_cycle(env.ac_space, env.num))
        )
        yield (lambda: (env.act(next(actions)), env.observe())), env.num


def out(workers: int | None) -> Case:
    batch = partial(batchenv.make, CARTPOLE, 64, 0, workers)
    adapters = {
        "same-step": partial(stepped, lambda: batchenv.ToGymnasiumVectorEnv(batch())),
        "next-step": partial(stepped, lambda: batchenv.ToGymnasiumVectorEnv(batch(), "NextStep")),
        "SB3": partial(stepped, lambda: batchenv.ToSB3VecEnv(batch())),
        "Baselines": partial(stepped, lambda: batchenv.ToBaselinesVecEnv(batch())),
        "torch": partial(tensors, batch),
        "gym3": partial(
            compare.batch_steps, lambda: batchenv.FromGym3Env(batchenv.ToGym3Env(batch()))
        ),
    }
    targets = [Target(name, "bare", 0.9) for name in adapters]
    return Case({"bare": partial(compare.batch_steps, batch), **adapters}, targets)


def into() -> Case:
    def dummy() -> Any:
        from stable_baselines3.common.vec_env import DummyVecEnv

        return DummyVecEnv([gym_maker(CARTPOLE)] * 64)

    sync = partial(gymnasium.vector.SyncVectorEnv, [gym_maker(CARTPOLE)] * 64)
    sources = {
        "same-step": (partial(sync, autoreset_mode="SameStep"), batchenv.FromGymnasiumVectorEnv),
        "next-step": (sync, batchenv.FromGymnasiumVectorEnv),
        "DummyVecEnv": (dummy, batchenv.FromBaselinesVecEnv),
    }
    contestants = {}
    for name, (build, adapt) in sources.items():
        contestants[name] = partial(stepped, build)
        contestants[f"from {name}"] = partial(compare.batch_steps, lambda a=adapt, b=build: a(b()))
    return Case(contestants, [Target(f"from {name}", name, 0.9) for name in sources])


def normalized() -> Case:
    native = partial(batchenv.make, f"native/{CARTPOLE}", 4096, 0)

    def ours() -> batchenv.Env:
        counted = wrappers.EpisodeStatistics(native())
        return wrappers.NormalizeReward(wrappers.NormalizeObservation(counted))

    def theirs(envs: Any) -> Any:
        vector = gymnasium.wrappers.vector
        counted = vector.RecordEpisodeStatistics(envs)
        return vector.NormalizeReward(vector.NormalizeObservation(counted))

    contestants = {
        "ours": partial(compare.batch_steps, ours),
        "no wrappers": partial(compare.batch_steps, native),
        "Gymnasium's, on its NumPy CartPole": partial(
            stepped, lambda: theirs(gymnasium.make_vec(CARTPOLE, 4096, "vector_entry_point"))
        ),
        "Gymnasium's, on the same rows": partial(stepped, lambda: theirs(_BareVector(native()))),
    }
    return Case(contestants, [Target("ours", name, 3) for name in list(contestants)[2:]])


class _BareVector(gymnasium.vector.VectorEnv):
    """The thinnest way to put Gymnasium's wrappers on a batch, so that they alone are timed. Its
    endings are not right."""

    metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}

    def __init__(self, env: batchenv.Env) -> None:
        self.env, self.num_envs, shown = env, env.num, batchenv.ToGymnasiumVectorEnv(env)
        for name in ("observation_space", "action_space"):
            setattr(self, name, getattr(shown, name))
            setattr(self, f"single_{name}", getattr(shown, f"single_{name}"))

    def reset(self, **options: Any) -> Any:
        return self.env.observe()[1], {}

    def step(self, actions: Any) -> Any:
        self.env.act(actions)
        rew, ob, first = self.env.observe()
        return ob, rew, first, np.zeros_like(first), {}


def _standard_pong() -> Any:
    game = gymnasium.wrappers.AtariPreprocessing(gym_maker(PONG)(frameskip=1))
    return gymnasium.wrappers.FrameStackObservation(game, 4)


@contextlib.contextmanager
def rollouts(kind: str) -> Entry:
    """PPO's own ``collect_rollouts``, with a policy that looks at one pixel."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common import torch_layers, vec_env

    class OnePixel(torch_layers.BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            super().__init__(space, 1)

        def forward(self, observations: Any) -> Any:
            return observations[:, 0, 0, :1]

    torch.set_num_threads(1)
    num = atari_rows()
    if kind == "ours":
        envs = batchenv.ToSB3VecEnv(batchenv.make(PONG, num, 0, None, atari=True))
    elif kind == "ours, same wrappers":
        envs = batchenv.ToSB3VecEnv([_standard_pong] * num)
    else:
        envs = getattr(vec_env, kind)([_standard_pong] * num)
    with contextlib.closing(envs):
        policy = {"features_extractor_class": OnePixel, "net_arch": []}
        model = PPO("MlpPolicy", envs, n_steps=32, policy_kwargs=policy, seed=0)
        _, callback = model._setup_learn(10**9)
        yield (lambda: model.collect_rollouts(envs, callback, model.rollout_buffer, 32)), num * 32


def sb3() -> Case:
    ours, theirs = ("ours", "ours, same wrappers"), ("DummyVecEnv", "SubprocVecEnv")
    targets = [Target(a, b, 1.3 if a == "ours" else None) for a in ours for b in theirs]
    return Case(
        {kind: partial(rollouts, kind) for kind in ours + theirs}, targets, round_seconds=0.5
    )


CASES = {
    "adapters-out": lambda: out(0),
    "adapters-out-pool": lambda: out(None),
    "adapters-in": into,
    "wrappers": normalized,
    "sb3-pong": sb3,
}
