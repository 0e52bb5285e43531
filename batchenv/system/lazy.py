"""Lets a package import each of its public names on first use."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any


def export(package: dict[str, Any], places: Mapping[str, str], needs: Mapping[str, str]) -> None:
    """``package`` is its ``globals()``, and ``places`` has each name's module within it; that of a
    module is its own name. What it has imported already is public too, but for modules and
    ``TYPE_CHECKING``. ``needs`` has the library without which a place cannot be imported."""
    eager = [n for n, v in package.items() if n[0] != "_" and not isinstance(v, ModuleType | bool)]

    def public() -> list[str]:
        """Those that can be had here, so that ``import *`` and ``help`` need no extra."""
        missing = {place for place, library in needs.items() if not _is_installed(library)}
        return sorted([*eager, *(name for name, place in places.items() if place not in missing)])

    def find(name: str) -> Any:
        if name == "__all__":
            return public()
        if name not in places:
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package['__name__']}.{places[name]}")
        package[name] = module if places[name] == name else getattr(module, name)
        return package[name]

    package.update(__getattr__=find, __dir__=lambda: sorted({*package, *public()}))


def _is_installed(library: str) -> bool:
    if library in sys.modules:
        return sys.modules[library] is not None
    return importlib.util.find_spec(library) is not None
