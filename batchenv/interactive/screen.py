"""What a player or a viewer draws on, and takes keys from: a window, or a page in a browser."""

from __future__ import annotations

import collections
import queue
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from batchenv.core.env import Env
from batchenv.core.wrapper import unwrap
from batchenv.errors import whole_number

# False for a window. For a page: True, or its port, or "host:port".
Web: TypeAlias = bool | int | str

_LONGEST_SIDE = 8192
_MAX_EVENTS = 1000  # that wait for a caller who is not reading them
_MAX_MOVES = 100  # of the mouse alone, which must leave room for keys and clicks


def check_size(width: int, height: int) -> None:
    whole_number("width", width, 1, _LONGEST_SIDE)
    whole_number("height", height, 1, _LONGEST_SIDE)


def title_for(env: Env) -> str:
    origin = unwrap(env)._stack_traits.origin
    return f"batchenv: {origin.id}" if origin else "batchenv"


class Buttons(NamedTuple):
    """The keys that a page offers to tap, and to press from a gamepad. Each has its label."""

    game: Sequence[tuple[str, str]] = ()
    controls: Sequence[tuple[str, str]] = ()
    has_sticks: bool = False  # whether a gamepad's sticks are wanted as numbers, and not as arrows
    others: Sequence[str] = ("F1", "F3")  # function keys that have a use but no button


class Input:
    """What the person has done, on its way from another thread."""

    def __init__(self) -> None:
        self.events: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._buttons = 0
        # A gamepad's two sticks, each to the right and up from -1 to 1; then its two triggers.
        self.sticks: Sequence[float] = ()

    def add(self, *event: Any) -> None:
        """Keys and the mouse share one queue, so that a click cannot overtake what was typed."""
        room = _MAX_EVENTS
        if event[0] == "pointer":
            room = _MAX_MOVES if event[3] == self._buttons else _MAX_EVENTS
            self._buttons = event[3]
        if self.events.qsize() < room or event[0] == "closed":
            self.events.put(event)

    def next_event(self, seconds: float) -> tuple[Any, ...]:
        try:
            return self.events.get(timeout=max(seconds, 0))
        except queue.Empty:
            return ("nothing",)


class Screen:
    """Once it is closed, by the user or by ``close``, ``show`` does nothing."""

    close: Callable[[], Any]
    url: str | None = None
    is_watched = True  # a page may have nobody looking at it,
    was_watched = True  # may never have had,
    is_abandoned = False  # or may have had nobody for longer than a reload takes

    def __init__(self) -> None:
        self._input = Input()
        self._held: list[str] = []
        self.has_caps_lock = False
        self.times_left = 0  # how often the person has turned to another window or tab
        self._pointer: collections.deque[list[Any]] = collections.deque(maxlen=_MAX_EVENTS)

    @property
    def is_open(self) -> bool:
        raise NotImplementedError

    @property
    def frames(self) -> int:
        """How many have been drawn."""
        raise NotImplementedError

    @property
    def draw_seconds(self) -> float:
        """The processor time that the last frame took on this machine."""
        raise NotImplementedError

    def show(self, picture: np.ndarray, text: str = "", banner: str = "") -> None:
        """Replace what is shown, without waiting. The text and the banner go in a panel beside the
        picture; with neither, there is no panel."""
        raise NotImplementedError

    def offer(self, buttons: Buttons) -> None:
        """Call this before the first ``show``. A window has the keyboard alone."""

    @property
    def sticks(self) -> Sequence[float]:
        return self._input.sticks

    def poll(self, seconds: float = 0) -> tuple[list[str], list[str]]:
        """Wait up to that long for a key to go down. Give it, and those held, oldest first.

        Further presses are left for the next call, so that two quick taps never merge.
        """
        while True:
            kind, *keys = self._input.next_event(seconds)
            if kind == "pointer":
                self._pointer.append(keys)
            if kind == "caps":
                self.has_caps_lock = keys[0]
            if kind == "blur":
                self._held = []
                self.times_left += 1
            if kind in ("press", "release"):
                self._held = [key for key in self._held if key not in keys]
            if kind == "press":
                self._held += keys
                return keys, list(self._held)
            if kind in ("nothing", "closed"):
                return [], list(self._held)
            seconds = 0

    def take_pointer(self) -> list[list[Any]]:
        """Where the mouse has been, up to the last ``poll``: x and y as shares of the picture, and
        VNC's mask of buttons."""
        return [self._pointer.popleft() for _ in range(len(self._pointer))]
