"""What the rows of a worker show, in a pool that may replace it.

A worker can die half way through writing its results, and its successor starts new episodes at
once. Neither may reach the caller as it is. So such a pool shows a copy of each worker's last whole
reply, and a row goes on showing its old episode until a step or a reset can end it properly.
"""

from __future__ import annotations

import numpy as np

from batchenv.core.buffers import Buffers


class ShownRows:
    """``shown`` is the caller's copy of ``written``, which the worker fills in."""

    def __init__(self, shown: Buffers, written: Buffers) -> None:
        self._shown, self._written = shown, written
        # The rows that still show an episode of the worker before.
        self.stale = np.zeros(len(shown.rew), bool)
        # The rows that show the boundary at which that episode was cut short.
        self.cut = np.zeros(len(shown.rew), bool)
        # Those of them that show it in place of a step, which they have not taken.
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
        """Every row is to be given a state, which replaces whatever it shows."""
        self.reason = ""
        self.stale[:] = self.cut[:] = self.lost[:] = False

    def move_on(self, mask: np.ndarray) -> None:
        """The rows of ``mask`` have been stepped or reset, which ends the episodes of the stale."""
        if self.reason:
            self._shown.cut_short(mask & self.stale)
            self.cut[mask] = self.stale[mask]
            self.stale[mask] = self.lost[mask] = False
            if not (self.stale.any() or self.cut.any()):
                self.reason = ""
        self.update()

    def cut_every_row(self) -> None:
        """Show the new worker's episodes in place of a step, which no row has taken."""
        self.stale[:] = True
        self.move_on(self.stale.copy())
        self.lost[:] = True
