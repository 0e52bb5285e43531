import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import batchenv
from batchenv import BatchEnvError, ToGymEnv, ToGymnasiumEnv, ToGymnasiumVectorEnv, vectorize_gym
from tests.gym_envs import Counter
from tests.test_env import Gym3Style

# (ob, next ob, truncated) for an env that counts to 3
TRANSITIONS = [(t % 3, t % 3 + 1, t % 3 == 2) for t in range(8)]


def native(env):
    while True:
        ob = env.observe()[1]
        env.act([0])
        yield ob[0, 0], env.ending().ob[0, 0], env.ending().truncated[0]


def old_gym(env):
    env = ToGymEnv(env)
    ob = env.reset()
    while True:
        after, _, done, info = env.step(0)
        yield ob[0], after[0], info.get("TimeLimit.truncated", False)
        ob = env.reset() if done else after


def single(env):
    env = ToGymnasiumEnv(env)
    ob, _ = env.reset()
    while True:
        after, _, terminated, truncated, _ = env.step(0)
        yield ob[0], after[0], truncated
        ob = env.reset()[0] if terminated or truncated else after


def vector(env):
    env = ToGymnasiumVectorEnv(env)
    ob, _ = env.reset()
    while True:
        after, _, _, truncated, info = env.step(np.array([0]))
        yield ob[0, 0], info.get("final_obs", after)[0][0], truncated[0]
        ob = after


def there_and_back(env):
    return native(batchenv.FromGymEnv(ToGymEnv(batchenv.FromGymEnv(ToGymnasiumEnv(env)))))


def next_step(env):
    return native(batchenv.FromGymnasiumVectorEnv(ToGymnasiumVectorEnv(env, "NextStep")))


def sb3(env):
    return native(batchenv.FromBaselinesVecEnv(batchenv.ToSB3VecEnv(env)))


def dm(env):
    return native(batchenv.FromDmEnv(batchenv.ToDmEnv(env)))


@pytest.mark.sweep(keep=10)
@pytest.mark.parametrize(
    "route", [native, old_gym, single, vector, there_and_back, next_step, sb3, dm]
)
def test_every_adapter_gives_the_same_transitions(route, workers):
    with vectorize_gym(1, Counter, workers=workers) as env:
        transitions = route(env)
        assert [next(transitions) for _ in range(8)] == TRANSITIONS


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("id", ["CartPole-v1", "Blackjack-v1", "Pendulum-v1"])
def test_the_single_adapter_passes_the_checker_of_gymnasium(id):
    check_env(ToGymnasiumEnv(batchenv.make(id, render_mode="rgb_array")))


def test_the_single_adapter_draws_the_same_episodes_as_the_env_itself():
    ours, peer = ToGymnasiumEnv(batchenv.make("CartPole-v1")), gymnasium.make("CartPole-v1")
    for seed in (3, None, None):
        np.testing.assert_equal(ours.reset(seed=seed), peer.reset(seed=seed))
        while not (expected := peer.step(1))[2]:
            np.testing.assert_equal(ours.step(1), expected)
        np.testing.assert_equal(ours.step(1), expected)


def test_a_gym3_style_env_works_with_what_it_has():
    envs = ToGymnasiumVectorEnv(Gym3Style())
    with pytest.warns(UserWarning, match="no restart"):
        envs.reset(seed=0)
    *_, (_, _, terminated, _, info) = (envs.step([0, 0]) for _ in range(3))
    assert terminated.all() and info["final_obs"].tolist() == [2, 2]


def test_the_vector_adapter_calls_sets_renders_and_takes_wrappers(workers):
    inner = vectorize_gym(2, Counter, render_mode="rgb_array", seed=0, workers=workers)
    envs = ToGymnasiumVectorEnv(inner)
    envs.set_attr("lengths", [(1,), (2,)])
    assert envs.get_attr("lengths") == ((1,), (2,)) and envs.call("add", 1, b=2) == (3, 4)
    wrapped = gymnasium.wrappers.vector.ClipReward(envs, 0, 1)
    wrapped.reset()
    assert wrapped.step(np.array([2, 0]))[1].tolist() == [1, 0]
    assert envs.get_attr("renders") == (0, 0)
    assert [frame[0, 0, 0] for frame in envs.render()] == [0, 1]
    envs.close()


def test_a_single_adapter_refuses_a_batch():
    with pytest.raises(BatchEnvError, match="num=1"):
        ToGymEnv(Gym3Style())
