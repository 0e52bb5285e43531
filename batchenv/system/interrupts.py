"""Keeps a Ctrl-C from landing in the middle of work that must be done whole."""

from __future__ import annotations

import signal
import sys
from typing import Any

# The signal module's wrappers look each handler up in an enum, at 10 us a call.
_signals: Any = sys.modules.get("_signal", signal)
_SIGINT = int(signal.SIGINT)


class Uninterrupted:
    """Holds back the first Ctrl-C until the block is over. A second one gets through."""

    __slots__ = ("_handler", "_press")

    def __enter__(self) -> None:
        self._press: tuple[Any, ...] = ()
        self._handler = handler = _signals.getsignal(_SIGINT)
        if type(handler) is Uninterrupted or not callable(handler):
            self._handler = None  # an outer block holds it already, or it raises nothing
            return
        try:
            _signals.signal(_SIGINT, self)
        except ValueError:
            self._handler = None  # only the main thread gets a Ctrl-C

    def __call__(self, *press: Any) -> None:
        if self._press:
            self._handler(*press)
        self._press = press

    def __exit__(self, *exc_info: object) -> None:
        if self._handler is not None:
            _signals.signal(_SIGINT, self._handler)
            if self._press:
                self._handler(*self._press)
