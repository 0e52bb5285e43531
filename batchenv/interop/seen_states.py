"""Remembers what each row showed when its env's own ``get_state`` was called.

Gymnasium has no call that returns the present observation. So after an env's own ``set_state``, the
observation is known only if that row has given out that very state before.
"""

from __future__ import annotations

import collections
import hashlib
import io
import pickle
from typing import Any

_MAX_BYTES = 1 << 26


class SeenStates:
    """Only the most recent states are kept."""

    def __init__(self) -> None:
        self._shown: collections.OrderedDict[Any, list[Any]] = collections.OrderedDict()

    def remember(self, row: int, state: Any, shown: list[Any]) -> None:
        if (fingerprint := _fingerprint(state)) is None:
            return
        self._shown[row, fingerprint] = shown
        self._shown.move_to_end((row, fingerprint))
        size = sum(getattr(value, "nbytes", 0) + 200 for value in shown)
        while len(self._shown) > max(_MAX_BYTES // size, 1):
            self._shown.popitem(last=False)

    def recall(self, row: int, state: Any) -> list[Any] | None:
        return self._shown.get((row, _fingerprint(state)))


def _fingerprint(state: Any) -> bytes | None:
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 4)
    pickler.fast = True  # so that the bytes do not depend on which equal values are one object
    try:
        pickler.dump(state)
    except Exception:
        return None
    return hashlib.blake2b(file.getvalue(), digest_size=16).digest()
