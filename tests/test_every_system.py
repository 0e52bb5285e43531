"""A short tour of the product, for what differs between systems. CI also runs it under Wine."""

import json
import os
import re
import subprocess
import sys
import threading
import time
import urllib.request

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
from websockets.sync.client import connect

import batchenv
from batchenv.checkpoints import proof
from batchenv.system import files, host, sandbox
from batchenv.system.trial import TrialTimeout, leaving_no_trace
from tests import scripts
from tests.gym_envs import Counter

FIXTURES = scripts.ROOT / "tests" / "fixtures"
COMMAND = [sys.executable, "-m", "batchenv"]


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "größe 日本"
    path.mkdir()
    return path


def play(env, steps):
    rng = np.random.default_rng(0)
    seen = []
    for _ in range(steps):
        env.act(batchenv.types_np.sample(env.ac_space, (env.num,), rng))
        seen.append(env.observe())
    return seen


def test_a_second_program_takes_a_twin_from_the_cache(folder):
    source = """
        import batchenv
        with batchenv.make("CartPole-v1", 2, seed=0, accelerate=True) as env:
            env.act([0, 1])
            print("numba" in sys.modules, env.observe()[1].tobytes().hex())
    """
    first, second = (scripts.run(source, folder).split() for _ in range(2))
    assert second == ["False", first[1]]


def test_exec_leaves_a_programs_results_as_they_were(folder):
    source = """
        import gymnasium, numpy as np
        if __name__ == "__main__":
            envs = gymnasium.vector.AsyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 2)
            envs.reset(seed=0)
            print(sum(envs.step(np.array([0, 1]))[0].sum() for _ in range(50)))
            envs.close()
    """
    expected = scripts.run(source, folder)
    done = subprocess.run(
        [*COMMAND, "exec", "script.py"], cwd=folder, capture_output=True, text=True
    )
    assert done.stdout == expected and "twin" in done.stderr, done.stderr


@pytest.mark.parametrize("id", ["Hopper-v5", "ALE/Pong-v5"])
def test_a_checkpoint_resumes_exactly_from_its_file(id, folder):
    with batchenv.make(id, 1, seed=0, workers=0) as env:
        play(env, 20)
        batchenv.get_state(env).save(folder / "state")
        expected = play(env, 100)
        batchenv.set_state(env, batchenv.load_state(folder / "state"))
        np.testing.assert_equal(play(env, 100), expected)


class Hidden(Counter):
    steps = 0

    def step(self, action):
        Hidden.steps += 1
        return super().step(Hidden.steps)


class Tally(batchenv.Wrapper):
    steps = 0

    def __init__(self, env):
        super().__init__(env)
        self.lock = threading.Lock()  # which pickle refuses

    def act(self, ac):
        Tally.steps += 1
        super().act(ac)

    def observe(self):
        rew, ob, first = super().observe()
        return rew + Tally.steps, ob, first


class Ages(batchenv.StepWrapper, changes="rewards", row_state="ages"):
    def __init__(self, env):
        super().__init__(env)
        self.ages = np.zeros(env.num)

    def on_step(self, step):
        self.ages += 1
        return self.ages


def test_a_users_env_is_proved_or_refused_without_a_fork(monkeypatch):
    for module in (sandbox, proof):
        monkeypatch.setattr(module, "CAN_FORK", False)
    with Ages(batchenv.vectorize_gym(1, Counter, workers=0)) as env:
        state = batchenv.get_state(env)
        expected = play(env, 5)
        batchenv.set_state(env, state)
        np.testing.assert_equal(play(env, 5), expected)
    for env in (batchenv.FromGymEnv(Hidden()), Tally(batchenv.testing.CountingEnv())):
        with (
            env,
            pytest.raises(batchenv.BatchEnvError, match="a restored copy gave different results"),
        ):
            batchenv.get_state(env)
    assert Hidden.steps == Tally.steps == 0


def test_the_recorders_write_what_is_read_back(folder):
    env = batchenv.vectorize_gym(2, Counter, render_mode="rgb_array", workers=0)
    env = batchenv.VideoRecorderWrapper(env, folder / "videos", info_key="rgb")
    env = batchenv.TrajectoryRecorderWrapper(env, folder / "episodes")
    env = batchenv.DatasetRecorderWrapper(env, folder / "dataset")
    with batchenv.Monitor(env, folder / "monitor", False) as env:
        for _ in range(6):
            env.act([1, 2])
    returns = [3, 3, 6, 6]
    assert sorted(batchenv.Dataset(folder / "dataset").returns) == returns
    episodes = batchenv.load_trajectories(folder / "episodes")
    assert sorted(episode["reward"].sum() for episode in episodes) == returns
    assert sorted(batchenv.load_results(folder / "monitor")["episode_rewards"]) == returns
    _, *frames = imageio_ffmpeg.read_frames(min((folder / "videos").iterdir()))
    assert len(frames) >= 3


def test_what_linux_has_written_opens_here():
    assert len(batchenv.Dataset(FIXTURES / "dataset-v1"))
    assert len(batchenv.load_trajectories(FIXTURES / "episodes-v1"))
    assert batchenv.load_results(FIXTURES / "monitor-v1")["episode_rewards"]


def test_a_file_is_replaced_although_a_reader_has_it_open_for_a_moment(folder):
    files.replace_file(folder / "file", b"old")
    reader = (folder / "file").open("rb")
    threading.Timer(0.3, reader.close).start()
    files.replace_file(folder / "file", b"new\n")
    assert [path.read_bytes() for path in folder.iterdir()] == [b"new\n"]


@pytest.mark.windows
def test_a_file_that_stays_open_is_named_and_kept(folder, monkeypatch):
    monkeypatch.setattr(host.host, "_RENAME_SECONDS", 0.1)
    files.replace_file(folder / "file", b"old")
    with (folder / "file").open(), pytest.raises(OSError, match="file: a program has it open"):
        files.replace_file(folder / "file", b"new")
    assert [path.read_bytes() for path in folder.iterdir()] == [b"old"]


@pytest.mark.windows
def test_a_desktop_says_that_it_needs_linux():
    with pytest.raises(batchenv.BatchEnvError, match="needs Linux"):
        batchenv.remote.DesktopEnv(["xterm"])


def test_a_trial_that_sleeps_is_given_up():
    with pytest.raises(TrialTimeout), leaving_no_trace(0.1):
        time.sleep(60)


def test_the_command_prints_on_a_console_that_lacks_a_character(folder):
    done = subprocess.run(
        [*COMMAND, "run", "Blackjack-v1", "--workers", "0", "--steps", "9", "--record", folder],
        capture_output=True,
        env={**os.environ, "PYTHONIOENCODING": "cp437"},
    )
    assert done.returncode == 0 and any(folder.iterdir()), done.stderr


def test_the_http_server_steps_an_env():
    with subprocess.Popen([*COMMAND, "serve", "--port", "0"], stdout=subprocess.PIPE) as server:
        try:
            url = server.stdout.readline().split()[-1].decode()
            with batchenv.HttpEnv(url, "CartPole-v1", num=1, seed=0) as env:
                assert (env.observe()[1][0] == gymnasium.make("CartPole-v1").reset(seed=0)[0]).all()
        finally:
            server.terminate()


def test_a_browser_plays_a_move(folder):
    command = [*COMMAND, "play", "FrozenLake-v1", "--web"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as player:
        try:
            url = next(filter(None, (re.search(r"http://\S+", x) for x in player.stderr)))[0]
            assert b"canvas" in urllib.request.urlopen(url, timeout=30).read()
            with connect(url.replace("http", "ws") + "socket") as socket:
                socket.recv(30)
                socket.send(json.dumps(["press", "ArrowDown"]))
                while not re.search(rb"step\D*1\b", socket.recv(30)[:400], re.I):
                    socket.send(json.dumps(["drawn"]))
        finally:
            player.terminate()
