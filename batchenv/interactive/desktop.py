"""Plays a remote desktop, or a computer task, with the whole keyboard and the mouse."""

from __future__ import annotations

import collections
import string
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from batchenv import types_np
from batchenv.interactive.key_names import CHARACTERS
from batchenv.interactive.keymaps import KeyMap
from batchenv.remote.computer.actions import BUTTONS, Action, Click, Done, Drag, Key, Scroll, Type
from batchenv.remote.keysyms import is_modifier, keysym, name_of
from batchenv.types import DictType

# A window names physical keys, and VNC wants what they type: these are for a US keyboard.
_SHIFTED = dict(zip("`1234567890-=[]\\;',./", '~!@#$%^&*()_+{}|:"<>?', strict=True))
_NAMES = {
    **{name: name.lower() for name in [*string.ascii_uppercase, *string.digits]},
    **{name: character for character, name in CHARACTERS.items()},
    **{name: name.lower() for name in ("LEFT", "RIGHT", "UP", "DOWN", "HOME", "END", "DELETE")},
    **{f"F{number}": f"f{number}" for number in range(5, 12)},
    **{"KP_ADD": "+", "KP_SUBTRACT": "-"},
    **{f"KP_{digit}": digit for digit in string.digits},
    **{
        f"{side}_{name}": side[0].lower() + short
        for side in ("LEFT", "RIGHT")
        for name, short in (("SHIFT", "shift"), ("CONTROL", "ctrl"), ("ALT", "alt"))
    },
    **{"PAGE_UP": "pgup", "PAGE_DOWN": "pgdn", "INSERT": "ins", "KP_ENTER": "kpenter", "F4": "esc"},
}
_SHIFTS = {"LEFT_SHIFT", "RIGHT_SHIFT"}
_WHEEL, _WHEEL_DOWN = 24, 16
_CLICK_PIXELS = 3  # by which a hand may slip


def _code(name: str, is_shifted: bool, has_caps_lock: bool = False) -> int:
    key = _NAMES[name]
    is_shifted ^= has_caps_lock and key.isalpha()
    return keysym(_SHIFTED.get(key, key.upper()) if is_shifted and len(key) == 1 else key)


# The `keys` of a VNCEnv on which all of them can be typed.
WHOLE_KEYBOARD = sorted(
    {_code(name, is_shifted) for name in _NAMES for is_shifted in (False, True)}
)


_KEYS = {_code(name, is_shifted): name for name in reversed(_NAMES) for is_shifted in (True, False)}


def key_of(code: int) -> str | None:
    """The name of the key that types a keysym."""
    return _KEYS.get(code)


class DesktopControls(KeyMap):
    """A key map for a ``VNCEnv``'s own actions. It also reads the mouse."""

    help = ["keys and the mouse go to the remote", "F4: its Escape"]

    def __init__(self, space: DictType, codes: Sequence[int]) -> None:
        super().__init__()
        self._space, self._places = space, {code: index for index, code in enumerate(codes)}
        self.uses = {name for name in _NAMES if _code(name, False) in self._places}
        # Every change of the buttons waits for a step of its own, so that no quick click is lost.
        self._pointer = collections.deque([(0.0, 0.0, 0)], maxlen=256)
        self._codes: dict[str, int] = {}  # of the held keys, which Shift must not press anew

    def point(self, across: float, down: float, buttons: int) -> None:
        if len(self._pointer) > 1 and self._pointer[-1][2] == self._pointer[-2][2] == buttons:
            self._pointer.pop()
        self._pointer.append((across, down, buttons))

    def __call__(self, keys: Iterable[str]) -> Any:
        ac, keys = types_np.zeros(self._space, (1,)), [key for key in keys if key in _NAMES]
        is_shifted = bool(_SHIFTS & set(keys))
        self._codes = {
            key: self._codes.get(key) or _code(key, is_shifted, self.has_caps_lock) for key in keys
        }
        for key, code in self._codes.items():
            if (place := self._places.get(code, self._places.get(_code(key, False)))) is not None:
                ac["keys"][0, place] = 1
        if "pointer" in ac:
            if len(self._pointer) > 1:
                self._pointer.popleft()
            *shares, buttons = self._pointer[0]
            size = self._space["pointer"].eltype.n  # type: ignore[attr-defined]
            ac["pointer"][0] = np.clip(np.multiply(shares, size), 0, np.subtract(size, 1))
            ac["buttons"][0] = buttons >> np.arange(ac["buttons"].shape[1]) & 1
        return ac


class ComputerControls(KeyMap):
    """A key map for a ``ComputerEnv``: each key, click, drag or turn of the wheel is one action."""

    help = ["keys, mouse: go to the task", "F10: done", "F4: its Escape"]
    # F5 would reload a page, and so fail its task, for a person who only meant to save.
    uses = frozenset(_NAMES) - {"F5"}

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self._size = size
        self._pressed: tuple[int, int, str] | None = None  # where which button went down

    def fires(self, keys: list[str]) -> bool:
        return keys[-1] in self.uses and not is_modifier(_code(keys[-1], False))

    def point(self, across: float, down: float, buttons: int) -> None:
        width, height = self._size
        x, y = (
            np.clip([across * width, down * height], 0, [width - 1, height - 1])
            .astype(int)
            .tolist()
        )
        is_inside = 0 <= across < 1 and 0 <= down < 1
        held = next((name for name, bit in BUTTONS.items() if buttons & bit), None)
        if buttons & _WHEEL and is_inside:
            self.waiting.append([Scroll(x, y, dy=1 if buttons & _WHEEL_DOWN else -1)])
        elif held is not None and self._pressed is None and is_inside:
            self._pressed = x, y, held
        elif held is None and self._pressed is not None:
            (from_x, from_y, button), self._pressed = self._pressed, None
            is_click = max(abs(x - from_x), abs(y - from_y)) <= _CLICK_PIXELS
            self.waiting.append(
                [Click(from_x, from_y, button) if is_click else Drag(from_x, from_y, x, y, button)]
            )

    def __call__(self, keys: Iterable[str]) -> list[Action] | None:
        keys = [key for key in keys if key in _NAMES]
        if not keys or not self.fires(keys):
            return None
        if keys[-1] == "F10":
            return [Done()]
        held = [code for key in keys if is_modifier(code := _code(key, False))]
        code = _code(keys[-1], bool(_SHIFTS & set(keys)), self.has_caps_lock)
        if code < 127 and len(held) == len(_SHIFTS & set(keys)):
            return [Type(chr(code))]
        return [Key("+".join(map(name_of, [*held, _code(keys[-1], False)])))]
