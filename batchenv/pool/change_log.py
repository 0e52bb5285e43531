"""Records the calls that changed a worker's env, so that a restarted worker can replay them."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

from batchenv.core.calls import CHECK_PARAMS, SET_STATE

# The limit for each method. Beyond it, newer calls are assumed to overwrite the oldest ones.
_MAX_CALLS = 1000
# These change nothing that outlasts the episode.
_PASSING = frozenset({CHECK_PARAMS, SET_STATE, "render"})


class ChangeLog:
    """The calls to replay in a restarted worker.

    A call is assumed to change the env if it returns nothing. Restoring a state replaces all
    earlier calls.
    """

    def __init__(self) -> None:
        self._calls: dict[Hashable, collections.deque[tuple[int, bytes]]] = {}
        self._clock = itertools.count()

    def note_call(self, method: str, args: Sequence[Any], results: Any, message: bytes) -> None:
        is_setter = results is None or all(result is None for result in results)
        if not is_setter or method in _PASSING:
            return
        is_given_code = any(callable(item) for each in args for item in _items(each))
        if is_given_code and not method.startswith("set"):
            return  # the call has most likely run that function, which must not run twice
        if method == "set_attr" and args:
            self.note((method, *args[0]), message, replaces=True)
        else:
            self.note(method, message, replaces=False)

    def note(self, key: Hashable, message: bytes, *, replaces: bool) -> None:
        calls = self._calls.setdefault(key, collections.deque(maxlen=1 if replaces else _MAX_CALLS))
        calls.append((next(self._clock), message))

    def note_restore(self, message: bytes) -> None:
        self._calls.clear()
        self.note(None, message, replaces=True)

    def messages(self) -> list[bytes]:
        """Return the requests to replay, oldest first."""
        return [message for _, message in sorted(itertools.chain(*self._calls.values()))]


def _items(argument: Any) -> Sequence[Any]:
    return argument if isinstance(argument, list | tuple) else [argument]
