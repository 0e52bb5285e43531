"""Opens the kind of screen that was asked for."""

from __future__ import annotations

from batchenv.interactive.screen import Screen, Web
from batchenv.interactive.web_screen import WebScreen
from batchenv.interactive.window_screen import WindowScreen


def open_screen(
    title: str, width: int = 768, height: int = 768, web: Web = False, ends_when_left: bool = True
) -> Screen:
    if web is False or web is None:
        return WindowScreen(title, width, height)
    return WebScreen(title, web, ends_when_left)
