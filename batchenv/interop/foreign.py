"""The base of sources over another library's batch, which steps all its rows in one call."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from batchenv.core.concat import out_of_step
from batchenv.core.env import slice_arguments
from batchenv.core.info import FrameLease, LazyInfo
from batchenv.core.snapshot import same, snapshot
from batchenv.core.source import Buffers, Source
from batchenv.errors import BatchEnvError, EnvError, NoMethodError, UsageError
from batchenv.types import ValType


class ForeignBatch(Source):
    """Infos are kept as functions, so that they are taken apart by row only when asked for."""

    _has_frames = False
    _resets_together = ""  # why rows cannot be reset one by one, if so

    def __init__(self, ob_space: ValType, ac_space: ValType, num: int, copy: bool) -> None:
        super().__init__(ob_space, ac_space, num, copy)
        self._infos: Callable[[int], dict[str, Any]] = lambda row: {}
        self._reset_infos: dict[int, Callable[[], dict[str, Any]]] = {}
        self._moment: FrameLease | None = None

    def _step(self, ac: Any) -> None:
        """Step, and fill in the buffers and the infos."""
        raise NotImplementedError

    def _reset_rows(self, seeds: Sequence[int | None], mask: np.ndarray, options: Any) -> None:
        """Reset, and fill in the observations and the reset infos."""
        raise NotImplementedError

    def _expect_seedable(self, seeds: Sequence[int | None], mask: np.ndarray) -> None:
        """Refuse seeds that cannot be given, before anything has changed."""

    def _frames(self) -> Sequence[Any]:
        raise NotImplementedError

    def _call(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        raise NoMethodError(f"{type(self).__name__} has no method {method!r}")

    def _bind(self, buffers: Buffers) -> None:
        super()._bind(buffers)
        self._write_ob = self._ob_layout.batch_writer(buffers.ob)
        self._write_row = self._ob_layout.row_writer(buffers.ob)
        self._write_last_row = self._ob_layout.row_writer(buffers.last_ob)

    def _settle(self) -> None:
        raise out_of_step()

    @contextlib.contextmanager
    def _moving(self, call: str) -> Iterator[None]:
        self._end_moment()
        self._unsettled = True
        try:
            yield
        except BatchEnvError:
            raise
        except Exception as error:
            raise EnvError(f"{call} raised {type(error).__name__}: {error}") from error
        self._unsettled = False

    def _end_moment(self) -> None:
        if self._moment is not None:
            self._moment.over, self._moment = True, None

    def _open(self, seeds: Sequence[int | None]) -> None:
        everyone = np.ones(self.num, bool)
        self._expect_seedable(seeds, everyone)
        with self._moving("reset"):
            self._reset_rows(seeds, everyone, None)
        self._open_episodes()

    def _advance(self, actions: list[np.ndarray]) -> None:
        if self._unsettled:
            self._settle()
        layout = self._check.layout
        copies = [a.astype(leaf.dtype) for a, leaf in zip(actions, layout.leaves, strict=True)]
        with self._moving("step"):
            self._reset_infos, self._is_as_made = {}, False
            self._step(layout.build(copies))

    def restart(
        self, seeds: Sequence[int | None], mask: Sequence[bool], options: Sequence[Any] = (None,)
    ) -> list[None]:
        """What ``batchenv.reset`` calls."""
        slice_arguments([seeds, mask], {}, self.num, [])
        flags = np.array(mask, bool)
        if not flags.all() and self._resets_together and self.num > 1:
            raise UsageError(f"{self._resets_together}; reset every row at once")
        if not flags.any():
            return [None] * self.num
        if not all(same(item, options[0]) for item in options):
            raise UsageError(f"{type(self).__name__} needs the same options for every row")
        if self._unsettled and not flags.all():
            self._settle()
        self._expect_seedable(seeds, flags)
        # At a boundary the stored info is of the episode before the one that ends here.
        stale = [flags[row] and row in self._reset_infos for row in range(self.num)]
        kept: list[dict[str, Any]] = [
            {} if stale[row] else snapshot(self._infos(row)) for row in range(self.num)
        ]
        with self._moving("reset"):
            self._infos, self._is_as_made = kept.__getitem__, False
            self._buffers.cut_short(flags)
            self._reset_rows(seeds, flags, options[0])
        return [None] * self.num

    def get_info(self) -> list[dict[str, Any]]:
        if self._unsettled:
            self._settle()
        infos = [snapshot(self._infos(row)) for row in range(self.num)]
        for row, reset_info in self._reset_infos.items():
            infos[row]["reset_info"] = snapshot(reset_info())
        if not self._has_frames:
            return infos
        if self._moment is None:
            self._moment, self._cached_frames = FrameLease(), functools.cache(self._frames)
        frames = self._cached_frames
        return [
            LazyInfo(info, lambda row=row: snapshot(frames()[row]), self._moment)  # type: ignore[misc]
            for row, info in enumerate(infos)
        ]

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        if method == "restart":
            return self.restart(*args, **kwargs)
        try:
            return self._call(method, *args, **kwargs)
        except BatchEnvError:
            raise
        except Exception as error:
            raise EnvError(f"{method} raised {type(error).__name__}: {error}") from error

    def _release(self) -> None:
        self._end_moment()
