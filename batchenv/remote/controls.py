"""Turns an action, which says what is held, into key and pointer events."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from batchenv.errors import UsageError
from batchenv.remote.events import Event, KeyEvent, PointerEvent
from batchenv.remote.keysyms import is_modifier, keysym
from batchenv.types import DictType, Discrete, TensorType

# The action of one remote that has no keys.
NO_KEYS = {"keys": np.zeros((1, 0), np.int8)}


def key_codes(keys: Iterable[str | int]) -> list[int]:
    if isinstance(keys, str) or not isinstance(keys, Iterable):
        raise UsageError(f"keys must be a list of keys, such as ['left', 'a']; got {keys!r}")
    codes = [keysym(key) for key in keys]
    if len(set(codes)) < len(codes):
        raise UsageError(f"keys names one key twice: {keys}")
    return codes


def action_space(keys: int, size: tuple[int, int] | None, buttons: int) -> DictType:
    """With a pointer if there is a ``size`` for it to move in."""
    spaces = {"keys": _switches(keys)}
    if size is not None:
        spaces["pointer"] = pointer = TensorType(Discrete(size), (2,))
        pointer._origin = ("MultiDiscrete",)
        spaces["buttons"] = _switches(buttons)
    return DictType(spaces)


def _switches(count: int) -> TensorType:
    space = TensorType(Discrete(2, "int8"), (count,))
    space._origin = ("MultiBinary", count) if count else ()
    return space


class Controls:
    """What one remote has been sent. Raw events do not count towards the next difference."""

    def __init__(self, codes: Sequence[int]) -> None:
        self._codes = codes
        self._held: list[int] = []
        self._pointer: PointerEvent | None = None
        # What is really down, by whichever means.
        self._down: dict[int, None] = {}
        self._last_pointer: PointerEvent | None = None

    def towards(
        self, keys: np.ndarray, pointer: np.ndarray | None = None, buttons: np.ndarray | None = None
    ) -> list[Event]:
        """Releases, then presses with modifiers first, then the pointer."""
        held = [self._codes[index] for index in keys.nonzero()[0].tolist()]
        events: list[Event] = []
        if held != self._held:
            events += [KeyEvent(code, False) for code in self._held if code not in held]
            pressed = [code for code in held if code not in self._held]
            events += map(KeyEvent, sorted(pressed, key=lambda code: not is_modifier(code)))
            self._held = held
        if pointer is not None and buttons is not None:
            mask = sum(int(is_down) << bit for bit, is_down in enumerate(buttons.tolist()))
            x, y = pointer.tolist()
            if (event := PointerEvent(x, y, mask)) != self._pointer:
                events.append(event)
                self._pointer = event
        return events

    def describe(self, action: dict[str, np.ndarray]) -> None:
        """Fill in ``action`` so that going ``towards`` it sends nothing."""
        action["keys"][:] = [code in self._held for code in self._codes]
        if "pointer" in action:
            self._pointer = pointer = self._pointer or PointerEvent(0, 0)
            action["pointer"][:] = pointer.x, pointer.y
            action["buttons"][:] = pointer.buttonmask >> np.arange(len(action["buttons"])) & 1

    def note(self, sent: Iterable[Event]) -> None:
        for event in sent:
            if isinstance(event, PointerEvent):
                self._last_pointer = event
            elif isinstance(event, KeyEvent) and event.down:
                self._down[event.keysym] = None
            elif isinstance(event, KeyEvent):
                self._down.pop(event.keysym, None)

    def release_all(self) -> list[Event]:
        events: list[Event] = [KeyEvent(code, False) for code in reversed(self._down)]
        if (last := self._last_pointer) is not None and last.buttonmask:
            events.append(PointerEvent(last.x, last.y))
        self._held, self._down, self._pointer, self._last_pointer = [], {}, None, None
        return events
