"""Both sockets to one remote. A failure of either ends the two."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from batchenv.errors import MissingExtraError, ProtocolError, RefusedError, RemoteError
from batchenv.remote.address import Address
from batchenv.remote.events import Event, JoystickEvent
from batchenv.remote.io_thread import call_soon
from batchenv.remote.rewarder import messages
from batchenv.remote.rewarder.client import RewarderClient
from batchenv.remote.rfb.client import HEARTBEAT, Desktop, RfbClient, Updated, input_messages
from batchenv.remote.screen import FrameBuffer
from batchenv.remote.stamps import reader_for
from batchenv.system.extras import require

_CALIBRATION_SECONDS = 300.0
_GOODBYE_SECONDS = 0.5
_MAX_UNSENT_BYTES = 1 << 23


@dataclass(frozen=True)
class ConnectionSettings:
    password: str = field(repr=False)
    encodings: Sequence[int]
    env_id: str | None = None
    fps: float = 60
    observer: bool = False
    timeout: float = 10.0
    acts_by_websocket: bool = False
    metadata_encoding: Any = None
    clock: Callable[[], float] = time.time


def explain(error: BaseException) -> str:
    """Why a connection failed, in a few words."""
    if isinstance(error, RemoteError):
        return error.message
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower() if error.errno > 0 else str(error.strerror).lower()
    return str(error) or type(error).__name__


async def open_websocket(host: str, port: int, headers: dict[str, str], timeout: float) -> Any:
    client = require("websockets.asyncio.client", "a rewarder")

    class Direct(client.connect):  # type: ignore[misc,name-defined]
        def process_redirect(self, error: Exception) -> Exception:
            return error  # the password is for this address alone

    return await Direct(
        f"ws://{host}:{port}/",
        additional_headers=headers,
        proxy=None,
        compression=None,
        max_size=messages.MAX_BYTES,
        open_timeout=None,
        ping_interval=timeout / 2,
        ping_timeout=timeout / 2,
        close_timeout=_GOODBYE_SECONDS,
    )


class _VncSocket(asyncio.Protocol):
    def __init__(self, connection: Connection, settings: ConnectionSettings) -> None:
        self._connection, self._clock = connection, settings.clock
        self._client = RfbClient(settings.password, settings.encodings)
        self._counted = 0
        self.heard = time.monotonic()
        self.desktop: Desktop | None = None
        self.ended = asyncio.Event()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        connection, client = self._connection, self._client
        if connection.failure is not None:
            return
        try:
            for event in client.feed(data):
                if isinstance(event, bytes):
                    self.write(event)
                elif isinstance(event, Updated):
                    size, self._counted = client.consumed - self._counted, client.consumed
                    connection.screen.publish(client.canvas.frame, event, size, self._clock())
                    connection.on_news()
                else:
                    self.desktop = event
                    connection.progress.set()
        except Exception as error:
            connection.fail(error)
        self.heard = time.monotonic()

    def write(self, data: bytes) -> None:
        if self._connection.failure is not None:
            return
        self.transport.write(data)
        if self.transport.get_write_buffer_size() > _MAX_UNSENT_BYTES:
            self._connection.fail(RemoteError("its VNC server has stopped reading"))

    def connection_lost(self, error: Exception | None) -> None:
        self.ended.set()
        when = "during the handshake" if self.desktop is None else "and may have died"
        self._connection.fail(RemoteError(f"its VNC server closed the connection {when}"))


class Connection:
    """Made on the I/O thread, which also calls ``on_news``. ``send`` and ``reset`` are for any."""

    def __init__(
        self, address: Address, settings: ConnectionSettings, on_news: Callable[[], None]
    ) -> None:
        self.address, self._settings, self.on_news = address, settings, on_news
        self.failure: RemoteError | None = None
        self.screen = FrameBuffer(reader_for(settings.metadata_encoding))
        self.rewarder: RewarderClient | None = None
        self.progress, self._failed = asyncio.Event(), asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._vnc: _VncSocket | None = None
        self._websocket: Any = None
        self._writes: asyncio.Queue[str] = asyncio.Queue()
        self._unsent = 0
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def size(self) -> tuple[int, int]:
        return (0, 0) if self._vnc is None or self._vnc.desktop is None else self._vnc.desktop[:2]

    def fail(self, error: BaseException) -> None:
        if self.failure is None:
            kind = type(error) if isinstance(error, RemoteError) else RemoteError
            kind = RefusedError if isinstance(error, MissingExtraError) else kind
            text, password = explain(error), self._settings.password
            if isinstance(error, RefusedError) and len(password) > 3:  # it may quote what we sent
                ours, colon, theirs = text.partition(": ")
                text = ours + colon + theirs.replace(password, "***")
            self.failure = kind(f"{self.address}: {text}")
            self.progress.set()
            self._failed.set()
            self.on_news()

    async def open(self, seed: int | None, seconds: float) -> None:
        """Returns when both ports have let us in, or with ``failure`` set."""
        host, vnc_port, rewarder_port = self.address
        stage = ""

        async def until(is_done: Callable[[], object]) -> None:
            while self.failure is None and not is_done():
                self.progress.clear()
                await self.progress.wait()

        async def connect() -> None:
            nonlocal stage
            if vnc_port is not None:
                stage = "VNC"
                vnc = _VncSocket(self, self._settings)
                await self._loop.create_connection(lambda: vnc, host, vnc_port)
                self._vnc = vnc
                await until(lambda: vnc.desktop)
            if rewarder_port is not None and self.failure is None:
                stage = "rewarder"
                rewarder = await self._open_rewarder(host, rewarder_port, seed)
                await until(lambda: rewarder.is_accepted)

        try:
            await asyncio.wait_for(connect(), seconds)
        except asyncio.TimeoutError:
            fix = "Check the port, or raise start_timeout"
            self.fail(RemoteError(f"its {stage} port has not answered in {seconds:.3g} s. {fix}"))
        except OSError as error:
            fix = "Check the address, and that the server is running"
            self.fail(RemoteError(f"cannot reach its {stage} port ({explain(error)}). {fix}"))
        except Exception as error:
            self.fail(ProtocolError(f"its {stage} port does not speak that protocol ({error})"))

    async def _open_rewarder(self, host: str, port: int, seed: int | None) -> RewarderClient:
        settings = self._settings
        headers = {
            "authorization": messages.authorization(settings.password),
            messages.OBSERVER_HEADER: str(settings.observer).lower(),
        }
        self._websocket = await open_websocket(host, port, headers, settings.timeout)
        self.rewarder = rewarder = RewarderClient(
            lambda text: call_soon(self._loop, self._queue, text),
            settings.clock,
            settings.env_id,
            settings.fps,
            settings.observer,
        )
        self._tasks = [
            self._loop.create_task(work) for work in (self._listen(rewarder), self._talk())
        ]
        rewarder.start(seed)
        return rewarder

    def _queue(self, text: str) -> None:
        self._unsent += len(text)
        if self._unsent > _MAX_UNSENT_BYTES:
            self.fail(RemoteError("its rewarder has stopped reading"))
        else:
            self._writes.put_nowait(text)

    async def _talk(self) -> None:
        with contextlib.suppress(Exception):  # `_listen` hears why
            while True:
                await self._websocket.send(text := await self._writes.get())
                self._unsent -= len(text)

    async def _listen(self, rewarder: RewarderClient) -> None:
        try:
            while True:
                rewarder.receive(await self._websocket.recv())
                self.progress.set()
                self.on_news()
        except RemoteError as error:
            self.fail(error)
        except Exception as error:
            self.fail(RemoteError(f"its rewarder's connection ended ({error})"))

    async def watch(self) -> None:
        """Returns when the connection has failed. A still desktop sends nothing, so it is asked."""
        timeout, calibrated = self._settings.timeout, time.monotonic()
        asked: float | None = None
        while self.failure is None:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._failed.wait(), timeout / 8)
            now, vnc = time.monotonic(), self._vnc
            if vnc is None or now - vnc.heard < timeout / 2:
                asked = None
            elif asked is None or vnc.heard > asked:
                asked = now
                vnc.write(HEARTBEAT)
            elif now - asked > timeout / 2:
                fix = "If it is only slow, raise timeout"
                self.fail(RemoteError(f"its VNC server has been silent for {timeout:g} s. {fix}"))
            if self.rewarder is not None and now - calibrated > _CALIBRATION_SECONDS:
                calibrated = now
                self.rewarder.calibrate()

    @property
    def needs_shift(self) -> bool:
        """Whether the server is QEMU, which works out Shift only for letters."""
        desktop = self._vnc and self._vnc.desktop
        return bool(desktop and desktop.name.startswith("QEMU"))

    def send(self, events: Sequence[Event]) -> None:
        by_websocket = self._vnc is None or self._settings.acts_by_websocket
        others = [event for event in events if by_websocket or isinstance(event, JoystickEvent)]
        if others and self.rewarder is not None:
            self.rewarder.act(others)
        if self._vnc is not None and len(others) < len(events):
            data = input_messages(e for e in events if not isinstance(e, JoystickEvent))
            call_soon(self._loop, self._vnc.write, data)

    def ask_for_a_pixel(self) -> None:
        assert self._vnc is not None
        call_soon(self._loop, self._vnc.write, HEARTBEAT)

    async def close(self) -> None:
        """Lets what has been sent arrive first, such as the release of held keys."""
        is_healthy, vnc = self.failure is None, self._vnc
        try:
            await asyncio.sleep(0)
            self.fail(RemoteError("it was closed"))
            if vnc is not None and is_healthy:
                with contextlib.suppress(asyncio.TimeoutError, OSError):
                    vnc.transport.write_eof()
                    await asyncio.wait_for(vnc.ended.wait(), _GOODBYE_SECONDS)
            if self._websocket is not None and is_healthy:
                with contextlib.suppress(Exception):
                    while not self._writes.empty():
                        await self._websocket.send(self._writes.get_nowait())
                    await self._websocket.close()
        finally:
            for task in self._tasks:
                task.cancel()
            for end in (vnc, self._websocket):
                if end is not None:
                    end.transport.abort()
            self.screen.stamps.close()
