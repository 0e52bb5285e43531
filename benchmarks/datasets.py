"""Datasets: their size, and the speed of recording, opening and sampling them."""

from __future__ import annotations

import contextlib
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import batchenv
from batchenv.cli.terminal import table
from batchenv.core.random_actions import random_actions
from batchenv.recorders.datasets.convert import write_pickles
from batchenv.system.extras import require
from batchenv.tools import compare
from benchmarks import peers
from benchmarks.case import Case, Target, atari_rows, brief
from benchmarks.recording import GYM3, PLAIN, recorded, recorded_by_gym3

OURS, PICKLES, MINARI, HDF5 = "dataset", "pickles", "Minari", "HDF5 with gzip"
COUNT, WINDOW = 256, 16


def record(directory: Any, steps: int, id: str, num: int, **options: Any) -> batchenv.Dataset:
    source = batchenv.make(id, num, 0, **options)
    with batchenv.DatasetRecorderWrapper(source, directory) as env:
        for ac in itertools.islice(random_actions(env.ac_space, num, 0), steps // num):
            env.act(ac)
    return batchenv.Dataset(directory, unfinished=True)


def write_hdf5(dataset: batchenv.Dataset, path: Path) -> None:
    """One array for all episodes, in chunks of a window."""
    import h5py

    with h5py.File(path, "w") as file:
        for episode in dataset:
            for key in ("ob", "act", "reward"):
                values = episode[key]
                if key not in file:
                    shape = values.shape[1:]
                    chunks = (WINDOW if len(shape) > 1 else 1024, *shape)
                    options = {"maxshape": (None, *shape), "chunks": chunks, "compression": "gzip"}
                    file.create_dataset(key, (0, *shape), values.dtype, **options)
                file[key].resize(len(file[key]) + len(values), axis=0)
                file[key][-len(values) :] = values


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def sizes() -> str:
    rows = [("bytes a step", OURS, PICKLES, HDF5, "pickles / dataset (target 100)")]
    for game in ("Pong", "MsPacman", "Seaquest"):
        with tempfile.TemporaryDirectory() as directory:
            ours, pickles, hdf5 = (Path(directory) / name for name in "abc")
            dataset = record(ours, brief(8000, 32), f"ALE/{game}-v5", brief(8, 1))
            write_pickles(dataset, pickles)
            write_hdf5(dataset, hdf5)
            each = [size_of(path) / dataset.lengths.sum() for path in (ours, pickles, hdf5)]
        rows.append((game, *(f"{size:,.0f}" for size in each), f"{each[1] / each[0]:.0f}"))
    return table(rows)


def pong() -> Case:
    build = partial(batchenv.make, "ALE/Pong-v5", atari_rows(), 0, None)
    contestants = {
        OURS: partial(recorded, build, "DatasetRecorderWrapper"),
        PLAIN: partial(compare.batch_steps, build),
    }
    return Case(contestants, [Target(OURS, PLAIN, 0.85)], round_seconds=1)


def cartpole() -> Case:
    build = partial(batchenv.make, "native/CartPole-v1", 64, 0, 0)
    contestants = {
        OURS: partial(recorded, build, "DatasetRecorderWrapper"),
        GYM3: partial(recorded_by_gym3, build),
    }
    return Case(contestants, [Target(OURS, GYM3, 30)], round_seconds=1)


def _choices(dataset: batchenv.Dataset) -> Iterator[list[tuple[int, int]]]:
    """For each batch, episodes and starts that are uniform over windows."""
    rng, counts = np.random.default_rng(0), np.maximum(dataset.lengths - WINDOW + 1, 0)
    ends = np.cumsum(counts)
    while True:
        numbers = rng.integers(ends[-1], size=COUNT)
        episodes = np.searchsorted(ends, numbers, "right")
        yield list(
            zip(episodes.tolist(), (numbers - (ends - counts)[episodes]).tolist(), strict=True)
        )


@contextlib.contextmanager
def sampling(kind: str, make: Callable[[Any], batchenv.Dataset]) -> peers.Entry:
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        ours, other = Path(directory) / "ours", Path(directory) / "other"
        dataset = make(ours)
        choices, rng = _choices(dataset), np.random.default_rng(0)
        if kind == OURS:
            yield lambda: dataset.sample(COUNT, WINDOW, rng), COUNT
        elif kind == PICKLES:
            write_pickles(dataset, other)
            pickles = batchenv.Dataset(other, unfinished=True)
            yield lambda: pickles.sample(COUNT, WINDOW, rng), COUNT
        elif kind == HDF5:
            write_hdf5(dataset, other)
            file = stack.enter_context(require("h5py", "this peer").File(other))
            firsts = np.cumsum(dataset.lengths) - dataset.lengths
            columns = [file[key] for key in ("ob", "act", "reward")]

            def read() -> Any:
                starts = [firsts[episode] + start for episode, start in next(choices)]
                return [np.stack([x[at : at + WINDOW] for at in starts]) for x in columns]

            yield read, COUNT
        else:
            os.environ["MINARI_DATASETS_PATH"] = str(other)
            minari = batchenv.export_minari(ours, "bench/data-v0", unfinished=True)

            def read_episodes() -> Any:
                chosen = next(choices)
                episodes = minari.iterate_episodes([episode for episode, _ in chosen])
                pairs = zip(episodes, chosen, strict=True)
                return np.stack([x.observations[at : at + WINDOW].copy() for x, (_, at) in pairs])

            yield read_episodes, COUNT


def _cartpoles(steps: int) -> Callable[[Any], batchenv.Dataset]:
    return lambda directory: record(directory, brief(steps, 6400), "native/CartPole-v1", 64)


def sample_cartpole() -> Case:
    contestants = {
        kind: partial(sampling, kind, _cartpoles(10**6)) for kind in (OURS, PICKLES, HDF5)
    }
    contestants["10 million"] = partial(sampling, OURS, _cartpoles(10**7))
    targets = [Target(OURS, PICKLES, 20), Target(OURS, HDF5, 1), Target("10 million", OURS, 0.7)]
    return Case(contestants, targets, round_seconds=1)


def sample_atari() -> Case:
    def make(directory: Any) -> batchenv.Dataset:
        return record(directory, brief(100_000, 40), "ALE/MsPacman-v5", brief(8, 1), atari=True)

    contestants = {kind: partial(sampling, kind, make) for kind in (OURS, PICKLES, HDF5, MINARI)}
    return Case(
        contestants, [Target(OURS, PICKLES, 5), Target(OURS, HDF5, 1), Target(OURS, MINARI, 1)]
    )


@contextlib.contextmanager
def opening(kind: str) -> peers.Entry:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "ours"
        dataset = _cartpoles(2_230_000)(path)
        if kind == PICKLES:
            write_pickles(dataset, path := Path(directory) / "pickles")

        def open_and_filter() -> Any:
            opened = batchenv.Dataset(path)
            return opened.filter(opened.returns > 30)

        yield open_and_filter, len(dataset)


CASES = {
    "dataset-record-pong": pong,
    "dataset-record-cartpole": cartpole,
    "dataset-sample-cartpole": sample_cartpole,
    "dataset-sample-atari": sample_atari,
    "dataset-open": lambda: Case(
        {kind: partial(opening, kind) for kind in (OURS, PICKLES)}, [Target(OURS, PICKLES, 50)]
    ),
}
