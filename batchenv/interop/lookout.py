"""Finds out what a Gymnasium env observes after a call to its own ``set_state``.

Gymnasium has no call for that. If the state came from ``get_state``, it is what the row showed
then. Otherwise the env is asked in one of the usual ways, but only in one that is seen to give what
the row shows now.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import io
import pickle
from collections.abc import Callable
from typing import Any

from batchenv.interop.gym_api import GymRow

_USUAL_NAMES = ("_get_obs", "_get_ob", "get_obs", "_obs", "gen_obs", "state", "s", "get_state")
_MOST_BYTES = 1 << 26


class Lookout:
    """Remembers what rows showed in the states that they have most recently given out."""

    def __init__(self) -> None:
        self._shown: collections.OrderedDict[bytes, list[Any]] = collections.OrderedDict()

    def remember(self, state: Any, shown: list[Any]) -> None:
        if (key := _fingerprint(state)) is not None:
            self._shown[key] = shown
            self._shown.move_to_end(key)
            size = sum(getattr(value, "nbytes", 0) + 200 for value in shown)
            while len(self._shown) > max(_MOST_BYTES // size, 1):
                self._shown.popitem(last=False)

    def recall(self, arguments: list[Any]) -> list[Any] | None:
        key = _fingerprint(arguments[0]) if len(arguments) == 1 else None
        return None if key is None else self._shown.get(key)


def _fingerprint(state: Any) -> bytes | None:
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 4)
    pickler.fast = True  # so that the bytes do not depend on which equal values are one object
    try:
        pickler.dump(state)
    except Exception:
        return None
    return hashlib.blake2b(file.getvalue(), digest_size=16).digest()


def find_look(row: GymRow, is_shown: Callable[[Any], bool]) -> Callable[[], Any] | None:
    """A function that gives the row's observation, if there is one."""
    *wrappers, core = row.layers()
    maps = [
        layer.observation for layer in reversed(wrappers) if hasattr(type(layer), "observation")
    ]
    # Asking one that keeps a history or statistics would change those.
    if any(
        "Normalize" in type(layer).__name__ or hasattr(layer, "obs_queue") for layer in wrappers
    ):
        return None

    def look(name: str) -> Any:
        found = getattr(core, name)
        ob = found() if callable(found) else found
        for function in maps:
            ob = function(ob)
        return ob

    for name in _USUAL_NAMES:
        with contextlib.suppress(Exception):
            if is_shown(look(name)):
                return functools.partial(look, name)
    return None
