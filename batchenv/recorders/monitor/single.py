"""A Monitor around one Gymnasium or gym env, which stays an env of that kind."""

from __future__ import annotations

import functools
import inspect
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from batchenv.errors import UsageError
from batchenv.interop.gym_api import GymRow, metadata_of, takes, takes_any_keyword
from batchenv.pictures.convert import Converter
from batchenv.pictures.text import draw_text
from batchenv.recorders.monitor.results import PREFIX
from batchenv.recorders.monitor.run import Run
from batchenv.wrappers.statistics import EpisodeTotals

_ROW = np.zeros(1, int)
_REPLAY_PATH = "save_replay_file_path"


def _text_or_picture(env: Any) -> GymRow:
    row = GymRow(env, None)
    if row._renders_by_argument:  # an old env
        modes = metadata_of(env).get("render.modes") or ["rgb_array"]
        row.render_mode = next((mode for mode in ("rgb_array", "ansi") if mode in modes), None)
    return row


def camera_for(env: Any) -> Callable[[], np.ndarray]:
    """A function that pictures one env. Text is drawn."""
    row = _text_or_picture(env)
    convert = Converter("the env's frame", None, None)
    if row.render_mode not in ("rgb_array", "ansi"):
        raise UsageError("the env renders no frames; make it with render_mode='rgb_array'")

    def picture() -> np.ndarray:
        frame = row.render()
        if row.render_mode == "ansi":
            return draw_text(frame if isinstance(frame, str) else frame.getvalue())
        return convert(frame)

    return picture


class StatsRecorder:
    """A single env's statistics so far, under gym's names. The files are written apart from it."""

    def __init__(self, run: Run) -> None:
        self._file = run.stats
        self.directory = str(run.directory)
        self.path = str(run.stats.path)
        self.initial_reset_timestamp = run.stats.began
        self.episode_lengths: list[int] = []
        self.episode_rewards: list[float] = []
        self.episode_types: list[str] = []
        self.timestamps: list[float] = []
        self.total_steps = 0
        # Of the current episode.
        self.steps = 0
        self.rewards = 0.0
        self.done = False

    @property
    def type(self) -> str:
        """``"t"`` for training or ``"e"`` for evaluation, for the episodes that end from now on."""
        return self._file.kind

    @type.setter
    def type(self, kind: str) -> None:
        if kind not in ("t", "e"):
            raise UsageError(f"the type must be 't' or 'e'; got {kind!r}")
        self._file.kind = kind


class SingleMonitor:
    """The methods of a ``Monitor`` whose env is no batch. They are those of gym's.

    A reset in mid-episode ends that episode, which counts if it had a step.
    """

    _run: Run

    def _watch(self, env: Any) -> None:
        if isinstance(self, wrapper_bases(env)):
            super().__init__(env)  # type: ignore[call-arg]
        self.env = env
        run = self._run
        self._row = GymRow(env, None)
        self._totals = EpisodeTotals(1)
        self._is_playing = self._is_resetting = False
        self._episode = 0
        self._path_taker = _path_taker(self._row.layers())
        metadata = metadata_of(env)
        fps = metadata.get("render_fps") or metadata.get("video.frames_per_second") or 30

        def prepare_camera() -> tuple[float, bool]:
            self._picture = camera_for(env)
            return fps, _text_or_picture(env).render_mode == "ansi"

        run.start(prepare_camera)
        self._finish = weakref.finalize(self, run.close)
        self.enabled = True
        self.file_prefix = PREFIX
        self.file_infix = run.infix
        self.stats_recorder = StatsRecorder(run)

    @property
    def episode_id(self) -> int:
        """The number that the next episode will get."""
        return self._run.next_episode

    @episode_id.setter
    def episode_id(self, number: int) -> None:
        self._run.next_episode = number

    @property
    def video_callable(self) -> Callable[[int], bool]:
        return self._run.schedule or (lambda episode: False)

    @video_callable.setter
    def video_callable(self, schedule: Callable[[int], bool]) -> None:
        self._run.schedule = schedule
        self._picture = camera_for(self.env)

    @property
    def videos(self) -> list[tuple[str, str]]:
        """The path of each finished video, with that of its metadata."""
        return [(str(path), str(path.with_suffix(".meta.json"))) for path in self._run.videos]

    def get_total_steps(self) -> int:
        return self.stats_recorder.total_steps

    def get_episode_rewards(self) -> list[float]:
        return self.stats_recorder.episode_rewards

    def get_episode_lengths(self) -> list[int]:
        return self.stats_recorder.episode_lengths

    @property
    def episode_base_path(self) -> str:
        """The current episode's files start so, whether or not it is filmed."""
        return self._run.base_path(self._episode)

    def reset(self, **kwargs: Any) -> Any:
        self._run.expect_open()
        self._end_episode()
        if not self.enabled:
            return self.env.reset(**kwargs)
        result = self._reset_env(kwargs)
        self._episode = self.episode_id
        self._is_playing = True
        stats = self.stats_recorder
        stats.steps, stats.rewards, stats.done = 0, 0.0, False
        self._is_resetting = True
        try:
            self.reset_video_recorder()
        finally:
            self._is_resetting = False
            self.episode_id += 1
        return result

    def reset_video_recorder(self) -> None:
        """End the video, and start that of ``episode_id`` if it is due. Each reset calls this."""
        self._run.expect_open()
        self._run.start_film(0, self.episode_id)
        if not self._is_resetting and self._run.films:
            self.episode_id += 1  # or the next episode's video would overwrite this one
        self._film()

    def _reset_env(self, kwargs: dict[str, Any]) -> Any:
        """Gymnasium's wrappers pass on only a seed and options, so the path goes around them."""
        taker = self._path_taker
        if taker is None:
            return self.env.reset(**kwargs)
        path = kwargs.pop(_REPLAY_PATH, self._run.base_path(self.episode_id))
        own = vars(taker).get("reset")
        taker.reset = functools.partial(taker.reset, **{_REPLAY_PATH: path})
        try:
            return self.env.reset(**kwargs)
        finally:
            del taker.reset
            if own is not None:
                taker.reset = own

    def step(self, action: Any) -> Any:
        return self._record(self.env.step, action)

    def step_physics(self, action: Any) -> Any:
        """Recorded as a step is. It calls the env's ``step_physics``, or else its ``step``."""
        has_own = self._row.has_attribute("step_physics")
        return self._record(
            self._row.attribute("step_physics") if has_own else self.env.step, action
        )

    def _record(self, step: Callable[[Any], Any], action: Any) -> Any:
        if not self.enabled and self._run.is_open:
            return step(action)
        if not self._is_playing:
            raise UsageError("no episode is under way; call reset first")
        result = step(action)
        self._totals.add(np.asarray(result[1], float).reshape(1))
        stats = self.stats_recorder
        stats.steps += 1
        stats.total_steps += 1
        stats.rewards += np.asarray(result[1], float).item()
        stats.done = any(result[2:-1])
        self._film()
        if stats.done:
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
            stats = self.stats_recorder
            stats.episode_lengths += ended.lengths.tolist()
            stats.episode_rewards += ended.returns.tolist()
            stats.episode_types.append(stats.type)
            stats.timestamps.append(time.time())
        self._run.end_film(0)
        self._run.save()

    def close(self) -> None:
        self._is_playing = self.enabled = False
        try:
            self._finish()
        finally:
            getattr(self.env, "close", lambda: None)()

    def __enter__(self) -> SingleMonitor:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def set_wrapper_attr(self, name: str, value: Any, **options: Any) -> Any:
        """Gymnasium's would take this for the owner of every attribute that it passes on."""
        if name in vars(self) or hasattr(type(self), name):
            setattr(self, name, value)
            return True
        return self.env.set_wrapper_attr(name, value, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._row.attribute(name)


def _path_taker(layers: list[Any]) -> Any:
    """The layer whose ``reset`` takes the path of a replay, if any does."""
    named = [layer for layer in layers if takes(layer.reset, _REPLAY_PATH)]
    if named:
        return named[0]
    # A `reset` with `**kwargs` that does not mention the path may hand it on to one that refuses
    # it.
    code = getattr(inspect.unwrap(layers[-1].reset), "__code__", None)
    is_mentioned = code is not None and _REPLAY_PATH in code.co_consts
    return layers[-1] if is_mentioned and takes_any_keyword(layers[-1].reset) else None


def wrapper_bases(env: Any) -> tuple[type, ...]:
    """Return the ``Wrapper`` of the library that ``env`` is of, if it is of one."""
    libraries = filter(None, map(sys.modules.get, ("gymnasium", "gym")))
    return tuple(library.Wrapper for library in libraries if isinstance(env, library.Env))[:1]
