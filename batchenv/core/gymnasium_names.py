"""Tells a user who tries one of Gymnasium's names on a batch what to use instead."""

from __future__ import annotations

import contextlib
from typing import Any


class GymnasiumName:
    """An attribute that is missing. Reading it raises an ``AttributeError`` with ``advice``.

    A ``__getattr__`` could do this too, but it would slow down every attribute of the class.
    """

    def __init__(self, advice: str) -> None:
        self._advice = advice

    def __set_name__(self, owner: type[Any], name: str) -> None:
        self._owner = owner
        self._name = name

    def __get__(self, env: object, kind: type) -> Any:
        with contextlib.suppress(AttributeError):  # a user's mixin may define the name
            return getattr(super(self._owner, kind if env is None else env), self._name)
        # With `obj` set, Python does not add its own suggestion of a private name.
        raise AttributeError(
            f"a batchenv.Env has no {self._name}. {self._advice}. "
            "For Gymnasium's interface, use batchenv.ToGymnasiumVectorEnv(env)",
            obj=None,
        )
