"""The keys that all of a server's clients hold, between the I/O thread and the game's."""

from __future__ import annotations

import collections
import threading
from collections.abc import Hashable

from batchenv.remote.events import KeyEvent

_MAX_KEYS = 256  # down at once
_MAX_STEPS = 1024  # that wait in synchronous mode


class Keyboard:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._down: dict[tuple[Hashable, int], None] = {}
        self._tapped: dict[int, None] = {}
        self.steps: collections.deque[list[int]] = collections.deque()

    def change(self, source: Hashable, event: KeyEvent) -> bool:
        """Gives whether a key that was down has come up."""
        with self._lock:
            if not event.down:
                was_down = (source, event.keysym) in self._down
                self._down.pop((source, event.keysym), None)
                return was_down
            if len(self._down) < _MAX_KEYS and len(self._tapped) < _MAX_KEYS:
                self._down[source, event.keysym] = self._tapped[event.keysym] = None
            return False

    def forget(self, source: Hashable) -> None:
        with self._lock:
            self._down = {key: None for key in self._down if key[0] is not source}

    def take(self) -> list[int]:
        """The keys that are down, or have been pressed since the last take; oldest first."""
        with self._lock:
            keys = {**dict.fromkeys(code for _, code in self._down), **self._tapped}
            self._tapped = {}
            return list(keys)

    def queue_step(self) -> None:
        if len(self.steps) < _MAX_STEPS:
            self.steps.append(self.take())
