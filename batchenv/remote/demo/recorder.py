"""The two proxies, and the observer that totals each episode's score."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import logging
import os
import secrets
import time
from collections.abc import Callable
from typing import Any

from batchenv.errors import ProtocolError, RecordingError, UsageError
from batchenv.remote.address import Address, expect_safe
from batchenv.remote.connection import explain, open_websocket
from batchenv.remote.controls import NO_KEYS
from batchenv.remote.demo.session import Session
from batchenv.remote.demo.vnc_proxy import ProxiedViewer
from batchenv.remote.env import VNCEnv
from batchenv.remote.io_thread import IoThread
from batchenv.remote.rewarder import messages
from batchenv.remote.rewarder.listener import is_observer, reject, serve_websockets
from batchenv.remote.server.viewers import serve_viewers
from batchenv.system.files import prepare_directory
from batchenv.system.sockets import listen, reachable

_log = logging.getLogger("batchenv.server")
_CONNECT_SECONDS, _SILENT_SECONDS = 10.0, 40.0


class DemoRecorder(contextlib.AbstractContextManager):  # type: ignore[type-arg]
    """Viewers that connect to ``address`` are joined to ``upstream`` and recorded, each in a
    directory of its own. With ``is_bot``, the observer is such a viewer too. ``say`` is given a
    line for each recording and each episode."""

    def __init__(
        self,
        upstream: Address,
        password: str,
        directory: str | os.PathLike[str],
        listen_at: Address,
        is_bot: bool = False,
        say: Callable[[str], object] = _log.info,
    ) -> None:
        host = listen_at.host
        expect_safe(host, password)
        if upstream.vnc_port is None:
            raise UsageError(f"{upstream} has no VNC port, so there is nothing to record")
        self.upstream, self._password, self._say = upstream, password, say
        self._directory, self._id = prepare_directory(directory), secrets.token_hex(4)
        self._sessions: list[Session] = []
        self._numbers, self._connections = itertools.count(), itertools.count()
        self._described: dict[int, Any] = {}  # the newest describe on each connection
        self._failure: RecordingError | None = None
        self._score, self._observer = 0.0, None
        with contextlib.ExitStack() as undo:
            for_viewers = undo.enter_context(listen(host, listen_at.vnc_port or 0, "viewers"))
            for_agents = upstream.rewarder_port and undo.enter_context(
                listen(host, listen_at.rewarder_port or 0, "agents")
            )
            self._io = io = IoThread()
            undo.callback(io.close)
            viewers: list[Any] = []
            io.start(
                serve_viewers(for_viewers, lambda: ProxiedViewer(self, password, viewers), viewers)
            )
            self.address = Address(
                host,
                for_viewers.getsockname()[1],
                for_agents.getsockname()[1] if for_agents else None,
            )
            if for_agents:
                io.start(serve_websockets(for_agents, password, self._relay, time.time))
            else:  # with no observer to fail, a wrong address would show only when a viewer came
                VNCEnv(str(upstream), password=password).close()
            if for_agents or is_bot:
                near = Address(
                    reachable(host),
                    self.address.vnc_port if is_bot else None,
                    self.address.rewarder_port,
                )
                observer = VNCEnv(str(near), keys=[], password=password, observer=True, copy=False)
                self._observer = undo.enter_context(observer)
            self._held = undo.pop_all()

    def poll(self) -> None:
        """Total the rewards that have come, and raise if anything has failed."""
        if self._failure is not None:
            raise self._failure
        if self._observer is not None:
            self._observer.act(NO_KEYS)
            rew, _, first = self._observer.observe()
            self._score += float(rew[0])
            if first[0]:
                info = self._observer.get_info()[0]
                self._say(
                    f"episode {info.get('env_status.complete.episode_id')}: score {self._score:g}"
                )
                for skipped in info.get("env_status.skipped", ()):
                    self._say(f"episode {skipped['episode_id']}: score {skipped['reward']:g}")
                self._score = 0.0

    def fail(self, error: RecordingError) -> None:
        self._failure = self._failure or error

    def open_session(self, has_password: bool) -> Session:
        name = f"{int(time.time())}-{self._id}-{next(self._numbers)}"
        self._sessions.append(session := Session(self._directory / name, has_password))
        for connection, envelope in self._described.items():  # the episode that it joins
            self._write(session, envelope, True, connection)
        self._say(f"recording {session.directory}")
        return session

    def close_session(self, session: Session) -> None:
        self._sessions.remove(session)
        try:
            session.close()
        except RecordingError as error:
            self.fail(error)

    def _write(self, session: Session, envelope: Any, from_rewarder: bool, connection: int) -> None:
        try:
            session.rewards.write(envelope, from_rewarder, connection)
            if from_rewarder and envelope["method"] == messages.DESCRIBE:
                session.name_env(envelope["body"]["env_id"] or "")
        except RecordingError as error:
            self.fail(error)

    async def _relay(self, websocket: Any) -> None:
        connection, (host, _, port) = next(self._connections), self.upstream
        headers = {
            "authorization": messages.authorization(self._password),
            messages.OBSERVER_HEADER: str(is_observer(websocket)).lower(),
        }
        try:  # the client's messages wait unread meanwhile
            opening = open_websocket(host, port or 0, headers, _SILENT_SECONDS)
            upstream = await asyncio.wait_for(opening, _CONNECT_SECONDS)
        except Exception as error:
            reason = f"the proxy cannot reach {self.upstream} ({explain(error)})"
            await reject(websocket, messages.Composer(time.time), reason)
            return

        async def carry(source: Any, target: Any) -> None:
            with contextlib.suppress(Exception):  # either side has gone
                async for data in source:
                    self._note(data, source is upstream, connection)
                    await target.send(data)
            await target.close()

        try:
            await asyncio.gather(carry(websocket, upstream), carry(upstream, websocket))
        finally:
            self._described.pop(connection, None)
            upstream.transport.abort()

    def _note(self, data: str | bytes, from_rewarder: bool, connection: int) -> None:
        try:
            message = messages.parse(data)
        except ProtocolError:
            return  # whoever gets it will say so
        envelope = json.loads(data)
        if from_rewarder and message.method == messages.DESCRIBE:
            self._described[connection] = envelope
        for session in self._sessions:
            self._write(session, envelope, from_rewarder, connection)

    def __exit__(self, *exc_info: object) -> None:
        self._held.close()
        if self._failure is not None and exc_info[0] is None:
            raise self._failure
