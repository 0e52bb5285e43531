"""Shows an endless episode as several, for recorders, which hold each in memory."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from batchenv.core.env import Ending, Env, Observed
from batchenv.core.events import Reset, Step
from batchenv.core.layout import Layout
from batchenv.core.step_wrapper import StepWrapper

_MAX_BYTES = 1 << 30  # of observations, over all rows


class SplitLongEpisodes(StepWrapper, changes="boundaries", row_state=("_steps", "_is_cut")):
    """Flags a truncated boundary whenever an episode has grown too large. Nothing is reset."""

    def __init__(self, env: Env) -> None:
        super().__init__(env, actions=False)
        leaves = Layout(env.ob_space, "observation").leaves
        size = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)
        self._limit = max(1, _MAX_BYTES // max(size * self.num, 1))
        self._steps = np.zeros(self.num, np.int64)
        self._is_cut = np.zeros(self.num, bool)

    def on_step(self, step: Step) -> None:
        self._steps = np.where(step.ended, 0, self._steps + step.moved)
        self._is_cut = np.where(step.moved, self._steps >= self._limit, self._is_cut)
        self._steps[self._is_cut] = 0

    def on_reset(self, reset: Reset) -> None:
        self._steps[reset.mask] = 0
        self._is_cut[reset.mask] = False

    def show_observed(self, rew: np.ndarray, ob: Any, first: np.ndarray) -> Observed:
        return rew, ob, first | self._is_cut

    def show_ending(self, ending: Ending) -> Ending:
        return ending._replace(truncated=ending.truncated | self._is_cut)
