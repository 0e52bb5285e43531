"""Importing this registers the compiled envs with Gymnasium, under the ids that ``make`` takes.

>>> import gymnasium
>>> gymnasium.make("batchenv.gym_envs:native/CartPole-v1").action_space
Discrete(2)
"""

from __future__ import annotations

from typing import Any

from batchenv.adapters.to_gymnasium import ToGymnasiumEnv, ToGymnasiumVectorEnv
from batchenv.envs import games
from batchenv.registry.ids import NATIVE
from batchenv.system.extras import require
from batchenv.system.import_paths import find_func

__all__: list[str] = []

_gymnasium = require("gymnasium", "registering envs with it")
_NO_LIMIT = 2**62


def _class(game: str) -> Any:
    return find_func(f"batchenv.envs.games.{games.CLASSES[game]}")


class _SingleEnv(ToGymnasiumEnv):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}

    def __init__(self, game: str, render_mode: str | None = None) -> None:
        # `gymnasium.make` adds the time limit, as it does to any env.
        batch = _class(game)(1, None, render_mode, max_episode_steps=_NO_LIMIT)
        super().__init__(batch)
        self.metadata = {**_SingleEnv.metadata, "render_fps": batch.tps or 30}


def _vector(game: str, num_envs: int, autoreset_mode: Any = "NextStep", **options: Any) -> Any:
    return ToGymnasiumVectorEnv(_class(game)(num_envs, **options), autoreset_mode)


for _game in games.CLASSES:
    if NATIVE + _game not in _gymnasium.registry:
        _gymnasium.register(
            NATIVE + _game,
            entry_point=f"{__name__}:_SingleEnv",
            vector_entry_point=f"{__name__}:_vector",
            max_episode_steps=_class(_game).max_episode_steps,
            kwargs={"game": _game},
        )
