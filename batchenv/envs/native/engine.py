"""What carries out a batch's jobs, and the usual such thing: machine code."""

from __future__ import annotations

import ctypes
import functools
import pickle
from collections.abc import Callable
from typing import Protocol

import numpy as np

from batchenv.envs.native import words
from batchenv.envs.native.code import get_code
from batchenv.envs.native.memory import Memory
from batchenv.envs.native.plain import run_again
from batchenv.errors import EnvError
from batchenv.system.machine_code import Code, bind


class Engine(Protocol):
    memory: Memory

    def prepare(self, job: np.ndarray) -> Callable[[], int]:
        """A function that does ``job``, and gives 0 unless the env's code has raised."""

    def error(self, job: np.ndarray) -> EnvError:
        """What was raised."""

    def frame(self, game: int) -> np.ndarray: ...


class _Raised(ctypes.Structure):
    """The start of Numba's record of an exception."""

    _fields_ = (
        ("pickle", ctypes.c_void_p),
        ("size", ctypes.c_int32),
        ("hash", ctypes.c_void_p),
        ("function", ctypes.c_void_p),
        ("dynamic_arguments", ctypes.c_int32),
    )


class CompiledEngine:
    """Until ``params_vary``, a vectorized loop has the parameters' defaults as constants, which
    spares it their loads and divisions. The results are the same."""

    def __init__(self, memory: Memory, params_vary: bool) -> None:
        self.memory = memory
        blueprint = memory.blueprint
        self.has_fixed_params = bool(blueprint.params) and blueprint.lanes > 1 and not params_vary
        self._code = get_code(blueprint, "fixed" if self.has_fixed_params else "step")

    def prepare(self, job: np.ndarray) -> Callable[[], int]:
        return bind(self._code, job)

    def error(self, job: np.ndarray) -> EnvError:
        what = "an exception, whose message is lost because it is not a constant"
        if job[words.EXCEPTION]:
            raised = _Raised.from_address(int(job[words.EXCEPTION]))
            if raised.dynamic_arguments <= 0:
                kind, args, _ = pickle.loads(ctypes.string_at(raised.pickle, raised.size))
                what = f"{kind.__name__}: {', '.join(map(str, args or ()))}"
        rows = self.memory.rows_of(int(job[words.GAME]))
        again = run_again(self.memory, job)
        if again is None:
            return EnvError(f"the compiled code raised {what}", rows)
        if what.partition(":")[0] not in again.message:  # Python has stumbled over something else
            again.message += f"\nThe compiled code itself raised {what}"
        return again

    @functools.cached_property
    def _frame_code(self) -> Code:
        return get_code(self.memory.blueprint, "frame")

    def frame(self, game: int) -> np.ndarray:
        frame = np.zeros(self.memory.blueprint.frame_shape or (), np.uint8)
        job = np.zeros(self.memory.leaf_words.end, np.int64)
        job[words.GAME] = game
        job[words.STATE] = self.memory.blocks.ctypes.data
        job[self.memory.leaf_words.ob] = frame.ctypes.data
        if bind(self._frame_code, job)():
            raise self.error(job)
        return frame
