"""``make``: from an id to a running batch."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from batchenv.core.env import Env
from batchenv.core.per_row import PerRow, expect_rows
from batchenv.core.seeds import Seed, row_seeds, spawn_seeds
from batchenv.core.snapshot import snapshot
from batchenv.core.traits import Origin
from batchenv.core.wrapper import unwrap
from batchenv.errors import MissingExtraError, UsageError, row_count
from batchenv.interop.gym_wrappers import GymWrapper, read_wrappers
from batchenv.pool.env import DEFAULT_TIMEOUT, PoolEnv
from batchenv.registry import resolvers
from batchenv.registry.ids import (
    ENVPOOL,
    NATIVE,
    agents_of,
    is_computer,
    is_gymnasium,
    is_remote,
    spec_of,
)
from batchenv.registry.placement import Placement
from batchenv.registry.resolvers import RowsToMake
from batchenv.registry.vectorize import check_accelerate
from batchenv.twins.real_envs import NoTwinError

_log = logging.getLogger("batchenv")


def make(
    id: str | Sequence[str],
    num: int = 1,
    seed: Seed = None,
    workers: int | Literal["auto"] | None = "auto",
    render_mode: str | None = None,
    *,
    copy: bool = True,
    timeout: float | None = DEFAULT_TIMEOUT,
    restarts: int = 0,
    start_method: str | None = None,
    cluster: str | None = None,
    accelerate: bool | Literal["auto"] | None = None,
    wrappers: Sequence[GymWrapper | str] | PerRow | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    **keywords: Any,
) -> Env:
    """Return a batch of ``num`` copies of the env that ``id`` names. Each copy is called a *row*.

    Args:
        id: Any Gymnasium id, such as ``"CartPole-v1"``, ``"ALE/Pong-v5"`` or ``"module:Name-v0"``;
            a compiled env, such as ``"native/CartPole-v1"`` or ``"native/module:Class"``; a procgen
            game, such as ``"procgen/coinrun"``; an EnvPool env, such as ``"envpool/Pong-v5"``; a
            PettingZoo game, such as ``"pettingzoo/classic/rps-v2"``, with a row for each agent; a
            computer task, such as ``"miniwob/click-button"`` or ``"computer/module:function"``; or
            remote envs, such as ``"vnc://host:5900+15900"``, which take the options of ``VNCEnv``.
            With a list of ids, each id gets an equal number of consecutive rows, or one row if
            ``num`` is left out.
        seed: An int gives row ``i`` the seed ``seed + i``; a list gives each row its own.
        workers: The number of worker processes. 0 steps the rows in this process, and ``None`` uses
            every core. ``"auto"`` times one spare env and chooses the faster setup, but does not
            use workers if they give different results.
        render_mode: ``"rgb_array"`` puts the current frame in each info, under ``"rgb"``.
        copy, timeout, restarts, start_method: As for ``PoolEnv``. With ``restarts``,
            ``workers="auto"`` always uses a pool. With a ``timeout`` of your own, it uses a pool or
            says why it does not.
        cluster: The address of a Ray cluster, ``"auto"`` or ``"local"``. The rows then run in a
            ``RayEnv`` with a host on each node, and ``workers`` is the number of workers per host.
        accelerate: ``True`` uses a *twin* of the Gymnasium env: a version that is many times
            faster, with bit-identical results. It runs in this process unless ``workers`` is a
            number, and accepts the keyword ``threads``. For an env with no twin, ``True`` raises an
            error, and ``"auto"`` makes the env as usual. ``False`` uses the real envs. The default
            is ``"auto"``, unless ``workers`` or an option of the pool is given.
        wrappers: Gymnasium wrappers to put on each row, innermost first. Each is a function that
            takes an env, or a string such as ``"FrameStackObservation(4)"``.
        env_kwargs: The env's own arguments, as a dict. Use it for those whose names clash with an
            argument of ``make``, such as ``seed``. Any other may also be given as a keyword.
        keywords: Passed to the env. Use ``per_row`` to give each row its own value. An Atari game
            also takes ``atari=True``, or a dict of options, for the standard preprocessing.

    >>> with make("CartPole-v1", num=64, seed=0) as env:
    ...     env.observe()[1].shape
    (64, 4)
    """
    ids = _ids_of(id)
    num = len(ids) if row_count(num) == 1 else row_count(num)
    kwargs = _arguments_of_env(env_kwargs, keywords)
    wrappers = _wrappers_of(wrappers, ids, num)
    placement = Placement(workers, copy, timeout, restarts, start_method, cluster)
    _check_accelerate(accelerate, ids)
    if accelerate is None and placement.is_left_to_us:
        accelerate = "auto"
    if is_computer(ids[0]):
        if workers not in ("auto", 0, None) or restarts or cluster is not None or len(ids) > 1:
            raise UsageError(
                "the rows of a computer task already run in parallel; give one id, and leave out "
                "workers"
            )
        options = {"num": num, "seed": seed, "render_mode": render_mode, **kwargs}
        return resolvers.make_computer(ids[0], **options)
    if is_remote(ids[0]):
        if workers not in ("auto", 0) or restarts or cluster is not None:
            raise UsageError(
                "remotes need no workers or cluster; for restarts, pass replace_on_crash=True"
            )
        limit = {} if timeout == DEFAULT_TIMEOUT else {"timeout": timeout}
        options = {"seed": seed, "render_mode": render_mode, "copy": copy, **limit, **kwargs}
        return resolvers.make_remote(ids[0], num, **options)
    expect_rows(kwargs, num)
    rows = RowsToMake(ids, _seeds_of(seed, num), kwargs, render_mode, wrappers, copy)
    return _make_rows(rows, placement, accelerate)


def _make_rows(rows: RowsToMake, placement: Placement, accelerate: bool | str | None) -> Env:
    id, num = rows.ids[0], len(rows.seeds)
    agents = _agents_in_each_game(rows.ids, num, rows.kwargs)
    may_have_twin = accelerate and all(map(is_gymnasium, rows.ids))
    env = None
    # Atari needs no twin, since its preprocessing is compiled in any case.
    is_atari = may_have_twin and (rows.kwargs.get("atari") or (rows.wrappers and _is_atari(id)))
    if may_have_twin and not is_atari:
        try:
            env = placement.put(resolvers.twins_of(rows), id, num, agents, stays_here=True)
        except (NoTwinError, MissingExtraError) as error:
            if accelerate is True:
                raise
            _log.info("%s runs as usual: %s", id, error)
    is_accelerated = env is not None
    if may_have_twin:  # `threads` changes no result, and the real env lacks it
        kwargs = {key: value for key, value in rows.kwargs.items() if key != "threads"}
        rows = dataclasses.replace(rows, kwargs=kwargs)
    if env is None:
        # Atari's wrappers get their shortcuts, and other rows note why they have no twin.
        if accelerate is False or (may_have_twin and not rows.kwargs.get("atari")):
            rows = dataclasses.replace(rows, accelerate=accelerate)
        stays_here = id.startswith((NATIVE, ENVPOOL)) or rows.render_mode == "human"
        env = placement.put(resolvers.plain_rows_of(rows), id, num, agents, stays_here=stays_here)
    _note_origin(env, rows, agents, is_accelerated)
    return env


def _note_origin(env: Env, rows: RowsToMake, agents: int, is_accelerated: bool) -> None:
    """Leave on ``env`` how it was made, so that a recording of it can be replayed."""
    origin = Origin(
        id=", ".join(dict.fromkeys(rows.ids)),
        kwargs=snapshot(rows.kwargs),
        seeds=rows.seeds,
        agents=agents,
        is_accelerated=is_accelerated,
        row_ids=rows.row_ids if len(rows.ids) > 1 else [],
        wrappers=rows.wrappers,
        render_mode=rows.render_mode,
    )
    env._stack_traits = env._stack_traits.replace(origin=origin)
    for part in env._parts if isinstance(env, PoolEnv) else ():
        start, stop = part.rows.start, part.rows.stop
        own = origin._replace(seeds=rows.seeds[start:stop], start=start)
        part._stack_traits = part._stack_traits.replace(origin=own)


def _ids_of(id: Any) -> list[str]:
    given = id.values if isinstance(id, PerRow) else id
    ids = list(given) if isinstance(given, list | tuple) else [given]
    if not ids or not all(isinstance(each, str) for each in ids):
        raise UsageError(
            f"id must be a string like 'CartPole-v1', or a list of them; got {id!r}. See "
            "vectorize_gym"
        )
    if len(ids) > 1 and any(map(is_remote, ids)):
        raise UsageError("several remotes go in one address, as in 'vnc://a:5900,b:5900'")
    return ids


def _arguments_of_env(given: Mapping[str, Any] | None, keywords: dict[str, Any]) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise UsageError(f"env_kwargs must be a dict of the env's arguments; got {given!r:.80}")
    for name in keywords.keys() & (given or {}).keys():
        raise UsageError(f"{name} is given both as a keyword and in env_kwargs; drop one of them")
    return {**(given or {}), **keywords}


def _wrappers_of(wrappers: Any, ids: list[str], num: int) -> Any:
    if wrappers is None or (isinstance(wrappers, list | tuple) and not wrappers):
        return ()
    if not all(map(is_gymnasium, ids)):
        raise UsageError(
            "wrappers= applies only to Gymnasium envs; put batchenv's wrappers around this batch "
            "instead"
        )
    if isinstance(wrappers, PerRow):
        return PerRow([read_wrappers(each) for each in wrappers.for_rows("wrappers", num)])
    return read_wrappers(wrappers)


def _is_atari(id: str) -> bool:
    return str(spec_of(id).entry_point).startswith("ale_py.")


def _check_accelerate(accelerate: Any, ids: list[str]) -> None:
    check_accelerate(accelerate)
    others = [id.partition("?")[0] for id in ids if not is_gymnasium(id)]
    if accelerate is True and others:
        raise NoTwinError(f"only a Gymnasium env can be accelerated, and {others[0]} is not one")


def _seeds_of(seed: Seed, num: int) -> list[int | None]:
    """Missing seeds are drawn here and not by the envs, so that a recording can keep them."""
    seeds = row_seeds(seed, num)
    if None not in seeds:
        return seeds
    pairs = zip(seeds, spawn_seeds(None, num), strict=True)
    return [fresh if given is None else given for given, fresh in pairs]


def _agents_in_each_game(ids: list[str], num: int, kwargs: dict[str, Any]) -> int:
    agents = agents_of(ids[0], kwargs)
    if num % agents:
        raise UsageError(f"a game of {ids[0]} has {agents} rows, so num must be a multiple of that")
    if num % (len(ids) * agents) or any(agents_of(each, kwargs) != agents for each in ids[1:]):
        raise UsageError(
            f"{len(ids)} ids cannot have equal shares of {num} rows. Each must have the same "
            f"number of agents, and num must be a multiple of {len(ids) * agents}"
        )
    return agents


def workers_of(env: Env) -> int:
    """How many worker processes ``make`` gave ``env``; or, on a cluster, how many hosts."""
    source = unwrap(env)
    return len(source._parts) if isinstance(source, PoolEnv) else 0
