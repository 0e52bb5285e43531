"""Keeps each row's ticks in memory until its episode ends, and then hands that over as a dict."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from batchenv.recorders.columns import Column
from batchenv.recorders.episode_file import NO_LAST_OB, assemble_episode
from batchenv.recorders.tape import Tape, Tick, size_of

# It takes an episode, its size in bytes, and a function to call when it is no longer needed.
Send = Callable[[dict[str, Any], int, Callable[[], None]], None]


class PickleSink:
    def __init__(self, tape: Tape, send: Send) -> None:
        num = len(tape.tracks)
        self._ob_layout, self._ac_layout = tape.ob_layout, tape.ac_layout
        self._origins = [tape.origins.usual_origin(index) for index in range(num)]
        self._send = send
        self._columns: list[Column] = []  # for the observation's leaves, and then the tick's values
        self._extras: list[str] = []
        self._infos: list[dict[int, Any]] = [{} for _ in range(num)]  # those that are not empty
        self._numbers = [0] * num
        self._lengths = np.zeros(num, np.intp)  # an episode that is not wanted stays at 0
        self._latest = 0  # no less than any of the lengths

    def expect(self, extras: list[str], tick_bytes: int) -> None:
        self._extras = extras
        count = len(self._ob_layout.leaves) + len(self._ac_layout.leaves) + 1 + len(extras)
        self._columns = [Column() for _ in range(count)]

    def add(self, tick: Tick) -> None:
        lengths = self._lengths
        counted = tick.moved if tick.wanted is None else tick.moved & tick.wanted
        if tick.wanted is None or counted.any():
            # A column takes a value for every row. The others' go where none is in use.
            for column, values in zip(self._columns, (*tick.ob, *tick.values), strict=True):
                column.put(lengths, self._latest, values)
            if tick.infos is not None:
                for index in counted.nonzero()[0].tolist():
                    self._infos[index][int(lengths[index])] = tick.infos[index]
            lengths += counted
            self._latest += 1
            if self._latest % 32 == 0:  # it need only be an upper bound, so it is seldom worked out
                self._latest = int(lengths.max()) + 1
        for index in tick.ended.nonzero()[0].tolist():
            if lengths[index]:
                self._end(tick, index, int(lengths[index]))
            self._numbers[index] += 1
            lengths[index] = 0

    def _end(self, tick: Tick, index: int, length: int) -> None:
        flags, history = tick.ending_of(index)
        infos, self._infos[index] = self._infos[index], {}
        arrays = [column.take(index, length) for column in self._columns]
        obs = len(self._ob_layout.leaves)
        acs = obs + len(self._ac_layout.leaves)
        last_ob = None
        if not flags & NO_LAST_OB and tick.last_ob is not None:
            last_ob = self._ob_layout.build([_own_item(leaf, index) for leaf in tick.last_ob])
        episode = assemble_episode(
            self._ob_layout.build(arrays[:obs]),
            self._ac_layout.build(arrays[obs:acs]),
            arrays[acs],
            [infos.get(time) or {} for time in range(length)],
            last_ob,
            (tick.last_infos or {}).get(index) or {},
            flags,
            {**self._origins[index], **history, "episode": self._numbers[index]},
            dict(zip(self._extras, arrays[acs + 1 :], strict=True)),
        )
        size = sum([array.nbytes for array in arrays]) + length * (100 + size_of(infos.get(0)))
        self._send(episode, size, functools.partial(_give_back, self._columns, arrays))


def _own_item(leaf: np.ndarray, index: int) -> Any:
    """A view would keep the whole batch in memory, for as long as the episode waits."""
    item = leaf[index]
    return item.copy() if type(item) is np.ndarray else item


def _give_back(columns: list[Column], arrays: list[np.ndarray]) -> None:
    for column, array in zip(columns, arrays, strict=True):
        if array.base is not None:
            column.give_back(array)
