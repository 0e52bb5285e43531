"""Key maps, which turn the keys that are down into an action."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.core.layout import ActionCheck, Layout
from batchenv.core.snapshot import same
from batchenv.errors import UsageError
from batchenv.interactive.key_names import key_name
from batchenv.types import Discrete, ValType

_PAIRS = [
    ("LEFT", "RIGHT"),
    ("DOWN", "UP"),
    *map(tuple, ["AD", "SW", "JL", "KI", "FH", "GT", "ZX", "CV", "BN", "QE", "RY", "UM"]),
]
_SINGLES = "1234567890"
_STICKS, _TRIGGERS = (0, 1, 2, 3), (5, 4)  # places in `sticks`; the right trigger comes first


def idle_action(space: ValType) -> list[np.ndarray]:
    """The leaves of the action nearest to zero."""
    leaves = Layout(space, "action").leaves
    for leaf in leaves:
        if leaf.is_object:
            raise UsageError(f"{leaf.name} is not a number, so it needs a keys_to_act of your own")
    return [np.asarray(np.clip(np.zeros((), leaf.dtype), *leaf.bounds()))[None] for leaf in leaves]


class KeyMap:
    """The base class of key maps. The defaults are those of a map that reads only the keyboard."""

    help: Sequence[str] = ()  # a line for each control
    uses: Collection[str] = ()  # all the keys of the map, if they are known
    labels: Mapping[str, str] = {}  # what single keys do, each in a word
    # The player sets these two from the screen.
    has_caps_lock = False
    sticks: Sequence[float] = ()

    def __init__(self) -> None:
        # The actions that the mouse has made, and that no step has taken yet.
        self.waiting: deque[Any] = deque(maxlen=256)

    def __call__(self, keys: Sequence[str]) -> Any:
        """Return a batch of one action for ``keys``, which are oldest first, or else ``None``."""
        raise NotImplementedError

    def fires(self, keys: list[str]) -> bool:
        """Return True if pressing the newest of ``keys`` asks for an action."""
        return keys[-1] in self.uses

    def means_something(self, keys: list[str]) -> bool:
        """Return True if any of ``keys`` belongs to the game."""
        return any(key in self.uses for key in keys)

    def point(self, across: float, down: float, buttons: int) -> None:
        """Take a move or a click of the mouse. The position is in shares of the picture's sides."""

    @property
    def has_sticks(self) -> bool:
        return False

    @property
    def is_tilted(self) -> bool:
        """True if a stick that the map reads is away from its centre."""
        return False


class FunctionKeyMap(KeyMap):
    """A user's ``keys_to_act``, as in gym3. Its keys can be found only by calling it."""

    def __init__(self, function: Callable[[Sequence[str]], Any]) -> None:
        super().__init__()
        self._function = function

    def __call__(self, keys: Sequence[str]) -> Any:
        return self._function(keys)

    def fires(self, keys: list[str]) -> bool:
        return True

    def means_something(self, keys: list[str]) -> bool:
        return not same(self(keys), self([]))


class Chords(KeyMap):
    """A whole action for each set of keys. The largest set that is held wins, and then the newest.

    ``table`` is as from Gymnasium's ``get_keys_to_action``; the empty set is for no key.
    """

    def __init__(
        self, space: ValType, table: Mapping[Any, Any], labels: Mapping[Any, str] | None = None
    ) -> None:
        super().__init__()
        self._check = ActionCheck(space, 1)
        self._actions: dict[frozenset[str], list[np.ndarray]] = {}
        meanings: dict[str, list[str]] = {}
        self.labels: dict[str, str] = {}
        for keys, action in table.items():
            names = [key_name(key) for key in _as_keys(keys)]
            if chord := [name for name in names if name] if None not in names else None:
                label = (labels or {}).get(action) if isinstance(action, int) else None
                meanings.setdefault(label or str(action), []).append("+".join(chord))
                if label and len(chord) == 1:
                    self.labels[chord[0]] = label
            if chord is not None:
                self._actions[frozenset(chord)] = self._check(
                    self._check.layout.batch_of_one(action)
                )
        self.uses = {key for chord in self._actions for key in chord}
        lines = [f"{' or '.join(chords)}: {meaning}" for meaning, chords in meanings.items()]
        is_short = len("".join(lines)) < 120
        self.help = [line for line in lines if is_short or "+" not in line.partition(" ")[0]]

    def _best(self, keys: Iterable[str]) -> frozenset[str] | None:
        age = {key: index for index, key in enumerate(keys)}
        held = [chord for chord in self._actions if chord <= age.keys()]
        return max(
            held, key=lambda c: (len(c), sorted(map(age.__getitem__, c))[::-1]), default=None
        )

    def __call__(self, keys: Iterable[str]) -> Any:
        best = self._best(keys)
        return (
            None
            if best is None
            else self._check.layout.build([a.copy() for a in self._actions[best]])
        )

    def fires(self, keys: list[str]) -> bool:
        """Return True if the newest of ``keys`` completes a chord."""
        return keys[-1] in (self._best(keys) or ())


def _as_keys(keys: Any) -> Iterable[Any]:
    """A tuple is a chord; so, to Gymnasium, is a string of letters such as ``"wa"``."""
    if isinstance(keys, str):
        return [keys] if keys.isupper() and key_name(keys) else keys
    return keys if isinstance(keys, Iterable) else [keys]


class Elements(KeyMap):
    """Keys for each element of any action, for as long as there are keys.

    A float, or an integer with many values, gets a pair of keys for its two ends, which cancel when
    both are held. An integer with few values gets a key for each.

    The first floats also follow a gamepad's ``sticks``. A float that rests at its lowest value, as
    a car's throttle does, gets a trigger. The others get the sticks' axes in turn.
    """

    def __init__(self, space: ValType) -> None:
        super().__init__()
        self._layout, self._idle = Layout(space, "action"), idle_action(space)
        self._settings: dict[str, tuple[int, tuple[int, ...], Any]] = {}
        self._opposites: dict[str, str] = {}
        self.help: list[str] = []
        self.uses = self._settings.keys()
        # By the index in `sticks`: the leaf, the place in it, and its lowest and highest values.
        self._axes: dict[int, tuple[int, tuple[int, ...], float, float]] = {}
        free = [*_SINGLES, *(key for pair in _PAIRS for key in pair)]
        for number, leaf in enumerate(self._layout.leaves):
            lows, highs = leaf.bounds()
            for index in np.ndindex(leaf.shape):
                name = leaf.name + (str(list(index)) if index else "")
                keys = _choose_keys(leaf, lows[index].item(), highs[index].item(), free)
                if not keys:
                    self.help.append("there are no more keys; see --keys")
                    return
                for key, value in keys.items():
                    self._settings[key] = number, (0, *index), value
                    free.remove(key)
                if tuple(keys) in _PAIRS:
                    self._opposites |= dict(zip(keys, reversed(keys), strict=True))
                values = list(keys.values())
                if leaf.dtype.kind == "f":
                    self._give_axis(number, (0, *index), *values)
                shown = (
                    f"{values[0]} to {values[-1]}"
                    if len(keys) > 2
                    else "/".join(f"{v:.3g}" for v in values)
                )
                names = "/".join(keys) if len(keys) <= 10 else "1 to 0, the arrows and the letters"
                self.help.append(f"{names}: {name} {shown}")

    def _give_axis(self, number: int, index: tuple[int, ...], low: float, high: float) -> None:
        wanted = [*_TRIGGERS] * int(self._idle[number][index] == low) + [*_STICKS]
        if (axis := next((x for x in wanted if x not in self._axes), None)) is not None:
            self._axes[axis] = number, index, low, high

    @property
    def has_sticks(self) -> bool:
        return bool(self._axes)

    @property
    def is_tilted(self) -> bool:
        return any(tilt and axis in self._axes for axis, tilt in enumerate(self.sticks))

    def __call__(self, keys: Iterable[str]) -> Any:
        known = [key for key in keys if key in self._settings]
        if not known and not self.is_tilted:
            return None
        leaves = [array.copy() for array in self._idle]
        for axis, tilt in enumerate(self.sticks):
            if axis in self._axes:
                number, index, low, high = self._axes[axis]
                rest = float(self._idle[number][index])
                leaves[number][index] = np.interp(tilt, (-1, 0, 1), (low, rest, high))
        for key in known:
            if self._opposites.get(key) not in known:
                number, index, value = self._settings[key]
                leaves[number][index] = value
        return self._layout.build(leaves)


def _choose_keys(leaf: Any, low: Any, high: Any, free: list[str]) -> dict[str, Any]:
    pairs: Iterator[tuple[str, ...]] = (pair for pair in _PAIRS if set(pair) <= set(free))
    if isinstance(leaf.space.eltype, Discrete):
        values = range(int(low), int(high) + 1)
        if leaf.shape and low == 0 and high > 0:
            values = values[1:]  # 0 is what no key gives
        if not leaf.shape and len(values[:3]) == 2 and (pair := next(pairs, ())):
            return dict(zip(pair, values, strict=True))
        if not leaf.shape or not values[len(free) :]:
            return dict(zip(free, values, strict=False))
    elif max(-low, high) > 1e30:  # unbounded
        middle = min(max(0, low), high)
        low, high = max(low, middle - 1), min(high, middle + 1)
    return dict(zip(next(pairs, ()), (low, high), strict=False))
