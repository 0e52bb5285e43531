"""``batchenv inspect``: show the episodes, returns and sizes of a recording."""

from __future__ import annotations

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.cli import arguments, terminal
from batchenv.errors import UsageError
from batchenv.recorders.summary import plot, summarize

_BARS = "▁▂▃▄▅▆▇█"
_WIDTH = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_recording(parser)
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="a new .png, .svg or .pdf to draw"
    )
    arguments.add_json(parser)


def main(args: argparse.Namespace) -> int:
    if args.plot and (
        args.plot.exists() or args.plot.suffix.lower() not in (".png", ".svg", ".pdf")
    ):
        raise UsageError(f"--plot needs the name of a new .png, .svg or .pdf file; got {args.plot}")
    summary = summarize(args.directory, args.trusted)
    if args.json:
        returns = [value if math.isfinite(value) else None for value in summary["returns"]]
        print(json.dumps({**summary, "returns": returns}))
    else:
        print(_text(summary))
    for reason in summary["damaged"]:
        print(reason, file=sys.stderr)
    if args.plot:
        plot(summary, args.plot)
    return 1 if summary["damaged"] else 0


def _text(summary: dict[str, Any]) -> str:
    lines = [
        *summary["ids"],
        f"{terminal.count(summary['episodes'], 'episode')} ({summary['truncated']:,} truncated), "
        f"and {summary['unfinished']:,} unfinished: {terminal.count(summary['steps'], 'step')}, "
        f"{_size(summary['bytes'])}",
    ]
    if summary["episodes"]:
        figures = [
            (key[:-1], *(f"{f(summary[key]):.5g}" for f in (np.mean, np.min, np.median, np.max)))
            for key in ("returns", "lengths")
        ]
        lines += ["", terminal.table([("", "mean", "least", "median", "most"), *figures])]
    if summary["episodes"] > 1 and "utf" in (sys.stdout.encoding or "").lower():
        lines += ["", f"returns in order  {_sparkline(summary['returns'])}"]
    arrays = [
        (name, entry["dtype"], str(entry["shape"]), _size(entry["bytes"]))
        for name, entry in summary["arrays"].items()
    ]
    return "\n".join([*lines, "", terminal.table(arrays, 3)])


def _sparkline(values: list[float]) -> str:
    finite = np.nan_to_num(values, posinf=0, neginf=0)
    means = np.array([part.mean() for part in np.array_split(finite, min(_WIDTH, len(values)))])
    heights = (means - means.min()) / (np.ptp(means) or 1) * (len(_BARS) - 1)
    return "".join(_BARS[round(height)] for height in heights)


def _size(size: float) -> str:
    power = min(int(math.log(max(size, 1), 1000)), 4)
    return f"{size / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
