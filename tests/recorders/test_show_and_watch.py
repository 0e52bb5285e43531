import base64
import io

import numpy as np
import pytest
from PIL import Image

import batchenv
from batchenv import BatchEnvError, load_trajectories, show
from batchenv.recorders.playback import Playback, Reel
from tests.recorders.test_replay_and_export import play
from tests.recorders.test_video import read


def test_an_env_is_shown_as_a_picture():
    env = batchenv.make("native/Snake-v0", 3, seed=0)
    shown = show(env, rows=[2])
    picture = np.array(Image.open(io.BytesIO(shown._repr_png_())))
    assert np.array_equal(picture[::4, ::4], env.observe()[1][2]) and shown._repr_html_() is None


def test_an_episode_is_shown_as_a_video(tmp_path):
    for name, id in [("pixels", "native/Snake-v0"), ("none", "CartPole-v1")]:
        with batchenv.TrajectoryRecorderWrapper(batchenv.make(id, seed=0), tmp_path / name) as env:
            play(env, 80)
    episode = load_trajectories(tmp_path / "pixels")[0]
    shown = show(episode)
    shown.save(tmp_path / "a.mp4")
    assert base64.b64encode((tmp_path / "a.mp4").read_bytes()).decode() in shown._repr_html_()
    assert abs(read(tmp_path / "a.mp4")[:, 2::4, 2::4].astype(int) - episode["ob"]).mean() < 5
    for use, words in [
        (lambda: shown.save(tmp_path / "a.mp4"), "a.mp4: File exists"),
        (lambda: show(load_trajectories(tmp_path / "none")[0]), "holds no frames"),
        (lambda: show([]), "takes an Env"),
    ]:
        with pytest.raises(BatchEnvError, match=words):
            use()


def test_playback_makes_the_frames_that_were_not_recorded_in_any_order(tmp_path):
    inner = batchenv.make(
        "native/CartPole-v1", seed=0, render_mode="rgb_array", max_episode_steps=5
    )
    frames = []
    with batchenv.TrajectoryRecorderWrapper(inner, tmp_path, drop_info=True) as env:
        for _ in range(15):
            frames.append(env.get_info()[0]["rgb"])
            env.act([1])
    playback = Playback(reel := Reel(tmp_path, trusted=False))
    for dt, keys, index in [
        (0.05, [], 2),
        (0, ["PAGE_DOWN", "PAGE_DOWN", "END"], 14),
        (0, ["LEFT"], 13),
        (9, [], 13),
        (0, ["PAGE_UP", "UP"], 6),
    ]:
        playback.update(dt, keys)
        assert np.array_equal(reel.picture(playback.step), frames[index])
