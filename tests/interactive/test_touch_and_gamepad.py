"""The page on a phone, with a gamepad, after a reload and in two tabs, in a real Chromium."""

import contextlib
import json
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from websockets.sync.client import connect

import batchenv
from batchenv.interactive import player
from batchenv.interactive.opening import open_screen
from tests.browser import browser
from tests.interactive.test_player import Spy
from tests.scripts import eventually

# Chromium cannot be given a gamepad without one, so this takes the place of its API.
GAMEPAD = """
window.pad = { connected: true, mapping: "standard", axes: [0, 0, 0, 0], buttons: [] };
navigator.getGamepads = () => [null, pad];
"""


@pytest.fixture(scope="module")
def driver():
    with browser("about:blank") as driver:
        yield driver


def use_a_phone(driver, is_phone):
    width, height = (390, 720) if is_phone else (1100, 700)
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": is_phone}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    driver.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": is_phone})


def box_of(driver, selector):
    return driver.execute_script(
        "return document.querySelector(arguments[0])?.getBoundingClientRect().toJSON()", selector
    )


def touch(driver, *keys):
    """Put a finger on each of these keys, or lift them all."""
    boxes = [box_of(driver, f'[data-key="{key}"]') for key in keys]
    points = [{"x": b["x"] + 9, "y": b["y"] + 9, "id": i} for i, b in enumerate(boxes)]
    event = {"type": "touchStart" if keys else "touchEnd", "touchPoints": points}
    driver.execute_cdp_cmd("Input.dispatchTouchEvent", event)


def text_of(driver):
    return driver.execute_script("return document.body.innerText")


@contextlib.contextmanager
def playing(driver, env, monkeypatch, **options):
    screen = open_screen("game", web=True)
    monkeypatch.setattr(player, "open_screen", lambda *_: screen)
    game = batchenv.Interactive(env, web=True, **options)
    game._wait_for_players()
    thread = threading.Thread(target=game.run, daemon=True)
    thread.start()
    try:
        driver.get(screen.url)
        eventually(lambda: "press a key to start" in text_of(driver))
        yield game
    finally:
        game._quit()
        thread.join(30)
        env.close()


def test_a_phone_has_the_full_width_and_holds_several_keys(driver, monkeypatch, tmp_path):
    use_a_phone(driver, True)
    env = Spy(batchenv.make("ALE/Pong-v5", seed=0, workers=0))
    with playing(driver, env, monkeypatch):
        assert box_of(driver, "canvas")["width"] == 390
        assert box_of(driver, "canvas")["bottom"] <= box_of(driver, "#keys")["top"]
        assert box_of(driver, "#banner")["top"] < 700
        assert box_of(driver, "[data-key=LEFT]")["right"] < box_of(driver, "[data-key=RIGHT]")["x"]
        touch(driver, "RIGHT", "SPACE")
        eventually(lambda: env.actions[-3:] == [4] * 3)
        driver.save_screenshot(tmp_path / "phone.png")
        touch(driver)
        eventually(lambda: env.actions[-1] == 0)
        touch(driver, "P")
        touch(driver)
        eventually(lambda: "paused" in text_of(driver))


def test_sticks_give_continuous_actions_and_a_reload_waits_for_a_key(driver, monkeypatch, tmp_path):
    use_a_phone(driver, False)
    env = Spy(batchenv.make("Pendulum-v1", seed=0, render_mode="rgb_array", max_episode_steps=9999))
    with playing(driver, env, monkeypatch):
        # A stick at rest is never quite 0, and other layouts may rest at -1.
        for change in ("pad.axes[0] = -1; pad.mapping = ''", "pad.axes[0] = 0.05"):
            driver.execute_script(GAMEPAD + change)
            time.sleep(0.2)
        assert not env.actions
        driver.execute_script("pad.axes[0] = -0.56")
        eventually(lambda: env.actions and np.isclose(env.actions[-1], -1))
        driver.save_screenshot(tmp_path / "desktop.png")
        driver.refresh()
        eventually(lambda: "press a key to start" in text_of(driver))
        steps = len(env.actions)
        time.sleep(0.2)
        assert len(env.actions) == steps


def test_a_gamepad_presses_keys_and_shortcuts_stay_the_browsers(driver, monkeypatch):
    def is_swallowed(**event):
        source = "return !dispatchEvent(new KeyboardEvent('keydown', arguments[0]))"
        return driver.execute_script(source, {"cancelable": True, **event})

    use_a_phone(driver, False)
    env = Spy(batchenv.make("ALE/Pong-v5", seed=0, workers=0))
    with playing(driver, env, monkeypatch) as game:
        assert not is_swallowed(code="KeyR", ctrlKey=True)
        assert not is_swallowed(code="Minus", ctrlKey=True)
        driver.execute_script(GAMEPAD + "pad.axes[0] = -1; pad.buttons[0] = { pressed: true }")
        eventually(lambda: env.actions[-1:] == [5])
        assert is_swallowed(code="KeyO") and is_swallowed(code="KeyP")
        eventually(lambda: "paused" in text_of(driver) and "return" not in text_of(driver))
        assert game._tps == 15
    eventually(lambda: "The program has ended" in text_of(driver))
    assert not is_swallowed(code="F5")


def test_a_second_tab_comes_and_goes_without_releasing_the_players_keys():
    with contextlib.closing(open_screen("", web=True)) as screen:
        url = f"ws{screen.url[4:]}socket"
        with connect(url, proxy=None) as first:
            first.send(json.dumps(["press", "KeyA", True]))
            eventually(lambda: screen.poll()[1] == ["A"])
            with connect(url, proxy=None) as second:
                second.send(json.dumps(["release", "KeyA"]))
                second.send(json.dumps(["blur"]))
            eventually(lambda: len(screen._server.browsers) == 1)
            assert screen.poll()[1] == ["A"] and screen.has_caps_lock and not screen.times_left


def test_a_watched_run_waits_for_its_browser_and_stays_paused_over_a_reload(driver):
    flags = ["run", "native/Snake-v0", "--watch", "--web", "--steps", "400", "--tps", "0.02"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}

    def step():
        source = "return document.body.innerText.match(/step\\s+(\\d+)/)?.[1] ?? -1"
        return int(driver.execute_script(source))

    with subprocess.Popen([sys.executable, "-m", "batchenv", *flags], **pipes) as run:
        try:
            url = next(line for line in run.stderr if line.startswith("Open ")).split()[1]
            with connect(f"ws{url[4:]}socket", proxy=None) as socket:
                assert b"step: 0" in socket.recv(30)
                socket.send(json.dumps(["press", "KeyP"]))
                while b"paused" not in socket.recv(30):
                    socket.send('["drawn"]')
            driver.get(url)
            eventually(lambda: "paused" in text_of(driver))
            before = step()
            driver.refresh()
            eventually(lambda: "paused" in text_of(driver))
            assert step() == before
            driver.find_element("css selector", '[data-key="PERIOD"]').click()
            eventually(lambda: step() == before + 1)
        finally:
            run.kill()
