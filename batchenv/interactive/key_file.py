"""Reads a key map from a text file of lines like ``LEFT+SPACE = 4``."""

from __future__ import annotations

import ast
import difflib
import json
import os
import re
from pathlib import Path
from typing import Any

from batchenv.errors import SpaceError, UsageError
from batchenv.interactive.key_names import NAMES, key_name
from batchenv.interactive.keymaps import Chords
from batchenv.types import ValType

_MAX_BYTES = 1 << 16
_TYPOGRAPHY = str.maketrans("\u2212\u2013\u2018\u2019\u201c\u201d", "--''\"\"", "\u200b\ufeff")


def load_keys(path: str | os.PathLike[str], space: ValType) -> Chords:
    table: dict[tuple[str, ...], Any] = {}
    lines: dict[frozenset[str], int] = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", _read(Path(path))), 1):
        text = " ".join(line.translate(_TYPOGRAPHY).partition("#")[0].split())
        if not text:
            continue
        try:
            chord, action = _parse(text, space)
            if lines.setdefault(frozenset(chord), number) != number:
                raise UsageError(f"these keys are already on line {lines[frozenset(chord)]}")
        except UsageError as error:
            raise UsageError(f"{path}, line {number} ({text[:60]!r}): {error.message}") from None
        table[chord] = action
    if not any(table):
        raise UsageError(f"{path} binds no key; write lines like 'LEFT = 0'")
    return Chords(space, table)


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the key file {path}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise UsageError(f"{path} is over {_MAX_BYTES} bytes, too long for a key file")
    return data.decode(json.detect_encoding(data), "replace")


def _parse(text: str, space: ValType) -> tuple[tuple[str, ...], Any]:
    keys, equals, value = (part.strip() for part in text.rpartition("="))
    if not (keys and equals and value):
        raise UsageError("expected KEY = ACTION, or KEY+KEY = ACTION")
    chord = []
    for word in [] if keys.lower() == "none" else keys.split("+"):
        if (name := key_name(word.strip())) is None:
            near = difflib.get_close_matches(word.strip().upper(), sorted(NAMES), 1)
            hint = f"did you mean {near[0]}?" if near else "keys are like A, 1, LEFT and SPACE"
            raise UsageError(f"there is no key {word.strip()!r}; {hint}")
        chord.append(name)
    try:
        action = ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise UsageError("the action must be a number, or a list such as [0.5, 1]") from None
    if getattr(space, "shape", ()) == (1,) and isinstance(action, int | float):
        action = [action]
    try:
        Chords(space, {tuple(chord): action})
    except SpaceError as error:
        raise UsageError(f"{error.message}; the action space is {space}") from None
    return tuple(chord), action
