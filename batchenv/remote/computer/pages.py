"""Pages in Chromium as tasks."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import shutil
import socket
import time
import urllib.parse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from batchenv.errors import EnvError, MissingExtraError, UsageError
from batchenv.remote.computer.actions import Action, Key, chords_in
from batchenv.remote.computer.devtools import DevTools, LinkError
from batchenv.remote.computer.env import ComputerEnv
from batchenv.remote.computer.machines import Episode, LocalMachine
from batchenv.remote.desktop.xvnc import expect_linux
from batchenv.remote.env import check_size
from batchenv.remote.keysyms import chord, keysym

Page = str | os.PathLike[str]

_FLAGS = (
    *("incognito", "test-type", "no-first-run", "no-default-browser-check", "disable-infobars"),
    *("remote-debugging-pipe", "window-position=0,0", "force-device-scale-factor=1"),
    *("disable-gpu", "disable-smooth-scrolling", "disable-extensions", "password-store=basic"),
    *("disable-background-networking", "disable-component-update", "disable-sync", "disable-quic"),
    *("disable-breakpad", "disable-crash-reporter", "no-proxy-server", "mute-audio"),
    "force-webrtc-ip-handling-policy=disable_non_proxied_udp",
    "disable-features=Translate,BackForwardCache,AutofillServerCommunication,OptimizationHints",
)
# Chromium wants its link on descriptors 3 and 4. Only this fixed text is read by the shell.
_WITH_LINK = ("sh", "-c", 'exec "$@" 3<&0 4>&0 </dev/null', "sh")
# What belongs to the tab, and so can be reached only from a page of that origin.
_WIPE = "if (top === self) { name = ''; sessionStorage.clear(); localStorage.clear(); }"
_LOADED = """document.readyState === "complete" ||
    new Promise(done => addEventListener("load", () => setTimeout(done)))"""
_EDITING_KEYS = set(chord("a+c+v+x+y+z+left+right+up+down+home+end+backspace+delete"))
_TRIES = 10
_DOUBLE_CLICK_SECONDS, _NEAR = 0.55, 6
_PAINTED = "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"


class _DialogError(Exception):
    """The page has opened a dialog, and runs nothing until that is closed."""


def find_chromium() -> str:
    expect_linux()
    names = ("chromium", "chromium-browser", "google-chrome")
    if (path := next(filter(None, map(shutil.which, names)), None)) is None:
        raise MissingExtraError("a page needs Chromium: on Debian, `apt install chromium`")
    return path


def _url_of(page: Page) -> str:
    if isinstance(page, str) and page.startswith(("http://", "https://", "file://")):
        return page
    if not isinstance(page, str | os.PathLike) or not Path(page).is_file():
        raise UsageError(f"page must be an HTML file, or an http address; there is no file {page}")
    return Path(page).resolve().as_uri()


def _resolver_rules(url: str) -> str:
    """Every host and port but the page's own is made unknown."""
    parts = urllib.parse.urlsplit(url)
    if parts.scheme == "file":
        return "MAP * ~NOTFOUND"
    host = f"[{parts.hostname}]" if ":" in (parts.hostname or "") else parts.hostname
    own = f"{host}:{parts.port or (443 if parts.scheme == 'https' else 80)}"
    return f"MAP {own} {own}, MAP * ~NOTFOUND"


def _in_lower_case(code: int) -> int:
    return ord(chr(code).lower()) if code < 128 else code


def _may_change_the_browser(action: Action) -> bool:
    keys = getattr(action, "keys", "")
    pressed = {
        _in_lower_case(code) for codes in (chords_in(keys) if keys else ()) for code in codes
    }
    pressed.discard(keysym("shift"))
    if keysym("ctrl") in pressed:
        return not (isinstance(action, Key) and pressed - {keysym("ctrl")} <= _EDITING_KEYS)
    opens_menu = getattr(action, "button", "") == "right" or keysym("menu") in pressed
    return opens_menu or any(keysym("f1") <= code <= keysym("rhyper") for code in pressed)


def _primitive_in(result: dict[str, Any]) -> Any:
    text = result.get("unserializableValue")  # NaN, an infinity, -0, or a BigInt such as 5n
    if text is None:
        return result.get("value")
    return int(text[:-1]) if result["type"] == "bigint" else float(text)


def _is_true(result: dict[str, Any]) -> bool:
    """To JavaScript, every object is true, even an empty one, and NaN is false."""
    if "objectId" in result:
        return True
    return bool(_primitive_in(result)) and result.get("unserializableValue") != "NaN"


def _reward_by(expression: str, episode: Episode) -> Any:
    return episode._machine.reward_by(expression)


class PageMachine(LocalMachine):
    """One Chromium for all episodes, which is wiped of all that a page can store. An agent that may
    have changed the browser itself, as by zooming or opening a window, gets a new one."""

    def __init__(
        self,
        page: Page | Callable[[Episode], Page],
        start: str | None,
        done: str | None,
        window: tuple[int, int] | None,
        size: tuple[int, int],
    ) -> None:
        super().__init__(size)
        self._page, self._start, self._done = page, start, done
        self._window = window or size
        self._tools: DevTools | None = None
        self._rules = ""
        self._session = ""
        self._is_spoiled = False
        self._last_action = self._action_before_reset = 0.0, Action()  # each with its time
        self._has_dialog = False

    def new_home(self) -> Path:
        home = self._desktop.directory / "episode"
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir()
        return home

    def _open_browser(self, rules: str) -> None:
        self.end_program()
        flags = [*_FLAGS, f"host-resolver-rules={rules}", "app=data:text/html,"]
        if os.geteuid() == 0:  # it does not start as root otherwise
            flags.append("no-sandbox")
        ours, theirs = socket.socketpair()
        self._tools = tools = DevTools(ours, self._on_event)
        self._rules = rules
        self._is_spoiled = self._has_dialog = self.has_quit = False
        with theirs:
            self._desktop.new_home()
            command = [*_WITH_LINK, find_chromium(), *(f"--{flag}" for flag in flags)]
            self._launch(command, 0, stdin=theirs.fileno())
        try:
            self._wait_for(
                lambda: bool(self._tabs() and self._x.windows()), "Chromium has no window"
            )
        except EnvError:
            time.sleep(0.1)  # for its exit status, which says more
            self._expect_running(" before it was ready")
            raise
        self._session = tools.call("Target.attachToTarget", targetId=self._tabs()[0], flatten=True)[
            "sessionId"
        ]
        self._call("Page.enable")
        self._x.put_in_corner(self._x.windows()[-1], *self._window)
        self._x.focus_newest_window()

    def _tabs(self) -> list[str]:
        assert self._tools is not None
        targets = self._tools.call("Target.getTargets")["targetInfos"]
        return [target["targetId"] for target in targets if target["type"] == "page"]

    def _call(self, method: str, **params: Any) -> Any:
        assert self._tools is not None
        return self._tools.call(method, self._session, **params)

    def perform(self, action: Action) -> None:
        self._is_spoiled |= _may_change_the_browser(action)
        # Chromium would take an episode's first click and the last one's for a double click.
        when, earlier = self._action_before_reset
        if any(math.dist(a, b) < _NEAR for a in action._points() for b in earlier._points()):
            self.pause(max(when + _DOUBLE_CLICK_SECONDS - time.monotonic(), 0))
        super().perform(action)
        if action._points():
            self._last_action = time.monotonic(), action

    def _on_event(self, method: str, params: Any, session: str | None) -> None:
        if session != self._session:
            return
        if method == "Inspector.targetCrashed":
            raise EnvError("the page has crashed")
        if method.startswith("Page.javascriptDialog"):
            self._has_dialog = method.endswith("Opening")
            if self._has_dialog:
                raise _DialogError

    def begin(self, episode: Episode) -> None:
        url = _url_of(self._page(episode) if callable(self._page) else self._page)
        rules = _resolver_rules(url)
        if self._tools is None or self._is_spoiled or self._rules != rules or not self._has_left():
            self._open_browser(rules)
        self._let_go()
        self._action_before_reset = self._last_action
        self._load_afresh(url)
        if self._start is not None:
            task = self.evaluate(f"(seed => ({self._start}))({episode.seed})")
            episode.task = episode.task or (task if isinstance(task, str) else "")
        self.evaluate(_PAINTED)
        self.settle(0.02, 5.0)

    def _has_left(self) -> bool:
        """Leave the last episode's page, so that nothing of it can run, if that can be done."""
        if self.has_quit or self._has_dialog or len(self._tabs()) != 1:
            return False
        try:
            self._go_to("about:blank")
        except _DialogError:  # it asks whether to leave
            return False
        return True

    def _load_afresh(self, url: str) -> None:
        parts = urllib.parse.urlsplit(url)
        self._call(
            "Storage.clearDataForOrigin",
            origin=f"{parts.scheme}://{parts.netloc}",
            storageTypes="all",
        )
        self._call("Network.clearBrowserCookies")
        self._call("Network.clearBrowserCache")
        wiping = self._call("Page.addScriptToEvaluateOnNewDocument", source=_WIPE)
        with contextlib.suppress(_DialogError):  # `evaluate` dismisses it
            self._go_to(url)
        self.evaluate(_LOADED)
        self._call("Page.removeScriptToEvaluateOnNewDocument", **wiping)
        self._call("Page.resetNavigationHistory")

    def _go_to(self, url: str) -> None:
        if error := self._call("Page.navigate", url=url).get("errorText"):
            raise EnvError(f"Chromium cannot load {url}: {error}")
        self._evaluate(_LOADED)

    def evaluate(self, expression: str) -> Any:
        result = self._evaluate_past_dialogs(expression)
        if "objectId" not in result:
            return _primitive_in(result)
        if result["type"] != "object" or result.get("subtype") == "node":
            return result["description"]  # as data, an element would be an empty dict
        itself = "function () { return this; }"
        answer = self._call(
            "Runtime.callFunctionOn",
            objectId=result["objectId"],
            functionDeclaration=itself,
            returnByValue=True,
        )
        return answer["result"].get("value")

    def reward_by(self, expression: str) -> Any:
        """A number is the reward. Of an object, a bool, null or undefined, the truth is."""
        result = self._evaluate_past_dialogs(expression)
        is_taken_as_it_is = result["type"] in ("number", "bigint", "string")
        return _primitive_in(result) if is_taken_as_it_is else _is_true(result)

    def _evaluate_past_dialogs(self, expression: str) -> Any:
        """A dialog that is in the way is dismissed."""
        for _ in range(100):
            try:
                if self._has_dialog:
                    self._call("Page.handleJavaScriptDialog", accept=False)
                    self._has_dialog = False
                return self._evaluate(expression)
            except _DialogError:
                pass
        raise EnvError("the page opens one dialog after another")

    def _evaluate(self, expression: str) -> Any:
        """Return DevTools' description of the expression's value."""
        answer = self._call("Runtime.evaluate", expression=expression, awaitPromise=True)
        if details := answer.get("exceptionDetails"):
            reason = details.get("exception", {}).get("description") or details["text"]
            raise EnvError(f"the page's script {expression!r:.80} raised {reason:.300}")
        return answer["result"]

    def is_over(self) -> bool:
        for tries_left in range(_TRIES - 1, -1, -1):
            try:
                return self._is_done()
            except _DialogError:
                return False  # which the agent is to answer
            except LinkError:  # the page is on its way to another, or Chromium to its exit
                self.has_quit = self._desktop.exit_status() == 0
                if self.has_quit:
                    break
                self._expect_running()
                if not tries_left:
                    raise
                self.settle(0.05, 1.0)
        return True

    def _is_done(self) -> bool:
        if self._has_dialog:
            self._tabs()  # by when it has told of the dialog's end
        return not self._has_dialog and _is_true(self._evaluate(self._done or "false"))

    def end_program(self) -> None:
        super().end_program()
        if self._tools is not None:
            self._tools.close()
        self._tools = None

    def close(self) -> None:
        try:
            self.end_program()
        finally:
            super().close()


class PageEnv(ComputerEnv):
    """A ``ComputerEnv`` whose screen is a page in Chromium, which can reach nothing but that page's
    own host and port. A reset wipes what the page has stored, and loads it again.

    Args:
        page: An HTML file or an address, or a function from the episode to one.
        check: As for ``ComputerEnv``, where it may call ``episode.evaluate(javascript)``; or an
            expression in JavaScript for the reward.
        start: An expression that is run once the page has loaded, and can read ``seed``. If
            ``setup`` gives no text, its value is the task's.
        done: An expression that is true once the page has ended the episode.
        window: The size in which the page is laid out, if the screen is to show only its corner.
        options: The others of ``ComputerEnv``.
    """

    def __init__(
        self,
        page: Page | Callable[[Episode], Page],
        num: int = 1,
        size: tuple[int, int] | None = None,
        setup: Callable[[Episode], str | None] | None = None,
        check: Callable[[Episode], float] | str | None = None,
        *,
        start: str | None = None,
        done: str | None = None,
        window: tuple[int, int] | None = None,
        **options: Any,
    ) -> None:
        find_chromium()
        self._settings = start, done, None if window is None else check_size(window)
        function = functools.partial(_reward_by, check) if isinstance(check, str) else check
        address: Any = page if callable(page) else _url_of(page)
        super().__init__(address, num, size, setup, function, **{"settle": 0.05, **options})

    def _machine_for(self, command: Any, size: tuple[int, int]) -> Callable[[], Any]:
        return functools.partial(PageMachine, command, *self._settings, size)
