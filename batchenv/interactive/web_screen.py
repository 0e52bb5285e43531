"""A page in a browser as a screen.

Frames go down a WebSocket as PNGs, and keys and the mouse come up it. A browser says when it has
drawn each frame, and is sent the newest only while it is less than two behind. So a slow link drops
frames, and never builds up a queue.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import math
import os
import re
import sys
import time
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.errors import UsageError
from batchenv.interactive.key_names import key_name
from batchenv.interactive.screen import Buttons, Input, Screen, Web
from batchenv.pictures.convert import png
from batchenv.remote.io_thread import IoThread, call_soon
from batchenv.system.extras import require
from batchenv.system.sockets import is_loopback, listen
from batchenv.system.web_guard import PAGE_HEADERS, TOKEN_VARIABLE, expect_token, why_refused

_FILES = {
    "/": ("page.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/page.input.js": ("page.input.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_MAX_BROWSERS, _MAX_BEHIND, _LARGEST_MESSAGE = 8, 2, 1024
_STICK_AXES = 6
_RETURN_SECONDS = 10.0  # for which a page that was closed may come back, as it does when reloaded
# Where the names of a browser's keys are not among our spellings.
_BROWSER_KEYS = {
    "Backquote": "`",
    "Quote": "'",
    "NumpadEnter": "KP_ENTER",
    "NumpadAdd": "KP_ADD",
    "NumpadSubtract": "KP_SUBTRACT",
}
_QUIET = logging.Logger("batchenv.web", logging.CRITICAL)


class WebScreen(Screen):
    def __init__(self, title: str, web: Web, ends_when_left: bool) -> None:
        super().__init__()
        for module in ("websockets", "PIL"):
            require(module, "playing in a browser")
        host, port = _address_of(web)
        token = os.environ.get(TOKEN_VARIABLE)
        expect_token(host, token)
        listener = listen(host, port, "a browser")
        port = listener.getsockname()[1]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}/"
        self._ends_when_left = ends_when_left
        self._io = io = IoThread()
        self._server = _PageServer(title, token, self._input)
        io.start(self._server.serve(listener))
        self.close = weakref.finalize(self, _stop, io, listener, self._input)
        hint = "" if token is None else f", with ${TOKEN_VARIABLE} as the password"
        if is_loopback(host) and "SSH_CONNECTION" in os.environ:
            hint += f" (first: ssh -L {port}:127.0.0.1:{port} THIS_MACHINE)"
        print(f"Open {self.url}{hint}", file=sys.stderr, flush=True)

    @property
    def is_open(self) -> bool:
        return self._io.close.alive and not (self.is_abandoned and self._ends_when_left)

    @property
    def is_abandoned(self) -> bool:  # type: ignore[override]
        return not self.is_watched and time.monotonic() - self._server.left_at > _RETURN_SECONDS

    @property
    def is_watched(self) -> bool:  # type: ignore[override]
        return bool(self._server.browsers)

    @property
    def was_watched(self) -> bool:  # type: ignore[override]
        return self.is_watched or self._server.left_at < math.inf

    @property
    def frames(self) -> int:
        return self._server.frames

    @property
    def draw_seconds(self) -> float:
        return self._server.encode_seconds

    def offer(self, buttons: Buttons) -> None:
        self._server.buttons = buttons

    def show(self, picture: np.ndarray, text: str = "", banner: str = "") -> None:
        self._server.scene = picture.copy(), text, banner
        call_soon(self._io.loop, self._server.wake)


def _address_of(web: Web) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[?(.+?)\]?:)?(\d{1,5})", "0" if web is True else str(web))
    if match is None:
        raise UsageError(f"web must be True, a port, or 'host:port'; got {web!r}")
    return match[1] or "127.0.0.1", int(match[2])


def _stop(io: IoThread, listener: Any, input: Input) -> None:
    io.close()
    listener.close()
    input.add("closed")


class _Browser:
    def __init__(self) -> None:
        self.has_news = asyncio.Event()
        self.behind = 0  # frames that it has been sent, and has not drawn
        self.pointer = (0.0, 0.0, 0)
        self.held: set[str] = set()


class _PageServer:
    """All of it runs on the I/O thread, but for setting ``scene`` and ``buttons``."""

    def __init__(self, title: str, token: str | None, input: Input) -> None:
        self._title = title
        self._token = token
        self._input = input
        self.scene: tuple[np.ndarray, str, str] | None = None
        self.buttons = Buttons()
        self._player: _Browser | None = None  # the one that has sent input last
        self.browsers: set[_Browser] = set()
        self.left_at = math.inf
        self.frames = self.bytes_sent = 0
        self.encode_seconds = 0.0

    async def serve(self, listener: Any) -> None:
        server = await require("websockets.asyncio.server", "playing in a browser").serve(
            self._attend,
            sock=listener,
            process_request=self._answer,
            compression=None,
            max_size=_LARGEST_MESSAGE,
            ping_interval=5,
            ping_timeout=30,
            close_timeout=0.5,
            logger=_QUIET,
        )
        await server.serve_forever()

    def _answer(self, connection: Any, request: Any) -> Any:
        """The response to a request, or ``None`` to let it become a WebSocket."""
        pairs = request.headers.raw_items()
        headers = {key.lower().encode(): value.encode(errors="replace") for key, value in pairs}
        path = request.path.partition("?")[0]
        refusal = why_refused(headers, path, self._token)
        if refusal is None and path == "/socket":
            if len(self.browsers) < _MAX_BROWSERS:
                return None
            refusal = 503, f"at most {_MAX_BROWSERS} browsers may watch"
        if refusal is None and path in _FILES:
            name, kind = _FILES[path]
            response = connection.respond(200, Path(__file__).with_name(name).read_text("utf-8"))
            del response.headers["Content-Type"]
            response.headers["Content-Type"] = f"{kind}; charset=utf-8"
        else:
            response = connection.respond(*refusal or (404, "there is no such page"))
        response.headers.update(PAGE_HEADERS)
        if response.status_code == 401:
            response.headers["WWW-Authenticate"] = 'Basic realm="batchenv"'
        return response

    def wake(self) -> None:
        for browser in self.browsers:
            browser.has_news.set()

    async def _attend(self, websocket: Any) -> None:
        browser = _Browser()
        self.browsers.add(browser)
        sending = asyncio.create_task(self._send_frames(websocket, browser))
        try:
            with contextlib.suppress(Exception):  # it has gone, or sent what no page of ours does
                async for message in websocket:
                    self._hear(browser, *json.loads(message))
        finally:
            sending.cancel()
            self._let_go(browser)
            self.left_at = time.monotonic()
            self.browsers.remove(browser)

    def _hear(self, browser: _Browser, kind: str, *details: Any) -> None:
        if kind == "drawn":
            self.frames += 1
            browser.behind = max(browser.behind - 1, 0)
            browser.has_news.set()
        elif kind in ("press", "release"):
            code = str(details[0])
            if name := key_name(_BROWSER_KEYS.get(code) or re.sub("^(Key|Digit)", "", code)):
                if kind == "press":
                    self._take_over(browser)
                    browser.held.add(name)
                    self._input.add("caps", details[1:] == (True,))
                if name in browser.held:
                    self._input.add(kind, name)
                if kind == "release":
                    browser.held.discard(name)
        elif kind == "sticks":
            sticks = [min(max(float(x), -1.0), 1.0) for x in details[:_STICK_AXES]]
            if any(sticks):
                self._take_over(browser)
            if browser is self._player and not math.isnan(sum(sticks)):
                self._input.sticks = sticks
        elif kind == "pointer":
            across, down = (min(max(float(x), -1.0), 2.0) for x in details[:2])
            if not math.isnan(across + down):
                browser.pointer = across, down, int(details[2]) & 31
                self._input.add("pointer", *browser.pointer)
        elif kind == "blur":
            self._let_go(browser)

    def _take_over(self, browser: _Browser) -> None:
        """One tab plays at a time. The others only watch, and may come and go unnoticed."""
        if self._player is not None and self._player is not browser:
            self._release_keys(self._player)
        self._player = browser

    def _release_keys(self, browser: _Browser) -> None:
        while browser.held:
            self._input.add("release", browser.held.pop())
        self._input.sticks = ()

    def _let_go(self, browser: _Browser) -> None:
        if browser is self._player:
            self._release_keys(browser)
            self._input.add("blur")
        if browser.pointer[2]:
            browser.pointer = (*browser.pointer[:2], 0)
            self._input.add("pointer", *browser.pointer)

    async def _send_frames(self, websocket: Any, browser: _Browser) -> None:
        """A message is the length of its texts, those as JSON, and a PNG if the picture is new."""
        sent: Any = None
        with contextlib.suppress(require("websockets", "playing in a browser").ConnectionClosed):
            while True:
                scene = self.scene
                if scene is None or scene is sent or browser.behind >= _MAX_BEHIND:
                    await browser.has_news.wait()
                    browser.has_news.clear()
                    continue
                start = time.thread_time()
                is_new = sent is None or not np.array_equal(scene[0], sent[0])
                news = [self._title, *scene[1:], self.buttons._asdict() if sent is None else None]
                texts = json.dumps(news if sent is None or scene[1:] != sent[1:] else None).encode()
                message = len(texts).to_bytes(4, "big") + texts + (png(scene[0]) if is_new else b"")
                self.encode_seconds = time.thread_time() - start
                self.bytes_sent += len(message)
                browser.behind += 1
                sent = scene
                await websocket.send(message)
