"""Reads the actions of Anthropic's and OpenAI's computer-use tools, and those of our recordings."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from batchenv.errors import SpaceError, UsageError, whole_number
from batchenv.remote.computer.actions import (
    Action,
    Click,
    Done,
    Drag,
    Key,
    Move,
    Scroll,
    Type,
    Wait,
)

_OURS = {kind.__name__.lower(): kind for kind in (Click, Move, Drag, Scroll, Type, Key, Wait, Done)}
_DIRECTIONS = {"up": (0, -1), "down": (0, 1), "left": (-1, 0), "right": (1, 0)}
_HISTORY_KEYS = {"back": "alt+left", "forward": "alt+right"}
_PIXELS_A_NOTCH = 120  # as Chromium scrolls
_USUAL_WAIT = 1.0


def parse(action: Any) -> Action:
    """The action that a tool's call stands for: its dict, or the SDK's object, or the whole call.

    One that only looks, such as ``screenshot``, is ``Wait(0)``.

    >>> parse({"action": "left_click", "coordinate": [30, 40]}) == Click(30, 40)
    True
    >>> parse({"type": "keypress", "keys": ["CTRL", "A"]})
    Key(keys='CTRL+A', seconds=0.0)
    """
    if isinstance(action, Action):
        return action
    given = action.model_dump() if hasattr(action, "model_dump") else action
    if not isinstance(given, Mapping):
        raise UsageError(f"{action!r:.80} is no action; give one of batchenv.computer's, or a dict")
    for key in ("input", "action"):
        if isinstance(given.get(key), Mapping):
            return parse(given[key])
    fields = {key: value for key, value in given.items() if value is not None}
    try:
        parsed = _from_anthropic(fields) if "action" in fields else _from_openai(fields, given)
    except UsageError:
        raise
    except (KeyError, TypeError, ValueError, IndexError, OverflowError) as error:
        reason = f"it lacks or misspells {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"cannot read the action {given!r:.200}: {reason}") from None
    if parsed is None:
        raise UsageError(f"the action {given!r:.200} is of no known kind")
    return parsed


def _from_anthropic(fields: dict[str, Any]) -> Action | None:
    kind = fields["action"]
    x, y = fields.get("coordinate", (None, None))
    keys = fields.get("text") or fields.get("key", "")
    match kind:
        case "left_click" | "middle_click" | "right_click":
            return Click(x, y, kind.removesuffix("_click"), keys=keys)
        case "double_click" | "triple_click":
            return Click(
                x, y, double=kind == "double_click", triple=kind == "triple_click", keys=keys
            )
        case "mouse_move":
            return Move(*fields["coordinate"])
        case "left_mouse_down" | "left_mouse_up":
            return Move(x, y, left_button=kind == "left_mouse_down")
        case "left_click_drag":
            from_x, from_y = fields.get("start_coordinate", (None, None))
            return Drag(from_x, from_y, x, y, keys=keys)
        case "scroll":
            across, down = _DIRECTIONS[fields["scroll_direction"]]
            amount = whole_number("scroll_amount", fields["scroll_amount"], 0)
            return Scroll(x, y, across * amount, down * amount, keys=keys)
        case "type":
            return Type(fields["text"])
        case "key":
            return Key(fields["text"])
        case "hold_key":
            return Key(fields["text"], fields["duration"])
        case "wait":
            return Wait(fields.get("duration", _USUAL_WAIT))
        case "screenshot" | "cursor_position" | "zoom":
            return Wait(0)
    return None


def _from_openai(fields: dict[str, Any], given: Mapping[str, Any]) -> Action | None:
    kind = fields["type"]
    own = {key: value for key, value in given.items() if key != "type"}
    if kind in _OURS and own.keys() == _OURS[kind].__dataclass_fields__.keys():  # type: ignore[attr-defined]
        return _OURS[kind](**own)
    keys = fields.get("keys", "")
    keys = keys if isinstance(keys, str) else "+".join(keys)
    button = {"wheel": "middle"}.get(fields.get("button", "left"), fields.get("button", "left"))
    match kind:
        case "click" if button in _HISTORY_KEYS:
            return Key(_HISTORY_KEYS[button])
        case "click" | "double_click":
            return Click(fields["x"], fields["y"], button, kind == "double_click", keys=keys)
        case "move":
            return Move(fields["x"], fields["y"])
        case "drag":
            path = [(p["x"], p["y"]) if isinstance(p, Mapping) else p for p in fields["path"]]
            (x, y), *via, (to_x, to_y) = path
            return Drag(x, y, to_x, to_y, via=via, keys=keys)
        case "scroll" if fields.keys() & {"scroll_x", "scroll_y"}:
            dx, dy = (_notches(fields.get(key, 0)) for key in ("scroll_x", "scroll_y"))
            return Scroll(fields["x"], fields["y"], dx, dy, keys=keys)
        case "keypress" | "key":
            return Key(keys)
        case "wait":
            return Wait(fields["ms"] / 1000 if "ms" in fields else _USUAL_WAIT)
        case "screenshot":
            return Wait(0)
        case "type" | "scroll" | "done":
            return _OURS[kind](**own)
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
