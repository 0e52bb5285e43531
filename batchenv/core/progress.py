"""An env's own count of its steps, which the layers above it read."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from batchenv.core.step_options import USUAL_STEP
from batchenv.errors import ClosedError, UsageError


class Progress:
    """Counts an env's *moves*: its steps, resets and other changes of state.

    A wrapper that has no state shares the ``Progress`` of its env.
    """

    def __init__(self) -> None:
        # This increases with every move. Readers only check whether it has changed, so an env that
        # is unsure whether it has counted a move may count it again.
        self.moves = 0
        # This increases whenever the env has changed by something other than a complete step or
        # reset.
        self.gaps = 0
        # This increases whenever the parameters of future episodes may have changed.
        self.param_changes = 0
        # False from the start of a move until its end. It stays false if the move is interrupted.
        self.is_whole = True
        self.lost: np.ndarray | None = None
        # `act(ac)` takes no options, so its caller sets them here for the duration of the call.
        self.options = USUAL_STEP

    def begin_move(self) -> None:
        self.is_whole = False
        self.moves += 1

    def expect_whole(self) -> None:
        if not self.is_whole:
            raise out_of_step()

    def is_fresh(self) -> bool:
        """Return True if the env has not changed since it was made."""
        return self.moves == 0

    def lost_rows(self) -> np.ndarray | None:
        """Return a mask of the rows whose last step was lost to a worker restart, or ``None``."""
        return self.lost


def join_lost_rows(parts: list[tuple[np.ndarray | None, int]]) -> np.ndarray | None:
    """Combine the ``lost_rows`` of a batch's parts, given as ``(mask, num)`` pairs."""
    if all(lost is None for lost, _ in parts):
        return None
    return np.concatenate([np.zeros(num, bool) if lost is None else lost for lost, num in parts])


class FrameLease:
    """A token that is valid until the env's state changes. Until then, it can be rendered."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._moves = progress, progress.moves

    @property
    def is_over(self) -> bool:
        return self._progress.moves != self._moves


def out_of_step() -> ClosedError:
    """Return the error for a batch in which only some rows have finished a step or reset."""
    return ClosedError(
        "an earlier call failed or was interrupted after only some rows had moved, or it is still "
        "running in another thread; call batchenv.reset(env) to start new episodes, or make a new "
        "env"
    )


def unknown_observation(rows: Iterable[int]) -> UsageError:
    return UsageError(
        "the observation is unknown after the env's own set_state. Step or reset first; or use "
        "batchenv.get_state and batchenv.set_state, which keep the observation",
        rows,
    )
