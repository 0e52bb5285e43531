"""The caller's record of one worker: its state, its latest request and its latest reply."""

from __future__ import annotations

import contextlib
import enum
import logging
import pickle
import threading
import time
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from batchenv.core.progress import Progress
from batchenv.errors import BatchEnvError, SubprocError, WorkerTimeoutError
from batchenv.pool.change_log import ChangeLog
from batchenv.pool.flags import BROKEN, FAILED, FATAL, FLAG_BITS, LOGGED, MESSAGE, RETRY
from batchenv.pool.launcher import Worker
from batchenv.pool.memory import Shared, objects_in
from batchenv.pool.messages import Reply
from batchenv.pool.shown_rows import ShownRows
from batchenv.system.interrupts import Uninterrupted
from batchenv.system.timeouts import CHECK_SECONDS, Timeout


class WorkerState(enum.Enum):
    """The state of a worker. Only its handle changes this."""

    READY = enum.auto()  # no reply is pending
    STEPPING = enum.auto()
    RESETTING = enum.auto()
    CALLING = enum.auto()  # any other request
    RESET_ANSWERED = enum.auto()  # it has replied, but the outcome depends on the other workers
    STALLED = enum.auto()  # a recorder in it could not write, so the step or reset is unfinished
    LOST = enum.auto()  # it died between steps, and its rows keep their last results
    RESTARTING = enum.auto()  # a step or a reset is waiting for the replacement worker
    OUT_OF_STEP = enum.auto()  # only a reset of every row can recover from this
    RETIRED = enum.auto()


# Every step reads these, and a global is faster to look up than an enum member.
READY, STEPPING, CALLING = WorkerState.READY, WorkerState.STEPPING, WorkerState.CALLING
_OWING_A_REPLY = (WorkerState.STEPPING, WorkerState.RESETTING, WorkerState.CALLING)
_EXTRAS = MESSAGE | LOGGED
_FLAGS = (1 << FLAG_BITS) - 1


@dataclass
class SharedReset:
    """A reset that has been sent to ``handles``.

    If it succeeds in all of them, it is counted in ``progress``, which counts the calls that have
    changed the rows. That is ``None`` for a reset that wrappers are not to be told of.
    """

    handles: list[WorkerHandle]
    progress: Progress | None


class WorkerHandle:
    """The caller's handle on the worker for a range of rows. It outlives a worker's restart."""

    worker: Worker
    shared: Shared

    def __init__(self, rows: range, restarts: int) -> None:
        self.rows = rows
        self.restarts_left = restarts
        self.lock = threading.RLock()
        self.progress = Progress()
        self.shown: ShownRows | None = None  # only if there are restarts
        self.changes = ChangeLog()  # also used only if there are restarts
        self.state = READY
        self.has_pending_rows = True  # as in `Backend`
        self.why_retired = ""
        self.loss: BatchEnvError | None = None  # the worker's failure, until it is replaced

        # The latest request.
        self.call = ""  # its name, for error messages
        self.message = b""
        self.reset: SharedReset | None = None
        self._reset_mask = np.zeros(0, bool)
        self._needs_mending = False  # whether the worker was out of step before this reset
        self._unfinished = STEPPING  # what a stall or a restart has interrupted
        self._unfinished_request = 0, "", b""
        self._since = 0.0
        self._timeout: tuple[int, float | None, Timeout] | None = None
        self.stepped_at = 0.0

        # The latest reply.
        self.flags = 0
        self.reply = Reply()
        self.infos: bytes | None = None  # pickled, and kept until the rows change
        self.wants_infos = 0  # INFOS if the caller has read infos since the last step
        self.lost_inside: np.ndarray | None = None  # the `lost_rows` of a pool in the worker

    def adopt(self, worker: Worker) -> None:
        self.worker = worker
        self.channel = worker.channel
        self.word = self.seen = 0

    # Requests.

    def step(self, word: int, now: float) -> None:
        """Request a step. If a Ctrl-C interrupts this, it is safe to call again at once."""
        self.progress.moves += 1
        self.infos = self.lost_inside = None
        self.call = "act"
        self._since = self.stepped_at = now
        word |= self.wants_infos
        if self.shown is not None and (self.loss is not None or self.shown.stale.any()):
            self._unfinished = STEPPING
            self.state = WorkerState.RESTARTING
            return
        if word & MESSAGE:
            self._write_once(word, self.message)
        self.word = word
        self.state = STEPPING
        self.channel.post(self.word)

    def start_reset(self, word: int, message: bytes, mask: np.ndarray, reset: SharedReset) -> None:
        """Request a reset of the rows of ``mask``, if any. This is also safe to call again."""
        if mask.any():
            self.infos = None
            if reset.progress is not None:
                self.progress.moves += 1
        if self.state is WorkerState.OUT_OF_STEP:
            self._needs_mending = True
        self.reset = reset
        self.reply = Reply()
        self._reset_mask = mask
        self._unfinished_request = word, "callmethod('restart')", message
        if self.loss is None:
            self._send(WorkerState.RESETTING, *self._unfinished_request)
        elif mask.any():
            self._unfinished = WorkerState.RESETTING
            self.state = WorkerState.RESTARTING

    def start_call(self, word: int, call: str, message: bytes) -> None:
        self._send(WorkerState.CALLING, word, call, message)

    def start_set_up(self, word: int, call: str, message: bytes) -> None:
        """Send a set-up request to a new worker, without changing ``state``."""
        self._send(self.state, word, call, message)

    def _send(self, state: WorkerState, word: int, call: str, message: bytes) -> None:
        word |= MESSAGE
        self._write_once(word, message)
        self.call = call
        self.message = message
        self._since = time.monotonic()
        self.word = word
        self.state = state
        self.channel.post(word)

    def _write_once(self, word: int, message: bytes) -> None:
        # If this request is a repeat after a Ctrl-C, writing again could overwrite its reply.
        if self.word != word:
            self.channel.write_message(message)

    def retry(self, ticket: int) -> None:
        """Have a stalled worker finish its step or reset."""
        with Uninterrupted():
            if self.word & MESSAGE:
                self.channel.write_message(self.message)
            self.word = ticket | self.word & _FLAGS | RETRY
            self.state = self._unfinished
            self.channel.post(self.word)

    # Replies.

    @property
    def owes_a_reply(self) -> bool:
        return self.state in _OWING_A_REPLY

    def collect(self, word: int) -> None:
        """Process the reply ``word``. Raise its failure, if the worker cannot go on after it."""
        if word & _EXTRAS:
            if word & LOGGED:
                self.worker.relay_logs()
            if word & MESSAGE:
                self._read_message(word)
        if self.state is STEPPING and not word & FAILED:
            self.wants_infos = 0
            if self.shown is not None:
                with Uninterrupted():
                    self.shown.move_on(np.ones(len(self.rows), bool))
            state = READY
        else:
            state = self._state_after(word)
        # If this is interrupted before the last line below, the reply is collected again.
        self.flags = word
        self.seen, self.state = word, state

    def _read_message(self, word: int) -> None:
        try:
            self.reply = reply = pickle.loads(self.channel.read_message())
        except Exception as error:
            raise SubprocError(f"cannot unpickle a worker's reply: {error!r}", self.rows) from error
        if reply.objects:
            targets = objects_in(self.shared.buffers.arrays())
            for target, array in zip(targets, reply.objects, strict=True):
                target[...] = array
        if reply.infos is not None:
            self.infos = reply.infos
        if self.state is STEPPING:
            self.lost_inside = reply.lost

    def _state_after(self, word: int) -> WorkerState:
        """Return the worker's state after any reply other than that of a successful step."""
        if word & FATAL:
            self.restarts_left = 0
            raise self.failure()
        if word & RETRY and self.state in (STEPPING, WorkerState.RESETTING):
            self._unfinished = self.state
            return WorkerState.STALLED
        if self.state is STEPPING and (self.restarts_left or not word & BROKEN):
            raise self.failure()
        if self.state is WorkerState.RESETTING:
            return WorkerState.RESET_ANSWERED
        if not self.owes_a_reply:  # it is being set up
            return self.state
        if word & BROKEN:
            return WorkerState.OUT_OF_STEP
        if self.shown is not None:
            self.shown.update()
        return READY

    def end_reset(self, has_failed_anywhere: bool) -> None:
        """Update the state, now that every worker has replied to the reset."""
        self.reset = None
        if self.state is not WorkerState.RESET_ANSWERED:
            return
        has_moved = self.reply.failure is None and bool(self._reset_mask.any())
        # The layers above never see a reset that raises, although these rows may have been reset.
        if self.flags & BROKEN or (has_failed_anywhere and (has_moved or self._needs_mending)):
            self.state = WorkerState.OUT_OF_STEP
            return
        if self.shown is not None:
            self.shown.move_on(self._reset_mask & has_moved)
        self._needs_mending = False
        self.state = READY

    def failure(self) -> BatchEnvError:
        """Return the error in the last reply."""
        assert self.reply.failure is not None
        return self.reply.failure.to_error(self.rows)

    def result(self) -> Any:
        """Return the result of the collected call, or raise its error."""
        reply = self.reply
        self.reply = Reply()
        if reply.failure is not None:
            raise reply.failure.to_error(self.rows)
        return reply.value

    def needs_check(self, now: float) -> bool:
        """Return False for a recent step with no reply yet, which is not worth a system call."""
        is_quiet = self.state is STEPPING and not self.channel.hung_up
        return not is_quiet or self.channel.peek() != self.seen or now - self._since > CHECK_SECONDS

    def poll(self, limit: float | None) -> bool:
        """Collect the reply and return True if it has come. Raise on a death or a timeout."""
        is_gone = self.channel.hung_up or self.worker.has_exited()
        self.worker.relay_logs()
        word = self.channel.peek()
        if word != self.seen:
            self.collect(word)
            return True
        if is_gone:
            raise SubprocError(f"the worker {self.worker.fate()} during {self.call}", self.rows)
        if self._timeout is None or self._timeout[:2] != (self.word, limit):
            self._timeout = self.word, limit, Timeout(limit)
        if self._timeout[2].has_run_out():
            raise WorkerTimeoutError(
                f"{self.call} did not return within the timeout of {limit:g} s. "
                "If the env is that slow, raise timeout=",
                self.rows,
            )
        self.channel.post(self.word)  # in case a Ctrl-C came before the request was posted
        return False

    # Restarts and shutdown.

    def lose(self, error: BatchEnvError) -> None:
        """Record that the worker has failed, and use up one restart."""
        with Uninterrupted():
            self.restarts_left -= 1
            self.loss = error.with_traceback(None)
            self.reply = Reply()
            if self.state is STEPPING or (
                self.state is WorkerState.RESETTING and self._reset_mask.any()
            ):
                self._unfinished = self.state
                self.state = WorkerState.RESTARTING
            elif self.state is not WorkerState.RESTARTING:
                # The caller may already be choosing an action for the observation that it has. So
                # the new episodes appear with the next step, as if that step had ended the old
                # ones.
                self.state = WorkerState.LOST

    def resume(self, ticket: int, reason: str) -> None:
        """Continue the interrupted step or reset, now that the worker has been replaced."""
        assert self.shown is not None
        with Uninterrupted():
            if self.loss is not None:
                self.shown.note_new_worker(reason)
                self.loss = self.infos = None
            if self._unfinished is STEPPING:
                self.shown.cut_every_row()
                self.state = READY
            else:
                word, call, message = self._unfinished_request
                self._send(WorkerState.RESETTING, ticket | word & _FLAGS, call, message)

    def lost_rows(self) -> np.ndarray | None:
        """Return a mask of the rows whose last step was lost to a restart, or ``None``."""
        if self.shown is not None and self.shown.reason:
            return self.shown.lost.copy()
        return self.lost_inside

    def retire(self, reason: str) -> None:
        self.why_retired = reason
        self.state = WorkerState.RETIRED
        self.progress.moves += 1  # this makes every unread frame stale
        self.infos = self.reset = None

    def log_unseen_failure(self) -> None:
        """Log the last step's error, if the pool was closed before its reply was collected."""
        word, message = self.worker.last_reply
        if word >> FLAG_BITS == self.word >> FLAG_BITS and word & FAILED:
            with contextlib.suppress(Exception):
                error = pickle.loads(message).failure.to_error(self.rows)
                logging.getLogger("batchenv").warning("the last step failed: %s", str(error))


def request(method: str, *args: Any) -> bytes:
    """Return a message that calls ``method`` on the worker's ``EnvRunner``."""
    return cloudpickle.dumps((method, args))  # type: ignore[no-any-return]
