"""The computer behind one row: a program on a desktop of its own, or a VNC server's screen."""

from __future__ import annotations

import contextlib
import math
import secrets
import tempfile
import threading
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.errors import ClosedError, EnvError, NoMethodError
from batchenv.remote.computer.actions import Action, Click, Hand, Type
from batchenv.remote.connection import Connection
from batchenv.remote.desktop.activity import Activity
from batchenv.remote.desktop.output import Output
from batchenv.remote.desktop.program import fate
from batchenv.remote.desktop.x11 import XConnection
from batchenv.remote.desktop.x_input import XInput
from batchenv.remote.desktop.xvnc import Command, XDesktop, read_command
from batchenv.remote.events import Event, with_shift

POLL_SECONDS = 0.008
START_SECONDS = 60.0
_READY_SECONDS = 0.25  # for which a new program's screen must be still
_BUSY_SECONDS = 2.0  # for which typing waits for a program that is never idle
# Programs take a second click for a double click if it is nearer to the first than about this.
_DOUBLE_CLICK_SECONDS, _DOUBLE_CLICK_PIXELS = 0.6, 8
_ANSWER_SECONDS = 30.0


@dataclass
class Episode:
    """What ``setup`` and ``check`` are given. They may keep their own attributes on it.

    ``home`` is a new directory, which is the program's home and is deleted afterwards. ``options``
    are those of a ``reset``. ``screen`` and ``answer`` are the last screen, and what ``Done`` said.
    """

    home: Path
    seed: int
    row: int
    options: dict[str, Any]
    task: str = ""
    screen: np.ndarray | None = field(default=None, repr=False)
    answer: Any = None
    actions: int = 0
    _machine: Any = field(default=None, repr=False)

    def evaluate(self, expression: str) -> Any:
        """The value of some JavaScript, in a task that is a page."""
        return self._machine.evaluate(expression)


class Machine:
    """One thread at a time uses it. ``stopping`` cuts its waits short."""

    size: tuple[int, int]
    screen: np.ndarray  # as of the last `settle`
    has_quit = False  # whether the agent has closed a browser, which leaves nothing to check

    def __init__(self, size: tuple[int, int]) -> None:
        self.size = size
        self.hand = Hand(size[0] - 1, size[1] - 1)
        self.stopping = threading.Event()
        self._last_click = -math.inf, 0, 0  # its time and its place

    def new_home(self) -> Path:
        """End the last episode, and give the directory of the next."""
        raise NotImplementedError

    def begin(self, episode: Episode) -> None:
        """Return when the episode can be played."""
        raise NotImplementedError

    def send(self, events: Sequence[Event]) -> None:
        """Return when they have arrived."""
        raise NotImplementedError

    def look(self) -> np.ndarray:
        """The screen, as ``as_rgb`` takes it."""
        raise NotImplementedError

    def as_rgb(self, pixels: np.ndarray) -> np.ndarray:
        return pixels

    def is_busy(self) -> bool:
        return False

    def is_over(self) -> bool:
        """Whether the task has ended by itself. It raises if the program has crashed."""
        return False

    def evaluate(self, expression: str) -> Any:
        raise NoMethodError("only a task that is a page can evaluate JavaScript")

    def end_program(self) -> None:
        pass

    def close(self) -> None:
        pass

    def pause(self, seconds: float) -> None:
        if self.stopping.wait(seconds):
            raise ClosedError("the step was abandoned")

    def perform(self, action: Action) -> None:
        script = action._script(self.hand)
        if isinstance(action, Click):
            then, x, y = self._last_click
            if max(abs(self.hand.x - x), abs(self.hand.y - y)) <= _DOUBLE_CLICK_PIXELS:
                self.pause(max(then + _DOUBLE_CLICK_SECONDS - time.monotonic(), 0))
        for part in script:
            if isinstance(part, int | float):
                self.pause(part)
            elif part:
                self.send(part)
        if isinstance(action, Click):
            self._last_click = time.monotonic(), self.hand.x, self.hand.y

    def settle(self, quiet: float, limit: float) -> bool:
        """Wait until the screen has been still, and the program idle, for ``quiet`` seconds; and
        give whether that came within ``limit``. Going back to a picture that has been seen is no
        change, so a cursor may blink at any rate. A program that is never idle is judged by its
        screen alone, after half the limit."""
        start = calm_since = time.monotonic()
        seen: set[int] = set()
        while True:
            now = time.monotonic()
            pixels = self.look()
            if (checksum := zlib.crc32(pixels.data)) not in seen:
                seen.add(checksum)
                calm_since = time.monotonic()
            elif now - start < limit / 2 and self.is_busy():
                calm_since = time.monotonic()
            has_settled = now - calm_since >= quiet
            if has_settled or now - start >= limit:
                self.screen = self.as_rgb(pixels)
                return has_settled
            self.pause(POLL_SECONDS)


class LocalMachine(Machine):
    """An X server of its own, whose programs a subclass starts."""

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__(size)
        self._output = Output([])
        self._activity: Activity | None = None
        with contextlib.ExitStack() as stack:
            self._desktop = XDesktop(size, "127.0.0.1", 0, secrets.token_urlsafe(6), cursor=False)
            stack.callback(self._desktop.close)
            self._x = XConnection(self._desktop.display, self._desktop.cookie)
            stack.callback(self._x.close)
            self._input = XInput(self._x, self._wait_for_program)
            self._held = stack.pop_all()

    def _launch(self, command: Sequence[str], seed: int, **options: Any) -> None:
        self._output.close()
        self._output = Output(self._desktop.launch(command, seed, **options))
        assert self._desktop.program is not None and self._desktop.server is not None
        # A program that sleeps may only be waiting for the X server, which has yet to get a core.
        self._activity = Activity(self._desktop.program.pid, self._desktop.server.pid)

    def _wait_for_program(self) -> None:
        self.pause(0)
        if self._activity is not None:
            self._activity.wait_until_calm(_BUSY_SECONDS)

    def _wait_for(self, has_come: Callable[[], bool], otherwise: str) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not has_come():
            if time.monotonic() > deadline:
                raise EnvError(f"{otherwise} after {START_SECONDS:g} s")
            self.pause(POLL_SECONDS)

    def _let_go(self) -> None:
        self.hand = Hand(self.size[0] - 1, self.size[1] - 1)
        self._input.reset(self.hand.x, self.hand.y)

    def _expect_running(self, when: str = "") -> None:
        self._output.read()  # or a program that prints much would be held up
        if (status := self._desktop.exit_status()) is not None:
            raise EnvError(f"the program {fate(status)}{when}{self._output.last_words()}")

    def send(self, events: Sequence[Event]) -> None:
        if not self._x.has_focus():  # its window has closed, and there is no window manager
            self._x.focus_newest_window()
        self._input.send(events)

    def perform(self, action: Action) -> None:
        is_locked = isinstance(action, Type) and self._x.sync()
        if is_locked:  # text is typed as it is given
            self._input.toggle_caps_lock()
        super().perform(action)
        if is_locked:
            self._input.toggle_caps_lock()

    def look(self) -> np.ndarray:
        self._output.read()
        return self._x.pixels()

    def as_rgb(self, pixels: np.ndarray) -> np.ndarray:
        return np.dstack([pixels[..., channel] for channel in (2, 1, 0)])

    def is_busy(self) -> bool:
        return self._activity is not None and self._activity.is_busy()

    def end_program(self) -> None:
        self._desktop.end_program()

    def close(self) -> None:
        self._output.close()
        self._held.close()


class ProgramMachine(LocalMachine):
    """Each episode runs the command anew."""

    def __init__(
        self, command: Command | Callable[[Episode], Command], size: tuple[int, int]
    ) -> None:
        super().__init__(size)
        self._command = command

    def new_home(self) -> Path:
        return self._desktop.new_home()

    def begin(self, episode: Episode) -> None:
        command = read_command(self._command(episode) if callable(self._command) else self._command)
        self._let_go()
        self._wait_for(lambda: not self._x.windows(), "the last episode's window is still there")
        self._launch(command, episode.seed, cwd=episode.home)

        def has_window() -> bool:
            self._expect_running(" before it was ready")
            return bool(self._x.windows())

        self._wait_for(has_window, f"{command[0]} has shown no window")
        self.settle(_READY_SECONDS, 5.0)
        self._x.focus_newest_window()
        self.settle(_READY_SECONDS / 4, 1.0)
        self._expect_running(" before it was ready")

    def is_over(self) -> bool:
        if self._desktop.exit_status() == 0:
            return True
        self._expect_running()
        return False


class VncMachine(Machine):
    """The screen is whatever the server has. Only ``setup`` can change that between episodes."""

    def __init__(self, connection: Connection, size: tuple[int, int]) -> None:
        super().__init__(size)
        self._connection = connection
        self._frame = np.zeros((size[1], size[0], 3), np.uint8)
        self._home: tempfile.TemporaryDirectory[str] | None = None
        connection.screen.take(None)  # so that the next take is of the whole screen

    def new_home(self) -> Path:
        self.close()
        self._home = tempfile.TemporaryDirectory(prefix="batchenv-episode-")
        return Path(self._home.name)

    def begin(self, episode: Episode) -> None:
        self.hand.buttons = 0
        self.send([self.hand.go(None, None)])
        self.settle(_READY_SECONDS, 5.0)

    def send(self, events: Sequence[Event]) -> None:
        connection = self._connection
        self.look()
        connection.send(with_shift(events) if connection.needs_shift else events)
        connection.ask_for_a_pixel()  # which the server can only answer after those
        deadline = time.monotonic() + _ANSWER_SECONDS
        while not (self._take() and connection.screen.is_complete):
            if time.monotonic() > deadline:
                raise EnvError(f"{connection.address} has not answered in {_ANSWER_SECONDS:g} s")
            self.pause(POLL_SECONDS / 4)

    def _take(self) -> int:
        if (failure := self._connection.failure) is not None:
            raise type(failure)(failure.message)
        return self._connection.screen.take(self._frame).updates

    def look(self) -> np.ndarray:
        self._take()
        return self._frame

    def as_rgb(self, pixels: np.ndarray) -> np.ndarray:
        return pixels.copy()

    def close(self) -> None:
        if self._home is not None:
            self._home.cleanup()
