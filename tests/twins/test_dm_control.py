"""dm_control's twins give Shimmy's results, and the suite's own time steps."""

import functools
import os

import gymnasium
import numpy as np
import pytest

import batchenv
from batchenv import EnvError, explain
from batchenv.recorders.replay import replay
from tests import scripts
from tests.interop.test_lifting import (
    CLEANRL,
    expect_equal,
    hand_over,
    maker,
    save_wander_and_restore,
)
from tests.twins.beside import play

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN", "ignore::DeprecationWarning")

# One of each class, and of each branch in it. The sweep has all the others.
TASKS = [
    "acrobot-swingup",
    "acrobot-swingup_sparse",
    "ball_in_cup-catch",
    "cartpole-balance_sparse",
    "cartpole-swingup",
    "cheetah-run",
    "finger-spin",
    "finger-turn_easy",
    "fish-upright",
    "fish-swim",
    "hopper-stand",
    "hopper-hop",
    "humanoid-stand",
    "humanoid-walk",
    "manipulator-bring_ball",
    "pendulum-swingup",
    "point_mass-easy",
    "reacher-easy",
    "swimmer-swimmer6",
    "walker-stand",
    "walker-walk",
    "quadruped-run",
    "dog-trot",
]
OTHERS = [
    "cartpole-balance",
    "cartpole-swingup_sparse",
    "cartpole-two_poles",
    "cartpole-three_poles",
    "dog-stand",
    "dog-walk",
    "dog-run",
    "finger-turn_hard",
    "humanoid-run",
    "humanoid-run_pure_state",
    "manipulator-bring_peg",
    "manipulator-insert_ball",
    "manipulator-insert_peg",
    "point_mass-hard",
    "quadruped-walk",
    "reacher-hard",
    "swimmer-swimmer15",
    "walker-run",
]


@pytest.fixture(autouse=True)
def shimmy():
    import shimmy  # noqa: F401


def id_of(task):
    return f"dm_control/{task}-v0"


def short(task, seconds, wrappers=()):
    return maker(id_of(task), wrappers, task_kwargs={"time_limit": seconds})


def test_the_lists_have_every_benchmark():
    from dm_control import suite

    assert {*TASKS, *OTHERS} > {f"{domain}-{task}" for domain, task in suite.BENCHMARKING}


@pytest.mark.sweep(keep=3)
@pytest.mark.parametrize("task", TASKS)
def test_short_episodes(task):
    summary, _ = play(short(task, 0.6), 70, mode="NextStep")
    assert "the twin of" in summary


@pytest.mark.sweep
@pytest.mark.parametrize("task", [*TASKS, *OTHERS])
def test_whole_episodes(task):
    assert "the twin of" in play(maker(id_of(task), []), 1010)[0]


def swing_up(core):
    """Pump energy into the pendulum, and then hold it upright."""
    data = core.physics.data
    angle, speed = (data.qpos[0] + np.pi) % (2 * np.pi) - np.pi, data.qvel[0]
    if abs(angle) < 0.2:
        return np.clip([-20 * angle - 4 * speed], -1, 1)
    energy = 0.5 * 0.251 * speed**2 + 4.905 * (np.cos(angle) - 1)
    return np.clip([-5 * energy * np.sign(speed + 1e-9)], -1, 1)


def balance(core):
    (x, angle), (speed, turning) = core.physics.data.qpos, core.physics.data.qvel
    return np.clip([0.2 * x + 0.4 * speed + 6 * angle + 1.5 * turning], -1, 1)


@pytest.mark.parametrize(
    ("task", "policy"), [("pendulum-swingup", swing_up), ("cartpole-balance_sparse", balance)]
)
def test_agents_that_get_somewhere(task, policy):
    assert play(maker(id_of(task), []), 1020, policy)[1].sum(axis=0).min() > 300


def test_wrappers_checkpoints_and_a_hand_over():
    events = {10: save_wander_and_restore, 25: save_wander_and_restore, 50: hand_over}
    summary, _ = play(short("reacher-easy", 0.4, CLEANRL), 70, events=events)
    assert "the real" in summary


def test_a_flat_observation():
    play(maker(id_of("walker-walk"), [], environment_kwargs={"flat_observation": True}), 10)


def test_to_dm_env_gives_the_suites_own_time_steps():
    from dm_control import suite

    theirs = suite.load("walker", "walk", {"random": 5, "time_limit": 0.25})
    batch = batchenv.make(id_of("walker-walk"), seed=5, task_kwargs={"time_limit": 0.25})
    ours = batchenv.ToDmEnv(batch)
    assert list(ours.observation_spec().items()) == list(theirs.observation_spec().items())
    assert ours.action_spec() == theirs.action_spec()
    for ac in np.random.default_rng(0).uniform(-1, 1, (25, 6)):
        mine, expected = ours.step(ac), theirs.step(ac)
        assert mine[:3] == expected[:3] and list(mine.observation) == list(expected.observation)
        np.testing.assert_equal(dict(mine.observation), dict(expected.observation))
    assert "the twin of" in explain(batch)


def test_an_invalid_state_raises_as_in_the_real_env():
    with batchenv.make(id_of("cheetah-run"), 3, 0, accelerate=True) as env:
        ac = np.zeros((3, 6))
        ac[1, 0] = np.nan
        with pytest.raises(EnvError, match="row 1: the physics state is invalid.*BADCTRL"):
            env.act(ac)
        batchenv.reset(env)
        env.act(np.zeros((3, 6)))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (functools.partial(gymnasium.make, id_of("quadruped-fetch")), "has no twin"),
        (maker(id_of("cheetah-run"), [], visualize_reward=True), "visualize_reward"),
    ],
)
def test_other_tasks_take_the_plain_path(make, words):
    assert words in play(make, 2, runs="the real")[0]


def test_the_ids_need_no_import_and_cameras_give_the_real_pixels(tmp_path):
    source = """
        import batchenv, numpy as np
        size = {"width": 64, "height": 48}
        cameras = {
            "dm_control/cartpole-swingup-v0": {"render_kwargs": {**size, "camera_id": 0}},
            "Hopper-v5": {**size, "camera_name": "track"},
        }
        for id, camera in cameras.items():
            options = dict(wrappers=["AddRenderObservation"], max_episode_steps=3, **camera)
            twin = batchenv.make(id, 2, 0, render_mode="rgb_array", accelerate=True, **options)
            real = batchenv.make(id, 2, 0, 0, render_mode="rgb_array", **options)
            for _ in range(5):
                for env in (twin, real):
                    env.act(np.ones((2, *env.ac_space.shape)))
                assert (twin.observe()[1] == real.observe()[1]).all()
                assert (twin.ending().ob == real.ending().ob).all()
            pixels = twin.observe()[1]
            print(pixels.shape, pixels.std() > 10, "the twin of" in repr(twin))
            twin.close()
            real.close()
    """
    output = scripts.run(source, tmp_path, env={**os.environ, "MUJOCO_GL": "egl"})
    assert output.count("(2, 48, 64, 3) True True") == 2


@pytest.mark.parametrize("accelerate", [True, False])
def test_a_twin_and_the_real_env_read_each_others_files(accelerate, tmp_path):
    one, other = (
        batchenv.make(id_of("finger-turn_easy"), 2, 0, 0, accelerate=flag)
        for flag in (accelerate, not accelerate)
    )
    actions = np.random.default_rng(0).uniform(-1, 1, (20, 2, 2))
    with batchenv.TrajectoryRecorderWrapper(one, tmp_path / "episodes") as recorder:
        for ac in actions[:10]:
            recorder.act(ac)
        batchenv.get_state(one).save(tmp_path / "state")
        batchenv.set_state(other, batchenv.load_state(tmp_path / "state"))
        for ac in actions[10:]:
            recorder.act(ac)
            other.act(ac)
        expect_equal(other.observe(), recorder.observe())
    assert replay(tmp_path / "episodes", accelerate=not accelerate).steps == 40
