"""Times several ways of stepping the same envs against each other."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from batchenv.core.env import Env
from batchenv.core.gym_spaces import from_gym_space
from batchenv.core.layout import Layout
from batchenv.core.random_actions import random_actions
from batchenv.errors import BatchEnvError
from batchenv.pool.cores import usable_cores
from batchenv.pool.guarded import GuardedProcesses
from batchenv.registry.make import make
from batchenv.system.extras import require
from batchenv.types import ValType

# A contestant sets itself up, and gives a function that takes one step of its whole batch, and
# the batch's size.
StepFunction: TypeAlias = Callable[[], object]
Contestant: TypeAlias = Callable[[], contextlib.AbstractContextManager[tuple[StepFunction, int]]]

_ACTION_BATCHES = 251


@dataclass
class Result:
    rates: list[float] = field(default_factory=list)  # env-steps per second, round by round
    error: str | None = None

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    @property
    def spread(self) -> float:
        """Half the range of the middle rounds, as a share of the median."""
        left_out = len(self.rates) // 5  # at each end
        middle = sorted(self.rates)[left_out : len(self.rates) - left_out]
        return (middle[-1] - middle[0]) / 2 / self.rate

    def times(self, other: Result) -> float:
        """How many times faster than ``other``. Rounds are paired, since speed drifts."""
        return statistics.median(a / b for a, b in zip(self.rates, other.rates, strict=True))


def race(
    contestants: Mapping[str, Contestant],
    rounds: int,
    round_seconds: float,
    timeout: float = 120.0,
    report: Callable[[], object] = lambda: None,
) -> dict[str, Result]:
    """Run each contestant in a process of its own, in turns. One that fails or takes more than
    ``timeout`` over a turn drops out. ``report`` is called after each turn."""
    results = {name: Result() for name in contestants}
    processes: dict[str, GuardedProcesses] = {}
    with contextlib.ExitStack() as stack:
        for turn, name in itertools.product(range(rounds + 1), contestants):
            result = results[name]
            try:
                if turn == 0:
                    processes[name] = GuardedProcesses(contestants[name], timeout=timeout)
                    stack.callback(_close_quietly, processes[name])
                if result.error is None:
                    rate = processes[name].run(functools.partial(_rate, seconds=round_seconds))
                    if turn > 0:  # the first turn only warms up
                        result.rates.append(rate)
            except BatchEnvError as error:
                cause = error.message.partition("\n")[0].partition(" raised ")[2]
                result.error = cause or str(error)
            report()
    return results


def _close_quietly(process: GuardedProcesses) -> None:
    with contextlib.suppress(BatchEnvError):
        process.close()


def _rate(entry: tuple[StepFunction, int], seconds: float) -> float:
    """The env-steps a second that a contestant takes."""
    step, rows = entry
    count, stride = 0, 1
    step()  # wakes its workers
    start = time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or not count:
        for _ in range(stride):
            step()
        count += stride
        if elapsed < seconds / 50:  # longer strides keep the clock's cost out
            stride *= 2
    return count * rows / elapsed


def action_cycle(space: ValType, num: int) -> list[Any]:
    """The same batches of actions for every contestant, drawn before the clock starts."""
    return list(itertools.islice(random_actions(space, num, 0), _ACTION_BATCHES))


@contextlib.contextmanager
def batch_steps(build: Callable[[], Any]) -> Iterator[tuple[StepFunction, int]]:
    """``act`` and ``observe`` on the ``Env`` from ``build()``."""
    with build() as env:
        actions = itertools.cycle(action_cycle(env.ac_space, env.num))

        def step() -> object:
            env.act(next(actions))
            return env.observe()

        yield step, env.num


@contextlib.contextmanager
def loop_steps(make_one: Callable[[], Any], num: int) -> Iterator[tuple[StepFunction, int]]:
    """A bare Python loop over Gymnasium envs, which does not even collect their results."""
    with contextlib.ExitStack() as stack:
        envs = [stack.enter_context(make_one()) for _ in range(num)]
        for seed, env in enumerate(envs):
            env.reset(seed=seed)
        space = from_gym_space(envs[0].action_space)
        layout = Layout(space, "action")
        actions = itertools.cycle(
            [layout.rows(layout.flatten(batch), num) for batch in action_cycle(space, num)]
        )

        def step() -> None:
            for env, ac in zip(envs, next(actions), strict=False):
                _, _, terminated, truncated, _ = env.step(ac)
                if terminated or truncated:
                    env.reset()

        yield step, num


@contextlib.contextmanager
def vector_steps(
    make_one: Callable[[], Any], num: int, kind: str
) -> Iterator[tuple[StepFunction, int]]:
    """Gymnasium's ``SyncVectorEnv`` or ``AsyncVectorEnv``, resetting in the same step as we do."""
    vector = require("gymnasium.vector", "timing Gymnasium's vector envs")
    envs = getattr(vector, kind)([make_one] * num, autoreset_mode=vector.AutoresetMode.SAME_STEP)
    with contextlib.closing(envs):
        envs.reset(seed=0)
        actions = itertools.cycle(action_cycle(from_gym_space(envs.single_action_space), num))
        yield (lambda: envs.step(next(actions))), num


def on_every_core(id: str, num: int, **options: Any) -> Env:
    """``make``, in a contestant's process. As a pool's worker, that was told to use one thread."""
    os.environ["NUMBA_NUM_THREADS"] = str(usable_cores())
    return make(id, num, 0, **options)


def is_in_envpool(id: str) -> bool:
    """Whether EnvPool is installed, and has an env of that name."""
    has_envpool = importlib.util.find_spec("envpool") is not None
    return has_envpool and id in require("envpool", "timing EnvPool").list_all_envs()


@contextlib.contextmanager
def envpool_steps(id: str, num: int, **options: Any) -> Iterator[tuple[StepFunction, int]]:
    envpool = require("envpool", "timing EnvPool")
    envs = envpool.make(id, env_type="gymnasium", num_envs=num, seed=0, **options)
    envs.reset()
    actions = itertools.cycle(action_cycle(from_gym_space(envs.action_space), num))
    yield (lambda: envs.step(next(actions))), num
