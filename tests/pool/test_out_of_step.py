"""Wrappers, recorders and EnvPool's interface on parts that step apart."""

import subprocess
import sys

import envpool
import numpy as np
import pytest

import batchenv
from batchenv import BatchEnvError, ConcatEnv, PoolEnv, ToEnvPool, ready, wrappers
from batchenv.testing import CountingEnv
from tests import scripts
from tests.pool.test_pool import Probe
from tests.test_conformance import counting

pytestmark = pytest.mark.usefixtures("no_leaks")


def test_no_wrapper_or_recorder_waits_in_act(tmp_path):
    class Gated(batchenv.Wrapper, changes="infos"):
        def act(self, ac):
            scripts.eventually((tmp_path / "gate").exists, 60)
            self.env.act(ac)

        def get_info(self):
            return [{"rgb": np.zeros((8, 8, 3), np.uint8)}] * self.num

    layers = [
        wrappers.EpisodeStatistics,
        wrappers.EpisodeID,
        wrappers.Timer,
        wrappers.ClipReward,
        wrappers.NormalizeReward,
        wrappers.NormalizeObservation,
        lambda env: wrappers.TimeLimit(env, 1),
        lambda env: wrappers.FrameStack(env, 2),
        lambda env: wrappers.Recording(env, tmp_path / "json"),
        lambda env: batchenv.TrajectoryRecorderWrapper(env, tmp_path / "episodes"),
        lambda env: batchenv.VideoRecorderWrapper(env, tmp_path / "videos"),
        lambda env: batchenv.Monitor(env, tmp_path / "monitor"),
        lambda env: ConcatEnv([env]),
    ]
    with PoolEnv(lambda rows: Gated(counting(rows)), 1, timeout=5, start_method="fork") as pool:
        for layer in layers:
            env = layer(pool.parts[0])
            env.act([0])
            assert ready([env], timeout=0) == [], env
            (tmp_path / "gate").touch()
            assert ready([env]) == [env]
            env.observe()
            (tmp_path / "gate").unlink()
            pool.parts[0].close = lambda: None
            env.close()


def test_parts_record_into_one_directory_what_lock_step_would(tmp_path):
    def record(name, split):
        with batchenv.make("CartPole-v1", 4, seed=0, workers=2, start_method="fork") as pool:
            left = {
                batchenv.TrajectoryRecorderWrapper(e, tmp_path / name): 100 for e in split(pool)
            }
            parts = list(left)
            while left:
                part = ready(left)[0]
                part.act((part.observe()[1][:, 2] > 0).astype(int))
                left[part] -= 1
                if not left[part]:
                    del left[part]
            for part in parts:
                part.close()
        episodes = list(batchenv.load_trajectories(tmp_path / name))
        for episode in episodes:
            del episode["origin"]["run"]
        return sorted((e["ob"].tobytes(), e["act"].tobytes(), str(e["origin"])) for e in episodes)

    together = record("together", lambda pool: [pool])
    assert len(together) >= 8 and record("apart", lambda pool: pool.parts) == together


def rows_seen(envs, batches):
    """For each row, its results in order, under a policy that depends only on them."""
    seen = [[] for _ in range(4)]
    envs.async_reset()
    for _ in range(batches):
        ob, *results, info = envs.recv()
        for i, row in enumerate(info["env_id"]):
            seen[row].append((*(x[i].item() for x in results), info["elapsed_step"][i].item()))
        envs.send(np.ones(len(ob), int), info["env_id"])
    return seen


def test_send_and_recv_give_each_row_what_envpool_does():
    theirs = envpool.make("CartPole-v1", "gymnasium", num_envs=4, max_episode_steps=4)
    expected = rows_seen(theirs, 200)
    pool = batchenv.make("CartPole-v1", 4, 0, workers=2, max_episode_steps=4)
    with ToEnvPool(pool, batch_size=2) as envs:
        assert envs.action_space == theirs.action_space and len(envs) == 4
        ours = rows_seen(envs, 200)
    assert all(
        row and row == wanted[: len(row)] for row, wanted in zip(ours, expected, strict=True)
    )


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: wrappers.FrameStack(env, 1)])
def test_recv_gives_last_observations_and_infos_and_starves_no_part(wrap):
    parts = [wrap(CountingEnv(2, [2, 3])), wrap(CountingEnv(2, 1))]
    with ToEnvPool(parts, batch_size=2) as envs:
        envs.async_reset()
        obs = []
        for _ in range(10):
            ob, *_, info = envs.recv()
            obs.append(ob.ravel().tolist())
            assert envs.get_info() == [{}, {}]
            envs.send([0, 1], info["env_id"][::-1])
    assert obs[::2] == [[0, 0], [1, 1], [2, 2], [0, 3], [1, 0]]
    assert obs[1::2] == [[0, 0], [1, 1], [0, 0], [1, 1], [0, 0]]


def test_a_slow_part_holds_up_no_other_and_misuse_is_named(tmp_path):
    pool = PoolEnv(lambda rows: Probe(rows, tmp_path / "gate"), 4, 2, start_method="fork")
    with pytest.raises(BatchEnvError, match=r"got 3 for parts of \[2, 2\]"):
        ToEnvPool(pool, 3)
    with ToEnvPool(pool, 2) as envs:
        with pytest.raises(BatchEnvError, match="call async_reset"):
            envs.recv()
        assert envs.reset()[1]["env_id"].tolist() == [0, 1]
        assert envs.step([0, 0], [0, 1])[4]["env_id"].tolist() == [2, 3]
        for arguments, words in [
            (([0, 0], [0, 1]), "rows 0, 1: these rows have not been received"),
            (([0], [3]), "lacks row 2"),
            (([0, 0], [2, 2]), "different rows"),
            (([0, 5], [2, 3]), "row 3: action holds 5"),
        ]:
            with pytest.raises(BatchEnvError, match=words):
                envs.send(*arguments)
        for _ in range(10):
            assert envs.step([0, 0], [2, 3])[4]["env_id"].tolist() == [2, 3]
        (tmp_path / "gate").touch()
        assert envs.recv()[4]["env_id"].tolist() == [0, 1]
        with pytest.raises(BatchEnvError, match="send actions"):
            envs.recv()


def test_ctrl_c_in_recv_loses_no_step(tmp_path):
    source = """
        import os, random, signal, batchenv
        armed = False
        def interrupt(*_):
            if armed:
                raise KeyboardInterrupt
        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
        random.seed(0)
        pool = batchenv.PoolEnv(lambda rows: batchenv.testing.CountingEnv(1, 3), 2, 2)
        envs, caught = batchenv.ToEnvPool(pool), 0
        envs.async_reset()
        for time in range(1000):
            batch = None
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 4e-4))
            while batch is None:
                try:
                    armed = True
                    batch = envs.recv()
                    armed = False
                except KeyboardInterrupt:
                    armed, caught = False, caught + 1
            assert batch[0].tolist() == batch[4]["elapsed_step"].tolist() == [time % 4] * 2
            envs.send({"action": [0, 0], "env_id": [0, 1]})
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert caught
    """
    scripts.run(source, tmp_path)


def test_the_double_buffer_example_runs():
    command = [sys.executable, "examples/double_buffer.py", "CartPole-v1", "--num=2", "--steps=20"]
    out = subprocess.check_output(command, cwd=scripts.ROOT, text=True, timeout=120)
    assert out.count("steps/s") == 2
