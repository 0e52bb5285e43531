"""Has Numba compile an env's functions, and a loop around them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numba
from numba import types
from numba.core.errors import NumbaError
from numba.extending import intrinsic

from batchenv.envs.native import intrinsics as intrinsics, views
from batchenv.envs.native.blueprint import Blueprint
from batchenv.envs.native.cloning import Cloner
from batchenv.envs.native.loops import LoopWriter, out_slots
from batchenv.envs.native.mistakes import expect_no_mistakes
from batchenv.envs.native.slots import Slot
from batchenv.errors import UsageError

# Bounds checks on constant shapes mostly fold away, and turn an author's slip into an error.
# NumPy's error model spares each division a branch.
_OPTIONS = {
    "error_model": "numpy",
    "forceinline": True,
    "boundscheck": True,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}


def compile_loop(blueprint: Blueprint, kind: str) -> Any:
    """Numba's compiled form of a loop, of a ``kind`` that ``get_code`` takes."""
    if numba.config.DISABLE_JIT:
        raise UsageError(
            f"{blueprint.name} has to be compiled; unset NUMBA_DISABLE_JIT, or pass compile=False"
        )
    clone = Cloner(lambda function, scope: function.__code__, _jit)
    functions = {key: _compile(blueprint, clone, key, kind) for key in blueprint.keys_for(kind)}

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        writer = LoopWriter(context, builder, args[0], blueprint, functions, kind == "fixed")
        if kind == "frame":
            writer.write_frame()
        else:
            writer.write_steps()
        return views.WORD(0)

    signature = types.int64(types.voidptr)
    body = intrinsic(lambda _, job: (signature, generate))
    with _without_remarks():
        compiled = numba.njit(signature, **_OPTIONS)(lambda job: body(job))
    return next(iter(compiled.overloads.values()))


def _jit(original: Any, copy: FunctionType) -> Any:
    return numba.njit(locals=dict(getattr(original, "locals", {})), **_OPTIONS)(copy)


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


def _compile(blueprint: Blueprint, clone: Cloner, key: str, kind: str) -> Any:
    """One of the author's functions, compiled apart so that an error speaks of it alone."""
    arguments = [numba.from_dtype(blueprint.record)]
    if kind == "frame":
        arguments.append(views.member_type(Slot("uint8", blueprint.frame_shape or ())))
    elif key == "step":
        arguments.append(views.action_type(blueprint.ac))
    elif key != "reset":
        slots = blueprint.ob if key == "write_ob" else blueprint.info
        arguments.append(views.member_type(out_slots(slots)))
    try:
        function = clone(blueprint.functions[key])
        copies = [copy for _, copy in clone.pairs]
        while clone.pairs:
            _keep_signatures(*clone.pairs.pop(0))
        function.compile(tuple(arguments))
    except NumbaError as error:
        raise UsageError(f"Numba cannot compile {blueprint.name}.{key}. {error}") from None
    except KeyError as error:  # how Numba reports an unknown field of a record
        raise UsageError(
            f"Numba cannot compile {blueprint.name}.{key}: {error} is not declared in its state"
        ) from None
    expect_no_mistakes(blueprint.name, [function, *copies])
    compiled = function.overloads[tuple(arguments)]
    result = compiled.signature.return_type
    if key == "step" and not _is_step_result(result, blueprint.agents):
        raise UsageError(
            f"{blueprint.name}.step must always return {blueprint.step_result}; got {result}"
        )
    if key != "step" and result != types.none:
        raise UsageError(f"{blueprint.name}.{key} must write into its argument, and return nothing")
    return compiled


def _keep_signatures(original: Any, clone: Any) -> None:
    if not getattr(original, "_can_compile", True):  # its author has given it some
        for signature in original.nopython_signatures:
            clone.compile(signature)
        clone.disable_compile()


def _is_step_result(result: Any, agents: int) -> bool:
    if not isinstance(result, types.BaseTuple) or len(result) not in (2, 3):
        return False
    reward, *flags = result
    if isinstance(reward, types.BaseTuple) and len(reward) == agents:
        rewards = list(reward)
    elif isinstance(reward, types.Array) and reward.ndim == 1 and agents > 1:
        rewards = [reward.dtype]
    else:
        rewards = [reward]
    return all(isinstance(kind, types.Number | types.Boolean) for kind in rewards) and all(
        isinstance(kind, types.Integer | types.Boolean) for kind in flags
    )
