"""The wrappers from Universe, on ordinary envs."""

import json
import logging
import threading
from pathlib import Path

import numpy as np
import pytest

import batchenv
from batchenv import RecordingError, profile, wrappers
from batchenv.cli import main
from batchenv.testing import CountingEnv
from batchenv.wrappers import Recording, read_recording, split_episodes
from tests.gym_envs import Counter

FIXTURE = Path(__file__).parent.parent / "fixtures" / "recording-v1"


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds + 0.001  # as a real sleep overshoots


def test_a_throttle_keeps_its_schedule_and_does_not_catch_up_after_a_stall():
    clock, ends = Clock(), []
    env = wrappers.Throttle(CountingEnv(), 10, clock=clock, sleep=clock.sleep)
    for thinking in (0, 0.05, 0.02, 1, 0, 0):
        clock.now += thinking
        env.act([0])
        ends.append(clock.now)
    assert ends == pytest.approx([0.101, 0.201, 0.301, 1.301, 1.402, 1.502])


def test_a_timer_tells_the_step_with_and_without_its_sleep():
    env = wrappers.Timer(wrappers.Throttle(CountingEnv(), 20))
    profile.enable()
    env.act([0])
    info, timers = env.get_info()[0], profile.export()["timers"]
    profile.disable()
    assert timers["vnc_env.Timer.step"]["mean"] == info["stats.timer.step"] >= 0.05
    assert (
        info["stats.timer.step.excluding_sleep"]
        == info["stats.timer.step"] - info["stats.throttle.sleep"]
    )


def test_a_logger_writes_a_line_for_each_period():
    clock, lines = Clock(), []
    env = wrappers.Logger(CountingEnv(2), 2, log=lines.append, clock=clock)
    for _ in range(9):
        clock.now += 0.5
        env.act([1, 1])
        env.observe()
    expected = "fps=2.00 n=2 reward_ps=4 reward_total={} thinking_lag=500.00±0.00ms"
    assert lines == [expected.format(8), expected.format(16)]


def test_episodes_are_numbered_and_rows_parked_at_the_limit():
    env, seen = wrappers.EpisodeID(CountingEnv(2, [1, 2]), episode_limit=3), []
    for _ in range(5):
        env.act([1, 1])
        rew, _, first = env.observe()
        infos = env.get_info()
        ids = [info["vectorized.episode_id"] for info in infos]
        seen.append((ids, infos[0]["vectorized.done_to"], rew.sum(), first.sum()))
    assert seen == [
        ([0, 1], 0, 2, 1),
        ([2, 1], 2, 2, 2),
        ([None, 3], 2, 1, 0),
        ([None, 3], 3, 1, 1),
        ([None, None], 3, 0, 0),
    ]


def test_an_episode_that_is_too_large_to_record_is_shown_as_several(monkeypatch):
    monkeypatch.setattr(split_episodes, "_MAX_BYTES", 16)
    env = split_episodes.SplitLongEpisodes(CountingEnv(1, 5))
    seen = [(env.act([0]), env.observe()[2][0], env.ending().ob[0])[1:] for _ in range(7)]
    assert seen == [(0, 1), (1, 2), (0, 3), (1, 4), (1, 5), (0, 1), (1, 2)]


def test_vision_and_a_crop_keep_their_pixels():
    grid = batchenv.make("MiniGrid-Empty-5x5-v0", 2, workers=0)
    env = wrappers.CropObservation(wrappers.Vision(wrappers.Vision(grid)), 1, 2, 6, 4)
    assert (env.observe()[1] == grid.observe()[1]["image"][:, 2:6, 1:7]).all()
    with pytest.raises(batchenv.BatchEnvError, match=r"at least \(8, 1\)"):
        wrappers.CropObservation(env, 0, 0, 1, 8)


def record(directory, policy="always", steps=3):
    with Recording(
        batchenv.vectorize_gym(2, Counter, seed=0, workers=0), directory, policy, {"run": 1}
    ) as env:
        for step in range(steps):
            env.act([1, 2])
            env.get_info()[0]["annotate"](value=np.arange(step + 1))


def test_a_recording_reads_back_with_its_arrays_and_annotations(tmp_path):
    record(tmp_path)
    for directory in (tmp_path, FIXTURE):
        lines = list(read_recording(next(directory.glob("universe.recording.*.*.0.jsonl"))))
        assert [line["type"] for line in lines] == [
            "notes",
            "reset",
            *["step", "annotate"] * 2,
            "step",
            "reset",
            "annotate",
        ]
        assert lines[0]["notes"] == {"run": 1} and lines[7]["episode_id"] == 2
        last = {
            key: lines[6][key]
            for key in ("episode_id", "step_id", "action", "reward", "done", "observation")
        }
        assert last == {
            "episode_id": 0,
            "step_id": 2,
            "action": 1,
            "reward": 1,
            "done": True,
            "observation": [3],
        }
        assert (lines[8]["step_id"], lines[8]["value"].tolist()) == (2, [0, 1, 2])
    raw = json.loads(next(tmp_path.glob("*.0.jsonl")).read_text().splitlines()[2])["observation"]
    assert (raw["__type"], raw["npyoff"], raw["size"], raw["dtype"]) == ("ndarray", 8, 4, "float32")


def test_the_default_policy_keeps_the_cubes(tmp_path):
    record(tmp_path, "capped_cubic", 45)
    assert {line["episode_id"] for line in read_recording(tmp_path) if line["type"] == "step"} == {
        0,
        1,
        8,
        27,
    }


def test_a_cut_recording_reads_up_to_the_cut_and_a_damaged_one_is_named(tmp_path):
    record(tmp_path)
    path = next(tmp_path.glob("*.0.jsonl"))
    path.write_bytes(path.read_bytes()[:-9])
    assert len(list(read_recording(path))) == 8
    path.with_suffix(".bin").write_bytes(bytes(8))
    with pytest.raises(RecordingError, match="0.jsonl, at line 3: its array is not in"):
        list(read_recording(path))


def test_the_profile_sums_up_each_kind_and_keeps_a_stack_for_each_thread(caplog):
    clock = Clock()
    figures = profile.Profile(clock)
    with figures.push("off"):
        figures.incr("off")
    figures.enable(frequency=100, prefix="a.")
    with figures.push("a.outer"):
        (thread := threading.Thread(target=figures.pop)).start()
        thread.join()
        for seconds in (1, 2, 6):
            figures.push("a.inner")
            clock.now += seconds
            figures.pop()
    for _ in range(5000):
        clock.now += 0.01
        figures.incr("b.bytes", 3, "bytes")
    figures.gauge("a.level", 5)
    figures.gauge("a.level", -2, delta=True)
    found = figures.export(reset=False)
    assert found["timers"]["a.inner"] == {
        "calls": 3,
        "mean": 3,
        "std": np.std([1, 2, 6], ddof=1),
        "unit": "seconds",
    }
    assert found["timers"]["a.outer"]["mean"] == 9 and list(found["counters"]) == ["b.bytes"]
    assert found["counters"]["b.bytes"]["total"] == 15_000
    assert found["counters"]["b.bytes"]["rate"] == pytest.approx(300, rel=0.01)
    clock.now += 50
    with caplog.at_level(logging.INFO):
        figures.gauge("a.level", 1, delta=True)
    assert "a.inner: 3000.000 ms" in caplog.text and "b.bytes" not in caplog.text
    assert figures.export()["gauges"]["a.level"]["value"] == 4 and not figures.export()["timers"]


def test_run_shows_where_a_step_goes(workers, capsys):
    assert (
        main(["run", "Acrobot-v1", "--num=4", f"--workers={workers}", "--profile", "--json"]) == 0
    )
    result = json.loads(capsys.readouterr().out)
    parts = result["profile"]["seconds_per_step"]
    assert sum(parts.values()) == pytest.approx(result["seconds"] / 1000)
    assert len(parts) == 3 and parts["the envs' own step"] > 0
