"""Copies the caller's Gymnasium and gym registrations to a new worker."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import pickle
import sys
import warnings
from typing import Any

import cloudpickle

from batchenv.system.import_paths import find_func

Registrations = dict[str, list[bytes]]

# Functions, by import path, that the caller has run and that each worker must run first.
SET_UP: list[str] = []


def specs_of(registration: Any) -> Any:
    """Return the specs by id in a gym library's module ``envs.registration``.

    The result is empty if ``registration`` is ``None``.
    """
    registry = getattr(registration, "registry", {})
    return registry if isinstance(registry, dict) else registry.env_specs


def pack() -> Registrations:
    """Return the pickled specs of each gym library that the caller has imported."""
    packed: Registrations = {"": [path.encode() for path in SET_UP]}
    for library in ("gymnasium", "gym"):
        registry = specs_of(sys.modules.get(f"{library}.envs.registration"))
        if not registry:
            continue
        packed[library] = []
        for spec in list(registry.values()):
            # Skip a spec that cannot be pickled. If the worker uses it, its id is unknown there.
            with contextlib.suppress(Exception):
                packed[library].append(cloudpickle.dumps(_loading_late(portable(spec))))
    return packed


def portable(spec: Any) -> Any:
    """Return ``spec`` with a ``__main__:`` entry point resolved, as workers lack that module."""
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        spec = copy.copy(spec)
        spec.entry_point = find_func(spec.entry_point)
    return spec


def _loading_late(spec: Any) -> Any:
    """Return ``spec`` with its entry point function wrapped, so a worker loads it only on use.

    Loading the function may import a whole simulator, which would slow the start of every pool.
    """
    if isinstance(spec.entry_point, str | type | None):
        return spec
    spec = copy.copy(spec)
    spec.entry_point = _LateFunction(cloudpickle.dumps(spec.entry_point))
    return spec


class _LateFunction:
    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    @functools.cached_property
    def __wrapped__(self) -> Any:
        return pickle.loads(self._pickled)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


def install(packed: Registrations) -> None:
    for path in packed.pop("", []):
        find_func(path.decode())()
    for library, specs in packed.items():
        # A package of envs registers its ids again when its first env is made, so silence the
        # warning about that.
        registry = specs_of(importlib.import_module(f"{library}.envs.registration"))
        warnings.filterwarnings("ignore", ".*Overriding environment")
        for data in specs:
            with contextlib.suppress(Exception):
                spec = pickle.loads(data)
                registry[spec.id] = spec
