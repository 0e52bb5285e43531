"""An ordinary env as a program behind our own VNC server."""

from __future__ import annotations

import contextlib
import json
import math
import socket
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from batchenv.core.env import Env
from batchenv.core.info import without_unread_frame
from batchenv.core.layout import Layout
from batchenv.core.reset import reset
from batchenv.errors import EnvError, NoMethodError
from batchenv.remote import stamps
from batchenv.remote.events import Event, KeyEvent
from batchenv.remote.io_thread import IoThread
from batchenv.remote.rewarder import messages
from batchenv.remote.server.controller import EnvController, Pace, Program
from batchenv.remote.server.display import Display
from batchenv.remote.server.keyboard import Keyboard
from batchenv.remote.wrappers import STEP_KEY
from batchenv.system.nesting import nesting

_MAX_INFO_BYTES = 1 << 16


@dataclass(frozen=True)
class Game:
    """An env of one row, how to picture it, and the action for the keysyms that are held."""

    env: Env
    picture: Callable[[], np.ndarray] | None
    action: Callable[[list[int]], Any]


class Mode(NamedTuple):
    game: Game
    synchronous: bool
    low_dimensional: bool


class HostedEnv(Program):
    """The frame is at the top left, over two lines for the timestamps. ``find`` gives the mode
    that an env's id names, if any."""

    def __init__(
        self,
        io: IoThread,
        listener: socket.socket,
        password: str,
        env_id: str,
        games: list[Game],
        find: Callable[[str], Mode | None],
    ) -> None:
        super().__init__()
        self.env_id, self.vnc_port, self._find = env_id, listener.getsockname()[1], find
        self._games, self._keyboard, self._pace = games, Keyboard(), Pace(self.wake)
        self._mode = Mode(games[0], False, False)
        shapes = [game.picture().shape for game in games if game.picture is not None]
        height, width = np.max([(0, stamps.WIDTH), *(shape[:2] for shape in shapes)], axis=0)
        self._frame = np.zeros((height + stamps.HEIGHT, width, 3), np.uint8)
        self._drawn_ms = self._probe_ms = 0
        self._display = Display(io, listener, password, self._frame, env_id, self.on_input)

    def knows(self, env_id: str) -> bool:
        return self._find(env_id) is not None

    def on_input(self, source: Hashable, event: Event | None) -> None:
        if event is None:
            self._keyboard.forget(source)
        elif not isinstance(event, KeyEvent):
            return
        elif event.keysym == stamps.PROBE_KEY:
            self._probe_ms = int(time.time() * 1000) if event.down else self._probe_ms
        elif (
            self._keyboard.change(source, event)
            and event.keysym == STEP_KEY
            and self._mode.synchronous
        ):
            self._keyboard.queue_step()
            self.wake.set()

    def launch(self, controller: EnvController, seed: int | None, is_asked_for: bool) -> None:
        status = controller.status
        if is_asked_for:  # otherwise the env has begun its next episode by itself
            self._mode = self._find(status.env_id or self.env_id) or self._mode
            self._keyboard.steps.clear()
            self._keyboard.take()
            with contextlib.suppress(NoMethodError):  # it then goes on where it is
                reset(self._mode.game.env, seed)
        self._tell_observation(controller)
        self._paint()
        self._show(time.time())
        self._pace.restart(status.fps)

    def on_running(self, sent_at: float) -> None:
        self._frame = self._frame.copy()
        self._show(sent_at)

    def tick(self, controller: EnvController) -> None:
        if self._display.task.done():
            self._display.task.result()
        if not self._mode.synchronous:
            if self._pace.wait(controller.status.fps):
                self._step(controller, self._keyboard.take())
        elif self._keyboard.steps or (self.wake.wait(0.25) and self._keyboard.steps):
            self._step(controller, self._keyboard.steps.popleft())

    def _step(self, controller: EnvController, keys: list[int]) -> None:
        env = self._mode.game.env
        env.act(
            self._mode.game.action(
                [key for key in keys if key != STEP_KEY or not self._mode.synchronous]
            )
        )
        rew, _, first = env.observe()
        reward, done, sent_at = float(rew[0]), bool(first[0]), 0.0
        if not math.isfinite(reward):
            raise EnvError(f"the env gave the reward {reward}, which the protocol cannot carry")
        if not done:
            self._tell_observation(controller)
            self._paint()
        if reward or done or self._mode.synchronous:
            info = _fitting(without_unread_frame(env.get_info()[0]))
            if done and env.ending().truncated[0]:
                info["TimeLimit.truncated"] = True
            self._pass_last_stamp()
            info["rewarder.lag.observation.timestamp"] = time.time()
            sent_at = controller.report(reward, done, info)
        if not done:
            self._show(sent_at or time.time())

    def _pass_last_stamp(self) -> None:
        """A synchronous client takes a frame that is stamped no earlier than a message for that
        message's, so no message may be as old as the frame before it."""
        while self._mode.synchronous and 0 <= (left := self._drawn_ms / 1000 - time.time()) < 1:
            time.sleep(left)

    def _tell_observation(self, controller: EnvController) -> None:
        self._pass_last_stamp()
        if self._mode.low_dimensional:
            env = self._mode.game.env
            ob = Layout(env.ob_space, "observation").row(env.observe()[1], 0)
            controller.tell(messages.OBSERVATION, {"observation": ob})

    def _paint(self) -> None:
        game, self._frame = self._mode.game, np.zeros_like(self._frame)
        if game.picture is not None and not self._mode.low_dimensional:
            picture = game.picture()[: len(self._frame) - stamps.HEIGHT, : self._frame.shape[1]]
            self._frame[: picture.shape[0], : picture.shape[1]] = picture

    def _show(self, now: float) -> None:
        self._drawn_ms = math.ceil(now * 1000)
        self._drawn_ms += self._drawn_ms / 1000 < now  # as the client will work it out
        top = len(self._frame) - stamps.HEIGHT
        stamps.draw_pixels(self._frame, 0, top, self._drawn_ms, self._probe_ms)
        self._display.show(self._frame)

    def close(self) -> None:
        for game in self._games:
            game.env.close()


def _fitting(info: dict[str, Any]) -> dict[str, Any]:
    """What of an env's info can go in a message."""
    info = {
        str(k): v for k, v in info.items() if k != "reset_info" and getattr(v, "size", 0) <= 1024
    }
    try:
        text = json.dumps(info, default=messages.plain, skipkeys=True) if info else "{}"
    except (ValueError, RecursionError):
        return {}
    fits = len(text) <= _MAX_INFO_BYTES and nesting(info) < messages.MAX_NESTING - 2
    return info if fits else {}
