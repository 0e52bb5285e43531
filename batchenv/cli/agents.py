"""The flags that bring a user's policy and wrappers to a command."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import re
import sys
from pathlib import Path
from typing import Any

from batchenv.core.env import Env
from batchenv.core.policy import Policy, told_of_first
from batchenv.core.random_actions import random_actions
from batchenv.errors import BatchEnvError, EnvError, UsageError
from batchenv.interop.gym_wrappers import find_wrapper, is_for_batches
from batchenv.registry.ids import is_gymnasium
from batchenv.registry.make import make
from batchenv.system.import_paths import find_func


def add_policy(parser: argparse.ArgumentParser, default: str) -> None:
    help = f"a function from a batch of observations to actions, or a class of such {default}"
    parser.add_argument("--policy", metavar="FILE.py:NAME", help=help)


def add_wrappers(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--wrapper",
        action="append",
        default=[],
        metavar="NAME",
        help="a wrapper from Gymnasium, MiniGrid or batchenv, or FILE.py:NAME, "
        "such as 'FrameStackObservation(4)'; may be repeated",
    )


def _as_import_path(text: str) -> str:
    """Turn ``folder/agent.py:act`` into ``agent:act``, and let Python find that module."""
    match = re.fullmatch(r"(.+?\.py)(:.*)?", text, re.S)
    if match is None or ("(" in match[1] and not Path(match[1]).is_file()):
        return text
    file = Path(match[1]).expanduser().resolve()
    if not file.is_file():
        raise UsageError(f"there is no file {match[1]}")
    if match[2] is None:
        raise UsageError(f"say what to take from the file, as in {match[1]}:NAME")
    sys.path.insert(0, str(file.parent))  # as for a script, so that it finds its neighbours
    spec = None if "." in file.stem else importlib.util.find_spec(file.stem)
    if spec is None or Path(spec.origin or "").resolve() != file:
        raise UsageError(f"Python cannot import {match[1]} as {file.stem!r}; rename the file")
    return file.stem + match[2]


def open_env(
    args: argparse.Namespace, stack: contextlib.ExitStack, num: int, **options: Any
) -> Env:
    """Gymnasium's wrappers go on each row, and batchenv's around the batch."""
    wrappers = [find_wrapper(_as_import_path(text)) for text in args.wrapper]
    is_outer = [is_for_batches(each) or not is_gymnasium(args.id) for each in wrappers]
    if is_outer != sorted(is_outer):
        raise UsageError("Gymnasium's wrappers go inside batchenv's wrappers, so name them first")
    inner = wrappers[: is_outer.count(False)]
    flags = {"accelerate": getattr(args, "accelerate", False), "wrappers": inner}
    given = {name: value for name, value in flags.items() if value}
    options = {**options, **dict(args.arg), **given}
    workers = getattr(args, "workers", 0)
    env = stack.enter_context(make(args.id, num, args.seed, workers, **options))
    for text, wrapper in list(zip(args.wrapper, wrappers, strict=True))[len(inner) :]:
        try:
            env = stack.enter_context(wrapper(env))
        except (TypeError, AssertionError, AttributeError) as error:
            raise UsageError(
                f"--wrapper {text} cannot wrap a batch of {args.id}: {error}"
            ) from error
    return env


def load_policy(path: str | None, env: Env, seed: int | None) -> Policy:
    """A function of ``ob`` and ``first``."""
    if path is None:
        actions = random_actions(env.ac_space, env.num, seed)
        return lambda ob, first: next(actions)
    try:
        found = find_func(_as_import_path(path))
        choose = told_of_first(found() if isinstance(found, type) else found)
    except Exception as error:
        raise UsageError(f"--policy {path}: {type(error).__name__}: {error}") from error

    def policy(ob: Any, first: Any) -> Any:
        try:
            return choose(ob, first)
        except BatchEnvError:
            raise
        except Exception as error:
            raise EnvError(f"the policy raised {type(error).__name__}: {error}") from error

    return policy
