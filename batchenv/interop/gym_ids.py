"""Finds the Gymnasium env that an id names, importing the package that registers it."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import logging
import os
import re
import sys
from typing import Any

from batchenv.errors import MissingExtraError, UsageError
from batchenv.system.extras import require
from batchenv.system.import_paths import find_func

# Packages whose envs exist only after an import, by the start of their ids.
_PACKAGES = {"ALE/": "ale_py", "MiniGrid-": "minigrid", "BabyAI-": "minigrid"}

_log = logging.getLogger("batchenv")
_MUJOCO_SCREENS = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL")


def registered_ids() -> list[str]:
    """Every Gymnasium id that can be made here."""
    registry = require("gymnasium", "making Gymnasium envs").registry
    for package in sorted(set(_PACKAGES.values())):
        with contextlib.suppress(ImportError):
            importlib.import_module(package)
    return list(registry)


def find_spec(id: str) -> Any | None:
    """The ``EnvSpec`` of ``id``, which may start with ``module:`` and may lack a version."""
    registry = require("gymnasium", f"making {id}").registry
    module, _, name = id.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise UsageError(f"cannot import {module!r}, which {id!r} names: {error}") from error
    for prefix, package in _PACKAGES.items():
        if name.startswith(prefix) and name not in registry:
            require(package, f"making {id}")
    if name in registry:
        return registry[name]
    known = registered_ids()  # Atari's older ids have no prefix to go by
    versions = [other for other in known if re.fullmatch(re.escape(name) + r"(-v\d+)?", other)]
    return max((registry[v] for v in versions), key=lambda spec: spec.version or 0, default=None)


def make_gym_env(spec: Any, **env_kwargs: Any) -> Any:
    """``gymnasium.make``, with a missing dependency reported as ours are."""
    gymnasium = require("gymnasium", f"making {spec.id}")
    is_atari = str(spec.entry_point).startswith("ale_py.")
    if is_atari:
        ale_py = require("ale_py", f"making {spec.id}")
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # no banner per worker
    try:
        if is_atari and (options := env_kwargs.pop("atari", False)) not in (False, None):
            from batchenv.interop.atari import make_preprocessed

            return make_preprocessed(spec, options, env_kwargs)
        return gymnasium.make(spec, **env_kwargs)
    except gymnasium.error.DependencyNotInstalled as error:
        raise MissingExtraError(f"making {spec.id}: {error}") from error


def best_render_mode(spec: Any) -> str | None:
    """``"rgb_array"`` or ``"ansi"``, if the env's class lists one of them."""
    creator: Any = getattr(spec, "entry_point", None)
    with contextlib.suppress(Exception):  # making the env will say what is wrong with it
        creator = find_func(creator)
    is_mujoco = any(base.__name__ == "MujocoEnv" for base in getattr(creator, "__mro__", ()))
    if is_mujoco and sys.platform == "linux" and not any(map(os.environ.get, _MUJOCO_SCREENS)):
        # Its first try would raise, and its second abort the process.
        _log.warning("MuJoCo has no display to draw with; set MUJOCO_GL to egl or osmesa")
        return None
    with contextlib.suppress(TypeError, ValueError):  # some callables have no signature
        parameters = inspect.signature(creator).parameters.values()
        if not any(p.name == "render_mode" or p.kind is p.VAR_KEYWORD for p in parameters):
            return None
    modes = getattr(creator, "metadata", {"render_modes": ["rgb_array"]}).get("render_modes", [])
    return next((mode for mode in ("rgb_array", "ansi") if mode in modes), None)
