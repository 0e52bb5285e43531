"""The Monitor, and its variants that show videos in Visdom."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias

import numpy as np

from batchenv.core.calls import ask
from batchenv.core.declaration import note_attributes
from batchenv.core.env import Env
from batchenv.core.events import Event, Jump, Reset, Step
from batchenv.core.wrapper import layers
from batchenv.errors import UsageError
from batchenv.interactive.defaults import default_tps
from batchenv.interop.gym_api import GymRow
from batchenv.pictures.camera import Camera
from batchenv.recorders.dashboards.sink import Dashboards
from batchenv.recorders.dashboards.visdom import visdom_sinks
from batchenv.recorders.filming import Filming
from batchenv.recorders.monitor.run import Run
from batchenv.recorders.monitor.single import SingleMonitor, wrapper_bases
from batchenv.system.interrupts import Uninterrupted
from batchenv.wrappers.statistics import Episodes, EpisodeStatistics

Schedule: TypeAlias = "Callable[[int], bool] | Literal[False] | None"


def _id_of(env: Any) -> str:
    if not isinstance(env, Env):
        GymRow(env, None)  # which refuses what is no env, before anything is written
        return str(getattr(getattr(env, "spec", None), "id", "(unknown)"))
    source = next(filter(None, (layer._stack_traits.origin for layer in layers(env))), None)
    named = (vars(layer).get("env_id") for layer in layers(env))  # as one on a server is
    id = source.id if source else next(filter(None, named), None)
    return str(id or getattr(ask(env, "spec"), "id", "(unknown)"))


class _BatchMonitor(EpisodeStatistics, changes=()):
    """The methods of a ``Monitor`` whose env is a batch."""

    _can_be_copied = False

    _run: Run

    def _watch(self, env: Env) -> None:
        run = self._run
        run.start(functools.partial(self._prepare_camera, env))
        self._finish = weakref.finalize(self, run.close)
        # Eager, so that an episode is on disk when the act that ends it returns.
        self._set_up(env, 100, keeps="totals" if run.schedule is None else "records", eager=True)
        # What `afterwards` has still to do, in order: to write frames, and to begin episodes.
        self._chores: list[Callable[[], None]] = []
        self._filming = None if run.schedule is None else Filming(self._camera, True)
        self._begin_episodes(np.ones(self.num, bool))
        self.afterwards()

    def _prepare_camera(self, env: Env) -> tuple[float, bool]:
        self._camera = Camera(env, or_text=ask(env, "render_mode") == "ansi")
        if self._camera.has_picture(0):
            self._camera.pictures([0])  # so that a pool knows the size of a lost worker's frames
        return default_tps(env), self._camera._is_text

    def _on_episodes(self, ended: Episodes) -> None:
        self._run.note(ended)

    def _filmed_rows(self) -> list[int]:
        return list(self._run.films)

    def _rows_in_view(self, row: int) -> list[int]:
        return [row]

    def _add_frame(self, row: int, pictures: list[np.ndarray], ac: Any) -> None:
        self._chores.append(functools.partial(self._write_frame, row, pictures[0]))

    def _write_frame(self, row: int, picture: np.ndarray) -> None:
        if row in self._run.films:  # unless an earlier frame has failed
            self._run.add_frame(row, picture)

    def before_step(self) -> None:
        self._run.save()  # after a failed write, no step until there is room for it
        if self._filming is not None:
            self._filming.before_step(self)

    def prefetch(self, event: Event) -> None:
        if self._filming is not None:
            self._filming.prefetch(self, event)

    def on_step(self, step: Step) -> None:
        super().on_step(step)
        if self._filming is not None:
            self._filming.on_step(self, step)
            self._begin_episodes(self._ended)

    def on_reset(self, reset: Reset) -> None:
        super().on_reset(reset)
        self._begin_episodes(reset.mask)

    def on_jump(self, jump: Jump) -> None:
        super().on_jump(jump)
        if jump.after_failure:  # an episode may have ended unseen
            self._begin_episodes(jump.first)

    def _begin_episodes(self, mask: np.ndarray) -> None:
        if self._filming is not None:
            for row in mask.nonzero()[0].tolist():
                self._filming.end_episode(self, row)
                self._chores.append(functools.partial(self._run.begin, row))

    def afterwards(self) -> None:
        if not self._chores:
            self._run.save()
            return
        # The stack does the rest, in order, even if one row's film fails.
        with Uninterrupted(), contextlib.ExitStack() as stack:
            stack.callback(self._run.save)
            while self._chores:
                stack.callback(self._chores.pop())

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        if method == "step_physics":
            raise UsageError(
                "the Monitor would miss the steps of step_physics; use act, or put a Monitor "
                "around each single env"
            )
        return super().callmethod(method, *args, **kwargs)

    def _release(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._finish)
            stack.callback(self.env.close)
            if self.catch_up(insist=False) and self._filming is not None and self._run.is_open:
                self._filming.finish(self, self._filmed_rows())
                self.afterwards()


class Monitor:
    """Records episode lengths, returns and some videos, in the format of gym 0.21's Monitor.

    If it wraps a Gymnasium or gym env instead of an ``Env``, the result is an env of that library.
    It then has the attributes of gym's Monitor, and a subclass may override ``step`` and ``reset``.

    Args:
        video_callable: Which episodes to record on video, by their number across all rows. ``None``
            selects the cubes below 1,000 and then every 1,000th. ``False`` selects none.
        force: Delete the ``openaigym.*`` files of earlier runs.
        resume: Add to the files of earlier runs. Without ``force`` or ``resume``, a directory that
            has such files is an error.
        write_upon_reset: Has no effect: the statistics are always written at once.
        uid: Used in the file names, instead of the process id.
        mode: ``"training"`` or ``"evaluation"``.

    >>> import batchenv, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     with Monitor(batchenv.testing.CountingEnv(2, [1, 2]), directory, False) as env:
    ...         env.act([1, 1]); env.act([0, 1])
    ...     batchenv.load_results(directory)["episode_rewards"]
    [1.0, 0.0, 2.0]
    """

    _class_keywords: ClassVar[dict[str, Any]] = {}  # such as `changes=`, for a Monitor of a batch

    def __init_subclass__(cls, **keywords: Any) -> None:
        cls._class_keywords = {**cls._class_keywords, **keywords}
        super().__init_subclass__(**(keywords if issubclass(cls, Env) else {}))
        note_attributes(cls)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Return an object whose class also has the methods for the kind of env that is given."""
        kind: Any = cls
        given = (*args, *kwargs.values())
        env = next((x for x in given if isinstance(x, Env) or hasattr(x, "action_space")), None)
        if isinstance(env, Env):
            return object.__new__(_with_bases(kind, _BatchMonitor))
        if env is None and "gymnasium" in sys.modules:  # a subclass makes its env by itself
            return object.__new__(
                _with_bases(kind, SingleMonitor, sys.modules["gymnasium"].Wrapper)
            )
        return object.__new__(_with_bases(kind, SingleMonitor, *wrapper_bases(env)))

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
        if isinstance(env, Env) != isinstance(self, Env):
            raise UsageError(
                f"{type(self).__name__} must be given its env as an argument, if that is a batch; "
                "make the env first, and pass it in"
            )
        self._run = Run(_id_of(env), directory, video_callable, force, resume, uid, mode)
        self.directory = str(self._run.directory)
        self._watch(env)

    if TYPE_CHECKING:  # the other methods come with the class that `__new__` chooses

        def __getattr__(self, name: str) -> Any: ...


note_attributes(Monitor)


@functools.cache
def _with_bases(kind: type[Monitor], *bases: type) -> type:
    if issubclass(kind, bases[0]):
        return kind
    keywords = kind._class_keywords if bases[0] is _BatchMonitor else {}
    members = {"__module__": kind.__module__, "__doc__": kind.__doc__}
    return type(kind.__name__, (kind, *bases), members, **keywords)


def show_videos(monitor: Monitor, dashboards: Dashboards) -> None:
    """Have each finished video posted."""
    run = monitor._run
    run.on_video = lambda episode, path: dashboards.post(
        "video", f"env{run.infix}.ep{episode:06}", episode, path
    )


class VisdomMonitor(Monitor):
    """A ``Monitor`` that posts each finished video to Visdom, and to any Visdom log file."""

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
