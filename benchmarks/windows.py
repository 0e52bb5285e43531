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
from batchenv.interactive import player
from batchenv.interactive.screen import Screen
from batchenv.tools import compare
from benchmarks import peers
from benchmarks.case import Case, Target, brief
from tests.desktop import Desktop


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


def viewer(id: str, num: int, workers: int | None) -> Case:
    build = partial(batchenv.make, id, num, 0, workers, "rgb_array")
    contestants = {"watched": partial(watched, build), "not": partial(compare.batch_steps, build)}
    return Case(contestants, [Target("watched", "not", 0.95)], round_seconds=0.6)


def playing() -> str:
    """Atari at 60 steps a second. Each key is timed from when xdotool is told to press it."""
    screens, arrivals, delays = [], [], []

    class Timed(batchenv.Wrapper):
        def act(self, ac: Any) -> None:
            arrivals.extend([time.monotonic()] * int(ac[0] == 3))
            self.env.act(ac)

    def press_keys() -> None:
        desktop.focus()
        time.sleep(1)
        with subprocess.Popen(["xdotool", "-"], stdin=subprocess.PIPE, bufsize=0) as keyboard:
            time.sleep(0.5)
            marks.append((time.monotonic(), screens[0]._link.frames))
            for _ in range(taps):
                arrivals.clear()
                start = time.monotonic()
                keyboard.stdin.write(b"key --delay 0 Left\n")
                time.sleep(0.107)
                delays.extend(arrival - start for arrival in arrivals[:1])
            marks.append((time.monotonic(), screens[0]._link.frames))
            keyboard.stdin.write(b"key Escape\n")

    def screen(*args: Any) -> Screen:
        screens.append(Screen(*args))
        return screens[0]

    taps = brief(60, 10)
    marks: list[tuple[float, int]] = []
    env = Timed(batchenv.make("BreakoutNoFrameskip-v4"))
    with display() as desktop, env, mock.patch.object(player, "Screen", screen):
        threading.Thread(target=press_keys, daemon=True).start()
        batchenv.Interactive(env).run()
    rate = (marks[1][1] - marks[0][1]) / (marks[1][0] - marks[0][0])
    return (
        f"{rate:.1f} frames/s at 768x768; target 60\n"
        f"{len(delays)} of {taps} taps reached the env, in a median of "
        f"{statistics.median(delays) * 1e3:.1f} ms and at most {max(delays) * 1e3:.1f}; "
        "a tick is 16.7"
    )


CASES = {
    "window-viewer-cartpole": partial(viewer, "CartPole-v1", 64, 0),
    "window-viewer-pong": partial(viewer, "ALE/Pong-v5", 8, None),
}
