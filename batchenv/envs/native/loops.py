"""The batch loops, which Numba compiles around one env's functions."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.errors import NumbaError
from numba.cpython.unsafe.numbers import trailing_zeros

from batchenv.envs.native import blueprint as words
from batchenv.envs.native.blueprint import Blueprint
from batchenv.envs.native.cloning import Cloner
from batchenv.envs.native.intrinsics import lane_loop, pointer, state_accessors, tensor_reader
from batchenv.errors import UsageError

# Bounds checks on constant shapes mostly fold away, and turn an author's slip into an error.
# NumPy's error model spares each division a branch.
_OPTIONS = {"error_model": "numpy", "forceinline": True, "boundscheck": True}
_NO_WRAPPERS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_OWN_OPTIONS = _OPTIONS | _NO_WRAPPERS | {"boundscheck": False}


def compile_loop(blueprint: Blueprint, kind: str) -> Any:
    """Numba's compiled form of the ``"step"`` or the ``"frame"`` loop."""
    if numba.config.DISABLE_JIT:
        raise UsageError(f"{blueprint.name} has to be compiled; unset NUMBA_DISABLE_JIT")
    loop = (_step_loop if kind == "step" else _frame_loop)(
        blueprint, Cloner(_OPTIONS | _NO_WRAPPERS)
    )
    with _without_remarks():
        compiled = numba.njit(types.int64(types.voidptr), **_OWN_OPTIONS)(loop)
    return next(iter(compiled.overloads.values()))


@contextlib.contextmanager
def _without_remarks() -> Iterator[None]:
    """LLVM writes to standard error about each hinted loop that it cannot vectorize."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _array(dtype: Any, shape: tuple[int, ...]) -> Any:
    return types.Array(numba.from_dtype(np.dtype(dtype)), len(shape) or 1, "C")


def _compile(blueprint: Blueprint, clone: Cloner, key: str, *argument: Any) -> Any:
    """One of the author's functions, compiled apart so that an error speaks of it alone."""
    try:
        function = clone(blueprint.functions[key])
        function.compile((numba.from_dtype(blueprint.row), *argument))
    except NumbaError as error:
        raise UsageError(f"Numba cannot compile {blueprint.name}.{key}. {error}") from None
    except KeyError as error:  # how Numba reports an unknown field of a record
        raise UsageError(
            f"Numba cannot compile {blueprint.name}.{key}: {error} is not declared in its state"
        ) from None
    result = function.nopython_signatures[0].return_type
    is_pair = isinstance(result, types.BaseTuple) and len(result) == 2
    if key == "step" and not (
        is_pair
        and isinstance(result[0], types.Number | types.Boolean)
        and isinstance(result[1], types.Integer | types.Boolean)
    ):
        raise UsageError(
            f"{blueprint.name}.step must always return (reward, terminated); got {result}"
        )
    if key != "step" and result != types.none:
        raise UsageError(f"{blueprint.name}.{key} must write into its argument, and return nothing")
    return function


def _writer(
    blueprint: Blueprint, clone: Cloner, key: str, dtype: Any, shape: tuple[int, ...]
) -> Any:
    """``write_ob`` or ``write_frame``, made a function of the state alone. For one that is, and
    that fills a small array, both precautions compile to nothing."""
    write = _compile(blueprint, clone, key, _array(dtype, shape))
    size = math.prod(shape)
    message = f"{key} must not draw random numbers; draw them in step, and keep them in a field"

    def checked(s: Any, out: np.ndarray) -> None:
        for index in range(size):
            out.flat[index] = 0
        stream = s.rng
        write(s, out)
        if s.rng != stream:
            raise ValueError(message)

    return numba.njit(**_OWN_OPTIONS)(checked)


def _step_loop(blueprint: Blueprint, clone: Cloner) -> Callable[[Any], int]:
    ob, ac = blueprint.ob_space, blueprint.ac_space
    ob_dtype, ac_dtype = ob.eltype.dtype_name, ac.eltype.dtype_name
    ac_type = _array(ac_dtype, ac.shape)
    reset = _compile(blueprint, clone, "reset")
    step = _compile(blueprint, clone, "step", ac_type if ac.shape else ac_type.dtype)
    write_ob = _writer(blueprint, clone, "write_ob", ob_dtype, ob.shape)

    load, store, clear = state_accessors(blueprint)
    job_at = tensor_reader(np.int64, (words.JOB_WORDS,))
    ob_at, ac_at = tensor_reader(ob_dtype, ob.shape), tensor_reader(ac_dtype, ac.shape)
    flat_ac_at = tensor_reader(ac_dtype, (ac.size,))
    float_at, byte_at = tensor_reader(np.float32, ()), tensor_reader(np.uint8, ())
    unpack = numba.njit(inline="always")((lambda x: x) if ac.shape else (lambda x: x[0]))
    low, high = blueprint.action_bounds()
    lanes, block_bytes, ac_size = blueprint.lanes, blueprint.block.itemsize, ac.size

    def step_lane(lane: int, shared: Any) -> Any:
        block, base, max_steps, acs, rews, firsts, truncateds = shared
        s = load(block, lane)
        rew, terminated = step(s, unpack(ac_at(acs, base + lane)))
        s.steps += 1
        store(s, block, lane)
        over = bool(terminated) | (s.steps >= max_steps)
        float_at(rews, base + lane)[0] = rew
        byte_at(firsts, base + lane)[0] = over
        byte_at(truncateds, base + lane)[0] = not terminated
        return np.uint64(over) << np.uint64(lane)

    step_lanes = lane_loop(numba.njit(**_OWN_OPTIONS)(step_lane), wide=lanes > 1)

    def loop(address: Any) -> int:
        job = job_at(address, 0)
        tasks, start, stop = job[words.TASKS], job[words.START], job[words.STOP]
        max_steps, states = job[words.MAX_STEPS], job[words.STATE]
        acs, obs = pointer(job[words.AC]), pointer(job[words.OB])
        last_obs, rews = pointer(job[words.LAST_OB]), pointer(job[words.REW])
        firsts, truncateds = pointer(job[words.FIRST]), pointer(job[words.TRUNCATED])

        if tasks & words.CHECK:
            fine = True
            for row in range(start, stop):
                values = flat_ac_at(acs, row)
                for index in range(ac_size):
                    fine &= (values[index] >= low[index]) & (values[index] <= high[index])
            if not fine:
                return words.BAD_ACTION
        if tasks & words.STEP:
            job[words.STEPS_TAKEN] += 1

        for base in range(start, stop, lanes):
            job[words.ROW] = base
            block, count = pointer(states + base // lanes * block_bytes), min(lanes, stop - base)
            ended = np.uint64(0)  # a bit for each lane
            if tasks & words.STEP:
                ended = step_lanes(count, (block, base, max_steps, acs, rews, firsts, truncateds))
            if tasks & words.RESET:  # the rows that the caller has flagged as first
                for lane in range(count):
                    ended |= np.uint64(byte_at(firsts, base + lane)[0]) << np.uint64(lane)
            # Few rows end, so they are visited by their bits, with no branch for each row.
            while ended:
                lane = np.int64(trailing_zeros(ended))  # type: ignore[assignment]
                ended &= ended - np.uint64(1)
                s = load(block, lane)
                if tasks & words.STEP:
                    write_ob(s, ob_at(last_obs, base + lane))
                clear(s)
                reset(s)
                store(s, block, lane)
            if tasks & words.OBSERVE:
                for lane in range(count):
                    write_ob(load(block, lane), ob_at(obs, base + lane))
        return 0

    return loop


def _frame_loop(blueprint: Blueprint, clone: Cloner) -> Callable[[Any], int]:
    shape = blueprint.frame_shape or ()
    write_frame = _writer(blueprint, clone, "write_frame", np.uint8, shape)
    load, _, _ = state_accessors(blueprint)
    job_at, frame_at = tensor_reader(np.int64, (words.JOB_WORDS,)), tensor_reader(np.uint8, shape)
    lanes, block_bytes = blueprint.lanes, blueprint.block.itemsize

    def loop(address: Any) -> int:
        job = job_at(address, 0)
        job[words.ROW] = row = job[words.START]
        s = load(pointer(job[words.STATE] + row // lanes * block_bytes), row % lanes)
        write_frame(s, frame_at(pointer(job[words.OB]), 0))
        return 0

    return loop
