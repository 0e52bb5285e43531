"""Runs many simulations of one model, on MuJoCo's own threads.

This calls the C interface under ``mujoco.batch``, in MuJoCo 3.17 to 4.2. The Python interface lacks
``mjb_apply``, which is needed to get the contact forces that Gymnasium computes after a step.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import weakref
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.errors import ClosedError, EnvError, UsageError, whole_number
from batchenv.pool.cores import usable_cores
from batchenv.system import machine_code
from batchenv.system.extras import require
from batchenv.twins.real_envs import RealEnvs

_POINTER, _INT, _TEXT = ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "makeBatch": (_POINTER, _POINTER, _INT, _POINTER, _TEXT, _INT),
    "deleteBatch": (None, _POINTER),
    "nstate": (_INT, _POINTER),
    "state": (_POINTER, _POINTER),
    "stateComponent": (_POINTER, _POINTER, _INT, _POINTER),
    "expand": (_POINTER, _POINTER, _TEXT, _POINTER, _POINTER),
    "apply": (_INT, _POINTER, _POINTER, _INT, _POINTER, _POINTER, _INT),
    "setConst": (_INT, _POINTER, _POINTER, _INT),
    "status": (_POINTER, _POINTER),
    "error": (_TEXT, _POINTER, _INT),
}
# The work that a thread does on one simulation. The plan is an array of 64-bit words: a count, a
# function to call that many times, a function to call once (or 0), and then the fields to copy out,
# ending with a 0. Each field is three words: the offset of its pointer in `mjData`, the array to
# copy it into, and its size in bytes.
_WORK = """
declare ptr @memcpy(ptr, ptr, i64)

define void @work(ptr %model, ptr %data, i32 %simulation, ptr %plan) {
entry:
  %count = load i64, ptr %plan
  %repeated_at = getelementptr i64, ptr %plan, i64 1
  %repeated = load ptr, ptr %repeated_at
  %last_at = getelementptr i64, ptr %plan, i64 2
  %last = load ptr, ptr %last_at
  %fields = getelementptr i64, ptr %plan, i64 3
  %row = sext i32 %simulation to i64
  br label %repeat
repeat:
  %done = phi i64 [0, %entry], [%next, %repeat]
  call void %repeated(ptr %model, ptr %data)
  %next = add i64 %done, 1
  %goes_on = icmp slt i64 %next, %count
  br i1 %goes_on, label %repeat, label %after
after:
  %has_last = icmp ne ptr %last, null
  br i1 %has_last, label %finish, label %choose
finish:
  call void %last(ptr %model, ptr %data)
  br label %choose
choose:
  %field = phi ptr [%fields, %after], [%fields, %finish], [%next_field, %copy]
  %offset = load i64, ptr %field
  %is_field = icmp ne i64 %offset, 0
  br i1 %is_field, label %copy, label %exit
copy:
  %source_at = getelementptr i8, ptr %data, i64 %offset
  %source = load ptr, ptr %source_at
  %array_at = getelementptr i64, ptr %field, i64 1
  %array = load ptr, ptr %array_at
  %size_at = getelementptr i64, ptr %field, i64 2
  %size = load i64, ptr %size_at
  %start = mul i64 %row, %size
  %target = getelementptr i8, ptr %array, i64 %start
  call ptr @memcpy(ptr %target, ptr %source, i64 %size)
  %next_field = getelementptr i64, ptr %field, i64 3
  br label %choose
exit:
  ret void
}
"""


class _Owner:
    """Every view of a batch's memory refers to this object. Freeing it frees the batch."""


class _Config(ctypes.Structure):
    _fields_ = (("threads", _INT), ("is_persistent", ctypes.c_bool))


@functools.cache
def library() -> Any:
    """Return MuJoCo's C library, or ``None`` if it has no batch functions."""
    mujoco = require("mujoco", "accelerating MuJoCo")
    folder = Path(mujoco.__file__).parent
    paths = [*folder.glob("libmujoco.*"), *folder.glob("mujoco.dll")]
    loaded = ctypes.CDLL(str(paths[0])) if paths else None
    if not all(hasattr(loaded, f"mjb_{name}") for name in _SIGNATURES):
        return None
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, f"mjb_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


@functools.cache
def _work() -> machine_code.Code:
    return machine_code.assemble(_WORK, "work")


def function_address(name: str) -> int:
    return ctypes.cast(getattr(library(), name), _POINTER).value or 0


def expect_batches(real: RealEnvs) -> None:
    """Raise ``NoTwinError`` if MuJoCo or Numba is too old to step a batch of simulations."""
    if library() is None:
        raise real.refusal("it needs MuJoCo 3.17 or newer: run `pip install -U mujoco`")
    if require("numba", "accelerating MuJoCo").version_info.short < (0, 62):
        raise real.refusal("it needs Numba 0.62 or newer: run `pip install -U numba`")


def thread_count(threads: int | None, num: int) -> int:
    if threads is None:
        limit = os.environ.get("NUMBA_NUM_THREADS", "")  # a pool sets this for its workers
        threads = max(int(limit), 1) if limit.isdigit() else usable_cores()
    return min(whole_number("threads", threads, 1, 4096), num)


class MujocoThreads:
    """One of MuJoCo's batches. Its threads stop when the last view of its memory is freed."""

    def __init__(self, model: Any, num: int, threads: int) -> None:
        self._library = lib = library()
        self.num = num
        message = ctypes.create_string_buffer(1000)
        config = ctypes.byref(_Config(threads, False))
        self._batch = lib.mjb_makeBatch(model._address, num, config, message, len(message))
        if not self._batch:
            raise EnvError(f"MuJoCo cannot make a batch: {message.value.decode()}")
        self._pid = os.getpid()
        self._has_threads = threads > 1
        self._owner = _Owner()
        weakref.finalize(self._owner, _delete, lib, self._batch, self._pid)

    def apply(self, work: int, plan: int, rows: np.ndarray | None) -> None:
        """Call the C function ``work(model, data, row, plan)`` for each of ``rows``, or for all."""
        self._expect_threads()
        ids = None if rows is None else rows.astype(np.int32)
        where = (None, 0) if ids is None else (ids.ctypes.data, len(ids))
        if self._library.mjb_apply(self._batch, *where, work, plan, 1):
            raise self._failure(rows)

    def _array(self, address: int, size: int, kind: Any = ctypes.c_double) -> np.ndarray:
        memory = (kind * (self.num * size)).from_address(address or 0)
        memory.owner = self._owner
        return np.ctypeslib.as_array(memory).reshape(self.num, size)

    def _expect_threads(self) -> None:
        if self._has_threads and os.getpid() != self._pid:
            raise ClosedError("a fork does not copy this env's threads; make it in the new process")

    def _failure(self, rows: np.ndarray | None) -> EnvError:
        statuses = self._array(self._library.mjb_status(self._batch), 1, _INT)[:, 0]
        failed = [row for row in (range(self.num) if rows is None else rows) if statuses[row]]
        message = self._library.mjb_error(self._batch, int(failed[0])).decode()
        return EnvError(f"MuJoCo raised: {message}", failed)


class Physics(MujocoThreads):
    """Simulations of the model of ``env``. Their state arrays are views of MuJoCo's memory."""

    def __init__(self, env: Any, num: int, threads: int, needs_forces: bool) -> None:
        super().__init__(env.model, num, threads)
        self._mujoco = mujoco = require("mujoco", "accelerating MuJoCo")
        self.env, self.model, self.data = env, env.model, mujoco.MjData(env.model)
        lib = self._library
        self.state = self._array(lib.mjb_state(self._batch), lib.mjb_nstate(self._batch))
        self.blank_state = self.state[0].copy()  # as after `mj_resetData`
        self.qpos, self.qvel, self.ctrl = map(self._component, ("QPOS", "QVEL", "CTRL"))
        forces = function_address("mj_rnePostConstraint") if needs_forces else 0
        self._calls = [
            [env.frame_skip, function_address("mj_step"), forces],
            [1, function_address("mj_forward"), 0],
        ]
        self._outputs = {"qpos": self.qpos, "qvel": self.qvel, "ctrl": self.ctrl}
        self._model_fields: dict[str, np.ndarray] = {}
        self._copies: list[int] = []
        self._make_plans()
        self._work = _work().address

    def _component(self, name: str) -> np.ndarray:
        size = _INT()
        bit = getattr(self._mujoco.mjtState, f"mjSTATE_{name}").value
        address = self._library.mjb_stateComponent(self._batch, bit, ctypes.byref(size))
        start = (address - self.state.ctypes.data) // self.state.itemsize
        return self.state[:, start : start + size.value]

    def _make_plans(self) -> None:
        self._plans = np.array([[*calls, *self._copies, 0] for calls in self._calls], np.int64)
        self._step_plan, self._forward_plan = (plan.ctypes.data for plan in self._plans)

    def data_field(self, name: str) -> np.ndarray:
        """Return a field of ``MjData``. Every later call updates it in the rows that it runs."""
        if name not in self._outputs:
            like = getattr(self.data, name)
            self._outputs[name] = array = np.zeros((self.num, *like.shape), like.dtype)
            if like.size:
                self._copies += [_offset_of(like, self.data), array.ctypes.data, like.nbytes]
                self._make_plans()
        return self._outputs[name]

    def model_field(self, name: str) -> np.ndarray:
        """Return a field of ``MjModel``, which from now on has a separate value for each row."""
        if name not in self._model_fields:
            self._model_fields[name] = self._expand(name, np.array(attrgetter(name)(self.model)))
        return self._model_fields[name]

    def attribute(self, name: str, dtype: Any) -> np.ndarray:
        raise UsageError(f"these rows have no real envs, and so no {name}")

    def _expand(self, name: str, like: np.ndarray) -> np.ndarray:
        address = self._library.mjb_expand(self._batch, name.encode(), None, None)
        if not address:
            raise UsageError(f"MuJoCo cannot give each row its own {name} in this model")
        return self._array(address, like.size).reshape(self.num, *like.shape)

    def step(self, rows: np.ndarray | None = None) -> None:
        self.apply(self._work, self._step_plan, rows)

    def forward(self, rows: np.ndarray) -> None:
        self.apply(self._work, self._forward_plan, rows)

    def derive_constants(self, rows: np.ndarray) -> None:
        """Run ``mj_setConst`` for ``rows``, after a change to their models."""
        self._expect_threads()
        ids = rows.astype(np.int32)
        if self._library.mjb_setConst(self._batch, ids.ctypes.data, len(ids)):
            raise self._failure(rows)


def _offset_of(field: np.ndarray, data: Any) -> int:
    """Return the offset of the pointer to ``field`` in the C struct of ``data``.

    Searching for it avoids keeping a copy of the struct's layout for each MuJoCo release.
    """
    words, address = ctypes.cast(data._address, ctypes.POINTER(ctypes.c_int64)), field.ctypes.data
    return 8 * next(index for index in itertools.count() if words[index] == address)


def _delete(lib: Any, batch: int, pid: int) -> None:
    if os.getpid() == pid:  # in a fork, this would wait for threads that do not exist
        lib.mjb_deleteBatch(batch)
