"""Figures that are not rates. Each function gives a line of text."""

from __future__ import annotations

import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np
import psutil

import batchenv
from batchenv.cli.agents import load_policy
from batchenv.tools.rollout import Tally, roll_out
from benchmarks import (
    computer,
    cost_model,
    datasets,
    peers,
    programs,
    release,
    remote,
    service,
    start_up,
    windows,
)
from benchmarks.case import brief


def memory() -> str:
    def resident() -> int:
        me = psutil.Process()
        return sum(process.memory_info().rss for process in [me, *me.children()])

    with batchenv.make("CartPole-v1", num=4, seed=0, workers=2) as env:
        roll_out(env, load_policy(None, env, 0), brief(20_000, 10), Tally(), lambda: None)
        before = resident()
        roll_out(env, load_policy(None, env, 0), brief(1_000_000, 10), Tally(), lambda: None)
        growth = resident() - before
    return f"caller and 2 workers: {before / 1e6:.0f} MB, {growth / 1e6:+.2f} MB after 1M steps"


def warm_make() -> str:
    source = (
        "import time; start = time.perf_counter(); import batchenv; "
        "batchenv.make('native/Breakout-v0', 256); print(time.perf_counter() - start)"
    )
    with tempfile.TemporaryDirectory() as cache:
        variables = {**os.environ, "XDG_CACHE_HOME": cache}
        command = [sys.executable, "-c", source]
        cold, *warm = (
            float(subprocess.check_output(command, env=variables, timeout=300))
            for _ in range(brief(6, 2))
        )
    return (
        f"imports and make: {cold:.1f} s at first, then {statistics.median(warm):.2f} s; target 1 s"
    )


def episode_length() -> str:
    def microseconds(library: Any, length: int) -> float:
        ob_space = library.types.TensorType(library.types.Real(), (16,))
        inner, ac = library.testing.TimingEnv(ob_space, episode_len=length), np.zeros(1, int)
        with tempfile.TemporaryDirectory() as directory:
            env = library.TrajectoryRecorderWrapper(inner, directory)
            start = time.perf_counter()
            for _ in range(brief(100_000, 10)):
                env.act(ac)
            return (time.perf_counter() - start) * 10

    gym3 = peers.import_gym3()
    importlib.import_module("gym3.testing")
    return "\n".join(
        f"{library.__name__}: {microseconds(library, 1000):.1f} us a step in episodes of 1,000, "
        f"{microseconds(library, 100_000):.1f} in one of 100,000"
        for library in (batchenv, gym3)
    )


MEASURES = {
    "computer-memory": computer.memory,
    "dataset-sizes": datasets.sizes,
    **start_up.MEASURES,
    **release.MEASURES,
    **programs.RACES,
    **service.MEASURES,
    **remote.MEASURES,
    "window-play": windows.playing,
    "record-length": episode_length,
    "cost-model": cost_model.fit_and_predict,
    "memory": memory,
    "native-make": warm_make,
}
