import importlib
import os
import signal
import tracemalloc

import imageio.v2 as imageio
import imageio_ffmpeg
import numpy as np
import psutil
import pytest
from PIL import Image

import batchenv
from batchenv import (
    BatchEnvError,
    Env,
    RecordingError,
    VideoRecorderWrapper as Recorder,
    types,
    vectorize_gym,
)
from batchenv.pictures.convert import Converter
from batchenv.recorders import encoder
from batchenv.testing import IdentityEnv, TimingEnv
from tests import scripts
from tests.gym_envs import Counter
from tests.recorders.test_trajectory import step

LOSSLESS = {"codec": "libx264rgb", "pixelformat": "bgr24", "output_params": ["-crf", "0"]}
RED, BLUE = (220, 30, 30), (30, 30, 220)


def read(path):
    with imageio.get_reader(str(path), "ffmpeg") as reader:
        return np.array(list(reader.iter_data()))


def noise(shape, length=3):
    return IdentityEnv(types.TensorType(types.Discrete(256), shape), episode_len=length)


class Still(Env):
    """Observes one picture for ever."""

    def __init__(self, picture, eltype=None):
        space = types.TensorType(eltype or types.Discrete(256, "uint8"), picture.shape)
        super().__init__(space, types.discrete_scalar(2), 1)
        self.picture = picture

    def observe(self):
        return np.ones(1, "f"), self.picture[None], np.zeros(1, bool)

    def act(self, ac):
        pass


def flag(height, width):
    picture = np.full((height, width, 3), BLUE, np.uint8)
    picture[: height // 2] = RED
    return picture


def test_a_lossless_video_is_there_as_soon_as_its_episode_ends(tmp_path):
    env, seen = Recorder(noise((9, 7, 3)), tmp_path, writer_kwargs=LOSSLESS), []
    for _ in range(6):
        seen.append(env.observe()[1][0])
        env.act(env.observe()[1])
    assert sorted(os.listdir(tmp_path)) == ["00000.mp4", "00001.mp4"]
    assert np.array_equal(read(tmp_path / "00000.mp4"), seen[:3])
    assert np.array_equal(read(env.videopath), seen[3:])


@pytest.mark.parametrize("size", [(85, 83), (84, 84), (7, 7)])
def test_odd_sizes_are_padded_for_browsers_and_never_stretched(size, tmp_path):
    with Recorder(Still(flag(*size)), tmp_path) as env:
        step(env, 4)
    meta = next(imageio_ffmpeg.read_frames(env.videopath))
    assert meta["codec"] == "h264" and meta["pix_fmt"].startswith("yuv420p") and meta["fps"] == 15
    video = read(env.videopath).astype(int)
    assert video.shape == (5, size[0] + size[0] % 2, size[1] + size[1] % 2, 3)
    brightness = [0.299, 0.587, 0.114]  # colour is stored at half size, but this is not
    assert abs((video[0, : size[0], : size[1]] - flag(*size)) @ brightness).mean() < 4
    assert abs(video[:, 0, 0] - RED).max() < 20


@pytest.mark.parametrize("format", ["gif", "webm"])
def test_other_formats(format, tmp_path):
    with Recorder(Still(flag(32, 48)), tmp_path, format=format, prefix="a b'%d-") as env:
        step(env, 4)
    path = tmp_path / f"a b'%d-00000.{format}"
    first = np.array(Image.open(path).convert("RGB")) if format == "gif" else read(path)[0]
    assert abs(first.astype(int) - flag(32, 48)).mean() < 8


def test_only_scheduled_episodes_are_rendered_and_nothing_is_overwritten(tmp_path, workers):
    (tmp_path / "00000.mp4").write_text("precious")
    inner = vectorize_gym(2, Counter, render_mode="rgb_array", workers=workers, copy=False)
    with Recorder(inner, tmp_path, env_index=1, episodes=2, writer_kwargs=LOSSLESS) as env:
        step(env, 7)
        batchenv.reset(env)
        step(env, 3)
        assert env.callmethod("renders") == [0, 4]
    assert (tmp_path / "00000.mp4").read_text() == "precious"
    assert [read(p)[:, 0, 0, 0].tolist() for p in sorted(tmp_path.iterdir())[1:]] == [
        [0, 1, 2],
        [0],
    ]


def test_a_grid_with_whole_number_scaling(tmp_path):
    inner = batchenv.make("native/Snake-v0", 4, seed=0, copy=False)
    ob = inner.observe()[1].repeat(2, 1).repeat(2, 2)
    with Recorder(inner, tmp_path, grid=[3, 0, 1], scale=2, writer_kwargs=LOSSLESS) as env:
        step(env, 1)
    frame = read(env.videopath)[0]
    tiles = [frame[y : y + 128, x : x + 128] for y in (0, 130) for x in (0, 130)]
    assert np.array_equal(tiles[:3], ob[[3, 0, 1]]) and not tiles[3].any()


def test_the_overlay_changes_with_the_step_and_covers_no_pixel(tmp_path):
    with Recorder(Still(flag(40, 90)), tmp_path, overlay=True, writer_kwargs=LOSSLESS) as env:
        step(env, 2)
    video = read(env.videopath)
    assert (video[:, :40] == flag(40, 90)).all()
    assert len({strip.tobytes() for strip in video[:, 40:]}) == 3


PICTURE = np.random.default_rng(0).integers(0, 256, (10, 12, 3), np.uint8)
GREY = PICTURE[..., :1].repeat(3, 2)
STACK = np.stack([0 * PICTURE[..., 0]] * 3 + [PICTURE[..., 0]])


@pytest.mark.parametrize(
    ("frame", "options", "expected"),
    [
        (PICTURE.transpose(2, 0, 1), {}, PICTURE),
        (lambda torch: torch.from_numpy(PICTURE).permute(2, 0, 1) / 255, {}, PICTURE),
        (PICTURE / 127.5 - 1, {}, PICTURE),
        (PICTURE.astype("f"), {}, PICTURE),
        (PICTURE * 4.0, {"value_range": (0, 1020)}, PICTURE),
        (np.dstack([PICTURE, np.full((10, 12), 255)]), {}, PICTURE),
        (np.stack([0 * PICTURE, PICTURE]), {}, PICTURE),
        (PICTURE[..., 0], {}, GREY),
        (PICTURE[None, ..., 0], {}, GREY),
        (PICTURE[..., 0] > 99, {}, (GREY > 99) * 255),
        (STACK, {}, GREY),
        (STACK.transpose(1, 2, 0), {"layout": "hwt"}, GREY),
    ],
)
def test_common_layouts(frame, options, expected):
    if callable(frame):
        frame = frame(importlib.import_module("torch"))
    convert = Converter("it", options.get("layout"), options.get("value_range"))
    assert np.array_equal(convert(frame), expected)


@pytest.mark.parametrize(
    ("frames", "words"),
    [
        ([STACK.transpose(1, 2, 0)], "ambiguous. Pass layout='hwc' .* or layout='hwt'"),
        ([np.zeros((3, 9, 3))], "layout='hwc' .* or layout='chw'"),
        ([np.zeros(5)], "not a picture"),
        ([PICTURE.astype(int) + 300], "value_range"),
        ([PICTURE * 0.0, PICTURE * 1.0], "value_range"),
        (["text"], "array of pixels"),
    ],
)
def test_unclear_frames_are_explained(frames, words):
    convert = Converter("it", None, None)
    with pytest.raises(BatchEnvError, match=words):
        [convert(frame) for frame in frames]


def test_an_env_that_renders_none_raises_before_it_steps(tmp_path):
    class Blank(Counter):
        def render(self):
            return None

    with Recorder(batchenv.FromGymEnv(Blank(), "rgb_array"), tmp_path) as env:
        with pytest.raises(BatchEnvError, match=r"row 0: info\['rgb'\] is None"):
            env.act([0])
        assert env.observe()[2] and not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"env": batchenv.testing.CountingEnv()}, "render_mode='rgb_array'"),
        ({"ob_key": "x"}, "no key 'x'"),
        ({"env_index": 1}, "env_index"),
        ({"format": "avi"}, "format must be"),
        ({"fps": 0}, "fps"),
        ({"layout": "wh"}, "layout must be"),
        ({"writer_kwargs": {"crf": 0}}, "no option 'crf'"),
        ({"directory": "/proc/films"}, "cannot write to /proc/films"),
    ],
)
def test_mistakes_are_found_at_construction(options, words, tmp_path):
    with pytest.raises(BatchEnvError, match=words):
        Recorder(**{"env": TimingEnv(), "directory": tmp_path, **options})


def test_an_encoder_that_cannot_start_raises_with_its_own_words(tmp_path, no_leaks):
    with Recorder(TimingEnv(episode_len=3), tmp_path, writer_kwargs={"codec": "nonesuch"}) as env:
        with pytest.raises(RecordingError, match="(?s)00000.mp4.*nonesuch"):
            step(env, 3)
        assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("signum", "words"), [(signal.SIGKILL, "exited early"), (signal.SIGSTOP, "accepted no data")]
)
def test_an_encoder_that_dies_or_stalls_raises(signum, words, tmp_path, no_leaks, monkeypatch):
    with Recorder(Still(flag(400, 600)), tmp_path) as env:
        step(env, 5)
        os.kill(env._encoder._process.pid, signum)
        monkeypatch.setattr(encoder, "_STALL_SECONDS", 1)
        with pytest.raises(RecordingError, match=words):
            step(env, 50)


def test_a_full_disk_is_named(tmp_path):
    source = """
        import resource, batchenv
        from tests.recorders.test_video import noise
        env = batchenv.VideoRecorderWrapper(noise((64, 64, 3), 100), "out")
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        try:
            for _ in range(100):
                env.act(env.observe()[1])
        except batchenv.RecordingError as error:
            print(error)
    """
    assert "out/00000.mp4" in scripts.run(source, tmp_path)


@pytest.mark.parametrize("encoder_too", [False, True])
def test_a_video_plays_after_a_kill_in_mid_episode(encoder_too, tmp_path):
    source = """
        import time, batchenv
        env = batchenv.VideoRecorderWrapper(batchenv.make("native/Breakout-v0"), "out", scale=4)
        for _ in range(40):
            env.act([0])
        print(flush=True)
        time.sleep(600)
    """
    script, path = scripts.start(source, tmp_path), tmp_path / "out" / "00000.mp4"
    script.stdout.readline()
    (ffmpeg,) = psutil.Process(script.pid).children()
    if encoder_too:
        scripts.eventually(lambda: path.read_bytes().count(b"moof") >= 30)
        ffmpeg.kill()
    os.killpg(script.pid, signal.SIGKILL)
    script.communicate(timeout=20)
    scripts.eventually(lambda: scripts.is_gone(ffmpeg))
    assert len(read(path)) >= (29 if encoder_too else 40)


def test_memory_and_descriptors_stay_flat(tmp_path, no_leaks):
    tracemalloc.start()
    with Recorder(Still(flag(400, 600)), tmp_path / "long") as env:
        step(env, 1000)
    with Recorder(TimingEnv(episode_len=2), tmp_path / "short") as env:
        step(env, 100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 400 * 600 * 3 and len(os.listdir(tmp_path / "short")) == 50
    assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "long" / "00000.mp4")[0] == 1001


def test_a_fast_gif_keeps_its_speed_in_a_browser(tmp_path):
    from PIL import Image, ImageSequence

    source = batchenv.make("native/Breakout-v0", seed=0, max_episode_steps=30)
    with batchenv.VideoRecorderWrapper(source, tmp_path, fps=60, format="gif") as env:
        for _ in range(30):
            env.act([2])
    delays = [x.info["duration"] for x in ImageSequence.Iterator(Image.open(env.videopath))]
    assert min(delays) >= 20 and sum(delays) == pytest.approx(500, abs=30)


def test_a_video_of_two_frames_reaches_tensorboard(tmp_path):
    from batchenv.recorders.dashboards.tensorboard import TensorBoardSink

    source = batchenv.make("native/Breakout-v0", seed=0, max_episode_steps=2)
    with batchenv.VideoRecorderWrapper(source, tmp_path, fps=120) as env:
        env.act([2])
        env.act([2])
    sink = TensorBoardSink(tmp_path / "board")
    sink.video("pane", 0, env.videopath)
    sink.close()
    assert b"GIF89a" in next((tmp_path / "board").iterdir()).read_bytes()


def test_an_encoder_that_is_dropped_finishes_its_file_and_exits(tmp_path):
    picture = flag(16, 16)
    dropped = encoder.Encoder(tmp_path / "a.mp4", encoder.Settings("mp4", 10, {}), picture)
    for _ in range(3):
        dropped.write(picture)
    pid = dropped._process.pid
    del dropped
    scripts.eventually(lambda: not psutil.pid_exists(pid))
    assert len(read(tmp_path / "a.mp4")) == 3
