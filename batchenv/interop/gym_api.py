"""Resets, steps and renders one env, whichever generation of the gym interface it speaks."""

from __future__ import annotations

import contextlib
import ctypes.util
import functools
import inspect
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle

from batchenv.errors import BatchEnvError, NoMethodError, UsageError, blame

# The wrappers that `gymnasium.make` adds only to check calls and values.
CHECKERS = ("OrderEnforcing", "PassiveEnvChecker")
_DATA_MODULES = ("builtins", "collections", "gymnasium.spaces", "gymnasium.envs.registration")
_MUJOCO_SCREENS = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL")
NO_MUJOCO_DISPLAY = "MuJoCo has no display to draw with; set MUJOCO_GL to egl or osmesa"


class LeftInPlace(NamedTuple):
    """Describes an object that stays with its env, by its class."""

    module: str
    name: str
    is_callable: bool


def takes(function: Callable[..., Any], name: str) -> bool:
    """Whether ``function`` has a parameter called ``name``."""
    try:
        return name in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    """Whether ``function`` has ``**kwargs``, or a signature that cannot be read."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return True
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def metadata_of(env: Any) -> dict[str, Any]:
    """Some old envs have ``None`` there."""
    return getattr(env, "metadata", None) or {}


def lacks_a_display(kind: Any) -> bool:
    """Whether ``kind`` is the class of a MuJoCo env that has nothing to draw with. Its first try
    would raise OpenGL's error, and its second abort the process."""
    is_mujoco = any(base.__name__ == "MujocoEnv" for base in getattr(kind, "__mro__", ()))
    return is_mujoco and sys.platform == "linux" and not any(map(os.environ.get, _MUJOCO_SCREENS))


def let_mujoco_draw() -> None:
    """With no display, have it use EGL, if that is installed. It reads this when it is imported."""
    if not any(map(os.environ.get, _MUJOCO_SCREENS)) and ctypes.util.find_library("EGL"):
        os.environ["MUJOCO_GL"] = "egl"


class GymRow:
    """One Gymnasium env, gym 0.26 env, or older one whose ``step`` gives four values."""

    def __init__(self, env: Any, render_mode: str | None) -> None:
        needed = ("observation_space", "action_space", "reset", "step")
        missing = [name for name in needed if not hasattr(env, name)]
        if missing:
            raise UsageError(f"expected a Gymnasium env; {type(env).__name__} has no {missing[0]}")
        if hasattr(env, "num_envs") and hasattr(env, "single_observation_space"):
            raise UsageError(_vector_refusal(env))
        self.env = env
        core = getattr(env, "unwrapped", env)
        self._seeds_by_method = not takes(core.reset, "seed") and hasattr(env, "seed")
        self._takes_seeds = (
            self._seeds_by_method or takes(core.reset, "seed") or takes_any_keyword(core.reset)
        )
        self._renders_by_argument = takes(getattr(core, "render", len), "mode")
        self._lacks_a_display = lacks_a_display(type(core))
        pair = getattr(env.observation_space, "spaces", None)
        second = getattr(pair[1], "spaces", None) if type(pair) is tuple and len(pair) == 2 else 0
        self._ob_keys = second.keys() if isinstance(second, dict) else None
        self.render_mode = render_mode or getattr(env, "render_mode", None)
        if render_mode is not None and not self._renders_by_argument:
            _set_render_mode(env, core, render_mode)

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        result = (
            self.env.reset() if seed is None and options is None else self._reset(seed, options)
        )
        has_info = type(result) is tuple and len(result) == 2 and isinstance(result[1], dict)
        # An old env's observation may itself be a pair that ends in a dict.
        if has_info and (self._ob_keys is None or self._ob_keys != result[1].keys()):
            return result  # type: ignore[no-any-return]
        return result, {}

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        arguments: dict[str, Any] = {} if options is None else {"options": options}
        if seed is not None and self._seeds_by_method:
            self.env.seed(seed)
        elif seed is not None and self._takes_seeds:
            arguments["seed"] = seed
        elif seed is not None:
            warnings.warn(
                f"{type(self.layers()[-1]).__name__} cannot be seeded, since it has no seed() and "
                "its reset takes no seed. If its constructor takes one, give it there",
                stacklevel=1,
            )
        return self.env.reset(**arguments)

    def reset_core(self, seed: int) -> None:
        """Reset the env itself, unknown to its wrappers. They need a reset of their own next."""
        core = self.layers()[-1]
        if self._seeds_by_method:
            core.seed(seed)
        core.reset(**({"seed": seed} if self._takes_seeds and not self._seeds_by_method else {}))

    def direct_step(self) -> Callable[[Any], Any]:
        """The env's ``step``, once it has been reset, with a short cut past the two wrappers that
        ``gymnasium.make`` adds only to check calls and values. A batch makes those checks itself,
        and the wrappers cost a tenth of a step of CartPole."""
        for layer in reversed(self.layers()):
            kind = type(layer)
            if kind.__name__ in CHECKERS and kind.__module__.startswith(("gymnasium.", "gym.")):
                layer.step, layer.reset = layer.env.step, layer.env.reset
        return self.env.step  # type: ignore[no-any-return]

    @property
    def draws_on_request(self) -> bool:
        """Whether it is an old env with a window, which it redraws only when told to."""
        return self._renders_by_argument and self.render_mode == "human"

    def render(self) -> Any:
        if self._lacks_a_display:
            raise UsageError(NO_MUJOCO_DISPLAY)
        if self._renders_by_argument and self.render_mode is not None:
            return self.env.render(mode=self.render_mode)
        return self.env.render()

    def attribute(self, name: str) -> Any:
        """An attribute of the env, or of the first wrapper layer that has it."""
        for layer in self.layers():
            with contextlib.suppress(AttributeError):
                return getattr(layer, name)
        raise NoMethodError(f"{self.env} has no method or attribute {name!r}")

    def peek(self, name: str) -> Any:
        """``attribute``, or ``None``."""
        if name == "render_mode":
            return self.render_mode
        return self.attribute(name) if self.has_attribute(name) else None

    def has_attribute(self, name: str) -> bool:
        return any(hasattr(layer, name) for layer in self.layers())

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self.attribute(name)(*args, **kwargs)

    def is_wrapped(self, module: str, name: str) -> bool:
        """Whether a layer is of that class. It goes by name, so a worker need not import it."""
        kinds = (kind for layer in self.layers() for kind in type(layer).__mro__)
        return any((kind.__module__, kind.__qualname__) == (module, name) for kind in kinds)

    def set_attribute(self, name: str, value: Any) -> None:
        """Set it on the layer that holds it, or on the outermost if none does."""
        owners = [x for x in self.layers() if name in getattr(x, "__dict__", ())]
        owners = owners or [x for x in self.layers() if hasattr(type(x), name)]
        setattr(owners[0] if owners else self.env, name, value)

    def _at(self, path: Sequence[str]) -> Any:
        """Follow a path of attributes. The first may be of any layer."""
        return functools.reduce(getattr, path[1:], self.attribute(path[0])) if path else self.env

    def get_at(self, path: Sequence[str]) -> Any:
        """Return the data at the end of a path, or a ``LeftInPlace`` if it is not plain data."""
        value = self._at(path)
        kind = type(value)
        is_data = kind.__module__ == "numpy" or kind.__module__.startswith(_DATA_MODULES)
        if is_data and not callable(value):
            return value
        return LeftInPlace(kind.__module__, kind.__qualname__, callable(value))

    def set_at(self, path: Sequence[str], value: Any) -> None:
        setattr(self._at(path[:-1]), path[-1], value)

    def call_at(self, path: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self._at(path)(*args, **kwargs)

    def pickle_at(self, path: Sequence[str]) -> bytes:
        return cloudpickle.dumps(self._at(path))  # type: ignore[no-any-return]

    def layers(self) -> list[Any]:
        """Return the wrappers, outermost first, and then the env itself."""
        layers = [self.env]
        while getattr(layers[-1], "unwrapped", layers[-1]) is not layers[-1]:
            inner = getattr(layers[-1], "env", layers[-1].unwrapped)
            layers.append(inner)
        return layers


class OldTimeLimit:
    """A time limit for an env whose ``step`` gives four values, which gym 0.26's cannot take."""

    def __init__(self, env: Any, limit: int) -> None:
        self.env = env
        self.unwrapped = getattr(env, "unwrapped", env)
        self._limit = limit
        self._steps = 0

    def reset(self, **kwargs: Any) -> Any:
        self._steps = 0
        return self.env.reset(**kwargs)

    def step(self, ac: Any) -> tuple[Any, Any, bool, Any]:
        ob, rew, done, info = self.env.step(ac)
        self._steps += 1
        if self._steps >= self._limit:
            return ob, rew, True, {**(info or {}), "TimeLimit.truncated": not done}
        return ob, rew, done, info

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)


def from_four_values(result: Any) -> tuple[Any, Any, bool, bool, Any]:
    """The result of an old env's ``step``, as Gymnasium's five values."""
    if len(result) != 4:
        raise UsageError(f"step must return 5 values, or 4 as in old gym; got {len(result)}")
    ob, rew, done, info = result
    truncated = bool(done and info and info.get("TimeLimit.truncated"))
    return ob, rew, bool(done) and not truncated, truncated, info


def _set_render_mode(env: Any, core: Any, render_mode: str) -> None:
    current = getattr(env, "render_mode", None)
    modes = metadata_of(env).get("render_modes")
    if current is None and (not modes or render_mode in modes):
        core.render_mode = render_mode  # gym3 programs name the mode only after making the env
    elif current != render_mode:
        raise UsageError(
            f"render_mode is {render_mode!r}, but the env was made with {current!r} and "
            f"supports {modes}; make it with the mode that you want"
        )


def _vector_refusal(env: Any) -> str:
    return (
        f"{type(env).__name__} is a vector env, in autoreset mode {autoreset_mode(env)}. Use "
        "FromGymnasiumVectorEnv, or give batchenv the single envs: batchenv.make(id, num) or "
        "batchenv.vectorize_gym(num, env_fn)"
    )


def autoreset_mode(envs: Any) -> str:
    """``"NextStep"``, ``"SameStep"`` or ``"Disabled"``."""
    # The attribute first: some classes write the mode into metadata that all their objects share.
    mode = getattr(getattr(envs, "unwrapped", envs), "autoreset_mode", None)
    mode = mode or metadata_of(envs).get("autoreset_mode") or "NextStep"
    return str(getattr(mode, "value", mode))


def failure_to_make(error: Exception, row: int) -> BatchEnvError:
    """Return the error to raise when making the env of ``row`` has raised ``error``."""
    failure = blame(error, row, "making the env")
    if isinstance(error, TypeError) and re.search("argument '(num|n)_envs'", str(error)):
        failure.message += ". The number of envs in a batch is called num, as in make(id, num=8)"
    return failure
