"""Real-time envs behind VNC servers, wire-compatible with OpenAI's Universe."""

import importlib
from typing import TYPE_CHECKING, Any

from batchenv.remote.events import JoystickEvent, KeyEvent, PeekReward, PointerEvent

if TYPE_CHECKING:
    from batchenv.remote.demo.fbs import read_fbs
    from batchenv.remote.demo.rewards_file import read_rewards
    from batchenv.remote.desktop.env import DesktopEnv
    from batchenv.remote.desktop.vexpect import Macro, State
    from batchenv.remote.env import VNCEnv
    from batchenv.remote.wrappers import BlockingReset, ClickGrid, KeyTable, Synchronous

# Imported on first use, since they need the extra.
_LAZY = {
    "DesktopEnv": "desktop.env",
    "Macro": "desktop.vexpect",
    "State": "desktop.vexpect",
    "Synchronous": "wrappers",
    "read_fbs": "demo.fbs",
    "read_rewards": "demo.rewards_file",
    "BlockingReset": "wrappers",
    "ClickGrid": "wrappers",
    "KeyTable": "wrappers",
    "VNCEnv": "env",
}

__all__ = [
    "BlockingReset",
    "ClickGrid",
    "DesktopEnv",
    "JoystickEvent",
    "KeyEvent",
    "KeyTable",
    "Macro",
    "PeekReward",
    "PointerEvent",
    "State",
    "Synchronous",
    "VNCEnv",
    "read_fbs",
    "read_rewards",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
