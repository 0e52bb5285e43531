"""A libenv library as an ``Env``."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchenv import types_np
from batchenv.core.env import Env
from batchenv.core.layout import ActionCheck, Reals
from batchenv.core.source import aligned_zeros
from batchenv.core.traits import Traits
from batchenv.envs.libenv import abi
from batchenv.errors import ClosedError, NoMethodError, row_count
from batchenv.types import DictType


class CEnv(Env):
    """``num`` rows of the env in ``lib_dir/lib{lib_name}.so``. Its spaces are dicts.

    The library reads and writes NumPy's memory directly, and runs without the GIL. The ABI does not
    tell how an episode ended, so ``ending()`` has no observation and nothing truncated.

    Args:
        c_func_defs: C declarations of more functions, for ``call_c_func``.
        options: Passed to ``libenv_make``.
        reuse_arrays: Return the arrays that the library writes, and not copies of them.
    """

    _is_opaque = True

    _stack_traits = Traits(reals=Reals.IN_BOUNDS)

    def __init__(
        self,
        num: int,
        lib_dir: str | os.PathLike[str],
        lib_name: str = "env",
        c_func_defs: Sequence[str] | None = None,
        options: Mapping[str, Any] | None = None,
        reuse_arrays: bool = False,
    ) -> None:
        num = row_count(num)
        self._reuse_arrays = reuse_arrays
        extra = (c_func_defs,) if isinstance(c_func_defs, str) else tuple(c_func_defs or ())
        self._ffi = ffi = abi.declare(extra)
        self._lib_path = abi.library_path(lib_dir, lib_name)
        self._c_lib = library = abi.open_library(ffi, self._lib_path)
        packed, self._alive = abi.pack_options(ffi, options or {})
        self._c_env = handle = library.libenv_make(num, packed)
        if handle == ffi.NULL:
            raise abi.LibraryError(f"{self._lib_path} refused num={num} and options={options}")
        # The finalizer holds the memory, so that it outlives the library's use of it.
        self._destroy = weakref.finalize(self, _destroy, library, handle, self._alive, os.getpid())
        try:
            ob_space, ac_space, info_space = (
                abi.read_space(ffi, library, handle, which)
                for which in (abi.OBSERVATION, abi.ACTION, abi.INFO)
            )
            super().__init__(ob_space, ac_space, num)
            self._rew, self._first = aligned_zeros((num,), np.float32), aligned_zeros((num,), bool)
            buffers = ffi.new("struct libenv_buffers *")
            buffers.rew = ffi.cast("float *", self._rew.ctypes.data)
            buffers.first = ffi.cast("uint8_t *", self._first.ctypes.data)
            self._ob, buffers.ob = self._allocate(ob_space)
            self._ac, buffers.ac = self._allocate(ac_space)
            self._info, buffers.info = self._allocate(info_space)
            self._alive += [buffers, self._rew, self._first]
            self._check_action = ActionCheck(ac_space, num, Reals.IN_BOUNDS)
            library.libenv_set_buffers(handle, buffers)
        except BaseException:
            self._destroy()
            raise

    def _allocate(self, space: DictType) -> tuple[dict[str, np.ndarray], Any]:
        tensors: dict[str, Any] = dict(space.items())
        arrays = {
            name: aligned_zeros((self.num, *tensor.shape), types_np.dtype(tensor))
            for name, tensor in tensors.items()
        }
        rows = np.arange(self.num)
        addresses = np.array(
            [a.ctypes.data + rows * a.strides[0] for a in arrays.values()], np.uintp
        )
        self._alive += [addresses, *arrays.values()]
        return arrays, self._ffi.cast("void **", addresses.ctypes.data)

    def _handle(self) -> Any:
        # Checked at each call into C, where use after close would be a crash and not an error.
        if self._c_env is None:
            raise ClosedError(f"this {type(self).__name__} is closed; make a new env")
        return self._c_env

    def observe(self) -> tuple[np.ndarray, Any, np.ndarray]:
        self._c_lib.libenv_observe(self._handle())
        if self._reuse_arrays:
            return self._rew, dict(self._ob), self._first
        return self._rew.copy(), {k: v.copy() for k, v in self._ob.items()}, self._first.copy()

    def act(self, ac: Any) -> None:
        values = self._check_action(ac)
        for target, value in zip(self._ac.values(), values, strict=True):
            target[...] = value
        self._c_lib.libenv_act(self._handle())

    def get_info(self) -> list[dict[str, Any]]:
        self._c_lib.libenv_observe(self._handle())
        columns = {k: v if self._reuse_arrays else v.copy() for k, v in self._info.items()}
        return [{name: column[row] for name, column in columns.items()} for row in range(self.num)]

    def call_c_func(self, name: str, *args: Any) -> Any:
        """Call a function of ``c_func_defs``, with the env's handle as its first argument."""
        handle = self._handle()
        if not hasattr(self._c_lib, name):
            raise NoMethodError(
                f"{name} must be declared in c_func_defs and exported by {self._lib_path}"
            )
        return getattr(self._c_lib, name)(handle, *args)

    def _release(self) -> None:
        self._c_env = None
        self._destroy()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._lib_path}>"


def _destroy(library: Any, handle: Any, alive: list[Any], pid: int) -> None:
    if os.getpid() == pid:  # a forked child would wait for ever on the library's threads
        library.libenv_close(handle)
