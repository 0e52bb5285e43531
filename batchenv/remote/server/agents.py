"""The rewarder's server: who is connected, who may act, and what all are told."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import logging
import socket
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from batchenv.errors import BatchEnvError
from batchenv.remote.events import Event, read_event
from batchenv.remote.io_thread import IoThread, call_soon
from batchenv.remote.rewarder import messages
from batchenv.remote.rewarder.listener import is_observer, reject, serve_websockets
from batchenv.remote.rewarder.messages import Message
from batchenv.system.extras import require

_log = logging.getLogger("batchenv.server")
_MAX_UNSENT_BYTES = 1 << 22  # to one client, which is then dropped
_MAX_REQUESTS = 64


class Status(NamedTuple):
    """Which env is running, and in which episode."""

    env_id: str | None
    env_state: str | None
    episode_id: int
    fps: float


class Agent:
    """One accepted connection."""

    def __init__(self, websocket: Any, clock: Callable[[], float]) -> None:
        self.websocket, self.compose = websocket, messages.Composer(clock)
        self.is_observer, self.is_active = is_observer(websocket), False
        self._write = require("websockets.asyncio.server", "a rewarder").broadcast

    def tell(self, method: str, body: dict[str, Any], **headers: Any) -> None:
        """It never waits."""
        transport = self.websocket.transport
        if transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
            transport.abort()
        else:
            self._write([self.websocket], self.compose(method, body, **headers)[1])


class AgentReset(NamedTuple):
    agent: Agent
    message: Message
    arrived: float


class AgentConn:
    """Pings are answered at once, on the I/O thread. Resets wait in ``requests`` for the
    controller, which ``wake`` calls on. ``on_input`` gets the active agent's events, with an
    event of ``None`` when it leaves."""

    def __init__(
        self,
        io: IoThread,
        listener: socket.socket,
        password: str,
        status: Status,
        wake: Callable[[], None],
        on_input: Callable[[Hashable, Event | None], None],
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.requests: collections.deque[AgentReset] = collections.deque()
        self._loop, self._wake, self._on_input, self._clock = io.loop, wake, on_input, clock
        self._agents: list[Agent] = []
        self._described = status  # as the clients have been told it, which may lag
        self._idle_since: float | None = time.monotonic()
        self.task = io.start(serve_websockets(listener, password, self._attend, clock))

    @property
    def idle_seconds(self) -> float:
        """For how long no client that has spoken has been connected."""
        since = self._idle_since
        return 0.0 if since is None else time.monotonic() - since

    def broadcast(self, method: str, body: dict[str, Any], episode: int) -> float:
        """From any thread. Gives the message's ``sent_at``."""
        sent_at = self._clock()
        call_soon(self._loop, self._tell_all, method, body, episode, sent_at)
        return sent_at

    def describe(self, status: Status) -> float:
        call_soon(self._loop, setattr, self, "_described", status)
        return self.broadcast(messages.DESCRIBE, _description(status), status.episode_id)

    def _tell_all(self, method: str, body: dict[str, Any], episode: int, sent_at: float) -> None:
        for agent in self._agents:
            agent.tell(method, body, episode_id=episode, sent_at=sent_at)

    def reply(self, request: AgentReset, method: str, body: dict[str, Any], **headers: Any) -> None:
        headers["parent_message_id"] = request.message.id
        headers["parent_runtime"] = time.monotonic() - request.arrived
        call_soon(self._loop, lambda: request.agent.tell(method, body, **headers))

    async def _attend(self, websocket: Any) -> None:
        agent, status = Agent(websocket, self._clock), self._described
        agent.tell(messages.DESCRIBE, _description(status), episode_id=status.episode_id)
        self._agents.append(agent)
        refusal = None
        try:
            with contextlib.suppress(require("websockets", "a rewarder").ConnectionClosed):
                async for data in websocket:
                    if refusal := self._hear(agent, data):
                        break
                    await asyncio.sleep(0)  # one that floods must not starve the others
        finally:
            self._agents.remove(agent)
            self._on_input(agent, None)
            if agent.is_active and not any(other.is_active for other in self._agents):
                self._idle_since = time.monotonic()
        if refusal:
            _log.info("rejected a client: %s", refusal)
            await reject(websocket, agent.compose, refusal)

    def _hear(self, agent: Agent, data: str | bytes) -> str | None:
        """Gives the reason to reject it, if there is one."""
        if (
            not agent.is_active
            and not agent.is_observer
            and any(other.is_active and not other.is_observer for other in self._agents)
        ):
            return "another agent is active; disconnect it, or connect as an observer"
        try:
            message = messages.parse(data)
            events = (
                list(map(read_event, message.body["action"]))
                if message.method == messages.ACTION
                else []
            )
        except BatchEnvError as error:
            return f"the server cannot take this client: {error}"
        agent.is_active, self._idle_since = True, None
        if message.method == messages.PING:
            agent.tell(messages.PING_REPLY, {}, parent_message_id=message.id)
        elif message.method == messages.RESET:
            request = AgentReset(agent, message, time.monotonic())
            if agent.is_observer:  # Universe's ask too, and wait for an episode's id
                self.reply(request, messages.RESET_REPLY, {}, episode_id=self._described.episode_id)
            elif len(self.requests) >= _MAX_REQUESTS:
                return f"more than {_MAX_REQUESTS} resets are waiting"
            else:
                self.requests.append(request)
                self._wake()
        for event in () if agent.is_observer else events:
            self._on_input(agent, event)
        return None


def _description(status: Status) -> dict[str, Any]:
    return {"env_id": status.env_id, "env_state": status.env_state, "fps": status.fps}
