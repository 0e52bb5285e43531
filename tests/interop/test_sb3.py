import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import batchenv
from batchenv import BatchEnvError, FromBaselinesVecEnv, ToBaselinesVecEnv, ToSB3VecEnv
from batchenv.wrappers import EpisodeStatistics
from tests.gym_envs import Counter, Echo

torch.set_num_threads(1)


def counter():
    return Counter((2, 3), (True, False, False), "rgb_array")


def train(envs):
    model = PPO("MlpPolicy", envs, n_steps=64, batch_size=64, n_epochs=2, seed=3).learn(512)
    score = evaluate_policy(model, envs, 6, return_episode_rewards=True)
    envs.close()
    return torch.cat([p.flatten() for p in model.policy.parameters()]).tolist(), score


@pytest.mark.sweep(keep=1)
@pytest.mark.parametrize("id", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.filterwarnings("error:Evaluation environment is not wrapped")
def test_ppo_ends_with_the_same_weights_and_scores(id, workers):
    def make(kind, **options):
        limit = {"max_episode_steps": 25}
        return make_vec_env(id, 4, env_kwargs=limit, vec_env_cls=kind, vec_env_kwargs=options)

    expected = train(VecNormalize(make(DummyVecEnv)))
    assert train(VecNormalize(make(ToSB3VecEnv, workers=workers))) == expected
    batch = EpisodeStatistics(batchenv.make(id, 4, workers=workers, max_episode_steps=25))
    weights, (returns, lengths) = train(VecNormalize(ToSB3VecEnv(batch)))
    assert (weights, lengths) == (expected[0], expected[1][1])
    assert returns == pytest.approx(expected[1][0])


def test_every_value_is_that_of_a_dummy_vec_env(workers):
    def run(envs):
        envs.seed(0)
        envs.set_options([{"start": 1}, {}, {}])
        stacked = VecFrameStack(envs, 2)
        seen = [stacked.reset(), list(envs.reset_infos)]
        for _ in range(8):
            seen += [stacked.step(np.array([0, 1, 2])), list(envs.reset_infos), envs.render()]
        envs.set_attr("lengths", (7,), indices=[2])
        seen += [envs.get_attr("lengths"), envs.env_method("add", 1, b=2, indices=[2, 0])]
        seen += [envs.has_attr("add"), envs.has_attr("nope"), envs.env_is_wrapped(Monitor, 1)]
        seen += [envs.get_attr("renders", 1), envs.render_mode, envs.metadata["render_fps"]]
        with pytest.raises(AttributeError):
            envs.get_attr("nope")
        envs.close()
        return seen

    np.testing.assert_equal(
        run(ToSB3VecEnv([counter] * 3, workers=workers)), run(DummyVecEnv([counter] * 3))
    )


def test_a_method_is_called_only_in_the_rows_that_are_named():
    envs = ToSB3VecEnv([counter] * 3, workers=0)
    envs.env_method("render", indices=1)
    assert envs.get_attr("renders") == [0, 1, 0]
    for call, words in [("reset", "directly on the rows"), ("add", "row 0.*TypeError")]:
        with pytest.raises(BatchEnvError, match=words):
            envs.env_method(call)


def test_choices_are_shifted_to_count_from_zero():
    inner = batchenv.vectorize_gym(
        2, lambda: Echo(spaces.MultiDiscrete([2, 11], start=[0, 25])), workers=0
    )
    envs = ToSB3VecEnv(inner)
    assert envs.action_space == envs.observation_space == spaces.MultiDiscrete([2, 11])
    assert envs.step(np.array([[1, 0], [0, 10]]))[0].tolist() == [[1, 0], [0, 10]]
    assert inner.observe()[1].tolist() == [[1, 25], [0, 35]]


@pytest.mark.parametrize(
    ("make", "policy"),
    [
        (lambda: batchenv.vectorize_gym(2, lambda: Echo(spaces.MultiBinary(3)), workers=0), "Mlp"),
        (lambda: batchenv.make("native/Pendulum-v1", 2, render_mode="rgb_array"), "Mlp"),
        (lambda: batchenv.make("ALE/Pong-v5", 2, workers=0, atari=True), "Cnn"),
    ],
)
def test_ppo_runs_on_other_sources_and_spaces(make, policy):
    envs = ToSB3VecEnv(make())
    model = PPO(f"{policy}Policy", envs, n_steps=8, batch_size=16, n_epochs=1).learn(16)
    assert model.num_timesteps == 16 and envs.get_attr("render_mode") == [envs.render_mode] * 2


@pytest.mark.filterwarnings("ignore")
def test_one_row_passes_the_checker_of_sb3():
    check_env(batchenv.ToGymnasiumEnv(batchenv.make("native/CartPole-v1")))


@pytest.mark.parametrize("there_and_back", [False, True])
def test_a_vec_env_gives_the_transitions_of_its_single_envs(there_and_back):
    def batch():
        return batchenv.vectorize_gym(3, counter, seed=0, workers=0)

    envs = ToBaselinesVecEnv(batch()) if there_and_back else DummyVecEnv([counter] * 3)
    if not there_and_back:
        envs.seed(0)
    env, peer = FromBaselinesVecEnv(envs, "rgb_array"), batch()
    for step in range(8):
        env.act([0, 1, 2])
        peer.act([0, 1, 2])
        np.testing.assert_equal(env.observe(), peer.observe())
        if step:  # before the first ending, a plain VecEnv is not known to tell of them
            np.testing.assert_equal(env.ending(), peer.ending())
        for info, expected in zip(env.get_info(), peer.get_info(), strict=True):
            assert info["t"] == expected["t"] and (info["rgb"] == expected["rgb"]).all()


def test_a_vec_env_that_keeps_its_last_observations_to_itself_has_none():
    class Old(ToBaselinesVecEnv):
        def step_wait(self):
            return *super().step_wait()[:3], [{}]

    env = FromBaselinesVecEnv(Old(batchenv.FromGymEnv(gymnasium.make("Blackjack-v1"))))
    env.act([0])
    assert env.observe()[2].all() and env.ending().ob is None
