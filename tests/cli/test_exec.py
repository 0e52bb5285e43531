"""`batchenv exec` runs a program as `python` would, but with our vector envs."""

import subprocess
import sys
import zipfile

import numpy as np
import pytest

from tests.needs import need

GYMNASIUM = """
import hashlib, sys
import gymnasium, numpy as np
from gymnasium.vector import {kind}

LOG = []

class Logged(gymnasium.Wrapper):
    def step(self, action):
        LOG.append(action)
        return self.env.step(action)

def make():
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))
    return Logged(env) if "--logged" in sys.argv else env

if __name__ == "__main__":
    envs = {kind}([make] * 3)
    print(sys.argv[1:], isinstance(envs, {kind}), envs.metadata["autoreset_mode"])
    digest = hashlib.sha256(envs.reset(seed=0)[0])
    for step in range(60):
        digest.update(np.column_stack(envs.step(np.ones(3, int))[:4]).tobytes())
    print(digest.hexdigest(), len(LOG), envs.get_attr("gravity"), envs.get_attr("episode_count"))
    envs.close()
    print(envs.closed)
    sys.exit(7)
"""
SB3 = """
import hashlib
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

if __name__ == "__main__":
    envs = VecNormalize(make_vec_env("Hopper-v4", 2, seed=0, vec_env_cls={kind}))
    model = PPO("MlpPolicy", envs, n_steps=64, n_epochs=2, seed=0).learn(256)
    weights = b"".join(x.detach().numpy().tobytes() for x in model.policy.parameters())
    print(hashlib.sha256(weights).hexdigest(), isinstance(envs.venv, {kind}))
    print(evaluate_policy(model, envs, 2), envs.env_method("get_episode_lengths"))
    envs.close()
"""


def run_both_ways(folder, text, *arguments):
    (folder / "train.py").write_text(text)
    stock, ours = (
        subprocess.run(
            [sys.executable, *way, *arguments],
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=180,
        )
        for way in ([], ["-m", "batchenv", "exec"])
    )
    assert (ours.returncode, ours.stdout) == (stock.returncode, stock.stdout), ours.stderr
    return ours


@pytest.mark.sweep(keep=2)
@pytest.mark.parametrize("kind", ["SyncVectorEnv", "AsyncVectorEnv"])
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["train.py", "-m", "--help"], "the twin of CartPole-v1, under RecordEpisodeStatistics"),
        (["-m", "train", "--logged"], "The stock class ran, since an env uses LOG"),
    ],
)
def test_a_gymnasium_program_is_unchanged(tmp_path, kind, arguments, words):
    ours = run_both_ways(tmp_path, GYMNASIUM.format(kind=kind), *arguments)
    assert ours.returncode == 7 and " True " in ours.stdout
    assert (
        f"{kind}, 180 steps" in ours.stderr
        and words in ours.stderr
        and "The envs took" in ours.stderr
    )


@pytest.mark.sweep(keep=1)
@pytest.mark.parametrize("kind", ["DummyVecEnv", "SubprocVecEnv"])
def test_ppo_ends_with_the_same_weights(tmp_path, kind):
    need("stable_baselines3")
    ours = run_both_ways(tmp_path, SB3.format(kind=kind), "train.py")
    assert ours.returncode == 0 and "the twin of Hopper-v4, under Monitor" in ours.stderr


def test_an_exception_is_the_programs_own(tmp_path):
    ours = run_both_ways(tmp_path, "raise KeyError('mine')", "train.py")
    assert "KeyError: 'mine'" in ours.stderr and "nothing changed" in ours.stderr


@pytest.mark.sweep
def test_rl_zoo_ends_with_the_same_weights_and_monitor_files(tmp_path):
    need("rl_zoo3")
    runs = []
    for folder, way in (("stock", []), ("ours", ["-m", "batchenv", "exec"])):
        command = [
            sys.executable,
            *way,
            "-m",
            "rl_zoo3.train",
            "--algo",
            "ppo",
            "--env",
            "Hopper-v4",
        ]
        command += [
            "-n",
            "512",
            "--seed",
            "1",
            "-f",
            folder,
            "--eval-freq",
            "256",
            "--eval-episodes",
            "2",
        ]
        command += ["-params", "n_envs:2", "n_steps:128", "n_epochs:1"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=180)
        assert done.returncode == 0, done.stderr
        logs = tmp_path / folder / "ppo" / "Hopper-v4_1"
        weights = zipfile.ZipFile(logs / "Hopper-v4.zip").read("policy.pth")
        lines = [x for path in sorted(logs.glob("*.csv")) for x in path.read_text().split("\n")[1:]]
        scores = np.load(logs / "evaluations.npz")["results"].tolist()
        runs.append((weights, [line.rpartition(",")[0] for line in lines], scores))
    assert runs[0] == runs[1] and len(runs[0][1]) > 6
    assert done.stderr.count("the twin of Hopper-v4") == 2, done.stderr


def test_moved_envs_that_are_never_closed_end_quietly(tmp_path):
    program = """
import time, gymnasium, numpy as np

class Slow(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(0.002)
        return self.env.step(action)

envs = gymnasium.vector.SyncVectorEnv([lambda: Slow(gymnasium.make("CartPole-v1"))] * 2)
envs.reset(seed=0)
print([envs.step(np.ones(2, int))[0].sum() for _ in range(30)])
"""
    (tmp_path / "train.py").write_text(program)
    command = [sys.executable, "-m", "batchenv", "exec", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0
    assert "2 workers" in done.stderr and "Traceback" not in done.stderr
