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
