"""A twin and its real env are interchangeable at any step."""

import copy

import gymnasium
import minigrid  # noqa: F401
import numpy as np
import pytest

import batchenv
from batchenv import BatchEnvError, get_state, load_state, set_state
from batchenv.twins.base import Twin
from benchmarks import minigrid_solver
from tests.experiments.stored import as_bytes, future
from tests.needs import need

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")

SMALL = [
    *("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"),
    *("FrozenLake-v1", "CliffWalking-v1", "Taxi-v4", "Blackjack-v1"),
]
MUJOCO = ["Hopper-v5", "Ant-v5", "Humanoid-v5", "Reacher-v5", "Pusher-v5"]
GRIDS = [
    f"MiniGrid-{name}-v0"
    for name in (
        *("DoorKey-5x5", "Dynamic-Obstacles-6x6", "Fetch-5x5-N2", "GoToDoor-5x5", "MemoryS7"),
        *("RedBlueDoors-6x6", "KeyCorridorS3R1", "Unlock", "UnlockPickup", "MultiRoom-N2-S4"),
        "LavaGapS5",
    )
]


def pair(id, num=3, seed=5, **kwargs):
    kwargs = {"workers": 0, "max_episode_steps": 23, **kwargs}
    return [batchenv.make(id, num, seed, accelerate=x, **kwargs) for x in (False, True)]


def is_twin(env):
    return isinstance(env._backend, Twin)


def play(real, twin, steps):
    """MiniGrid is played well, so that objects are carried and doors are opened."""
    rng = np.random.default_rng(steps)
    for _ in range(steps):
        ac = batchenv.types_np.sample(real.ac_space, (real.num,), rng)
        real.observe()
        for row, gym_row in enumerate(real._backend.rows):
            if hasattr(gym_row.env.unwrapped, "grid") and rng.random() < 0.8:
                ac[row] = minigrid_solver.choose(gym_row.env.unwrapped)
        real.act(ac)
        twin.act(ac)


def described(value):
    """An attribute as plain data. Where an object of MiniGrid lies is shown by its grid."""
    if hasattr(value, "encode") and not isinstance(value, str | type):
        return np.asarray(value.encode())
    if isinstance(value, np.random.Generator):
        return copy.deepcopy(value).integers(2**31, size=5, dtype=np.uint32)
    if type(value).__name__ == "MjData":
        names = ["qpos", "qvel", "qacc", "xpos", "cfrc_ext", "qacc_warmstart", "time", "ncon"]
        return [getattr(value, name) for name in names] + [value.contact.pos]
    if isinstance(value, list | tuple):
        return [described(item) for item in value]
    if type(value).__name__ in ("Room", "MultiRoom"):
        return described([value.top, value.size])
    return value.item() if isinstance(value, np.integer | np.bool_) else value


@pytest.mark.sweep(keep=5)
@pytest.mark.parametrize("id", [*SMALL, *MUJOCO, *GRIDS])
def test_a_real_env_that_is_written_has_every_attribute_of_one_that_ran(id):
    real, twin = pair(id)
    with real, twin:
        for steps in (0, 1, 6, 9, 11):
            play(real, twin, steps)
            real.observe(), twin.observe()
            for row in range(real.num):
                ran, written = real._backend.rows[row], twin._backend.real_row(row)
                assert written.attribute("_elapsed_steps") == ran.attribute("_elapsed_steps")
                own, expected = vars(written.env.unwrapped), vars(ran.env.unwrapped)
                assert own.keys() == expected.keys()
                for name in expected.keys() - {"model", "mujoco_renderer", "P"}:
                    if not name.endswith("space"):
                        values = described(own[name]), described(expected[name])
                        assert as_bytes(values[0]) == as_bytes(values[1]), name


@pytest.mark.sweep(keep=5)
@pytest.mark.parametrize("id", [*SMALL, *MUJOCO, *GRIDS])
def test_a_write_hands_over_in_mid_episode_and_states_load_both_ways(id, tmp_path):
    real, twin = pair(id)
    other_real, other_twin = pair(id, seed=99)
    with real, twin, other_real, other_twin:
        play(real, twin, 31)
        get_state(real).save(tmp_path / "real")
        get_state(twin).save(tmp_path / "twin")
        for env in (real, twin):
            env.callmethod("set_attr", ["note"] * 3, [1] * 3)
        expected = future(real, 40)
        assert not is_twin(twin) and future(twin, 40) == expected

        set_state(other_twin, load_state(tmp_path / "real"))
        assert future(other_twin, 40) == expected and is_twin(other_twin)
        for env in (other_real, twin):
            set_state(env, load_state(tmp_path / "twin"))
            assert future(env, 40) == expected


@pytest.mark.sweep(keep=2)
@pytest.mark.parametrize("id", ["CartPole-v1", "Hopper-v5", "MiniGrid-DoorKey-5x5-v0"])
def test_twins_in_a_pool_hand_over_and_load_real_states(id):
    with (
        batchenv.make(id, 4, 0, 0, accelerate=False) as real,
        batchenv.make(id, 4, 0, 2, accelerate=True) as twin,
    ):
        assert future(twin, 9) == future(real, 9)
        state, expected = get_state(real), future(real, 30)
        set_state(twin, state)
        assert future(twin, 30) == expected
        for env in (real, twin):
            env.callmethod("set_attr", ["_max_episode_steps"] * 4, [3] * 4)
        assert future(twin, 30) == future(real, 30)


def test_reading_a_value_keeps_the_twin_and_changing_it_in_place_does_not():
    real, twin = pair("CartPole-v1")
    for name in ("state", "gravity", "_elapsed_steps", "np_random_seed"):
        play(real, twin, 3)
        assert as_bytes(twin.callmethod(name)) == as_bytes(real.callmethod(name))
    with pytest.raises(AttributeError, match="no method or attribute 'nothing'"):
        twin.callmethod("nothing")
    assert future(twin, 5) == future(real, 5) and is_twin(twin)
    for env in (real, twin):
        state = env.callmethod("state")[1]
        env.observe()
        state[2] = 0.15
    assert future(twin, 20) == future(real, 20) and not is_twin(twin)


def test_a_reference_that_the_caller_keeps_goes_on_moving():
    real, twin = pair("Hopper-v5")
    play(real, twin, 4)
    datas = [env.callmethod("data")[2] for env in (real, twin)]
    for env in (real, twin):
        env.callmethod("model")[0].body_mass[1] *= 2
    assert future(twin, 30) == future(real, 30)
    assert datas[0].qpos.tobytes() == datas[1].qpos.tobytes()


def test_a_real_state_with_other_rules_stays_on_real_envs():
    real, twin = pair("CartPole-v1")
    real.callmethod("set_attr", ["x_threshold"] * 3, [0.02] * 3)
    set_state(twin, get_state(real))
    assert future(twin, 40) == future(real, 40) and not is_twin(twin)


def test_parameters_are_handed_over_or_the_handover_is_refused():
    real, twin = pair("Acrobot-v1", render_mode="rgb_array")
    real.observe(), twin.observe()
    twin.callmethod("set_params", link_length_1=[2.0] * 3)
    with pytest.raises(BatchEnvError, match="episodes that have not yet begun"):
        twin.callmethod("set_attr", ["dt"] * 3, [0.1] * 3)
    real.callmethod("set_attr", ["LINK_LENGTH_1"] * 3, [2.0] * 3)
    for env in (real, twin):
        batchenv.reset(env)
    assert future(twin, 3) == future(real, 3) and is_twin(twin)  # with the frames
    for env in (real, twin):
        env.callmethod("set_attr", ["dt"] * 3, [0.1] * 3)
    assert future(twin, 3) == future(real, 3)


def test_sb3_reads_the_real_envs_attributes_through_a_twin():
    need("stable_baselines3")
    from stable_baselines3.common.vec_env import DummyVecEnv

    stock = DummyVecEnv([lambda: gymnasium.make("CartPole-v1")] * 2)
    ours = batchenv.ToSB3VecEnv(twin := batchenv.make("CartPole-v1", 2, accelerate=True))
    for envs in (stock, ours):
        envs.seed(3)
        envs.reset()
        envs.step(np.array([0, 1]))
    assert as_bytes(ours.get_attr("state")) == as_bytes(stock.get_attr("state"))
    assert ours.get_attr("spec", 1)[0].id == "CartPole-v1" and is_twin(twin)
