"""Holds a batch's last second of steps, and turns them into a block on another thread.

A step only appends the batch's arrays to a list. Sorting them by row and cutting them into episodes
is done for a whole block at once, so an episode's end costs no Python.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.recorders.datasets import archive
from batchenv.recorders.datasets.chunks import Coding
from batchenv.recorders.datasets.trees import column_names, leaves_of
from batchenv.recorders.episode_file import flags_of_ending
from batchenv.recorders.tape import USUAL_HISTORY, Tape, Tick
from batchenv.system.locks import Locks, one_thread_at_a_time
from batchenv.system.write_queue import WriteQueue

_SECONDS = 0.4  # between blocks, at most; with the time to write one, that is under a second
_BLOCK_BYTES = 1 << 24
_MIN_TICKS, _MAX_TICKS = 16, 1024


class BlockSink:
    """A sink for the ticks of ``tape``, which appends them to a new archive in ``directory``."""

    def __init__(self, tape: Tape, directory: Path) -> None:
        trees = {
            stem: column_names(layout.build(layout.leaves), stem)
            for stem, layout in (("ob", tape.ob_layout), ("act", tape.ac_layout))
        }
        origins = [tape.origins.usual_origin(index) for index in range(len(tape.tracks))]
        head = {**trees, "origins": origins, "has openings": True}
        self._file = archive.ArchiveWriter(directory, head)
        self._sorter = _Sorter(trees, len(origins))
        self._ticks: list[Tick] = []
        self._tick_bytes = 1
        self._max_ticks = 1

        self._locks = Locks()
        self.writes = WriteQueue(directory, 4 * _BLOCK_BYTES)
        self._is_closed = threading.Event()
        threading.Thread(target=self._keep_time, name="batchenv-flusher", daemon=True).start()

    def expect(self, extras: list[str], tick_bytes: int) -> None:
        self._sorter.extras = {name: f"extra.{i}" for i, name in enumerate(extras)}
        self._tick_bytes = tick_bytes
        fitting = _BLOCK_BYTES // tick_bytes // _MIN_TICKS * _MIN_TICKS
        self._max_ticks = min(max(fitting, _MIN_TICKS), _MAX_TICKS)

    def add(self, tick: Tick) -> None:
        with self._locks.joined:  # which is safe here, since the caller holds Ctrl-C back
            self._ticks.append(tick)
            if len(self._ticks) >= self._max_ticks:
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
        self._seal()
        self.writes.close()
        self._file.close()


class _Sorter:
    """Sorts ticks into the records and pieces of a block, and counts each row's on from the
    last."""

    def __init__(self, trees: dict[str, Any], num: int) -> None:
        self._ob_names = leaves_of(trees["ob"], trees["ob"])
        self._ac_names = leaves_of(trees["act"], trees["act"])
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
        if ticks[0].wanted is not None:
            is_wanted = np.array([tick.wanted for tick in ticks])[pieces["time"], pieces["row"]]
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
            columns["info"] = Coding.for_infos(infos), infos
        starts = np.cumsum(pieces["count"]) - pieces["count"]
        pieces["reward"] = np.add.reduceat(columns["reward"][1], starts, dtype=np.float64)
        return archive.Contents(
            pieces, columns, self.extras, _notes_of(ticks, pieces, times[starts])
        )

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
        pieces["flags"] = ends * flags_of_ending(truncated, is_blind)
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


def _notes_of(ticks: list[Tick], pieces: np.ndarray, first_times: np.ndarray) -> dict[int, Any]:
    """Correct the flags of the pieces that end unusual episodes, and return the notes by piece.

    An unusual episode that does not end in its first block is noted there too, so that it can be
    replayed if its writer is killed.
    """
    notes: dict[int, Any] = {}
    has_remarks = np.array([bool(tick.remarks) for tick in ticks])
    for index in np.flatnonzero(has_remarks[pieces["time"]] & (pieces["flags"] > 0)).tolist():
        piece = pieces[index]
        piece["flags"], history = ticks[piece["time"]].ending_of(int(piece["row"]))
        if history != USUAL_HISTORY:
            notes[index] = {"origin": history}
    has_openings = np.array([bool(tick.openings) for tick in ticks])
    is_open = (pieces["start"] == 0) & (pieces["flags"] == 0) & has_openings[first_times]
    for index in np.flatnonzero(is_open).tolist():
        openings = ticks[first_times[index]].openings or {}
        if (history := openings.get(int(pieces[index]["row"]))) is not None:
            notes[index] = {"origin": history}
    return notes
