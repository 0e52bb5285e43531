"""Real-time envs behind VNC servers, wire-compatible with OpenAI's Universe."""

from typing import TYPE_CHECKING

from batchenv.remote.events import (
    JoystickEvent as JoystickEvent,
    KeyEvent as KeyEvent,
    PeekReward as PeekReward,
    PointerEvent as PointerEvent,
)
from batchenv.system.lazy import export as _export

if TYPE_CHECKING:
    from batchenv.remote.demo.fbs import read_fbs as read_fbs
    from batchenv.remote.demo.rewards_file import read_rewards as read_rewards
    from batchenv.remote.desktop.env import DesktopEnv as DesktopEnv
    from batchenv.remote.desktop.vexpect import Macro as Macro, State as State
    from batchenv.remote.env import VNCEnv as VNCEnv
    from batchenv.remote.wrappers import (
        BlockingReset as BlockingReset,
        ClickGrid as ClickGrid,
        KeyTable as KeyTable,
        Synchronous as Synchronous,
    )

# Imported on first use, which keeps importing the package quick and free of extras.
_LAZY = {
    "BlockingReset": "wrappers",
    "ClickGrid": "wrappers",
    "DesktopEnv": "desktop.env",
    "KeyTable": "wrappers",
    "Macro": "desktop.vexpect",
    "State": "desktop.vexpect",
    "Synchronous": "wrappers",
    "VNCEnv": "env",
    "read_fbs": "demo.fbs",
    "read_rewards": "demo.rewards_file",
}
_export(globals(), _LAZY, dict.fromkeys(["desktop.env", "env", "wrappers"], "numba"))
