"""The saved state of a stack, as plain data whose rows can be picked, split and joined.

It has a ``Layer`` for each layer that keeps state. Placements leave no trace but that their parts
are ``Joined``, which is why a state fits any number of workers.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from batchenv.checkpoints.settings import Settings, expect_same_settings
from batchenv.core.saved import Columns, StateError


@dataclasses.dataclass(frozen=True)
class Layer:
    kind: str
    num: int
    rows: Columns
    shared: Any = b""  # the attributes that are not of any one row, as `attributes` dumps them
    learns: bool = False  # whether those depend on which rows the layer has seen
    together: int = 1  # how many neighbouring rows cannot be taken apart
    why_together: str = ""
    inner: Saved | None = None
    settings: Settings | None = None  # version 1 of the format has them in `kind` instead

    @property
    def is_version_1(self) -> bool:
        return self.settings is None

    def take(self, rows: np.ndarray, is_share: bool = False) -> Layer:
        """Row ``i`` of the result is ``rows[i]``. A share is for one of several copies of the
        layer, as in the workers of a pool."""
        if len(rows) == self.num and (rows == np.arange(self.num)).all():
            return self
        if self.learns and is_share and len(rows) != self.num:
            raise self._placed_otherwise()
        if not _are_whole_groups(rows, self.together):
            raise StateError(f"the rows of {self.kind} cannot be taken apart: {self.why_together}")
        columns = {key: _pick(column, rows) for key, column in self.rows.items()}
        inner = self.inner and self.inner.take(rows, is_share)
        return dataclasses.replace(self, num=len(rows), rows=columns, inner=inner)

    def as_layer(self) -> Layer:
        return self

    def _placed_otherwise(self) -> StateError:
        return StateError(
            f"{self.kind} keeps state for all of its rows together, so it must be restored with as "
            "many workers as it was saved with, and rows cannot move between them. To avoid this "
            "limit, put it around the pool"
        )


@dataclasses.dataclass(frozen=True)
class Joined:
    """Row ``i`` is row ``order[i]`` of the parts, taken one after another."""

    parts: Sequence[Saved]
    order: np.ndarray

    @classmethod
    def of(cls, parts: Sequence[Saved]) -> Saved:
        return parts[0] if len(parts) == 1 else cls(parts, np.arange(sum(p.num for p in parts)))

    @property
    def num(self) -> int:
        return len(self.order)

    @property
    def is_version_1(self) -> bool:
        return self.parts[0].is_version_1

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *(part.num for part in self.parts)])

    def take(self, rows: np.ndarray, is_share: bool = False) -> Saved:
        places = self.order[rows]
        owners = np.searchsorted(self._starts, places, "right") - 1
        by_owner = np.argsort(owners, kind="stable")
        parts = []
        for group in np.split(by_owner, np.flatnonzero(np.diff(owners[by_owner])) + 1):
            owner = owners[group[0]]
            parts.append(self.parts[owner].take(places[group] - self._starts[owner], is_share))
        return parts[0] if len(parts) == 1 else Joined(parts, np.argsort(by_owner))

    def as_layer(self) -> Layer:
        """The parts as one, for an env that has all of these rows to itself."""
        layers = [part.as_layer() for part in self.parts]
        head = layers[0]
        for layer in layers:
            if layer.kind != head.kind or layer.rows.keys() != head.rows.keys():
                raise StateError(f"the state has rows of both {head.kind} and {layer.kind}")
            expect_same_settings(head.kind, layer.settings or {}, head.settings or {})
            if layer.learns or layer.shared != head.shared or layer.together != head.together:
                raise layer._placed_otherwise()
        rows = {key: _pick(_chain([x.rows[key] for x in layers]), self.order) for key in head.rows}
        inners = [layer.inner for layer in layers if layer.inner is not None]
        inner = Joined(inners, self.order) if inners else None
        return dataclasses.replace(head, num=self.num, rows=rows, inner=inner)


Saved: TypeAlias = Layer | Joined


def split(saved: Saved, slices: Sequence[slice]) -> list[Saved]:
    """The shares of the parts of a placement."""
    return [saved.take(np.arange(rows.start, rows.stop), is_share=True) for rows in slices]


def _are_whole_groups(rows: np.ndarray, size: int) -> bool:
    if len(rows) % size:
        return False
    groups = rows.reshape(-1, size)
    return bool((groups == groups[:, :1] // size * size + np.arange(size)).all())


def _pick(column: Any, rows: np.ndarray) -> Any:
    return column[rows] if isinstance(column, np.ndarray) else [column[i] for i in rows.tolist()]


def _chain(columns: list[Any]) -> Any:
    if isinstance(columns[0], np.ndarray):
        return np.concatenate(columns)
    return [item for column in columns for item in column]
