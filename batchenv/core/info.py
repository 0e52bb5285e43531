"""Infos that cost nothing until they are read: as arrays, or with a frame still to be rendered."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from batchenv.core.progress import FrameLease, Progress
from batchenv.errors import BatchEnvError

# The keys by which a pool's infos tell of a restart: its cause, and that it replaced a step.
WORKER_ERROR, STEP_LOST = "worker_error", "step_lost"


class InfoColumns(NamedTuple):
    """A batch's infos, with an array for each key. The arrays are the caller's to keep."""

    of_step: dict[str, np.ndarray]  # on a boundary, the last of the episode that has ended
    has_step: np.ndarray  # False for a row whose last episode had no step, or that has had none
    of_reset: dict[str, np.ndarray]  # valid on a boundary
    numpy_keys: Collection[str] = ()  # whose numbers are NumPy's in a dict, and not Python's

    def as_dicts(self, first: np.ndarray) -> list[dict[str, Any]]:
        """As ``get_info`` gives them."""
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
    """A batch's infos as its backend has them, uncopied. They are good until the next move.

    A row's info is its share of ``columns``, and then its dict, which has other keys.
    """

    columns: InfoColumns | None
    of_step: Mapping[int, dict[str, Any]]  # by row; it may lack those whose info is empty
    of_reset: Mapping[int, dict[str, Any]]

    @classmethod
    def of(cls, infos: list[dict[str, Any]]) -> InfoParts:
        """Take apart new dicts that are as ``get_info`` gives them."""
        of_step = dict(enumerate(infos))
        of_reset = {row: x.pop("reset_info") for row, x in of_step.items() if "reset_info" in x}
        return cls(None, of_step, of_reset)


class StaleFrameError(BatchEnvError, KeyError):
    """``info["rgb"]`` was first read after the env had moved on."""


def expect_current(lease: FrameLease) -> None:
    if lease.is_over:
        raise StaleFrameError(
            'info["rgb"] is rendered when it is read, and the env has moved on since this '
            "get_info(). Read it before the next act()"
        )


class LazyInfo(dict[str, Any]):
    """A dict with one more key, ``"rgb"``, for as long as ``lease`` lasts.

    A frame that was read stays. One that was not is gone when the env moves on, because rendering
    then would show a different state.
    """

    def __init__(self, items: dict[str, Any], render: Callable[[], Any], lease: FrameLease) -> None:
        super().__init__(items)
        # What the env itself has under that key, if anything, for those who do not want the frame.
        self.displaced = {"rgb": super().pop("rgb")} if "rgb" in items else {}
        self._render: Callable[[], Any] | None = render
        self._lease = lease

    @property
    def unread(self) -> bool:
        """Whether the frame is still to be had, and has not been rendered."""
        return (
            self._render is not None
            and not self._lease.is_over
            and not dict.__contains__(self, "rgb")
        )

    def stored(self) -> dict[str, Any]:
        """A plain dict of what is there without rendering."""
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
    """``infos``, each with ``render(row)`` under ``"rgb"`` until the env moves on."""
    lease = FrameLease(progress)
    return [LazyInfo(info, functools.partial(render, row), lease) for row, info in enumerate(infos)]


def without_unread_frame(info: dict[str, Any]) -> dict[str, Any]:
    """A shallow copy of ``info`` that does not cause a render."""
    return {**info.stored(), **info.displaced} if isinstance(info, LazyInfo) else dict(info)


def with_items(
    infos: list[dict[str, Any]], items: Iterable[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Copies of ``infos``, since an env may keep its own, each with more items."""
    copies = [info.copy() for info in infos]
    for info, more in zip(copies, items, strict=True):
        info.update(more)
    return copies
