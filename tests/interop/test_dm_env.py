import collections

import dm_env
import numpy as np
from absl.testing import absltest
from dm_env import specs, test_utils
from gymnasium import spaces

import batchenv
from batchenv import FromDmEnv, ToDmEnv
from tests.gym_envs import Counter, Echo

Command = collections.namedtuple("Command", ["gear", "pedal"])


class Track(dm_env.Environment):
    def __init__(self, last_discount=0.0):
        self.last_discount = last_discount

    def observation_spec(self):
        return {"t": specs.Array((), np.int32), "sign": specs.StringArray(())}

    def action_spec(self):
        return Command(specs.DiscreteArray(3), specs.BoundedArray((1,), np.float32, -1, 1))

    def reset(self):
        self.t = 0
        return dm_env.restart({"t": np.int32(0), "sign": "start"})

    def step(self, action):
        self.t += 1
        ob, reward = {"t": np.int32(self.t), "sign": "go"}, float(action.gear + action.pedal[0])
        if self.t < 2:
            return dm_env.transition(reward, ob, 0.5)
        return dm_env.truncation(reward, ob, self.last_discount)


def test_a_last_discount_of_zero_terminates_and_any_other_truncates():
    env = FromDmEnv([Track(0.0), Track(1.0)])
    for discounts in ([0.5, 0.5], [0, 1]):
        env.act(([1, 2], [[0.5], [-1]]))
        assert [info["discount"] for info in env.get_info()] == discounts
    rew, ob, first = env.observe()
    assert rew.tolist() == [1.5, 1] and first.all() and ob["sign"].tolist() == ["start"] * 2
    assert env.ending().truncated.tolist() == [False, True] and (env.ending().ob["t"] == 2).all()


def test_time_steps_survive_the_round_trip():
    env, peer, action = ToDmEnv(FromDmEnv(Track())), Track(), Command(1, np.zeros(1, np.float32))
    assert env.action_spec() == tuple(peer.action_spec())
    for _ in range(2):
        assert [env.step(action) for _ in range(3)] == [peer.reset(), *map(peer.step, [action] * 2)]


class TestTruncated(test_utils.EnvironmentTestMixin, absltest.TestCase):
    def make_object_under_test(self):
        return ToDmEnv(batchenv.FromGymEnv(Counter()))


class TestNested(test_utils.EnvironmentTestMixin, absltest.TestCase):
    def make_object_under_test(self):
        pair = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 5])])
        return ToDmEnv(batchenv.FromGymEnv(Echo(spaces.Dict(a=spaces.Box(0, 1, (2,)), b=pair))))
