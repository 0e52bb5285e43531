"""Steps an env for a while, and adds up the returns."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from batchenv.core.env import Env
from batchenv.core.policy import Policy
from batchenv.wrappers.statistics import EpisodeTotals


@dataclass
class Tally:
    """What a run has come to so far."""

    steps: int = 0
    seconds: float = 0.0
    episodes: int = 0
    unfinished: int = 0
    total_return: float = 0.0
    total_length: int = 0
    return_range: list[float] = field(default_factory=lambda: [math.inf, -math.inf])

    def add(self, returns: np.ndarray, lengths: np.ndarray) -> None:
        self.episodes += len(returns)
        self.total_return += float(returns.sum())
        self.total_length += int(lengths.sum())
        low, high = self.return_range
        self.return_range = [min(low, float(returns.min())), max(high, float(returns.max()))]


def roll_out(
    env: Env, policy: Policy, steps: int, tally: Tally, report: Callable[[], None]
) -> None:
    """Take ``steps`` actions from ``policy(ob, first)``. ``report`` is called now and then."""
    totals = EpisodeTotals(env.num)
    _, ob, first = env.observe()
    start = reported = time.perf_counter()
    for step in range(1, steps + 1):
        env.act(policy(ob, first))
        rew, ob, first = env.observe()
        totals.add(rew)
        ended = first.nonzero()[0]
        if len(ended):
            tally.add(*totals.end(ended)[1:3])
        tally.unfinished = env.num - len(ended)
        now = time.perf_counter()
        tally.steps, tally.seconds = step, now - start
        if now - reported > 0.1 or step == steps:
            reported = now
            report()
