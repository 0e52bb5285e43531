"""Prints each benchmark's table, and whether its targets were met."""

from __future__ import annotations

import argparse

from batchenv.cli.terminal import chatter_to_stderr, table
from batchenv.tools.compare import race
from benchmarks.case import Case, busy_processes
from benchmarks.cases import CASES
from benchmarks.measures import MEASURES


def report(case: Case, rounds: int) -> str:
    with chatter_to_stderr(), busy_processes(case.busy):
        results = race(case.contestants, rounds, case.round_seconds, timeout=300)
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
    return "\n".join([table(rows), *lines])


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
    names = [*CASES, *MEASURES]
    parser.add_argument("starts", nargs="*", help=f"how names begin, of: {', '.join(names)}")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    chosen = [name for name in names if name.startswith(tuple(args.starts or [""]))]
    chosen = [name for name in chosen if args.starts or not name.startswith("soak")]
    if not chosen:
        parser.error(f"no benchmark starts with that; there are: {', '.join(names)}")
    for name in chosen:
        text = MEASURES[name]() if name in MEASURES else report(CASES[name](), args.rounds)
        print(f"## {name}\n{text}\n", flush=True)


if __name__ == "__main__":
    main()
