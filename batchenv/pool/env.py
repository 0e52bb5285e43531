"""The ``Env`` classes for a pool of workers, and for each worker's part of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.checkpoints.layers import SavedElsewhere
from batchenv.checkpoints.tree import Saved
from batchenv.core.batch import Batch
from batchenv.core.env import Env, Observed, SourceCall
from batchenv.core.reset import RESTART
from batchenv.core.saved import Restore
from batchenv.errors import UsageError, row_count
from batchenv.pool.group import WorkerGroup, check_limits, load_request
from batchenv.pool.handle import WorkerHandle
from batchenv.pool.local import LocalLauncher
from batchenv.pool.rows import WorkerRows
from batchenv.pool.surroundings import Surroundings
from batchenv.system.import_paths import find_func
from batchenv.system.locks import Locks, holding, one_thread_at_a_time

DEFAULT_TIMEOUT = 120.0


class WorkerBatch(Batch, SavedElsewhere, changes=()):
    """A batch over ``WorkerRows``. It adds locks, so that threads can share a pool's workers."""

    def __init__(
        self, group: WorkerGroup, handles: list[WorkerHandle], copy: bool, steps_apart: bool
    ) -> None:
        self._group = group
        self._workers = WorkerRows(group, handles, steps_apart)
        super().__init__(self._workers, copy)
        self._locks = self._workers._locks

    @one_thread_at_a_time
    def act(self, ac: Any) -> None:
        actions = self._check(ac)
        options = self._stack_progress.options
        # A worker normally resets waiting rows as it steps. With restarts they are reset first,
        # because their observations are needed if the worker has to be replaced.
        if self._group.restarts and options.autoreset:
            self._reset_every_waiting_row()
        self._workers.step(actions, options)

    @one_thread_at_a_time
    def observe(self) -> Observed:
        workers = self._workers
        workers.group.settle(workers.handles)  # `wait` is inlined to save a function call
        return Batch.observe(self)

    @one_thread_at_a_time
    def _observe(self) -> Observed:
        self._workers.wait()
        return Batch._observe(self)

    _ending = one_thread_at_a_time(Batch._ending)
    _get_info = one_thread_at_a_time(Batch._get_info)
    _truncated = one_thread_at_a_time(Batch._truncated)
    _reset_waiting = one_thread_at_a_time(Batch._reset_waiting)

    def _reset_every_waiting_row(self, but: np.ndarray | None = None) -> None:
        if self._workers.has_pending_rows:
            with holding(self._locks):
                super()._reset_every_waiting_row(but)

    def restart(
        self, seeds: Sequence[int | None], mask: Sequence[bool], options: Sequence[Any] = ()
    ) -> list[None]:
        has_options = any(item is not None for item in options or ())
        given = {"options": options} if has_options else {}
        return self.callmethod(RESTART, seeds, mask, **given)

    @one_thread_at_a_time
    def _callmethod(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Forward the call to the workers, even a reset, since their wrappers must see it."""
        return self._workers.call(method, args, kwargs)

    @one_thread_at_a_time
    def _call_source(self, call: SourceCall) -> list[Any]:
        return self._workers.call_source(call)

    @one_thread_at_a_time
    def _apply(self, function: Callable[[Env], Any]) -> list[Any]:
        """Return ``function(env)`` for the env of each worker, including its wrappers."""
        return self._workers.apply(function)

    @one_thread_at_a_time
    def _save(self) -> Saved:
        return self._workers.save_in_workers()

    @one_thread_at_a_time
    def _plan_restore(self, saved: Saved, trusted: bool) -> Restore:
        return self._workers.plan_restore_in_workers(saved, trusted)


class _Part(WorkerBatch):
    """One worker's rows."""

    def __init__(self, group: WorkerGroup, handle: WorkerHandle, copy: bool) -> None:
        super().__init__(group, [handle], copy, steps_apart=True)
        self.rows = handle.rows

    def _release(self) -> None:
        self._group.close_one(self._workers.handles[0])


class PoolEnv(WorkerBatch):
    """``num`` rows shared among worker processes.

    Args:
        make: Builds the ``Env`` for a ``range`` of rows, inside a worker. If it seeds each row by
            its index, the results do not depend on the number of workers.
        workers: The maximum number of processes. The default is one for each usable core.
            ``workers=num`` gives every row its own process.
        copy: ``False`` makes ``observe`` return the shared arrays, which the next step overwrites.
        timeout: The time limit in seconds for one call in a worker, or ``None`` for no limit.
        restarts: How many times each worker may be replaced after it raises, dies or times out.
        start_method: ``"spawn"``, the default, starts fresh interpreters. ``"fork"`` is quicker,
            but is unsafe in a process that has threads or a GPU context.
        agents: How many neighbouring rows play one game, and so must share a worker.

    ``parts`` has a separate ``Env`` for each worker. ``part.rows`` is its range of rows.

    >>> from batchenv.testing import CountingEnv
    >>> with PoolEnv(lambda rows: CountingEnv(num=len(rows)), num=5, workers=2) as pool:
    ...     pool.act([0] * 5)
    ...     pool.observe()[1], [part.num for part in pool.parts]
    (array([1, 1, 1, 1, 1]), [2, 3])
    """

    def __init__(
        self,
        make: Callable[[range], Env],
        num: int,
        workers: int | None = None,
        copy: bool = True,
        timeout: float | None = DEFAULT_TIMEOUT,
        restarts: int = 0,
        start_method: str | None = None,
        *,
        agents: int = 1,
    ) -> None:
        if num is None:
            raise UsageError("num must be the number of rows; got None")
        group = _local_group(make, num, workers, timeout, restarts, start_method, agents)
        self._open(group, copy)

    def _open(self, group: WorkerGroup, copy: bool) -> None:
        super().__init__(group, group.handles, copy, steps_apart=False)
        self._parts = [_Part(group, handle, copy) for handle in group.handles]

    @functools.cached_property
    @one_thread_at_a_time
    def parts(self) -> list[_Part]:
        self._locks = self._workers._locks = Locks(handle.lock for handle in self._workers.handles)
        return self._parts

    def _release(self) -> None:
        self._group.close("close() was called")


class SubprocEnv(PoolEnv):
    """The env that ``env_fn(**env_kwargs)`` builds, run in a process of its own.

    ``daemon`` is accepted for compatibility with gym3, and ignored. The worker always exits with
    its caller, and may always start processes of its own. The other options are as for ``PoolEnv``.
    """

    def __init__(
        self,
        env_fn: Callable[..., Env] | str,
        env_kwargs: dict[str, Any] | None = None,
        daemon: bool = True,
        *,
        copy: bool = True,
        timeout: float | None = DEFAULT_TIMEOUT,
        restarts: int = 0,
        start_method: str | None = None,
    ) -> None:
        build = functools.partial(find_func(env_fn), **(env_kwargs or {}))
        self._open(
            _local_group(lambda rows: build(), None, 1, timeout, restarts, start_method), copy
        )
        self._workers.splits_arguments = False  # as in gym3


def _local_group(
    make: Callable[[range], Env],
    num: int | None,
    workers: int | None,
    timeout: float | None,
    restarts: int,
    start_method: str | None,
    agents: int = 1,
) -> WorkerGroup:
    if start_method not in (None, "spawn", "fork"):
        raise UsageError(f"start_method must be 'spawn' or 'fork'; got {start_method!r}")
    check_limits(timeout, restarts)
    num = None if num is None else row_count(num)
    fork = make if start_method == "fork" else None
    surroundings = Surroundings.capture()
    load = load_request(make, surroundings, is_forked=fork is not None)
    launcher = LocalLauncher(num or 1, workers, timeout, surroundings, fork, agents)
    return WorkerGroup(launcher, load, num, restarts)
