"""The whole state of an Atari emulator, of which ALE's own ``cloneState`` leaves three things out.

Those are the last action, which a sticky action repeats; six addresses in the video chip, which
say where its sprites are drawn and what they hit; and the screen. Without them a restored game
soon differs from the saved one. ALE has no call for them, so they are read from its memory.

Where they are is found by experiment, once, on a spare emulator, and by reads that fail rather than
crash. This is tested on ale-py 0.12, on Linux. Where the search fails, saving is refused.
"""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from batchenv.core.saved import Restore, StateError
from batchenv.system.extras import require

_WORD = 8
_LAST_ACTIONS = struct.Struct("iiff")  # of both players, and how hard each turned its paddle
_SPRITES = 6
_CHIP = b"N3ale6stella3TIAE\0"
_PROBE = (13, 18, 0.8125, 0.0)  # player B only ever has action 18, which does nothing
_LARGEST_OBJECT = 1 << 21


class _Places(NamedTuple):
    """Each is a path: all but its last offset lead to an address, which is followed."""

    last_actions: tuple[int, ...]
    screen: tuple[int, ...]
    chip: tuple[int, ...]
    sprites: int  # this and the next are offsets in the chip
    frames: int
    tables: range  # what the sprites' addresses may be, counted from that of the chip's class
    build: str


class Emulator:
    """Saves and restores one ``ALEInterface``."""

    def __init__(self, ale: Any) -> None:
        self.live = [ale]
        self.memory: list[np.ndarray] = []
        self._ale = ale

    def _views(self) -> tuple[Any, int, Any, list[int]]:
        """Looked up each time, since loading a game replaces them."""
        places, start = _places(), _address_of(self._ale)
        chip = _follow(start, places.chip)
        last_actions = (ctypes.c_char * _LAST_ACTIONS.size).from_address(
            _follow(start, places.last_actions)
        )
        sprites = (ctypes.c_int64 * _SPRITES).from_address(chip + places.sprites)
        frames = [_word(chip + places.frames), _word(chip + places.frames + _WORD)]
        return last_actions, _word(chip), sprites, [_follow(start, places.screen), *frames]

    def save(self) -> tuple[Any, ...]:
        last_actions, origin, sprites, screens = self._views()
        height, width = self._ale.getScreenDims()
        shown, current, before = (ctypes.string_at(at, height * width) for at in screens)
        return (
            _places().build,
            self._ale.cloneState(True).__getstate__(),
            last_actions.raw,
            [address - origin for address in sprites],
            [shown, shown if shown == current else current, before],
        )

    def plan_restore(self, saved: tuple[Any, ...]) -> Restore:
        build, serialized, actions, offsets, pictures = saved
        places = _places()
        if build != places.build:
            raise StateError(
                f"the state is of {build}, and this is {places.build}; install the same wheel"
            )
        height, width = self._ale.getScreenDims()
        are_sound = [len(picture) for picture in pictures] == [height * width] * 3
        if not (are_sound and all(offset in places.tables for offset in offsets)):
            raise StateError("the emulator's state is damaged")
        kind = require("ale_py", "restoring a game").ALEState
        state = kind.__new__(kind)
        state.__setstate__(serialized)
        last = _LAST_ACTIONS.pack(*_LAST_ACTIONS.unpack(actions))

        def restore() -> None:
            self._ale.restoreState(state)
            last_actions, origin, sprites, screens = self._views()
            last_actions.raw = last
            sprites[:] = [origin + offset for offset in offsets]
            for address, picture in zip(screens, pictures, strict=True):
                ctypes.memmove(address, picture, len(picture))

        return restore


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _follow(start: int, path: tuple[int, ...]) -> int:
    for offset in path[:-1]:
        start = _word(start + offset)
    return start + path[-1]


def _address_of(ale: Any) -> int:
    """Of the C++ object. nanobind keeps its offset right after Python's own header."""
    return id(ale) + ctypes.c_int32.from_address(id(ale) + object.__basicsize__).value


@functools.cache
def _places() -> _Places:
    ale_py = require("ale_py", "saving a game")
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            return _Search(ale_py, memory.fileno()).run()
    except (OSError, StopIteration, ValueError) as error:
        raise StateError(
            f"a game of ale-py {ale_py.__version__} on {sys.platform} cannot be saved exactly, "
            "since ALE's own state is not whole; ale-py 0.12 on Linux can be"
        ) from error


class _Search:
    def __init__(self, ale_py: Any, memory: int) -> None:
        self._ale_py = ale_py
        self._memory = memory
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self._ale = ale = ale_py.ALEInterface()
        ale.setFloat("repeat_action_probability", 0.0)
        ale.loadROM(require("ale_py.roms", "saving a game").get_rom_path("seaquest"))
        for _ in range(20):
            ale.act(ale_py.Action(_PROBE[0]), _PROBE[2])

    def _read(self, address: int, size: int) -> bytes:
        try:
            return os.pread(self._memory, size, address)
        except (OSError, OverflowError):
            return b""

    def _words(self, address: int, count: int) -> list[int]:
        data = self._read(address, count * _WORD)
        return np.frombuffer(data, np.int64, len(data) // _WORD).tolist()  # type: ignore[no-any-return]

    def _is_chip(self, address: int) -> bool:
        """By the name that C++ keeps of the class of an object that has virtual methods."""
        for offset in (0, -_WORD, _WORD):
            address = (self._words(address + offset, 1) or [0])[0]
        return self._read(address, len(_CHIP)) == _CHIP

    def _paths_to_chip(self, start: int) -> Iterator[tuple[int, ...]]:
        """From the system to its console, and on to the chip. Stale memory may lead there too, but
        only in this emulator, so each of the two must also point back to its owner."""
        system = self._words(start, 1)[0]
        for i, console in enumerate(self._words(system, 1024)):
            members = self._words(console, 32)
            if members[1:2] != [system]:
                continue
            for j, chip in enumerate(members):
                if self._is_chip(chip) and self._words(chip, 2)[1] == console:
                    yield 0, i * _WORD, j * _WORD, 0

    def run(self) -> _Places:
        start = _address_of(self._ale)
        screen = self._ale.getScreen()
        pixels = screen.tobytes()
        at = 3 * _WORD  # of the game's environment, after its system and two sets of settings
        environment = self._words(start + at, 1)[0]
        content = self._read(environment, _LARGEST_OBJECT)
        last_actions = content.index(_LAST_ACTIONS.pack(*_PROBE)[:12])
        screen_at = content.rindex(struct.pack("ii", *screen.shape), 0, last_actions) + _WORD
        if self._read(self._words(environment + screen_at, 1)[0], len(pixels)) != pixels:
            raise ValueError("the screen is not where it was expected")

        chip_path = next(self._paths_to_chip(start))
        words = self._words(_follow(start, chip_path), 512)
        frames = next(i for i, word in enumerate(words) if self._read(word, len(pixels)) == pixels)
        # The sprites' tables are static data, so they lie close to the class's table of methods.
        is_static = [abs(word - words[0]) < 8 * _LARGEST_OBJECT for word in words]
        sprites = next(i for i in range(frames, len(words)) if all(is_static[i : i + _SPRITES]))
        offsets = [word - words[0] for word in words[sprites : sprites + _SPRITES]]
        if len(offsets) < _SPRITES or is_static[sprites + _SPRITES]:
            raise ValueError("the sprites are not where they were expected")
        tables = range(0, max(offsets) + _LARGEST_OBJECT // 8)
        library = Path(sys.modules[type(self._ale).__module__].__file__ or "")
        build = f"ale-py {self._ale_py.__version__} ({zlib.crc32(library.read_bytes()):08x})"
        return _Places(
            (at, last_actions),
            (at, screen_at, 0),
            chip_path,
            sprites * _WORD,
            frames * _WORD,
            tables,
            build,
        )
