"""Reads and changes the parameters and the states of compiled games, for ``callmethod``."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.envs.native.blueprint import NEXT_PARAMS, OUTPUTS
from batchenv.envs.native.changes import FieldCheck, NewValues, by_game
from batchenv.envs.native.memory import EVERY_GAME
from batchenv.envs.native.rows import CompiledRows
from batchenv.errors import EnvError
from batchenv.system.interrupts import Uninterrupted


class Editor:
    """``NativeEnv`` has the documentation of these methods."""

    def __init__(self, rows: CompiledRows) -> None:
        self._rows = rows
        self._memory = rows.memory
        self._blueprint = blueprint = rows.memory.blueprint
        outputs = {key: getattr(rows.buffers, key).dtype for key in OUTPUTS}
        self._check_state = FieldCheck(
            "state", blueprint.fields | outputs, blueprint.params, rows.num
        )
        self._check_params = rows.check_params

    def has_changed_next_params(self, games: Any = EVERY_GAME) -> bool:
        memory = self._memory
        keys = self._blueprint.params
        return any((memory.get(key) != memory.next_params[key])[games].any() for key in keys)

    def get_params(self) -> list[dict[str, Any]]:
        return self._as_rows({key: self._memory.get(key) for key in self._blueprint.params})

    def get_next_params(self) -> list[dict[str, Any]]:
        next_params = self._memory.next_params
        return self._as_rows({key: next_params[key].copy() for key in self._blueprint.params})

    def set_params(
        self, params: Sequence[Mapping[str, Any] | None] | None = None, **arrays: Any
    ) -> list[None]:
        columns = self._by_game(self._check_params(params, arrays))
        self._rows.prepare_for(columns)
        with Uninterrupted():
            self._store_next_params(columns)
        return [None] * self._rows.num

    def check_params(self, params: Any = None, **arrays: Any) -> list[None]:
        self._by_game(self._check_params(params, arrays))
        return [None] * self._rows.num

    def _by_game(self, columns: dict[str, NewValues]) -> dict[str, NewValues]:
        agents = self._blueprint.agents
        return {k: v if k in OUTPUTS else by_game(k, v, agents) for k, v in columns.items()}

    def _store_next_params(self, columns: dict[str, NewValues]) -> None:
        for key in columns.keys() & self._blueprint.params:
            self._memory.next_params[key][columns[key].rows] = columns[key].values
            self._rows.progress.param_changes += 1

    def _as_rows(self, by_game: dict[str, np.ndarray]) -> list[dict[str, Any]]:
        columns = [values.repeat(self._blueprint.agents, 0) for values in by_game.values()]
        rows = zip(*columns, strict=True) if columns else [()] * self._rows.num
        return [dict(zip(by_game, values, strict=True)) for values in rows]

    def get_state(self) -> list[dict[str, Any]]:
        self._rows.progress.expect_whole()
        memory = self._memory
        states = self._as_rows({key: memory.get(key) for key in self._blueprint.fields})
        for key in OUTPUTS:
            for state, value in zip(states, getattr(self._rows.buffers, key).copy(), strict=True):
                state[key] = value
        if self.has_changed_next_params():
            for state, params in zip(states, self.get_next_params(), strict=True):
                state[NEXT_PARAMS] = params
        return states

    def set_state(
        self, states: Sequence[Mapping[str, Any] | None] | None = None, **arrays: Any
    ) -> list[None]:
        self._rows.progress.expect_whole()
        later = None
        if isinstance(states, list | tuple) and any(_has_next_params(state) for state in states):
            later = [state[NEXT_PARAMS] if _has_next_params(state) else None for state in states]
            states = [_without_next_params(state) for state in states]
        by_row = self._check_state(states, arrays)
        columns = self._by_game(by_row)
        next_params = self._by_game(self._check_params(later, {}))
        self._rows.prepare_for(columns)
        self._rows.prepare_for(next_params)
        # A row that was on a boundary keeps its ending. One that is put on a boundary has none.
        has_no_ending = np.zeros(self._rows.num, bool)
        if "first" in by_row:
            has_no_ending[by_row["first"].rows] = by_row["first"].values
            has_no_ending &= ~self._rows.buffers.first
        with Uninterrupted():
            self._store_state(columns)
            self._store_next_params(columns)
            self._store_next_params(next_params)
            if has_no_ending.any():
                self._memory.has_last_info[has_no_ending[:: self._blueprint.agents]] = False
                for last, current in zip(
                    self._rows.buffers.last_ob, self._rows.buffers.ob, strict=True
                ):
                    last[has_no_ending] = current[has_no_ending]
        return [None] * self._rows.num

    def _store_state(self, columns: dict[str, NewValues]) -> None:
        memory, buffers = self._memory, self._rows.buffers

        def store(these: dict[str, NewValues]) -> None:
            for key, (rows, values) in these.items():
                if key in OUTPUTS:
                    getattr(buffers, key)[rows] = values
                else:
                    memory.put(key, rows, values)
            self._rows.write_obs()

        before = {
            key: NewValues(
                EVERY_GAME, getattr(buffers, key).copy() if key in OUTPUTS else memory.get(key)
            )
            for key in columns
        }
        self._rows.begin_move()
        try:
            store(columns)
        except EnvError:  # no such state can be
            store(before)
            self._rows.progress.is_whole = True
            raise
        for key in columns.keys() & {"rew", "truncated"}:
            getattr(buffers, f"exact_{key}")[columns[key].rows] = columns[key].values
        self._rows.progress.is_whole = True


def _has_next_params(state: Any) -> bool:
    return isinstance(state, dict) and NEXT_PARAMS in state


def _without_next_params(state: Any) -> Any:
    if not _has_next_params(state):
        return state
    return {key: value for key, value in state.items() if key != NEXT_PARAMS}
