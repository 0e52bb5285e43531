"""The names of keys. They are gym3's, which are GLFW's."""

from __future__ import annotations

import string

CHARACTERS = {
    " ": "SPACE", "'": "APOSTROPHE", ",": "COMMA", "-": "MINUS", ".": "PERIOD", "/": "SLASH",
    ";": "SEMICOLON", "=": "EQUAL", "[": "LEFT_BRACKET", "\\": "BACKSLASH", "]": "RIGHT_BRACKET",
    "`": "GRAVE_ACCENT", "\r": "ENTER", "\n": "ENTER", "\t": "TAB", "\b": "BACKSPACE",
}  # fmt: skip
_SIDED = {"SHIFT": "SHIFT", "CTRL": "CONTROL", "ALT": "ALT"}
# Where pyglet's names differ from ours, and other spellings that people use.
_ALIASES = {
    "RETURN": "ENTER", "ESC": "ESCAPE", "BRACKETLEFT": "LEFT_BRACKET",
    "BRACKETRIGHT": "RIGHT_BRACKET", "GRAVE": "GRAVE_ACCENT", "QUOTELEFT": "GRAVE_ACCENT",
    "PAGEUP": "PAGE_UP", "PAGEDOWN": "PAGE_DOWN", "CAPSLOCK": "CAPS_LOCK", "PLUS": "EQUAL",
    "CONTROL": "LEFT_CONTROL",
    **{short: f"LEFT_{name}" for short, name in _SIDED.items()},
    **{f"L{short}": f"LEFT_{name}" for short, name in _SIDED.items()},
    **{f"R{short}": f"RIGHT_{name}" for short, name in _SIDED.items()},
    **{f"_{digit}": digit for digit in string.digits},
    **{f"NUM_{x}": f"KP_{x}" for x in [*string.digits, "ENTER", "ADD", "SUBTRACT"]},
}  # fmt: skip
NAMES = frozenset(
    [*string.ascii_uppercase, *CHARACTERS.values(), *_ALIASES.values()]
    + [f"F{number}" for number in range(1, 13)]
    + ["LEFT", "RIGHT", "UP", "DOWN", "HOME", "END", "INSERT", "DELETE", "PAUSE"]
)
# The arrows, as pygame 1 and pygame 2 number them.
_ARROW_CODES = {
    **dict(zip(range(273, 277), ("UP", "DOWN", "RIGHT", "LEFT"), strict=True)),
    **dict(zip(range(2**30 + 79, 2**30 + 83), ("RIGHT", "LEFT", "DOWN", "UP"), strict=True)),
}


def key_name(key: str | int) -> str | None:
    """Our name for a key that is given by name, by its character or by pygame's code."""
    if not isinstance(key, str):
        return _ARROW_CODES.get(key) or (key_name(chr(key)) if 0 <= key < 128 else None)
    name = CHARACTERS.get(key) or key.strip().upper().replace(" ", "_")
    name = _ALIASES.get(name, name)
    return name if name in NAMES else None
