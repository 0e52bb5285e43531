"""``expect`` for pixels: a macro that takes a program from its launch to play."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.errors import UsageError, number, whole_number
from batchenv.remote.events import Event, KeyEvent, PointerEvent, typed
from batchenv.remote.server.controller import TryAgain
from batchenv.system.extras import require

_VERSION, _MAX_FILE_BYTES = 1, 1 << 20
_AGAIN_SECONDS = 2.0  # after which an input that has changed nothing is given again


class State:
    """A screen that is known by a crop: ``image``, an RGB array or a picture's file, at ``x``,
    ``y``.

    Args:
        threshold: The mean difference, as a share of full scale, up to which a screen matches.
        click, drag, key, text: The input to give there: (x, y); (x, y, to x, to y); a chord such
            as ``"ctrl-t"``; text to type. Without any, the macro only waits.
        next: The states that may follow; by default any.
        ready: The macro ends here.
        game_over: This screen ends an episode.
    """

    def __init__(
        self,
        name: str,
        image: np.ndarray | str | os.PathLike[str],
        x: int = 0,
        y: int = 0,
        *,
        threshold: float = 0.02,
        click: Sequence[int] | None = None,
        drag: Sequence[int] | None = None,
        key: str | None = None,
        text: str | None = None,
        next: Sequence[str] | None = None,
        ready: bool = False,
        game_over: bool = False,
    ) -> None:
        self.name, self.ready, self.game_over = name, ready, game_over
        self.next = [next] if isinstance(next, str) else next
        try:
            self.image = _picture(image)
            self.x, self.y = whole_number("x", x, 0), whole_number("y", y, 0)
            self._threshold = number("threshold", threshold, 0, 1)
            if not (isinstance(ready, bool) and isinstance(game_over, bool)):
                raise UsageError("ready and game_over must be true or false")
            self.events = [*_pointing("click", click, 2), *_pointing("drag", drag, 4)]
            self.events += [
                *typed("" if text is None else text),
                *([] if key is None else KeyEvent.build(key)),
            ]
        except (UsageError, TypeError) as error:
            raise UsageError(f"the state {name!r}: {error}") from None

    def difference(self, frame: np.ndarray) -> float:
        height, width = self.image.shape[:2]
        crop = frame[self.y : self.y + height, self.x : self.x + width]
        return float(np.abs(crop - self.image).mean()) / 255

    def __call__(self, frame: np.ndarray) -> bool:
        return self.difference(frame) <= self._threshold


def _picture(image: Any) -> np.ndarray:
    if not isinstance(image, np.ndarray):
        try:
            with require("PIL.Image", "a macro's pictures").open(image) as file:
                image = np.asarray(file.convert("RGB"))
        except (OSError, ValueError, AttributeError) as error:
            raise UsageError(f"cannot read the picture {image}: {error}") from None
    if image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise UsageError(f"its image must have the shape (height, width, 3); got {image.shape}")
    return image.astype(np.int16)  # type: ignore[no-any-return]


def _pointing(name: str, numbers: Sequence[int] | None, count: int) -> list[Event]:
    if numbers is None:
        return []
    if not isinstance(numbers, list | tuple) or len(numbers) != count:
        raise UsageError(f"{name} must be a list of {count} numbers; got {numbers!r}")
    (x, y), (to_x, to_y) = numbers[:2], numbers[-2:]
    moves = [(x, y, 0), (x, y, 1), (to_x, to_y, 1), (to_x, to_y, 0)]
    return [PointerEvent(*move) for move in [*dict.fromkeys(moves[:3]), moves[3]]]


class Macro:
    """Waits for one of ``states`` to show, gives its input, and so on until one that is ``ready``.

    ``start`` names those that may come first; by default any. A launch that has not got there in
    ``timeout`` seconds is made again.
    """

    def __init__(
        self, states: Sequence[State], timeout: float = 30.0, start: Sequence[str] | None = None
    ) -> None:
        self.states = {state.name: state for state in states}
        self.timeout = number("timeout", timeout, 0.01)
        if len(self.states) < len(states):
            raise UsageError("two states of the macro have the same name")
        if not any(state.ready for state in states):
            raise UsageError("a macro needs a state that is ready")
        self._start = start
        for source, names in [("start", start), *((state.name, state.next) for state in states)]:
            if names is not None and not isinstance(names, list | tuple):
                raise UsageError(f"{source!r} needs a list of states to lead to; got {names!r}")
            if unknown := [name for name in names or () if name not in self.states]:
                raise UsageError(
                    f"{source!r} leads to {unknown[0]!r}, which is none of {list(self.states)}"
                )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Macro:
        """From JSON, ``{"version": 1, "timeout": 30, "states": {name: {"image": file, ...}}}``,
        with the pictures' files beside it."""
        path = Path(path)
        try:
            with path.open("rb") as file:
                data = json.loads(file.read(_MAX_FILE_BYTES), object_pairs_hook=_unique)
            if not isinstance(data, dict) or not isinstance(data.get("states"), dict):
                raise ValueError(
                    'it must be like {"version": 1, "states": {"title": {"image": ...}}}'
                )
            if data.pop("version", _VERSION) != _VERSION:
                raise ValueError(f"only version {_VERSION} is known; upgrade batchenv")
            states = []
            for name, fields in data.pop("states").items():
                if not isinstance(fields, dict) or not isinstance(fields.get("image"), str):
                    raise ValueError(f"the state {name!r} needs an image, as the name of a file")
                states.append(State(name, **{**fields, "image": path.parent / fields["image"]}))
            return cls(states, **data)
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise UsageError(f"cannot read the macro {path}: {error}") from None

    def _expect_to_fit(self, width: int, height: int) -> None:
        for state in self.states.values():
            if state.x + state.image.shape[1] > width or state.y + state.image.shape[0] > height:
                raise UsageError(
                    f"the state {state.name!r} lies outside the desktop of {width}x{height}"
                )

    def _is_game_over(self, frame: np.ndarray) -> bool:
        return any(state.game_over and state(frame) for state in self.states.values())

    def run(self, look: Callable[[], np.ndarray], send: Callable[[list[Event]], object]) -> None:
        """``look`` waits a moment, and gives the screen."""
        deadline = time.monotonic() + self.timeout
        expected = [self.states[name] for name in self._start or self.states]
        current, since = None, 0.0
        while True:
            frame, now = look(), time.monotonic()
            shown = (state for state in expected if state is not current and state(frame))
            found = next(shown, None)
            if found is None and current and now - since > _AGAIN_SECONDS and current(frame):
                found = current
            if found is not None:
                send(found.events)
                if found.ready:
                    return
                current, since = found, now
                expected = [self.states[name] for name in found.next or self.states]
            if now > deadline:
                gaps = ", ".join(
                    f"{state.name} by {state.difference(frame):.3f}" for state in expected
                )
                place = "any state" if current is None else f"a state after {current.name!r}"
                raise TryAgain(
                    f"the macro did not see {place} in {self.timeout:g} s; the screen differs from "
                    f"{gaps}"
                )


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"{next(n for n in names if names.count(n) > 1)!r} appears twice")
    return found
