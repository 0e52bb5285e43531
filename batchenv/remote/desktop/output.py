"""The lines that a program prints."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Callable

_LONGEST_LINE = 1 << 16
_MAX_BYTES = 1 << 20  # at one read; a program that prints faster waits


class Output:
    """A line that ``ends`` the episode is the last of its stream, and is kept in ``ending``: the
    other stream may still hold lines that were printed before it."""

    def __init__(self, fds: list[int], ends: Callable[[str], bool] = lambda line: False) -> None:
        self.ending: str | None = None
        self._ends, self._ended = ends, set[int]()
        self._rests = dict.fromkeys(fds, b"")
        self._recent: collections.deque[str] = collections.deque(maxlen=5)
        for fd in fds:
            os.set_blocking(fd, False)

    def read(self, is_last: bool = False) -> list[str]:
        """The new whole lines; and with ``is_last``, one that lacks its end."""
        texts: list[str] = []
        for fd, data in self._rests.items():
            with contextlib.suppress(BlockingIOError):
                while len(data) < _MAX_BYTES and (more := os.read(fd, 1 << 16)):
                    data += more
            *whole, rest = (data + b"\n" if is_last and data else data).split(b"\n")
            self._rests[fd] = rest[:_LONGEST_LINE]
            for line in () if fd in self._ended else whole:
                if self._ends(text := line[:_LONGEST_LINE].decode(errors="replace").strip()):
                    self.ending = text
                    self._ended.add(fd)
                    break
                texts.append(text)
        self._recent += filter(None, texts)
        return texts

    def last_words(self) -> str:
        self.read(is_last=True)
        return f", after printing {' | '.join(self._recent)[-500:]!r}" if self._recent else ""

    def close(self) -> None:
        while self._rests:
            os.close(self._rests.popitem()[0])
