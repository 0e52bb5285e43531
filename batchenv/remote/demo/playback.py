"""Reads a demonstration: its input, its episodes, and its screen at any time."""

from __future__ import annotations

import collections
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.errors import ProtocolError, RecordingError, RemoteError
from batchenv.remote.demo import session
from batchenv.remote.demo.fbs import FbsFile
from batchenv.remote.demo.rewards_file import read_rewards
from batchenv.remote.events import KeyEvent, PointerEvent
from batchenv.remote.rewarder import messages
from batchenv.remote.rfb import client, server, wire
from batchenv.remote.rfb.decoders import Canvas
from batchenv.remote.rfb.pixels import PixelFormat
from batchenv.remote.screen import FrameBuffer
from batchenv.remote.stamps import StampReader


@dataclass
class Span:
    """When an episode ran, and its rewards with their times."""

    id: int
    start: float
    stop: float = math.inf
    truncated: bool = False
    rewards: list[tuple[float, float]] = field(default_factory=list)


def _viewer_messages(file: FbsFile, has_password: bool) -> tuple[list[tuple[float, Any]], str]:
    """What the viewer said and when, and why the rest cannot be read, if so."""

    def steps() -> wire.Steps[None]:
        minor = yield from wire.read_version("viewer")
        # Skip its choice of security, its answer to the challenge, and ClientInit.
        yield (1 if minor > 3 else 0) + (16 if has_password else 0) + 1
        yield from server.read_messages()

    parser, found = wire.Parser(steps()), []
    try:
        for time, data in file:
            for message in parser.feed(data):
                found.append((time, message))
    except RemoteError as error:
        return found, error.message
    return found, ""


def _episodes(path: Path) -> list[Span]:
    episodes: dict[int, Span] = {}
    source = None  # a broadcast is there once for each connection through the proxy
    for line in read_rewards(path) if path.exists() else ():
        if not line["from_rewarder"]:
            continue
        try:
            message = messages.parse(json.dumps(line["message"]))
        except ProtocolError as error:
            raise RecordingError(f"{path} is damaged: the rewarder{error.message[2:]}") from None
        if message.method not in (messages.DESCRIBE, messages.REWARD) or message.episode is None:
            continue
        source = line.get("connection", 0) if source is None else source
        if line.get("connection", 0) != source:
            continue
        id, time, body = message.episode, line["timestamp"], message.body
        newest = episodes[next(reversed(episodes))] if episodes else None
        if newest is not None and id > newest.id and newest.stop == math.inf:
            newest.stop, newest.truncated = time, True
        is_play = message.method == messages.REWARD or body["env_state"] == messages.RUNNING
        if is_play and (newest is None or id > newest.id):
            episodes[id] = Span(id, time)
        if message.method == messages.REWARD and id in episodes and episodes[id].stop == math.inf:
            episodes[id].rewards.append((time, body["reward"]))
            if body["done"]:
                episodes[id].stop = time
                episodes[id].truncated = bool(body["info"].get("TimeLimit.truncated"))
    return list(episodes.values())


class Demo:
    """``start`` is when the first whole frame had come; ``size`` is ``None`` if none ever did."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        viewer, self._server = (
            FbsFile(directory / name) for name in (session.CLIENT, session.SERVER)
        )
        # Universe's files do not say whether they hold a response, so the better reading wins.
        ways = (
            [viewer.header["authenticated"]] if "authenticated" in viewer.header else [True, False]
        )
        readings = [_viewer_messages(viewer, bool(way)) for way in ways]
        said, fault = max(readings, key=lambda reading: (not reading[1], len(reading[0])))
        if fault:
            raise RecordingError(f"{viewer.path} is damaged: {fault}")
        self.inputs = [pair for pair in said if isinstance(pair[1], KeyEvent | PointerEvent)]
        self._formats = [pair for pair in said if isinstance(pair[1], PixelFormat)]
        self._screen = FrameBuffer(StampReader())
        self._updates = self._decode()
        self.start, self._next = math.inf, next(self._updates, math.inf)
        while not self._screen.is_complete and self._next < math.inf:
            self.start, self._next = self._next, next(self._updates, math.inf)
        self.size = self._screen.size if self._screen.is_complete else None
        last_chunk = collections.deque(self._server, maxlen=1)
        self.stop = last_chunk[0][0] if last_chunk else -math.inf
        if self._server.stop is not None:  # which is by another clock than the chunks' times
            self.stop = max(self.stop, self._server.stop, *(time for time, _ in said[-1:]))
        if viewer.stop is None and self._server.stop is not None:
            self.stop = min(self.stop, said[-1][0] if said else -math.inf)  # it was cut
        episodes = _episodes(directory / session.REWARDS) or [Span(0, self.start)]
        self.episodes = [e for e in episodes if e.stop > self.start and e.start < self.stop]

    def _decode(self) -> Iterator[float]:
        """Gives each update's time, and shows that update when it is next advanced."""
        formats, now = collections.deque(self._formats), 0.0

        def steps() -> wire.Steps[None]:
            yield 12
            if (yield from wire.unpack("I")) == (wire.VNC_SECURITY,):
                yield 20
            desktop = yield from client.read_desktop()
            canvas = Canvas(desktop.width, desktop.height, PixelFormat())
            own: bytes | None = desktop.pixel_format
            while True:
                (kind,) = yield 1
                # Each file rounds its own times, and a viewer sets a format before it asks.
                while formats and formats[0][0] <= now + 0.002:
                    canvas.format, own = formats.popleft()[1].expect_true_colour(), None
                if own is not None and kind == 0:
                    canvas.format, own = PixelFormat.read(own).expect_true_colour(), None
                if isinstance(
                    update := (yield from client.read_message(kind, canvas)), client.Updated
                ):
                    yield canvas.frame, update

        parser = wire.Parser(steps())
        try:
            for now, data in self._server:
                for frame, update in parser.feed(data):
                    yield now
                    self._screen.publish(frame, update, 0, now)
        except RemoteError as error:
            raise RecordingError(f"{self._server.path} is damaged: {error.message}") from None

    def look(self, time: float, out: np.ndarray) -> None:
        """Update ``out`` to the screen at ``time``. Calls must come in order of time."""
        while self._next <= time:
            self._next = next(self._updates, math.inf)
        self._screen.take(out)
