"""``batchenv desktop``: run an X11 program behind a VNC server and a rewarder."""

from __future__ import annotations

import argparse
import functools
from typing import Any

from batchenv.cli import arguments, vnc_options
from batchenv.errors import UsageError
from batchenv.system.import_paths import find_func


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("program", nargs="+", metavar="COMMAND", help="the program and its arguments, after --")
    add("--size", type=arguments.size, default=(640, 480), metavar="WxH", help="(default: 640x480)")
    for name, lines, screen in (
        ("reward", "with a group for the number", "score"),
        ("done", "that end an episode", "end"),
    ):
        group = parser.add_mutually_exclusive_group()
        group.add_argument(f"--{name}-lines", metavar="PATTERN", help=f"printed lines {lines}")
        group.add_argument(
            f"--{name}", metavar="MODULE:FUNCTION", help=f"reads the {screen} off the screen"
        )
    add("--ready", metavar="FILE", help="a macro that leads from the launch to play")
    add(
        "--max-steps", type=arguments.at_least(1), help="truncate an episode after this many frames"
    )
    add("--no-cursor", action="store_true", help="show no mouse cursor")
    add(
        "-e",
        "--env-id",
        default="desktop",
        help="the id that clients ask for (default: %(default)s)",
    )
    add("--rewarder-fps", type=arguments.positive, default=60, help="(default: %(default)s)")
    add("-V", "--no-vexpect", action="store_true", help="do not run the macro")
    add("-S", "--no-scorer", action="store_true", help="give no rewards, but still end episodes")
    add("-E", "--no-env", action="store_true", help="as -R, and do not connect to the screen")
    add(
        "-R",
        "--no-rewarder",
        action="store_true",
        help="give no rewards, and end episodes only at an exit",
    )
    add(
        "-I",
        "--integrator-mode",
        action="store_true",
        help="for writing a macro: as -V, and with no time limits",
    )
    vnc_options.add_arguments(parser)


def main(args: argparse.Namespace) -> int:
    from batchenv.remote.desktop.program import Task, serve_desktop

    rules: dict[str, Any] = {}
    for name in ("reward", "done"):
        if path := getattr(args, name):
            try:
                rules[name] = find_func(path)
            except ImportError as error:
                raise UsageError(f"--{name} {path}: {error}") from error
        elif pattern := getattr(args, f"{name}_lines"):
            rules[name] = pattern
    if args.no_scorer:
        rules["reward"] = None
    limits: dict[str, Any] = (
        {"frozen_seconds": None} if args.integrator_mode else {"max_steps": args.max_steps}
    )
    task = Task(
        args.program,
        args.size,
        ready=args.ready,
        cursor=not args.no_cursor,
        rewarder_fps=args.rewarder_fps,
        env_id=args.env_id,
        runs_macro=not (args.no_vexpect or args.integrator_mode),
        watches_screen=not args.no_env,
        is_scored=not (args.no_env or args.no_rewarder),
        **rules,
        **limits,
    )
    return vnc_options.run(args, functools.partial(serve_desktop, task))
