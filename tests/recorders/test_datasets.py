import collections
import contextlib
import errno
import json
import os
import pickle
import subprocess
import sys
import tarfile
import time
import tracemalloc
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import batchenv
from batchenv import Dataset, DatasetRecorderWrapper, TrajectoryRecorderWrapper, load_trajectories
from batchenv.cli import main
from batchenv.core.random_actions import random_actions
from batchenv.core.snapshot import same
from batchenv.recorders.datasets import archive, chunks
from batchenv.recorders.replay import replay
from batchenv.testing import CountingEnv, TimingEnv
from tests.needs import need

ROOT = Path(__file__).parents[2]
BOTH = pytest.mark.parametrize("Recorder", [DatasetRecorderWrapper, TrajectoryRecorderWrapper])


class Odd(gymnasium.Env):
    """Every kind of space, a key with a slash, and infos that come and go."""

    spaces = gymnasium.spaces
    observation_space = spaces.Dict(
        {
            "arm/pos": spaces.Tuple((spaces.Discrete(3, start=-1), spaces.MultiBinary(2))),
            "wide": spaces.Box(-1, 1, (600,)),
            "text": spaces.Text(5),
            "list": spaces.Sequence(spaces.Discrete(4)),
            "graph": spaces.Graph(spaces.Discrete(2), None),
        }
    )
    action_space = spaces.Dict({"say": spaces.Text(3), "go": spaces.Box(0, 1, (2,), np.float64)})

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), {"options": options}

    def step(self, ac):
        chance = self.np_random.random()
        info = {"chance": chance} if chance > 0.5 else {}
        return self.observation_space.sample(), chance, chance < 0.1, chance > 0.95, info


ENVS = {
    "CartPole": lambda: batchenv.make("CartPole-v1", 3, 0, 0),
    "compiled": lambda: batchenv.make("native/CartPole-v1", 3, 0),
    "Pong": lambda: batchenv.make("ALE/Pong-v5", 3, 0, 2, max_episode_steps=37),
    "Hopper": lambda: batchenv.make("Hopper-v5", 3, 0, accelerate=True),
    "MiniGrid": lambda: batchenv.make("MiniGrid-Fetch-5x5-N2-v0", 3, 0, 0),
    "procgen": lambda: batchenv.make("procgen/starpilot", 3, 0, 0),
    "odd": lambda: batchenv.vectorize_gym(3, Odd, seed=0, workers=0),
}


def without_run(episodes):
    return [{**x, "origin": x["origin"] and {**x["origin"], "run": ""}} for x in episodes]


def drive(env, recorders, steps=150, disturb=True):
    rng, actions = np.random.default_rng(0), random_actions(env.ac_space, env.num, 0)
    for step in range(steps):
        extras = {"logp": rng.random(env.num), "hidden": rng.integers(9, size=(env.num, 2))}
        for recorder in recorders:
            recorder.annotate(**extras)
        env.act(next(actions))
        if disturb and rng.random() < 0.06:
            batchenv.reset(env, seed=step if step % 2 else None, mask=rng.random(env.num) < 0.5)
        if rng.random() < 0.1 and hasattr(recorders[0], "flush"):
            recorders[0].flush()


def record_both(name, directory, **options):
    dataset = DatasetRecorderWrapper(ENVS[name](), directory / "dataset", **options)
    with TrajectoryRecorderWrapper(dataset, directory / "pickles", **options) as env:
        drive(env, [dataset, env])
    return directory / "dataset", directory / "pickles"


@pytest.mark.sweep(keep=3)
@pytest.mark.parametrize("name", ENVS)
def test_it_holds_what_the_pickles_hold_and_converts_both_ways(name, tmp_path):
    dataset, pickles = record_both(name, tmp_path)
    expected = without_run(load_trajectories(pickles, unfinished=True))
    found = Dataset(dataset, unfinished=True)
    assert same(without_run(found), expected)
    assert found.lengths.tolist() == [len(x["reward"]) for x in expected]
    np.testing.assert_allclose(found.returns, [x["reward"].sum(dtype=float) for x in expected])
    assert len(Dataset(dataset)) == len(load_trajectories(pickles)) > 2
    for source in (dataset, pickles):
        assert main(["convert", str(source), f"{source}-2"]) == 0
        assert same(without_run(load_trajectories(f"{source}-2", unfinished=True)), expected)
    assert list((tmp_path / "pickles-2").glob("*.tar")) and list(
        (tmp_path / "dataset-2").glob("*.pickle")
    )
    batches = [Dataset(x).sample(50, window=3, rng=1) for x in (dataset, pickles, f"{pickles}-2")]
    assert same(batches[0], batches[1]) and same(batches[0], batches[2])
    if name != "odd":
        assert replay(dataset).episodes == len(expected)


def test_rows_episodes_and_infos_can_be_left_out(tmp_path):
    dataset, pickles = record_both("odd", tmp_path, rows=[2, 0], episodes=2, drop_info=["chance"])
    assert same(without_run(Dataset(dataset)), without_run(load_trajectories(pickles)))


def test_parameters_and_jumps_are_kept_as_in_the_pickles(tmp_path):
    dataset = DatasetRecorderWrapper(ENVS["compiled"](), tmp_path / "a")
    with TrajectoryRecorderWrapper(dataset, tmp_path / "b") as env:
        drive(env, [dataset, env], 30)
        state = batchenv.get_state(env)
        env.callmethod("set_params", length=[0.3, 0.6, 0.9])
        drive(env, [dataset, env], 60)
        batchenv.set_state(env, state)
        drive(env, [dataset, env], 60)
    a, b = (without_run(load_trajectories(tmp_path / x, unfinished=True)) for x in "ab")
    assert same(a, b)


def counting(directory, lengths=(3, 5, 9), steps=45):
    with DatasetRecorderWrapper(CountingEnv(len(lengths), lengths), directory) as env:
        for step in range(steps):
            env.annotate(length=np.array(lengths))
            env.act([1] * len(lengths))
            if step % 4 == 0:
                env.flush()
    return Dataset(directory)


def test_windows_are_uniform_and_stay_in_their_episodes(tmp_path):
    batch = counting(tmp_path).sample(48_000, window=4, rng=0)
    ob, length = batch["ob"], batch["length"]
    assert (ob == ob[:, :1] + np.arange(4)).all() and (batch["next_ob"] == ob + 1).all()
    assert (batch["truncated"] == (ob + 1 == length)).all() and not batch["terminated"].any()
    counts = collections.Counter(zip(length[:, 0].tolist(), ob[:, 0].tolist(), strict=True))
    expected = {**{(5, start): 9000 for start in range(2)}, **{(9, x): 5000 for x in range(6)}}
    assert counts == pytest.approx(expected, rel=0.06)


def test_filter_split_and_keys(tmp_path):
    dataset = counting(tmp_path)
    assert set(dataset.filter(dataset.returns > 4).lengths) == {5, 9}
    assert len(dataset.filter(lambda episode: len(episode["act"]) == 9)) == 5
    a, b = dataset.split(0.75, seed=3)
    names = [[(x["origin"]["row"], x["origin"]["episode"]) for x in part] for part in (a, b)]
    assert (len(a), len(b), len({*names[0], *names[1]})) == (22, 7, 29)
    assert {k: v.shape for k, v in a.sample(6, keys=["act"]).items()} == {"act": (6,)}
    for call, words in [
        (lambda: dataset.sample(1, window=10), "has 10 readable steps"),
        (lambda: dataset.sample(1, keys=["obs"]), "keys must be some of"),
        (lambda: dataset.sample(10**12), "at most"),
        (lambda: dataset.filter([True]), "cannot choose"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_data_loader_with_workers_sees_each_window_once(context, tmp_path):
    from torch.utils.data import DataLoader

    dataset = counting(tmp_path)
    dataset.sample(5)
    loader = DataLoader(dataset.windows(4), 7, True, num_workers=2, multiprocessing_context=context)
    starts = [x for batch in loader for x in batch["ob"][:, 0].tolist()]
    assert collections.Counter(starts) == {0: 14, 1: 14, 2: 5, 3: 5, 4: 5, 5: 5}


@BOTH
def test_every_step_needs_the_same_extras(Recorder, tmp_path):
    with Recorder(CountingEnv(2), tmp_path) as env:
        for bad in ({"reward": [1, 2]}, {"v": 1.0}, {"v": ["a", "b"]}):
            with pytest.raises(ValueError, match="extra"):
                env.annotate(**bad)
        for step in range(3):
            env.annotate(v=[step, 9])
            with pytest.raises(ValueError, match="action"):
                env.act([7, 7])
            env.act([0, 0])
        with pytest.raises(ValueError, match="annotate this one"):
            env.act([0, 0])
        with pytest.raises(ValueError, match="first step"):
            env.annotate(w=[1, 2])
    assert [x["v"].tolist() for x in Dataset(tmp_path)] == [[0, 1, 2], [9, 9, 9]]


def test_workers_share_a_directory_that_is_read_meanwhile(tmp_path):
    def make(rows):
        return DatasetRecorderWrapper(CountingEnv(len(rows)), tmp_path)

    with batchenv.PoolEnv(make, 4, 2) as env:
        dataset = Dataset(tmp_path)
        for _ in range(7):
            env.act([1] * 4)
        deadline = time.monotonic() + 20
        while len(dataset) < 8 and time.monotonic() < deadline:  # with no flush, and no more steps
            time.sleep(0.1)
            dataset.refresh()
        assert dataset.returns.tolist() == [3] * 8 and not dataset.damaged
    assert len(Dataset(tmp_path, unfinished=True)) == 12


def test_a_file_that_is_cut_off_anywhere_has_only_whole_episodes(tmp_path):
    counting(tmp_path / "whole")
    data = (tmp_path / "whole/000000.episodes.tar").read_bytes()
    sizes = []
    # The copy of the head is as a writer that is killed leaves it, without a count of the blocks.
    with tarfile.open(tmp_path / "whole/000000.episodes.tar") as archive:
        (tmp_path / "000000.episodes.head").write_bytes(archive.extractfile("head.zst").read())
    for size in range(0, len(data), 331):
        (tmp_path / "000000.episodes.tar").write_bytes(data[:size])
        dataset = Dataset(tmp_path, unfinished=True)
        for episode in dataset:
            assert episode["ob"].tolist() == list(range(len(episode["ob"])))
            assert episode["complete"] == (len(episode["ob"]) == episode["length"][0])
        assert not dataset.damaged
        sizes.append(dataset.lengths.sum())
    assert sizes == sorted(sizes) and sizes[-1] == 135


def test_sigkill_loses_nothing_that_was_flushed(tmp_path):
    program = f"""
import batchenv, os
env = batchenv.DatasetRecorderWrapper(batchenv.testing.CountingEnv(2, 7), {str(tmp_path)!r})
for _ in range(5000):
    env.act([1, 1])
env.flush()
env.act([1, 1])
os.kill(os.getpid(), 9)
"""
    subprocess.run([sys.executable, "-c", program])
    assert Dataset(tmp_path).lengths.tolist() == [7] * 1428
    assert Dataset(tmp_path, unfinished=True).lengths.sum() >= 10_000


@pytest.mark.filterwarnings("ignore:episodes are left out")
def test_damage_is_named_costs_little_and_gives_no_wrong_value(tmp_path):
    with DatasetRecorderWrapper(ENVS["CartPole"](), tmp_path) as env:
        drive(env, [env], 300)
    truth = {(x["origin"]["row"], x["origin"]["episode"]): x for x in Dataset(tmp_path)}
    known = {row.tobytes() for x in truth.values() for row in x["ob"]}
    path, rng, losses = tmp_path / "000000.episodes.tar", np.random.default_rng(0), 0
    data = path.read_bytes()
    for place in [0, *rng.integers(len(data) - 4096, size=60).tolist()]:
        fault = bytes(4096) if place % 2 == 0 else bytes([data[place] ^ 4])
        path.write_bytes(data[:place] + fault + data[place + len(fault) :])
        dataset = Dataset(tmp_path)
        assert {row.tobytes() for row in dataset.sample(200, rng=0)["ob"]} <= known
        found = list(dataset)
        assert all(same(x, truth[x["origin"]["row"], x["origin"]["episode"]]) for x in found)
        assert len(found) > 0.6 * len(truth)
        if len(found) < len(truth):
            losses += 1
            assert "block" in dataset.damaged[0] and path.name in dataset.damaged[0]
    assert losses > 20
    path.write_bytes(data[: len(data) // 2])
    assert "is missing" in Dataset(tmp_path).damaged[0]
    path.unlink()
    assert "is missing" in Dataset(tmp_path).damaged[0]


@pytest.mark.parametrize(
    "change", [{"shape": [10**12]}, {"shape": [10**5]}, {"dtype": "O"}, {"chunk": 0}]
)
def test_a_file_that_claims_an_absurd_size_is_refused(change, tmp_path):
    counting(tmp_path, steps=1)
    path = tmp_path / "000000.episodes.tar"
    with tarfile.open(path) as tar:
        members = {name: tar.extractfile(name).read() for name in tar.getnames()}
    listing = json.loads(chunks.decompress(members["000000000/block.json.zst"]))
    listing["columns"]["ob"].update(change)
    members["000000000/block.json.zst"] = chunks.compress(json.dumps(listing).encode())
    path.write_bytes(b"".join(archive._member(*item) for item in members.items()))
    with pytest.warns(match="it claims"):
        assert len(Dataset(tmp_path, unfinished=True)) == 0


def test_objects_that_could_run_code_need_trust(tmp_path):
    class Telling(batchenv.Wrapper):
        def get_info(self):
            return [{"path": Path("x"), "lock": (x for x in ())}]

    with DatasetRecorderWrapper(Telling(CountingEnv(1, 1)), tmp_path) as env:
        env.act([0])
    with pytest.raises(batchenv.RecordingError, match="trusted=True"):
        Dataset(tmp_path)[0]
    assert Dataset(tmp_path, trusted=True)[0]["info"][0]["path"] == Path("x")


@pytest.mark.parametrize("monitored", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
@BOTH
def test_a_full_disk_loses_nothing(Recorder, workers, monitored, tmp_path, monkeypatch):
    full = tmp_path / "full"

    def unless_full(function):
        def write(*args):
            if full.exists():
                raise batchenv.RecordingError(os.strerror(errno.ENOSPC))
            return function(*args)

        return write

    files = batchenv.recorders.episode_file.EpisodeFiles
    monkeypatch.setattr(archive.ArchiveWriter, "_write", unless_full(archive.ArchiveWriter._write))
    monkeypatch.setattr(files, "write", unless_full(files.write))

    def make(rows):
        return Recorder(CountingEnv(len(rows), 5), tmp_path / "out")

    env = batchenv.PoolEnv(make, 2, 2, start_method="fork") if workers else make(range(2))
    env = batchenv.Monitor(env, tmp_path / "stats", False) if monitored else env
    env = batchenv.wrappers.EpisodeStatistics(env)
    full.touch()
    with pytest.raises(batchenv.RecordingError, match="No space"):
        for _ in range(10**6):
            env.act([1, 1])
    full.unlink()
    for _ in range(12):
        env.act([1, 1])
    count = env.episodes
    env.close()
    assert Dataset(tmp_path / "out").returns.tolist() == [5] * count
    assert (
        not monitored or len(batchenv.load_results(tmp_path / "stats")["episode_rewards"]) == count
    )


@BOTH
def test_a_forked_child_is_refused(Recorder, tmp_path):
    with Recorder(CountingEnv(), tmp_path) as env:
        if not (pid := os.fork()):
            with contextlib.suppress(ValueError):
                env.act([0])
                os._exit(1)
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0


def peak_bytes(env, steps):
    ac = np.zeros(env.num, int)
    tracemalloc.start()
    try:
        for _ in range(steps):
            env.act(ac)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        env.close()


def test_a_long_episode_does_not_stay_in_memory(tmp_path):
    env = DatasetRecorderWrapper(TimingEnv(num=4, episode_len=10**6), tmp_path)
    assert peak_bytes(env, 10_000) < 150e6  # of 490 MB


def test_one_long_row_among_many_takes_memory_in_proportion(tmp_path):
    wide = batchenv.wrappers.TransformObservation(
        CountingEnv(256, [4096] + [40] * 255), lambda ob: np.tile(np.float32(ob)[:, None], 376)
    )
    env = TrajectoryRecorderWrapper(wide, tmp_path, episodes=lambda number: number == 0)
    assert peak_bytes(env, 4096) < 120e6
    assert load_trajectories(tmp_path)[-1]["ob"][:, 5].tolist() == list(range(4096))


def test_a_pickle_with_a_zeroed_block_is_damaged(tmp_path):
    with TrajectoryRecorderWrapper(ENVS["Pong"](), tmp_path) as env:
        drive(env, [env], 37, disturb=False)
    path = tmp_path / "000000000.pickle"
    data = path.read_bytes()
    assert len(pickle.loads(data)["reward"]) == 37
    path.write_bytes(data[:8192] + bytes(4096) + data[12288:])
    with pytest.raises(batchenv.RecordingError, match="checksum"):
        load_trajectories(tmp_path)[0]


@pytest.mark.parametrize("load", [Dataset, load_trajectories])
def test_a_directory_of_other_files_gives_a_warning(load, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert len(load(tmp_path)) == 0
    (tmp_path / "run.pkl").touch()
    with pytest.warns(match="no episodes.*run.pkl"):
        load(tmp_path)


def slashed():
    env = gymnasium.make("CartPole-v1")
    space = gymnasium.spaces.Dict({"arm/pos": env.observation_space})
    return gymnasium.wrappers.TransformObservation(env, lambda ob: {"arm/pos": ob}, space)


@pytest.mark.parametrize(
    "make",
    [
        lambda: batchenv.make("ALE/Pong-v5", 1, 0, 0, atari=True, max_episode_steps=9),
        lambda: batchenv.vectorize_gym(1, slashed, seed=0, workers=0),
        lambda: batchenv.make("Taxi", 1, 0, 0, max_episode_steps=9),
    ],
)
def test_a_dataset_goes_to_minari_and_is_read_back(make, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    with DatasetRecorderWrapper(make(), tmp_path / "ours") as env:
        drive(env, [env], 60, disturb=False)
    assert main(["export", str(tmp_path / "ours"), "--minari", "test/a-v0"]) == 0
    ours, theirs = Dataset(tmp_path / "ours"), Dataset("test/a-v0")
    a, b = (x.sample(30, 4, rng=0, keys=["next_ob", "act", "truncated"]) for x in (ours, theirs))
    if isinstance(a["next_ob"], dict):
        a["next_ob"] = {"arm|pos": a["next_ob"]["arm/pos"]}
    assert same(a, b)
    for key, value in {**ours[1]["info"][2], "logp": ours[1]["logp"][2]}.items():
        assert np.array_equal(theirs[1]["info"][2][key], value)


def test_gym3s_pickles_mark_the_observations_that_they_lack(tmp_path):
    episode = {"ob": np.arange(3), "act": np.zeros(3), "reward": [1.0] * 3, "info": [{}] * 3}
    (tmp_path / "0.pickle").write_bytes(pickle.dumps(episode))
    assert main(["convert", str(tmp_path), str(tmp_path / "new")]) == 0
    for path in (tmp_path, tmp_path / "new"):
        batch = Dataset(path).sample(1, window=3)
        assert batch["next_ob"].tolist() == [[1, 2, 2]]
        assert (
            batch["has_next_ob"].tolist()
            == (~batch["terminated"]).tolist()
            == [[True, True, False]]
        )


def test_the_commands_take_a_dataset(tmp_path, capfd):
    assert main(["run", "Pendulum-v1", "--steps", "450", "--dataset", str(tmp_path)]) == 0
    assert main(["inspect", str(tmp_path)]) == main(["replay", str(tmp_path)]) == 0
    out = capfd.readouterr().out
    assert "2 episodes (2 truncated), and 1 unfinished" in out and "450 steps: every" in out
    assert main(["convert", str(tmp_path), str(tmp_path)]) == 2


def test_version_1_still_loads_and_replays():
    dataset = Dataset(ROOT / "tests/fixtures/dataset-v1", unfinished=True)
    assert dataset.lengths.sum() == 3 * 60 + 3 * 20
    assert replay(ROOT / "tests/fixtures/dataset-v1").episodes == len(dataset)
    assert dataset[0]["logp"][0] in np.random.default_rng(0).random(3)


@pytest.mark.sweep
def test_the_example_clones_its_expert():
    assert subprocess.run([sys.executable, ROOT / "examples/behaviour_cloning.py"]).returncode == 0


def test_a_data_loader_takes_text_and_goes_on_past_damage(tmp_path):
    need("torch")
    from torch.utils.data import DataLoader

    source = batchenv.make("MiniGrid-Empty-5x5-v0", 2, 0, 0)
    with DatasetRecorderWrapper(source, tmp_path / "text") as env:
        drive(env, [env], 120)
    batch = next(iter(DataLoader(Dataset(tmp_path / "text").windows(4), batch_size=8)))
    assert batch["ob"]["mission"][0][0] == "get to the green goal square"

    for _ in range(2):
        counting(tmp_path / "damaged", steps=40)
    path = tmp_path / "damaged" / "000000.episodes.tar"
    with tarfile.open(path) as tar:
        chunk = [member for member in tar if member.name.endswith("/ob.zst")][3]
    place = chunk.offset_data + chunk.size - 1  # in its checksum
    data = bytearray(path.read_bytes())
    data[place] ^= 4
    path.write_bytes(data)
    windows = Dataset(tmp_path / "damaged").windows()
    with pytest.warns(match="left out"):
        assert sum(len(x["reward"]) for x in DataLoader(windows, batch_size=8)) == len(windows)
