"""Gymnasium's three autoreset modes, out and in."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import batchenv
import batchenv.gym_envs
from batchenv import BatchEnvError, FromGymnasiumVectorEnv, ToGymnasiumVectorEnv, wrappers
from batchenv.core.random_actions import random_actions
from batchenv.envs import games
from batchenv.testing import CountingEnv, TimingEnv
from tests.gym_envs import Counter

MODES = ["NextStep", "SameStep", "Disabled"]
pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")


def counter():
    return Counter(lengths=(2, 3, 1, 3), terminates=(True, False, False))


def cartpole():
    return gymnasium.make("CartPole-v1", max_episode_steps=14)


def run(envs, steps=50):
    """Everything that a script would see, with some resets thrown in."""
    rng, seen = np.random.default_rng(0), [envs.reset(seed=0)]
    for step in range(steps):
        seen.append(result := envs.step(rng.integers(2, size=envs.num_envs)))
        mask = result[2] | result[3]
        if step % 13 == 12:
            seen.append(envs.reset(options={"reset_mask": np.arange(envs.num_envs) % 2 == 0}))
            mask[::2] = False
        if step == 30:
            seen.append(envs.reset())
        elif envs.metadata["autoreset_mode"].value == "Disabled" and mask.any():
            seen.append(envs.reset(options={"reset_mask": mask.copy()}))
    envs.close()
    return [(*rest, {**i, "final_obs": list(i.get("final_obs", ()))}) for *rest, i in seen]


@pytest.mark.sweep(keep=6)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "one", [cartpole, lambda: gymnasium.make("FrozenLake-v1", is_slippery=False)]
)
def test_each_mode_gives_what_gymnasium_gives(mode, one, workers):
    envs = ToGymnasiumVectorEnv([one] * 5, mode, workers=workers)
    np.testing.assert_equal(run(envs), run(SyncVectorEnv([one] * 5, autoreset_mode=mode)))


def test_next_step_mode_holds_rows_through_wrappers_and_joins(workers):
    def stack(env):
        env = wrappers.TransformReward(wrappers.TimeLimit(env, 9), lambda rew: rew + 1)
        return wrappers.FrameStack(wrappers.TransformAction(env, lambda ac: 1 - ac), 3)

    def one():
        theirs = gymnasium.wrappers
        env = theirs.TransformReward(theirs.TimeLimit(cartpole(), 9), lambda rew: rew + 1)
        return theirs.FrameStackObservation(theirs.TransformAction(env, lambda ac: 1 - ac, None), 3)

    def rows_of(rows):
        return stack(batchenv.vectorize_gym(len(rows), cartpole, workers=0))

    inside = batchenv.PoolEnv(rows_of, 3, 2) if workers else rows_of(range(3))
    env = batchenv.ConcatEnv([inside, stack(batchenv.vectorize_gym(2, cartpole, workers=workers))])
    np.testing.assert_equal(
        run(ToGymnasiumVectorEnv(env, "NextStep")), run(SyncVectorEnv([one] * 5))
    )


def test_statistics_and_normalization_beneath_never_see_a_filler_step():
    statistics = wrappers.EpisodeStatistics(CountingEnv(2, [2, 3]))
    scaled = wrappers.NormalizeReward(wrappers.NormalizeObservation(statistics))
    envs = ToGymnasiumVectorEnv(scaled, "next_step")
    envs.reset()
    for _ in range(11):
        envs.step(np.array([1, 1]))
    assert statistics.returns.tolist() == statistics.lengths.tolist() == [2, 3, 2, 3, 2, 2, 3]
    assert round(scaled.state_dict()["moments"]["the discounted return"]["count"]) == 17


@pytest.mark.parametrize("game", ["CartPole-v1", "Snake-v0"])
def test_compiled_envs_wait_exactly_as_single_ones_do(game):
    def make(mode):
        return gymnasium.make_vec(f"native/{game}", 20, mode, max_episode_steps=11)

    assert isinstance(make(None), ToGymnasiumVectorEnv)
    single = make("sync")
    step = single.step  # an episode that terminates on its last step is not also truncated
    single.step = lambda ac: (*(r := step(ac))[:3], r[3] & ~r[2], r[4])
    np.testing.assert_equal(run(make(None)), run(single))


@pytest.mark.sweep(keep=2)
@pytest.mark.parametrize("game", games.CLASSES)
def test_compiled_envs_pass_the_checker_of_gymnasium(game):
    check_env(gymnasium.make(f"native/{game}").unwrapped)


class Plain(batchenv.Wrapper):
    """It might count steps, so its rows cannot be held."""

    def act(self, ac):
        self.env.act(ac)


def test_rows_that_cannot_wait_are_reset_instead():
    envs = ToGymnasiumVectorEnv(Plain(CountingEnv(2, [1, 3])), "NextStep")
    envs.reset()
    steps = [envs.step(np.array([1, 1])) for _ in range(4)]
    assert [step[0].tolist() for step in steps] == [[1, 1], [0, 2], [1, 3], [0, 0]]
    assert [step[1].tolist() for step in steps] == [[1, 1], [0, 1], [1, 1], [0, 0]]
    assert [step[3].tolist() for step in steps] == [[1, 0], [0, 0], [1, 1], [0, 0]]


def test_a_filler_step_that_would_pass_for_real_is_refused(tmp_path):
    for env, words in [
        (batchenv.TrajectoryRecorderWrapper(CountingEnv(2), tmp_path), "a recorder"),
        (wrappers.EpisodeStatistics(Plain(CountingEnv(2))), "EpisodeStatistics"),
        (Plain(wrappers.EpisodeStatistics(CountingEnv(2))), "EpisodeStatistics"),
        (batchenv.FromBaselinesVecEnv(batchenv.ToBaselinesVecEnv(CountingEnv(2))), "one row alone"),
        (TimingEnv(num=2), "cannot skip a step in one row"),
    ]:
        with env, pytest.raises(BatchEnvError, match=f"next-step mode.*{words}.*SameStep"):
            ToGymnasiumVectorEnv(env, "NextStep")


def test_a_step_after_an_ending_is_refused_when_autoreset_is_disabled():
    envs = ToGymnasiumVectorEnv(CountingEnv(2, [5, 1]), gymnasium.vector.AutoresetMode.DISABLED)
    envs.step([0, 0])
    with pytest.raises(BatchEnvError, match="row 1: the episode is over"):
        envs.step([0, 0])


def test_observations_stay_valid_over_an_env_that_does_not_copy(workers):
    envs = ToGymnasiumVectorEnv(batchenv.vectorize_gym(2, Counter, workers=workers, copy=False))
    seen = [envs.reset()[0], envs.step([0, 0])[0], envs.step([0, 0])[0]]
    envs.close()
    assert [ob[0, 0] for ob in seen] == [0, 1, 2]


def test_what_is_set_before_the_first_reset_counts_in_it():
    envs = ToGymnasiumVectorEnv([Counter], workers=0)
    envs.set_attr("total", 7)
    assert envs.reset()[1]["opened"] == [7]


def test_text_is_rendered_and_metadata_passed_on():
    one = [lambda: gymnasium.make("FrozenLake-v1", render_mode="ansi")]
    envs, peer = ToGymnasiumVectorEnv(one, "NextStep", workers=0), SyncVectorEnv(one)
    peer.reset()
    assert (envs.render(), envs.metadata) == (peer.render(), peer.metadata)


def expect_same_transitions(env, peer, infos=True):
    with env, peer:
        actions = random_actions(env.ac_space, env.num, 0)
        for step in range(40):
            np.testing.assert_equal((env.observe(), env.ending()), (peer.observe(), peer.ending()))
            assert not infos or env.get_info() == peer.get_info()
            ac = next(actions)
            for each in (env, peer):
                each.act(ac)
                if step == 20:
                    batchenv.reset(each, mask=np.arange(env.num) == 1)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
def test_a_vector_env_in_any_mode_gives_the_transitions_of_its_single_envs(kind, mode):
    env = FromGymnasiumVectorEnv(kind([counter] * 4, autoreset_mode=mode), seed=0)
    with pytest.raises(AttributeError):
        env.callmethod("no_such_method")
    assert env.callmethod("add", [10] * 4) == [10, 11, 12, 13]
    expect_same_transitions(env, batchenv.vectorize_gym(4, counter, seed=0, workers=0))


def test_a_vector_wrapper_that_passes_masks_on_is_taken():
    envs = gymnasium.wrappers.vector.ClipReward(SyncVectorEnv([cartpole] * 3), -5, 5)
    peer = batchenv.vectorize_gym(3, cartpole, seed=0, workers=0)
    expect_same_transitions(FromGymnasiumVectorEnv(envs, 0), peer)


@pytest.mark.parametrize(
    "make",
    [
        lambda: gymnasium.make_vec("CartPole-v1", 3, "vector_entry_point"),
        lambda: gymnasium.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([cartpole] * 3)),
        lambda: gymnasium.wrappers.vector.NormalizeObservation(SyncVectorEnv([cartpole] * 3)),
    ],
)
def test_a_next_step_env_that_cannot_reset_some_rows_is_refused(make):
    with pytest.raises(BatchEnvError, match="mode NextStep.*dummy.*SameStep"):
        FromGymnasiumVectorEnv(make())


def test_the_vector_env_of_ale_gives_the_same_in_both_of_its_modes():
    from ale_py.vector_env import AtariVectorEnv

    options = {"max_num_frames_per_episode": 60, "noop_max": 5}
    envs = [AtariVectorEnv("pong", 2, autoreset_mode=mode, **options) for mode in MODES[:2]]
    expect_same_transitions(*(FromGymnasiumVectorEnv(each, 3) for each in envs), infos=False)


def test_envpool_gives_its_own_transitions_without_the_filler_steps():
    import envpool

    options = {"env_type": "gymnasium", "num_envs": 3, "seed": 5, "max_episode_steps": 10}
    raw, expected = envpool.make("CartPole-v1", **options), [[], [], []]
    ob, filler = raw.reset()[0], np.zeros(3, bool)
    for _ in range(60):
        after, rew, terminated, truncated, _ = raw.step(np.array([0, 1, 1]))
        for row in np.flatnonzero(~filler):
            expected[row].append((ob[row], rew[row], after[row], truncated[row]))
        ob, filler = after, terminated | truncated
    by_id = batchenv.make("envpool/CartPole-v1", 3, max_episode_steps=10)
    batchenv.reset(by_id, 5)
    for env in (FromGymnasiumVectorEnv(envpool.make("CartPole-v1", **options)), by_id):
        for step in range(45):
            ob = env.observe()[1]
            env.act([0, 1, 1])
            truncated, after = env.ending()
            for row, got in enumerate(zip(ob, env.observe()[0], after, truncated, strict=True)):
                np.testing.assert_equal(got, expected[row][step])
        with pytest.raises(BatchEnvError, match="seeds only when it is made"):
            batchenv.reset(env, 1, [True, False, False])
        env.close()
    with pytest.raises(BatchEnvError, match="Did you mean CartPole-v1"):
        batchenv.make("envpool/Cartpole-v1")
