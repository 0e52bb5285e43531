"""``batchenv play``: play an env by keyboard."""

from __future__ import annotations

import argparse
import contextlib
from typing import Any

from batchenv.cli import agents, arguments, recorders
from batchenv.core.calls import ask
from batchenv.core.env import Env
from batchenv.core.layout import plain_form
from batchenv.interactive.defaults import human_tps, is_turn_based
from batchenv.interactive.desktop import WHOLE_KEYBOARD
from batchenv.interactive.key_file import load_keys
from batchenv.interactive.player import Interactive
from batchenv.registry.ids import MINIWOB, is_computer, is_remote, render_mode_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_env(parser, num=None)
    parser.add_argument("--seed", type=arguments.at_least(0))
    parser.add_argument("--keys", metavar="FILE", help="a key map, with lines like LEFT+SPACE = 4")
    parser.add_argument(
        "--synchronous",
        action=argparse.BooleanOptionalAction,
        help="take a step for each key (default: if the env is turn-based)",
    )
    parser.add_argument(
        "--tps", type=arguments.positive, help="steps a second (default: the env's)"
    )
    agents.add_policy(parser, "that plays until you hold a key")
    agents.add_wrappers(parser)
    arguments.add_web(parser)
    recorders.add_arguments(parser, "write videos of the game into this directory")


def _window(env: Env) -> tuple[int, int]:
    """A remote's own size, so that its text stays sharp, unless that is small."""
    is_desktop = env._stack_traits.is_real_time or plain_form(env.ac_space)
    size = ask(env, "get_size") if is_desktop else (0, 0)
    return size if max(size) > 768 else (768, 768)


def _options(args: argparse.Namespace) -> dict[str, Any]:
    """The env's, which ``--arg`` overrides."""
    options: dict[str, Any] = {
        "render_mode": "rgb_array" if args.video else render_mode_of(args.id)
    }
    if is_remote(args.id):
        options |= {"keys": WHOLE_KEYBOARD, "pointer": True, "buttons": 5}
    if args.id.startswith(MINIWOB) and is_computer(args.id):
        options["max_actions"] = None  # each key is one
    # Every frame is shown, unless the steps are to be those of an agent or of a dataset.
    is_for_fun = not (args.record or args.dataset or args.policy or args.wrapper or args.tps)
    if args.id.startswith("ALE/") and is_for_fun and "atari" not in dict(args.arg):
        options["frameskip"] = 1
    return options


def main(args: argparse.Namespace) -> int:
    with contextlib.ExitStack() as stack:
        env = agents.open_env(args, stack, 1, **_options(args))
        args.fps = args.fps or args.tps or human_tps(env)
        keys = load_keys(args.keys, env.ac_space) if args.keys else None
        synchronous = args.synchronous
        if synchronous is None:
            synchronous = args.tps is None and is_turn_based(env)
        width, height = _window(env)
        game = Interactive(
            recorders.wrap(env, args, stack),
            keys,
            synchronous,
            width=width,
            height=height,
            tps=args.tps,
            policy=args.policy and agents.load_policy(args.policy, env, args.seed),
            web=args.web,
        )
        game._wait_for_players()
        game.run()
    for directory in filter(None, (args.record, args.dataset)):
        print(recorders.holdings(directory))
    return 0
