"""The pool and its parts as ``Env``s."""

from __future__ import annotations

import contextlib
import functools
import pickle
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchenv.checkpoints import layers as checkpoints
from batchenv.checkpoints.tree import Joined, Saved, split
from batchenv.core.calls import (
    GET_NEXT_PARAMS,
    IS_IN_PASSING,
    SET_PARAMS,
    SET_STATE,
    call_in_passing,
    check_everywhere,
    is_per_row,
    per_row_results,
    slice_arguments,
)
from batchenv.core.env import Ending, Env, Observed
from batchenv.core.info import STEP_LOST, WORKER_ERROR, LazyInfo, expect_current
from batchenv.core.progress import FrameLease, Progress, join_lost_rows, unseen
from batchenv.core.reset import OPEN, ResetRequest
from batchenv.core.saved import Restore, StateError
from batchenv.core.source import BufferedEnv
from batchenv.errors import BatchEnvError, NoMethodError, SubprocError, UsageError, row_count
from batchenv.pool.flags import (
    AS_FLOAT32,
    AS_FLOAT64,
    ENDING,
    FILLER,
    HOLD,
    INFOS,
    MESSAGE,
    NO_INFOS,
    NO_LAST_OB,
    OWES_RESETS,
    PATIENT,
    SPIN,
    STEP,
    UNSEEN,
)
from batchenv.pool.group import WorkerGroup, check_limits, load_request
from batchenv.pool.handle import READY, SharedReset, WorkerHandle, WorkerState, request
from batchenv.pool.local import LocalLauncher
from batchenv.pool.memory import objects_in
from batchenv.pool.surroundings import Surroundings
from batchenv.system.import_paths import find_func
from batchenv.system.locks import Locks, one_thread_at_a_time

DEFAULT_TIMEOUT = 120.0

_GET_INFO, _ENDING = request("get_info"), request("ending")


class _PoolProgress(Progress):
    def __init__(self, handles: list[WorkerHandle]) -> None:
        super().__init__()
        self._handles = handles

    @property
    def owes_resets(self) -> bool:
        return any(handle.flags & OWES_RESETS for handle in self._handles)

    @owes_resets.setter
    def owes_resets(self, are_owed: bool) -> None:
        """Only the workers know."""

    @property
    def param_changes(self) -> int:
        return sum(handle.progress.param_changes for handle in self._handles)

    @param_changes.setter
    def param_changes(self, count: int) -> None:
        """The handles count them, since the pool's parts share those."""

    def is_fresh(self) -> bool:
        return all(handle.progress.is_fresh() for handle in self._handles)

    def lost_rows(self) -> np.ndarray | None:
        for handle in self._handles:
            if handle.shown is not None or handle.lost_inside is not None:
                return join_lost_rows(
                    [(each.lost_rows(), len(each.rows)) for each in self._handles]
                )
        return None


class WorkerRows(BufferedEnv, checkpoints.SavedElsewhere, changes=()):
    """The rows of some neighbouring workers: a whole pool's, or a part's."""

    _can_be_copied = False

    def __init__(
        self, group: WorkerGroup, handles: list[WorkerHandle], copy: bool, steps_apart: bool
    ) -> None:
        start, stop = handles[0].rows.start, handles[-1].rows.stop
        self._stack_traits = group.spaces.traits.replace(steps_apart=steps_apart)
        super().__init__(group.spaces.ob_space, group.spaces.ac_space, stop - start, copy)
        self._group = group
        self._handles = handles
        self._stack_progress = _PoolProgress(handles)
        # One lock is enough for a whole pool, until its parts are handed out.
        self._locks = Locks([handles[0].lock])
        self._slices = [slice(h.rows.start - start, h.rows.stop - start) for h in handles]
        shared = group.shared[start:stop]
        self._buffers = group.buffers[start:stop]
        self._actions = shared.actions
        self._wide_actions = shared.wide_actions
        self._held = shared.held
        self._has_object_actions = bool(objects_in(shared.actions))
        group.on_close.append(weakref.WeakMethod(self._drop_memory))

    @one_thread_at_a_time
    def act(self, ac: Any) -> None:
        arrays = self._check(ac)
        group = self._group
        handles = self._handles
        progress = self._stack_progress
        for handle in handles:
            if handle.state is not READY:
                self._settle()
                break
        # A worker makes owed resets as it steps, but its successor would need what they showed.
        if group.may_owe_resets and group.restarts:
            self._settle()
        real_dtype = progress.real_dtype
        for target in self._actions if real_dtype is None else self._wide_actions:
            target[...] = arrays.pop(0)
        now = time.monotonic()
        group.flags = group.flags | SPIN if group.pacer.tick(now) else group.flags & ~SPIN
        word = next(group.tickets) | group.flags | STEP
        if progress.patient_thread is not None:
            word |= self._patience()
        if real_dtype is not None:
            word |= AS_FLOAT64 if real_dtype == np.float64 else AS_FLOAT32
        if progress.hold is not None:
            self._held[:] = progress.hold.rows
            word |= HOLD | FILLER if progress.hold.is_filler else HOLD
        if self._has_object_actions:
            word |= MESSAGE
            for handle in handles:
                handle.message = _request("act", objects_in(handle.shared.actions))
        try:
            progress.moves += 1
            for handle in handles:
                handle.step(word, now)
        except BaseException:  # a Ctrl-C: some rows may have their action, so all must
            progress.moves += 1
            for handle in handles:
                handle.step(word, now)
            raise

    def _patience(self) -> int:
        """The flag for a request that is about to be sent."""
        if not self._stack_progress.is_patient():
            return 0
        self._group.may_owe_resets = True
        return PATIENT

    def _settle(self) -> None:
        """Wait for the workers, and have them make the resets that their rows are owed."""
        self._group.settle(self._handles)
        if self._group.may_owe_resets:
            self._open_owed_rows()

    def _open_owed_rows(self) -> None:
        if self._stack_progress.is_patient():
            return
        if self._stack_progress.owes_resets:
            owes = np.repeat(
                [bool(handle.flags & OWES_RESETS) for handle in self._handles],
                [len(handle.rows) for handle in self._handles],
            )
            self._open_rows(ResetRequest.unseeded(owes & self._buffers.first))
        self._group.may_owe_resets = any(
            handle.flags & (OWES_RESETS | UNSEEN) or (handle.owes_a_reply and handle.word & PATIENT)
            for handle in self._group.handles
        )

    def _open_rows(self, reset: ResetRequest) -> list[bool]:
        messages = {
            handle: _request("open", reset.seeds[rows], reset.mask[rows], reset.options[rows])
            for handle, rows in zip(self._handles, self._slices, strict=True)
        }
        results = self._reset(reset, messages, is_move=False)
        each = zip(results, self._handles, strict=True)
        return [flag for flags, h in each for flag in flags or [False] * len(h.rows)]

    @one_thread_at_a_time
    def observe(self) -> Observed:
        # This is `_settle`, without the cost of a call.
        self._group.settle(self._handles)
        if self._group.may_owe_resets:
            self._open_owed_rows()
            for handle in self._handles:
                if handle.flags & UNSEEN:
                    raise unseen(handle.rows)
        return BufferedEnv.observe(self)

    @one_thread_at_a_time
    def ending(self) -> Ending:
        self._settle_endings()
        ending = BufferedEnv.ending(self)
        for handle in self._handles:
            if handle.flags & NO_LAST_OB:
                return ending._replace(ob=None)
        return ending

    @one_thread_at_a_time
    def _truncated(self) -> np.ndarray:
        self._settle_endings()
        return BufferedEnv._truncated(self)

    def _settle_endings(self) -> None:
        self._settle()
        self._group.flags |= ENDING  # asked once, it will be asked again: have it come with steps
        for handle in self._handles:
            if not handle.flags & ENDING:
                late = [h for h in self._handles if not h.flags & ENDING and h.loss is None]
                self._call("ending", dict.fromkeys(late, _ENDING))
                return

    @one_thread_at_a_time
    def _has_no_infos(self) -> bool:
        self._settle()
        self._group.flags |= NO_INFOS
        for handle in self._handles:
            if not handle.flags & NO_INFOS or handle.loss or (handle.shown and handle.shown.reason):
                return False
        return True

    @one_thread_at_a_time
    def get_info(self) -> list[dict[str, Any]]:
        self._settle()
        due = [handle for handle in self._handles if handle.infos is None and handle.loss is None]
        for handle, data in self._call("get_info", dict.fromkeys(due, _GET_INFO)).items():
            handle.infos = data
        return [info for handle in self._handles for info in self._infos_of(handle)]

    def _infos_of(self, handle: WorkerHandle) -> list[dict[str, Any]]:
        handle.wants_infos = INFOS  # whoever wants this step's will want the next one's
        if handle.infos is not None:
            dicts, has_frame = pickle.loads(handle.infos)
        else:
            assert handle.loss is not None
            dicts = [{WORKER_ERROR: self._group.headline(handle.loss)} for _ in handle.rows]
            has_frame = [self._group.frame_kind is not None] * len(dicts)
        if (shown := handle.shown) is not None and shown.reason:
            for row in (shown.stale | shown.cut).nonzero()[0].tolist():
                own = {} if shown.stale[row] else dicts[row]
                dicts[row] = {WORKER_ERROR: shown.reason, **own}
                if shown.lost[row]:
                    dicts[row][STEP_LOST] = True
        if any(has_frame):
            lease = FrameLease(handle.progress)
            for row in np.flatnonzero(has_frame).tolist():
                dicts[row] = LazyInfo(
                    dicts[row], functools.partial(self._render, handle, row, lease), lease
                )
        return dicts  # type: ignore[no-any-return]

    @one_thread_at_a_time
    def _render(self, handle: WorkerHandle, row: int, lease: FrameLease) -> Any:
        expect_current(lease)  # again, since another thread may have stepped while this one waited
        group = self._group
        group.settle([handle])
        frames = {} if handle.loss else self._call("render", {handle: request("render", row)})
        if isinstance(frame := frames.get(handle), np.ndarray):
            group.frame_kind = frame.shape, frame.dtype
        if handle.loss is None and not (handle.shown and handle.shown.stale[row]):
            return frame
        if group.frame_kind is None:
            raise handle.loss or SubprocError("this row's frame was lost with its worker")
        return np.zeros(*group.frame_kind)  # a run that has restarts must go on, filmed or not

    @one_thread_at_a_time
    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        shares = self._shares_of(args, kwargs)
        if method == SET_PARAMS and len(self._handles) > 1:
            check_everywhere(self, args, kwargs)
        if method == OPEN:
            opening = ResetRequest.of(self.num, *args)
            if not opening.is_plain:  # the rows are no longer as `make` would build them
                for handle in self._handles:
                    handle.progress.moves += 1
            return self._open_rows(opening)
        messages = {
            handle: _request("callmethod", method, *share)
            for handle, share in zip(self._handles, shares, strict=True)
        }
        reset = ResetRequest.parse(self.num, method, args, kwargs)
        pickled = (
            self._call_every(method, messages)
            if reset is None
            else self._reset(reset, messages, bool(reset.mask.any()))
        )
        values: list[Any] = [None if data is None else pickle.loads(data) for data in pickled]
        if self._group.restarts and reset is None:
            self._note_changes(method, shares, values, messages)
        if len(values) == 1 and pickled[0] is not None:
            return values[0]  # type: ignore[no-any-return]
        each = zip(values, self._handles, strict=True)
        return [item for value, h in each for item in per_row_results(method, value, len(h.rows))]

    def _note_changes(
        self, method: str, shares: Any, results: list[Any], messages: dict[WorkerHandle, bytes]
    ) -> None:
        if method == SET_PARAMS:
            # A curriculum makes any number of these calls, and their sum is as short as one.
            with contextlib.suppress(NoMethodError):
                params = call_in_passing(self, GET_NEXT_PARAMS)
                for handle, rows in zip(self._handles, self._slices, strict=True):
                    if handle.loss is None:
                        message = _request("callmethod", method, [params[rows]], {})
                        handle.changes.note(GET_NEXT_PARAMS, message, replaces=True)
                return
        for handle, (args, _), result in zip(self._handles, shares, results, strict=True):
            if handle.loss is None and (result is None or is_per_row(result, len(handle.rows))):
                handle.changes.note_call(method, args, result, messages[handle])

    @one_thread_at_a_time
    def _save(self) -> Saved:
        self._settle()
        for handle in self._handles:
            if handle.shown is not None and handle.shown.reason:
                raise StateError(
                    "its worker has just been replaced; save it after the next step", handle.rows
                )
        return Joined.of(self._apply(checkpoints.save))

    @one_thread_at_a_time
    def _plan_restore(self, saved: Saved, trusted: bool) -> Restore:
        self._settle()
        self._ask_every("plan_restore", [(each, trusted) for each in split(saved, self._slices)])
        return functools.partial(self._restore, [handle.message for handle in self._handles])

    @one_thread_at_a_time
    def _restore(self, plans: list[bytes]) -> None:
        self._note_new_states()
        for handle, plan in zip(self._handles, plans, strict=True):
            handle.infos = handle.lost_inside = None
            if handle.shown is not None:
                handle.changes.note_restore(plan)
                handle.shown.forget_old_worker()
        self._ask_every("restore", [()] * len(self._handles))

    @one_thread_at_a_time
    def _apply(self, function: Callable[[Env], Any]) -> list[Any]:
        """Return ``function(env)`` for the env of each worker."""
        self._settle()
        return self._ask_every("apply", [(function,)] * len(self._handles))

    def _ask_every(self, call: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        self._expect_none_lost()
        pairs = zip(self._handles, arguments, strict=True)
        results = self._call(call, {handle: _request(call, *args) for handle, args in pairs})
        self._expect_none_lost()
        return list(results.values())

    def _note_new_states(self) -> None:
        self._stack_progress.moves += 1
        for handle in self._handles:
            handle.progress.moves += 1
            handle.progress.param_changes += 1

    def _shares_of(self, args: Any, kwargs: Any) -> list[tuple[list[Any], dict[str, Any]]]:
        return slice_arguments(args, kwargs, self.num, self._slices)

    def _call_every(self, method: str, messages: dict[WorkerHandle, bytes]) -> list[bytes | None]:
        self._group.settle(self._handles)
        needs_all = not IS_IN_PASSING.get()
        if needs_all:
            self._expect_none_lost()
        alive = {handle: message for handle, message in messages.items() if handle.loss is None}
        for handle in alive:
            handle.infos = None
            if method == SET_PARAMS:
                handle.progress.param_changes += 1
        if method == SET_STATE:
            self._note_new_states()
            self._group.may_owe_resets = True  # which has `observe` look at the workers' flags
        results = self._call(f"callmethod({method!r})", alive)
        if needs_all:
            self._expect_none_lost()
        return [results.get(handle) for handle in self._handles]

    def _expect_none_lost(self) -> None:
        for handle in self._handles:
            if handle.loss is not None:
                raise handle.loss

    def _reset(
        self, reset: ResetRequest, messages: dict[WorkerHandle, bytes], is_move: bool
    ) -> list[Any]:
        group, handles = self._group, self._handles
        try:
            group.settle(handles)
        except BatchEnvError as error:
            is_mendable = any(handle.state is WorkerState.OUT_OF_STEP for handle in handles)
            if not (is_mendable and reset.mends(error)) or group.is_closed:
                raise
        shared = SharedReset(handles, self._stack_progress if is_move else None)
        word = next(group.tickets) | group.flags | self._patience()

        def send() -> None:
            for handle, rows in zip(handles, self._slices, strict=True):
                handle.start_reset(word, messages[handle], reset.mask[rows], shared)

        try:
            send()
        except BaseException:  # a Ctrl-C: some workers may have been asked, so all must be
            send()
            raise
        group.settle(handles)
        return [handle.result() for handle in handles]

    def _call(self, call: str, messages: dict[WorkerHandle, bytes]) -> dict[WorkerHandle, Any]:
        """Send each worker its message, and give the results of those that were not lost."""
        group = self._group
        for handle, message in messages.items():
            handle.start_call(next(group.tickets) | group.flags | self._patience(), call, message)
        group.settle(list(messages))
        return {handle: handle.result() for handle in messages if handle.loss is None}

    def _drop_memory(self) -> None:
        del self._buffers, self._actions, self._wide_actions, self._held


class _Part(WorkerRows):
    """One worker's rows."""

    def __init__(self, group: WorkerGroup, handle: WorkerHandle, copy: bool) -> None:
        super().__init__(group, [handle], copy, steps_apart=True)
        self.rows = handle.rows

    def _release(self) -> None:
        self._group.close_one(self._handles[0])


class PoolEnv(WorkerRows):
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
        agents: How many neighbouring rows play one game, and so must share a worker.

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
        self._locks = Locks(handle.lock for handle in self._handles)
        return self._parts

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

    def _shares_of(self, args: Any, kwargs: Any) -> list[tuple[list[Any], dict[str, Any]]]:
        """As in gym3, the arguments go to the env as they are."""
        return [(list(args), kwargs)]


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


def _request(method: str, *args: Any) -> bytes:
    """``request``, for arguments that come from the user."""
    try:
        return request(method, *args)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(
            f"the arguments of {method} cannot be sent to a worker: {error}"
        ) from error
