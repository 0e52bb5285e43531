"""The pages of the ``miniwob`` package as tasks, without its Python."""

from __future__ import annotations

import difflib
import importlib.util
from pathlib import Path
from typing import Any

from batchenv.errors import UsageError
from batchenv.system.extras import require

_SIZE, _WINDOW = (160, 210), (500, 240)
# It seeds the page as the package does, so a seed gives the same task in both. The page's clock is
# stopped, since the agent may think for as long as it likes; and so is the cover that would hide
# the last screen.
_START = """(() => {
    Math.seedrandom(seed);
    core.setDataMode("train");
    core.startEpisodeReal();
    clearTimeout(core.EP_TIMER);
    core.clearTimer();
    core.startEpisode = () => {};
    window.isSeeded = true;
    const task = core.getUtterance();
    return task.utterance ?? task;
})()"""
# An agent that leaves the page, or loads it again, has given the task up.
_DONE = "!window.isSeeded || WOB_DONE_GLOBAL"
_REWARD = "window.isSeeded ? WOB_RAW_REWARD_GLOBAL : 0"


def _pages() -> dict[str, Path]:
    spec = importlib.util.find_spec("miniwob")
    folder = None if spec is None or spec.origin is None else Path(spec.origin).parent
    return (
        {path.stem: path for path in sorted(folder.glob("html/miniwob/*.html"))} if folder else {}
    )


def tasks() -> list[str]:
    return list(_pages())


def make_miniwob(task: str, **options: Any) -> Any:
    """The reward is the page's own, without its discount for time."""
    from batchenv.remote.computer.pages import PageEnv

    if not (pages := _pages()):
        require("miniwob", f"making miniwob/{task}")
    if task not in pages:
        near = difflib.get_close_matches(task, pages, 3)
        hint = f"Did you mean {', '.join(near)}?" if near else "See `batchenv list miniwob`"
        raise UsageError(f"MiniWoB++ has no task {task!r}. {hint}")
    scripts = {"start": _START, "done": _DONE, "check": _REWARD}
    return PageEnv(pages[task], **{"size": _SIZE, "window": _WINDOW, **scripts, **options})
