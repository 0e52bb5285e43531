"""``make``: from an id to a running batch."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import os
from collections.abc import Callable
from typing import Any, Literal

from batchenv.env import Env, unwrap
from batchenv.errors import UsageError, whole_number
from batchenv.interop import gym_ids
from batchenv.interop.vectorize import GymFactory
from batchenv.placement import Factory, place
from batchenv.pool.crew import check_limits
from batchenv.pool.env import DEFAULT_TIMEOUT, PoolEnv
from batchenv.pool.registrations import portable
from batchenv.seeds import Seed, row_seeds


def make(
    id: str,
    num: int = 1,
    seed: Seed = None,
    workers: int | Literal["auto"] | None = "auto",
    render_mode: str | None = None,
    *,
    copy: bool = True,
    timeout: float | None = DEFAULT_TIMEOUT,
    restarts: int = 0,
    start_method: str | None = None,
    **env_kwargs: Any,
) -> Env:
    """``num`` rows of the env that ``id`` names.

    Args:
        id: Any Gymnasium id, such as ``"CartPole-v1"``, ``"ALE/Pong-v5"`` or ``"module:Name-v0"``.
        seed: An int gives row ``i`` the seed ``seed + i``; a list gives each row its own.
        workers: 0 steps the rows in this process, and ``None`` uses every core. ``"auto"`` times
            one spare env and takes whichever is faster, unless a worker gives other results.
        render_mode: ``"rgb_array"`` puts the current frame in each info, under ``"rgb"``.
        copy, timeout, restarts, start_method: As for ``PoolEnv``. With ``restarts``, ``"auto"``
            always uses one.
        env_kwargs: Passed to the env.

    >>> with make("CartPole-v1", num=64, seed=0) as env:
    ...     env.observe()[1].shape
    (64, 4)
    """
    num = whole_number("num", num, 1)
    if workers not in ("auto", None):
        if isinstance(workers, str):
            raise UsageError(f"workers must be 'auto', None or a number; got {workers!r}")
        workers = whole_number("workers", workers, 0)
    check_limits(timeout, restarts, workers)
    if render_mode is not None:
        env_kwargs["render_mode"] = render_mode
    seeds = row_seeds(seed, num)
    factory = GymFactory(gym_maker(id), env_kwargs, render_mode, seeds, copy)

    def pool(make_rows: Factory, count: int | None) -> Env:
        return PoolEnv(make_rows, num, count, copy, timeout, restarts, start_method)

    if workers != "auto":
        return factory(range(num)) if workers == 0 else pool(factory, workers)
    if restarts:
        return pool(factory, None)
    if render_mode == "human" or os.name != "posix":
        return factory(range(num))
    spare = functools.partial(dataclasses.replace(factory, seeds=[seeds[0] or 0]), range(1))
    return place(factory, spare, num, pool)


def gym_maker(id: str) -> Callable[..., Any]:
    """A function that makes one Gymnasium env of ``id``, in any process."""
    if not isinstance(id, str):
        raise UsageError(f"id must be a string like 'CartPole-v1'; got {id!r}. See vectorize_gym")
    spec = gym_ids.find_spec(id)
    if spec is None:
        raise UsageError(f"no env has the id {id!r}.{_suggest(id, gym_ids.registered_ids())}")
    return functools.partial(gym_ids.make_gym_env, portable(spec))


def _suggest(id: str, known: list[str]) -> str:
    def stem(name: str) -> str:
        return name.rpartition("/")[2].rpartition(":")[2].partition("-v")[0].lower()

    near = difflib.get_close_matches(stem(id), sorted({stem(name) for name in known}), 3, 0.7)
    matches = [name for match in near for name in known if stem(name) == match]
    if matches:
        return f" Did you mean {', '.join(matches[:5])}?"
    return " If a package registers it, import that first, or write 'package:Id-v0'"


def workers_of(env: Env) -> int:
    """How many worker processes ``make`` gave ``env``."""
    source = unwrap(env)
    return len(source.parts) if isinstance(source, PoolEnv) else 0
