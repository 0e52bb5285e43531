"""Reads the actions of Anthropic's and OpenAI's computer-use tools, and those of our recordings."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchenv.errors import SpaceError, UsageError, whole_number
from batchenv.remote.computer.actions import (
    MAX_ACTIONS,
    Action,
    Click,
    Done,
    Drag,
    Key,
    Move,
    Scroll,
    Several,
    Type,
    Wait,
)

_OURS = {kind.__name__.lower(): kind for kind in (Click, Move, Drag, Scroll, Type, Key, Wait, Done)}
_DIRECTIONS = {"up": (0, -1), "down": (0, 1), "left": (-1, 0), "right": (1, 0)}
_HISTORY_KEYS = {"back": "alt+left", "forward": "alt+right"}
_PIXELS_A_NOTCH = 120  # as Chromium scrolls
_USUAL_WAIT = 1.0
# These fields of a whole call say which call it is, and ask nothing of the computer.
_LABELS = ("id", "call_id", "type", "name", "caller", "cache_control")


class _Fields:
    """The fields of a call. It notes which have been read, so that the others can be refused."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.unread = {key: value for key, value in given.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self.unread

    def take(self, key: str, *default: Any) -> Any:
        return self.unread.pop(key, *default)


def parse(action: Any) -> Action:
    """Return the action that a call of a computer-use tool asks for.

    The call may be an object of the ``anthropic`` or ``openai`` package, or its dict. It may be the
    whole call, or only its action. A call that only looks, such as ``screenshot``, is ``Wait(0)``.
    A field that cannot be followed is refused.

    >>> parse({"action": "left_click", "coordinate": [30, 40]}) == Click(30, 40)
    True
    >>> parse({"type": "keypress", "keys": ["CTRL", "A"]})
    Key(keys='CTRL+A', seconds=0.0)
    """
    if isinstance(action, Action):
        return action
    if isinstance(action, list) and action:
        return _in_order(list(map(parse, action)))
    given = _as_data(action)
    if not isinstance(given, Mapping):
        raise UsageError(
            f"{action!r:.80} is not an action; give an action from batchenv.computer, or a dict"
        )
    fields = _Fields(given)
    try:
        parsed = _read(fields, given)
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError, IndexError, OverflowError) as error:
        reason = f"it lacks or misspells {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"cannot read the action {given!r:.200}: {reason}") from None
    if parsed is None:
        raise UsageError(f"the action {given!r:.200} has an unknown type")
    if fields.unread:
        names = ", ".join(map(repr, fields.unread))
        raise UsageError(
            f"cannot carry out {names:.200} in the action {given!r:.200}; leave that out"
        )
    return parsed


def _as_data(value: Any) -> Any:
    return value.model_dump() if hasattr(value, "model_dump") else value


def _in_order(actions: list[Action]) -> Action:
    return actions[0] if len(actions) == 1 else Several(actions)


def _read(fields: _Fields, given: Mapping[str, Any]) -> Action | None:
    if isinstance(given.get("action"), str):
        return _from_anthropic(fields.take("action"), fields)
    if "input" in fields or "action" in fields or "actions" in fields:
        for label in _LABELS:
            fields.take(label, None)
        return _from_whole_call(fields, given.get("type"), given.get("name"))
    kind = fields.take("type")
    own = {key: value for key, value in given.items() if key != "type"}
    if kind in _OURS:
        names = {field.name for field in dataclasses.fields(_OURS[kind])}  # type: ignore[arg-type]
        # Version 1 of recordings may have a move without `keys`.
        is_ours = own.keys() == names or "left_button" in own or kind in ("type", "done")
        if is_ours or (kind == "scroll" and not own.keys() & {"scroll_x", "scroll_y"}):
            return _OURS[kind](**{key: fields.take(key, None) for key in names & own.keys()})
    return _from_openai(kind, fields)


def _from_whole_call(fields: _Fields, kind: Any, name: Any) -> Action | None:
    if "input" in fields:
        inner = _as_data(fields.take("input"))
        toolset = fields.take("toolset_name", None)
        if toolset not in (None, "computer"):
            raise UsageError(f"the call is for the toolset {toolset!r:.40}, not for 'computer'")
        if toolset is None and name not in (None, "computer"):
            raise UsageError(f"the call is for the tool {name!r:.40}, not for 'computer'")
        if toolset is not None and "action" in inner:
            raise UsageError(f"cannot carry out 'action' in a call of {name!r:.40}; leave that out")
        return parse(inner if toolset is None else {**inner, "action": name})
    if fields.take("status", None) == "incomplete":
        raise UsageError("the call is incomplete, so it may lack some of its actions")
    if checks := fields.take("pending_safety_checks", None):
        raise UsageError(
            f"the call has pending_safety_checks: {checks!r:.200}. If you accept them, give "
            "parse(call.actions or call.action) in its place"
        )
    # If a call has both, `action` is left unread, unless it only repeats the other.
    actions = list(fields.take("actions", ())) or [fields.take("action")]
    if [fields.unread.get("action")] == actions:
        fields.take("action")
    return Several(list(map(parse, actions))) if kind == "several" else parse(actions)


def _from_anthropic(kind: str, fields: _Fields) -> Action | None:
    def place(key: str = "coordinate") -> tuple[Any, Any]:
        x, y = fields.take(key, (None, None))
        return x, y

    def held_keys() -> Any:
        return fields.take("text", "") or fields.take("key", "")

    match kind:
        case "left_click" | "middle_click" | "right_click":
            return Click(*place(), kind.removesuffix("_click"), keys=held_keys())
        case "double_click":
            return Click(*place(), double=True, keys=held_keys())
        case "triple_click":
            return Click(*place(), triple=True, keys=held_keys())
        case "mouse_move":
            x, y = fields.take("coordinate")
            return Move(x, y, keys=held_keys())
        case "left_mouse_down" | "left_mouse_up":
            return Move(*place(), left_button=kind == "left_mouse_down", keys=held_keys())
        case "left_click_drag":
            return Drag(*place("start_coordinate"), *place(), keys=held_keys())
        case "scroll":
            across, down = _DIRECTIONS[fields.take("scroll_direction")]
            amount = whole_number("scroll_amount", fields.take("scroll_amount"), 0)
            return Scroll(*place(), across * amount, down * amount, keys=held_keys())
        case "type":
            return Type(fields.take("text"))
        case "key":
            repeat = whole_number("repeat", fields.take("repeat", 1), 1, MAX_ACTIONS)
            return _in_order([Key(fields.take("text"))] * repeat)
        case "hold_key":
            return Key(fields.take("text"), fields.take("duration"))
        case "wait":
            return Wait(fields.take("duration", _USUAL_WAIT))
        case "zoom":
            fields.take("region", None)  # the caller cuts it from the screen that it observes
            return Wait(0)
        case "screenshot" | "cursor_position":
            return Wait(0)
    return None


def _from_openai(kind: str, fields: _Fields) -> Action | None:
    def place() -> tuple[Any, Any]:
        return fields.take("x"), fields.take("y")

    def keys() -> str:
        given = fields.take("keys", "")
        return given if isinstance(given, str) else "+".join(given)

    match kind:
        case "click" | "double_click":
            button = fields.take("button", "left")
            if kind == "click" and button in _HISTORY_KEYS:
                chord = "+".join(filter(None, [keys(), _HISTORY_KEYS[button]]))
                return Several([Move(*place()), Key(chord)])
            button = "middle" if button == "wheel" else button
            return Click(*place(), button, kind == "double_click", keys=keys())
        case "move":
            return Move(*place(), keys=keys())
        case "drag":
            points = map(_as_data, fields.take("path"))
            path = [(p["x"], p["y"]) if isinstance(p, Mapping) else p for p in points]
            (x, y), *via, (to_x, to_y) = path
            return Drag(x, y, to_x, to_y, via=via, keys=keys())
        case "scroll":
            dx, dy = (_notches(fields.take(key, 0)) for key in ("scroll_x", "scroll_y"))
            return Scroll(*place(), dx, dy, keys=keys())
        case "keypress" | "key":
            return Key(keys())
        case "wait":
            return Wait(fields.take("ms") / 1000 if "ms" in fields else _USUAL_WAIT)
        case "screenshot":
            return Wait(0)
    return None


def _notches(pixels: float) -> int:
    return int(math.copysign(max(round(abs(pixels) / _PIXELS_A_NOTCH), 1), pixels)) if pixels else 0


class ActionSpace:
    """The actions on a screen of some size, as the ``space`` of an ``ObjectType``."""

    def __init__(self, width: int, height: int) -> None:
        self.size = width, height
        self.seed(None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActionSpace) and other.size == self.size

    def seed(self, seed: int | None) -> None:
        self._rng = np.random.default_rng(seed)

    def sample(self) -> Action:
        """A click anywhere. Random keys could run a command."""
        return Click(*self._rng.integers(self.size).tolist())

    def as_plain_data(self, given: Any) -> dict[str, Any]:
        """Or a refusal. Whatever checks or records actions calls this."""
        try:
            action = parse(given)
        except UsageError as error:
            raise SpaceError(error.message) from None
        width, height = self.size
        for x, y in action._points():
            if not (0 <= x < width and 0 <= y < height):
                raise SpaceError(f"{action} is off the screen, which is {width}x{height}")
        return action.as_plain_data()
