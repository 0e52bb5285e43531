"""The player and the viewer, under Xvfb with software OpenGL."""

from __future__ import annotations

import contextlib
import os
import statistics
import subprocess
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import batchenv
from batchenv.cli.terminal import chatter_to_stderr
from batchenv.interactive import player
from batchenv.interactive.opening import open_screen
from batchenv.tools import compare
from benchmarks import peers
from benchmarks.case import Case, Target, brief
from tests.browser import browser
from tests.desktop import Desktop
from tests.scripts import eventually


@contextlib.contextmanager
def display() -> Iterator[Desktop]:
    desktop = Desktop()
    try:
        with mock.patch.dict(os.environ, DISPLAY=desktop.display):
            yield desktop
    finally:
        desktop.stop()


@contextlib.contextmanager
def watched(build: Any) -> peers.Entry:
    with display(), compare.batch_steps(lambda: batchenv.ViewerWrapper(build(), tps=None)) as entry:
        yield entry


@contextlib.contextmanager
def watched_in_a_browser(build: Any) -> peers.Entry:
    env = batchenv.ViewerWrapper(build(), tps=None, web=True)
    with browser(env.url), compare.batch_steps(lambda: env) as entry:
        yield entry


def viewer(id: str, num: int, workers: int | None) -> Case:
    build = partial(batchenv.make, id, num, 0, workers, "rgb_array")
    contestants = {"watched": partial(watched, build), "not": partial(compare.batch_steps, build)}
    contestants["in a browser"] = partial(watched_in_a_browser, build)
    return Case(
        contestants,
        [Target("watched", "not", 0.95), Target("in a browser", "not", 0.95)],
        round_seconds=0.6,
    )


def playing() -> str:
    return "\n".join(_play(web) for web in (False, True))


def _play(web: bool) -> str:
    """Atari at 60 steps a second. Each key is timed from when xdotool is told to press it."""
    screens, arrivals, delays, marks = [], [], [], []

    class Timed(batchenv.Wrapper):
        def act(self, ac: Any) -> None:
            arrivals.extend([time.monotonic()] * int(ac[0] == 3))
            self.env.act(ac)

    def press_keys() -> None:
        with contextlib.ExitStack() as stack:
            eventually(lambda: screens)
            if web:
                stack.enter_context(browser(screens[0].url, headless=False))
            desktop.focus()
            time.sleep(2)
            keyboard = stack.enter_context(
                subprocess.Popen(["xdotool", "-"], stdin=subprocess.PIPE, bufsize=0)
            )
            time.sleep(0.5)
            marks.append((time.monotonic(), screens[0].frames))
            for _ in range(taps):
                arrivals.clear()
                start = time.monotonic()
                keyboard.stdin.write(b"key --delay 0 Left\n")
                time.sleep(0.107)
                delays.extend(arrival - start for arrival in arrivals[:1])
            marks.append((time.monotonic(), screens[0].frames))
            screens[0]._input.add("press", "ESCAPE")

    def screen(*args: Any) -> Any:
        screens.append(open_screen(*args))
        return screens[0]

    taps = brief(60, 10)
    env = Timed(batchenv.make("BreakoutNoFrameskip-v4"))
    with (
        display() as desktop,
        env,
        mock.patch.object(player, "open_screen", screen),
        chatter_to_stderr(),
    ):
        hands = threading.Thread(target=press_keys, daemon=True)
        hands.start()
        batchenv.Interactive(env, web=web).run()
        hands.join(60)
    rate = (marks[1][1] - marks[0][1]) / (marks[1][0] - marks[0][0])
    size = (
        f", {screens[0]._server.bytes_sent / screens[0].frames:,.0f} bytes a frame of 100,800"
        if web
        else ""
    )
    return (
        f"{'browser' if web else 'window'}: {rate:.1f} frames/s of 60{size}; "
        f"{len(delays)} of {taps} taps reached the env, in a median of "
        f"{statistics.median(delays) * 1e3:.1f} ms and at most {max(delays) * 1e3:.1f}; "
        "a tick is 16.7"
    )


CASES = {
    "window-viewer-cartpole": partial(viewer, "CartPole-v1", 64, 0),
    "window-viewer-pong": partial(viewer, "ALE/Pong-v5", 8, None),
}
