"""``make``: from an id to a running batch."""

from __future__ import annotations

import contextlib
import difflib
import functools
import inspect
import itertools
import logging
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

from batchenv.core.concat import join
from batchenv.core.env import Env, expect_env
from batchenv.core.per_row import PerRow, expect_rows, of_rows
from batchenv.core.seeds import Seed, row_seeds, spawn_seeds
from batchenv.core.snapshot import same, snapshot
from batchenv.core.traits import Origin
from batchenv.core.wrapper import unwrap
from batchenv.envs import games, procgen
from batchenv.twins.real_envs import NoTwinError
from batchenv.twins.table import has_twin, twin_factory
from batchenv.envs.native.blueprint import can_render
from batchenv.errors import MissingExtraError, UsageError, row_count, whole_number
from batchenv.interop import from_envpool, gym_ids
from batchenv.interop.gym_api import takes
from batchenv.interop.gym_wrappers import GymWrapper, make_wrapped, read_wrappers
from batchenv.registry.vectorize import GymFactory
from batchenv.pool.cluster.env import RayEnv
from batchenv.pool.env import DEFAULT_TIMEOUT, PoolEnv
from batchenv.pool.group import check_limits
from batchenv.pool.registrations import portable
from batchenv.registry.placement import Factory, place
from batchenv.remote.address import parse_remotes, without_password
from batchenv.remote.computer import miniwob
from batchenv.system.import_paths import find_func

NATIVE, PROCGEN, ENVPOOL = "native/", "procgen/", "envpool/"
MINIWOB, COMPUTER = "miniwob/", "computer/"

_log = logging.getLogger("batchenv")


class _NotGiven:
    def __repr__(self) -> str:
        return "..."


# An env may have an argument of the same name as ours, and must get it only if it was given.
_NOT_GIVEN: Any = _NotGiven()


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
    accelerate: bool | Literal["auto"] = _NOT_GIVEN,
    wrappers: Sequence[GymWrapper | str] | PerRow = _NOT_GIVEN,
    **env_kwargs: Any,
) -> Env:
    """``num`` rows of the env that ``id`` names.

    Args:
        id: Any Gymnasium id, such as ``"CartPole-v1"``, ``"ALE/Pong-v5"`` or ``"module:Name-v0"``;
            a compiled env, such as ``"native/CartPole-v1"`` or ``"native/module:Class"``; a
            procgen game, such as ``"procgen/coinrun"``; EnvPool's, as ``"envpool/Pong-v5"``;
            a computer task, as ``"miniwob/click-button"`` or ``"computer/module:function"``;
            or remotes, as ``"vnc://host:5900+15900"``, with the options of ``VNCEnv``. A list of
            ids gives each an equal run of the rows, and one row if ``num`` is left out.
        seed: An int gives row ``i`` the seed ``seed + i``; a list gives each row its own.
        workers: 0 steps the rows in this process, and ``None`` uses every core. ``"auto"`` times
            one spare env and takes whichever is faster, unless a worker gives other results.
        render_mode: ``"rgb_array"`` puts the current frame in each info, under ``"rgb"``.
        copy, timeout, restarts, start_method: As for ``PoolEnv``. With ``restarts``, ``"auto"``
            always uses one; with a ``timeout`` of your own, it does so or says why not.
        cluster: The address of a Ray cluster, ``"auto"`` or ``"local"``. The rows then go to a
            ``RayEnv`` with a host on each node, and ``workers`` counts the workers of each.
        accelerate: ``True`` gives a twin of the Gymnasium env: many times faster, with the same
            results to the bit. It runs in this process unless ``workers`` is a number, and takes
            ``threads``. An env with no twin is refused; or with ``"auto"``, made as usual.
        wrappers: Gymnasium wrappers to put on each row, innermost first. Each is a function of an
            env, or text such as ``"FrameStackObservation(4)"``.
        env_kwargs: Passed to the env; a ``per_row`` gives each row its own. An Atari game also
            takes ``atari=True``, or a dict of options, for the standard preprocessing. An env
            whose constructor names ``accelerate`` or ``wrappers`` gets that argument itself.

    >>> with make("CartPole-v1", num=64, seed=0) as env:
    ...     env.observe()[1].shape
    (64, 4)
    """
    ids = _ids_of(id)
    id = ids[0]
    num = len(ids) if row_count(num) == 1 else row_count(num)
    given: dict[str, Any] = {"accelerate": accelerate, "wrappers": wrappers}
    ours = {}
    for key, value in given.items():
        if value is _NOT_GIVEN:
            continue
        if all(_has_argument(each, key) for each in ids):
            env_kwargs[key] = value
        else:
            ours[key] = value
    accelerate = ours.get("accelerate", False)
    wrappers = _wrappers_of(ours.get("wrappers"), ids, num)
    if workers not in ("auto", None):
        if isinstance(workers, str):
            raise UsageError(f"workers must be 'auto', None or a number; got {workers!r}")
        workers = whole_number("workers", workers, 0)
    check_limits(timeout, restarts, workers if cluster is None else None)
    if cluster is not None and start_method is not None:
        raise UsageError("start_method is for a local pool; drop it, or drop cluster")
    if not (isinstance(accelerate, bool) or accelerate == "auto"):
        raise UsageError(f"accelerate must be True, False or 'auto'; got {accelerate!r}")
    are_gymnasium = all(map(is_gymnasium, ids))
    if accelerate is True and not are_gymnasium:
        other = next(each for each in ids if not is_gymnasium(each)).partition("?")[0]
        raise NoTwinError(f"only a Gymnasium env can be accelerated, and {other} is none")
    if accelerate is True and wrappers:
        raise NoTwinError("a twin cannot take Gymnasium's wrappers; put batchenv's around it")
    if is_computer(id):
        if workers not in ("auto", 0, None) or restarts or cluster is not None or len(ids) > 1:
            raise UsageError(
                "a computer's rows run side by side already; it takes one id, and no workers"
            )
        return _make_computer(id, num=num, seed=seed, render_mode=render_mode, **env_kwargs)
    if is_remote(id):
        if workers not in ("auto", 0) or restarts or cluster is not None:
            raise UsageError(
                "remotes need no workers or cluster; for restarts, pass replace_on_crash=True"
            )
        limit = {} if timeout == DEFAULT_TIMEOUT else {"timeout": timeout}
        return _make_remote(
            id, num, seed=seed, render_mode=render_mode, copy=copy, **limit, **env_kwargs
        )
    seeds = row_seeds(seed, num)
    if None in seeds:  # drawn here and not by the envs, so that a recording can keep them
        seeds = [
            new if s is None else s for s, new in zip(seeds, spawn_seeds(None, num), strict=True)
        ]
    expect_rows(env_kwargs, num)
    agents = agents_of(id)
    if num % agents:
        raise UsageError(f"a game of {id} has {agents} rows, so num must be a multiple of that")
    if num % (len(ids) * agents) or any(agents_of(each) != agents for each in ids):
        raise UsageError(
            f"{len(ids)} ids cannot have equal shares of {num} rows. Each must have the same "
            "number "
            f"of agents, and num must be a multiple of {len(ids) * agents}"
        )
    row_ids = [each for each in ids for _ in range(num // len(ids))] if len(ids) > 1 else []

    def usual_factory() -> Factory:
        if are_gymnasium:
            return _gym_factory(row_ids or [id], env_kwargs, render_mode, seeds, copy, wrappers)
        return _of_tasks(
            [_factory(each, env_kwargs, render_mode, seeds, copy) for each in ids], num
        )

    def pool(make_rows: Factory, count: int | None) -> Env:
        return PoolEnv(make_rows, num, count, copy, timeout, restarts, start_method, agents=agents)

    def put(make_rows: Factory, *, has_threads: bool) -> Env:
        if cluster is not None:
            each = None if workers == "auto" else workers
            options: dict[str, Any] = {"copy": copy, "timeout": timeout, "restarts": restarts}
            return RayEnv(make_rows, num, None, each, address=cluster, agents=agents, **options)
        if workers != "auto":
            return make_rows(range(num)) if workers == 0 else pool(make_rows, workers)
        if restarts:
            return pool(make_rows, None)
        has_timeout = timeout not in (DEFAULT_TIMEOUT, None)
        if has_threads or render_mode == "human" or os.name != "posix":
            if has_timeout:
                _log.warning("%s steps in this process, so its timeout needs workers=1 or more", id)
            return make_rows(range(num))
        return place(make_rows, functools.partial(make_rows, range(1)), num, pool, has_timeout)

    env = None
    # Atari needs no twin, since its preprocessing is compiled in any case.
    if accelerate and are_gymnasium and not wrappers and not env_kwargs.get("atari"):
        arguments = {**env_kwargs, **({"render_mode": render_mode} if render_mode else {})}
        try:
            twins = [twin_factory(_spec(each), arguments, seeds, copy) for each in ids]
            env = put(_of_tasks(twins, num), has_threads=True)
        except (NoTwinError, MissingExtraError) as error:
            if accelerate is True:
                raise
            _log.info("%s runs as usual: %s", id, error)
    is_accelerated = env is not None
    if accelerate and are_gymnasium:
        env_kwargs.pop("threads", None)  # which changes no result, and which the real env lacks
    if env is None:
        env = put(usual_factory(), has_threads=id.startswith((NATIVE, ENVPOOL)))
    name = ", ".join(dict.fromkeys(ids))
    origin = Origin(
        name, snapshot(env_kwargs), seeds, agents, is_accelerated, 0, row_ids, wrappers, render_mode
    )
    env._stack_traits = env._stack_traits.replace(origin=origin)
    for part in env._parts if isinstance(env, PoolEnv) else ():
        start, stop = part.rows.start, part.rows.stop
        own = origin._replace(seeds=seeds[start:stop], start=start)
        part._stack_traits = part._stack_traits.replace(origin=own)
    return env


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


def _has_argument(id: str, name: str) -> bool:
    """Whether the env's constructor or its registration names the argument."""
    if id.startswith(NATIVE):
        return takes(_native_class(id), name)
    if not is_gymnasium(id):
        return False
    spec = _spec(id)
    with contextlib.suppress(Exception):  # making the env will say what is wrong with it
        return name in spec.kwargs or takes(find_func(spec.entry_point), name)
    return False


def our_options(id: str, options: dict[str, Any]) -> dict[str, Any]:
    """Those of ``make``'s options that the env would not take for arguments of its own."""
    ours = {}
    for name, value in options.items():
        if not _has_argument(id, name):
            ours[name] = value
        elif value:
            raise UsageError(
                f"{id} has an argument of its own called {name}, so batchenv's cannot be used "
                "with it; leave that option out"
            )
    return ours


def _wrappers_of(wrappers: Any, ids: list[str], num: int) -> Any:
    if wrappers is None or (isinstance(wrappers, list | tuple) and not wrappers):
        return ()
    if not all(map(is_gymnasium, ids)):
        raise UsageError("wrappers are for Gymnasium's envs; put batchenv's around this batch")
    if isinstance(wrappers, PerRow):
        return PerRow([read_wrappers(each) for each in wrappers.for_rows("wrappers", num)])
    return read_wrappers(wrappers)


def is_remote(id: object) -> bool:
    """Whether it is meant for an address, be it a mistaken one."""
    return isinstance(id, str) and re.search(r":/|\?|:\d+(\+\d+)?(,|$)", id) is not None


def is_computer(id: str) -> bool:
    """With a version, an id of MiniWoB++ is that of its own Gymnasium env."""
    is_ours = id.startswith(MINIWOB) and re.search(r"-v\d+$", id) is None
    return is_ours or (id.startswith(COMPUTER) and ":" in id)


def _make_computer(id: str, **options: Any) -> Env:
    try:
        if id.startswith(MINIWOB):
            return miniwob.make_miniwob(id.removeprefix(MINIWOB), **options)  # type: ignore[no-any-return]
        del options["render_mode"]  # its observation is its picture
        env = find_func(id.removeprefix(COMPUTER))(**options)
    except (TypeError, ModuleNotFoundError) as error:
        raise UsageError(f"cannot make {id}: {error}") from error
    expect_env(env, f"the result of {id}")
    return env  # type: ignore[no-any-return]


def _make_remote(id: str, num: int, **options: Any) -> Env:
    count = len(parse_remotes(id)[0])
    if num not in (1, count):
        raise UsageError(f"num is {num}, but the address names {count}; each remote is one row")
    build = find_func("batchenv.remote.env:VNCEnv")
    try:
        inspect.signature(build).bind(id, **options)
    except TypeError as error:
        raise UsageError(f"cannot make {without_password(id)}: {error}") from None
    return build(id, **options)  # type: ignore[no-any-return]


def _factory(
    id: str, kwargs: dict[str, Any], render_mode: str | None, seeds: list[int | None], copy: bool
) -> Factory:
    if is_gymnasium(id):
        return _gym_factory([id], kwargs, render_mode, seeds, copy, ())
    if render_mode is not None:
        kwargs = {**kwargs, "render_mode": render_mode}
    build: Callable[..., Env]
    if id.startswith(NATIVE):
        build, kwargs = _native_class(id), {**kwargs, "copy": copy}
    elif id.startswith(ENVPOOL):
        build = functools.partial(from_envpool.make_envpool, id.removeprefix(ENVPOOL))
        kwargs = {**kwargs, "copy": copy}
    elif id.removeprefix(PROCGEN) in procgen.GAMES:
        build = functools.partial(procgen.make_procgen, id.removeprefix(PROCGEN))
    else:
        raise _unknown(id)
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


def _gym_factory(
    ids: list[str],
    kwargs: dict[str, Any],
    render_mode: str | None,
    seeds: list[int | None],
    copy: bool,
    wrappers: Any,
) -> Factory:
    """``ids`` has one for all rows, or one for each."""
    makers = {id: gym_maker(id) for id in dict.fromkeys(ids)}
    if render_mode is not None:
        kwargs = {**kwargs, "render_mode": render_mode}
    if wrappers:
        makers = {id: functools.partial(make_wrapped, maker) for id, maker in makers.items()}
        kwargs = {**kwargs, "wrappers": wrappers}
    env_fn = [makers[id] for id in ids] if len(ids) > 1 else makers[ids[0]]
    return GymFactory(env_fn, kwargs, render_mode, seeds, copy, tells_first_seed=True)


def _of_tasks(factories: list[Factory], num: int) -> Factory:
    """Each of the factories makes an equal run of the rows."""
    size = num // len(factories)

    def make_rows(rows: range) -> Env:
        tasks = range(rows.start // size, (rows.stop - 1) // size + 1)
        runs = [range(max(rows.start, i * size), min(rows.stop, (i + 1) * size)) for i in tasks]
        return join(functools.partial(factories[run.start // size], run) for run in runs)

    return make_rows if len(factories) > 1 else factories[0]


def agents_of(id: str) -> int:
    """How many rows one game has."""
    count = getattr(_native_class(id), "agents", 1) if id.startswith(NATIVE) else 1
    return count if isinstance(count, int) and count > 0 else 1


def render_mode_of(id: str) -> str | None:
    """The best way in which the env can be shown: as pixels, as text, or not at all."""
    if is_gymnasium(id):
        return gym_ids.best_render_mode(gym_ids.find_spec(id))
    if is_computer(id):
        return None
    has_frames = is_remote(id) or id.startswith((PROCGEN, ENVPOOL)) or can_render(_native_class(id))
    return "rgb_array" if has_frames else None


def is_gymnasium(id: str) -> bool:
    return not id.startswith((NATIVE, PROCGEN, ENVPOOL)) and not (is_remote(id) or is_computer(id))


def _native_class(id: str) -> Callable[..., Env]:
    name = id.removeprefix(NATIVE)
    if name in games.CLASSES:
        return find_func(f"batchenv.envs.games.{games.CLASSES[name]}")
    if ":" not in name:
        raise _unknown(id)
    try:
        found = find_func(name)
    except ModuleNotFoundError as error:
        raise UsageError(f"cannot import the module that {id!r} names: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Env)):
        raise UsageError(f"{name} must be a subclass of batchenv.native.NativeEnv")
    return found


def known_ids() -> list[str]:
    """The ids of our own envs, and of those whose packages are installed."""
    ids = [NATIVE + name for name in games.CLASSES]
    ids += [PROCGEN + name for name in procgen.GAMES if procgen.is_installed()]
    ids += [MINIWOB + name for name in miniwob.tasks()]
    with contextlib.suppress(MissingExtraError):
        ids += gym_ids.registered_ids()
    return list(dict.fromkeys(ids))


def gym_maker(id: str) -> Callable[..., Any]:
    """A function that makes one Gymnasium env of ``id``, in any process."""
    return functools.partial(gym_ids.make_gym_env, portable(_spec(id)))


def _spec(id: str) -> Any:
    spec = gym_ids.find_spec(id)
    if spec is None:
        raise _unknown(id)
    return spec


def can_accelerate(id: str) -> bool:
    """Whether it has a twin, at least for its usual arguments."""
    return is_gymnasium(id) and has_twin(_spec(id))


def _unknown(id: str) -> UsageError:
    known = [*known_ids(), *(PROCGEN + name for name in procgen.GAMES)]
    known = sorted(dict.fromkeys(known), key=lambda name: is_gymnasium(name) != is_gymnasium(id))
    return UsageError(f"no env has the id {id!r}.{_suggest(id, known)}")


def _suggest(id: str, known: list[str]) -> str:
    def stem(name: str) -> str:
        return name.rpartition("/")[2].rpartition(":")[2].partition("-v")[0].lower()

    near = difflib.get_close_matches(stem(id), sorted({stem(name) for name in known}), 3, 0.7)
    matches = [name for match in near for name in known if stem(name) == match]
    if ":" in id and "-v" not in id and is_gymnasium(id):
        matches.insert(0, NATIVE + id)
    if matches:
        return f" Did you mean {', '.join(matches[:5])}?"
    return (
        " See `batchenv list`. If a package registers it, import that first, or write "
        "'package:Id-v0'"
    )


def workers_of(env: Env) -> int:
    """How many worker processes ``make`` gave ``env``; or, on a cluster, how many hosts."""
    source = unwrap(env)
    return len(source._parts) if isinstance(source, PoolEnv) else 0
