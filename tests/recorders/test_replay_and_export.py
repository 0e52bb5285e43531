import pickle
import sys

import gymnasium
import minari
import numpy as np
import pytest
from PIL import Image

import batchenv
from batchenv import (
    BatchEnvError,
    RecordingError,
    TrajectoryRecorderWrapper as Recorder,
    export_minari,
    load_trajectories,
)
from batchenv.core.random_actions import random_actions
from batchenv.core.snapshot import same
from batchenv.recorders.replay import replay
from tests.cli.test_commands import command, result_of
from tests.gym_envs import Returns
from tests.recorders.test_trajectory import step
from tests.recorders.test_video import read
from tests.test_env import Doubled, Gym3Style


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return tmp_path / "datasets"


def play(env, steps):
    actions = random_actions(env.ac_space, env.num, 0)
    for _ in range(steps):
        env.act(next(actions))


@pytest.mark.parametrize(
    ("id", "kwargs"),
    [
        ("CartPole-v1", {"workers": 2}),
        ("Blackjack-v1", {"natural": True}),
        ("Pendulum-v1", {"g": 3.0, "max_episode_steps": 25}),
        ("MiniGrid-LavaGapS5-v0", {}),
        ("ALE/Pong-v5", {"max_episode_steps": 25}),
        ("native/Snake-v0", {}),
        ("procgen/bigfish", {"workers": 0}),
    ],
)
def test_an_unseeded_run_with_forced_resets_replays_exactly(id, kwargs, tmp_path):
    with Recorder(batchenv.make(id, 2, **kwargs), tmp_path) as env:
        play(env, 30)
        batchenv.reset(env)
        batchenv.reset(env, mask=[True, False])
        play(env, 5)
        batchenv.reset(env, seed=5, mask=[False, True])
        play(env, 30)
    report = replay(tmp_path)
    assert (report.steps, report.skipped) == (130, [])


def test_recorders_inside_workers_replay(tmp_path):
    def make(rows):
        return Recorder(batchenv.make("CartPole-v1", len(rows), list(rows), workers=0), tmp_path)

    with batchenv.PoolEnv(make, 3, 2) as env:
        play(env, 50)
    assert replay(tmp_path).steps == 150


@pytest.mark.parametrize(
    ("key", "index", "words"),
    [
        ("ob", (3, 2), r"step 3: ob\[2\] was 9.0 in the recording, and is"),
        ("reward", 4, "step 4: reward was 9.0 in the recording, and is 1.0 now"),
        ("last_ob", 0, r"last_ob\[0\] was 9.0"),
        ("act", 2, "at step 2: action holds 9"),
    ],
)
def test_the_first_difference_is_named(key, index, words, tmp_path):
    with Recorder(batchenv.make("CartPole-v1", seed=0), tmp_path) as env:
        play(env, 100)
    path = tmp_path / "000000001.pickle"
    episode = pickle.loads(path.read_bytes())
    episode[key][index] = 9
    path.write_bytes(pickle.dumps(episode))
    with pytest.raises(RecordingError, match=f"000000001.pickle .*{words}"):
        replay(tmp_path)


def test_what_cannot_be_replayed_is_explained(tmp_path):
    with Recorder(
        batchenv.make("CartPole-v1", max_episode_steps=2), tmp_path / "gaps", episodes=2
    ) as env:
        play(env, 6)
    report = replay(tmp_path / "gaps")
    assert report.episodes == 1 and "not among these files" in report.skipped[0]
    for name, inner, words in [
        ("wrapped", Doubled(batchenv.make("CartPole-v1")), "directly from batchenv.make"),
        ("module", batchenv.make("tabnanny:CartPole-v1"), "--trusted"),
        ("class", batchenv.make("native/batchenv.envs.games.cartpole:CartPole"), "--trusted"),
    ]:
        with Recorder(inner, tmp_path / name) as env:
            play(env, 3)
        sys.modules.pop("tabnanny", None)
        with pytest.raises(RecordingError, match=words):
            replay(tmp_path / name)
    assert replay(tmp_path / "module", trusted=True).steps == 3
    assert replay(tmp_path / "module").steps == 3  # since it is imported by now


def test_minari_s_root_may_be_relative(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", "near")
    with Recorder(batchenv.make("CartPole-v1", max_episode_steps=2), "run") as env:
        play(env, 4)
    assert export_minari("run", "near-v0").total_episodes == 2
    assert (tmp_path / "near" / "near-v0").is_dir()


@pytest.mark.parametrize(
    "id", ["CartPole-v1", "Blackjack-v1", "MiniGrid-LavaGapS5-v0", "native/Snake-v0"]
)
def test_minari_loads_and_samples_exactly_what_was_recorded(id, tmp_path):
    with Recorder(batchenv.make(id, 2, seed=0, max_episode_steps=14), tmp_path / "run") as env:
        play(env, 75)
    export_minari(tmp_path / "run", "tests/random", unfinished=True)
    dataset, episodes = (
        minari.load_dataset("tests/random-v0"),
        load_trajectories(tmp_path / "run", unfinished=True),
    )
    assert (dataset.total_steps, len(dataset.sample_episodes(3))) == (150, 3)
    layout = batchenv.core.layout.Layout(env.ob_space, "ob")
    for theirs, ours in zip(dataset.iterate_episodes(), episodes, strict=True):
        columns = map(layout.flatten, (theirs.observations, ours["ob"], ours["last_ob"]))
        for got, obs, last in zip(*columns, strict=True):
            assert same(list(got), [*obs, last])
        assert same((theirs.actions, theirs.rewards), (ours["act"], ours["reward"]))
        is_cut = ours["truncated"] or not ours["complete"]
        assert theirs.truncations.tolist() == [False] * (len(theirs) - 1) + [is_cut]
        assert theirs.terminations.tolist() == [False] * (len(theirs) - 1) + [not is_cut]
    if id == "CartPole-v1":
        assert {(e["truncated"], e["complete"]) for e in episodes} == {(1, 1), (0, 1), (0, 0)}
        assert dataset.recover_environment().spec.max_episode_steps == 14


def test_the_files_of_gym3_export_too(tmp_path, caplog):
    episode = {
        "ob": np.arange(3.0),
        "act": np.int32([0, 1, 0]),
        "reward": np.ones(3),
        "info": [{}] * 3,
    }
    (tmp_path / "0.pickle").write_bytes(pickle.dumps(episode))
    (theirs,) = export_minari(tmp_path, "old-v2").iterate_episodes()
    assert theirs.observations.tolist() == [0, 1, 2, 2] and "last observation" in caplog.text


def test_a_failed_export_changes_nothing(tmp_path, datasets):
    step(Recorder(Gym3Style(), tmp_path), 3)
    export_minari(tmp_path, "kept-v0")
    for name, words in [("kept-v0", "already at"), ("../up-v0", "a Minari name")]:
        with pytest.raises(BatchEnvError, match=words):
            export_minari(tmp_path, name)
    step(Recorder(batchenv.testing.CountingEnv(), tmp_path), 3)
    with pytest.raises(RecordingError, match="different env or arguments"):
        export_minari(tmp_path, "mixed-v0")
    assert list(minari.list_local_datasets()) == ["kept-v0"]


def test_the_commands_from_run_to_export(tmp_path):
    run, films, later = (tmp_path / name for name in ("run", "films", "later"))
    result = result_of(
        "run",
        "native/CartPole-v1",
        "--num",
        2,
        "--steps",
        60,
        "--seed",
        0,
        "--record",
        run,
        "--video",
        films,
    )
    summary = result_of("inspect", run, "--plot", tmp_path / "plot.png")
    assert (summary["episodes"], summary["steps"]) == (result["episodes"], 120)
    assert np.mean(summary["returns"]) == pytest.approx(result["mean_return"])
    assert summary["bytes"] < 20_000 and Image.open(tmp_path / "plot.png").size == (770, 495)
    assert "returns in order" in command("inspect", run).stdout
    assert "new .png" in command("inspect", run, "--plot", tmp_path / "plot.png").stderr

    done = command("replay", run, "--video", later)
    assert done.returncode == 0 and "120 steps: every observation" in done.stdout
    assert len(list(later.iterdir())) == summary["episodes"] + summary["unfinished"]
    assert any(np.array_equal(read(films / "00000.mp4"), read(path)) for path in later.iterdir())
    assert "minari.load_dataset('poles-v0')" in command("export", run, "--minari", "poles").stdout

    (run / "000000000.pickle").write_bytes(b"")
    for name in ("inspect", "replay"):
        done = command(name, run)
        assert done.returncode == 1 and "000000000.pickle is damaged" in done.stderr and done.stdout
        assert "holds no episodes" in command(name, films).stderr


@pytest.mark.sweep(keep=3)
@pytest.mark.parametrize("id", ["FrozenLake-v1", "native/CartPole-v1", "procgen/maze"])
@pytest.mark.parametrize("touch", [batchenv.reset, lambda env: play(env, 20)])
def test_an_env_that_was_used_before_replays_only_from_a_seeded_reset(id, touch, workers, tmp_path):
    touch(inner := batchenv.make(id, 4, seed=0, workers=workers))
    with Recorder(inner, tmp_path) as env:
        play(env, 5)
        batchenv.reset(env, seed=1)
        play(env, 7)
    report = replay(tmp_path)
    assert report.steps == 28 and len(report.skipped) >= 4


def test_numbers_in_infos_and_arguments_reach_minari(tmp_path):
    box, info = gymnasium.spaces.Box(0, 1, (1,)), {"a": 1, "a/b": True, "text": "x"}
    inner = batchenv.FromGymEnv(Returns(box, [0.5], info=lambda: info), seed=1)
    for name, source in [("infos", inner), ("args", batchenv.make("Pendulum-v1", g=np.float32(9)))]:
        with Recorder(source, tmp_path / name) as env:
            play(env, 2)
    infos, args = (
        export_minari(tmp_path / name, name, unfinished=True) for name in ("infos", "args")
    )
    np.testing.assert_equal(infos[0].infos, {"a": [np.nan, 1, 1], "a|b": [np.nan, 1, 1]})
    assert args.recover_environment().unwrapped.g == 9
    with Recorder(batchenv.make("Pendulum-v1", g=3), tmp_path / "args") as env:
        play(env, 2)
    with pytest.raises(RecordingError, match="different env or arguments"):
        export_minari(tmp_path / "args", "mixed", unfinished=True)
