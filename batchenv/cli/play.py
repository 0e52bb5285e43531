"""``batchenv play``: play an env by keyboard."""

from __future__ import annotations

import argparse
import contextlib

from batchenv.cli import arguments, recorders
from batchenv.core.calls import ask
from batchenv.core.env import Env
from batchenv.interactive.defaults import default_tps, is_turn_based
from batchenv.interactive.desktop import WHOLE_KEYBOARD
from batchenv.interactive.key_file import load_keys
from batchenv.interactive.player import Interactive
from batchenv.registry.make import is_remote, make, render_mode_of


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
    recorders.add_arguments(parser, "film the game into this directory")


def _window(env: Env) -> tuple[int, int]:
    """A remote's own size, so that its text stays sharp, unless that is small."""
    size = ask(env, "get_size") if env._stack_traits.is_real_time else (0, 0)
    return size if max(size) > 768 else (768, 768)


def main(args: argparse.Namespace) -> int:
    kwargs = dict(args.arg)
    kwargs.setdefault("render_mode", "rgb_array" if args.video else render_mode_of(args.id))
    if is_remote(args.id):
        kwargs = {"keys": WHOLE_KEYBOARD, "pointer": True, "buttons": 5, **kwargs}
    with contextlib.ExitStack() as stack:
        env = stack.enter_context(make(args.id, 1, args.seed, 0, **kwargs))
        args.fps = args.fps or args.tps or default_tps(env)
        keys = load_keys(args.keys, env.ac_space) if args.keys else None
        synchronous = args.synchronous
        if synchronous is None:
            synchronous = args.tps is None and is_turn_based(env)
        game = Interactive(
            recorders.wrap(env, args, stack), keys, synchronous, None, None, *_window(env), args.tps
        )
        game._wait_for_players()
        game.run()
    for directory in filter(None, (args.record, args.dataset)):
        print(recorders.holdings(directory))
    return 0
