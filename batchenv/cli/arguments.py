"""The arguments that several commands share."""

from __future__ import annotations

import argparse
import ast
import importlib
import math
from collections.abc import Callable
from typing import Any

from batchenv.errors import UsageError
from batchenv.registry.ids import is_computer, is_remote
from batchenv.remote.rfb.wire import LONGEST_SIDE

_OWN_FLAGS = (
    "id",
    "num",
    "seed",
    "workers",
    "copy",
    "timeout",
    "restarts",
    "start_method",
    "cluster",
    "accelerate",
    "wrappers",
)


def at_least(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            if int(text) >= minimum:
                return int(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(
            f"expected a whole number, {minimum} or more; got {text!r}"
        )

    return parse


def positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a positive number; got {text!r}")


def size(text: str) -> tuple[int, int]:
    width, _, height = text.lower().partition("x")
    if not (
        width.isdecimal()
        and height.isdecimal()
        and 0 < min(int(width), int(height)) <= max(int(width), int(height)) <= LONGEST_SIDE
    ):
        raise argparse.ArgumentTypeError(
            f"expected a size such as 640x480, with sides up to {LONGEST_SIDE}; got {text!r}"
        )
    return int(width), int(height)


def workers(text: str) -> int | str:
    return text if text == "auto" else at_least(0)(text)


def _env_argument(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE; got {text!r}")
    if name in _OWN_FLAGS:
        raise argparse.ArgumentTypeError(f"{name} is an option of batchenv, not of the env")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return name, value


def add_env(parser: argparse.ArgumentParser, num: int | None) -> None:
    parser.add_argument("id", metavar="ID", help="such as CartPole-v1 or ALE/Pong-v5")
    if num is not None:
        help = "rows in the batch (default: %(default)s)"
        parser.add_argument("--num", type=at_least(1), default=num, help=help)
    add_env_arguments(parser)


def add_env_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--arg",
        type=_env_argument,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an argument for the env, such as is_slippery=False; may be repeated",
    )


def add_placement(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workers",
        type=workers,
        default="auto",
        help="worker processes: a number, 0 for none, or auto (the default)",
    )
    parser.add_argument(
        "--accelerate",
        nargs="?",
        const=True,
        default=False,
        choices=["auto"],
        help="run the env's twin, a faster exact copy; with auto, only if there is one",
    )


def add_cluster(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument("--cluster", metavar="ADDRESS", help=f"{help}: HOST:PORT, auto or local")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def add_recording(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="a directory of recorded episodes")
    parser.add_argument(
        "--trusted",
        action="store_true",
        help="let the files run code: unpickle and import anything",
    )


def add_video(parser: argparse.ArgumentParser, help: str) -> None:
    group = parser.add_argument_group("video")
    group.add_argument("--video", metavar="DIR", help=help)
    group.add_argument("--video-format", choices=("mp4", "webm", "gif"), help="(default: mp4)")
    group.add_argument(
        "--video-every",
        type=at_least(1),
        default=1,
        metavar="N",
        help="record a video of every Nth episode of a row",
    )
    group.add_argument("--fps", type=positive, help="(default: the env's own rate)")
    group.add_argument(
        "--scale", type=at_least(1), default=1, help="enlarge frames this many times"
    )
    group.add_argument("--overlay", action="store_true", help="show the step and the return")


def add_web(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--web",
        nargs="?",
        const=True,
        default=False,
        metavar="[HOST:]PORT",
        help="use a browser instead of a window; put this after ID. "
        "Any host but loopback needs $BATCHENV_TOKEN",
    )


def import_module(name: str) -> None:
    try:
        importlib.import_module(name)
    except ImportError as error:
        raise UsageError(f"--import {name}: {error}") from error


def refuse_remote(args: argparse.Namespace) -> None:
    if is_remote(args.id):
        raise UsageError(
            "a remote runs in real time, so this command does not apply to it; try `run --profile`"
        )


def check_video(args: argparse.Namespace) -> None:
    """Refuse the flags of a video that was not asked for."""
    given = args.video_format or args.fps or args.overlay or args.scale > 1 or args.video_every > 1
    if given and not args.video:
        raise UsageError("the video flags do nothing without --video DIR")


def is_costly(id: str) -> bool:
    """Whether each row is a desktop, of which a command should not start several unasked."""
    return is_remote(id) or is_computer(id)


def video_options(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "format": args.video_format or "mp4",
        "episodes": args.video_every,
        **({"fps": args.fps} if args.fps else {}),
        "scale": args.scale,
        "overlay": args.overlay,
    }
