"""Refuses code that Numba would compile, but that would silently do something else than it says.

It reads the types that Numba has inferred. This is tested on Numba 0.61 to 0.68.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from numba import types
from numba.core import ir

from batchenv.errors import UsageError


def expect_no_mistakes(name: str, functions: Iterable[Any]) -> None:
    """Check every compiled form of ``functions``, which are Numba's dispatchers."""
    for function in functions:
        for compiled in getattr(function, "overloads", {}).values():
            typed = compiled.type_annotation
            for block in getattr(typed, "blocks", {}).values():
                for statement in block.body:
                    if mistake := _mistake_in(statement, typed.typemap):
                        place = f"{statement.loc.filename}:{statement.loc.line}"
                        raise UsageError(f"{name} cannot be compiled: at {place}, {mistake}")


def _mistake_in(statement: Any, kinds: Any) -> str | None:
    if isinstance(statement, ir.Assign):
        function: Any = getattr(kinds.get(statement.target.name), "typing_key", None)
        if _is_global_random(function):
            return (
                f"{function.__name__} draws from a global generator, which ignores the row's seed. "
                "Use native.uniform(s, ...), or another of the distributions in batchenv.native"
            )
    if not isinstance(statement, ir.SetAttr | ir.SetItem | ir.StaticSetItem):
        return None
    target, value = kinds[statement.target.name], kinds[statement.value.name]
    field = statement.attr if isinstance(statement, ir.SetAttr) else statement.index
    if isinstance(target, types.Record) and isinstance(field, str):
        stored, what = target.typeof(field), f"the integer field {field!r}"
    elif isinstance(target, types.NestedArray):
        stored, what = target.dtype, "an integer array of the state"
    else:
        return None
    is_integer = isinstance(getattr(stored, "dtype", stored), types.Integer)
    if is_integer and isinstance(getattr(value, "dtype", value), types.Float):
        return (
            f"a float is stored in {what}, which would cut off its fraction. Declare the field as "
            "float, or write int(...)"
        )
    return None


def _is_global_random(function: Any) -> bool:
    owner = type(getattr(function, "__self__", None))
    return owner.__name__ in ("RandomState", "Random") and owner.__module__.endswith(
        ("mtrand", "random")
    )
