"""A user's policy: a function from a batch of observations to a batch of actions."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from batchenv.errors import UsageError

Policy: TypeAlias = Callable[..., Any]


def told_of_first(policy: Policy) -> Callable[[Any, np.ndarray], Any]:
    """Return ``policy`` as a function of ``(ob, first)``, even if it only takes ``ob``."""
    if not callable(policy):
        raise UsageError(
            f"policy must be a function of a batch of observations; got {policy!r:.80}"
        )
    try:
        parameters = inspect.signature(getattr(policy, "forward", policy)).parameters
    except (TypeError, ValueError):
        return lambda ob, first: policy(ob)
    if "first" in parameters and parameters["first"].kind is not inspect.Parameter.POSITIONAL_ONLY:
        return lambda ob, first: policy(ob, first=first)
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    needed = [p for p in parameters.values() if p.kind in positional and p.default is p.empty]
    return policy if len(needed) == 2 else lambda ob, first: policy(ob)
