"""Detects whether the code of a real env has been patched at run time.

A twin reproduces the code in the library's files. A patch that rarely matters, such as a different
speed limit, would not be caught by the self-check's few steps.
"""

from __future__ import annotations

import importlib.util
import sys
import types
from collections.abc import Iterator
from typing import Any

from batchenv.checkpoints.functions import digest_of_code
from batchenv.checkpoints.kinds import package_of
from batchenv.checkpoints.settings import describe

# These modules hold rules of envs, in addition to the modules that define the envs' classes.
_RULES = (
    "minigrid.core.",
    "minigrid.envs.babyai.core.",
    "gymnasium.envs.toy_text.utils",
    "gymnasium.envs.classic_control.utils",
)
_LIBRARIES = ("gymnasium.", "minigrid.", "stable_baselines3.", "shimmy.", "dm_control.")
# An env fills these in when it is made or rendered.
_NOT_RULES = ("metadata", "tile_cache", "SUITE")
_patches: dict[str, str | None] = {}


def code_of(env: Any) -> dict[str, dict[str, Any]]:
    """Describe the functions and constants that ``env`` uses, by module and name."""
    layers = [env]
    while "env" in vars(layers[-1]):
        layers.append(layers[-1].env)
    # Shimmy's env has its rules in these objects.
    suite = vars(layers[-1]).get("_env")
    parts = [suite, *(vars(suite).get(x) for x in ("_task", "_physics"))] if suite else []
    names = {base.__module__ for layer in (*layers, *parts) for base in type(layer).__mro__}
    family = package_of(type(layers[-1]))
    names |= {
        name for name in list(sys.modules) if name.startswith(_RULES) and name.startswith(family)
    }
    names |= {"dm_control.utils.rewards"} & sys.modules.keys() if parts else set()
    own = sorted(name for name in names if name.startswith(_LIBRARIES))
    return {name: dict(_members_of(sys.modules[name], name)) for name in own}


def first_patch(code: dict[str, dict[str, Any]]) -> str | None:
    """Return the name of the first item in ``code`` that differs from its module's file."""
    for name, members in code.items():
        spec = importlib.util.find_spec(name)
        assert spec is not None and spec.loader is not None
        pristine = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(pristine)
        expected = dict(_members_of(pristine, name))
        for key, value in members.items():
            if value != expected.get(key) and (key in expected or "." in key):
                return key
    return None


def patch_in(env: Any) -> str | None:
    """Return the name of something that has been changed in the code of ``env`` or its wrappers."""
    code = code_of(env)
    key = repr(code)
    if key not in _patches:
        _patches[key] = first_patch(code)
    return _patches[key]


def _members_of(namespace: Any, module: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in list(vars(namespace).items()):
        if isinstance(value, property):
            value = value.fget
        elif isinstance(value, staticmethod | classmethod):
            value = value.__func__
        if isinstance(value, types.FunctionType):
            yield prefix + name, [digest_of_code(value.__code__), describe(value.__defaults__)]
        elif name.startswith("_") or name in _NOT_RULES or isinstance(value, types.ModuleType):
            continue
        elif isinstance(value, type):
            if value.__module__ == module and not prefix:
                yield from _members_of(value, module, f"{name}.")
        elif package_of(type(value)) != "typing" and not isinstance(value, types.UnionType):
            yield prefix + name, describe(value)
