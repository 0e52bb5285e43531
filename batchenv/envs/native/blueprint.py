"""What an env's class declares, checked, and the memory layout that follows from it."""

from __future__ import annotations

import difflib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batchenv.core.layout import Leaf, Reals
from batchenv.core.traits import Traits
from batchenv.envs.native.slots import Group, Slot, as_numbers, each_slot, slots_of
from batchenv.errors import UsageError, whole_number
from batchenv.types import DictType, Discrete, Real, TensorType, ValType

# What get_state adds, so that set_state can bring back all that observe showed.
OUTPUTS = ("rew", "first", "truncated")
NEXT_PARAMS = "next_params"
_TAKEN_FIELDS = ("steps", "rng", *OUTPUTS)
# A parameter is also an argument of the class and of `make`, so it cannot be called like another.
_TAKEN_ARGUMENTS = (
    *("id", "num", "seed", "workers", "render_mode", "copy", "timeout", "restarts", "cluster"),
    *("start_method", "accelerate", "max_episode_steps", "threads", "compile", "params", "states"),
    NEXT_PARAMS,
)
_SIGNATURES = {
    "reset": "s",
    "step": "s, ac",
    "write_ob": "s, ob",
    "write_info": "s, info",
    "write_frame": "s, frame",
}
_LANES = 64
_MAX_AGENTS = 4096


class Param(NamedTuple):
    """A parameter's default, with the least and the greatest value that it may be given."""

    default: Any
    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True)
class Blueprint:
    """A *game* has one state, and a row for each of its agents.

    State is kept in blocks of ``lanes`` games, each a struct of arrays. The loop over a block's
    games then has constant offsets and fits the first-level cache, and so vectorizes. A state with
    array fields would not anyway, and gets a block for each game, which is used in place.
    """

    name: str
    agents: int
    ob_space: ValType  # with texts as numbers
    ac_space: ValType
    info_space: DictType
    # The fields of `s`: those that a reset clears, then `rng` and the others that it keeps, and
    # then the parameters.
    record: np.dtype
    params: dict[str, Param]
    frame_shape: tuple[int, ...] | None
    functions: dict[str, Callable[..., Any]]
    is_exact: bool  # whether it also gives float64 rewards, and truncation beside termination
    checks_reals: bool

    @classmethod
    def of(cls, env: Any, kept_state: dict[str, Any], traits: Traits) -> Blueprint:
        """Read the declarations of ``env``. A reset does not clear the fields of ``kept_state``."""
        name = type(env).__name__
        ob_space = as_numbers(getattr(env, "ob_space", None), f"{name}.ob_space", takes_text=True)
        ac_space = as_numbers(getattr(env, "ac_space", None), f"{name}.ac_space", takes_text=False)
        state = _dtypes(f"{name}.state", getattr(env, "state", None), _TAKEN_FIELDS)
        fields = {**state, "steps": np.int64, "rng": np.uint64, **kept_state}
        functions = _functions(env)
        declared = {} if _is_another_thing(env.params, functions) else env.params
        params = _params(f"{name}.params", declared, (*fields, *OUTPUTS, *_TAKEN_ARGUMENTS))
        fields |= {key: (p.default.dtype, p.default.shape) for key, p in params.items()}
        info = _dtypes(f"{name}.info", env.info, ()) if "write_info" in functions else {}
        return cls(
            name=name,
            agents=whole_number(f"{name}.agents", env.agents, 1, _MAX_AGENTS),
            ob_space=ob_space,
            ac_space=ac_space,
            info_space=DictType({key: space_of(dtype) for key, dtype in info.items()}),
            record=np.dtype([(k, _storable(np.dtype(v))) for k, v in fields.items()], align=True),
            params=params,
            frame_shape=_frame_shape(env, functions),
            functions=functions,
            is_exact=traits.is_exact,
            checks_reals=traits.reals is Reals.IN_BOUNDS,
        )

    @functools.cached_property
    def fields(self) -> dict[str, np.dtype]:
        return {key: self.record[key] for key in self.record.names or ()}

    @functools.cached_property
    def lanes(self) -> int:
        return 1 if any(dtype.shape for dtype in self.fields.values()) else _LANES

    @functools.cached_property
    def block(self) -> np.dtype:
        columns = [(k, dtype.base, (self.lanes, *dtype.shape)) for k, dtype in self.fields.items()]
        return np.dtype(columns, align=True)

    @functools.cached_property
    def param_record(self) -> np.dtype:
        return np.dtype([(key, self.fields[key]) for key in self.params], align=True)

    @functools.cached_property
    def ob(self) -> Slot | Group:
        return slots_of(self.ob_space, self.agents)

    @functools.cached_property
    def ac(self) -> Slot | Group:
        return slots_of(self.ac_space, self.agents)

    @functools.cached_property
    def info(self) -> Slot | Group:
        return slots_of(self.info_space, self.agents)

    @functools.cached_property
    def trail(self) -> np.dtype | None:
        """A state that is used in place is half changed by a step that raises. So each game keeps
        a copy of a recent state and the actions since, from which Python can take that step again.
        The copies are rare enough to cost about 64 bytes a step."""
        if self.lanes > 1 or self.is_exact:
            return None
        length = min(max(self.record.itemsize // 64, 16), 1024)
        slots = enumerate(each_slot(self.ac))
        actions = [(f"ac{index}", slot.dtype, (length, *slot.shape)) for index, slot in slots]
        return np.dtype([("count", np.int64), *actions, ("state", self.record)], align=True)

    @property
    def frame_key(self) -> str:
        return "write_frame" if "write_frame" in self.functions else "write_ob"

    def expect_frames(self) -> None:
        if self.frame_shape is None:
            raise UsageError(f"{self.name} cannot render; define write_frame(s, frame)")

    def keys_for(self, kind: str) -> list[str]:
        """The functions that a kind of loop calls."""
        if kind == "frame":
            return [self.frame_key]
        return [key for key in self.functions if key != "write_frame"]

    @property
    def step_result(self) -> str:
        """What ``step`` must return, in words."""
        each = f", with one reward for all or {self.agents} in a tuple" if self.agents > 1 else ""
        return f"(reward, terminated) or (reward, terminated, truncated){each}"

    def action_bounds(self) -> tuple[np.ndarray, ...]:
        """For each number of a game's action, if the compiled code is to check them."""
        space = self.ac_space
        if not isinstance(space, TensorType):
            return ()
        if isinstance(space.eltype, Real) and not self.checks_reals:
            return ()
        return tuple(np.tile(bound.ravel(), self.agents) for bound in Leaf(space, "").bounds())


def can_render(env: Any) -> bool:
    """Whether an env, or its class, draws frames or observes them."""
    space = getattr(env, "ob_space", None)
    is_image = (
        isinstance(space, TensorType)
        and space.shape[2:] == (3,)
        and space.eltype.dtype_name == "uint8"
        and getattr(env, "agents", 1) == 1
    )
    return is_image or hasattr(env, "write_frame")


def space_of(dtype: np.dtype) -> TensorType:
    """A space for a field, whose values it does not bound."""
    name = dtype.base.name
    return TensorType(Real(name) if dtype.base.kind == "f" else Discrete(1, name), dtype.shape)


def _storable(dtype: np.dtype) -> np.dtype:
    is_flags = dtype.shape and dtype.base.kind == "b"  # which Numba's records cannot hold
    return np.dtype((np.uint8, dtype.shape)) if is_flags else dtype


def _expect_names(name: str, given: object, taken: tuple[str, ...], example: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise UsageError(f"{name} must be a dict of fields, {example}")
    for key in given:
        if key in taken or not (isinstance(key, str) and key.isidentifier()):
            raise UsageError(f"{name} cannot have a field called {key!r}; rename it")
    return given


def _is_number(dtype: np.dtype) -> bool:
    return dtype.base.kind in "biuf" and dtype.base != np.float16


def _dtypes(name: str, given: object, taken: tuple[str, ...]) -> dict[str, np.dtype]:
    example = "such as {'x': float, 'grid': (np.uint8, (8, 8))}"
    dtypes: dict[str, np.dtype] = {}
    for key, kind in _expect_names(name, given, taken, example).items():
        try:
            dtypes[key] = np.dtype(kind)
        except (TypeError, ValueError):
            dtypes[key] = np.dtype(object)
        if not _is_number(dtypes[key]):
            raise UsageError(f"{name}[{key!r}] must be a number or an array, {example}")
    return dtypes


def _params(name: str, given: object, taken: tuple[str, ...]) -> dict[str, Param]:
    example = "with their defaults, such as {'size': 6, 'wind': 0.1}"
    params = {}
    for key, value in _expect_names(name, given, taken, example).items():
        param = value if isinstance(value, Param) else Param(value)
        default = np.array(param.default)
        if not _is_number(default.dtype):
            raise UsageError(f"{name}[{key!r}] must be a number or an array of them, {example}")
        params[key] = param._replace(default=default)
    return params


def _functions(env: Any) -> dict[str, Callable[..., Any]]:
    keys = ["reset", "step", "write_ob"]
    if getattr(env, "write_info", None) or (isinstance(env.info, dict) and env.info):
        keys.append("write_info")
    if hasattr(env, "write_frame"):
        keys.append("write_frame")
    _expect_no_strays(type(env))
    if "write_info" in keys and not env.info:
        raise UsageError(
            f"{type(env).__name__} has write_info, so it needs an info, such as {{'success': bool}}"
        )
    return {key: _function(env, key) for key in keys}


def _is_another_thing(params: Any, functions: dict[str, Any]) -> bool:
    """Whether a class's ``params`` are not numbers, and no function reads them from the state."""
    if not isinstance(params, dict):
        return True
    is_read = any(key in f.__code__.co_names for key in params for f in functions.values())
    return not is_read and any(isinstance(value, str | dict | None) for value in params.values())


def _plain(function: Any) -> Any:
    return getattr(function, "py_func", function)  # it may have been given to Numba already


def _function(env: Any, key: str) -> Callable[..., Any]:
    function = _plain(getattr(type(env), key, None))
    code = getattr(function, "__code__", None)
    if code is None or code.co_argcount != len(_SIGNATURES[key].split()):
        raise UsageError(
            f"{type(env).__name__} must define {key}({_SIGNATURES[key]}), with no self"
        )
    return function  # type: ignore[no-any-return]


def _expect_no_strays(kind: type) -> None:
    """Refuse a function of the state whose name is a slip for one that would be called."""
    used = [_plain(getattr(kind, key, None)) for key in _SIGNATURES]
    for name in dir(kind):
        function = _plain(getattr(kind, name))
        code = getattr(function, "__code__", None)
        if code is None or name[0] == "_" or any(function is other for other in used):
            continue
        takes_state = code.co_varnames[: min(code.co_argcount, 1)] in (("s",), ("state",))
        is_writer = name.startswith("write_")
        near = difflib.get_close_matches(name, _SIGNATURES, 1, 0 if is_writer else 0.8)
        is_slip = difflib.get_close_matches(name, _SIGNATURES, 1, 0.9)
        if near and ((is_slip and is_writer) or takes_state):
            raise UsageError(
                f"nothing will call {kind.__name__}.{name}. Did you mean "
                f"{near[0]}({_SIGNATURES[near[0]]})? A helper goes outside the class"
            )


def _frame_shape(env: Any, functions: dict[str, Any]) -> tuple[int, ...] | None:
    if "write_frame" not in functions:
        return env.ob_space.shape if can_render(env) else None
    shape = getattr(env, "frame_shape", None)
    if shape is None or tuple(shape[2:]) != (3,):
        raise UsageError(
            f"{type(env).__name__} has write_frame, so it needs frame_shape = (height, width, 3)"
        )
    return tuple(shape)
