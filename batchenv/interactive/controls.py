"""What the player, the viewer and the playback of a recording have in common."""

from __future__ import annotations

from collections.abc import Collection

PAUSED = "paused (P)"
# The keys that mean the same in all three, with their labels on a touch screen.
COMMON_BUTTONS = (
    ("P", "pause"),
    ("PERIOD", "step"),
    ("MINUS", "slower"),
    ("EQUAL", "faster"),
    ("O", "panel"),
)
COMMON_HELP = (
    "P: pause",
    "PERIOD: single step",
    "MINUS/EQUAL: slower, faster",
    "O: hide this panel",
)
# Where no game can want them, these do the same as the keys that they stand for.
SAME_AS = {"SPACE": "P", "S": "PERIOD", "F3": "O"}
_MODIFIERS = {f"{side}_{x}" for side in ("LEFT", "RIGHT") for x in ("CONTROL", "ALT", "SUPER")}


def modifiers_in(held: Collection[str]) -> list[str]:
    """Return those held keys that make the others a shortcut of the system's, such as Alt+Tab."""
    return [key for key in held if key in _MODIFIERS]
