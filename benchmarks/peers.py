"""The contestants that are not batchenv: other libraries, and two yardsticks."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from batchenv.core.gym_spaces import from_gym_space, to_gym_space
from batchenv.pool.cores import allowed_cores, split_rows
from batchenv.tools import compare
from batchenv.tools.compare import StepFunction
from batchenv.types import discrete_scalar

Entry = Iterator[tuple[StepFunction, int]]


class _OldInterface:
    """A Gymnasium env as gym3 expects one."""

    def __init__(self, make_one: Callable[[], Any]) -> None:
        import gym

        self.env = make_one()
        self.observation_space, self.action_space = (
            to_gym_space(from_gym_space(space), gym.spaces)
            for space in (self.env.observation_space, self.env.action_space)
        )

    def seed(self, seed: int | None = None) -> None:
        self.env.reset(seed=seed)

    def reset(self) -> Any:
        return self.env.reset()[0]

    def step(self, ac: Any) -> tuple[Any, Any, bool, Any]:
        ob, rew, terminated, truncated, info = self.env.step(ac)
        return ob, rew, terminated or truncated, info


def import_gym3() -> Any:
    """gym3, mended just enough to run on NumPy 2, where it overflows on uint8 spaces."""
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
        import gym  # noqa: F401 (it prints a notice)
    import gym3

    convert = gym3.interop._space2vt

    def space2vt(space: Any) -> Any:
        if getattr(space, "dtype", None) == np.uint8:
            return gym3.types.TensorType(gym3.types.Discrete(256, "uint8"), space.shape)
        return convert(space)

    gym3.interop._space2vt = space2vt
    return gym3


def _gym3_row(make_one: Callable[[], Any]) -> Any:
    return import_gym3().FromGymEnv(_OldInterface(make_one))


def gym3_batch(make_one: Callable[[], Any], num: int, subproc: bool) -> Any:
    """What gym3's ``vectorize_gym`` builds."""
    gym3, kwargs = import_gym3(), {"make_one": make_one}
    return gym3.ConcatEnv(
        [gym3.SubprocEnv(_gym3_row, kwargs) if subproc else _gym3_row(**kwargs) for _ in range(num)]
    )


@contextlib.contextmanager
def gym3_steps(build: Callable[[], Any]) -> Entry:
    env = build()
    actions = itertools.cycle(compare.action_cycle(discrete_scalar(env.ac_space.eltype.n), env.num))

    def step() -> object:
        env.act(next(actions))
        return env.observe()

    yield step, env.num


def timing_env(library: str, kind: str) -> Any:
    """``TimingEnv`` of gym3 or batchenv: ``bare``, two under ``concat``, or in a ``subprocess``."""
    package = import_gym3() if library == "gym3" else sys.modules["batchenv"]
    timing = __import__(f"{library}.testing", fromlist=["TimingEnv"]).TimingEnv
    if kind == "subprocess":
        return package.SubprocEnv(timing)
    return timing() if kind == "bare" else package.ConcatEnv([timing(), timing()])


@contextlib.contextmanager
def thousand_acts(library: str, kind: str) -> Entry:
    """1,000 acts, then one observe, so that work which was only queued is counted too."""
    env = timing_env(library, kind)
    ac = np.zeros(env.num, np.int64)

    def step() -> object:
        for _ in range(1000):
            env.act(ac)
        return env.observe()

    yield step, 1000 * env.num


@contextlib.contextmanager
def _forked(work: Callable[[int, range], Callable[[], object]], num: int) -> Iterator[StepFunction]:
    """A process for each core, woken and awaited by a byte on a pipe."""
    children = []
    for index, rows in enumerate(split_rows(num, len(allowed_cores()))):
        (hear, tell), (wait, done) = os.pipe(), os.pipe()
        pid = os.fork()
        if not pid:
            try:
                step = work(index, rows)
                while os.read(hear, 1):
                    step()
                    os.write(done, b"\0")
            finally:
                os._exit(1)
        os.close(hear)
        os.close(done)
        children.append((pid, tell, wait))

    def step_all() -> None:
        for _, tell, _ in children:
            os.write(tell, b"\0")
        for _, _, wait in children:
            if not os.read(wait, 1):
                raise RuntimeError("a child died")

    try:
        yield step_all
    finally:
        for pid, tell, wait in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            os.close(tell)
            os.close(wait)


@contextlib.contextmanager
def blocking_pipes(make_one: Callable[[], Any], num: int) -> Entry:
    """The plainest pool that delivers results: shared arrays, blocking pipes, and no checks."""

    def shared(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return np.ndarray(shape, dtype, mmap.mmap(-1, size))

    with make_one() as spare:
        space, batches = spare.observation_space, from_gym_space(spare.action_space)
    obs, acs = shared((num, *space.shape), space.dtype), shared((num,), np.int64)
    rews, firsts = shared((num,), np.float32), shared((num,), bool)

    def work(index: int, rows: range) -> StepFunction:
        envs = {row: make_one() for row in rows}
        for row, env in envs.items():
            env.reset(seed=row)

        def step() -> None:
            for row, env in envs.items():
                ob, rews[row], terminated, truncated, _ = env.step(acs[row])
                firsts[row] = ended = terminated or truncated
                obs[row] = env.reset()[0] if ended else ob

        return step

    actions = itertools.cycle(compare.action_cycle(batches, num))
    with _forked(work, num) as step_all:

        def step() -> object:
            acs[:] = next(actions)
            step_all()
            return rews.copy(), obs.copy(), firsts.copy()

        yield step, num


@contextlib.contextmanager
def ceiling(make_one: Callable[[], Any], num: int, stride: int) -> Entry:
    """A bare loop on every core, meeting only once in ``stride`` steps: what no pool can beat."""

    def work(index: int, rows: range) -> StepFunction:
        os.sched_setaffinity(0, {allowed_cores()[index]})
        loop = compare.loop_steps(make_one, len(rows))
        step, _ = loop.__enter__()
        return lambda: [loop, *(step() for _ in range(stride))]

    with _forked(work, num) as step_all:
        yield step_all, num * stride
