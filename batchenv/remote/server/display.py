"""Shows frames to VNC viewers."""

from __future__ import annotations

import socket
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from batchenv.remote.events import Event
from batchenv.remote.io_thread import IoThread, call_soon
from batchenv.remote.rfb import encoders
from batchenv.remote.rfb.client import Desktop
from batchenv.remote.rfb.pixels import PixelFormat
from batchenv.remote.rfb.server import Encodings, Request
from batchenv.remote.rfb.wire import Rect, bounding
from batchenv.remote.server.viewers import Viewer, serve_viewers


class Display:
    """Each viewer gets the newest frame when it asks, and has at most one update on its way. So a
    slow one sees fewer frames, and holds nothing up."""

    def __init__(
        self,
        io: IoThread,
        listener: socket.socket,
        password: str,
        frame: np.ndarray,
        name: str,
        on_input: Callable[[Hashable, Event | None], None],
    ) -> None:
        self.frame, self.name, self.on_input, self._loop = frame, name, on_input, io.loop
        self._viewers: list[_Watcher] = []
        self._is_due = False
        self.task = io.start(
            serve_viewers(listener, lambda: _Watcher(self, password, self._viewers), self._viewers)
        )

    def show(self, frame: np.ndarray) -> None:
        """From any thread. The frame has the first one's shape, and is never changed again."""
        self.frame = frame
        if self._viewers and not self._is_due:
            self._is_due = True
            call_soon(self._loop, self._answer_all)

    def _answer_all(self) -> None:
        self._is_due = False
        for viewer in list(self._viewers):
            viewer.answer()


class _Watcher(Viewer):
    def __init__(self, display: Display, password: str, viewers: list[Any]) -> None:
        super().__init__(password, viewers)
        self._display, self._encoder = display, encoders.UpdateEncoder()
        self._wanted: Rect | None = None
        self._owed: Rect | None = None  # to be sent whether it has changed or not
        self._has: np.ndarray | None = None  # what the viewer shows
        self._is_backed_up = False

    def on_admitted(self) -> None:
        height, width = self._display.frame.shape[:2]
        self.transport.set_write_buffer_limits(0)
        self.write(bytes(Desktop(width, height, bytes(PixelFormat()), self._display.name)))

    def on_message(self, message: Any) -> None:
        if isinstance(message, PixelFormat):
            self._encoder.format = message
            if message.is_mapped:
                self.write(message.colour_map())
        elif isinstance(message, Encodings):
            self._encoder.choose(message.codes)
        elif not isinstance(message, Request):
            self._display.on_input(self, message)
        else:
            height, width = self._display.frame.shape[:2]
            rect = message.rect.clipped(width, height)
            if rect.width and rect.height:
                self._wanted = bounding([rect, self._wanted or rect])
                if not message.incremental:
                    self._owed = bounding([rect, self._owed or rect])

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self.answer()

    def answer(self) -> None:
        frame, wanted, owed = self._display.frame, self._wanted, self._owed
        if wanted is None or self._is_backed_up or self.transport.is_closing():
            return
        if self._has is None:
            self._has = ~frame  # which differs everywhere
        rects = [] if owed == wanted else encoders.changes(self._has, frame, wanted)
        rects += [] if owed is None else [owed]
        if rects:
            self._wanted = self._owed = None
            self.write(self._encoder.update(frame, rects))
            for rect in rects:
                self._has[rect.slices] = frame[rect.slices]

    def pause_writing(self) -> None:
        self._is_backed_up = True

    def resume_writing(self) -> None:
        self._is_backed_up = False
        self.answer()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._display.on_input(self, None)
