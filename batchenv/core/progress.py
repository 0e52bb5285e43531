"""The truth about an env's steps, which the env keeps and the layers above it read."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from batchenv.errors import ClosedError, UsageError


class Hold(NamedTuple):
    """The rows that are to sit out the next step. All stand at the start of an episode."""

    rows: np.ndarray  # a mask
    # True if the stack cannot hold rows. They then take the step, which no layer is to count, and
    # are reset afterwards.
    is_filler: bool = False

    def of(self, rows: slice) -> Hold | None:
        """The share of some of the rows, if any of them is held."""
        return Hold(self.rows[rows], self.is_filler) if self.rows[rows].any() else None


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
        # Set by the caller, for the length of one `act`.
        self.hold: Hold | None = None
        self.lost: np.ndarray | None = None
        # Set by an adapter, for the length of one `act`: the dtype in which the rows are to get
        # real actions, if that is not their space's.
        self.real_dtype: np.dtype | None = None
        # The thread of an adapter, while that is in a call. For it alone, a row whose episode ends
        # waits for its reset, and no look at the row brings that on.
        self.patient_thread: int | None = None
        # Whether some Gymnasium rows have yet to get the reset that opens their episode. Each gets
        # it when it is first needed, or by `OPEN`.
        self.owes_resets = False
        # The rows that `callmethod` has put in a state whose observation cannot be found out.
        self.unseen_rows: set[int] = set()

    def is_patient(self) -> bool:
        return self.patient_thread is not None and self.patient_thread == threading.get_ident()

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


def unseen(rows: Iterable[int]) -> UsageError:
    return UsageError(
        "the env's own set_state was called, and it does not say what there is to observe now. "
        "Step or reset first; or use batchenv.get_state and batchenv.set_state, which keep that",
        rows,
    )
