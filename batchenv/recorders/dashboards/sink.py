"""Where panes go, and the threads that keep a slow dashboard from holding up training."""

from __future__ import annotations

import collections
import logging
import tempfile
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.recorders.encoder import Encoder, Settings

_log = logging.getLogger("batchenv")
_MOST_POSTS, _MOST_BYTES = 10_000, 1 << 28  # that wait for one sink; more are dropped
_CLOSE_SECONDS = 10.0
_VIDEO_FPS = 30


class VideoFile:
    """A file as it is now, since its owner may replace it before it is posted."""

    def __init__(self, path: Path) -> None:
        self.name, self.nbytes = path.name, path.stat().st_size
        if self.nbytes > _MOST_BYTES:
            raise ValueError(f"it is over the limit of {_MOST_BYTES:,} bytes")
        self.data = path.read_bytes()


class Sink:
    """Each method shows a value in the pane called ``pane``, which it opens on first use."""

    def line(self, pane: str, step: float, value: float, trace: str | None = None) -> None:
        raise NotImplementedError

    def stacked_line(self, pane: str, step: float, values: dict[str, float]) -> None:
        raise NotImplementedError

    def heatmap(self, pane: str, step: float, matrix: np.ndarray) -> None:
        raise NotImplementedError

    def histogram(self, pane: str, step: float, values: np.ndarray) -> None:
        raise NotImplementedError

    def image(self, pane: str, step: float, picture: np.ndarray) -> None:
        raise NotImplementedError

    def video(self, pane: str, step: float, path: Path) -> None:
        raise NotImplementedError

    def text(self, pane: str, step: float, text: str) -> None:
        raise NotImplementedError

    def close(self) -> None:
        pass


class _Courier:
    """Takes posts to one sink. Whatever goes wrong there costs one warning."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._has_warned, self._is_open = sink, False, True
        self._posts: collections.deque[tuple[Any, ...]] = collections.deque()
        self._changed, self._bytes = threading.Condition(), 0
        self.thread = threading.Thread(target=self._work, name="batchenv-dashboard", daemon=True)
        self.thread.start()

    def warn(self, why: object) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%s misses some of what is logged, and training goes on: %s", self._sink, why
            )

    def add(self, kind: str, pane: str, step: float, value: Any, *more: Any) -> None:
        size = getattr(value, "nbytes", 0)
        with self._changed:
            if self._posts and (
                len(self._posts) >= _MOST_POSTS or self._bytes + size > _MOST_BYTES
            ):
                self.warn("it is too slow")
            else:
                self._posts.append((size, kind, pane, step, value, *more))
                self._bytes += size
                self._changed.notify()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._posts or not self._is_open)
                size, kind, *arguments = self._posts.popleft() if self._posts else (0, "close")
                self._bytes -= size
            try:
                self._deliver(kind, arguments)
            except Exception as error:
                self.warn(error)
            if kind == "close":
                return

    def _deliver(self, kind: str, arguments: list[Any]) -> None:
        if kind != "video" or not isinstance(frames := arguments[2], np.ndarray | VideoFile):
            getattr(self._sink, kind)(*arguments)
            return
        with tempfile.TemporaryDirectory() as directory:
            if isinstance(frames, VideoFile):
                (path := Path(directory, frames.name)).write_bytes(frames.data)
            else:
                path = Path(directory, "video.mp4")
                encoder = Encoder(path, Settings("mp4", _VIDEO_FPS, {}), frames[0])
                for frame in frames:
                    encoder.write(frame)
                encoder.close()
            self._sink.video(arguments[0], arguments[1], path)

    def stop(self) -> None:
        with self._changed:
            self._is_open = False
            self._changed.notify()


class Dashboards:
    """``post`` names a method of ``Sink``, and never waits. ``close`` waits up to 10 s."""

    def __init__(self, sinks: Sequence[Sink]) -> None:
        self._couriers = list(map(_Courier, sinks))
        self.close = weakref.finalize(self, _close, self._couriers)

    def post(self, kind: str, pane: str, step: float, value: Any, *more: Any) -> None:
        for courier in self._couriers:
            courier.add(kind, pane, step, value, *more)


def _close(couriers: list[_Courier]) -> None:
    deadline = time.monotonic() + _CLOSE_SECONDS
    for courier in couriers:
        courier.stop()
    for courier in couriers:
        if courier.thread is not threading.current_thread():
            courier.thread.join(max(deadline - time.monotonic(), 0))
        if courier.thread.is_alive():
            courier.warn("it was still behind at the end")
