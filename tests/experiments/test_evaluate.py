import contextlib
import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import batchenv
from batchenv import evaluate, wrappers
from batchenv.cli import main
from batchenv.testing import CountingEnv, TimingEnv
from tests.experiments import stored

ROOT = Path(__file__).parents[2]


def lean(ob):
    return (ob[:, 2] > 0).astype(np.int64)


def hop(ob):
    return np.tanh(3 * ob[:, 2:5]).astype(np.float32)


def land(ob):
    return np.where(ob[:, 3] < -0.5, 2, 0)


def plain_loop(id, policy, episodes, seed):
    env, results = gymnasium.make(id), []
    for k in range(episodes):
        ob, _ = env.reset(seed=seed + k)
        total, length, is_over = 0.0, 0, False
        while not is_over:
            ob, rew, terminated, truncated, _ = env.step(policy(ob[None])[0])
            total, length, is_over = total + float(rew), length + 1, terminated or truncated
        results.append((total, length))
    return results


@pytest.mark.sweep(keep=4)
@pytest.mark.parametrize(
    ("num", "options"),
    [(1, {}), (7, {"workers": 2}), (64, {"workers": 0}), (7, {"accelerate": "auto"})],
)
@pytest.mark.parametrize(
    ("id", "policy"), [("CartPole-v1", lean), ("Hopper-v5", hop), ("LunarLander-v3", land)]
)
def test_it_equals_a_plain_loop_at_any_number_of_rows(id, policy, num, options):
    with batchenv.make(id, num, **options) as env:
        for seed in (3, 50):
            result = evaluate(env, policy, 20, seed)
            found = list(zip(result.returns.tolist(), result.lengths.tolist(), strict=True))
            assert found == plain_loop(id, policy, 20, seed)


def test_a_recurrent_policy_is_told_which_rows_begin_under_wrappers():
    def run(num):
        ages = np.zeros(num, int)

        def policy(ob, first):
            ages[:] = np.where(first, 0, ages + 1)
            return (ob[:, -1, 2] > 0) ^ (ages % 5 == 4)

        env = wrappers.NormalizeObservation(batchenv.make("CartPole-v1", num, 0, 0))
        env.load_state_dict(statistics)
        result = evaluate(wrappers.FrameStack(env, 2), lambda o, f: policy(o, f).astype(int), 15)
        assert env.state_dict() == statistics and not env.frozen
        return result.lengths.tolist()

    statistics = wrappers.NormalizeObservation(batchenv.make("CartPole-v1", 9, 0, 0)).state_dict()
    assert run(1) == run(4) == run(32)


@pytest.mark.parametrize("count", [2, 5, 6, 30, 1000])
def test_the_interval_is_students(count):
    from scipy import stats

    returns = np.random.default_rng(0).normal(size=count)
    expected = stats.t.interval(0.95, count - 1, returns.mean(), stats.sem(returns))
    result = batchenv.Evaluation(returns, returns, returns < -9, None)
    np.testing.assert_allclose(result.interval, expected, rtol=1e-3)


class Lucky(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.number = seed or 0
        return 0, {}

    def step(self, ac):
        return 0, 1.0, self.number % 3 > 0, False, {"won": self.number % 3 == 1}


@pytest.mark.parametrize("workers", [0, 2])
def test_it_counts_successes_and_bounds_an_endless_episode(workers):
    with batchenv.vectorize_gym(4, Lucky, workers=workers) as env, pytest.warns(match="4 episodes"):
        result = evaluate(env, lambda ob: ob, 10, max_steps=7, success_key="won")
    assert result.lengths.tolist() == [7, 1, 1] * 3 + [7]
    assert result.success_rate == 0.3 and "4 cut short" in str(result)


def test_it_films_row_0s_episodes_and_leaves_the_env_open(tmp_path):
    with batchenv.make("native/CartPole-v1", 2, render_mode="rgb_array") as env:
        result = evaluate(env, lean, 2, video=tmp_path)
        assert [path.name for path in tmp_path.iterdir()] == ["00000.mp4"]
        assert evaluate(env, lean, 2).lengths.tolist() == result.lengths.tolist()


def test_what_it_cannot_do_is_refused():
    with pytest.raises(ValueError, match="restart"):
        evaluate(TimingEnv(num=2), lean)
    with pytest.raises(ValueError, match="policy must be"):
        evaluate(CountingEnv(), "policy")


def test_the_commands_take_a_policy_and_wrappers(capfd):
    policy = ["--policy", f"{__name__}:lean"]
    assert main(["eval", "CartPole-v1", *policy, "--episodes", "9", "--json"]) == 0
    returns = json.loads(capfd.readouterr().out)["returns"]
    assert returns == [total for total, _ in plain_loop("CartPole-v1", lean, 9, 0)]
    limits = ["--wrapper", "TimeLimit(9)", "--wrapper", "batchenv.wrappers:ClipReward(high=0.5)"]
    assert main(["run", "CartPole-v1", *policy, *limits, "--steps", "20", "--seed", "0"]) == 0
    out = capfd.readouterr().out
    assert "2 episodes: mean return 4.5" in out and "favours short episodes" in out
    assert main(["eval", "CartPole-v1", "--policy", "nowhere:f"]) == 2
    assert main(["eval", "Pendulum-v1", "--policy", f"{__name__}:land"]) == 1
    assert "the policy raised IndexError" in capfd.readouterr().err


@pytest.mark.sweep
def test_ppo_that_is_killed_and_resumed_ends_with_the_same_weights(tmp_path):
    import torch

    def command(name):
        script = [sys.executable, ROOT / "examples/ppo.py", "--updates", "12"]
        return [*script, "--checkpoint", tmp_path / name, "--plot", tmp_path / "curve.png"]

    subprocess.run(command("whole"), capture_output=True)
    with subprocess.Popen(command("killed"), stdout=subprocess.DEVNULL) as run:
        while not (tmp_path / "killed/agent.pt").exists() and run.poll() is None:
            time.sleep(0.01)
        run.kill()
    assert torch.load(tmp_path / "killed/agent.pt")["update"] < 12
    subprocess.run(command("killed"), capture_output=True)
    whole, resumed = (torch.load(tmp_path / name / "agent.pt") for name in ("whole", "killed"))
    assert resumed["update"] == 12
    assert all(torch.equal(whole["actor"][key], resumed["actor"][key]) for key in whole["actor"])


def normalized(rows):
    env = batchenv.make("CartPole-v1", len(rows), 0, 0)
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(env))


@pytest.mark.parametrize(
    "make",
    [
        lambda: normalized(range(2)),
        lambda: batchenv.PoolEnv(normalized, 2, 2, start_method="fork"),
        lambda: batchenv.ConcatEnv([normalized([0]), normalized([1])]),
        lambda: batchenv.make(
            "CartPole-v1",
            2,
            0,
            wrappers=[gymnasium.wrappers.NormalizeObservation, gymnasium.wrappers.NormalizeReward],
        ),
    ],
)
def test_normalizers_learn_nothing_and_scale_no_return_wherever_they_are(make):
    with make() as env:
        for _ in range(50):
            env.act(lean(env.observe()[1]))
        results = [evaluate(env, lean, 2) for _ in range(3)]
        assert all(each.returns.tolist() == results[0].lengths.tolist() for each in results)
        env.act([0, 0])
        assert (env.observe()[0] != 1).all()


def test_each_task_gets_its_share_of_the_episodes_on_any_number_of_rows():
    for num in (2, 6):
        limits = batchenv.per_row([3, 7] * (num // 2))
        with batchenv.make("CartPole-v1", num, workers=0, max_episode_steps=limits) as env:
            assert evaluate(env, lean, 10).lengths.tolist() == [3, 7] * 5
            assert evaluate(env, lean, 2).lengths.tolist() == [3, 7]
    parts = [batchenv.make("CartPole-v1", 2, workers=0, max_episode_steps=n) for n in (3, 7)]
    with batchenv.ConcatEnv(parts) as env:
        assert evaluate(env, lean, 6).lengths.tolist() == [3, 7] * 3


class TellsOnlyOfSuccess(gymnasium.Wrapper):
    def step(self, action):
        *results, truncated, info = self.env.step(action)
        return *results, truncated, {"is_success": True} if truncated else info


def test_a_success_is_found_though_the_first_episodes_to_end_tell_of_none():
    with batchenv.make(
        "CartPole-v1", 7, workers=0, max_episode_steps=45, wrappers=[TellsOnlyOfSuccess]
    ) as env:
        result = evaluate(env, lean, 20)
    assert result.successes.tolist() == (result.lengths == 45).tolist()


class Paid(gymnasium.Env):
    """It pays 1 for each of ``length`` steps, and succeeds in the middle."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=10, key="success"):
        self.length, self.key = length, key

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return 0, {}

    def step(self, ac):
        self.time += 1
        return 0, 1.0, self.time >= self.length, False, {self.key: self.time == 2}


def idle(ob):
    return np.zeros(len(ob), int)


def two_functions(workers):
    return batchenv.vectorize_gym([lambda: Paid(10), lambda: Paid(200)], workers=workers)


def one_function_with_two_results(workers):
    lengths = iter([10, 200])
    return batchenv.vectorize_gym(2, lambda: Paid(next(lengths)), workers=0)


def changed_later(workers):
    env = batchenv.vectorize_gym(2, Paid, workers=workers)
    env.callmethod("set_attr", ["length"] * 2, [10, 200])
    return env


def limited_by_lambdas(workers):
    limits = [lambda env, n=n: gymnasium.wrappers.TimeLimit(env, n) for n in (10, 200)]
    return batchenv.vectorize_gym([lambda f=f: f(Paid(999)) for f in limits], workers=workers)


@pytest.mark.sweep(keep=5)
@pytest.mark.parametrize(
    "make",
    [
        two_functions,
        one_function_with_two_results,
        changed_later,
        limited_by_lambdas,
        lambda workers: CountingEnv(2, [10, 200]),
    ],
)
def test_rows_that_are_not_known_to_be_alike_have_equal_weight(make, workers):
    with make(workers) as env:
        for episodes in (20, 5):
            assert evaluate(env, lambda ob: idle(ob) + 1, episodes).mean == pytest.approx(105)


@pytest.mark.parametrize("options", [{"id": "native/CartPole-v1"}, {"accelerate": True}])
def test_rows_with_other_parameters_are_other_tasks(options):
    with batchenv.make(**{"id": "CartPole-v1", **options}, num=4) as env:
        assert evaluate(env, lean, 8).tasks is None
        env.callmethod("set_params", tau=[0.02, 0.02, 0.02, 0.002])
        result = evaluate(env, lean, 8)
    assert result.tasks.tolist() == [0, 1] * 4
    assert result.lengths[1::2].min() > result.lengths[::2].max()


def test_rows_from_one_function_are_one_task(workers):
    def make():
        return gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("Hopper-v5"))

    with batchenv.vectorize_gym(3, make, workers=workers) as env:
        stored.future(env, 30)
        assert evaluate(env, hop, 4).tasks is None


def cleanrl_rewards(env):
    scaled = gymnasium.wrappers.NormalizeReward(env)
    return gymnasium.wrappers.TransformReward(scaled, lambda rew: np.clip(rew, -0.5, 0.5))


def shaped_batch(env):
    return wrappers.ClipReward(wrappers.NormalizeReward(env), high=0.5)


@pytest.mark.sweep(keep=3)
@pytest.mark.parametrize(
    "make",
    [
        lambda: batchenv.make("Hopper-v5", 3, workers=0, wrappers=[cleanrl_rewards]),
        lambda: batchenv.make("Hopper-v5", 3, workers=2, wrappers=[cleanrl_rewards]),
        lambda: shaped_batch(batchenv.make("Hopper-v5", 3, accelerate=True)),
        lambda: shaped_batch(batchenv.make("Hopper-v5", 3, workers=2, accelerate=True)),
        lambda: batchenv.PoolEnv(
            lambda rows: shaped_batch(batchenv.make("Hopper-v5", len(rows), accelerate=True)), 3, 2
        ),
    ],
)
def test_the_return_is_the_envs_own_and_the_shaped_one_is_apart(make):
    with make() as env:
        result = evaluate(env, hop, 6)
    found = list(zip(result.returns.tolist(), result.lengths.tolist(), strict=True))
    assert found == plain_loop("Hopper-v5", hop, 6, 0)
    assert (result.shaped_returns <= result.lengths / 2).all() and "shaped" in str(result)


def sb3_pacman():
    from stable_baselines3.common.atari_wrappers import AtariWrapper

    game = gymnasium.make("ale_py:ALE/MsPacman-v5", frameskip=1)
    return AtariWrapper(game, clip_reward=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: batchenv.make("ALE/MsPacman-v5", 1, 0, 0, atari={"episodic_life": True}),
        lambda: batchenv.vectorize_gym(1, sb3_pacman, seed=0, workers=0),
    ],
)
def test_atari_is_scored_and_counted_by_whole_games(make):
    with wrappers.EpisodeStatistics(make()) as env:
        (ale,), steps, lives = env.callmethod("ale"), 0, 0
        while not env.episodes:
            env.act([0])
            steps += 1
            lives += env.observe()[2][0]
        assert (lives, env.lengths.tolist()) == (3, [steps])
        seen = set()
        result = evaluate(env, lambda ob: seen.add(ale.lives()) or idle(ob), 1)
        assert env.episodes == 1
    assert seen >= {1, 2, 3} and result.returns[0] >= 60 and result.returns[0] % 10 == 0


@pytest.mark.parametrize(("key", "rate"), [("success", 1), ("is_success", 0)])
def test_success_counts_when_its_benchmark_says(key, rate, workers):
    class Passing(batchenv.Wrapper, changes="infos"):
        pass

    with batchenv.vectorize_gym(2, lambda: Paid(key=key), workers=workers) as env:
        assert evaluate(env, idle, 4).success_rate == rate
        assert evaluate(Passing(env), idle, 4).success_rate == rate


class Deaf(Paid):
    """As Meta-World's envs, it takes a seed when it is made, and ignores that of a reset."""

    def __init__(self, seed=None):
        super().__init__()
        self.rng = np.random.default_rng(seed)

    def reset(self, seed=None, options=None):
        self.time, self.length = 0, self.rng.integers(1, 200)
        return 0, {}


def test_an_env_that_ignores_seeds_is_seeded_when_it_is_made(workers):
    gymnasium.registry.pop("Deaf-v0", None)
    gymnasium.register("Deaf-v0", Deaf)
    runs = []
    for _ in range(2):
        with batchenv.make("Deaf-v0", 4, seed=0, workers=workers) as env:
            runs.append(evaluate(env, idle, 4).returns.tolist())
    del gymnasium.registry["Deaf-v0"]
    assert runs[0] == runs[1] and len(set(runs[0])) == 4


def test_copies_of_one_episode_give_no_false_interval():
    with batchenv.vectorize_gym(4, lambda: Deaf(seed=1), workers=0) as env:
        with pytest.warns(match="3 episodes were copies"):
            assert evaluate(env, idle, 4).interval == (-np.inf, np.inf)
        with pytest.warns(match="9 episodes were copies"):
            interval = evaluate(env, idle, 12).interval
    with batchenv.vectorize_gym(1, lambda: Deaf(seed=1), workers=0) as env:
        assert interval == pytest.approx(evaluate(env, idle, 3).interval)


@pytest.mark.sweep(keep=2)
@pytest.mark.parametrize("failure", [None, ZeroDivisionError, KeyboardInterrupt])
def test_it_leaves_the_env_as_it_found_it(failure, workers):
    class Failing(gymnasium.Wrapper):
        def step(self, ac):
            if failure and workers == 0 and self.unwrapped.np_random_seed == 1002:
                raise failure
            return self.env.step(ac)

    def make():
        each = [Failing, gymnasium.wrappers.NormalizeObservation, cleanrl_rewards]
        env = batchenv.make("CartPole-v1", 2, 0, workers, wrappers=each)
        return shaped_batch(wrappers.NormalizeObservation(wrappers.EpisodeStatistics(env)))

    def policy(ob):
        if failure and next(steps) == 60:
            raise failure
        return idle(ob)

    steps = itertools.count()
    with make() as env, make() as untouched:
        stored.future(env, 30), stored.future(untouched, 30)
        expected = (batchenv.EnvError, failure) if failure else ()
        with pytest.raises(expected) if failure else contextlib.nullcontext():
            evaluate(env, policy, 30, seed=1000)
        assert stored.future(env, 60) == stored.future(untouched, 60)


def test_an_env_that_cannot_be_saved_gets_its_generators_and_statistics_back():
    def make():
        return wrappers.EpisodeStatistics(batchenv.make("LunarLander-v3", 2, 0, 0))

    with make() as env, make() as untouched:
        stored.future(env, 5), stored.future(untouched, 5)
        evaluate(env, land, 3)
        batchenv.reset(untouched)
        assert env.lengths.tolist() == untouched.lengths.tolist() == [5, 5]
        assert env.observe()[1].tobytes() == untouched.observe()[1].tobytes()


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2}, {"accelerate": True}])
def test_actions_keep_their_dtype(options):
    def policy(ob):
        return np.tanh(3 * ob[:, 2:5])

    expected = [total for total, _ in plain_loop("Hopper-v5", policy, 4, 0)]
    with batchenv.make("Hopper-v5", 2, **options) as env:
        for stack in (env, wrappers.EpisodeStatistics(env)):
            assert evaluate(stack, policy, 4).returns.tolist() == expected


@pytest.mark.parametrize(
    "recorder", [batchenv.TrajectoryRecorderWrapper, batchenv.DatasetRecorderWrapper]
)
def test_a_recorder_gets_just_the_episodes_that_count(recorder, tmp_path):
    with recorder(batchenv.make("Hopper-v5", 16, workers=0), tmp_path) as env:
        result = evaluate(env, lambda ob: np.tanh(3 * ob[:, 2:5]), 4)
    dataset = batchenv.Dataset(tmp_path, unfinished=True)
    assert sorted(dataset.lengths) == sorted(result.lengths)
    assert main(["replay", str(tmp_path)]) == 0


def test_a_wrapper_that_changes_rewards_must_say_so():
    class Bonus(batchenv.StepWrapper, changes="infos"):
        def on_step(self, step):
            return step.rew + 10

    class Doubled(batchenv.Wrapper, changes="infos"):
        def observe(self):
            rew, ob, first = self.env.observe()
            return 2 * rew, ob, first

    with pytest.raises(ValueError, match="Bonus returns rewards.*'rewards'"):
        evaluate(Bonus(batchenv.make("CartPole-v1")), lean, 1)
    envs = batchenv.ToGymnasiumVectorEnv(Doubled(batchenv.make("CartPole-v1")))
    envs.reset()
    with pytest.raises(ValueError, match="Doubled has changed the rewards"):
        envs.step([0])


def test_a_model_of_sb3_is_a_policy():
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    training = VecNormalize(make_vec_env("CartPole-v1", 2, seed=0))
    model = PPO("MlpPolicy", training, n_steps=32, n_epochs=1, seed=0).learn(64)

    def policy(ob):
        return model.predict(training.normalize_obs(ob), deterministic=True)[0]

    with batchenv.make("CartPole-v1", 1) as env:
        returns = evaluate(env, model, 5).returns.tolist()
    assert returns == [total for total, _ in plain_loop("CartPole-v1", policy, 5, 0)]


@pytest.mark.parametrize("id", ["native/CartPole-v1", "native/Pendulum-v1", "native/Snake-v0"])
@pytest.mark.parametrize("num", [1, 7, 70])
def test_compiled_code_counts_as_a_plain_loop_does(id, num):
    def policy(ob):
        sign = ob.reshape(len(ob), -1)[:, 2:3] > 0
        return sign.astype(np.float32) if "Pendulum" in id else sign[:, 0].astype(int)

    expected = []
    with batchenv.make(id, 1, max_episode_steps=60) as env:
        for seed in range(5, 25):
            batchenv.reset(env, seed)
            total, steps = 0.0, 0
            while not steps or not env.observe()[2][0]:
                env.act(policy(env.observe()[1]))
                total, steps = total + float(env.observe()[0][0]), steps + 1
            expected.append((total, steps))
    with batchenv.make(id, num, max_episode_steps=60) as env:
        result = evaluate(env, policy, 20, 5)
    assert list(zip(result.returns.tolist(), result.lengths.tolist(), strict=True)) == expected
