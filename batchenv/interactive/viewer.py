"""Shows an agent at work."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

from batchenv.core.env import Env
from batchenv.core.wrapper import Wrapper
from batchenv.errors import per_second
from batchenv.interactive.controls import COMMON_BUTTONS, COMMON_HELP, PAUSED, SAME_AS, modifiers_in
from batchenv.interactive.opening import open_screen
from batchenv.interactive.screen import Buttons, Web, title_for
from batchenv.interactive.status import texts_in
from batchenv.pictures import compose
from batchenv.pictures.camera import Camera, choose_view

# At full speed, the share of the time that may go to taking pictures, and to drawing them.
_PICTURE_SHARE, _DRAW_SHARE = 0.01, 0.03
_FRAME_SECONDS = 1 / 30
_KEY_SECONDS = 0.1
_HELP = (*COMMON_HELP, "F: switch the pace", "ESCAPE: stop watching")


class ViewerWrapper(Wrapper, changes=()):
    """Shows row ``env_index`` in a window. Closing it lets the agent go on, at full speed.

    Args:
        ob_key, info_key: Where the frames are. By default they are found, or text is shown.
        tps: Hold the agent to this many steps a second. ``None`` lets it run at full speed, and
            shows as many frames as cost it a few percent.
        grid: The rows to show side by side, or ``True`` for all.
        web: Serve a page instead, at ``url``: ``True``, a port, or ``"host:port"``.

    P pauses, the period takes a single step, minus and equals change the pace, F switches between
    that pace and full speed, and O hides the panel.
    """

    _can_be_copied = False

    def __init__(
        self,
        env: Env,
        env_index: int = 0,
        ob_key: Any = None,
        info_key: str | None = None,
        width: int = 768,
        height: int = 768,
        tps: float | None = 15,
        *,
        grid: Iterable[int] | bool = False,
        web: Web = False,
    ) -> None:
        super().__init__(env)
        self._rows = choose_view(env_index, grid, self.num)[1]
        self._tick = 1 / (15 if tps is None else per_second("tps", tps))
        self._camera = Camera(env, ob_key, info_key, or_text=True)
        self._is_paced = tps is not None
        self._is_paused = False
        self._shows_panel = True
        self._steps = 0
        self._next_look = self._next_frame = self._next_tick = 0.0
        self._screen = open_screen(title_for(env), width, height, web, ends_when_left=False)
        self._screen.offer(Buttons(controls=[*COMMON_BUTTONS, ("F", "full speed")]))
        self.url = self._screen.url

    def _wait_for_a_browser(self) -> None:
        while self._screen.is_open and not self._screen.was_watched:
            time.sleep(_KEY_SECONDS)
        self._next_tick = time.monotonic() + self._tick

    def act(self, ac: Any) -> None:
        # Before the step, when the state is at hand, so that a pool's act still returns at once.
        if time.monotonic() >= self._next_look:
            self._look()
        self.env.act(ac)
        self._steps += 1

    def _look(self) -> None:
        screen = self._screen
        if screen.is_abandoned:  # until the page is opened again
            self._is_paused = False
            self._next_look = time.monotonic() + _KEY_SECONDS
            return
        if self._is_paced or self._is_paused or time.monotonic() >= self._next_frame:
            self._draw()
        while screen.is_open and not screen.is_abandoned:
            is_reloading = screen.was_watched and not screen.is_watched
            if self._is_paused or (is_reloading and self._is_paced):
                wait = _KEY_SECONDS
            else:
                wait = self._next_tick - time.monotonic() if self._is_paced else 0
            clicked, held = screen.poll(min(wait, _KEY_SECONDS))
            key = SAME_AS.get(clicked[0], clicked[0]) if clicked and not modifiers_in(held) else ""
            if key == "PERIOD" and self._is_paused:
                break
            if key:
                self._press(key)
                self._draw()
            elif wait <= 0:
                break
        now = time.monotonic()
        self._next_tick = max(self._next_tick + self._tick, now + self._tick / 2)
        if not screen.is_open:
            screen.close()
            self._next_look = float("inf")
        elif self._is_paced or self._is_paused:
            self._next_look = 0
        else:
            self._next_look = now + _KEY_SECONDS
            if screen.is_watched:
                self._next_look = min(self._next_look, self._next_frame)

    def _press(self, key: str) -> None:
        if key == "ESCAPE":
            self._screen.close()
        elif key in ("P", "PERIOD"):
            self._is_paused = not self._is_paused
        elif key in ("MINUS", "EQUAL"):
            self._tick = min(self._tick * 1.5, 10) if key == "MINUS" else self._tick / 1.5
            self._next_tick = min(self._next_tick, time.monotonic() + self._tick)
            self._is_paced = True
        elif key == "F":
            self._is_paced = not self._is_paced
        elif key in ("O", "F1"):
            self._shows_panel = key == "F1" or not self._shows_panel

    def _draw(self) -> None:
        is_seen = self._screen.is_open and (self._screen.is_watched or self._is_paused)
        if not (is_seen and self._camera.has_picture(self._rows[0])):
            return
        start = time.monotonic()
        pace = f"{1 / self._tick:.3g} steps/s" if self._is_paced else "full speed"
        texts = texts_in(self.env.observe()[1], self._rows[0])
        lines = [*texts, f"step: {self._steps:,}", f"pace: {pace}", "", *_HELP]
        picture = compose.tile(self._camera.pictures(self._rows))
        text = "\n".join(lines) if self._shows_panel else ""
        self._screen.show(picture, text, PAUSED if self._is_paused else "")
        now = time.monotonic()
        waits = (now - start) / _PICTURE_SHARE, self._screen.draw_seconds / _DRAW_SHARE
        # The first frame, which loads the env's renderer, says nothing of the rest.
        self._next_frame = now + (max(_FRAME_SECONDS, *waits) if self._steps else _FRAME_SECONDS)

    def _release(self) -> None:
        self._screen.close()
        self.env.close()
