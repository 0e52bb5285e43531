"""Races the programs of ``training.py``. Each run has a process of its own, and torch's
defaults."""

from __future__ import annotations

import functools
import json
import statistics
import subprocess
import sys
from collections.abc import Callable

from benchmarks.case import brief
from benchmarks.training import ENVPOOL, OURS, PROGRAMS, STOCK, Figures

_ROUNDS = 3


def _run(name: str, way: str) -> Figures:
    command = [sys.executable, "-m", "benchmarks.training", name, way]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    if done.returncode:
        raise RuntimeError(f"{name} failed with {way}:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.splitlines()[-1])  # type: ignore[no-any-return]


def race(program: Callable[..., Figures], name: str, wanted: float) -> str:
    ways = [STOCK, OURS, ENVPOOL]
    rounds = [{way: _run(name, way) for way in ways} for _ in range(brief(_ROUNDS, 1))]
    if any(each[OURS]["digest"] != each[STOCK]["digest"] for each in rounds):
        raise RuntimeError(f"{name} ends with other results than on the stock class")
    lines = []
    for way in ways:
        rate, making = (
            statistics.median(x[way][key] for x in rounds) for key in ("rate", "making")
        )
        ratios = [each[way]["rate"] / each[STOCK]["rate"] for each in rounds]
        ratio = statistics.median(ratios)
        verdict = f"; target {wanted:g}x: {'met' if ratio >= wanted else 'MISSED'}"
        lines.append(
            f"{way}: {rate:,.0f} steps/s, {ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}), "
            f"made in {making:.2f} s{verdict if way == OURS else ''}"
        )
    return "\n".join(lines)


RACES: dict[str, Callable[[], str]] = {
    f"program-{name}": functools.partial(race, program, name, wanted)
    for name, (program, _, wanted) in PROGRAMS.items()
}
