"""Joins the infos of several messages or sub-steps into one."""

from __future__ import annotations

from typing import Any

TEXT = "env.text"
_LISTS = (TEXT, "env_status.skipped")


def merge_info(into: dict[str, Any], newer: dict[str, Any]) -> None:
    """Counts under ``stats.`` add up, text is joined, and gauges and all else are replaced."""
    for key, value in newer.items():
        old = into.get(key)
        is_count = key.startswith("stats.") and not key.startswith("stats.gauges.")
        kinds: Any = int | float if is_count else list if key in _LISTS else ()
        if isinstance(old, kinds) and isinstance(value, kinds):
            into[key] = old + value
        elif value is not None or old is None or not key.startswith("stats.gauges."):
            into[key] = value
