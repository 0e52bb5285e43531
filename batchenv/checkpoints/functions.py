"""Finds the classes and functions that a saved state names, in the code that is loaded now."""

from __future__ import annotations

import functools
import hashlib
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from batchenv.checkpoints.kinds import find_by_name


@functools.lru_cache(maxsize=4096)
def digest_of_code(code: types.CodeType) -> str:
    """Return a digest of what the code does. It does not depend on the file or the line."""
    constants = [
        digest_of_code(x)
        if isinstance(x, types.CodeType)
        else sorted(map(repr, x))
        if isinstance(x, frozenset)
        else repr(x)
        for x in code.co_consts
    ]
    parts = code.co_name, code.co_code, constants, code.co_names, code.co_freevars
    return hashlib.sha1(repr(parts).encode()).hexdigest()[:16]


def functions_in(namespaces: Iterable[Any]) -> Iterator[types.FunctionType]:
    """Yield the functions that some classes or modules have."""
    for namespace in namespaces:
        for member in list(vars(namespace).values()):
            function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
            if isinstance(function, types.FunctionType):
                yield function


def find_code(
    digest: str, functions: Iterable[types.FunctionType]
) -> tuple[types.CodeType, dict[str, Any]] | None:
    """Return the code with that digest and its globals, from ``functions`` or from within them."""
    for function in functions:
        due = [function.__code__]
        while due:
            code = due.pop()
            if digest_of_code(code) == digest:
                return code, function.__globals__
            due += [x for x in code.co_consts if isinstance(x, types.CodeType)]
    return None


def namespaces_of(module: str) -> list[Any]:
    """Return a module that is already imported, and the classes that it defines."""
    found = sys.modules.get(module)
    members = list(vars(found).values()) if found else []
    classes = [x for x in members if isinstance(x, type) and x.__module__ == module]
    return [found, *classes] if found else []


def find_class(module: str, name: str) -> type | None:
    """It imports nothing, since the env that is being restored has imported what it uses."""
    found = find_by_name(module, name)
    if isinstance(found, type):
        return found
    # A class that was defined in a function, or came to a worker by value, is in no module.
    seen: set[type] = set()
    due = [object]
    while due:
        kind = due.pop()
        if kind.__qualname__ == name and kind.__module__ == module:
            return kind
        new = [child for child in type.__subclasses__(kind) if child not in seen]
        seen.update(new)
        due += new
    return None
