"""``batchenv eval``: score a policy on a fixed list of episodes."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
from typing import Any

from batchenv.cli import agents, arguments, recorders, terminal
from batchenv.pool.cores import usable_cores
from batchenv.registry.ids import agents_of
from batchenv.tools.evaluation.evaluate import evaluate
from batchenv.tools.evaluation.result import Evaluation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_env(parser, num=None)
    agents.add_policy(parser, "(default: random actions)")
    agents.add_wrappers(parser)
    whole = arguments.at_least(1)
    parser.add_argument("--episodes", type=whole, default=100, help="(default: %(default)s)")
    parser.add_argument(
        "--seed", type=arguments.at_least(0), default=0, help="episode k gets this seed + k"
    )
    parser.add_argument(
        "--num", type=whole, help="how many episodes to run at once (default: 4 for each core)"
    )
    parser.add_argument(
        "--max-steps",
        type=whole,
        default=100_000,
        help="the most steps in one episode (default: %(default)s)",
    )
    parser.add_argument("--success-key", metavar="KEY", help="the info key that reports success")
    arguments.add_placement(parser)
    arguments.add_json(parser)
    recorders.add_arguments(parser, "write videos of row 0's episodes into this directory")


def main(args: argparse.Namespace) -> int:
    with terminal.chatter_to_stderr(), contextlib.ExitStack() as stack:
        size = agents_of(args.id)
        games = 1 if arguments.is_costly(args.id) else 4 * usable_cores()
        num = args.num or size * max(min(games, args.episodes // size), 1)
        env = agents.open_env(args, stack, num, render_mode="rgb_array" if args.video else None)
        video, options = args.video, arguments.video_options(args)
        args.video = None  # which `evaluate` films itself
        result = evaluate(
            recorders.wrap(env, args, stack),
            agents.load_policy(args.policy, env, args.seed),
            args.episodes,
            args.seed,
            video,
            max_steps=args.max_steps,
            success_key=args.success_key,
            video_options=options,
        )
    print(json.dumps(_as_json(args, result)) if args.json else f"{args.id}: {result}")
    return 0


def _as_json(args: argparse.Namespace, result: Evaluation) -> dict[str, Any]:
    def finite(value: float) -> float | None:
        return value if math.isfinite(value) else None

    shaped = result.shaped_returns
    return {
        "id": args.id,
        "seed": args.seed,
        "episodes": args.episodes,
        "mean_return": finite(result.mean),
        "interval": list(map(finite, result.interval)),
        "mean_length": float(result.lengths.mean()),
        "success_rate": result.success_rate,
        "cut": int(result.cut.sum()),
        "returns": list(map(finite, result.returns.tolist())),
        "lengths": result.lengths.tolist(),
        "shaped_returns": None if shaped is None else list(map(finite, shaped.tolist())),
    }
