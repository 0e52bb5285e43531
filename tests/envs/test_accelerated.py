"""A twin beside the real env, which is the oracle for every value."""

import contextlib
import ctypes
import json
import math
import os

import gymnasium
import minigrid  # noqa: F401
import numpy as np
import pytest

import batchenv
from batchenv import BatchEnvError, EnvError, per_row
from batchenv.cli import main
from batchenv.core.random_actions import random_actions
from batchenv.core.snapshot import same
from batchenv.recorders.replay import replay
from batchenv.testing import check_conformance
from batchenv.twins import releases, self_check, table
from batchenv.twins.table import whole_twin_of
from benchmarks import minigrid_solver
from tests import scripts
from tests.needs import need

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")
IDS = [id for id, spec in gymnasium.registry.items() if whole_twin_of(spec)]
GRIDS = [id for id in IDS if id.startswith("MiniGrid")]


def look(env):
    seen = [env.observe(), env.ending(), env.get_info(), env._backend.buffers.exact_rew.copy()]
    return [*seen, env._backend.buffers.exact_truncated & seen[0][2]]


def compare(id, steps, policy=None, num=3, options=None, twin_options=None, **kwargs):
    """Play both with ``policy(real env, observation)``, and give the rewards that ended episodes,
    and the lengths of those."""
    real = batchenv.make(id, num, 7, 0, **kwargs)
    twin = batchenv.make(id, num, 7, accelerate=True, **kwargs, **twin_options or {})
    rng, endings, lengths = np.random.default_rng(0), [], np.zeros(num, int)
    with real, twin:
        assert (twin.ob_space, twin.ac_space) == (real.ob_space, real.ac_space)
        actions = random_actions(real.ac_space, num, 0)
        for step in range(steps):
            expected = look(real)
            assert same(expected, look(twin)), (step, expected, look(twin))
            rew, ob, first = expected[0]
            endings += zip(rew[first & (lengths > 0)], lengths[first & (lengths > 0)], strict=True)
            lengths = np.where(first, 1, lengths + 1)
            ac = next(actions)
            for row in range(num if policy and rng.random() < 0.95 else 0):
                ac[row] = policy(
                    real._backend.rows[row].env.unwrapped, real._backend.ob_layout.row(ob, row)
                )
            if step in (steps - 30, steps - 29, steps - 15):
                for env in (real, twin):
                    seed = 2**40 if step == steps - 15 else None
                    batchenv.reset(env, seed, np.arange(num) % 2 == 0, options=options)
            else:
                real.act(ac)
                twin.act(ac)
    return endings


def test_every_family_has_its_twins():
    assert len(GRIDS) >= 55 and len([id for id in IDS if id.endswith("-v5")]) == 11


@pytest.mark.sweep(keep=9)
@pytest.mark.parametrize("id", [id for id in IDS if id not in GRIDS])
def test_random_actions(id):
    assert len(compare(id, 330, max_episode_steps=90)) >= 6


@pytest.mark.sweep(keep=1)
@pytest.mark.xdist_group("minigrid")
@pytest.mark.parametrize("id", GRIDS)
def test_minigrid_at_random_and_with_a_solver(id):
    compare(id, 70, max_episode_steps=9, num=2)
    steps = 250 if any(word in id for word in ("16x16", "R3", "Multi", "FourRooms")) else 110
    endings = compare(id, steps, lambda game, ob: minigrid_solver.choose(game), num=2)
    assert any(rew > 0 for rew, _ in endings)


def toward_the_destination(taxi, state):
    row, column, passenger, destination = taxi.decode(state)
    target = taxi.locs[destination if passenger == 4 else passenger]
    if (row, column) == target:
        return 5 if passenger == 4 else 4
    if column != target[1]:  # only the middle row has no walls
        return int(row > 2) if row != 2 else 2 + (column > target[1])
    return int(row > target[0])


AGENTS = {
    "CartPole-v1": (lambda _, ob: int(ob @ [0.1, 0.5, 10, 2] > 0), 560, lambda r, n: n == 500),
    "Pendulum-v1": (lambda _, ob: 3 * np.sign(ob[2]), 240, lambda r, n: n == 200),
    "Acrobot-v1": (lambda _, ob: 2 * (ob[5] > 0), 400, lambda r, n: r == 0 and n < 370),
    "MountainCar-v0": (lambda _, ob: 2 * (ob[1] >= 0), 400, lambda r, n: n < 200),
    "MountainCarContinuous-v0": (lambda _, ob: ob[1] * 90 + 0.01, 900, lambda r, n: r > 99),
    "FrozenLake-v1": (lambda _, s: int("0333000031000210"[s]), 500, lambda r, n: r == 1),
    "CliffWalking-v1": (
        lambda _, s: 0 if s == 36 else 2 if s % 12 == 11 else 1,
        100,
        lambda r, n: n == 13,
    ),
    "Blackjack-v1": (lambda _, ob: int(ob[0] < 17), 600, lambda r, n: r == 1),
    "InvertedPendulum-v5": (lambda _, ob: ob @ [0.1, 5, 0.2, 0.6], 400, lambda r, n: n > 100),
    "Hopper-v5": (lambda _, ob: 0, 300, lambda r, n: n > 50),
}
TAXI = next(id for id in IDS if id.startswith("Taxi"))


@pytest.mark.sweep(keep=5)
@pytest.mark.parametrize("id", AGENTS)
def test_agents_that_get_somewhere(id):
    policy, steps, has_succeeded = AGENTS[id]
    assert any(has_succeeded(*ending) for ending in compare(id, steps, policy))


@pytest.mark.parametrize("kwargs", [{}, {"is_rainy": True, "fickle_passenger": True}])
def test_a_taxi_that_delivers(kwargs):
    assert any(rew == 20 for rew, _ in compare(TAXI, 400, toward_the_destination, **kwargs))


@pytest.mark.sweep(keep=1)
@pytest.mark.parametrize(
    ("id", "kwargs"),
    [
        ("CartPole-v1", {"sutton_barto_reward": True, "options": {"low": -0.2, "high": 0.1}}),
        ("Pendulum-v1", {"g": per_row([1.6, 9.81, 3]), "options": {"x_init": 0.5}}),
        ("Acrobot-v1", {"options": {"low": -3, "high": 3}}),
        (
            "MountainCarContinuous-v0",
            {"options": {"low": 0.4, "high": 0.6}, "goal_velocity": 0.001},
        ),
        ("FrozenLake-v1", {"desc": ["SFS", "HFG"], "success_rate": 0.7}),
        ("Blackjack-v1", {"sab": False, "natural": True}),
        ("MiniGrid-DoorKey-8x8-v0", {"size": per_row([5, 9, 12]), "agent_view_size": 5}),
        ("MiniGrid-KeyCorridorS3R2-v0", {"obj_type": "key", "max_steps": 20}),
        ("MiniGrid-FourRooms-v0", {"agent_pos": (2, 9), "goal_pos": (3, 9)}),
        ("HalfCheetah-v5", {"frame_skip": 2, "exclude_current_positions_from_observation": False}),
        ("Hopper-v5", {"terminate_when_unhealthy": False, "healthy_reward": 2}),
        ("Ant-v5", {"main_body": "aux_1", "include_cfrc_ext_in_observation": False}),
        ("Humanoid-v5", {"include_cvel_in_observation": False, "contact_cost_range": (0, 0.01)}),
    ],
)
def test_arguments_and_reset_options(id, kwargs):
    compare(id, 200, **kwargs)


@pytest.mark.sweep(keep=2)
@pytest.mark.parametrize(
    ("id", "num", "threads"),
    [("Walker2d-v5", 1, 1), ("Ant-v5", 7, 3), ("CartPole-v1", 131, 3), (GRIDS[0], 5, 2)],
)
def test_any_number_of_rows_and_threads(id, num, threads):
    compare(id, 80, num=num, twin_options={"threads": threads})


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize(
    "id", ["Pendulum-v1", "MountainCarContinuous-v0", "Acrobot-v1", "Hopper-v5", "FrozenLake-v1"]
)
def test_the_vector_adapter_gives_the_same_even_with_wide_actions(id, mode):
    def run(accelerate):
        env = batchenv.make(id, 3, 0, 0, accelerate=accelerate, max_episode_steps=40)
        with contextlib.closing(batchenv.ToGymnasiumVectorEnv(env, mode)) as envs:
            envs.action_space.seed(0)
            seen = [envs.reset(options={"low": -0.5, "high": -0.4})]
            for step in range(130):
                ac = envs.action_space.sample()
                if ac.dtype.kind == "f":
                    ac = ac.astype([np.float32, np.float64][step // 3 % 2]) * 1.3
                seen.append(envs.step(ac))
                if step == 7:
                    seen.append(envs.reset(options={"reset_mask": np.array([True, False, False])}))
            return seen

    for step, (theirs, ours) in enumerate(zip(run(False), run(True), strict=True)):
        assert same(theirs, ours), (step, theirs, ours)


@pytest.mark.sweep(keep=3)
@pytest.mark.parametrize(
    "id",
    [
        *("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"),
        *("FrozenLake-v1", "CliffWalking-v1", TAXI, "Blackjack-v1", "MiniGrid-DoorKey-5x5-v0"),
    ],
)
def test_frames(id):
    compare(id, 45, num=2, render_mode="rgb_array", max_episode_steps=12)


def test_text_frames():
    real, twin = (batchenv.make(TAXI, 2, 0, 0, "ansi", accelerate=flag) for flag in (False, True))
    for env in (real, twin):
        env.act([0, 2])
    assert twin.callmethod("render") == real.callmethod("render")


def test_mujoco_frames(tmp_path):
    from tests.desktop import Desktop

    source = """
        import mujoco, numpy as np, batchenv
        contacts = {int(mujoco.mjtVisFlag.mjVIS_CONTACTPOINT): True}
        options = {"width": 96, "height": 96, "visual_options": contacts}
        for id in ("Hopper-v5", "Reacher-v5"):
            frames = []
            for flag in (False, True):
                env = batchenv.make(id, 1, 0, 0, "rgb_array", accelerate=flag, **options)
                for step in range(3):
                    frames.append(env.get_info()[0]["rgb"])
                    for _ in range(7):  # by when the hopper has landed
                        env.act(np.full((1, *env.ac_space.shape), 0.1))
                env.close()
            print(np.array_equal(frames[:3], frames[3:]), (frames[0] != frames[2]).any())
    """
    desktop = Desktop()
    try:
        variables = {**os.environ, "DISPLAY": desktop.display}
        assert scripts.run(source, tmp_path, env=variables).split() == ["True"] * 4
    finally:
        desktop.stop()


@pytest.mark.sweep(keep=1)
@pytest.mark.parametrize("id", ["Hopper-v5", "Acrobot-v1", "MiniGrid-DoorKey-5x5-v0"])
@pytest.mark.parametrize("workers", [0, 2])
def test_conformance(id, workers):
    check_conformance(
        lambda: batchenv.make(id, 3, 0, workers, accelerate=True, max_episode_steps=9)
    )


def test_each_row_may_have_its_own_model():
    import mujoco

    games = [gymnasium.make("Humanoid-v5") for _ in range(2)]
    model = games[0].unwrapped.model
    masses, friction = [model.body_mass.copy(), model.body_mass * 1.5], model.geom_friction / 2
    twin = batchenv.make("Humanoid-v5", 2, 0, accelerate=True, body_mass=per_row(masses))
    twin.callmethod("set_params", [{"geom_friction": friction, "gravity": [0, 0, -5]}, None])
    with pytest.raises(BatchEnvError, match=r"row 1: params\['body_mass'\] holds -1.0"):
        twin.callmethod("set_params", body_mass=[masses[0], np.full_like(masses[0], -1)])

    def change(game, **fields):
        core = game.unwrapped
        for key, value in fields.items():
            getattr(core.model.opt if key == "gravity" else core.model, key)[:] = value
        mujoco.mj_setConst(core.model, core.data)

    change(games[1], body_mass=masses[1])
    obs, episodes = [game.reset(seed=row)[0] for row, game in enumerate(games)], 0
    for ac in [*zip(range(80), random_actions(twin.ac_space, 2, 0), strict=False)]:
        assert same(twin.observe()[1], np.array(obs))
        twin.act(ac[1])
        for row, game in enumerate(games):
            obs[row], reward, terminated, *_ = game.step(ac[1][row])
            assert twin.observe()[0][row] == np.float32(reward)
            if terminated and row == 0:
                change(game, geom_friction=friction, gravity=[0, 0, -5])
                episodes += 1
            obs[row] = game.reset()[0] if terminated else obs[row]
    assert episodes >= 2


def test_a_physics_error_names_its_row_and_a_reset_mends_it():
    with batchenv.make("Ant-v5", 3, 0, accelerate=True) as env:
        physics = env._backend._physics
        address = physics._library.mjb_expand(physics._batch, b"opt.integrator", None, None)
        integrators = physics._array(address, 1, ctypes.c_int)
        integrators[1] = 99
        with pytest.raises(EnvError, match="row 1: MuJoCo raised: .*integrator"):
            env.act(np.zeros((3, 8)))
        integrators[1] = integrators[0]
        batchenv.reset(env)
        env.act(np.zeros((3, 8)))
        assert not env.observe()[2].any()


@pytest.mark.parametrize("id", ["Hopper-v5", "MiniGrid-DoorKey-5x5-v0"])
@pytest.mark.parametrize("accelerate", [True, False])
def test_a_recording_of_one_replays_on_the_other(id, accelerate, tmp_path):
    source = batchenv.make(id, 2, 0, 0, accelerate=accelerate, max_episode_steps=15)
    with batchenv.TrajectoryRecorderWrapper(source, tmp_path) as env:
        for _, ac in zip(range(40), random_actions(env.ac_space, 2, 0), strict=False):
            env.act(ac)
    assert replay(tmp_path, accelerate=not accelerate).steps == 80


@pytest.mark.sweep(keep=1)
@pytest.mark.parametrize("id", ["CartPole-v1", "Hopper-v5"])
def test_ppo_ends_with_the_same_weights(id):
    from stable_baselines3 import PPO

    def train(accelerate):
        envs = batchenv.ToSB3VecEnv(batchenv.make(id, 4, workers=0, accelerate=accelerate))
        model = PPO("MlpPolicy", envs, n_steps=64, n_epochs=2, seed=0).learn(512)
        return [weight.detach().numpy() for weight in model.policy.parameters()]

    assert same(train(True), train(False))


@pytest.mark.parametrize(
    ("id", "kwargs", "words"),
    [
        ("LunarLander-v3", {}, "LunarLander-v3 has no twin"),
        ("FrozenLake-v1", {"map_name": None}, "does not depend on the seed"),
        ("MiniGrid-Empty-5x5-v0", {"size": 40}, "32 cells"),
        ("Hopper-v5", {"healthy_reward": per_row([1, 2])}, r"own \['healthy_reward'\]"),
        ("native/CartPole-v1", {}, "only a Gymnasium env"),
    ],
)
def test_what_has_no_twin_is_refused_or_runs_as_usual(id, kwargs, words):
    with pytest.raises(BatchEnvError, match=words):
        batchenv.make(id, 2, accelerate=True, **kwargs)
    with batchenv.make(id, 2, workers=0, accelerate="auto", **kwargs) as env:
        assert env.observe()[2].all() and not env._stack_traits.origin.is_accelerated


def test_a_twin_that_differs_is_refused_and_the_verdict_is_remembered(tmp_path, monkeypatch):
    from gymnasium.envs.classic_control import cartpole

    def nudged(env, action):
        env.gravity = math.nextafter(9.8, 10) + 1e-14
        return step(env, action)

    step = cartpole.CartPoleEnv.step
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(self_check.real_code, "code_of", lambda env: {})  # as if no code differed
    with monkeypatch.context() as patch:
        patch.setattr(cartpole.CartPoleEnv, "step", nudged)
        with pytest.raises(BatchEnvError, match="at step 1 of its self-check, the hidden state"):
            batchenv.make("CartPole-v1", accelerate=True)
    with pytest.raises(BatchEnvError, match="in the real env"):
        batchenv.make("CartPole-v1", accelerate=True)
    monkeypatch.setattr(self_check, "_surroundings", lambda: "a new release")
    assert batchenv.make("CartPole-v1", accelerate=True).observe()[2].all()


@pytest.mark.sweep
def test_the_commands_know_of_it(capsys):
    need("envpool")

    def result(*words):
        assert main([*words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    listed = set(result("list", "--accelerated"))
    assert listed > {*IDS, "BabyAI-BossLevel-v0"} and "LunarLander-v3" not in listed
    run = ["run", "CartPole-v1", "--num", "3", "--steps", "99", "--seed", "0"]
    usual, fast = result(*run, "--workers", "0"), result(*run, "--accelerate")
    assert (
        fast["accelerated"] and not usual["accelerated"] and fast["episodes"] == usual["episodes"]
    )
    report = result("bench", "CartPole-v1", "--num", "2", "--seconds", "0.05")
    rates = {entry["name"]: entry["steps_per_second"] for entry in report["results"]}
    assert rates["batchenv, accelerated"] and rates["EnvPool"]


@pytest.mark.parametrize(
    ("id", "arguments"),
    [
        ("Pendulum-v1", {"g": batchenv.per_row(np.array([10, 9.81, 3.3], "f4"))}),
        ("MiniGrid-LavaCrossingS9N1-v0", {"num_crossings": batchenv.per_row([1, -1, 2])}),
        ("FrozenLake-v1", {"render_mode": "rgb_array_list"}),
    ],
)
def test_a_twin_that_would_differ_in_a_later_row_or_frame_is_refused(id, arguments):
    with pytest.raises(ValueError, match="accelerated|twin"):
        batchenv.make(id, 3, 0, accelerate=True, **arguments)


@pytest.mark.parametrize(("installed", "words"), [("3.1.0", "3.1.0 is"), (None, "is unknown")])
def test_a_release_that_is_older_than_the_twins_rules_gets_no_twin(installed, words, monkeypatch):
    versions = {"minigrid": installed, "gymnasium": "1.10.0"}
    monkeypatch.setattr(releases, "_version_of", versions.get)
    with batchenv.make("BabyAI-GoToLocal-v0", 2, 0, accelerate="auto", workers=0) as env:
        assert "the real" in repr(env) and words in batchenv.explain(env)
    with pytest.raises(BatchEnvError, match=r"needs minigrid 3\.3 or newer"):
        batchenv.make("MiniGrid-Empty-5x5-v0", 2, 0, accelerate=True)
    assert not table.has_twin(gymnasium.spec("MiniGrid-Empty-5x5-v0"))
    assert table.has_twin(gymnasium.spec("CartPole-v1"))


def test_an_env_whose_extra_is_missing_is_not_listed_and_gives_its_librarys_advice(tmp_path):
    source = """
        sys.modules["networkx"] = None
        import batchenv, batchenv.cli
        batchenv.cli.main(["list", "--accelerated"])
        try:
            batchenv.make("MiniGrid-WFC-MazeSimple-v0")
        except batchenv.BatchEnvError as error:
            print("ERROR", error)
    """
    listed, _, error = scripts.run(source, tmp_path).partition("ERROR")
    assert "MiniGrid-Empty-5x5-v0" in listed and "WFC" not in listed and "minigrid[wfc]" in error
