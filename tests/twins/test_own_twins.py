"""Twins that users write, and subclasses that keep their base's twin."""

import functools
import os
import runpy
import threading
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.mujoco.ant_v5 import AntEnv
from gymnasium.envs.mujoco.half_cheetah_v4 import HalfCheetahEnv
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit
from minigrid import envs as grids
from minigrid.core.grid import Grid
from minigrid.core.mission import MissionSpace
from minigrid.core.world_object import Ball, Box, Door, Floor, Goal, Key, Lava, Wall
from minigrid.minigrid_env import MiniGridEnv
from minigrid.wrappers import FullyObsWrapper

import batchenv
from batchenv import explain, native, twins
from batchenv.twins import MujocoTask, NoTwinError, registered
from tests import scripts
from tests.interop.test_lifting import CLEANRL, expect_equal, hand_over, save_wander_and_restore
from tests.twins.beside import play

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN", "ignore::DeprecationWarning")

EVENTS = {12: save_wander_and_restore, 45: hand_over}


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registered, "TWINS", {})
    known = dict(gymnasium.registry)
    yield
    for id in gymnasium.registry.keys() - known.keys():
        del gymnasium.registry[id]


def limited(kind, steps=20, wrappers=()):
    return lambda: functools.reduce(lambda env, wrap: wrap(env), wrappers, TimeLimit(kind(), steps))


@pytest.fixture
def puck():
    return runpy.run_path(str(scripts.ROOT / "examples" / "mujoco_twin.py"))


# MuJoCo tasks.


def test_the_example_runs(tmp_path):
    path = scripts.ROOT / "examples" / "mujoco_twin.py"
    source = f"import runpy; runpy.run_path({str(path)!r}, run_name='__main__')"
    assert "32 rows run as the twin of Puck-v0" in scripts.run(source, tmp_path)


@pytest.mark.sweep(keep=2)
@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_task_under_wrappers(puck, mode, is_compiled):
    def steer(core):
        return np.clip(4 * core.to_goal() - core.data.qvel, -1, 1)

    puck["PuckTask"].is_compiled = is_compiled
    make = limited(puck["PuckEnv"], 30, CLEANRL)
    assert "the real" in play(make, 60, steer, mode=mode, events=EVENTS)[0]


def test_every_route_uses_it(puck):
    make = functools.partial(gymnasium.make, "Puck-v0")
    real = batchenv.make("Puck-v0", 2, 0, accelerate=False, workers=0)
    routes = [
        batchenv.make("Puck-v0", 2, 0),
        batchenv.make("Puck-v0", 2, 0, wrappers=["ClipReward(-100, 100)"]),
        batchenv.make("Puck-v0", 2, 0, workers=1, accelerate=True),
        batchenv.vectorize_gym(2, make, seed=0),
    ]
    for ac in np.random.default_rng(0).uniform(-1, 1, (5, 2, 2)):
        for env in (real, *routes):
            env.act(ac)
    for env in routes:
        assert "the twin of Puck-v0" in explain(env)
        expect_equal((env.observe(), env.get_info()), (real.observe(), real.get_info()))
        env.close()


class Counted(HopperEnv):
    """Its step keeps a count and a position of its own, and scales the action."""

    def reset_model(self):
        self.count, self.travelled = 0, 0
        return super().reset_model()

    def step(self, action):
        before = self.data.body("torso").xpos[0]
        self.do_simulation(0.5 * action, self.frame_skip)
        self.count += 1
        self.travelled += self.data.body("torso").xpos[0] - before
        ob = np.concatenate([self.data.qpos[1:], self.data.qvel])
        return ob, self.travelled + self.data.time, False, self.count >= 7, {"count": self.count}


class CountedTask(MujocoTask):
    def control(self, action):
        return 0.5 * action

    def before_step(self):
        self.before = self.data.body("torso").xpos[:, 0].copy()
        self.attribute("count")[:] += 1

    def observation(self):
        return [self.data.qpos[:, 1:], self.data.qvel]

    def reward(self, action):
        travelled = self.attribute("travelled", float)
        travelled += self.data.body("torso").xpos[:, 0] - self.before
        return travelled + self.data.time

    def truncated(self):
        return self.attribute("count") >= 7

    def info(self, action):
        return {"count": self.attribute("count")}


def test_attributes_that_the_step_changes():
    twins.register(Counted, CountedTask)
    play(Counted, 60, mode="NextStep", events=EVENTS)


class WrongReward(CountedTask):
    def reward(self, action):
        return super().reward(action) + (self.attribute("count") == 3)


class WrongObservation(CountedTask):
    def observation(self):
        return [self.data.qpos[:, 1:], 2 * self.data.qvel]


class ForgottenAttribute(CountedTask):
    def __init__(self, simulations):
        super().__init__(simulations)
        self.travelled = np.zeros(self.num)

    def reward(self, action):
        self.travelled += self.data.body("torso").xpos[:, 0] - self.before
        return self.travelled + self.data.time


class UnknownBody(CountedTask):
    def before_step(self):
        self.data.body("tail")


@pytest.mark.parametrize(
    ("task", "words"),
    [
        (
            WrongReward,
            r"at step 3 .* the reward is 0\.02\d+ in the real env and 1\.02\d+ in the twin",
        ),
        (WrongObservation, r"at step 1 .* the observation\[5\] is .* in the real env and"),
        (ForgottenAttribute, r"the attribute travelled is .* in the real env and 0 in the twin"),
        (UnknownBody, r"UnknownBody raised KeyError.*tail"),
    ],
)
def test_a_difference_is_reported_and_the_real_envs_run(task, words):
    twins.register(Counted, task)
    with pytest.raises(NoTwinError, match=words):
        twins.check(Counted, 50)
    with pytest.warns(UserWarning, match=words):
        play(Counted, 3, runs="the real")


def test_register_refuses_what_is_no_twin():
    with pytest.raises(ValueError, match="MujocoTask or NativeEnv"):
        twins.register(Counted, Counted)
    with pytest.raises(ValueError, match="gymnasium.Env"):
        twins.register("Hopper-v5", CountedTask)


class Wins(Counted):
    wins = 0

    def step(self, action):
        results = super().step(action)
        self.wins += results[3]
        return results


class Tallied(Counted):
    def reset_model(self):
        self.tally = SimpleNamespace(steps=0)
        return super().reset_model()

    def step(self, action):
        self.tally.steps += 1
        return super().step(action)


class Clipped(Counted):
    def step(self, action):
        return super().step(np.clip(action, -1, 1))


class Pushing(CountedTask):
    def before_step(self):
        self.data.xfrc_applied[self.attribute("count") > 1000] = 1


@pytest.mark.parametrize(
    ("kind", "task", "words"),
    [
        (Wins, CountedTask, "the attribute wins is 0 in the real env and missing"),
        (Tallied, CountedTask, "the attribute tally is {'steps': 1}"),
        (Clipped, CountedTask, "with an action outside its space"),
        (Counted, Pushing, r"test_own_twins.py:\d+. A task can only read"),
    ],
)
def test_what_a_few_steps_would_hide(kind, task, words):
    twins.register(kind, task)
    with pytest.raises(NoTwinError, match=words):
        twins.check(kind, 20)


class Weighted(Counted):
    factor = 1.0

    def __init__(self, config=None, shape=abs, task="plain"):
        super().__init__()
        self.config, self.shape, self.task = config or {"weight": 1.0}, shape, task

    def step(self, action):
        ob, reward, *rest = super().step(action)
        return ob, self.shape(reward) * self.factor * self.config["weight"], *rest


class WeightedTask(CountedTask):
    def reward(self, action):
        return self.env.shape(super().reward(action)) * self.env.factor * self.env.config["weight"]


def test_a_shared_setting_that_changes_in_mid_episode(monkeypatch):
    twins.register(Weighted, WeightedTask)
    config = {"weight": 1.0}
    events = {3: lambda *_: config.update(weight=0.5)}
    assert "has changed config" in play(lambda: Weighted(config), 6, events=events)[0]
    events = {3: lambda *_: monkeypatch.setattr(Weighted, "factor", 0.5)}
    assert "has changed Weighted.factor" in play(Weighted, 6, events=events)[0]


@pytest.mark.parametrize("argument", ["shape", "task"])
def test_rows_with_other_functions_or_tasks(argument):
    other_task = type("Other", (WeightedTask,), {})
    twins.register(Weighted, lambda env: WeightedTask if env.task == "plain" else other_task)
    gymnasium.register("Weighted-v0", Weighted)
    values = {"shape": [lambda x: x, lambda x: -x], "task": ["plain", "other"]}[argument]
    kwargs = {argument: batchenv.per_row(values)}
    ours, real = (
        batchenv.make("Weighted-v0", 2, 0, 0, accelerate=x, **kwargs) for x in ("auto", False)
    )
    for env in (ours, real):
        env.act(np.ones((2, 3)))
    expect_equal(ours.observe(), real.observe())
    assert "the real" in explain(ours)


def test_a_twin_that_cannot_be_pickled_leaves_other_pools_alone():
    twins.register(type("Locked", (Counted,), {"lock": threading.Lock()}), CountedTask)
    batchenv.make("CartPole-v1", 2, workers=1).close()


# Subclasses of MuJoCo's envs.

RESETS = []


class HeavyHopper(HopperEnv):
    def __init__(self, low=0.5):
        super().__init__(ctrl_cost_weight=0.5, frame_skip=3)
        self.low, self.masses = low, self.model.body_mass.copy()

    def reset_model(self):
        self.model.body_mass[:] = self.masses * self.np_random.uniform(self.low, 2)
        return super().reset_model()


class GlobalCheetah(HalfCheetahEnv):
    def reset_model(self):
        self.set_state(self.init_qpos + np.random.uniform(-0.1, 0.1, 9), self.init_qvel)
        return self._get_obs()


class MoodyAnt(AntEnv):
    def reset_model(self):
        self.resets = getattr(self, "resets", 0) + 1
        self._forward_reward_weight = 1 if self.resets < 30 else -1
        return super().reset_model()


class LazyHopper(HopperEnv):
    def control_cost(self, action):
        return 0


class Curriculum(HopperEnv):
    def reset_model(self):
        RESETS.append(None)
        self._reset_noise_scale = 0.001 * len(RESETS)
        return super().reset_model()


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_a_subclass_with_its_own_start_keeps_the_twin(mode):
    play(limited(HeavyHopper, wrappers=CLEANRL), 60, mode=mode, events=EVENTS)


def test_a_registered_subclass_keeps_it_in_make():
    gymnasium.register("HeavyHopper-v0", HeavyHopper, max_episode_steps=9)
    low = batchenv.per_row([0.5, 1.5])
    real, twin = (
        batchenv.make("HeavyHopper-v0", 2, 0, 0, accelerate=x, low=low) for x in (False, True)
    )
    for ac in np.random.default_rng(0).uniform(-1, 1, (30, 2, 3)):
        for env in (real, twin):
            env.act(ac)
        expect_equal(*((env.observe(), [*env.ending()], env.get_info()) for env in (twin, real)))
    assert "the twin of" in explain(twin)


def test_the_self_check_leaves_the_global_generator_alone():
    runs = []
    for kind in (gymnasium.vector.SyncVectorEnv, batchenv.ToGymnasiumVectorEnv):
        np.random.seed(0)
        envs = kind([limited(GlobalCheetah, 3)] * 2, autoreset_mode="NextStep")
        runs.append([envs.reset(), *map(envs.step, np.zeros((9, 2, 6))), np.random.random()])
    expect_equal(*runs)
    assert "the twin of" in explain(envs)


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
@pytest.mark.parametrize("wrappers", [[], [RecordEpisodeStatistics]])
def test_a_reset_that_changes_a_rule_hands_over(mode, wrappers):
    make = limited(MoodyAnt, 100, wrappers)

    def many_resets(ours, theirs):
        for envs in (ours, theirs):
            for _ in range(28):
                envs.reset()

    assert "_forward_reward_weight" in play(make, 110, mode=mode, events={1: many_resets})[0]


def test_any_other_override_takes_the_plain_path():
    assert "LazyHopper overrides control_cost" in play(LazyHopper, 3, runs="the real")[0]


class NarrowHopper(HopperEnv):
    def __init__(self):
        super().__init__()
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (11,), np.float32)


def test_observations_that_are_wider_than_their_space():
    make = limited(NarrowHopper, wrappers=[gymnasium.wrappers.NormalizeObservation])
    assert "a different dtype" in play(make, 3, runs="the real")[0]


class CountsEpisodes(HopperEnv):
    episodes = 0

    def reset_model(self):
        CountsEpisodes.episodes += 1
        return super().reset_model()


def test_a_count_in_a_class_is_not_disturbed():
    envs = batchenv.ToGymnasiumVectorEnv([CountsEpisodes] * 2)
    assert CountsEpisodes.episodes == 0 and "changes CountsEpisodes.episodes" in explain(envs)


def test_a_reset_that_shares_state_is_not_disturbed():
    RESETS.clear()
    envs = batchenv.ToGymnasiumVectorEnv([Curriculum] * 2)
    envs.reset(seed=0)
    assert len(RESETS) == 2 and "the real" in explain(envs)


# Subclasses of MiniGrid's envs.


class Trap(Floor):
    def can_overlap(self):
        return False


class Attic(MiniGridEnv):
    """It has every kind of object, and from the reset ``trap_from`` on, one of its own."""

    def __init__(self, trap_from=10**6):
        super().__init__(MissionSpace(lambda: "look around"), grid_size=6, max_steps=25)
        self.trap_from, self.resets = trap_from, 0

    def _gen_grid(self, width, height):
        self.resets += 1
        self.grid = Grid(width, height)
        self.grid.wall_rect(0, 0, width, height)
        things = [Box("red", Box("blue", Key("green"))), Door("green", is_locked=True), Ball()]
        things += [Floor(), Lava(), Goal("red"), Wall("blue"), Door("grey")]
        for thing in things + [Trap()] * (self.resets >= self.trap_from):
            self.place_obj(thing)
        self.place_agent()
        self.mission = f"look around, having carried {getattr(self.carrying, 'type', 'nothing')}"


def with_lava(base):
    class WithLava(base):
        def _gen_grid(self, width, height):
            super()._gen_grid(width, height)
            self.place_obj(Lava())
            self.place_obj(Goal())

    return WithLava


@pytest.mark.sweep(keep=1)
@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_a_level_of_ones_own(mode):
    events = {100: save_wander_and_restore, 290: hand_over}
    play(lambda: FullyObsWrapper(Attic()), 300, num=3, mode=mode, events=events)


@pytest.mark.sweep(keep=1)
@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
@pytest.mark.parametrize("wrap", [FullyObsWrapper, lambda env: env])
def test_an_object_of_ones_own_hands_over(mode, wrap):
    def many_resets(ours, theirs):
        for envs in (ours, theirs):
            for _ in range(96):
                envs.reset()

    summary, _ = play(lambda: wrap(Attic(100)), 90, mode=mode, events={0: many_resets})
    assert "its level has a Trap" in summary


@pytest.mark.sweep(keep=1)
@pytest.mark.parametrize(
    "base",
    [grids.DoorKeyEnv, grids.UnlockPickupEnv, grids.DynamicObstaclesEnv]
    + [
        pytest.param(base, marks=pytest.mark.sweep)
        for base in (grids.FetchEnv, grids.GoToDoorEnv, grids.MemoryEnv, grids.UnlockEnv)
        + (grids.RedBlueDoorEnv, grids.KeyCorridorEnv, grids.LockedRoomEnv)
    ],
)
def test_a_stock_task_in_another_level(base):
    kind = with_lava(base)
    if base is grids.MemoryEnv:  # which refuses its own default size
        kind = functools.partial(kind, size=7)
    play(limited(kind, 60), 300, events={150: save_wander_and_restore, 280: hand_over})


# Compiled twins.


class Shop(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (7,), np.float64)
    action_space = gymnasium.spaces.Discrete(5)

    def __init__(self, rate=3.0):
        self.rate = rate

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock = (options or {}).get("stock", self.np_random.integers(5, 20))
        self._price, self.shelves = self.np_random.uniform(1, 2), np.arange(5)
        return self.observe(), {"stock": int(self.stock)}

    def observe(self):
        return np.array([self.stock, self._price, *self.shelves], np.float64)

    def step(self, action):
        rng = self.np_random
        sold = min(self.stock, rng.poisson(self.rate * rng.choice([1, 2, 10], p=[0.6, 0.3, 0.1])))
        self.stock += rng.binomial(30 * action, 0.1) - sold + rng.choice(2) - rng.geometric(0.9)
        self._price += rng.normal(0, 0.1) + rng.gamma(2, 0.01) - rng.exponential(0.02)
        rng.shuffle(self.shelves)
        reward = sold * self._price * rng.beta(2, 3) + rng.lognormal(0, 1)
        return self.observe(), reward, bool(self.stock <= 0), False, {"stock": int(self.stock)}


class ShopTwin(native.NativeEnv):
    ob_space = batchenv.types.TensorType(batchenv.types.Real("float64"), (7,))
    ac_space = batchenv.types.discrete_scalar(5)
    state = {"stock": int, "price": float, "shelves": (int, 5)}
    params = {"rate": 3.0}
    info = {"stock": int}

    def reset(s):
        s.stock = native.integers(s, 5, 20)
        s.price = native.uniform(s, 1, 2)
        for shelf in range(5):
            s.shelves[shelf] = shelf

    def step(s, ac):
        sold = min(
            s.stock, native.poisson(s, s.rate * native.choice(s, (1, 2, 10), (0.6, 0.3, 0.1)))
        )
        s.stock += native.binomial(s, 30 * ac, 0.1) - sold + native.choice(s, 2)
        s.stock -= native.geometric(s, 0.9)
        s.price += 0.1 * native.normal(s) + native.gamma(s, 2, 0.01) - native.exponential(s, 0.02)
        native.shuffle(s, s.shelves)
        return sold * s.price * native.beta(s, 2, 3) + native.lognormal(s, 0, 1), s.stock <= 0

    def write_ob(s, ob):
        ob[0], ob[1] = s.stock, s.price
        for shelf in range(5):
            ob[2 + shelf] = s.shelves[shelf]

    def write_info(s, info):
        info.stock = s.stock


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_a_native_env_draws_numpys_own_numbers(mode):
    def reset_with_options(ours, theirs):
        expect_equal(*(envs.reset(options={"stock": 50}) for envs in (ours, theirs)))
        expect_equal(ours.get_attr("stock"), theirs.get_attr("stock"))
        assert "the twin of" in explain(ours)

    twins.register(Shop, ShopTwin)
    make = limited(functools.partial(Shop, 4.0), 15, [RecordEpisodeStatistics])
    events = {50: save_wander_and_restore, 100: reset_with_options, 190: hand_over}
    play(make, 200, mode=mode, events=events)


class Drift(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)
    episode = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.speed, self.time, self.episode = 0.0, 0, self.episode + 1
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.speed, self.time = self.speed * 0.9 + action[0], self.time + 1
        return np.array([self.speed]), float(self.episode), False, self.time >= 9, {}


class DriftTwin(native.NativeEnv):
    state = {"speed": np.float32, "time": int}
    params = {"episode": 0}

    def step(s, ac):
        s.speed, s.time = s.speed * np.float32(0.9) + ac[0], s.time + 1
        return float(s.episode), False, s.time >= 9

    def write_ob(s, ob):
        ob[0] = s.speed


def test_a_twin_that_leaves_its_resets_to_the_real_env():
    twins.register(Drift, DriftTwin)
    assert play(Drift, 60, events=EVENTS)[1].max() == 7


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"reset": lambda s: None}, "the attribute episode is 2 in the real env and 1"),
        ({"max_episode_steps": 9}, "does not count steps"),
    ],
)
def test_what_a_compiled_twin_would_lose(members, words):
    twins.register(Drift, type("Lossy", (DriftTwin,), members))
    with pytest.raises(NoTwinError, match=words):
        twins.check(Drift, 20)


def test_a_field_must_stand_for_an_attribute():
    twins.register(Shop, type("Renamed", (ShopTwin,), {"state": {**ShopTwin.state, "cash": int}}))
    with pytest.raises(NoTwinError, match="field 'cash'.*no attribute"):
        twins.check(Shop)


def test_the_distributions_work_in_an_env_that_is_no_twin():
    compiled, plain = (ShopTwin(50, 0, compile=flag) for flag in (True, False))
    for _ in range(3):
        for env in (compiled, plain):
            env.act(np.full(50, 4))
    expect_equal(compiled.observe(), plain.observe())
    shelves = compiled.observe()[1][:, 2:]
    assert (np.sort(shelves) == range(5)).all() and len(np.unique(shelves, axis=0)) > 20


def test_a_worker_finds_the_compiled_code_in_the_cache(tmp_path):
    source = """
        from tests.twins.test_own_twins import ShopTwin
        print(ShopTwin(2, 0).observe()[1].tolist())
    """
    variables = {**os.environ, "PYTHONPATH": str(scripts.ROOT)}
    expected = ShopTwin(2, 0).observe()[1].tolist()
    assert str(expected) in scripts.run(source, tmp_path, env=variables)
