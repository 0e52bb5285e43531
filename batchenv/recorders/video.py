"""Films episodes."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.core.calls import ask, own_rate
from batchenv.core.env import Env
from batchenv.core.events import Event, Jump, Reset, Step
from batchenv.core.layout import plain_form
from batchenv.errors import RecordingError, UsageError, whole_number
from batchenv.interactive.window_screen import WindowScreen
from batchenv.pictures import compose
from batchenv.pictures.camera import Camera, choose_view
from batchenv.pictures.marks import mark
from batchenv.recorders.encoder import Encoder, Settings, expect_filmable
from batchenv.recorders.filming import Filming
from batchenv.recorders.recorder import Recorder, Schedule, as_schedule
from batchenv.system.files import Series, prepare_directory

_MAX_SCALE = 64


class VideoRecorderWrapper(Recorder, changes=()):
    """Records each episode of row ``env_index`` as ``{prefix}{number}.mp4``, one frame per action.

    Frames come from ``info[info_key]`` or ``ob[ob_key]``. If neither key is given, they come from
    the observation if it is an image, and otherwise from ``"rgb"`` in the observation or the info.

    Args:
        writer_kwargs: Options of imageio's ffmpeg writer, such as ``codec`` and ``output_params``.
        render: Also show the frames in a window.
        grid: The rows to show side by side, or ``True`` for all. Each file still covers one episode
            of ``env_index``.
        episodes: Which episodes to record, counting from 0. An int ``n`` selects every nth. A
            function takes the episode's number and returns whether to record it.
        format: ``"mp4"``, ``"webm"`` or ``"gif"``.
        overlay: Show the step and the return under each frame.
        scale: Enlarge the frames by this integer factor.
        layout: The order of the frames' axes, such as ``"chw"`` or ``"thw"``, if their shape is
            ambiguous.
        value_range: The pixel values of black and of white, if they are not the usual ones.
        last_frame: End each video with the frame that the last action led to, if the env can
            provide it.

    ``videopath`` is the path of the latest file.
    """

    def __init__(
        self,
        env: Env,
        directory: str | os.PathLike[str],
        env_index: int = 0,
        ob_key: Any = None,
        info_key: str | None = None,
        prefix: str = "",
        fps: float = 15,
        writer_kwargs: Mapping[str, Any] | None = None,
        render: bool = False,
        *,
        grid: Iterable[int] | bool = False,
        episodes: Schedule = None,
        format: str = "mp4",
        overlay: bool = False,
        scale: int = 1,
        layout: str | None = None,
        value_range: Sequence[float] | None = None,
        last_frame: bool = False,
    ) -> None:
        self._as_plain_data = plain_form(env.ac_space)  # of a computer, whose actions are marked
        super().__init__(env, keeps="records", eager=True, actions=bool(self._as_plain_data))
        self._row, self._shown = choose_view(env_index, grid, self.num)
        self._schedule = as_schedule(episodes)
        self._overlay = overlay
        self._scale = whole_number("scale", scale, 1)
        if scale > _MAX_SCALE:
            raise UsageError(f"scale must be at most {_MAX_SCALE}; got {scale}")
        self._camera = Camera(env, ob_key, info_key, layout=layout, value_range=value_range)
        self._settings = Settings(format, fps, writer_kwargs or {})
        self._series = Series(prepare_directory(directory), prefix, 5, f".{format}")
        self.videopath: str | None = None
        self._encoder: Encoder | None = None
        self._filming = Filming(self._camera, last_frame)
        self._episode = 0
        self._is_filming = bool(self._schedule(0))
        self._steps = np.zeros(self.num, int)
        self._returns = np.zeros(self.num)
        self._screen = WindowScreen(f"batchenv: recording to {directory}") if render else None
        self._start_recording()

    def _draw(self, pictures: list[np.ndarray], ac: Any = None) -> np.ndarray:
        if self._as_plain_data is not None and ac is not None:
            pairs = zip(self._shown, pictures, strict=True)
            pictures = [mark(picture, self._as_plain_data(ac[row])) for row, picture in pairs]
        pictures = [compose.enlarge(picture, self._scale) for picture in pictures]
        if self._overlay:
            pictures = [
                compose.caption(p, [f"step {self._steps[row]}", f"return {self._returns[row]:.5g}"])
                for row, p in zip(self._shown, pictures, strict=True)
            ]
        return compose.tile(pictures)

    def _filmed_rows(self) -> list[int]:
        return [self._row] if self._is_filming else []

    def _rows_in_view(self, row: int) -> list[int]:
        return self._shown

    def _add_frame(self, row: int, pictures: list[np.ndarray], ac: Any) -> None:
        self._write(self._draw(pictures, ac))

    def before_step(self) -> None:
        is_first = not self._steps[self._row]
        # An env written for gym3 may have no info until its first step.
        may_lack_picture = self._is_filming and is_first and not self._episode
        self._filming.before_step(self, not may_lack_picture or self._camera.has_picture(self._row))
        if is_first and self._filming.pictures:
            expect_filmable(self._draw(self._filming.pictures[self._row]))

    def prefetch(self, event: Event) -> None:
        self._filming.prefetch(self, event)

    def on_step(self, step: Step) -> None:
        try:
            self._filming.on_step(self, step)
        finally:
            self._steps += step.moved
            self._returns += step.rew
            self._begin_episodes(step.ended)

    def _write(self, picture: np.ndarray) -> None:
        if self._screen is not None:
            self._screen.show(picture)
        if self._encoder is None:
            self._encoder = Encoder(self._series.reserve(), self._settings, picture)
            self.videopath = str(self._encoder.path)
        try:
            self._encoder.write(picture)
        except RecordingError:
            self._encoder = None  # if the caller goes on, so does the film, in a new file
            raise

    def _begin_episodes(self, rows: np.ndarray) -> None:
        has_ended = rows[self._row] and self._steps[self._row]
        try:
            if has_ended and self._encoder is not None:
                self._filming.end_episode(self, self._row)
        finally:
            self._steps[rows] = self._returns[rows] = 0
            if has_ended:
                self._episode += 1
                self._is_filming = bool(self._schedule(self._episode))
                self._end_video()

    def _end_video(self) -> None:
        encoder = self._encoder
        self._encoder = None
        if encoder is not None:
            encoder.close()

    def on_reset(self, reset: Reset) -> None:
        self._begin_episodes(reset.mask)

    def on_jump(self, jump: Jump) -> None:
        if jump.after_failure:  # an episode may have ended unseen
            self._begin_episodes(jump.first)

    def _finish(self, is_caught_up: bool) -> None:
        try:
            if self._encoder is not None and is_caught_up:
                self._filming.finish(self, [self._row])
        finally:
            if self._screen is not None:
                self._screen.close()
            self._end_video()


def film_options(env: Env, given: Mapping[str, Any]) -> dict[str, Any]:
    """For a video that no gym3 program has asked for: at the env's own rate, and with its end."""
    has_frames = "rgb" in env.get_info()[0]
    own = {"fps": own_rate(functools.partial(ask, env)) or 30, "last_frame": True}
    return {**own, "info_key": "rgb" if has_frames else None, **given}
