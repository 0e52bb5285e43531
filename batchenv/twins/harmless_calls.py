"""Decides which calls to a real env can be answered without giving up the twin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from batchenv.core.row_calls import RowCall
from batchenv.interop.gym_api import GymRow
from batchenv.interop.isolation import is_immutable

# No step reads or changes these attributes, so they may be handed out freely.
DESCRIPTIONS = ("spec", "metadata", "render_mode", "observation_space", "action_space")


def changes_nothing(call: RowCall, gym_row: GymRow, pure_methods: Sequence[str]) -> bool:
    """Return whether ``call`` neither changes the env, nor returns a way to change it."""
    if call.method in ("has_attribute", "is_wrapped"):
        return True
    if (name := name_read_by(call)) is not None:
        return name in DESCRIPTIONS or is_immutable(gym_row.peek(name))
    return call.method == "call" and call.args[0] in ("render", "has_wrapper_attr", *pure_methods)


def name_read_by(call: RowCall) -> Any:
    """Return the name of the attribute that ``call`` reads, if it only reads one."""
    if call.method in ("attribute", "peek"):
        return call.args[0]
    if call.method == "call" and call.args[0] == "get_wrapper_attr" and len(call.args[1]) == 1:
        return call.args[1][0]
    return None
