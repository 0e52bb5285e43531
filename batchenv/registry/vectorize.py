"""Builds many Gymnasium envs or PettingZoo games, in this process or in a pool."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from batchenv.core.batch import Batch
from batchenv.core.concat import join
from batchenv.core.env import Env
from batchenv.core.per_row import expect_rows, of_row
from batchenv.core.seeds import Seed, row_seeds
from batchenv.errors import (
    BatchEnvError,
    EnvError,
    MissingExtraError,
    UsageError,
    row_count,
    whole_number,
)
from batchenv.interop import atari_shortcuts
from batchenv.interop.gym_api import GymRow, failure_to_make, takes
from batchenv.interop.gym_rows import GymRows, close_all
from batchenv.interop.pettingzoo_ids import batch_of_game
from batchenv.pool.env import DEFAULT_TIMEOUT, PoolEnv
from batchenv.pool.group import check_limits
from batchenv.system.extras import require
from batchenv.system.import_paths import find_func
from batchenv.twins.lifting import lift
from batchenv.twins.real_envs import NoTwinError
from batchenv.twins.registered import TwinsForWorkers


@dataclass(frozen=True)
class GymFactory:
    """Builds any run of the rows of a batch."""

    env_fn: Callable[..., Any] | list[Callable[..., Any]]  # one for all rows, or one for each
    env_kwargs: dict[str, Any]
    render_mode: str | None
    seeds: list[int | None]
    copy: bool = True
    tells_first_seed: bool = False  # whether `env_fn` takes each row's seed as `first_seed`
    # As for `make`, but `None` leaves the real envs as they are.
    accelerate: bool | str | None = None

    twins: TwinsForWorkers = field(default_factory=TwinsForWorkers)

    def _make(self, row: int) -> Any:
        env_fn = self.env_fn[row] if isinstance(self.env_fn, list) else self.env_fn
        own = {"first_seed": self.seeds[row]} if self.tells_first_seed else {}
        return env_fn(**of_row(self.env_kwargs, row), **own)

    def __call__(self, rows: range) -> Env:
        return self.batch_of(self.make_envs(rows), rows)

    def make_envs(self, rows: range) -> list[Any]:
        envs: list[Any] = []
        with _closing_on_failure(envs):
            for index, row in enumerate(rows):
                try:
                    envs.append(self._make(row))
                except Exception as error:
                    raise _why_not_made(error, index) from error
                if any(env is envs[-1] for env in envs[:1] + envs[-2:-1] if index):
                    raise UsageError(
                        "env_fn returned the same env twice; it must make a new one", [index]
                    )
        return envs

    def batch_of(
        self, envs: list[Any], rows: range, without_twin: Callable[[], None] = lambda: None
    ) -> Env:
        """Return the batch of new ``envs``, to which that list must be the only reference.

        If the real envs are to run, ``without_twin`` is called before anything else refers to them.
        """
        seeds = self.seeds[rows.start : rows.stop]
        why_no_twin = "accelerate is False" if self.accelerate is False else None

        def make_again(row: int) -> Any:
            return self._make(rows[row])

        with _closing_on_failure(envs):
            for index in range(len(envs)):
                GymRow(envs[index], self.render_mode)  # which checks it, and gives it that mode
            if self.accelerate:
                try:
                    return Batch(lift(envs, seeds, make_again), self.copy)
                except (NoTwinError, MissingExtraError) as error:
                    why_no_twin = error.message
            without_twin()
            backend = GymRows(envs, self.render_mode, seeds, make_again)
            backend.why_no_twin = why_no_twin
            if self.accelerate:
                backend.shortcuts = [atari_shortcuts.install(row.layers()) for row in backend.rows]
            if self.accelerate is True and not all(backend.shortcuts):
                raise NoTwinError(
                    f"the envs cannot be accelerated, since {why_no_twin}. With "
                    "accelerate='auto', they run as usual"
                )
            return Batch(backend, self.copy)


@contextlib.contextmanager
def _closing_on_failure(envs: list[Any]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with contextlib.suppress(BatchEnvError):
            close_all(envs)
        raise


def check_accelerate(accelerate: Any) -> None:
    if not (accelerate is None or isinstance(accelerate, bool) or accelerate == "auto"):
        raise UsageError(f"accelerate must be True, False or 'auto'; got {accelerate!r}")


def _why_not_made(error: Exception, index: int) -> BatchEnvError:
    failure = failure_to_make(error, index)
    if index and isinstance(failure, EnvError):
        failure.message += (
            ". Another env was made in this process without an error. If the env allows only one "
            "instance in a process, as stable-retro does, give each row its own process with "
            "workers=num"
        )
    return failure


def vectorize_gym(
    num: int | Sequence[Callable[..., Any]],
    env_fn: Callable[..., Any] | str | Sequence[Callable[..., Any] | str] | None = None,
    env_kwargs: dict[str, Any] | None = None,
    use_subproc: bool = True,
    render_mode: str | None = None,
    seed: Seed = None,
    workers: int | None = None,
    copy: bool = True,
    timeout: float | None = DEFAULT_TIMEOUT,
    restarts: int = 0,
    *,
    start_method: str | None = None,
    accelerate: bool | Literal["auto"] | None = None,
) -> Env:
    """Return a batch of ``num`` envs, each made by ``env_fn(**env_kwargs)``.

    ``env_fn`` defaults to ``gymnasium.make``. To give each row its own function, pass a list of
    functions, either as ``env_fn`` or in place of both ``num`` and ``env_fn``. An int ``seed``
    gives row ``i`` the seed ``seed + i``. ``use_subproc=False`` or ``workers=0`` steps the envs in
    this process. ``accelerate`` is as for ``make``, and the other options are as for ``PoolEnv``.

    >>> with vectorize_gym(4, env_kwargs={"id": "Pendulum-v1"}, seed=0, workers=2) as env:
    ...     env.observe()[1].shape
    (4, 3)
    """
    if isinstance(num, list | tuple) and env_fn is None:
        env_fn = list(num)
        num = len(env_fn)
    num = row_count(num)
    check_limits(timeout, restarts, workers if use_subproc else 0)
    if env_fn is None:
        if not env_kwargs:
            raise UsageError("vectorize_gym needs env_fn, or env_kwargs={'id': ...}")
        env_fn = require("gymnasium", "vectorize_gym without an env_fn").make
    kwargs = dict(env_kwargs or {})

    def prepared(fn: Any) -> Callable[..., Any]:
        found = find_func(fn)
        is_told = render_mode is not None and _takes_render_mode(found)
        return functools.partial(found, render_mode=render_mode) if is_told else found

    function = list(map(prepared, env_fn)) if isinstance(env_fn, list | tuple) else prepared(env_fn)
    if isinstance(function, list) and len(function) != num:
        raise UsageError(f"env_fn needs a function for each of {num} rows; got {len(function)}")
    expect_rows(kwargs, num)
    check_accelerate(accelerate)
    if accelerate is None and workers is None:
        accelerate = "auto"
    seeds = row_seeds(seed, num)
    factory = GymFactory(function, kwargs, render_mode, seeds, copy, accelerate=accelerate)
    if not use_subproc or (workers is not None and whole_number("workers", workers, 0) == 0):
        return factory(range(num))
    return PoolEnv(factory, num, workers, copy, timeout, restarts, start_method)


def vectorize_pettingzoo(
    fn: Callable[[], Any] | str,
    games: int,
    workers: int | None = None,
    seed: Seed = None,
    *,
    copy: bool = True,
    timeout: float | None = DEFAULT_TIMEOUT,
    restarts: int = 0,
    start_method: str | None = None,
) -> Env:
    """Return a batch of ``games`` PettingZoo games, each made by ``fn()``.

    Each game has a row for every agent, as in ``FromPettingZooEnv``. A game stays in one worker,
    and uses the seed of its first row. In a turn-based game, a step is one move: ``agent_mask`` is
    true for the agent whose turn it is, and the other agents' actions are ignored. The other
    options are as for ``vectorize_gym``.
    """
    function, games = find_func(fn), whole_number("games", games, 1)
    check_limits(timeout, restarts, workers)
    with _make_game(function, None, copy) as spare:
        agents = spare.num
    num = row_count(games * agents)
    make = functools.partial(_make_games, function, row_seeds(seed, num), agents, copy)
    if workers == 0:
        return make(range(num))
    return PoolEnv(make, num, workers, copy, timeout, restarts, start_method, agents=agents)


def _make_game(function: Callable[[], Any], seed: int | None, copy: bool) -> Env:
    return batch_of_game(function(), seed, copy)


def _make_games(function: Any, seeds: list[Any], agents: int, copy: bool, rows: range) -> Env:
    return join(functools.partial(_make_game, function, seeds[row], copy) for row in rows[::agents])


def in_workers(factory: GymFactory, num: int, workers: int | None, pool: dict[str, Any]) -> Env:
    """Return a ``PoolEnv``, with options that a user has given to an adapter."""
    options = list(inspect.signature(PoolEnv).parameters)[3:]
    for name in pool.keys() - options:
        raise UsageError(f"there is no option {name!r}; those of the pool are {options}")
    return factory(range(num)) if workers == 0 else PoolEnv(factory, num, workers, **pool)


def _takes_render_mode(function: Callable[..., Any]) -> bool:
    is_make = getattr(function, "__module__", None) == "gymnasium.envs.registration"
    return is_make or takes(function, "render_mode")
