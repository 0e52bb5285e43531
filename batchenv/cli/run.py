"""``batchenv run``: step an env with random actions, and report returns and speed."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
from typing import Any

from batchenv.cli import arguments, recorders, terminal
from batchenv.env import Env
from batchenv.errors import UsageError
from batchenv.interactive.defaults import default_tps
from batchenv.interactive.viewer import ViewerWrapper
from batchenv.registry import make, render_mode_of, workers_of
from batchenv.rollout import Tally, play_randomly


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_env(parser, num=1)
    parser.add_argument(
        "--steps",
        type=arguments.at_least(1),
        default=1000,
        help="steps to take in each row (default: %(default)s)",
    )
    parser.add_argument("--seed", type=arguments.at_least(0), help="for the envs and the actions")
    parser.add_argument(
        "--workers",
        type=arguments.workers,
        default="auto",
        help="worker processes: a number, 0 for none, or auto (the default)",
    )
    parser.add_argument("--watch", action="store_true", help="show the first 16 rows in a window")
    parser.add_argument(
        "--tps", type=arguments.positive, help="with --watch, steps a second (default: the env's)"
    )
    parser.add_argument(
        "--full-speed", action="store_true", help="with --watch, drop frames instead"
    )
    arguments.add_json(parser)
    recorders.add_arguments(parser, "film the episodes of row 0 into this directory")


def _open(args: argparse.Namespace, stack: contextlib.ExitStack) -> Env:
    mode = "rgb_array" if args.video else render_mode_of(args.id) if args.watch else None
    kwargs = {"render_mode": mode, **dict(args.arg)}
    env = stack.enter_context(make(args.id, args.num, args.seed, args.workers, **kwargs))
    env = recorders.wrap(env, args, stack)
    if args.watch:
        tps = None if args.full_speed else args.tps or default_tps(env)
        env = stack.enter_context(ViewerWrapper(env, tps=tps, grid=range(min(env.num, 16))))
    return env


def main(args: argparse.Namespace) -> int:
    if (args.tps or args.full_speed) and not args.watch:
        raise UsageError("--tps and --full-speed do nothing without --watch")
    tally, interrupted = Tally(), False
    with (
        terminal.chatter_to_stderr(),
        contextlib.ExitStack() as stack,
        terminal.progress(args.steps, "step") as show,
    ):
        env = _open(args, stack)
        workers = workers_of(env)
        try:
            play_randomly(
                env, args.steps, args.seed, tally, lambda: show(tally.steps, _note(tally))
            )
        except KeyboardInterrupt:
            interrupted = True
    result = _result(args, workers, tally)
    print(json.dumps(result) if args.json else _text(result))
    return 130 if interrupted else 0


def _note(tally: Tally) -> str:
    return f"mean return {tally.total_return / tally.episodes:.4g}" if tally.episodes else ""


def _result(args: argparse.Namespace, workers: int, tally: Tally) -> dict[str, Any]:
    def figure(total: float, count: float) -> float | None:
        return total / count if tally.episodes and math.isfinite(total) else None

    return {
        "id": args.id,
        "num": args.num,
        "seed": args.seed,
        "workers": workers,
        "steps": tally.steps,
        "env_steps": tally.steps * args.num,
        "seconds": tally.seconds,
        "steps_per_second": tally.steps * args.num / tally.seconds if tally.steps else 0.0,
        "episodes": tally.episodes,
        "mean_return": figure(tally.total_return, tally.episodes),
        "min_return": figure(tally.return_range[0], 1),
        "max_return": figure(tally.return_range[1], 1),
        "mean_length": figure(tally.total_length, tally.episodes),
    }


def _text(result: dict[str, Any]) -> str:
    lines = [
        f"{result['id']}: {terminal.count(result['num'], 'row')}, "
        f"{terminal.placement(result['workers'])}",
        f"{result['env_steps']:,} steps in {result['seconds']:.2f} s: "
        f"{result['steps_per_second']:,.0f} steps/s",
    ]
    if not result["episodes"]:
        return "\n".join([*lines, "no episode ended, so there is no return yet; raise --steps"])
    mean, low, high = (
        "not finite" if value is None else f"{value:.5g}"
        for value in (result[f"{name}_return"] for name in ("mean", "min", "max"))
    )
    lines.append(
        f"{terminal.count(result['episodes'], 'episode')}: mean return {mean} "
        f"(from {low} to {high}), mean length {result['mean_length']:.1f}"
    )
    return "\n".join(lines)
