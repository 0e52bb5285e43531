"""What an agent can do to a remote, and how the rewarder protocol spells it."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from batchenv.errors import UsageError, number, whole_number
from batchenv.remote.keysyms import chord as read_chord, keysym

_SHIFTED = frozenset(map(ord, '~!@#$%^&*()_+{}|:"<>?'))
_AXES = {
    **{name: f"JoystickAxis{name}Event" for name in ("X", "Y", "Z", "Rx", "Ry", "Rz")},
    **{name: f"Joystick{name}Event" for name in ("Slider0", "Slider1")},
}


@dataclass(frozen=True)
class KeyEvent:
    """A key goes down, and stays so until it is released.

    >>> KeyEvent.build("ctrl-t") == [
    ...     KeyEvent("ctrl"), KeyEvent("t"), KeyEvent("t", False), KeyEvent("ctrl", False)
    ... ]
    True
    """

    keysym: int
    down: bool

    def __init__(self, keysym: str | int, down: bool = True) -> None:
        if down not in (True, False):
            raise UsageError(f"down must be True or False; got {down!r}")
        vars(self).update(keysym=_keysym(keysym), down=bool(down))

    @classmethod
    def by_name(cls, name: str, down: bool = True) -> KeyEvent:
        return cls(name, down)

    @classmethod
    def build(cls, chord: str) -> list[KeyEvent]:
        """Press the keys of a chord such as ``"ctrl+t"`` in order, and release them in reverse."""
        names = read_chord(chord)
        return [*map(cls, names), *(cls(name, False) for name in reversed(names))]

    def compile(self) -> list[Any]:
        return ["KeyEvent", self.keysym, self.down]


_keysym = keysym


@dataclass(frozen=True)
class PointerEvent:
    """The pointer is at a pixel, with these buttons down: 1 left, 2 middle, 4 right, and 8 and 16
    for the wheel's up and down."""

    x: int
    y: int
    buttonmask: int = 0

    def __post_init__(self) -> None:
        for name, limit in (("x", 65535), ("y", 65535), ("buttonmask", 255)):
            vars(self)[name] = whole_number(name, getattr(self, name), 0, limit)

    def compile(self) -> list[Any]:
        return ["PointerEvent", self.x, self.y, self.buttonmask]


@dataclass(frozen=True)
class JoystickEvent:
    """An axis (X, Y, Z, Rx, Ry, Rz, Slider0 or Slider1) is moved. Only the WebSocket carries it."""

    axis: str
    amount: float

    def __post_init__(self) -> None:
        if self.axis not in _AXES:
            raise UsageError(f"axis must be one of {list(_AXES)}; got {self.axis!r}")
        vars(self)["amount"] = number("amount", self.amount, -1e9, 1e9)

    def compile(self) -> list[Any]:
        return [_AXES[self.axis], self.amount]


class Peek(enum.Enum):
    """In a row's events, it makes the step leave that row's rewards where they are."""

    REWARD = "PeekReward"


PeekReward = Peek.REWARD
Event: TypeAlias = KeyEvent | PointerEvent | JoystickEvent


def read_event(given: Any) -> Event:
    """An event, from itself or from a tuple or list such as ``("KeyEvent", "left", True)``."""
    if isinstance(given, Event):
        return given
    kind, *fields = given if isinstance(given, list | tuple) and given else [None]
    if kind == "KeyEvent" and len(fields) in (1, 2):
        return KeyEvent(*fields)
    if kind == "PointerEvent" and len(fields) in (2, 3):
        return PointerEvent(*fields)
    for axis, name in _AXES.items():
        if kind == name and len(fields) == 1:
            return JoystickEvent(axis, *fields)
    raise UsageError(
        f"{given!r:.80} is not an event; give a KeyEvent, a PointerEvent, a JoystickEvent, or a "
        "tuple such as ('KeyEvent', 'left', True)"
    )


def typed(text: str) -> list[KeyEvent]:
    """A press and a release for each character."""
    if not isinstance(text, str):
        raise UsageError(f"only text can be typed; got {type(text).__name__}")
    return [KeyEvent(key, down) for key in text.replace("\r\n", "\n") for down in (True, False)]


def with_shift(events: Sequence[Event]) -> list[Event]:
    """With Shift held for the symbols that need it on a US keyboard. Most servers see to that."""
    result: list[Event] = []
    for event in events:
        if isinstance(event, KeyEvent) and event.keysym in _SHIFTED:
            result += (
                [KeyEvent("shift"), event] if event.down else [event, KeyEvent("shift", False)]
            )
        else:
            result.append(event)
    return result
