"""How long importing batchenv and starting a pool take."""

from __future__ import annotations

import statistics
import subprocess
import sys
import time

import batchenv
from benchmarks.case import brief

_ROUNDS = 11


def _output(source: str) -> bytes:
    return subprocess.check_output([sys.executable, "-c", source], timeout=120)


def importing() -> str:
    source = (
        "import time, numpy; start = time.perf_counter(); import batchenv; "
        "print(time.perf_counter() - start)"
    )
    seconds = statistics.median(float(_output(source)) for _ in range(brief(_ROUNDS, 1)))
    return f"import batchenv, after NumPy: {seconds * 1e3:.1f} ms; target 30 ms"


def _pool_beside_interpreter(id: str, imports: str) -> str:
    # It leaves at once, so that its exit is not counted, as the pool's is not.
    source = f"import os, {imports}; gymnasium.make({id!r}).reset(); os._exit(0)"
    pools, ones = [], []
    for _ in range(brief(_ROUNDS, 1)):
        start = time.perf_counter()
        with batchenv.make(id, 2, 0, workers=2):
            pools.append(time.perf_counter() - start)
        start = time.perf_counter()
        _output(source)
        ones.append(time.perf_counter() - start)
    ratio = statistics.median(a / b for a, b in zip(pools, ones, strict=True))
    return (
        f"{id}: a pool of 2 starts in {statistics.median(pools):.2f} s, {ratio:.2f} times one "
        "interpreter that makes the env; target 1.5"
    )


def pool() -> str:
    cases = {"CartPole-v1": "gymnasium", "ALE/Pong-v5": "gymnasium, ale_py"}
    return "\n".join(_pool_beside_interpreter(*case) for case in cases.items())


MEASURES = {"start-import": importing, "start-pool": pool}
