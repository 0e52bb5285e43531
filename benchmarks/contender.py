"""Steps one workload for ``release.py``: a turn for each line of input, whose rate it prints.

It runs under older releases too, and so uses only the public API.
"""

from __future__ import annotations

import itertools
import sys
import time
from functools import partial

import numpy as np

import batchenv
from batchenv import wrappers


def _normalized(num: int) -> batchenv.Env:
    counted = wrappers.EpisodeStatistics(batchenv.make("native/CartPole-v1", num, 0))
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(counted))


WORKLOADS = {
    "cartpole-8": partial(batchenv.make, "CartPole-v1", 8, 0, 0),
    "cartpole-64": partial(batchenv.make, "CartPole-v1", 64, 0, 0),
    "pool-cartpole-8": partial(batchenv.make, "CartPole-v1", 8, 0, None),
    "pool-cartpole-64": partial(batchenv.make, "CartPole-v1", 64, 0, None),
    "native-16": partial(batchenv.make, "native/CartPole-v1", 16, 0),
    "native-4096": partial(batchenv.make, "native/CartPole-v1", 4096, 0),
    "pool-pong-8": partial(batchenv.make, "ALE/Pong-v5", 8, 0, None),
    "normalized-16": partial(_normalized, 16),
    "normalized-4096": partial(_normalized, 4096),
    # These save and restore the batch, in place of a step.
    "state-cartpole": partial(batchenv.make, "CartPole-v1", 64, 0, 0),
    "state-halfcheetah": partial(batchenv.make, "HalfCheetah-v5", 16, 0, 0),
    "state-twin": partial(batchenv.make, "HalfCheetah-v5", 64, 0, 0, accelerate=True),
    "state-breakout": partial(batchenv.make, "ALE/Breakout-v5", 4, 0, 0),
    "state-preprocessed": partial(batchenv.make, "ALE/Breakout-v5", 4, 0, 0, atari=True),
}


def main(workload: str, seconds: float) -> None:
    with WORKLOADS[workload]() as env:
        rng = np.random.default_rng(0)
        batches = [batchenv.types_np.sample(env.ac_space, (env.num,), rng) for _ in range(251)]
        actions = itertools.cycle(batches)
        act = env.act
        if workload.startswith("state-"):
            env.act(batches[0])
            act = lambda ac: batchenv.set_state(env, batchenv.get_state(env))  # noqa: E731
        for _ in sys.stdin:
            steps, stride = 0, 1
            start = time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds:
                for ac in itertools.islice(actions, stride):
                    act(ac)
                    env.observe()
                steps += stride
                if elapsed < seconds / 50:  # longer strides keep the clock's cost out
                    stride *= 2
            print(steps * env.num / elapsed, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
