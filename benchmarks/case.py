"""A benchmark: who races, and which ratios are aimed for."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from batchenv.tools.compare import Contestant

_T = TypeVar("_T")

# Set when each benchmark runs only for a moment, to show that it still works. It is an environment
# variable, since contestants run in new interpreters.
BRIEF_VARIABLE = "BATCHENV_BRIEF_BENCHMARKS"


def brief(usual: _T, in_a_brief_run: _T) -> _T:
    return in_a_brief_run if BRIEF_VARIABLE in os.environ else usual


def atari_rows(usual: int = 8) -> int:
    """Loading the games would be most of a brief run."""
    return brief(usual, 2)


class Target(NamedTuple):
    """``ours`` should be at least ``ratio`` times as fast as ``peer``. ``None`` only reports."""

    ours: str
    peer: str
    ratio: float | None


@dataclass(frozen=True)
class Case:
    contestants: dict[str, Contestant]
    targets: list[Target] = field(default_factory=list)
    busy: int = 0  # processes that compete for the cores throughout
    round_seconds: float = 0.2


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[None]:
    # Each ends by itself if this process is killed.
    spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100000))"
    processes = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()
