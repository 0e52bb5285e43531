"""Computer tasks beside the Selenium env of the miniwob package."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import time
from functools import partial

import numpy as np
import psutil

import batchenv
from batchenv.computer import Click
from benchmarks import peers
from benchmarks.case import Case, Target, brief

OURS, SELENIUM, SLEEP = "batchenv", "miniwob's Selenium env", "half a second's sleep"
RESET, LAUNCH = "reset", "launch"


def _places() -> itertools.cycle[list[int]]:
    """Anywhere on the screen, so some clicks end the episode, and its reset counts."""
    return itertools.cycle(np.random.default_rng(0).integers((160, 210), size=(997, 2)).tolist())


@contextlib.contextmanager
def ours(task: str) -> peers.Entry:
    with batchenv.make(f"miniwob/{task}", seed=0, max_actions=None) as env:
        places = _places()
        yield lambda: (env.act([Click(*next(places))]), env.observe()), 1


@contextlib.contextmanager
def selenium(task: str) -> peers.Entry:
    import gymnasium
    from miniwob.action import ActionTypes

    os.environ.update(
        SE_OFFLINE="true",
        MINIWOB_CHROMEDRIVER=shutil.which("chromedriver") or "",
        MINIWOB_CHROME_BINARY=shutil.which("chromium") or "",
    )
    with gymnasium.make(f"miniwob/{task}-v1") as env:
        places = _places()
        env.reset(seed=0, options={"record_screenshots": True})

        def step() -> None:
            where = np.array(next(places), np.float32)
            if env.step(env.unwrapped.create_action(ActionTypes.CLICK_COORDS, coords=where))[2]:
                env.reset()

        yield step, 1


def actions(task: str) -> Case:
    contestants = {
        OURS: partial(ours, task),
        SELENIUM: partial(selenium, task),
        SLEEP: lambda: contextlib.nullcontext((partial(time.sleep, 0.5), 1)),
    }
    return Case(contestants, [Target(OURS, SELENIUM, 1), Target(OURS, SLEEP, 4)], round_seconds=2)


@contextlib.contextmanager
def resets(is_launch: bool) -> peers.Entry:
    with batchenv.make("miniwob/click-button", seed=0) as env:

        def reset() -> None:
            if is_launch:
                env._machines[0].end_program()
            batchenv.reset(env)

        yield reset, 1


def memory() -> str:
    def after(episodes: int) -> float:
        for _ in range(episodes):
            batchenv.reset(env)
        me = psutil.Process()
        return sum(each.memory_full_info().pss for each in [me, *me.children(True)]) / 1e6

    with batchenv.make("miniwob/click-button", seed=0) as env:
        sizes = [f"{after(brief(100, 1)):.0f}" for _ in range(5)]
    return f"MB after each 100 episodes, with Chromium and Xvnc: {', '.join(sizes)}"


CASES = {
    **{
        f"computer-{task}": partial(actions, task)
        for task in ("click-button", "enter-text", "click-checkboxes")
    },
    "computer-reset": lambda: Case(
        {RESET: partial(resets, False), LAUNCH: partial(resets, True)},
        [Target(RESET, LAUNCH, 5)],
        round_seconds=2,
    ),
}
