"""A layer's own questions must not end a run whose pool is about to replace a worker."""

import pytest
from pettingzoo.classic.rps import rps

import batchenv
from batchenv.wrappers import EpisodeStatistics
from tests.pool.test_failures import step, worker_of
from tests.recorders.test_video import read


def lose_first_worker(pool, method):
    worker_of(pool, 0).kill()
    with pytest.raises(batchenv.SubprocError, match="SIGKILL"):
        pool.callmethod(method)


@pytest.mark.sweep(keep=1)
@pytest.mark.parametrize(("id", "mode"), [("CartPole-v1", "rgb_array"), ("Taxi-v4", "ansi")])
def test_a_filmed_run_goes_on(id, mode, tmp_path):
    options = {"workers": 2, "restarts": 5, "render_mode": mode, "max_episode_steps": 3}
    pool = batchenv.make(id, 2, seed=0, **options)
    with batchenv.Monitor(pool, tmp_path, video_callable=lambda _: True) as env:
        for steps in range(4):  # so that it dies before the first step, and at each of an episode
            lose_first_worker(pool, "spec")
            step(env, steps + 1)
        step(env, 12)
    # Each new worker has been told to draw the last frames, so every whole episode has all four.
    whole = list(batchenv.load_results(tmp_path)["episode_lengths"]).count(3)
    assert [len(read(path)) for path in tmp_path.glob("*.mp4")].count(4) == whole > 8


def test_statistics_keep_the_episodes_of_a_game_that_ends_as_another_is_lost():
    class LosesAWorker(batchenv.StepWrapper):
        def on_step(self, step):
            if step.ended.all():
                lose_first_worker(self.env, "agent_mask")

    def make(rows):
        return batchenv.FromPettingZooEnv(rps.parallel_env(max_cycles=2))

    pool = batchenv.PoolEnv(make, 4, 2, agents=2, restarts=1)
    with EpisodeStatistics(LosesAWorker(pool)) as env:
        step(env, 4)
        assert env.lengths.tolist() == [2] * 6


def test_a_recorder_goes_on_when_a_worker_is_lost_just_after_new_parameters(tmp_path):
    pool = batchenv.PoolEnv(lambda rows: batchenv.make("native/CartPole-v1", 1), 2, 2, restarts=1)
    with batchenv.TrajectoryRecorderWrapper(pool, tmp_path) as env:
        step(env, 1)
        pool.callmethod("set_params", [{"gravity": 5.0}] * 2)
        lose_first_worker(pool, "get_params")
        step(env, 100)
    assert len(batchenv.load_trajectories(tmp_path)) > 4
