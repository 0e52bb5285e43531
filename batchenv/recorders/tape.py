"""Cuts the steps of a batch into episodes, for both pickles and datasets.

A ``Tape`` decides where each episode begins and ends, whether it is wanted, and what is known of
how it came about. It passes the steps on as *ticks* to a ``EpisodeSink``, which only stores them.
An ordinary step, or an ordinary ending, costs no Python for each row.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from batchenv.core.env import Env
from batchenv.core.layout import Layout
from batchenv.core.snapshot import copy_rows, same
from batchenv.errors import SpaceError
from batchenv.recorders.episode_file import COMPLETE, ENDS, TRUNCATED, flags_of_ending
from batchenv.recorders.origins import Origins, Track
from batchenv.recorders.storable import Copier

USUAL_HISTORY: dict[str, Any] = {"resets": []}


class Remark(NamedTuple):
    """What is unusual about an episode that ends."""

    flags: int | None  # if it was cut off, and did not end by a step
    saw_start: bool
    history: dict[str, Any]


class Tick(NamedTuple):
    """A step of the recorded rows, or a moment at which some of their episodes were cut off.

    Its dicts go by a row's index among the recorded ones. Nothing in it changes later.
    """

    ob: list[np.ndarray]  # the leaves, as they were before it
    infos: Sequence[Any] | None  # that came with those
    values: list[np.ndarray]  # the leaves of the action, the reward, and the extras
    moved: np.ndarray
    ended: np.ndarray
    truncated: np.ndarray
    last_ob: list[np.ndarray] | None  # which is valid where `ended`
    last_infos: dict[int, Any] | None
    wanted: np.ndarray | None  # the rows whose episodes are to be stored; `None` for all
    remarks: dict[int, Remark] | None
    # The histories of the unusual episodes that have their first step here.
    openings: dict[int, dict[str, Any]] | None

    def ending_of(self, index: int) -> tuple[int, dict[str, Any]]:
        """Return the flags and the history of the episode that ends here in one row."""
        flags = flags_of_ending(bool(self.truncated[index]), self.last_ob is None)
        remark = self.remarks.get(index) if self.remarks else None
        if remark is None:
            return flags, USUAL_HISTORY
        flags = flags if remark.flags is None else remark.flags
        return flags if remark.saw_start else flags & ~COMPLETE, remark.history


class EpisodeSink(Protocol):
    def expect(self, extras: list[str], tick_bytes: int) -> None:
        """Hear, before the first tick, of the names of the extras and the size of a tick."""

    def add(self, tick: Tick) -> None: ...


class Tape:
    """``schedule`` is asked once for each episode, by its number, as that episode begins."""

    sink: EpisodeSink

    def __init__(self, env: Env, rows: list[int], schedule: Callable[[int], bool] | None) -> None:
        self.origins = Origins(env, rows)
        self.copier = Copier()
        self.tracks = [Track(row) for row in rows]
        self.ob_layout = Layout(env.ob_space, "observation")
        self.ac_layout = Layout(env.ac_space, "action")
        self._places: Any = None if rows == list(range(env.num)) else np.array(rows)
        self._everyone = np.ones(len(rows), bool)
        self._nobody = np.zeros(len(rows), bool)
        self._schedule = schedule
        self._numbers = [0] * len(rows)  # of the episodes under way, if there is a schedule
        self.wanted = None if schedule is None else np.array([bool(schedule(0)) for _ in rows])

        self._ob: list[np.ndarray] = []
        self._infos: Sequence[Any] | None = None
        self._values: list[np.ndarray] = []
        self._shapes: list[tuple[int, ...]] = []
        self._is_empty = self._everyone  # whether each row's episode has yet to have a step
        self._special: set[int] = set()  # the rows whose tracks may be unusual
        self._opening: set[int] = set()  # those of them whose episodes have had no step
        self._cuts: dict[int, Remark] = {}

    def _own(self, layout: Layout, value: Any, copy: bool = True) -> list[np.ndarray]:
        """Return the leaves of the recorded rows."""
        if type(value) is np.ndarray and self._places is None and not value.dtype.hasobject:
            return [value.copy() if copy else value]
        arrays = []
        for leaf, batch in zip(layout.leaves, layout.flatten(value)):  # noqa: B905 (for speed)
            if leaf.is_object:
                batch = np.fromiter(map(self.copier.copy, batch), object, len(batch))
            else:
                batch = np.array(batch) if copy and self._places is None else np.asarray(batch)
            arrays.append(batch if self._places is None else batch[self._places])
        return arrays

    def add_step(
        self,
        step: Any,
        moved: np.ndarray | None,
        ended: np.ndarray,
        ending: tuple[np.ndarray, Any] | None,
        extras: dict[str, np.ndarray],
        last_infos: dict[int, Any] | None,
    ) -> None:
        """The masks, extras and infos are of the recorded rows, and the rest of the whole batch."""
        places = self._places
        ob = self._own(self.ob_layout, step.ob)
        values = self._own(self.ac_layout, step.ac, copy=False)
        rew = np.asarray(step.rew)
        values.append(rew.copy() if places is None else rew[places])
        values += extras.values()
        if [array.shape for array in (*ob, *values)] != self._shapes:
            self._learn_shapes([*ob, *values], extras)
        if self._cuts:
            self._add_cuts()
        has_moved = self._everyone if moved is None else moved
        openings = self._take_openings(has_moved) if self._opening else None
        truncated, last_ob, remarks = self._nobody, None, None
        if ending is not None:
            truncated = ending[0].copy() if places is None else ending[0][places]
            last_ob = None if ending[1] is None else self._own(self.ob_layout, ending[1])
            if self._special or self.origins.next_params is not None:
                remarks = self._end_tracks(ended)
        seen = self._ob, self._infos, values, has_moved, ended, truncated, last_ob, last_infos
        self.sink.add(Tick(*seen, self.wanted, remarks, openings))
        self._ob, self._infos, self._values = ob, None, values
        self._is_empty = ended if moved is None else ended | ~moved
        if ending is not None and self._schedule is not None:
            self._ask_schedule(ended)

    def set_infos(self, infos: Sequence[Any] | None) -> None:
        """Give the observations of the last step their infos."""
        self._infos = infos

    def _learn_shapes(self, arrays: list[np.ndarray], extras: dict[str, Any]) -> None:
        shapes = [array.shape for array in arrays]
        known = self._shapes or [array.shape for array in self._ob]
        if shapes[: len(known)] != known or any(x[:1] != self._nobody.shape for x in shapes):
            raise SpaceError(f"a step's arrays must keep the shapes {known}; got {shapes}")
        self._shapes = shapes
        self.sink.expect(list(extras), 1 + size_of(arrays) + size_of(self._infos))

    def _ask_schedule(self, ended: np.ndarray) -> None:
        assert self.wanted is not None and self._schedule is not None
        rows = ended.nonzero()[0].tolist()
        self.wanted = self.wanted.copy()
        for index in rows:
            self._numbers[index] += 1
        for index in rows:  # apart, so that the numbers stay right if the user's function raises
            self.wanted[index] = bool(self._schedule(self._numbers[index]))

    def _take_openings(self, moved: np.ndarray) -> dict[int, dict[str, Any]]:
        due = [index for index in self._opening if moved[index]]
        self._opening.difference_update(due)
        histories = {index: self.origins.history_of(self.tracks[index]) for index in due}
        return {index: history for index, history in histories.items() if history != USUAL_HISTORY}

    def _end_tracks(self, ended: np.ndarray) -> dict[int, Remark]:
        rows = ended.nonzero()[0].tolist()
        has_params = self.origins.next_params is not None
        due = rows if has_params else self._special.intersection(rows)
        return {index: self._end_track(index, None) for index in due}

    def _end_track(self, index: int, flags: int | None) -> Remark:
        track = self.tracks[index]
        self.tracks[index] = Track(track.row, params=self.origins.params_of(track))
        self._special.discard(index)
        return Remark(flags, track.saw_start, self.origins.history_of(track))

    def mark_unusual(self, index: int) -> Track:
        """Return the track of a row, for the caller to note something in."""
        self._special.add(index)
        if self._is_empty[index] or index in self._cuts:
            self._opening.add(index)
        return self.tracks[index]

    def cut(self, index: int, *, truncated: bool) -> None:
        """End an episode at the last observation that it holds. If it is not thereby
        ``truncated``, it is unfinished."""
        if not self._is_empty[index] and index not in self._cuts:
            flags = ENDS | (TRUNCATED | COMPLETE if truncated else 0)
            self._cuts[index] = self._end_track(index, flags)

    def _add_cuts(self) -> None:
        cuts, self._cuts = self._cuts, {}
        nobody, ended = self._nobody, np.zeros_like(self._nobody)
        ended[list(cuts)] = True
        last_infos = None if self._infos is None else {row: self._infos[row] for row in cuts}
        seen = self._ob, None, self._values, nobody, ended, nobody, self._ob, last_infos
        self.sink.add(Tick(*seen, self.wanted, cuts, None))
        self._is_empty = self._is_empty | ended
        if self._schedule is not None:
            self._ask_schedule(ended)

    def end_cuts(self) -> None:
        """Pass on the episodes that ``cut`` has ended."""
        if self._cuts:
            self._add_cuts()

    def begin(self, mask: np.ndarray, ob: Any, infos: Sequence[Any] | None) -> None:
        """Store the observation and info with which the rows of ``mask``, all empty, begin."""
        leaves = self._own(self.ob_layout, ob)
        for new, old in zip(leaves, self._ob, strict=False):
            new[~mask] = copy_rows(old[~mask])
        self._ob = leaves
        if infos is not None or self._infos is not None:
            blank = [None] * len(mask)
            pairs = zip(mask, infos or blank, self._infos or blank, strict=True)
            self._infos = [new if is_new else old for is_new, new, old in pairs]

    def has_moved(self, index: int, ob: Any) -> bool:
        """Return whether the batch ``ob`` has another observation for a row than its current
        one."""
        row = self.tracks[index].row
        pairs = zip(self.ob_layout.flatten(ob), self._ob, strict=True)
        return not all(same(new[row], old[index]) for new, old in pairs)

    def close(self) -> None:
        """End every episode that is under way, as unfinished."""
        self._schedule = None  # no episode begins
        for index in range(len(self.tracks)):
            self.cut(index, truncated=False)
        self.end_cuts()


def size_of(value: Any) -> int:
    """Return roughly how many bytes some arrays or infos take."""
    if isinstance(value, dict | list | tuple):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 50)
