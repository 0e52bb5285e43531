"""``batchenv run``: step an env, at random or by a policy, and report returns and speed."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
from typing import Any

from batchenv.cli import agents, arguments, breakdown, live, recorders, terminal
from batchenv.cli.breakdown import Breakdown
from batchenv.core.env import Env
from batchenv.core.wrapper import unwrap
from batchenv.errors import UsageError
from batchenv.interactive.defaults import default_tps
from batchenv.interactive.viewer import ViewerWrapper
from batchenv.registry.ids import agents_of, is_remote, render_mode_of
from batchenv.registry.make import workers_of
from batchenv.remote.address import without_password
from batchenv.system.progress_bar import progress_bar
from batchenv.tools.rollout import Tally, roll_out
from batchenv.wrappers import Throttle


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_env(parser, num=None)
    help = "rows in the batch (default: those of one game)"
    parser.add_argument("--num", type=arguments.at_least(1), help=help)
    parser.add_argument(
        "--steps",
        type=arguments.at_least(1),
        default=1000,
        help="steps to take in each row (default: %(default)s)",
    )
    parser.add_argument(
        "--seed", type=arguments.at_least(0), help="the seed of the envs and the actions"
    )
    agents.add_policy(parser, "(default: random actions)")
    agents.add_wrappers(parser)
    arguments.add_placement(parser)
    arguments.add_cluster(parser, "step the rows on this Ray cluster, with --workers on each node")
    parser.add_argument("--watch", action="store_true", help="show the first 16 rows in a window")
    arguments.add_web(parser)
    parser.add_argument(
        "--tps",
        type=arguments.positive,
        help="with --watch or a remote, steps a second (default: the env's)",
    )
    parser.add_argument(
        "--full-speed", action="store_true", help="with --watch, run at full speed and drop frames"
    )
    parser.add_argument("--profile", action="store_true", help="show where a step's time goes")
    arguments.add_json(parser)
    live.add_arguments(parser)
    recorders.add_arguments(parser, "write videos of row 0's episodes into this directory")


def _open(
    args: argparse.Namespace, stack: contextlib.ExitStack, parts: Breakdown, monitor: live.Live
) -> Env:
    mode = (
        "rgb_array"
        if args.video
        else render_mode_of(args.id)
        if args.watch or live.is_wanted(args)
        else None
    )
    num = args.num or agents_of(args.id)
    env = agents.open_env(args, stack, num, render_mode=mode, cluster=args.cluster)
    args.accelerate = getattr(unwrap(env)._stack_traits.origin, "is_accelerated", False)
    env = parts.timed(env, "the env")
    tps = (
        None
        if args.full_speed
        else args.tps or default_tps(env)
        if args.watch or is_remote(args.id)
        else None
    )
    if is_remote(args.id):  # it runs on in real time, so steps that are not paced would see nothing
        env = parts.timed(Throttle(env, tps), "waiting for the step's time")
        args.fps = args.fps or tps
        tps = None
    env = recorders.wrap(parts.timed(monitor.wrap(env), "the monitor"), args, stack, parts.timed)
    if args.watch:
        viewer = ViewerWrapper(env, tps=tps, grid=range(min(env.num, 16)), web=args.web)
        env = stack.enter_context(viewer)
        viewer._wait_for_a_browser()
    return parts.timed(env, "the viewer")


def main(args: argparse.Namespace) -> int:
    args.watch |= bool(args.web)
    if (args.tps or args.full_speed) and not (args.watch or is_remote(args.id)):
        raise UsageError("--tps and --full-speed do nothing without --watch")
    tally, interrupted, parts = Tally(), False, Breakdown(args.profile)
    with (
        terminal.chatter_to_stderr(),
        contextlib.ExitStack() as stack,
        progress_bar(args.steps, "step") as show,
    ):
        monitor = live.Live(args, stack)
        env = _open(args, stack, parts, monitor)

        def report() -> None:
            show(tally.steps, _note(tally))
            monitor.show(tally)

        workers, args.num = workers_of(env), env.num
        policy = agents.load_policy(args.policy, env, args.seed)
        parts.start()
        try:
            roll_out(env, policy, args.steps, tally, report)
        except KeyboardInterrupt:
            interrupted = True
        monitor.show(tally, is_last=True)
        result = _result(args, workers, tally)
        if args.profile and not interrupted:
            result["profile"] = parts.finish(tally.steps, tally.seconds)
    print(json.dumps(result) if args.json else _text(result))
    if "profile" in result and not args.json:
        print(f"\n{breakdown.text(result['profile'])}")
    return 130 if interrupted else 0


def _note(tally: Tally) -> str:
    return f"mean return {tally.total_return / tally.episodes:.4g}" if tally.episodes else ""


def _result(args: argparse.Namespace, workers: int, tally: Tally) -> dict[str, Any]:
    def figure(total: float, count: float) -> float | None:
        return total / count if tally.episodes and math.isfinite(total) else None

    return {
        "id": without_password(args.id) if is_remote(args.id) else args.id,
        "num": args.num,
        "seed": args.seed,
        "workers": None if args.cluster else workers,
        "hosts": workers if args.cluster else None,
        "accelerated": args.accelerate,
        "steps": tally.steps,
        "env_steps": tally.steps * args.num,
        "seconds": tally.seconds,
        "steps_per_second": tally.steps * args.num / tally.seconds if tally.steps else 0.0,
        "episodes": tally.episodes,
        "unfinished": tally.unfinished,
        "mean_return": figure(tally.total_return, tally.episodes),
        "min_return": figure(tally.return_range[0], 1),
        "max_return": figure(tally.return_range[1], 1),
        "mean_length": figure(tally.total_length, tally.episodes),
    }


def _text(result: dict[str, Any]) -> str:
    hosts, workers = result["hosts"], result["workers"]
    where = f"on {terminal.count(hosts, 'Ray host')}" if hosts else terminal.placement(workers)
    where += ", accelerated" * result["accelerated"]
    lines = [
        f"{result['id']}: {terminal.count(result['num'], 'row')}, {where}",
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
    if result["unfinished"]:
        lines.append(
            f"That leaves out {result['unfinished']:,} unfinished, and so favours short episodes. "
            "`batchenv eval` does not."
        )
    return "\n".join(lines)
