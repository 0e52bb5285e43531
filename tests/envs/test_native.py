import math
import os
import threading

import numba
import numpy as np
import pytest
from hypothesis import given, strategies as st

import batchenv
from batchenv import BatchEnvError, ClosedError, EnvError, SpaceError, native, types_np
from batchenv.core.snapshot import same
from batchenv.envs.native.fingerprint import Fingerprint
from batchenv.types import DictType, Discrete, Real, TensorType, discrete_scalar
from tests import scripts
from tests.needs import need


def history(env, rows, actions):
    seen = []
    with env:
        for ac in actions:
            env.act(ac)
            seen.append([x[rows] for x in (*env.observe(), *env.ending())])
    return seen


@pytest.mark.sweep(keep=2)
@pytest.mark.parametrize("name", ["CartPole-v1", "Acrobot-v1", "Pendulum-v1", "Snake-v0"])
def test_a_rows_stream_depends_on_its_seed_alone(name):
    def make(num, seed, **options):
        return batchenv.make(f"native/{name}", num, seed, max_episode_steps=40, **options)

    actions = types_np.sample(make(1, 0).ac_space, (100, 200), np.random.default_rng(0))
    rows = [0, 63, 64, 133, 199]
    expected = history(make(200, 5), rows, actions)
    for options in [{"threads": 3}, {"workers": 3}, {"copy": False}]:
        assert same(history(make(200, 5, **options), rows, actions), expected)
    alone = make(5, [5 + row for row in rows])  # too few rows for the vectorized path
    assert same(history(alone, slice(None), actions[:, rows]), expected)


def test_a_large_batch_takes_threads_by_itself_and_gives_them_back(monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "2")
    before = set(threading.enumerate())
    with batchenv.make("native/Acrobot-v1", 200_000) as env:
        for _ in range(6):
            env.act(np.zeros(env.num, np.int64))
        assert set(threading.enumerate()) - before
    assert not set(threading.enumerate()) - before


@pytest.mark.parametrize("name", ["CartPole-v1", "Snake-v0", "Breakout-v0"])
def test_a_saved_state_replays_exactly_in_another_env(name, workers):
    actions = np.random.default_rng(0).integers(0, 2, (150, 24))
    env = batchenv.make(f"native/{name}", 24, seed=0, max_episode_steps=45)
    for ac in actions[:50]:
        env.act(ac)
    twin = batchenv.make(f"native/{name}", 24, seed=99, workers=workers, max_episode_steps=45)
    twin.callmethod("set_state", env.callmethod("get_state"))
    assert same(twin.observe(), env.observe())
    assert same(*(history(e, slice(None), actions[50:]) for e in (env, twin)))


@pytest.mark.parametrize(
    ("name", "bad", "words"),
    [
        ("CartPole-v1", 2, "holds 2, outside its range of 0 to 1"),
        ("Snake-v0", -(2**62), "outside its range"),
        ("Pendulum-v1", math.nan, "holds nan, which is not finite"),
        ("Pendulum-v1", 2.5, "holds 2.5, outside its range of -2.0 to 2.0; clip it"),
    ],
)
@pytest.mark.parametrize("options", [{}, {"threads": 2}, {"workers": 2}], ids=str)
def test_a_bad_action_names_its_row_and_moves_none(name, bad, words, options):
    with batchenv.make(f"native/{name}", 130, seed=0, **options) as env:
        good = types_np.zeros(env.ac_space, (130,))
        ac = good.copy()
        ac[129] = bad
        for _ in range(6):
            before = env.observe()
            with pytest.raises(SpaceError, match=f"row 129: action .*{words}"):
                env.act(ac)
            assert same(env.observe(), before)
            env.act(good)


class Dice(native.NativeEnv):
    """Observes fresh random numbers, and keeps a tally of its actions in an array."""

    ob_space = TensorType(Real("float64"), (3,))
    ac_space = TensorType(Discrete([2, 9], "int32", start=[0, -1]), (2,))
    state = {"draws": (float, 3), "tally": (np.int16, 4), "flags": (bool, 2), "odd": bool}

    def reset(s):
        pass

    def step(s, ac):
        s.draws[0], s.draws[1] = native.uniform(s, 2, 4), native.integer(s, 6)
        s.draws[2] = native.normal(s)
        s.tally[ac[1]] += 1
        s.odd = s.flags[0] = not s.odd
        return np.sum(np.ones(3) * s.tally.sum()), False

    def write_ob(s, ob):
        ob[:] = s.draws


def test_random_numbers_have_their_distributions():
    env = Dice(40_000, seed=0)
    env.act(np.zeros((env.num, 2), int))
    rew, ob, _ = env.observe()
    assert (rew == 3).all() and set(ob[:, 1]) == set(range(6))
    np.testing.assert_allclose(ob.mean(0), [3, 2.5, 0], atol=0.03)
    np.testing.assert_allclose(ob.var(0), [1 / 3, 35 / 12, 1], rtol=0.03)


def test_an_index_out_of_bounds_in_the_authors_code_is_an_error_that_names_the_row():
    env = Dice(3, seed=0)
    with pytest.raises(EnvError, match="row 2: .*IndexError"):
        env.act([[0, 0], [0, 3], [0, 4]])
    with pytest.raises(ClosedError, match="reset"):
        env.observe()
    batchenv.reset(env)
    env.act([[1, -1]] * 3)
    assert env.get_state()[0]["tally"].tolist() == [0, 0, 0, 1]


def test_a_bad_state_changes_nothing():
    env = Dice(2, seed=0)
    before = env.get_state()
    for states, words in [
        ([{"odd": True}, {"even": 1}], "row 1: the state has no field 'even'"),
        ([None, {"tally": [1, 2]}], r"row 1: state\['tally'\] must have shape \(4,\)"),
        ([{"steps": 0.5}, None], "row 0: .* holds 0.5"),
        ([b"bytes", None], "must be a dict"),
        ({"odd": True}, "a list"),
    ]:
        with pytest.raises(BatchEnvError, match=words):
            env.set_state(states)
    assert same(env.get_state(), before)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"ob_space": DictType()}, "ob_space must be a TensorType"),
        ({"state": {"rng": int}}, "cannot have a field called 'rng'"),
        ({"state": {"x": str}}, r"state\['x'\] must be a number"),
        ({"step": lambda self, s, ac: (0, False)}, r"step\(s, ac\), with no self"),
        ({"step": lambda s, ac: 1.0}, r"return \(reward, terminated\)"),
        ({"step": lambda s, ac: (s.missing, False)}, "(?s)cannot compile Broken.step.*missing"),
        ({"step": lambda s, ac: (False, 1.0)}, r"return \(reward, terminated\)"),
        ({"write_ob": lambda s, ob: ob.fill(native.normal(s))}, "must not draw random numbers"),
        ({"write_ob": lambda s, ob: s.draws}, "write into its argument"),
        ({"write_frame": lambda s, frame: None}, "needs frame_shape"),
    ],
)
def test_an_authors_mistakes_are_explained(changes, words):
    with pytest.raises(BatchEnvError, match=words):
        type("Broken", (Dice,), changes)()


def test_a_subclass_that_changes_act_is_obeyed_in_a_pool():
    class Stubborn(type(batchenv.make("native/CartPole-v1"))):
        def act(self, ac):
            super().act(np.ones_like(ac))

    with batchenv.PoolEnv(lambda rows: Stubborn(len(rows), 0), 1) as env:
        env.act([0])
        assert env.observe()[1][0, 1] > 0.1


SCRIPT = """
    import batchenv, settings
    from batchenv import native, types
    def helper(x):
        return x * settings.GAIN + {bias}
    class Line(native.NativeEnv):
        ob_space = ac_space = types.discrete_scalar(999)
        state = {{"x": int}}
        def reset(s):
            s.x = {start}
        def step(s, ac):
            return 0, False
        def write_ob(s, ob):
            ob[0] = helper(s.x)
    print(Line().observe()[1][0], "numba" in sys.modules)
"""


def test_the_disk_cache_spares_numba_and_follows_every_change(tmp_path):
    def run(gain=2, bias=0, start="1", cache=tmp_path):
        (tmp_path / "settings.py").write_text(f"GAIN = {gain}")
        variables = {**os.environ, "XDG_CACHE_HOME": str(cache), "PYTHONDONTWRITEBYTECODE": "1"}
        return scripts.run(SCRIPT.format(bias=bias, start=start), tmp_path, env=variables).split()

    assert [run(), run()] == [["2", "True"], ["2", "False"]]
    (entry,) = (tmp_path / "batchenv").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [run(), run()] == [["2", "True"], ["2", "False"]]
    assert [run(gain=3)[0], run(bias=5)[0]] == ["3", "7"]
    assert run(cache=entry)[0] == "2"  # not a directory
    allocating = "len([i for i in range(native.integer(s, 1) + 4)])"
    assert run(start=allocating)[0] == run(start=allocating)[0] == "8"
    printing = "1; print('at', s.x)"
    assert run(start=printing)[:3] == run(start=printing)[:3] == ["at", "1", "2"]


def test_the_fingerprint_sees_closures_defaults_and_arrays():
    def build(cell, default, table):
        return Fingerprint([lambda x=default: x + cell + table[0]]).digest

    base = build(1, 1, np.zeros(2))
    assert base == build(1, 1, np.zeros(2))
    assert base not in {
        build(1.0, 1, np.zeros(2)),
        build(1, 2, np.zeros(2)),
        build(1, 1, np.ones(2)),
    }


@given(st.floats(-1000, 1000))
def test_the_polynomial_sine_and_cosine(x):
    assert native.sin_cos(x) == pytest.approx((math.sin(x), math.cos(x)), abs=1e-11)
    assert abs(native.wrap_angle(x)) <= math.pi + 1e-12


@given(
    st.lists(
        st.floats(-40, 40) | st.sampled_from([math.nan, math.inf, 1e150]), min_size=4, max_size=4
    )
)
def test_a_line_never_leaves_the_frame_and_covers_its_ends(ends):
    frame = np.zeros((8, 12, 3), np.uint8)
    native.draw.line(frame, *ends, 3.0, (9, 9, 9))
    if 0 <= ends[0] < 12 and 0 <= ends[1] < 8 and all(abs(x) <= 40 for x in ends):
        assert frame[int(ends[1]), int(ends[0])].tolist() == [9, 9, 9]


def test_a_frame_is_of_the_step_on_which_it_was_offered(workers):
    with batchenv.make(
        "native/Snake-v0", 2, seed=0, render_mode="rgb_array", workers=workers
    ) as env:
        for _ in range(8):
            infos = env.get_info()
            assert np.array_equal(infos[1]["rgb"], env.observe()[1][1])
            env.act([0, 0])
            with pytest.raises(KeyError):
                infos[0]["rgb"]


@pytest.mark.sweep
def test_the_ppo_example_solves_both_cartpoles(tmp_path):
    need("torch")
    path = str(scripts.ROOT / "examples" / "ppo.py")
    source = f"import runpy; runpy.run_path({path!r}, run_name='__main__')"
    lines = scripts.run(source, tmp_path).splitlines()
    assert min(float(line.split()[-1]) for line in lines[-3:-1]) >= 475
    assert (tmp_path / "ppo.png").read_bytes().startswith(b"\x89PNG")


GAIN, TABLE = 1, np.arange(3.0)


@numba.njit
def look_up(index):
    return GAIN * TABLE[index]


class OneHot(native.NativeEnv):
    ob_space, ac_space, state = TensorType(Real(), (4,)), discrete_scalar(4), {"x": int}

    def reset(s):
        pass

    def step(s, ac):
        s.x = ac
        return look_up(ac), False

    def write_ob(s, ob):
        ob[s.x] = 1


def test_a_helper_sees_the_globals_of_today_and_has_its_indices_checked(monkeypatch, capfd):
    for gain in (1, 5):
        monkeypatch.setitem(globals(), "GAIN", gain)
        env = OneHot()
        env.act([2])
        assert env.observe()[0] == 2 * gain
    with pytest.raises(EnvError, match="IndexError"):
        env.act([3])
    assert not capfd.readouterr().err


@pytest.mark.parametrize("num", [1, 10_000])
def test_what_write_ob_leaves_out_is_zero_and_an_impossible_state_is_undone(num):
    env = OneHot(num)
    for ac in (1, 2):
        env.act([ac] * num)
    with pytest.raises(EnvError, match="IndexError"):
        env.set_state([{"x": 99}] * num)
    assert (env.observe()[1] == [0, 0, 1, 0]).all()


def test_the_fingerprint_sees_signatures_and_distrusts_overloads():
    def digest(signature):
        helper = numba.njit(signature)(lambda x: x)
        return Fingerprint([lambda x: helper(x)]).digest

    assert digest("int64(float64)") != digest("float64(float64)")
    overloaded = numba.extending.register_jitable(lambda x: x)
    assert Fingerprint([lambda x: overloaded(x)]).digest is None


def test_a_subclass_may_have_its_own_infos_and_its_own_use_for_params():
    class Own(type(batchenv.make("native/Snake-v0"))):
        params = {"difficulty": "hard"}

        def get_info(self):
            return [{**info, "k": 1} for info in super().get_info()]

        @staticmethod
        def write_report(path):
            return path

    assert Own(1, seed=0).get_info() == [{"k": 1}]
