"""Memory that processes share, through files that have no name and so cannot be left behind."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import tempfile
import weakref
from dataclasses import dataclass

import numpy as np

from batchenv.core.buffers import Allocator, Buffers, allocate_leaves
from batchenv.core.layout import Layout
from batchenv.errors import BatchEnvError
from batchenv.pool.flags import AS_FLOAT32, AS_FLOAT64

_ALIGNMENT = 128  # no two arrays on one cache line


def open_file() -> int:
    """The descriptor of a new, empty, nameless file."""
    if hasattr(os, "memfd_create"):  # not subject to the size of /dev/shm
        try:
            return os.memfd_create("batchenv")
        except OSError:
            pass  # a sandbox may forbid it
    with tempfile.TemporaryFile(prefix="batchenv") as file:
        return os.dup(file.fileno())


def reserve(fd: int, size: int) -> None:
    """Back the file with real space now. A page found missing in mid-run would be a bus error."""
    try:
        if size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
            raise OSError("that is more than this machine has")
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(fd, 0, size)
        else:
            for offset in range(0, size, 1 << 20):
                write_at(fd, bytes(min(1 << 20, size - offset)), offset)
    except OSError as error:
        raise BatchEnvError(
            f"cannot reserve {size / 1e6:,.0f} MB of shared memory: {error}. "
            "Use fewer rows or smaller observations"
        ) from error


def write_at(fd: int, data: bytes, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(fd, rest, offset)
        rest = rest[written:]
        offset = offset + written


def read_at(fd: int, size: int, offset: int) -> bytes:
    data = os.pread(fd, size, offset)
    while len(data) < size and (more := os.pread(fd, size - len(data), offset + len(data))):
        data += more
    return data


def map_file(fd: int, size: int) -> np.ndarray:
    """The file's first bytes as an array. They stay mapped for as long as any view of it lives."""
    # Not mmap.mmap, which keeps a duplicate of the descriptor open behind every such view.
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_ssize_t, ctypes.c_size_t]
    address = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, 0)
    if address == -1:
        raise BatchEnvError(f"cannot map shared memory: {os.strerror(ctypes.get_errno())}")
    region = _Region(address, size)
    weakref.finalize(region, libc.munmap, address, size).atexit = False
    return np.asarray(region)


class _Region:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
            "version": 3,
        }


@dataclass(frozen=True)
class Shared:
    """The arrays that the caller and the workers both see."""

    buffers: Buffers
    actions: list[np.ndarray]
    held: np.ndarray
    # The same arrays as `actions`, but with float64 ones for the real leaves.
    wide_actions: list[np.ndarray]

    @classmethod
    def allocate(cls, ob: Layout, ac: Layout, num: int, allocator: Allocator) -> Shared:
        buffers = Buffers.allocate(ob, num, allocator)
        actions = allocate_leaves(ac, num, allocator)
        wide_actions = [
            allocator((num, *leaf.shape), np.dtype(np.float64)) if leaf.dtype.kind == "f" else array
            for leaf, array in zip(ac.leaves, actions, strict=True)
        ]
        return cls(buffers, actions, allocator((num,), np.dtype(bool)), wide_actions)

    def actions_for(self, word: int) -> list[np.ndarray]:
        """The arrays in which the actions of the step ``word`` travel."""
        return self.wide_actions if word & (AS_FLOAT32 | AS_FLOAT64) else self.actions

    @classmethod
    def in_file(cls, fd: int, ob: Layout, ac: Layout, num: int, *, create: bool) -> Shared:
        """Lay the arrays out in a file. Every process arrives at the same offsets."""
        offsets = [0]

        def measure(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
            size = math.prod(shape) * dtype.itemsize
            offsets.append(offsets[-1] + size + -size % _ALIGNMENT)
            return np.empty(0)

        cls.allocate(ob, ac, num, measure)
        if create:
            reserve(fd, offsets[-1])
        memory = map_file(fd, offsets[-1])
        starts = iter(offsets)
        return cls.allocate(
            ob, ac, num, lambda shape, dtype: np.ndarray(shape, dtype, memory, next(starts))
        )

    def __getitem__(self, rows: slice) -> Shared:
        return Shared(
            self.buffers[rows],
            [array[rows] for array in self.actions],
            self.held[rows],
            [array[rows] for array in self.wide_actions],
        )


def objects_in(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """The arrays that cannot be shared, and travel in messages instead."""
    return [array for array in arrays if array.dtype.hasobject]


def numbers_in(arrays: list[np.ndarray]) -> list[np.ndarray]:
    return [array for array in arrays if not array.dtype.hasobject]
