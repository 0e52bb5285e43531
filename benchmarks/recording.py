"""The recorders."""

from __future__ import annotations

import contextlib
import itertools
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium

import batchenv
from batchenv.tools import compare
from benchmarks import peers
from benchmarks.case import Case, Target, atari_rows

PLAIN, OURS, GYM3, RECORD_VIDEO = "not recorded", "batchenv", "gym3", "RecordVideo"
FILES = "a 1 kB file every 22 steps, and nothing else"


@contextlib.contextmanager
def scratch(sweep: bool = False) -> Iterator[str]:
    """A directory. ``sweep`` deletes its files as they appear, since Pong would fill the disk."""
    done = threading.Event()

    def keep_empty() -> None:
        while not done.wait(5):
            for path in Path(directory).glob("*.pickle"):
                path.unlink()

    with tempfile.TemporaryDirectory() as directory:
        sweeper = threading.Thread(target=keep_empty if sweep else None)
        sweeper.start()
        try:
            yield directory
        finally:
            done.set()
            sweeper.join()


@contextlib.contextmanager
def recorded(
    build: Callable[[], Any], wrapper: str, sweep: bool = False, **options: Any
) -> peers.Entry:
    with (
        scratch(sweep) as directory,
        compare.batch_steps(
            lambda: getattr(batchenv, wrapper)(build(), directory, **options)
        ) as entry,
    ):
        yield entry


@contextlib.contextmanager
def recorded_by_gym3(build: Callable[[], Any]) -> peers.Entry:
    gym3 = peers.import_gym3()
    with scratch() as directory, build() as env:
        env.ob_space = gym3.types.TensorType(gym3.types.Real(), (4,))
        env.ac_space = gym3.types.discrete_scalar(2)
        with peers.gym3_steps(lambda: gym3.TrajectoryRecorderWrapper(env, directory)) as entry:
            yield entry


@contextlib.contextmanager
def small_files() -> peers.Entry:
    numbers, data = itertools.count(), bytes(1000)
    with scratch() as directory:

        def step() -> None:
            fd = os.open(f"{directory}/{next(numbers):09d}", os.O_WRONLY | os.O_CREAT)
            os.write(fd, data)
            os.close(fd)

        yield step, 22


@contextlib.contextmanager
def record_video(id: str) -> peers.Entry:
    with scratch() as directory:

        def make() -> Any:
            env = gymnasium.make(id, render_mode="rgb_array")
            return gymnasium.wrappers.RecordVideo(env, directory, lambda _: True)

        with compare.loop_steps(make, 1) as entry:
            yield entry


def pong(workers: int | None) -> Case:
    # Episodes of 100 steps, so that every round has its share of the writing.
    build = partial(batchenv.make, "ALE/Pong-v5", atari_rows(), 0, workers, max_episode_steps=100)
    ours = partial(recorded, build, "TrajectoryRecorderWrapper", sweep=True, background=True)
    contestants = {OURS: ours, PLAIN: partial(compare.batch_steps, build)}
    return Case(contestants, [Target(OURS, PLAIN, 0.9)], round_seconds=1)


def cartpole(id: str) -> Case:
    build = partial(batchenv.make, id, 64, 0, 0)
    contestants = {
        OURS: partial(recorded, build, "TrajectoryRecorderWrapper"),
        GYM3: partial(recorded_by_gym3, build),
        PLAIN: partial(compare.batch_steps, build),
        FILES: small_files,
    }
    return Case(contestants, [Target(OURS, GYM3, 10), Target(FILES, GYM3, None)])


def video(id: str) -> Case:
    build = partial(batchenv.make, id, 1, 0, 0, "rgb_array")
    contestants = {
        OURS: partial(recorded, build, "VideoRecorderWrapper", info_key="rgb"),
        RECORD_VIDEO: partial(record_video, id),
    }
    return Case(contestants, [Target(OURS, RECORD_VIDEO, 1)], round_seconds=1)


CASES = {
    "record-pong-in-process": partial(pong, 0),
    "record-pong-pool": partial(pong, None),
    "record-cartpole-compiled": partial(cartpole, "native/CartPole-v1"),
    "record-cartpole-gymnasium": partial(cartpole, "CartPole-v1"),
    "record-video-cartpole": partial(video, "CartPole-v1"),
    "record-video-pendulum": partial(video, "Pendulum-v1"),
}
