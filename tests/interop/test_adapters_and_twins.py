"""Each adapter equals its original, over real envs and over twins, and can be saved at any step."""

import functools

import gymnasium
import minigrid  # noqa: F401
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import batchenv
from batchenv import BatchEnvError, ToGymnasiumVectorEnv, get_state, load_state, set_state, wrappers
from tests.experiments.stored import as_bytes
from tests.needs import need

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")

NUM, LIMIT = 3, 5
MODES = ["SameStep", "NextStep", "Disabled"]
OPTIONS = {"CartPole-v1": {"low": -0.15, "high": 0.1}, "Pendulum-v1": {"x_init": 0.5}}
IDS = ["CartPole-v1", "Pendulum-v1", "Taxi-v4", "Hopper-v5", "MiniGrid-DoorKey-5x5-v0"]


def script(envs, id, mode, seed, steps, ended=None, draws=False):
    """Yield all that ``envs`` returns in a random run, with each step's mask of ended rows."""
    rng = np.random.default_rng(seed)
    space = gymnasium.vector.utils.batch_space(envs.single_action_space, NUM)
    space.seed(seed)
    if ended is None:
        yield envs.reset(seed=seed), (ended := np.zeros(NUM, bool))
    for _ in range(steps):
        if (mode == "Disabled" and ended.any()) or rng.random() < 0.15:
            mask = (ended & (mode == "Disabled")) | (np.arange(NUM) == rng.integers(NUM))
            options = {"reset_mask": mask, **(OPTIONS.get(id, {}) if rng.random() < 0.5 else {})}
            seeds = [int(rng.integers(9)) if rng.random() < 0.3 else None for _ in range(NUM)]
            result = envs.reset(seed=seeds, options=options)
            ended = ended & ~mask
        else:
            ac = space.sample()
            result = envs.step(ac.astype(float) if ac.dtype.kind == "f" and seed % 2 else ac)
            ended = result[2] | result[3]
        yield (result, envs.render() if draws else None), ended


def as_numbers(value):
    """Gymnasium gives an info the dtype of its first row's value, and we one that holds them
    all."""
    if isinstance(value, dict):
        return {key: as_numbers(item) for key, item in value.items()}
    if isinstance(value, tuple | list) or getattr(value, "dtype", None) == np.dtype(object):
        return [as_numbers(item) for item in value]
    return np.asarray(value).tolist() if isinstance(value, int | np.integer) else value


@pytest.mark.sweep(keep=7)
@pytest.mark.parametrize("accelerate", [False, True], ids=["real", "twin"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("id", IDS)
@settings(max_examples=3)
@given(seed=st.integers(0, 1000))
def test_the_vector_adapter_equals_gymnasiums(id, mode, accelerate, seed):
    draws = id in ("CartPole-v1", "MiniGrid-DoorKey-5x5-v0")
    kwargs = {"max_episode_steps": LIMIT, "render_mode": "rgb_array" if draws else None}
    makers = [functools.partial(gymnasium.make, id, **kwargs)] * NUM
    stock = gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode)
    batch = batchenv.make(id, NUM, workers=0, accelerate=accelerate, **kwargs)
    ours = ToGymnasiumVectorEnv(batch, mode)
    runs = (script(envs, id, mode, seed, 25, draws=draws) for envs in (stock, ours))
    for step, (expected, found) in enumerate(zip(*runs, strict=True)):
        if id == "Taxi-v4":  # whose infos mix ints and floats
            expected, found = (x[0][0][:-1] if step else x[0][0] for x in (expected, found))
        assert as_bytes(as_numbers(found)) == as_bytes(as_numbers(expected)), step
    ours.close()


BATCHES = {
    "real": lambda: batchenv.make("CartPole-v1", NUM, 0, 0, accelerate=False, max_episode_steps=4),
    "twin": lambda: batchenv.make("CartPole-v1", NUM, 0, accelerate=True, max_episode_steps=4),
    "pool": lambda: batchenv.make("CartPole-v1", NUM, 0, 2, accelerate=False, max_episode_steps=4),
    "wrapped": lambda: wrappers.FrameStack(BATCHES["real"](), 2),
}


@pytest.mark.sweep(keep=6)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        ("real", "twin"),
        ("twin", "pool"),
        ("pool", "real"),
        ("twin", "twin"),
        ("wrapped", "wrapped"),
    ],
)
def test_a_vector_adapter_resumes_exactly_from_any_step(saver, loader, mode, tmp_path):
    envs, other = (ToGymnasiumVectorEnv(BATCHES[name](), mode) for name in (saver, loader))
    for step, (_, ended) in enumerate(script(envs, "CartPole-v1", mode, 1, 10)):
        state = get_state(envs if step % 2 else envs.env)
        state.save(tmp_path / "state")
        expected = as_bytes(list(script(envs, "CartPole-v1", mode, 2, 8, ended)))
        set_state(other if step % 3 else other.env, load_state(tmp_path / "state"))
        assert as_bytes(list(script(other, "CartPole-v1", mode, 2, 8, ended))) == expected
        set_state(envs, state)
    envs.close()
    other.close()


def test_what_cannot_be_saved_or_loaded_is_refused_with_the_cure():
    envs = ToGymnasiumVectorEnv(BATCHES["real"](), "NextStep")
    envs.reset()
    for _ in range(4):
        envs.step(np.zeros(NUM, int))
    with pytest.raises(BatchEnvError, match="same class and autoreset mode"):
        set_state(ToGymnasiumVectorEnv(BATCHES["real"]()), get_state(envs))
    with pytest.raises(BatchEnvError, match="NormalizeReward .* `unwrapped`"):
        get_state(gymnasium.wrappers.vector.NormalizeReward(envs))


@pytest.mark.parametrize("accelerate", [False, True], ids=["real", "twin"])
def test_sb3s_adapter_equals_its_original_and_resumes(accelerate):
    need("stable_baselines3")
    from stable_baselines3.common.vec_env import DummyVecEnv

    def run(envs):
        results = [envs.step(np.arange(NUM) % 2) for _ in range(7)]
        return as_bytes([results, envs.reset(), envs.reset_infos, envs.get_images()])

    kwargs = {"max_episode_steps": LIMIT, "render_mode": "rgb_array"}
    stock = DummyVecEnv([lambda: gymnasium.make("CartPole-v1", **kwargs)] * NUM)
    ours, other = (
        batchenv.ToSB3VecEnv(batchenv.make("CartPole-v1", NUM, None, 0, accelerate=x, **kwargs))
        for x in (accelerate, not accelerate)
    )
    for envs in (stock, ours):
        envs.seed(4)
        envs.reset()
        envs.seed(8)
        envs.set_options(OPTIONS["CartPole-v1"])
    set_state(other, get_state(ours))
    assert run(stock) == run(ours) == run(other)
    ours.step_async(np.zeros(NUM, int))
    with pytest.raises(BatchEnvError, match="finish the step"):
        get_state(ours)


@pytest.mark.parametrize("kind", ["real", "twin", "wrapped"])
def test_a_single_env_shows_its_last_frame_and_resumes_there(kind):
    def make():
        options = {"accelerate": kind == "twin", "max_episode_steps": 3}
        batch = batchenv.make("CartPole-v1", 1, 0, 0, "rgb_array", **options)
        return batchenv.ToGymnasiumEnv(wrappers.ClipReward(batch) if kind == "wrapped" else batch)

    stock = gymnasium.make("CartPole-v1", render_mode="rgb_array", max_episode_steps=3)
    ours, other = make(), make()
    for env in (stock, ours):
        env.reset(seed=1)
        for _ in range(3):
            env.step(1)
    assert np.array_equal(ours.render(), stock.render())
    set_state(other, get_state(ours))
    assert as_bytes(stock.reset()) == as_bytes(ours.reset()) == as_bytes(other.reset())


def test_envpools_adapter_resumes_with_steps_under_way():
    def run(envs):
        results = []
        for _ in range(9):
            results.append(envs.recv())
            envs.send(np.ones(4, int), results[-1][4]["env_id"])
        return as_bytes(results)

    def make(seed):
        return batchenv.ToEnvPool(batchenv.make("CartPole-v1", 4, seed, 2, max_episode_steps=4))

    with make(0) as envs, make(7) as other:
        envs.async_reset()
        for _ in range(3):
            set_state(other, get_state(envs))
            assert run(other) == run(envs)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_seed_that_an_env_function_gives_its_action_space_is_kept(workers):
    def make():
        env = gymnasium.make("Pendulum-v1")
        env.action_space.seed(1)
        return env

    stock = gymnasium.vector.SyncVectorEnv([make] * 2)
    ours = ToGymnasiumVectorEnv([make] * 2, workers=workers)
    for name in ("single_action_space", "action_space"):
        assert as_bytes(getattr(ours, name).sample()) == as_bytes(getattr(stock, name).sample())
    ours.close()


def test_statistics_under_another_key_go_into_the_last_info():
    envs = gymnasium.make_vec(
        "CartPole-v1", 2, "sync", {"autoreset_mode": "SameStep"}, max_episode_steps=2
    )
    counted = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs, stats_key="ep")
    with batchenv.FromGymnasiumVectorEnv(counted, 0) as env:
        env.act([0, 1])
        env.act([0, 1])
        info = env.get_info()[0]
    assert info["ep"]["l"] == 2 and info["reset_info"] == {}
