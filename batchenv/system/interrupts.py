"""Keeps a Ctrl-C from landing in the middle of work that must be done whole."""

from __future__ import annotations

import ctypes
import signal
import sys
from typing import Any

# The signal module's wrappers look each handler up in an enum, at 10 us a call.
_signals: Any = sys.modules.get("_signal", signal)
_SIGINT = int(signal.SIGINT)
# It returns the address of the C function that the system calls for a signal.
_handler_in_system = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(
    ("PyOS_getsig", ctypes.pythonapi)
)
_pythons_own: int | None = None  # the one by which Python calls its handlers, once that is known


def _has_pythons_handler() -> bool:
    """Return False if C code has installed a handler for SIGINT, which Python could not put
    back."""
    global _pythons_own
    if _pythons_own is None:
        # A signal that nobody handles is borrowed for a moment, to see what Python installs.
        spare = next(x for x in reversed(range(1, 32)) if _is_unhandled(x))
        _signals.signal(spare, lambda *_: None)
        _pythons_own = _handler_in_system(spare)
        _signals.signal(spare, _signals.SIG_DFL)
    return bool(_handler_in_system(_SIGINT) == _pythons_own)


def _is_unhandled(number: int) -> bool:
    return number in signal.valid_signals() and not _handler_in_system(number)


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
            if _handler_in_system(_SIGINT) == _pythons_own or _has_pythons_handler():
                _signals.signal(_SIGINT, self)
            else:
                self._handler = None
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
