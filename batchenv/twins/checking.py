"""Runs the comparison of a twin with its real env, for any number of steps and any policy."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from batchenv.errors import UsageError, whole_number
from batchenv.interop.gym_ids import find_spec, make_gym_env
from batchenv.twins import self_check, table
from batchenv.twins.real_envs import RealEnvs


def check(
    env: str | Callable[[], Any],
    steps: int = 2000,
    *,
    policy: Callable[[Any], Any] | None = None,
    seed: int = 0,
) -> None:
    """Step a twin and its real env together, and raise ``NoTwinError`` at the first difference.

    The message has the step, the field and both values. The automatic self-check takes only 300
    random steps. Use this function to test what those may not reach, such as a reward for success.

    Args:
        env: A Gymnasium id, or a function that makes the env with no wrapper but a ``TimeLimit``.
        policy: Takes a batch of observations, and returns the actions. The default acts randomly.
    """
    spec = find_spec(env) if isinstance(env, str) else None
    if spec is None and not callable(env):
        raise UsageError(f"env must be a known id, or a function that makes an env; got {env!r}")
    make_env: Any = env if spec is None else functools.partial(make_gym_env, spec)
    with contextlib.closing(RealEnvs(make_env, {})) as real:
        make_twin = table.prepare(real, table.whole_twin_of(spec))
        self_check.expect_same(real, make_twin, whole_number("steps", steps, 1), policy, seed)
