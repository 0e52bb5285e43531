"""``check_env``: tells an author what is wrong with an env, and how to mend it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from batchenv.errors import SubprocError, UsageError, WorkerTimeoutError, whole_number
from batchenv.pool.env import DEFAULT_TIMEOUT
from batchenv.pool.group import UnpicklableFactoryError
from batchenv.pool.guarded import GuardedProcesses
from batchenv.tools.check.problems import CheckError, Problem
from batchenv.tools.check.trials import find_problems

__all__ = ["CheckError", "check_env"]


def check_env(
    make: Callable[[], Any], *, steps: int = 200, timeout: float | None = DEFAULT_TIMEOUT
) -> None:
    """Raise an ``AssertionError`` that lists what is wrong with the env, if anything is.

    The error's ``problems`` each have a ``kind`` and a ``message``.

    Args:
        make: A function that returns a new Gymnasium env, or a new ``batchenv.Env``, on each call.
        steps: How many random actions each trial takes.
        timeout: The time limit for the check, in seconds. The check runs in its own process, so a
            crash or a hang is reported as a problem.

    >>> import gymnasium
    >>> check_env(lambda: gymnasium.make("CartPole-v1"))
    """
    if not callable(make):
        raise UsageError("check_env takes a function that makes the env, such as lambda: MyEnv()")
    steps = whole_number("steps", steps, 10)
    problems: list[Problem]
    try:
        with GuardedProcesses(lambda: contextlib.nullcontext(make), timeout=timeout) as process:
            problems = process.run(functools.partial(find_problems, steps=steps))
    except UnpicklableFactoryError as error:
        problems = [Problem("process", error.message), *find_problems(make, steps)]
    except WorkerTimeoutError:
        fix = "If it is only slow, raise the timeout or take fewer steps"
        problems = [Problem("hang", f"the check did not finish in {timeout:g} s. {fix}")]
    except SubprocError as error:
        problems = [Problem("crash", error.message)]
    if problems:
        raise CheckError(problems)
