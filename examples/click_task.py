"""A task in Chromium: click the red square on a local page. The reward is read off the screen."""

import os
import shutil
from pathlib import Path

import numpy as np

from batchenv.remote import BlockingReset, ClickGrid, DesktopEnv, Macro, State
from batchenv.wrappers import Throttle

WIDTH, HEIGHT, CELL = 640, 480, 20
CORNER = (HEIGHT - 10, 5)  # of the page, where the square never is


def score(frame):
    return float((frame[CORNER] == (0, 255, 0)).all())


def is_over(frame):
    return not (frame[CORNER] == (255, 255, 255)).all()


def make(num=1):
    command = [
        shutil.which("chromium") or shutil.which("chromium-browser") or "chromium",
        f"--app={(Path(__file__).parent / 'click_task.html').resolve().as_uri()}",
        f"--window-size={WIDTH},{HEIGHT}",
        *[
            "--window-position=0,0",
            "--no-first-run",
            "--disable-gpu",
            "--test-type",
            "--disable-sync",
        ],
        *["--disable-background-networking", "--disable-component-update", "--disable-quic"],
        *["--no-sandbox"] * (os.geteuid() == 0),  # it does not start as root otherwise
    ]

    def corner(name, colour, **options):
        return State(name, np.full((4, 4, 3), colour), CORNER[1], CORNER[0], **options)

    start = corner("start", (0, 0, 255), click=(320, 240), next=["page"])
    ready = Macro([start, corner("page", (255, 255, 255), ready=True)], start=["start"], timeout=60)
    env = DesktopEnv(command, num, (WIDTH, HEIGHT), score, is_over, ready, pointer=False)
    return ClickGrid(BlockingReset(Throttle(env, 2), timeout=120), WIDTH // CELL, HEIGHT // CELL)


def scripted(frame, rng):
    """The cell whose centre is reddest."""
    centres = frame[CELL // 2 :: CELL, CELL // 2 :: CELL].astype(int)
    return (centres[..., 0] - centres[..., 1]).argmax()


def at_random(frame, rng):
    return rng.integers(WIDTH // CELL * (HEIGHT // CELL))


def play(env, agent, episodes):
    """The returns of that many episodes."""
    rng, returns, totals = np.random.default_rng(0), [], np.zeros(env.num)
    while len(returns) < episodes:
        env.act([agent(frame, rng) for frame in env.observe()[1]])
        rew, _, first = env.observe()
        totals += rew
        returns += totals[first].tolist()
        totals[first] = 0
    return returns[:episodes]


if __name__ == "__main__":
    with make() as env:
        for agent in (scripted, at_random):
            print(agent.__name__, play(env, agent, 4))
