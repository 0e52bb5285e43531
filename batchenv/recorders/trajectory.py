"""Records each episode to a pickle."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from batchenv.core.calls import GET_NEXT_PARAMS
from batchenv.core.env import Env
from batchenv.core.events import Event, Jump, Reset, Step
from batchenv.core.info import STEP_LOST, WORKER_ERROR, without_unread_frame
from batchenv.core.snapshot import snapshot
from batchenv.core.wrapper import unwrap
from batchenv.errors import NoMethodError, UsageError, chosen_rows, whole_number
from batchenv.recorders import episode_file
from batchenv.recorders.episode_builder import EpisodeBuilder
from batchenv.recorders.recorder import Recorder, Schedule, as_schedule
from batchenv.system.files import Series, prepare_directory
from batchenv.system.write_queue import WriteQueue


class TrajectoryRecorderWrapper(Recorder, changes=()):
    """Saves each episode as ``{filename_prefix}{number}.pickle``, in gym3's format with more keys.

    Args:
        rows: The rows to record; by default all.
        episodes: Which of each row's episodes, counted from 0: every nth, or a test of the number.
        drop_info: The info keys to leave out, such as ``["rgb"]``; or ``True`` for all.
        background: Write on a thread. Otherwise an episode is saved by the ``act`` that ends it;
            or, over a pool's part, by the call after that.
        queue_bytes: How far that thread may fall behind before steps wait for it.

    >>> import batchenv, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     with TrajectoryRecorderWrapper(batchenv.testing.CountingEnv(), directory) as env:
    ...         for ac in (1, 0, 1, 1):
    ...             env.act([ac])
    ...     (episode,) = batchenv.load_trajectories(directory)
    >>> episode["ob"], episode["act"], int(episode["last_ob"])
    (array([0, 1, 2]), array([1, 0, 1]), 3)
    """

    def __init__(
        self,
        env: Env,
        directory: str | os.PathLike[str],
        filename_prefix: str = "",
        *,
        rows: Iterable[int] | None = None,
        episodes: Schedule = None,
        drop_info: Iterable[str] | bool = (),
        background: bool = False,
        queue_bytes: int = 1 << 30,
    ) -> None:
        super().__init__(env, keeps="records", eager=not background)
        self._in_background = background
        self._rows = chosen_rows("rows", rows, self.num)
        self._places = slice(None) if rows is None else self._rows
        if isinstance(drop_info, str) or not isinstance(drop_info, Iterable | bool):
            raise UsageError(f"drop_info must be a list of keys, or True; got {drop_info!r}")
        self._keeps_info = drop_info is not True
        self._dropped = frozenset(() if isinstance(drop_info, bool) else drop_info)
        schedule = as_schedule(episodes)
        limit = whole_number("queue_bytes", queue_bytes, 0)
        path = prepare_directory(directory)
        whole = Series(path, filename_prefix, 9, episode_file.SUFFIX)
        apart = path / episode_file.UNFINISHED_DIRECTORY
        unfinished = Series(apart, filename_prefix, 9, episode_file.UNFINISHED_SUFFIX)

        def send(episode: dict[str, Any], size: int, done: Callable[[], None]) -> None:
            def write() -> None:
                series = whole if episode["complete"] else unfinished
                series.publish(functools.partial(episode_file.write_episode, episode))
                done()

            writes.add(write, size)

        self._builder = EpisodeBuilder(env, self._rows, schedule, send)
        self._source_progress = unwrap(env)._stack_progress
        self._param_changes = 0
        _, ob, first = env.observe()
        every_row = np.ones(self.num, bool)
        self._pick_up(every_row, first, resets_known=unwrap(env)._stack_progress.is_fresh())
        self._store(every_row, ob, first, env.get_info() if self._keeps_info else [])
        self._writes = writes = WriteQueue(path, limit if background else None)
        self._start_recording()

    def _pick_up(self, mask: np.ndarray, first: np.ndarray, resets_known: bool) -> None:
        """Have the rows of ``mask`` begin at wherever the env now is."""
        for track in self._builder.tracks:
            if mask[track.row]:
                track.saw_start = bool(first[track.row])
                track.resets = [] if resets_known and track.saw_start else None

    def _store(
        self, mask: np.ndarray, ob: Any, first: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        """Store the observations and infos with which the rows of ``mask`` begin."""
        self._builder.begin(mask[self._places], ob, self._kept_infos(first, infos))

    def _kept_infos(self, first: np.ndarray, infos: list[dict[str, Any]]) -> list[Any] | None:
        """For each recorded row, the info that goes with its current observation."""
        if not self._keeps_info or not any(infos):
            return None
        return [
            self._keep(infos[track.row], bool(first[track.row])) if track.is_wanted else None
            for track in self._builder.tracks
        ]

    def _keep(self, info: dict[str, Any], opens: bool) -> dict[str, Any]:
        kept = without_unread_frame(info)
        if opens and "reset_info" in kept:  # the rest is the last info of the episode before
            kept = dict(kept["reset_info"] or {})
        if "rgb" in info and "rgb" not in self._dropped:
            kept["rgb"] = info["rgb"]
        return self._own(kept)

    def _own(self, info: dict[str, Any], *also_dropped: str) -> dict[str, Any]:
        for key in (*self._dropped, *also_dropped):
            info.pop(key, None)
        return snapshot(info) if info and self._keeps_info else {}

    def _follow_params(self) -> None:
        changes = self._source_progress.param_changes
        if changes != self._param_changes:
            with contextlib.suppress(NoMethodError):  # its state has been set, but it has none
                self._builder.next_params = self.env.callmethod(GET_NEXT_PARAMS)
            self._param_changes = changes

    def before_step(self) -> None:
        self._follow_params()
        if self._writes.waiting:  # after a failed write, no step until there is room for it
            self._writes.drain()

    def prefetch(self, event: Event) -> None:
        if isinstance(event, Reset):
            self._follow_params()
        has_ending = isinstance(event, Step) and event.ended[self._places].any()
        self._infos = event.infos if self._keeps_info or has_ending else []
        if self._keeps_info and "rgb" not in self._dropped and any(self._infos):
            for track in self._builder.tracks:
                if track.is_wanted:
                    self._infos[track.row].get("rgb")  # which renders it, and keeps it
        if isinstance(event, Step) and has_ending:
            self._last_ob = event.next_ob
            self._was_truncated = event.truncated

    def on_step(self, step: Step) -> None:
        builder, infos = self._builder, self._infos
        lengths = builder.add_step(step.ac, step.rew)
        if not step.all_moved:  # the others have a new worker, and this action had no result
            lengths[~step.moved[self._places]] = 0
        for index in step.ended[self._places].nonzero()[0].tolist():
            row = self._rows[index]
            info = infos[row] if infos else {}
            if STEP_LOST in info:  # by a pool that is out of sight, behind another library
                builder.cut(index, truncated=True)
            else:
                self._end(index, int(lengths[index]), info)
            if WORKER_ERROR in info:
                builder.tracks[index].resets = None
            lengths[index] = builder.lengths[index] = 0
        first = step.ended if step.all_moved else step.ended | ~step.moved
        builder.commit(lengths, step.ob, self._kept_infos(first, infos))

    def _end(self, index: int, length: int, info: dict[str, Any]) -> None:
        last_info = self._own(without_unread_frame(info), "reset_info", "rgb") if info else {}
        last_ob = self._builder.row_of(index, self._last_ob)
        truncated = bool(self._was_truncated[self._rows[index]])
        self._builder.end(index, length, last_ob, last_info, truncated=truncated)

    def on_reset(self, reset: Reset) -> None:
        builder = self._builder
        for index, row in enumerate(self._rows):
            if reset.mask[row]:
                # A worker's restart is a truncation to the agent too. An episode in which a step
                # has failed has no known end.
                builder.cut(index, truncated=reset.is_restart or not reset.after_failure)
                has_new_worker = bool(self._infos) and WORKER_ERROR in self._infos[row]
                if reset.after_failure or has_new_worker:
                    builder.tracks[index].resets = None
                builder.note_reset(index, reset.seeds[row], reset.options[row])
        self._store(reset.mask, reset.ob, reset.mask, self._infos)

    def on_jump(self, jump: Jump) -> None:
        mask = jump.mask if jump.after_failure else jump.mask & self._rows_that_moved(jump.ob)
        self._start_afresh(mask, jump.ob, jump.first, self._infos)

    def on_call(self, ob: Any) -> None:
        mask = self._rows_that_moved(ob)
        if mask.any():
            infos = self.env.get_info() if self._keeps_info else []
            self._start_afresh(mask, ob, self.env.observe()[2], infos)

    def _rows_that_moved(self, ob: Any) -> np.ndarray:
        mask = np.zeros(self.num, bool)
        mask[self._places] = [self._builder.has_moved(i, ob) for i in range(len(self._rows))]
        return mask

    def _start_afresh(
        self, mask: np.ndarray, ob: Any, first: np.ndarray, infos: list[dict[str, Any]]
    ) -> None:
        """No transition may span a jump, so the episodes of ``mask`` are saved as unfinished."""
        for index in mask[self._places].nonzero()[0].tolist():
            self._builder.cut(index, truncated=False)
        self._pick_up(mask, first, resets_known=False)
        self._store(mask, ob, first, infos)

    def afterwards(self) -> None:
        if self._writes.waiting and not self._in_background:
            self._writes.drain()

    def _finish(self, is_caught_up: bool) -> None:
        for index in self._builder.lengths.nonzero()[0].tolist():
            self._builder.cut(index, truncated=False)
        self._writes.close()
