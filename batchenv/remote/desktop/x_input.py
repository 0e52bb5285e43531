"""Gives keys and the pointer to a desktop of ours, with any character typed as it is.

X11 types only what is on its keyboard. For any other character, Xvnc takes one of a few spare keys
and never gives it back, so it soon drops them. Here the spare keys are used again and again. A
program looks a key up only when it gets round to it, so they are changed only while it is idle.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from batchenv.remote.desktop import x11
from batchenv.remote.events import Event, KeyEvent, PointerEvent
from batchenv.remote.keysyms import keysym

_SHIFT, _RIGHT_SHIFT, _CAPS_LOCK = keysym("shift"), keysym("rshift"), keysym("capslock")
_SHIFTED_TAB = keysym("ISO_Left_Tab")
_KEYPAD_DIGITS = range(keysym("kp0"), keysym("kp9") + 1)


def is_on_any_keyboard(event: Event) -> bool:
    if not isinstance(event, KeyEvent):
        return True
    return event.keysym < 0x7F or event.keysym >> 8 == 0xFF or event.keysym == _SHIFTED_TAB


class XInput:
    """``wait_for_program`` returns once the program has dealt with all that it was sent."""

    def __init__(self, connection: x11.XConnection, wait_for_program: Callable[[], None]) -> None:
        self._x = connection
        self._wait_for_program = wait_for_program
        table = dict(zip(connection.keycodes, connection.keysyms().tolist(), strict=True))
        # Each keysym's key, and whether it needs Shift. A lower keycode, or no Shift, wins.
        self._keys = {
            keysyms[level]: (keycode, bool(level))
            for level in (1, 0)
            for keycode, keysyms in reversed(table.items())
            if keysyms[level] and is_on_any_keyboard(KeyEvent(keysyms[level]))
        }
        # The keypad's digits need Num Lock. Spare keys give them whatever its state.
        self._keys = {code: key for code, key in self._keys.items() if code not in _KEYPAD_DIGITS}
        # Chromium takes the first keycode for none at all.
        self._spare = [code for code, keysyms in table.items() if not any(keysyms)][1:]
        self._lent: dict[int, int] = {}  # the spare key of each keysym that has one
        self._down: dict[int, int] = {}  # by keysym, the key
        self._buttons = 0

    def send(self, events: Sequence[Event]) -> None:
        """It returns when the server has passed them on."""
        for index, event in enumerate(events):
            if isinstance(event, PointerEvent):
                self._point(event)
            elif isinstance(event, KeyEvent) and event.down:
                if event.keysym not in self._keys and event.keysym not in self._lent:
                    self._lend_keys(events, index)
                self._press(event.keysym)
            elif isinstance(event, KeyEvent) and event.keysym in self._down:
                self._x.input(x11.KEY_UP, self._down.pop(event.keysym))
        self._x.sync()

    def _point(self, event: PointerEvent) -> None:
        self._x.input(x11.MOTION, 0, event.x, event.y)
        for bit in range(8):
            if (event.buttonmask ^ self._buttons) >> bit & 1:
                is_down = event.buttonmask >> bit & 1
                self._x.input(x11.BUTTON_DOWN if is_down else x11.BUTTON_UP, bit + 1)
        self._buttons = event.buttonmask

    def _press(self, code: int) -> None:
        keycode, is_shifted = self._keys.get(code) or (self._lent[code], False)
        needs_shift = is_shifted and not self._down.keys() & {_SHIFT, _RIGHT_SHIFT}
        if needs_shift:
            self._x.input(x11.KEY_DOWN, self._keys[_SHIFT][0])
        self._x.input(x11.KEY_DOWN, keycode)
        self._down[code] = keycode
        if needs_shift:
            self._x.input(x11.KEY_UP, self._keys[_SHIFT][0])

    def _lend_keys(self, events: Sequence[Event], start: int) -> None:
        """Put the next characters that have no key on the spare ones."""
        self._lent = {code: key for code, key in self._lent.items() if code in self._down}
        free = [key for key in self._spare if key not in self._lent.values()]
        self._x.sync()
        self._wait_for_program()
        for event in events[start:]:
            is_new = isinstance(event, KeyEvent) and event.keysym not in self._keys
            if is_new and event.keysym not in self._lent:  # type: ignore[union-attr]
                if not free:
                    break
                self._lent[event.keysym] = key = free.pop()  # type: ignore[union-attr]
                self._x.set_keysyms(key, [event.keysym] * 2)  # type: ignore[union-attr]
        self._x.sync()
        self._wait_for_program()

    def reset(self, x: int, y: int) -> None:
        """Leave nothing of what was typed or held, and put the pointer there."""
        self.send([*(KeyEvent(code, False) for code in list(self._down)), PointerEvent(x, y)])
        if self._x.sync():
            self.toggle_caps_lock()
        self._x.clear_clipboards()

    def toggle_caps_lock(self) -> None:
        self.send([KeyEvent(_CAPS_LOCK), KeyEvent(_CAPS_LOCK, False)])
