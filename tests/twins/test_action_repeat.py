"""``ActionRepeat`` gives what the usual wrapper of one env gives."""

import gymnasium
import numpy as np
import pytest

import batchenv
from batchenv.core.snapshot import same
from batchenv.testing import check_conformance
from batchenv.wrappers import ActionRepeat, EpisodeStatistics


class Repeated(gymnasium.Wrapper):
    def step(self, action):
        total = 0.0
        for _ in range(3):
            ob, reward, terminated, truncated, info = self.env.step(action)
            total += reward
            if terminated or truncated:
                break
        return ob, total, terminated, truncated, info


def shown(env):
    return env.observe(), env.ending(), env.get_info()


@pytest.mark.sweep(keep=5)
@pytest.mark.parametrize("id", ["CartPole-v1", "Taxi-v4", "Hopper-v5"])
@pytest.mark.parametrize(
    "options", [{"accelerate": True}, {"workers": 0}, {"workers": 2}], ids=["twin", "real", "pool"]
)
def test_it_equals_a_wrapper_on_each_env(id, options):
    ours = ActionRepeat(batchenv.make(id, 4, 0, max_episode_steps=20, **options), 3)
    theirs = batchenv.make(id, 4, 0, 0, max_episode_steps=20, wrappers=[Repeated])
    rng = np.random.default_rng(0)
    with ours, theirs:
        for step in range(40):
            ac = batchenv.types_np.sample(ours.ac_space, (4,), rng)
            if step % 7 == 6:
                state = batchenv.get_state(ours)
                ours.act(ac)
                batchenv.set_state(ours, state)
                assert same(shown(theirs), shown(ours))
            for env in (ours, theirs):
                env.act(ac) if step != 20 else batchenv.reset(env, mask=[True, False] * 2)
            assert same(shown(theirs), shown(ours)), step


def test_next_step_mode_equals_gymnasiums():
    ours = batchenv.ToGymnasiumVectorEnv(
        ActionRepeat(batchenv.make("CartPole-v1", 3), 3), "NextStep"
    )
    theirs = gymnasium.vector.SyncVectorEnv([lambda: Repeated(gymnasium.make("CartPole-v1"))] * 3)
    assert same(theirs.reset(seed=0), ours.reset(seed=0))
    for ac in np.random.default_rng(0).integers(0, 2, (40, 3)):
        assert same(theirs.step(ac), ours.step(ac))


def test_statistics_beneath_it_count_every_step():
    env = ActionRepeat(
        EpisodeStatistics(batchenv.make("CartPole-v1", 2, 0, max_episode_steps=5)), 4
    )
    env.act([0, 1])
    env.act([1, 0])
    assert env.observe()[0].tolist() == [1, 1]
    assert [info["episode"]["l"] for info in env.get_info()] == [5, 5]


def test_conformance():
    check_conformance(lambda: ActionRepeat(batchenv.make("CartPole-v1", 3, 0), 3))


def test_a_recorder_beneath_it_is_refused(tmp_path):
    env = batchenv.TrajectoryRecorderWrapper(batchenv.make("CartPole-v1", 2), tmp_path)
    with pytest.raises(ValueError, match="put the recorder around"):
        ActionRepeat(env, 2)
