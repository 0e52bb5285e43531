"""The base of sources whose rows another library steps, which come with infos and frames."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from batchenv.core.calls import SET_STATE
from batchenv.core.env import Observed
from batchenv.core.info import with_frames
from batchenv.core.progress import FrameLease, unseen
from batchenv.core.reset import ResetRequest
from batchenv.core.snapshot import same, snapshot
from batchenv.core.source import BufferedEnv, Buffers, Source
from batchenv.errors import BatchEnvError, EnvError, NoMethodError, UsageError
from batchenv.types import ValType


class InfosByRow:
    """Stands for a list of infos, of which each is taken out of a batch only when it is read."""

    def __init__(self, take: Callable[[int], dict[str, Any]]) -> None:
        self._take = take

    def __getitem__(self, row: int) -> dict[str, Any]:
        return self._take(row)


class ForeignBatch(Source, changes=()):
    """A subclass steps and resets the other library's rows, and fills in the buffers and infos."""

    _is_opaque = True
    _may_have_state_methods = False
    _has_frames = False
    _resets_together = ""  # why rows cannot be reset one by one, if so

    def __init__(self, ob_space: ValType, ac_space: ValType, num: int, copy: bool) -> None:
        super().__init__(ob_space, ac_space, num, copy)
        self._ac_dtypes = [leaf.dtype for leaf in self._check.layout.leaves]
        self._infos: Any = [None] * self.num  # of the last step, by row; or an `InfosByRow`
        # For each row that is flagged `first`, its reset's info, or a function that gives it.
        self._reset_infos: dict[int, Any] = {}
        self._rendered: tuple[FrameLease, Sequence[Any]] | None = None

    def _step_rows(self, ac: Any) -> None:
        """Step, and fill in the buffers and the infos. The env may keep ``ac``."""
        raise NotImplementedError

    def _reset_rows(self, seeds: Sequence[int | None], mask: np.ndarray, options: Any) -> None:
        """Reset, and fill in the observations and the reset infos."""
        raise NotImplementedError

    def _expect_seedable(self, seeds: Sequence[int | None], mask: np.ndarray) -> None:
        """Refuse seeds that cannot be given, before anything has changed."""

    def _options_of(self, request: ResetRequest) -> Any:
        """What ``_reset_rows`` gets as ``options``. Most libraries take one dict for all rows."""
        if not all(same(item, request.options[0]) for item in request.options):
            raise UsageError(f"{type(self).__name__} needs the same options for every row")
        return request.options[0] or None

    def _frames(self) -> Sequence[Any]:
        raise NotImplementedError

    def _frame(self, row: int) -> Any:
        """A copy of one row's frame. Most libraries render every row at once."""
        if self._rendered is None or self._rendered[0].is_over:
            self._rendered = FrameLease(self._stack_progress), self._frames()
        return snapshot(self._rendered[1][row])

    def _call(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        raise NoMethodError(f"{type(self).__name__} has no method {method!r}")

    def _bind(self, buffers: Buffers) -> None:
        super()._bind(buffers)
        self._write_ob = self._ob_layout.batch_writer(buffers.ob)
        self._write_row = self._ob_layout.row_writer(buffers.ob)
        self._write_last_row = self._ob_layout.row_writer(buffers.last_ob)

    def _open(self, seeds: Sequence[int | None]) -> None:
        every_row = np.ones(self.num, bool)
        self._expect_seedable(seeds, every_row)
        with _blaming_the_env("reset"):
            self._reset_rows(seeds, every_row, None)
        self._open_episodes()

    def observe(self) -> Observed:
        if self._stack_progress.unseen_rows:
            raise unseen(sorted(self._stack_progress.unseen_rows))
        return BufferedEnv.observe(self)

    def act(self, ac: Any) -> None:
        # Ctrl-C is not held back, since the other library's step may be stuck.
        self._advance(self._check(ac))

    def _step(self, actions: list[np.ndarray]) -> None:
        copies = list(map(np.ndarray.astype, actions, self._ac_dtypes))
        self._reset_infos = {}
        self._stack_progress.unseen_rows.clear()
        with _blaming_the_env("step"):
            self._step_rows(self._check.layout.build(copies))

    def restart(
        self, seeds: Sequence[int | None], mask: Sequence[bool], options: Sequence[Any] = (None,)
    ) -> list[None]:
        """What ``batchenv.reset`` calls."""
        request = ResetRequest.of(self.num, seeds, mask, options)
        if self._resets_together and self.num > 1 and not request.is_of_every_row:
            raise UsageError(f"{self._resets_together}; reset every row at once")
        if not request.mask.any():
            return [None] * self.num
        given = self._options_of(request)
        self._expect_seedable(request.seeds, request.mask)
        with self._resetting(request), _blaming_the_env("reset"):
            # Copies, since the reset may reuse them.
            self._infos = [snapshot(self._infos[row]) for row in range(self.num)]
            for row in request.rows:
                if row in self._reset_infos:  # its info is of the episode before the one cut here
                    self._infos[row] = None
            self._buffers.cut_short(request.mask)
            self._reset_rows(request.seeds, request.mask, given)
            self._stack_progress.unseen_rows.difference_update(request.rows)
        return [None] * self.num

    def get_info(self) -> list[dict[str, Any]]:
        self._stack_progress.expect_whole()
        stored = map(self._infos.__getitem__, range(self.num))
        infos: list[Any] = [snapshot(dict(info)) if info else {} for info in stored]
        for row, info in self._reset_infos.items():
            infos[row]["reset_info"] = snapshot(info() if callable(info) else info)
        return with_frames(infos, self._frame, self._stack_progress) if self._has_frames else infos

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        if ResetRequest.parse(self.num, method, args, kwargs) is not None:
            return self.restart(*args, **kwargs)
        with _blaming_the_env(method):
            if method != SET_STATE:
                return self._call(method, *args, **kwargs)
            self._stack_progress.moves += 1
            return self._set_states(args, kwargs)

    def _set_states(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Call the rows' own ``set_state``."""
        results = self._call(SET_STATE, *args, **kwargs)
        self._stack_progress.unseen_rows.update(range(self.num))
        return results


@contextlib.contextmanager
def _blaming_the_env(call: str) -> Iterator[None]:
    try:
        yield
    except BatchEnvError:
        raise
    except Exception as error:
        raise EnvError(f"{call} raised {type(error).__name__}: {error}") from error
