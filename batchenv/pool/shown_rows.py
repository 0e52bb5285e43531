"""The results that the caller sees of a worker's rows, in a pool with restarts.

A worker can die half way through writing its results, and its replacement starts new episodes at
once. The caller must see neither the partial results nor an unannounced new episode. So the caller
reads a copy of each worker's last complete reply. A row keeps the results of its old episode until
a step or a reset can end that episode properly.
"""

from __future__ import annotations

import numpy as np

from batchenv.core.buffers import Buffers


class ShownRows:
    """Maintains ``shown``, the caller's copy of the buffers ``written`` that the worker fills."""

    def __init__(self, shown: Buffers, written: Buffers) -> None:
        self._shown, self._written = shown, written
        # The rows that still hold the results of the previous worker's episode.
        self.stale = np.zeros(len(shown.rew), bool)
        # The rows whose current result is the truncation of that episode.
        self.cut = np.zeros(len(shown.rew), bool)
        # Those of the cut rows for which the truncation replaced a step that they did not take.
        self.lost = np.zeros(len(shown.rew), bool)
        self.reason = ""  # why the worker was replaced, for as long as any row is stale or cut

    def update(self) -> None:
        """Copy the worker's latest reply. Doing so twice does no harm."""
        shown, written = self._shown, self._written
        if not self.reason:
            own = current = slice(None)
            ended = written.first.nonzero()[0]
        else:
            own, current = ~(self.stale | self.cut), ~self.stale  # type: ignore[assignment]
            ended = (written.first & ~(self.stale | self.cut)).nonzero()[0]
        for target, source in zip(shown.scalars(), written.scalars(), strict=True):
            target[own] = source[own]
        for target, source in zip(shown.ob, written.ob, strict=True):
            target[current] = source[current]
        for target, source in zip(shown.last_ob, written.last_ob, strict=True):
            target[ended] = source[ended]

    def note_new_worker(self, reason: str) -> None:
        self.reason = reason
        self.stale[:] = True

    def forget_old_worker(self) -> None:
        """Clear the record of a restart, because every row is about to be restored."""
        self.reason = ""
        self.stale[:] = self.cut[:] = self.lost[:] = False

    def move_on(self, mask: np.ndarray) -> None:
        """Record a step or reset of the rows of ``mask``, which truncates any stale episodes."""
        if self.reason:
            self._shown.cut_short(mask & self.stale)
            self.cut[mask] = self.stale[mask]
            self.stale[mask] = self.lost[mask] = False
            if not (self.stale.any() or self.cut.any()):
                self.reason = ""
        self.update()

    def cut_every_row(self) -> None:
        """Truncate every row and show the new worker's episodes, in place of the lost step."""
        self.stale[:] = True
        self.move_on(self.stale.copy())
        self.lost[:] = True
