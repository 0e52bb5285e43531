"""One whole remote: a program, its rewarder, and the loop that runs them."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable

from batchenv.errors import number
from batchenv.remote.address import Address, expect_safe
from batchenv.remote.io_thread import IoThread
from batchenv.remote.server.agents import AgentConn, Status
from batchenv.remote.server.controller import MAX_FPS, EnvController, Program
from batchenv.system.sockets import listen

_log = logging.getLogger("batchenv.server")


class Remote(contextlib.AbstractContextManager):  # type: ignore[type-arg]
    """Both ports listen, and the first episode has begun, once it is made. Port 0 is any free
    one."""

    def __init__(
        self,
        build: Callable[[IoThread], Program],
        host: str,
        password: str,
        rewarder_port: int = 0,
        fps: float = MAX_FPS,
        idle_timeout: float | None = None,
    ) -> None:
        expect_safe(host, password)
        fps, self._idle_timeout = number("fps", fps, 0.01, MAX_FPS), idle_timeout
        with contextlib.ExitStack() as undo:
            listener = undo.enter_context(listen(host, rewarder_port, "agents"))
            self._io = io = IoThread()
            undo.callback(io.close)
            self._program = program = undo.enter_context(contextlib.closing(build(io)))
            self.address = Address(host, program.vnc_port, listener.getsockname()[1])
            status = Status(program.env_id, None, 0, fps)
            self._agents = AgentConn(
                io, listener, password, status, program.wake.set, program.on_input
            )
            self._controller = EnvController(program, status, self._agents)
            self._controller.reset(program.env_id, fps)
            self._held = undo.pop_all()

    def run(self) -> None:
        """Until ``stop``, or until it has been idle for too long."""
        program = self._program
        while not program.stopping.is_set():
            program.wake.clear()
            self._controller.drain()
            if self._agents.task.done():
                self._agents.task.result()
            if self._idle_timeout is not None and self._agents.idle_seconds > self._idle_timeout:
                _log.warning("no client has been active for %g s; stopping", self._idle_timeout)
                return
            if not program.stopping.is_set():
                program.tick(self._controller)

    def stop(self) -> None:
        """From any thread."""
        self._program.stopping.set()
        self._program.wake.set()

    def __exit__(self, *exc_info: object) -> None:
        self._held.close()
