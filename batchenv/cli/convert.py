"""``batchenv convert``: turn any recording into a dataset, or a dataset into pickles."""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from batchenv.cli import arguments, recorders
from batchenv.errors import UsageError
from batchenv.recorders.datasets import archive
from batchenv.recorders.datasets.convert import write_dataset, write_pickles
from batchenv.recorders.datasets.dataset import Dataset
from batchenv.system.progress_bar import progress_bar

_WRITERS = {"dataset": write_dataset, "pickles": write_pickles}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_recording(parser)
    parser.add_argument("target", metavar="OUT", type=Path, help="a new or empty directory")
    parser.add_argument(
        "--to", choices=list(_WRITERS), help="(default: the format that DIR does not have)"
    )


def main(args: argparse.Namespace) -> int:
    if args.target.is_dir() and any(args.target.iterdir()):
        raise UsageError(f"{args.target} is not empty, so episodes could end up in it twice")
    source = Path(args.directory).expanduser()
    is_dataset = source.name.endswith(archive.SUFFIX) or any(source.glob(f"*{archive.SUFFIX}"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "episodes are left out")  # it says so itself, below
        dataset = Dataset(args.directory, unfinished=True, trusted=args.trusted)
        if not len(dataset) and not dataset.damaged:
            raise UsageError(f"{args.directory} holds no episodes")
        _WRITERS[args.to or ("pickles" if is_dataset else "dataset")](_shown(dataset), args.target)
    print(recorders.holdings(args.target))
    for reason in dataset.damaged:
        print(f"left out: {reason}", file=sys.stderr)
    return 1 if dataset.damaged else 0


def _shown(dataset: Dataset) -> Iterator[dict[str, Any]]:
    with progress_bar(len(dataset), "episode") as show:
        for done, episode in enumerate(dataset):
            show(done, "")
            yield episode
