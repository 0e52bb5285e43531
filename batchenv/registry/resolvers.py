"""For each kind of id, a function that turns a request to ``make`` into an env or a factory."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from batchenv.core.concat import join
from batchenv.core.env import Env, expect_env
from batchenv.core.per_row import PerRow, of_rows
from batchenv.core.snapshot import same
from batchenv.envs import procgen
from batchenv.errors import UsageError
from batchenv.interop import from_envpool, pettingzoo_ids
from batchenv.interop.gym_wrappers import WRAPPERS, make_wrapped
from batchenv.registry.ids import (
    COMPUTER,
    ENVPOOL,
    MINIWOB,
    NATIVE,
    PETTINGZOO,
    PROCGEN,
    gym_maker,
    is_gymnasium,
    native_class,
    spec_of,
    unknown_id,
)
from batchenv.registry.placement import Factory
from batchenv.registry.vectorize import GymFactory
from batchenv.remote.address import parse_remotes, without_password
from batchenv.remote.computer import miniwob
from batchenv.system.import_paths import find_func
from batchenv.twins.making import twin_factory


@dataclass(frozen=True)
class RowsToMake:
    """Each of ``ids`` gets an equal run of the rows, and each row has one of ``seeds``."""

    ids: list[str]
    seeds: list[int | None]
    kwargs: dict[str, Any]
    render_mode: str | None
    wrappers: Any  # Gymnasium's; a list, or a `PerRow` of lists
    copy: bool
    accelerate: bool | str | None = None  # for the rows that are made as real envs

    @property
    def row_ids(self) -> list[str]:
        return [id for id in self.ids for _ in range(len(self.seeds) // len(self.ids))]

    @property
    def kwargs_and_render_mode(self) -> dict[str, Any]:
        mode = {} if self.render_mode is None else {"render_mode": self.render_mode}
        return {**self.kwargs, **mode}


def make_computer(id: str, **options: Any) -> Env:
    try:
        if id.startswith(MINIWOB):
            return miniwob.make_miniwob(id.removeprefix(MINIWOB), **options)  # type: ignore[no-any-return]
        del options["render_mode"]  # its observation is its picture
        env = find_func(id.removeprefix(COMPUTER))(**options)
    except (TypeError, ModuleNotFoundError) as error:
        raise UsageError(f"cannot make {id}: {error}") from error
    expect_env(env, f"the result of {id}")
    return env  # type: ignore[no-any-return]


def make_remote(id: str, num: int, **options: Any) -> Env:
    count = len(parse_remotes(id)[0])
    if num not in (1, count):
        raise UsageError(f"num is {num}, but the address names {count}; each remote is one row")
    build = find_func("batchenv.remote.env:VNCEnv")
    try:
        inspect.signature(build).bind(id, **options)
    except TypeError as error:
        raise UsageError(f"cannot make {without_password(id)}: {error}") from None
    return build(id, **options)  # type: ignore[no-any-return]


def twins_of(rows: RowsToMake) -> Factory:
    """Return what makes the rows as twins. It, or this, raises ``NoTwinError`` if they have
    none."""
    kwargs = rows.kwargs_and_render_mode
    factories = [twin_factory(spec_of(id), kwargs, rows.seeds, rows.copy) for id in rows.ids]
    if rows.wrappers:
        lifted = dataclasses.replace(rows, accelerate=True)
        factories = [_gymnasium([id], lifted) for id in rows.ids]
    return _side_by_side(factories, len(rows.seeds))


def plain_rows_of(rows: RowsToMake) -> Factory:
    """Return what makes the rows without twins."""
    if all(map(is_gymnasium, rows.ids)):
        return _gymnasium(rows.row_ids, rows)
    factories = [
        _gymnasium([id], rows) if is_gymnasium(id) else _whole_batch(id, rows) for id in rows.ids
    ]
    return _side_by_side(factories, len(rows.seeds))


def _gymnasium(ids: list[str], rows: RowsToMake) -> Factory:
    """``ids`` has one id for all rows, or one for each."""
    makers = {id: gym_maker(id) for id in dict.fromkeys(ids)}
    kwargs = rows.kwargs_and_render_mode
    if rows.wrappers:
        makers = {id: functools.partial(make_wrapped, maker) for id, maker in makers.items()}
        kwargs[WRAPPERS] = rows.wrappers
    env_fn = [makers[id] for id in ids] if len(makers) > 1 else makers[ids[0]]
    return GymFactory(
        env_fn, kwargs, rows.render_mode, rows.seeds, rows.copy, True, rows.accelerate
    )


def _native(id: str, rows: RowsToMake) -> tuple[Callable[..., Env], dict[str, Any]]:
    return native_class(id), {"copy": rows.copy}


def _envpool(id: str, rows: RowsToMake) -> tuple[Callable[..., Env], dict[str, Any]]:
    return functools.partial(from_envpool.make_envpool, id.removeprefix(ENVPOOL)), {
        "copy": rows.copy
    }


def _procgen(id: str, rows: RowsToMake) -> tuple[Callable[..., Env], dict[str, Any]]:
    if id.removeprefix(PROCGEN) not in procgen.GAMES:
        raise unknown_id(id)
    return functools.partial(procgen.make_procgen, id.removeprefix(PROCGEN)), {}


def _pettingzoo(id: str, rows: RowsToMake) -> tuple[Callable[..., Env], dict[str, Any]]:
    build = functools.partial(pettingzoo_ids.make_games, id.removeprefix(PETTINGZOO))
    return build, {"copy": rows.copy}


# By the start of an id: what returns the function that builds a batch, and its extra arguments.
_BUILDERS = {NATIVE: _native, ENVPOOL: _envpool, PROCGEN: _procgen, PETTINGZOO: _pettingzoo}


def _whole_batch(id: str, wanted: RowsToMake) -> Factory:
    """Return the factory of an env that is a batch by itself."""
    build, extra = _BUILDERS[id.partition("/")[0] + "/"](id, wanted)
    kwargs, seeds = {**wanted.kwargs_and_render_mode, **extra}, wanted.seeds
    try:
        inspect.signature(build).bind(num=1, seed=None, **kwargs)
    except TypeError as error:
        raise UsageError(f"cannot make {id}: {error}") from None
    # A batch shares the arguments that are not its parameters, so rows that differ go apart.
    apart = [
        k
        for k, v in kwargs.items()
        if isinstance(v, PerRow) and k not in getattr(build, "params", ())
    ]

    def make_run(rows: range) -> Env:
        own = {**of_rows(kwargs, rows), **{key: kwargs[key].values[rows.start] for key in apart}}
        return build(num=len(rows), seed=seeds[rows.start : rows.stop], **own)

    def is_new_run(row: int) -> bool:
        return any(not same(kwargs[key].values[row], kwargs[key].values[row - 1]) for key in apart)

    def make_rows(rows: range) -> Env:
        starts = [rows.start, *filter(is_new_run, rows[1:] if apart else ()), rows.stop]
        return join(functools.partial(make_run, range(*run)) for run in itertools.pairwise(starts))

    return make_rows


def _side_by_side(factories: list[Factory], num: int) -> Factory:
    """Each of the factories makes an equal run of the rows."""
    size = num // len(factories)

    def make_rows(rows: range) -> Env:
        tasks = range(rows.start // size, (rows.stop - 1) // size + 1)
        runs = [range(max(rows.start, i * size), min(rows.stop, (i + 1) * size)) for i in tasks]
        return join(functools.partial(factories[run.start // size], run) for run in runs)

    return make_rows if len(factories) > 1 else factories[0]
