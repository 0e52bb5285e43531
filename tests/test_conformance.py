"""Every env that we ship goes through the suite, and the suite catches broken ones."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import batchenv
from batchenv import AsynchronousWrapper, ConcatEnv, PoolEnv, SubprocEnv, Wrapper, types, wrappers
from batchenv.envs import games
from batchenv.testing import (
    AssertSpacesWrapper,
    CountingEnv,
    FixedSequenceEnv,
    IdentityEnv,
    TimingEnv,
    check_conformance,
)
from tests.gym_envs import Counter, Echo, OldCounter, Recycler
from tests.interop.test_dm_env import Track
from tests.interop.test_pettingzoo import Relay
from tests.stacks.layers import Visits
from tests.test_env import Doubled, Gym3Style

NATIVE = [f"native/{name}" for name in games.CLASSES]
NESTED = types.DictType(a=types.TensorType(types.Real(), (2,)), b=types.discrete_scalar(3))
MIXED = spaces.Dict(image=spaces.Box(0, 255, (2, 2), np.uint8), mission=spaces.Text(5))


def counting(rows=range(3)):
    return CountingEnv(len(rows), [2 + row for row in rows])


ENVS = {
    "CountingEnv": counting,
    "IdentityEnv": lambda: IdentityEnv(NESTED, episode_len=4, delay_steps=1),
    "FixedSequenceEnv": lambda: FixedSequenceEnv(episode_len=5, num=2),
    "Wrapper": lambda: Wrapper(counting()),
    "MapOb": lambda: Doubled(counting()),
    "ExtractDictObWrapper": lambda: batchenv.ExtractDictObWrapper(IdentityEnv(NESTED, 3), "a"),
    "AssertSpacesWrapper": lambda: AssertSpacesWrapper(counting()),
    "AsynchronousWrapper": lambda: AsynchronousWrapper(counting()),
    "ConcatEnv": lambda: ConcatEnv([IdentityEnv(NESTED, 3, seed=seed) for seed in range(3)]),
    "FromGymEnv": lambda: batchenv.FromGymEnv(Counter(), "rgb_array", seed=0),
    "old gym": lambda: batchenv.vectorize_gym(3, OldCounter, seed=0, workers=0),
    "reused arrays": lambda: batchenv.vectorize_gym(3, Recycler, seed=0, workers=0),
    "objects": lambda: batchenv.vectorize_gym(3, lambda: Echo(MIXED), seed=0, workers=0),
    "objects, pool": lambda: batchenv.vectorize_gym(3, lambda: Echo(MIXED), seed=0, workers=2),
    "make, pool": lambda: batchenv.make("CartPole-v1", 5, seed=0, workers=2, restarts=1),
    "PoolEnv": lambda: PoolEnv(counting, 3, workers=2),
    "PoolEnv, wrapped rows": lambda: PoolEnv(lambda rows: Doubled(counting(rows)), 3, workers=2),
    "PoolEnv, gym3 rows": lambda: PoolEnv(lambda rows: Gym3Style(len(rows)), 3, workers=2),
    "PoolEnv, forked": lambda: PoolEnv(counting, 3, workers=2, start_method="fork"),
    "a pool's part": lambda: PoolEnv(counting, 5, workers=2).parts[1],
    "SubprocEnv": lambda: SubprocEnv(IdentityEnv, {"space": NESTED, "episode_len": 3}),
    **{id: partial(batchenv.make, id, 3, 0, max_episode_steps=7) for id in NATIVE},
    "native, in a pool": lambda: batchenv.make("native/CartPole-v1", 70, 0, workers=2),
    "native, large": lambda: batchenv.make("native/Snake-v0", 16, 0, threads=2),
    "native, large, in a pool": lambda: batchenv.make("native/Snake-v0", 32, 0, workers=2),
    "procgen": lambda: batchenv.make("procgen/bigfish", 2, 0, workers=0),
    "EpisodeStatistics": lambda: wrappers.EpisodeStatistics(counting()),
    "Throttle": lambda: wrappers.Throttle(counting(), 1000),
    "Timer and Logger": lambda: wrappers.Logger(wrappers.Timer(counting())),
    "EpisodeID": lambda: wrappers.EpisodeID(counting()),
    "TimeLimit": lambda: wrappers.TimeLimit(counting(), 3),
    "a user's StepWrapper": lambda: Visits(counting()),
    "FrameStack": lambda: wrappers.FrameStack(counting(), 3),
    "FrameStack, nested": lambda: wrappers.FrameStack(IdentityEnv(NESTED, 3), 2, "zero"),
    "NormalizeObservation": lambda: wrappers.NormalizeObservation(counting()),
    "NormalizeReward": lambda: wrappers.NormalizeReward(counting()),
    "ClipReward": lambda: wrappers.ClipReward(counting(), 0.25, 0.5),
    "ClipAction": lambda: wrappers.ClipAction(batchenv.make("native/Pendulum-v1", 3, 0)),
    "RescaleAction": lambda: wrappers.RescaleAction(batchenv.make("native/Pendulum-v1", 3, 0)),
    "FlattenObservation": lambda: wrappers.FlattenObservation(IdentityEnv(NESTED, 3)),
    "images": lambda: wrappers.ChannelsFirst(
        wrappers.GrayscaleObservation(
            wrappers.ResizeObservation(batchenv.make("native/Snake-v0", 2, 0), (9, 7)), True
        )
    ),
    "Atari, preprocessed": lambda: batchenv.make("ALE/Pong-v5", 2, 0, 0, atari=True),
    "FromGymnasiumVectorEnv": lambda: batchenv.FromGymnasiumVectorEnv(
        SyncVectorEnv([lambda: Echo(MIXED)] * 3), 0
    ),
    "FromGymnasiumVectorEnv, in a pool": lambda: SubprocEnv(
        lambda: batchenv.FromGymnasiumVectorEnv(SyncVectorEnv([Recycler] * 3), 0)
    ),
    "EnvPool": lambda: batchenv.make("envpool/CartPole-v1", 3, 0),
    "FromBaselinesVecEnv": lambda: batchenv.FromBaselinesVecEnv(batchenv.ToSB3VecEnv(counting())),
    "FromPettingZooEnv": lambda: batchenv.FromPettingZooEnv(Relay()),
    "FromDmEnv": lambda: batchenv.FromDmEnv([Track(0.0), Track(1.0)]),
    "FromGym3Env": lambda: batchenv.FromGym3Env(batchenv.ToGym3Env(counting())),
    "pool of pools": lambda: SubprocEnv(lambda: PoolEnv(counting, 3, workers=2)),
}


@pytest.mark.sweep(keep=9)
@pytest.mark.parametrize("name", ENVS)
def test_shipped_envs_conform(name, no_leaks):
    check_conformance(ENVS[name], steps=40)


@pytest.mark.parametrize("options", [{}, {"background": True}, {"rows": [1], "episodes": 2}])
def test_the_trajectory_recorder_conforms(options, tmp_path, no_leaks):
    check_conformance(lambda: batchenv.TrajectoryRecorderWrapper(counting(), tmp_path, **options))


def test_the_json_recording_conforms(tmp_path, no_leaks):
    check_conformance(lambda: wrappers.Recording(counting(), tmp_path, "always"))


def test_the_video_recorder_conforms(tmp_path, no_leaks):
    def make():
        env = batchenv.make("native/Snake-v0", 2, 0, max_episode_steps=9)
        return batchenv.VideoRecorderWrapper(env, tmp_path, grid=True)

    check_conformance(make, steps=20)


def test_timing_env_conforms():
    check_conformance(lambda: TimingEnv(num=2, episode_len=4), steps=10, checks_actions=False)


def test_envs_that_do_not_copy_conform_otherwise(workers):
    def make():
        return batchenv.make("CartPole-v1", 3, seed=0, workers=workers, copy=False)

    check_conformance(make, copies=False)
    with pytest.raises(AssertionError, match="act changed what observe had returned"):
        check_conformance(make)


class WrongDtype(Wrapper):
    def observe(self):
        rew, ob, first = self.env.observe()
        return rew.astype(float), ob, first


class ObserveSteps(Wrapper):
    def get_info(self):
        self.env.act([0] * self.num)
        return self.env.get_info()


class KeepsAction(FixedSequenceEnv):
    def act(self, ac):
        super().act(ac)
        self.actions = ac


class AlwaysTruncated(Wrapper):
    def ending(self):
        return self.env.ending()._replace(truncated=self.env.observe()[1] > 0)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: WrongDtype(counting()), "rew must be float32"),
        (lambda: ObserveSteps(counting()), "side effect"),
        (lambda: KeepsAction(2), "keeps the caller's action"),
        (lambda: AlwaysTruncated(counting()), "where first is not"),
        (lambda: batchenv.make("CartPole-v1"), "not seeded"),
        (Gym3Style, "must be refused"),
    ],
)
def test_the_suite_names_what_is_broken(make, words):
    with pytest.raises(AssertionError, match=words):
        check_conformance(make)
