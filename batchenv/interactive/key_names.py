"""The names of keys. They are gym3's, which are GLFW's."""

from __future__ import annotations

import string

from batchenv.errors import UsageError
from batchenv.remote.keysyms import keysym

CHARACTERS = {
    " ": "SPACE", "'": "APOSTROPHE", ",": "COMMA", "-": "MINUS", ".": "PERIOD", "/": "SLASH",
    ";": "SEMICOLON", "=": "EQUAL", "[": "LEFT_BRACKET", "\\": "BACKSLASH", "]": "RIGHT_BRACKET",
    "`": "GRAVE_ACCENT", "\r": "ENTER", "\n": "ENTER", "\t": "TAB", "\b": "BACKSPACE",
}  # fmt: skip
_SPECIAL = (
    *("LEFT", "RIGHT", "UP", "DOWN", "HOME", "END", "INSERT", "DELETE", "PAUSE", "ESCAPE"),
    *("PAGE_UP", "PAGE_DOWN", "CAPS_LOCK"),
    *(f"F{number}" for number in range(1, 13)),
    *(f"KP_{x}" for x in [*string.digits, "ENTER", "ADD", "SUBTRACT"]),
    *(f"{side}_{x}" for side in ("LEFT", "RIGHT") for x in ("SHIFT", "CONTROL", "ALT", "SUPER")),
)
# By keysym, so that every spelling which a remote takes is taken here too.
_NAMES = {
    **{keysym(name): name for name in (*string.digits, *_SPECIAL, *CHARACTERS.values())},
    **{keysym(letter): letter.upper() for letter in string.ascii_letters},
    keysym("+"): "EQUAL",
}
NAMES = frozenset(_NAMES.values())
# The arrows, as pygame 1 and pygame 2 number them.
_ARROW_CODES = {
    **dict(zip(range(273, 277), ("UP", "DOWN", "RIGHT", "LEFT"), strict=True)),
    **dict(zip(range(2**30 + 79, 2**30 + 83), ("RIGHT", "LEFT", "DOWN", "UP"), strict=True)),
}


def key_name(key: str | int) -> str | None:
    """Our name for a key that is given by name, by its character or by pygame's code."""
    if not isinstance(key, str):
        return _ARROW_CODES.get(key) or (key_name(chr(key)) if 0 <= key < 128 else None)
    try:
        return _NAMES.get(keysym(key.strip().removeprefix("_") or key))  # pyglet has _1 for 1
    except UsageError:
        return None
