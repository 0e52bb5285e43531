"""The ways in which one step may differ from the usual."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class StepOptions(NamedTuple):
    """An adapter needs these to step as another library does. Pass them by ``Attempt.act``."""

    # A mask of the rows that sit this step out, as in Gymnasium's next-step autoreset. Each is at
    # the start of an episode, or is waiting for its reset and gets that in place of the step.
    held: np.ndarray | None = None
    # True if the stack cannot hold rows still. The held rows then take a dummy step, which no layer
    # counts, and the caller resets them afterwards.
    is_dummy: bool = False
    # If false, a row whose episode ends keeps its last state, and waits for a reset.
    autoreset: bool = True
    # If false, continuous actions reach the envs in the caller's dtype, and not in their space's.
    casts_actions: bool = True
    # The backend calls this with each row whose episode has ended, just before its autoreset.
    before_autoreset: Callable[[int], None] | None = None
    # A batch in this process takes the step up to this often, and stops once an episode has ended.
    # It then calls `on_repeated` with the number of steps, and each row's sum of rewards.
    repeat: int = 1
    on_repeated: Callable[[int, np.ndarray], None] | None = None

    def of(self, rows: slice) -> StepOptions:
        """Return the options for some of the rows."""
        if self.held is None:
            return self
        if self.held[rows].any():
            return self._replace(held=self.held[rows])
        return plain_options(self.autoreset, self.casts_actions)


USUAL_STEP = StepOptions()
WITHOUT_AUTORESET = StepOptions(autoreset=False)
_PLAIN = {
    (True, True): USUAL_STEP,
    (False, True): WITHOUT_AUTORESET,
    (True, False): StepOptions(casts_actions=False),
    (False, False): StepOptions(autoreset=False, casts_actions=False),
}


def plain_options(autoreset: bool, casts_actions: bool) -> StepOptions:
    """Return options that hold no row. They are made once, so a step can compare them by ``is``."""
    return _PLAIN[autoreset, casts_actions]
