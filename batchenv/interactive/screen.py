"""A window, seen from the program that feeds it.

The window has a process of its own. So it stays alive while the caller is busy, cannot disturb an
env's OpenGL context, and takes only itself down if the display goes away.
"""

from __future__ import annotations

import collections
import contextlib
import importlib.metadata
import importlib.util
import os
import pickle
import queue
import subprocess
import sys
import threading
import weakref
from typing import Any

import numpy as np

from batchenv.core.env import Env
from batchenv.errors import UsageError, WindowError, whole_number
from batchenv.system.extras import require
from batchenv.system.interrupts import Uninterrupted

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[1:]; import batchenv.interactive.window as w; w.main()"
)
_OPEN_SECONDS = 60.0
_LONGEST_SIDE = 8192
_MOST_EVENTS = 1000  # that wait for a caller who is not reading them


def check_size(width: int, height: int) -> None:
    if max(whole_number("width", width, 1), whole_number("height", height, 1)) > _LONGEST_SIDE:
        raise UsageError(f"a window's sides must be at most {_LONGEST_SIDE}; got {width}x{height}")


def title_for(env: Env) -> str:
    origin = env._stack_traits.origin
    return f"batchenv: {origin.id}" if origin else "batchenv"


class _Link:
    """The process, and a thread for each direction, so that the caller never waits for it."""

    def __init__(self, opening: tuple[str, int, int]) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.pid = os.getpid()
        self.events: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self.pointer: collections.deque[tuple[Any, ...]] = collections.deque(maxlen=_MOST_EVENTS)
        self.changed = threading.Condition()
        self.scene: Any = opening  # the newest that has not been sent; older ones are dropped
        self.is_open, self.is_drawing = True, False
        self.frames, self.draw_seconds = 0, 0.0
        self._threads = [
            threading.Thread(target=f, daemon=True) for f in (self._talk, self._listen)
        ]
        for thread in self._threads:
            thread.start()

    def _talk(self) -> None:
        pipe: Any = self.process.stdin
        with contextlib.suppress(OSError), pipe:
            while True:
                with self.changed:
                    self.changed.wait_for(
                        lambda: not self.is_open or (self.scene and not self.is_drawing)
                    )
                    if not self.is_open:
                        return
                    scene, self.scene, self.is_drawing = self.scene, None, True
                pickle.dump(scene, pipe, 5)
                pipe.flush()

    def _listen(self) -> None:
        pipe: Any = self.process.stdout
        with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError), pipe:
            while True:
                event = pickle.load(pipe)
                if event[0] in ("opened", "drawn"):
                    with self.changed:
                        self.is_drawing = False
                        self.changed.notify_all()
                if event[0] == "drawn":
                    self.frames, self.draw_seconds = self.frames + 1, event[1]
                elif event[0] == "pointer":
                    self.pointer.append(event[1:])
                elif self.events.qsize() < _MOST_EVENTS:
                    self.events.put(event)
        self._mark_closed()

    def _mark_closed(self) -> None:
        with self.changed:
            self.is_open = False
            self.changed.notify_all()
        self.events.put(("closed",))

    def close(self) -> None:
        if self.pid == os.getpid():
            self._mark_closed()
            self.process.kill()
            self.process.wait(_OPEN_SECONDS)
            for thread in self._threads:
                if thread is not threading.current_thread():
                    thread.join(1)


class Screen:
    """Opens the window. Once it is closed, by the user or by ``close``, ``show`` does nothing."""

    def __init__(self, title: str, width: int = 768, height: int = 768) -> None:
        check_size(width, height)
        for module in ("pyglet", "PIL"):
            if importlib.util.find_spec(module) is None:
                require(module, "a window")
        if (version := importlib.metadata.version("pyglet")).partition(".")[0] != "2":
            raise WindowError(
                f"a window needs pyglet 2, and this is {version}: run `pip install 'pyglet<3'`"
            )
        advice = "Without a display, record a video or use batchenv.show; or run under xvfb-run"
        if sys.platform == "linux" and not os.environ.get("DISPLAY"):
            raise WindowError(f"a window needs a display, and DISPLAY is not set. {advice}")
        self._link = link = _Link((title, width, height))
        self.close = weakref.finalize(self, link.close)
        self._held: list[str] = []
        try:
            event = self._next_event(_OPEN_SECONDS)
            if event[0] != "opened":
                reason = event[1] if event[0] == "failed" else "it did not start"
                raise WindowError(
                    f"cannot open a window on the display {os.environ.get('DISPLAY', '')!r} "
                    f"({reason}). It needs OpenGL 3.3: on Debian, libgl1 and libgl1-mesa-dri. "
                    + advice
                )
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        return self._link.is_open

    @property
    def draw_seconds(self) -> float:
        """The processor time that the window took over its last frame."""
        return self._link.draw_seconds

    def show(self, picture: np.ndarray, overlay: str = "", banner: str = "") -> None:
        """Replace what is shown. ``overlay`` is text for a corner, ``banner`` for the middle."""
        link = self._link
        with Uninterrupted(), link.changed:  # a Ctrl-C could leave the lock held
            link.scene = picture.copy(), overlay, banner
            link.changed.notify_all()

    def poll(self, seconds: float = 0) -> tuple[list[str], list[str]]:
        """Wait up to that long for a key to go down. Give it, and those held, oldest first.

        Further presses are left for the next call, so that two quick taps never merge.
        """
        while True:
            kind, *keys = self._next_event(seconds)
            if kind in ("press", "release", "blur"):
                self._held = [] if kind == "blur" else [k for k in self._held if k not in keys]
            if kind == "press":
                self._held += keys
                return keys, list(self._held)
            if kind in ("nothing", "closed"):
                return [], list(self._held)
            seconds = 0

    def take_pointer(self) -> list[tuple[Any, ...]]:
        """Where the mouse has been: x and y as shares of the picture, and VNC's mask of buttons."""
        return [self._link.pointer.popleft() for _ in range(len(self._link.pointer))]

    def _next_event(self, seconds: float) -> tuple[Any, ...]:
        try:
            return self._link.events.get(timeout=max(seconds, 0))
        except queue.Empty:
            return ("nothing",)
