"""A window, seen from the program that feeds it.

The window has a process of its own. So it stays alive while the caller is busy, cannot disturb an
env's OpenGL context, and takes only itself down if the display goes away.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import os
import pickle
import subprocess
import sys
import threading
import weakref
from typing import Any

import numpy as np

from batchenv.errors import WindowError
from batchenv.interactive.screen import Input, Screen, check_size
from batchenv.system.extras import require
from batchenv.system.interrupts import Uninterrupted

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[1:]; import batchenv.interactive.window as w; w.main()"
)
_OPEN_SECONDS = 60.0


class _Link:
    """The process, and a thread for each direction, so that the caller never waits for it."""

    def __init__(self, opening: tuple[str, int, int], input: Input) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.pid = os.getpid()
        self._input = input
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
                else:
                    self._input.add(*event)
        self._mark_closed()

    def _mark_closed(self) -> None:
        with self.changed:
            self.is_open = False
            self.changed.notify_all()
        self._input.add("closed")

    def close(self) -> None:
        if self.pid == os.getpid():
            self._mark_closed()
            self.process.kill()
            self.process.wait(_OPEN_SECONDS)
            for thread in self._threads:
                if thread is not threading.current_thread():
                    thread.join(1)


class WindowScreen(Screen):
    """The picture gets ``width`` by ``height``, and a panel makes the window wider."""

    def __init__(self, title: str, width: int = 768, height: int = 768) -> None:
        super().__init__()
        check_size(width, height)
        for module in ("pyglet", "PIL"):
            if importlib.util.find_spec(module) is None:
                require(module, "a window")
        if (version := importlib.metadata.version("pyglet")).partition(".")[0] != "2":
            raise WindowError(
                f"a window needs pyglet 2, and this is {version}: run `pip install 'pyglet<3'`"
            )
        advice = "Without a display, use a browser: add --web, or web=True in Python"
        if sys.platform == "linux" and not os.environ.get("DISPLAY"):
            raise WindowError(f"a window needs a display, and DISPLAY is not set. {advice}")
        self._link = link = _Link((title, width, height), self._input)
        self.close = weakref.finalize(self, link.close)
        try:
            event = self._input.next_event(_OPEN_SECONDS)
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
    def frames(self) -> int:
        return self._link.frames

    @property
    def draw_seconds(self) -> float:
        return self._link.draw_seconds

    def show(self, picture: np.ndarray, text: str = "", banner: str = "") -> None:
        link = self._link
        with Uninterrupted(), link.changed:  # a Ctrl-C could leave the lock held
            link.scene = picture.copy(), text, banner
            link.changed.notify_all()
