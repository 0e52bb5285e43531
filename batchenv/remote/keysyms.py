"""X11's numbers for keys, by Universe's names and the other usual spellings."""

from __future__ import annotations

import ctypes
import difflib
import functools
import numbers
import re
from typing import Any

from batchenv.errors import UsageError

_MODIFIERS = {
    "shift": 0xFFE1, "ctrl": 0xFFE3, "meta": 0xFFE7, "alt": 0xFFE9, "super": 0xFFEB,
    "hyper": 0xFFED,
}  # fmt: skip
_ARROWS = {"left": 0xFF51, "up": 0xFF52, "right": 0xFF53, "down": 0xFF54}
KEYSYMS = {
    "bsp": 0xFF08, "backspace": 0xFF08, "tab": 0xFF09, "return": 0xFF0D, "enter": 0xFF0D,
    "pause": 0xFF13, "scrlk": 0xFF14, "sysrq": 0xFF15, "esc": 0xFF1B, "escape": 0xFF1B,
    "home": 0xFF50, "pgup": 0xFF55, "pgdn": 0xFF56, "end": 0xFF57, "ins": 0xFF63, "numlk": 0xFF7F,
    "kpenter": 0xFF8D, "caplk": 0xFFE5, "del": 0xFFFF, "delete": 0xFFFF,
    "space": 0x20, "spacebar": 0x20, "sb": 0x20, "slash": 0x2F, "fslash": 0x2F, "bslash": 0x5C,
    **_ARROWS,
    **{f"arrow{name}": code for name, code in _ARROWS.items()},
    **{f"kp{digit}": 0xFFB0 + digit for digit in range(10)},
    **{f"f{number}": 0xFFBD + number for number in range(1, 21)},
    **{side + name: code for name, code in _MODIFIERS.items() for side in ("", "l")},
    **{f"r{name}": code + 1 for name, code in _MODIFIERS.items()},
}  # fmt: skip
# X11's, the browsers' and GLFW's names, in lower case and without their underscores.
_SPELLINGS = {
    "pgup": "pageup prior", "pgdn": "pagedown next", "ins": "insert", "caplk": "capslock",
    "numlk": "numlock", "scrlk": "scrolllock", "kpenter": "numenter", "ctrl": "control",
    "super": "cmd command win windows", "alt": "option",
    "+": "plus", "-": "minus", "=": "equal", ",": "comma", ".": "period", ";": "semicolon",
    "'": "apostrophe", "`": "grave graveaccent quoteleft", "\\": "backslash",
    "[": "bracketleft leftbracket", "]": "bracketright rightbracket", ":": "colon",
    "?": "question", "!": "exclam", "*": "asterisk", "@": "at", "<": "less", ">": "greater",
    "(": "parenleft", ")": "parenright", "{": "braceleft", "}": "braceright", "|": "bar",
    '"': "quotedbl", "#": "numbersign", "$": "dollar", "%": "percent", "&": "ampersand",
    "^": "asciicircum", "~": "asciitilde",
    **{f"kp{digit}": f"num{digit} numpad{digit}" for digit in range(10)},
    **{
        side[0] + short: f"{side}{name} {name}{side} {name}{side[0]}"
        for side in ("left", "right")
        for short, name in [("ctrl", "control"), *((name, name) for name in _MODIFIERS)]
        if (short, name) != ("ctrl", "ctrl")
    },
}  # fmt: skip
KEYSYMS |= {
    spelling: KEYSYMS.get(name) or ord(name)
    for name, spellings in _SPELLINGS.items()
    for spelling in spellings.split()
}
KEYSYMS |= {"print": 0xFF61, "printscreen": 0xFF61, "menu": 0xFF67, "underscore": ord("_")}
KEYSYMS |= {"kpadd": 0xFFAB, "numadd": 0xFFAB, "kpsubtract": 0xFFAD, "numsubtract": 0xFFAD}
KEYSYMS |= {"kpmultiply": 0xFFAA, "kpdecimal": 0xFFAE, "kpdivide": 0xFFAF, "isolefttab": 0xFE20}
_CONTROLS = {"\n": "return", "\r": "return", "\t": "tab", "\b": "bsp", "\x1b": "esc", "\x7f": "del"}
_UNICODE = 0x01000000  # added to a character beyond Latin-1


@functools.cache
def _xlib() -> Any:
    """Return X11's library if it is installed. It knows all the other names that xdotool takes."""
    try:
        return ctypes.CDLL("libX11.so.6")
    except OSError:
        return None


def keysym(key: str | int) -> int:
    """The number of a key that is given by name, by its character, or as that number."""
    if isinstance(key, numbers.Integral) and not isinstance(key, bool) and 0 <= key < 2**32:
        return int(key)
    if isinstance(key, str):
        name = _CONTROLS.get(key, key)
        if len(name) == 1:
            return ord(name) if ord(name) < 256 else _UNICODE + ord(name)
        if (plain := re.sub("[_ ]", "", name.lower())) in KEYSYMS:
            return KEYSYMS[plain]
        xlib = _xlib() if re.fullmatch(r"[A-Za-z]\w*", name, re.A) else None
        if xlib is not None and (code := xlib.XStringToKeysym(name.encode())):
            return int(code)
    near = difflib.get_close_matches(str(key).lower(), KEYSYMS, 1)
    hint = f"did you mean {near[0]!r}?" if near else "give a character, or a name such as 'left'"
    raise UsageError(f"there is no key {key!r}; {hint}")


def chord(keys: str) -> list[int]:
    """The keysyms of ``"ctrl+a"``, or of ``"ctrl-a"``."""
    if not isinstance(keys, str):
        raise UsageError(f"keys must be text such as 'ctrl+a'; got {keys!r}")
    return [keysym(name) for name in re.findall(r"(.[^-+]*)(?:[-+](?=.))?", keys, re.S) or [keys]]


def is_modifier(code: int) -> bool:
    return 0xFFE1 <= code <= 0xFFEE


def name_of(code: int) -> str:
    named = next(
        (name for name, known in KEYSYMS.items() if known == code and not 32 < code < 127), None
    )
    return named or (chr(code) if 32 < code < 127 else hex(code))
