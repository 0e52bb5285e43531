"""Lazy forms of infos: arrays instead of dicts, and dicts that render their frame when read."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from batchenv.core.progress import FrameLease, Progress
from batchenv.errors import BatchEnvError

# The info keys that report a worker's restart: its cause, and whether a step was lost to it.
WORKER_ERROR, STEP_LOST = "worker_error", "step_lost"


class InfoColumns(NamedTuple):
    """A batch's infos, with an array for each key. The caller may keep the arrays."""

    of_step: dict[str, np.ndarray]  # where an episode has just ended, its last step's info
    # False for a row that has not stepped yet, or whose last episode had no step.
    has_step: np.ndarray
    of_reset: dict[str, np.ndarray]  # valid only in rows that have just been reset
    numpy_keys: Collection[str] = ()  # keys whose values stay NumPy scalars in the dicts

    def as_dicts(self, first: np.ndarray) -> list[dict[str, Any]]:
        """Return the infos as a list of dicts, in the format of ``get_info``."""
        infos = self._dicts(self.of_step, self.has_step.nonzero()[0])
        dicts: list[dict[str, Any]] = [{} for _ in range(len(first))]
        for row, info in zip(self.has_step.nonzero()[0].tolist(), infos, strict=True):
            dicts[row] = info
        rows = first.nonzero()[0]
        for row, info in zip(rows.tolist(), self._dicts(self.of_reset, rows), strict=True):
            dicts[row]["reset_info"] = info
        return dicts

    def _dicts(self, columns: dict[str, np.ndarray], rows: np.ndarray) -> list[dict[str, Any]]:
        lists = [
            list(values[rows])
            if values.ndim > 1 or key in self.numpy_keys
            else values[rows].tolist()
            for key, values in columns.items()
        ]
        each = zip(*lists, strict=True) if lists else [()] * len(rows)
        return [dict(zip(columns, values, strict=True)) for values in each]


class InfoParts(NamedTuple):
    """A batch's infos as its backend stores them, without copying.

    They are valid until the next step, reset or restore. A row's info is its entries in ``columns``
    followed by its dict, which has different keys.
    """

    columns: InfoColumns | None
    of_step: Mapping[int, dict[str, Any]]  # by row; rows with an empty info may be missing
    of_reset: Mapping[int, dict[str, Any]]

    @classmethod
    def of(cls, infos: list[dict[str, Any]]) -> InfoParts:
        """Split infos in the format of ``get_info`` into parts. This modifies the dicts."""
        of_step = dict(enumerate(infos))
        of_reset = {row: x.pop("reset_info") for row, x in of_step.items() if "reset_info" in x}
        return cls(None, of_step, of_reset)


class StaleFrameError(BatchEnvError, KeyError):
    """``info["rgb"]`` was first read after the env's state had changed."""


def expect_current(lease: FrameLease) -> None:
    if lease.is_over:
        raise StaleFrameError(
            'info["rgb"] is rendered when it is read, but the env has changed since this '
            "get_info(). Read it before the next act()"
        )


class LazyInfo(dict[str, Any]):
    """An info dict whose ``"rgb"`` key is rendered when first read, while ``lease`` is valid.

    A frame that has been read stays in the dict. An unread frame disappears when the env's state
    changes, because rendering it then would show a different state.
    """

    def __init__(self, items: dict[str, Any], render: Callable[[], Any], lease: FrameLease) -> None:
        super().__init__(items)
        # The env's own value for "rgb", if any, is kept for callers that do not want the frame.
        self.displaced = {"rgb": super().pop("rgb")} if "rgb" in items else {}
        self._render: Callable[[], Any] | None = render
        self._lease = lease

    @property
    def unread(self) -> bool:
        """Whether the frame has not been rendered yet, and still can be."""
        return (
            self._render is not None
            and not self._lease.is_over
            and not dict.__contains__(self, "rgb")
        )

    def stored(self) -> dict[str, Any]:
        """Return a plain dict of the stored items, without rendering."""
        return dict(dict.items(self))

    def _read(self) -> None:
        if self.unread:
            self.__missing__("rgb")

    def __missing__(self, key: str) -> Any:
        if key != "rgb" or self._render is None:
            raise KeyError(key)
        expect_current(self._lease)
        self["rgb"] = frame = self._render()
        self._render = None
        return frame

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or (key == "rgb" and self.unread)

    def __len__(self) -> int:
        return super().__len__() + self.unread

    def __iter__(self) -> Iterator[str]:
        yield from self.keys()

    def keys(self) -> Any:
        return ({**self.stored(), "rgb": None} if self.unread else self.stored()).keys()

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (dict.get skips __missing__)

    def items(self) -> Any:
        self._read()
        return super().items()

    def values(self) -> Any:
        self._read()
        return super().values()

    def pop(self, key: str, *default: Any) -> Any:  # type: ignore[override]
        if key == "rgb":
            self._read()
            self._render = None
        return super().pop(key, *default)

    def __delitem__(self, key: str) -> None:
        was_unread = key == "rgb" and self.unread
        if key == "rgb":
            self._render = None
        if not was_unread:
            super().__delitem__(key)

    def copy(self) -> dict[str, Any]:
        if self.unread and self._render is not None:
            return LazyInfo({**self.stored(), **self.displaced}, self._render, self._lease)
        return self.stored()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, dict) and dict(self.items()) == dict(other.items())

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(self.items()),)

    def __repr__(self) -> str:
        return repr({**self.stored(), "rgb": ...} if self.unread else self.stored())


def with_frames(
    infos: list[dict[str, Any]], render: Callable[[int], Any], progress: Progress
) -> list[dict[str, Any]]:
    """Return ``infos`` with a lazy ``render(row)`` under ``"rgb"``, valid until the env changes."""
    lease = FrameLease(progress)
    return [LazyInfo(info, functools.partial(render, row), lease) for row, info in enumerate(infos)]


def without_unread_frame(info: dict[str, Any]) -> dict[str, Any]:
    """Return a shallow copy of ``info``, without rendering its frame."""
    return {**info.stored(), **info.displaced} if isinstance(info, LazyInfo) else dict(info)


def with_items(
    infos: list[dict[str, Any]], items: Iterable[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Return copies of ``infos`` with ``items`` added. The env may still use the originals."""
    copies = [info.copy() for info in infos]
    for info, more in zip(copies, items, strict=True):
        info.update(more)
    return copies
