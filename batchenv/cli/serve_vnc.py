"""``batchenv serve-vnc``: run an env behind a VNC server and a rewarder."""

from __future__ import annotations

import argparse
import functools
import inspect

from batchenv.cli import arguments, vnc_options
from batchenv.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "ids",
        nargs="*",
        metavar="ID",
        help="such as ALE/Pong-v5; a client may switch among several",
    )
    add("-e", "--env-id", help="the same as ID")
    arguments.add_env_arguments(parser)
    add("--synchronous", action="store_true", help="step only when the key c is tapped")
    add("--low-dimensional", action="store_true", help="send observations as JSON, and no picture")
    add(
        "--fps",
        "--rewarder-fps",
        type=arguments.positive,
        default=60,
        help="steps a second until a client asks for others (default: %(default)s)",
    )
    add("--keys", metavar="FILE", help="a key map, with lines like LEFT+SPACE = 4")
    vnc_options.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    from batchenv.service.vnc import serve_env

    ids = [*filter(None, [args.env_id]), *args.ids]
    if not ids:
        raise UsageError("give the ID of an env to serve")
    if taken := sorted(dict(args.arg).keys() & inspect.signature(serve_env).parameters):
        raise UsageError(
            f"--arg {taken[0]} is the server's own; register an id that gives it to the env"
        )
    modes = {"synchronous": args.synchronous, "low_dimensional": args.low_dimensional}
    options = {**dict(args.arg), **modes, "fps": args.fps, "key_file": args.keys, "others": ids[1:]}
    return vnc_options.run(args, functools.partial(serve_env, ids[0], **options))
