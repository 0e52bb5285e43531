"""The line between the caller and one worker: one request at a time, then its reply.

What is true lives in a small shared file: each side's latest word (a ticket number and flags), and
the message that goes with it. A pipe in each direction is only a doorbell for a side that has gone
to sleep, and its end-of-file tells that the other process is gone. Posting and reading can
therefore be repeated, which is what makes a Ctrl-C at any instant harmless.
"""

from __future__ import annotations

import contextlib
import os
import select
import threading
import time
from collections.abc import Sequence

from batchenv.pool import memory

# A worker's stages, by which the caller knows how long to wait for its exit.
SERVING, CLOSING, CLOSED, CLOSE_FAILED = range(4)

SPIN_SECONDS = 0.001
_SPINS_BEFORE_THE_CLOCK = (None,) * 4

# Each side writes to a cache line of its own.
_WORD, _ASLEEP, _LENGTH, _STAGE = range(4)
_SIDE_WORDS = 16
_HEADER_BYTES = 4096

# Taking and releasing a lock is Python's only memory barrier. On x86, taking one after a store is
# enough; other processors also reorder loads, and stores among themselves. Each barrier is a new
# lock, since a Ctrl-C could leave a shared one held for ever.
_new_lock = threading.Lock
_WEAKLY_ORDERED = not hasattr(os, "uname") or os.uname().machine not in ("x86_64", "amd64")
_give_way = getattr(os, "sched_yield", lambda: time.sleep(0))


def _fence() -> None:
    """A release and then an acquire, across which no load or store moves."""
    lock = _new_lock()
    lock.acquire()
    lock.release()
    lock.acquire()


def open_ends() -> tuple[list[int], list[int]]:
    """The descriptors for the caller and for the worker: a ``Channel``'s, and then the log's."""
    with contextlib.ExitStack() as undo:

        def own(*fds: int) -> tuple[int, ...]:
            for fd in fds:
                undo.callback(os.close, fd)
            return fds

        (file,) = own(memory.open_file())
        memory.reserve(file, _HEADER_BYTES)
        (twin,) = own(os.dup(file))
        down, up, lifeline, log = (own(*os.pipe()) for _ in range(4))
        undo.pop_all()
    return [file, up[0], down[1], lifeline[1], log[0]], [twin, down[0], up[1], lifeline[0], log[1]]


class Channel:
    """One end of the line. It owns its descriptors."""

    def __init__(self, fds: Sequence[int], *, is_worker: bool) -> None:
        self._open = list(fds)
        self._file, self._bell_in, self._bell_out, self.lifeline = fds
        os.set_blocking(self._bell_out, False)
        words = memory.map_file(self._file, _HEADER_BYTES).data.cast("q")
        sides = words[:_SIDE_WORDS], words[_SIDE_WORDS:]
        self._mine = sides[is_worker]
        self._theirs = sides[not is_worker]
        self._poll = select.poll()
        self._poll.register(self._bell_in, select.POLLIN)
        self.hung_up = False

    def post(self, word: int) -> None:
        if _WEAKLY_ORDERED:
            _fence()
        self._mine[_WORD] = word
        _new_lock().acquire()
        if _WEAKLY_ORDERED:
            _fence()
        if self._theirs[_ASLEEP]:
            self.ring()

    def ring(self) -> None:
        """Wake the other side, or cut its next sleep short."""
        try:  # noqa: SIM105 (suppress() would double the cost)
            os.write(self._bell_out, b"\0")
        except OSError:
            pass  # it has rung plenty already, or they are gone, which a wait will find

    def peek(self) -> int:
        """The other side's latest word."""
        word = self._theirs[_WORD]
        if _WEAKLY_ORDERED:
            _fence()
        return word

    def wait(self, seen: int, spin: int, seconds: float | None) -> int:
        """Wait until the other side's word is no longer ``seen``, or a while; give the word.

        With ``seconds=None``, only the bell or a hang-up ends the sleep.
        """
        theirs = self._theirs
        if spin and theirs[_WORD] == seen:
            # Yielding hands the core straight to the process that shares it, if there is one.
            for _ in _SPINS_BEFORE_THE_CLOCK:
                _give_way()
                if theirs[_WORD] != seen:
                    break
            else:
                deadline = time.perf_counter() + SPIN_SECONDS
                while theirs[_WORD] == seen and time.perf_counter() < deadline:
                    _give_way()
        if theirs[_WORD] == seen:
            if self._doze(seen) and (seconds is None or self._poll.poll(seconds * 1000)):
                self.hung_up = not os.read(self._bell_in, 256)
            self._mine[_ASLEEP] = 0
        return self.peek() if _WEAKLY_ORDERED else theirs[_WORD]

    def _doze(self, seen: int) -> bool:
        """Ask for the bell, and tell whether there is still reason to sleep."""
        self._mine[_ASLEEP] = 1
        _new_lock().acquire()
        if _WEAKLY_ORDERED:
            _fence()
        return self._theirs[_WORD] == seen

    def write_message(self, data: bytes) -> None:
        memory.write_at(self._file, data, _HEADER_BYTES)
        self._mine[_LENGTH] = len(data)

    def read_message(self) -> bytes:
        return memory.read_at(self._file, self._theirs[_LENGTH], _HEADER_BYTES)

    def set_stage(self, stage: int) -> None:
        self._mine[_STAGE] = stage

    def their_stage(self) -> int:
        return self._theirs[_STAGE]

    def hang_up(self) -> None:
        """Tell the other side to finish. Its last message can still be read."""
        if self._bell_out in self._open:
            self._open.remove(self._bell_out)
            os.close(self._bell_out)

    def close(self) -> None:
        self._mine = self._theirs = memoryview(bytearray(8 * _SIDE_WORDS)).cast("q")
        while self._open:
            os.close(self._open.pop())

    @staticmethod
    def refresh(channels: Sequence[Channel]) -> None:
        """Bring what ``peek`` gives up to date, which in shared memory it always is."""

    @staticmethod
    def wait_for_any(waits: Sequence[tuple[Channel, int]], seconds: float) -> None:
        """Sleep until a channel has a word other than the one given with it, or a while."""
        poll = select.poll()
        for channel, _ in waits:
            poll.register(channel._bell_in, select.POLLIN)
        rung = dict(poll.poll(seconds * 1000)) if all(c._doze(seen) for c, seen in waits) else {}
        for channel, _ in waits:
            channel._mine[_ASLEEP] = 0
            if channel._bell_in in rung:
                channel.hung_up = not os.read(channel._bell_in, 256)
