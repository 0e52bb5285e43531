"""An argument of ``make`` that has its own value for each row."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from batchenv.core.calls import is_per_row
from batchenv.core.snapshot import snapshot
from batchenv.errors import UsageError


@dataclass(frozen=True)
class PerRow:
    values: Any

    def for_rows(self, name: str, num: int) -> Any:
        """Return the values, after checking that there are ``num``. ``name`` is for the error."""
        if len(self.values) != num:
            raise UsageError(f"{name} needs a value for each of {num} rows; got {len(self.values)}")
        return self.values


def per_row(values: Sequence[Any]) -> PerRow:
    """Mark an argument of an env as having a separate value for each row.

    >>> import batchenv
    >>> with batchenv.make("Pendulum-v1", 2, g=per_row([9.8, 1.6])) as env:
    ...     env.callmethod("g")
    [9.8, 1.6]
    """
    if not hasattr(values, "__len__") or not is_per_row(values, len(values)):
        raise UsageError(f"per_row takes a list with a value for each row; got {values!r:.80}")
    return PerRow(snapshot(values))


def expect_rows(arguments: Mapping[str, Any], num: int) -> None:
    for name, value in arguments.items():
        if isinstance(value, PerRow):
            value.for_rows(name, num)


def of_row(arguments: Mapping[str, Any], row: int) -> dict[str, Any]:
    """Return the arguments for a single row."""
    return {k: v.values[row] if isinstance(v, PerRow) else v for k, v in arguments.items()}


def of_rows(arguments: Mapping[str, Any], rows: range) -> dict[str, Any]:
    """Return the arguments for a batch of only these rows."""
    return {
        name: PerRow(value.values[rows.start : rows.stop]) if isinstance(value, PerRow) else value
        for name, value in arguments.items()
    }
