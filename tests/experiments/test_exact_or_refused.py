"""A checkpoint of any env resumes exactly or is refused, and saving it leaves no trace."""

import dataclasses
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import batchenv
from batchenv import get_state, load_state, set_state, wrappers
from batchenv.testing import CountingEnv
from tests import scripts
from tests.experiments import generated
from tests.experiments.stored import as_bytes, future

# `scripts/soak` asks for every game.
ALL_GAMES = "BATCHENV_ALL_GAMES" in os.environ


def through_a_file(env, tmp_path):
    get_state(env).save(tmp_path / "state")
    return load_state(tmp_path / "state")


def assert_resumes(env, other, tmp_path, steps=40):
    future(env, 13)
    future(other, 5, seed=4)
    state = through_a_file(env, tmp_path)
    expected = future(env, steps)
    for target in (other, env):
        set_state(target, state)
        assert future(target, steps) == expected


@pytest.mark.sweep
def test_generated_envs_resume_exactly_in_a_new_process(tmp_path):
    rng, names = random.Random(0), list(generated.ORDINARY)
    mixes = [[name] for name in names] + [rng.sample(names, rng.randint(2, 8)) for _ in range(12)]
    expected = []
    for index, mix in enumerate(mixes):
        with generated.make(mix, 0) as env:
            future(env, 1 + rng.randrange(30))
            state = get_state(env)
            state.save(tmp_path / str(index))
            expected.append(future(env, 50))
            set_state(env, state)
            assert future(env, 50) == expected[-1], mix
    program = f"""
import batchenv, json
from tests.experiments import generated, stored
for index, mix in enumerate({mixes}):
    with generated.make(mix, 5) as env:
        stored.future(env, 1 + index % 3 * 7, seed=3)
        batchenv.set_state(env, batchenv.load_state(f"{tmp_path}/{{index}}"))
        print(json.dumps(stored.future(env, 50)))
"""
    run = subprocess.run([sys.executable, "-c", program], cwd=scripts.ROOT, capture_output=True)
    found = list(map(json.loads, run.stdout.splitlines()))
    assert len(found) == len(mixes), run.stderr.decode()
    assert [mix for mix, a, b in zip(mixes, found, expected, strict=True) if a != b] == []


@pytest.mark.parametrize("name", generated.HIDDEN)
def test_state_that_is_outside_the_attributes_is_refused_and_the_env_goes_on(name):
    names = [*random.Random(name).sample(list(generated.ORDINARY), 2), name]
    with generated.make(names, 0) as env:
        future(env, 3)
        with pytest.raises(ValueError, match="Generated cannot be saved"):
            get_state(env)
        assert len(set(future(env, 3))) == 3


def test_pybullet_is_refused_until_its_env_has_methods(workers, tmp_path):
    env = batchenv.vectorize_gym(2, generated.Ball, seed=0, workers=workers)
    with env, pytest.raises(ValueError, match="Ball cannot be saved exactly.*get_state"):
        get_state(env)
    with (
        batchenv.vectorize_gym(2, generated.BallWithMethods, seed=0, workers=workers) as env,
        batchenv.vectorize_gym(2, generated.BallWithMethods, seed=5, workers=0) as other,
    ):
        assert_resumes(env, other, tmp_path)


class Walk(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, curriculum=None, table=None):
        self.curriculum, self.table = curriculum, table

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.random()
        return np.array([self.x]), {}

    def step(self, ac):
        self.x += ac
        level = self.curriculum["level"] if self.curriculum else 0
        return np.array([self.x]), float(level), self.x > 9, False, {}


def walks(num=2, workers=0, seed=0, **kwargs):
    return batchenv.vectorize_gym(num, lambda: Walk(**kwargs), seed=seed, workers=workers)


def test_methods_that_leave_something_out_are_refused():
    class Forgetful(Walk):
        def get_state(self):
            return 0

        def set_state(self, state):
            pass

    with pytest.raises(ValueError, match="Forgetful cannot be saved exactly"):
        get_state(batchenv.FromGymEnv(Forgetful(), seed=0))


def test_a_batch_or_a_wrapper_of_a_users_is_proved_too(workers):
    class Noisy(batchenv.StepWrapper):
        def on_step(self, step):
            return step.rew + np.random.normal()

    class Counting(CountingEnv):
        def observe(self):
            rew, ob, first = super().observe()
            return rew + len(calls), ob, first

        def act(self, ac):
            calls.append(ac)
            super().act(ac)

    calls = []
    env = Noisy(batchenv.make("CartPole-v1", 2, 0, workers))
    with env, pytest.raises(ValueError, match="Noisy cannot be saved exactly.*np.random"):
        get_state(env)
    with pytest.raises(ValueError, match="Counting cannot be saved exactly"):
        get_state(Counting())


def test_the_proof_leaves_no_trace(tmp_path, capfd):
    made, counter = [], multiprocessing.Value("i", 0)

    class Chatty(Walk):
        def __init__(self):
            super().__init__()
            made.append(1)
            self.log = (tmp_path / "log").open("w", buffering=1)

        def step(self, ac):
            print("step")
            self.log.write("step\n")
            counter.value += 1
            with (tmp_path / "more").open("a") as file:
                file.write("step\n")
            return super().step(ac)

        def close(self):
            self.log.close()

    with batchenv.vectorize_gym(1, Chatty, seed=0, workers=0) as env, walks(1) as untouched:
        future(env, 3), future(untouched, 3)
        generators = as_bytes([np.random.get_state(), random.getstate()])
        get_state(env)
        assert as_bytes([np.random.get_state(), random.getstate()]) == generators
        files = {path.name: path.read_text() for path in tmp_path.iterdir()}
        assert files == {"log": "step\n" * 3, "more": "step\n" * 3}
        assert (capfd.readouterr().out, counter.value, made) == ("step\n" * 3, 3, [1])
        assert future(env, 20) == future(untouched, 20)


def test_an_env_that_refuses_illegal_moves_or_times_its_steps_is_saved(tmp_path):
    class Strict(Walk):
        def step(self, ac):
            if ac == 0 and self.x > 2:
                raise ValueError("illegal move")
            *results, _ = super().step(ac)
            return *results, {"at": __import__("time").perf_counter()}

    env = batchenv.FromGymEnv(gymnasium.wrappers.RecordEpisodeStatistics(Strict()), seed=0)
    state, ob = get_state(env), env.observe()[1]
    env.act([1])
    set_state(env, state)
    assert env.observe()[1] == ob


@pytest.mark.parametrize("how", ["argument", "make", "set_attr"])
def test_an_env_still_follows_a_dict_that_it_shares(how, tmp_path):
    def make(curriculum):
        if how == "make":
            gymnasium.registry.pop("Walk-v0", None)
            gymnasium.register("Walk-v0", lambda **kwargs: Walk(**kwargs))
            return batchenv.make("Walk-v0", 2, 0, 0, curriculum=curriculum)
        env = walks(curriculum=curriculum if how == "argument" else None)
        if how == "set_attr":
            env.callmethod("set_attr", ["curriculum"] * 2, [curriculum] * 2)
        return env

    first, second = {"level": 1}, {"level": 1}
    env = make(first)
    first["level"] = 3
    state = through_a_file(env, tmp_path)
    first["level"] = 4
    for target, curriculum in ((env, first), (make(second), second)):
        set_state(target, state)
        assert curriculum == {"level": 3}
        curriculum["level"] = 5
        target.act([0, 0])
        assert target.observe()[0].tolist() == [5, 5]
    gymnasium.registry.pop("Walk-v0", None)


def test_a_table_that_rows_share_is_stored_once_and_stays_shared(tmp_path):
    table = np.random.default_rng(0).random(250_000)
    env = walks(32, table=table)
    set_state(env, through_a_file(env, tmp_path))
    assert (tmp_path / "state").stat().st_size < 1.2 * table.nbytes
    assert all(each is table for each in env.callmethod("table"))


def test_a_restore_never_writes_one_setting_over_another():
    easy, hard = {"level": 1}, {"level": 9}
    with pytest.raises(ValueError, match="made with a different curriculum"):
        set_state(walks(curriculum=hard), get_state(walks(curriculum=easy)))
    env = walks()
    env.callmethod("set_attr", ["curriculum"] * 2, [easy, hard])
    set_state(env, get_state(env), source=[0, 0])
    env.act([0, 0])
    assert env.observe()[0].tolist() == [1, 1]
    assert (easy, hard) == ({"level": 1}, {"level": 9})


def test_rows_that_change_what_they_share_cannot_be_placed_apart():
    class Counting(Walk):
        def step(self, ac):
            self.curriculum["level"] += 1
            return super().step(ac)

    def make(workers):
        curriculum = {"level": 0}
        return batchenv.vectorize_gym(4, lambda: Counting(curriculum), seed=0, workers=workers)

    with make(0) as together, make(2) as apart:
        future(together, 3), future(apart, 3)
        for env, other in ((together, apart), (apart, together)):
            with pytest.raises(ValueError, match="as many rows and workers"):
                set_state(other, get_state(env))


def test_a_shared_model_is_never_replaced_by_a_copy():
    import torch

    model = torch.nn.Linear(1, 1)

    def reward(_):
        return model(torch.ones(1)).item()

    env = batchenv.FromGymEnv(gymnasium.wrappers.TransformReward(Walk(), reward), seed=0)
    state, weight = get_state(env), model.weight
    set_state(env, state)
    weight.data += 1
    with pytest.raises(ValueError, match="restore it first"):
        set_state(env, state)
    assert model.weight is weight


def atari_games():
    if not ALL_GAMES:
        return ["Qbert", "JourneyEscape"]
    import ale_py  # noqa: F401

    ids = [id for id in gymnasium.registry if id.startswith("ALE/") and id.endswith("-v5")]
    return [id[4:-3] for id in ids]


@pytest.mark.parametrize("game", atari_games())
def test_an_atari_game_is_exact_at_boundaries_and_with_its_sound(game):
    options = {"workers": 0, "sound_obs": True}
    with (
        batchenv.make(f"ALE/{game}-v5", 1, 0, **options) as env,
        batchenv.make(f"ALE/{game}-v5", 1, 1, **options) as other,
    ):
        for trial, steps in enumerate([90, 5, 5, 90, 5, 5, 5]):
            state, expected = get_state(env), future(env, steps, trial)
            future(other, 4, seed=9)
            set_state(other, state)
            assert future(other, steps, trial) == expected
            if trial == 2:
                set_state(other, get_state(env))
                batchenv.reset(env), batchenv.reset(other)
                assert as_bytes(env.observe()) == as_bytes(other.observe())


def test_another_atari_game_is_refused():
    import ale_py

    pong, boxing = (
        batchenv.FromGymEnv(ale_py.AtariEnv(game, full_action_space=True), seed=0)
        for game in ("pong", "boxing")
    )
    with pytest.raises(ValueError, match="another Atari game"):
        set_state(boxing, get_state(pong))


def test_all_of_a_mujoco_model_and_its_contact_forces_are_saved(tmp_path):
    import mujoco

    def forces(env):
        (model,), (data,), found = env.callmethod("model"), env.callmethod("data"), []
        for contact in range(data.ncon):
            found.append(np.zeros(6))
            mujoco.mj_contactForce(model, data, contact, found[-1])
        return np.array(found)

    with batchenv.make("Hopper-v5", 1, 0, 0) as env, batchenv.make("Hopper-v5", 1, 1, 0) as other:
        (model,) = env.callmethod("model")
        model.body_gravcomp[1:] = 0.5
        mujoco.mj_setConst(model, mujoco.MjData(model))
        assert_resumes(env, other, tmp_path)
        while not forces(env).any():
            env.act(np.zeros((1, 3)))
        batchenv.reset(other)
        set_state(other, get_state(env))
        assert as_bytes(forces(other)) == as_bytes(forces(env))


@pytest.mark.parametrize("accelerate", [False, True])
def test_a_state_keeps_its_model_when_the_xml_is_edited(accelerate, tmp_path, monkeypatch):
    import mujoco

    text = (Path(gymnasium.__file__).parent / "envs/mujoco/assets/hopper.xml").read_text()

    def make(xml):
        (tmp_path / "hopper.xml").write_text(xml)
        path = str(tmp_path / "hopper.xml")
        return batchenv.make("Hopper-v5", 2, 0, 0, accelerate=accelerate, xml_file=path)

    edited = text.replace('size="0.05', 'size="0.07').replace('gear="200.0"', 'gear="90"')
    with make(text) as env, make(edited) as other:
        assert future(env, 3) != future(other, 3)
        assert_resumes(env, other, tmp_path, steps=90)
    monkeypatch.setattr(mujoco, "__version__", "99.0")
    with make(text) as env, pytest.raises(ValueError, match="this is 99.0"):
        set_state(env, load_state(tmp_path / "state"))


@pytest.mark.sweep(keep=1)
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("task", ["cheetah-run", "finger-spin", "reacher-hard"])
def test_dm_control_loads_as_it_is(task, tmp_path):
    id = f"shimmy:dm_control/{task}-v0"
    with (
        batchenv.make(id, 1, 0, 0, max_episode_steps=25) as env,
        batchenv.make(id, 1, 1, 0, max_episode_steps=25) as other,
    ):
        assert_resumes(env, other, tmp_path)


def test_a_monitor_with_a_file_goes_on_in_its_own_file(tmp_path):
    from stable_baselines3.common.monitor import Monitor

    def make(name):
        return batchenv.FromGymEnv(Monitor(Walk(), str(tmp_path / name)), seed=0)

    with make("a") as env, make("b") as other:
        future(env, 5)
        set_state(other, through_a_file(env, tmp_path))
        assert future(other, 70) == future(env, 70)
    a, b = ((tmp_path / f"{x}.monitor.csv").read_text().splitlines()[2:] for x in "ab")
    assert [line.split(",")[:2] for line in a] == [line.split(",")[:2] for line in b] != []


def pendulum():
    return batchenv.make("Pendulum-v1", 2, 0, 0)


@pytest.mark.parametrize(
    ("wrap", "saved", "other", "words"),
    [
        (wrappers.TimeLimit, 100, 20, "max_episode_steps=100.*max_episode_steps=20"),
        (wrappers.NormalizeReward, 0.99, 0.9, "gamma=0.99"),
        (wrappers.NormalizeObservation, 1e-8, 1e-4, "epsilon"),
        (wrappers.ClipReward, -1, -2, "ClipReward"),
        (wrappers.RescaleAction, -1, 0, "bounds"),
        (wrappers.EpisodeID, 5, 6, "episode_limit"),
        (wrappers.TransformObservation, lambda ob: ob * 2, lambda ob: ob * 3, "func"),
    ],
)
def test_a_wrapper_with_other_settings_is_refused(wrap, saved, other, words):
    state = get_state(wrap(pendulum(), saved))
    set_state(wrap(pendulum(), saved), state)
    with pytest.raises(ValueError, match=words):
        set_state(wrap(pendulum(), other), state)


def test_a_normalizer_that_was_frozen_stays_so():
    env, other = (wrappers.NormalizeObservation(pendulum()) for _ in range(2))
    future(env, 5)
    env.frozen = True
    set_state(other, get_state(env))
    assert other.frozen and future(other, 9) == future(env, 9)


@pytest.mark.parametrize("accelerate", [False, True])
def test_arguments_are_compared_by_value(accelerate):
    def lake(hole):
        desc = np.full((32, 32), "F", "c")
        desc[0, 0], desc[-1, -1], desc[hole] = "S", "G", "H"
        return batchenv.make("FrozenLake-v1", 1, 0, 0, accelerate=accelerate, desc=desc)

    def swing(**kwargs):
        return batchenv.make("Pendulum-v1", 1, 0, 0, accelerate=accelerate, **kwargs)

    with pytest.raises(ValueError, match="another desc"):
        set_state(lake((15, 16)), get_state(lake((16, 15))))
    for saved, other in ((swing(g=np.float64(9.8)), swing(g=9.8)), (swing(), swing(g=10))):
        future(saved, 3)
        set_state(other, get_state(saved))
        assert future(other, 5) == future(saved, 5)


def test_a_set_of_strings_is_the_same_argument_in_another_process(tmp_path):
    source = """
        import batchenv, gymnasium, os
        from gymnasium.envs.classic_control import CartPoleEnv

        class Tagged(CartPoleEnv):
            def __init__(self, tags):
                super().__init__()
                self.tags = tags

        gymnasium.register("Tagged-v0", Tagged)
        env = batchenv.make("Tagged-v0", workers=0, tags=set("abcdefgh"))
        if os.path.exists("state"):
            batchenv.set_state(env, batchenv.load_state("state"))
        batchenv.get_state(env).save("state")
        print(env.observe()[1])
    """
    runs = [scripts.run(source, tmp_path, env={**os.environ, "PYTHONHASHSEED": x}) for x in "12"]
    assert runs[0] == runs[1]


def test_a_newer_version_keeps_the_attributes_and_arguments_that_it_has_gained(monkeypatch):
    @dataclasses.dataclass
    class Motor:
        power: float = 1.0

    def make():
        game = Walk()
        game.motor = Motor()
        return gymnasium.wrappers.RecordEpisodeStatistics(game, buffer_length=7)

    old = make()
    old._saved_kwargs = {}  # as in Gymnasium 1.2
    env = batchenv.FromGymEnv(old, seed=0)
    future(env, 4)
    new = make()
    new.unwrapped.bonus = new.unwrapped.motor.gear = 3
    other = batchenv.FromGymEnv(new, seed=1)
    set_state(other, get_state(env))
    assert new.unwrapped.bonus == new.unwrapped.motor.gear == 3
    assert future(other, 30) == future(env, 30)


def test_an_untrusted_state_can_name_a_function_but_not_call_it(tmp_path):
    calls = []

    class Caller:
        def __reduce__(self):
            return game.notify, ()

    game = Walk()
    game.notify = lambda: calls.append(1)
    env = batchenv.FromGymEnv(game, seed=0)
    get_state(env)
    game.caller = Caller()
    with pytest.raises(ValueError, match="trusted=True"):
        set_state(env, through_a_file(env, tmp_path))
    assert not calls


def test_the_next_save_removes_what_a_killed_one_has_left(tmp_path):
    source = """
        import batchenv, os, signal
        os.fsync = lambda fd: os.kill(os.getpid(), signal.SIGKILL)
        batchenv.get_state(batchenv.testing.CountingEnv()).save("state")
    """
    subprocess.run([sys.executable, "-c", "if 1:" + source], cwd=tmp_path)
    assert [path.suffix for path in tmp_path.iterdir()] == [".tmp"]
    get_state(CountingEnv()).save(tmp_path / "state")
    assert [path.name for path in tmp_path.iterdir()] == ["state"]


BUSY_STACKS = {
    "twin": lambda: wrappers.NormalizeObservation(
        wrappers.TimeLimit(batchenv.make("CartPole-v1", 4, 0, accelerate=True), 9)
    ),
    "bare twin": lambda: batchenv.make("Hopper-v5", 2, 0, accelerate=True),
    "in-process": lambda: batchenv.make("CartPole-v1", 4, 0, 0),
    "pool": lambda: batchenv.make("CartPole-v1", 4, 0, 2),
}


@pytest.mark.parametrize("name", BUSY_STACKS)
@pytest.mark.parametrize("by", ["signal", "thread"])
def test_a_save_beside_a_running_loop_is_whole_or_shows_the_way(name, by):
    states, refusals, is_over = [], [], threading.Event()

    def save(*_):
        try:
            states.append(get_state(env))
        except ValueError as error:
            refusals.append(str(error))

    def keep_saving():
        while not is_over.wait(0.002):
            save()

    def step(env):
        env.act(np.zeros((env.num, *env.ac_space.shape), env.ac_space.eltype.dtype_name))
        return as_bytes(env.observe())

    with BUSY_STACKS[name]() as env, BUSY_STACKS[name]() as other:
        shown = [as_bytes(env.observe())]
        saver = threading.Thread(target=keep_saving if by == "thread" else None)
        before = signal.signal(signal.SIGPROF, save)
        try:
            saver.start()
            signal.setitimer(signal.ITIMER_PROF, 0.002 * (by == "signal"), 0.002)
            while len(states) + len(refusals) < 20 and len(shown) < 20_000:
                shown.append(step(env))
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.signal(signal.SIGPROF, before)
            is_over.set()
            saver.join()
        assert [as_bytes(other.observe())] + [step(other) for _ in shown[1:]] == shown
        shown += [step(env) for _ in range(3)]
        assert all("Set a flag" in refusal for refusal in refusals)
        assert by == "signal" or (states and not refusals)
        for state in states:
            set_state(other, state)
            time = shown.index(as_bytes(other.observe()))
            assert [step(other) for _ in range(3)] == shown[time + 1 : time + 4]
