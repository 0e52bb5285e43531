"""Gathers the steps of a batch into each row's episodes."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchenv.core.env import Env
from batchenv.core.layout import Layout
from batchenv.core.per_row import of_row
from batchenv.core.snapshot import same, snapshot
from batchenv.core.traits import Origin
from batchenv.interop import gym_wrappers
from batchenv.recorders.columns import Column
from batchenv.recorders.episode_file import VERSION
from batchenv.recorders.space_text import dump_space
from batchenv.system.plain_pickle import is_plain

# Takes an episode, its size in bytes, and a function to call when it is no longer needed.
Sink = Callable[[dict[str, Any], int, Callable[[], None]], None]


@dataclass
class Track:
    """What is known of one row's current episode, besides its arrays."""

    row: int
    number: int = 0
    is_wanted: bool = True
    saw_start: bool = True
    # The forced resets since the last step, as (seed, options); None if replay could not get here.
    resets: list[tuple[Any, Any]] | None = field(default_factory=list)
    # Where parameters have been changed since the env was made: those of this episode, and those
    # of each of its resets.
    params: dict[str, Any] | None = None
    reset_params: list[dict[str, Any] | None] = field(default_factory=list)
    infos: dict[int, dict[str, Any]] = field(default_factory=dict)  # those that are not empty


class EpisodeBuilder:
    """A row with ``lengths[i]`` steps has one more observation than that: the current one."""

    def __init__(
        self, env: Env, rows: list[int], schedule: Callable[[int], bool], sink: Sink
    ) -> None:
        self._schedule = schedule
        self._sink = sink
        self._ob_layout = Layout(env.ob_space, "observation")
        self._ac_layout = Layout(env.ac_space, "action")
        self._obs, self._acs = (
            [Column(leaf.name, rows, env.num, leaf.is_object) for leaf in layout.leaves]
            for layout in (self._ob_layout, self._ac_layout)
        )
        self._rews = Column("rew", rows, env.num, False)
        self.tracks = [Track(row, is_wanted=bool(schedule(0))) for row in rows]
        self.lengths = np.zeros(len(rows), np.intp)
        # 1 where an episode is wanted. The others are kept at length 1 or 0, and take no memory.
        self._strides = np.array([track.is_wanted for track in self.tracks], np.intp)
        self._all_wanted = bool(self._strides.all())
        self._latest = 0  # no less than any of the lengths
        origin = env._stack_traits.origin
        self._seeds = None if origin is None else origin.seeds
        self._start = 0 if origin is None else origin.start
        self._agents = 1 if origin is None else origin.agents
        self._recipes = _recipes(origin, rows)
        self.next_params: list[dict[str, Any]] | None = None  # each row's, once they are changed
        self._origin: dict[str, Any] = {
            "run": secrets.token_hex(8),
            "ob_space": dump_space(env.ob_space),
            "ac_space": dump_space(env.ac_space),
        }
        if origin is not None and origin.is_accelerated:
            self._origin["accelerated"] = True
        if self._agents > 1:
            self._origin["agents"] = self._agents

    def add_step(self, ac: Any, rew: np.ndarray) -> np.ndarray:
        """Store a step, and give the lengths that will hold once ``commit`` has been called."""
        for column, value in zip(self._acs, self._ac_layout.flatten(ac), strict=True):
            column.put(self.lengths, self._latest, value)
        self._rews.put(self.lengths, self._latest, rew)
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
        """Store the observation and info with which the tracks of ``mask``, all empty, begin."""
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
        """End an episode at the last observation that it holds. If it is not thereby
        ``truncated``, it is unfinished."""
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
                    **self._origin,
                    "row": self._start + track.row,
                    **self._recipes[index],
                    "seed": self._seeds and self._seeds[track.row - track.row % self._agents],
                    "episode": track.number,
                    "resets": track.resets,
                    "ended_by_env": by_env,
                },
            }
            if self.next_params is not None:
                episode["origin"] |= {
                    "params": track.params,
                    "reset_params": track.reset_params,
                    "next_params": self.next_params[track.row],
                }
            size = sum([array.nbytes for array in arrays]) + 100 * length
            if infos:
                size += length * sum(getattr(v, "nbytes", 100) for v in infos.get(0, {}).values())
            self._sink(episode, size, functools.partial(_give_back, columns, arrays))
        number = track.number + 1
        is_wanted = bool(self._schedule(number))
        self.tracks[index] = Track(track.row, number, is_wanted, params=self._params_of(track))
        if is_wanted != track.is_wanted:
            self._strides[index] = is_wanted
            self._all_wanted = bool(self._strides.all())

    def note_reset(self, index: int, seed: int | None, options: Any) -> None:
        track = self.tracks[index]
        track.saw_start = True
        track.params = self._params_of(track)
        if not is_plain(options):
            track.resets = None
        elif track.resets is not None or seed is not None:
            track.resets = [*(track.resets or ()), (seed, snapshot(options))]
            track.reset_params = [*track.reset_params, track.params][-len(track.resets) :]

    def _params_of(self, track: Track) -> dict[str, Any] | None:
        """Those with which the track's next episode begins."""
        return None if self.next_params is None else self.next_params[track.row]


def _recipes(origin: Origin | None, rows: list[int]) -> list[dict[str, Any]]:
    """For each row, what ``make`` needs to make it alone."""
    recipes: list[dict[str, Any]] = [
        {"id": origin and origin.id, "kwargs": each} for each in _kwargs_by_row(origin, rows)
    ]
    describe = functools.cache(lambda *wrappers: list(map(gym_wrappers.describe, wrappers)))
    for row, recipe in zip(rows, recipes, strict=True):
        if origin is not None and origin.row_ids:
            recipe["id"] = origin.row_ids[origin.start + row]
        if origin is not None and origin.wrappers:
            recipe["wrappers"] = describe(*of_row({"": origin.wrappers}, origin.start + row)[""])
    return recipes


def _kwargs_by_row(origin: Origin | None, rows: list[int]) -> list[dict[str, Any] | None]:
    """The arguments that would make each row alone, if they are known and are plain data."""
    if origin is None:
        return [None] * len(rows)
    if is_plain(origin.kwargs):
        return [origin.kwargs] * len(rows)
    each = [of_row(origin.kwargs, origin.start + row) for row in rows]
    return list(each) if is_plain(each) else [None] * len(rows)


def _give_back(columns: list[Column], arrays: list[np.ndarray]) -> None:
    for column, array in zip(columns, arrays, strict=True):
        if array.base is not None:
            column.give_back(array)
