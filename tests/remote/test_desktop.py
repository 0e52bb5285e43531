"""Real X11 programs as envs."""

import importlib.util
import json
import os
import signal

import numpy as np
import psutil
import pytest
from PIL import Image

import batchenv
from batchenv import BatchEnvError, DesktopEnv
from batchenv.remote import BlockingReset, Macro, State
from batchenv.remote.desktop.program import Task, serve_desktop
from batchenv.remote.desktop.scoring import Scorer
from batchenv.remote.server import controller
from batchenv.remote.server.controller import TryAgain
from batchenv.wrappers import Throttle
from tests.needs import need
from tests.remote.conftest import step_until
from tests.scripts import ROOT, eventually


@pytest.fixture(autouse=True)
def programs():
    need("Xvnc", "xterm", "chromium")


def example(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.sweep(keep=1)
@pytest.mark.parametrize(("name", "episodes"), [("xterm_task", 4), ("click_task", 2)])
def test_the_scripted_agent_of_each_example_wins_and_the_random_one_mostly_does_not(name, episodes):
    task = example(name)
    with task.make() as env:
        assert task.play(env, task.scripted, episodes) == [1] * episodes
        assert sum(task.play(env, task.at_random, episodes)) <= episodes / 2


def terminal(script, **options):
    command = ["xterm", "-geometry", "40x12+0+0", "-e", "sh", "-c", script]
    return BlockingReset(Throttle(DesktopEnv(command, size=(200, 120), **options)))


def finish_episode(env):
    rewards = []
    step_until(env, lambda _: rewards.append(env.observe()[0][0]) or env.observe()[2][0])
    return sum(rewards), env.ending().truncated[0], env.get_info()[0].get("reason")


def test_each_episode_has_a_new_home_and_ends_as_the_program_says_or_does(tmp_path, no_leaks):
    script = f"""echo $$ $BATCHENV_SEED $HOME $(ls $HOME) >> {tmp_path}/runs; touch $HOME/mark
        while read line; do echo "$line" > $BATCHENV_OUTPUT; done"""
    with terminal(script, seed=5, actions_via="websocket") as env:
        env.callmethod("type_text", ["reward 1.5\nreward x\nreward=2\ndone\nreward 9\n"])
        assert finish_episode(env) == (3.5, False, None)
        env.callmethod("send_events", [batchenv.remote.KeyEvent.build("ctrl-d")])
        assert finish_episode(env) == (0, False, None)
        runs = [line.split() for line in (tmp_path / "runs").read_text().splitlines()]
        assert runs[-3][1] == "5" and len({run[2] for run in runs}) == len(runs)
        assert all(len(run) == 3 for run in runs) and not os.path.exists(runs[-2][2])
        os.kill(psutil.Process(int(runs[-1][0])).ppid(), signal.SIGKILL)
        assert finish_episode(env) == (0, True, "the program was killed by signal 9")
        assert env.observe()[1].any()


def test_the_score_is_read_off_the_screen_and_limits_truncate():
    def lines_typed(frame):
        return (frame[2:106, 2:8] < 128).reshape(8, -1).any(axis=1).sum()

    with terminal(
        "printf '\\033[?25l'; cat > /dev/null", reward=lines_typed, frozen_seconds=1, cursor=False
    ) as env:
        env.callmethod("type_text", ["a\nb\nc"])
        assert finish_episode(env) == (3, True, "the screen has not changed in 1 s")
        env.callmethod("type_text", ["a"])
        assert finish_episode(env)[0] == 1


def test_a_done_line_loses_neither_the_last_pixels_nor_a_line_of_the_other_stream():
    def is_red(frame):
        return frame[50, 50].tolist() != [255] * 3 and frame[50, 50, 0] > 150

    script = "sleep .5; printf '\\033[41m\\033[2J'; echo done > $BATCHENV_OUTPUT; sleep 9"
    with terminal(script, reward=is_red) as env:
        assert [finish_episode(env)[0] for _ in range(3)] == [1, 1, 1]
    script = "xterm & sleep .8; echo reward 1 > $BATCHENV_OUTPUT; echo done; sleep 9"
    with BlockingReset(Throttle(DesktopEnv(["sh", "-c", script], size=(200, 120)))) as env:
        assert finish_episode(env)[0] == 1


def test_wrong_passwords_do_not_lock_out_the_right_one():
    with serve_desktop(Task(["xterm"], (200, 120)), "right") as remote:
        address = f"vnc://127.0.0.1:{remote.address.vnc_port}"
        for _ in range(7):
            with pytest.raises(BatchEnvError, match="password"):
                batchenv.VNCEnv(address, password="typo")
        batchenv.VNCEnv(address, password="right").close()


def test_a_program_that_never_comes_up_is_an_error_with_its_last_words(no_leaks):
    with pytest.raises(BatchEnvError, match="5 launches.*status 3.*no such level"):
        DesktopEnv(["sh", "-c", "echo no such level; exit 3"])


def test_a_scorer_that_raises_is_an_error_with_its_reason():
    with (
        pytest.raises(BatchEnvError, match="scoring the screen raised ZeroDivisionError"),
        terminal("cat", reward=lambda frame: 1 / 0) as env,
    ):
        step_until(env, lambda _: False)


def test_a_stopped_program_fails_its_health_checks_and_is_launched_again(monkeypatch):
    monkeypatch.setattr(controller, "_CHECK_SECONDS", 0.02)
    with serve_desktop(Task("xterm", (99, 99), max_steps=10**6)) as remote:
        os.kill(remote._program._desktop.program.pid, signal.SIGSTOP)
        eventually(lambda: remote._controller.drain() or remote._controller.status.episode_id == 2)
        assert remote._program.is_healthy()


def test_a_scorer_starts_each_episode_afresh():
    class Tally:
        calls = 0

        def __call__(self, frame):
            self.calls += 1
            return None if self.calls == 2 else 10 * self.calls

    scorer = Scorer(Tally(), None)
    for _ in range(2):
        assert [scorer.look(None)[0] for _ in range(3)] == [10, 0, 20]
        scorer.begin()


def plain(value):
    return np.full((4, 4, 3), value, np.uint8)


def write_macro(directory, **changes):
    states = {
        "title": {"image": "10.png", "key": "enter", "next": ["menu"]},
        "menu": {"image": "99.png", "x": 1, "drag": [0, 1, 2, 3], "next": ["play"]},
        "play": {"image": "200.png", "ready": True},
        "lost": {"image": "0.png", "game_over": True},
    }
    for value in (0, 10, 99, 200):
        Image.fromarray(plain(value)[:2, :2]).save(directory / f"{value}.png")
    states["menu"].update(changes)
    macro = {"version": 1, "timeout": 0.2, "start": ["title"], "states": states}
    (directory / "macro.json").write_text(json.dumps(macro, indent=1))
    return directory / "macro.json"


def test_a_macro_follows_its_states_in_order(tmp_path):
    for path in (write_macro(tmp_path), ROOT / "tests" / "fixtures" / "macro-v1" / "macro.json"):
        macro, screens, sent = Macro.load(path), iter([200, 12, 12, 200, 99, 200]), []
        macro.run(lambda screens=screens: plain(next(screens)), sent.extend)
        assert [event.compile()[1:] for event in sent] == [
            *([0xFF0D, down] for down in (True, False)),
            *([0, 1, 0], [0, 1, 1], [2, 3, 1], [2, 3, 0]),
        ]
    assert macro._is_game_over(plain(1)) and not macro._is_game_over(plain(200))
    with pytest.raises(TryAgain, match="a state after 'title'.*menu by 0.349"):
        macro.run(lambda: plain(10), sent.extend)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"next": ["pley"]}, "'menu' leads to 'pley'"),
        ({"image": "none.png"}, "the state 'menu': cannot read the picture"),
        ({"click": [1]}, "click must be a list of 2"),
        ({"clik": [1, 2]}, "'clik'"),
        ({"key": "entr"}, "did you mean 'enter'"),
        ({"ready": "false"}, "true or false"),
    ],
)
def test_a_mistake_in_a_macro_is_named(change, words, tmp_path):
    with pytest.raises(BatchEnvError, match=f"macro.json: .*{words}"):
        Macro.load(write_macro(tmp_path, **change))


def test_a_crop_outside_the_desktop_is_refused():
    with pytest.raises(BatchEnvError, match="'far' lies outside the desktop of 640x480"):
        DesktopEnv("xterm", ready=Macro([State("far", plain(0), 638, ready=True)]))
