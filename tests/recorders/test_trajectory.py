import errno
import os
import pickle
import signal
import threading

import gym3
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings, strategies as st

import batchenv
from batchenv import (
    BatchEnvError,
    ConcatEnv,
    RecordingError,
    TrajectoryRecorderWrapper as Recorder,
    load_trajectories,
    types,
    types_np,
    vectorize_gym,
)
from batchenv.core.gym_spaces import from_gym_space, to_gym_space
from batchenv.core.layout import Layout
from batchenv.core.snapshot import same
from batchenv.recorders import episode_file
from batchenv.recorders.space_text import dump_space, load_space
from batchenv.system import files
from batchenv.testing import CountingEnv, IdentityEnv, TimingEnv
from tests import scripts
from tests.gym_envs import Counter, Echo, Faulty, Recycler, Returns, raise_error, send
from tests.strategies import array_leaves, gym_spaces
from tests.test_env import Gym3Style

both_modes = pytest.mark.parametrize("background", [False, True])


def step(env, times, ac=0):
    for _ in range(times):
        env.act([ac] * env.num)


def outline(directory, **options):
    """Each episode's observations with its last, and how it ended."""
    return [
        (
            [*np.ravel(e["ob"]).tolist(), *np.ravel(e["last_ob"]).tolist()],
            "unfinished" if not e["complete"] else "truncated" if e["truncated"] else "terminated",
        )
        for e in load_trajectories(directory, unfinished=True, **options)
    ]


def test_the_files_are_those_of_gym3_and_each_reads_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(np, "bool", bool, raising=False)
    for library in (batchenv, gym3):
        __import__(f"{library.__name__}.testing")
        space = library.types.DictType(
            a=library.types.TensorType(library.types.Discrete(256), (3, 3))
        )
        rows = [library.testing.IdentityEnv(space, episode_len=n) for n in (3, 4)]
        env = library.TrajectoryRecorderWrapper(
            library.ConcatEnv(rows), str(tmp_path / library.__name__), "run-"
        )
        for t in range(10):
            env.act({"a": np.full((2, 3, 3), t, np.int32)})
        assert len(os.listdir(tmp_path / library.__name__)) == 5
    ours, theirs = (load_trajectories(tmp_path / name) for name in ("batchenv", "gym3"))
    assert [path.name for path in ours.paths] == [path.name for path in theirs.paths]
    for path, expected in zip(ours.paths, theirs, strict=True):
        assert b"batchenv" not in path.read_bytes()
        episode = pickle.loads(path.read_bytes())
        assert all(same(episode[key], expected[key]) for key in ("ob", "act", "reward", "info"))
        assert (episode["version"], expected["version"], expected["last_ob"]) == (1, 0, None)


@both_modes
def test_rows_of_different_lengths_closed_in_mid_episode(tmp_path, workers, background):
    kwargs = {"lengths": (2, 3, 5, 9), "terminates": (True, False)}
    inner = vectorize_gym(4, Counter, kwargs, seed=0, workers=workers, copy=False)
    with Recorder(inner, tmp_path, background=background) as env:
        for t in range(5):
            env.act([t % 3] * 4)
    assert outline(tmp_path) == [
        ([0, 1, 2], "terminated"),
        ([0, 1, 2, 3], "truncated"),
        ([0, 1, 2], "terminated"),
        ([0, 1, 2, 3, 4, 5], "terminated"),
        ([0, 1], "unfinished"),
        ([0, 1, 2], "unfinished"),
        ([0, 1, 2, 3, 4, 5], "unfinished"),
    ]
    assert len(list(tmp_path.rglob("*.pickle"))) == len(load_trajectories(tmp_path)) == 4
    episode = load_trajectories(tmp_path)[2]
    assert episode["act"].tolist() == episode["reward"].tolist() == [2, 0]
    assert (episode["info"], episode["last_info"]) == ([{"opened": 2}, {"t": 1}], {"t": 2})


@given(gym_spaces, st.booleans())
@settings(max_examples=40)
def test_every_space_is_recorded_without_loss(tmp_path_factory, space, background):
    directory = tmp_path_factory.mktemp("episodes")
    inner = vectorize_gym(2, lambda: Echo(space), seed=0, workers=0)
    layout, rng = Layout(inner.ob_space, "ob"), np.random.default_rng(0)
    with Recorder(inner, directory, background=background) as env:
        seen = [env.observe()[1]]
        for _ in range(3):
            seen.append(types_np.sample(env.ac_space, (2,), rng))
            env.act(seen[-1])
    for row, episode in enumerate(load_trajectories(directory)):
        for t in range(3):
            assert same(layout.row(episode["ob"], t), layout.row(seen[t], row))
            assert same(layout.row(episode["act"], t), layout.row(seen[t + 1], row))
        assert same(episode["last_ob"], layout.row(seen[3], row))


@given(array_leaves | st.just(spaces.Dict(a=spaces.Tuple([spaces.Text(3, charset="ab")]))))
def test_a_space_survives_as_text(space):
    assert to_gym_space(load_space(dump_space(from_gym_space(space))), spaces) == space


@both_modes
@pytest.mark.parametrize("name", ["CartPole-v1", "Breakout-v0"])
def test_a_long_run_matches_what_the_agent_saw(name, tmp_path, background):
    inner, rng = batchenv.make(f"native/{name}", 3, 0, copy=False), np.random.default_rng(0)
    expected, open_episodes = [], [[], [], []]
    with Recorder(inner, tmp_path, rows=[2, 0], background=background, queue_bytes=10**6) as env:
        for _ in range(1200):
            ob = env.observe()[1].copy()
            env.act(ac := rng.integers(0, 2, 3))
            rew, _, first = env.observe()
            for row in (2, 0):
                open_episodes[row].append((ob[row], ac[row], rew[row]))
                if first[row]:
                    expected.append([np.array(x) for x in zip(*open_episodes[row], strict=True)])
                    open_episodes[row] = []
            ac[:] = 1
    assert len(expected) >= 4
    assert same([[e["ob"], e["act"], e["reward"]] for e in load_trajectories(tmp_path)], expected)


def test_reused_arrays_and_infos_are_snapshots(tmp_path):
    step(Recorder(batchenv.FromGymEnv(Recycler()), tmp_path), 3)
    (episode,) = load_trajectories(tmp_path)
    assert [info["deep"]["t"][0] for info in (*episode["info"], episode["last_info"])] == [
        0,
        1,
        2,
        3,
    ]


def test_values_keep_the_dtypes_that_they_had(tmp_path):
    env = Recorder(Gym3Style(1), tmp_path)
    for ac in (np.int8([1]), np.int8([0]), np.float32([0.5])):
        env.act(ac)
    (episode,) = load_trajectories(tmp_path)
    assert same(episode["act"], np.float32([1, 0, 0.5])) and episode["last_ob"] is None


def test_a_schedule_picks_each_rows_episodes(tmp_path):
    with Recorder(CountingEnv(2, [2, 70]), tmp_path, episodes=lambda n: n in (1, 4)) as env:
        step(env, 141)
    found = [
        (e["origin"]["row"], e["origin"]["episode"], e["ob"][-1])
        for e in load_trajectories(tmp_path, unfinished=True)
    ]
    assert found == [(0, 1, 1), (0, 4, 1), (1, 1, 69)]


@pytest.mark.parametrize(("drop", "keys"), [((), ["t", "rgb"]), (["rgb"], ["t"]), (True, [])])
def test_dropped_frames_are_not_rendered(drop, keys, tmp_path, workers):
    inner = vectorize_gym(1, Counter, render_mode="rgb_array", workers=workers)
    with Recorder(inner, tmp_path, drop_info=drop) as env:
        step(env, 6)
        assert (env.callmethod("renders") > [0]) == ("rgb" in keys)
    infos = load_trajectories(tmp_path)[1]["info"]
    assert list(infos[1]) == keys
    assert "rgb" not in keys or [info["rgb"].max() for info in infos] == [0, 1, 2]


@both_modes
def test_resets_and_refusals(tmp_path, background):
    with Recorder(CountingEnv(2, 9), tmp_path, background=background) as env:
        batchenv.reset(env)
        step(env, 2)
        with pytest.raises(batchenv.SpaceError):
            env.act([0, 7])
        batchenv.reset(env, mask=[False, True])
        step(env, 1)
    assert outline(tmp_path) == [
        ([0, 1, 2], "truncated"),
        ([0, 1, 2, 3], "unfinished"),
        ([0, 1], "unfinished"),
    ]


def test_no_transition_spans_a_jump_in_state(tmp_path):
    with Recorder(Gym3Style(1), tmp_path) as env:
        step(env, 2)
        env.callmethod("set_time", [1])
        step(env, 2)
    assert outline(tmp_path) == [([0, 1, 2], "unfinished"), ([1, 2, None], "unfinished")]


@both_modes
def test_what_came_before_a_failed_step_is_kept(tmp_path, workers, background):
    inner = vectorize_gym(2, lambda: Faulty(raise_error, row=1, at=3), seed=0, workers=workers)
    with pytest.raises(batchenv.EnvError), Recorder(inner, tmp_path, background=background) as env:
        step(env, 5)
    assert outline(tmp_path) == [([0, 1, 2], "unfinished")] * 2


def test_the_action_that_a_dead_worker_never_took_is_left_out(tmp_path):
    def make():
        return Faulty(send(signal.SIGKILL), row=0, at=3, marker=tmp_path / "crashed")

    with Recorder(vectorize_gym(1, make, seed=0, restarts=1), tmp_path) as env:
        step(env, 4)
    assert outline(tmp_path) == [([0, 1, 2], "truncated"), ([0, 1], "unfinished")]


def test_a_writer_that_must_create_the_directory_respects_one_that_links(tmp_path, monkeypatch):
    early, late = (files.Series(tmp_path / "new", "", 1, "") for _ in range(2))
    rename = os.rename

    def overtaken(*paths):
        late.publish(lambda fd: os.write(fd, b"late"))
        rename(*paths)

    monkeypatch.setattr(os, "rename", overtaken)
    early.publish(lambda fd: os.write(fd, b"early"))
    late.publish(lambda fd: os.write(fd, b"late"))
    assert [path.read_text() for path in sorted((tmp_path / "new").iterdir())] == ["early", "late"]
    assert sorted(os.listdir(tmp_path / "new")) == ["0", "1"]


def _no_links(*args, **kwargs):
    raise OSError(errno.EPERM, "this file system has no links")


@pytest.mark.parametrize("way", ["nameless", "linked", "renamed"])
def test_many_writers_and_later_runs_overwrite_nothing(tmp_path, way, monkeypatch):
    if way != "nameless":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
        monkeypatch.setattr("tempfile._O_TMPFILE_WORKS", False)  # it has seen the flag at import
    if way == "renamed":
        monkeypatch.setattr(os, "link", _no_links)
    for _ in range(2):
        with batchenv.PoolEnv(
            lambda rows: Recorder(CountingEnv(len(rows), 2), tmp_path), 6, 3, start_method="fork"
        ) as env:
            step(env, 101)
    assert sorted(os.listdir(tmp_path)) == [f"{i:09d}.pickle" for i in range(600)] + ["unfinished"]
    assert outline(tmp_path) == [([0, 1, 2], "truncated")] * 600 + [([0, 1], "unfinished")] * 12


@both_modes
def test_a_full_disk_is_named_and_loses_nothing(tmp_path, background, monkeypatch):
    def full(fd, data, write=os.write):
        if b"last_ob" in bytes(data):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(fd, data)

    env = Recorder(CountingEnv(2, 2), tmp_path, background=background, queue_bytes=0)
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", full)
        for _ in range(2):
            with pytest.raises(RecordingError, match=f"{tmp_path}: No space left"):
                step(env, 3)
        assert not os.listdir(tmp_path)
    step(env, 2)
    env.close()
    assert outline(tmp_path) == [([0, 1, 2], "truncated")] * 4


def test_the_background_queue_is_bounded(tmp_path, monkeypatch):
    gate, write = threading.Event(), episode_file.write_episode
    monkeypatch.setattr(episode_file, "write_episode", lambda *a: gate.wait(60) and write(*a))
    env = Recorder(TimingEnv(episode_len=1), tmp_path, background=True, queue_bytes=50_000)
    agent = threading.Thread(target=step, args=(env, 100))
    agent.start()
    agent.join(0.5)
    assert agent.is_alive() and len(env._writes.waiting) <= 5
    gate.set()
    agent.join(60)
    env.close()
    assert len(load_trajectories(tmp_path)) == 100


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"directory": "/proc/recordings"}, "cannot write to /proc/recordings"),
        ({"directory": "/proc"}, "cannot write to /proc"),
        ({"directory": __file__}, "cannot write to .*test_trajectory.py"),
        ({"filename_prefix": "../up"}, "prefix"),
        ({"rows": [2]}, "rows from 0 to 1"),
        ({"episodes": 0}, "episodes"),
        ({"drop_info": "rgb"}, "list of keys"),
    ],
)
def test_mistakes_are_found_at_construction(options, words, tmp_path):
    with pytest.raises(BatchEnvError, match=words):
        Recorder(CountingEnv(2), **{"directory": tmp_path, **options})


def test_an_info_that_cannot_be_pickled_does_not_cost_the_episode(tmp_path, caplog):
    box = spaces.Box(0, 1, (1,))
    inner = batchenv.FromGymEnv(
        Returns(box, [0.5], info=lambda: {"lock": threading.Lock(), "n": 1}), seed=1
    )
    with Recorder(inner, tmp_path) as env:
        step(env, 2)
    info = load_trajectories(tmp_path, unfinished=True)[0]["info"][1]
    assert info["n"] == 1 and "lock object" in info["lock"] and "['lock']" in caplog.text


BUSY = """
    import itertools, pathlib, batchenv
    inner = batchenv.PoolEnv(lambda rows: batchenv.testing.CountingEnv(len(rows), 7), 8, 2)
    env = batchenv.TrajectoryRecorderWrapper(inner, "out", background={background})
    try:
        while True:
            env.act([1] * 8)
    finally:
        print(*inner.observe()[1])
"""


@pytest.mark.sweep(keep=2)
@both_modes
@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGINT])
def test_every_file_is_whole_after_a_signal_at_any_moment(tmp_path, background, signum):
    for attempt in range(3):
        (directory := tmp_path / str(attempt)).mkdir()
        script = scripts.start(BUSY.format(background=background), directory)
        scripts.eventually(lambda: len(list(directory.glob("out/*"))) > 50, 60)
        os.killpg(script.pid, signum)
        _, err = script.communicate(timeout=60)
        episodes = outline(directory / "out")
        whole = [e for e in episodes if e[1] != "unfinished"]
        assert whole == [(list(range(8)), "truncated")] * len(list(directory.glob("out/*.pickle")))
        assert all(obs == list(range(len(obs))) for obs, _ in episodes)
        if signum == signal.SIGINT:  # the rows end together, so none may be missing
            assert err.count("Traceback") == 1 and len(whole) % 8 == len(episodes) % 8 == 0


def test_a_program_that_never_closes_still_saves_everything(tmp_path):
    source = """
        import batchenv
        inner = batchenv.SubprocEnv(batchenv.testing.CountingEnv)
        env = batchenv.TrajectoryRecorderWrapper(inner, "out", background=True)
        for _ in range(5):
            env.act([0])
    """
    scripts.run(source, tmp_path)
    assert outline(tmp_path / "out") == [([0, 1, 2, 3], "truncated"), ([0, 1, 2], "unfinished")]


def test_a_recorder_on_a_part_leaves_it_asynchronous(tmp_path):
    with batchenv.SubprocEnv(TimingEnv, {"delay_seconds": 1.0}) as pool:
        part = Recorder(pool.parts[0], tmp_path, background=True)
        part.act([0])
        assert batchenv.ready([part], timeout=0) == []
        part.close()
    assert len(load_trajectories(tmp_path, unfinished=True)) == 1


def test_concatenated_recorders_share_a_directory(tmp_path):
    space = types.discrete_scalar(5)
    with ConcatEnv([Recorder(IdentityEnv(space, 2, seed=n), tmp_path) for n in range(2)]) as env:
        step(env, 4)
    assert len(load_trajectories(tmp_path)) == 4


@both_modes
def test_a_close_that_failed_can_be_repeated(tmp_path, background):
    env = Recorder(CountingEnv(2), tmp_path, background=background)
    step(env, 2)
    (tmp_path / "unfinished").write_text("in the way")
    for _ in range(2):
        with pytest.raises(RecordingError, match="still in memory: 2"):
            env.close()
    (tmp_path / "unfinished").unlink()
    env.close()
    assert outline(tmp_path) == [([0, 1, 2], "unfinished")] * 2


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6, dtype=">i2").reshape(2, 3),
        np.arange(6.0).reshape(2, 3).T,
        np.arange(6)[::2],
        np.array(True),
        np.zeros((0, 2), np.float16),
        np.array(["a", "bc"]),
        np.array([1j]),
    ],
)
def test_any_array_is_stored_as_it_is(array, tmp_path):
    with open(tmp_path / "file", "wb") as file:
        episode_file.write_episode({"x": array}, file.fileno())
    stored = pickle.loads((tmp_path / "file").read_bytes())["x"]
    expected = pickle.loads(pickle.dumps(array, 5))
    assert same(stored, expected) and stored.flags.writeable
