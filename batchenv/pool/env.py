"""The pool and its parts as ``Env``s."""

from __future__ import annotations

import functools
import pickle
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchenv.core.concat import per_row_results, resets_a_row, resets_every_row
from batchenv.core.env import CHANGES_STATE, Ending, Env, Idling, idling_of, slice_arguments
from batchenv.core.info import FrameLease, LazyInfo
from batchenv.core.source import BufferedEnv
from batchenv.errors import UsageError, whole_number
from batchenv.pool.channel import BROKEN, ENDING, HOLD, MESSAGE, NO_INFOS, NO_LAST_OB, SPIN, STEP
from batchenv.pool.group import WorkerGroup, check_limits, load_request
from batchenv.pool.handle import OUT_OF_STEP, WorkerHandle, request
from batchenv.pool.local import LocalLauncher
from batchenv.pool.memory import objects_in
from batchenv.system.import_paths import find_func

DEFAULT_TIMEOUT = 120.0

_GET_INFO = request("get_info")


class _WorkerRows(BufferedEnv):
    """The rows of some neighbouring workers."""

    def __init__(self, group: WorkerGroup, handles: list[WorkerHandle], copy: bool) -> None:
        start, stop = handles[0].rows.start, handles[-1].rows.stop
        self._strict_actions = group.spaces.strict_actions
        super().__init__(group.spaces.ob_space, group.spaces.ac_space, stop - start, copy)
        self._group, self._handles = group, handles
        self._slices = [slice(h.rows.start - start, h.rows.stop - start) for h in handles]
        shared = group.shared[start:stop]
        self._buffers, self._actions, self._held = shared.buffers, shared.actions, shared.held
        self._step_flags, self._ticket = STEP, 0
        self._is_plain = not group.restarts and not objects_in(shared.actions)
        self._unsettled = True  # always: the pool and its parts step the same workers
        self._settle = functools.partial(group.settle, handles)  # type: ignore[method-assign]
        group.on_close.append(weakref.WeakMethod(self._drop_memory))

    def act(self, ac: Any) -> None:
        arrays = self._check(ac)
        group, handles = self._group, self._handles
        for handle in handles:
            if handle.pending is not None:
                group.settle(handles)
        for target in self._actions:
            target[...] = arrays.pop(0)
        now = time.monotonic()
        group.flags = group.flags | SPIN if group.pacer.tick(now) else group.flags & ~SPIN
        word = next(group.tickets) | group.flags | self._step_flags
        if not self._is_plain:
            word |= self._prepare_step()
        try:
            self._ticket = word
            for handle in handles:
                handle.step(word, now)
        except BaseException:  # a Ctrl-C: some rows have their action, so all must
            self._ticket = word
            for handle in handles:
                handle.step(word, now)
            raise

    @property
    def _is_as_made(self) -> bool:  # type: ignore[override]
        return not any(handle.stepped or handle.was_set for handle in self._handles)

    def _idling(self) -> Idling:
        return idling_of(self, self._group.spaces.idling)

    def _act_except(self, ac: Any, held: np.ndarray) -> None:
        self._settle()
        self._held[:], self._step_flags = held, STEP | HOLD
        try:
            self.act(ac)
        finally:
            self._step_flags = STEP

    def _prepare_step(self) -> int:
        """Do what restarts and object leaves need, and give the flag that the latter call for."""
        has_objects = bool(objects_in(self._actions))
        for handle in self._handles:
            if has_objects and handle.lost is None:
                handle.channel.write_message(_request("act", objects_in(handle.shared.actions)))
        for handle in self._handles:
            handle.cut = {}
            handle.keep_ob()
        return MESSAGE if has_objects else 0

    def ending(self) -> Ending:
        self._settle()
        self._group.flags |= ENDING  # asked once, it will be asked again: have it come with steps
        for handle in self._handles:
            if handle.flags & (ENDING | NO_LAST_OB) != ENDING:
                return self._unusual_ending()
        return super().ending()

    def _unusual_ending(self) -> Ending:
        """Some worker has not written its ending yet, or does not know its last observations."""
        self._call("ending", {h: request("ending") for h in self._handles if not h.flags & ENDING})
        ending = super().ending()
        return (
            ending._replace(ob=None) if any(h.flags & NO_LAST_OB for h in self._handles) else ending
        )

    def _has_no_infos(self) -> bool:
        self._settle()
        self._group.flags |= NO_INFOS
        for handle in self._handles:
            if not handle.flags & NO_INFOS or handle.cut or handle.lost is not None:
                return False
        return True

    def get_info(self) -> list[dict[str, Any]]:
        self._settle()
        packed = {handle: handle.infos for handle in self._handles}
        asks = {h: _GET_INFO for h, data in packed.items() if data is None and h.lost is None}
        packed.update(self._call("get_info", asks))
        infos: list[dict[str, Any]] = []
        for handle, data in packed.items():
            handle.infos = data
            handle.moment = moment = handle.moment or FrameLease()
            if data is None:
                assert handle.lost is not None
                dicts = [{"worker_error": self._group.headline(handle.lost)} for _ in handle.rows]
                has_frame = [self._group.frame_kind is not None] * len(dicts)
            else:
                dicts, has_frame = pickle.loads(data)
            for row, reason in handle.cut.items():
                dicts[row]["worker_error"] = reason
            if any(has_frame):
                for row in np.flatnonzero(has_frame).tolist():
                    render = functools.partial(self._render, handle, row)
                    dicts[row] = LazyInfo(dicts[row], render, moment)
            infos += dicts
        return infos

    def _render(self, handle: WorkerHandle, row: int) -> Any:
        self._group.settle([handle])
        frames = {} if handle.lost else self._call("render", {handle: request("render", row)})
        if handle.lost is None:
            if isinstance(frame := frames[handle], np.ndarray):
                self._group.frame_kind = frame.shape, frame.dtype
            return frame
        if self._group.frame_kind is None:
            raise handle.lost
        return np.zeros(
            *self._group.frame_kind
        )  # a run that has restarts must go on, filmed or not

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        shares = slice_arguments(args, kwargs, self.num, self._slices)
        for handle in self._handles:
            handle.was_set |= method in CHANGES_STATE
        if resets_every_row(method, args):
            for handle in self._handles:
                handle.pending = None if handle.pending == OUT_OF_STEP else handle.pending
        self._settle()
        asks = {
            handle: _request("callmethod", method, *share)
            for handle, share in zip(self._handles, shares, strict=True)
        }
        pairs = zip(self._handles, shares, strict=True)
        resetting = [handle for handle, share in pairs if resets_a_row(method, share[0])]
        results: dict[WorkerHandle, bytes] = {}
        while asks:
            for handle in asks:
                if handle.lost is not None and method != "restart":
                    raise handle.lost
            for handle in asks:
                self._group.replace(handle)
                handle.keep_ob()
                handle.infos = None
                if method == "restart":
                    handle.forget_state()
            results.update(self._call(f"callmethod({method!r})", asks, resetting))
            asks = {handle: ask for handle, ask in asks.items() if handle not in results}
        for handle, (some_args, _) in zip(self._handles, shares, strict=True):
            if handle.cut:  # the worker has written its own view of the boundary over ours
                if method == "restart" and len(some_args) > 1:
                    handle.cut = {r: why for r, why in handle.cut.items() if not some_args[1][r]}
                handle.show_cut()
        values = [pickle.loads(results[handle]) for handle in self._handles]
        if len(values) == 1:
            return values[0]  # type: ignore[no-any-return]
        each = zip(values, self._handles, strict=True)
        return [item for value, h in each for item in per_row_results(method, value, len(h.rows))]

    def _call(
        self, call: str, asks: dict[WorkerHandle, bytes], resetting: Sequence[WorkerHandle] = ()
    ) -> dict[WorkerHandle, Any]:
        """Send each worker its message, and give the results of those that were not lost."""
        group = self._group
        for handle, message in asks.items():
            handle.ask(next(group.tickets) | group.flags, call, message)
        group.settle(list(asks))
        failed = [handle for handle in asks if handle.lost is None and handle.reply.failure]
        for handle in asks:
            # No layer above hears of a reset that raises, though these rows have had theirs.
            moved_alone = failed and handle in resetting and handle not in failed
            if (handle.flags & BROKEN or moved_alone) and handle.lost is None:
                handle.pending = OUT_OF_STEP
        return {handle: handle.result() for handle in asks if handle.lost is None}

    def _drop_memory(self) -> None:
        del self._buffers, self._actions, self._held


class _Part(_WorkerRows):
    """One worker's rows."""

    _steps_apart = True

    def __init__(self, group: WorkerGroup, handle: WorkerHandle, copy: bool) -> None:
        super().__init__(group, [handle], copy)
        self.rows = handle.rows

    def _release(self) -> None:
        self._group.close_one(self._handles[0])


class PoolEnv(_WorkerRows):
    """``num`` rows shared among worker processes.

    Args:
        make: Builds the ``Env`` for a ``range`` of rows, inside a worker. Seed by row, and the
            results will not depend on the number of workers.
        workers: The most processes to use. The default is one for each usable core; ``num`` gives
            every row its own.
        copy: ``False`` makes ``observe`` return the shared arrays, which the next step overwrites.
        timeout: The seconds that a worker may take over one call, or ``None`` for no limit.
        restarts: How many times each worker may be replaced after it raises, dies or times out.
        start_method: ``"spawn"``, the default, starts fresh interpreters. ``"fork"`` is quicker,
            but is unsafe in a process that has threads or a GPU context.

    ``parts`` holds each worker as an ``Env`` of its own, with its place in ``part.rows``.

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
    ) -> None:
        if num is None:
            raise UsageError("num must be the number of rows; got None")
        self._open(_local_group(make, num, workers, timeout, restarts, start_method), copy)

    def _open(self, group: WorkerGroup, copy: bool) -> None:
        super().__init__(group, group.handles, copy)
        self.parts = [_Part(group, handle, copy) for handle in group.handles]

    def _release(self) -> None:
        self._group.close("close() was called")


class SubprocEnv(PoolEnv):
    """The env that ``env_fn(**env_kwargs)`` builds, in one process of its own.

    ``daemon`` is accepted for gym3's sake. The worker always ends with its caller, and may always
    start processes of its own. The other options are ``PoolEnv``'s.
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


def _local_group(
    make: Callable[[range], Env],
    num: int | None,
    workers: int | None,
    timeout: float | None,
    restarts: int,
    start_method: str | None,
) -> WorkerGroup:
    if start_method not in (None, "spawn", "fork"):
        raise UsageError(f"start_method must be 'spawn' or 'fork'; got {start_method!r}")
    check_limits(timeout, restarts)
    num = None if num is None else whole_number("num", num, 1)
    fork = make if start_method == "fork" else None
    load = load_request(make, is_forked=fork is not None)
    return WorkerGroup(LocalLauncher(num or 1, workers, timeout, fork), load, num, restarts)


def _request(method: str, *args: Any) -> bytes:
    """``request``, for arguments that come from the user."""
    try:
        return request(method, *args)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(
            f"the arguments of {method} cannot be sent to a worker: {error}"
        ) from error
