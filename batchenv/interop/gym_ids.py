"""Finds the Gymnasium env that an id names, importing the package that registers it."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import logging
import re
import sys
import warnings
from typing import Any

from batchenv.errors import MissingExtraError, UsageError
from batchenv.interop.gym_api import NO_MUJOCO_DISPLAY, OldTimeLimit, lacks_a_display, takes
from batchenv.interop.seeding import needs_seed_when_made
from batchenv.pool.registrations import specs_of
from batchenv.system.extras import require
from batchenv.system.import_paths import find_func

# Packages whose envs exist only after an import, by the start of their ids.
_PACKAGES = {
    "ALE/": ["ale_py"],
    "MiniGrid-": ["minigrid"],
    "BabyAI-": ["minigrid"],
    "dm_control/": ["dm_control", "shimmy"],
    "Meta-World/": ["metaworld"],
}
# Any other id is looked for in these, in turn. Atari's older ids have no start to go by.
_SEARCHED = ("ale_py", "minigrid", "gymnasium_robotics", "shimmy", "metaworld")

_log = logging.getLogger("batchenv")


def registered_ids() -> list[str]:
    """Every Gymnasium id that can be made here."""
    registry = require("gymnasium", "making Gymnasium envs").registry
    for package in _SEARCHED:
        _import_if_possible(package)
    return list(registry)


def _import_if_possible(package: str) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # nobody has asked for this package yet
            importlib.import_module(package)
    except Exception as error:
        _log.info("the envs of %s are left out: %s", package, error)


def find_spec(id: str) -> Any | None:
    """The ``EnvSpec`` of ``id``, which may start with ``module:`` and may lack a version."""
    registry = require("gymnasium", f"making {id}").registry
    module, _, name = id.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise UsageError(f"cannot import {module!r}, which {id!r} names: {error}") from error
    for prefix, packages in _PACKAGES.items():
        for package in packages if name.startswith(prefix) and name not in registry else ():
            require(package, f"making {id}")
    for package in ("gymnasium", *_SEARCHED):
        _import_if_possible(package)
        if name in registry:
            return registry[name]
        versions = [x for x in registry if re.fullmatch(re.escape(name) + r"-v\d+", x)]
        if versions:
            return max((registry[x] for x in versions), key=lambda spec: spec.version)
    return _spec_in_old_gym(name)


def _spec_in_old_gym(name: str) -> Any | None:
    """A package that is built on gym registers its envs there, and has imported it to do so."""
    return specs_of(sys.modules.get("gym.envs.registration")).get(name)


def _make_old_env(spec: Any, env_kwargs: dict[str, Any]) -> Any:
    gym = require("gym", f"making {spec.id}")
    if takes(gym.make, "disable_env_checker"):  # gym 0.26, whose wrappers expect its own interface
        creator = find_func(spec.entry_point)
        if isinstance(creator, type) and not takes(creator.reset, "seed"):  # type: ignore[attr-defined]
            limit = env_kwargs.pop("max_episode_steps", spec.max_episode_steps)
            if not takes(creator, "render_mode"):
                env_kwargs.pop("render_mode", None)
            env = creator(**{**spec.kwargs, **env_kwargs})
            return env if limit is None else OldTimeLimit(env, limit)
        return gym.make(spec, **env_kwargs)
    env_kwargs.pop("render_mode", None)  # it is an argument of `render` there
    return gym.make(spec.id, **env_kwargs)


def make_gym_env(spec: Any, /, *, first_seed: int | None = None, **env_kwargs: Any) -> Any:
    """``gymnasium.make``, with a missing dependency reported as ours are. ``first_seed`` is the
    seed that the first reset is likely to get. It saves an Atari game time, and it goes to the
    constructor of an env that takes a seed only there."""
    if type(spec).__module__.startswith("gym."):
        return _make_old_env(spec, env_kwargs)
    gymnasium = require("gymnasium", f"making {spec.id}")
    is_atari = str(spec.entry_point).startswith("ale_py.")
    if is_atari:
        ale_py = require("ale_py", f"making {spec.id}")
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # no banner per worker
    try:
        if is_atari:
            from batchenv.interop.atari import make_game

            return make_game(spec, first_seed, env_kwargs)
        if first_seed is not None and needs_seed_when_made(spec, env_kwargs):
            env_kwargs["seed"] = first_seed
        return gymnasium.make(spec, **env_kwargs)
    except gymnasium.error.DependencyNotInstalled as error:
        raise MissingExtraError(f"making {spec.id}: {error}") from error


def best_render_mode(spec: Any) -> str | None:
    """``"rgb_array"`` or ``"ansi"``, if the env's class lists one of them."""
    creator: Any = getattr(spec, "entry_point", None)
    with contextlib.suppress(Exception):  # making the env will say what is wrong with it
        creator = find_func(creator)
    if lacks_a_display(creator):
        _log.warning(NO_MUJOCO_DISPLAY)
        return None
    with contextlib.suppress(TypeError, ValueError):  # some callables have no signature
        parameters = inspect.signature(creator).parameters.values()
        if not any(p.name == "render_mode" or p.kind is p.VAR_KEYWORD for p in parameters):
            return None
    modes = (getattr(creator, "metadata", {"render_modes": ["rgb_array"]}) or {}).get(
        "render_modes", []
    )
    return next((mode for mode in ("rgb_array", "ansi") if mode in modes), None)
