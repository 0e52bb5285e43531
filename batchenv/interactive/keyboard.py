"""Keeps the keys that a person has pressed, until the game's steps take them."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Sequence

from batchenv.interactive.controls import modifiers_in
from batchenv.interactive.keymaps import FunctionKeyMap, KeyMap


class PressedKeys:
    """The held keys, and the taps. Each tap gets a step of its own, however quick it was."""

    def __init__(self, key_map: KeyMap, is_turn_based: bool, is_remote: bool) -> None:
        self.held: list[str] = []
        # For each tap that no step has taken yet, the keys that were down at it.
        self.taps: deque[list[str]] = deque()
        self._key_map = key_map
        self._is_turn_based = is_turn_based
        self._is_remote = is_remote
        self._last_keys: Sequence[str] = ()

    def read(self, clicked: Collection[str], pressed: Collection[str]) -> list[str]:
        """Note which keys are held, and return the keys that have just gone down, in order."""
        self.held = _in_order(pressed)
        if any(not self._key_map.means_something([key]) for key in modifiers_in(self.held)):
            self.held = []  # it is a shortcut of the system's, such as Alt+Tab
            return []
        return _in_order(clicked)

    def queue(self, tapped: list[str]) -> None:
        """Queue the keys that were down at a tap."""
        keys = [key for key in self.held if key not in tapped] + tapped
        if not any(self._key_map.fires([*keys, key]) for key in tapped):
            return
        if self._is_turn_based:
            # As in gym3, a user's function is given only the keys that have just gone down.
            keys = tapped if isinstance(self._key_map, FunctionKeyMap) else keys
        elif self.taps and set(self.taps[-1]) <= set(keys) - set(tapped):
            self.taps.pop()  # those keys are still down, so this is the same chord with more keys
        self.taps.append(keys)

    def keys_for_step(self) -> list[str]:
        """Return the keys of the oldest tap that is waiting, or else the keys that are held."""
        if self._is_remote and self.taps and self.taps[0][-1] in self._last_keys:
            keys = self.taps[0][:-1]  # a key that is typed twice must come up in between
        else:
            keys = self.taps.popleft() if self.taps else self.held
        self._last_keys = keys
        return keys


def _in_order(keys: Collection[str]) -> list[str]:
    return sorted(keys) if isinstance(keys, set | frozenset) else list(keys)
