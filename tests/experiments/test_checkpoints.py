import copy
import hashlib
import os
import pickle
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import batchenv
from batchenv import get_state, load_state, set_state, types_np, wrappers
from batchenv.core.layout import Layout
from batchenv.core.snapshot import same
from batchenv.testing import CountingEnv, IdentityEnv, check_conformance
from tests.experiments import envs

ROOT = Path(__file__).parents[2]
# `scripts/soak` asks for more.
STEPS = int(os.environ.get("BATCHENV_CHECKPOINT_STEPS", 100))


def shown(env):
    """All that an env shows, but for the times of episodes."""
    infos = env.get_info()
    for info in infos:
        info.get("episode", {}).pop("t", None)
    return env.observe(), tuple(env.ending()), infos


def play(env, steps, seed=0):
    """A digest of what it shows now, and after each random step."""
    rng, digests = np.random.default_rng(seed), []
    for _ in range(steps):
        observed, ending, infos = shown(env)
        leaves = Layout(env.ob_space, "ob").flatten
        arrays = [observed[0], observed[2], ending[0], *leaves(observed[1])]
        arrays += [] if ending[1] is None else leaves(ending[1])
        digest = hashlib.sha1(repr(infos).encode())
        for array in arrays:
            digest.update(repr(array).encode() if array.dtype == object else array.tobytes())
        digests.append(digest.hexdigest())
        env.act(types_np.sample(env.ac_space, (env.num,), rng))
    return digests


@pytest.mark.sweep(keep=3)
@pytest.mark.parametrize("name", envs.SOURCES)
def test_a_stack_goes_on_alike_from_a_file_with_other_workers(name, tmp_path):
    with envs.stack(name, 0, 0) as env, envs.stack(name, 77, 2) as other:
        play(other, 9, seed=5)
        play(env, 20)
        for saver, loader in ((env, other), (other, env)):
            get_state(saver).save(tmp_path / "state")
            expected = play(saver, STEPS)
            set_state(loader, load_state(tmp_path / "state"))
            assert play(loader, STEPS) == expected
            while not loader.observe()[2].any():  # so that the second is saved on a boundary
                play(loader, 1)


@pytest.mark.sweep
def test_a_state_is_restored_in_a_new_process(tmp_path):
    names = ["Ant", "preprocessed Breakout", "Dynamic-Obstacles", "procgen", "twin Ant", "plain"]
    expected = []
    for index, name in enumerate(names):
        with envs.stack(name, 0, 0) as env:
            play(env, 33)
            get_state(env).save(tmp_path / str(index))
            expected.append(play(env, 60)[-1])
    program = f"""
from tests.experiments.test_checkpoints import *
for index, name in enumerate({names}):
    with envs.stack(name, 5, 0) as env:
        set_state(env, load_state(f"{tmp_path}/{{index}}"))
        print("digest", play(env, 60)[-1])
"""
    run = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert [x[7:] for x in run.stdout.splitlines() if x[:7] == "digest "] == expected, run.stderr


@pytest.mark.parametrize("game", ["Pong", "Breakout", "Seaquest", "Enduro", "Qbert", "Assault"])
def test_an_atari_game_is_whole_where_the_emulators_own_state_is_not(game):
    options = {"render_mode": "rgb_array", "workers": 0}
    with (
        batchenv.make(f"ALE/{game}-v5", 1, 0, **options) as env,
        batchenv.make(f"ALE/{game}-v5", 1, 1, **options) as other,
    ):
        for trial in range(30):
            play(other, 3, seed=100 + trial)
            set_state(other, get_state(env))
            assert same(other.callmethod("render"), env.callmethod("render"))
            assert play(other, 4, trial) == play(env, 4, trial)


@pytest.mark.sweep(keep=1)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", ["Humanoid", "twin Ant", "native Pendulum", "procgen", "plain"])
def test_source_gives_each_row_the_future_of_a_saved_row(name, workers):
    source = [3, 0, 0, 2]

    def make(seed):
        return wrappers.FrameStack(wrappers.TimeLimit(envs.SOURCES[name](seed, workers), 9), 2)

    with make(0) as env, make(9) as forks:
        play(env, 5)
        set_state(forks, get_state(env), source=source)
        rng, leaves = np.random.default_rng(0), Layout(env.ob_space, "ob").flatten
        for _ in range(30):
            (rew, ob, first), (fork_rew, fork_ob, fork_first) = env.observe(), forks.observe()
            expected = [array[source] for array in (rew, first, *leaves(ob))]
            assert same([fork_rew, fork_first, *leaves(fork_ob)], expected)
            ac = types_np.sample(env.ac_space, (4,), rng)
            env.act(ac)
            forks.act(ac[source])


def test_one_row_can_be_forked_into_many_that_then_part():
    with batchenv.make("CartPole-v1", 1, 0) as one, batchenv.make("CartPole-v1", 6, 1, 2) as many:
        set_state(many, get_state(one), source=[0] * 6)
        many.act([0, 1] * 3)
        ob = many.observe()[1]
        assert (ob[0] == ob[4]).all() and (ob[1] == ob[5]).all() and (ob[0] != ob[1]).any()


def test_a_twins_own_models_are_saved():
    with (
        batchenv.make("Hopper-v5", 2, 0, accelerate=True, max_episode_steps=8) as env,
        batchenv.make("Hopper-v5", 2, 1, accelerate=True, max_episode_steps=8) as other,
    ):
        plain = get_state(env), play(env, 20)
        env.callmethod("set_params", [{"body_mass": np.full(5, 2.0)}, None])
        play(env, 10)
        env.callmethod("set_params", [None, {"gravity": [0, 0, -3]}])
        for state, expected in ((get_state(env), play(env, 20)), plain):
            set_state(other, state)
            assert play(other, 20) == expected


def test_a_mujoco_model_that_the_env_has_changed_is_saved():
    with batchenv.make("Hopper-v5", 1, 0, 0) as env, batchenv.make("Hopper-v5", 1, 0, 0) as other:
        (model,) = env.callmethod("model")
        model.body_mass[2] *= 2
        model.opt.gravity[2] = -3
        set_state(other, get_state(env))
        assert play(other, 30) == play(env, 30)


def test_the_agents_of_a_game_stay_together(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    with batchenv.make("native/gridworld:Rendezvous", 4, 0) as env:
        state, ob = get_state(env), env.observe()[1]
        with pytest.raises(ValueError, match="agents of one game"):
            set_state(env, state, source=[0, 0, 2, 3])
        set_state(env, state, source=[2, 3, 2, 3])
        assert (env.observe()[1]["view"] == ob["view"][[2, 3, 2, 3]]).all()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda w: batchenv.make("Pendulum-v1", 2, 0, w, g=2.0), r"g=2\.0"),
        (lambda w: batchenv.make("Pendulum-v1", 2, 0, w, g=batchenv.per_row([9.0, 2.0])), "row 1"),
        (lambda w: batchenv.make("Pendulum-v1", 3, 0, w, g=9.0), "source="),
        (lambda w: batchenv.make("CartPole-v1", 2, 0, w), "float32"),
        (lambda w: batchenv.make("native/Pendulum-v1", 2, 0, w), "Gymnasium envs"),
        (
            lambda w: wrappers.TimeLimit(batchenv.make("Pendulum-v1", 2, 0, w, g=9.0), 5),
            "TimeLimit",
        ),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(other, words, workers):
    with batchenv.make("Pendulum-v1", 2, 5, 0, g=9.0) as env:
        state = get_state(env)
    with other(workers) as env, other(0) as untouched:
        with pytest.raises(ValueError, match=words):
            set_state(env, state)
        assert play(env, 5) == play(untouched, 5)


@pytest.mark.parametrize("source", [[0], [0, 2], [-1, 0], [0.0, 1.0], [True, False], "ab"])
def test_a_wrong_source_is_refused(source):
    env = CountingEnv(2)
    with pytest.raises(ValueError, match="from 0 to 1"):
        set_state(env, get_state(env), source)


@pytest.mark.parametrize("workers", [0, 2])
def test_box2d_is_refused_by_name_and_goes_on(workers):
    with batchenv.make("LunarLander-v3", 2, 0, workers) as env:
        with pytest.raises(ValueError, match="LunarLander cannot be saved.*Box2D"):
            get_state(env)
        assert len(set(play(env, 3))) == 3


def test_another_librarys_batch_is_refused_by_name():
    vector = gymnasium.make_vec("CartPole-v1", 2, "sync")
    env = batchenv.FromGymnasiumVectorEnv(vector)
    with env, pytest.raises(ValueError, match="FromGymnasiumVectorEnv cannot be saved"):
        get_state(env)


class Counter(batchenv.Wrapper, changes="rewards"):
    def __init__(self, env):
        super().__init__(env)
        self.counts = np.zeros(env.num, np.float32)

    def act(self, ac):
        self.counts += ac
        self.env.act(ac)

    def observe(self):
        return self.counts.copy(), *self.env.observe()[1:]


def test_what_a_wrapper_has_not_declared_is_saved_whole_and_is_not_forked():
    env, other = Counter(CountingEnv(2)), Counter(CountingEnv(2))
    env.act([1, 0])
    with pytest.raises(ValueError, match="row_state='counts'"):
        set_state(other, get_state(env), source=[0, 0])
    set_state(other, get_state(env))
    assert other.observe()[0].tolist() == [1, 0]


def test_a_wrapper_that_forgets_its_state_fails_conformance():
    class Forgetful(batchenv.StepWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.age = np.zeros(env.num)

        def on_step(self, step):
            self.age += 1

    check_conformance(lambda: envs.Boredom(CountingEnv(3)))
    with pytest.raises(AssertionError, match="row_state='age'"):
        check_conformance(lambda: Forgetful(CountingEnv(3)))


def test_statistics_inside_workers_need_as_many_workers():
    def make(workers):
        return batchenv.PoolEnv(
            lambda rows: wrappers.NormalizeReward(CountingEnv(len(rows))), 4, workers
        )

    with make(2) as env, make(2) as alike, make(1) as fewer:
        play(env, 7)
        with pytest.raises(ValueError, match="as many workers"):
            set_state(fewer, get_state(env))
        with pytest.raises(ValueError, match="as many workers"):
            set_state(env, get_state(fewer))
        set_state(alike, get_state(env))
        assert play(alike, 9) == play(env, 9)


def test_parts_of_several_kinds_and_a_thread_are_saved():
    def make():
        parts = [batchenv.make(id, 2, 0, 0) for id in ("CartPole-v1", "native/CartPole-v1")]
        return batchenv.AsynchronousWrapper(batchenv.ConcatEnv(parts))

    with make() as env, make() as other:
        play(env, 11)
        set_state(other, get_state(env))
        assert play(other, 50) == play(env, 50)
    env, other = (
        IdentityEnv(episode_len=5, delay_steps=2),
        IdentityEnv(episode_len=5, delay_steps=2, seed=4),
    )
    play(env, 3)
    set_state(other, get_state(env))
    assert play(other, 20) == play(env, 20)


def test_no_recorded_transition_spans_a_restore(tmp_path):
    with batchenv.TrajectoryRecorderWrapper(CountingEnv(episode_len=5), tmp_path) as env:
        env.act([1])
        state = get_state(env)
        play(env, 2)
        set_state(env, state)
        play(env, 9)
    episodes = batchenv.load_trajectories(tmp_path, unfinished=True)
    assert [x["ob"].tolist() for x in episodes] == [[0, 1, 2, 3, 4], [0, 1, 2], [1, 2, 3, 4]]


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_file_runs_code_only_if_it_is_trusted(tmp_path):
    game = envs.Plain()
    game.bomb = Bomb(tmp_path / "ran")
    env = batchenv.FromGymEnv(game, seed=0)
    get_state(env).save(tmp_path / "state")
    with pytest.raises(ValueError, match="trusted=True"):
        set_state(env, load_state(tmp_path / "state"))
    with zipfile.ZipFile(tmp_path / "crafted", "w") as archive:
        archive.writestr("format", "batchenv-state 1")
        archive.writestr("state.pickle", pickle.dumps(game.bomb))
    with pytest.raises(batchenv.RecordingError, match="trusted=True"):
        load_state(tmp_path / "crafted")
    assert not (tmp_path / "ran").exists()
    set_state(env, load_state(tmp_path / "state", trusted=True))
    assert (tmp_path / "ran").exists()


def test_a_damaged_file_is_refused_or_is_right(tmp_path):
    env = batchenv.make("CartPole-v1", 2, 0, 0)
    get_state(env).save(tmp_path / "state")
    expected, data = play(env, 5), (tmp_path / "state").read_bytes()
    rng, refusals = np.random.default_rng(0), 0
    for place in rng.integers(len(data), size=100).tolist():
        rest = bytes([data[place] ^ 16]) + data[place + 1 :] if place % 4 else b""
        (tmp_path / "bad").write_bytes(data[:place] + rest)
        try:
            set_state(env, load_state(tmp_path / "bad"))
        except batchenv.RecordingError as error:
            refusals += "bad" in str(error)
        else:
            assert play(env, 5) == expected
    assert refusals > 70


def test_version_1_still_loads():
    with envs.stack("plain", 9, 0) as env:
        set_state(env, load_state(ROOT / "tests/fixtures/state-v1"))
        with envs.stack("plain", 0, 0) as original:
            play(original, 25)
            np.testing.assert_allclose(env.observe()[1], original.observe()[1], rtol=1e-5)
            play(env, 30), play(original, 30)
            np.testing.assert_allclose(env.observe()[1], original.observe()[1], rtol=1e-5)


def _floats():
    return wrappers.TransformObservation(CountingEnv(2), np.float32)


COPIED = {
    "source": lambda: CountingEnv(2),
    "stack": lambda: wrappers.FrameStack(wrappers.EpisodeStatistics(CountingEnv(2)), 2),
    "normalizers": lambda: wrappers.NormalizeReward(wrappers.NormalizeObservation(_floats())),
    "clip": lambda: wrappers.ClipReward(wrappers.TimeLimit(CountingEnv(2), 2)),
    "images": lambda: wrappers.ResizeObservation(batchenv.testing.TimingEnv(), (8, 8)),
    "concat": lambda: batchenv.ConcatEnv([IdentityEnv(), IdentityEnv(seed=1)]),
}


@pytest.mark.sweep(keep=1)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_works_or_is_refused_with_a_pointer(duplicate):
    for make in COPIED.values():
        env = make()
        play(env, 4)
        other = duplicate(env)
        assert play(other, 9) == play(env, 9)
    for name in ("CartPole", "native Snake", "twin Ant", "procgen"):
        for workers in (0, 1):
            with envs.SOURCES[name](0, workers) as env, pytest.raises(TypeError, match="get_state"):
                duplicate(wrappers.TimeLimit(env, 3))


@pytest.mark.parametrize("workers", [0, 2])
def test_observe_is_never_stale_after_the_envs_own_set_state(workers):
    with envs.SOURCES["with methods"](0, workers) as env:
        states, before = env.callmethod("get_state"), env.observe()
        play(env, 3)
        env.callmethod("set_state", states)
        assert same(env.observe(), before)
        env.callmethod("set_state", [{"place": 17}] * 4)
        with pytest.raises(ValueError, match="batchenv.set_state"):
            env.observe()
        env.act([1] * 4)
        assert env.observe()[1].tolist() == [[36]] * 4
    with batchenv.make("Hopper-v5", 2, 0, workers) as env:
        env.callmethod("set_state", np.full((2, 6), 0.5), np.ones((2, 6)))
        with pytest.raises(ValueError, match="batchenv.set_state"):
            env.observe()
        assert [data.tolist() for data in env.callmethod("state_vector")] == [
            [0.5] * 6 + [1] * 6
        ] * 2


def test_an_attribute_that_cannot_be_saved_is_named():
    game = envs.Plain()
    game.feed = threading.Event()
    with pytest.raises(ValueError, match="Plain cannot be saved.*'feed'"):
        get_state(batchenv.FromGymEnv(game, seed=0))


def test_a_state_cannot_change_a_wrappers_settings():
    with batchenv.make("CartPole-v0", workers=0) as short, batchenv.make("CartPole-v1") as env:
        with pytest.raises(ValueError, match="max_episode_steps=200"):
            batchenv.set_state(env, batchenv.get_state(short))
        with pytest.raises(ValueError, match="source must"):
            batchenv.set_state(env, batchenv.get_state(env), source=[0, [1]])


def test_only_a_path_that_every_emulator_has_leads_to_the_video_chip():
    import ale_py

    from batchenv.interop import ale_state

    with ale_state.host.reading_own_memory() as read_memory:
        search = ale_state._MemorySearch(ale_py, read_memory)
        start = ale_state._address_of(search._ale)
        true_path = next(search._paths_to_chip(start))
        # Stale memory, early in the system, seems to hold the chip.
        stale = np.array([0, 0, ale_state._follow(start, true_path)])
        system, read = ale_state._word(start), search._words
        search._words = lambda at, count: (
            [stale.ctypes.data, *read(at, count)[1:]] if at == system else read(at, count)
        )
        assert next(search._paths_to_chip(start)) == true_path
