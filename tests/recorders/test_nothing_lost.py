"""A recording has every finished episode, and nothing that did not happen."""

import logging
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import tracemalloc

import gymnasium
import numpy as np
import pytest

import batchenv
from batchenv import Dataset, DatasetRecorderWrapper, TrajectoryRecorderWrapper, wrappers
from batchenv.cli import main
from batchenv.recorders.datasets.convert import write_dataset
from batchenv.testing import CountingEnv
from tests.experiments.stored import as_bytes

both = pytest.mark.parametrize("recorder", [TrajectoryRecorderWrapper, DatasetRecorderWrapper])


def step(env, count):
    for _ in range(count):
        env.act(np.ones(env.num, int))


def names_of(dataset):
    return {(x["origin"]["run"], x["origin"]["row"], x["origin"]["episode"]) for x in dataset}


@both
def test_a_schedule_is_asked_once_as_each_episode_begins(recorder, tmp_path):
    rng, answers = random.Random(0), []

    def is_wanted(number):
        assert threading.current_thread() is threading.main_thread()
        answers.append((number, rng.random() < 0.5))
        return answers[-1][1]

    with recorder(CountingEnv(1, 6), tmp_path, episodes=is_wanted) as env:
        for _ in range(120):
            step(env, 1)
            getattr(env, "flush", int)()  # so that each episode has many blocks
    assert [number for number, _ in answers] == list(range(21))
    episodes = list(Dataset(tmp_path))
    assert [x["origin"]["episode"] for x in episodes] == [n for n, yes in answers[:-1] if yes]
    assert all(x["ob"].tolist() == list(range(6)) for x in episodes)


class OddError(Exception):
    def __init__(self, first, second):  # so it can be pickled, but not read back
        super().__init__(first)


class Unspeakable:
    def __reduce__(self):
        raise OSError("no")

    def __repr__(self):
        raise RuntimeError("no")


WORKERS_IMPORT_IT = True


@both
def test_no_value_in_an_info_stops_the_writer(recorder, tmp_path, caplog):
    looped = {"lock": threading.Lock()}
    looped["self"] = looped
    odd = [multiprocessing.Value("i"), OddError(1, 2), Unspeakable(), looped, {threading.Lock(): 1}]

    class Odd(CountingEnv):
        def get_info(self):
            return [{"odd": odd, "fine": 1.5}]

    with caplog.at_level(logging.WARNING), recorder(Odd(1, 2), tmp_path) as env:
        step(env, 40)
    episodes = list(Dataset(tmp_path))
    assert len(episodes) == 20 and "cannot be pickled" in caplog.text
    assert episodes[7]["info"][1]["fine"] == 1.5 and "OddError" in episodes[7]["info"][1]["odd"][1]


PROGRAM = """
import batchenv, multiprocessing, os, signal, sys

def record():
    global env
    env = batchenv.{recorder}(batchenv.testing.CountingEnv(2, 2), "out", **{options})
    for _ in range(40):
        env.act([1, 1])
    if sys.argv[1] == "terminate":
        os.kill(os.getpid(), signal.SIGTERM)
        os._exit(7)

process = multiprocessing.get_context("fork").Process(target=record)
process.start()
process.join()
print(process.exitcode)
"""


@pytest.mark.parametrize(("how", "status"), [("return", 0), ("terminate", -signal.SIGTERM)])
@pytest.mark.parametrize(
    ("recorder", "options"),
    [("DatasetRecorderWrapper", {}), ("TrajectoryRecorderWrapper", {"background": True})],
)
def test_a_process_that_ends_without_close_keeps_its_episodes(
    recorder, options, how, status, tmp_path
):
    source = PROGRAM.format(recorder=recorder, options=options)
    run = subprocess.run([sys.executable, "-c", source, how], cwd=tmp_path, capture_output=True)
    assert int(run.stdout) == status and len(Dataset(tmp_path / "out")) == 40


@both
def test_close_syncs_the_files_and_leaves_no_signal_handler(recorder, tmp_path, monkeypatch):
    synced, before = set(), signal.getsignal(signal.SIGTERM)
    monkeypatch.setattr(os, "fsync", lambda fd: synced.add(os.fstat(fd).st_ino))
    with recorder(CountingEnv(), tmp_path) as env:
        step(env, 9)
    assert {path.stat().st_ino for path in [tmp_path, *tmp_path.iterdir()]} <= synced
    assert signal.getsignal(signal.SIGTERM) in (before, signal.SIG_DFL)


def test_a_cut_archive_without_its_head_is_named(tmp_path):
    with DatasetRecorderWrapper(CountingEnv(2), tmp_path) as env:
        for _ in range(5):
            step(env, 9)
            env.flush()
    archive, head = sorted(tmp_path.iterdir(), reverse=True)
    head.unlink()
    assert len(Dataset(tmp_path)) == 30 and not Dataset(tmp_path).damaged
    data = archive.read_bytes()
    for size in (len(data) // 2, data.index(b"000000003/"), data.index(b"000000000/") + 600):
        archive.write_bytes(data[:size])
        with pytest.warns(match="later episodes may be missing"):
            assert len(Dataset(tmp_path)) < 30


@both
def test_an_episode_stays_on_its_side_of_a_split(recorder, tmp_path):
    held_before, training_before = set(), set()
    for _ in range(2):
        with recorder(CountingEnv(4, [2, 3, 3, 5]), tmp_path) as env:
            dataset = Dataset(tmp_path)
            for _ in range(3):
                step(env, 40)
                getattr(env, "flush", int)()
                dataset.refresh()
                training, held = dataset.split(0.9)
                assert abs(len(held) - len(dataset) / 10) <= 4
                assert names_of(held) >= held_before and names_of(training) >= training_before
                held_before, training_before = names_of(held), names_of(training)
    assert len({row for _, row, _ in held_before}) == 4
    assert names_of(dataset.filter(dataset.lengths == 3).split(0.9)[1]) <= held_before
    assert abs(len(training.split(0.9)[1]) - len(training) / 10) <= 4
    assert names_of(dataset.split(0.9, seed=1)[1]) != held_before


def test_one_thread_can_sample_while_another_refreshes(tmp_path):
    envs = [DatasetRecorderWrapper(CountingEnv(2, length), tmp_path) for length in (3, 11)]
    for env in envs:
        step(env, 12)
        env.flush()
    dataset, is_over, batches = Dataset(tmp_path), threading.Event(), []

    def sample():
        while not is_over.is_set():
            batches.append(dataset.sample(32))

    interval, sampler = sys.getswitchinterval(), threading.Thread(target=sample)
    try:
        sys.setswitchinterval(1e-5)
        sampler.start()
        for _ in range(25):
            step(envs[0], 7)
            envs[0].flush()
            dataset.refresh()
        assert sampler.is_alive()
    finally:
        is_over.set()
        sampler.join()
        sys.setswitchinterval(interval)
        for env in envs:
            env.close()
    for batch in batches:
        assert (batch["next_ob"] == batch["ob"] + 1).all()
        assert np.isin(batch["next_ob"][batch["truncated"]], [3, 11]).all()


@pytest.fixture
def exported(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    with DatasetRecorderWrapper(
        CountingEnv(18, list(range(2, 20))), tmp_path / "in", episodes=99
    ) as env:
        step(env, 19)
    return batchenv.export_minari(tmp_path / "in", "counting")


def test_a_part_of_a_minari_dataset_has_only_its_own_episodes(exported):
    import minari

    _, test = minari.split_dataset(exported, [15, 3], seed=0)
    assert Dataset(test).lengths.tolist() == [len(episode) for episode in test]


def test_a_minari_episode_that_is_not_whole_is_named_and_left_out(exported):
    import h5py

    with h5py.File(exported.storage.data_path / "main_data.hdf5", "r+") as file:
        short = file["episode_4/observations"][:-1]
        del file["episode_4/observations"], file["episode_5/actions"]
        file["episode_4/observations"] = short
    with pytest.warns(match="left out"):
        dataset = Dataset(exported.storage.data_path)
    assert len(dataset) == 16 and "episode 4 of" in dataset.damaged[0]
    batch = dataset.sample(500)
    assert (batch["next_ob"] == batch["ob"] + 1).all()


@pytest.mark.parametrize("change", ["make", "set_params"])
def test_an_export_has_no_spec_that_would_make_another_env(change, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    given = {"gravity": [0, 0, -3]} if change == "make" else {}
    twin = batchenv.make("Hopper-v5", accelerate=True, max_episode_steps=3, **given)
    with DatasetRecorderWrapper(twin, tmp_path / "in") as env:
        if change == "set_params":
            env.callmethod("set_params", gravity=[[0, 0, -3]])
        for _ in range(6):
            env.act(np.zeros((1, 3)))
    assert batchenv.export_minari(tmp_path / "in", "hopper").spec.env_spec is None


class Leaving:
    """A PettingZoo game of 6 steps, which the second agent leaves after 2. Both observe 100."""

    possible_agents = ("stays", "leaves")

    def observation_space(self, agent):
        return gymnasium.spaces.Box(0, 200, (1,))

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, np.full(1, 100, np.float32)), {}

    def step(self, acs):
        self.time += 1
        ends = {agent: self.time == (6 if agent == "stays" else 2) for agent in self.agents}
        self.agents = [agent for agent in self.agents if not ends[agent]]
        return (
            dict.fromkeys(ends, np.full(1, 100, np.float32)),
            dict.fromkeys(ends, 1),
            ends,
            {},
            {},
        )

    def close(self):
        pass


@both
def test_empty_rows_are_seen_by_no_recorder_or_statistic(recorder, workers, tmp_path):
    games = batchenv.vectorize_pettingzoo(Leaving, 1, workers, start_method="fork")
    statistics = wrappers.EpisodeStatistics(recorder(games, tmp_path))
    with wrappers.NormalizeObservation(statistics) as env:
        step(env, 30)
        (moments,) = env.state_dict()["moments"].values()
    assert moments["mean"] == pytest.approx([100], rel=1e-4)
    dataset = Dataset(tmp_path, unfinished=True)
    assert dataset.lengths.tolist() == statistics.lengths.tolist() == [2, 6] * 5
    batch = dataset.sample(200)
    assert (batch["ob"] == 100).all() and (batch["next_ob"] == 100).all()


class Hiding(batchenv.Wrapper):
    def observe(self):
        return self.env.observe()


@both
def test_no_made_up_observation_is_sampled_after_a_truncation(recorder, tmp_path):
    with recorder(Hiding(CountingEnv(2, 5)), tmp_path) as env:
        step(env, 20)
    dataset = Dataset(tmp_path)
    batch = dataset.sample(300, 2)
    assert (batch["next_ob"] == batch["ob"] + 1).all() and batch["next_ob"].max() == 4
    assert dataset.sample(300, keys=["ob"])["ob"].max() == 4
    assert len(dataset.windows()) == 8 * 4


def test_no_adapter_passes_on_a_made_up_observation_after_a_truncation():
    envs = batchenv.ToGymnasiumVectorEnv(Hiding(CountingEnv(2, 1)))
    envs.reset()
    with pytest.raises(ValueError, match="Hiding changes the observations.*bootstrap"):
        envs.step([1, 1])


def test_an_env_that_observes_its_frames_is_replayed(tmp_path, capfd):
    seeing = [gymnasium.wrappers.AddRenderObservation]
    source = batchenv.make("CartPole-v1", 1, 0, 0, "rgb_array", wrappers=seeing)
    with DatasetRecorderWrapper(source, tmp_path, drop_info=True) as env:
        step(env, 12)
    assert main(["replay", str(tmp_path)]) == 0


def test_what_was_flushed_before_a_kill_is_replayed(tmp_path):
    from batchenv.recorders.replay import replay

    with DatasetRecorderWrapper(batchenv.make("Pendulum-v1", 2, 0, 0), tmp_path) as env:
        batchenv.reset(env, 5, mask=np.array([False, True]))
        for _ in range(3):
            env.act(np.ones((2, 1)))
            env.flush()
        report = replay(tmp_path)  # the files are now as a kill would leave them
    assert (report.episodes, report.steps, report.skipped) == (2, 6, [])


def test_converting_episodes_with_frames_takes_little_memory(tmp_path):
    def episodes():
        for _ in range(40):
            infos = [{"rgb": np.zeros((200, 500, 3), np.uint8)} for _ in range(20)]
            arrays = dict.fromkeys(["ob", "act", "reward"], np.zeros(20))
            ending = {"last_ob": 0.0, "last_info": {}, "truncated": False, "complete": True}
            yield {**arrays, **ending, "info": infos, "origin": None}

    tracemalloc.start()
    write_dataset(episodes(), tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6 and len(Dataset(tmp_path)) == 40  # the frames are 240 MB


@pytest.mark.parametrize("seed", range(8))
def test_pickles_and_datasets_agree_on_any_run(seed, tmp_path):
    rng = np.random.default_rng(seed)
    options = {"rows": [[0, 2], None][seed % 2], "episodes": [None, 2][seed // 2 % 2]}
    source = batchenv.make("FrozenLake-v1", 3, seed, 0, max_episode_steps=6)
    inner = TrajectoryRecorderWrapper(source, tmp_path / "pickles", **options)
    with DatasetRecorderWrapper(inner, tmp_path / "dataset", **options) as env:
        state = batchenv.get_state(env)
        for move in rng.random(80):
            if move < 0.1:
                batchenv.reset(env, 4 if move < 0.05 else None, mask=rng.random(3) < 0.5)
            elif move < 0.13:
                batchenv.set_state(env, state)
            elif move < 0.2:
                env.flush()
            else:
                env.act(rng.integers(4, size=3))
    found = []
    for name in ("pickles", "dataset"):
        episodes = list(batchenv.load_trajectories(tmp_path / name, unfinished=True))
        for episode in episodes:
            episode["origin"].update(run=None, state="state" in episode["origin"])
        found.append(sorted(map(as_bytes, episodes)))
    assert found[0] == found[1] and len(found[0]) > 5
