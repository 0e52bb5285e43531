"""Keeps a Ctrl-C from landing in the middle of a write."""

from __future__ import annotations

import signal
import sys
import threading
from typing import Any

# The signal module's wrappers look each handler up in an enum, at 10 us a call.
_signals: Any = sys.modules.get("_signal", signal)


class Uninterrupted:
    """Holds back the first Ctrl-C until the block is over. A second one gets through."""

    def __enter__(self) -> None:
        self._held: tuple[Any, ...] = ()
        self._handler: Any = None
        if threading.current_thread() is threading.main_thread() and callable(
            _signals.getsignal(signal.SIGINT)
        ):
            self._handler = _signals.signal(signal.SIGINT, self._hold)

    def _hold(self, *arguments: Any) -> None:
        if self._held:
            self._handler(*arguments)
        self._held = arguments

    def __exit__(self, *exc_info: object) -> None:
        if self._handler is not None:
            _signals.signal(signal.SIGINT, self._handler)
            if self._held:
                self._handler(*self._held)
