"""Races this checkout against the last release, so that no change slows a step unnoticed.

Two versions of one package cannot share an interpreter, so each runs ``contender.py``.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from batchenv.tools.compare import Result
from benchmarks import contender
from benchmarks.case import brief

RELEASE = "74db9d0"
TARGET = 0.97
_ROOT = Path(__file__).parent.parent
_ROUND_SECONDS = 0.1


def _unpack_release(directory: Path) -> None:
    archive = directory / "release.zip"
    command = ["git", "archive", "--output", str(archive), RELEASE, "batchenv"]
    subprocess.run(command, cwd=_ROOT, check=True, timeout=60)
    shutil.unpack_archive(archive, directory)


@contextlib.contextmanager
def _running(workload: str, tree: Path) -> Iterator[Callable[[], float]]:
    """A function that has the batchenv in ``tree`` take a turn, and gives its rate."""
    command = [sys.executable, contender.__file__, workload, str(_ROUND_SECONDS)]
    variables = {**os.environ, "PYTHONPATH": str(tree)}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=variables, stdin=pipe, stdout=pipe, text=True) as process:

        def take_turn() -> float:
            print(file=process.stdin, flush=True)
            return float(process.stdout.readline())

        take_turn()  # which only warms up
        yield take_turn


def beside_release(workload: str) -> str:
    ours, theirs = Result(), Result()
    with tempfile.TemporaryDirectory() as name:
        # The checkout stands in for the release in a brief run, which may have no git history.
        release = brief(Path(name), _ROOT)
        if release != _ROOT:
            _unpack_release(release)
        # A process can be a few percent luckier than its twin for life, so several pairs race.
        for _ in range(brief(5, 1)):
            with _running(workload, _ROOT) as new, _running(workload, release) as old:
                for _ in range(brief(20, 1)):
                    ours.rates.append(new())
                    theirs.rates.append(old())
    ratio = ours.times(theirs)
    verdict = "met" if ratio >= TARGET else "MISSED"
    return (
        f"{ours.rate:,.0f} steps/s beside {theirs.rate:,.0f} at {RELEASE}: {ratio:.3f}x; "
        f"target {TARGET}x: {verdict}"
    )


MEASURES = {f"release-{name}": partial(beside_release, name) for name in contender.WORKLOADS}
