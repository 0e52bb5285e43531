"""The player's logic, with no window."""

import re

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, strategies as st
from PIL import Image

import batchenv
from batchenv import BatchEnvError, Interactive, Wrapper, types
from batchenv.core.gym_spaces import from_gym_space
from batchenv.core.layout import ActionCheck, Reals
from batchenv.interactive.defaults import default_keys
from batchenv.interactive.key_file import load_keys
from batchenv.interactive.key_names import NAMES
from batchenv.pictures.panel import draw_panel
from batchenv.pictures.text import draw_text
from batchenv.recorders.replay import replay
from batchenv.registry.ids import render_mode_of
from batchenv.testing import CountingEnv, TimingEnv
from tests.gym_envs import Echo
from tests.needs import need
from tests.strategies import array_leaves


@pytest.fixture(autouse=True)
def no_display(monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)


class Spy(Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.actions = []

    def act(self, ac):
        self.actions.append(np.ravel(ac)[0].item())
        self.env.act(ac)


def game(id, **options):
    env = Spy(batchenv.make(id, seed=0, render_mode=render_mode_of(id)))
    return env, Interactive(env, **options)


def tap(player, key, dt=0):
    player._update(dt, {key}, set())


def test_real_time_keeps_its_pace_and_catches_up_only_a_little():
    env = Spy(TimingEnv(episode_len=10**6))
    player = Interactive(env, lambda keys: np.array([1]) if "A" in keys else None, tps=20)
    for _ in range(120):
        player._update(1 / 60, set(), {"A"})
    assert env.actions == [1] * 40
    player._update(30, set(), set())
    assert env.actions[40:] == [0] * 4


def test_taps_between_steps_each_get_a_step_and_a_held_key_no_extra_one():
    env, player = game("native/Snake-v0", tps=10)
    player._update(0.001, [], [])
    for key in ("UP", "LEFT"):
        tap(player, key, 0.01)
    for _ in range(3):
        player._update(0.1, [], [])
    player._update(0.01, ["DOWN"], ["DOWN"])
    for held in (["DOWN"], []):
        player._update(0.1, [], held)
    assert env.actions == [0, 1, 4, 0, 3, 0]


@pytest.mark.parametrize(
    ("id", "key", "ac"), [("Blackjack-v1", "H", 1), ("FrozenLake-v1", "UP", 3)]
)
def test_a_turn_based_env_takes_exactly_one_step_for_a_short_tap(id, key, ac):
    env, player = game(id)
    for _ in range(120):
        player._update(1 / 60, set(), set())
    tap(player, "LEFT_ALT")
    tap(player, key, 1 / 60)
    player._update(1, set(), {key})
    assert env.actions == [ac]


def test_pendulum_gets_keys_that_are_shown_and_an_unknown_chord_does_no_harm():
    env, player = game("Pendulum-v1")
    for held in [{"LEFT"}, {"RIGHT", "SPACE"}, {"LEFT", "RIGHT", "SPACE"}, set()]:
        player._update(1 / 30, set(), held)
    assert env.actions == [-2, 2, 0, 0] and "LEFT/RIGHT" in player._scene()[1]


def test_an_episodes_end_pauses_on_its_last_frame_and_is_printed(capsys):
    env, player = game("native/Snake-v0")
    for _ in range(14):
        player._update(1 / 8, set(), set())
    picture, _, banner = player._scene()
    assert len(env.actions) == 11 and np.array_equal(picture, env.ending().ob[0])
    assert "11 steps, return" in banner and "11 steps, return" in capsys.readouterr().out
    for _ in range(24):
        player._update(1 / 8, set(), set())
    assert len(env.actions) > 11 and np.array_equal(player._scene()[0], env.observe()[1][0])


@pytest.mark.parametrize("id", ["native/Breakout-v0", "procgen/bigfish", "ALE/Pong-v5"])
def test_the_controls(id, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env, player = game(id, tps=10)

    def steps_in(seconds):
        before = len(env.actions)
        for _ in range(round(seconds * 100)):
            player._update(0.01, set(), {"LEFT"})
        return len(env.actions) - before

    tap(player, "F5")
    saved = player._scene()[0]
    tap(player, "P")
    assert steps_in(1) == 0
    tap(player, "PERIOD")
    assert len(env.actions) == 1 and steps_in(1) == 0
    tap(player, "P")
    tap(player, "EQUAL")
    assert steps_in(0.4) == 6
    tap(player, "MINUS")
    tap(player, "F1")
    assert steps_in(1) == 0 and "F12: screenshot" in player._scene()[1]
    tap(player, "F1")
    assert steps_in(0.5) == 5 and not np.array_equal(player._scene()[0], saved)
    tap(player, "F9")
    for number in range(2):
        tap(player, "F12")
        assert np.array_equal(Image.open(f"screenshot-00{number}.png"), saved)
    steps_in(0.2)
    tap(player, "F2")
    assert env.observe()[2] and "step: 0" in player._scene()[1]


def test_what_an_env_cannot_do_is_said_and_its_own_keys_come_first():
    env = Spy(TimingEnv())
    env.feed = (step for step in ())
    player = Interactive(env, lambda keys: np.array([1]) if "P" in keys else None, synchronous=True)
    for key, words in [("F2", "cannot restart"), ("F5", "cannot save"), ("F9", "no state")]:
        tap(player, key)
        assert words in player._scene()[1]
    tap(player, "P")
    assert env.actions == [1] and not player._is_paused


@pytest.mark.parametrize(
    ("id", "expected", "tps", "synchronous"),
    [
        ("ALE/Breakout-v5", {"": 0, "SPACE": 1, "D": 2, "RIGHT LEFT": 3}, 15, False),
        ("PongNoFrameskip-v4", {"RIGHT SPACE": 4, "SPACE A UP": 5}, 60, False),
        ("MountainCar-v0", {"": 1, "LEFT": 0, "RIGHT": 2}, 30, False),
        ("CartPole-v1", {"LEFT": 0, "RIGHT": 1}, 7, False),
        ("MiniGrid-Empty-5x5-v0", {"UP": 2, "SPACE": 5}, 10, True),
        ("native/Acrobot-v1", {"": 1, "RIGHT": 2}, 15, False),
        ("procgen/coinrun", {"": 4, "RIGHT UP": 8, "LEFT": 1, "D": 9}, 15, False),
    ],
)
def test_envs_come_with_keys_and_a_pace(id, expected, tps, synchronous):
    _, player = game(id)
    assert {keys: player._key_map(keys.split())[0] for keys in expected} == expected
    assert (player._tps, player._synchronous) == (tps, synchronous)


def test_an_envs_own_keys_are_used():
    class Gym3(CountingEnv):
        def keys_to_act(self, keys):
            return [np.array([int("X" in keys[0])])]

    class Gymnasium(CountingEnv):
        def get_keys_to_action(self):
            return [{(ord("x"), 275): 1, "z": 0}]

    assert default_keys(Gym3())(["X"]) == default_keys(Gymnasium())(["RIGHT", "X"]) == [1]


@given(
    array_leaves | st.just(spaces.Dict(a=spaces.Discrete(500), b=spaces.MultiBinary(50))),
    st.lists(st.sampled_from(sorted(NAMES))),
)
def test_any_space_gets_keys_whose_actions_lie_in_it(gym_space, held):
    space = from_gym_space(gym_space)
    keys = default_keys(TimingEnv(ac_space=space))
    assert keys.help and keys([]) is None
    for key in keys.uses:
        ActionCheck(space, 1, Reals.IN_BOUNDS)(keys([*held, key]))


def test_text_envs_are_drawn_as_text():
    env = batchenv.make("FrozenLake-v1", render_mode="ansi")
    page, picture = draw_text(env.callmethod("render")[0]), Interactive(env)._scene()[0]
    top = (len(picture) - len(page)) // 2
    assert np.array_equal(picture[top : top + len(page)], page)
    assert np.array_equal(np.argwhere((page == (220, 60, 60)).all(2)).max(0), [14, 8])  # the player
    player = Interactive(CountingEnv(), synchronous=True)
    before = player._scene()[0]
    tap(player, "RIGHT")
    assert not np.array_equal(player._scene()[0], before)


@given(st.text())
def test_any_text_can_be_drawn(text):
    assert draw_text(text + "\x1b[1;44m").shape[2] == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_key_file(encoding, tmp_path):
    text = "# café\r\nleft = 1  # west\r\n\r\nLeft + Space\t=\t2\r\nnone = 3\r\n, = 0"
    (tmp_path / "keys").write_bytes(text.encode(encoding))
    keys = load_keys(tmp_path / "keys", types.discrete_scalar(4))
    assert [keys(held)[0] for held in (["LEFT"], ["SPACE", "LEFT"], [], ["COMMA"])] == [1, 2, 3, 0]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("LFET = 1", "no key 'LFET'; did you mean LEFT"),
        ("LEFT 1", "expected KEY = ACTION"),
        ("LEFT = 9", "holds 9, outside its range of 0 to 3"),
        ("LEFT = fire", "must be a number"),
        ("a = 1", "already on line 1"),
    ],
)
def test_a_bad_line_is_named(line, words, tmp_path):
    (tmp_path / "keys").write_text(f"A = 0\n{line}\n")
    with pytest.raises(BatchEnvError, match=f"keys, line 2 .*{words}"):
        load_keys(tmp_path / "keys", types.discrete_scalar(4))


def test_only_opening_a_window_needs_a_display(monkeypatch):
    for open_window in (Interactive(TimingEnv()).run, lambda: batchenv.ViewerWrapper(TimingEnv())):
        with pytest.raises(BatchEnvError, match="DISPLAY is not set"):
            open_window()
    monkeypatch.setenv("DISPLAY", "not a display")
    with pytest.raises(BatchEnvError, match="cannot open a window on the display 'not a display'"):
        batchenv.ViewerWrapper(TimingEnv())


CHORDS = {"LEFT": 3, "SPACE": 1, ("LEFT", "SPACE"): 5, ("LEFT_SHIFT", "A"): 2}


@pytest.mark.parametrize(
    ("synchronous", "events", "expected"),
    [
        (True, ["LEFT", "LEFT SPACE"], [3, 5]),
        (True, ["LEFT_SHIFT", "LEFT_SHIFT A"], [2]),
        (False, ["LEFT", "LEFT SPACE", ""], [5, 0, 0, 0]),
        (False, ["LEFT", "", "LEFT", "", "LEFT", ""], [3, 3, 3, 0]),
        (False, ["P", "LEFT", "", "PERIOD"], [0]),
        (False, ["P", "LEFT", "LEFT PERIOD"], [3]),
        (True, ["P", "LEFT", "", "SPACE", "", "P", "", "PERIOD"], []),
        (True, ["F1", "LEFT", "", "PERIOD", "", "F1"], []),
        (True, ["LEFT_ALT", "LEFT_ALT LEFT"], []),
    ],
)
def test_chords_and_repeats_between_two_steps(synchronous, events, expected):
    env = Spy(TimingEnv(ac_space=types.discrete_scalar(6)))
    player = Interactive(env, CHORDS, synchronous, tps=1)
    for held in map(str.split, events):
        player._update(0, held[-1:], held)
    player._update(4, [], [])
    assert env.actions == expected


def test_the_command_waits_for_its_player():
    env, player = game("CartPole-v1")
    player._wait_for_players()
    for _ in range(2):
        for _ in range(1000):
            player._update(0.02, [], [])
        played = len(env.actions)
        tap(player, "RIGHT")
    assert 12 < played < 100 and env.actions[:4] == [1, 1, 0, 1]


@pytest.mark.parametrize(
    ("space", "shape"),
    [
        (spaces.Box(-np.inf, np.inf, (5, 5)), None),
        (spaces.Box(0, 2, (3, 3), np.int8), None),
        (spaces.Box(-np.inf, np.inf, (40, 40)), (40, 40, 3)),
        (spaces.Box(0, 255, (84, 84, 4), np.uint8), (84, 84, 3)),
        (spaces.Box(0, 255, (8, 8, 3), np.uint8), (8, 8, 3)),
        (
            spaces.Dict(image=spaces.Box(0, 255, (64, 64, 3), np.uint8), n=spaces.Discrete(2)),
            (64, 64, 3),
        ),
    ],
)
def test_any_observation_is_shown_as_a_picture_or_as_text(space, shape):
    picture = Interactive(batchenv.FromGymEnv(Echo(space), seed=0))._scene()[0]
    assert picture.max() > 200 and (picture.shape == shape if shape else picture.shape[1] > 250)


def test_a_slow_reader_of_the_pole_can_win_at_cartpoles_pace():
    """It sees the pole 0.15 s late, as a person might, and extrapolates by what it has pressed."""
    env, player = game("CartPole-v1")
    seen = env.observe()[1][0]
    while not player._is_between_episodes:
        pushed = 2 * env.actions[-1] - 1 if env.actions else 0
        lean = seen @ [0.1, 0.4, 5, 1] - 0.25 * pushed
        seen = env.observe()[1][0]
        player._update(1 / player._tps, [], ["RIGHT" if lean > 0 else "LEFT"])
    assert len(env.actions) == 500 and 1 / player._tps > 0.14


def test_the_panel_has_the_mission_the_real_rate_and_progress_is_printed(capsys):
    env, player = game("MiniGrid-DoorKey-5x5-v0", synchronous=False, tps=100)
    for _ in range(10):
        player._update(0.2, [], [])  # so slow a machine that it catches up only 5 steps each time
    assert env.observe()[1]["mission"][0] in player._scene()[1]
    assert re.search(r"steps/s: 2\d of 100", player._scene()[1])
    assert re.match(
        r"first=0 steps=\d+ episode_steps=\d+ episode_return_delta=0 ", capsys.readouterr().out
    )


def test_the_panel_draws_more_than_latin_1_and_any_text():
    pages = [draw_panel(text, "", 256, 60) for text in ("Привет", "Пример", "??????")]
    assert len({page.tobytes() for page in pages}) == 3
    assert draw_panel("a: " + "long " * 500 + "\n\0\U0001f600", "x" * 900, 100, 50).shape == (
        50,
        100,
        3,
    )


@pytest.mark.parametrize("Recorder", ["TrajectoryRecorderWrapper", "DatasetRecorderWrapper"])
@pytest.mark.parametrize("id", ["native/Breakout-v0", "ALE/Breakout-v5"])
def test_a_person_takes_over_rewinds_and_hands_back_and_all_of_it_replays(id, Recorder, tmp_path):
    with getattr(batchenv, Recorder)(batchenv.make(id, seed=0), tmp_path) as env:
        player = Interactive(env, {"LEFT": 2}, tps=4, policy=lambda ob: np.array([1]))

        def play(steps, held):
            for _ in range(steps):
                player._update(0.25, [], held)

        play(4, [])
        earlier = env.observe()[1]
        play(12, [])
        tap(player, "BACKSPACE")
        play(5, [])
        assert (env.observe()[1] == earlier).all() and "press a key" in player._scene()[2]
        player._update(0, ["LEFT"], ["LEFT"])
        play(3, ["LEFT"])
        play(2, ["TAB"])
        play(2, [])
    before, after = batchenv.load_trajectories(tmp_path, unfinished=True)
    assert before["act"].tolist() == [1] * 16 and not before["human"].any()
    assert after["act"].tolist() == [2, 2, 2, 0, 0, 1, 1]
    assert after["human"].tolist() == [True] * 5 + [False] * 2 and (after["policy_act"] == 1).all()
    assert replay(tmp_path).steps == 23


def test_a_policy_takes_turns_and_waits_after_the_persons():
    env, player = game("CliffWalking-v1", policy=lambda ob: np.array([0]))
    for _ in range(10):
        player._update(0.1, [], [])
    tap(player, "RIGHT")
    player._update(0.5, [], [])
    assert env.actions == [0, 0, 0, 1]


def test_a_computer_is_played_by_keys_and_mouse(tmp_path):
    need("Xvnc", "chromium")
    with batchenv.make("miniwob/enter-text", seed=0) as env:
        player = Interactive(env)
        assert 'Enter "Agustina"' in player._scene()[1]

        def click(x, y):
            for buttons in (1, 0):
                player._key_map.point(x / 160, y / 210, buttons)
            player._update(0, [], [])

        click(40, 64)
        tap(player, "F5")  # which must not reload the page
        player._key_map.has_caps_lock = True
        tap(player, "A")
        player._update(0, ["G"], ["LEFT_SHIFT", "G"])
        player._key_map.has_caps_lock = False
        for key in ["U", "S", "P", "BACKSPACE", *"TINA"]:
            tap(player, key)
        click(50, 100)
        assert "return 1" in player._scene()[2]
        player._update(2, [], [])
        click(50, 100)  # it leaves the result, and is no part of the next episode
        player._update(0, [], [])
        assert player._score.steps == 0 and not player._is_between_episodes


def test_backspace_takes_back_one_move_and_never_goes_past_a_restart():
    env, player = game("CliffWalking-v1")
    for key in [*["UP"] * 14, "F2", "UP", "RIGHT"]:
        tap(player, key)
    places = []
    for _ in range(3):
        tap(player, "BACKSPACE")
        places.append(env.observe()[1][0])
    assert places == [24, 36, 36] and "nothing earlier" in player._scene()[1]


def test_a_hidden_panel_still_says_that_the_game_is_paused_or_over():
    _, player = game("Blackjack-v1")
    for key, words in [("O", ""), ("P", "paused"), ("P", ""), ("S", "episode over")]:
        tap(player, key)
        _, text, banner = player._scene()
        assert not text and banner.startswith(words) and bool(banner) == bool(words)


def test_sticks_and_triggers_reach_the_whole_range_of_a_car():
    keys = default_keys(TimingEnv(ac_space=from_gym_space(spaces.Box(np.float32([-1, 0, 0]), 1))))
    keys.sticks = [-0.5, 0, 0, 0, 0.25, 1]
    assert keys([]).tolist() == [[-0.5, 1, 0.25]]
    assert keys(["RIGHT"]).tolist() == [[1, 1, 0.25]]


@pytest.mark.parametrize("Recorder", ["TrajectoryRecorderWrapper", "DatasetRecorderWrapper"])
def test_a_game_that_is_restarted_is_no_demonstration_and_the_next_replays(Recorder, tmp_path):
    source = batchenv.make("CliffWalking-v1", seed=0, max_episode_steps=3)
    with getattr(batchenv, Recorder)(source, tmp_path) as env:
        player = Interactive(env)
        for key in ["LEFT", "LEFT", "F2", "UP", "UP", "UP"]:
            tap(player, key)
    assert [episode["act"].tolist() for episode in batchenv.Dataset(tmp_path)] == [[0, 0, 0]]
    assert replay(tmp_path).steps == 5
