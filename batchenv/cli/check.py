"""``batchenv check``: find what is wrong with an env, and say how to mend it."""

from __future__ import annotations

import argparse
import functools
import json
import textwrap
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from batchenv.cli import arguments, terminal
from batchenv.errors import UsageError
from batchenv.interop.gym_ids import best_render_mode
from batchenv.pool.env import DEFAULT_TIMEOUT
from batchenv.registry.ids import NATIVE, agents_of, gym_maker, is_gymnasium, render_mode_of
from batchenv.registry.make import make
from batchenv.system.import_paths import find_func
from batchenv.tools.check import check_env
from batchenv.tools.check.problems import CheckError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_env(parser, num=None)
    help = "random steps in each trial (default: %(default)s)"
    parser.add_argument("--steps", type=arguments.at_least(10), default=200, help=help)
    help = "seconds for the whole check (default: %(default)g)"
    parser.add_argument("--timeout", type=arguments.positive, default=DEFAULT_TIMEOUT, help=help)
    arguments.add_json(parser)


def _maker(id: str, kwargs: dict[str, Any]) -> Callable[[], Any]:
    def drawing(mode: str | None) -> dict[str, Any]:
        return {"render_mode": mode, **kwargs} if mode == "rgb_array" else kwargs

    if not is_gymnasium(id):
        make(id, agents_of(id), 0, 0, **kwargs).close()  # a wrong id is a mistake in the command
        mode = render_mode_of(id) if id.startswith(NATIVE) else None
        return functools.partial(make, id, 3 * agents_of(id), 0, 0, **drawing(mode))
    module, _, name = id.partition(":")
    if module and name.isidentifier():
        try:
            build = find_func(id)
            mode = best_render_mode(SimpleNamespace(entry_point=build))
            return functools.partial(build, **drawing(mode if isinstance(build, type) else None))
        except (UsageError, ModuleNotFoundError):
            pass  # then it is an id without its version, or the next line says what is wrong
    build = gym_maker(id)
    return functools.partial(build, **{"disable_env_checker": True, **drawing(render_mode_of(id))})


def main(args: argparse.Namespace) -> int:
    arguments.refuse_remote(args)
    problems = []
    with terminal.chatter_to_stderr():
        try:
            check_env(_maker(args.id, dict(args.arg)), steps=args.steps, timeout=args.timeout)
        except CheckError as error:
            problems = error.problems
    if args.json:
        print(json.dumps({"id": args.id, "problems": [p._asdict() for p in problems]}))
    else:
        print(f"{args.id}: {terminal.count(len(problems), 'problem')} found")
        for problem in problems:
            print(textwrap.fill(str(problem), 100, subsequent_indent="  ", break_long_words=False))
    return 1 if problems else 0
