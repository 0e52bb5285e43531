"""Pickles the attributes of an env, so that reading them back calls no code but ours.

The usual values are written as calls of the builders in ``reader.py``: numbers, arrays, containers,
generators, closures, and plain objects. Anything else is pickled as usual, and can then be read
only from a state that is trusted.
"""

from __future__ import annotations

import collections
import copyreg
import enum
import functools
import io
import marshal
import pickle
import random
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from batchenv.checkpoints import kinds, memory, reader
from batchenv.checkpoints.contents import contents_of, recipe_of, seeds_of
from batchenv.checkpoints.functions import digest_of_code
from batchenv.checkpoints.inventory import Inventory, is_filled
from batchenv.checkpoints.kinds import ATOMS
from batchenv.system.plain_pickle import PROTOCOL

_BULKY_ITEMS = 1000  # a shared container of so many plain values is written once for all rows
# The classes and functions of these packages are written by their names, as pickle does.
_PICKLES_OWN = ("builtins", "cloudpickle", "collections", "copyreg", "numpy", "types")
_BUILDERS = frozenset(map(id, reader.BUILDERS.values()))


class Writer(cloudpickle.CloudPickler):  # type: ignore[misc]
    """Writes one value, and then the contents of the objects in it that are restored in place.

    Args:
        paths: By id, the path of each object that keeps its identity.
        live: By id, the name of each object that someone else saves, such as a simulator.
        blocks: By name, the memory of those simulators. A view of it is restored as a view.
        overlaps: By an array's id, the block of memory that it shares with other arrays.
        bulk: By id, the bytes of large shared objects. The rows of a batch share this dict.
    """

    def __init__(
        self,
        inventory: Inventory,
        paths: Mapping[int, str],
        live: Mapping[int, str],
        blocks: Sequence[np.ndarray],
        overlaps: Mapping[int, np.ndarray],
        bulk: dict[int, bytes],
    ) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, PROTOCOL)
        self._inventory = inventory
        self._paths = paths
        self._live = live
        self._blocks = blocks
        self._overlaps = overlaps
        self._bulk_by_id = bulk
        self._to_fill: collections.deque[Any] = collections.deque()
        self._met: set[int] = set()
        self.arrays: list[np.ndarray] = []  # those that were written by value
        self.bulk: list[bytes] = []
        self.met_paths: list[str] = []
        self.has_code = False

    def write(self, value: Any) -> bytes:
        self.dump(value)
        while self._to_fill:
            targets = list(self._to_fill)
            self._to_fill.clear()
            self.dump([(x, *self._contents(x)) for x in targets if not self._is_foreign_cell(x)])
        self.dump(None)
        return self._file.getvalue()

    def _contents(self, value: Any) -> tuple[Any, int | None]:
        """Return the contents; or for a bulky object, their place in ``bulk``."""
        if id(value) not in self._bulk_by_id:
            contents = contents_of(value)
            if type(contents) is not bytes and not _is_bulky(value):
                return contents, None
            is_bytes = type(contents) is bytes
            self._bulk_by_id[id(value)] = contents if is_bytes else pickle.dumps(contents, PROTOCOL)
        self.bulk.append(self._bulk_by_id[id(value)])
        return None, len(self.bulk) - 1

    def _is_foreign_cell(self, value: Any) -> bool:
        """Return whether it is a variable of the program's, which has since got a new object, such
        as a model. Writing a copy of that into the variable would cut the program off from it."""
        if type(value) is not types.CellType or id(value) not in self._inventory.shared_ids:
            return False
        if not is_filled(value):
            return True
        content = value.cell_contents
        is_known = id(content) in self._paths or id(content) in self._live
        return not (is_known or type(content) in ATOMS or kinds.is_value(content))

    def _refer(self, value: Any) -> tuple[str, Any]:
        """Return the arguments of ``reader.kept`` for an object that keeps its identity."""
        path = self._paths[id(value)]
        is_in_place = path in self._inventory.in_place
        if id(value) not in self._met:
            self._met.add(id(value))
            self.met_paths.append(path)
            if is_in_place:
                self._to_fill.append(value)
        self.has_code |= callable(value) or isinstance(value, types.ModuleType)
        return path, recipe_of(value) if is_in_place else None

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        key = id(value)
        if key in _BUILDERS:
            return NotImplemented
        if key in self._live:
            return reader.live, (self._live[key],)
        if kind is types.FunctionType:
            return self._reduce_function(value)
        if kinds.is_space(value):
            kinds.give_generator(value)
        if key in self._paths:
            return reader.kept, self._refer(value)
        if kind is np.ndarray:
            return self._reduce_array(value)
        if (reduce := _REDUCERS.get(kind)) is not None:
            return reduce(self, value)
        if isinstance(value, np.generic | np.dtype):
            return NotImplemented
        if kind is np.ufunc and getattr(np, name := str(value.__name__), None) is value:
            self.has_code = True
            return reader.named, ("numpy", name)
        if isinstance(value, type):
            return self._reduce_class(value)
        if isinstance(value, enum.Enum):
            return reader.member, (kind.__module__, kind.__qualname__, value.value)
        if kinds.is_handle(value) or "_ezpickle_args" in getattr(value, "__dict__", ()):
            raise pickle.PicklingError(
                f"a {kinds.package_of(kind)} {kind.__name__} cannot be copied"
            )
        if kinds.is_inert(kind):
            builder, arguments, *contents = value.__reduce_ex__(PROTOCOL)
            if builder is copyreg.__newobj__:  # type: ignore[attr-defined]
                return (
                    reader.instance,
                    (kind.__module__, kind.__qualname__, *arguments[1:]),
                    *contents,
                )
        return super().reducer_override(value)

    def _reduce_array(self, value: np.ndarray) -> Any:
        if value.dtype.hasobject or not value.nbytes:
            return NotImplemented
        flags = value.flags
        dtype = value.dtype.str if value.dtype.kind in "biufc" else value.dtype
        block = self._overlaps.get(id(value))
        if value.base is not None:
            block = next((x for x in self._blocks if _lies_within(value, x)), block)
        if block is None:
            self.arrays.append(value)
            if flags.c_contiguous:
                return reader.array, (value.tobytes(), dtype, value.shape, flags.writeable)
            block = memory.span_of(value).copy()
            start = memory.bounds_of(value)[0]
        else:
            start = memory.bounds_of(block)[0]
        offset = memory.address_of(value) - start
        return reader.view, (block, value.shape, dtype, offset, value.strides, flags.writeable)

    def _reduce_class(self, kind: type) -> Any:
        if kinds.package_of(kind) in _PICKLES_OWN and not issubclass(kind, np.generic):
            is_named = kinds.find_by_name(kind.__module__, kind.__qualname__) is kind
            return NotImplemented if is_named else super().reducer_override(kind)
        self.has_code = True
        return reader.named, (kind.__module__, kind.__qualname__)

    def _reduce_function(self, function: types.FunctionType) -> Any:
        self.has_code = True
        path = self._paths.get(id(function))
        if path in self._inventory.unsaved:
            return reader.named, (function.__module__, function.__qualname__, path)
        if path is None and kinds.is_importable(function):
            if kinds.package_of(function) in _PICKLES_OWN:
                return NotImplemented
            return reader.named, (function.__module__, function.__qualname__)
        self._to_fill.append(function)
        code = function.__code__
        name = function.__module__, function.__qualname__
        source = sys.version_info[:2], marshal.dumps(code)
        return reader.function, (*name, path, digest_of_code(code), source, function.__closure__)

    def _reduce_cell(self, cell: types.CellType) -> Any:
        self._to_fill.append(cell)
        return reader.kept, (None, recipe_of(cell))

    def _reduce_method(self, method: Any) -> Any:
        owner, name = method.__self__, method.__name__
        if owner is None or isinstance(owner, types.ModuleType):
            if kinds.package_of(method) != "math":
                return NotImplemented
            self.has_code = True
            return reader.named, ("math", name)
        self.has_code = True
        if getattr(owner, name, None) == method:
            return reader.method, (owner, name)
        return reader.method, (owner, method.__func__)

    def _reduce_partial(self, value: functools.partial[Any]) -> Any:
        self.has_code = True
        return reader.partial, (value.func, value.args, value.keywords)

    def _reduce_generator(self, rng: np.random.Generator) -> Any:
        return reader.generator_of, (rng.bit_generator,)

    def _reduce_bits(self, bits: Any) -> Any:
        return reader.bits, (bits.state, seeds_of(bits))

    def _reduce_random_state(self, rng: np.random.RandomState) -> Any:
        return reader.random_state, (rng.get_state(legacy=False),)

    def _reduce_python_random(self, rng: random.Random) -> Any:
        return reader.python_random, (rng.getstate(),)


class ContainerWriter(Writer):
    """Also lets lists, dicts and sets keep their identity.

    ``reducer_override`` is not called for those. This hook is, but it is called for every number
    too, and so is slower.
    """

    def persistent_id(self, value: Any) -> Any:
        if id(value) in self._paths and type(value) in (list, dict, set, bytearray, tuple):
            return self._refer(value)
        return None


_REDUCERS: dict[type, Any] = {
    types.CellType: Writer._reduce_cell,
    types.MethodType: Writer._reduce_method,
    types.BuiltinMethodType: Writer._reduce_method,
    functools.partial: Writer._reduce_partial,
    np.random.Generator: Writer._reduce_generator,
    np.random.RandomState: Writer._reduce_random_state,
    random.Random: Writer._reduce_python_random,
    **dict.fromkeys(
        (
            np.random.PCG64,
            np.random.PCG64DXSM,
            np.random.MT19937,
            np.random.Philox,
            np.random.SFC64,
        ),
        Writer._reduce_bits,
    ),
}


def _is_bulky(value: Any) -> bool:
    if type(value) not in (list, dict, set) or len(value) < _BULKY_ITEMS:
        return False
    items = [*value, *value.values()] if type(value) is dict else value
    return set(map(type, items)) <= ATOMS


def _lies_within(array: np.ndarray, block: np.ndarray) -> bool:
    if not np.may_share_memory(array, block):
        return False
    (start, stop), (low, high) = memory.bounds_of(array), memory.bounds_of(block)
    return low <= start and stop <= high
