"""Lets a package import each of its public names on first use."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from batchenv.errors import MissingExtraError


def export(package: dict[str, Any], places: Mapping[str, str]) -> None:
    """``package`` is its ``globals()``, and ``places`` has each name's module within it; that of a
    module is its own name. What it has imported already is public too, but for modules and
    ``TYPE_CHECKING``."""
    eager = [n for n, v in package.items() if n[0] != "_" and not isinstance(v, ModuleType | bool)]
    public = sorted([*eager, *places])

    def find(name: str) -> Any:
        if name == "__all__":  # so that `import *` needs no extra
            return [each for each in public if is_there(each)]
        if name not in places:
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package['__name__']}.{places[name]}")
        package[name] = module if places[name] == name else getattr(module, name)
        return package[name]

    def is_there(name: str) -> bool:
        try:
            return name in package or find(name) is not None
        except MissingExtraError:
            return False

    package.update(__getattr__=find, __dir__=lambda: sorted({*package, *public}))
