"""A pool's workers as a whole: their start, the waits for them, their failures and their end."""

from __future__ import annotations

import itertools
import logging
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle

from batchenv.core.concat import expect_same_spaces, out_of_step
from batchenv.core.env import Env, common_idling
from batchenv.core.layout import Layout
from batchenv.core.seeds import spawn_seeds
from batchenv.errors import BatchEnvError, ClosedError, UsageError, name_rows, whole_number
from batchenv.pool import registrations
from batchenv.pool.channel import ENDING, FLAG_BITS, SPIN
from batchenv.pool.handle import CHECK_SECONDS, OUT_OF_STEP, STEPPING, WorkerHandle, request
from batchenv.pool.launcher import BUILDING, IMPORTING, Launcher
from batchenv.pool.messages import Description
from batchenv.pool.pacer import Pacer

_log = logging.getLogger("batchenv")


class UnpicklableFactoryError(UsageError):
    """The function that builds the envs cannot be sent to a worker."""


class WorkerGroup:
    """``load`` is a ``load_request``. ``num=None`` takes the number of rows from a single worker's
    env. The group releases ``launcher``."""

    def __init__(self, launcher: Launcher, load: bytes, num: int | None, restarts: int) -> None:
        self.launcher, self._load, self.restarts = launcher, load, restarts
        self._stop = weakref.finalize(self, launcher.release)
        self.pacer = Pacer(launcher.may_spin)
        self.tickets = itertools.count(1 << FLAG_BITS, 1 << FLAG_BITS)
        # What every request asks for. A worker that may die must write its ending while it can.
        self.flags = ENDING if restarts else 0
        self.on_close: list[weakref.WeakMethod[Callable[[], None]]] = []
        self.frame_kind: tuple[Any, Any] | None = None  # the shape and dtype of the last one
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
        self.spaces = built[0]._replace(
            num=num, idling=common_idling(found.idling for found in built)
        )
        self._expect_alike(self.handles, built)
        ob, ac = Layout(self.spaces.ob_space, "observation"), Layout(self.spaces.ac_space, "action")
        self.shared = self.launcher.share(ob, ac, num)
        for handle in self.handles:
            handle.shared = self.shared[handle.rows.start : handle.rows.stop]
            if self.restarts:
                handle.previous_ob = [array.copy() for array in handle.shared.buffers.ob]
        self._attach(self.handles)

    def _build(self, handles: list[WorkerHandle], seeds: list[int] | None) -> list[Description]:
        for handle in handles:
            handle.adopt(self.launcher.start(handle.rows))
        try:
            self._set_up(handles, IMPORTING, lambda handle: self._load)
        except BatchEnvError as error:
            raise self.launcher.explain(error) from error.__cause__
        return self._set_up(handles, BUILDING, lambda handle: request("build", handle.rows, seeds))

    def _attach(self, handles: list[WorkerHandle]) -> None:
        self._set_up(handles, "observe", lambda handle: request("attach", self.spaces, handle.rows))

    def _set_up(
        self, handles: list[WorkerHandle], call: str, ask: Callable[[WorkerHandle], bytes]
    ) -> list[Any]:
        """Make a call that must succeed in each of ``handles``."""
        for handle in handles:
            handle.ask(next(self.tickets) | self.flags & ~SPIN, call, ask(handle))
        results: dict[WorkerHandle, Any] = {}
        while waiting := [handle for handle in handles if handle not in results]:
            waiting[0].channel.wait(waiting[0].seen, 0, CHECK_SECONDS)
            results.update((h, h.result()) for h in waiting if self._look(h))
        return [results[handle] for handle in handles]

    def _expect_alike(self, handles: list[WorkerHandle], built: list[Description]) -> None:
        for handle, found in zip(handles, built, strict=True):
            if found.num != len(handle.rows):
                raise UsageError(
                    f"make({self._placed(handle.rows)}) must build an env with "
                    f"num={len(handle.rows)}; got num={found.num}",
                    handle.rows,
                )
            expect_same_spaces(self.spaces, found, handle.rows)

    def settle(self, handles: Sequence[WorkerHandle]) -> None:
        """Wait until none of ``handles`` owes a reply."""
        for handle in handles:
            while handle.pending is not None:
                if handle.retired is None and handle.lost is None and handle.pending != OUT_OF_STEP:
                    word = handle.channel.wait(handle.seen, self.flags & SPIN, CHECK_SECONDS)
                    if word != handle.seen:
                        try:
                            handle.collect(word)
                            break
                        except BatchEnvError:
                            pass  # `check` meets it again, and deals with it
                # All of them, so that one's death is not hidden behind another's long step.
                for other in handles:
                    self.check(other)

    def check(self, handle: WorkerHandle) -> None:
        """Collect a reply if it is there, and deal with a failure if there is one."""
        if handle.retired is not None:
            raise ClosedError(f"this pool is closed: {handle.retired}. Make a new one")
        if handle.pending == OUT_OF_STEP:
            raise out_of_step()
        if handle.pending is None:
            return
        try:
            self._look(handle)
            return
        except BatchEnvError as caught:
            error = caught
        self._lose(handle, error)
        if handle.pending == STEPPING:
            self.replace(handle)
        else:
            # The caller may already be choosing an action for the observation it has. The rows
            # show their new episodes with the next step, as if that action had ended the old ones.
            handle.pending = None

    def _look(self, handle: WorkerHandle) -> bool:
        if not self.is_wanted:
            raise ClosedError("this pool is being closed")
        handle.expect_progress(self.launcher.limit(handle.pending))
        word = handle.channel.peek()
        if word != handle.seen:
            handle.collect(word)
        return handle.pending is None

    def _lose(self, handle: WorkerHandle, error: BatchEnvError) -> None:
        if handle.lost is not None:
            return
        if handle.restarts_left == 0 or not self.is_wanted:
            self.close(f"it failed with: {self.headline(error)}", report=False)
            raise error
        handle.restarts_left -= 1
        if handle.pending in ("get_info", "render"):  # they leave the observations whole
            handle.keep_ob()
        handle.lost = error.with_traceback(None)
        _log.warning(
            "restarting the worker of %s after: %s",
            name_rows(self._placed(handle.rows)),
            self._told(error),
        )
        self._stop_one(handle)

    def replace(self, handle: WorkerHandle) -> None:
        """Give a lost worker's rows a new process and new episodes."""
        while handle.lost is not None:
            lost, pending = handle.lost, handle.pending
            try:
                try:
                    self._stop_one(handle)
                    handle.lost = None
                    built = self._build([handle], spawn_seeds(None, len(handle.rows)))
                    self._expect_alike([handle], built)
                    self._attach([handle])
                    handle.cut_short(self.headline(lost))
                except BatchEnvError as error:
                    self._lose(handle, error)
                    handle.pending = pending
            except BaseException:  # after a Ctrl-C, the next call starts it over
                if handle.retired is None:
                    handle.lost, handle.pending = lost, pending
                raise

    def _placed(self, rows: range) -> range:
        """As the user numbers them. The rows of an error are shifted on their way up instead."""
        return range(rows.start + self.launcher.first_row, rows.stop + self.launcher.first_row)

    def _told(self, error: BatchEnvError) -> str:
        return str(
            BatchEnvError(error.message, [row + self.launcher.first_row for row in error.rows])
        )

    def headline(self, error: BatchEnvError) -> str:
        return self._told(error).partition("\n")[0]

    def _stop_one(self, handle: WorkerHandle) -> None:
        if handle.process in self.launcher.workers:
            self.launcher.stop([handle.process])
            self.launcher.workers.remove(handle.process)

    @property
    def is_closed(self) -> bool:
        return not self._stop.alive

    def close_one(self, handle: WorkerHandle) -> None:
        if handle.retired is None:
            _retire(handle, f"the part with {name_rows(handle.rows)} was closed")
            self._stop_one(handle)
            if all(other.retired for other in self.handles):
                self.close("its parts were closed")
            _report_close([handle])

    def close(self, reason: str, *, report: bool = True) -> None:
        """Stop every worker and let go of the memory. ``report`` raises a failure to close."""
        stepping = [handle for handle in self.handles if handle.pending == STEPPING]
        open_handles = [handle for handle in self.handles if handle.retired is None]
        for handle in open_handles:
            _retire(handle, reason)
        self._stop()
        for holder in (self, *self.handles):
            vars(holder).pop("shared", None)
        while self.on_close:
            if (callback := self.on_close.pop()()) is not None:
                callback()
        if report:
            for handle in stepping:
                handle.log_unseen_failure()
            _report_close(open_handles)


def _retire(handle: WorkerHandle, reason: str) -> None:
    handle.retired, handle.pending = reason, "close"  # pending, so that every use reaches `check`
    handle.forget_state()


def _report_close(handles: list[WorkerHandle]) -> None:
    for handle in handles:
        if handle.process.close_failure is not None:
            raise handle.process.close_failure.to_error(handle.rows)


def check_limits(timeout: object, restarts: object, workers: object = None) -> None:
    """Refuse a bad ``timeout`` or ``restarts``, wherever the rows end up."""
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError(f"timeout must be a positive number of seconds, or None; got {timeout!r}")
    if whole_number("restarts", restarts, 0) and workers == 0:
        raise UsageError("restarts needs worker processes to replace; use workers=1 or more")


def load_request(make: Callable[[range], Env], *, is_forked: bool = False) -> bytes:
    """The first message to a worker, which gives it ``make`` unless it has that already."""
    if not callable(make):
        raise UsageError(f"make must be a function from a range of rows to an Env; got {make!r}")
    if is_forked:
        return request("load", {}, None)
    try:
        return request("load", registrations.pack(), cloudpickle.dumps(make))
    except Exception as error:
        raise UnpicklableFactoryError(
            f"the function that builds the envs cannot be sent to a worker ({error}). Create that "
            "object inside the function, or give a local pool start_method='fork'"
        ) from error


_groups: weakref.WeakSet[WorkerGroup] = weakref.WeakSet()


def _retire_all() -> None:
    for group in _groups:
        for handle in group.handles:
            _retire(handle, "it belongs to the process that this one was forked from")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_retire_all)
