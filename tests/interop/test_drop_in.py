"""An env behind an adapter gets the calls and values that the other library would give it."""

import contextlib
import functools
import sys
import types

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import SyncVectorEnv

import batchenv
from batchenv import EnvError, SpaceError, ToGymnasiumVectorEnv
from batchenv.core.snapshot import same
from batchenv.errors import UsageError
from tests.gym_envs import Counter
from tests.needs import need

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")
MODES = ["NextStep", "SameStep", "Disabled"]


class Logged(gymnasium.Env):
    """It takes the next level at each reset, and cannot start without options."""

    observation_space = spaces.Box(0, 1000, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, length=2):
        self.log, self.level, self.length = [], -1, length

    def reset(self, *, seed=None, options=None):
        assert self.log or options, "the first reset needs options"
        self.log.append(("reset", seed, options))
        self.level, self.t = self.level + 1, 0
        return np.array([self.level, 0.0]), {"level": self.level}

    def step(self, action):
        self.log.append(("step", action.tolist(), action.dtype))
        self.t += 1
        is_over = self.t == self.length
        return np.array([self.level, self.t + 0.1]), 0.1, is_over, is_over, {}


LOGGED = [functools.partial(Logged, length) for length in (2, 3, 1)]


@pytest.mark.parametrize("mode", MODES)
def test_an_env_gets_the_calls_of_sync_vector_env(mode, workers):
    def run(envs):
        seen = [envs.get_attr("log") == ([], [], [])]
        seen.append(envs.reset(seed=5, options={"level": 0})[0])
        for step in range(14):
            *results, _ = envs.step(np.full((3, 1), 0.1, [np.float64, np.float32][step % 2]))
            seen += [*results, [list(log) for log in envs.get_attr("log")]]
            if step == 5:
                seen.append(envs.reset(options={"again": True})[0])
            elif mode == "Disabled" and results[2].any():
                seen.append(envs.reset(options={"reset_mask": results[2]})[0])
        envs.close()
        return seen

    expected = run(SyncVectorEnv(LOGGED, autoreset_mode=mode))
    np.testing.assert_equal(run(ToGymnasiumVectorEnv(LOGGED, mode, workers=workers)), expected)


def test_an_env_gets_the_calls_of_dummy_vec_env(workers):
    from stable_baselines3.common.vec_env import DummyVecEnv

    def run(envs):
        envs.seed(5)
        envs.set_options({"level": 0})
        seen = [envs.reset()]
        for _ in range(7):
            seen += envs.step(np.full((3, 1), 0.1))[:3]
        seen.append(envs.get_attr("log"))
        envs.close()
        return seen

    np.testing.assert_equal(
        run(batchenv.ToSB3VecEnv(LOGGED, workers=workers)), run(DummyVecEnv(LOGGED))
    )


@pytest.mark.sweep(keep=2)
@pytest.mark.parametrize("id", ["ALE/Breakout-v5", "Hopper-v5", "LunarLander-v3"])
def test_ppo_ends_with_the_weights_of_dummy_vec_env(id):
    need("Box2D")
    import ale_py  # noqa: F401
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env

    def train(kind):
        is_atari = id.startswith("ALE")
        envs = (make_atari_env if is_atari else make_vec_env)(id, 2, seed=0, vec_env_cls=kind)
        steps = 32 if is_atari else 128
        policy = "CnnPolicy" if is_atari else "MlpPolicy"
        model = PPO(policy, envs, n_steps=steps, n_epochs=1, seed=0).learn(4 * steps)
        envs.close()
        assert model.ep_info_buffer
        return [weight.detach().numpy() for weight in model.policy.parameters()]

    assert same(train(batchenv.ToSB3VecEnv), train(None))


def atari_as_in_cleanrl():
    import ale_py  # noqa: F401
    from stable_baselines3.common import atari_wrappers as atari

    env = wrappers.RecordEpisodeStatistics(gymnasium.make("BreakoutNoFrameskip-v4"))
    env = atari.MaxAndSkipEnv(atari.NoopResetEnv(env, 30), 4)
    env = atari.ClipRewardEnv(atari.FireResetEnv(atari.EpisodicLifeEnv(env)))
    env = wrappers.GrayscaleObservation(wrappers.ResizeObservation(env, (84, 84)))
    return wrappers.FrameStackObservation(env, 4)


def control_as_in_cleanrl():
    env = wrappers.FlattenObservation(gymnasium.make("Hopper-v5"))
    env = wrappers.NormalizeObservation(wrappers.ClipAction(wrappers.RecordEpisodeStatistics(env)))
    env = wrappers.TransformObservation(env, lambda ob: np.clip(ob, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda r: np.clip(r, -10, 10))


@pytest.mark.parametrize(
    ("one", "mode", "count"),
    [
        (atari_as_in_cleanrl, "NextStep", 0),
        (control_as_in_cleanrl, "NextStep", 2),
        (control_as_in_cleanrl, "SameStep", 0),
    ],
)
def test_the_stacks_of_cleanrl_give_the_trajectories_of_sync_vector_env(one, mode, count):
    def run(envs):
        envs.action_space.seed(0)
        with contextlib.closing(envs):
            steps = [envs.reset(seed=1)[0]]
            return steps + [envs.step(envs.action_space.sample())[:4] for _ in range(200)]

    expected = run(SyncVectorEnv([one] * 2, autoreset_mode=mode))
    assert sum(step[2].sum() for step in expected[1:]) > 5
    assert same(run(ToGymnasiumVectorEnv([one] * 2, mode, workers=count)), expected)


class Informed(Counter):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def step(self, action):
        return *super().step(action)[:4], {"x": self.value}


@pytest.mark.parametrize("values", [(0, 0.7), (True, 2), (2**70, 1), ([1, 2], [1, 2, 3])])
def test_no_info_is_narrowed(values, workers):
    values = [np.array(value) if isinstance(value, list) else value for value in values]
    envs = ToGymnasiumVectorEnv([functools.partial(Informed, v) for v in values], workers=workers)
    envs.reset()
    np.testing.assert_equal(list(envs.step(np.array([0, 0]))[4]["x"]), values)
    envs.close()


def test_rows_may_differ_in_the_bounds_of_their_observations(workers):
    def bounded(high, shape=(1,)):
        env = Counter()
        env.observation_space = spaces.Box(0, high, shape, np.float32)
        return env

    envs = ToGymnasiumVectorEnv([lambda: bounded(10), lambda: bounded(20)], workers=workers)
    assert envs.single_observation_space == spaces.Box(0, 20, (1,), np.float32)
    envs.close()
    with pytest.raises(SpaceError, match=r"row 1: ob_space is R\[2\].* row 0's R\[1\]"):
        ToGymnasiumVectorEnv([lambda: bounded(10), lambda: bounded(10, (2,))], workers=workers)


def test_two_minigrid_tasks_share_a_batch():
    ids = ["MiniGrid-Empty-5x5-v0", "MiniGrid-DoorKey-5x5-v0"]
    with batchenv.ConcatEnv([batchenv.make(id, workers=0) for id in ids]) as env:
        assert len(set(env.observe()[1]["mission"])) == 2


def test_a_list_of_infos_is_taken_and_a_vector_of_rewards_refused():
    listed = wrappers.vector.DictInfoToList(SyncVectorEnv([Counter] * 2))
    with batchenv.FromGymnasiumVectorEnv(listed) as env:
        env.act([0, 0])
        assert env.get_info() == [{"t": 1}, {"t": 1}]
    doubled = wrappers.vector.TransformReward(SyncVectorEnv([Counter] * 2), np.diag)
    with pytest.raises(SpaceError, match="Sum or weigh a vector of rewards"):
        batchenv.FromGymnasiumVectorEnv(doubled).act([0, 0])


def test_envpool_goes_on_with_the_next_life():
    need("envpool")
    lives = []
    with batchenv.make("envpool/Breakout-v5", seed=0, episodic_life=True) as env:
        while len(lives) < 5:
            env.act([1])
            if env.observe()[2][0]:
                lives.append(env.get_info()[0]["lives"])
    assert lives == [4, 3, 2, 1, 0]


@pytest.mark.parametrize("id", ["ALE/Breakout-v5", "ALE/Berzerk-v5", "ALE/Assault-v5"])
@pytest.mark.parametrize("first_seed", [None, 9])
def test_a_game_that_loads_its_rom_once_plays_as_one_that_loads_it_twice(id, first_seed):
    envs = ToGymnasiumVectorEnv(batchenv.make(id, seed=3, workers=0))
    peer = SyncVectorEnv([lambda: gymnasium.make(id)], autoreset_mode="SameStep")
    assert same(envs.reset(seed=first_seed), peer.reset(seed=first_seed or 3))
    for _ in range(150):
        ac = peer.action_space.sample()
        assert same(envs.step(ac)[:4], peer.step(ac)[:4])
    assert envs.get_attr("spec")[0].entry_point == peer.get_attr("spec")[0].entry_point


class Unseedable:
    metadata = None
    observation_space = action_space = spaces.Discrete(9)

    def reset(self):
        return 0

    def step(self, action):
        return action, 1.0, False, {}


def test_an_old_env_that_cannot_be_seeded_runs_with_a_warning(monkeypatch):
    import gym

    spec = gym.envs.registration.EnvSpec("Unseedable-v0", Unseedable, max_episode_steps=2)
    monkeypatch.setitem(gym.envs.registration.registry, spec.id, spec)
    with batchenv.make(spec.id, 2, seed=0, workers=0) as env:
        with pytest.warns(UserWarning, match="Unseedable cannot be seeded"):
            env.observe()
        env.act([1, 2])
        env.act([3, 4])
        assert env.ending().ob.tolist() == [3, 4] and env.ending().truncated.all()


def test_an_emulator_with_one_instance_to_a_process_gets_a_hint():
    made = types.SimpleNamespace(count=0)

    def only_once():
        made.count += 1
        if made.count > 1:
            raise RuntimeError("Cannot create multiple emulator instances per process")
        return Counter()

    with pytest.raises(EnvError, match="row 1.*multiple emulator.*workers=num"):
        batchenv.vectorize_gym(2, only_once, workers=0)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_mujoco_with_no_display_names_the_cure(monkeypatch, workers):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)
    with batchenv.make("Hopper-v5", workers=workers, render_mode="rgb_array") as env:
        for _ in range(2):
            with pytest.raises(UsageError, match="set MUJOCO_GL"):
                env.get_info()[0]["rgb"]


@pytest.mark.parametrize(
    "use",
    [
        lambda: batchenv.make("CartPole-v1", num=10**9),
        lambda: batchenv.PoolEnv(print, num=10**10),
        lambda: batchenv.PoolEnv(print, num=10**6, workers=10**6),
        lambda: batchenv.make("native/Breakout-v0", num=10**7),
        lambda: batchenv.wrappers.ResizeObservation(batchenv.testing.TimingEnv(), (10**6, 10**6)),
        lambda: batchenv.TrajectoryRecorderWrapper(
            batchenv.testing.CountingEnv(), "unused", rows=range(10**10)
        ),
    ],
)
def test_a_size_beyond_its_limit_is_refused_at_once(use, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="at most|the limit is|from 0 to 0"):
        use()
