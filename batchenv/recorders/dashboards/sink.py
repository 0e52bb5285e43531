"""Where panes go, and the threads that keep a slow dashboard from holding up training."""

from __future__ import annotations

import functools
import logging
import tempfile
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.recorders.encoder import Encoder, Settings
from batchenv.system.executor import SerialExecutor

_log = logging.getLogger("batchenv")
_MAX_POSTS, _MAX_BYTES = 10_000, 1 << 28  # that wait for one sink; more are dropped
_CLOSE_SECONDS = 10.0
_VIDEO_FPS = 30


class VideoFile:
    """A file as it is now, since its owner may replace it before it is posted."""

    def __init__(self, path: Path) -> None:
        self.name, self.nbytes = path.name, path.stat().st_size
        if self.nbytes > _MAX_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_BYTES:,} bytes")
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


class _SinkQueue:
    """Takes posts to one sink. Whatever goes wrong there costs one warning."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._has_warned = False
        self._is_open = True
        self.executor = SerialExecutor("batchenv-dashboard")

    def warn(self, why: object) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%s misses some of what is logged, and training goes on: %s", self._sink, why
            )

    def add(self, kind: str, pane: str, step: float, value: Any, *more: Any) -> None:
        size = getattr(value, "nbytes", 0)
        executor = self.executor
        is_full = executor.backlog >= _MAX_POSTS or executor.backlog_size + size > _MAX_BYTES
        if executor.backlog and is_full:
            self.warn("it is too slow")
        elif self._is_open:
            executor.submit(functools.partial(self._post, kind, [pane, step, value, *more]), size)

    def _post(self, kind: str, arguments: list[Any]) -> None:
        try:
            self._deliver(kind, arguments)
        except Exception as error:
            self.warn(error)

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
        self._is_open = False
        self.executor.submit(functools.partial(self._post, "close", []))
        self.executor.stop()


class Dashboards:
    """``post`` names a method of ``Sink``, and never waits. ``close`` waits up to 10 s."""

    def __init__(self, sinks: Sequence[Sink]) -> None:
        self._queues = list(map(_SinkQueue, sinks))
        self.close = weakref.finalize(self, _close, self._queues)

    def post(self, kind: str, pane: str, step: float, value: Any, *more: Any) -> None:
        for queue in self._queues:
            queue.add(kind, pane, step, value, *more)


def _close(queues: list[_SinkQueue]) -> None:
    deadline = time.monotonic() + _CLOSE_SECONDS
    for queue in queues:
        queue.stop()
    for queue in queues:
        if not queue.executor.join(deadline - time.monotonic()):
            queue.warn("it had not caught up when the logger closed")
