"""Against a real Visdom server, and TensorBoard's own reader."""

import base64
import io
import json
import re
import subprocess
import sys
import threading

import imageio.v3 as imageio
import numpy as np
import pytest
import requests
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import batchenv
from batchenv import BatchEnvError, MeterLogger
from batchenv.cli import main
from batchenv.recorders.dashboards import sink
from tests.remote.servers import TcpServer, free_port, is_listening
from tests.scripts import eventually


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    port, directory = free_port(), str(tmp_path_factory.mktemp("visdom"))
    # Not by its command, which first downloads scripts for its page.
    source = (
        "from visdom.server.run_server import start_server\n"
        f"start_server({port}, base_url='', env_path={directory!r}, bind_local=True)"
    )
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: is_listening(port), 60)
            yield port
        finally:
            server.kill()


def ask(port, endpoint, message):
    with requests.Session() as session:
        session.trust_env = False
        return session.post(f"http://127.0.0.1:{port}/{endpoint}", json.dumps(message), timeout=20)


def panes(port, env):
    found = ask(port, "win_data", {"eid": env, "win": None}).json()
    return {pane["title"]: pane["content"] for pane in found.values()}


def embedded(text):
    return base64.b64decode(re.search(r"base64,([^\"]+)", text)[1])


PICTURE = np.arange(8 * 6 * 3, dtype=np.uint8).reshape(8, 6, 3)


def log_everything(**options):
    with MeterLogger("run", nclass=2, **options) as meters:
        for kind in ("stacked_line", "heatmap", "histogram", "image", "video", "text"):
            meters.add_meter(kind, kind)
        for step in (1, 2):
            for mode, loss in (("train", step), ("train", 3 * step), ("val", -step)):
                meters.update("loss", loss, mode)
            meters.update("stacked_line", {"<a>": step, "b": 5})
            for _ in range(step):
                meters.update("heatmap", [[1, 2], [3, 4]])
                meters.update("histogram", [0, 0.01, 20, np.nan])
            meters.update("image", PICTURE // (3 - step))
            meters.update("video", np.full((5 * step, 16, 16, 3), 200, np.uint8))
            meters.update("text", f"<b>{step}</b>")
            meters.flush(10 * step), meters.flush(10 * step, "Val")


def expect_everything(shown):
    curves = {trace["name"]: (trace["x"], trace["y"]) for trace in shown["run loss"]["data"]}
    assert curves == {"train": ([10, 20], [2, 4]), "val": ([10, 20], [-1, -2])}
    areas = shown["run train stacked_line"]["data"]
    assert [(a["name"], a["y"], a["fill"]) for a in areas] == [
        ("&lt;a&gt;", [1, 2], "tonexty"),
        ("b", [5, 5], "tonexty"),
    ]
    (cells,), (bars,) = shown["run train heatmap"]["data"], shown["run train histogram"]["data"]
    assert (cells["z"], cells["x"], cells["y"]) == ([[2, 4], [6, 8]], ["0", "1"], ["0", "1"])
    assert bars["y"] == [4, *[0] * 18, 2]
    assert (imageio.imread(embedded(shown["run train image"]["src"])) == PICTURE).all()
    assert len(imageio.imread(embedded(shown["run train video"]), extension=".mp4")) == 10
    assert shown["run train text"] == "&lt;b&gt;1&lt;/b&gt;<br>&lt;b&gt;2&lt;/b&gt;"


def test_visdom_shows_all_seven_kinds(port):
    log_everything(env="live", server="127.0.0.1", port=port)
    expect_everything(panes(port, "live"))


def test_the_log_is_written_without_a_server_and_visdom_replays_it(port, tmp_path):
    log_everything(env="later", server=None, log_to_filename=tmp_path / "log")
    source = (
        f"import visdom; client = visdom.Visdom('127.0.0.1', port={port}, "
        f"use_incoming_socket=False); client.replay_log({str(tmp_path / 'log')!r})"
    )
    subprocess.run([sys.executable, "-c", source], check=True, timeout=100, capture_output=True)
    expect_everything(panes(port, "later"))


def test_a_video_file_is_shown_as_it_was_when_it_was_given(port, tmp_path):
    (path := tmp_path / "clip.mp4").write_bytes(b"first")
    with MeterLogger(env="files", server="127.0.0.1", port=port) as meters:
        meters.add_meter("clip", "video")
        meters.update("clip", path)
        path.unlink()
        meters.flush(1)
    assert embedded(panes(port, "files")["train clip"]) == b"first"


def test_modes_can_have_panes_of_their_own_and_a_closed_pane_opens_again(port):
    with MeterLogger("", "apart", "127.0.0.1", port, plotstylecombined=False) as meters:
        for step in (1, 2):
            for mode in ("train", "test"):
                meters.update("x", step, mode)
                meters.flush(step, mode)
            if step == 1:
                eventually(
                    lambda: (
                        ask(port, "win_exists", {"eid": "apart", "win": "test x"}).text == "true"
                    )
                )
                ask(port, "close", {"eid": "apart", "win": "test x"})
    assert {title: pane["data"][0]["y"] for title, pane in panes(port, "apart").items()} == {
        "train x": [1, 2],
        "test x": [1, 2],
    }


def events(directory):
    return EventAccumulator(str(directory), {"histograms": 0, "images": 0}).Reload()


def test_tensorboard_reads_all_seven_kinds(tmp_path):
    log_everything(server=None, tensorboard=tmp_path)
    read = events(tmp_path)
    assert [(e.step, e.value) for e in events(tmp_path / "val").Scalars("run loss")] == [
        (10, -1),
        (20, -2),
    ]
    assert [e.value for e in read.Scalars("run train stacked_line/<a>")] == [1, 2]
    assert read.Histograms("run train histogram")[-1].histogram_value.bucket == [4, *[0] * 18, 2]
    picture, cells, film = (
        Image.open(io.BytesIO(read.Images(f"run train {name}")[-1].encoded_image_string))
        for name in ("image", "heatmap", "video")
    )
    assert (np.array(picture) == PICTURE).all() and film.format == "GIF"
    assert cells.getpixel((0, 0))[1] < cells.getpixel((255, 0))[1] < cells.getpixel((0, 255))[1]
    assert read.Tensors("run train text")[-1].tensor_proto.string_val == [b"    <b>2</b>"]


@pytest.mark.parametrize("is_down", [True, False])
def test_a_server_that_is_down_or_stuck_costs_one_warning_and_no_wait(
    is_down, caplog, monkeypatch, tmp_path
):
    monkeypatch.setattr(sink, "_MAX_POSTS", 300)
    monkeypatch.setattr(sink, "_CLOSE_SECONDS", 2)
    over = threading.Event()
    with TcpServer(lambda connection: over.wait(60)) as stuck:
        with MeterLogger(
            server="127.0.0.1",
            port=free_port() if is_down else stuck.port,
            log_to_filename=tmp_path / "log",
        ) as meters:
            for step in range(200):
                meters.update("x", step)
                assert meters.flush(step) == {"x": step}
        over.set()
    assert caplog.text.count("training goes on") == 1
    assert len((tmp_path / "log").read_text().splitlines()) == 200


@pytest.mark.parametrize(
    ("kind", "value", "words"),
    [
        ("line", "x", "line meter 'm'"),
        ("heatmap", [[1]], r"\(21, 21\), by nclass"),
        ("stacked_line", 1, "a dict"),
        ("video", "none.mp4", "no such file"),
        ("pie", 1, "one of"),
    ],
)
def test_a_wrong_value_is_named(kind, value, words):
    with MeterLogger(server=None) as meters, pytest.raises(BatchEnvError, match=words):
        meters.add_meter("m", kind)
        meters.update("m", value)


def test_the_monitors_post_each_finished_video(port, tmp_path):
    for kind, name in (
        (batchenv.VisdomMonitor, "training"),
        (batchenv.EvalVisdomMonitor, "testing"),
    ):
        inner = batchenv.make("native/Snake-v0", max_episode_steps=2)
        inner = (
            inner
            if name == "training"
            else batchenv.ToGymnasiumEnv(batchenv.make("native/Snake-v0", render_mode="rgb_array"))
        )
        with kind(inner, tmp_path, uid=7, server="127.0.0.1", port=port, visdom_env=name) as env:
            [env.act([0]) for _ in range(5)] if name == "training" else env.reset()
    shown = panes(port, "training")
    assert list(shown) == ["env0.7.ep000000", "env0.7.ep000001"]
    assert len(imageio.imread(embedded(shown["env0.7.ep000001"]), extension=".mp4")) == 3
    assert (
        list(panes(port, "testing")) == ["env0.7.ep000000"]
        and len(list(tmp_path.glob("*.mp4"))) == 1
    )


def test_run_shows_returns_lengths_speed_and_videos(port, tmp_path, capsys):
    command = ["run", "CartPole-v1", "--steps=90", "--json", "--monitor", str(tmp_path / "monitor")]
    assert (
        main(
            [
                *command,
                "--visdom",
                f"http://127.0.0.1:{port}",
                "--tensorboard",
                str(tmp_path / "board"),
            ]
        )
        == 0
    )
    result, shown = json.loads(capsys.readouterr().out), panes(port, "main")
    assert (
        np.mean(batchenv.load_results(tmp_path / "monitor")["episode_rewards"])
        == result["mean_return"]
    )
    assert {"return", "length", "steps a second"} < set(shown) and any(
        "<video" in pane for pane in shown.values()
    )
    read = events(tmp_path / "board")
    assert [e.value for e in read.Scalars("return")] == pytest.approx(
        shown["return"]["data"][0]["y"]
    ) and read.Tags()["images"]
    assert main(command) == 2 and "--resume or --force" in capsys.readouterr().err
