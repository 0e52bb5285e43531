"""Makes Gymnasium's and SB3's vector env classes create our adapters, for ``batchenv exec``.

The stock classes are not replaced, so imports, ``isinstance`` and subclasses work as before. Each
only gets a ``__new__``, which returns an instance of a subclass. That subclass is our adapter if
the results are known to be the same. Otherwise it is the stock class with its steps timed.
"""

from __future__ import annotations

import functools
import importlib.abc
import importlib.util
import inspect
import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from batchenv.adapters.moving import why_tied
from batchenv.core.row_calls import RowCall, call_real_envs
from batchenv.registry.vectorize import GymFactory
from batchenv.system.import_paths import find_func
from batchenv.system.sandbox import SandboxError, run_in_sandbox
from batchenv.twins.lifting import expect_liftable
from batchenv.twins.real_envs import NoTwinError

# For each module: the name of its class, and whether that runs its envs in other processes.
_STOCK = {
    "gymnasium.vector.sync_vector_env": ("SyncVectorEnv", False),
    "gymnasium.vector.async_vector_env": ("AsyncVectorEnv", True),
    "stable_baselines3.common.vec_env.dummy_vec_env": ("DummyVecEnv", False),
    "stable_baselines3.common.vec_env.subproc_vec_env": ("SubprocVecEnv", True),
}
# Arguments that do not affect the results, if the envs share no state with the program.
_HARMLESS = ("copy", "shared_memory", "context", "daemon", "start_method", "max_concurrency")


@dataclass
class Usage:
    """A record of how one of the program's vector envs ran, and of its steps and time."""

    name: str
    lines: list[str]
    steps: int = 0
    seconds: float = 0.0
    refresh: Callable[[], None] = field(default=lambda: None)


usages: list[Usage] = []


def install() -> None:
    """Patch the stock classes, now or when they are imported. This imports no library."""
    sys.meta_path.insert(0, _PatchOnImport())
    for name in _STOCK.keys() & sys.modules.keys():
        _patch(sys.modules[name])


class _PatchOnImport(importlib.abc.MetaPathFinder):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        if fullname not in _STOCK:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(fullname, path)
        if spec is not None:
            run = spec.loader.exec_module

            def run_and_patch(module: Any) -> None:
                run(module)
                _patch(module)

            spec.loader.exec_module = run_and_patch
        return spec


def _patch(module: Any) -> None:
    name, is_parallel = _STOCK[module.__name__]
    stock = getattr(module, name)

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if cls is not stock or not (args or kwargs):  # a subclass, or a copy that is being made
            return object.__new__(cls)
        return _choose(stock, is_parallel, args, kwargs)

    stock.__new__ = staticmethod(new)


def _choose(stock: Any, is_parallel: bool, args: Any, kwargs: Any) -> Any:
    """Return an uninitialized instance of our adapter, or of the timed stock class."""
    try:
        given = inspect.signature(stock.__init__).bind(None, *args, **kwargs).arguments
    except TypeError:
        return object.__new__(stock)  # its `__init__` will report the bad arguments
    functions = given.pop("env_fns")
    others = {key: value for key, value in given.items() if key not in ("self", *_HARMLESS)}
    unusual = [key for key, value in others.items() if key != "autoreset_mode" and value != "same"]
    name = stock.__name__
    envs: list[Any] = []
    if unusual or not isinstance(functions, list | tuple) or not functions:
        reason: str | None = f"it was given an unusual {(unusual or ['env_fns'])[0]}"
    elif not is_parallel or (reason := _why_stock_in_isolation(name, functions[0])) is None:
        envs = [function() for function in functions]
        reason = _why_stock(name, envs)
    if reason is not None and is_parallel:
        for env in envs:
            env.close()
        envs = []
    made: Any = object.__new__(_stand_in(stock) if reason is None else _timed(stock))
    made._made_envs, made._functions = envs, functions
    made._usage = Usage(stock.__name__, [f"The stock class ran, since {reason}."])
    usages.append(made._usage)
    return made


def _why_stock(name: str, envs: list[Any]) -> str | None:
    if not all(isinstance(env, sys.modules["gymnasium"].Env) for env in envs):
        return "its envs are not Gymnasium's"
    try:
        expect_liftable(envs)
        return None
    except NoTwinError as error:
        if name == "SubprocVecEnv":  # it keeps whatever dtypes the envs return
            return error.message
    return why_tied(envs)[0]


def _why_stock_in_isolation(name: str, function: Callable[[], Any]) -> str | None:
    """Run ``_why_stock`` in a sandbox, as the stock class makes no env in this process."""
    try:
        return run_in_sandbox(lambda report_progress: _why_stock(name, [function()]))
    except SandboxError as error:
        if "mujoco" not in sys.modules and importlib.util.find_spec("mujoco"):
            # This import starts a process, so it cannot be done in the sandbox.
            importlib.import_module("mujoco")
            return _why_stock_in_isolation(name, function)
        return f"its env cannot be tried in isolation ({error})"


def _subclass(stock: type, *bases: type) -> type:
    return type(stock.__name__, (*bases, stock), {"__module__": stock.__module__})


@functools.cache
def _timed(stock: Any) -> type:
    method = "step_wait" if hasattr(stock, "step_wait") else "step"

    class Timed:
        def __init__(self: Any, env_fns: Any, *args: Any, **kwargs: Any) -> None:
            made = [functools.partial(lambda env: env, env) for env in vars(self).pop("_made_envs")]
            stock.__init__(self, made or env_fns, *args, **kwargs)
            if hasattr(self, "env_fns"):
                self.env_fns = env_fns

    def timed_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        results = getattr(stock, method)(self, *args, **kwargs)
        self._usage.steps += self.num_envs
        self._usage.seconds += time.perf_counter() - start
        return results

    setattr(Timed, method, timed_step)
    return _subclass(stock, Timed)


@functools.cache
def _stand_in(stock: Any) -> type:
    is_sb3 = stock.__module__.startswith("stable_baselines3")
    module = "to_sb3:ToSB3VecEnv" if is_sb3 else "to_gymnasium:ToGymnasiumVectorEnv"
    adapter: Any = find_func(f"batchenv.adapters.{module}")
    mixin = {"DummyVecEnv": _LikeSB3, "SubprocVecEnv": _LikeSubproc}.get(
        stock.__name__, _LikeGymnasium
    )

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(stock.__init__).bind(self, *args, **kwargs).arguments
        mode = {} if is_sb3 else {"autoreset_mode": given.get("autoreset_mode", "NextStep")}
        self.env_fns = self._functions
        adapter.__init__(self, self._functions, **mode)
        self._usage.refresh = functools.partial(_refresh, weakref.ref(self))
        self._usage.refresh()

    kind: Any = _subclass(stock, mixin, adapter)
    kind.__init__ = init
    # Our adapter inherits these methods from the library's base class, so the stock class's
    # versions must not take over.
    for name in vars(stock).keys() & {"close", "render", "step", "has_attr", "__del__"}:
        setattr(kind, name, getattr(mixin, name, None) or getattr(adapter, name))
    return kind  # type: ignore[no-any-return]


def _refresh(reference: Any) -> None:
    """Update an adapter's usage record, unless it has workers, which may have exited by now."""
    adapter = reference()
    if adapter is not None and not adapter._adapted.closed and not adapter._has_moved:
        adapter._usage.lines = adapter.explain_lines()


class _LikeStock:
    _usage: Usage
    _calls_any_method = True

    def _make(self: Any, functions: list[Any], *options: Any) -> Any:
        factory = GymFactory(functions, {}, None, [None] * len(functions), accelerate="auto")
        return self._batch_of(factory, vars(self).pop("_made_envs"))

    def _move_if_worth_it(self: Any, mover: Any) -> None:
        super()._move_if_worth_it(mover)  # type: ignore[misc]
        if not mover.is_timing:
            self._usage.lines = self.explain_lines()

    def _after_step(self: Any) -> None:
        super()._after_step()  # type: ignore[misc]
        self._usage.steps += self.num_envs
        self._usage.seconds = self.seconds_in_steps

    def _close_batch(self: Any) -> None:
        self._usage.refresh()
        super()._close_batch()  # type: ignore[misc]


class _LikeSB3(_LikeStock):
    def set_attr(self: Any, attr_name: str, value: Any, indices: Any = None) -> None:
        """Set the attribute on the outermost wrapper, as SB3 does, rather than on its owner."""
        self._note_exchange(attr_name, value)
        call = RowCall("set_at", ((attr_name,), value))
        call_real_envs(self._adapted, call, self._rows(indices))


class _LikeSubproc(_LikeSB3):
    def step_wait(self: Any) -> Any:
        """Return float64 rewards, as ``SubprocVecEnv`` does. ``DummyVecEnv``'s are float32."""
        ob, _, ended, infos = super().step_wait()  # type: ignore[misc]
        return ob, self._stepper.exact_rewards().copy(), ended, tuple(infos)


class _LikeGymnasium(_LikeStock):
    def step_async(self: Any, actions: Any) -> None:
        self._actions = actions

    def step_wait(self: Any, timeout: Any = None) -> Any:
        return self.step(vars(self).pop("_actions"))

    def reset_async(self: Any, seed: Any = None, options: Any = None) -> None:
        self._reset_arguments = {"seed": seed, "options": options}

    def reset_wait(self: Any, timeout: Any = None) -> Any:
        return self.reset(**vars(self).pop("_reset_arguments"))

    def call_async(self: Any, name: str, *args: Any, **kwargs: Any) -> None:
        self._call_results = self.call(name, *args, **kwargs)

    def call_wait(self: Any, timeout: Any = None) -> Any:
        return vars(self).pop("_call_results")
