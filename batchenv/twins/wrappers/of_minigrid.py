"""The stages of MiniGrid's observation wrappers."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.system.extras import require
from batchenv.twins.minigrid import world
from batchenv.twins.wrappers.stage import Observations

_AGENT = 10  # the agent's type in MiniGrid's encoding; its colour is red, which is 0
_TYPES, _COLOURS, _STATES = 11, 6, 3
_MAX_MISSIONS = 4096  # the size of the cache of encoded missions; BabyAI has millions
_NO_AGENT = 4  # replaces the agent's direction in a tile without the agent


class _OfMiniGrid(Observations):
    def can_be_batched(self) -> bool:
        return self.are_alike("tile_size", "maxStrLen")

    def _field(self, key: str, index: Any) -> np.ndarray:
        return self.twin.memory.blocks[key][index, 0]  # type: ignore[no-any-return]

    def _encoded_grids(self, index: Any) -> np.ndarray:
        core = self.twin.real.core
        return world.ENCODING.take(self._field("grid", index)[:, : core.width, : core.height], 0)

    def _agents(self, index: Any) -> tuple[np.ndarray, ...]:
        """Return an index of each agent's cell in a batch of grids."""
        x = self._field("x", index)
        return np.arange(len(x)), x, self._field("y", index)


class ImageOnly(_OfMiniGrid):
    def batched(self, batch: Any, index: Any) -> Any:
        return batch["image"]


class WholeGrid(_OfMiniGrid):
    reads_env = True

    def batched(self, batch: Any, index: Any) -> Any:
        image = self._encoded_grids(index)
        agents = self._agents(index)
        image[agents] = _AGENT, 0, 0
        image[..., 2][agents] = self._field("direction", index)
        return {**batch, "image": image}


class ImageAndMission(_OfMiniGrid):
    def __init__(self, wrappers: list[Any], twin: Any) -> None:
        super().__init__(wrappers, twin)
        self._codes: dict[str, np.ndarray] = {}

    def batched(self, batch: Any, index: Any) -> Any:
        missions, image = batch["mission"].tolist(), batch["image"]
        if len(self._codes) > _MAX_MISSIONS:
            self._codes.clear()
        for mission in set(missions) - self._codes.keys():
            without_image = {"image": np.zeros(0, np.uint8), "mission": mission}
            self._codes[mission] = self.wrappers[0].observation(without_image)
        codes = np.array([self._codes[mission] for mission in missions])
        return np.concatenate([image.reshape(len(image), -1), codes], axis=1)


class OneHotImage(_OfMiniGrid):
    def batched(self, batch: Any, index: Any) -> Any:
        sizes = _TYPES, _COLOURS, _STATES
        parts = [np.eye(n, dtype=np.uint8)[batch["image"][..., i]] for i, n in enumerate(sizes)]
        return {**batch, "image": np.concatenate(parts, axis=-1)}


class _Tiled(_OfMiniGrid):
    """Assembles images from tiles. MiniGrid renders each kind of tile only once."""

    reads_env = True

    def __init__(self, wrappers: list[Any], twin: Any) -> None:
        super().__init__(wrappers, twin)
        self._size = wrappers[0].tile_size
        self._kinds = _TYPES, _COLOURS, _STATES, _NO_AGENT + 1, 2
        self._places = np.full(np.prod(self._kinds), -1)  # each kind's index in `_tiles`
        self._tiles = np.zeros((0, self._size, self._size, 3), np.uint8)

    def _view(self, index: Any) -> np.ndarray:
        """Return the env's own image, which a wrapper beneath this one may have replaced."""
        return self.twin.build_ob([leaf[index] for leaf in self.twin.buffers.ob])["image"]  # type: ignore[no-any-return]

    def _draw(self, cells: np.ndarray, agents: np.ndarray, is_lit: np.ndarray) -> np.ndarray:
        kinds = np.ravel_multi_index((*np.moveaxis(cells, -1, 0), agents, is_lit), self._kinds)
        for kind in np.unique(kinds[self._places[kinds] < 0]).tolist():
            self._add_tile(kind)
        num, _, height = kinds.shape
        tiles = self._tiles.take(self._places[kinds], 0)
        return tiles.transpose(0, 2, 3, 1, 4, 5).reshape(num, height * self._size, -1, 3)

    def _add_tile(self, kind: int) -> None:
        library = require("minigrid.core.grid", "drawing MiniGrid")
        *code, direction, is_lit = map(int, np.unravel_index(kind, self._kinds))
        agent = None if direction == _NO_AGENT else direction
        tile = library.Grid.render_tile(library.WorldObj.decode(*code), agent, is_lit, self._size)
        self._places[kind] = len(self._tiles)
        self._tiles = np.concatenate([self._tiles, tile.astype(np.uint8)[None]])


class PixelsOfView(_Tiled):
    def batched(self, batch: Any, index: Any) -> Any:
        view = self._view(index)
        agents = np.full(view.shape[:3], _NO_AGENT)
        agents[:, view.shape[1] // 2, -1] = 3  # the agent faces up in the image
        return {**batch, "image": self._draw(view, agents, view[..., 0] > 0)}


class PixelsOfGrid(_Tiled):
    def batched(self, batch: Any, index: Any) -> Any:
        cells, view = self._encoded_grids(index), self._view(index)
        agents = np.full(cells.shape[:3], _NO_AGENT)
        _, x, y = place = self._agents(index)
        agents[place] = direction = self._field("direction", index)

        # The cells that an agent sees are lit.
        is_lit = np.zeros(cells.shape[:3], bool)
        if self.twin.real.core.highlight:
            rows, column, line = view[..., 0].nonzero()
            ahead, right = view.shape[2] - 1 - line, column - view.shape[1] // 2
            dx, dy = np.take(world.DX, direction[rows]), np.take(world.DY, direction[rows])
            x, y = x[rows] + ahead * dx - right * dy, y[rows] + ahead * dy + right * dx
            is_inside = (x >= 0) & (x < cells.shape[1]) & (y >= 0) & (y < cells.shape[2])
            is_lit[rows[is_inside], x[is_inside], y[is_inside]] = True
        return {**batch, "image": self._draw(cells, agents, is_lit)}
