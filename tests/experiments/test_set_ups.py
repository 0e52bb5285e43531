import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import FrameStackObservation, TimeLimit, TransformReward

import batchenv
from batchenv import per_row
from batchenv.core.random_actions import random_actions
from batchenv.errors import UsageError
from batchenv.recorders.replay import make_again, replay

GRIDS = ["MiniGrid-Empty-5x5-v0", "MiniGrid-DoorKey-5x5-v0"]


def record(env, directory, steps=40):
    with batchenv.TrajectoryRecorderWrapper(env, directory) as recorder:
        actions = random_actions(env.ac_space, env.num, 0)
        for _ in range(steps):
            recorder.act(next(actions))
    return batchenv.load_trajectories(directory, unfinished=True)


@pytest.mark.parametrize("workers", [0, 2])
def test_wrappers_go_on_each_row_and_are_replayed(workers, tmp_path):
    wrappers = [functools.partial(TimeLimit, max_episode_steps=7), "FrameStackObservation(3)"]
    env = batchenv.make("Hopper-v5", 3, 4, workers, wrappers=wrappers)
    real = FrameStackObservation(gymnasium.make("Hopper-v5"), 3)
    assert (env.observe()[1][2] == real.reset(seed=6)[0]).all()
    episodes = record(env, tmp_path)
    assert len(episodes[0]["reward"]) == 7
    assert replay(tmp_path).episodes == len(episodes)


class Racer(gymnasium.Env):
    """It shows its own two arguments, whose names are also those of options of `make`."""

    observation_space = gymnasium.spaces.Box(0, 9, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, accelerate=5, wrappers="abc"):
        self.ob = np.array([accelerate, len(wrappers)], np.float32)

    def reset(self, *, seed=None, options=None):
        return self.ob, {}

    def step(self, action):
        return self.ob, 0.0, True, False, {}


@pytest.fixture
def racer(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Racer-v0", Racer)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    return spec.id


@pytest.mark.parametrize(
    ("options", "ob"),
    [
        ({}, [5, 3]),
        ({"accelerate": False, "wrappers": []}, [0, 0]),
        ({"accelerate": True}, [1, 3]),
        ({"accelerate": 2.5, "wrappers": ["a"]}, [2.5, 1]),
    ],
)
def test_an_env_gets_its_own_arguments_that_are_named_like_ours(racer, options, ob, tmp_path):
    env = batchenv.make(racer, 1, 0, 0, env_kwargs=options)
    assert env.observe()[1].tolist() == [ob]
    episodes = record(env, tmp_path, steps=3)
    assert replay(tmp_path).episodes == len(episodes)
    with pytest.raises(UsageError, match="has no twin"):
        replay(tmp_path, accelerate=True)


def test_the_arguments_of_a_recording_cannot_name_a_wrapper():
    origin = {"id": "CartPole-v1", "seed": 0, "kwargs": {"wrappers": ["FrameStackObservation(3)"]}}
    with pytest.raises(batchenv.BatchEnvError, match="unexpected keyword argument 'wrappers'"):
        make_again(origin, renders=False)


def test_a_wrapper_that_is_code_is_replayed_only_if_trusted(tmp_path):
    wrappers = per_row([[lambda env: TransformReward(env, lambda rew: 3 * rew)], []])
    episodes = record(batchenv.make("CartPole-v1", 2, 0, 0, wrappers=wrappers), tmp_path)
    assert {(x["origin"]["row"], x["reward"][0]) for x in episodes} == {(0, 3), (1, 1)}
    assert "--trusted" in replay(tmp_path).skipped[0]
    assert replay(tmp_path, trusted=True).episodes == len(episodes)


@pytest.mark.sweep(keep=2)
@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize(
    ("ids", "options"),
    [
        (GRIDS, {"max_steps": per_row([5, 6, 7, 8])}),
        (GRIDS, {"accelerate": True}),
        (["CartPole-v1", "native/CartPole-v1"], {"max_episode_steps": per_row([3, 4, 5, 6])}),
        (["procgen/maze", "procgen/bigfish"], {"start_level": per_row([1, 2, 3, 3])}),
    ],
)
def test_each_row_keeps_its_task_and_arguments(ids, options, workers, tmp_path):
    episodes = record(batchenv.make(ids, 4, 0, workers, **options), tmp_path)
    origins = {x["origin"]["row"]: x["origin"] for x in episodes}
    assert [origins[row]["id"] for row in range(4)] == [ids[0], ids[0], ids[1], ids[1]]
    assert replay(tmp_path).episodes == len(episodes)


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((GRIDS, 3), {}, "equal shares"),
        (([],), {}, "list of them"),
        (("native/CartPole-v1",), {"wrappers": [TimeLimit]}, "only to Gymnasium envs"),
        (
            ("CartPole-v1",),
            {"wrappers": [batchenv.wrappers.ClipReward]},
            "around the env that make",
        ),
        (("CartPole-v1",), {"wrappers": ["TimeLimit(x)"]}, "cannot read the wrapper"),
        (("CartPole-v1",), {"wrappers": ["StickyAction(0.5)"], "accelerate": True}, "twin"),
    ],
)
def test_a_wrong_set_up_is_refused(arguments, options, words):
    with pytest.raises(ValueError, match=words):
        batchenv.make(*arguments, **options)


def test_vectorize_gym_takes_a_function_for_each_row():
    functions = [functools.partial(gymnasium.make, "Pendulum-v1", g=g) for g in (1.0, 2.0)]
    with batchenv.vectorize_gym(functions) as env, batchenv.vectorize_gym(2, functions) as other:
        assert env.callmethod("g") == other.callmethod("g") == [1.0, 2.0]


def tic_tac_toe():
    from pettingzoo.classic.tictactoe.tictactoe import env

    return env()


def rock_paper_scissors():
    from pettingzoo.classic.rps.rps import parallel_env

    return parallel_env(max_cycles=3)


@pytest.mark.parametrize("workers", [0, 2])
def test_turn_based_games_equal_pettingzoos_own_loop(workers):
    games, rng, wins = [tic_tac_toe() for _ in range(3)], np.random.default_rng(0), 0
    for game in games:
        game.reset()
    source = batchenv.vectorize_pettingzoo(tic_tac_toe, 3, workers=workers)
    with batchenv.wrappers.EpisodeStatistics(source, window=1000) as env:
        for _ in range(60):
            ob, movers = env.observe()[1], np.flatnonzero(env.callmethod("agent_mask"))
            ac, rewards, ends = np.zeros(6, int), [], []
            for index, (game, row) in enumerate(zip(games, movers, strict=True)):
                assert row == 2 * index + game.possible_agents.index(game.agent_selection)
                assert (game.last()[0]["observation"] == ob["observation"][row]).all()
                ac[row] = rng.choice(np.flatnonzero(ob["action_mask"][row]))
                game.step(ac[row])
                rewards += game.rewards.values()
                ends += game.terminations.values()
                if ends[-1]:
                    game.reset()
            env.act(ac)
            rew, _, first = env.observe()
            assert (rew.tolist(), first.tolist()) == (rewards, ends)
            wins += rewards.count(1)
        assert (env.returns == 1).sum() == (env.returns == -1).sum() == wins > 10


def test_no_worker_splits_a_parallel_game():
    with batchenv.vectorize_pettingzoo(rock_paper_scissors, 3, workers=2, seed=0) as env:
        assert [part.num for part in env.parts] in ([2, 4], [4, 2])
        env.act([0, 1, 1, 1, 0, 2])
        assert env.observe()[0].tolist() == [-1, 1, 0, 0, 1, -1]
