"""The arrays of a batch of games, which compiled code and plain Python both work on."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.core.buffers import Buffers, aligned_zeros, allocate_leaves
from batchenv.core.layout import Layout
from batchenv.envs.native import words
from batchenv.envs.native.blueprint import Blueprint

EVERY_GAME = slice(None)


class Memory:
    """The leaves have an item for each row, and the rest one for each game."""

    buffers: Buffers

    def __init__(self, blueprint: Blueprint, num: int) -> None:
        self.blueprint = blueprint
        self.games = games = num // blueprint.agents
        self.leaf_words = words.LeafWords.of(blueprint)
        self.blocks = aligned_zeros((-(-games // blueprint.lanes),), blueprint.block)
        self.next_params = np.zeros(games, blueprint.param_record)
        self.trail = np.zeros(0 if blueprint.trail is None else games, blueprint.trail)
        self.acs = allocate_leaves(Layout(blueprint.ac_space, "action"), num, np.zeros)
        info_layout = Layout(blueprint.info_space, "info")
        self.infos = allocate_leaves(info_layout, num, np.zeros)
        self.last_infos = allocate_leaves(info_layout, num, np.zeros)
        self.has_last_info = np.zeros(games, bool)  # not so if the last episode had no step
        self.tally = np.zeros(1 + games, np.int64)
        for key, param in blueprint.params.items():
            self.blocks[key] = self.next_params[key] = param.default

    def job(self, max_steps: int | None) -> np.ndarray:
        """The words that all of this batch's jobs have in common."""
        job = np.zeros(self.leaf_words.end, np.int64)
        job[words.MAX_STEPS] = min(max_steps or 2**62, 2**62)
        buffers = self.buffers
        arrays = [self.blocks, self.next_params, self.trail, self.has_last_info, self.tally]
        arrays += buffers.scalars()
        arrays += [*self.acs, *buffers.ob, *buffers.last_ob, *self.infos, *self.last_infos]
        job[words.STATE :] = [array.ctypes.data for array in arrays]
        return job

    def get(self, key: str, games: Any = EVERY_GAME) -> np.ndarray:
        """A copy of one field, for an array of games or for all."""
        column = self.blocks[key]
        if games is EVERY_GAME:
            return column.copy().reshape(-1, *column.shape[2:])[: self.games]
        return column[np.divmod(games, self.blueprint.lanes)]  # type: ignore[no-any-return]

    def put(self, key: str, games: Any, values: Any) -> None:
        """Set one field. For all games, ``values`` must have an item for each."""
        column, lanes = self.blocks[key], self.blueprint.lanes
        if games is EVERY_GAME:
            whole, rest = divmod(self.games, lanes)
            column[:whole] = values[: whole * lanes].reshape(whole, *column.shape[1:])
            column[whole:, :rest] = values[whole * lanes :]
        else:
            column[np.divmod(games, lanes)] = values
        if len(self.trail):
            self.trail["count"][games] = 0  # its copy of the state no longer leads here

    def read(self, game: int) -> np.ndarray:
        """A copy of one game's fields, as a record with no axes."""
        block, lane = divmod(game, self.blueprint.lanes)
        record = np.zeros((), self.blueprint.record)
        for key in self.blueprint.fields:
            record[key] = self.blocks[key][block, lane]
        return record

    def write(self, game: int, record: np.ndarray) -> None:
        block, lane = divmod(game, self.blueprint.lanes)
        for key in self.blueprint.fields:
            self.blocks[key][block, lane] = record[key]

    def rows_of(self, game: int) -> range:
        agents = self.blueprint.agents
        return range(game * agents, (game + 1) * agents)
