"""A game that an independent client plays through the proxies, and its export."""

import random
import shutil
import socket
import struct

import imageio.v3 as imageio
import numpy as np
import pytest

import batchenv
from batchenv import RecordingError, VNCEnv
from batchenv.cli import main
from batchenv.recorders.demonstrations import export_demos
from batchenv.remote import Synchronous, read_fbs, read_rewards
from batchenv.remote.address import Address
from batchenv.remote.demo.playback import Demo
from batchenv.remote.demo.recorder import DemoRecorder
from batchenv.remote.rfb import wire
from batchenv.remote.rfb.client import RfbClient, Updated
from batchenv.remote.rfb.pixels import PixelFormat
from tests.remote.conftest import idle, step_until
from tests.remote.servers import XServer
from tests.remote.test_faults import mutate
from tests.remote.test_real_servers import PAINT
from tests.remote.test_serving import served, vncdo
from tests.scripts import ROOT, eventually

ANYWHERE = Address("127.0.0.1", 0, 0)
FIXTURE = ROOT / "tests" / "fixtures" / "demo-v1"


def record_game(directory, id, lefts, **options):
    """vncdotool takes a step for each of ``lefts``, and looks at the screen after it."""
    lines, commands = [], ["capture", directory / "shot.png", "pause", 0.2]
    for left in lefts:
        commands += [*["keydown", "left"] * left, "key", "c", *["keyup", "left"] * left]
        commands += ["pause", 0.05, "capture", directory / "shot.png", "pause", 0.1]
    with (
        served(id, synchronous=True, **options) as remote,
        DemoRecorder(
            remote.address, "openai", directory / "demos", ANYWHERE, say=lines.append
        ) as recorder,
    ):
        # An agent through the proxy, too: it sets the seed, and hears each reward again.
        with Synchronous(VNCEnv(f"vnc://127.0.0.1+{recorder.address.rewarder_port}", seed=0)):
            recorder.poll()
            assert vncdo(recorder.address, "capture", directory / "shot.png", password="guess")
            assert vncdo(recorder.address, *commands) == 0
        eventually(lambda: recorder.poll() or sum("score" in line for line in lines) > 1)
    return lines


def distinct(frames):
    return [
        frame for i, frame in enumerate(frames) if not i or not np.array_equal(frame, frames[i - 1])
    ]


def test_the_export_has_the_keys_frames_and_score_of_the_game(tmp_path, capsys, monkeypatch):
    lefts = [1, 1, 0, 1, 1, 1]
    lines = record_game(tmp_path, "CartPole-v1", lefts, max_episode_steps=5)
    local = batchenv.make("CartPole-v1", 1, 0, 0, "rgb_array")
    frames = [local.get_info()[0]["rgb"]]
    for left in lefts[:4]:
        local.act([1 - left])
        frames.append(local.get_info()[0]["rgb"])
    (session,) = (tmp_path / "demos").iterdir()
    assert (
        lines[-1] == "episode 2: score 5" and (session / "env_id.txt").read_text() == "CartPole-v1"
    )

    target, films = tmp_path / "episodes", tmp_path / "films"
    options = ["--fps", "50", "--size", "600x400"]
    assert main(["demo", "export", str(tmp_path / "demos"), str(target), *options]) == 0
    assert "holds 1 episode, and 1 unfinished; keys: c left" in capsys.readouterr().out
    episode, rest = batchenv.load_trajectories(target, unfinished=True)
    assert (sum(episode["reward"]), episode["truncated"], sum(rest["reward"])) == (5, True, 1)
    np.testing.assert_array_equal(distinct(list(episode["ob"])), distinct(frames))
    presses = [
        event[1]
        for info in [*episode["info"], episode["last_info"]]
        for event in info.get("events", ())
        if event[2]
    ]
    assert presses == [code for left in lefts[:5] for code in [0xFF51] * left + [99]]
    assert episode["act"]["keys"][:, 0].sum() >= 5 and episode["act"]["keys"][:, 1].sum() >= 4

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    assert (
        main(["inspect", str(target)])
        == main(["export", str(target), "--minari", "pole/played-v0"])
        == 0
    )
    assert main(["replay", str(target), "--video", str(films)]) == 0
    assert len(imageio.imread(min(films.glob("*.mp4")))) >= len(episode["reward"])


@pytest.mark.parametrize(
    ("encoding", "pixel_format"),
    [
        (wire.ZRLE, PixelFormat(shifts=(16, 8, 0))),
        (wire.TIGHT, PixelFormat(16, 16, False, (31, 63, 31), (11, 5, 0))),
        (wire.ZRLE, PixelFormat(8, 8, False, (7, 7, 3), (0, 3, 6))),
    ],
)
def test_a_real_server_is_played_back_in_the_pixel_format_of_the_viewer(
    encoding, pixel_format, tmp_path, monkeypatch
):
    monkeypatch.setattr("batchenv.remote.rfb.client.PixelFormat", lambda: pixel_format)
    with XServer() as server:
        server.terminal(PAINT, "45x16+3+5")
        eventually(lambda: len(np.unique(server.screenshot().reshape(-1, 3), axis=0)) > 300)
        upstream, tolerance = (
            Address("127.0.0.1", server.port, None),
            255 // min(pixel_format.maxima) - 1,
        )
        with DemoRecorder(upstream, "openai", tmp_path / "demos", ANYWHERE) as recorder:
            options = (
                {"encoding": "tight", "fine_quality_level": 10}
                if encoding == wire.TIGHT
                else {"encoding": "zrle"}
            )
            with VNCEnv(str(recorder.address), pointer=True, vnc_kwargs=options) as env:
                step_until(
                    env,
                    lambda _: (
                        np.abs(env.observe()[1].astype(int) - server.screenshot()).max()
                        <= tolerance
                    ),
                    pointer=[[319, 239]],
                )
                idle(env, pointer=[[319, 238]], buttons=[[1, 0, 0]])
                screen = env.observe()[1][0]
    assert export_demos(tmp_path / "demos", tmp_path / "out", 1000) == ([], [])
    (episode,) = batchenv.load_trajectories(tmp_path / "out", unfinished=True)
    assert any(np.array_equal(frame, screen) for frame in [*episode["ob"], episode["last_ob"]])
    assert episode["act"]["pointer"][episode["act"]["buttons"][:, 0] == 1][0].tolist() == [319, 238]


def test_a_recording_cut_at_any_byte_loads_up_to_the_cut(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "demo")
    for name, read in (
        ("server.fbs", read_fbs),
        ("client.fbs", read_fbs),
        ("rewards.demo", read_rewards),
    ):
        path, data = tmp_path / "demo" / name, (FIXTURE / name).read_bytes()
        whole, count = list(read(FIXTURE / name)), 0
        for length in range(len(data) + 1):
            path.write_bytes(data[:length])
            found = list(read(path))
            assert found == whole[: len(found)] and len(found) >= count
            count = len(found)
            if length % 23 == 0:
                assert len(Demo(path.parent).episodes) <= 2
        assert count == len(whole) > 3


@pytest.mark.parametrize("says_so", [True, False])
def test_version_1_exports_also_as_universe_wrote_it(says_so, tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "demo")
    if not says_so:
        path = tmp_path / "demo" / "client.fbs"
        path.write_bytes(path.read_bytes().replace(b', "authenticated": true', b""))
    assert export_demos(tmp_path / "demo", tmp_path / "out", 30) == ([99, 0xFF51], [])
    (episode,) = batchenv.load_trajectories(tmp_path / "out")
    assert [frame[0, 0, 0] for frame in distinct(list(episode["ob"]))] == [0, 1, 2]


def test_fuzzed_recordings_are_refused_or_read(tmp_path):
    rng, refused = random.Random(0), 0
    for _ in range(400):
        shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
        path = tmp_path / rng.choice(["server.fbs", "client.fbs", "rewards.demo"])
        path.write_bytes(mutate(rng, path.read_bytes()))
        try:
            Demo(tmp_path).look(1e18, np.zeros((8, 8, 3), np.uint8))
        except RecordingError as error:
            assert str(tmp_path) in str(error)
            refused += 1
    assert 50 < refused < 390


def test_the_proxy_drops_the_clipboard_and_a_bot_needs_no_viewer(tmp_path):
    with (
        served("CartPole-v1") as remote,
        DemoRecorder(remote.address, "openai", tmp_path, ANYWHERE, is_bot=True) as recorder,
        socket.create_connection(("127.0.0.1", recorder.address.vnc_port), 20) as peer,
    ):
        client, updates = RfbClient("openai", [5, wire.CONTINUOUS, wire.RAW]), 0
        while updates < 3:
            for event in client.feed(peer.recv(1 << 16)):
                updates += isinstance(event, Updated)
                clipboard = b"\6\0\0\0\0\0\0\7private" * isinstance(event, Updated)
                peer.sendall(event if isinstance(event, bytes) else clipboard)
    bot, person = sorted(tmp_path.iterdir())
    sent = b"".join(data for _, data in read_fbs(person / "client.fbs"))
    assert b"private" not in sent and struct.pack(">BxH2i", 2, 2, wire.RAW, wire.CURSOR) in sent
    assert Demo(bot).size == Demo(person).size is not None
