"""Finds a function by its import path."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from batchenv.errors import UsageError

# The import paths of jobs that a higher layer does for a lower one, by the job's name. The package
# fills it in, since only it stands above both.
PROVIDERS: dict[str, str] = {}


def find_func(fn: str | Callable[..., Any]) -> Callable[..., Any]:
    """``fn`` itself if it is callable, or what the path ``"package.module:name"`` names."""
    if callable(fn):
        return fn
    if not isinstance(fn, str) or fn.count(":") != 1:
        raise UsageError(f"expected a function, or a path like 'package.module:name'; got {fn!r}")
    module, name = fn.split(":")
    found: Any = importlib.import_module(module)
    for part in name.split("."):
        if not hasattr(found, part):
            raise UsageError(f"the module {module!r} has no {name!r}")
        found = getattr(found, part)
    return found  # type: ignore[no-any-return]


def call_func(fn_path: str, **kwargs: Any) -> Any:
    """Import ``"package.module:name"`` and call it.

    >>> call_func("batchenv.testing:TimingEnv", num=3).num
    3
    """
    return find_func(fn_path)(**kwargs)
