"""The caller's view of one worker: what it was asked, and what it has answered."""

from __future__ import annotations

import contextlib
import logging
import pickle
import time
from typing import Any

import cloudpickle
import numpy as np

from batchenv.core.info import FrameLease
from batchenv.errors import BatchEnvError, SubprocError, WorkerTimeoutError
from batchenv.pool.channel import FATAL, FLAG_BITS, INFOS, MESSAGE
from batchenv.pool.launcher import Worker
from batchenv.pool.memory import Shared, objects_in
from batchenv.pool.messages import Reply

# The longest sleep between looks at whether a worker is still alive and on time.
CHECK_SECONDS = 0.05
STEPPING = "act"
OUT_OF_STEP = "reset"  # pending, so that every use is refused until that call is made


class WorkerHandle:
    """One run of rows. Its process may be replaced after a failure."""

    process: Worker
    shared: Shared

    def __init__(self, rows: range, restarts: int) -> None:
        self.rows = rows
        self.restarts_left = restarts
        self.pending: str | None = None  # the call whose reply is still to be collected
        self.since = 0.0  # when that call was made
        self.stepped = 0.0  # when it was last asked for a step
        self.was_set = False  # whether a method has changed its state
        self.flags = 0  # of the last reply
        self.reply = Reply()
        self.infos: bytes | None = None  # sent ahead with the last step
        self.moment: FrameLease | None = None  # set while infos of the current state are out there
        self.retired: str | None = None  # why it can no longer be used
        self.lost: BatchEnvError | None = None  # why it must be replaced before its next step
        self.previous_ob: list[np.ndarray] = []  # kept only if there are restarts
        self.cut: dict[int, str] = {}  # rows whose episode a restart has just ended, and why
        self._cut_ob: list[np.ndarray] = []

    def adopt(self, process: Worker) -> None:
        self.process, self.channel = process, process.channel
        self.word = self.seen = 0

    def step(self, word: int, now: float) -> None:
        """Ask for a step. Repeating the call with the same ticket does nothing more."""
        if self.moment is not None:
            self.forget_state()
            word |= INFOS  # whoever wanted the last step's will want these
        elif word >> FLAG_BITS == self.word >> FLAG_BITS:
            word = self.word
        self.infos = None
        self.word, self.since, self.stepped, self.pending = word, now, now, STEPPING
        if self.lost is None:
            self.channel.post(word)

    def forget_state(self) -> None:
        if self.moment is not None:
            self.moment.over = True
        self.moment = self.infos = None

    def ask(self, word: int, call: str, message: bytes) -> None:
        self.channel.write_message(message)
        self.word, self.since, self.pending = word | MESSAGE, time.monotonic(), call
        self.channel.post(self.word)

    def collect(self, word: int) -> None:
        """Take in the reply ``word``."""
        if word & MESSAGE:
            try:
                self.reply = reply = pickle.loads(self.channel.read_message())
            except Exception as error:
                raise SubprocError(
                    f"cannot unpickle a worker's reply: {error!r}", self.rows
                ) from error
            if reply.failure is not None and (self.pending == STEPPING or word & FATAL):
                self.restarts_left *= not word & FATAL
                raise reply.failure.to_error(self.rows)
            if reply.objects:
                targets = objects_in(self.shared.buffers.arrays())
                for target, array in zip(targets, reply.objects, strict=True):
                    target[...] = array
            if reply.infos is not None:
                self.infos = reply.infos
        self.flags, self.seen, self.pending = word, word, None

    def result(self) -> Any:
        """What the collected call returned; or its error, raised."""
        reply, self.reply = self.reply, Reply()
        if reply.failure is not None:
            raise reply.failure.to_error(self.rows)
        return reply.value

    def needs_check(self, now: float) -> bool:
        """False for a young step with no news, which is not worth a system call."""
        is_quiet = self.pending == STEPPING and self.lost is None and not self.channel.hung_up
        return not is_quiet or self.channel.peek() != self.seen or now - self.since > CHECK_SECONDS

    def expect_progress(self, timeout: float | None) -> None:
        """Raise if the reply can no longer come, or is overdue."""
        if self.lost is not None:
            raise self.lost
        gone = self.channel.hung_up or self.process.has_exited()
        if self.channel.peek() != self.seen:
            return
        if gone:
            raise SubprocError(f"the worker {self.process.fate()} during {self.pending}", self.rows)
        if timeout is not None and time.monotonic() - self.since > timeout:
            raise WorkerTimeoutError(
                f"{self.pending} did not return within the timeout of {timeout:g} s. "
                "If the env is that slow, raise timeout=",
                self.rows,
            )
        self.channel.post(self.word)  # in case a Ctrl-C came between noting it and posting it

    def log_unseen_failure(self) -> None:
        """After a close that came before the last step's reply was collected."""
        word, message = self.process.last_reply
        if word >> FLAG_BITS == self.word >> FLAG_BITS and word & MESSAGE:
            with contextlib.suppress(Exception):
                error = pickle.loads(message).failure.to_error(self.rows)
                logging.getLogger("batchenv").warning("the last step failed: %s", str(error))

    def keep_ob(self) -> None:
        """Save the observations before a call that changes them: it may die half way through."""
        if self.lost is None:
            for kept, current in zip(self.previous_ob, self.shared.buffers.ob, strict=False):
                kept[...] = current

    def cut_short(self, reason: str) -> None:
        """Show every row as truncated, with the last observation that was complete."""
        self.cut = dict.fromkeys(range(len(self.rows)), reason)
        self._cut_ob = [array.copy() for array in self.previous_ob]
        self.show_cut()

    def show_cut(self) -> None:
        buffers, rows = self.shared.buffers, list(self.cut)
        buffers.cut_short(rows)
        for last, seen in zip(buffers.last_ob, self._cut_ob, strict=True):
            last[rows] = seen[rows]


def request(method: str, *args: Any) -> bytes:
    """A message that calls ``method`` on the worker's ``EnvRunner``."""
    return cloudpickle.dumps((method, args))  # type: ignore[no-any-return]
