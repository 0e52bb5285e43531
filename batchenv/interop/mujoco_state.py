"""The whole state of a MuJoCo simulation. This is the one module that reads MuJoCo's C structs.

After a step, the positions and forces that MuJoCo derives lag behind its state, and envs read them
so. They cannot be computed again, so all of ``MjData`` is kept, and so is the model, which an env
may randomize. Each is a struct of numbers and addresses, with its arrays in one block of memory.
The data has a second block, the *arena*, with its contacts and their forces.

Where the parts of the structs are is found once, by experiment on a spare model. This is tested on
MuJoCo 4.2. Where the search fails, saving is refused.
"""

from __future__ import annotations

import ctypes
import functools
import zlib
from typing import Any, NamedTuple

import numpy as np

from batchenv.core.saved import Restore, StateError
from batchenv.system.extras import require

# These parts of a model may be large, and no env is expected to change them. They are saved only
# if they are small, and are otherwise compared.
_ASSETS = ("tex_", "mesh_", "skin_", "bvh_", "oct_")
_MAX_SAVED_ASSET_BYTES = 1 << 14
_PADDING = 64  # the most that MuJoCo leaves between two arrays
_WORD = 8
_MAX_WORDS = 1024  # of a struct, from where a search begins
# A ball that touches the floor, so that every array of the arena is in use.
_PROBE = """<mujoco><worldbody><geom type="plane" size="1 1 1"/>
<body pos="0 0 .05"><freejoint/><geom size=".1"/></body></worldbody></mujoco>"""


class _Layout(NamedTuple):
    """Ranges of bytes in the structs, and what follows from the version of MuJoCo alone."""

    model_numbers: slice  # its sizes, flags, options and statistics
    data_numbers: slice  # its counts, flags, warnings, time and energy
    arena_address: slice
    arena_arrays: slice  # the address of each array in the arena, or 0
    size_names: list[str]  # of the model's sizes that decide the shapes of arrays


class Model:
    """Saves and restores one ``MjModel``."""

    def __init__(self, model: Any) -> None:
        if model.nplugin:
            raise StateError("a MuJoCo model with a plugin cannot be saved")
        layout = _layout()
        self.version = require("mujoco", "saving a simulation").__version__
        self.block = _bytes_at(model.qpos0.ctypes.data, model.nbuffer)  # it begins with this array
        sizes = zlib.crc32(repr([getattr(model, name) for name in layout.size_names]).encode())
        if sizes not in _SPANS:
            _SPANS[sizes] = _find_spans(model)
        saved, compared = ([self.block[span] for span in spans] for spans in _SPANS[sizes])
        self._kind = sizes, [zlib.crc32(array.data) for array in compared]
        numbers = _bytes_at(model._address, layout.model_numbers.stop)
        self._arrays = [numbers, *saved]
        self._model = model

    def save(self) -> dict[str, Any]:
        arrays = [array.tobytes() for array in self._arrays]
        return {"version": self.version, "kind": self._kind, "arrays": arrays}

    def plan_restore(self, saved: dict[str, Any]) -> Restore:
        expect_version(saved["version"], self.version)
        if saved["kind"] != self._kind:
            raise StateError("the state was saved from another MuJoCo model")
        return _plan_copy(self._arrays, saved["arrays"])


class Simulation:
    """Saves and restores one ``MjData``, and its model."""

    def __init__(self, model: Any, data: Any) -> None:
        layout = _layout()
        self._model = Model(model)
        self._data = data
        self.live = [model, data]
        self.memory = [_bytes_at(data.qpos.ctypes.data, data.nbuffer), self._model.block]
        struct = _bytes_at(data._address, layout.arena_arrays.stop)
        self._arrays = [self.memory[0], struct[layout.data_numbers]]
        self._arena_address = int(struct[layout.arena_address].view(np.int64)[0])
        self._arena = _bytes_at(self._arena_address, data.narena)
        self._addresses = struct[layout.arena_arrays].view(np.int64)

    def save(self) -> dict[str, Any]:
        # An address is stored as its offset in the arena, and a null one as a negative number.
        offsets = np.maximum(self._addresses - self._arena_address, -1)
        return {
            "model": self._model.save(),
            "arrays": [array.tobytes() for array in self._arrays],
            "arena": self._arena[: self._data.parena].tobytes(),
            "offsets": offsets.tobytes(),
        }

    def identity(self) -> Any:
        """Return what tells this simulation's task from another's."""
        return self._model.save()

    def plan_restore(self, saved: Any) -> Restore:
        if isinstance(saved, tuple):
            return self._plan_version_1(*saved)
        restore_model = self._model.plan_restore(saved["model"])
        used = len(saved["arena"])
        restore_data = _plan_copy(
            [*self._arrays, self._arena[:used]], [*saved["arrays"], saved["arena"]]
        )
        offsets = np.frombuffer(saved["offsets"], np.int64)
        if offsets.shape != self._addresses.shape or offsets.max() > len(self._arena):
            raise StateError("the state of the simulation is damaged")

        def restore() -> None:
            restore_model()
            restore_data()
            self._addresses[:] = (offsets + self._arena_address) * (offsets >= 0)
            self._data.parena = used

        return restore

    def _plan_version_1(self, kind: Any, time: float, options: list[Any], contents: Any) -> Restore:
        """That version has the two blocks without the assets, the options, and no arena."""
        model, data = self.live
        expect_version(kind[0], self._model.version)
        if kind[1:] != (data.nbuffer, model.nbuffer):
            raise StateError("the state was saved from another MuJoCo model")
        spans = _merged([span for name, span in _arrays_of(model) if not name.startswith(_ASSETS)])
        arrays = [self.memory[0], *(self._model.block[span] for span in spans), data.energy]
        restore_arrays = _plan_copy([array.view(np.uint8) for array in arrays], contents)
        names = [name for name, x in vars(type(model.opt)).items() if getattr(x, "fset", None)]

        def restore() -> None:
            restore_arrays()
            data.time = time
            for name, value in zip(names, options, strict=True):
                setattr(model.opt, name, value)
            # The contacts follow from the lagging positions.
            require("mujoco", "restoring a simulation").mj_collision(model, data)

        return restore


def expect_version(saved: str, own: str) -> None:
    if saved != own:
        raise StateError(
            f"the state was saved with MuJoCo {saved}, but this is {own}, whose physics may "
            f"differ; run `pip install mujoco=={saved}`"
        )


def _plan_copy(arrays: list[np.ndarray], contents: list[bytes]) -> Restore:
    if list(map(len, contents)) != list(map(len, arrays)):
        raise StateError("the state was saved from another MuJoCo model")

    def restore() -> None:
        for array, content in zip(arrays, contents, strict=True):
            array.data[:] = content

    return restore


def _bytes_at(address: int, size: int) -> np.ndarray:
    memory: Any = (ctypes.c_uint8 * size).from_address(address)
    return np.frombuffer(memory, np.uint8)


# By a digest of a model's sizes: the spans of its block that are saved, and those that are
# compared.
_SPANS: dict[int, tuple[list[slice], list[slice]]] = {}


def _find_spans(model: Any) -> tuple[list[slice], list[slice]]:
    saved: list[slice] = []
    compared: list[slice] = []
    for name, span in _arrays_of(model):
        is_large = name.startswith(_ASSETS) and span.stop - span.start > _MAX_SAVED_ASSET_BYTES
        (compared if is_large else saved).append(span)
    return _merged(saved), compared


def _arrays_of(model: Any) -> list[tuple[str, slice]]:
    """Return the name of each array of the model's block, with its place there."""
    start, found = model.qpos0.ctypes.data, []
    for name in dir(model):
        value = None if name.startswith("_") else getattr(model, name)
        if isinstance(value, np.ndarray) and value.size:
            offset = value.ctypes.data - start
            if 0 <= offset < model.nbuffer:
                found.append((name, slice(offset, offset + value.nbytes)))
    return found


def _merged(spans: list[slice]) -> list[slice]:
    merged: list[slice] = []
    for span in sorted(spans, key=lambda span: (span.start, span.stop)):
        if merged and span.start - merged[-1].stop < _PADDING:
            merged[-1] = slice(merged[-1].start, span.stop)
        else:
            merged.append(span)
    return merged


def _find_word(start: int, value: int) -> int:
    """Return the address of the first word from ``start`` on that has ``value``."""
    addresses = range(start, start + _MAX_WORDS * _WORD, _WORD)
    return next(at for at in addresses if ctypes.c_int64.from_address(at).value == value)


@functools.cache
def _layout() -> _Layout:
    mujoco = require("mujoco", "saving a simulation")
    model = mujoco.MjModel.from_xml_string(_PROBE)
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    try:
        return _search(model, data)
    except (AttributeError, StopIteration) as error:
        raise StateError(
            f"a simulation of MuJoCo {mujoco.__version__} cannot be saved exactly, since its "
            "structs are not laid out as expected. Use MuJoCo 4.2"
        ) from error


def _search(model: Any, data: Any) -> _Layout:
    # In both structs, the numbers end where the address of the block stands.
    model_end = _find_word(model._address, model.qpos0.ctypes.data)
    # Before this field, the data has its own sizes and stack, and the solver's many statistics.
    numbers = data.solver_niter.ctypes.data
    numbers_end = _find_word(numbers - numbers % _WORD, data.qpos.ctypes.data)
    arena_address = numbers_end + _WORD
    arena = ctypes.c_int64.from_address(arena_address).value
    first = last = _find_word(arena_address + _WORD, arena)  # the contacts, with which it begins
    for at in range(first, first + _MAX_WORDS * _WORD, _WORD):
        word = ctypes.c_int64.from_address(at).value
        if word and not arena <= word <= arena + data.narena:
            break
        last = at if word else last
    if not first < last or not data.parena:
        raise StopIteration

    def within_data(start: int, stop: int) -> slice:
        return slice(start - data._address, stop - data._address)

    sizes = [name for name in dir(model) if name[0] == "n" and type(getattr(model, name)) is int]
    return _Layout(
        slice(0, model_end - model._address),
        within_data(numbers, numbers_end),
        within_data(arena_address, arena_address + _WORD),
        within_data(first, last + _WORD),
        [name for name in sizes if name != "ngravcomp"],  # which `mj_setConst` counts anew
    )
