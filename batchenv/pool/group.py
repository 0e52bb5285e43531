"""Manages all the workers of a pool: starts them, waits, handles failures, and stops them."""

from __future__ import annotations

import itertools
import logging
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle

from batchenv.core.buffers import Buffers, aligned_zeros
from batchenv.core.env import Env
from batchenv.core.joined_spaces import join_spaces
from batchenv.core.layout import Layout
from batchenv.core.progress import out_of_step
from batchenv.core.seeds import spawn_seeds
from batchenv.core.traits import Traits
from batchenv.errors import BatchEnvError, ClosedError, UsageError, name_rows, whole_number
from batchenv.pool import registrations
from batchenv.pool.flags import ENDING, FAILED, FLAG_BITS, SPIN
from batchenv.pool.handle import (
    CALLING,
    READY,
    STEPPING,
    SharedReset,
    WorkerHandle,
    WorkerState,
    request,
)
from batchenv.pool.launcher import BUILDING, IMPORTING, Launcher
from batchenv.pool.messages import Description
from batchenv.pool.pacer import Pacer
from batchenv.pool.settings import InterpreterSettings
from batchenv.pool.shown_rows import ShownRows
from batchenv.pool.surroundings import Surroundings
from batchenv.system.interrupts import Uninterrupted
from batchenv.system.timeouts import CHECK_SECONDS

_log = logging.getLogger("batchenv")


class UnpicklableFactoryError(UsageError):
    """The function that builds the envs cannot be sent to a worker."""


class WorkerGroup:
    """The workers of one pool, with a handle for each. Closing it releases ``launcher``.

    ``load`` is the result of ``load_request``. With ``num=None``, there is one worker, and the
    number of rows is that of its env.
    """

    def __init__(self, launcher: Launcher, load: bytes, num: int | None, restarts: int) -> None:
        self.launcher = launcher
        self.restarts = restarts
        self._load = load
        self._stop = weakref.finalize(self, launcher.release)
        self.pacer = Pacer(launcher.may_spin)
        self.tickets = itertools.count(1 << FLAG_BITS, 1 << FLAG_BITS)
        # The flags of every request. With restarts, a worker writes its ending with each reply,
        # since it may die before it is asked.
        self.flags = ENDING if restarts else 0
        self.on_close: list[weakref.WeakMethod[Callable[[], None]]] = []
        self.frame_kind: tuple[Any, Any] | None = None  # the last frame's shape and dtype
        self.is_wanted = True  # another thread may clear this, to end a wait
        self.handles = [WorkerHandle(rows, restarts) for rows in launcher.shares]
        _groups.add(self)
        try:
            self._start(num)
        except BaseException:
            self.close("it failed to start", report=False)
            raise

    def _start(self, num: int | None) -> None:
        built = self._build(self.handles, None)
        if num is None:
            num = built[0].num
            self.handles[0].rows = range(num)
        traits = Traits.join([found.traits for found in built])
        self.spaces = built[0]._replace(
            num=num, traits=traits, can_wait=all(x.can_wait for x in built)
        )
        self._expect_alike(self.handles, built)
        ob, ac = Layout(self.spaces.ob_space, "observation"), Layout(self.spaces.ac_space, "action")
        self.shared = self.launcher.share(ob, ac, num)
        # The buffers that the caller reads.
        self.buffers = (
            Buffers.allocate(ob, num, aligned_zeros) if self.restarts else self.shared.buffers
        )
        for handle in self.handles:
            handle.shared = self.shared[handle.rows.start : handle.rows.stop]
        self._attach(self.handles)
        if self.restarts:
            for handle in self.handles:
                shown = self.buffers[handle.rows.start : handle.rows.stop]
                handle.shown = ShownRows(shown, handle.shared.buffers)
                handle.shown.update()

    def _build(self, handles: list[WorkerHandle], seeds: list[int] | None) -> list[Description]:
        for handle in handles:
            handle.adopt(self.launcher.start(handle.rows))
        try:
            self._set_up(handles, IMPORTING, lambda handle: self._load)
        except BatchEnvError as error:
            raise self.launcher.explain(error) from error.__cause__

        def ask(handle: WorkerHandle) -> bytes:
            return request("build", handle.rows, seeds, handle.changes.messages())

        return self._set_up(handles, BUILDING, ask)

    def _attach(self, handles: list[WorkerHandle]) -> None:
        def ask(handle: WorkerHandle) -> bytes:
            return request("attach", self.spaces, handle.rows)

        self._set_up(handles, "observe", ask)
        for handle in handles:
            handle.has_pending_rows = True

    def _set_up(
        self,
        handles: list[WorkerHandle],
        call: str,
        ask: Callable[[WorkerHandle], bytes],
    ) -> list[Any]:
        """Make a call in each of ``handles``, and return the results. Any failure is raised."""
        for handle in handles:
            handle.start_set_up(next(self.tickets) | self.flags & ~SPIN, call, ask(handle))
        results: dict[WorkerHandle, Any] = {}
        while waiting := [handle for handle in handles if handle not in results]:
            waiting[0].channel.wait(waiting[0].seen, 0, CHECK_SECONDS)
            results.update((h, h.result()) for h in waiting if self._poll(h))
        return [results[handle] for handle in handles]

    def _expect_alike(self, handles: list[WorkerHandle], built: list[Description]) -> None:
        for handle, found in zip(handles, built, strict=True):
            if found.num != len(handle.rows):
                raise UsageError(
                    f"make({self._placed(handle.rows)}) must build an env with "
                    f"num={len(handle.rows)}; got num={found.num}",
                    handle.rows,
                )
            ob_space = join_spaces(self.spaces.ob_space, self.spaces.ac_space, found, handle.rows)
            self.spaces = self.spaces._replace(ob_space=ob_space)

    def settle(self, handles: Sequence[WorkerHandle]) -> None:
        """Wait until ``handles`` have finished all their requests, or raise the failure."""
        for handle in handles:
            # The usual case comes first, and takes no system call.
            if handle.state is STEPPING or handle.state is CALLING:
                word = handle.channel.wait(handle.seen, self.flags & SPIN, CHECK_SECONDS)
                if word != handle.seen and not word & FAILED:
                    try:  # noqa: SIM105 (suppress() would double the cost)
                        handle.collect(word)
                    except BatchEnvError:
                        pass  # `check` gets the same error again, and handles it
            if handle.state is not READY:
                self._settle_with_care(handles)
                return

    def _settle_with_care(self, handles: Sequence[WorkerHandle]) -> None:
        # A reset that Ctrl-C interrupted may have been sent to other workers too.
        resets = [handle.reset for handle in handles if handle.reset is not None]
        handles = list(dict.fromkeys([*handles, *(h for reset in resets for h in reset.handles)]))
        was_in_step = [handle for handle in handles if handle.state is not WorkerState.OUT_OF_STEP]
        for handle in handles:
            if handle.state is WorkerState.STALLED:
                handle.retry(next(self.tickets))
        while True:
            # Check every worker, so that one's long step does not hide another's death.
            for handle in handles:
                self.check(handle)
            busy = next((handle for handle in handles if handle.owes_a_reply), None)
            if busy is None:
                break
            busy.channel.wait(busy.seen, self.flags & SPIN, CHECK_SECONDS)
        for handle in handles:
            if handle.state is WorkerState.STALLED:
                raise handle.failure()
        for reset in resets:
            _end_reset(reset)
        for handle in handles:
            if handle.state is WorkerState.OUT_OF_STEP:
                raise _why_out_of_step(was_in_step)

    def check(self, handle: WorkerHandle) -> None:
        """Collect the worker's reply if it has arrived, and handle any failure."""
        if handle.state is WorkerState.RETIRED:
            raise ClosedError(f"this pool is closed: {handle.why_retired}. Make a new one")
        if handle.owes_a_reply:
            try:
                self._poll(handle)
            except BatchEnvError as error:
                self._lose(handle, error)
        if handle.state is WorkerState.RESTARTING:
            self._restart(handle)

    def _poll(self, handle: WorkerHandle) -> bool:
        if not self.is_wanted:
            raise ClosedError("this pool is being closed")
        return handle.poll(self.launcher.limit(handle.call))

    def _lose(self, handle: WorkerHandle, error: BatchEnvError) -> None:
        if handle.restarts_left == 0 or not self.is_wanted:
            self.close(f"it failed with: {self.headline(error)}", report=False)
            raise error
        handle.lose(error)
        rows = name_rows(self._placed(handle.rows))
        _log.warning("restarting the worker of %s after: %s", rows, self._told(error))
        self._stop_one(handle)

    def _restart(self, handle: WorkerHandle) -> None:
        """Replace a worker that has failed. After a Ctrl-C, the next call starts this again."""
        while handle.loss is not None:
            try:
                self._stop_one(handle)
                built = self._build([handle], spawn_seeds(None, len(handle.rows)))
                self._expect_alike([handle], built)
                self._attach([handle])
                break
            except BatchEnvError as error:
                self._lose(handle, error)
        handle.resume(next(self.tickets), "" if handle.loss is None else self.headline(handle.loss))

    def _placed(self, rows: range) -> range:
        """Return ``rows`` as indices in the user's batch. Errors shift theirs as they propagate."""
        return range(rows.start + self.launcher.first_row, rows.stop + self.launcher.first_row)

    def _told(self, error: BatchEnvError) -> str:
        return str(
            BatchEnvError(error.message, [row + self.launcher.first_row for row in error.rows])
        )

    def headline(self, error: BatchEnvError) -> str:
        return self._told(error).partition("\n")[0]

    def _stop_one(self, handle: WorkerHandle) -> None:
        if handle.worker in self.launcher.workers:
            self.launcher.stop([handle.worker])
            self.launcher.workers.remove(handle.worker)

    @property
    def is_closed(self) -> bool:
        return not self._stop.alive

    def close_one(self, handle: WorkerHandle) -> None:
        if handle.state is not WorkerState.RETIRED:
            handle.retire(f"the part with {name_rows(handle.rows)} was closed")
            self._stop_one(handle)
            if all(other.state is WorkerState.RETIRED for other in self.handles):
                self.close("its parts were closed")
            _report_close([handle])

    def close(self, reason: str, *, report: bool = True) -> None:
        """Stop every worker and free the memory. With ``report``, raise an env's close error."""
        stepping = [handle for handle in self.handles if handle.state is STEPPING]
        open_handles = [
            handle for handle in self.handles if handle.state is not WorkerState.RETIRED
        ]
        for handle in open_handles:
            handle.retire(reason)
        self._stop()
        for holder in (self, *self.handles):  # so that the shared memory is unmapped
            for name in ("shared", "buffers"):
                vars(holder).pop(name, None)
        for handle in self.handles:
            handle.shown = None
        while self.on_close:
            if (callback := self.on_close.pop()()) is not None:
                callback()
        if report:
            for handle in stepping:
                handle.log_unseen_failure()
            _report_close(open_handles)


def _end_reset(reset: SharedReset) -> None:
    with Uninterrupted():
        if any(handle.reset is reset for handle in reset.handles):
            has_failed = any(handle.reply.failure is not None for handle in reset.handles)
            for handle in reset.handles:
                handle.end_reset(has_failed)
            if not has_failed and reset.progress is not None:
                reset.progress.moves += 1


def _why_out_of_step(news: list[WorkerHandle]) -> BatchEnvError:
    """Return the failure that has just put the rows out of step, or else a generic error."""
    if any(handle.state is WorkerState.OUT_OF_STEP for handle in news):
        for handle in news:
            if handle.flags & FAILED and handle.reply.failure is not None:
                return handle.failure()
    return out_of_step()


def _report_close(handles: list[WorkerHandle]) -> None:
    for handle in handles:
        if handle.worker.close_failure is not None:
            raise handle.worker.close_failure.to_error(handle.rows)


def check_limits(timeout: object, restarts: object, workers: object = None) -> None:
    """Validate ``timeout`` and ``restarts``, whether or not the rows will run in workers."""
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError(f"timeout must be a positive number of seconds, or None; got {timeout!r}")
    if whole_number("restarts", restarts, 0) and workers == 0:
        raise UsageError("restarts needs worker processes to replace; use workers=1 or more")


def load_request(
    make: Callable[[range], Env], surroundings: Surroundings | None, *, is_forked: bool = False
) -> bytes:
    """Return the first message to a worker, which contains ``make`` unless the worker is forked.

    ``surroundings=None`` means a worker on another machine, which gets only the interpreter's
    settings.
    """
    if not callable(make):
        raise UsageError(f"make must be a function from a range of rows to an Env; got {make!r}")
    if is_forked:
        return request("greet")
    try:
        pickled = cloudpickle.dumps(make) if surroundings is None else surroundings.dump(make)
        return request(
            "load", surroundings or InterpreterSettings.capture(), registrations.pack(), pickled
        )
    except Exception as error:
        raise UnpicklableFactoryError(
            f"the function that builds the envs cannot be sent to a worker ({error}). Create that "
            "object inside the function, or give a local pool start_method='fork'"
        ) from error


_groups: weakref.WeakSet[WorkerGroup] = weakref.WeakSet()


def _retire_all() -> None:
    for group in _groups:
        for handle in group.handles:
            handle.retire("it belongs to the process that this one was forked from")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_retire_all)
