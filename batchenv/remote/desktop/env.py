"""Any X11 program as a batch."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from batchenv.errors import row_count
from batchenv.remote.desktop.program import Task, serve_desktop
from batchenv.remote.desktop.scoring import DONE_LINES, REWARD_LINES, Rule
from batchenv.remote.desktop.vexpect import Macro
from batchenv.remote.desktop.x_input import is_on_any_keyboard
from batchenv.remote.env import VNCEnv
from batchenv.remote.events import Event


class DesktopEnv(VNCEnv):
    """Each row runs ``command`` on an Xvnc of its own, anew and in a new home for each episode.

    Args:
        command: A list of words, or text that is split as a shell would, but not run by one.
        size: The desktop's (width, height). There is no window manager, so keys go to the window
            under the pointer.
        reward: A function from the screen to the score so far, or ``None`` if it cannot be read;
            or a pattern whose group is a reward, for the lines that the program prints. By
            default those are lines like ``reward 1.5``.
        done: A function of the screen, or a pattern; by default the line ``done``. An exit ends the
            episode too: as truncated, unless its status is 0.
        ready: A ``Macro``, or its file, that leads from the launch to play. By default an episode
            begins a moment after the program has drawn something.
        max_steps: Truncate an episode after this many of the rewarder's frames.
        frozen_seconds: Truncate it when the screen has not changed for this long.
        cursor: Whether the desktop has a mouse cursor.
        rewarder_fps: How many times a second the functions ``reward`` and ``done`` are called.
        options: Those of ``VNCEnv``. Here, ``pointer`` is on by default.
    """

    def __init__(
        self,
        command: Sequence[str] | str,
        num: int = 1,
        size: tuple[int, int] = (640, 480),
        reward: Rule = REWARD_LINES,
        done: Rule = DONE_LINES,
        ready: Macro | str | os.PathLike[str] | None = None,
        *,
        max_steps: int | None = None,
        frozen_seconds: float | None = 100.0,
        cursor: bool = False,
        rewarder_fps: float = 60,
        **options: Any,
    ) -> None:
        self._task = Task(
            command, size, reward, done, ready, max_steps, frozen_seconds, cursor, rewarder_fps
        )
        options = {"pointer": True, "metadata_encoding": None, **options}
        super().__init__(row_count(num), **options)
        for index, row in enumerate(self._rows):
            row.send_otherwise = functools.partial(_type_exactly, self._local, index)

    def _local_server(self, env_id: str | None, options: Mapping[str, Any]) -> Callable[..., Any]:
        return functools.partial(serve_desktop, self._task)


def _type_exactly(local: Any, row: int, events: Sequence[Event]) -> bool:
    """A step that types characters which are on no keyboard waits until they have been typed."""
    if all(map(is_on_any_keyboard, events)):
        return False
    local.run(lambda serving: serving.server._program.type_exactly(events), row)
    return True
