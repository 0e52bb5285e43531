"""The few requests of X11's protocol by which a desktop of ours is seen and given input.

Xlib would end the whole process if the server died, and waits without limit.
"""

from __future__ import annotations

import contextlib
import socket
import struct
from collections.abc import Sequence

import numpy as np

from batchenv.errors import EnvError

KEY_DOWN, KEY_UP, BUTTON_DOWN, BUTTON_UP, MOTION = range(2, 7)
COOKIE_KIND = b"MIT-MAGIC-COOKIE-1"
_SECONDS = 30.0
_INTERN_ATOM, _SET_SELECTION_OWNER, _QUERY_POINTER = 16, 22, 38
_GET_IMAGE, _QUERY_EXTENSION = 73, 98
_CHANGE_KEYBOARD_MAPPING, _GET_KEYBOARD_MAPPING, _FAKE_INPUT = 100, 101, 2
_GET_WINDOW_ATTRIBUTES, _QUERY_TREE, _SET_INPUT_FOCUS, _GET_INPUT_FOCUS = 3, 15, 42, 43
_CONFIGURE_WINDOW = 12
_PRIMARY, _POINTER_ROOT, _Z_PIXMAP, _CAPS_LOCK, _VIEWABLE = 1, 1, 2, 2, 2


class _RefusalError(EnvError):
    pass


class XConnection:
    """To a server on this machine, whose screen has 24 bits of colour."""

    def __init__(self, display: str, cookie: bytes) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(_SECONDS)
        try:
            self._socket.connect(f"/tmp/.X11-unix/X{display.removeprefix(':')}")
        except OSError as error:
            self._socket.close()
            raise _gone(error) from error
        greeting = struct.pack("<cxHHHHxx", b"l", 11, 0, len(COOKIE_KIND), len(cookie))
        self._write(greeting + _padded(COOKIE_KIND) + _padded(cookie))
        is_accepted, length = struct.unpack("<B5xH", self._read(8))
        about = self._read(4 * length)
        if is_accepted != 1:
            raise EnvError(f"the X server refused us: {about.decode(errors='replace')}")
        vendor, formats, first, last = struct.unpack_from("<16xH3xB4xBB", about)
        self.keycodes = range(first, last + 1)
        screen = 32 + vendor + -vendor % 4 + 8 * formats
        self._root, self._width, self._height = struct.unpack_from("<I16xHH", about, screen)
        self._xtest = self._ask(_QUERY_EXTENSION, 0, struct.pack("<Hxx", 5) + b"XTEST")[9]

    def _write(self, data: bytes) -> None:
        try:
            self._socket.sendall(data)
        except OSError as error:
            raise _gone(error) from error

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        try:
            while rest:
                if not (count := self._socket.recv_into(rest)):
                    raise ConnectionError("it has closed the connection")
                rest = rest[count:]
        except OSError as error:
            raise _gone(error) from error
        return data

    def _tell(self, code: int, detail: int, body: bytes) -> None:
        body = _padded(body)
        self._write(struct.pack("<BBH", code, detail, 1 + len(body) // 4) + body)

    def _reply(self) -> tuple[bytearray, bytearray]:
        while (head := self._read(32))[0] != 1:  # anything else is an event, or an error
            if head[0] == 0 and head[10] != _SET_INPUT_FOCUS:  # whose window may just have closed
                raise _RefusalError(
                    f"the X server refused request {head[10]}, with error {head[1]}"
                )
        return head, self._read(4 * struct.unpack_from("<I", head, 4)[0])

    def _ask(self, code: int, detail: int, body: bytes) -> bytearray:
        self._tell(code, detail, body)
        return self._reply()[0]

    def sync(self) -> bool:
        """Wait until the server has done all that it was told. Gives whether Caps Lock is on."""
        reply = self._ask(_QUERY_POINTER, 0, struct.pack("<I", self._root))
        return bool(reply[24] & _CAPS_LOCK)

    def input(self, kind: int, detail: int, x: int = 0, y: int = 0) -> None:
        body = struct.pack("<BBxxII8xhh8x", kind, detail, 0, self._root, x, y)
        self._tell(self._xtest, _FAKE_INPUT, body)

    def keysyms(self) -> np.ndarray:
        """For each keycode, what it types: without Shift, with it, and in other ways."""
        self._tell(_GET_KEYBOARD_MAPPING, 0, bytes([self.keycodes[0], len(self.keycodes)]))
        return np.frombuffer(self._reply()[1], "<u4").reshape(len(self.keycodes), -1)

    def set_keysyms(self, keycode: int, keysyms: Sequence[int]) -> None:
        body = struct.pack(f"<BBxx{len(keysyms)}I", keycode, len(keysyms), *keysyms)
        self._tell(_CHANGE_KEYBOARD_MAPPING, 1, body)

    def clear_clipboards(self) -> None:
        reply = self._ask(_INTERN_ATOM, 0, struct.pack("<Hxx", 9) + b"CLIPBOARD")
        for selection in (_PRIMARY, *struct.unpack_from("<I", reply, 8)):
            self._tell(_SET_SELECTION_OWNER, 0, struct.pack("<III", 0, selection, 0))

    def windows(self) -> list[int]:
        """Those that are shown, but for menus, from the lowest to the highest."""
        self._tell(_QUERY_TREE, 0, struct.pack("<I", self._root))
        shown = []
        for (window,) in struct.iter_unpack("<I", self._reply()[1]):
            with contextlib.suppress(_RefusalError):  # it has closed meanwhile
                reply = self._ask(_GET_WINDOW_ATTRIBUTES, 0, struct.pack("<I", window))
                shown += [window] if (reply[12], reply[26], reply[27]) == (1, _VIEWABLE, 0) else []
        return shown

    def has_focus(self) -> bool:
        return struct.unpack_from("<I", self._ask(_GET_INPUT_FOCUS, 0, b""), 8)[0] > _POINTER_ROOT  # type: ignore[no-any-return]

    def focus_newest_window(self) -> None:
        """Keys then go to it, wherever the pointer is."""
        for window in self.windows()[-1:]:
            self._tell(_SET_INPUT_FOCUS, _POINTER_ROOT, struct.pack("<II", window, 0))

    def put_in_corner(self, window: int, width: int, height: int) -> None:
        box = struct.pack("<IHxx4I", window, 0b1111, 0, 0, width, height)
        self._tell(_CONFIGURE_WINDOW, 0, box)

    def pixels(self) -> np.ndarray:
        """The screen, as blue, green, red and a byte of no use."""
        area = struct.pack("<IhhHHI", self._root, 0, 0, self._width, self._height, 0xFFFFFF)
        self._tell(_GET_IMAGE, _Z_PIXMAP, area)
        return np.frombuffer(self._reply()[1], np.uint8).reshape(self._height, self._width, 4)

    def close(self) -> None:
        self._socket.close()


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)


def _gone(error: OSError) -> EnvError:
    return EnvError(f"the desktop's X server has died or is stuck ({error})")
