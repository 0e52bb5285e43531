"""Adapters between ``Env`` and other libraries' interfaces."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if name != "gym3":  # so that `batchenv.interop.gym3.install()` needs no import of its own
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.gym3")
