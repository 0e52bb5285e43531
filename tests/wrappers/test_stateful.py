import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import batchenv
from batchenv import BatchEnvError, RecordingError, SpaceError, reset, wrappers
from batchenv.testing import CountingEnv, TimingEnv
from batchenv.wrappers import EpisodeStatistics, FrameStack, NormalizeObservation, NormalizeReward
from tests.gym_envs import Echo, Faulty, raise_error

FIXTURE = Path(__file__).parent.parent / "fixtures" / "normalization-v1.json"


def pendulums(num=4):
    return batchenv.make("native/Pendulum-v1", num, 0, max_episode_steps=5)


def push(env, steps):
    for _ in range(steps):
        env.act(np.ones((env.num, 1), np.float32))


def test_steps_count_once_however_often_they_are_observed():
    quiet, nosy = (
        NormalizeObservation(FrameStack(EpisodeStatistics(pendulums()), 2)) for _ in "ab"
    )
    for _ in range(12):
        push(quiet, 1)
        push(nosy, 1)
        nosy.observe()[1].fill(7), nosy.ending(), nosy.get_info(), nosy.observe()
    np.testing.assert_equal(quiet.observe(), nosy.observe())
    assert quiet.env.env.episodes == nosy.env.env.episodes == 8


@pytest.mark.parametrize("num", [1, 7, 512])
def test_the_moments_are_those_of_everything_seen_even_far_from_zero(num):
    far = wrappers.TransformObservation(pendulums(num), lambda ob: ob.astype(float) + 1e6)
    env, seen = NormalizeObservation(far), []
    state = env.state_dict()
    state["moments"]["observation"].update(mean=[1e6] * 3, var=[0] * 3, count=1e-12)
    env.load_state_dict(state)
    for _ in range(20):
        push(env, 1)
        seen.append(far.observe()[1])
    every = np.concatenate(seen)
    np.testing.assert_allclose(env.observe()[1], (seen[-1] - every.mean(0)) / every.std(0), 0, 1e-5)
    last = (far.ending().ob - every.mean(0)) / every.std(0)
    np.testing.assert_allclose(env.ending().ob, last, 0, 1e-5)


@pytest.mark.parametrize("kind", [NormalizeObservation, NormalizeReward])
def test_saved_statistics_come_back_exactly_and_stay_when_frozen(kind, tmp_path):
    trained = kind(pendulums())
    push(trained, 9)
    trained.close()
    trained.save(tmp_path / "new" / "statistics.json")
    env = kind(pendulums(2), frozen=True, clip=0.5)
    env.load(tmp_path / "new" / "statistics.json")
    push(env, 7)
    reset(env)
    push(env, 1)
    assert env.state_dict() == trained.state_dict()
    assert np.abs(env.observe()[kind is NormalizeObservation]).max() <= 0.5
    env.frozen = False
    push(env, 1)
    assert env.state_dict() != trained.state_dict()


def test_version_1_loads():
    env = NormalizeObservation(CountingEnv(), frozen=True)
    env.load(FIXTURE)
    assert env.observe()[1].tolist() == [-1.5]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda s: s.update(version=2), "upgrade batchenv"),
        (lambda s: s.update(format="other"), "not statistics"),
        (lambda s: s.update(moments={"x": {}}), r"needs statistics of \['observation'\]"),
        (lambda s: s["moments"]["observation"].update(mean=[1, 2]), r"for \(2,\)"),
        (lambda s: s["moments"]["observation"].update(var=-1), "not negative"),
        (lambda s: s["moments"]["observation"].pop("count"), "needs numbers"),
    ],
)
def test_wrong_statistics_are_refused_by_name_and_change_nothing(change, words, tmp_path):
    env, state = NormalizeObservation(CountingEnv()), json.loads(FIXTURE.read_text())
    before = env.state_dict()
    change(state)
    (tmp_path / "bad.json").write_text(json.dumps(state))
    with pytest.raises(RecordingError, match=f"bad.json.*{words}"):
        env.load(tmp_path / "bad.json")
    assert env.state_dict() == before


def test_a_nan_is_named_and_kept_out_of_the_statistics():
    env = NormalizeObservation(batchenv.vectorize_gym(2, lambda: Echo(spaces.Box(0, 1)), workers=0))
    before = env.state_dict()
    env.act(np.array([[0], [np.nan]]))
    with pytest.raises(SpaceError, match="row 1: observation is NaN"):
        env.observe()
    assert env.state_dict() == before


def test_only_the_reals_of_a_dict_are_normalized():
    space = spaces.Dict(a=spaces.Box(5, 6, (2,)), b=spaces.Discrete(9), c=spaces.Text(3))
    inner = batchenv.vectorize_gym(8, lambda: Echo(space), seed=0, workers=0)
    ob = NormalizeObservation(inner).observe()[1]
    assert abs(ob["a"].mean()) < 0.01 and (ob["b"] == inner.observe()[1]["b"]).all()


def test_a_forced_reset_ends_an_episode_unless_it_had_no_step():
    env = EpisodeStatistics(CountingEnv(3, [2, 2, 9]))
    for _ in range(2):
        env.act([1, 1, 1])
    reset(env, mask=[True, False, True])
    assert [info.get("episode", {}).get("r") for info in env.get_info()] == [None, 2, 2]
    assert env.episodes == 3


def test_a_time_limit_keeps_the_last_reward_and_info_and_is_seen_beneath_it():
    beneath = EpisodeStatistics(batchenv.make("CartPole-v1", 2, 0, 0))
    env = wrappers.TimeLimit(beneath, 3)
    for _ in range(3):
        env.act([0, 1])
    assert env.get_info()[0]["episode"]["l"] == 3 and env.ending().truncated.all()
    reset(env, mask=[True, False])
    assert env.observe()[0].tolist() == [0, 1]


def test_a_stack_shows_a_state_that_was_set():
    env = FrameStack(batchenv.make("native/CartPole-v1", 1, 0), 2)
    saved, ob = env.callmethod("get_state"), env.observe()[1]
    env.act([0])
    env.callmethod("set_state", saved)
    assert (env.observe()[1] == ob).all()


def test_a_reset_mends_a_failed_step_through_every_layer(workers):
    inner = batchenv.vectorize_gym(3, lambda: Faulty(raise_error, at=1), seed=0, workers=0)
    inner = batchenv.AsynchronousWrapper(inner) if workers else inner
    with FrameStack(EpisodeStatistics(inner), 2) as env:
        with pytest.raises(BatchEnvError, match="too hot"):
            env.act([0] * 3), env.observe()
        reset(env)
        env.act([0] * 3)
        assert env.observe()[1][:, :, 0].tolist() == [[0, 1]] * 3


def test_rescaled_extremes_are_within_the_bounds_that_a_strict_env_holds():
    env = wrappers.RescaleAction(pendulums(2), 0.1, 0.7)
    env.act(np.array([[0.1], [0.7]], np.float32))
    with pytest.raises(SpaceError, match="row 1.*outside"):
        env.act(np.array([[0.1], [0.8]], np.float32))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: wrappers.TimeLimit(TimingEnv(), 5), "restart"),
        (lambda: wrappers.ClipAction(CountingEnv()), "needs real actions"),
        (lambda: wrappers.ClipAction(pendulums(2)).act([[0.0], [np.nan]]), "row 1.*NaN"),
        (lambda: wrappers.RescaleAction(wrappers.ClipAction(pendulums())), "bounded"),
        (lambda: wrappers.RescaleAction(pendulums(), 1, 1), "low < high"),
        (lambda: wrappers.ClipReward(pendulums(), 1, 0), "low <= high"),
        (lambda: wrappers.GrayscaleObservation(pendulums()), "uint8 images"),
        (lambda: wrappers.ResizeObservation(TimingEnv(), 84), r"\(height, width\)"),
        (lambda: wrappers.FlattenObservation(CountingEnv()), "over the limit"),
        (lambda: wrappers.TransformObservation(pendulums(), lambda ob: ob[0]), "must have shape"),
        (lambda: wrappers.TransformReward(pendulums(), np.sum).observe(), "must have shape"),
        (lambda: FrameStack(pendulums(), 0), "size"),
        (lambda: FrameStack(batchenv.make("MiniGrid-Empty-5x5-v0", workers=0), 2), "Object"),
        (lambda: NormalizeReward(pendulums(), gamma=2), "gamma"),
    ],
)
def test_mistakes_are_named(make, words):
    with pytest.raises(BatchEnvError, match=words):
        make()


@pytest.mark.parametrize("num", [3, 192, 30_000])
def test_normalized_observations_follow_the_moments_though_the_env_reuses_its_array(num):
    source = batchenv.make("native/CartPole-v1", num, 0, copy=False)
    env, rng = wrappers.NormalizeObservation(source), np.random.default_rng(0)
    seen = [source.observe()[1].copy()]
    changes = [
        lambda: None,
        lambda: batchenv.reset(env, mask=rng.random(num) < 0.5),
        lambda: env.callmethod("set_state", [{"x": 0.5}] + [None] * (num - 1)),
        lambda: env.load_state_dict(env.state_dict()),
        env.ending,
    ]
    for change in changes:
        env.act(rng.integers(2, size=num))
        env.catch_up()
        seen.append(source.observe()[1].copy())
        change()
        every = np.concatenate(seen).astype(float)
        weights = np.append(np.ones(len(every)), 1e-4)  # with the prior, of mean 0 and variance 1
        mean = every.sum(0) / weights.sum()
        var = (((every - mean) ** 2).sum(0) + 1e-4 * (1 + mean**2)) / weights.sum()
        expected = (source.observe()[1] - mean) / np.sqrt(var + 1e-8)
        for _ in range(2):
            np.testing.assert_allclose(env.observe()[1], expected, rtol=1e-6, atol=1e-7)
