"""``batchenv bench``: time an env under each placement, and under Gymnasium and EnvPool."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import sys
import tempfile
from functools import partial
from typing import Any

from batchenv.cli import arguments, terminal
from batchenv.envs import games
from batchenv.errors import EnvError
from batchenv.pool.cores import usable_cores
from batchenv.registry.ids import NATIVE, can_accelerate, gym_maker, is_gymnasium, known_ids
from batchenv.registry.make import make
from batchenv.system.import_paths import find_func
from batchenv.system.progress_bar import progress_bar
from batchenv.tools import compare

_ROUNDS = 10
_MAX_ASYNC_ROWS = 16  # it starts a process for each
_LOOP, _CLUSTER = "plain loop", "batchenv, on Ray"
_TWIN = "batchenv, accelerated"
_WIDEST_SPREAD = 0.15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_env(parser, num=8)
    parser.add_argument(
        "--seconds",
        type=arguments.positive,
        default=2.0,
        help="how long to time each configuration (default: %(default)s)",
    )
    arguments.add_cluster(parser, "also time the rows on this Ray cluster")
    arguments.add_json(parser)


def main(args: argparse.Namespace) -> int:
    arguments.refuse_remote(args)
    if args.cluster is not None:
        find_func("batchenv.pool.cluster.connection:check_address")(args.cluster)
    cores = usable_cores()
    with tempfile.NamedTemporaryFile("w+", errors="replace") as log, terminal.chatter_to_stderr():
        placements = {f"batchenv, {terminal.placement(n)}": n for n in _worker_counts(args, cores)}
        contestants = _contestants(args, placements)
        turns = itertools.count(1)
        with progress_bar((_ROUNDS + 1) * len(contestants), "turn") as show:
            results = compare.race(
                {name: partial(_printing_to, log.name, each) for name, each in contestants.items()},
                _ROUNDS,
                args.seconds / _ROUNDS,
                timeout=120 + args.seconds,
                report=lambda: show(next(turns), ""),
            )
        # Every row of every contestant prints the same warnings, which would bury the table.
        sys.stderr.writelines(dict.fromkeys(log))
    finished = [
        name
        for name in [*placements, _TWIN, _CLUSTER]
        if name in results and results[name].error is None
    ]
    if not finished:
        raise EnvError(f"{args.id} does not run: {results[next(iter(placements))].error}")

    # More processes have to earn their place.
    def best_of(names: list[str]) -> str:
        top = max((results[name].rate for name in names), default=0)
        return next((name for name in names if results[name].rate >= 0.95 * top), "")

    best = best_of(finished)
    report = {
        "id": args.id,
        "num": args.num,
        "cores": cores,
        "results": [_entry(name, results, placements.get(name)) for name in results],
        "best_workers": placements.get(best_of([name for name in finished if name != _TWIN])),
        "was_too_busy": any(results[name].spread > _WIDEST_SPREAD for name in finished),
        "best_accelerate": best == _TWIN,
        "best_cluster": args.cluster if best == _CLUSTER else None,
    }
    print(json.dumps(report) if args.json else _text(report, dict(args.arg)))
    return 0


def _printing_to(path: str, contestant: compare.Contestant) -> Any:
    """Starts a contestant, in its own process."""
    with open(path, "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    return contestant()


def _worker_counts(args: argparse.Namespace, cores: int) -> list[int]:
    most = min(cores, args.num)
    return sorted({0, 1, max(1, most // 4), max(1, most // 2), most})


def _contestants(
    args: argparse.Namespace, placements: dict[str, int]
) -> dict[str, compare.Contestant]:
    kwargs = dict(args.arg)
    contestants: dict[str, compare.Contestant] = {}
    namesake = args.id.removeprefix(NATIVE)  # a compiled env races Gymnasium's of the same name
    if is_gymnasium(args.id) or (args.id.startswith(NATIVE) and _is_in_gymnasium(namesake)):
        one = partial(gym_maker(namesake), **(kwargs if namesake == args.id else {}))
        many = args.num if namesake == args.id else min(args.num, 256)
        few = min(args.num, _MAX_ASYNC_ROWS)
        contestants[_LOOP] = partial(compare.loop_steps, one, many)
        for kind, num in (("SyncVectorEnv", many), ("AsyncVectorEnv", few)):
            limit = "" if num == args.num else f" ({num} rows)"
            contestants[f"Gymnasium {kind}{limit}"] = partial(compare.vector_steps, one, num, kind)
    else:
        make(args.id, workers=0, **kwargs).close()  # a wrong id is a mistake, not a lost race
    # It has look-alikes of its own, whose arguments are others.
    envpool_id = namesake.removeprefix("ALE/")
    if not kwargs and not namesake.startswith("ALE/") and compare.is_in_envpool(envpool_id):
        contestants["EnvPool"] = partial(compare.envpool_steps, envpool_id, args.num)
    elif kwargs == {"atari": True} and compare.is_in_envpool(envpool_id):
        sticky = {"repeat_action_probability": 0.25}
        contestants["EnvPool"] = partial(compare.envpool_steps, envpool_id, args.num, **sticky)
    if can_accelerate(args.id):
        build = partial(compare.on_every_core, args.id, args.num, accelerate=True, **kwargs)
        contestants[_TWIN] = partial(compare.batch_steps, build)
    for name, workers in placements.items():
        build = partial(make, args.id, args.num, 0, workers, **kwargs)
        contestants[name] = partial(compare.batch_steps, build)
    if args.cluster is not None:
        build = partial(make, args.id, args.num, 0, cluster=args.cluster, **kwargs)
        contestants[_CLUSTER] = partial(compare.batch_steps, build)
    return contestants


def _is_in_gymnasium(name: str) -> bool:
    return name in games.CLASSES and name in known_ids()


def _entry(name: str, results: dict[str, compare.Result], workers: int | None) -> dict[str, Any]:
    result, loop = results[name], results.get(_LOOP, compare.Result(error="absent"))
    return {
        "name": name,
        "workers": workers,
        "steps_per_second": None if result.error else result.rate,
        "spread": None if result.error else result.spread,
        "times_plain_loop": None if result.error or loop.error else result.times(loop),
        "error": result.error,
    }


def _text(report: dict[str, Any], kwargs: dict[str, Any]) -> str:
    has_loop = any(entry["times_plain_loop"] for entry in report["results"])
    rows, notes = [("", "steps/s", "spread", "vs. plain loop" if has_loop else "")], []
    for entry in report["results"]:
        rate, ratio = entry["steps_per_second"], entry["times_plain_loop"]
        figures = (f"{rate:,.0f}", f"±{entry['spread']:.0%}") if rate else ("failed", "")
        rows.append((entry["name"], *figures, f"{ratio:,.2f}x" if ratio else ""))
        if entry["error"]:
            notes.append(f"{entry['name']} failed: {entry['error']}")
    if report["was_too_busy"]:
        notes.append(
            "The machine was too busy to tell close figures apart; try a larger --seconds."
        )
    best = next((way for way in ("cluster", "accelerate") if report[f"best_{way}"]), "workers")
    options = {"num": report["num"], best: report[f"best_{best}"], **kwargs}
    call = ", ".join([f'"{report["id"]}"', *(f"{k}={v!r}" for k, v in options.items())])
    heading = (
        f"{report['id']}: {terminal.count(report['num'], 'row')} "
        f"on {terminal.count(report['cores'], 'core')}"
    )
    return "\n".join([heading, "", terminal.table(rows), "", *notes, f"Use: batchenv.make({call})"])
