"""The agent's side of the rewarder protocol, with no I/O: text in, text out."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

from batchenv import profile
from batchenv.errors import ProtocolError, RefusedError
from batchenv.remote.events import Event
from batchenv.remote.rewarder import messages
from batchenv.remote.rewarder.buffer import RewardBuffer

_log = logging.getLogger("batchenv")
_PINGS = 10


class RewarderClient:
    """Fills ``buffer``, and measures ``skew``: bounds on the remote's clock less ours.

    Without an ``env_id`` it takes the one that the server describes. ``send`` is given each
    message.
    """

    def __init__(
        self,
        send: Callable[[str], None],
        clock: Callable[[], float],
        env_id: str | None,
        fps: float,
        observer: bool,
    ) -> None:
        self.buffer = RewardBuffer(adopts=observer)
        self.skew: tuple[float, float] | None = None
        self.env_id, self.is_accepted = env_id, False
        self._send, self._clock, self._compose = send, clock, messages.Composer(clock)
        self._fps, self._observer = fps, observer
        self._lock = threading.RLock()  # so that a reply is never matched with an older request
        self._reset_id: int | None = None
        self._due_reset: list[int | None] = []  # its seed, while the env's id is not known
        self._ping = (-1, 0.0)
        self._bounds: list[tuple[float, float]] = []
        self._newest_episode = 0

    def _say(self, method: str, body: dict[str, Any], **headers: Any) -> int:
        with self._lock:
            id, text = self._compose(method, body, **headers)
            self._send(text)
        return id

    def start(self, seed: int | None) -> None:
        self.calibrate()
        if not self._observer and self.env_id is None:
            self._due_reset = [seed]
        elif not self._observer:
            self._ask_for_reset(seed)

    def calibrate(self) -> None:
        self._bounds = []
        self._send_ping()

    def _send_ping(self) -> None:
        sent = self._clock()
        self._ping = self._say(messages.PING, {}), sent

    def reset(self, seed: int | None) -> None:
        with self._lock:
            self.buffer.request_reset()
            self._ask_for_reset(seed)

    def _ask_for_reset(self, seed: int | None) -> None:
        body = {"env_id": self.env_id, "seed": seed, "fps": self._fps}
        with self._lock:
            self._due_reset = []
            self._reset_id = self._say(messages.RESET, body, episode_id=self._newest_episode)

    def act(self, events: Sequence[Event]) -> None:
        for start in range(0, len(events), 4096):  # to stay within a message's limit
            action = [event.compile() for event in events[start : start + 4096]]
            self._say(messages.ACTION, {"env_id": self.env_id, "action": action})

    def receive(self, data: str | bytes) -> None:
        now = self._clock()
        message = messages.parse(data)
        method, body = message.method, message.body
        profile.incr("rewarder_protocol.messages")
        if not message.is_known:
            _log.debug("ignoring a rewarder's message of the unknown method %r", method)
            return
        profile.incr(f"rewarder_protocol.messages.{method}")
        with self._lock:
            if method in messages.OF_AN_EPISODE:
                self.buffer.push(message, now)
                self._newest_episode = max(self._newest_episode, message.episode or 0)
                if method == messages.DESCRIBE and self.env_id is None:
                    self.env_id = body["env_id"]
                if method == messages.DESCRIBE and self._due_reset:
                    self._ask_for_reset(self._due_reset[0])
            elif method == messages.RESET_REPLY and message.parent == self._reset_id:
                self._reset_id = None
                self.buffer.accept_reset(message.episode or 0)
            elif method == messages.PING_REPLY and message.parent == self._ping[0]:
                self._on_pong(message.sent_at - now, message.sent_at - self._ping[1])
            elif method == messages.CLOSE:
                raise RefusedError(f"its rewarder closed the connection: {body['message']!r:.500}")
            elif method == messages.ERROR:
                raise RefusedError(f"its rewarder refused a request: {body['message']!r:.500}")
            elif method in (messages.RESET, messages.ACTION):
                raise ProtocolError(f"it sent {method}, which only an agent sends")

    def _on_pong(self, low: float, high: float) -> None:
        self.is_accepted, self._ping = True, (-1, 0.0)
        self._bounds.append((low, high))
        if len(self._bounds) < _PINGS:
            self._send_ping()
            return
        lows, highs = zip(*self._bounds, strict=True)
        # A remote that rounds its clock to milliseconds can make the tightest bounds cross.
        self.skew = min(max(lows), min(highs)), max(max(lows), min(highs))
