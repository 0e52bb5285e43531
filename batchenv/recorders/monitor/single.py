"""A Monitor around one Gymnasium or gym env, which stays an env of that kind."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from batchenv.errors import UsageError
from batchenv.interop.gym_api import GymRow, takes
from batchenv.pictures.convert import Converter
from batchenv.pictures.text import draw_text
from batchenv.recorders.monitor.run import Run
from batchenv.wrappers.statistics import EpisodeTotals

_ROW = np.zeros(1, int)
_REPLAY_PATH = "save_replay_file_path"


def _text_or_picture(env: Any) -> GymRow:
    row = GymRow(env, None)
    if row._renders_by_argument:  # an old env
        modes = getattr(env, "metadata", {}).get("render.modes") or ["rgb_array"]
        row.render_mode = next((mode for mode in ("rgb_array", "ansi") if mode in modes), None)
    return row


def camera_for(env: Any) -> Callable[[], np.ndarray]:
    """A function that pictures one env. Text is drawn."""
    row = _text_or_picture(env)
    convert = Converter("the env's frame", None, None)
    if row.render_mode not in ("rgb_array", "ansi"):
        raise UsageError("the env gives no frames; make it with render_mode='rgb_array'")

    def picture() -> np.ndarray:
        frame = row.render()
        if row.render_mode == "ansi":
            return draw_text(frame if isinstance(frame, str) else frame.getvalue())
        return convert(frame)

    return picture


class SingleMonitor:
    """A reset in mid-episode ends that episode, which counts if it had a step."""

    def __init__(self, env: Any, run: Run) -> None:
        if type(self).__mro__[-2] is not SingleMonitor:  # it is a library's wrapper too
            super().__init__(env)  # type: ignore[call-arg]
        self.env = env
        self._run = run
        self._row = GymRow(env, None)
        self._totals = EpisodeTotals(1)
        self._is_playing = False
        self._episode = 0
        metadata = getattr(env, "metadata", None) or {}
        fps = metadata.get("render_fps") or metadata.get("video.frames_per_second") or 30

        def prepare_camera() -> tuple[float, bool]:
            self._picture = camera_for(env)
            return fps, _text_or_picture(env).render_mode == "ansi"

        run.start(prepare_camera)
        self._finish = weakref.finalize(self, run.close)

    @property
    def directory(self) -> str:
        return str(self._run.directory)

    @property
    def episode_base_path(self) -> str:
        """The current episode's files start so, whether or not it is filmed."""
        return self._run.base_path(self._episode)

    def reset(self, **kwargs: Any) -> Any:
        self._run.expect_open()
        self._end_episode()
        path = {_REPLAY_PATH: self._run.base_path(self._run.next_episode)}
        layers = [layer for layer in self._row._layers() if takes(layer.reset, _REPLAY_PATH)]
        if layers and layers[0] is not self.env:
            result = self._reset_through_wrappers(layers[0], path, kwargs)
        else:
            result = self.env.reset(**{**(path if layers else {}), **kwargs})
        self._episode = self._run.next_episode
        self._is_playing = True
        self._run.begin(0)
        self._film()
        return result

    def _reset_through_wrappers(
        self, owner: Any, path: dict[str, str], kwargs: dict[str, Any]
    ) -> Any:
        """Gymnasium's wrappers pass on only a seed and options."""
        own = vars(owner).get("reset")
        reset = owner.reset
        owner.reset = functools.partial(
            reset, **{_REPLAY_PATH: kwargs.pop(_REPLAY_PATH, path[_REPLAY_PATH])}
        )
        try:
            return self.env.reset(**kwargs)
        finally:
            del owner.reset
            if own is not None:
                owner.reset = own

    def step(self, action: Any) -> Any:
        return self._record(self.env.step, action)

    def step_physics(self, action: Any) -> Any:
        """Recorded as a step is. It calls the env's ``step_physics``, or else its ``step``."""
        has_own = self._row.has_attribute("step_physics")
        return self._record(
            self._row.attribute("step_physics") if has_own else self.env.step, action
        )

    def _record(self, step: Callable[[Any], Any], action: Any) -> Any:
        if not self._is_playing:
            raise UsageError("no episode is under way; call reset first")
        result = step(action)
        self._totals.add(np.asarray(result[1], float).reshape(1))
        self._film()
        if any(result[2:-1]):
            self._end_episode()
        return result

    def _film(self) -> None:
        if self._run.films:
            self._run.add_frame(0, self._picture())

    def _end_episode(self) -> None:
        ended = self._totals.end(_ROW)
        self._is_playing = False
        if ended.lengths[0]:
            self._run.note(ended)
        self._run.end_film(0)
        self._run.save()

    def close(self) -> None:
        self._is_playing = False
        try:
            self._finish()
        finally:
            getattr(self.env, "close", lambda: None)()

    def __enter__(self) -> SingleMonitor:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._row.attribute(name)


@functools.cache
def _as_wrapper(base: type) -> type:
    return type("Monitor", (SingleMonitor, base), {})


def single_monitor(env: Any, run: Run) -> Any:
    for library in filter(None, map(sys.modules.get, ("gymnasium", "gym"))):
        if isinstance(env, library.Env):
            return _as_wrapper(library.Wrapper)(env, run)
    return SingleMonitor(env, run)
