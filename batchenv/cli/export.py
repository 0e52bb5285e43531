"""``batchenv export``: turn a recording into a Minari dataset."""

from __future__ import annotations

import argparse

from batchenv.cli import arguments, terminal
from batchenv.recorders.to_minari import export_minari


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_recording(parser)
    parser.add_argument(
        "--minari", required=True, metavar="NAME", help="such as cartpole/random-v0"
    )
    parser.add_argument(
        "--unfinished", action="store_true", help="include unfinished episodes, as truncated"
    )


def main(args: argparse.Namespace) -> int:
    with terminal.chatter_to_stderr():
        dataset = export_minari(
            args.directory, args.minari, unfinished=args.unfinished, trusted=args.trusted
        )
    print(
        f"{terminal.count(dataset.total_episodes, 'episode')}, "
        f"{terminal.count(dataset.total_steps, 'step')}, in {dataset.storage.data_path.parent}\n"
        f"Use: minari.load_dataset({dataset.spec.dataset_id!r})"
    )
    return 0
