"""Carries a worker's log records to the caller's handlers, as lines of JSON on a pipe."""

from __future__ import annotations

import contextlib
import json
import logging
import sys
from collections.abc import Callable

from batchenv.pool.settings import loggers
from batchenv.system.host import host
from batchenv.system.interrupts import Uninterrupted

# The loggers that have handlers in the caller, each with whether it propagates.
Routes = dict[str, bool]


def find_routes() -> Routes:
    return {
        name: logger.propagate
        for name, logger in loggers().items()
        if any(not isinstance(handler, logging.NullHandler) for handler in logger.handlers)
    }


class LogWriter:
    """The worker's end of the pipe.

    Each record sets ``has_written``. ``wake`` is called before the record is written, so that a
    sleeping caller wakes up and empties the pipe.
    """

    def __init__(self, pipe: int, wake: Callable[[], None]) -> None:
        self._pipe = host.open_for_writing(pipe)
        self._wake = wake
        self.has_written = False

    def follow(self, routes: Routes) -> None:
        for name, propagates in routes.items():
            logger = logging.getLogger(name)
            logger.addHandler(_Forwarder(self, logger))
            logger.propagate = propagates

    def write(self, line: str) -> None:
        self.has_written = True
        with contextlib.suppress(OSError):  # the caller is gone
            self._wake()
            self._pipe.write(line.encode() + b"\n")
            self._pipe.flush()


class _Forwarder(logging.Handler):
    def __init__(self, writer: LogWriter, logger: logging.Logger) -> None:
        super().__init__()
        self._writer = writer
        self._logger = logger

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # this fills in `message` and `exc_text`
            fields = {**vars(record), "msg": record.message, "args": None, "exc_info": None}
            # A library that adds a handler on import has added it in both processes. List the
            # handlers here, so that the caller skips its copies of them.
            handled = [_identity(other) for other in self._logger.handlers if other is not self]
            line = json.dumps([self._logger.name, handled, fields], default=repr, skipkeys=True)
            self._writer.write(line)
        except Exception:
            self.handleError(record)


def _identity(handler: logging.Handler) -> str:
    """Return a key that identifies a logger's handler, and is the same in every process."""
    if isinstance(handler, _Forwarder):
        return ""
    stream = getattr(handler, "stream", None)
    is_console = stream in (sys.stdout, sys.stderr)
    return f"{type(handler).__qualname__} {is_console} {getattr(handler, 'baseFilename', '')}"


class LogReader:
    """The caller's end of the pipe. It owns ``pipe``."""

    def __init__(self, pipe: int) -> None:
        self._pipe: int | None = pipe
        self._unfinished = b""

    def relay(self) -> None:
        """Hand the records that have arrived to this process's handlers."""
        if self._pipe is None:
            return
        with Uninterrupted():
            data = self._unfinished + host.read_available(self._pipe)
            *lines, self._unfinished = data.split(b"\n")
        for line in lines:
            try:
                name, handled, fields = json.loads(line)
            except ValueError:  # two of the env's processes wrote long records at once
                continue
            record = logging.makeLogRecord(fields)
            if not logging.getLogger(record.name).filter(record):
                continue
            for handler in logging.getLogger(name).handlers:
                if record.levelno >= handler.level and _identity(handler) not in handled:
                    handler.handle(record)

    def close(self) -> None:
        if self._pipe is not None:
            host.close(self._pipe)
            self._pipe = None
