"""The Monitor, and its variants that show videos in Visdom."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

from batchenv.core.env import Ending, Env, Idling, Observed, ask, layers
from batchenv.interactive.defaults import default_tps
from batchenv.interop.gym_api import GymRow
from batchenv.pictures.camera import Camera
from batchenv.recorders.dashboards.sink import Dashboards
from batchenv.recorders.dashboards.visdom import visdom_sinks
from batchenv.recorders.monitor.run import Run
from batchenv.recorders.monitor.single import single_monitor
from batchenv.system.interrupts import Uninterrupted
from batchenv.wrappers.statistics import Episodes, EpisodeStatistics

Schedule: TypeAlias = "Callable[[int], bool] | Literal[False] | None"


def _id_of(env: Any) -> str:
    if not isinstance(env, Env):
        GymRow(env, None)  # which refuses what is no env, before anything is written
        return str(getattr(getattr(env, "spec", None), "id", "(unknown)"))
    source = next((layer._recipe for layer in layers(env) if layer._recipe), None)
    named = (vars(layer).get("env_id") for layer in layers(env))  # as one on a server is
    id = source.id if source else next(filter(None, named), None)
    return str(id or getattr(ask(env, "spec"), "id", "(unknown)"))


class Monitor(EpisodeStatistics):
    """Writes each episode's length and return, and films some, in the format of gym 0.21's Monitor.

    Given a Gymnasium or gym env instead of an ``Env``, it gives an env of that kind.

    Args:
        video_callable: Which episodes to film, by their number across all rows. ``None`` is the
            cubes below 1,000 and then every 1,000th, and ``False`` is none.
        force: Delete the ``openaigym.*`` files of earlier runs.
        resume: Add to them. With neither, a directory that has some is refused.
        write_upon_reset: Has no effect: the statistics are always written at once.
        uid: Goes into the files' names, instead of the process's id.
        mode: ``"training"`` or ``"evaluation"``.

    >>> import batchenv, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     with Monitor(batchenv.testing.CountingEnv(2, [1, 2]), directory, False) as env:
    ...         env.act([1, 1]); env.act([0, 1])
    ...     batchenv.load_results(directory)["episode_rewards"]
    [1.0, 0.0, 2.0]
    """

    def __new__(cls, env: Any, *args: Any, **kwargs: Any) -> Any:
        monitor = super().__new__(cls)
        if isinstance(env, Env):
            return monitor
        monitor.__init__(env, *args, **kwargs)  # type: ignore[misc]
        return single_monitor(env, monitor._run)

    def __init__(
        self,
        env: Any,
        directory: str | os.PathLike[str],
        video_callable: Schedule = None,
        force: bool = False,
        resume: bool = False,
        write_upon_reset: bool = False,
        uid: str | int | None = None,
        mode: str | None = None,
    ) -> None:
        self._run = run = Run(_id_of(env), directory, video_callable, force, resume, uid, mode)
        self.directory = str(run.directory)
        if not isinstance(env, Env):
            return
        super().__init__(env)
        self._finish = weakref.finalize(self, run.close)
        run.start(self._prepare_camera)
        self._film_from_here(np.ones(self.num, bool))

    _passes_steps_on = True
    _camera: Camera
    _seen: Observed | None = None

    def _prepare_camera(self) -> tuple[float, bool]:
        self._camera = Camera(self.env, or_text=ask(self.env, "render_mode") == "ansi")
        return default_tps(self.env), self._camera._is_text

    def _idling(self) -> Idling:
        return super()._idling() if self._run.schedule is None else Idling.NEVER

    def act(self, ac: Any) -> None:
        self._seen = None
        super().act(ac)
        self._write_at_once()

    def _act_except(self, ac: Any, held: np.ndarray) -> None:
        self._seen = None
        super()._act_except(ac, held)
        self._write_at_once()

    def _write_at_once(self) -> None:
        """An episode is on disk when the act that ends it returns, unless act must not wait."""
        if not self._steps_apart:
            self._seen = self._catch_up()

    def observe(self) -> Observed:
        seen, self._seen = self._seen, None  # handing it on saves a second copy
        return seen or super().observe()

    def ending(self) -> Ending:  # said, so that `observe` above does not hide last observations
        return super().ending()

    def callmethod(self, method: str, *args: Any, **kwargs: Any) -> list[Any]:
        self._seen = None
        return super().callmethod(method, *args, **kwargs)

    def _take_in(self, observed: Observed) -> Observed:
        with Uninterrupted():
            super()._take_in(observed)
            if self._run.schedule is not None:
                self._begin_films(np.asarray(observed[2], bool), is_step=True)
        if self._run.films:  # outside, since a render may be stuck
            self._shoot(list(self._run.films))
        return observed

    def _on_episodes(self, ended: Episodes) -> None:
        self._run.add(ended)

    def _on_restart(self, mask: np.ndarray) -> None:
        super()._on_restart(mask)
        self._film_from_here(mask)

    def _film_from_here(self, mask: np.ndarray) -> None:
        if self._run.schedule is not None:
            self._begin_films(mask, is_step=False)
            self._shoot([row for row in self._run.films if mask[row]])

    def _begin_films(self, first: np.ndarray, is_step: bool) -> None:
        run = self._run
        for row in first.nonzero()[0].tolist():
            last = self._camera.last_picture(row) if is_step and row in run.films else None
            if last is not None:
                run.add_frame(row, last)
            run.begin(row)

    def _shoot(self, rows: list[int]) -> None:
        for row, picture in zip(rows, self._camera.pictures(rows) if rows else (), strict=True):
            self._run.add_frame(row, picture)

    def _release(self) -> None:
        try:
            super()._release()
        finally:
            self._finish()


def show_videos(monitor: Monitor, dashboards: Dashboards) -> None:
    """Have each finished video posted."""
    run = monitor._run
    run.on_video = lambda episode, path: dashboards.post(
        "video", f"env{run.infix}.ep{episode:06}", episode, path
    )


class VisdomMonitor(Monitor):
    """A ``Monitor`` that posts each finished video to Visdom, and to its log file if one is
    named."""

    def __init__(
        self,
        env: Any,
        directory: str | os.PathLike[str],
        video_callable: Schedule = None,
        force: bool = False,
        resume: bool = False,
        write_upon_reset: bool = False,
        uid: str | int | None = None,
        mode: str | None = None,
        server: str | None = "localhost",
        visdom_env: str = "main",
        port: int = 8097,
        visdom_log_file: str | os.PathLike[str] | None = None,
    ) -> None:
        sinks = visdom_sinks(server, port, visdom_env, visdom_log_file)
        super().__init__(env, directory, video_callable, force, resume, write_upon_reset, uid, mode)
        show_videos(self, dashboards := Dashboards(sinks))
        self._run.on_close = dashboards.close


class EvalVisdomMonitor(VisdomMonitor):
    """A ``VisdomMonitor`` that replaces the results in its directory."""

    def __init__(
        self,
        env: Any,
        directory: str | os.PathLike[str],
        video_callable: Schedule = None,
        force: bool = True,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(env, directory, video_callable, force, *args, **kwargs)
