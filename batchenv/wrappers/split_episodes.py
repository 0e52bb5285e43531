"""Shows an endless episode as several, for recorders, which hold each in memory."""

from __future__ import annotations

import math

import numpy as np

from batchenv.core.env import Ending, Env, Observed
from batchenv.core.layout import Layout
from batchenv.wrappers.tracker import Tracker

_MOST_BYTES = 1 << 30  # of observations, over all rows


class SplitLongEpisodes(Tracker):
    """Flags a truncated boundary whenever an episode has grown too large. Nothing is reset."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        leaves = Layout(env.ob_space, "observation").leaves
        size = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)
        self._limit = max(1, _MOST_BYTES // max(size * self.num, 1))
        self._steps, self._is_cut = np.zeros(self.num, np.int64), np.zeros(self.num, bool)

    def _on_step(self, observed: Observed, moved: np.ndarray | None) -> Observed:
        self._steps = np.where(observed[2], 0, self._steps + 1)
        self._is_cut = self._steps >= self._limit
        self._steps[self._is_cut] = 0
        return observed

    def _on_restart(self, mask: np.ndarray) -> None:
        self._steps[mask], self._is_cut[mask] = 0, False

    def _show(self, observed: Observed) -> Observed:
        return observed[0], observed[1], observed[2] | self._is_cut

    def _show_ending(self, ending: Ending) -> Ending:
        return ending._replace(truncated=ending.truncated | self._is_cut)

    def _truncated(self) -> np.ndarray:
        return self.ending().truncated
