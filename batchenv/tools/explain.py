"""Says in words how an env runs."""

from __future__ import annotations

from typing import Any

from batchenv.checkpoints.adapters import Adapter
from batchenv.core.env import Env, expect_env
from batchenv.core.explanation import explain_lines


def explain(env: Any) -> str:
    """Return a description of how ``env`` runs, and of what keeps it from being faster.

    ``env`` is an ``Env`` or one of batchenv's adapters. It may be inside another library's
    wrappers.

    >>> import batchenv
    >>> print(explain(batchenv.make("CartPole-v1", num=8)))
    8 rows run as the twin of CartPole-v1, in this process.
    """
    if not isinstance(env, Env | Adapter):
        env = getattr(env, "unwrapped", env)
    if isinstance(env, Adapter):
        return "\n".join(env.explain_lines())
    expect_env(env, "env")
    return "\n".join(explain_lines(env))
