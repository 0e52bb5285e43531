"""Takes gym3's own envs, or stands in for the gym3 package."""

from __future__ import annotations

import functools
import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from batchenv.core.calls import SET_STATE
from batchenv.core.env import Ending, Env
from batchenv.core.layout import ActionCheck
from batchenv.core.reset import ResetRequest
from batchenv.core.saved import Columns, Restore, Saveable, StateError, plan_by_methods
from batchenv.core.snapshot import snapshot
from batchenv.errors import NoMethodError, UsageError
from batchenv.pool import registrations
from batchenv.types import DictType, Discrete, Real, TensorType, ValType

__all__ = ["FromGym3Env", "install"]


class FromGym3Env(Saveable, Env, row_state="_was_cut"):
    """An env of the real gym3 package. It does not know how its episodes end, so ``ending()`` has
    no observation and only what a ``restart`` cut short is truncated."""

    def __init__(self, gym3_env: Any) -> None:
        if not all(hasattr(gym3_env, name) for name in ("ob_space", "ac_space", "num", "observe")):
            raise UsageError(f"expected a gym3 env; got {type(gym3_env).__name__}")
        super().__init__(_space(gym3_env.ob_space), _space(gym3_env.ac_space), gym3_env.num)
        self.gym3_env = gym3_env
        self._check = ActionCheck(self.ac_space, self.num)
        self._was_cut = np.zeros(self.num, bool)

    def observe(self) -> tuple[np.ndarray, Any, np.ndarray]:
        rew, ob, first = self.gym3_env.observe()  # gym3's envs may give their own buffers
        return np.array(rew, np.float32), snapshot(ob), np.array(first, bool)

    def act(self, ac: Any) -> None:
        layout = self._check.layout
        pairs = zip(self._check(ac), layout.leaves, strict=True)
        self.gym3_env.act(layout.build([array.astype(leaf.dtype) for array, leaf in pairs]))
        self._was_cut[:] = False

    def ending(self) -> Ending:
        return Ending(self._was_cut.copy(), None)

    def get_info(self) -> list[dict[str, Any]]:
        return snapshot(list(self.gym3_env.get_info()))  # type: ignore[no-any-return]

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        try:
            results: list[Any] = self.gym3_env.callmethod(method, *args, **kwargs)
        except Exception as error:
            # From a gym3 subprocess it comes as text, in an error of another class.
            if f"has no attribute {method!r}" not in str(error):
                raise
            raise NoMethodError(
                f"{type(self.gym3_env).__name__} has no method {method!r}"
            ) from error
        if (request := ResetRequest.parse(self.num, method, args, kwargs)) is not None:
            self._was_cut |= request.mask
        return results

    def _state_kind(self) -> str:
        return f"gym3's {type(self.gym3_env).__name__}"

    def _own_state(self) -> Columns:
        try:
            return {"env": snapshot(self.callmethod("get_state"))}
        except NoMethodError as error:
            raise StateError(f"{self._state_kind()} cannot be saved: {error}") from None

    def _plan_own_state(self, rows: Columns, trusted: bool) -> Restore:
        get, put = (functools.partial(self.callmethod, name) for name in ("get_state", SET_STATE))
        return plan_by_methods(self._state_kind(), get, put, rows["env"])

    def _release(self) -> None:
        getattr(self.gym3_env, "close", lambda: None)()


def _space(space: Any) -> ValType:
    if isinstance(space, ValType):
        return space
    if hasattr(space, "items"):
        return DictType({key: _space(child) for key, child in space.items()})
    name, n = space.eltype.dtype_name, getattr(space.eltype, "n", None)
    return TensorType(Real(name) if n is None else Discrete(int(n), name), space.shape)


# gym3's modules that we have under the same name, and those whose names are in `batchenv` itself.
_SAME = ("libenv", "testing", "types", "types_np", "types_th")
_FLAT = (
    "asynchronous", "concat", "env", "extract_dict_ob", "interactive", "interop", "subproc",
    "trajectory_recorder", "util", "video_recorder", "viewer", "wrapper", "wrappers",
)  # fmt: skip


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, fullname: str, path: Any = None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        package, _, part = fullname.partition(".")
        if package != "gym3" or part not in ("", *_SAME, *_FLAT):
            return None
        return importlib.machinery.ModuleSpec(fullname, self, is_package=not part)

    def exec_module(self, module: ModuleType) -> None:
        part = module.__name__.partition(".")[2]
        if part in _SAME:
            sys.modules[module.__name__] = importlib.import_module(f"batchenv.{part}")
            return
        ours = importlib.import_module("batchenv")

        def look_up(name: str) -> Any:
            if not part and name in _FLAT:
                return importlib.import_module(f"gym3.{name}")
            if name.startswith("__"):
                raise AttributeError(name)
            return getattr(ours, {"ExtractDictOb": "ExtractDictObWrapper"}.get(name, name))

        vars(module).update(__getattr__=look_up, __all__=_EXPORTS)


_INSTALL = f"{__name__}:install"
_EXPORTS = [
    "AsynchronousWrapper", "ConcatEnv", "Env", "ExtractDictObWrapper", "FromBaselinesVecEnv",
    "FromGymEnv", "Interactive", "SubprocEnv", "SubprocError", "ToBaselinesVecEnv", "ToGymEnv",
    "TrajectoryRecorderWrapper", "VideoRecorderWrapper", "ViewerWrapper", "Wrapper", "call_func",
    "libenv", "testing", "types", "types_np", "unwrap", "vectorize_gym",
]  # fmt: skip


def is_installed() -> bool:
    return _INSTALL in registrations.SET_UP


def install() -> None:
    """From now on, ``import gym3`` and its public submodules give batchenv's classes, here and in
    pools' workers. Call it before anything imports gym3; a second call does nothing."""
    if is_installed():
        return
    if sys.modules.get("gym3") is not None:
        raise UsageError(
            "the real gym3 is already imported, and classes may derive from it; call install() "
            "before importing gym3 or a package that is built on it"
        )
    sys.modules.pop("gym3", None)
    sys.meta_path.insert(0, _Finder())
    registrations.SET_UP.append(_INSTALL)
