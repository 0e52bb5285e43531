"""``batchenv exec``: run a training program with faster vector envs, and no changed line."""

from __future__ import annotations

import argparse
import atexit
import os
import runpy
import sys
import time
from pathlib import Path

from batchenv.adapters import stand_ins

_MAX_SHOWN = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="is_module", action="store_true", help="run it as a module")
    parser.add_argument("program", metavar="PROGRAM", help="a Python file, or with -m a module")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the program's own")


def main(args: argparse.Namespace) -> int:
    """Run the program as ``python`` would. Its exceptions and its exit pass through."""
    if not args.is_module and not os.path.exists(args.program):
        advice = f"for a module, write -m {args.program}"
        print(f"batchenv exec: there is no file {args.program!r}; {advice}", file=sys.stderr)
        return 2
    sys.argv = [args.program, *args.arguments]
    sys.path[0] = os.getcwd() if args.is_module else str(Path(args.program).resolve().parent)
    stand_ins.install()
    atexit.register(_report, os.getpid(), time.perf_counter())
    if args.is_module:
        runpy.run_module(args.program, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(args.program, run_name="__main__")
    return 0


def _report(pid: int, start: float) -> None:
    if os.getpid() != pid:
        return
    seconds = time.perf_counter() - start
    usages = sorted(stand_ins.usages, key=lambda usage: -usage.steps)
    lines = []
    for usage in usages[:_MAX_SHOWN]:
        usage.refresh()
        lines.append(f"{usage.name}, {usage.steps:,} steps: {' '.join(usage.lines)}")
    if len(usages) > _MAX_SHOWN:
        lines.append(f"There were {len(usages) - _MAX_SHOWN} more vector envs.")
    in_envs = sum(usage.seconds for usage in usages)
    lines.append(f"The envs took {in_envs / seconds:.0%} of the program's {seconds:.1f} s.")
    if not usages:
        lines = ["The program made none of Gymnasium's or SB3's vector envs, so nothing changed."]
    sys.stdout.flush()
    print("\n".join(f"batchenv: {line}" for line in lines), file=sys.stderr)
