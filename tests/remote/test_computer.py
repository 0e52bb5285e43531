"""Turn-based tasks, on real xterms and a real Chromium."""

import functools
import http.server
import json
import threading
import time

import numpy as np
import psutil
import pytest

import batchenv
from batchenv import ComputerEnv, DesktopEnv
from batchenv.cli import main
from batchenv.computer import Click, Done, Drag, Key, Move, PageEnv, Scroll, Type, Wait, parse
from batchenv.interactive.key_names import key_name
from batchenv.remote import BlockingReset, KeyEvent
from batchenv.remote.desktop import x11
from batchenv.wrappers import Throttle
from tests.needs import need
from tests.remote.conftest import step_until
from tests.remote.test_desktop import example
from tests.scripts import eventually

SIZE = (320, 200)
SCRIPTS = [
    (0x21, 94),
    (0xC0, 64),
    (0x391, 17),
    (0x410, 64),
    (0x5D0, 27),
    (0x3041, 80),
    (0x4E00, 120),
]
CHARACTERS = "".join(chr(start + i) for start, count in SCRIPTS for i in range(count))
CHARACTERS += "".join(map(chr, [*range(0xAC00, 0xAC20), 0x1F600, 0x20AC]))


@pytest.fixture(autouse=True)
def programs():
    need("Xvnc", "xterm", "chromium")


def xterm(script, *options):
    return ["xterm", *options, "-geometry", "50x14+0+0", "-e", "sh", "-c", script]


def texts():
    """Each episode's: half of the characters, in a random order."""
    assert len(set(CHARACTERS)) == 500
    rng = np.random.default_rng(0)
    shuffled = "".join(rng.permutation(list(CHARACTERS)))
    return ["Привет" + shuffled[:250], shuffled[250:], "café ü $(touch x) `y`"]


def page_of(tmp_path, html):
    (tmp_path / "page.html").write_text(f"<meta charset=utf-8><body style='margin:0'>{html}")
    return tmp_path / "page.html"


def test_any_text_arrives_exactly_in_xterm(no_leaks):
    found = []

    def check(episode):
        found.append((episode.home / "typed").read_text())
        return 1

    with ComputerEnv(xterm("cat > typed"), size=SIZE, check=check, max_actions=1) as env:
        for text in texts():
            env.act([Type(text + "\n")])
    assert found == [text + "\n" for text in texts()]


def test_a_program_is_not_idle_while_its_x_server_works(no_leaks):
    """Its spare keys would be changed while it waits to hear what they mean."""
    with ComputerEnv(xterm("sleep 999"), size=SIZE) as env:
        machine = env._machines[0]
        eventually(lambda: not machine.is_busy())

        def is_busy_with_requests():
            for _ in range(2000):  # none of which has a reply, or reaches the program
                machine._x.input(x11.MOTION, 0, SIZE[0] - 1, SIZE[1] - 1)
            return machine.is_busy()

        eventually(is_busy_with_requests)


def test_any_text_arrives_exactly_in_chromium(tmp_path, no_leaks):
    with PageEnv(page_of(tmp_path, "<textarea id=box autofocus></textarea>"), size=SIZE) as env:
        for text in texts():
            env.act([Type(text)])
            assert env.callmethod("evaluate", ["box.value"]) == [text]
            env.act([Done()])


def file_task(num=1, seed=None):
    def setup(episode):
        episode.name = f"note-{episode.seed}.txt"
        (episode.home / episode.name).touch()
        return f"Rename {episode.name} to done.txt{episode.options.get('more', '')}"

    def check(episode):
        return (episode.home / "done.txt").exists() and episode.answer == "ok"

    return ComputerEnv(xterm("sh"), num, SIZE, setup, check, max_actions=3, seed=seed)


def test_a_file_task_has_its_rewards_endings_and_seeds(no_leaks):
    with file_task(2, seed=7) as env:
        first_screen, tasks = env.observe()[1].values()
        assert tasks.tolist() == [f"Rename note-{seed}.txt to done.txt" for seed in (7, 8)]
        assert len(np.unique(first_screen[0])) > 1
        env.act([Type("mv note-7.txt done.txt\n"), Type("ls\n")])
        last_screen = env.observe()[1]["screen"][0]
        env.act([Done("ok"), Wait(0)])
        assert env.observe()[0].tolist() == [1, 0] and env.get_info()[0]["success"]
        assert (env.ending().ob["screen"][0] == last_screen).all() and not env.ending()[0].any()
        second_task = env.observe()[1]["task"][0]
        env.act([Wait(0), Wait(0)])
        assert env.ending().truncated.tolist() == [False, True]
        batchenv.reset(env, seed=7, options={"more": "; $(false)"})
        assert env.observe()[1]["task"][0].endswith("7.txt to done.txt; $(false)")
        env.act([Done(), Done()])
        assert env.observe()[1]["task"][0] == second_task != tasks[0]


@pytest.mark.sweep(keep=1)
@pytest.mark.parametrize("task", example("miniwob_agents").AGENTS)
def test_a_scripted_agent_earns_the_whole_reward(task):
    agents = example("miniwob_agents")
    with batchenv.make(f"miniwob/{task}", seed=0) as env:
        assert [agents.play(env, agents.AGENTS[task]) for _ in range(3)] == [1, 1, 1]


def test_no_observation_misses_its_action_and_rows_settle_side_by_side(tmp_path):
    script = """let count = 0;
        onmousedown = onkeydown = () => document.body.style.background = `rgb(${++count} 9 9)`"""
    with PageEnv(page_of(tmp_path, f"<script>{script}</script>"), 2, SIZE, max_actions=None) as env:
        for step in range(1, 101):
            env.act([Click(step * 37 % 300, 50), Key("x")])
            assert env.observe()[1]["screen"][:, 100, 100, 0].tolist() == [step, step]
        both = threading.Barrier(2, timeout=30)  # which breaks if the rows take turns
        for machine in env._machines:
            machine.settle = lambda *_: both.wait() >= 0
        env.act([Wait(0), Wait(0)])
        assert [info["settled"] for info in env.get_info()] == [True, True]


def test_a_blinking_cursor_settles_and_a_clock_does_not():
    with ComputerEnv(xterm("cat", "-bc", "-bcn", "30", "-bcf", "30"), size=SIZE) as env:
        env.act([Type("a")])
        assert env.get_info()[0]["settled"]
    clock = "read x; while :; do date +%N; done"
    with ComputerEnv(xterm(clock), size=SIZE, settle=0.3, settle_timeout=0.8) as env:
        env.act([Key("Return")])
        assert not env.get_info()[0]["settled"]


def test_a_reset_leaks_nothing_and_the_page_reaches_only_its_own_port(tmp_path):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            asked.append(self.server.server_port)

    handler = functools.partial(Handler, directory=tmp_path)
    own, other = (http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) for _ in range(2))
    for server in (own, other):
        threading.Thread(target=server.serve_forever, daemon=True).start()
    path = page_of(
        tmp_path, f"<input id=box autofocus><img src=http://127.0.0.1:{other.server_port}>"
    )
    store = """localStorage.a = sessionStorage.a = name = 1; document.cookie = "a=1";
        location.hash = "a"; new Promise(done => indexedDB.open("a").onsuccess = () => done())"""
    stored = """indexedDB.databases().then(databases => [localStorage.length, sessionStorage.length,
        name, document.cookie, databases.length, history.length, box.value, devicePixelRatio])"""

    def browsers():
        return {p.pid for p in psutil.Process().children() if "chrom" in p.name()}

    try:
        for page in (path, f"http://127.0.0.1:{own.server_port}/page.html"):
            with PageEnv(page, size=SIZE) as env:
                before = browsers()
                for last in (Key("ctrl+c"), Key("ctrl+plus")):
                    assert browsers() == before != set()
                    env.callmethod("evaluate", [store])
                    for action in (Type("secret"), Key("ctrl+a"), last, Done(), Key("ctrl+v")):
                        env.act([action])
                    assert env.callmethod("evaluate", [stored]) == [[0, 0, "", "", 0, 1, "", 1]]
    finally:
        for server in (own, other):
            server.shutdown()
            server.server_close()
    assert set(asked) == {own.server_port}


def test_an_agent_may_answer_a_dialog_reload_or_close_the_page(tmp_path):
    html = "<script>onclick = () => window.isSure = confirm('Sure?')</script>"
    with PageEnv(
        page_of(tmp_path, html), size=(640, 400), check="!!window.isSure", done="window.isSure"
    ) as env:
        env.act([Click(5, 300)])
        env.act([Wait(0.7)])
        env.act([Key("Return")])
        assert env.observe()[0][0] == 1
        env.act([Click(5, 300)])
        env.act([Done()])
        env.act([Key("F5")])
        assert not env.observe()[2][0]
        env.act([Key("ctrl+w")])
        assert (env.observe()[0][0], env.observe()[2][0]) == (0, True)


def test_a_bad_action_is_refused_by_row_before_any_row_moves():
    with ComputerEnv(xterm("cat"), 2, SIZE) as env:
        before = env.observe()[1]["screen"]
        for bad in (
            Click(320, 5),
            Drag(1, 1, 5, -1),
            "click",
            {"action": "fly"},
            {"type": "click"},
        ):
            with pytest.raises(batchenv.SpaceError, match="row 1"):
                env.act([Type("x"), bad])
        env.act([Wait(0), {"action": "screenshot"}])
        assert (env.observe()[1]["screen"] == before).all()


def test_a_failure_names_its_row_and_leaves_nothing_running(no_leaks):
    def fails_in_row_1(episode):
        return None if episode.row != 1 else {}["lost"]

    with pytest.raises(batchenv.EnvError, match="row 1: setup raised KeyError"):
        ComputerEnv(xterm("cat"), 2, SIZE, setup=fails_in_row_1)
    with pytest.raises(batchenv.EnvError, match="status 3 before it was ready.*oops"):
        ComputerEnv(["sh", "-c", "echo oops; exit 3"])
    with ComputerEnv(xterm("exec sh"), 2, SIZE, check=fails_in_row_1) as env:
        with pytest.raises(batchenv.EnvError, match="row 1: check raised KeyError"):
            env.act([Wait(0), Done()])
        assert not [p for p in psutil.Process().children(True) if p.name() == "xterm"]
        batchenv.reset(env)
        with pytest.raises(batchenv.EnvError, match="row 0: the program was killed"):
            env.act([Type("kill -9 $PPID\n"), Wait(0)])


def test_it_stands_on_a_vnc_address(tmp_path):
    with DesktopEnv(xterm(f"cat > {tmp_path}/typed"), size=(200, 120)) as desktop:
        address = f"vnc://127.0.0.1:{desktop.addresses[0].vnc_port}?password={desktop.password}"

        def check(episode):
            return (tmp_path / "typed").read_text() == "Hi: there\n"

        with ComputerEnv(address, setup=lambda episode: "Greet", check=check) as env:
            before = env.observe()[1]["screen"]
            for action in (Move(9, 9), Type("Hi: there\n"), Done()):
                env.act([action])
            assert env.observe()[0][0] == 1 and (env.ending().ob["screen"] != before).any()


@pytest.mark.parametrize("Recorder", ["TrajectoryRecorderWrapper", "DatasetRecorderWrapper"])
def test_recordings_hold_plain_actions_and_pictures_mark_them(Recorder, tmp_path):
    actions = [Click(90, 60, double=True), Drag(5, 5, 50, 50), Type("é"), Done("so")]
    env = getattr(batchenv, Recorder)(ComputerEnv(xterm("cat"), size=SIZE), tmp_path)
    with batchenv.VideoRecorderWrapper(env, tmp_path / "films") as env:
        for action in actions:
            env.act([action])
    (episode,) = batchenv.load_trajectories(tmp_path)
    assert list(map(parse, json.loads(json.dumps(episode["act"].tolist())))) == actions
    marked = batchenv.recorders.show.stored_pictures(episode)(0)
    assert marked[60, 96].tolist() == [230, 30, 50] != episode["ob"]["screen"][0, 60, 96].tolist()
    assert main(["replay", str(tmp_path), "--video", str(tmp_path / "again")]) == 0


def renames(ob):
    renames.count = getattr(renames, "count", 0) + 1
    return [Type(f"mv {ob['task'][0].split()[1]} done.txt\n") if renames.count % 2 else Done("ok")]


def test_the_command_evaluates_a_policy(capfd):
    id, policy = f"computer/{__name__}:file_task", f"{__name__}:renames"
    assert main(["eval", id, "--policy", policy, "--episodes", "2"]) == 0
    assert "success 100.0%" in capfd.readouterr().out
    assert main(["eval", "miniwob/click-buton"]) == 2
    assert "Did you mean click-button" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("given", "action"),
    [
        (
            {"action": "right_click", "coordinate": [1, 2], "text": "shift"},
            Click(1, 2, "right", keys="shift"),
        ),
        ({"action": "triple_click"}, Click(triple=True)),
        (
            {"action": "left_click_drag", "start_coordinate": [1, 2], "coordinate": [3, 4]},
            Drag(1, 2, 3, 4),
        ),
        (
            {
                "action": "scroll",
                "coordinate": [1, 2],
                "scroll_direction": "up",
                "scroll_amount": 3,
            },
            Scroll(1, 2, dy=-3),
        ),
        ({"action": "hold_key", "text": "Page_Down", "duration": 2}, Key("Page_Down", 2)),
        ({"action": "left_mouse_down"}, Move(left_button=True)),
        ({"type": "tool_use", "input": {"action": "type", "text": "a"}}, Type("a")),
        ({"type": "click", "x": 1, "y": 2, "button": "wheel", "keys": None}, Click(1, 2, "middle")),
        ({"type": "double_click", "x": 1, "y": 2}, Click(1, 2, double=True)),
        (
            {"type": "drag", "path": [{"x": n, "y": n} for n in (1, 2, 3)]},
            Drag(1, 1, 3, 3, via=[(2, 2)]),
        ),
        ({"type": "scroll", "x": 1, "y": 2, "scroll_x": -5, "scroll_y": 360}, Scroll(1, 2, -1, 3)),
        ({"type": "computer_call", "action": {"type": "wait"}}, Wait(1)),
        ({"type": "keypress", "keys": ["CTRL", "+"]}, Key("CTRL++")),
    ],
)
def test_parse_reads_both_tools_and_its_own_data(given, action):
    assert parse(given) == action == parse(action.as_plain_data())


def test_parse_raises_nothing_raw():
    rng = np.random.default_rng(0)
    kinds = [
        "click",
        "left_click",
        "scroll",
        "drag",
        "left_click_drag",
        "key",
        "keypress",
        "type",
        "wait",
        "move",
        "done",
    ]
    keys = [
        "x",
        "y",
        "coordinate",
        "text",
        "keys",
        "path",
        "button",
        "duration",
        "scroll_y",
        "scroll_direction",
        "ms",
    ]
    values = [None, -1, 1e300, float("nan"), "", "up", [], [1], [1, 2], [[1, 2]] * 2, {}, True]
    for _ in range(5000):
        given = {key: values[rng.integers(len(values))] for key in rng.choice(keys, 3).tolist()}
        given[["action", "type"][rng.integers(2)]] = kinds[rng.integers(len(kinds))]
        try:
            action = parse(given)
        except batchenv.BatchEnvError:
            continue
        assert parse(action.as_plain_data()) == action


@pytest.mark.parametrize("name", ["Page_Down", "PageDown", "pgdn", "PAGE_DOWN", "Next"])
def test_one_table_has_the_names_of_keys(name):
    assert KeyEvent.build(f"cmd+{name}") == KeyEvent.build("super-pgdn")
    assert key_name(name) == "PAGE_DOWN"
    assert [event.keysym for event in KeyEvent.build("ctrl--")[:2]] == [0xFFE3, ord("-")]


def desktop(script, **options):
    return BlockingReset(Throttle(DesktopEnv(xterm(script), size=(200, 120), **options)))


def idle(env):
    env.act(batchenv.types_np.zeros(env.ac_space, (1,)))


def test_a_real_time_desktop_types_any_text_records_it_and_repeats_its_seeds(tmp_path):
    script = f"echo $BATCHENV_SEED >> {tmp_path}/seeds; cat >> {tmp_path}/typed"
    lines = [CHARACTERS[-80:] + "\n", "café ü\n"]
    for _ in range(2):
        with batchenv.TrajectoryRecorderWrapper(desktop(script, seed=0), tmp_path / "out") as env:
            for line in lines:
                env.callmethod("type_text", [line])
                idle(env)
                eventually(lambda line=line: (tmp_path / "typed").read_text().endswith(line))
                batchenv.reset(env)
    assert (tmp_path / "typed").read_text() == "".join(lines) * 2
    seeds = (tmp_path / "seeds").read_text().split()
    assert seeds[1:4] == seeds[5:8] and len(set(seeds[1:4])) == 3
    sent = batchenv.load_trajectories(tmp_path / "out")[1]["last_info"]["vnc.sent_events"]
    assert sent[0] == ["KeyEvent", ord("c"), True]


def test_input_for_an_episode_that_has_ended_is_dropped(tmp_path):
    script = f"echo >> {tmp_path}/runs; cat >> {tmp_path}/typed"
    with desktop(script, max_steps=90) as env:
        runs = len((tmp_path / "runs").read_text())
        eventually(lambda: len((tmp_path / "runs").read_text()) > runs)
        time.sleep(0.6)
        env.callmethod("type_text", ["late\n"])
        idle(env)
        assert env.observe()[2][0]
        time.sleep(0.2)
    assert (tmp_path / "typed").read_text() == ""


def test_a_reward_function_runs_though_no_pixel_changes(tmp_path):
    with desktop("cat", reward=lambda screen: (tmp_path / "won").exists(), rewarder_fps=20) as env:
        time.sleep(0.5)
        (tmp_path / "won").touch()
        step_until(env, lambda _: env.observe()[0][0] == 1)
        assert env.observe()[0][0] == 1


def test_no_lock_or_earlier_episode_changes_what_an_action_does(tmp_path):
    html = "<textarea id=box autofocus ondblclick='window.doubled = true'></textarea>"
    with PageEnv(page_of(tmp_path, html), size=SIZE) as env:
        for action in [Key("Caps_Lock"), Type("aB é ж"), Key("KP_7"), Key("a")]:
            env.act([action])
        assert env.callmethod("evaluate", ["box.value"]) == ["aB é ж7A"]
        for action in [Click(20, 10), Done(), Click(20, 10), Click(20, 10)]:
            env.act([action])
        assert env.callmethod("evaluate", ["'doubled' in window"]) == [False]
