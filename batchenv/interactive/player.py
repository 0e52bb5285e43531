"""Plays an env by keyboard."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.checkpoints.state import EnvState, get_state, set_state
from batchenv.core.env import Env, expect_env
from batchenv.core.layout import Layout
from batchenv.core.policy import Policy
from batchenv.core.reset import reset
from batchenv.core.wrapper import layers
from batchenv.errors import BatchEnvError, NoMethodError, UsageError, per_second
from batchenv.interactive.controls import COMMON_BUTTONS, PAUSED
from batchenv.interactive.defaults import default_keys, human_tps, is_turn_based
from batchenv.interactive.key_names import NAMES
from batchenv.interactive.keyboard import PressedKeys
from batchenv.interactive.keymaps import Chords, FunctionKeyMap, KeyMap, idle_action
from batchenv.interactive.opening import open_screen
from batchenv.interactive.screen import Buttons, Screen, Web, check_size, title_for
from batchenv.interactive.screenshot import save_screenshot
from batchenv.interactive.status import ProgressPrinter, RateMeter, Score, texts_in
from batchenv.interactive.takeover import Autopilot, History
from batchenv.pictures.camera import Camera
from batchenv.pictures.text import draw_text
from batchenv.types import discrete_scalar

_END_SECONDS = 3.0  # how long an episode's end stays on screen
_SKIP_AFTER = 1.0  # a key that comes sooner after the end was meant for the game, and is ignored
_NOTICE_SECONDS = 3.0
_CATCH_UP_STEPS, _CATCH_UP_SECONDS = 4, 0.05  # after a stall, whichever is more
_FRAME_SECONDS = 1 / 60
_TURNS_A_SECOND = 3.0  # of a policy in a turn-based game
_MAX_KEY_LINES = 12
_TAKE_OVER = "TAB"

# Each key's meaning, and the method that it calls.
_CONTROLS = {
    "P": ("pause", "_toggle_pause"),
    "PERIOD": ("single step", "_single_step"),
    "MINUS": ("slower", "_slower"),
    "EQUAL": ("faster", "_faster"),
    "BACKSPACE": ("rewind", "_rewind"),
    "O": ("hide the panel", "_toggle_panel"),
    "F1": ("help", "_toggle_help"),
    "F2": ("restart", "_restart"),
    "F3": ("hide the panel", "_toggle_panel"),
    "F5": ("save the state", "_save_state"),
    "F9": ("load the state", "_load_state"),
    "F12": ("screenshot", "_screenshot"),
    "ESCAPE": ("quit", "_quit"),
}


class Interactive:
    """A game of one row. ``run()`` opens its window; all else works without one.

    Args:
        keys_to_act: From the names of the keys that are down, such as ``["LEFT", "A"]``, to a batch
            of one action, or to ``None`` for no action; or a table such as ``{"LEFT": 0}``.
            The default suits the env.
        synchronous: Take a step for each tap, and not ``tps`` steps a second. The default is to do
            so for envs that are turn-based.
        ob_key, info_key: Where the frames are. By default they are found, or text is shown.
        tps: The default is the env's own pace, unless that is too fast for a person.
        policy: As for ``evaluate``. It plays, but not while a key of the game, or Tab, is held.
            Recorders beneath get the extras ``human`` and ``policy_act``.
        web: Serve a page instead of opening a window: ``True``, a port, or ``"host:port"``.
    """

    def __init__(
        self,
        env: Env,
        keys_to_act: Callable[[Sequence[str]], Any] | Mapping[Any, Any] | None = None,
        synchronous: bool | None = None,
        ob_key: Any = None,
        info_key: str | None = None,
        width: int = 768,
        height: int = 768,
        tps: float | None = None,
        *,
        policy: Policy | None = None,
        web: Web = False,
    ) -> None:
        expect_env(env, "env")
        if env.num != 1:
            raise UsageError(f"Interactive needs an env with num=1; got num={env.num}")
        check_size(width, height)
        self._env, self._size = env, (width, height)
        self._key_map = _key_map_of(env, keys_to_act)
        if synchronous is None:  # a gym3 program that leaves this out expects real time
            synchronous = keys_to_act is None and tps is None and is_turn_based(env)
        self._synchronous = synchronous
        usual_tps = _TURNS_A_SECOND if policy and synchronous else human_tps(env)
        self._tps = usual_tps if tps is None else per_second("tps", tps)
        self._web = web
        self._autopilot = None if policy is None else Autopilot(env, policy)
        self._history = History(env, synchronous)
        self._camera = Camera(env, ob_key, info_key, or_text=True)
        self._camera.keep_last([0])
        # A cart is pushed one way or the other, so the nearest to doing nothing is to take turns.
        is_either_or = env.ac_space == discrete_scalar(2) and isinstance(self._key_map, Chords)
        self._alternates = is_either_or and keys_to_act is None

        self._clock = 0.0  # the seconds for which the game has run
        self._due = 0.0  # steps that the clock has asked for
        self._steps = 0
        self._score = self._final_score = Score()
        self._meter = RateMeter()
        self._printer = ProgressPrinter(synchronous)
        self._picture: np.ndarray | None = None
        self._is_picture_current = False
        self._texts: list[str] = []
        self._end_left = self._notice_left = 0.0
        self._end_text = self._notice = ""
        self._saved: tuple[EnvState, Score] | None = None
        self._is_paused = self._shows_help = self._has_quit = False
        self._waits_for_keys = self._holds_end = self._awaits_start = False
        self._is_remote = env._stack_traits.is_real_time  # which runs on regardless
        self._keyboard = PressedKeys(self._key_map, synchronous, self._is_remote)
        self._shows_panel = True
        self._times_left = 0

    def run(self) -> None:
        """Play until the window or the page is closed, or Escape is pressed."""
        with contextlib.closing(
            open_screen(title_for(self._env), *self._size, self._web)
        ) as screen:
            if self._web:
                screen.offer(self._buttons())
            screen.show(*self._scene())
            self._history.save_if_due(self._score)  # the first save is the slowest
            previous = next_frame = time.monotonic()
            shown: Any = None
            while screen.is_open and not self._has_quit:
                idle = self._idle_seconds() if screen.is_watched else _FRAME_SECONDS
                keys = screen.poll(min(idle, _FRAME_SECONDS) - (time.monotonic() - previous))
                self._read_other_input(screen)
                now = time.monotonic()
                # With nobody at the page, the game stands still.
                self._update(now - previous if screen.is_watched or self._is_remote else 0, *keys)
                previous = now
                if now >= next_frame - _FRAME_SECONDS / 2:
                    scene = self._scene()
                    if shown is None or scene[0] is not shown[0] or scene[1:] != shown[1:]:
                        screen.show(*scene)
                        shown, next_frame = scene, max(next_frame + _FRAME_SECONDS, now)

    def _buttons(self) -> Buttons:
        labels = self._key_map.labels
        game = [key for key in sorted(NAMES - {"ESCAPE"}) if self._key_map.means_something([key])]
        controls = [*COMMON_BUTTONS, ("BACKSPACE", "rewind"), ("F2", "restart")]
        if self._autopilot is not None:
            controls.append((_TAKE_OVER, "take over"))
        return Buttons(
            game=[(key, labels.get(key, "")) for key in game],
            controls=[(key, label) for key, label in controls if key not in game],
            has_sticks=self._key_map.has_sticks and not self._synchronous,
            others=[*_CONTROLS, _TAKE_OVER],
        )

    def _read_other_input(self, screen: Screen) -> None:
        """Read the mouse, the sticks and Caps Lock, and whether the person has left the window."""
        key_map = self._key_map
        is_stopped = self._is_paused or self._shows_help
        for across, down, buttons in screen.take_pointer():
            key_map.point(across, down, 0 if is_stopped else buttons)
        key_map.has_caps_lock = screen.has_caps_lock
        was_tilted = key_map.is_tilted
        key_map.sticks = screen.sticks
        if key_map.is_tilted and not (was_tilted or is_stopped or self._is_between_episodes):
            self._awaits_start = False
        if screen.times_left != self._times_left:
            self._times_left = screen.times_left
            self._awaits_start |= self._waits_for_keys and not self._synchronous

    @property
    def _is_between_episodes(self) -> bool:
        return self._end_left > 0 or self._holds_end

    def _go_on(self) -> None:
        self._end_left, self._holds_end = 0.0, False

    def _idle_seconds(self) -> float:
        """How long until the clock asks for a step."""
        is_waiting = (
            (self._synchronous and self._autopilot is None)
            or self._is_paused
            or (self._shows_help and not self._is_remote)
            or self._is_between_episodes
            or self._awaits_start
        )
        return float("inf") if is_waiting else -self._due / self._tps + 1e-4

    def _update(
        self, dt: float, keys_clicked: Collection[str], keys_pressed: Collection[str]
    ) -> None:
        """Let ``dt`` seconds pass, in which some keys went down, and after which some are held."""
        self._notice_left -= dt
        taps = []
        for key in self._keyboard.read(keys_clicked, keys_pressed):
            if key not in _CONTROLS or (key != "ESCAPE" and self._key_map.means_something([key])):
                taps.append(key)
            elif key in ("F1", "ESCAPE") or not self._shows_help:
                getattr(self, _CONTROLS[key][1])()
        clicks = self._key_map.waiting
        if self._shows_help or self._is_paused or self._has_quit:
            taps = []
            clicks.clear()
            self._keyboard.taps.clear()
            if self._is_paused or self._has_quit or not self._is_remote:
                return
            self._keyboard.held = []  # a remote goes on behind the help
        if self._is_between_episodes:
            # A key so soon after the end was meant for the game.
            if (taps or clicks) and self._end_left < _END_SECONDS - _SKIP_AFTER:
                self._go_on()
            clicks.clear()
            self._end_left = max(self._end_left - dt, 0)
            return
        if taps:
            self._keyboard.queue(taps)
            # Shift alone starts no game, since it may be the start of a shortcut.
            if self._key_map.means_something(taps) or not all(
                key.endswith("_SHIFT") for key in taps
            ):
                self._awaits_start = False
        if self._awaits_start and not self._synchronous:
            return
        self._clock += dt
        if self._synchronous:
            self._take_turns()
        if not self._synchronous or (
            self._autopilot and not (self._wants_control() or self._awaits_start)
        ):
            most = max(_CATCH_UP_STEPS, _CATCH_UP_SECONDS * self._tps)
            self._due += min(dt * self._tps, 1 if self._synchronous else most)
            while self._due > 1e-6 and not self._is_between_episodes:
                self._due -= 1
                self._step()

    def _take_turns(self) -> None:
        """A step for each tap, and for each thing that the mouse has done."""
        waiting = self._key_map.waiting
        while (waiting or self._keyboard.taps) and not self._is_between_episodes:
            ac = waiting.popleft() if waiting else self._key_map(self._keyboard.taps.popleft())
            if ac is not None:
                self._act(ac)
                self._due = -_TURNS_A_SECOND  # so that a policy lets the person take another
        waiting.clear()

    def _wants_control(self) -> bool:
        held = self._keyboard.held
        return self._key_map.is_tilted or _TAKE_OVER in held or self._key_map.means_something(held)

    def _wait_for_players(self) -> None:
        """Begin each episode only at a key, and keep its result on screen until the next."""
        self._waits_for_keys = not self._is_remote and self._autopilot is None
        self._awaits_start = self._waits_for_keys and not self._synchronous

    def _step(self) -> None:
        """Act on the oldest tap that no step has seen, or else on the keys that are held."""
        is_persons = self._autopilot is None or bool(self._keyboard.taps) or self._wants_control()
        keys = self._keyboard.keys_for_step()
        ac = self._key_map(keys) if is_persons else None
        self._act(self._idle_action() if is_persons and ac is None else ac)

    def _idle_action(self) -> Any:
        if self._alternates:
            return np.array([self._steps % 2])
        return Layout(self._env.ac_space, "action").build(idle_action(self._env.ac_space))

    def _act(self, ac: Any) -> None:
        """``None`` leaves the step to the policy."""
        env = self._env
        self._history.before_step(
            1 / (_TURNS_A_SECOND if self._synchronous else self._tps), self._score
        )
        env.act(ac if self._autopilot is None else self._autopilot.action(ac))
        rew, _, first = env.observe()
        self._steps += 1
        self._score = self._score.after(float(rew[0]), env.get_info()[0], self._is_remote)
        self._meter.add(self._clock)
        self._is_picture_current = False
        self._printer.after_step(self._clock, self._steps, self._score, bool(first[0]))
        if first[0]:
            self._end_episode("truncated" if env.ending().truncated[0] else "over")

    def _end_episode(self, how: str) -> None:
        self._final_score = score = self._score
        self._score = Score()
        summary = (
            f"episode {how}: {score.steps} step{'s' * (score.steps != 1)}, return {score.total:g}"
        )
        print(summary + (f", final info {score.info}" if score.info else ""), flush=True)
        if self._is_remote:
            self._tell(summary)
            return
        self._end_text = f"{summary}\npress a key to go on"
        last = self._camera.last_picture(0)
        self._picture = self._picture if last is None else last
        self._end_left, self._due = _END_SECONDS, 0
        self._holds_end = self._waits_for_keys
        self._awaits_start = self._waits_for_keys and not self._synchronous
        self._keyboard.taps.clear()

    def _current_picture(self) -> np.ndarray:
        keeps_last = self._is_between_episodes and self._picture is not None
        if self._picture is None or not (self._is_picture_current or keeps_last):
            has_picture = self._camera.has_picture(0)
            self._picture = (
                self._camera.pictures([0])[0].copy() if has_picture else draw_text("no frame")
            )
            self._texts = texts_in(self._env.observe()[1], 0)
            self._is_picture_current = True
        return self._picture

    def _scene(self) -> tuple[np.ndarray, str, str]:
        """The picture, the panel's text, and what stands out above that."""
        picture = self._current_picture()
        keys = list(self._key_map.help)
        taken = set(self._key_map.uses) - {"ESCAPE"}
        if self._autopilot is not None:
            hints = {_TAKE_OVER: "take over, and do nothing", "BACKSPACE": "rewind"}
            keys += [f"{key}: {what}" for key, what in hints.items() if key not in taken]
        if self._shows_help:
            controls = [
                f"{key}: {what}" for key, (what, _) in _CONTROLS.items() if key not in taken
            ]
            return picture, "\n".join([*controls, "", *keys]), "F1 goes back to the game"
        if not self._shows_panel:
            notices = [self._banner(), self._notice if self._notice_left > 0 else ""]
            return picture, "", "\n".join(filter(None, notices))
        score = self._final_score if self._is_between_episodes else self._score
        sections = [
            self._texts,
            [*score.lines(), *self._pace_lines()],
            [*keys[:_MAX_KEY_LINES], "F1: more keys"],
            score.info_lines(),
            [self._notice] if self._notice_left > 0 else [],
        ]
        return picture, "\n\n".join("\n".join(lines) for lines in sections if lines), self._banner()

    def _pace_lines(self) -> list[str]:
        if self._synchronous:
            lines = ["pace: turn-based"]
        else:
            rate = self._meter.rate()
            lines = [f"steps/s: {'' if rate is None else f'{rate:.0f} of '}{self._tps:.3g}"]
        if self._autopilot is not None:
            lines.append(f"playing: {'you' if self._autopilot.is_overruled else 'the policy'}")
        return lines

    def _banner(self) -> str:
        if self._is_paused:
            return PAUSED
        if self._is_between_episodes:
            return self._end_text
        return "press a key to start" if self._awaits_start else ""

    def _tell(self, notice: str) -> None:
        self._notice, self._notice_left = notice, _NOTICE_SECONDS

    def _toggle_pause(self) -> None:
        self._is_paused = not self._is_paused

    def _single_step(self) -> None:
        if self._synchronous and self._autopilot is None:
            self._tell("in a turn-based game, each of its keys takes one step")
            return
        self._is_paused = True
        self._awaits_start = False
        self._keyboard.taps.clear()
        if self._is_between_episodes:  # the person sees the new episode before it takes a step
            self._go_on()
        elif self._synchronous:
            self._act(None)
        else:
            self._step()

    def _slower(self) -> None:
        self._tps = max(self._tps / 1.5, 0.1)

    def _faster(self) -> None:
        self._tps = min(self._tps * 1.5, 1000)

    def _toggle_panel(self) -> None:
        self._shows_panel = not self._shows_panel

    def _toggle_help(self) -> None:
        self._shows_help = not self._shows_help

    def _quit(self) -> None:
        self._has_quit = True

    def _jump(self, score: Score) -> None:
        self._score = score
        self._printer.printed_total = score.total
        self._is_picture_current = False
        self._go_on()
        self._awaits_start = self._waits_for_keys and not self._synchronous
        self._keyboard.taps.clear()

    def _restart(self) -> None:
        try:
            with contextlib.ExitStack() as stack:
                for layer in layers(self._env):
                    if hasattr(type(layer), "_abandoning"):
                        stack.enter_context(layer._abandoning())  # type: ignore[attr-defined]
                reset(self._env)
        except NoMethodError:
            self._tell("this env cannot restart")
        else:
            self._history.forget()
            self._jump(Score())

    def _save_state(self) -> None:
        try:
            self._saved = get_state(self._env), self._score
        except BatchEnvError as error:
            self._tell(f"cannot save: {error.message}")
        else:
            self._tell("state saved; F9 loads it")

    def _load_state(self) -> None:
        if self._saved is None:
            self._tell("no state is saved; F5 saves one")
            return
        set_state(self._env, self._saved[0])
        self._history.forget()
        self._jump(self._saved[1])
        self._tell("state loaded")

    def _rewind(self) -> None:
        if (earlier := self._history.back()) is None:
            self._tell(f"cannot rewind: {self._history.refusal or 'there is nothing earlier'}")
            return
        set_state(self._env, earlier[0])
        self._jump(earlier[1])
        self._awaits_start = self._autopilot is not None or not self._synchronous

    def _screenshot(self) -> None:
        self._tell(save_screenshot(self._current_picture()))
        print(self._notice, flush=True)


def _key_map_of(env: Env, keys_to_act: Any) -> KeyMap:
    if keys_to_act is None:
        return default_keys(env)
    if isinstance(keys_to_act, Mapping):
        return Chords(env.ac_space, keys_to_act)
    return keys_to_act if isinstance(keys_to_act, KeyMap) else FunctionKeyMap(keys_to_act)
