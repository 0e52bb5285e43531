"""The actions of a ``ComputerEnv``, and pages as tasks."""

from batchenv.remote.computer.actions import (
    Click,
    Done,
    Drag,
    Key,
    Move,
    Scroll,
    Several,
    Type,
    Wait,
)
from batchenv.remote.computer.machines import Episode
from batchenv.remote.computer.pages import PageEnv
from batchenv.remote.computer.parsing import parse

__all__ = [
    "Click",
    "Done",
    "Drag",
    "Episode",
    "Key",
    "Move",
    "PageEnv",
    "Scroll",
    "Several",
    "Type",
    "Wait",
    "parse",
]
