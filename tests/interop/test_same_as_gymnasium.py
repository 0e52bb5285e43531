"""The same seeds and actions give what Gymnasium's own vector env gives, bit for bit."""

import contextlib
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import batchenv
from batchenv.core.layout import Layout
from batchenv.core.snapshot import same
from batchenv.registry.ids import gym_maker
from tests.gym_envs import Counter

IDS = [
    "CartPole-v1",
    "Pendulum-v1",
    "FrozenLake-v1",
    "Blackjack-v1",
    "Hopper-v5",
    "MiniGrid-LavaGapS5-v0",
    "ALE/Pong-v5",
]


def reference(make_one, num):
    return SyncVectorEnv([make_one] * num, autoreset_mode=AutoresetMode.SAME_STEP)


def comparable(layout, ob):
    leaves = zip(layout.leaves, layout.flatten(ob), strict=True)
    return [list(value) if leaf.is_object else value for leaf, value in leaves]


@pytest.mark.parametrize(
    "id", [id if id == "CartPole-v1" else pytest.param(id, marks=pytest.mark.sweep) for id in IDS]
)
def test_ten_thousand_steps_are_identical_for_any_number_of_workers(id):
    num, episodes = 4, 0
    counts = range(4) if id == "CartPole-v1" else (0, 3)
    with contextlib.ExitStack() as stack:
        envs = [stack.enter_context(batchenv.make(id, num, seed=3, workers=n)) for n in counts]
        peer = stack.enter_context(contextlib.closing(reference(lambda: gymnasium.make(id), num)))
        layout = Layout(envs[0].ob_space, "ob")
        expected, _ = peer.reset(seed=3)
        peer.action_space.seed(0)
        for env in envs:
            assert same(comparable(layout, env.observe()[1]), comparable(layout, expected))
        for _ in range(10_000 // num):
            ac = peer.action_space.sample()
            for env in envs:
                env.act(ac)
            expected, reward, terminated, truncated, info = peer.step(ac)
            ended = np.flatnonzero(terminated | truncated)
            episodes += len(ended)
            for env in envs:
                rew, ob, first = env.observe()
                assert same(comparable(layout, ob), comparable(layout, expected))
                assert same((rew, first), (reward.astype(np.float32), terminated | truncated))
                for row in ended:
                    ending = env.ending()
                    assert ending.truncated[row] == (truncated[row] and not terminated[row])
                    ours = layout.flatten(layout.row(ending.ob, row))
                    assert all(map(np.array_equal, ours, layout.flatten(info["final_obs"][row])))
    assert episodes >= 4


@pytest.mark.sweep(keep=1)
@pytest.mark.parametrize(
    "make_one",
    [
        functools.partial(Counter, lengths=(2, 3, 3), terminates=(True, True, False)),
        gym_maker("Pendulum-v1"),
        gym_maker("MiniGrid-LavaGapS5-v0"),
    ],
)
def test_the_vector_adapter_returns_what_sync_vector_env_does(make_one, workers):
    ours = batchenv.ToGymnasiumVectorEnv(batchenv.vectorize_gym(3, make_one, workers=workers))
    peer = reference(make_one, 3)
    assert isinstance(ours, gymnasium.vector.VectorEnv)
    assert ours.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP
    assert ours.single_observation_space == peer.single_observation_space
    assert ours.action_space == peer.action_space
    peer.action_space.seed(0)
    mask = np.array([True, False, True])
    for reset in [{"seed": 0}, {}, {"seed": [5, 4, 3], "options": {"reset_mask": mask}}]:
        results = [
            env.reset(**{k: dict(v) if k == "options" else v for k, v in reset.items()})
            for env in (ours, peer)
        ]
        assert same(*results)
        for _ in range(210):
            ac = peer.action_space.sample()
            ob, reward, terminated, truncated, info = peer.step(ac)
            got = ours.step(ac)
            np.testing.assert_equal(got[:4], (ob, reward, terminated, truncated))
            assert got[4].keys() == info.keys()
            for key in info:
                objects = key == "final_obs"
                np.testing.assert_equal(
                    *(list(i[key]) if objects else i[key] for i in (got[4], info))
                )
    ours.close()
    assert ours.env.closed
