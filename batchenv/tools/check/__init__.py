"""``check_env``: tells an author what is wrong with an env, and how to mend it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from batchenv.envs.testing import TimingEnv
from batchenv.errors import SubprocError, UsageError, WorkerTimeoutError, whole_number
from batchenv.pool.env import DEFAULT_TIMEOUT, SubprocEnv
from batchenv.pool.group import UnpicklableFactoryError
from batchenv.tools.check.problems import CheckError, Problem
from batchenv.tools.check.trials import find_problems
from batchenv.types import discrete_scalar

__all__ = ["CheckError", "check_env"]


def check_env(
    make: Callable[[], Any], *, steps: int = 200, timeout: float | None = DEFAULT_TIMEOUT
) -> None:
    """Raise an ``AssertionError`` that lists what is wrong with the env, if anything is.

    The error's ``problems`` each have a ``kind`` and a ``message``.

    Args:
        make: Builds a new Gymnasium env, or a new ``batchenv.Env``, each time.
        steps: How many random actions each trial takes.
        timeout: The seconds that the check may take. It runs in a process of its own, so that a
            crash or a hang is a finding.

    >>> import gymnasium
    >>> check_env(lambda: gymnasium.make("CartPole-v1"))
    """
    if not callable(make):
        raise UsageError("check_env takes a function that makes the env, such as lambda: MyEnv()")
    steps = whole_number("steps", steps, 10)
    problems: list[Problem]
    try:
        with SubprocEnv(_Examiner, {"make": make}, timeout=timeout) as examiner:
            (problems,) = examiner.callmethod("run", [steps])
    except UnpicklableFactoryError as error:
        problems = [Problem("process", error.message), *find_problems(make, steps)]
    except WorkerTimeoutError:
        fix = "If it is only slow, raise the timeout or take fewer steps"
        problems = [Problem("hang", f"the check did not finish in {timeout:g} s. {fix}")]
    except SubprocError as error:
        problems = [Problem("crash", error.message)]
    if problems:
        raise CheckError(problems)


class _Examiner(TimingEnv):
    """Runs the trials inside a worker, whose timeout and clean-up they thereby get."""

    def __init__(self, make: Callable[[], Any]) -> None:
        super().__init__(discrete_scalar(1))
        self._make = make

    def run(self, steps: list[int]) -> list[list[Problem]]:
        return [find_problems(self._make, steps[0])]
