"""Prints each benchmark's table, and whether its targets were met."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from batchenv.cli.terminal import chatter_to_stderr, table
from batchenv.tools.compare import race
from benchmarks.case import BRIEF_VARIABLE, Case, brief, busy_processes
from benchmarks.cases import CASES
from benchmarks.measures import MEASURES


def report(case: Case, rounds: int) -> tuple[str, bool]:
    """The table, and whether every contestant ran."""
    with chatter_to_stderr(), busy_processes(case.busy):
        results = race(case.contestants, rounds, brief(case.round_seconds, 0), timeout=300)
    rows, lines = [("", "median steps/s", "best round")], []
    for name, result in results.items():
        if result.error:
            lines.append(f"{name} failed: {result.error}")
        else:
            rows.append((name, f"{result.rate:,.0f}", f"{max(result.rates):,.0f}"))
    for ours, peer, wanted in case.targets:
        a, b = results[ours], results[peer]
        if not a.error and not b.error:
            ratio, best = a.times(b), max(a.rates) / max(b.rates)
            met = "met" if ratio >= (wanted or 0) else "MISSED"
            verdict = f"; target {wanted:g}x: {met}" if wanted else ""
            lines.append(f"{ours} / {peer}: {ratio:.2f}x (best rounds {best:.2f}x){verdict}")
    return "\n".join([table(rows), *lines]), not any(result.error for result in results.values())


def run(name: str, rounds: int) -> tuple[str, bool]:
    start = time.monotonic()
    text, has_run = (MEASURES[name](), True) if name in MEASURES else report(CASES[name](), rounds)
    return f"## {name} ({time.monotonic() - start:.0f} s)\n{text}\n", has_run


def one_of_each_kind(names: list[str]) -> list[str]:
    """Leave out the benchmarks that run the same code as an earlier one, with other arguments."""
    kinds: dict[Any, str] = {}
    for name in names:
        function: Any = {**CASES, **MEASURES}[name]
        given = getattr(function, "args", ())
        kinds.setdefault((getattr(function, "func", function), *filter(callable, given)), name)
    return list(kinds.values())


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
    names = [*CASES, *MEASURES]
    parser.add_argument("starts", nargs="*", help=f"how names begin, of: {', '.join(names)}")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--brief",
        action="store_true",
        help="run one of each kind for a moment, to see that it works",
    )
    args = parser.parse_args()
    if args.brief:
        os.environ[BRIEF_VARIABLE] = "1"
    chosen = [name for name in names if name.startswith(tuple(args.starts or [""]))]
    chosen = [name for name in chosen if args.starts or not name.startswith("soak")]
    if args.brief and not args.starts:
        chosen = one_of_each_kind(chosen)
    if not chosen:
        parser.error(f"no benchmark starts with that; there are: {', '.join(names)}")
    failed = []
    with contextlib.ExitStack() as stack:
        each = map
        if args.brief:  # its figures mean nothing, so several may run at once
            forking = multiprocessing.get_context("fork")
            each = stack.enter_context(ProcessPoolExecutor(3, forking)).map
        results = each(run, chosen, [brief(args.rounds, 1)] * len(chosen))
        for name, (text, has_run) in zip(chosen, results, strict=True):
            print(text, flush=True)
            if not has_run:
                failed.append(name)
    if failed:
        parser.exit(1, f"a contestant failed in: {', '.join(failed)}\n")


if __name__ == "__main__":
    main()
