"""Has compiled code play a list of seeded episodes, and add up their returns as it goes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchenv.core.env import Env
from batchenv.envs.native.base import NativeEnv
from batchenv.envs.native.engine import CompiledEngine
from batchenv.envs.native.maths import scramble
from batchenv.envs.native.words import EPISODE


class EpisodeTable:
    """While it is entered, each row of ``env`` goes through its own list of episodes.

    Episode ``k`` has the seed ``seed + k``. Each of ``shares`` has some episodes, and the rows that
    take them in turn. A row that has played all of its own goes on with episodes that do not count.
    """

    @staticmethod
    def fits(env: Env, max_steps: int) -> bool:
        """Return whether ``env`` is compiled, and nothing else needs to see its steps."""
        if not isinstance(env, NativeEnv) or env._declared.changes:
            return False
        return (
            isinstance(env._games.engine, CompiledEngine)
            and env._has_no_infos()
            and not env._watchers
            and (env.max_episode_steps or max_steps + 1) <= max_steps
        )

    def __init__(
        self, env: Any, seed: int, count: int, shares: Sequence[tuple[np.ndarray, np.ndarray]]
    ) -> None:
        self._env, self._seed, self._count = env, seed, count
        self._episodes = episodes = np.zeros(count + 1, EPISODE)  # the last is for all the rest
        episodes["rng"] = scramble(np.arange(count + 1, dtype=np.uint64) + np.uint64(seed % 2**64))
        episodes["next"] = count
        self._first = np.full(env.num, count)
        for numbers, rows in shares:
            self._first[rows[: len(numbers)]] = numbers[: len(rows)]
            episodes["next"][numbers[: -len(rows)]] = numbers[len(rows) :]
        self._words = env._games.memory.tally

    def __enter__(self) -> EpisodeTable:
        self._env.restart([self._seed + k for k in self._first.tolist()], [True] * self._env.num)
        self._words[1:] = self._first
        self._words[0] = self._episodes.ctypes.data
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._words[0] = 0

    def count_busy_rows(self) -> int:
        return int(np.count_nonzero(self._words[1:] - self._count))

    def results(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the return and the length of each episode."""
        return self._episodes["return"][:-1].copy(), self._episodes["length"][:-1].copy()
