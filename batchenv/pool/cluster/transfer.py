"""Packs a host's arrays for Ray, and unpacks them in the caller.

Ray sends lists of bytes as they are. Pickling anything else costs about as much as a whole call. A
reply of over 100 kB goes through the object store, which costs as much as two more calls. So small
arrays are sent as bytes. For a large observation, only the changed 8-byte words are sent, if there
are few of them.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.core.buffers import Buffers
from batchenv.pool.flags import HOLD
from batchenv.pool.memory import Shared, numbers_in

_SMALL_BYTES = 32_768
# If a larger fraction of the words has changed, finding them costs more than sending everything.
_MAX_CHANGED = 1 / 16
_WHOLE_STEPS = 64  # how many steps to send in full after there were too many changes
_WORD = np.dtype(np.uint64)


def _pack(array: np.ndarray) -> Any:
    return array.tobytes() if array.nbytes <= _SMALL_BYTES else array


def _unpack(packed: Any, like: np.ndarray) -> np.ndarray:
    if isinstance(packed, bytes):
        return np.ndarray(like.shape, like.dtype, packed)
    return packed  # type: ignore[no-any-return]


def _inputs(shared: Shared, word: int) -> list[np.ndarray]:
    return numbers_in(shared.actions_for(word)) + ([shared.held] if word & HOLD else [])


def pack_inputs(shared: Shared, word: int) -> list[Any]:
    """Return the packed arrays to send to a host with the step request ``word``."""
    return [_pack(array) for array in _inputs(shared, word)]


def unpack_inputs(packed: list[Any], shared: Shared, word: int) -> None:
    for target, item in zip(_inputs(shared, word), packed, strict=True):
        target[...] = _unpack(item, target)


def _words(array: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return views of the array's whole 8-byte words, and of the bytes that are left over."""
    flat = array.reshape(-1).view(np.uint8)
    end = len(flat) - len(flat) % _WORD.itemsize
    return flat[:end].view(_WORD), flat[end:]


class _Changes:
    """Sends or receives the changes to one leaf, relative to a copy of what was last sent.

    The sender and the receiver keep their copies equal. ``is_private`` says that nothing else
    writes to the leaf, which can then serve as its own copy.
    """

    def __init__(self, leaf: np.ndarray, is_private: bool) -> None:
        self._leaf = leaf
        self._copy = leaf if is_private else np.zeros(leaf.shape, leaf.dtype)
        (self._now, self._rest) = _words(leaf)
        (self._sent, self._sent_rest) = _words(self._copy)
        self._changed = np.zeros(len(self._now), bool)
        self._is_large = _SMALL_BYTES < leaf.nbytes < 2**32
        # The number of steps still to be sent in full. The last of them is saved in the copy.
        self._whole_steps = 1

    def pack(self) -> list[Any]:
        if self._is_large and not self._whole_steps:
            changed = np.not_equal(self._now, self._sent, out=self._changed)
            if np.count_nonzero(changed) <= _MAX_CHANGED * len(changed):
                where = changed.nonzero()[0]
                self._sent[where] = words = self._now[where]
                return [where.astype(np.uint32).tobytes(), words.tobytes(), self._rest.tobytes()]
            self._whole_steps = _WHOLE_STEPS
        self._whole_steps -= self._is_large
        if keep := not self._whole_steps:
            self._copy[...] = self._leaf
        return [_pack(self._leaf), keep]

    def unpack(self, packed: list[Any]) -> None:
        if len(packed) == 2:
            whole, keep = packed
            self._leaf[...] = _unpack(whole, self._leaf)
            if keep:
                self._copy[...] = self._leaf
            return
        where, words, rest = packed
        self._sent[np.frombuffer(where, np.uint32)] = np.frombuffer(words, _WORD)
        self._sent_rest[:] = np.frombuffer(rest, np.uint8)
        self._leaf[...] = self._copy  # NumPy does nothing if they are the same array


class Results:
    """Packs a host's ``Buffers`` on the host, or unpacks them in the caller.

    Everything that is packed must be unpacked, in order. Unpacking the last one again is harmless.
    """

    def __init__(self, buffers: Buffers, is_private: bool = False) -> None:
        self._first = buffers.first
        self._flags = buffers.scalars()
        self._ob = [_Changes(leaf, is_private) for leaf in numbers_in(buffers.ob)]
        self._last_ob = numbers_in(buffers.last_ob)

    def pack(self) -> list[Any]:
        ended = self._first.nonzero()[0]
        return [
            [array.tobytes() for array in self._flags],
            [leaf.pack() for leaf in self._ob],
            [_pack(leaf[ended]) for leaf in self._last_ob] if len(ended) else [],
        ]

    def unpack(self, packed: list[Any]) -> None:
        flags, ob, last_ob = packed
        for target, item in zip(self._flags, flags, strict=True):
            target[...] = _unpack(item, target)
        for leaf, item in zip(self._ob, ob, strict=True):
            leaf.unpack(item)
        ended = self._first.nonzero()[0]
        for target, item in zip(self._last_ob, last_ob, strict=False):
            target[ended] = _unpack(item, target[: len(ended)])
