"""Runs the policy on one half of the rows while the other half steps.

    python examples/double_buffer.py [ID] [--num 16] [--cluster ADDRESS]

The policy here only sleeps, for as long as the envs take, as a caller does while an accelerator
works. Put your own in its place.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import batchenv


def play(batches: Sequence[batchenv.Env], policy: Callable[[Any], Any], steps: int) -> float:
    """Step every batch ``steps`` times, and give the env-steps a second."""
    start = time.perf_counter()
    for _ in range(steps):
        for batch in batches:
            _, ob, _ = batch.observe()  # waits only for this batch
            batch.act(policy(ob))  # returns at once
    for batch in batches:
        batch.observe()
    return steps * sum(batch.num for batch in batches) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description="Lock-step beside double buffering.")
    parser.add_argument("id", nargs="?", default="ALE/Pong-v5")
    parser.add_argument("--num", type=int, default=16)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--cluster")
    args = parser.parse_args()

    # Each half has a worker on every core, so the one that is stepping can use them all. The seeds
    # are those of one batch, and so are the results.
    half = args.num // 2
    with (
        batchenv.make(args.id, half, seed=0, workers=None, cluster=args.cluster) as a,
        batchenv.make(args.id, half, seed=half, workers=None, cluster=args.cluster) as b,
    ):
        rng = np.random.default_rng(0)
        seconds_per_row = 0.0

        def policy(ob: np.ndarray) -> Any:
            time.sleep(seconds_per_row * len(ob))
            return batchenv.types_np.sample(a.ac_space, (len(ob),), rng)

        whole = batchenv.ConcatEnv([a, b])
        seconds_per_row = 1 / play([whole], policy, args.steps)
        print(f"lock-step:       {play([whole], policy, args.steps):,.0f} steps/s")
        print(f"double-buffered: {play([a, b], policy, args.steps):,.0f} steps/s")


if __name__ == "__main__":
    main()
