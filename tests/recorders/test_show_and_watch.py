import base64
import io

import gymnasium
import numpy as np
import pytest
from PIL import Image

import batchenv
from batchenv import BatchEnvError, load_trajectories, show
from batchenv.pictures.camera import Camera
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
        (0, ["PAGE_DOWN", "PAGE_DOWN", "END", "LEFT"], 14),
        (0, ["LEFT"], 13),
        (9, [], 13),
        (0, ["PAGE_UP", "UP"], 6),
    ]:
        playback.update(dt, keys)
        assert np.array_equal(reel.picture(playback.step), frames[index])
    playback.update(0, ["PAGE_DOWN", "RIGHT"], ["RIGHT"])
    for dt, step in [(0.3, 1), (0.2, 2), (0.06, 3)]:  # a held key repeats
        playback.update(dt, [], ["RIGHT"])
        assert playback.step == step
    playback.update(0, ["PAGE_DOWN"])
    assert (playback.number, playback.step, playback.banner()) == (2, 3, "paused (P)")


def test_a_notebook_shows_summaries_and_a_video_file(tmp_path):
    env = batchenv.make("native/Snake-v0", seed=0)
    env = batchenv.VideoRecorderWrapper(env, tmp_path / "videos")
    with batchenv.DatasetRecorderWrapper(env, tmp_path / "data") as env:
        result = batchenv.evaluate(env, lambda ob: np.array([0]), episodes=3)
    assert repr(result) == f"<Evaluation of {result}>"
    for each in (result, batchenv.Dataset(tmp_path / "data")):
        assert f"<th>mean return</th><td>{each.returns.mean():.5g}</td>" in each._repr_html_()
    video = min((tmp_path / "videos").iterdir())
    shown = batchenv.show(str(video))
    assert shown.data == video.read_bytes() and shown._repr_html_().startswith("<video")
    with pytest.raises(batchenv.BatchEnvError, match="nothing.mp4 is not an mp4"):
        batchenv.show(tmp_path / "nothing.mp4")


def last_frame_of(id, actions, **options):
    """As the real env draws it, with no time limit to reset it."""
    env = gymnasium.make(id, render_mode="rgb_array", **options)
    env.reset(seed=0)
    for ac in actions:
        env.step(ac)
    return env.render()


@pytest.mark.sweep(keep=6)
@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 1}, {"accelerate": True}])
@pytest.mark.parametrize("id", ["CartPole-v1", "FrozenLake-v1", "MiniGrid-LavaGapS5-v0"])
@pytest.mark.parametrize("limit", [None, 2])
def test_a_source_renders_the_last_frame_when_asked(id, options, limit):
    source = batchenv.make(id, 1, 0, render_mode="rgb_array", **options)
    with batchenv.wrappers.TimeLimit(source, limit or 1000) as env:
        camera, actions = Camera(env), []
        camera.keep_last([0])
        while not (actions and env.observe()[2][0]):
            actions.append(2 if "Grid" in id else 1)
            env.act(actions[-1:])
        assert np.array_equal(camera.last_picture(0), last_frame_of(id, actions))


def test_a_video_and_a_playback_end_with_the_last_frame(tmp_path):
    lossless = {"codec": "libx264rgb", "pixelformat": "bgr24", "output_params": ["-crf", "0"]}
    env = batchenv.make("CartPole-v1", 1, 0, 0, "rgb_array", max_episode_steps=6)
    env = batchenv.TrajectoryRecorderWrapper(env, tmp_path / "r", drop_info=True)
    with batchenv.VideoRecorderWrapper(
        env, tmp_path, writer_kwargs=lossless, last_frame=True
    ) as env:
        for _ in range(6):
            env.act([1])
    expected, frames = last_frame_of("CartPole-v1", [1] * 6), read(tmp_path / "00000.mp4")
    assert len(frames) == 7 and np.array_equal(frames[-1], expected)
    playback = Playback(reel := Reel(tmp_path / "r", trusted=False))
    playback.update(0, ["END"])
    assert np.array_equal(reel.picture(playback.step), expected) and "6 of 6" in playback.overlay()


def test_adapters_have_the_envs_own_frame_rate():
    def snake():
        return batchenv.make("native/Snake-v0", render_mode="rgb_array")

    for Adapter in (batchenv.ToGymnasiumEnv, batchenv.ToGymnasiumVectorEnv):
        assert Adapter(snake()).metadata["render_fps"] == 8
