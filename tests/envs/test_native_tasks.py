"""Compiled envs with nested spaces, parameters, infos and several agents, and their debugging."""

import hashlib
import math
import os
import pty
import runpy
import subprocess
import sys

import gymnasium
import numpy as np
import pytest

import batchenv
from batchenv import BatchEnvError, EnvError, SpaceError, native, per_row, types_np
from batchenv.core.snapshot import same
from batchenv.envs import games
from batchenv.recorders.replay import replay
from batchenv.testing import check_conformance
from batchenv.types import DictType, Discrete, Real, TensorType, TupleType, discrete_scalar
from tests import scripts

GRIDWORLD = "native/examples.gridworld:Rendezvous"
NUMBER = TensorType(Real("float64"), ())


def play(env, steps, seed=0):
    rng, seen = np.random.default_rng(seed), []
    for _ in range(steps):
        env.act(types_np.sample(env.ac_space, (env.num,), rng))
        seen.append((env.observe(), env.ending(), env.get_info()))
    return seen


class Walk(native.NativeEnv):
    ob_space = DictType(
        x=NUMBER,
        pair=TupleType(discrete_scalar(99), TensorType(Discrete(2, "bool"), (2,))),
        mood=native.Text(["calm", "tired"]),
    )
    ac_space = TupleType(discrete_scalar(3), DictType(gain=TensorType(Real(low=0, high=2), ())))
    params = {"size": native.Param(6, 1, 50), "start": 0.5}
    state = {"x": float}
    info = {"success": bool, "trace": (np.int16, 2)}

    def reset(s):
        s.x = s.start

    def step(s, ac):
        move, more = ac
        s.x += move * more.gain
        return s.x, s.x > 2 * s.size, s.steps + 1 >= s.size

    def write_ob(s, ob):
        ob.x = s.x
        ob.pair[0] = s.size
        ob["pair"][1][1] = s.steps % 2
        ob.mood = s.steps > 1

    def write_info(s, info):
        info.success = s.x > 2 * s.size
        info.trace[0] = s.steps


def walk(env, *moves):
    env.act((np.array(moves), {"gain": np.full(env.num, 2.0)}))
    return env.observe()


@pytest.fixture(params=[True, False], ids=["compiled", "plain"])
def compile(request):
    return request.param


def test_nested_spaces_infos_and_truncation(compile):
    env = Walk(2, size=2, compile=compile)
    opening = {"success": False, "trace": np.zeros(2, np.int16)}
    assert same(env.get_info(), [{"reset_info": opening}] * 2)
    _, ob, _ = walk(env, 1, 0)
    assert ob["x"].tolist() == [2.5, 0.5] and ob["pair"][1].tolist() == [[False, True]] * 2
    rew, ob, first = walk(env, 1, 0)
    truncated, last = env.ending()
    assert first.all() and rew.tolist() == [4.5, 0.5] and truncated.tolist() == [False, True]
    assert ob["mood"].tolist() == ["calm"] * 2 and last["mood"].tolist() == ["tired"] * 2
    last_info = {"success": True, "trace": np.array([2, 0], np.int16)}
    assert same(env.get_info()[0], {**last_info, "reset_info": opening})
    assert batchenv.get_info_arrays(env)["success"].tolist() == [True, False]
    with pytest.raises(SpaceError, match=r"row 1: action\[0\] holds 3"):
        walk(env, 0, 3)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_gymnasium_adapter_makes_of_arrays_what_it_makes_of_dicts(mode, monkeypatch):
    class ByDicts(batchenv.Wrapper, changes="infos"):
        def get_info(self):
            return self.env.get_info()

    def run(env):
        envs = batchenv.ToGymnasiumVectorEnv(env, mode)
        envs.reset(seed=0)
        envs.action_space.seed(0)
        if isinstance(env, Walk):
            monkeypatch.setattr(env, "get_info", None)
        steps = [envs.step(envs.action_space.sample()) for _ in range(12)]
        assert envs.observation_space.contains(steps[-1][0])
        return [{**info, "final_obs": None} for *_, info in steps]

    sizes = per_row([2, 3, 5])
    assert same(run(Walk(3, size=sizes)), run(ByDicts(Walk(3, size=sizes))))


def test_parameters_change_with_each_rows_next_episode(workers):
    id = "native/tests.envs.test_native_tasks:Walk"
    with batchenv.make(id, 3, workers=workers, size=per_row([1, 2, 3])) as env:
        env.callmethod("set_params", size=np.array([7, 8, 9]))
        env.callmethod("set_params", [None, {"start": -1}, None])
        sizes = [env.observe()[1]["pair"][0].tolist()]
        sizes += [walk(env, 0, 0, 0)[1]["pair"][0].tolist() for _ in range(3)]
        assert sizes == [[1, 2, 3], [7, 2, 3], [7, 8, 3], [7, 8, 9]]
        assert env.observe()[1]["x"].tolist() == [0.5, -1, 0.5]


@pytest.mark.sweep(keep=6)
@pytest.mark.parametrize(
    ("args", "kwargs", "words"),
    [
        ([[{"size": 3}, {"size": 2.5}]], {}, r"row 1: .*\['size'\] holds 2.5"),
        ([[{"size": 3}, {"sise": 2}]], {}, "row 1: .* no field 'sise'; did you mean 'size'"),
        ([], {"size": [3, 51]}, r"row 1: .*\['size'\] holds 51, outside its range of 1 to 50"),
        ([], {"size": [3, 3], "start": [0, math.nan]}, r"row 1: .*\['start'\] holds nan"),
        ([], {"size": [3, "4"]}, r"row 1: .*\['size'\] must be numbers"),
        ([], {"size": [3]}, "an item for each of the 2 rows"),
    ],
)
def test_a_wrong_parameter_names_its_row_and_changes_nothing(args, kwargs, words, workers):
    with batchenv.PoolEnv(lambda rows: Walk(len(rows)), 2, 2) if workers else Walk(2) as env:
        before = env.callmethod("get_state")
        with pytest.raises(BatchEnvError, match=words):
            env.callmethod("set_params", *args, **kwargs)
        assert same(env.callmethod("get_state"), before)


def test_a_state_has_its_parameters_and_can_be_set_from_arrays():
    env, other = Walk(70, 0, size=9), Walk(70, 1)
    env.callmethod("set_state", x=np.arange(70.0))
    env.callmethod("set_params", size=np.full(70, 4))
    other.set_state(env.get_state())
    assert other.observe()[1]["x"].tolist() == list(range(70))
    assert same(play(env, 15), play(other, 15))


@pytest.mark.sweep(keep=2)
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (
            "CartPole-v1",
            {"gravity": 3, "masspole": 0.4, "length": 0.8, "force_mag": 6, "tau": 0.03},
        ),
        ("Pendulum-v1", {"g": 4, "m": 2, "l": 0.7, "dt": 0.1}),
        ("Acrobot-v1", {"link_mass_1": 2, "link_length_1": 1.4, "link_com_pos_2": 0.3, "dt": 0.1}),
        ("MountainCar-v0", {"force": 0.003, "gravity": 0.001}),
        ("MountainCarContinuous-v0", {"power": 0.01}),
    ],
)
def test_the_classic_five_take_the_constants_of_gymnasium(name, changes):
    env, real = batchenv.make(f"native/{name}", seed=0, **changes), gymnasium.make(name).unwrapped
    real.reset()
    for key, value in changes.items():
        setattr(real, key.upper() if key.startswith("link") else key, value)
    if name == "CartPole-v1":
        real.total_mass, real.polemass_length = 1.4, 0.32
    real.state = np.array([env.get_state()[0][key] for key in env.state])
    for ac in types_np.sample(env.ac_space, (4, 1), np.random.default_rng(0)):
        env.act(ac)
        np.testing.assert_allclose(env.ending().ob[0], real.step(ac[0])[0], atol=1e-5)


def test_changing_one_rows_parameters_leaves_the_others_bits():
    def rows(change):
        env = batchenv.make("native/CartPole-v1", 70, seed=0)
        play(env, 3)
        env.set_params([change] + [None] * 69)
        play(env, 60)
        return env.get_state()

    usual, changed = rows(None), rows({"gravity": 1})
    assert same(usual[1:], changed[1:]) and changed[0]["gravity"] == 1


# Of 300 steps of the first release's envs, with the seeds and actions of `digest`.
RELEASED = {
    "CartPole-v1": "520fb518",
    "Pendulum-v1": "e749da50",
    "Acrobot-v1": "904f521d",
    "MountainCar-v0": "7ff52703",
    "MountainCarContinuous-v0": "3b7d3e70",
    "Snake-v0": "27d007ac",
    "Breakout-v0": "3e44d1ff",
}


def digest(name):
    env, total = batchenv.make(f"native/{name}", 9, seed=3), hashlib.md5()
    choices = np.random.RandomState(0).randint(2, size=(300, 9, *env.ac_space.shape))
    for ac in choices:
        env.act(ac)
        total.update(b"".join(x.tobytes() for x in (*env.observe(), *env.ending())))
    return total.hexdigest()[:8]


@pytest.mark.parametrize("name", games.CLASSES)
def test_the_shipped_envs_keep_their_episodes(name):
    assert digest(name) == RELEASED[name]


@pytest.mark.sweep(keep=3)
@pytest.mark.parametrize("id", [*(f"native/{name}" for name in games.CLASSES), GRIDWORLD])
def test_plain_python_gives_the_bits_of_compiled_code(id):
    compiled, plain = (
        batchenv.make(id, 2, seed=1, max_episode_steps=35, compile=flag) for flag in (True, False)
    )
    assert same(play(compiled, 80), play(plain, 80))
    assert same(compiled.get_state(), plain.get_state())


def test_plain_python_has_the_arithmetic_of_numba():
    class Sums(native.NativeEnv):
        ob_space = TensorType(Real("float64"), (7,))
        ac_space = TensorType(Real(low=-9, high=9), (2,))
        state = {"out": (float, 7), "byte": np.uint8, "single": np.float32}

        def reset(s):
            s.byte = 200

        def step(s, ac):
            s.single += ac[0] * 0.1
            s.out[0] = native.uniform(s, 0, 9) ** 3
            s.out[1] = s.byte + 100
            s.out[2] = ac[0] * ac[1] + s.single / 3
            s.out[3] = 1 / (s.steps % 2)
            s.out[4] = ~(s.steps > 3)
            s.out[native.integer(s, 2) + 5] += s.byte - 250
            s.byte += 77
            return 0, False

        def write_ob(s, ob):
            ob[:] = s.out

    assert same(play(Sums(2, 0), 200), play(Sums(2, 0, compile=False), 200))


def fall(s, index):
    return (1, 2, 3)[index] + s.x


class Faulty(native.NativeEnv):
    ob_space, ac_space, state = NUMBER, discrete_scalar(9), {"x": int}

    def reset(s):
        pass

    def step(s, ac):
        s.x += 1
        return fall(s, ac), False

    def write_ob(s, ob):
        ob[0] = s.x


class FaultyInPlace(Faulty):
    state = {"x": int, "view": (np.uint8, 4)}

    def reset(s):
        s.view[0] = 1


@pytest.mark.parametrize("kind", [Faulty, FaultyInPlace])
def test_an_error_shows_the_line_the_state_before_the_step_and_the_action(kind, compile):
    env = kind(70, compile=compile)
    for _ in range(37):
        env.act(np.zeros(70, int))
    with pytest.raises(EnvError) as caught:
        env.act(np.arange(70) // 66 * 5)
    assert caught.value.rows == (66,)
    for words in ("IndexError", "return fall(s, ac)", "[index] + s.x", "x=37", "The action: 5"):
        assert words in caught.value.message
    batchenv.reset(env)
    assert not env.observe()[1].any()


class Halves(Faulty):
    def step(s, ac):
        s.x = 0.5
        return 0, False


def test_a_fraction_in_an_integer_field_is_reported():
    with pytest.raises(EnvError, match="(?s)s.x holds int64, and was given 0.5.*s.x = 0.5"):
        Halves(compile=False).act([0])
    with pytest.raises(AssertionError, match="a float is stored in the integer field 'x'"):
        batchenv.check_env(lambda: Halves(2, 0), steps=10)


def assign_size(s, ac):
    s.size += 1
    return 0, False


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"write_infos": lambda s, info: None}, "nothing will call Broken.write_infos.*write_info"),
        ({"info": {"success": bool}}, r"must define write_info\(s, info\)"),
        ({"write_info": lambda s, info: None}, "so it needs an info"),
        ({"params": {"seed": 1}}, "cannot have a field called 'seed'"),
        ({"params": {"size": 1}, "step": assign_size}, "only set_params may"),
        ({"agents": 2, "step": lambda s, ac: ((1, 2, 3), False)}, "2 in a tuple"),
        ({"ob_space": DictType(a=NUMBER), "write_ob": lambda s, ob: ob.b}, "'b' is not declared"),
        ({"ob_space": native.Text(["only"])}, "write_ob chose text 1 for observation"),
    ],
)
def test_more_of_an_authors_mistakes_are_explained(changes, words):
    with pytest.raises(BatchEnvError, match=f"(?s){words}"):
        env = type("Broken", (Faulty,), changes)(2)
        env.act([0, 0])
        env.observe()


def test_no_placement_splits_a_game():
    expected = play(batchenv.make(GRIDWORLD, 6, seed=0, size=3), 70)
    assert {info["agent"] for info in expected[0][2][1::2]} == {1}
    assert any(rew[0] != rew[1] for (rew, _, _), _, _ in expected)
    for options in ({"workers": 2}, {"threads": 2}):
        with batchenv.make(GRIDWORLD, 6, seed=0, size=3, **options) as env:
            assert same(play(env, 70), expected)
    for use, words in [
        (lambda: batchenv.make(GRIDWORLD, 3), "num must be a multiple"),
        (lambda: batchenv.make(GRIDWORLD, 2, size=per_row([3, 4])), "row 1: .* share its 'size'"),
        (lambda: batchenv.reset(batchenv.make(GRIDWORLD, 2), mask=[True, False]), "one by one"),
    ]:
        with pytest.raises(BatchEnvError, match=words):
            use()


@pytest.mark.parametrize("make", [lambda: Walk(3, 0), lambda: batchenv.make(GRIDWORLD, 4, 0)])
def test_they_conform(make):
    check_conformance(make, steps=130)


def test_recordings_keep_parameters_and_replay(tmp_path, workers):
    source = batchenv.make(GRIDWORLD, 4, 0, workers, size=per_row([3, 3, 4, 4]))
    with batchenv.TrajectoryRecorderWrapper(source, tmp_path) as env:
        play(env, 30)
        env.callmethod("set_params", size=[5, 5, 3, 3])
        play(env, 100)
        source.callmethod("set_params", size=[4] * 4)
        batchenv.reset(env)
        env.callmethod("set_params", size=[3] * 4)
        play(env, 100)
    episodes = batchenv.load_trajectories(tmp_path)
    assert {e["origin"]["params"]["size"] for e in episodes if e["origin"].get("params")} == {
        3,
        4,
        5,
    }
    report = replay(tmp_path, trusted=True)
    assert report.episodes >= len(episodes) > 12 and not report.skipped


def test_the_example_runs_and_passes_the_check(capsys):
    runpy.run_path(str(scripts.ROOT / "examples" / "gridworld.py"), run_name="__main__")
    rates = [int(line.split()[2][:-1]) for line in capsys.readouterr().out.splitlines()]
    assert rates[0] > rates[1] > rates[2] > 0
    batchenv.check_env(lambda: batchenv.make(GRIDWORLD, 6, 0, render_mode="rgb_array"), steps=30)


def test_a_first_compile_says_so_on_a_terminal(tmp_path):
    source = "import batchenv; batchenv.make('native/MountainCar-v0')"
    variables = {**os.environ, "XDG_CACHE_HOME": str(tmp_path)}
    master, terminal = pty.openpty()
    for _ in range(2):
        subprocess.run([sys.executable, "-c", source], stderr=terminal, env=variables, timeout=200)
    assert os.read(master, 999).count(b"Compiling MountainCar") == 1
    os.close(master)
    os.close(terminal)
