"""Against TigerVNC's Xvnc and x11vnc."""

import json
import re
import signal
import socket
import subprocess
import sys
import time

import imageio.v3 as imageio
import numpy as np
import pytest

import batchenv
from batchenv import RemoteError, VNCEnv
from batchenv.cli import main
from batchenv.remote import ClickGrid, KeyEvent, KeyTable
from batchenv.remote.rfb import client, wire
from batchenv.remote.rfb.client import RfbClient, Updated
from batchenv.remote.rfb.decoders import Canvas
from batchenv.testing import check_conformance
from batchenv.wrappers import Unvectorize
from tests.desktop import Desktop
from tests.remote.conftest import idle, step_until
from tests.remote.servers import PASSWORD, XServer, free_port
from tests.scripts import eventually

# Text in 2, 16 and 256 colours, and smooth true colour, so that every kind of tile turns up.
PAINT = r"""for i in $(seq 0 239); do printf '\033[48;5;%dm\033[38;5;%dm%x' $i $((i*7%256)) $i; done
for i in $(seq 0 119); do printf '\033[48;2;%d;%d;99m ' $((2*i)) $((250-i)); done
printf '\033[0m plain text'; sleep 600"""
SERVERS = {"Xvnc": {}, "x11vnc": {"x11vnc": ["-nocursor"]}}


@pytest.fixture(scope="module", params=SERVERS)
def server(request):
    with XServer((333, 251), PASSWORD, **SERVERS[request.param]) as server:
        yield server


def shows_the_screen(env, server):
    step_until(env, lambda _: np.array_equal(env.observe()[1][0], server.screenshot()))


@pytest.mark.sweep(keep=8)
@pytest.mark.parametrize("encoding", ["raw", "zlib", "zrle", "tight"])
@pytest.mark.parametrize("continuous", [True, False])
def test_every_lossless_encoding_gives_the_screenshot(server, encoding, continuous, monkeypatch):
    used, draw = set(), Canvas.draw
    monkeypatch.setattr(Canvas, "draw", lambda self, r, e: used.add(e) or draw(self, r, e))
    # With a pointer, since Xvnc draws the cursor for any viewer that has not put it where it is.
    with VNCEnv(
        server.url, pointer=True, vnc_kwargs={"encoding": encoding, "continuous": continuous}
    ) as env:
        shows_the_screen(env, server)
        process, window = server.terminal(PAINT, "45x16+3+5")
        eventually(lambda: len(np.unique(server.screenshot().reshape(-1, 3), axis=0)) > 300)
        shows_the_screen(env, server)
        server.do("xdotool", "windowmove", "--sync", window, 21, 17)
        shows_the_screen(env, server)
        process.terminate()
    is_tiger = server.server.args[0] == "Xvnc"  # which has no Zlib, and alone sees a move as one
    assert getattr(wire, encoding.upper()) in used or (is_tiger and encoding == "zlib")
    assert wire.COPY_RECT in used or not is_tiger


def test_jpeg_is_near_the_screenshot(server):
    process, _ = server.terminal(PAINT, "45x16+3+5")
    eventually(lambda: len(np.unique(server.screenshot().reshape(-1, 3), axis=0)) > 300)
    with VNCEnv(
        server.url, pointer=True, vnc_kwargs={"fine_quality_level": 95, "subsample_level": 0}
    ) as env:
        step_until(
            env,
            lambda _: 0 < np.abs(env.observe()[1][0] - server.screenshot().astype(int)).mean() < 6,
        )
    process.terminate()


@pytest.mark.parametrize("version", [3, 7, 8])
@pytest.mark.parametrize("password", [PASSWORD, None])
def test_each_version_logs_in(version, password):
    with (
        XServer(password=password) as server,
        socket.create_connection(("127.0.0.1", server.port), 20) as peer,
    ):
        client, events = RfbClient(PASSWORD, [wire.RAW], version), []
        while not any(isinstance(event, Updated) for event in events):
            for event in client.feed(peer.recv(1 << 16) or pytest.fail("it hung up")):
                events.append(event)
                peer.sendall(event if isinstance(event, bytes) else b"")
    assert events[0] == b"RFB 003.00%d\n" % version and client.canvas.frame.shape == (240, 320, 3)


def test_keys_reach_a_terminal(server, tmp_path):
    text, typed = "Hello, <World> #1!", tmp_path / "typed"
    process, _ = server.terminal(f"cat > {typed}", "60x20+0+0")
    with VNCEnv(server.url, keys=["a", "enter"], pointer=True) as env:
        over = {"pointer": [[50, 50]]}
        idle(env, **over)
        env.callmethod("type_text", [text + "wrong\b\b\b\b\b\n"])
        env.callmethod(
            "send_events",
            [[("KeyEvent", "x"), ("KeyEvent", "x", False), *KeyEvent.build("ctrl-u")]],
        )
        for keys in ([0, 0], [1, 0], [1, 0], [0, 0], [1, 0], [0, 1], [0, 0]):
            idle(env, keys=[keys], **over)
        eventually(lambda: typed.exists() and typed.read_text() == text + "\naa\n")
    process.terminate()


def watch_input(server, path):
    """Gives a function that lists the clicks and keys that a window over the desktop has had."""
    with path.open("w") as log:
        server.start("stdbuf", "-oL", "xev", "-geometry", "333x251+0+0", "-bw", "0", stdout=log)
    server.do("xdotool", "search", "--sync", "--onlyvisible", "--name", "Event Tester")
    pattern = r"ButtonPress.*?root:\((\d+,\d+)\).*?button (\d)|KeyPress.*?keysym 0x\w+, (\w+)\)"
    return lambda: [
        " ".join(filter(None, found)) for found in re.findall(pattern, path.read_text(), re.S)
    ]


def test_clicks_land_on_their_pixels_and_tables_hold_their_keys(server, tmp_path):
    seen = watch_input(server, tmp_path / "log")
    with VNCEnv(server.url, pointer=True) as env:
        for at, buttons in [([332, 250], [1, 0, 0]), ([7, 0], [0, 0, 0]), ([7, 0], [0, 0, 1])]:
            idle(env, pointer=[at], buttons=[buttons])
        idle(env, pointer=[[7, 0]])
        ClickGrid(env, 3, 2, (10, 20, 60, 40)).act([5])
        table = KeyTable(env, [[], "left z", ["left"]])
        for action in (1, 2, 0):
            table.act([action])
        eventually(lambda: seen() == ["332,250 1", "7,0 3", "60,50 1", "Left", "z"])
    server.processes[-1].terminate()


def test_a_wrong_password_is_named_but_not_shown(server):
    with pytest.raises(
        RemoteError, match=f"row 0: vnc://127.0.0.1:{server.port}.*password"
    ) as caught:
        batchenv.make(f"vnc://127.0.0.1:{server.port}?password=hunter22")
    assert "hunter22" not in str(caught.value)


def test_it_conforms_as_far_as_a_real_time_env_can(server, no_leaks):
    check_conformance(
        lambda: batchenv.make(server.url, keys=["shift"]), steps=10, deterministic=False
    )


def test_a_resized_desktop_is_cut_or_padded(caplog):
    with XServer((800, 500)) as server, VNCEnv(server.url) as env:
        server.do("xsetroot", "-solid", "#102030")
        server.do("xrandr", "-s", "640x480")
        expected = np.pad(server.screenshot(), [(0, 20), (0, 160), (0, 0)])
        step_until(env, lambda _: np.array_equal(env.observe()[1][0], expected))
        assert idle(env)["vnc.desktop_size"] == (640, 480) and "is now 640x480" in caplog.text
        server.do("xrandr", "-s", "1024x768")
        step_until(env, lambda _: (env.observe()[1] == [16, 32, 48]).all())


def test_a_lost_remote_ends_its_episode_and_comes_back_while_the_other_goes_on():
    port = free_port()
    with XServer() as steady, XServer(port=port) as frail:
        steady.do("xsetroot", "-solid", "white")
        env = VNCEnv(f"{frail.url},{steady.url}", replace_on_crash=True)
        idle(env)
        frail.server.terminate()
        step_until(env, lambda _: env.observe()[2].any())
        assert env.ending().truncated.tolist() == [True, False]
        assert f"{frail.url}: its VNC server closed" in env.get_info()[0]["error"]
        assert idle(env)["env_status.disconnected"] and env.observe()[1][1].all()
        with XServer(port=port) as again, env:
            again.do("xsetroot", "-solid", "white")
            step_until(env, lambda _: env.observe()[2].any() or env.observe()[1].all())
            assert not env.observe()[2].any() and "error" not in env.get_info()[0]


def test_a_still_desktop_stays_connected_and_a_stopped_server_is_noticed():
    with XServer() as server, VNCEnv(server.url, timeout=1) as env:
        time.sleep(2)
        assert "mask.masked.observation" not in idle(env)
        server.server.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(RemoteError, match="silent for 1 s.*replace_on_crash"):
                step_until(env, lambda _: False)
        finally:
            server.server.send_signal(signal.SIGCONT)


def test_run_records_films_and_profiles_without_keeping_the_password(tmp_path, capsys):
    with XServer(password=PASSWORD) as server:
        server.do("xsetroot", "-solid", "#f01010")
        options = ["--record", tmp_path / "episodes", "--video", tmp_path / "films", "--profile"]
        assert main(["run", server.url, "--steps", "20", "--json", *map(str, options)]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["id"] == f"vnc://127.0.0.1:{server.port}" and result["steps_per_second"] <= 60.1
    assert "the video recorder" in result["profile"]["seconds_per_step"]
    (episode,) = batchenv.load_trajectories(tmp_path / "episodes", unfinished=True)
    assert (episode["ob"][-1] == [240, 16, 16]).all() and episode["act"]["keys"].shape[1] == 6
    assert imageio.imread(next((tmp_path / "films").glob("*.mp4")))[-1, 99, 99, 0] > 220
    assert not any(b"s3cret" in path.read_bytes() for path in tmp_path.rglob("*.*"))


def test_play_passes_on_the_keyboard_and_the_mouse(tmp_path, monkeypatch):
    desktop = Desktop()
    monkeypatch.setenv("DISPLAY", desktop.display)
    with XServer((256, 128)) as server:
        seen = watch_input(server, tmp_path / "log")
        player = subprocess.Popen([sys.executable, "-m", "batchenv", "play", server.url])
        try:
            desktop.focus()
            eventually(lambda: desktop.grab()[400, 700].min() == 255)
            # The picture is three times its size, and starts 192 pixels down.
            desktop.do(
                "mousemove", "--window", desktop.window, 3 * 200, 192 + 3 * 31 + 2, "click", 1
            )
            desktop.do(
                "click",
                4,
                "sleep",
                0.3,
                "key",
                "--delay",
                20,
                "p",
                "p",
                "sleep",
                0.3,
                "key",
                "--delay",
                200,
                "shift+1",
            )
            eventually(lambda: seen() == ["200,31 1", "200,31 4", "p", "p", "Shift_L", "exclam"])
            desktop.do("key", "Escape")
            assert player.wait(30) == 0
        finally:
            player.kill()
            player.wait()
            desktop.stop()


def test_tight_without_zlib_gives_the_screenshot(server):
    process, _ = server.terminal(PAINT, "45x16+3+5")
    eventually(lambda: len(np.unique(server.screenshot().reshape(-1, 3), axis=0)) > 300)
    options = {"encoding": "tight", "compress_level": 0}
    with VNCEnv(server.url, pointer=True, vnc_kwargs=options) as env:
        shows_the_screen(env, server)
    process.terminate()


@pytest.mark.parametrize("name", ["QEMU (vm)", "other"])
def test_unvectorize_takes_events_and_qemu_gets_shift(name, monkeypatch):
    sent = []
    with XServer((64, 48), PASSWORD) as server, Unvectorize(VNCEnv(server.url)) as one:
        connection = one.env._rows[0].connection
        monkeypatch.setattr(connection, "send", sent.extend)
        connection._vnc.desktop = connection._vnc.desktop._replace(name=name)
        assert one.observation_space.contains(one.step([KeyEvent("a")])[0])
        one.env.callmethod("type_text", [":"])
        one.step([])
        shift = name != "other"
        expected = [KeyEvent("a"), *KeyEvent.build("shift-:" if shift else ":")]
        assert sent == expected


def test_a_viewer_that_asks_for_a_colour_map_gets_one():
    with VNCEnv(1, "native/Snake-v0") as env:
        address = env.addresses[0]
        parser = wire.Parser(mapped_viewer(env.password))
        with socket.create_connection((address.host, address.vnc_port), timeout=20) as link:
            frame = None
            while frame is None:
                for event in parser.feed(link.recv(1 << 16)):
                    if isinstance(event, bytes):
                        link.sendall(event)
                    else:
                        frame = event[0]
        step_until(env, lambda _: env.observe()[1].any())
        screen = env.observe()[1][0]
        ours = np.unique(screen.reshape(-1, 3), axis=0).astype(int)
        # The last two lines hold the time, which differs between the two frames.
        theirs = np.unique(frame[: -2 * screen.shape[1]], axis=0)
        assert len(theirs) > 1 and abs(theirs[:, None] - ours).max(2).min(1).max() <= 43


def mapped_viewer(password):
    yield from client.log_in(password, 8)
    yield b"\1"
    desktop = yield from client.read_desktop()
    yield bytes(4) + bytes([8, 8]) + bytes(14)
    yield wire.pack("B?4H", 3, False, 0, 0, desktop.width, desktop.height)
    assert (yield from wire.unpack("BxHH")) == (1, 0, 256)
    colours = np.frombuffer((yield 1536), ">u2").reshape(256, 3) >> 8
    *_, width, height, _ = yield from wire.unpack("BxH4Hi")
    yield [colours[np.frombuffer((yield width * height), np.uint8)].astype(int)]
    yield 1
