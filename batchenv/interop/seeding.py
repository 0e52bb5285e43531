"""Finds the envs that ignore ``reset(seed=...)`` and take a seed when they are made, as
Meta-World's do."""

from __future__ import annotations

import contextlib
import copy
import inspect
import time
import warnings
from collections.abc import Mapping
from typing import Any

from batchenv.checkpoints.proof import digest
from batchenv.checkpoints.settings import describe
from batchenv.system.extras import require
from batchenv.system.import_paths import find_func
from batchenv.system.trial import keeping_global_generators

_MAX_STEPS, _MAX_SECONDS = 500, 0.2
_verdicts: dict[Any, bool] = {}


def needs_seed_when_made(spec: Any, kwargs: Mapping[str, Any]) -> bool:
    """Return whether the env's constructor takes a ``seed``, without which its runs do not repeat.

    A constructor's seed may mean something else, such as which map to play. So two spare envs are
    tried, once in each process, and an env that follows the seed of its reset is left as it is.
    """
    if "seed" in kwargs or "seed" in spec.kwargs:
        return False
    try:
        parameter = inspect.signature(find_func(spec.entry_point)).parameters["seed"]
    except Exception:  # if the entry point is at fault, making the env will say so
        return False
    if parameter.default is parameter.empty:
        return True
    key = spec.id, spec.entry_point, repr(describe([spec.kwargs, dict(kwargs)]))
    if key not in _verdicts:
        _verdicts[key] = not _repeats_by_reset(spec, kwargs)
    return _verdicts[key]


def _repeats_by_reset(spec: Any, kwargs: Mapping[str, Any]) -> bool:
    gymnasium = require("gymnasium", f"making {spec.id}")
    quiet = {key: x for key, x in kwargs.items() if key != "render_mode" or x != "human"}
    runs: list[list[bytes]] = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # the rows themselves will give any warning
        stack.enter_context(keeping_global_generators())
        for count in (2, 1):
            with contextlib.closing(gymnasium.make(spec, **quiet)) as env:
                for _ in range(count):
                    runs.append(_run_of(env, len(runs[0]) if runs else None))
    return runs[0] == runs[1] == runs[2]


def _run_of(env: Any, length: int | None) -> list[bytes]:
    """Return digests of a seeded run that has ``length`` of them, or as many as fit the time."""
    actions = copy.deepcopy(env.action_space)
    actions.seed(0)
    seen = [digest(env.reset(seed=0)[0])]
    deadline = time.monotonic() + _MAX_SECONDS
    with contextlib.suppress(Exception):  # a random action may be an illegal move
        while len(seen) < (length or _MAX_STEPS) and (length or time.monotonic() < deadline):
            *results, _ = env.step(actions.sample())
            seen.append(digest(results))
            if any(results[2:]):
                seen[-1] += digest(env.reset()[0])
    return seen
