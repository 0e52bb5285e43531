"""An X11 program behind a rewarder: its launch, and the loop that scores it."""

from __future__ import annotations

import collections
import contextlib
import random
import threading
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchenv import profile
from batchenv.errors import EnvError, RemoteError, number, per_second, whole_number
from batchenv.remote.address import DEFAULT_PASSWORD
from batchenv.remote.controls import NO_KEYS, Controls
from batchenv.remote.desktop.activity import Activity
from batchenv.remote.desktop.output import Output
from batchenv.remote.desktop.scoring import DONE_LINES, REWARD_LINES, Rule, Scorer
from batchenv.remote.desktop.vexpect import Macro
from batchenv.remote.desktop.x11 import XConnection
from batchenv.remote.desktop.x_input import XInput
from batchenv.remote.desktop.xvnc import XDesktop, find_xvnc, read_command
from batchenv.remote.env import VNCEnv, check_size
from batchenv.remote.events import Event, JoystickEvent
from batchenv.remote.server.controller import EnvController, Pace, Program, TryAgain
from batchenv.remote.server.remote import Remote
from batchenv.system.sockets import reachable

ENV_ID = "desktop"
_PROFILE_SECONDS = 5.0
_CLEAR_SECONDS, _APPEAR_SECONDS, _SETTLE_SECONDS = 2.0, 20.0, 0.2


@dataclass
class Task:
    """What to run, and how to score it. Making one checks it."""

    command: Sequence[str] | str
    size: tuple[int, int] = (640, 480)
    reward: Rule = REWARD_LINES
    done: Rule = DONE_LINES
    ready: Any = None
    max_steps: int | None = None
    frozen_seconds: float | None = 100.0
    cursor: bool = False
    rewarder_fps: float = 60
    env_id: str = ENV_ID
    runs_macro: bool = True
    watches_screen: bool = True
    is_scored: bool = True
    macro: Macro | None = field(init=False)

    def __post_init__(self) -> None:
        self.command = read_command(self.command)
        self.size = check_size(self.size)
        find_xvnc()
        Scorer(self.reward, self.done)
        self.macro = self.ready if isinstance(self.ready, Macro | None) else Macro.load(self.ready)
        if self.macro is not None:
            self.macro._expect_to_fit(*self.size)
        if self.max_steps is not None:
            whole_number("max_steps", self.max_steps, 1)
        if self.frozen_seconds is not None:
            number("frozen_seconds", self.frozen_seconds, 0.01)
        per_second("rewarder_fps", self.rewarder_fps)


class Rewarder:
    """Looks at the screen and the output once a frame, and reports what they are worth."""

    def __init__(self, task: Task) -> None:
        self._task, self._scorer = task, Scorer(task.reward, task.done)
        self.ends = self._scorer.ends
        self._profile = profile.Profile()
        self._profile.enable()
        self._reported = time.monotonic()
        self._traffic: collections.Counter[str] = collections.Counter()

    def begin(self) -> None:
        self._scorer.begin()
        self._frames, self._changed = 0, time.monotonic()

    def frame(
        self, controller: EnvController, screen: VNCEnv | None, lines: list[str], status: int | None
    ) -> None:
        """``status`` is the program's, if it has exited."""
        task, now, began = self._task, time.monotonic(), time.time()
        reward, done = self._scorer.hear(lines)
        if screen is not None and status is None:
            traffic = screen.get_info()[0]
            self._traffic.update(
                {
                    f"rewarder.vnc.updates.{what}": traffic[f"stats.vnc.updates.{what}"]
                    for what in ("n", "pixels", "bytes")
                }
            )
            if traffic["stats.vnc.updates.pixels"] > 1:  # one pixel only says that Xvnc lives
                self._changed = now
            # Even if no pixel has changed, since a function may look at more than the screen.
            frame = screen.observe()[1][0]
            with self._profile.push("rewarder.compute_reward"):
                seen, is_over = self._scorer.look(frame)
            reward += seen
            done |= is_over or (task.macro is not None and task.macro._is_game_over(frame))
        self._frames += 1
        self._profile.incr("rewarder.frame")
        reason = (
            None if done or status == 0 else self._reason_to_stop(status, now, screen is not None)
        )
        if reason:
            controller.cut_short(reason, reward)
        elif reward or done or status == 0 or now - self._reported >= _PROFILE_SECONDS:
            controller.report(reward, done or status == 0, self._info(now, began))

    def _reason_to_stop(self, status: int | None, now: float, can_see: bool) -> str | None:
        task = self._task
        if status is not None:
            return f"the program {fate(status)}"
        if task.max_steps is not None and self._frames >= task.max_steps:
            return f"it has had its {task.max_steps} steps"
        if can_see and task.frozen_seconds and now - self._changed > task.frozen_seconds:
            return f"the screen has not changed in {task.frozen_seconds:g} s"
        return None

    def _info(self, now: float, seen_at: float) -> dict[str, Any]:
        info: dict[str, Any] = {
            "rewarder.lag.observation": time.time() - seen_at,
            "rewarder.lag.observation.timestamp": seen_at,
            **self._traffic,
        }
        self._traffic.clear()
        if now - self._reported >= _PROFILE_SECONDS:
            self._reported, info["rewarder.profile"] = now, self._profile.export()
        return info


def fate(status: int) -> str:
    return f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"


class DesktopProgram(Program):
    def __init__(self, task: Task, host: str, port: int, password: str) -> None:
        super().__init__()
        self._task, self.env_id = task, task.env_id
        self._rewarder, self._pace, self._output = Rewarder(task), Pace(self.wake), Output([])
        self._held = Controls([])  # by the agent's WebSocket
        self._actor: Hashable = None
        self._seeds = random.Random()
        with contextlib.ExitStack() as undo:
            self._desktop = XDesktop(task.size, host, port, password, task.cursor)
            undo.callback(self._desktop.close)
            self._x = XConnection(self._desktop.display, self._desktop.cookie)
            undo.callback(self._x.close)
            self._input = XInput(self._x, self._wait_for_program)
            self._typing = threading.Lock()
            self.vnc_port, self._screen = self._desktop.port, None
            if task.watches_screen:
                address = f"vnc://{reachable(host)}:{self.vnc_port}"
                screen = VNCEnv(
                    address,
                    keys=[],
                    password=password,
                    timeout=60,
                    metadata_encoding=None,
                    vnc_kwargs={"encoding": "raw"},
                )
                self._screen = undo.enter_context(screen)
                self._blank = self._look()
            self._undo = undo.pop_all()

    def _refresh(self) -> None:
        if self._desktop.server is not None and self._desktop.server.poll() is not None:
            raise EnvError(
                f"Xvnc {fate(self._desktop.server.returncode)}. {self._desktop.last_words()}"
            )
        if self._screen is not None:
            self._screen.act(NO_KEYS)

    def _look(self) -> np.ndarray:
        """The screen, a moment from now."""
        assert self._screen is not None
        if self.stopping.wait(0.02):
            raise TryAgain("the server is stopping")
        self._refresh()
        return self._screen.observe()[1][0]  # type: ignore[no-any-return]

    def _look_at_launch(self) -> np.ndarray:
        frame = self._look()
        self._early += self._output.read()[: 10_000 - len(self._early)]
        if (status := self._desktop.exit_status()) is not None:
            raise TryAgain(
                f"the program {fate(status)} before it was ready{self._output.last_words()}"
            )
        return frame

    def _send(self, events: Sequence[Event]) -> None:
        if self._screen is not None:
            self._screen._rows[0].connection.send(events)  # which any thread may do

    def type_exactly(self, events: Sequence[Event]) -> None:
        """For characters that are on no keyboard, which Xvnc would drop. Any thread may call it."""
        with self._typing:
            self._wait_for_program()  # by when the events that came over VNC have arrived
            self._input.send(events)

    def _wait_for_program(self) -> None:
        if (program := self._desktop.program) is not None:
            Activity(program.pid).wait_until_calm(_CLEAR_SECONDS)

    def launch(self, controller: EnvController, seed: int | None, is_asked_for: bool) -> None:
        if seed is None:
            seed = self._seeds.getrandbits(31)
        else:
            self._seeds.seed(seed)  # for the episodes that follow
        self._desktop.new_home()
        self._output.close()
        deadline = time.monotonic() + _CLEAR_SECONDS
        while self._screen and self._has_window(self._look()) and time.monotonic() < deadline:
            pass
        self._output = Output(self._desktop.launch(self._task.command, seed), self._rewarder.ends)
        self._early: list[str] = []  # lines from before play, which still count
        if self._screen and self._task.macro is not None and self._task.runs_macro:
            self._task.macro.run(self._look_at_launch, self._send)
        elif self._screen:
            self._wait_for_a_window()
        self._rewarder.begin()
        self._pace.restart(self._task.rewarder_fps)

    def _has_window(self, frame: np.ndarray) -> bool:
        changed = np.count_nonzero(frame != self._blank)
        return bool(changed > 3 * 32 * 32 * self._task.cursor)  # a cursor may have moved

    def _wait_for_a_window(self) -> None:
        deadline = time.monotonic() + _APPEAR_SECONDS
        while not self._has_window(self._look_at_launch()) and time.monotonic() < deadline:
            pass
        deadline = time.monotonic() + _SETTLE_SECONDS
        while time.monotonic() < deadline:
            self._look()

    def tick(self, controller: EnvController) -> None:
        if not self._pace.wait(self._task.rewarder_fps):
            return
        lines, self._early = self._early + self._output.read(), []
        if self._output.ending is not None and self._task.is_scored and callable(self._task.reward):
            self.stopping.wait(_SETTLE_SECONDS)  # a line comes sooner than the pixels before it
        self._refresh()
        status = self._desktop.exit_status()
        if status is not None or self._output.ending is not None:
            lines += self._output.read(is_last=status is not None)
            lines += filter(None, [self._output.ending])
        if self._task.is_scored:
            self._rewarder.frame(controller, self._screen, lines, status)
        elif status is not None:
            self.stopping.wait(1)  # with nothing to wait for, a broken program would spin
            controller.cut_short(f"the program {fate(status)}")

    def is_healthy(self) -> bool:
        return not self._desktop.is_program_stopped()

    def on_input(self, source: Hashable, event: Event | None) -> None:
        if event is None and source is self._actor:
            self._send(self._held.release_all())
        elif event is not None and not isinstance(event, JoystickEvent):
            self._actor = source
            self._held.note([event])
            self._send([event])

    def close(self) -> None:
        self._output.close()
        with contextlib.suppress(RemoteError):
            self._undo.close()


def serve_desktop(
    task: Task,
    password: str = DEFAULT_PASSWORD,
    host: str = "127.0.0.1",
    vnc_port: int = 0,
    **options: Any,
) -> Remote:
    return Remote(
        lambda io: DesktopProgram(task, host, vnc_port, password), host, password, **options
    )
