"""A libenv library as an ``Env``."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchenv import types_np
from batchenv.core.backend import Backend
from batchenv.core.batch import Batch
from batchenv.core.buffers import aligned_zeros
from batchenv.core.layout import Reals
from batchenv.core.saved import Restore
from batchenv.core.step_options import StepOptions
from batchenv.core.traits import Traits
from batchenv.envs.libenv import abi
from batchenv.errors import ClosedError, NoMethodError, row_count
from batchenv.types import DictType


class CEnv(Batch, changes=()):
    """``num`` rows of the env in ``lib_dir/lib{lib_name}.so``. Its spaces are dicts.

    The library reads and writes NumPy's memory directly, and runs without the GIL. The ABI does not
    tell how an episode ended, so ``ending()`` has no observation and nothing truncated.

    Args:
        c_func_defs: C declarations of more functions, for ``call_c_func``.
        options: Passed to ``libenv_make``.
        reuse_arrays: Return the arrays that the library writes, and not copies of them.
    """

    _is_opaque = True
    _has_own_methods = True
    _may_have_state_methods = True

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
        extra = (c_func_defs,) if isinstance(c_func_defs, str) else tuple(c_func_defs or ())
        self._ffi = ffi = abi.declare(extra)
        self._lib_path = abi.library_path(lib_dir, lib_name)
        self._c_lib = library = abi.open_library(ffi, self._lib_path)
        packed, alive = abi.pack_options(ffi, options or {})
        self._c_env = handle = library.libenv_make(num, packed)
        if handle == ffi.NULL:
            raise abi.LibraryError(f"{self._lib_path} refused num={num} and options={options}")
        # The finalizer holds the memory, so that it outlives the library's use of it.
        self._destroy = weakref.finalize(self, _destroy, library, handle, alive, os.getpid())
        try:
            rows = _LibraryRows(ffi, library, handle, num, alive, reuse_arrays)
            super().__init__(rows, copy=not reuse_arrays)
            self._ac = rows.actions
        except BaseException:
            self._destroy()
            raise

    def _handle(self) -> Any:
        # Checked at each call into C, where use after close would be a crash and not an error.
        if self._c_env is None:
            raise ClosedError(f"this {type(self).__name__} is closed; make a new env")
        return self._c_env

    def call_c_func(self, name: str, *args: Any) -> Any:
        """Call a function of ``c_func_defs``, with the env's handle as its first argument."""
        handle = self._handle()
        if not hasattr(self._c_lib, name):
            raise NoMethodError(
                f"{name} must be declared in c_func_defs and exported by {self._lib_path}"
            )
        return getattr(self._c_lib, name)(handle, *args)

    def _release(self) -> None:
        super()._release()
        self._c_env = None
        self._destroy()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._lib_path}>"


class _LibraryRows(Backend):
    """The library steps on threads of its own, and writes straight into the buffers.

    Every array whose address it gets is added to ``alive``.
    """

    traits = Traits(reals=Reals.IN_BOUNDS)  # a C function may move the rows, uncounted
    is_movable = False
    may_hang = True

    def __init__(
        self, ffi: Any, library: Any, handle: Any, num: int, alive: list[Any], reuse_arrays: bool
    ) -> None:
        ob_space, ac_space, info_space = (
            abi.read_space(ffi, library, handle, which)
            for which in (abi.OBSERVATION, abi.ACTION, abi.INFO)
        )
        super().__init__(ob_space, ac_space, num)
        self._library = library
        self._handle = handle
        self._reuse_arrays = reuse_arrays
        self.actions = self._allocate(ac_space)
        self._infos = self._allocate(info_space)

        def addresses_of(arrays: Any) -> Any:
            rows = np.arange(num)
            table = np.array([a.ctypes.data + rows * a.strides[0] for a in arrays], np.uintp)
            alive.extend([table, *arrays])
            return ffi.cast("void **", table.ctypes.data)

        shared = ffi.new("struct libenv_buffers *")
        shared.rew = ffi.cast("float *", self.buffers.rew.ctypes.data)
        shared.first = ffi.cast("uint8_t *", self.buffers.first.ctypes.data)
        shared.ob = addresses_of(self.buffers.ob)
        shared.ac = addresses_of(self.actions.values())
        shared.info = addresses_of(self._infos.values())
        alive += [shared, self.buffers]
        library.libenv_set_buffers(handle, shared)

    def _allocate(self, space: DictType) -> dict[str, np.ndarray]:
        tensors: dict[str, Any] = dict(space.items())
        return {
            name: aligned_zeros((self.num, *tensor.shape), types_np.dtype(tensor))
            for name, tensor in tensors.items()
        }

    def step(self, actions: list[np.ndarray], options: StepOptions) -> None:
        for target, value in zip(self.actions.values(), actions, strict=True):
            target[...] = value
        self._library.libenv_act(self._handle)

    def wait(self) -> None:
        self._library.libenv_observe(self._handle)

    def knows_last_obs(self) -> bool:
        return False

    def infos(self) -> list[dict[str, Any]]:
        self.wait()
        columns = {k: v if self._reuse_arrays else v.copy() for k, v in self._infos.items()}
        return [{name: column[row] for name, column in columns.items()} for row in range(self.num)]

    def has_no_infos(self) -> bool:
        return not self._infos

    def save(self) -> dict[str, Any]:
        return {}  # a subclass's `get_state` has all of it

    def plan_load(self, rows: dict[str, Any], trusted: bool) -> Restore:
        return lambda: None


def _destroy(library: Any, handle: Any, alive: list[Any], pid: int) -> None:
    if os.getpid() == pid:  # a forked child would wait for ever on the library's threads
        library.libenv_close(handle)
