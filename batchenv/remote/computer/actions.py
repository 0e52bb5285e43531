"""What an agent can do to a computer in one turn."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
import unicodedata
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from batchenv.errors import UsageError, number, whole_number
from batchenv.remote.events import Event, KeyEvent, PointerEvent, typed
from batchenv.remote.keysyms import chord, is_modifier, keysym
from batchenv.system.plain_pickle import is_plain

BUTTONS = {"left": 1, "middle": 2, "right": 4}
_WHEEL_UP, _WHEEL_DOWN, _WHEEL_LEFT, _WHEEL_RIGHT = 8, 16, 32, 64
_MAX_CHARACTERS, _MAX_NOTCHES, _MAX_POINTS, _MAX_SECONDS = 100_000, 1000, 1000, 100
MAX_ACTIONS = 1000  # in one turn
# What a page, and a model, call Meta is X11's Super. X11's own Meta is on the Alt key.
_SUPER_FOR_META = {keysym(f"{side}meta"): keysym(f"{side}super") for side in "lr"}
_DRAG_STEPS, _DRAG_SECONDS = 4, 0.02

Point = tuple[int, int]
# Events to send together, or seconds to wait.
Script = list[Sequence[Event] | float]


@dataclass
class Hand:
    """Where the pointer is, and which buttons are held."""

    x: int
    y: int
    buttons: int = 0

    def go(self, x: int | None, y: int | None, pressing: int = 0) -> PointerEvent:
        if x is not None and y is not None:
            self.x, self.y = x, y
        return PointerEvent(self.x, self.y, self.buttons | pressing)


class Action:
    """The base of actions. One with no ``x`` and ``y`` is taken where the pointer is."""

    def as_plain_data(self) -> dict[str, Any]:
        """As recordings keep it, and as ``parse`` reads it."""
        return {"type": type(self).__name__.lower(), **dataclasses.asdict(self)}  # type: ignore[call-overload]

    def _parts(self) -> Sequence[Action]:
        return (self,)

    def _points(self) -> list[Point]:
        x, y = getattr(self, "x", None), getattr(self, "y", None)
        return [] if x is None or y is None else [(x, y)]

    def _script(self, hand: Hand) -> Script:
        return []

    def _set(self, **fields: Any) -> None:
        vars(self).update(fields)

    def _check_place(self, x: Any, y: Any) -> None:
        if x is not None or y is not None:
            self._set(x=_pixel("x", x), y=_pixel("y", y))


def _pixel(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not abs(value) < 1e9:  # type: ignore[operator]
        raise UsageError(f"{name} must be a number of pixels; got {value!r}")
    return round(float(value))


def _button(name: Any) -> int:
    if not isinstance(name, str) or name not in BUTTONS:
        raise UsageError(f"button must be one of {list(BUTTONS)}; got {name!r}")
    return BUTTONS[name]


def _codes(keys: str) -> list[int]:
    return [_SUPER_FOR_META.get(code, code) for code in chord(keys)]


def chords_in(keys: str) -> list[list[int]]:
    """Return the keysyms of one chord; or of several, such as ``"Down Down"``, as xdotool does."""
    words = keys.split() if isinstance(keys, str) else []
    if len(words) > 1:
        whole_number("the number of keys", len(words), 1, MAX_ACTIONS)
        with contextlib.suppress(UsageError):  # it may be one name, such as "Page Down"
            return list(map(_codes, words))
    return [_codes(keys)]


def _holding(keys: str, script: Script) -> Script:
    codes = _codes(keys) if keys else []
    return [list(map(KeyEvent, codes)), *script, [KeyEvent(code, False) for code in codes[::-1]]]


@dataclass(frozen=True)
class Click(Action):
    """``keys``, such as ``"shift"``, are held meanwhile."""

    x: int | None = None
    y: int | None = None
    button: str = "left"
    double: bool = False
    _: KW_ONLY
    triple: bool = False
    keys: str = ""

    def __post_init__(self) -> None:
        self._check_place(self.x, self.y)
        _button(self.button)
        _holding(self.keys, [])

    def _script(self, hand: Hand) -> Script:
        count = 3 if self.triple else 2 if self.double else 1
        up, down = hand.go(self.x, self.y), hand.go(self.x, self.y, _button(self.button))
        return _holding(self.keys, [[up, *[down, up] * count]])


@dataclass(frozen=True)
class Move(Action):
    """With ``left_button``, that button then goes down, or up, and stays so."""

    x: int | None = None
    y: int | None = None
    _: KW_ONLY
    left_button: bool | None = None
    keys: str = ""

    def __post_init__(self) -> None:
        self._check_place(self.x, self.y)
        _holding(self.keys, [])

    def _script(self, hand: Hand) -> Script:
        moved = hand.go(self.x, self.y)
        if self.left_button is not None:
            hand.buttons = int(bool(self.left_button))
        return _holding(self.keys, [[moved, hand.go(self.x, self.y)]])


@dataclass(frozen=True)
class Drag(Action):
    """From ``(x, y)``, through the points of ``via``, to ``(to_x, to_y)``."""

    x: int | None
    y: int | None
    to_x: int
    to_y: int
    button: str = "left"
    _: KW_ONLY
    via: Sequence[Point] = ()
    keys: str = ""

    def __post_init__(self) -> None:
        self._check_place(self.x, self.y)
        try:
            pairs = [(x, y) for x, y in self.via]
        except (TypeError, ValueError):
            raise UsageError(f"via must be a list of (x, y); got {self.via!r:.80}") from None
        whole_number("the number of points", len(pairs), 0, _MAX_POINTS)
        via = tuple((_pixel("x", x), _pixel("y", y)) for x, y in pairs)
        self._set(to_x=_pixel("to_x", self.to_x), to_y=_pixel("to_y", self.to_y), via=via)
        _button(self.button)
        _holding(self.keys, [])

    def _points(self) -> list[Point]:
        return [*super()._points(), *self.via, (self.to_x, self.to_y)]

    def _script(self, hand: Hand) -> Script:
        button = _button(self.button)
        script: Script = [[hand.go(self.x, self.y), hand.go(self.x, self.y, button)]]
        # A program takes it for a drag only if it sees the pointer on its way.
        steps = 1 if len(self.via) >= _DRAG_STEPS else _DRAG_STEPS
        for point in (*self.via, (self.to_x, self.to_y)):
            for x, y in np.linspace((hand.x, hand.y), point, steps + 1)[1:].round().tolist():
                script += [_DRAG_SECONDS, [hand.go(int(x), int(y), button)]]
        return _holding(self.keys, [*script, _DRAG_SECONDS, [hand.go(None, None)]])


@dataclass(frozen=True)
class Scroll(Action):
    """By notches of the wheel: ``dy`` downwards, and ``dx`` to the right."""

    x: int | None = None
    y: int | None = None
    dx: int = 0
    dy: int = 0
    _: KW_ONLY
    keys: str = ""

    def __post_init__(self) -> None:
        self._check_place(self.x, self.y)
        for name in ("dx", "dy"):
            self._set(**{name: whole_number(name, vars(self)[name], -_MAX_NOTCHES, _MAX_NOTCHES)})
        _holding(self.keys, [])

    def _script(self, hand: Hand) -> Script:
        notches = [_WHEEL_DOWN if self.dy > 0 else _WHEEL_UP] * abs(self.dy)
        notches += [_WHEEL_RIGHT if self.dx > 0 else _WHEEL_LEFT] * abs(self.dx)
        masks = [0, *(mask for notch in notches for mask in (notch, 0))]
        return _holding(self.keys, [[hand.go(self.x, self.y, mask) for mask in masks]])


@dataclass(frozen=True)
class Type(Action):
    """Text in any script. A newline is the Enter key, and a tab the Tab key."""

    text: str

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or len(self.text) > _MAX_CHARACTERS:
            raise UsageError(f"text must be a string of up to {_MAX_CHARACTERS:,} characters")
        self._set(text=str(self.text))
        for character in set(self.text) - set("\n\r\t\b"):
            if unicodedata.category(character) in ("Cc", "Cs"):
                raise UsageError(
                    f"{character!r} cannot be typed; to press keys, use Key, as in Key('ctrl+c')"
                )

    def _script(self, hand: Hand) -> Script:
        return [typed(self.text)]


@dataclass(frozen=True)
class Key(Action):
    """A key or a chord, such as ``"Return"`` or ``"ctrl+a"``, which is held for ``seconds``.

    Chords that are separated by spaces are pressed one after another.
    """

    keys: str
    seconds: float = 0

    def __post_init__(self) -> None:
        chords_in(self.keys)
        self._set(seconds=number("seconds", self.seconds, 0, _MAX_SECONDS))

    def _script(self, hand: Hand) -> Script:
        script: Script = []
        for codes in chords_in(self.keys):
            if any(map(is_modifier, codes)):  # the A of CTRL+A names a key, and asks for no Shift
                codes = [code + 32 if ord("A") <= code <= ord("Z") else code for code in codes]
            released = [KeyEvent(code, False) for code in reversed(codes)]
            script += [list(map(KeyEvent, codes)), self.seconds, released]
        return script


@dataclass(frozen=True)
class Wait(Action):
    """Do nothing for so long, and then until the screen has settled."""

    seconds: float = 0.5

    def __post_init__(self) -> None:
        self._set(seconds=number("seconds", self.seconds, 0, _MAX_SECONDS))

    def _script(self, hand: Hand) -> Script:
        return [self.seconds]


@dataclass(frozen=True)
class Done(Action):
    """End the episode. ``check`` finds the answer in ``episode.answer``."""

    answer: Any = None

    def __post_init__(self) -> None:
        if not is_plain(self.answer):
            raise UsageError(f"an answer must be plain data, such as text; got {self.answer!r:.80}")


@dataclass(frozen=True)
class Several(Action):
    """Actions that are taken in order, as one step. The screen settles after each of them.

    If the task ends on the way, the rest are not taken.
    """

    actions: Sequence[Action]

    def __post_init__(self) -> None:
        is_list = isinstance(self.actions, list | tuple)
        if not is_list or not all(isinstance(each, Action) for each in self.actions):
            raise UsageError(f"actions must be a list of actions; got {self.actions!r:.80}")
        parts = tuple(part for each in self.actions for part in each._parts())
        whole_number("the number of actions", len(parts), 1, MAX_ACTIONS)
        self._set(actions=parts)

    def as_plain_data(self) -> dict[str, Any]:
        return {"type": "several", "actions": [each.as_plain_data() for each in self.actions]}

    def _parts(self) -> Sequence[Action]:
        return self.actions

    def _points(self) -> list[Point]:
        return [point for each in self.actions for point in each._points()]
