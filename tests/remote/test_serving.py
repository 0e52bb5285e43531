"""Ordinary envs behind our own VNC server and rewarder."""

import base64
import contextlib
import json
import os
import random
import signal
import socket
import struct
import subprocess
import sys
import threading

import gymnasium
import numpy as np
import psutil
import pytest
from PIL import Image
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import batchenv
from batchenv import BatchEnvError, RemoteError, VNCEnv
from batchenv.cli import main
from batchenv.envs import games
from batchenv.interactive.defaults import default_keys
from batchenv.remote import BlockingReset, Synchronous
from batchenv.remote.rfb import wire
from batchenv.remote.rfb.client import RfbClient, Updated, read_message
from batchenv.remote.rfb.decoders import Canvas
from batchenv.remote.rfb.encoders import UpdateEncoder, changes
from batchenv.remote.rfb.pixels import PixelFormat
from batchenv.remote.rfb.server import RfbServer, read_messages
from batchenv.remote.rfb.wire import Rect
from batchenv.service.vnc import serve_env
from batchenv.wrappers import Throttle
from tests import scripts
from tests.desktop import Desktop
from tests.needs import need
from tests.remote.conftest import idle, step_until
from tests.remote.test_faults import mutate
from tests.scripts import eventually

gymnasium.register("ServedCounter-v0", "tests.gym_envs:Counter", kwargs={"lengths": (10**9,)})


@contextlib.contextmanager
def served(id, **options):
    with serve_env(id, **options) as remote:
        (thread := threading.Thread(target=remote.run)).start()
        try:
            yield remote
        finally:
            remote.stop()
            thread.join()


def vncdo(address, *commands, password="openai"):
    place = f"127.0.0.1::{address.vnc_port}"
    command = [sys.executable, "-m", "vncdotool.command", "-s", place, "-p", password, "-t", "60"]
    return subprocess.run(
        [*command, *map(str, commands)], capture_output=True, timeout=90
    ).returncode


class Agent:
    """A rewarder's client, written from the protocol alone."""

    def __init__(self, remote, password="openai", observer=False):
        token = base64.b64encode(f"{password}:".encode()).decode()
        headers = {"authorization": f"Basic {token}", "openai-observer": str(observer).lower()}
        url = f"ws://127.0.0.1:{remote.address.rewarder_port}/"
        connecting = connect(url, additional_headers=headers, proxy=None, max_queue=None)
        self.socket = connecting.__enter__()  # the server closes it

    def send(self, method, body, **headers):
        headers = {"message_id": 5, "sent_at": 0.0, **headers}
        self.socket.send(json.dumps({"method": method, "headers": headers, "body": body}))

    def reset(self, env_id=None, episode_id="0", **body):
        self.send(
            "v0.env.reset",
            {"env_id": env_id, "seed": None, "fps": 60, **body},
            episode_id=episode_id,
        )

    def hear(self):
        message = json.loads(self.socket.recv(20))
        return message["method"].removeprefix("v0."), message["headers"], message["body"]

    def until_rejected(self):
        heard = []
        with pytest.raises(ConnectionClosed) as caught:
            while True:
                heard.append(self.hear())
        assert caught.value.rcvd.code == 1000 and heard[-1][0] == "connection.close"
        return heard


def test_a_client_cannot_hurry_the_server():
    with served("CartPole-v1", low_dimensional=True, synchronous=True, fps=10) as remote:
        agent = Agent(remote)
        agent.reset(fps=60)
        while agent.hear()[0] != "reply.env.reset":
            pass
        assert remote._controller.status.fps == 10


@pytest.mark.sweep(keep=1)
@pytest.mark.parametrize(
    ("id", "remote_id", "table"),
    [
        ("ALE/Pong-v5", "gym-core.PongSync-v3", ["", "z", "right", "left", "right z", "left z"]),
        ("CartPole-v1", "gym-core.CartPoleSync-v1", ["left", ""]),
        ("CartPole-v1", "gym-core.CartPoleLowDSync-v1", ["left", ""]),
    ],
)
def test_a_synchronous_remote_matches_the_local_env(id, remote_id, table, no_leaks):
    is_low = "LowD" in remote_id
    local = batchenv.make(id, 1, 0, 0, None if is_low else "rgb_array", max_episode_steps=20)
    inner = VNCEnv(1, remote_id, seed=0, server_kwargs={"max_episode_steps": 20})
    with local, batchenv.remote.KeyTable(Synchronous(inner), table) as env:

        def compare():
            (rew, ob, first), (expected_rew, state, expected_first) = env.observe(), local.observe()
            assert (rew, first, env.ending().truncated) == (
                expected_rew,
                expected_first,
                local.ending().truncated,
            )
            if is_low:
                np.testing.assert_allclose(env.get_info()[0]["rewarder.observation"][0], state[0])
            else:
                np.testing.assert_array_equal(ob[0, :-2], local.get_info()[0]["rgb"])

        compare()
        for stage, seed in ((50, None), (1, 1), (1, None)):
            for ac in np.random.default_rng(0).integers(len(table), size=(stage, 1)):
                env.act(ac)
                local.act(ac)
                compare()
                assert env.get_info()[0]["stats.reward.count"] == 1
            batchenv.reset(env, seed)
            batchenv.reset(local, seed)
            compare()


@pytest.mark.parametrize("id", [*(f"native/{name}" for name in games.CLASSES), "FrozenLake-v1"])
def test_each_shipped_env_is_reset_played_and_ended_in_real_time(id):
    with (
        served(id, max_episode_steps=20) as remote,
        BlockingReset(Throttle(VNCEnv(str(remote.address)))) as env,
    ):
        assert env.observe()[1][0, :-2].any()
        step_until(env, lambda _: env.observe()[2][0], keys=[[0, 0, 1, 0, 0, 0]])
        assert int(env.get_info()[0]["env_status.complete.episode_id"]) >= 2
        step_until(env, lambda info: info.get("stats.gauges.diagnostics.lag.action"))


def test_remotes_that_are_started_here_have_their_own_password_and_stop_on_close(no_leaks):
    with Synchronous(
        VNCEnv(
            2, "CartPole-v1", seed=3, server_kwargs={"synchronous": True, "low_dimensional": True}
        )
    ) as env:
        states = [info["rewarder.observation"][0] for info in env.get_info()]
        np.testing.assert_allclose(states, batchenv.make("CartPole-v1", 2, 3, 0).observe()[1])
        with pytest.raises(RemoteError, match="refused the password"):
            VNCEnv(str(env.env.addresses[1]))
    with pytest.raises(BatchEnvError, match="Did you mean CartPole"):
        VNCEnv(1, "CartPol-v1")


def test_the_messages_are_those_of_the_protocol():
    with served(
        "CartPole-v1",
        others=["Acrobot-v1"],
        low_dimensional=True,
        synchronous=True,
        max_episode_steps=1,
    ) as remote:
        agent, observer = Agent(remote), Agent(remote, observer=True)
        assert agent.hear()[::2] == (
            "env.describe",
            {"env_id": "CartPole-v1", "env_state": "running", "fps": 60},
        )
        agent.send("v0.made.up", {})
        agent.reset("os:Nope-v0")
        method, headers, body = agent.hear()
        assert (method, headers["parent_message_id"]) == (
            "reply.error",
            5,
        ) and "no env 'os:Nope-v0'" in body["message"]
        agent.reset("Acrobot-v1", "7", fps=30)
        agent.hear(), agent.hear(), agent.hear()
        method, headers, _ = agent.hear()
        assert (method, headers["episode_id"], headers["message_id"]) == ("reply.env.reset", "8", 5)
        assert remote._controller.status == ("Acrobot-v1", "running", 8, 30)
        tap = {"env_id": None, "action": [["KeyEvent", 99, True], ["KeyEvent", 99, False]]}
        observer.send("v0.agent.action", tap)
        agent.send("v0.agent.action", tap)
        observer.reset()
        heard = [observer.hear() for _ in range(9)]
        told = [
            (m, h["episode_id"], b.get("env_state", b.get("done")))
            for m, h, b in heard
            if m[:3] == "env"
        ]
        assert told[4:] == [
            ("env.reward", "8", True),
            ("env.describe", "9", "resetting"),
            ("env.observation", "9", None),
            ("env.describe", "9", "running"),
        ]
        assert remote._controller.status.episode_id == 9


def test_a_rejected_client_gets_and_changes_nothing():
    with (
        served("ServedCounter-v0", synchronous=True) as remote,
        Synchronous(VNCEnv(str(remote.address))) as env,
    ):
        before = remote._controller.status
        stranger = Agent(remote, "guess")
        with contextlib.suppress(ConnectionClosed):
            stranger.reset()
        assert len(stranger.until_rejected()) == 1
        rival = Agent(remote)
        rival.reset()
        assert "another agent" in rival.until_rejected()[-1][2]["message"]
        broken = Agent(remote, observer=True)
        broken.send("v0.agent.action", {"action": [["KeyEvent"]]})
        assert "not an event" in broken.until_rejected()[-1][2]["message"]
        with socket.create_connection(("127.0.0.1", remote.address.vnc_port), 20) as peer:
            tap = b"".join(struct.pack(">B?2xI", 4, down, 99) for down in (True, False))
            peer.sendall(b"RFB 003.008\n\2" + bytes(16) + b"\1" + tap)
            with contextlib.suppress(ConnectionResetError):
                assert len(peer.makefile("rb").read()) <= 52
        socket.create_connection(("127.0.0.1", remote.address.rewarder_port)).close()
        assert idle(env)["t"] == 1 and remote._controller.status == before


def test_a_stuck_viewer_holds_up_nobody_and_nothing_piles_up_for_it():
    with (
        served("CartPole-v1", synchronous=True) as remote,
        socket.create_connection(("127.0.0.1", remote.address.vnc_port), 20) as stuck,
        Synchronous(VNCEnv(str(remote.address))) as env,
    ):
        client, is_in = RfbClient("openai", [wire.RAW]), False
        while not is_in:
            for event in client.feed(stuck.recv(1 << 16)):
                stuck.sendall(event if isinstance(event, bytes) else b"")
                is_in |= isinstance(event, Updated)
        for _ in range(60):
            stuck.sendall(struct.pack(">B?4H", 3, False, 0, 0, 9999, 9999) * 50)
            idle(env)
        unsent = [
            viewer.transport.get_write_buffer_size() for viewer in remote._program._display._viewers
        ]
        assert 0 < max(unsent) <= 600 * 402 * 4 + 99


def test_vncdotool_watches_and_plays(tmp_path):
    with (
        served("ALE/Pong-v5", synchronous=True) as remote,
        Synchronous(VNCEnv(str(remote.address), seed=0)),
    ):
        local = batchenv.make("ALE/Pong-v5", 1, 0, 0)
        for _ in range(20):
            local.act([3])
        taps = ["keydown", "left", *["key", "c"] * 20, "pause", 1]
        assert vncdo(remote.address, *taps, "capture", tmp_path / "shot.png") == 0
        assert (np.array(Image.open(tmp_path / "shot.png"))[:210] == local.observe()[1][0]).all()


def test_the_viewer_of_tigervnc_watches_and_plays(tmp_path):
    desktop = Desktop()
    variables = {
        **os.environ,
        "DISPLAY": desktop.display,
        "VNC_PASSWORD": "openai",
        "HOME": str(tmp_path),
    }
    with (
        served("native/Breakout-v0", synchronous=True) as remote,
        Synchronous(VNCEnv(str(remote.address), seed=0)),
    ):
        local = batchenv.make("native/Breakout-v0", 1, 0, render_mode="rgb_array")
        viewer = subprocess.Popen(
            ["xtigervncviewer", f"127.0.0.1::{remote.address.vnc_port}"],
            env=variables,
            stderr=subprocess.DEVNULL,
        )
        try:
            desktop.focus("Breakout")

            def shows_the_game():
                shot, frame = desktop.grab(), local.get_info()[0]["rgb"]
                top, left = (
                    (shot.shape[0] - len(frame) - 2) // 2,
                    (shot.shape[1] - frame.shape[1]) // 2,
                )
                return np.array_equal(
                    shot[top : top + len(frame), left : left + frame.shape[1]], frame
                )

            eventually(shows_the_game)
            desktop.do("keydown", "Left", "key", "c", "c", "c", "keyup", "Left")
            for _ in range(3):
                local.act(default_keys(local)(["LEFT"]))
            eventually(shows_the_game)
        finally:
            viewer.kill()
            viewer.wait()
            desktop.stop()


FORMATS = [
    PixelFormat(),
    PixelFormat(shifts=(16, 8, 0)),
    PixelFormat(32, 32, True, shifts=(24, 16, 8)),
    PixelFormat(16, 16, True, (31, 63, 31), (11, 5, 0)),
    PixelFormat(8, 6, False, (3, 3, 3), (4, 2, 0)),
]


@pytest.mark.parametrize("pixel_format", FORMATS)
@pytest.mark.parametrize("encoding", [wire.RAW, wire.ZLIB, wire.TIGHT])
def test_changes_arrive_in_any_pixel_format(pixel_format, encoding):
    rng, encoder, canvas = np.random.default_rng(0), UpdateEncoder(), Canvas(2100, 40, pixel_format)
    encoder.format, old = pixel_format, canvas.frame.copy()
    encoder.choose([5, encoding])

    def messages():
        while True:
            yield from read_message((yield 1)[0], canvas)

    parser = wire.Parser(messages())
    for lines, columns in [np.s_[:, :], np.s_[::39, 7:9], np.s_[3:4, 2099:], np.s_[:0, :]]:
        new = old.copy()
        new[lines, columns] = rng.integers(256, size=new[lines, columns].shape)
        list(parser.feed(encoder.update(new, changes(old, new, Rect(0, 0, 2100, 40)))))
        assert (
            np.abs(canvas.frame - new.astype(int)).max()
            <= 255 / min(pixel_format.maxima) / 2 + 0.49
        )
        old = new
    assert (
        PixelFormat(16, 16, True, (31, 63, 31), (11, 5, 0))
        .from_rgb(np.uint8([255, 0, 8]))
        .tobytes()
        == b"\xf8\x01"
    )


def test_fuzzed_viewers_are_refused_or_taken():
    valid = [
        bytes(4) + bytes(FORMATS[3]),
        struct.pack(">BxH2i", 2, 2, 7, -239),
        struct.pack(">B?4H", 3, True, 0, 0, 9, 9),
        struct.pack(">B?2xI", 4, True, 97) + struct.pack(">BBHH", 5, 1, 2, 3),
        b"\6\0\0\0\0\0\0\2hi\xf8\0\0\0\0\0\0\0\1x\x96" + bytes(9),
    ]
    assert len(list(wire.Parser(read_messages()).feed(b"".join(valid)))) == 5
    rng, refused, frame = random.Random(0), 0, np.zeros((2, 2, 3), np.uint8)
    for count in range(5000):
        is_stranger = count % 5 == 0
        parser = RfbServer("pw") if is_stranger else wire.Parser(read_messages())
        data = (b"RFB 003.008\n\2" + bytes(17)) * is_stranger + b"".join(rng.sample(valid, 3))
        try:
            for event in parser.feed(mutate(rng, data)):
                assert not is_stranger or isinstance(event, bytes)
                if isinstance(event, PixelFormat):
                    assert event.from_rgb(frame).shape == (2, 2, event.size)
        except RemoteError:
            refused += 1
    assert 1000 < refused < 4900


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["serve-vnc", "CartPole-v1", "-r", "vnc://0.0.0.0:0"], "password other than the default"),
        (["desktop", "-r", "vnc://0.0.0.0:0", "--", "xterm"], "password other than the default"),
        (["demo", "record", "--host", "0.0.0.0"], "password other than the default"),
        (["serve-vnc", "CartPole-v1", "-r", "vnc://127.0.0.1:0+1"], "--rewarder-port"),
        (["serve-vnc"], "give the ID"),
        (["desktop", "--", "no-such-program"], "no program 'no-such-program'"),
        (["desktop", "--reward-lines", "won", "--", "xterm"], "needs a group"),
    ],
)
def test_mistakes_in_a_command_are_named(arguments, words, capsys):
    if "xterm" in arguments:
        need("xterm")
    assert main(arguments) == 2 and words in capsys.readouterr().err


def test_a_port_in_use_is_named():
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(RemoteError, match="cannot listen.*in use"),
    ):
        serve_env("ServedCounter-v0", rewarder_port=taken.getsockname()[1])


def test_the_command_serves_until_it_has_been_idle():
    command = [sys.executable, "-m", "batchenv", "serve-vnc", "native/CartPole-v1", "-i", "4"]
    command += ["-r", "vnc://127.0.0.1:0", "--rewarder-port", "0"]
    variables = {**os.environ, "BATCHENV_PASSWORD": "mine"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as server:
        with VNCEnv(server.stdout.readline().split()[1], password="mine", observer=True) as env:
            step_until(env, lambda _: env.observe()[0][0])
            with pytest.raises(subprocess.TimeoutExpired):
                server.wait(4.5)
        assert server.wait(30) == 0


@pytest.mark.sweep(keep=2)
@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("way", ["DesktopEnv", "command"])
def test_nothing_outlives_its_parent(way, signum, tmp_path):
    need("Xvnc", "xterm")
    program = "setsid sleep 600 & exec xterm"
    source = f"""
        import time, batchenv, batchenv.cli
        if {way!r} == "command":
            batchenv.cli.main(["desktop", "-r", "vnc://127.0.0.1:0", "--rewarder-port=0", "--",
            "sh", "-c", {program!r}])
        else:
            env = batchenv.DesktopEnv(["sh", "-c", {program!r}], size=(99, 99))
            batchenv.remote.BlockingReset(env)
            print(flush=True)
            time.sleep(600)
    """
    (temporary := tmp_path / "temporary").mkdir()
    with scripts.start(source, tmp_path, env={**os.environ, "TMPDIR": str(temporary)}) as parent:
        assert parent.stdout.readline(), parent.stderr.read()
        family = psutil.Process(parent.pid).children(recursive=True)
        assert {"Xtigervnc", "xterm", "sleep"} <= {process.name() for process in family}
        os.killpg(parent.pid, signum)
        eventually(lambda: all(map(scripts.is_gone, family)) and not list(temporary.iterdir()))
