"""``batchenv demo``: record people playing a remote, and export what they did."""

from __future__ import annotations

import argparse
import sys
import time

from batchenv.cli import arguments, recorders, vnc_options
from batchenv.core.env import Env
from batchenv.recorders.video import VideoRecorderWrapper
from batchenv.remote.address import Address
from batchenv.remote.keysyms import name_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    add = actions.add_parser(
        "record", help="record what VNC viewers do on a remote, through a proxy"
    ).add_argument
    add("directory", nargs="?", default="demos", metavar="DIR", help="(default: %(default)s)")
    add(
        "-r",
        "--remotes",
        default="vnc://127.0.0.1:5900+15900",
        metavar="ADDRESS",
        help="the remote (default: %(default)s)",
    )
    add("--host", default="127.0.0.1", help="where the proxies listen (default: %(default)s)")
    add(
        "--vnc-port",
        type=vnc_options.port,
        default=5899,
        metavar="PORT",
        help="(default: %(default)s)",
    )
    add(
        "--rewarder-port",
        type=vnc_options.port,
        default=15899,
        metavar="PORT",
        help="(default: %(default)s)",
    )
    add(
        "--bot-demonstration",
        action="store_true",
        help="also record the screen while no viewer is connected",
    )
    add("-v", "--verbose", action="count", default=0)

    export = actions.add_parser("export", help="turn recordings into trajectories")
    add = export.add_argument
    add("directory", metavar="DIR", help="one viewer's recording, or a directory of them")
    add("target", metavar="OUT", help="the directory for the trajectories")
    add(
        "--fps",
        dest="rate",
        type=arguments.positive,
        default=30,
        help="steps a second (default: %(default)s)",
    )
    add(
        "--keys",
        nargs="+",
        metavar="KEY",
        help="the keys of an action (default: all that were used)",
    )
    add(
        "--size",
        type=arguments.size,
        metavar="WxH",
        help="crop the screen to this size, from its top left",
    )
    add("--dataset", action="store_true", help="write a dataset, which is far smaller than pickles")
    add(
        "--video",
        dest="films",
        metavar="DIR",
        help="also write a video of each episode into this directory",
    )


def main(args: argparse.Namespace) -> int:
    return _record(args) if args.action == "record" else _export(args)


def _record(args: argparse.Namespace) -> int:
    from batchenv.remote.demo.recorder import DemoRecorder

    upstream, password = vnc_options.one_address(args.remotes)
    here = Address(args.host, args.vnc_port, args.rewarder_port)
    with (
        vnc_options.as_a_server(args.verbose),
        DemoRecorder(
            upstream, password, args.directory, here, args.bot_demonstration, vnc_options.say
        ) as recorder,
    ):
        vnc_options.say(f"recording the viewers of {recorder.address}")
        while True:
            time.sleep(0.05)
            recorder.poll()


def _export(args: argparse.Namespace) -> int:
    from batchenv.recorders.demonstrations import export_demos

    def film(env: Env) -> Env:
        return VideoRecorderWrapper(env, args.films, fps=args.rate) if args.films else env

    codes, problems = export_demos(
        args.directory, args.target, args.rate, args.keys, args.size, film, args.dataset
    )
    print(f"{recorders.holdings(args.target)}; keys: {' '.join(map(name_of, codes)) or 'none'}")
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0
