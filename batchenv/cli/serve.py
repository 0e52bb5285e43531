"""``batchenv serve``: drive envs over HTTP, from any language, and watch them in a browser."""

from __future__ import annotations

import argparse
import os

from batchenv.cli import arguments, vnc_options
from batchenv.system.web_guard import TOKEN_VARIABLE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-l",
        "--host",
        "--listen",
        default="127.0.0.1",
        help="any address but loopback needs $BATCHENV_TOKEN (default: %(default)s)",
    )
    add(
        "-p",
        "--port",
        type=vnc_options.port,
        default=5000,
        help="the port (default: %(default)s); 0 picks a free one",
    )
    add(
        "--root",
        default="served",
        metavar="DIR",
        help="for monitors, pictures and uploads; clients can read it (default: %(default)s)",
    )
    add(
        "--max-instances",
        type=arguments.at_least(1),
        default=64,
        metavar="N",
        help="(default: %(default)s)",
    )
    add(
        "--max-num",
        type=arguments.at_least(1),
        default=4096,
        metavar="N",
        help="rows in a batch (default: %(default)s)",
    )
    add(
        "--idle-timeout",
        type=arguments.positive,
        default=3600,
        metavar="SECONDS",
        help="close an instance that is not used (default: %(default)s)",
    )
    add(
        "--timeout",
        type=arguments.positive,
        default=120,
        metavar="SECONDS",
        help="the time limit of one call to an env (default: %(default)s)",
    )
    add(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module that registers envs; may be repeated",
    )
    add(
        "--allow-imports",
        action="store_true",
        help="take ids like module:Name, which lets clients import any module",
    )
    add(
        "--allow-arg",
        action="append",
        default=[],
        metavar="NAME",
        help="an argument that clients may give envs; may be repeated",
    )
    add("--upload-url", metavar="URL", help="post uploads there, instead of storing them")
    add("-v", "--verbose", action="count", default=0)


def main(args: argparse.Namespace) -> int:
    from batchenv.service.http.manager import EnvironmentManager
    from batchenv.service.http.server import Server

    for module in args.modules:
        arguments.import_module(module)
    manager = EnvironmentManager(
        args.root,
        max_instances=args.max_instances,
        max_num=args.max_num,
        idle_timeout=args.idle_timeout,
        timeout=args.timeout,
        allow_imports=args.allow_imports or args.modules,
        allow_arguments=args.allow_arg,
        upload_url=args.upload_url,
    )
    with vnc_options.as_a_server(args.verbose), manager:
        server = Server(manager, args.host, args.port, os.environ.get(TOKEN_VARIABLE))
        vnc_options.say(f"serving {server.url}")
        server.run()
    return 0
