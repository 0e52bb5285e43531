"""The backend whose rows are in worker processes.

Each worker has an env of its own, which writes its results into shared memory. So ``step`` only
posts a request and returns, and ``wait`` collects the replies.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.checkpoints import layers as checkpoints
from batchenv.checkpoints.tree import Joined, Saved, split
from batchenv.core.backend import Backend
from batchenv.core.buffers import Buffers
from batchenv.core.calls import (
    CHECK_PARAMS,
    GET_NEXT_PARAMS,
    IS_IN_PASSING,
    SET_PARAMS,
    SET_STATE,
    in_passing,
    is_per_row,
    per_row_results,
    slice_arguments,
)
from batchenv.core.env import Env, SourceCall
from batchenv.core.explanation import explain_lines
from batchenv.core.info import STEP_LOST, WORKER_ERROR, LazyInfo, expect_current
from batchenv.core.progress import FrameLease, Progress, join_lost_rows
from batchenv.core.reset import ResetRequest
from batchenv.core.saved import Restore, StateError
from batchenv.core.step_options import USUAL_STEP, StepOptions
from batchenv.errors import BatchEnvError, NoMethodError, SubprocError, UsageError
from batchenv.pool.flags import (
    AS_FLOAT32,
    AS_FLOAT64,
    DUMMY,
    ENDING,
    HOLD,
    INFOS,
    MESSAGE,
    NO_AUTORESET,
    NO_INFOS,
    NO_LAST_OB,
    SPIN,
    STEP,
    UNKNOWN_OB,
)
from batchenv.pool.group import WorkerGroup
from batchenv.pool.handle import READY, SharedReset, WorkerHandle, WorkerState, request
from batchenv.pool.memory import objects_in
from batchenv.system.locks import Locks, one_thread_at_a_time

_GET_INFO, _ENDING = request("get_info"), request("ending")


class _PoolProgress(Progress):
    def __init__(self, handles: list[WorkerHandle]) -> None:
        super().__init__()
        self._handles = handles

    @property
    def param_changes(self) -> int:
        return sum(handle.progress.param_changes for handle in self._handles)

    @param_changes.setter
    def param_changes(self, count: int) -> None:
        """Ignore the assignment. The handles keep the count, since the pool's parts share them."""

    def is_fresh(self) -> bool:
        return all(handle.progress.is_fresh() for handle in self._handles)

    def lost_rows(self) -> np.ndarray | None:
        for handle in self._handles:
            if handle.shown is not None or handle.lost_inside is not None:
                return join_lost_rows(
                    [(each.lost_rows(), len(each.rows)) for each in self._handles]
                )
        return None


class WorkerRows(Backend):
    """The rows of consecutive workers: those of a whole pool, or of one of its parts."""

    is_remote = True
    is_movable = False
    may_hang = True
    uses_threads = True
    splits_arguments = True  # if false, the single worker gets a call's arguments unsplit

    def __init__(self, group: WorkerGroup, handles: list[WorkerHandle], steps_apart: bool) -> None:
        start, stop = handles[0].rows.start, handles[-1].rows.stop
        self.group = group
        self.handles = handles
        self.traits = group.spaces.traits.replace(steps_apart=steps_apart)
        self.can_wait = group.spaces.can_wait
        super().__init__(group.spaces.ob_space, group.spaces.ac_space, stop - start)
        self.progress = _PoolProgress(handles)
        # One lock is enough for a whole pool, until its parts are handed out.
        self._locks = Locks([handles[0].lock])
        self._slices = [slice(h.rows.start - start, h.rows.stop - start) for h in handles]
        shared = group.shared[start:stop]
        self._actions = shared.actions
        self._wide_actions = shared.wide_actions
        self._held = shared.held
        self._has_object_actions = bool(objects_in(shared.actions))
        group.on_close.append(weakref.WeakMethod(self._drop_memory))

    def make_buffers(self) -> Buffers:
        return self.group.buffers[self.handles[0].rows.start : self.handles[-1].rows.stop]

    @property
    def has_pending_rows(self) -> bool:
        """Stored in the handles, since a pool shares them with its parts."""
        for handle in self.handles:  # noqa: SIM110 (any() would double the cost)
            if handle.has_pending_rows:
                return True
        return False

    @has_pending_rows.setter
    def has_pending_rows(self, value: bool) -> None:
        for handle in self.handles:
            handle.has_pending_rows = value

    def step(self, actions: list[np.ndarray], options: StepOptions) -> None:
        group = self.group
        handles = self.handles
        progress = self.progress
        for handle in handles:
            if handle.state is not READY:
                self.wait()
                break
        now = time.monotonic()
        group.flags = group.flags | SPIN if group.pacer.tick(now) else group.flags & ~SPIN
        word = next(group.tickets) | group.flags | STEP
        if options is not USUAL_STEP:
            word |= self._send_options(actions, options)
        for target in self._actions if options.casts_actions else self._wide_actions:
            target[...] = actions.pop(0)
        if self._has_object_actions:
            word |= MESSAGE
            for handle in handles:
                handle.message = _request("act", objects_in(handle.shared.actions))
        try:
            progress.moves += 1
            for handle in handles:
                handle.step(word, now)
        except BaseException:
            # After a Ctrl-C some workers may have the request, so all must get it.
            progress.moves += 1
            for handle in handles:
                handle.step(word, now)
            raise

    def _send_options(self, actions: list[np.ndarray], options: StepOptions) -> int:
        """Write the held rows into shared memory, and return the flags for the other options."""
        flags = 0
        if not options.autoreset:
            self.has_pending_rows = True
            flags |= NO_AUTORESET
        if not options.casts_actions:
            is_wide = any(array.dtype == np.float64 for array in actions)
            flags |= AS_FLOAT64 if is_wide else AS_FLOAT32
        if options.held is not None:
            self._held[:] = options.held
            flags |= HOLD | DUMMY if options.is_dummy else HOLD
        return flags

    def wait(self) -> None:
        self.group.settle(self.handles)

    def reset_waiting(self, request: ResetRequest) -> None:
        messages = {}
        for handle, rows in zip(self.handles, self._slices, strict=True):
            share = ResetRequest(request.seeds[rows], request.mask[rows], request.options[rows])
            messages[handle] = _request("reset_waiting", share)
            # Seeds or options make the rows differ from what `make` builds.
            if not request.is_plain:
                handle.progress.moves += 1
        self._reset(request, messages, is_move=False)

    def check_reset(self, request: ResetRequest) -> None:
        """Do nothing, since each worker checks its own part of the request."""

    def unknown_rows(self) -> Sequence[int]:
        start = self.handles[0].rows.start
        return [row - start for h in self.handles if h.flags & UNKNOWN_OB for row in h.rows]

    def knows_last_obs(self) -> bool:
        self.wait()
        # A caller that asks once will ask again, so have the endings come with every step.
        self.group.flags |= ENDING
        for handle in self.handles:
            if not handle.flags & ENDING:
                late = [h for h in self.handles if not h.flags & ENDING and h.loss is None]
                self._call("ending", dict.fromkeys(late, _ENDING))
                break
        for handle in self.handles:  # noqa: SIM110 (all() would double the cost)
            if handle.flags & NO_LAST_OB:
                return False
        return True

    @one_thread_at_a_time
    def has_no_infos(self) -> bool:
        self.wait()
        self.group.flags |= NO_INFOS
        for handle in self.handles:
            if not handle.flags & NO_INFOS or handle.loss or (handle.shown and handle.shown.reason):
                return False
        return True

    def infos(self) -> list[dict[str, Any]]:
        self.wait()
        due = [handle for handle in self.handles if handle.infos is None and handle.loss is None]
        for handle, data in self._call("get_info", dict.fromkeys(due, _GET_INFO)).items():
            handle.infos = data
        return [info for handle in self.handles for info in self._infos_of(handle)]

    def _infos_of(self, handle: WorkerHandle) -> list[dict[str, Any]]:
        handle.wants_infos = INFOS  # a caller that reads this step's infos will read the next
        if handle.infos is not None:
            dicts, has_frame = pickle.loads(handle.infos)
        else:
            assert handle.loss is not None
            dicts = [{WORKER_ERROR: self.group.headline(handle.loss)} for _ in handle.rows]
            has_frame = [self.group.frame_kind is not None] * len(dicts)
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
        # Check again, since another thread may have stepped while this one waited for the lock.
        expect_current(lease)
        group = self.group
        group.settle([handle])
        frames = {} if handle.loss else self._call("render", {handle: request("render", row)})
        if isinstance(frame := frames.get(handle), np.ndarray):
            group.frame_kind = frame.shape, frame.dtype
        if handle.loss is None and not (handle.shown and handle.shown.stale[row]):
            return frame
        if group.frame_kind is None:
            raise handle.loss or SubprocError("this row's frame was lost with its worker")
        # A blank frame, so that a run with restarts can continue.
        return np.zeros(*group.frame_kind)

    def call(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        shares = self._shares_of(args, kwargs)
        if method == SET_PARAMS and len(self.handles) > 1:
            # No worker may change if another rejects the call. A user's env may lack the check.
            with contextlib.suppress(NoMethodError):
                self.call(CHECK_PARAMS, args, kwargs)
        messages = {
            handle: _request("callmethod", method, *share)
            for handle, share in zip(self.handles, shares, strict=True)
        }
        reset = ResetRequest.parse(self.num, method, args, kwargs)
        pickled = (
            self._call_every(method, messages)
            if reset is None
            else self._reset(reset, messages, bool(reset.mask.any()))
        )
        values: list[Any] = [None if data is None else pickle.loads(data) for data in pickled]
        if self.group.restarts and reset is None:
            self._note_changes(method, shares, values, messages)
        if len(values) == 1 and pickled[0] is not None:
            return values[0]  # type: ignore[no-any-return]
        each = zip(values, self.handles, strict=True)
        return [item for value, h in each for item in per_row_results(method, value, len(h.rows))]

    def call_source(self, call: SourceCall) -> list[Any]:
        messages = {
            handle: _request("call_source", call._replace(items=call.items[rows]))
            for handle, rows in zip(self.handles, self._slices, strict=True)
        }
        results: list[Any] = []
        for handle, data in zip(self.handles, self._call_every("a call", messages), strict=True):
            own = [None] * len(handle.rows) if data is None else pickle.loads(data)
            is_change = call.change_key is not None and all(item is None for item in own)
            if is_change and self.group.restarts and handle.loss is None:
                handle.changes.note(call.change_key, messages[handle], replaces=call.overwrites)
            results += own
        return results

    def _note_changes(
        self, method: str, shares: Any, results: list[Any], messages: dict[WorkerHandle, bytes]
    ) -> None:
        if method == SET_PARAMS:
            # A curriculum makes any number of these calls. Record only their combined result, which
            # is no larger than one call.
            with contextlib.suppress(NoMethodError):
                params = self._call_in_passing(GET_NEXT_PARAMS)
                for handle, rows in zip(self.handles, self._slices, strict=True):
                    if handle.loss is None:
                        message = _request("callmethod", method, [params[rows]], {})
                        handle.changes.note(GET_NEXT_PARAMS, message, replaces=True)
                return
        for handle, (args, _), result in zip(self.handles, shares, results, strict=True):
            if handle.loss is None and (result is None or is_per_row(result, len(handle.rows))):
                handle.changes.note_call(method, args, result, messages[handle])

    def save_in_workers(self) -> Saved:
        self.wait()
        for handle in self.handles:
            if handle.shown is not None and handle.shown.reason:
                raise StateError(
                    "its worker has just been replaced; save it after the next step", handle.rows
                )
        return Joined.of(self.apply(checkpoints.save))

    def plan_restore_in_workers(self, saved: Saved, trusted: bool) -> Restore:
        self.wait()
        self._ask_every("plan_restore", [(each, trusted) for each in split(saved, self._slices)])
        return functools.partial(self._restore, [handle.message for handle in self.handles])

    @one_thread_at_a_time
    def _restore(self, plans: list[bytes]) -> None:
        self._note_new_states()
        for handle, plan in zip(self.handles, plans, strict=True):
            handle.infos = handle.lost_inside = None
            handle.has_pending_rows = True
            if handle.shown is not None:
                handle.changes.note_restore(plan)
                handle.shown.forget_old_worker()
        self._ask_every("restore", [()] * len(self.handles))

    def apply(self, function: Callable[[Env], Any]) -> list[Any]:
        """Return ``function(env)`` for the env of each worker."""
        self.wait()
        return self._ask_every("apply", [(function,)] * len(self.handles))

    def describe(self) -> str:
        return self.group.spaces.summary

    def describe_place(self) -> str:
        return "in 1 worker" if len(self.handles) == 1 else f"in {len(self.handles)} workers"

    def notes(self) -> list[str]:
        each = self.apply(explain_lines)
        return list(dict.fromkeys(note for lines in each for note in lines[1:]))

    def _call_in_passing(self, method: str) -> list[Any]:
        with in_passing():
            return self.call(method, (), {})

    def _ask_every(self, call: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        self._expect_none_lost()
        pairs = zip(self.handles, arguments, strict=True)
        results = self._call(call, {handle: _request(call, *args) for handle, args in pairs})
        self._expect_none_lost()
        return list(results.values())

    def _note_new_states(self) -> None:
        self.progress.moves += 1
        for handle in self.handles:
            handle.progress.moves += 1
            handle.progress.param_changes += 1

    def _shares_of(self, args: Any, kwargs: Any) -> list[tuple[list[Any], dict[str, Any]]]:
        if self.splits_arguments:
            return slice_arguments(args, kwargs, self.num, self._slices)
        return [(list(args), kwargs)]

    def _call_every(self, method: str, messages: dict[WorkerHandle, bytes]) -> list[bytes | None]:
        self.group.settle(self.handles)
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
            self.has_pending_rows = True  # this makes `observe` check the workers' flags
        results = self._call(f"callmethod({method!r})", alive)
        if needs_all:
            self._expect_none_lost()
        return [results.get(handle) for handle in self.handles]

    def _expect_none_lost(self) -> None:
        for handle in self.handles:
            if handle.loss is not None:
                raise handle.loss

    def _reset(
        self, reset: ResetRequest, messages: dict[WorkerHandle, bytes], is_move: bool
    ) -> list[Any]:
        group, handles = self.group, self.handles
        try:
            group.settle(handles)
        except BatchEnvError as error:
            is_mendable = any(handle.state is WorkerState.OUT_OF_STEP for handle in handles)
            if not (is_mendable and reset.recovers_from(error)) or group.is_closed:
                raise
        shared = SharedReset(handles, self.progress if is_move else None)
        word = next(group.tickets) | group.flags

        def send() -> None:
            for handle, rows in zip(handles, self._slices, strict=True):
                handle.start_reset(word, messages[handle], reset.mask[rows], shared)

        try:
            send()
        except BaseException:
            # After a Ctrl-C some workers may have the request, so all must get it.
            send()
            raise
        group.settle(handles)
        return [handle.result() for handle in handles]

    def _call(self, call: str, messages: dict[WorkerHandle, bytes]) -> dict[WorkerHandle, Any]:
        """Send each worker its message, and return the results of those that were not lost."""
        group = self.group
        for handle, message in messages.items():
            handle.start_call(next(group.tickets) | group.flags, call, message)
        group.settle(list(messages))
        return {handle: handle.result() for handle in messages if handle.loss is None}

    def _drop_memory(self) -> None:
        del self.buffers, self.plain_outputs, self._actions, self._wide_actions, self._held


def _request(method: str, *args: Any) -> bytes:
    """Call ``request``, and raise a ``UsageError`` if the user's arguments cannot be pickled."""
    try:
        return request(method, *args)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(
            f"the arguments of {method} cannot be sent to a worker: {error}"
        ) from error
