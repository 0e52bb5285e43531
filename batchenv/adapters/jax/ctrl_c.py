"""Detects a Ctrl-C from any thread.

Python runs signal handlers only in its main thread, which may be blocked inside XLA for the whole
of a ``scan``. But Python also writes the number of each signal to a socket, if it is given one, and
any thread can read that.
"""

from __future__ import annotations

import contextlib
import functools
import signal
import socket
import threading
import time

from batchenv.errors import BatchEnvError

_SECONDS_BETWEEN_LOOKS = 0.02
# If there is no run id, calls that are this close together are assumed to belong to one run.
_SECONDS_WITHIN_A_RUN = 0.25


@functools.cache
def _sockets() -> tuple[socket.socket, socket.socket]:
    reader, writer = socket.socketpair()
    reader.setblocking(False)
    writer.setblocking(False)
    return reader, writer


class CtrlCWatch:
    def __init__(self) -> None:
        self._run_id: int | None = None
        self._last_look = 0.0
        if threading.current_thread() is threading.main_thread():
            earlier = signal.set_wakeup_fd(_sockets()[1].fileno(), warn_on_full_buffer=False)
            # An event loop has set it, and needs it.
            if earlier not in (-1, _sockets()[1].fileno()):
                signal.set_wakeup_fd(earlier)

    def check(self, run_id: int | None) -> None:
        """Raise if Ctrl-C was pressed during the current run of the calling compiled function."""
        now = time.monotonic()
        since = now - self._last_look
        if since < _SECONDS_BETWEEN_LOOKS:
            return
        is_same_run = since < _SECONDS_WITHIN_A_RUN if run_id is None else run_id == self._run_id
        self._run_id, self._last_look = run_id, now
        signals = b""
        with contextlib.suppress(BlockingIOError):
            signals = _sockets()[0].recv(65536)
        # If the program has its own SIGINT handler, that handler decides what Ctrl-C does.
        ends_program = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if signal.SIGINT in signals and is_same_run and ends_program:
            raise BatchEnvError("interrupted by Ctrl-C")
