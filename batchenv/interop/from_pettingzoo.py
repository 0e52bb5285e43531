"""The agents of a PettingZoo parallel env as rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.core.batch import Batch
from batchenv.core.calls import AGENT_MASK
from batchenv.core.gym_spaces import from_gym_space
from batchenv.core.snapshot import snapshot
from batchenv.core.traits import Traits
from batchenv.errors import NoMethodError, SpaceError, UsageError
from batchenv.interop.foreign import ForeignRows, InfosByRow, refuse_stepping
from batchenv.interop.turns import Turns


class FromPettingZooEnv(Batch, changes=()):
    """One game, with a row for each of its ``possible_agents``, which all need the same spaces.

    When an agent leaves, its episode ends. Its row is then empty until the agent is back: it has a
    blank observation and no reward, and its actions are dropped. ``callmethod("agent_mask")`` and
    ``info["agent_mask"]`` are false for it. When the last agent has left, the game is reset.
    """

    _is_opaque = True

    def __init__(self, parallel_env: Any, seed: int | None = None, *, copy: bool = True) -> None:
        rows = AgentRows(parallel_env, seed)
        super().__init__(rows, copy)
        self.parallel_env = parallel_env
        self.agents = rows.agents


class AgentRows(ForeignRows):
    traits = Traits(counts_moves=True, has_empty_rows=True)
    _resets_together = "the agents of one game cannot be reset one by one"

    def __init__(self, parallel_env: Any, seed: int | None) -> None:
        if hasattr(parallel_env, "agent_iter") and not isinstance(parallel_env, Turns):
            raise UsageError(
                "this PettingZoo env is turn-based (AEC); make it with parallel_env(), or give its "
                "function to batchenv.vectorize_pettingzoo"
            )
        if not getattr(parallel_env, "possible_agents", None):
            raise UsageError("expected a PettingZoo parallel env that lists its possible_agents")
        self.parallel_env = game = parallel_env
        self.agents = list(game.possible_agents)
        spaces = [
            (from_gym_space(game.observation_space(a)), from_gym_space(game.action_space(a)))
            for a in self.agents
        ]
        for row, found in enumerate(spaces):
            if found != spaces[0]:
                raise SpaceError(
                    f"{self.agents[row]} has the spaces {found}, but {self.agents[0]} has "
                    f"{spaces[0]}; pad them to match, as SuperSuit's pad wrappers do",
                    [row],
                )
        super().__init__(*spaces[0], len(self.agents))
        self.has_frames = getattr(game, "render_mode", None) == "rgb_array"
        self._present = np.zeros(self.num, bool)
        self._blank = self.ob_layout.build(
            [
                None if leaf.is_object else np.clip(0, *leaf.bounds())
                for leaf in self.ob_layout.leaves
            ]
        )
        for row in range(self.num):
            self._write_row(row, self._blank)
        self._reset_at_start([seed] * self.num)

    def _step_rows(self, ac: Any) -> None:
        game, buffers, layout = self.parallel_env, self.buffers, self.ac_layout
        acs = layout.rows(layout.flatten(ac), self.num)
        playing = self._present.nonzero()[0].tolist()
        obs, rews, terminated, truncated, infos = game.step(
            {self.agents[r]: acs[r] for r in playing}
        )
        infos = snapshot(infos)
        self._infos = InfosByRow(lambda row: dict(infos.get(self.agents[row]) or {}))
        buffers.rew[:], buffers.first[:] = 0, False
        still_in = set(game.agents)
        for row in playing:
            agent = self.agents[row]
            buffers.rew[row] = rews.get(agent, 0)
            if agent in obs:
                self._store(row, obs[agent])
            if terminated.get(agent) or truncated.get(agent) or agent not in still_in:
                self._cross(row, truncated=not terminated.get(agent))
                self._write_row(row, self._blank)
                self._present[row] = False
                still_in.discard(agent)
        for row, agent in enumerate(self.agents):
            if agent in still_in and not self._present[row] and agent in obs:
                self._cross(row, truncated=True)
                self._enter(row, obs[agent], infos.pop(agent, None))
        if not self._present.any():
            for row in (~buffers.first).nonzero()[0].tolist():
                self._cross(row, truncated=True)
            self._reset_rows([None], self._present, None)

    def _store(self, row: int, ob: Any) -> None:
        try:
            self._write_row(row, ob)
        except SpaceError as error:
            raise SpaceError(f"{self.agents[row]}'s {error.message}", [row]) from None

    def _cross(self, row: int, truncated: bool) -> None:
        rew = self.buffers.rew[row]
        self.buffers.cut_short(row)
        self.buffers.rew[row], self.buffers.truncated[row] = rew, truncated

    def _enter(self, row: int, ob: Any, info: dict[str, Any] | None) -> None:
        self._store(row, ob)
        self._present[row] = True
        self._reset_infos[row] = snapshot(dict(info or {}))

    def _reset_rows(self, seeds: Sequence[int | None], mask: np.ndarray, options: Any) -> None:
        obs, infos = self.parallel_env.reset(seed=seeds[0], options=options)
        present = set(self.parallel_env.agents)
        for row, agent in enumerate(self.agents):
            if agent in present:
                self._enter(row, obs[agent], infos.get(agent))
            else:
                self._write_row(row, self._blank)
                self._present[row] = False

    def occupied_rows(self) -> list[bool]:
        return self._present.tolist()  # type: ignore[no-any-return]

    def infos(self) -> list[dict[str, Any]]:
        infos = super().infos()
        for info, agent, acts in zip(infos, self.agents, self._agent_mask(), strict=True):
            info["agent"], info[AGENT_MASK] = agent, acts
        return infos

    def _agent_mask(self) -> list[bool]:
        if isinstance(self.parallel_env, Turns):
            return [agent == self.parallel_env.mover for agent in self.agents]
        return self.occupied_rows()

    def _frames(self) -> Sequence[Any]:
        return [self.parallel_env.render()] * self.num

    def _call(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The game's method, such as ``state``, is called once, with row 0's arguments."""
        if method == AGENT_MASK:
            return self._agent_mask()
        refuse_stepping(method)
        if not callable(function := getattr(self.parallel_env, method, None)):
            raise NoMethodError(f"{self.parallel_env} has no method {method!r}")
        return [function(*(a[0] for a in args), **{k: v[0] for k, v in kwargs.items()})] * self.num

    def close(self) -> None:
        self.parallel_env.close()
