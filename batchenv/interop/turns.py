"""Shows a turn-based PettingZoo game as a parallel one, in which each step is one move."""

from __future__ import annotations

from typing import Any


class Turns:
    """Only the action of the ``mover`` is taken. Every agent sees the game and gets its reward."""

    def __init__(self, game: Any) -> None:
        self._game = game
        self.agents: list[Any] = []

    @property
    def mover(self) -> Any:
        return self._game.agent_selection

    def reset(self, seed: int | None, options: Any) -> tuple[dict[Any, Any], dict[Any, Any]]:
        game = self._game
        game.reset(seed=seed, options=options)
        self.agents = list(game.agents)
        return {agent: game.observe(agent) for agent in self.agents}, dict(game.infos)

    def step(self, actions: dict[Any, Any]) -> tuple[dict[Any, Any], ...]:
        game = self._game
        game.step(actions[self.mover])
        obs = {agent: game.observe(agent) for agent in game.agents}
        results = game.rewards, game.terminations, game.truncations, game.infos
        rewards, terminated, truncated, infos = map(dict, results)
        # An agent that is done has one more turn, in which it only leaves.
        while game.agents and self._is_done(self.mover):
            game.step(None)
        self.agents = [agent for agent in game.agents if not self._is_done(agent)]
        return obs, rewards, terminated, truncated, infos

    def _is_done(self, agent: Any) -> bool:
        return bool(self._game.terminations[agent] or self._game.truncations[agent])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._game, name)
