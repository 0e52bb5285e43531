"""The flags and the loop that the commands which serve a remote share."""

from __future__ import annotations

import argparse
import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from batchenv.cli import arguments
from batchenv.errors import UsageError
from batchenv.remote.address import DEFAULT_PASSWORD, Address, parse_remotes
from batchenv.system.sockets import reachable


def port(text: str) -> int:
    if arguments.at_least(0)(text) > 65535:
        raise argparse.ArgumentTypeError(f"expected a port, up to 65535; got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-r",
        "--remotes",
        default="vnc://127.0.0.1:5900",
        metavar="ADDRESS",
        help="where the screen listens (default: %(default)s); port 0 picks a free one",
    )
    add("--rewarder-port", type=port, default=15900, metavar="PORT", help="(default: %(default)s)")
    add(
        "-i",
        "--idle-timeout",
        type=arguments.positive,
        metavar="SECONDS",
        help="exit after this long with no active rewarder client",
    )
    add(
        "--demonstration",
        nargs="?",
        const="demos",
        metavar="DIR",
        help="also record the viewers that connect one port lower",
    )
    add(
        "--bot-demonstration",
        nargs="?",
        const="demos",
        metavar="DIR",
        help="like --demonstration, but also record the screen while no viewer is connected",
    )
    add("-v", "--verbose", action="count", default=0, help="log episodes and clients")


def one_address(text: str) -> tuple[Address, str]:
    """And the password: the address's, or else that of the environment, or else the default."""
    addresses, given = parse_remotes(text, lowest_port=0)
    if len(addresses) > 1 or addresses[0].vnc_port is None:
        raise UsageError("give one address with a VNC port, such as vnc://127.0.0.1:5900")
    return addresses[0], os.environ.get(
        "BATCHENV_PASSWORD", DEFAULT_PASSWORD
    ) if given is None else given


def where(args: argparse.Namespace) -> dict[str, Any]:
    address, password = one_address(args.remotes)
    if address.rewarder_port is not None:
        raise UsageError("--remotes takes no +port here; give that as --rewarder-port")
    return {
        "host": address.host,
        "vnc_port": address.vnc_port,
        "rewarder_port": args.rewarder_port,
        "password": password,
        "idle_timeout": args.idle_timeout,
    }


def say(line: str) -> None:
    with contextlib.suppress(OSError):  # nobody may be reading any more
        print(line, flush=True)


@contextlib.contextmanager
def as_a_server(verbose: int) -> Iterator[None]:
    """Log to standard error, and let SIGTERM clean up as Ctrl-C does."""
    logging.basicConfig(format="%(asctime)s %(message)s", stream=sys.stderr)
    logging.getLogger("batchenv").setLevel(
        [logging.WARNING, logging.INFO, logging.DEBUG][min(verbose, 2)]
    )
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def run(args: argparse.Namespace, build: Callable[..., Any]) -> int:
    place = where(args)
    with as_a_server(args.verbose), contextlib.ExitStack() as stack:
        remote = stack.enter_context(build(**place))
        say(f"serving {remote.address}")
        if directory := args.bot_demonstration or args.demonstration:
            stack.enter_context(_recording(remote, place, directory, bool(args.bot_demonstration)))
        remote.run()
    return 0


@contextlib.contextmanager
def _recording(remote: Any, place: dict[str, Any], directory: str, is_bot: bool) -> Iterator[None]:
    from batchenv.remote.demo.recorder import DemoRecorder

    host, done = place["host"], threading.Event()
    errors: list[Exception] = []
    lower = Address(host, *(max(place[name] - 1, 0) for name in ("vnc_port", "rewarder_port")))
    upstream = remote.address._replace(host=reachable(host))

    def poll() -> None:
        try:
            while not done.wait(0.05):
                recorder.poll()
        except Exception as error:
            errors.append(error)
            remote.stop()

    with DemoRecorder(upstream, place["password"], directory, lower, is_bot, say) as recorder:
        say(f"recording the viewers of {recorder.address}")
        (thread := threading.Thread(target=poll, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join(5)
    if errors:
        raise errors[0]
