"""Makes a twin, after checking that it gives the real env's results."""

from __future__ import annotations

import contextlib
import copy
import functools
import numbers
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.core.batch import Batch
from batchenv.core.env import Env
from batchenv.core.per_row import of_row, of_rows
from batchenv.errors import BatchEnvError
from batchenv.interop.gym_ids import make_gym_env
from batchenv.pool.registrations import portable
from batchenv.system.sandbox import CAN_FORK, SandboxError, run_in_sandbox
from batchenv.system.trial import keeping_global_generators
from batchenv.twins import registered, self_check, table
from batchenv.twins.base import Twin
from batchenv.twins.real_envs import NoTwinError, RealEnvs
from batchenv.twins.shared_state import SharedState

MakeEnv = Callable[..., Any]


def twin_factory(
    spec: Any, kwargs: Mapping[str, Any], seeds: list[Any], copy: bool
) -> Callable[[range], Env]:
    """Return a function that builds any range of a batch's rows as a twin, in any process."""
    try:
        table.expect_twin(spec)
    except NoTwinError as error:
        raise NoTwinError(
            f"{error.message}, so it cannot be accelerated; `batchenv list --accelerated` lists "
            "the ids that have one. With accelerate='auto', an env without a twin runs as usual"
        ) from None
    if kwargs.get("render_mode") == "human":
        raise NoTwinError(
            "a twin has no window of its own; use render_mode='rgb_array' and a ViewerWrapper"
        )
    if str(kwargs.get("render_mode")).endswith("_list"):
        raise NoTwinError("a twin renders only the current frame; use render_mode='rgb_array'")
    twins = registered.TwinsForWorkers()
    return functools.partial(_make_rows, portable(spec), dict(kwargs), seeds, copy, twins)


def _make_rows(
    spec: Any, kwargs: dict[str, Any], seeds: list[int], copy: bool, twins: Any, rows: range
) -> Env:
    """Build the twin of ``rows``. ``twins`` is unused: unpickling it registered the twins."""
    twin = twin_of_spec(spec, of_rows(kwargs, rows), seeds[rows.start : rows.stop], copy)
    return Batch(twin, copy)


def twin_of_spec(
    spec: Any, arguments: Mapping[str, Any], seeds: Sequence[int | None], copy: bool
) -> Twin:
    """Return a twin with a row for each seed, of the envs that ``gymnasium.make`` would give."""
    whole = table.whole_twin_of(spec)
    creator = table.creator_of(spec)
    users_code = creator if whole is None and table.is_users(creator) else None
    make_env = functools.partial(make_gym_env, spec)
    return _checked_twin(make_env, arguments, seeds, copy, whole, users_code)


def twin_of_copies(env: Any, seeds: Sequence[int | None], copy: bool) -> Twin:
    """Return a twin of envs like ``env``, which the user has made without ``gymnasium.make``."""
    make_env = functools.partial(copy_of, copy_of(env))
    kind = type(env.unwrapped)
    return _checked_twin(make_env, {}, seeds, copy, None, kind if table.is_users(kind) else None)


def copy_of(env: Any) -> Any:
    """Return a deep copy, bypassing ``EzPickle``.

    ``EzPickle`` would call the env's constructor with the arguments of its base class.
    """
    core = env.unwrapped
    new = object.__new__(type(core))
    memo = {id(core): new}
    try:
        vars(new).update(copy.deepcopy(vars(core), memo))
        return copy.deepcopy(env, memo)
    except Exception as error:
        raise NoTwinError(
            f"{type(core).__name__} cannot be copied for the self-check ({error}). Register it "
            "with Gymnasium, and make it by gymnasium.make"
        ) from error


def _checked_twin(
    make_env: MakeEnv,
    arguments: Mapping[str, Any],
    seeds: Sequence[int | None],
    copy: bool,
    whole: table.TwinKind | None,
    users_code: Any,
) -> Twin:
    """Run the self-check, and return the twin.

    ``users_code`` is the class or function that makes the env, or ``None`` if that is a library's.
    """
    kwargs = dict(arguments)
    threads = kwargs.pop("threads", None)
    own = {key: kwargs.pop(key) for key in whole.own_arguments if key in kwargs} if whole else {}
    with keeping_global_generators():
        if users_code is not None:
            _check_out_of_sight(make_env, users_code, kwargs, len(seeds))
        real = RealEnvs(make_env, kwargs)
        try:
            make_twin = table.prepare(real, whole)
            if users_code is None:
                _check_rows(make_twin, real, kwargs, len(seeds), self_check.expect_same_as_before)
            return make_twin(real, seeds, threads=threads, copy=copy, **own)
        except BaseException:
            real.close()
            raise


def _check_out_of_sight(make_env: MakeEnv, creator: Any, kwargs: dict[str, Any], num: int) -> None:
    """Check a user's env in a fork, since its resets may change the program's own state.

    The result is not cached, because the user's code could depend on anything.
    """

    def check(report_progress: Callable[[], None]) -> tuple[str | None, bool]:
        is_registered, refusal = False, None
        shared = SharedState([creator, *kwargs.values()])
        try:
            with contextlib.closing(RealEnvs(make_env, kwargs)) as real:
                is_registered = registered.has_a_users_twin(type(real.core))
                make_twin = table.prepare(real, None)
                compare = functools.partial(self_check.expect_same, on_step=report_progress)
                _check_rows(make_twin, real, kwargs, num, compare)
        except BatchEnvError as error:
            refusal = error.message
        if (name := shared.first_change()) is not None:
            refusal = (
                f"the env changes {name}, which it shares with the rest of the program, and a "
                "twin needs a spare env, which would change that too"
            )
        return refusal, is_registered

    try:
        refusal, is_registered = run_in_sandbox(check) if CAN_FORK else check(lambda: None)
    except SandboxError as error:
        raise NoTwinError(f"its self-check could not be run: {error}") from None
    if refusal is not None:
        if is_registered:
            warnings.warn(f"a registered twin is not used. {refusal}", stacklevel=1)
        raise NoTwinError(refusal)


def _check_rows(
    make_twin: Any, real: RealEnvs, kwargs: dict[str, Any], num: int, compare: Any
) -> None:
    for row in _rows_to_check(kwargs, real.varies, num):
        with contextlib.closing(real.with_arguments(of_row(kwargs, row))) as alike:
            compare(alike, make_twin)


def _rows_to_check(kwargs: dict[str, Any], varies: list[str], num: int) -> list[int]:
    """Return one row for each combination of types and signs among the arguments.

    Those are the differences for which a real env may behave differently.
    """

    def sort_of(value: Any) -> tuple[Any, ...]:
        return type(value), np.sign(float(value)) if isinstance(value, numbers.Real) else None

    rows: dict[tuple[Any, ...], int] = {}
    for row in range(num if varies else 1):
        rows.setdefault(tuple(sort_of(kwargs[name].values[row]) for name in varies), row)
    return list(rows.values())
