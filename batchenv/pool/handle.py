"""The caller's view of one worker: what it was asked, and what it has answered."""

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
    """Where a worker stands. Only its handle changes this."""

    READY = enum.auto()  # it owes no reply
    STEPPING = enum.auto()
    RESETTING = enum.auto()
    CALLING = enum.auto()  # any other request
    RESET_ANSWERED = enum.auto()  # what the reset comes to depends on the other workers too
    STALLED = enum.auto()  # a recorder in it could not write, and the step or reset is unfinished
    LOST = enum.auto()  # it has died between steps, and its rows show what they showed
    RESTARTING = enum.auto()  # a step or a reset is waiting for its successor
    OUT_OF_STEP = enum.auto()  # only a reset of every row will do
    RETIRED = enum.auto()


# A step asks for these, and a global is quicker than a member.
READY, STEPPING, CALLING = WorkerState.READY, WorkerState.STEPPING, WorkerState.CALLING
_OWING_A_REPLY = (WorkerState.STEPPING, WorkerState.RESETTING, WorkerState.CALLING)
_EXTRAS = MESSAGE | LOGGED
_FLAGS = (1 << FLAG_BITS) - 1


@dataclass
class SharedReset:
    """A reset that has been sent to ``handles``. ``progress``, if it is a move, counts it if all
    of them do it."""

    handles: list[WorkerHandle]
    progress: Progress | None


class WorkerHandle:
    """One run of rows, whose worker may be replaced after a failure."""

    worker: Worker
    shared: Shared

    def __init__(self, rows: range, restarts: int) -> None:
        self.rows = rows
        self.restarts_left = restarts
        self.lock = threading.RLock()
        self.progress = Progress()
        self.shown: ShownRows | None = None  # only if there are restarts
        self.changes = ChangeLog()  # it too is used only if there are restarts
        self.state = READY
        self.has_pending_rows = True  # as in `Backend`
        self.why_retired = ""
        self.loss: BatchEnvError | None = None  # what became of the worker, until it is replaced

        # The latest request.
        self.call = ""  # its name, for messages
        self.message = b""
        self.reset: SharedReset | None = None
        self._reset_mask = np.zeros(0, bool)
        self._needs_mending = False  # it was out of step before this reset
        self._unfinished = STEPPING  # what a stall or a restart has interrupted
        self._unfinished_request = 0, "", b""
        self._since = 0.0
        self._timeout: tuple[int, float | None, Timeout] | None = None
        self.stepped_at = 0.0

        # The latest reply.
        self.flags = 0
        self.reply = Reply()
        self.infos: bytes | None = None  # pickled, and kept until the rows move
        self.wants_infos = 0  # INFOS, if they have been asked for since the last step
        self.lost_inside: np.ndarray | None = None  # the `lost_rows` of a pool in the worker

    def adopt(self, worker: Worker) -> None:
        self.worker = worker
        self.channel = worker.channel
        self.word = self.seen = 0

    # Requests.

    def step(self, word: int, now: float) -> None:
        """Ask for a step. If a Ctrl-C cuts this short, it may be called again at once."""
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
        """Ask for a reset of the rows of ``mask``, which may be none. It too may be repeated."""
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
        """A request to a new worker, which leaves the state as it is."""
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
        # If this request is being repeated after a Ctrl-C, its reply may already be in that place.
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
        """Take in the reply ``word``. If that is a failure which costs the worker, raise it."""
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
        # Until the last of these lines, the reply would be collected again.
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
        """Where the worker stands after any reply but that of a step which has succeeded."""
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
        """Every worker has answered the reset."""
        self.reset = None
        if self.state is not WorkerState.RESET_ANSWERED:
            return
        has_moved = self.reply.failure is None and bool(self._reset_mask.any())
        # No layer above hears of a reset that raises, though these rows may have had theirs.
        if self.flags & BROKEN or (has_failed_anywhere and (has_moved or self._needs_mending)):
            self.state = WorkerState.OUT_OF_STEP
            return
        if self.shown is not None:
            self.shown.move_on(self._reset_mask & has_moved)
        self._needs_mending = False
        self.state = READY

    def failure(self) -> BatchEnvError:
        """The error in the last reply."""
        assert self.reply.failure is not None
        return self.reply.failure.to_error(self.rows)

    def result(self) -> Any:
        """What the collected call returned; or its error, raised."""
        reply = self.reply
        self.reply = Reply()
        if reply.failure is not None:
            raise reply.failure.to_error(self.rows)
        return reply.value

    def needs_check(self, now: float) -> bool:
        """False for a young step with no news, which is not worth a system call."""
        is_quiet = self.state is STEPPING and not self.channel.hung_up
        return not is_quiet or self.channel.peek() != self.seen or now - self._since > CHECK_SECONDS

    def poll(self, limit: float | None) -> bool:
        """Collect the reply, if it has come. Raise if it cannot come, or not within ``limit``."""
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
        self.channel.post(self.word)  # in case a Ctrl-C came between noting it and posting it
        return False

    # Restarts, and the end.

    def lose(self, error: BatchEnvError) -> None:
        """The worker has failed, and a restart is spent on it."""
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
                # The caller may already be choosing an action for the observation that it has. The
                # rows show their new episodes with the next step, as if it had ended the old ones.
                self.state = WorkerState.LOST

    def resume(self, ticket: int, reason: str) -> None:
        """There is a live worker again, so go on with what the restart has interrupted."""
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
        """The rows that got a new worker in place of the last step."""
        if self.shown is not None and self.shown.reason:
            return self.shown.lost.copy()
        return self.lost_inside

    def retire(self, reason: str) -> None:
        self.why_retired = reason
        self.state = WorkerState.RETIRED
        self.progress.moves += 1  # which ends the lease of every frame
        self.infos = self.reset = None

    def log_unseen_failure(self) -> None:
        """After a close that came before the last step's reply was collected."""
        word, message = self.worker.last_reply
        if word >> FLAG_BITS == self.word >> FLAG_BITS and word & FAILED:
            with contextlib.suppress(Exception):
                error = pickle.loads(message).failure.to_error(self.rows)
                logging.getLogger("batchenv").warning("the last step failed: %s", str(error))


def request(method: str, *args: Any) -> bytes:
    """A message that calls ``method`` on the worker's ``EnvRunner``."""
    return cloudpickle.dumps((method, args))  # type: ignore[no-any-return]
