"""The ``batchenv`` command."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from batchenv import __version__
from batchenv.cli import (
    arguments,
    bench,
    check,
    convert,
    demo,
    desktop,
    evaluate,
    execute,
    export,
    inspect,
    list_ids,
    play,
    replay,
    run,
    serve,
    serve_vnc,
)
from batchenv.errors import BatchEnvError, EnvError, UsageError, raised_at
from batchenv.interop.gym_api import let_mujoco_draw

_COMMANDS = {
    "exec": execute,
    "run": run,
    "eval": evaluate,
    "play": play,
    "check": check,
    "bench": bench,
    "list": list_ids,
    "inspect": inspect,
    "replay": replay,
    "export": export,
    "convert": convert,
    "serve": serve,
    "serve-vnc": serve_vnc,
    "desktop": desktop,
    "demo": demo,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="batchenv", description="Step batches of reinforcement-learning environments."
    )
    parser.add_argument("--version", action="version", version=f"batchenv {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition(": ")[2]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser


def _place_of(error: BatchEnvError) -> str:
    """Where an env's own code raised. A worker's error has its traceback already."""
    cause = error.__cause__ if type(error) is EnvError else None
    return f" (at {raised_at(error)})" if cause and cause.__traceback__ else ""


@contextlib.contextmanager
def _stopping_like_ctrl_c() -> Iterator[None]:
    """So that ``kill``, or a dropped SSH session, loses no recording."""

    def interrupt(number: int, frame: Any) -> None:
        handler = signal.getsignal(signal.SIGINT)  # which waits for a step that is being recorded
        (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)

    with contextlib.ExitStack() as stack:
        is_main = threading.current_thread() is threading.main_thread()
        for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
            if is_main and signal.getsignal(number) == signal.SIG_DFL:  # not under nohup
                stack.callback(signal.signal, number, signal.signal(number, interrupt))
        yield


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if args.command == "exec":  # the program's errors and signals are its own
        return execute.main(args)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows code page lacks most characters
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.path.append(os.getcwd())  # for ids like my_module:MyEnv-v0, as under `python -m`
    try:
        if "video" in args:
            arguments.check_video(args)
        if getattr(args, "web", False):
            let_mujoco_draw()
        with _stopping_like_ctrl_c() if "record" in args else contextlib.nullcontext():
            status: int = _COMMANDS[args.command].main(args)
        sys.stdout.flush()
        return status
    except BatchEnvError as error:
        print(f"batchenv {args.command}: {error}{_place_of(error)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
