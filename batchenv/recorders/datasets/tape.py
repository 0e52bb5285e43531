"""Holds a batch's last second of steps, and turns them into a block on another thread.

A step only appends the batch's arrays to a list. Sorting them by row and cutting them into episodes
is done for a whole block at once, so an episode's end costs no Python.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from batchenv.core.env import Env
from batchenv.core.layout import Layout
from batchenv.core.snapshot import copy_rows, same, snapshot
from batchenv.errors import SpaceError
from batchenv.recorders.datasets import archive
from batchenv.recorders.datasets.archive import BY_ENV, COMPLETE, ENDS, NO_LAST_OB, TRUNCATED
from batchenv.recorders.datasets.chunks import Coding
from batchenv.recorders.datasets.trees import column_names, leaves_of
from batchenv.recorders.tracks import Track, Tracks
from batchenv.system.locks import Locks, one_thread_at_a_time
from batchenv.system.write_queue import WriteQueue

_SECONDS = 0.4  # between blocks, at most; with the time to write one, that is under a second
_BLOCK_BYTES = 1 << 24
_FEWEST_TICKS, _MOST_TICKS = 16, 1024
_FINISHED = ENDS | COMPLETE | BY_ENV


class Tick(NamedTuple):
    """A step of the batch, or a moment at which some of its episodes were cut off."""

    ob: list[np.ndarray]  # the leaves, as they were before it
    infos: Sequence[Any] | None
    values: list[np.ndarray]  # the leaves of the action, the reward, and the extras
    moved: np.ndarray
    ended: np.ndarray
    truncated: np.ndarray
    last_ob: list[np.ndarray] | None  # which is valid where `ended`
    last_infos: dict[int, Any] | None
    # By the index of the row, where an episode that ends here is unusual: its flags, and notes.
    unusual: dict[int, tuple[int | None, dict[str, Any]]] | None


class Tape(Tracks):
    def __init__(self, env: Env, rows: list[int], schedule: Any, directory: Path) -> None:
        super().__init__(env, rows)
        self._places: Any = None if rows == list(range(env.num)) else np.array(rows)
        self._ob_layout = Layout(env.ob_space, "observation")
        self._ac_layout = Layout(env.ac_space, "action")
        trees = {
            stem: column_names(layout.build(layout.leaves), stem)
            for stem, layout in (("ob", self._ob_layout), ("act", self._ac_layout))
        }
        origins = [self.usual_origin(index) for index in range(len(rows))]
        self._file = archive.ArchiveWriter(directory, {**trees, "origins": origins})
        self._sorter = _Sorter(trees, len(rows), schedule)
        self._everyone = np.ones(len(rows), bool)
        self._nobody = np.zeros(len(rows), bool)

        self._ticks: list[Tick] = []
        self._ob: list[np.ndarray] = []
        self._infos: Sequence[Any] | None = None
        self._values: list[np.ndarray] = []
        self._shapes: list[tuple[int, ...]] = []
        self._is_empty = self._everyone  # whether each row's episode has yet to have a step
        self._special: set[int] = set()  # the rows whose tracks may be unusual
        self._cuts: dict[int, tuple[int | None, dict[str, Any]]] = {}
        self._tick_bytes = 1
        self._most_ticks = 1

        self._locks = Locks()
        self.writes = WriteQueue(directory, 4 * _BLOCK_BYTES)
        self._is_closed = threading.Event()
        threading.Thread(target=self._keep_time, name="batchenv-flusher", daemon=True).start()

    def _own(self, layout: Layout, value: Any, copy: bool = True) -> list[np.ndarray]:
        """The leaves of the recorded rows."""
        if type(value) is np.ndarray and self._places is None and not value.dtype.hasobject:
            return [value.copy() if copy else value]
        arrays = []
        for leaf, batch in zip(layout.leaves, layout.flatten(value)):  # noqa: B905 (for speed)
            if leaf.is_object:
                batch = np.fromiter(map(snapshot, batch), object, len(batch))
            else:
                batch = np.array(batch) if copy else np.asarray(batch)
            arrays.append(batch if self._places is None else batch[self._places])
        return arrays

    def add_step(
        self,
        step: Any,
        moved: np.ndarray | None,
        ended: np.ndarray,
        ending: tuple[np.ndarray, Any] | None,
        extras: dict[str, np.ndarray],
        infos: Sequence[Any] | None,
        last_infos: dict[int, Any] | None,
    ) -> None:
        """The masks, extras and infos are of the recorded rows, and the rest of the whole batch."""
        places = self._places
        ob = self._own(self._ob_layout, step.ob)
        values = self._own(self._ac_layout, step.ac, copy=False)
        rew = np.asarray(step.rew)
        values.append(rew.copy() if places is None else rew[places])
        values += extras.values()
        if [array.shape for array in (*ob, *values)] != self._shapes:
            self._learn_shapes([*ob, *values], extras, infos)
        truncated, last_ob, unusual = self._nobody, None, None
        if ending is not None:
            truncated = ending[0].copy() if places is None else ending[0][places]
            last_ob = None if ending[1] is None else self._own(self._ob_layout, ending[1])
            if self._special or self.next_params is not None:
                unusual = self._end_tracks(ended)
        if self._cuts:
            self._add_cuts()
        tick = Tick(
            self._ob,
            self._infos,
            values,
            self._everyone if moved is None else moved,
            ended,
            truncated,
            last_ob,
            last_infos,
            unusual,
        )
        self._add(tick)
        self._ob = ob
        self._infos = infos
        self._values = values
        self._is_empty = ended if moved is None else ended | ~moved

    def _learn_shapes(self, arrays: list[np.ndarray], extras: dict[str, Any], infos: Any) -> None:
        shapes = [array.shape for array in arrays]
        known = self._shapes or [array.shape for array in self._ob]
        if shapes[: len(known)] != known or any(x[:1] != self._nobody.shape for x in shapes):
            raise SpaceError(f"a step's arrays must keep the shapes {known}; got {shapes}")
        self._shapes = shapes
        self._sorter.extras = {name: f"extra.{i}" for i, name in enumerate(extras)}
        of_infos = [value for info in infos or () for value in (info or {}).values()]
        self._tick_bytes = 1 + sum(getattr(value, "nbytes", 100) for value in (*arrays, *of_infos))
        fitting = _BLOCK_BYTES // self._tick_bytes // _FEWEST_TICKS * _FEWEST_TICKS
        self._most_ticks = min(max(fitting, _FEWEST_TICKS), _MOST_TICKS)

    def _end_tracks(self, ended: np.ndarray) -> dict[int, tuple[int | None, dict[str, Any]]]:
        rows = ended.nonzero()[0].tolist()
        due = rows if self.next_params is not None else self._special.intersection(rows)
        return {index: self._end_track(index, None) for index in due}

    def _end_track(self, index: int, flags: int | None) -> tuple[int | None, dict[str, Any]]:
        track = self.tracks[index]
        self.tracks[index] = Track(track.row, params=self.params_of(track))
        self._special.discard(index)
        return flags, {"saw start": track.saw_start, "origin": self.history_of(track)}

    def lose_history(self, index: int) -> None:
        self.tracks[index].resets = None
        self._special.add(index)

    def cut(self, index: int, *, truncated: bool) -> None:
        if not self._is_empty[index] and index not in self._cuts:
            flags = ENDS | (TRUNCATED | COMPLETE if truncated else 0)
            self._cuts[index] = self._end_track(index, flags)

    def _add_cuts(self) -> None:
        cuts, self._cuts = self._cuts, {}
        ended = np.zeros_like(self._nobody)
        ended[list(cuts)] = True
        last_infos = None if self._infos is None else {row: self._infos[row] for row in cuts}
        nobody = self._nobody
        self._add(
            Tick(self._ob, None, self._values, nobody, ended, nobody, self._ob, last_infos, cuts)
        )
        self._is_empty = self._is_empty | ended

    def begin(self, mask: np.ndarray, ob: Any, infos: Sequence[Any] | None) -> None:
        if self._cuts:
            self._add_cuts()
        leaves = self._own(self._ob_layout, ob)
        for new, old in zip(leaves, self._ob, strict=False):
            new[~mask] = copy_rows(old[~mask])
        self._ob = leaves
        if infos is not None or self._infos is not None:
            blank = [None] * len(mask)
            pairs = zip(mask, infos or blank, self._infos or blank, strict=True)
            self._infos = [new if is_new else old for is_new, new, old in pairs]
        self._special.update(mask.nonzero()[0].tolist())

    def has_moved(self, index: int, ob: Any) -> bool:
        row = self.tracks[index].row
        pairs = zip(self._ob_layout.flatten(ob), self._ob, strict=True)
        return not all(same(new[row], old[index]) for new, old in pairs)

    def _add(self, tick: Tick) -> None:
        with self._locks.joined:  # which is safe here, since the caller holds Ctrl-C back
            self._ticks.append(tick)
            if len(self._ticks) >= self._most_ticks:
                self._seal()

    def _seal(self) -> None:
        """Hand the ticks to the writer's thread."""
        ticks, self._ticks = self._ticks, []
        if ticks:
            # A write that fails is tried again, but the sorter must see each tick only once.
            contents = functools.cache(functools.partial(self._sorter.sort, ticks))
            self.writes.add(functools.partial(self._write, contents), len(ticks) * self._tick_bytes)

    def _write(self, sort: Callable[[], archive.Contents]) -> None:
        if len((contents := sort()).pieces):
            self._file.append(contents)

    def _keep_time(self) -> None:
        while not self._is_closed.wait(_SECONDS):
            with self._locks.joined:
                if not self._is_closed.is_set():
                    self._seal()

    @one_thread_at_a_time
    def make_room(self) -> None:
        self.writes.drain()

    @one_thread_at_a_time
    def flush(self) -> None:
        self._seal()
        self.writes.drain(fully=True)
        self._file.sync()

    @one_thread_at_a_time
    def close(self) -> None:
        self._is_closed.set()
        for index in range(len(self.tracks)):
            self.cut(index, truncated=False)
        if self._cuts:
            self._add_cuts()
        self._seal()
        self.writes.close()
        self._file.close()


class _Sorter:
    """Sorts ticks into the records and pieces of a block, and counts each row's on from the
    last."""

    def __init__(self, trees: dict[str, Any], num: int, schedule: Any) -> None:
        self._ob_names = leaves_of(trees["ob"], trees["ob"])
        self._ac_names = leaves_of(trees["act"], trees["act"])
        self._schedule = schedule
        self._episodes = np.zeros(num, np.int64)
        self._records = np.zeros(num, np.int64)  # of each row's current episode
        self.extras: dict[str, str] = {}

    def sort(self, ticks: list[Tick]) -> archive.Contents:
        # A tick may give a row two records: that of its step, and its episode's last.
        exists = np.empty((len(self._episodes), len(ticks), 2), bool)
        exists[:, :, 0] = np.transpose([tick.moved for tick in ticks])
        exists[:, :, 1] = np.transpose([tick.ended for tick in ticks])
        places = np.flatnonzero(exists)
        is_last = (places & 1).astype(bool)
        rows, times = np.divmod(places >> 1, len(ticks))
        pieces = self._pieces(ticks, rows, times, is_last)
        if self._schedule is not None:
            is_wanted = np.array(
                [bool(self._schedule(n)) for n in pieces["episode"].tolist()], bool
            )
            keep = is_wanted.repeat(pieces["count"])
            pieces, rows, times, is_last = pieces[is_wanted], rows[keep], times[keep], is_last[keep]
        if not len(pieces):
            return archive.Contents(pieces, {}, {}, {})

        columns = {}
        for i, name in enumerate(self._ob_names):
            before = [tick.ob[i] for tick in ticks]
            last = [(tick.last_ob or tick.ob)[i] for tick in ticks]
            columns[name] = _gather(before, last, rows, times, is_last)
        for i, name in enumerate([*self._ac_names, "reward", *self.extras.values()]):
            columns[name] = _gather([tick.values[i] for tick in ticks], None, rows, times, is_last)
        if any(tick.infos or tick.last_infos for tick in ticks):
            each = zip(rows.tolist(), times.tolist(), is_last.tolist(), strict=True)
            infos = [_info_of(ticks[time], row, last) for row, time, last in each]
            columns["info"] = Coding.for_values(np.dtype(object), ()), infos
        starts = np.cumsum(pieces["count"]) - pieces["count"]
        pieces["reward"] = np.add.reduceat(columns["reward"][1], starts, dtype=np.float64)
        return archive.Contents(pieces, columns, self.extras, _note_unusual(ticks, pieces))

    def _pieces(self, ticks: list[Tick], rows: Any, times: Any, is_last: Any) -> np.ndarray:
        if not len(rows):
            return np.zeros(0, archive.PIECE)
        stops = np.flatnonzero(is_last | np.append(rows[1:] != rows[:-1], True))
        pieces = np.zeros(len(stops), archive.PIECE)
        row, time, ends = rows[stops], times[stops], is_last[stops]
        count = np.diff(stops, prepend=-1)
        opens_row = np.append(True, row[1:] != row[:-1])
        order = np.arange(len(row))
        episode = self._episodes[row] + order - np.maximum.accumulate(order * opens_row)
        start = self._records[row] * opens_row
        truncated = np.array([tick.truncated for tick in ticks])[time, row]
        is_blind = np.array([tick.last_ob is None for tick in ticks])[time]
        pieces["row"], pieces["episode"], pieces["time"] = row, episode, time
        pieces["start"], pieces["count"] = start, count
        pieces["flags"] = ends * (_FINISHED + TRUNCATED * truncated + NO_LAST_OB * is_blind)
        # Of a row's several pieces, the last is assigned last.
        self._episodes[row] = episode + ends
        self._records[row] = (start + count) * ~ends
        return pieces


def _gather(steps: list[Any], lasts: list[Any] | None, rows: Any, times: Any, is_last: Any) -> Any:
    """A column's coding, and its value in each record. Without ``lasts``, a last record's is 0."""
    head = steps[0]
    dtype = np.result_type(*{array.dtype for array in (*steps, *(lasts or ()))})
    coding = Coding.for_values(dtype, head.shape[1:])
    if coding.xor or coding.is_objects:  # which are not copied once more
        blank = None if coding.is_objects else np.zeros(coding.shape, dtype)
        each = zip(rows.tolist(), times.tolist(), is_last.tolist(), strict=True)
        return coding, [
            steps[time][row] if not last else blank if lasts is None else lasts[time][row]
            for row, time, last in each
        ]
    places = times * len(head) + rows
    values = np.concatenate(steps, dtype=dtype).take(places, axis=0)
    ends = np.flatnonzero(is_last)
    values[ends] = 0 if lasts is None else np.concatenate(lasts).take(places[ends], axis=0)
    return coding, values


def _info_of(tick: Tick, row: int, is_last: bool) -> Any:
    if is_last:
        return tick.last_infos and tick.last_infos.get(row)
    return tick.infos and tick.infos[row]


def _note_unusual(ticks: list[Tick], pieces: np.ndarray) -> dict[int, dict[str, Any]]:
    """Mend the flags of the pieces that end unusual episodes, and give their notes."""
    notes = {}
    has_unusual = np.array([bool(tick.unusual) for tick in ticks])
    for index in np.flatnonzero(has_unusual[pieces["time"]] & (pieces["flags"] > 0)).tolist():
        piece = pieces[index]
        if found := (ticks[piece["time"]].unusual or {}).get(int(piece["row"])):
            flags = int(piece["flags"]) if found[0] is None else found[0]
            piece["flags"] = flags if found[1]["saw start"] else flags & ~COMPLETE
            if found[1]["origin"] != {"resets": []}:
                notes[index] = {"origin": found[1]["origin"]}
    return notes
