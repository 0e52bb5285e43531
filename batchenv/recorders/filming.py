"""The loop that takes the frames of episodes, for the video recorder and for the Monitor."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from batchenv.core.events import Event, Reset, Step
from batchenv.pictures.camera import Camera


class Director(Protocol):
    """Decides which episodes are filmed, and what becomes of their frames."""

    def _filmed_rows(self) -> Iterable[int]:
        """Return the rows whose present episodes are being filmed."""

    def _rows_in_view(self, row: int) -> Sequence[int]:
        """Return the rows that a frame of the film of ``row`` shows."""

    def _add_frame(self, row: int, pictures: list[np.ndarray], ac: Any) -> None:
        """Take a frame, with the batch's action that followed it, or ``None`` if it is the last."""


class Filming:
    """Gives a film the frame on which each action was taken, and then the one that it ends on.

    A wrapper calls each method from its hook of the same name, with itself as the director.
    """

    def __init__(self, camera: Camera, shows_end: bool) -> None:
        self._camera = camera
        self._shows_end = shows_end
        self.pictures: dict[int, list[np.ndarray]] = {}  # by filmed row, from before the step
        self._ends: dict[int, list[np.ndarray]] = {}  # of the episodes that have just ended
        self._is_drawing = False  # stays true if a render fails, or is stuck and given up

    def _take(self, director: Director, row: int) -> list[np.ndarray]:
        # Copies, since the step may overwrite their source.
        return [x.copy() for x in self._camera.pictures(director._rows_in_view(row))]

    def before_step(self, director: Director, takes_pictures: bool = True) -> None:
        rows = list(director._filmed_rows())
        self.pictures = {}
        if self._shows_end:
            self._camera.keep_last(rows)
        if takes_pictures:
            self._is_drawing = True
            self.pictures = {row: self._take(director, row) for row in rows}
            self._is_drawing = False

    def prefetch(self, director: Director, event: Event) -> None:
        self._ends = {}
        rows: list[int] = []
        if isinstance(event, Step):
            rows = [row for row in self.pictures if event.ended[row]]
        else:
            self._camera.ask_again()
            if isinstance(event, Reset) and not event.after_failure:
                rows = [row for row in director._filmed_rows() if event.mask[row]]
        for row in rows if self._shows_end else ():
            if (last := self._camera.last_picture(row)) is not None:
                in_view = director._rows_in_view(row)
                self._ends[row] = [
                    last if x == row else self._camera.pictures([x])[0] for x in in_view
                ]

    def on_step(self, director: Director, step: Step) -> None:
        for row, pictures in self.pictures.items():
            if step.moved[row]:
                director._add_frame(row, pictures, step.ac)

    def end_episode(self, director: Director, row: int) -> None:
        """Add the last frame of the episode that has just ended in ``row``, if that is known."""
        if row in self._ends:
            director._add_frame(row, self._ends.pop(row), None)

    def finish(self, director: Director, rows: Iterable[int]) -> None:
        """Add the frames that the unfinished episodes of ``rows`` have got to."""
        for row in () if self._is_drawing else list(rows):
            pictures = None
            with contextlib.suppress(Exception):  # the env may be what failed
                pictures = self._take(director, row)
            if pictures is not None:
                director._add_frame(row, pictures, None)
