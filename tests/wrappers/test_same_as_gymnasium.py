"""Each wrapper beside Gymnasium's own, which is put on every single env and then batched."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers as theirs
from hypothesis import given, strategies as st

import batchenv
from batchenv import wrappers as ours
from batchenv.core.gym_spaces import to_gym_space
from batchenv.core.random_actions import random_actions
from batchenv.types import multimap
from tests.gym_envs import Echo

IMAGE = spaces.Box(0, 255, (21, 16, 3), np.uint8)
MIXED = spaces.Dict(
    a=spaces.Discrete(3, start=-1),
    b=spaces.Tuple([spaces.Box(-1, 2, (2, 2)), spaces.MultiDiscrete([2, 4], start=[0, 25])]),
    c=spaces.MultiBinary(3),
)


def cartpole():
    return gymnasium.make("CartPole-v1", max_episode_steps=17)


def pendulum():
    return gymnasium.make("Pendulum-v1", max_episode_steps=9)


def expect_same_run(env, peer, steps=60, tolerance=0, scale=1):
    def compare(a, b):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a.astype(float), b.astype(float), tolerance / 1e3, tolerance)

    with env, peer:
        assert env.ob_space == peer.ob_space and env.ac_space == peer.ac_space
        actions = random_actions(env.ac_space, env.num, 0)
        for _ in range(steps):
            multimap(compare, env.observe(), peer.observe())
            multimap(compare, tuple(env.ending()), tuple(peer.ending()))
            ac = multimap(lambda leaf: leaf * scale, next(actions))
            env.act(ac)
            peer.act(ac)


def batch(env_fn, workers=0):
    return batchenv.vectorize_gym(3, env_fn, seed=0, workers=workers)


PAIRS = {
    "time limit": (cartpole, lambda e: ours.TimeLimit(e, 12), lambda e: theirs.TimeLimit(e, 12)),
    "stack": (
        cartpole,
        lambda e: ours.FrameStack(e, 4),
        lambda e: theirs.FrameStackObservation(e, 4),
    ),
    "stack of one": (
        cartpole,
        lambda e: ours.FrameStack(e, 1),
        lambda e: theirs.FrameStackObservation(e, 1),
    ),
    "stack of zeros": (
        cartpole,
        lambda e: ours.FrameStack(e, 3, "zero"),
        lambda e: theirs.FrameStackObservation(e, 3, padding_type="zero"),
    ),
    "stack of a limit": (
        cartpole,
        lambda e: ours.FrameStack(ours.TimeLimit(e, 2), 4),
        lambda e: theirs.FrameStackObservation(theirs.TimeLimit(e, 2), 4),
    ),
    "limit of a stack": (
        cartpole,
        lambda e: ours.TimeLimit(ours.FrameStack(e, 4), 6),
        lambda e: theirs.TimeLimit(theirs.FrameStackObservation(e, 4), 6),
    ),
    "clip reward": (
        pendulum,
        lambda e: ours.ClipReward(e, -2, -1),
        lambda e: theirs.ClipReward(e, -2, -1),
    ),
    "map reward": (
        cartpole,
        lambda e: ours.TimeLimit(ours.TransformReward(e, lambda r: r + 2), 5),
        lambda e: theirs.TimeLimit(theirs.TransformReward(e, lambda r: r + 2), 5),
    ),
    "map ob": (
        cartpole,
        lambda e: ours.TransformObservation(e, lambda ob: ob[:, :2]),
        lambda e: theirs.TransformObservation(e, lambda ob: ob[:2], spaces.Box(-9, 9, (2,))),
    ),
    "map action": (
        cartpole,
        lambda e: ours.TransformAction(e, lambda ac: 1 - ac),
        lambda e: theirs.TransformAction(e, lambda ac: 1 - ac, None),
    ),
    "flatten": (lambda: Echo(MIXED), ours.FlattenObservation, theirs.FlattenObservation),
    "flatten choices": (
        lambda: gymnasium.make("Blackjack-v1"),
        ours.FlattenObservation,
        theirs.FlattenObservation,
    ),
    "grey": (lambda: Echo(IMAGE), ours.GrayscaleObservation, theirs.GrayscaleObservation),
    "grey with an axis": (
        lambda: Echo(IMAGE),
        lambda e: ours.GrayscaleObservation(e, keep_dim=True),
        lambda e: theirs.GrayscaleObservation(e, keep_dim=True),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_the_same_bits(name):
    one, wrap, wrap_one = PAIRS[name]
    expect_same_run(wrap(batch(one)), batch(lambda: wrap_one(one())))


def test_the_same_bits_over_a_pool_and_inside_one():
    one, wrap, wrap_one = PAIRS["stack of a limit"]

    def rows_of(rows):
        return wrap(batchenv.vectorize_gym(len(rows), one, seed=rows.start, workers=0))

    for env in (wrap(batch(one, 2)), batchenv.PoolEnv(rows_of, 3, 2)):
        expect_same_run(env, batch(lambda: wrap_one(one())))


def test_clipped_actions():
    peer = batch(lambda: theirs.ClipAction(pendulum()))
    expect_same_run(ours.ClipAction(batch(pendulum)), peer, scale=3)


def test_rescaled_actions():
    peer = batch(lambda: theirs.RescaleAction(pendulum(), np.float32(0), np.float32(1)))
    expect_same_run(ours.RescaleAction(batch(pendulum), 0, 1), peer, tolerance=1e-4)


@given(st.tuples(st.integers(1, 21), st.integers(1, 16)), st.booleans())
def test_resized_images_are_within_one_level_of_opencv(shape, colour):
    space = IMAGE if colour else spaces.Box(0, 255, (21, 16), np.uint8)
    peer = batch(lambda: theirs.ResizeObservation(Echo(space), shape))
    expect_same_run(ours.ResizeObservation(batch(lambda: Echo(space)), shape), peer, 4, 1)


def test_enlarging_by_a_whole_factor_repeats_pixels():
    env = ours.ResizeObservation(batch(lambda: Echo(IMAGE)), (42, 48))
    assert (env.observe()[1] == env.env.observe()[1].repeat(2, 1).repeat(3, 2)).all()


def test_channels_move_in_the_images_of_a_dict_and_nowhere_else():
    inner = batch(lambda: Echo(spaces.Dict(eye=IMAGE, arm=spaces.Box(0, 1, (2, 2, 3)))))
    env, ob = ours.ChannelsFirst(inner), inner.observe()[1]
    np.testing.assert_equal(env.observe()[1], {**ob, "eye": ob["eye"].transpose(0, 3, 1, 2)})
    assert to_gym_space(env.ob_space, spaces)["eye"].shape == (3, 21, 16)
    np.testing.assert_equal(ours.ChannelsLast(env).observe()[1], ob)


@pytest.mark.parametrize("num", [1, 6, 128])
def test_normalization_and_statistics_match_the_vector_wrappers(num):
    peer = gymnasium.vector.SyncVectorEnv([cartpole] * num)
    peer = counted = theirs.vector.RecordEpisodeStatistics(peer, 20)
    peer = theirs.vector.NormalizeReward(theirs.vector.NormalizeObservation(peer))
    statistics = ours.EpisodeStatistics(batchenv.vectorize_gym(num, cartpole, workers=0), 20)
    env = ours.NormalizeReward(ours.NormalizeObservation(statistics))
    np.testing.assert_allclose(
        batchenv.ToGymnasiumVectorEnv(env).reset(seed=0)[0], peer.reset(seed=0)[0], atol=2e-3
    )
    # Up to the first filler step, whose observations Gymnasium's statistics count and ours do not.
    actions, ended = random_actions(env.ac_space, num, 0), False
    while not ended:
        env.act(ac := next(actions))
        ob, rew, terminated, truncated, _ = peer.step(ac)
        ended = (terminated | truncated).any()
        np.testing.assert_allclose(env.observe()[0], rew, 1e-4)
        assert ended or np.allclose(env.observe()[1], ob, atol=2e-3)
    assert statistics.returns.tolist() == list(counted.return_queue)


def test_rewards_and_statistics_match_the_vector_wrappers_across_episodes():
    peer = gymnasium.vector.SyncVectorEnv([cartpole] * 5, autoreset_mode="SameStep")
    counted = theirs.vector.RecordEpisodeStatistics(peer, 20)
    peer = theirs.vector.NormalizeReward(counted, 0.9)
    statistics = ours.EpisodeStatistics(batchenv.vectorize_gym(5, cartpole, seed=0, workers=0), 20)
    env, actions = ours.NormalizeReward(statistics, 0.9), random_actions(statistics.ac_space, 5, 0)
    peer.reset(seed=0)
    for _ in range(150):
        env.act(ac := next(actions))
        _, rew, *_, infos = peer.step(ac)
        np.testing.assert_allclose(env.observe()[0], rew, 1e-4)
        for row, info in enumerate(env.get_info()):
            assert ("episode" in info) == ("episode" in infos and infos["_episode"][row])
            assert all(
                info["episode"][k] == infos["episode"][k][row] for k in "rl" if "episode" in info
            )
    assert statistics.episodes == counted.episode_count > 20
    assert statistics.lengths.tolist() == list(counted.length_queue)
