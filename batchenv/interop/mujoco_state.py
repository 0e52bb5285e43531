"""The whole state of a MuJoCo simulation.

After a step, the positions and forces that MuJoCo derives lag behind its state, and envs read them
so. They cannot be computed again, so all of ``MjData``'s arrays are kept, with those of the model,
which an env may randomize. Each has them in one block of memory, as of MuJoCo 3.0 to 4.2.
"""

from __future__ import annotations

import ctypes
import functools
import operator
from typing import Any

import numpy as np

from batchenv.core.saved import Restore, StateError
from batchenv.system.extras import require

# What is large in a model, and only drawn or never changed.
_ASSETS = ("tex_", "mesh_", "skin_", "bvh_", "oct_")
_PADDING = 64  # the most that MuJoCo leaves between two arrays


class Simulation:
    """Saves and restores one ``MjData``, and its model."""

    def __init__(self, model: Any, data: Any) -> None:
        if model.nplugin:
            raise StateError("a MuJoCo model with a plugin cannot be saved")
        self._mujoco = require("mujoco", "saving a simulation")
        self._model = model
        self._data = data
        self.live = [model, data]
        # The first array of each is at the start of its block.
        self.memory = [_block(data.qpos, data.nbuffer), _block(model.qpos0, model.nbuffer)]
        self._kind = self._mujoco.__version__, data.nbuffer, model.nbuffer
        if self._kind not in _SPANS:
            _SPANS[self._kind] = _spans_without_assets(model)
        self._arrays = [self.memory[0], *(self.memory[1][span] for span in _SPANS[self._kind])]
        self._arrays.append(data.energy)
        self._options = _option_names(type(model.opt))  # type: ignore[arg-type]

    def save(self) -> tuple[Any, ...]:
        options = operator.attrgetter(*self._options)(self._model.opt)
        plain = [value.tolist() if type(value) is np.ndarray else value for value in options]
        return self._kind, self._data.time, plain, [array.tobytes() for array in self._arrays]

    def plan_restore(self, saved: tuple[Any, ...]) -> Restore:
        kind, time, options, contents = saved
        if kind[0] != self._kind[0]:
            raise StateError(f"the state is of MuJoCo {kind[0]}, and this is {self._kind[0]}")
        if kind != self._kind or list(map(len, contents)) != [a.nbytes for a in self._arrays]:
            raise StateError("the state is of another MuJoCo model")

        def restore() -> None:
            for array, content in zip(self._arrays, contents, strict=True):
                array[...] = np.frombuffer(content, array.dtype)
            self._data.time = time
            for name, value in zip(self._options, options, strict=True):
                setattr(self._model.opt, name, value)
            # The contacts are kept elsewhere. They follow from the lagging positions.
            self._mujoco.mj_collision(self._model, self._data)

        return restore


_SPANS: dict[tuple[Any, ...], list[slice]] = {}


def _block(first: np.ndarray, size: int) -> np.ndarray:
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(first.ctypes.data))


@functools.cache
def _option_names(kind: type) -> list[str]:
    return [name for name, member in vars(kind).items() if getattr(member, "fset", None)]


def _spans_without_assets(model: Any) -> list[slice]:
    start = model.qpos0.ctypes.data
    names = [name for name in dir(model) if not name.startswith(("_", *_ASSETS))]
    arrays = [value for name in names if isinstance(value := getattr(model, name), np.ndarray)]
    spans: list[slice] = []
    for offset, size in sorted((a.ctypes.data - start, a.nbytes) for a in arrays if a.size):
        if not 0 <= offset < model.nbuffer:
            continue
        if spans and offset - spans[-1].stop < _PADDING:
            spans[-1] = slice(spans[-1].start, offset + size)
        else:
            spans.append(slice(offset, offset + size))
    return spans
