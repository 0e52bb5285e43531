"""Gathers the steps of a batch into each row's episodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchenv.core.env import Env
from batchenv.core.layout import Layout
from batchenv.core.snapshot import same
from batchenv.recorders.columns import Column
from batchenv.recorders.episode_file import VERSION
from batchenv.recorders.tracks import Track, Tracks

# Takes an episode, its size in bytes, and a function to call when it is no longer needed.
Sink = Callable[[dict[str, Any], int, Callable[[], None]], None]


class EpisodeBuilder(Tracks):
    """A row with ``lengths[i]`` steps has one more observation than that: the current one."""

    def __init__(
        self, env: Env, rows: list[int], schedule: Callable[[int], bool], sink: Sink
    ) -> None:
        super().__init__(env, rows)
        self._schedule = schedule
        self._sink = sink
        self._ob_layout = Layout(env.ob_space, "observation")
        self._ac_layout = Layout(env.ac_space, "action")
        self._obs, self._acs = (
            [Column(leaf.name, rows, env.num, leaf.is_object) for leaf in layout.leaves]
            for layout in (self._ob_layout, self._ac_layout)
        )
        self._rews = Column("rew", rows, env.num, False)
        self._extras: dict[str, Column] = {}
        for track in self.tracks:
            track.is_wanted = bool(schedule(0))
        self.lengths = np.zeros(len(rows), np.intp)
        # 1 where an episode is wanted. The others are kept at length 1 or 0, and take no memory.
        self._strides = np.array([track.is_wanted for track in self.tracks], np.intp)
        self._all_wanted = bool(self._strides.all())
        self._latest = 0  # no less than any of the lengths

    def add_step(self, ac: Any, rew: np.ndarray, extras: dict[str, np.ndarray]) -> np.ndarray:
        """Store a step, and give the lengths that will hold once ``commit`` has been called."""
        for column, value in zip(self._acs, self._ac_layout.flatten(ac), strict=True):
            column.put(self.lengths, self._latest, value)
        self._rews.put(self.lengths, self._latest, rew)
        for name, values in extras.items():
            if name not in self._extras:
                self._extras[name] = Column(name, list(range(len(values))), len(values), False)
            self._extras[name].put(self.lengths, self._latest, values)
        self._latest += 1
        if self._latest % 32 == 0:  # it need only be an upper bound, so it is seldom worked out
            self._latest = int(self.lengths.max()) + 1
        return self.lengths + 1 if self._all_wanted else self.lengths * self._strides + 1

    def commit(self, lengths: np.ndarray, ob: Any, infos: Sequence[dict[str, Any]] | None) -> None:
        """Store the current observation, and each track's info. The last line makes it count."""
        for column, value in zip(self._obs, self._ob_layout.flatten(ob), strict=True):
            column.put(lengths, self._latest, value)
        if infos is not None:
            for track, time, info in zip(self.tracks, lengths.tolist(), infos, strict=True):
                track.infos[time] = info
        self.lengths = lengths

    def begin(self, mask: np.ndarray, ob: Any, infos: Sequence[dict[str, Any]] | None) -> None:
        # A column takes a value for every row, so the others get theirs where none is in use.
        times = np.where(mask, 0, self.lengths + 1)
        for column, value in zip(self._obs, self._ob_layout.flatten(ob), strict=True):
            column.put(times, self._latest + 1, value)
        if infos is not None:
            for index in mask.nonzero()[0].tolist():
                self.tracks[index].infos[0] = infos[index]

    def ob_at(self, index: int, time: int) -> Any:
        return self._ob_layout.build([column.at(index, time) for column in self._obs])

    def row_of(self, index: int, ob: Any) -> Any:
        return None if ob is None else self._ob_layout.row(ob, self.tracks[index].row)

    def has_moved(self, index: int, ob: Any) -> bool:
        return not same(self.row_of(index, ob), self.ob_at(index, self.lengths[index]))

    def cut(self, index: int, *, truncated: bool) -> None:
        length = int(self.lengths[index])
        last = self.ob_at(index, length), self.tracks[index].infos.get(length, {})
        self.end(index, length, *last, truncated=truncated, finished=truncated, by_env=False)
        self.lengths[index] = 0

    def end(
        self,
        index: int,
        length: int,
        last_ob: Any,
        last_info: dict[str, Any],
        *,
        truncated: bool,
        finished: bool = True,
        by_env: bool = True,
    ) -> None:
        """Send a row's episode to the sink, unless it has no step, and open the next."""
        track = self.tracks[index]
        if length == 0:
            track.infos = {}
            return
        if track.is_wanted:
            columns = [*self._obs, *self._acs, self._rews]
            arrays = [column.take(index, length) for column in columns]
            infos = track.infos
            episode: dict[str, Any] = {
                "ob": self._ob_layout.build(arrays[: len(self._obs)]),
                "act": self._ac_layout.build(arrays[len(self._obs) : -1]),
                "reward": arrays[-1],
                "info": [infos.get(t) or {} for t in range(length)],
                "version": VERSION,
                "last_ob": last_ob,
                "last_info": last_info,
                "truncated": truncated,
                "complete": finished and track.saw_start,
                "origin": {
                    **self.usual_origin(index),
                    **self.history_of(track),
                    "episode": track.number,
                    "ended_by_env": by_env,
                },
                **{name: column.take(index, length) for name, column in self._extras.items()},
            }
            size = sum([array.nbytes for array in arrays]) + 100 * length
            if infos:
                size += length * sum(getattr(v, "nbytes", 100) for v in infos.get(0, {}).values())
            self._sink(episode, size, functools.partial(_give_back, columns, arrays))
        number = track.number + 1
        is_wanted = bool(self._schedule(number))
        self.tracks[index] = Track(track.row, number, is_wanted, params=self.params_of(track))
        if is_wanted != track.is_wanted:
            self._strides[index] = is_wanted
            self._all_wanted = bool(self._strides.all())


def _give_back(columns: list[Column], arrays: list[np.ndarray]) -> None:
    for column, array in zip(columns, arrays, strict=True):
        if array.base is not None:
            column.give_back(array)
