"""Measures the depth of parsed JSON, so that servers can put a limit on it."""

from __future__ import annotations

from typing import Any


def nesting(value: Any) -> int:
    """How many lists and dicts lie inside each other, at most."""
    depth, level = 0, [value]
    while level := [v for v in level if isinstance(v, list | dict)]:
        depth += 1
        level = [item for v in level for item in (v.values() if isinstance(v, dict) else v)]
    return depth
