"""Plays a recording back in a window."""

from __future__ import annotations

import contextlib
import os
import time
import zlib
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from batchenv.core.env import Env
from batchenv.errors import RecordingError
from batchenv.interactive.controls import COMMON_BUTTONS, COMMON_HELP, PAUSED, SAME_AS, modifiers_in
from batchenv.interactive.defaults import DEFAULT_TPS, default_tps
from batchenv.interactive.opening import open_screen
from batchenv.interactive.screen import Buttons, Web
from batchenv.interactive.status import texts_in
from batchenv.pictures.camera import Camera
from batchenv.recorders import replay
from batchenv.recorders.loading import load_some
from batchenv.recorders.show import stored_pictures

_HELP = (
    *COMMON_HELP,
    *("LEFT/RIGHT: one step", "DOWN/UP: a tenth", "HOME/END: the ends"),
    *("PAGE_UP/DOWN: episode", "ESCAPE: quit"),
)
_BUTTONS = Buttons(
    [
        *(("LEFT", "step"), ("RIGHT", "step"), ("DOWN", "tenth"), ("UP", "tenth")),
        *(("PAGE_UP", "previous"), ("PAGE_DOWN", "next"), ("HOME", "start"), ("END", "end")),
    ],
    COMMON_BUTTONS,
)
# A key that is held begins to repeat after the first of these times.
_REPEAT_AFTER_SECONDS, _REPEAT_SECONDS = 0.4, 0.05
_REPEATING = ("LEFT", "RIGHT", "DOWN", "UP", "PERIOD")
_END_SECONDS = 1.0


class Reel:
    """The frames of a recording: those in its files, or else those of a replay, made on demand."""

    def __init__(self, path: str | os.PathLike[str], trusted: bool) -> None:
        self._episodes = episodes = load_some(path, True, trusted)
        self._report = report = replay.Report()
        self._places = [
            (chain, i)
            for chain in replay.chains(episodes, trusted, report)
            for i in range(len(chain))
        ]
        replayable = {chain[i] for chain, i in self._places}
        self._places += [
            ([index], -1)
            for index in range(len(episodes))
            if index not in replayable
            and (episode := episodes._readable(index)) is not None
            and stored_pictures(episode) is not None
        ]
        if not self._places:
            raise RecordingError(f"there are no frames, and nothing to replay: {report.skipped[0]}")
        self._env: Env | None = None
        # A chain, and how many of its episodes the env has played.
        self._done: tuple[list[int], int] = ([], 0)
        self._run: Iterator[None] = iter(())
        self.tps = DEFAULT_TPS

    def __len__(self) -> int:
        return len(self._places)

    def load(self, number: int) -> dict[str, Any]:
        chain, place = self._places[number]
        self.path = self._episodes.paths[chain[place]]
        episode = self._episodes[chain[place]]
        self._stored = stored_pictures(episode)
        self._made: list[tuple[Any, bytes]] = []  # each frame's shape and compressed pixels
        self._length = len(episode["reward"])
        if place < 0:
            self.tps = 2 if self._stored and self._stored.is_computer else self.tps
            return episode
        if self._env is None or self._done[0] is not chain or self._done[1] > place:
            self.close()
            self._env = replay.make_again(episode["origin"], renders=True)
            self._camera = Camera(self._env, or_text=True)
            self._camera.keep_last([0])
            self._done = (chain, 0)
            self._run = iter(())
            self.tps = default_tps(self._env)
        if self._stored is None:
            list(self._run)
            for index in chain[self._done[1] : place]:
                list(replay.play(self._env, self._episodes, index, self._report))
            self._done = (chain, place + 1)
            self._run = replay.play(self._env, self._episodes, chain[place], self._report)
        return episode

    def picture(self, step: int) -> np.ndarray:
        """After the last step comes the episode's final frame, if that is known."""
        if self._stored is not None:
            return self._stored(min(step, len(self._stored) - 1))
        while len(self._made) <= step:  # kept, since an env cannot step back
            next(self._run, None)
            assert self._env is not None
            if len(self._made) < self._length or not self._env.observe()[2][0]:
                (picture,) = self._camera.pictures([0])
            elif (last := self._camera.last_picture(0)) is not None:
                picture = last
            else:
                return self.picture(step - 1)
            self._made.append((picture.shape, zlib.compress(picture.tobytes(), 1)))
        shape, data = self._made[step]
        return np.frombuffer(zlib.decompress(data), np.uint8).reshape(shape)

    def close(self) -> None:
        if self._env is not None:
            self._env.close()
        self._env = None


class Playback:
    """Where in a reel the viewer is."""

    def __init__(self, reel: Reel) -> None:
        self._reel = reel
        self._speed = 1.0
        self._shows_overlay = True
        self.is_paused = False
        self._until_repeat = _REPEAT_AFTER_SECONDS
        self._open(0)

    def _open(self, number: int) -> None:
        self.number = number
        episode = self._reel.load(self.number)
        self._obs = episode["ob"]
        self._rewards = np.append(0.0, episode["reward"])  # of the step that led to each picture
        self._time = 0.0

    @property
    def step(self) -> int:
        return min(int(self._time), len(self._rewards) - 1)

    def update(self, dt: float, keys_clicked: Collection[str], held: Collection[str] = ()) -> None:
        if modifiers_in(held):
            keys_clicked, held = (), ()
        keys_clicked = [SAME_AS.get(key, key) for key in keys_clicked] or self._repeats(dt, held)
        if keys_clicked and self._until_repeat > 0:
            self._until_repeat = _REPEAT_AFTER_SECONDS
        elif keys_clicked:
            self._until_repeat = _REPEAT_SECONDS
        for key in keys_clicked:
            self._press(key)
        if not self.is_paused and not keys_clicked:
            rate = self._reel.tps * self._speed
            self._time += min(dt, 0.25) * rate
            is_over = self._time > len(self._rewards) + _END_SECONDS * rate
            if is_over and self.number + 1 < len(self._reel):
                self._open(self.number + 1)

    def _repeats(self, dt: float, held: Collection[str]) -> list[str]:
        newest = [key for key in held if key in _REPEATING][-1:]
        self._until_repeat -= dt if newest else 0
        return newest if self._until_repeat <= 0 else []

    def _press(self, key: str) -> None:
        length = len(self._rewards)
        tenth = max(1, length // 10)
        moves = {
            "LEFT": -1,
            "RIGHT": 1,
            "PERIOD": 1,
            "DOWN": -tenth,
            "UP": tenth,
            "HOME": -length,
            "END": length,
        }
        if key in moves:
            self._time = min(max(self.step + moves[key], 0), length - 1)
            self.is_paused |= key in ("LEFT", "RIGHT", "PERIOD")
        elif key in ("PAGE_UP", "PAGE_DOWN"):
            number = self.number + (1 if key == "PAGE_DOWN" else -1)
            if 0 <= number < len(self._reel):
                self._open(number)
        elif key == "P":
            self.is_paused = not self.is_paused
        elif key in ("O", "F1"):
            self._shows_overlay = key == "F1" or not self._shows_overlay
        elif key == "MINUS":
            self._speed = max(self._speed / 2, 1 / 64)
        elif key == "EQUAL":
            self._speed = min(self._speed * 2, 64)

    def banner(self) -> str:
        is_over = self.step == len(self._rewards) - 1
        return "\n".join(["episode over"] * is_over + [PAUSED] * self.is_paused)

    def overlay(self) -> str:
        if not self._shows_overlay:
            return ""
        step, last = self.step, len(self._rewards) - 1
        lines = [
            *texts_in(self._obs, min(step, last - 1)),
            f"episode: {self.number + 1} of {len(self._reel)} ({self._speed:g}x)",
            f"step: {step} of {last}",
            f"reward: {self._rewards[step]:.4g}",
            f"return: {self._rewards[: step + 1].sum():.5g} of {self._rewards.sum():.5g}",
            self._reel.path.name,
        ]
        return "\n".join([*lines, "", *_HELP])


def watch(path: str | os.PathLike[str], trusted: bool, web: Web = False) -> None:
    """Until the window is closed, or Escape is pressed."""
    with (
        contextlib.closing(Reel(path, trusted)) as reel,
        contextlib.closing(open_screen(f"batchenv: {path}", web=web)) as screen,
    ):
        playback = Playback(reel)
        screen.offer(_BUTTONS)
        previous = time.monotonic()
        shown = None
        while screen.is_open:
            view = playback.number, playback.step, playback.overlay(), playback.banner()
            if view != shown:
                screen.show(reel.picture(playback.step), *view[2:])
                shown = view
            clicked, held = screen.poll(1 / 60 - (time.monotonic() - previous))
            if "ESCAPE" in clicked:
                return
            now = time.monotonic()
            playback.update(now - previous if screen.is_watched else 0, clicked, held)
            previous = now
