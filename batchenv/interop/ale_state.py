"""The whole state of an Atari emulator. This is the one module that reads ALE's memory.

ALE's own ``cloneState`` leaves out the last action, which a sticky action repeats; parts of the
video chip, such as where its sprites are drawn and how far it is with a frame; the screen; and the
sound. Without them a restored game soon differs from the saved one. ALE has no call for them.

Where they are is found by experiment, once, on a spare emulator, and by reads that fail rather than
crash. This is tested on ale-py 0.12, on Linux and under Wine. Where the search fails, saving is
refused.
"""

from __future__ import annotations

import ctypes
import functools
import re
import struct
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from batchenv.core.saved import Restore, StateError
from batchenv.system.extras import require
from batchenv.system.host import host

_WORD = 8
_LAST_ACTIONS = struct.Struct("iiff")  # of both players, and how hard each turned its paddle
_SPRITES = 6
_CHIP, _CHIP_IN_MSVC = b"N3ale6stella3TIAE\0", b".?AVTIA@stella@ale@@\0"
_PROBE = (13, 18, 0.8125, 0.0)  # player B only ever has action 18, which does nothing
_LARGEST_OBJECT = 1 << 21
# The video chip begins with four addresses, of which the last leads to the sound. Then come its
# flags, three addresses of frames, and numbers. Four references stand among those.
_SOUND_AT, _FLAGS_AT, _REFERENCES = 3 * _WORD, 4 * _WORD, 4
_TAIL_BYTES = 36  # of numbers after the sprites; the first six are the registers of the sound
# The sound's six registers and two dividers, each with its counter; then its noise and its rates.
_SOUND, _SOUND_START, _SOUND_BYTES = struct.Struct("6B2x4I"), 3 * _WORD, 44
_DIGEST_BYTES = 32
_FRAME_BYTES = 160 * 300  # what the chip allocates for a frame


class _Places(NamedTuple):
    """Each is a path: all but its last offset lead to an address, which is followed."""

    last_actions: tuple[int, ...]
    screen: tuple[int, ...]
    samples: tuple[int, ...]  # of the last frame's sound
    cartridge: tuple[int, ...]  # the digest of the game's ROM
    chip: tuple[int, ...]
    sprites: int  # this and the next two are offsets in the chip
    frames: int
    numbers: list[range]
    tables: range  # what the sprites' addresses may be, counted from that of the chip's class
    build: str


class Emulator:
    """Saves and restores one ``ALEInterface``. Addresses are looked up each time, since loading a
    game replaces the objects."""

    def __init__(self, ale: Any) -> None:
        self.live = [ale]
        self.memory: list[np.ndarray] = []
        self._ale = ale
        self._start = _address_of(ale)
        self._has_sound = ale.getBool("sound_obs")
        self._options = [
            ale.getFloat("repeat_action_probability"),
            ale.getInt("max_num_frames_per_episode"),
            ale.getInt("frame_skip"),
            ale.getBool("color_averaging"),
            self._has_sound,
        ]

    def identity(self) -> list[Any]:
        """Return what tells this game from another: the digest of its ROM, and its options."""
        return [
            ctypes.string_at(_follow(self._start, _places().cartridge), _DIGEST_BYTES),
            *self._options,
        ]

    def _screens(self, chip: int) -> list[int]:
        """Return the addresses of the screen that is shown, and of the chip's two frames."""
        places = _places()
        frames = chip + places.frames
        return [_follow(self._start, places.screen), _word(frames), _word(frames + _WORD)]

    def _sound(self, chip: int) -> list[tuple[int, int]]:
        """Return the addresses and sizes of the sound's generator, and of its last samples."""
        if not self._has_sound:
            return []
        samples = _follow(self._start, _places().samples), self._ale.getAudioSize()
        return [(_word(chip + _SOUND_AT) + _SOUND_START, _SOUND_BYTES), samples]

    def save(self) -> tuple[Any, ...]:
        places = _places()
        chip = _follow(self._start, places.chip)
        origin, screens = _word(chip), self._screens(chip)
        height, width = self._ale.getScreenDims()
        shown, current, before = (ctypes.string_at(at, height * width) for at in screens)
        sprites = (ctypes.c_int64 * _SPRITES).from_address(chip + places.sprites)
        numbers = [ctypes.string_at(chip + span.start, len(span)) for span in places.numbers]
        sound = [ctypes.string_at(*part) for part in self._sound(chip)]
        if sound:
            sound[0] = _with_registers(sound[0], numbers[-1])
        return (
            places.build,
            self._ale.cloneState(True).__getstate__(),
            ctypes.string_at(_follow(self._start, places.last_actions), _LAST_ACTIONS.size),
            [address - origin for address in sprites],
            [shown, shown if shown == current else current, before],
            # Version 1 of the format ends before these.
            self.identity(),
            numbers,
            _word(chip + places.frames + 2 * _WORD) - screens[1],  # how far the frame is drawn
            sound,
        )

    def plan_restore(self, saved: tuple[Any, ...]) -> Restore:
        build, serialized, actions, offsets, pictures, *rest = saved
        places = _places()
        if build != places.build:
            raise StateError(
                f"the state was saved with {build}, but this is {places.build}; install the same "
                "wheel"
            )
        game, numbers, drawn, sound = rest or (self.identity(), [], None, [])
        if game != self.identity():
            raise StateError(
                "the state was saved from another Atari game, or with different options"
            )
        height, width = self._ale.getScreenDims()
        sound_sizes = [size for _, size in self._sound(_follow(self._start, places.chip))]
        is_sound = (
            list(map(len, pictures)) == [height * width] * 3
            and len(offsets) == _SPRITES
            and all(offset in places.tables for offset in offsets)
            and list(map(len, numbers)) in ([], list(map(len, places.numbers)))
            and list(map(len, sound)) in ([], sound_sizes)
            and 0 <= (drawn or 0) <= _FRAME_BYTES
        )
        if not is_sound:
            raise StateError("the emulator's state is damaged")
        kind = require("ale_py", "restoring a game").ALEState
        state = kind.__new__(kind)
        state.__setstate__(serialized)
        last = _LAST_ACTIONS.pack(*_LAST_ACTIONS.unpack(actions))

        def restore() -> None:
            self._ale.restoreState(state)
            chip = _follow(self._start, places.chip)
            origin, screens = _word(chip), self._screens(chip)
            sprites = (ctypes.c_int64 * _SPRITES).from_address(chip + places.sprites)
            sprites[:] = [origin + offset for offset in offsets]
            if drawn is not None:
                pointer = ctypes.c_int64.from_address(chip + places.frames + 2 * _WORD)
                pointer.value = screens[1] + drawn
            for address, content in (
                (_follow(self._start, places.last_actions), last),
                *zip(screens, pictures, strict=True),
                *((chip + span.start, x) for span, x in zip(places.numbers, numbers, strict=False)),
                *((at, x) for (at, _), x in zip(self._sound(chip), sound, strict=False)),
            ):
                ctypes.memmove(address, content, len(content))

        return restore


def _with_registers(sound: bytes, tail: bytes) -> bytes:
    """Return the sound's generator as it will be once it has taken in the game's latest writes.

    Those wait in a queue, which a restore empties. The video chip has a copy of each.
    """
    volumes, controls, frequencies = tail[0:2], tail[2:4], tail[4:6]
    *_, first_count, _, second_count = _SOUND.unpack_from(sound)
    dividers = frequencies[0], first_count, frequencies[1], second_count
    return _SOUND.pack(*controls, *frequencies, *volumes, *dividers) + sound[_SOUND.size :]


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
        with host.reading_own_memory() as read:
            return _MemorySearch(ale_py, read).run()
    except (OSError, StopIteration, ValueError, IndexError) as error:
        raise StateError(
            f"a game of ale-py {ale_py.__version__} on {sys.platform} cannot be saved exactly, "
            "since ALE's own state is incomplete. Use ale-py 0.12 on Linux or Windows"
        ) from error


class _MemorySearch:
    def __init__(self, ale_py: Any, read: Callable[[int, int], bytes]) -> None:
        self._ale_py = ale_py
        self._read = read
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
        self._ale = ale = ale_py.ALEInterface()
        ale.setFloat("repeat_action_probability", 0.0)
        ale.setBool("sound_obs", True)
        ale.loadROM(require("ale_py.roms", "saving a game").get_rom_path("seaquest"))
        for _ in range(20):
            ale.act(ale_py.Action(_PROBE[0]), _PROBE[2])

    def _words(self, address: int, count: int) -> list[int]:
        data = self._read(address, count * _WORD)
        return np.frombuffer(data, np.int64, len(data) // _WORD).tolist()  # type: ignore[no-any-return]

    def _is_chip(self, address: int) -> bool:
        """By the name that C++ keeps of the class of an object that has virtual methods."""
        for offset in (0, -_WORD):
            address = (self._words(address + offset, 1) or [0])[0]
        if sys.platform == "win32":
            # This record has its own offset in the library, and that of the class's description.
            description, own = struct.unpack("12xI4xI", self._read(address, 24).ljust(24))
            name_at = address - own + description + 2 * _WORD
            return self._read(name_at, len(_CHIP_IN_MSVC)) == _CHIP_IN_MSVC
        return self._read((self._words(address + _WORD, 1) or [0])[0], len(_CHIP)) == _CHIP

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
        # A table of constants lies before the class's table of methods, and the others after it.
        tables = range(-_LARGEST_OBJECT, max(offsets) + _LARGEST_OBJECT // 8)
        chip = _follow(start, chip_path)
        # Padding may hold stale addresses, but not four different ones that lead to its numbers.
        is_inside = [frames * _WORD < word - chip < sprites * _WORD for word in words[:sprites]]
        runs = (range(i, i + _REFERENCES) for i in range(frames + 3, sprites - _REFERENCES))
        references = next(
            run for run in runs if len({words[i] for i in run if is_inside[i]}) == _REFERENCES
        )
        tail = (sprites + _SPRITES) * _WORD
        numbers = [
            range(_FLAGS_AT, frames * _WORD),
            range((frames + 3) * _WORD, references[0] * _WORD),
            range((references[-1] + 1) * _WORD, sprites * _WORD),
            range(tail, tail + _TAIL_BYTES),
        ]
        # The samples are a vector, which begins with the addresses of its start and of its end.
        members = self._words(environment, last_actions // _WORD)
        size = self._ale.getAudioSize()
        backwards = range(len(members) - 2, len(members) - 128, -1)
        samples = next(i for i in backwards if members[i + 1] - members[i] == size < members[i])
        cartridge = next(
            i for i in backwards if re.fullmatch(rb"[0-9a-f]{32}\0", self._read(members[i], 33))
        )
        library = Path(sys.modules[type(self._ale).__module__].__file__ or "")
        build = f"ale-py {self._ale_py.__version__} ({zlib.crc32(library.read_bytes()):08x})"
        return _Places(
            (at, last_actions),
            (at, screen_at, 0),
            (at, samples * _WORD, 0),
            (at, cartridge * _WORD, 0),
            chip_path,
            sprites * _WORD,
            frames * _WORD,
            numbers,
            tables,
            build,
        )
