"""Turns recorded demonstrations into ordinary trajectories."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from batchenv.core.env import Env
from batchenv.errors import RecordingError, per_second
from batchenv.recorders.datasets.recorder import DatasetRecorderWrapper
from batchenv.recorders.trajectory import TrajectoryRecorderWrapper
from batchenv.remote.controls import key_codes
from batchenv.remote.demo import session
from batchenv.remote.demo.env import DemoEnv
from batchenv.remote.demo.playback import Demo
from batchenv.remote.events import KeyEvent
from batchenv.remote.stamps import PROBE_KEY
from batchenv.wrappers.split_episodes import SplitLongEpisodes

_log = logging.getLogger("batchenv.demo")
_LATE_SECONDS = 2.0


def export_demos(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    fps: float,
    keys: Sequence[str | int] | None = None,
    size: tuple[int, int] | None = None,
    wrap: Callable[[Env], Env] = lambda env: env,
    as_dataset: bool = False,
) -> tuple[list[int], list[str]]:
    """Export a viewer's directory, or all within ``source``, with the same spaces.

    Gives the keysyms that the actions stand for, and a line for each directory that had no use.
    """
    root = Path(source).expanduser()
    fps = per_second("fps", fps)
    places = [
        path.parent
        for pattern in ("", "*/")
        for path in sorted(root.glob(pattern + session.SERVER))
    ]
    if not places:
        raise RecordingError(f"there is no demonstration in {root}: no {session.SERVER} is there")
    pressed: set[int] = set()
    usable = []
    problems = []
    sizes = []
    for place in places:
        try:
            demo = Demo(place)
            if demo.size is None or not demo.episodes:
                raise RecordingError(f"{place} has no whole frame of an episode")
        except RecordingError as error:
            problems.append(str(error))
        else:
            pressed |= {event.keysym for _, event in demo.inputs if isinstance(event, KeyEvent)}
            usable.append(place)
            if (missed := demo.start - demo.episodes[0].start) > _LATE_SECONDS:
                _log.warning(
                    "%s: the viewer came %.0f s into the first episode, whose start is missing",
                    *(place, missed),
                )
            sizes.append(demo.size)
    if not usable:
        raise RecordingError(f"nothing can be exported: {problems[0]}")
    codes = sorted(pressed - {PROBE_KEY}) if keys is None else key_codes(keys)
    size = size or (max(width for width, _ in sizes), max(height for _, height in sizes))
    for place in usable:
        source_env = DemoEnv(Demo(place), fps, codes, size)
        with contextlib.ExitStack() as stack:
            if as_dataset:
                recorded: Env = DatasetRecorderWrapper(source_env, target)
            else:
                recorded = TrajectoryRecorderWrapper(SplitLongEpisodes(source_env), target)
            stack.enter_context(recorded)
            env = stack.enter_context(wrap(recorded))
            try:
                for ac in source_env.actions():
                    env.act(ac)
            except RecordingError as error:
                if "is damaged" not in str(error):
                    raise
                problems.append(f"{error}; it is exported up to there")
    return codes, problems
