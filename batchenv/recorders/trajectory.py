"""Records each episode to a pickle."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from batchenv.core.env import Env, Observed, unwrap
from batchenv.core.info import without_unread_frame
from batchenv.core.snapshot import snapshot
from batchenv.errors import UsageError, chosen_rows, whole_number
from batchenv.recorders import episode_file
from batchenv.recorders.episode_builder import EpisodeBuilder
from batchenv.recorders.watcher import (
    Schedule,
    Watcher,
    as_schedule,
)
from batchenv.system.files import Series, prepare_directory
from batchenv.system.interrupts import Uninterrupted
from batchenv.system.write_queue import WriteQueue


class TrajectoryRecorderWrapper(Watcher):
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
        super().__init__(env, defer=background)
        self._in_background = background
        self._rows = chosen_rows("rows", rows, self.num)
        self._places = slice(None) if rows is None else self._rows
        if isinstance(drop_info, str) or not isinstance(drop_info, Iterable | bool):
            raise UsageError(f"drop_info must be a list of keys, or True; got {drop_info!r}")
        self._keeps_info = drop_info is not True
        self._dropped = frozenset(() if isinstance(drop_info, bool) else drop_info)
        schedule, limit = as_schedule(episodes), whole_number("queue_bytes", queue_bytes, 0)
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
        self._pick_up(resets_known=unwrap(env)._is_as_made)
        self._writes = writes = WriteQueue(path, limit if background else None)
        self._start_watching()

    def _pick_up(self, resets_known: bool) -> None:
        """Begin at wherever the env now is."""
        _, ob, first = self.env.observe()
        for track in self._builder.tracks:
            track.saw_start = bool(first[track.row])
            track.resets = [] if resets_known and track.saw_start else None
        self._builder.commit(np.zeros(len(self._rows), np.intp), ob, self._infos(first))

    def _infos(
        self, first: np.ndarray, raw: list[dict[str, Any]] | None = None
    ) -> list[Any] | None:
        """For each recorded row, the info that goes with its current observation."""
        if not self._keeps_info:
            return None
        raw = self.env.get_info() if raw is None else raw
        if not any(raw):
            return None
        return [
            self._keep(raw[track.row], bool(first[track.row])) if track.is_wanted else None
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

    def _before_step(self) -> None:
        if self._writes.waiting:  # after a failed write, no step until there is room for it
            self._drain()

    def _drain(self) -> None:
        if self._in_background:
            self._writes.drain()
            return
        with Uninterrupted():  # or a file could be written, and stay in line to be written again
            self._writes.drain()

    def _catch_up(self) -> None:
        super()._catch_up()
        if self._writes.waiting and not self._in_background:
            self._drain()

    def _fetch(self, observed: Observed) -> None:
        first = observed[2]
        ended = np.asarray(first)[self._places].nonzero()[0].tolist()
        raw = self.env.get_info() if ended or self._keeps_info else []
        if self._keeps_info and "rgb" not in self._dropped and any(raw):
            for track in self._builder.tracks:
                if track.is_wanted:
                    raw[track.row].get("rgb")  # which renders it, and keeps it
        self._fetched = ended, raw, self.env.ending() if ended else None

    def _on_step(self, ac: Any, observed: Observed) -> None:
        rew, ob, first = observed
        builder = self._builder
        ended, raw, ending = self._fetched
        if ending is None:
            builder.commit(builder.add_step(ac, rew), ob, self._infos(first, raw))
            return
        truncated, last_ob = ending
        lengths = builder.add_step(ac, rew)
        for index in ended:
            row, length = self._rows[index], int(lengths[index])
            if "worker_error" in raw[row]:  # the worker died, and this action had no result
                builder.cut(index, length - 1, truncated=True)
                builder.tracks[index].resets = None
            else:
                info = raw[row] and self._own(without_unread_frame(raw[row]), "reset_info", "rgb")
                last = builder.row_of(index, last_ob)
                builder.end(index, length, last, info or {}, truncated=bool(truncated[row]))
            lengths[index] = builder.lengths[index] = 0
        builder.commit(lengths, ob, self._infos(first, raw))

    def _on_restart(
        self, seeds: Sequence[Any], mask: Sequence[bool], options: Sequence[Any]
    ) -> None:
        builder = self._builder
        for index, row in enumerate(self._rows):
            if mask[row]:
                builder.cut(index, int(builder.lengths[index]), truncated=True)
                builder.lengths[index] = 0
                builder.note_reset(index, seeds[row], options[row])
        _, ob, first = self.env.observe()
        builder.commit(builder.lengths, ob, self._infos(first))
        self._writes.drain()

    def _on_call(self) -> None:
        builder = self._builder
        _, ob, first = self.env.observe()
        moved = [index for index in range(len(self._rows)) if builder.has_moved(index, ob)]
        for index in moved:  # no transition may span the jump
            builder.cut(index, int(builder.lengths[index]), truncated=False)
            builder.lengths[index] = 0
            track = builder.tracks[index]
            track.saw_start, track.resets = bool(first[track.row]), None
        if moved:
            builder.commit(builder.lengths, ob, self._infos(first))

    def _on_gap(self) -> None:
        self._save_unfinished()
        self._pick_up(resets_known=False)

    def _save_unfinished(self) -> None:
        builder = self._builder
        for index in builder.lengths.nonzero()[0].tolist():
            builder.cut(index, int(builder.lengths[index]), truncated=False)
            builder.lengths[index] = 0

    def _finish(self) -> None:
        self._save_unfinished()
        self._writes.close()
