"""Screens behind VNC servers, as a batch."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.core.batch import Batch
from batchenv.core.calls import expect_per_row
from batchenv.core.seeds import Seed, row_seeds
from batchenv.errors import (
    BatchEnvError,
    RemoteError,
    SpaceError,
    UsageError,
    number,
    per_second,
    whole_number,
)
from batchenv.remote import controls, events, stamps
from batchenv.remote.address import DEFAULT_PASSWORD, MAX_REMOTES, Address, parse_remotes
from batchenv.remote.connection import ConnectionSettings
from batchenv.remote.diagnostics import Diagnostics
from batchenv.remote.io_thread import IoThread
from batchenv.remote.keysyms import keysym
from batchenv.remote.local import LocalRemotes
from batchenv.remote.reconnector import Reconnector
from batchenv.remote.rfb.preferences import encodings_for
from batchenv.remote.rfb.wire import LONGEST_SIDE
from batchenv.remote.row import Row
from batchenv.remote.screen_rows import ScreenRows
from batchenv.system.extras import require
from batchenv.system.import_paths import PROVIDERS, call_func
from batchenv.system.sockets import is_loopback
from batchenv.types import Discrete, TensorType

DEFAULT_KEYS = ("up", "down", "left", "right", "z", "space")
_MAX_QUEUED_EVENTS = 1 << 17
_FIRST_FRAME_SECONDS = 1.0  # so that a first step is not masked only for being quick


class VNCEnv(Batch, changes=()):
    """A row for each remote. They run in real time, and a step never waits for them.

    The observation is the screen, as uint8 RGB, and all zeros while a row is masked. The action is
    a dict of what is held down: ``keys``, and with a pointer also ``pointer`` and ``buttons``.

    Args:
        remotes: ``"vnc://host:5900+15900,other:5901+15901?password=..."``, or a number of remotes
            to start here, each serving ``env_id``.
        env_id: The env that the rewarder is asked for. By default, the one that it has.
        keys: The keys that ``ac["keys"]`` stands for, by name, character or keysym.
        pointer: Whether actions move the pointer, which has ``buttons`` buttons.
        size: The frame's (width, height), by default the desktop's.
        password: Instead of the one in ``remotes``.
        fps: The pace that the rewarder is asked for. To pace the steps, use ``Throttle``.
        observer: Watch only: send no reset and no input.
        start_timeout: The seconds for connecting, by default 5 and 2 more for each remote.
        timeout: After this many seconds of silence, a remote counts as dead.
        replace_on_crash: End a lost remote's episode and reconnect, instead of raising.
        vnc_kwargs: ``encoding``, ``compress_level``, ``fine_quality_level`` (which turns JPEG on),
            ``subsample_level``, ``copy_rect`` and ``continuous``.
        server_kwargs: For remotes that are started here: ``synchronous``, ``low_dimensional``, and
            any arguments of the env.
        actions_via: ``"rfb"`` or ``"websocket"``.
        metadata_encoding: How the server draws its clock: ``"pixels"``, a QR code's box, or None.
    """

    _is_opaque = True
    _has_own_methods = True
    _local: LocalRemotes | None = None

    def __init__(
        self,
        remotes: str | int | None = None,
        env_id: str | None = None,
        keys: Sequence[str | int] = DEFAULT_KEYS,
        pointer: bool = False,
        *,
        buttons: int = 3,
        size: tuple[int, int] | None = None,
        password: str | None = None,
        seed: Seed = None,
        fps: float = 60,
        observer: bool = False,
        start_timeout: float | None = None,
        timeout: float = 10.0,
        replace_on_crash: bool = False,
        vnc_kwargs: Mapping[str, Any] | None = None,
        server_kwargs: Mapping[str, Any] | None = None,
        actions_via: str = "rfb",
        metadata_encoding: str | Mapping[str, Any] | None = "pixels",
        probe_key: str | int = stamps.PROBE_KEY,
        disable_action_probes: bool = False,
        ignore_clock_skew: bool = False,
        render_mode: str | None = None,
        copy: bool = True,
        clock: Callable[[], float] = time.time,
    ) -> None:
        for module in ("websockets", "Crypto"):
            require(module, "VNCEnv")
        self._codes = controls.key_codes(keys)
        whole_number("buttons", buttons, 1, 8)
        if actions_via not in ("rfb", "websocket") or render_mode not in (None, "rgb_array"):
            raise UsageError(
                "actions_via must be 'rfb' or 'websocket', and render_mode 'rgb_array' or None"
            )
        stamps.reader_for(metadata_encoding).close()
        encodings_for(vnc_kwargs or {}, True)
        size = None if size is None else check_size(size)
        self.render_mode, self._fps, self._observer = render_mode, per_second("fps", fps), observer
        self._replaces, self._news = replace_on_crash, threading.Event()
        self._rows: list[Row] = []
        probe = None if disable_action_probes or observer else keysym(probe_key)
        diagnostics = functools.partial(Diagnostics, probe, ignore_clock_skew)
        with contextlib.ExitStack() as undo:
            self.addresses, given = self._find(
                remotes,
                undo,
                lambda count: LocalRemotes(self._local_server(env_id, server_kwargs or {}), count),
            )
            if self._local and replace_on_crash:
                raise UsageError(
                    "remotes that are started here are not replaced; drop replace_on_crash"
                )
            choices = (given,) if self._local else (password, given, DEFAULT_PASSWORD)
            self.password: str = next(choice for choice in choices if choice is not None)
            if (actions_via == "websocket" or env_id) and self.addresses[0].rewarder_port is None:
                what = "env_id" if env_id else "actions_via='websocket'"
                raise UsageError(f"{what} needs a rewarder's port, as in +15900")
            settings = functools.partial(
                ConnectionSettings,
                self.password,
                env_id=env_id,
                fps=fps,
                observer=observer,
                timeout=number("timeout", timeout, 0.01),
                acts_by_websocket=actions_via == "websocket",
                metadata_encoding=metadata_encoding,
                clock=clock,
            )
            reconnectors = [
                Reconnector(
                    a,
                    settings(encodings_for(vnc_kwargs or {}, is_loopback(a.host))),
                    self._news.set,
                )
                for a in self.addresses
            ]
            self._io = IoThread()
            undo.callback(self._io.close)
            self._connect(reconnectors, seed, start_timeout)
            self._size = width, height = size or _common_size(reconnectors)
            if pointer and not width:
                raise UsageError("with no VNC port, a pointer needs size=(width, height)")
            shape = (height, width, 3) if self.addresses[0].vnc_port else (0, 0, 3)
            ac_space = controls.action_space(
                len(self._codes), (width, height) if pointer else None, buttons
            )
            self._rows = [
                Row(reconnector, self._codes, diagnostics, clock) for reconnector in reconnectors
            ]
            ob_space = TensorType(Discrete(256, "uint8"), shape)
            self._screens = ScreenRows(
                ob_space, ac_space, self._rows, self._news, self._local, observer, replace_on_crash
            )
            self._screens.has_frames = render_mode is not None
            super().__init__(self._screens, copy)
            self._held = undo.pop_all()

    def _find(
        self, remotes: str | int | None, undo: contextlib.ExitStack, start: Callable[[int], Any]
    ) -> tuple[list[Address], str | None]:
        remotes = os.environ.get("GYM_VNC_REMOTES", 1) if remotes is None else remotes
        if isinstance(remotes, str) and not (remotes.isascii() and remotes.isdigit()):
            return parse_remotes(remotes)
        if isinstance(remotes, list | tuple):
            raise UsageError("remotes must be one string, with commas between the addresses")
        count = int(remotes) if isinstance(remotes, str) else remotes
        self._local = undo.enter_context(start(whole_number("remotes", count, 1, MAX_REMOTES)))
        return self._local.addresses, self._local.password

    def _local_server(self, env_id: str | None, options: Mapping[str, Any]) -> Callable[..., Any]:
        """What builds one local remote, given its password."""
        if env_id is None:
            raise UsageError("to start remotes here, give env_id; to reach one, give its address")
        return functools.partial(call_func, PROVIDERS["vnc server"], id=env_id, **options)

    def _connect(
        self, reconnectors: list[Reconnector], seed: Seed, start_timeout: float | None
    ) -> None:
        seconds = 2 * len(reconnectors) + 5 if start_timeout is None else start_timeout
        seconds = number("start_timeout", seconds, 0.01)
        seeds = row_seeds(seed, len(reconnectors))
        for reconnector, row_seed in zip(reconnectors, seeds, strict=True):
            self._io.start(reconnector.run(row_seed, seconds, self._replaces))
        opened = [reconnector.opened for reconnector in reconnectors]
        concurrent.futures.wait(opened, seconds + 5, concurrent.futures.FIRST_EXCEPTION)
        for row, future in sorted(enumerate(opened), key=lambda pair: not pair[1].done()):
            error = (
                future.exception()
                if future.done()
                else RemoteError(f"{reconnectors[row].address} is stuck")
            )
            if isinstance(error, RemoteError):
                raise type(error)(
                    error.message + (self._local.why_it_stopped(row) if self._local else ""), [row]
                )
        deadline = time.monotonic() + _FIRST_FRAME_SECONDS
        for connection in [each.connection for each in reconnectors if each.address.vnc_port]:
            while not (connection.screen.is_complete or connection.failure):
                if not self._wait(deadline - time.monotonic()):
                    return

    def _wait(self, seconds: float) -> bool:
        has_news = seconds > 0 and self._news.wait(seconds)
        self._news.clear()
        return has_news

    def _callmethod(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        expect_per_row(args, kwargs, self.num)
        return super()._callmethod(method, args, kwargs)

    def send_events(self, lists: Sequence[Sequence[Any]]) -> list[None]:
        """Queue raw events for each row. The next ``act`` sends them after its own."""
        checked = []
        for index, (row, given) in enumerate(zip(self._rows, lists, strict=True)):
            try:
                checked.append(self._checked(row, given))
            except BatchEnvError as error:
                raise SpaceError(error.message, [index]) from None
        for row, given, these in zip(self._rows, lists, checked, strict=True):
            row.queued += these
            row.peeks_next |= len(these) < len(given)
        return [None] * self.num

    def _checked(self, row: Row, given: Sequence[Any]) -> list[events.Event]:
        if not isinstance(given, list | tuple):
            raise UsageError(f"each row needs a list of events; got {given!r:.80}")
        these = [events.read_event(event) for event in given if event is not events.PeekReward]
        if these and self._observer:
            raise UsageError("an observer sends no input")
        if len(row.queued) + len(these) > _MAX_QUEUED_EVENTS:
            raise UsageError(f"one step takes at most {_MAX_QUEUED_EVENTS:,} events")
        if row.connection.rewarder is None and any(
            isinstance(e, events.JoystickEvent) for e in these
        ):
            raise UsageError("a joystick needs a rewarder's port, as in +15900")
        return these

    def current_action(self) -> list[dict[str, np.ndarray]]:
        """For each row, the action that leaves its keys and pointer as the last one did."""
        return [row.current_action(self.ac_space) for row in self._rows]

    def type_text(self, texts: Sequence[str]) -> list[None]:
        """Queue each row's text, to be typed by the next ``act``."""
        each = zip(self._rows, map(events.typed, texts), strict=True)
        return self.send_events(
            [events.with_shift(x) if row.connection.needs_shift else x for row, x in each]
        )

    def extend_step(self, seconds: Sequence[float] = (0,)) -> list[bool]:
        """Add what has arrived since to the current step, having waited up to ``seconds`` for
        anything to arrive. It sends nothing, and gives which rows are masked."""
        self._wait(min(seconds))
        self._screens.extend()
        return [row.is_masked for row in self._rows]

    def get_keysyms(self) -> list[list[int]]:
        return [list(self._codes) for _ in self._rows]

    def get_size(self) -> list[tuple[int, int]]:
        return [self._size] * self.num

    def get_tps(self) -> list[float]:
        return [self._fps] * self.num

    def _release(self) -> None:
        super()._release()
        with self._held:
            for row in self._rows:
                row.release()


def check_size(size: Any) -> tuple[int, int]:
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise UsageError(f"size must be (width, height); got {size!r}")
    width, height = (whole_number("a side", side, 1, LONGEST_SIDE) for side in size)
    return width, height


def _common_size(reconnectors: list[Reconnector]) -> tuple[int, int]:
    sizes = [reconnector.connection.size for reconnector in reconnectors]
    for row, size in enumerate(sizes):
        if size != sizes[0]:
            raise SpaceError(
                f"{reconnectors[row].address} is {size[0]}x{size[1]}, but the first remote is "
                f"{sizes[0][0]}x{sizes[0][1]}; give size=(width, height) to cut or pad them all",
                [row],
            )
    return sizes[0]
