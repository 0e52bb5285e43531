"""The errors that batchenv raises, and the checks of arguments that many places share."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Iterable

MAX_ROWS = 2**24


class BatchEnvError(Exception):
    """The base class of batchenv's errors. ``rows`` are the rows at fault, where known."""

    def __init__(self, message: str = "", rows: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.rows = tuple(int(row) for row in rows)

    def __str__(self) -> str:
        return f"{name_rows(self.rows)}: {self.message}" if self.rows else self.message

    def shift(self, offset: int) -> None:
        """Renumber ``rows`` for a larger batch, in which they start at ``offset``."""
        self.rows = tuple(row + offset for row in self.rows)


class UsageError(BatchEnvError, ValueError):
    """An argument or a call is wrong. Nothing was changed."""


class SpaceError(UsageError):
    """An action or observation does not fit its space."""


class NoMethodError(BatchEnvError, AttributeError):
    """``callmethod`` named something that the env does not have."""


class ClosedError(BatchEnvError, RuntimeError):
    """The env was closed, or an earlier failure left it unusable."""


class MissingExtraError(BatchEnvError, ImportError):
    """An optional dependency is not installed."""


class EnvError(BatchEnvError, RuntimeError):
    """An env's own code raised an exception."""


class SubprocError(EnvError):
    """A worker process raised an exception, died or stopped answering."""


class WorkerTimeoutError(SubprocError, TimeoutError):
    """A worker did not answer in time."""


class RecordingError(BatchEnvError, OSError):
    """A recording cannot be written, read or replayed."""


class WindowError(BatchEnvError, RuntimeError):
    """A window cannot be opened."""


class RemoteError(BatchEnvError, ConnectionError):
    """A remote env cannot be reached, has refused the connection, or has disconnected."""


class RefusedError(RemoteError):
    """A remote has said no, so trying again would not help."""


class ProtocolError(RemoteError):
    """The other side of a connection sent what the protocol does not allow."""


def name_rows(rows: Iterable[int]) -> str:
    """``"row 2"``, ``"rows 2, 3"`` or ``"rows 0-31"``."""
    rows = list(rows)
    if len(rows) == 1:
        return f"row {rows[0]}"
    if len(rows) > 4 and rows == list(range(rows[0], rows[-1] + 1)):
        return f"rows {rows[0]}-{rows[-1]}"
    more = f" and {len(rows) - 8} more" if len(rows) > 8 else ""
    return "rows " + ", ".join(map(str, rows[:8])) + more


def blame(error: Exception, row: int, call: str) -> BatchEnvError:
    """The error to raise when ``call`` on one row's env failed with ``error``."""
    if isinstance(error, SpaceError):
        return SpaceError(error.message, [row])
    if isinstance(error, UsageError) and call == "render":
        return UsageError(error.message, [row])
    if isinstance(error, MissingExtraError):
        return MissingExtraError(error.message)
    return EnvError(f"{call} raised {type(error).__name__}: {error}", [row])


def raised_at(error: BaseException) -> str:
    """The file and line that raised ``error``, or what caused it."""
    import traceback  # here, to keep it out of importing the package

    frame = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1]
    return f"{frame.filename}:{frame.lineno}"


def whole_number(name: str, value: object, minimum: int, maximum: int | None = None) -> int:
    """``value`` as an int, or an error that names the argument."""
    index = getattr(value, "__index__", None)
    is_vector = getattr(value, "ndim", 0)
    if index is None or isinstance(value, bool) or is_vector or index() < minimum:
        raise UsageError(f"{name} must be a whole number, {minimum} or more; got {value!r}")
    if maximum is not None and index() > maximum:
        raise UsageError(f"{name} must be at most {maximum:,}; got {index():,}")
    return int(index())


def row_count(num: object) -> int:
    """``num`` as the number of rows of a batch."""
    return whole_number("num", num, 1, MAX_ROWS)


def chosen_rows(name: str, rows: Iterable[int] | None, num: int) -> list[int]:
    """``rows`` as a list, with ``None`` for all, or an error that names the argument."""
    if rows is None:
        return list(range(num))
    # One more than there are rows is enough to tell that a list is wrong, however long it is.
    given = itertools.islice(rows, num + 1) if isinstance(rows, Iterable) else ()
    chosen = [whole_number(name, row, 0) for row in given]
    if not chosen or max(chosen) >= num or len(set(chosen)) < len(chosen):
        raise UsageError(f"{name} must list different rows from 0 to {num - 1}; got {rows!r:.200}")
    return chosen


def number(name: str, value: object, low: float, high: float = math.inf) -> float:
    """``value`` as a finite float from ``low`` to ``high``, or an error that names the argument."""
    if not isinstance(value, numbers.Real) or not low <= float(value) <= min(high, 1e300):
        span = f"{low:g} or more" if high == math.inf else f"from {low:g} to {high:g}"
        raise UsageError(f"{name} must be a number, {span}; got {value!r}")
    return float(value)


def per_second(name: str, value: object) -> float:
    """``value`` as a rate, or an error that names the argument."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) <= 1000:
        raise UsageError(f"{name} must be a number above 0, and at most 1000; got {value!r}")
    return float(value)
