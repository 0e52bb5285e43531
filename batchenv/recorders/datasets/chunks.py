"""A column's values as chunks, each of which is one Zstandard frame with a checksum."""

from __future__ import annotations

import math
import pickle
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchenv.recorders.tape import size_of
from batchenv.system import plain_pickle
from batchenv.system.extras import require

LARGEST_BYTES = 1 << 30  # of one chunk, unpacked
LARGE_BYTES = 2048  # from this size a value is likely to be a picture, and much like the last
_USUAL_BYTES = 1 << 14
_OBJECTS = "pickle"
_LEVEL = 1
_local = threading.local()  # a codec must not be shared between threads


def zstandard() -> Any:
    return require("zstandard", "a dataset")


def compress(data: Any) -> bytes:
    if not hasattr(_local, "compressor"):
        _local.compressor = zstandard().ZstdCompressor(_LEVEL, write_checksum=True)
    return _local.compressor.compress(data)  # type: ignore[no-any-return]


def decompress(frame: bytes, size: int | None = None) -> bytes:
    """Raises ``ValueError`` unless the frame is sound, and of ``size`` if that is given."""
    library = zstandard()
    if not hasattr(_local, "decompressor"):
        _local.decompressor = library.ZstdDecompressor()
    try:
        header = library.get_frame_parameters(frame)
        if header.content_size > LARGEST_BYTES or size not in (None, header.content_size):
            raise ValueError(f"it claims to hold {header.content_size:,} bytes")
        if not header.has_checksum:
            raise ValueError("it has no checksum")
        return _local.decompressor.decompress(frame)  # type: ignore[no-any-return]
    except library.ZstdError as error:
        raise ValueError(str(error)) from None


def pack_object(value: Any) -> bytes:
    return compress(pickle.dumps(value, plain_pickle.PROTOCOL))


@dataclass(frozen=True)
class Coding:
    """With ``xor``, each value of a chunk but the first is stored as its difference, by XOR, from
    the one before. A chunk of objects is a pickled list."""

    dtype: str
    shape: tuple[int, ...]
    chunk: int  # how many values a chunk has; the last may have fewer
    xor: bool

    @classmethod
    def for_values(cls, dtype: np.dtype, shape: tuple[int, ...]) -> Coding:
        if dtype.kind not in "biufc":
            return cls(_OBJECTS, (), 64, False)
        size = max(math.prod(shape) * dtype.itemsize, 1)
        if size >= LARGE_BYTES:
            return cls(dtype.str, shape, max(min(16, LARGEST_BYTES // 16 // size), 1), True)
        return cls(dtype.str, shape, min(max(_USUAL_BYTES // size, 16), 1024), False)

    @classmethod
    def for_infos(cls, infos: Sequence[Any]) -> Coding:
        """Infos may hold pictures, of which a chunk must not have more than can be read back."""
        largest = max(map(size_of, infos[:: len(infos) // 64 + 1]))
        return cls(_OBJECTS, (), min(max(LARGEST_BYTES // 16 // (largest + 1), 1), 64), False)

    @classmethod
    def read(cls, entry: dict[str, Any]) -> Coding:
        coding = cls(entry["dtype"], tuple(entry["shape"]), entry["chunk"], entry["xor"])
        is_whole = all(type(x) is int and x >= 0 for x in (*coding.shape, coding.chunk - 1))
        if not is_whole or coding.chunk * max(coding.value_bytes, 1) > LARGEST_BYTES:
            raise ValueError(f"it claims chunks of {coding.chunk} values of shape {coding.shape}")
        if not coding.is_objects and np.dtype(coding.dtype).kind not in "biufc":
            raise ValueError(f"it claims values of {coding.dtype}")
        return coding

    @property
    def is_objects(self) -> bool:
        return self.dtype == _OBJECTS

    @property
    def numpy_dtype(self) -> np.dtype:
        return np.dtype(object if self.is_objects else self.dtype)

    @property
    def value_bytes(self) -> int:
        return math.prod(self.shape) * self.numpy_dtype.itemsize

    def encode(self, values: Any) -> list[bytes]:
        """``values`` is an array; or for objects and large values, any sequence of them."""
        runs = [values[start : start + self.chunk] for start in range(0, len(values), self.chunk)]
        if self.is_objects:
            return [pack_object(list(run)) for run in runs]
        if not self.xor:
            return [compress(np.ascontiguousarray(run, self.dtype).tobytes()) for run in runs]
        scratch = np.empty((self.chunk, self.value_bytes), np.uint8)
        return [compress(self._differences(run, scratch)) for run in runs]

    def _differences(self, run: Sequence[np.ndarray], scratch: np.ndarray) -> np.ndarray:
        each = [np.ascontiguousarray(x, self.dtype).reshape(-1).view(np.uint8) for x in run]
        scratch[0] = each[0]
        for index in range(1, len(each)):
            np.bitwise_xor(each[index], each[index - 1], out=scratch[index])
        return scratch[: len(each)]

    def decode(self, frame: bytes, count: int, trusted: bool) -> np.ndarray:
        """The ``count`` values of a chunk."""
        if self.is_objects:
            items = plain_pickle.loads(decompress(frame), trusted)
            return np.fromiter(items, object, count)
        data = np.frombuffer(decompress(frame, count * self.value_bytes), np.uint8)
        data = data.reshape(count, self.value_bytes)
        if self.xor:
            differences, data = data, np.empty_like(data)
            data[0] = differences[0]
            for index in range(1, count):
                np.bitwise_xor(data[index - 1], differences[index], out=data[index])
        return np.ndarray((count, *self.shape), self.dtype, data)
