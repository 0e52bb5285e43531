"""The base of backends whose rows another library steps. They come with infos and frames."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.core.backend import Backend
from batchenv.core.buffers import Buffers
from batchenv.core.calls import SET_STATE
from batchenv.core.progress import FrameLease
from batchenv.core.reset import ResetRequest
from batchenv.core.snapshot import same, snapshot
from batchenv.core.step_options import StepOptions
from batchenv.errors import BatchEnvError, EnvError, NoMethodError, UsageError
from batchenv.types import ValType


class InfosByRow:
    """Stands for a list of infos, of which each is taken out of a batch only when it is read."""

    def __init__(self, take: Callable[[int], dict[str, Any]]) -> None:
        self._take = take

    def __getitem__(self, row: int) -> dict[str, Any]:
        return self._take(row)


class ForeignRows(Backend):
    """A subclass steps and resets the other library's rows, and fills in the buffers and infos."""

    may_hang = True
    _resets_together = ""  # why rows cannot be reset one by one, if that is so

    def __init__(self, ob_space: ValType, ac_space: ValType, num: int) -> None:
        super().__init__(ob_space, ac_space, num)
        self._ac_dtypes = [leaf.dtype for leaf in self.ac_layout.leaves]
        self._infos: Any = [None] * self.num  # of the last step, by row; or an `InfosByRow`
        # For each row that is flagged `first`, its reset's info, or a function that returns it.
        self._reset_infos: dict[int, Any] = {}
        self._rendered: tuple[FrameLease, Sequence[Any]] | None = None
        self._unknown: set[int] = set()

    def _step_rows(self, ac: Any) -> None:
        """Step, and fill in the buffers and the infos. The env may keep ``ac``."""
        raise NotImplementedError

    def _reset_rows(self, seeds: Sequence[int | None], mask: np.ndarray, options: Any) -> None:
        """Reset, and fill in the observations and the reset infos."""
        raise NotImplementedError

    def _expect_seedable(self, seeds: Sequence[int | None], mask: np.ndarray) -> None:
        """Refuse seeds that cannot be given, before anything has changed."""

    def _options_of(self, request: ResetRequest) -> Any:
        """Return what ``_reset_rows`` gets as options. Most libraries take one dict for all."""
        if not all(same(item, request.options[0]) for item in request.options):
            raise UsageError("this env needs the same options for every row")
        return request.options[0] or None

    def _frames(self) -> Sequence[Any]:
        raise NotImplementedError

    def _call(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        raise NoMethodError(f"this env has no method {method!r}")

    def bind(self, buffers: Buffers) -> None:
        super().bind(buffers)
        self._write_ob = self.ob_layout.batch_writer(buffers.ob)
        self._write_row = self.ob_layout.row_writer(buffers.ob)
        self._write_last_row = self.ob_layout.row_writer(buffers.last_ob)

    def _reset_at_start(self, seeds: Sequence[int | None]) -> None:
        every_row = np.ones(self.num, bool)
        self._expect_seedable(seeds, every_row)
        with _blaming_the_env("reset"):
            self._reset_rows(seeds, every_row, None)
        self.begin_running()

    def step(self, actions: list[np.ndarray], options: StepOptions) -> None:
        copies = list(map(np.ndarray.astype, actions, self._ac_dtypes))
        self._reset_infos = {}
        self._unknown.clear()
        with _blaming_the_env("step"):
            self._step_rows(self.ac_layout.build(copies))

    def check_reset(self, request: ResetRequest) -> None:
        if self._resets_together and self.num > 1 and not request.is_of_every_row:
            raise UsageError(f"{self._resets_together}; reset every row at once")
        if request.mask.any():
            self._options_of(request)
            self._expect_seedable(request.seeds, request.mask)

    def cut_short(self, mask: np.ndarray) -> None:
        # Copies, since the reset may reuse the infos.
        self._infos = [snapshot(self._infos[row]) for row in range(self.num)]
        for row in self._reset_infos.keys() & mask.nonzero()[0].tolist():
            self._infos[row] = None  # it is of the episode before the one that is cut short
        super().cut_short(mask)

    def reset(self, request: ResetRequest) -> None:
        with _blaming_the_env("reset"):
            self._reset_rows(request.seeds, request.mask, self._options_of(request))
        self._unknown.difference_update(request.rows)

    def unknown_rows(self) -> Sequence[int]:
        return sorted(self._unknown)

    def infos(self) -> list[dict[str, Any]]:
        stored = map(self._infos.__getitem__, range(self.num))
        infos: list[Any] = [snapshot(dict(info)) if info else {} for info in stored]
        for row, info in self._reset_infos.items():
            infos[row]["reset_info"] = snapshot(info() if callable(info) else info)
        return infos

    def render(self, row: int) -> Any:
        """Return a copy of one row's frame. Most libraries render every row at once."""
        if self._rendered is None or self._rendered[0].is_over:
            self._rendered = FrameLease(self.progress), self._frames()
        return snapshot(self._rendered[1][row])

    def call(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        with _blaming_the_env(method):
            if method == SET_STATE:
                return self._set_states(args, kwargs)
            return self._call(method, args, kwargs)

    def _set_states(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Call the rows' own ``set_state``, after which their observations are unknown."""
        known = set(range(self.num)) - self._unknown
        self._unknown |= known  # first, since the call may fail after some rows have changed
        self.has_pending_rows = True
        try:
            return self._call(SET_STATE, args, kwargs)
        except NoMethodError:
            self._unknown -= known
            raise


def refuse_stepping(method: str) -> None:
    if method in ("step", "reset", "restart", "close"):
        raise UsageError(
            f"calling {method!r} directly on the rows would corrupt the batch's transitions; "
            "use env.act(ac), batchenv.reset(env) or env.close()"
        )


@contextlib.contextmanager
def _blaming_the_env(call: str) -> Iterator[None]:
    try:
        yield
    except BatchEnvError:
        raise
    except Exception as error:
        raise EnvError(f"{call} raised {type(error).__name__}: {error}") from error
