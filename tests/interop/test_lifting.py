"""Env functions reach a twin under their wrappers, and give what the stock vector envs give."""

import copy
import functools
import importlib
import os

import ale_py  # noqa: F401
import gymnasium
import minigrid.wrappers as grid
import numpy as np
import pytest
from gymnasium import wrappers as gym
from hypothesis import given, settings, strategies as st

import batchenv
from batchenv import ToGymnasiumVectorEnv, explain, get_state, set_state
from tests.experiments.stored import as_bytes
from tests.interop.test_adapters_and_twins import MODES, as_numbers
from tests.needs import need

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN", "ignore::DeprecationWarning")

NUM = 3


def sb3(module):
    need("stable_baselines3")
    return importlib.import_module(f"stable_baselines3.common.{module}")


def monitor(env, path=None):
    return sb3("monitor").Monitor(env, path)


def clip_observations(env):
    return gym.TransformObservation(env, lambda ob: np.clip(ob, -1, 1), env.observation_space)


def halve_actions(env):
    return gym.TransformAction(env, lambda ac: ac / 2, env.action_space)


FOR_ANY = [
    gym.RecordEpisodeStatistics,
    functools.partial(gym.TimeLimit, max_episode_steps=4),
    functools.partial(gym.ClipReward, min_reward=-0.5, max_reward=0.7),
    functools.partial(gym.NormalizeReward, gamma=0.9),
    functools.partial(gym.TransformReward, func=lambda reward: reward * 0.3),
    gym.FlattenObservation,
]
FOR_BOXES = [
    gym.NormalizeObservation,
    clip_observations,
    functools.partial(gym.DtypeObservation, dtype=np.float32),
    functools.partial(gym.FrameStackObservation, stack_size=3),
    functools.partial(gym.FrameStackObservation, stack_size=2, padding_type="zero"),
]
FOR_TORQUES = [gym.ClipAction, halve_actions]
RESCALE = functools.partial(gym.RescaleAction, min_action=np.float32(0), max_action=np.float32(2))
CHOICES = {
    "CartPole-v1": FOR_ANY + FOR_BOXES,
    "Pendulum-v1": FOR_ANY + FOR_BOXES + FOR_TORQUES,
    "Hopper-v4": FOR_ANY + FOR_BOXES + FOR_TORQUES,
    "Reacher-v5": FOR_ANY + FOR_BOXES + FOR_TORQUES,
    "Taxi-v4": FOR_ANY,
    "Blackjack-v1": FOR_ANY,
}


def maker(id, wrappers, **kwargs):
    def make():
        return functools.reduce(lambda env, wrap: wrap(env), wrappers, gymnasium.make(id, **kwargs))

    return make


def without_times(value):
    if isinstance(value, dict):
        return {key: without_times(item) for key, item in value.items() if key not in ("t", "_t")}
    return type(value)(map(without_times, value)) if isinstance(value, tuple | list) else value


def expect_equal(ours, theirs):
    assert as_bytes(as_numbers(without_times(ours))) == as_bytes(as_numbers(without_times(theirs)))


def race(make, mode, seed, steps=25, events=(), runs="the twin of"):
    """Step ours beside Gymnasium's. ``events`` maps a step to what is done to ours before it."""
    mode = gymnasium.vector.AutoresetMode(mode)
    ours = ToGymnasiumVectorEnv([make] * NUM, mode)
    theirs = gymnasium.vector.SyncVectorEnv([make] * NUM, autoreset_mode=mode)
    assert runs in explain(ours)
    theirs.action_space.seed(seed)
    expect_equal(ours.reset(seed=seed), theirs.reset(seed=seed))
    for step in range(steps):
        if step in events:
            events[step](ours, theirs)
        ac = theirs.action_space.sample()
        results = theirs.step(ac)
        expect_equal(ours.step(ac), results)
        ended = results[2] | results[3]
        if mode.value == "Disabled" and ended.any():
            expect_equal(*(envs.reset(options={"reset_mask": ended}) for envs in (ours, theirs)))
    summary = explain(ours)
    ours.close()
    theirs.close()
    return summary


def save_wander_and_restore(ours, theirs):
    state = get_state(ours)
    ours.reset(seed=99)
    ours.step(ours.action_space.sample())
    set_state(ours, state)


def hand_over(ours, theirs):
    for envs in (ours, theirs):
        envs.set_attr("mark", 1)


@pytest.mark.sweep(keep=3)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("id", CHOICES)
@settings(max_examples=5)
@given(data=st.data())
def test_random_stacks_equal_sync_vector_env(id, mode, data):
    stack = data.draw(st.lists(st.sampled_from(CHOICES[id]), max_size=6, unique_by=repr))
    event = st.sampled_from([save_wander_and_restore, hand_over])
    events = data.draw(st.dictionaries(st.integers(0, 20), event, max_size=2))
    summary = race(
        maker(id, stack, max_episode_steps=7), mode, data.draw(st.integers(0, 99)), 25, events
    )
    assert ("the twin of" in summary) == (hand_over not in events.values())


@pytest.mark.sweep(keep=3)
@pytest.mark.parametrize("id", [id for id in CHOICES if id != "Blackjack-v1"])
@settings(max_examples=5)
@given(data=st.data())
def test_random_stacks_equal_dummy_vec_env(id, data):
    choices = st.sampled_from([*CHOICES[id], monitor])
    stack = data.draw(st.lists(choices, max_size=6, unique_by=repr))
    if monitor in stack:  # Gymnasium's statistics refuse an info that has the Monitor's
        above = stack[stack.index(monitor) :]
        stack = [x for x in stack if x not in above or "Statistics" not in repr(x)]
    make = maker(id, stack, max_episode_steps=7)
    event = st.sampled_from(["restore", "hand over"])
    events = data.draw(st.dictionaries(st.integers(0, 20), event, max_size=2))
    ours, theirs = batchenv.ToSB3VecEnv([make] * NUM), sb3("vec_env").DummyVecEnv([make] * NUM)
    seed = data.draw(st.integers(0, 99))
    for seeded in (ours, theirs, theirs.action_space):
        seeded.seed(seed)
    expect_equal(ours.reset(), theirs.reset())
    for step in range(25):
        ac = np.array([theirs.action_space.sample() for _ in range(NUM)])
        if events.get(step) == "hand over":
            hand_over(ours, theirs)
        elif step in events:
            state = get_state(ours)
            ours.step(ac)
            set_state(ours, state)
        expect_equal(ours.step(ac), theirs.step(ac))
    assert ("the twin of" in explain(ours)) == ("hand over" not in events.values())
    ours.close()


CLEANRL = [
    gym.FlattenObservation,
    gym.RecordEpisodeStatistics,
    gym.ClipAction,
    gym.NormalizeObservation,
    clip_observations,
    gym.NormalizeReward,
    functools.partial(gym.TransformReward, func=lambda reward: np.clip(reward, -10, 10)),
]
V4 = ["Ant", "HalfCheetah", "Hopper", "Humanoid", "HumanoidStandup", "InvertedDoublePendulum"]
V4 += ["InvertedPendulum", "Reacher", "Swimmer", "Walker2d"]


@pytest.mark.parametrize("name", V4)
def test_cleanrls_stack_over_each_v4_task(name):
    race(maker(f"{name}-v4", CLEANRL, max_episode_steps=30), "NextStep", 0, 70)


def test_rescaled_actions():
    race(maker("Hopper-v5", [RESCALE, gym.ClipAction]), "SameStep", 0, 40)


@pytest.mark.parametrize(
    "stack",
    [
        [grid.ImgObsWrapper],
        [grid.FullyObsWrapper, grid.ImgObsWrapper],
        [grid.FlatObsWrapper],
        [grid.OneHotPartialObsWrapper, grid.ImgObsWrapper],
        [grid.RGBImgObsWrapper, grid.ImgObsWrapper],
        [grid.RGBImgPartialObsWrapper, grid.ImgObsWrapper],
        [
            functools.partial(gym.FilterObservation, filter_keys=["image", "direction"]),
            gym.FlattenObservation,
        ],
    ],
    ids=["image", "full", "flat", "one-hot", "rgb", "partial rgb", "filter"],
)
@pytest.mark.parametrize("id", ["MiniGrid-DoorKey-5x5-v0", "MiniGrid-LavaGapS5-v0"])
def test_minigrids_wrappers(id, stack):
    events = {30: save_wander_and_restore, 90: hand_over}
    race(maker(id, stack, max_steps=40), "NextStep", 1, 100, events)


def sb3_atari(env):
    return sb3("atari_wrappers").AtariWrapper(monitor(env), 5)


def cleanrl_atari(env):
    atari = sb3("atari_wrappers")
    env = atari.NoopResetEnv(gym.RecordEpisodeStatistics(env), 5)
    env = atari.FireResetEnv(atari.EpisodicLifeEnv(atari.MaxAndSkipEnv(env, 4)))
    env = gym.ResizeObservation(atari.ClipRewardEnv(env), (84, 84))
    return gym.FrameStackObservation(gym.GrayscaleObservation(env), 4)


@pytest.mark.sweep(keep=2)
@pytest.mark.parametrize("wrap", [sb3_atari, cleanrl_atari, gym.AtariPreprocessing])
@pytest.mark.parametrize("game", ["Breakout", "Seaquest"])
def test_atari_stacks(game, wrap):
    make = maker(f"{game}NoFrameskip-v4", [wrap], max_num_frames_per_episode=401)
    race(make, "NextStep", 0, 130, {60: save_wander_and_restore}, runs="compiled frames")


def test_sb3s_monitor_writes_the_same_files(tmp_path):
    stock = sb3("vec_env").DummyVecEnv
    make_vec_env = sb3("env_util").make_vec_env
    runs = []
    for kind in (stock, batchenv.ToSB3VecEnv):
        folder = tmp_path / kind.__name__
        envs = make_vec_env("Hopper-v5", NUM, 0, monitor_dir=str(folder), vec_env_cls=kind)
        actions = np.random.default_rng(0).uniform(-1, 1, (80, NUM, 3)).astype(np.float32)
        results = [envs.reset(), *map(envs.step, actions), envs.env_method("get_episode_rewards")]
        assert kind is stock or "the twin of Hopper-v5, under Monitor" in explain(envs)
        envs.close()
        lines = [
            line for path in sorted(folder.iterdir()) for line in path.read_text().split("\n")[1:]
        ]
        runs.append((results, [line.rpartition(",")[0] for line in lines]))
    expect_equal(*runs)
    assert len(runs[0][1]) > 3 * NUM


def test_a_video_of_one_row_leaves_the_twin_running(tmp_path):
    def make(row, folder):
        env = gymnasium.make("CartPole-v1", render_mode=None if row else "rgb_array")
        return gym.RecordEpisodeStatistics(env if row else gym.RecordVideo(env, str(folder)))

    videos = []
    for kind in (gymnasium.vector.SyncVectorEnv, ToGymnasiumVectorEnv):
        folder = tmp_path / kind.__name__
        envs = kind(
            [functools.partial(make, row, folder) for row in range(NUM)], autoreset_mode="NextStep"
        )
        envs.reset(seed=0)
        for _ in range(25):
            envs.step(np.ones(NUM, int))
        assert kind is not ToGymnasiumVectorEnv or "the twin of" in explain(envs)
        envs.close()
        videos.append({path.name: path.read_bytes() for path in folder.iterdir()})
    assert videos[0] == videos[1] and len(videos[0]) == 2


def heavier(env):
    env.unwrapped.gravity = 20.0
    return env


def counting(env):
    calls = []
    return gym.TransformReward(env, lambda reward: calls.append(0) or reward * len(calls))


class Doubled(gym.ClipReward):
    def reward(self, reward):
        return 2 * reward


KEPT = []


@pytest.mark.parametrize(
    ("wrap", "words"),
    [
        (heavier, "changed since it was made"),
        (counting, "function of its TransformReward"),
        (lambda env: Doubled(env, 0, 1), "the wrapper Doubled"),
        (lambda env: KEPT.append(env.unwrapped) or env, "keeps a reference"),
    ],
)
def test_what_is_not_known_takes_the_plain_path(wrap, words):
    make = maker("CartPole-v1", [wrap])
    assert words in race(make, "SameStep", 0, runs="the real CartPole-v1")
    with pytest.raises(batchenv.BatchEnvError, match=words):
        ToGymnasiumVectorEnv([make], accelerate=True)


def test_a_patched_wrapper_takes_the_plain_path(monkeypatch):
    monkeypatch.setattr(gym.NormalizeObservation, "observation", lambda self, ob: ob * 2)
    race(
        maker("CartPole-v1", [gym.NormalizeObservation]), "SameStep", 0, runs="changed at run time"
    )


def test_an_env_that_its_function_has_seeded_goes_on_from_that_seed():
    def make():
        env = gym.RecordEpisodeStatistics(gymnasium.make("Hopper-v5"))
        env.reset(seed=3)
        return env

    ours = ToGymnasiumVectorEnv([make] * 2, accelerate=True)
    expect_equal(ours.reset(), gymnasium.vector.SyncVectorEnv([make] * 2).reset())


def test_attributes_and_envs_are_the_real_ones():
    def look(ours, theirs):
        for name in ("episode_returns", "episode_count", "dt"):
            expect_equal(ours.get_attr(name), theirs.get_attr(name))
        assert "the twin of" in explain(ours)

    def take_envs(ours, theirs):
        expect_equal(*(envs.envs[1].get_wrapper_attr("obs_rms").mean for envs in (ours, theirs)))
        for envs in (ours, theirs):
            envs.envs[0].unwrapped.model.opt.gravity[2] = -3

    assert "`envs`" in race(
        maker("Hopper-v4", CLEANRL), "NextStep", 0, 60, {30: look, 40: take_envs}
    )


def test_make_and_vectorize_gym_lift_too():
    wrappers = ["FrameStackObservation(2)", "NormalizeReward"]
    real = batchenv.make("Hopper-v5", NUM, 0, 0, wrappers=wrappers)
    make = maker("Hopper-v5", [lambda env: gym.FrameStackObservation(env, 2), gym.NormalizeReward])
    others = [
        batchenv.make("Hopper-v5", NUM, 0, wrappers=wrappers),
        batchenv.vectorize_gym(NUM, make, seed=0),
    ]
    assert all("the twin of" in repr(env) for env in others) and "the real" in repr(real)
    for ac in np.random.default_rng(0).uniform(-1, 1, (60, NUM, 3)):
        for env in (real, *others):
            env.act(ac)
        for env in others:
            expect_equal((env.observe(), env.get_info()), (real.observe(), real.get_info()))
    scores = [
        batchenv.evaluate(env, lambda ob: np.zeros((len(ob), 3)), 4).returns
        for env in (real, *others)
    ]
    assert scores[0].tolist() == scores[1].tolist() == scores[2].tolist()
    for env in others:
        env.close()


class Slow(gymnasium.Wrapper):
    def step(self, action):
        sum(range(40_000))
        return self.env.step(action)


SHARED = []


class Telling(Slow):
    def step(self, action):
        SHARED.append(action)
        return super().step(action)


@pytest.mark.parametrize("mode", MODES)
def test_slow_envs_move_to_workers_in_mid_episode(mode, monkeypatch):
    monkeypatch.setattr("batchenv.adapters.moving.usable_cores", lambda: 2)

    def look(ours, theirs):
        assert (
            ours.envs[1].unwrapped.lander.position.x == theirs.envs[1].unwrapped.lander.position.x
        )

    make = maker("LunarLander-v3", [Slow, gym.RecordEpisodeStatistics], max_episode_steps=6)
    assert "in 2 workers" in race(make, mode, 0, 80, {70: look}, runs="in this process")


class Noise:
    def draw(self):
        return np.random.normal()


class WithHelper(Slow):
    def __init__(self, env):
        super().__init__(env)
        self.terms = [{"noise": Noise()}]


class WithFile(Slow):
    def __init__(self, env):
        super().__init__(env)
        self.log = open(os.devnull, "w")  # noqa: SIM115


class Counted(Slow):
    total = 0

    def step(self, action):
        type(self).total += 1
        return super().step(action)


class WithOpponent(Slow):
    moves = gymnasium.spaces.Discrete(9)

    def step(self, action):
        self.move = self.moves.sample()
        return super().step(action)


@pytest.mark.parametrize(
    ("wrap", "words"),
    [
        (Telling, "uses SHARED"),
        (WithHelper, "uses np.random.normal"),
        (WithFile, "uses TextIOWrapper"),
        (Counted, "keeps state in Counted.total"),
        (WithOpponent, "samples a space"),
    ],
)
def test_envs_that_share_anything_with_the_program_stay(wrap, words):
    summary = race(maker("CartPole-v1", [wrap]), "SameStep", 0, 40, runs="the real")
    assert words in summary and "in this process" in summary


class Configured(Slow):
    def __init__(self, env):
        super().__init__(env)
        self.weights = {"speed": [1.0]}


def test_what_is_fetched_from_moved_envs_loses_no_write(monkeypatch):
    monkeypatch.setattr("batchenv.adapters.moving.usable_cores", lambda: 2)

    def look(ours, theirs):
        assert isinstance(ours.envs[0], gym.NormalizeObservation)
        expect_equal(*(copy.deepcopy(envs.envs[2].obs_rms).mean for envs in (ours, theirs)))
        assert ours.get_attr("weights") == theirs.get_attr("weights")
        with pytest.raises(batchenv.BatchEnvError, match="would not change the env"):
            ours.get_attr("weights")[1]["speed"].append(2.0)
        for envs in (ours, theirs):
            envs.get_attr("unwrapped")[1].gravity = 30.0

    make = maker("CartPole-v1", [Configured, gym.NormalizeObservation])
    assert "in 2 workers" in race(make, "NextStep", 0, 80, {60: look}, runs="the real")


def test_an_env_can_be_wrapped_where_it_is():
    def wrap(ours, theirs):
        for envs in (ours, theirs):
            envs.envs[1] = gym.ClipReward(envs.envs[1], 0, 0.25)

    race(maker("CartPole-v1", [gym.RecordEpisodeStatistics]), "NextStep", 0, 40, {5: wrap})


def test_a_setting_that_is_none_by_default_counts_too():
    def fix_start(env):
        env.unwrapped.agent_start_pos = 1, 1
        return grid.ImgObsWrapper(env)

    race(maker("MiniGrid-Empty-Random-6x6-v0", [fix_start]), "NextStep", 0, runs="changed since")


def test_an_evaluation_stays_out_of_sb3s_monitor_file(tmp_path):
    envs = batchenv.ToSB3VecEnv([lambda: monitor(gymnasium.make("CartPole-v1"), str(tmp_path))])
    envs.reset()
    batchenv.evaluate(envs.env, lambda ob: [0], 3)
    path = tmp_path / "monitor.csv"
    assert path.read_text().splitlines()[2:] == []
    for _ in range(12):
        envs.step(np.array([0]))
    assert len(path.read_text().splitlines()[2:]) == 1
