"""The options of a single step."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class StepOptions(NamedTuple):
    """Options that let an adapter step as another library does. Pass them to ``Attempt.act``."""

    # A mask of the rows that skip this step, as in Gymnasium's next-step autoreset. Each is either
    # at the start of an episode, or is waiting for a reset and is reset instead of stepped.
    held: np.ndarray | None = None
    # True if the env or its wrappers cannot skip rows. The held rows then take a dummy step, which
    # no layer counts, and the caller resets them afterwards.
    is_dummy: bool = False
    # If false, a row whose episode ends keeps its last state, and waits for a reset.
    autoreset: bool = True
    # If false, continuous actions reach the envs in the caller's dtype, and not in their space's.
    casts_actions: bool = True
    # The backend calls this with each row whose episode has ended, just before its autoreset.
    before_autoreset: Callable[[int], None] | None = None
    # A batch in this process repeats the step up to this many times, and stops once any episode has
    # ended. It then calls `on_repeated` with the number of steps and each row's total reward.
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
    """Return options with no held rows. The instances are shared, so ``is`` can compare them."""
    return _PLAIN[autoreset, casts_actions]
