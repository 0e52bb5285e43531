"""The channel between the caller and one worker: one request at a time, then its reply.

All the state is in a small shared file. It holds each side's latest *word* (an integer with a
ticket number and flags), and the message that goes with the word. The *bell* carries no data. It
only wakes a sleeping side, or reports that the other process is gone. Posting and reading can
therefore be repeated safely, which makes a Ctrl-C harmless at any instant.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence

from batchenv.pool import memory
from batchenv.system.host import host

# A worker's stages of shutdown. They tell the caller how long to wait for its exit.
SERVING, CLOSING, CLOSED, CLOSE_FAILED = range(4)

SPIN_SECONDS = 0.001
_SPINS_BEFORE_THE_CLOCK = (None,) * 4

# Each side writes to a cache line of its own.
_WORD, _ASLEEP, _LENGTH, _STAGE = range(4)
_SIDE_WORDS = 16
_HEADER_BYTES = 4096

# Acquiring and releasing a lock is Python's only memory barrier. On x86, acquiring one after a
# store is enough. Other processors also reorder loads, and stores among themselves. Each barrier
# uses a new lock, since a Ctrl-C could leave a shared one held for ever.
_new_lock = threading.Lock
_WEAKLY_ORDERED = not host.IS_X86
_give_way = host.give_way


def _fence() -> None:
    """Issue a full memory barrier: no load or store moves across a release and an acquire."""
    lock = _new_lock()
    lock.acquire()
    lock.release()
    lock.acquire()


class Channel:
    """One end of the channel. The code that creates it must close the file and the bell."""

    def __init__(self, file: int, bell: host.Bell, *, is_worker: bool) -> None:
        self._file = file
        self._bell = bell
        self.ring = bell.ring
        words = memory.map_file(file, _HEADER_BYTES, create=not is_worker).data.cast("q")
        sides = words[:_SIDE_WORDS], words[_SIDE_WORDS:]
        self._mine = sides[is_worker]
        self._theirs = sides[not is_worker]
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

    def peek(self) -> int:
        """Return the other side's latest word."""
        word = self._theirs[_WORD]
        if _WEAKLY_ORDERED:
            _fence()
        return word

    def wait(self, seen: int, spin: int, seconds: float | None) -> int:
        """Wait until the other side's word differs from ``seen``, and return its latest word.

        The wait also ends after ``seconds``. With ``seconds=None``, only the bell or a hang-up ends
        it.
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
            if self._doze(seen) and self._bell.sleep(seconds):
                self.hung_up = True
            self._mine[_ASLEEP] = 0
        return self.peek() if _WEAKLY_ORDERED else theirs[_WORD]

    def _doze(self, seen: int) -> bool:
        """Mark this side as asleep, and return True if the other side's word is still ``seen``."""
        self._mine[_ASLEEP] = 1
        _new_lock().acquire()
        if _WEAKLY_ORDERED:
            _fence()
        return self._theirs[_WORD] == seen

    def write_message(self, data: bytes) -> None:
        host.write_at(self._file, data, _HEADER_BYTES)
        self._mine[_LENGTH] = len(data)

    def read_message(self) -> bytes:
        return host.read_at(self._file, self._theirs[_LENGTH], _HEADER_BYTES)

    def set_stage(self, stage: int) -> None:
        self._mine[_STAGE] = stage

    def their_stage(self) -> int:
        return self._theirs[_STAGE]

    def hang_up(self) -> None:
        """Tell the other side to finish. Its last message can still be read."""
        self._bell.hang_up()

    def unmap(self) -> None:
        self._mine = self._theirs = memoryview(bytearray(8 * _SIDE_WORDS)).cast("q")

    @staticmethod
    def refresh(channels: Sequence[Channel]) -> None:
        """Update what ``peek`` returns. Shared memory is always current, so this does nothing."""

    @staticmethod
    def wait_for_any(waits: Sequence[tuple[Channel, int]], seconds: float) -> None:
        """Sleep until any channel's word differs from the one paired with it, or ``seconds``."""
        bells = [channel._bell for channel, _ in waits]
        may_sleep = all(channel._doze(seen) for channel, seen in waits)
        hung_up = host.Bell.sleep_on_any(bells, seconds) if may_sleep else []
        for channel, _ in waits:
            channel._mine[_ASLEEP] = 0
            if channel._bell in hung_up:
                channel.hung_up = True
