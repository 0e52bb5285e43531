"""What an env's class declares, checked, and the memory layout that follows from it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchenv.core.layout import Leaf
from batchenv.errors import UsageError
from batchenv.types import TensorType

# Every state has these too: the steps taken in this episode, and the row's random stream.
OWN_FIELDS = {"steps": np.int64, "rng": np.uint64}
# What get_state adds, so that set_state can bring back all that observe showed.
OUTPUTS = ("rew", "first", "truncated")

# The words of a job, which is the compiled code's only argument. The last seven are addresses.
(
    STATUS, EXCEPTION, TASKS, START, STOP, MAX_STEPS, ROW, STEPS_TAKEN,
    STATE, AC, OB, LAST_OB, REW, FIRST, TRUNCATED,
) = range(JOB_WORDS := 15)  # fmt: skip
# Its tasks, in the order in which they are done.
CHECK, STEP, RESET, OBSERVE = 1, 2, 4, 8
BAD_ACTION = 1  # a status

_LANES = 64


@dataclass(frozen=True)
class Blueprint:
    """State is kept in blocks of ``lanes`` rows, each a struct of arrays. The loop over a block's
    rows then has constant offsets and fits the first-level cache, and so vectorizes. A state with
    array fields would not anyway, and gets a block for each row, which is used in place."""

    name: str
    ob_space: TensorType
    ac_space: TensorType
    row: np.dtype
    block: np.dtype
    lanes: int
    frame_shape: tuple[int, ...] | None
    functions: dict[str, Callable[..., Any]]

    @classmethod
    def of(cls, env: Any) -> Blueprint:
        name = type(env).__name__
        for attribute in ("ob_space", "ac_space"):
            space = getattr(env, attribute, None)
            if not isinstance(space, TensorType) or space.eltype.dtype_name == "float16":
                raise UsageError(
                    f"{name}.{attribute} must be a TensorType, not of float16; got {space!r}"
                )
        fields = _fields(name, getattr(env, "state", None))
        lanes = 1 if any(dtype.shape for dtype in fields.values()) else _LANES
        row = np.dtype(list(fields.items()), align=True)
        block = np.dtype(
            [(key, dtype.base, (lanes, *dtype.shape)) for key, dtype in fields.items()], align=True
        )
        functions = {key: _function(env, key) for key in ("reset", "step", "write_ob")}
        frame_shape = getattr(env, "frame_shape", None)
        if hasattr(env, "write_frame"):
            if frame_shape is None or tuple(frame_shape[2:]) != (3,):
                raise UsageError(
                    f"{name} has write_frame, so it needs frame_shape = (height, width, 3)"
                )
            functions["write_frame"] = _function(env, "write_frame")
        elif can_render(env):
            functions["write_frame"], frame_shape = functions["write_ob"], env.ob_space.shape
        else:
            frame_shape = None
        return cls(name, env.ob_space, env.ac_space, row, block, lanes, frame_shape, functions)

    def action_bounds(self) -> tuple[np.ndarray, ...]:
        return tuple(bound.ravel() for bound in Leaf(self.ac_space, "action").bounds())


def can_render(env: Any) -> bool:
    """Whether an env, or its class, draws frames or observes them."""
    space = getattr(env, "ob_space", None)
    is_image = (
        isinstance(space, TensorType)
        and space.shape[2:] == (3,)
        and space.eltype.dtype_name == "uint8"
    )
    return is_image or hasattr(env, "write_frame")


def _fields(name: str, state: object) -> dict[str, np.dtype]:
    example = "such as {'x': float, 'grid': (np.uint8, (8, 8))}"
    if not isinstance(state, dict):
        raise UsageError(f"{name}.state must be a dict of fields, {example}")
    fields: dict[str, np.dtype] = {}
    dtype: np.dtype
    for key, kind in state.items():
        if key in OWN_FIELDS or key in OUTPUTS or not str(key).isidentifier():
            raise UsageError(f"{name}.state cannot have a field called {key!r}; rename it")
        try:
            fields[key] = dtype = np.dtype(kind)
        except (TypeError, ValueError):
            dtype = np.dtype(object)
        if dtype.shape and dtype.base.kind == "b":  # Numba's records cannot hold arrays of bools
            fields[key] = np.dtype((np.uint8, dtype.shape))
        if dtype.base.kind not in "biuf" or dtype.base == np.float16:
            raise UsageError(f"{name}.state[{key!r}] must be a number or an array, {example}")
    return fields | {key: np.dtype(kind) for key, kind in OWN_FIELDS.items()}


def _function(env: Any, key: str) -> Callable[..., Any]:
    parameters = {"reset": "s", "step": "s, ac", "write_ob": "s, ob", "write_frame": "s, frame"}[
        key
    ]
    function = getattr(type(env), key, None)
    function = getattr(function, "py_func", function)  # it may have been given to Numba already
    code = getattr(function, "__code__", None)
    if function is None or code is None or code.co_argcount != len(parameters.split()):
        raise UsageError(f"{type(env).__name__} must define {key}({parameters}), with no self")
    return function  # type: ignore[no-any-return]
