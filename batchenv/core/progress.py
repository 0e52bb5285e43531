"""An env's own count of its steps, which the layers above it read."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from batchenv.core.step_options import USUAL_STEP
from batchenv.errors import ClosedError, UsageError


class Progress:
    """How far an env has got. A wrapper that has no state shares its env's."""

    def __init__(self) -> None:
        # It grows with every step, reset and change of state. Only whether it has changed means
        # anything, so an env that is unsure whether it has counted a move may count it again.
        self.moves = 0
        # It grows whenever the env has moved in a way that is not one whole step or reset.
        self.gaps = 0
        # It grows whenever the parameters of coming episodes may have changed.
        self.param_changes = 0
        # False from the start of a move until its end, and so for good if it is cut off.
        self.is_whole = True
        self.lost: np.ndarray | None = None
        # `act(ac)` has no room for more arguments, so its caller sets these for the length of it.
        self.options = USUAL_STEP

    def begin_move(self) -> None:
        self.is_whole = False
        self.moves += 1

    def expect_whole(self) -> None:
        if not self.is_whole:
            raise out_of_step()

    def is_fresh(self) -> bool:
        """Whether the env is still as it was made."""
        return self.moves == 0

    def lost_rows(self) -> np.ndarray | None:
        """A mask of the rows that got a new worker in place of the last step, if there are any."""
        return self.lost


def join_lost_rows(parts: list[tuple[np.ndarray | None, int]]) -> np.ndarray | None:
    """The ``lost_rows`` of a batch, from those of its parts, each with its number of rows."""
    if all(lost is None for lost, _ in parts):
        return None
    return np.concatenate([np.zeros(num, bool) if lost is None else lost for lost, num in parts])


class FrameLease:
    """Lasts for as long as an env stays in its present state, and so can render that state."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._moves = progress, progress.moves

    @property
    def is_over(self) -> bool:
        return self._progress.moves != self._moves


def out_of_step() -> ClosedError:
    """The error for a batch of which only some rows have moved."""
    return ClosedError(
        "an earlier call failed or was interrupted after only some rows had moved, or another "
        "thread is still in it; call batchenv.reset(env) to start new episodes, or make a new env"
    )


def unknown_observation(rows: Iterable[int]) -> UsageError:
    return UsageError(
        "the observation is unknown after the env's own set_state. Step or reset first; or use "
        "batchenv.get_state and batchenv.set_state, which keep the observation",
        rows,
    )
