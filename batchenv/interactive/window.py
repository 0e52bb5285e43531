"""The window's own process: it draws what it is sent, and sends back keys and the mouse.

Run as a program by ``window_screen.py``. Messages are pickles, on standard input and output.
"""

from __future__ import annotations

import os
import pickle
import queue
import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from batchenv.interactive.key_names import key_name
from batchenv.pictures import panel

_POLL_SECONDS = 0.002  # between looks for keys, on systems whose events cannot be waited for
_WAIT_SECONDS = 0.05


class _Layer:
    """One picture on the GPU."""

    def __init__(self, pyglet: Any) -> None:
        self._pyglet = pyglet
        self._sprite: Any = None
        self.size = (0, 0)

    def set(self, picture: np.ndarray) -> None:
        gl, (height, width, _) = self._pyglet.gl, picture.shape
        if self.size != (width, height):
            if self._sprite is not None:
                self._sprite.delete()
            texture = self._pyglet.image.Texture.create(
                width, height, min_filter=gl.GL_LINEAR, mag_filter=gl.GL_NEAREST
            )
            self._sprite, self.size = self._pyglet.sprite.Sprite(texture), (width, height)
        pixels = np.ascontiguousarray(picture[::-1])  # OpenGL counts rows from the bottom
        gl.glBindTexture(gl.GL_TEXTURE_2D, self._sprite.image.id)
        gl.glTexParameteri(gl.GL_TEXTURE_2D, gl.GL_TEXTURE_WRAP_S, gl.GL_CLAMP_TO_EDGE)
        gl.glTexParameteri(gl.GL_TEXTURE_2D, gl.GL_TEXTURE_WRAP_T, gl.GL_CLAMP_TO_EDGE)
        gl.glPixelStorei(gl.GL_UNPACK_ALIGNMENT, 1)
        gl.glTexSubImage2D(
            gl.GL_TEXTURE_2D,
            0,
            0,
            0,
            width,
            height,
            gl.GL_RGB,
            gl.GL_UNSIGNED_BYTE,
            pixels.ctypes.data,
        )

    def draw(self, x: float, y: float, scale: float) -> None:
        self._sprite.update(x=round(x), y=round(y), scale=scale)
        self._sprite.draw()


class _Window:
    def __init__(self, title: str, width: int, height: int, send: Callable[..., None]) -> None:
        import pyglet

        pyglet.options["shadow_window"] = pyglet.options["debug_gl"] = False
        pyglet.options["dpi_scaling"] = "scaled"  # the size is in points, on any screen
        self._pyglet, self._send = pyglet, send
        config = self._pyglet.gl.Config(double_buffer=True, depth_size=0)
        self.window = self._pyglet.window.Window(
            width, height, title, True, vsync=False, config=config
        )
        if hasattr(self.window, "_event_text_symbol"):
            _ignore_modifiers(self.window)
        self._picture = _Layer(pyglet)
        self._panel = _Layer(pyglet)
        self._texts = ("", "")
        self._drawn_panel: Any = None  # the texts and the size of the one that the layer holds
        self._scale = self.window.width / width  # pyglet's units to a point
        self.is_open, self.is_stale = True, True
        self._buttons = 0
        self.window.push_handlers(
            on_key_press=self._press,
            on_key_release=lambda symbol, _: self._key("release", symbol),
            on_deactivate=lambda: send("blur"),
            on_mouse_motion=lambda x, y, *_: self._point(x, y, self._buttons),
            on_mouse_drag=lambda x, y, *_: self._point(x, y, self._buttons),
            on_mouse_press=lambda x, y, button, _: self._point(x, y, self._buttons | button & 7),
            on_mouse_release=lambda x, y, button, _: self._point(x, y, self._buttons & ~button),
            on_mouse_scroll=self._scroll,
            on_expose=self._invalidate,
            on_resize=self._invalidate,
            on_close=self._close,
        )

    def _press(self, symbol: int, modifiers: int) -> bool:
        self._send("caps", bool(modifiers & self._pyglet.window.key.MOD_CAPSLOCK))
        return self._key("press", symbol)

    def _key(self, kind: str, symbol: int) -> bool:
        if name := key_name(self._pyglet.window.key.symbol_string(symbol)):
            self._send(kind, name)
        return True  # or pyglet would close the window on Escape

    def _point(self, x: float, y: float, buttons: int) -> None:
        self._buttons = buttons  # pyglet numbers the first three as VNC does
        if all(self._picture.size):
            left, bottom, scale = self._place(self.window.width, self.window.height)
            width, height = (size * scale for size in self._picture.size)
            # The middle of the window's pixel. pyglet counts y from the bottom.
            across, up = (x + 0.5 - left) / width, (y + 0.5 - bottom) / height
            self._send("pointer", across, 1 - up, buttons)

    def _panel_width(self, width: int) -> int:
        """In whichever units the window is ``width`` wide."""
        share = panel.WIDTH * self._scale / self.window.width if any(self._texts) else 0
        return round(min(share, 0.7) * width)

    def _place(self, width: int, height: int) -> tuple[float, float, float]:
        """The picture's lower left corner and its scale, in a window of that size."""
        room = width - self._panel_width(width)
        across, down = self._picture.size
        scale = min(room / across, height / down)
        return (room - across * scale) / 2, (height - down * scale) / 2, scale

    def _scroll(self, x: float, y: float, across: float, up: float) -> None:
        for buttons in (self._buttons | (8 if up > 0 else 16), self._buttons) if up else ():
            self._point(x, y, buttons)

    def _invalidate(self, *_: int) -> None:
        self.is_stale = True

    def _close(self) -> bool:
        self.is_open = False
        return True

    def set(self, picture: np.ndarray, text: str, banner: str) -> None:
        self._picture.set(picture)
        if growth := bool(text or banner) - any(self._texts):  # the picture keeps its size
            width, height = (
                round(side / self._scale) for side in (self.window.width, self.window.height)
            )
            self.window.set_size(max(width + growth * panel.WIDTH, 1), height)
        self._texts = text, banner

    def draw(self) -> None:
        # Everything is placed in the framebuffer's own pixels, which keeps them crisp on HiDPI.
        self.is_stale, window = False, self.window
        width, height = (max(size, 1) for size in window.get_framebuffer_size())
        self._pyglet.gl.glViewport(0, 0, width, height)
        window.projection = self._pyglet.math.Mat4.orthogonal_projection(0, width, 0, height, -1, 1)
        window.clear()
        if all(self._picture.size):
            self._picture.draw(*self._place(width, height))
        if side := self._panel_width(width):
            if self._drawn_panel != (wanted := (*self._texts, side, height)):
                self._panel.set(panel.draw_panel(*wanted))
                self._drawn_panel = wanted
            self._panel.draw(width - side, 0, 1)
        window.flip()


def _ignore_modifiers(window: Any) -> None:
    """Under X11, pyglet names a key by what it would type. A 1 that went down before Shift would
    then come up as an exclamation mark, and stay held for ever."""
    from pyglet.libs.x11 import xlib
    from pyglet.window.key import symbol_string

    typed = window._event_text_symbol

    def physical(event: Any) -> tuple[Any, int]:
        text, symbol = typed(event)
        # A digit is the second level of its key on a keypad, and on French keyboards.
        levels = [xlib.XKeycodeToKeysym(window._x_display, event.xkey.keycode, n) for n in (0, 1)]
        named = [(name, s) for s in levels if s and (name := key_name(symbol_string(s)))]
        named.sort(key=lambda pair: not pair[0].removeprefix("KP_").isdigit())
        return text, named[0][1] if named else symbol

    window._event_text_symbol = physical


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller decides what a Ctrl-C ends
    out = os.fdopen(os.dup(1), "wb", 0)
    os.dup2(2, 1)  # drivers print

    def send(*message: Any) -> None:
        out.write(pickle.dumps(message))

    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    bell, ring = socket.socketpair()

    def listen() -> None:
        try:
            while True:
                inbox.put(pickle.load(sys.stdin.buffer))
                ring.send(b"\0")
        finally:
            os._exit(0)  # the caller has closed the window, or is gone

    threading.Thread(target=listen, daemon=True).start()
    try:
        title, width, height = inbox.get()
        window = _Window(title, width, height, send)
    except Exception as error:
        send("failed", f"{type(error).__name__}: {error}")
        os._exit(1)
    send("opened")
    try:
        _serve(window, inbox, bell, send)
    except Exception:
        traceback.print_exc()
    os._exit(0)  # a normal exit would trip over the thread that is reading


def _serve(
    window: _Window, inbox: queue.SimpleQueue[Any], bell: socket.socket, send: Callable[..., None]
) -> None:
    display = window.window.display
    sources = [bell, display] if hasattr(display, "fileno") else [bell]
    while window.is_open:
        window.window.dispatch_events()
        if window.is_stale and inbox.empty():
            window.draw()
            continue
        seconds = _WAIT_SECONDS if len(sources) > 1 else _POLL_SECONDS
        if bell in select.select(sources, [], [], seconds)[0]:
            bell.recv(4096)
        if inbox.empty():
            continue
        scene = inbox.get()
        start = time.process_time()
        window.set(*scene)
        window.draw()
        send("drawn", time.process_time() - start)
