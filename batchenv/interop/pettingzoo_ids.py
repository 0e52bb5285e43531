"""Makes the games of PettingZoo's own registry."""

from __future__ import annotations

import contextlib
import importlib.util
from typing import Any

from batchenv.core.concat import join
from batchenv.core.env import Env
from batchenv.errors import BatchEnvError, UsageError
from batchenv.interop.from_pettingzoo import FromPettingZooEnv
from batchenv.interop.turns import Turns
from batchenv.system.extras import require


def game_names() -> list[str]:
    """Return names such as ``classic/rps-v2``, if PettingZoo is installed."""
    if importlib.util.find_spec("pettingzoo") is None:
        return []
    return list(getattr(require("pettingzoo", "listing its games"), "aec_registry", ()))


def batch_of_game(game: Any, seed: int | None, copy: bool) -> Env:
    """Return a parallel or a turn-based game as a batch, with a row for each agent."""
    return FromPettingZooEnv(Turns(game) if hasattr(game, "agent_iter") else game, seed, copy=copy)


def _make_game(name: str, kwargs: dict[str, Any]) -> Any:
    library = require("pettingzoo", f"making {name}")
    try:
        return library.make(
            "parallel" if name in library.parallel_registry else "aec", name, **kwargs
        )
    except BatchEnvError:
        raise
    except Exception as error:
        raise UsageError(f"PettingZoo cannot make {name}: {error}") from error


def count_agents(name: str, kwargs: dict[str, Any]) -> int:
    with contextlib.closing(_make_game(name, kwargs)) as game:
        return len(game.possible_agents)


def make_games(name: str, /, num: int, seed: list[int | None], copy: bool, **kwargs: Any) -> Env:
    """Return ``num`` rows, with a row for each agent of a game. It takes its first row's seed."""
    firsts = seed[:: count_agents(name, kwargs)]
    return join(lambda x=x: batch_of_game(_make_game(name, kwargs), x, copy) for x in firsts)  # type: ignore[misc]
