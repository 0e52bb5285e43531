"""Figures that are not rates. Each function gives a line of text."""

from __future__ import annotations

import psutil

import batchenv
from batchenv.rollout import Tally, play_randomly


def memory() -> str:
    def resident() -> int:
        me = psutil.Process()
        return sum(process.memory_info().rss for process in [me, *me.children()])

    with batchenv.make("CartPole-v1", num=4, seed=0, workers=2) as env:
        play_randomly(env, 20_000, 0, Tally(), lambda: None)
        before = resident()
        play_randomly(env, 1_000_000, 0, Tally(), lambda: None)
        growth = resident() - before
    return f"caller and 2 workers: {before / 1e6:.0f} MB, {growth / 1e6:+.2f} MB after 1M steps"


MEASURES = {"memory": memory}
