"""A random agent, and the returns that it gets."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from batchenv.core.env import Env
from batchenv.core.random_actions import random_actions
from batchenv.wrappers.statistics import EpisodeTotals


@dataclass
class Tally:
    """What a run has come to so far."""

    steps: int = 0
    seconds: float = 0.0
    episodes: int = 0
    total_return: float = 0.0
    total_length: int = 0
    return_range: list[float] = field(default_factory=lambda: [math.inf, -math.inf])

    def add(self, returns: np.ndarray, lengths: np.ndarray) -> None:
        self.episodes += len(returns)
        self.total_return += float(returns.sum())
        self.total_length += int(lengths.sum())
        low, high = self.return_range
        self.return_range = [min(low, float(returns.min())), max(high, float(returns.max()))]


def play_randomly(
    env: Env, steps: int, seed: int | None, tally: Tally, report: Callable[[], None]
) -> None:
    """Take ``steps`` random actions in every row. ``report`` is called ten times a second."""
    totals = EpisodeTotals(env.num)
    start = reported = time.perf_counter()
    actions = random_actions(env.ac_space, env.num, seed)
    for step in range(1, steps + 1):
        env.act(next(actions))
        rew, _, first = env.observe()
        totals.add(rew)
        ended = first.nonzero()[0]
        if len(ended):
            tally.add(*totals.end(ended)[1:3])
        now = time.perf_counter()
        tally.steps, tally.seconds = step, now - start
        if now - reported > 0.1 or step == steps:
            reported = now
            report()
