import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.butterfly.knights_archers_zombies import knights_archers_zombies
from pettingzoo.classic.rps import rps
from pettingzoo.test import parallel_api_test

import batchenv
from batchenv import BatchEnvError, FromPettingZooEnv
from batchenv.core.random_actions import random_actions
from batchenv.recorders.replay import replay
from batchenv.wrappers import EpisodeStatistics


class Relay(ParallelEnv):
    """``early`` terminates on step 1, ``late`` joins on step 2, and step 3 truncates the rest."""

    metadata = {"name": "relay"}
    possible_agents = ["early", "steady", "late"]
    _observation_space, _action_space = spaces.Discrete(9), spaces.Discrete(2)

    def observation_space(self, agent):
        return self._observation_space

    def action_space(self, agent):
        return self._action_space

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["early", "steady"]
        return dict.fromkeys(self.agents, 5), {agent: {"t": 0} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        told = self.agents + ["late"] * (self.t == 2)
        self.agents = [agent for agent in told if agent != "early" and self.t < 3]
        return (
            dict.fromkeys(told, 5 + self.t),
            {agent: actions.get(agent, 0) for agent in told},
            {agent: agent == "early" for agent in told},
            dict.fromkeys(told, self.t == 3),
            {agent: {"t": self.t} for agent in told},
        )


def test_agents_leave_and_join_at_boundaries_and_empty_rows_are_masked():
    parallel_api_test(Relay())
    env, seen = EpisodeStatistics(FromPettingZooEnv(Relay())), []
    for _ in range(3):
        env.act([1, 1, 1])
        mask = env.callmethod("agent_mask")
        assert mask == [info["agent_mask"] for info in env.get_info()]
        seen.append(np.array([*env.observe(), *env.ending(), mask]).tolist())
    assert seen == [
        # rew, ob, first, truncated, last ob, mask
        [[1, 1, 0], [0, 6, 0], [1, 0, 0], [0, 0, 0], [6, 6, 0], [0, 1, 0]],
        [[0, 1, 0], [0, 7, 7], [0, 0, 1], [0, 0, 1], [0, 7, 0], [0, 1, 1]],
        [[0, 1, 1], [5, 5, 0], [1, 1, 1], [1, 1, 1], [0, 8, 8], [1, 1, 0]],
    ]
    assert env.lengths.tolist() == [1, 3, 1]


def test_a_real_game_gives_each_agent_its_own_steps():
    game = knights_archers_zombies.parallel_env(max_cycles=150, spawn_delay=2)
    twin = knights_archers_zombies.parallel_env(max_cycles=150, spawn_delay=2)
    env, (obs, _), left_early = FromPettingZooEnv(game, seed=1), twin.reset(seed=1), 0
    actions, rows = random_actions(env.ac_space, 4, 0), {a: i for i, a in enumerate(env.agents)}
    for _ in range(400):
        assert env.callmethod("agent_mask") == [agent in twin.agents for agent in env.agents]
        assert all((env.observe()[1][rows[a]] == obs[a]).all() for a in twin.agents)
        left_early += len(twin.agents) < 4
        env.act(ac := next(actions))
        obs, rews, terminated, truncated, _ = twin.step({a: ac[rows[a]] for a in twin.agents})
        rew, _, first = env.observe()
        for agent, ob in obs.items():
            row = rows[agent]
            assert (env.ending().ob[row] == ob).all() and rew[row] == rews[agent]
            assert first[row] == (terminated[agent] or truncated[agent])
        obs = obs if twin.agents else twin.reset()[0]
    assert left_early


def test_games_join_into_one_batch_across_processes():
    games = [batchenv.SubprocEnv(lambda: FromPettingZooEnv(rps.parallel_env())) for _ in "ab"]
    with batchenv.ConcatEnv(games) as env:
        env.act([0, 1, 2, 2])
        assert env.observe()[0].tolist() == [-1, 1, 0, 0]


def test_mistakes_are_named():
    class Unlike(Relay):
        def action_space(self, agent):
            return spaces.Discrete(len(agent))

    for use, words in [
        (lambda: FromPettingZooEnv(rps.env()), "parallel_env"),
        (lambda: FromPettingZooEnv(Unlike()), "row 1: steady has the spaces"),
        (lambda: batchenv.reset(FromPettingZooEnv(Relay()), mask=[True, False, True]), "at once"),
        (lambda: batchenv.Wrapper(Relay()), "wrap it in FromPettingZooEnv"),
    ]:
        with pytest.raises(BatchEnvError, match=words):
            use()


@pytest.mark.parametrize("name", ["classic/rps-v2", "classic/tictactoe-v3"])
def test_a_game_by_its_id_can_be_replayed(name, workers, tmp_path):
    source = batchenv.make(f"pettingzoo/{name}", 4, 0, workers)
    with batchenv.TrajectoryRecorderWrapper(source, tmp_path) as env:
        for step in range(20):
            env.act(np.full(4, step % 3))
    assert replay(tmp_path).episodes >= 4
    with pytest.raises(ValueError, match="multiple of that"):
        batchenv.make(f"pettingzoo/{name}", 3)
