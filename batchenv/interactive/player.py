"""Plays an env by keyboard."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.core.env import Env, expect_env
from batchenv.core.info import without_unread_frame
from batchenv.core.layout import Layout
from batchenv.core.reset import reset
from batchenv.core.snapshot import same
from batchenv.errors import NoMethodError, UsageError, per_second
from batchenv.interactive.defaults import default_keys, default_tps, is_turn_based
from batchenv.interactive.keymaps import Chords, idle_action
from batchenv.interactive.screen import Screen, check_size, title_for
from batchenv.pictures.camera import Camera
from batchenv.pictures.text import draw_text
from batchenv.system.extras import require

_END_SECONDS = 3.0  # that an episode's end stays on screen
_SKIP_AFTER = 0.4  # before which a key is still part of the game, and does not skip it
_NOTICE_SECONDS = 2.0
_CATCH_UP_STEPS, _CATCH_UP_SECONDS = 4, 0.05  # after a stall, whichever is more
_FRAME_SECONDS = 1 / 60
_MOST_INFO_LINES, _COLUMNS = 8, 61

# Each key's meaning, and the method that it calls.
_CONTROLS = {
    "P": ("pause", "_toggle_pause"),
    "PERIOD": ("single step", "_single_step"),
    "MINUS": ("slower", "_slower"),
    "EQUAL": ("faster", "_faster"),
    "O": ("overlay", "_toggle_overlay"),
    "F1": ("help", "_toggle_help"),
    "F3": ("overlay, where O is the game's", "_toggle_overlay"),
    "F2": ("restart", "_restart"),
    "F5": ("save state, if the env can", "_save_state"),
    "F9": ("load state", "_load_state"),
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
        tps: The default is the env's own pace, or 15.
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
    ) -> None:
        expect_env(env, "env")
        if env.num != 1:
            raise UsageError(f"one keyboard plays one row; got num={env.num}")
        check_size(width, height)
        self._env, self._size = env, (width, height)
        if isinstance(keys_to_act, Mapping):
            keys_to_act = Chords(env.ac_space, keys_to_act)
        self._keys_to_act = keys_to_act or default_keys(env)
        if synchronous is None:  # a gym3 program that leaves this out expects real time
            synchronous = keys_to_act is None and tps is None and is_turn_based(env)
        self._synchronous = synchronous
        self._tps = default_tps(env) if tps is None else per_second("tps", tps)
        self._camera = Camera(env, ob_key, info_key, or_text=True)

        self._due = 0.0  # steps that the clock has asked for
        self._taps: deque[list[str]] = deque()  # those that no step has seen yet
        self._held: list[str] = []
        self._steps = self._episode_steps = 0
        self._episode_return = self._last_rew = 0.0
        self._last_info: dict[str, Any] = {}
        self._picture: np.ndarray | None = None
        self._is_picture_current = False
        self._end_left = self._notice_left = 0.0
        self._end_text = self._notice = ""
        self._saved: Any = None
        self._is_paused = self._shows_help = self._has_quit = False
        self._is_polite = self._needs_key = self._was_played = False
        # A remote runs on regardless, and its whole picture is for clicking on.
        self._is_remote = env._stack_traits.is_real_time
        self._last_keys: Sequence[str] = ()
        self._shows_overlay = not self._is_remote
        if self._is_remote:
            self._tell("F1: help  F3: overlay")

    def run(self) -> None:
        """Play until the window is closed, or Escape is pressed."""
        screen = Screen(title_for(self._env), *self._size)
        try:
            screen.show(*self._scene())
            previous = next_frame = time.monotonic()
            shown: Any = None
            while screen.is_open and not self._has_quit:
                keys = screen.poll(
                    min(self._idle_seconds(), _FRAME_SECONDS) - (time.monotonic() - previous)
                )
                for position in screen.take_pointer():
                    getattr(self._keys_to_act, "point", lambda *_: None)(*position)
                now = time.monotonic()
                self._update(now - previous, *keys)
                previous = now
                if now >= next_frame - _FRAME_SECONDS / 2:
                    scene = self._scene()
                    if shown is None or scene[0] is not shown[0] or scene[1:] != shown[1:]:
                        screen.show(*scene)
                        shown, next_frame = scene, max(next_frame + _FRAME_SECONDS, now)
        finally:
            screen.close()

    @property
    def _is_between_episodes(self) -> bool:
        return self._end_left > 0 or self._needs_key

    def _go_on(self) -> None:
        self._end_left, self._needs_key = 0.0, False

    def _idle_seconds(self) -> float:
        """How long until the clock asks for a step."""
        is_waiting = (
            self._synchronous
            or self._is_paused
            or (self._shows_help and not self._is_remote)
            or self._is_between_episodes
        )
        return float("inf") if is_waiting else -self._due / self._tps + 1e-4

    def _update(
        self, dt: float, keys_clicked: Collection[str], keys_pressed: Collection[str]
    ) -> None:
        """Let ``dt`` seconds pass, in which some keys went down, and after which some are held."""
        self._notice_left -= dt
        self._held, taps = _in_order(keys_pressed), []
        for key in _in_order(keys_clicked):
            if key in _CONTROLS and (key == "ESCAPE" or not self._means_something([key])):
                getattr(self, _CONTROLS[key][1])()
            else:
                taps.append(key)
        if self._shows_help and self._is_remote:  # it goes on, with nothing held
            self._held, taps = [], []
        elif self._shows_help or self._has_quit:
            return
        if self._is_between_episodes:
            # A key so soon after the end was meant for the game.
            if taps and self._end_left < _END_SECONDS - _SKIP_AFTER:
                self._go_on()
            self._end_left = max(self._end_left - dt, 0)
            return
        if taps:
            self._note(taps)
        if self._is_paused:
            return
        if self._synchronous:
            while self._taps and not self._is_between_episodes:
                if (ac := self._keys_to_act(self._taps.popleft())) is not None:
                    self._act(ac)
        else:
            most = max(_CATCH_UP_STEPS, _CATCH_UP_SECONDS * self._tps)
            self._due += min(dt * self._tps, most)
            while self._due > 1e-6 and not self._is_between_episodes:
                self._due -= 1
                self._step()

    def _note(self, taps: list[str]) -> None:
        """Queue the keys that were down at a tap, for a step of their own."""
        keys = [key for key in self._held if key not in taps] + taps
        fires = getattr(self._keys_to_act, "fires", None)
        if fires is None:
            keys = taps if self._synchronous else keys  # as in gym3
        elif not any(fires([*keys, tap]) for tap in taps):
            return  # Alt-Tab must not take a turn
        self._was_played = True
        if self._taps and not self._synchronous and set(self._taps[-1]) <= set(keys) - set(taps):
            self._taps.pop()  # those keys have not come up since: this is the same chord, grown
        self._taps.append(keys)

    def _wait_for_players(self) -> None:
        """Do not run on with nobody there, which would fill a recording with idle episodes; and
        wait at the start if even doing nothing is a move, as on a cart that is always pushed."""
        self._is_polite = True
        is_choice = getattr(self._env.ac_space, "shape", None) == ()
        if (
            not (self._synchronous or self._is_remote)
            and is_choice
            and self._keys_to_act([]) is None
        ):
            self._needs_key, self._end_text = True, "press a key to start"

    def _means_something(self, keys: list[str]) -> bool:
        uses = getattr(self._keys_to_act, "uses", None)
        if uses is not None:
            return any(key in uses for key in keys)
        return not same(self._keys_to_act(keys), self._keys_to_act([]))

    def _step(self) -> None:
        """Act on the oldest tap that no step has seen, or else on the keys that are held."""
        if self._is_remote and self._taps and self._taps[0][-1] in self._last_keys:
            keys = self._taps[0][:-1]  # a key that is typed twice must come up in between
        else:
            keys = self._taps.popleft() if self._taps else self._held
        self._last_keys = keys
        ac = self._keys_to_act(keys)
        if ac is None:
            ac = Layout(self._env.ac_space, "action").build(idle_action(self._env.ac_space))
        self._act(ac)

    def _act(self, ac: Any) -> None:
        self._env.act(ac)
        rew, _, first = self._env.observe()
        self._steps += 1
        self._episode_steps += 1
        self._last_rew = float(rew[0])
        self._episode_return += self._last_rew
        self._last_info = {
            key: value
            for key, value in without_unread_frame(self._env.get_info()[0]).items()
            if key != "reset_info"
            and not (self._is_remote and "." in key)
            and not (isinstance(value, np.ndarray) and value.size > 8)
        }
        self._is_picture_current = False
        if first[0]:
            self._end_episode("truncated" if self._env.ending().truncated[0] else "over")

    def _end_episode(self, how: str) -> None:
        steps = f"{self._episode_steps} step{'s' * (self._episode_steps != 1)}"
        summary = f"episode {how}: {steps}, return {self._episode_return:g}"
        print(summary + (f", final info {self._last_info}" if self._last_info else ""), flush=True)
        if self._is_remote:
            self._episode_steps, self._episode_return = 0, 0.0
            self._tell(summary)
            return
        self._end_text = "\n".join([summary, *self._info_lines(), "", "press a key to go on"])
        last = self._camera.last_picture(0)
        self._picture = self._picture if last is None else last
        self._end_left, self._due = _END_SECONDS, 0
        self._needs_key, self._was_played = self._is_polite and not self._was_played, False
        self._taps.clear()
        self._episode_steps, self._episode_return = 0, 0.0

    def _info_lines(self) -> list[str]:
        with np.printoptions(precision=3):
            pairs = itertools.islice(self._last_info.items(), _MOST_INFO_LINES)
            lines = [f"{k}: {v:.5g}" if isinstance(v, float) else f"{k}: {v}" for k, v in pairs]
        return [line.partition("\n")[0][:48] for line in lines]

    def _current_picture(self) -> np.ndarray:
        keeps_last = self._is_between_episodes and self._picture is not None
        if self._picture is None or not (self._is_picture_current or keeps_last):
            has_picture = self._camera.has_picture(0)
            self._picture = (
                self._camera.pictures([0])[0].copy() if has_picture else draw_text("no frame")
            )
            self._is_picture_current = True
        return self._picture

    def _scene(self) -> tuple[np.ndarray, str, str]:
        """The picture, the text for its corner, and the text for its middle."""
        keys = getattr(self._keys_to_act, "help", [])
        pace = "turn-based" if self._synchronous else f"{self._tps:.3g} steps/s"
        score = f"reward {self._last_rew:.4g}  return {self._episode_return:.5g}"
        lines = [
            f"step {self._episode_steps}  {score}  ({pace})",
            *_packed(self._info_lines())[:2],
            *_packed(["F1: help", *keys])[:3],
        ]
        is_over = self._is_between_episodes and self._steps > 0
        overlay = lines if self._shows_overlay and not is_over else []
        overlay += [self._notice] if self._notice_left > 0 else []
        if self._shows_help:
            taken = set(getattr(self._keys_to_act, "uses", ())) - {"ESCAPE"}
            banner = "\n".join(
                [
                    *keys,
                    "",
                    *(f"{key}: {what}" for key, (what, _) in _CONTROLS.items() if key not in taken),
                ]
            )
        elif self._is_between_episodes:
            banner = self._end_text
        else:
            banner = ""
            overlay += ["paused (P)"] if self._is_paused and self._shows_overlay else []
        return self._current_picture(), "\n".join(overlay), banner

    def _tell(self, notice: str) -> None:
        self._notice, self._notice_left = notice, _NOTICE_SECONDS

    def _toggle_pause(self) -> None:
        self._is_paused = not self._is_paused

    def _single_step(self) -> None:
        self._is_paused = not self._synchronous
        self._go_on()
        self._step()

    def _slower(self) -> None:
        self._tps = max(self._tps / 1.5, 0.1)

    def _faster(self) -> None:
        self._tps = min(self._tps * 1.5, 1000)

    def _toggle_overlay(self) -> None:
        self._shows_overlay = not self._shows_overlay

    def _toggle_help(self) -> None:
        self._shows_help = not self._shows_help

    def _quit(self) -> None:
        self._has_quit = True

    def _jump(self, steps: int, total: float) -> None:
        self._episode_steps, self._episode_return, self._last_rew = steps, total, 0.0
        self._is_picture_current, self._last_info = False, {}
        self._go_on()
        self._taps.clear()

    def _restart(self) -> None:
        try:
            reset(self._env)
        except NoMethodError:
            self._tell("this env cannot restart")
        else:
            self._jump(0, 0.0)

    def _save_state(self) -> None:
        try:
            self._saved = (
                self._env.callmethod("get_state"),
                self._episode_steps,
                self._episode_return,
            )
        except NoMethodError:
            self._tell("this env cannot save its state")
        else:
            self._tell("state saved; F9 loads it")

    def _load_state(self) -> None:
        if self._saved is None:
            self._tell("no state is saved; F5 saves one")
            return
        self._env.callmethod("set_state", self._saved[0])
        self._jump(*self._saved[1:])
        self._tell("state loaded")

    def _screenshot(self) -> None:
        image = require("PIL.Image", "a screenshot").fromarray(self._current_picture())
        names = (Path(f"screenshot-{number:03d}.png") for number in itertools.count())
        path = next(name for name in names if not name.exists())
        try:
            with path.open("xb") as file:
                image.save(file, "png")
        except OSError as error:  # not worth ending the game for
            self._tell(f"cannot write {path}: {error.strerror}")
        else:
            self._tell(f"saved {path}")
        print(self._notice, flush=True)


def _in_order(keys: Collection[str]) -> list[str]:
    return sorted(keys) if isinstance(keys, set | frozenset) else list(keys)


def _packed(items: list[str]) -> list[str]:
    """As few lines as hold ``items``, so that the overlay hides little of the game."""
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + len(item) < _COLUMNS:
            lines[-1] += f"  {item}"
        else:
            lines.append(item)
    return lines
