"""The player and the viewer in a real Chromium."""

import base64
import io
import json
import signal
import subprocess
import sys
import threading
import urllib.error
import urllib.request

import numpy as np
import pytest
from PIL import Image
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import batchenv
import batchenv.cli
from batchenv.interactive import web_screen
from batchenv.interactive.opening import open_screen
from batchenv.recorders.replay import replay
from tests.browser import browser
from tests.scripts import eventually

PICTURE = np.random.default_rng(0).integers(0, 256, (15, 21, 3), np.uint8)


@pytest.fixture(autouse=True)
def no_display(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("BATCHENV_TOKEN", raising=False)


@pytest.fixture
def screen():
    screen = open_screen("<b>title", web=True)
    yield screen
    screen.close()


def canvas_of(driver):
    url = driver.execute_script("return document.querySelector('canvas').toDataURL()")
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))[..., :3]


def keyboard(driver):
    from selenium.webdriver import ActionChains

    return ActionChains(driver)


def socket_of(screen, **options):
    return connect(f"ws{screen.url[4:]}socket", proxy=None, **options)


def test_a_game_in_the_browser_is_the_one_in_the_window(tmp_path):
    from selenium.webdriver import Keys

    flags = ["play", "native/Snake-v0", "--seed", "3", "--synchronous", "--record", "r", "--web"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    twin = batchenv.make("native/Snake-v0", seed=3)
    with subprocess.Popen(
        [sys.executable, "-m", "batchenv", *flags], cwd=tmp_path, **pipes
    ) as game:
        try:
            url = next(line for line in game.stderr if line.startswith("Open ")).split()[1]
            with browser(url) as driver:
                for key, ac in [(Keys.UP, 1), (Keys.LEFT, 4), ("s", 3)]:
                    eventually(lambda: np.array_equal(canvas_of(driver), twin.observe()[1][0]))
                    keyboard(driver).send_keys(key).perform()
                    twin.act([ac])
                keyboard(driver).send_keys(*[Keys.DOWN] * 8, Keys.ESCAPE).perform()
                assert "11 steps" in game.communicate(timeout=60)[0] and game.returncode == 0
        finally:
            game.kill()
    (episode,) = batchenv.load_trajectories(tmp_path / "r")
    assert episode["act"].tolist() == [1, 4] + [3] * 9  # as in test_windows.py
    assert replay(tmp_path / "r").steps == 11


def test_text_stays_text_and_keys_come_up_with_the_focus_or_the_tab(screen):
    markup = "<img src=x onerror=alert(1)>"
    screen.show(PICTURE, f"a: {markup}\n{markup}", markup)
    with browser(screen.url) as driver:
        eventually(lambda: driver.title == "<b>title")
        assert driver.execute_script("return document.body.innerText").count(markup) == 3
        keyboard(driver).move_to_element(
            driver.find_element("tag name", "canvas")
        ).click().perform()
        eventually(lambda: screen.poll() and len(screen._pointer) >= 3)
        across, down, buttons = screen.take_pointer()[-2]
        assert (across, down, buttons) == pytest.approx((0.5, 0.5, 1), abs=0.01)
        for leave in ("dispatchEvent(new Event('blur'))", "location = 'about:blank'"):
            keyboard(driver).key_up("a").key_down("a").perform()
            eventually(lambda: screen.poll()[1] == ["A"])
            driver.execute_script(leave)
            eventually(lambda: screen.poll()[1] == [])


def test_closing_the_tab_ends_the_game_and_keeps_the_recording(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(web_screen, "_RETURN_SECONDS", 0.2)
    with batchenv.DatasetRecorderWrapper(batchenv.make("native/Pendulum-v1"), tmp_path) as env:
        game = threading.Thread(target=batchenv.Interactive(env, web=True).run, daemon=True)
        game.start()
        said = []
        eventually(lambda: said.extend(capsys.readouterr().err.split()) or said)
        with connect(f"ws{said[1][4:]}socket", proxy=None) as socket:
            socket.send(json.dumps(["press", "ArrowLeft"]))
            eventually(lambda: env.env.get_state()[0]["steps"] > 5)
        game.join(30)
        assert not game.is_alive()
    assert -2 in batchenv.Dataset(tmp_path, unfinished=True)[0]["act"]


def test_a_slow_browser_gets_the_newest_frame_and_no_queue(screen):
    with socket_of(screen) as socket:
        for number in range(200):
            screen.show(PICTURE, str(number))
            if number < 2:
                socket.recv(10)
        with pytest.raises(TimeoutError):
            socket.recv(0.3)
        socket.send('["drawn"]')
        assert b'"199"' in socket.recv(10)


def test_nonsense_ends_only_its_own_connection(screen):
    for message in ("[", '["pointer", "x", 1, 2]', '["press"]', "7", "x" * 5000):
        with socket_of(screen) as socket:
            socket.send(message)
            eventually(lambda: screen.was_watched and not screen.is_watched)
    with socket_of(screen) as socket:
        socket.send('["press", "ShiftRight"]')
        assert screen.poll(10) in (([], []), (["RIGHT_SHIFT"], ["RIGHT_SHIFT"]))
        eventually(lambda: screen.poll()[1] == ["RIGHT_SHIFT"])


def status_of(url, **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, headers=headers), timeout=10) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code


def test_it_has_the_http_servers_guards(screen, monkeypatch):
    with pytest.raises(InvalidStatus, match="403"):
        socket_of(screen, origin="http://example.invalid")
    assert status_of(screen.url, Host="example.invalid") == 403
    assert (status_of(screen.url), status_of(screen.url + "player.py")) == (200, 404)
    with pytest.raises(ValueError, match="BATCHENV_TOKEN"):
        open_screen("", web="0.0.0.0:0")
    monkeypatch.setenv("BATCHENV_TOKEN", "secret")
    guarded = open_screen("", web=True)
    assert (status_of(guarded.url), status_of(guarded.url, Authorization="Bearer secret")) == (
        401,
        200,
    )
    guarded.show(PICTURE)
    with browser(guarded.url.replace("//", "//:secret@")) as driver:
        eventually(lambda: np.array_equal(canvas_of(driver), PICTURE))
    guarded.close()


def test_a_viewer_shows_training_and_lets_it_run_when_nobody_looks():
    with batchenv.ViewerWrapper(batchenv.make("native/Snake-v0", 2), tps=0.01, web=True) as env:
        with browser(env.url) as driver:
            eventually(lambda: env._screen.is_watched)
            expected = env.observe()[1][0]
            env.act([0, 0])
            eventually(lambda: np.array_equal(canvas_of(driver), expected))
        eventually(lambda: not env._screen.is_watched)
        for _ in range(1000):
            env.act([0, 0])
        assert env._steps == 1001


def test_with_no_display_play_points_to_the_browser(capfd):
    assert batchenv.cli.main(["play", "native/Snake-v0"]) == 1
    assert "--web" in capfd.readouterr().err


def test_a_click_does_not_overtake_the_keys_before_it(screen):
    for event in [("press", "A"), ("press", "B"), ("pointer", 0.5, 0.5, 1)]:
        screen._input.add(*event)
    seen = [(screen.poll()[0], screen.take_pointer()) for _ in range(3)]
    assert seen == [(["A"], []), (["B"], []), ([], [[0.5, 0.5, 1]])]


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM])
def test_a_dropped_ssh_session_keeps_the_episode_under_way(number, tmp_path):
    command = [sys.executable, "-m", "batchenv", "play", "Taxi", "--record", "r", "--web"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    def listen():  # the tests may themselves be running under nohup
        signal.signal(number, signal.SIG_DFL)

    with subprocess.Popen(command, cwd=tmp_path, preexec_fn=listen, **pipes) as game:
        try:
            url = next(line for line in game.stderr if line.startswith("Open ")).split()[1]
            with connect(f"ws{url[4:]}socket", proxy=None) as socket:
                socket.send(json.dumps(["press", "ArrowLeft"]))
                assert "steps=1" in game.stdout.readline()
                game.send_signal(number)
                assert game.wait(60) == 130
        finally:
            game.kill()
    assert batchenv.load_trajectories(tmp_path / "r", unfinished=True)[0]["act"].tolist() == [3]
