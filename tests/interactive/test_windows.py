"""Real windows under Xvfb, with real key presses."""

import subprocess
import sys
import threading

import numpy as np
import pytest

import batchenv
from batchenv import ViewerWrapper, load_trajectories
from batchenv.interactive.window_screen import WindowScreen
from batchenv.recorders.replay import replay
from batchenv.testing import check_conformance
from tests import scripts
from tests.recorders.test_replay_and_export import play
from tests.recorders.test_video import read
from tests.scripts import eventually

PICTURE = np.random.default_rng(0).integers(0, 256, (15, 21, 3), np.uint8)


def enlarged(picture, factor):
    return picture.repeat(factor, 0).repeat(factor, 1)


def shows(desktop, expected):
    eventually(lambda: np.array_equal(desktop.grab(), expected))


def next_press(screen):
    presses = []
    eventually(lambda: presses.extend(screen.poll()[0]) or presses)
    return presses


@pytest.fixture
def launch(desktop, tmp_path):
    started = []

    def launch(*args):
        command = [sys.executable, "-m", "batchenv", *map(str, args)]
        started.append(subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True))
        desktop.focus()
        return started[-1]

    yield launch
    for process in started:
        process.kill()
        process.wait()


def test_pixels_are_exact_and_keep_their_shape_when_the_window_is_resized(desktop, no_leaks):
    screen = WindowScreen("batchenv", 210, 150)
    desktop.focus()
    screen.show(PICTURE)
    shows(desktop, enlarged(PICTURE, 10))
    desktop.do("windowsize", desktop.window, 500, 300)
    shows(desktop, np.pad(enlarged(PICTURE, 20), [(0, 0), (40, 40), (0, 0)]))
    screen.show(PICTURE, "key: meaning", "banner")
    eventually(lambda: desktop.grab().shape[1] == 756 and desktop.grab()[:, 500:].max() > 200)
    eventually(lambda: np.array_equal(desktop.grab()[:, 40:460], enlarged(PICTURE, 20)))
    screen.close()


def test_a_dense_screen_gets_more_pixels_and_not_blurred_ones(desktop, tmp_path, monkeypatch):
    # What a desktop does for HiDPI: it sets the resource Xft.dpi.
    subprocess.run(["xrdb", "-nocpp", "-merge"], input=b"Xft.dpi: 192\n", check=True, timeout=20)
    screen = WindowScreen("batchenv", 210, 150)
    desktop.focus()
    screen.show(PICTURE)
    shows(desktop, enlarged(PICTURE, 20))
    screen.close()


def test_keys_have_the_names_of_gym3_and_losing_focus_releases_them(desktop):
    screen = WindowScreen("batchenv", 200, 200)
    desktop.focus()
    names = {"a": "A", "Left": "LEFT", "space": "SPACE", "Return": "ENTER", "7": "7", "F5": "F5"}
    names |= {"Shift_L": "LEFT_SHIFT", "Prior": "PAGE_UP", "bracketleft": "LEFT_BRACKET"}
    desktop.do("key", "--delay", 0, *names, "a", "a")
    assert [next_press(screen) for _ in range(11)] == [[n] for n in [*names.values(), "A", "A"]]
    one, shift, keypad = 10, 50, 87  # key codes, so that the server adds no modifier of its own
    desktop.do("keydown", one, shift, "keyup", one, "key", one, "keyup", shift, "key", keypad)
    assert [next_press(screen) for _ in range(4)] == [["1"], ["LEFT_SHIFT"], ["1"], ["KP_1"]]
    desktop.do("keydown", "Up", "sleep", 1)  # long enough for the server to repeat it
    eventually(lambda: screen.poll() == (["UP"], ["UP"]))
    assert screen.poll() == ([], ["UP"])
    other = WindowScreen("other", 50, 50)
    desktop.do("search", "--sync", "--name", "other", "windowfocus", "--sync")
    eventually(lambda: screen.poll() == ([], []))
    screen.close()
    other.close()


def test_a_game_is_shown_played_recorded_and_replays_exactly(desktop, launch, tmp_path):
    process = launch(
        "play", "native/Snake-v0", "--seed", 3, "--synchronous", "--record", "r", "--video", "v"
    )
    twin = batchenv.make("native/Snake-v0", seed=3)
    desktop.do("key", "o")
    for key, ac in [("Up", 1), ("Left", 4), ("s", 3)]:
        shows(desktop, enlarged(twin.observe()[1][0], 12))
        desktop.do("key", "--delay", 0, key)
        twin.act([ac])
    desktop.do("key", *["Down"] * 8, "Escape")
    assert "11 steps" in process.communicate(timeout=60)[0] and process.returncode == 0
    (episode,) = load_trajectories(tmp_path / "r")
    assert episode["act"].tolist() == [1, 4] + [3] * 9
    assert replay(tmp_path / "r").steps == len(read(tmp_path / "v" / "00000.mp4")) - 1 == 11


def test_atari_plays_in_real_time_with_a_key_file(desktop, launch, tmp_path):
    (tmp_path / "keys.txt").write_text("J = 3\nJ+K = 1")
    process = launch("play", "ALE/Breakout-v5", "--keys", "keys.txt", "--record", "r")
    desktop.do(
        "keydown", "j", "sleep", 1, "keydown", "k", "sleep", 1, "keyup", "j", "k", "key", "Escape"
    )
    assert process.wait(60) == 0
    (episode,) = load_trajectories(tmp_path / "r", unfinished=True)
    assert {3, 1} <= set(episode["act"]) and not replay(tmp_path / "r").skipped


def test_the_viewer_pauses_steps_and_lets_training_go_on_when_closed(desktop):
    inner = batchenv.make("native/Breakout-v0", 4, seed=0)
    with ViewerWrapper(inner, width=390, height=390, tps=0.001, grid=True) as env:
        env.act([1] * 4)
        agent = threading.Thread(target=lambda: [env.act([1] * 4) for _ in range(500)], daemon=True)
        agent.start()
        desktop.focus()
        desktop.do("key", "o", "p", "s", "s")
        eventually(lambda: inner.get_state()[0]["steps"] == 3)
        tile = enlarged(inner.observe()[1][3], 3)
        eventually(lambda: np.array_equal(desktop.grab()[198:, 198:390], tile))
        desktop.do("key", "Escape")
        agent.join(60)
        assert env._steps == 501


def test_an_unpaced_viewer_drops_frames_and_outlives_its_display(desktop):
    inner = batchenv.make("CartPole-v1", render_mode="rgb_array")
    with ViewerWrapper(inner, tps=None) as env:
        eventually(lambda: play(env, 2000) or env._screen.frames > 1)
        assert env._screen.frames < env._steps / 100
        desktop.stop()
        eventually(lambda: play(env, 100) or not env._screen.is_open)


def test_the_viewer_conforms(desktop, no_leaks):
    check_conformance(lambda: ViewerWrapper(batchenv.make("native/Snake-v0", 2, 0), tps=1000))


def test_run_watches_and_a_video_recorder_shows_its_frames(desktop, launch, tmp_path):
    process = launch("run", "FrozenLake-v1", "--num", 4, "--watch", "--steps", 2000)
    eventually(lambda: desktop.grab()[400:].mean() > 100)
    desktop.do("key", "Escape")
    assert "8,000 steps" in process.communicate(timeout=60)[0]
    inner = batchenv.make("native/Snake-v0")
    with batchenv.VideoRecorderWrapper(inner, tmp_path, render=True) as env:
        expected = enlarged(env.observe()[1][0], 12)
        env.act([0])
        desktop.focus()
        shows(desktop, expected)


def test_a_replay_can_be_paused_and_sought(desktop, launch, tmp_path):
    with batchenv.TrajectoryRecorderWrapper(
        batchenv.make("native/Snake-v0", seed=0), tmp_path
    ) as env:
        play(env, 100)
    episodes = load_trajectories(tmp_path)
    process = launch("replay", tmp_path, "--watch")
    for keys, number, step in [
        (["space", "o", "Prior", "Prior", "Home", "Right", "Right"], 0, 2),
        (["Next", "End", "Left"], 1, -1),
    ]:
        desktop.do("key", *keys)
        # The rest of the window says that it is paused.
        picture = enlarged(episodes[number]["ob"][step], 12)
        eventually(lambda picture=picture: np.array_equal(desktop.grab()[:, :768], picture))
    desktop.do("key", "Escape")
    assert process.wait(60) == 0


def test_the_window_goes_when_its_program_is_killed(desktop, tmp_path):
    source = """
        import os, batchenv
        env = batchenv.ViewerWrapper(batchenv.testing.TimingEnv())
        os.kill(os.getpid(), 9)
    """
    script = scripts.start(source, tmp_path)
    script.communicate(timeout=60)  # the window's process holds these pipes too
    assert script.returncode == -9
