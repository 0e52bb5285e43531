"""Speeds up the Atari wrappers of SB3, CleanRL and Gymnasium, and leaves their results as they are.

The user's own wrappers stay in place, and do all that concerns lives, resets, rewards and files. We
replace only the methods that handle pixels. The game then converts no skipped screen to colour, and
the two screens that count go through the kernel of ``CompiledScreens``.

A class is known by the digest of its source, so a copy in another package is known too, and a
release that changes it is left alone.
"""

from __future__ import annotations

import ast
import contextlib
import hashlib
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchenv.checkpoints.kinds import by_class, is_known_class
from batchenv.interop.atari_job import BEFORE, LAST
from batchenv.interop.atari_screen import CompiledScreens, screens_of
from batchenv.interop.gym_api import CHECKERS

_KNOWN_SOURCES: dict[str, tuple[str, ...]] = {
    "AtariEnv": ("806aa393e2b2",),
    "AtariPreprocessing": ("46c47aa3d6bf",),
    "MaxAndSkipEnv": ("4ca4591cbca7",),
    "WarpFrame": ("f0b13e349960",),
    "ResizeObservation": ("3b93addba206",),
    "GrayscaleObservation": ("9f5e31155dba",),
    "StickyActionEnv": ("c407b6a9cdbd",),
    "NoopResetEnv": ("894cddc4901b",),
    "EpisodicLifeEnv": ("5a60c9752947",),
    "FireResetEnv": ("44c7eb22b8cc",),
    "ClipRewardEnv": ("e141529671b6",),
}
# These never look at an observation. They are known by their package, as they take no part.
_BOOKKEEPERS = ("Monitor", "RecordEpisodeStatistics", "RecordVideo", "TimeLimit", *CHECKERS)
_PASS_FRAMES_ON = (
    "StickyActionEnv",
    "NoopResetEnv",
    "EpisodicLifeEnv",
    "FireResetEnv",
    "ClipRewardEnv",
)
_METHODS = frozenset({"step", "observation", "_get_obs"})
_IN_THE_KERNEL = object()  # an observation that has not been drawn yet


def install(layers: list[Any]) -> Shortcut | None:
    """Speed up the env that has these ``layers``, outermost first, if it is a stack that we
    know."""
    game, *wrappers = reversed(layers)
    if not _is_known(game, "AtariEnv") or game._obs_type != "rgb" or game.sound_obs:
        return None
    acting = [wrapper for wrapper in wrappers if not _passes_frames_on(wrapper)]
    if acting and _is_known(acting[0], "AtariPreprocessing"):
        return _shortcut_for_preprocessing(game, acting[0])
    if len(acting) < 2 or not _is_known(acting[0], "MaxAndSkipEnv") or acting[0]._skip < 2:
        return None
    skipper, resizer = acting[:2]
    if _is_known(resizer, "WarpFrame") and resizer.width == resizer.height:
        screens = screens_of(game.ale, resizer.width, is_grey=True, merges_colours=True)
    elif _is_known(resizer, "ResizeObservation") and resizer.shape[0] == resizer.shape[1]:
        screens = screens_of(game.ale, resizer.shape[0], is_grey=False)
    else:
        return None
    if not isinstance(screens, CompiledScreens):
        return None
    shortcut = _SkipAndResize(game, screens, skipper, resizer)
    if len(acting) > 2 and _is_known(acting[2], "GrayscaleObservation"):
        shortcut.replace(acting[2], "observation", _ChangedPixelsOnly(acting[2].func).convert)
    return shortcut


def _shortcut_for_preprocessing(game: Any, wrapper: Any) -> Shortcut | None:
    width, height = wrapper.screen_size
    if wrapper.frame_skip < 2 or width != height:
        return None
    screens = screens_of(game.ale, width, wrapper.grayscale_obs)
    return _Preprocess(game, screens, wrapper) if isinstance(screens, CompiledScreens) else None


def _passes_frames_on(wrapper: Any) -> bool:
    name = type(wrapper).__name__
    if name in _BOOKKEEPERS:
        return is_known_class(type(wrapper)) and not _METHODS & vars(wrapper).keys()
    return name in _PASS_FRAMES_ON and _is_known(wrapper, name)


def _is_known(layer: Any, name: str) -> bool:
    kind = type(layer)
    if kind.__name__ != name or _METHODS & vars(layer).keys():
        return False
    return source_digest(kind, *map(id, vars(kind).values())) in _KNOWN_SOURCES[name]


@by_class
def source_digest(kind: type, *version: int) -> str:
    """Return a digest of a class's methods, without their docstrings, annotations and layout.

    ``version`` is only a part of the cache's key, so that a patched class gets a new digest.
    """
    texts = [base.__name__ for base in kind.__bases__]
    for name, member in sorted(vars(kind).items()):
        if inspect.isfunction(member) and name in (*_METHODS, "reset", "reward", "__init__"):
            try:
                tree = ast.parse(textwrap.dedent(inspect.getsource(member.__code__)))
            except (OSError, SyntaxError):
                return ""
            function: Any = tree.body[0]
            body = function.body[1:] if ast.get_docstring(function) else function.body
            if name != "__init__" or "func=" in ast.unparse(function):
                texts += [name, *map(ast.unparse, body)]
    text = "".join(char for char in "".join(texts) if char not in "() \n")
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _no_observation() -> None:
    """Stands in for the game's ``_get_obs``, while the frames of one step are played."""


class Shortcut:
    """The real wrapper has a buffer of two screens, which shows when a game ends in mid-step.

    That buffer is written only when it is needed, from the palette indices that are kept here.
    """

    def __init__(self, game: Any, screens: CompiledScreens) -> None:
        self._game = game
        self._screens = screens
        self._reading: dict[int, np.ndarray] = {}  # the screens of the step that is under way
        self._unwritten: dict[int, np.ndarray] = {}  # those of the last step that had both
        self._replaced: list[tuple[Any, str]] = []

    def replace(self, wrapper: Any, name: str, method: Any) -> None:
        self._replaced.append((wrapper, name))
        setattr(wrapper, name, method)

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Within this, the wrappers are as they would be without the shortcut."""
        self.write_back()
        methods = [vars(wrapper).pop(name) for wrapper, name in self._replaced]
        try:
            yield
        finally:
            for (wrapper, name), method in zip(self._replaced, methods, strict=True):
                setattr(wrapper, name, method)

    def _read(self, which: int) -> None:
        self._screens.read(which)
        self._reading[which] = self._screens.indices()

    def _has_read_both(self) -> bool:
        if len(self._reading) < 2:
            return False
        self._unwritten, self._reading = self._reading, {}
        return True

    def write_back(self) -> None:
        """Bring the real wrapper's buffer up to date."""
        for screens in (self._unwritten, self._reading):
            if screens:
                self._write({which: self._screens.colours(x) for which, x in screens.items()})
        self.forget()

    def forget(self) -> None:
        """The real wrapper's buffer is up to date, since it has been written."""
        self._unwritten, self._reading = {}, {}

    def _write(self, screens: dict[int, np.ndarray]) -> None:
        raise NotImplementedError


class _SkipAndResize(Shortcut):
    def __init__(self, game: Any, screens: CompiledScreens, skipper: Any, resizer: Any) -> None:
        super().__init__(game, screens)
        self._skipper = skipper
        self._resize = resizer.observation
        self._shape = resizer.observation_space.shape
        self.replace(skipper, "step", self._step)
        self.replace(resizer, "observation", self._observation)

    def _step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        skipper, total = self._skipper, 0.0
        self._game._get_obs = _no_observation
        try:
            for frames_left in range(skipper._skip - 1, -1, -1):
                _, reward, terminated, truncated, info = skipper.env.step(action)
                if frames_left < 2:
                    self._read(BEFORE if frames_left else LAST)
                total += float(reward)
                if terminated or truncated:
                    break
        finally:
            del self._game._get_obs
        if self._has_read_both():
            return _IN_THE_KERNEL, total, terminated, truncated, info
        self.write_back()
        return skipper._obs_buffer.max(axis=0), total, terminated, truncated, info

    def _observation(self, ob: Any) -> Any:
        if ob is not _IN_THE_KERNEL:
            return self._resize(ob)
        return self._screens.frame().reshape(self._shape)

    def _write(self, screens: dict[int, np.ndarray]) -> None:
        for which, screen in screens.items():
            self._skipper._obs_buffer[which] = screen


class _Preprocess(Shortcut):
    def __init__(self, game: Any, screens: CompiledScreens, wrapper: Any) -> None:
        super().__init__(game, screens)
        self._wrapper = wrapper
        self._reset_wrapper = wrapper.reset
        self.replace(wrapper, "step", self._step)
        self.replace(wrapper, "reset", self._reset)

    def _reset(self, **kwargs: Any) -> Any:
        self.forget()  # the real reset overwrites both screens
        return self._reset_wrapper(**kwargs)

    def _step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        wrapper, total = self._wrapper, 0.0
        self._game._get_obs = _no_observation
        try:
            for frames_left in range(wrapper.frame_skip - 1, -1, -1):
                _, reward, terminated, truncated, info = wrapper.env.step(action)
                total += reward
                if wrapper.terminal_on_life_loss:
                    lives = wrapper.ale.lives()
                    terminated, wrapper.lives = terminated or lives < wrapper.lives, lives
                wrapper.game_over = terminated
                if terminated or truncated:
                    break
                if frames_left < 2:
                    self._read(BEFORE if frames_left else LAST)
        finally:
            del self._game._get_obs
        if not self._has_read_both():
            self.write_back()
            return wrapper._get_obs(), total, terminated, truncated, info
        ob = self._screens.frame().reshape(wrapper.observation_space.shape)
        if wrapper.scale_obs:
            ob = np.asarray(ob, dtype=np.float32) / 255.0
        return ob, total, terminated, truncated, info

    def _write(self, screens: dict[int, np.ndarray]) -> None:
        merged, before = self._wrapper.obs_buffer
        before[...] = screens[BEFORE].reshape(before.shape)
        if LAST in screens:
            np.maximum(screens[LAST].reshape(merged.shape), before, out=merged)


class _ChangedPixelsOnly:
    """Applies a function of single pixels to those that differ from the last frame's."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._last: tuple[np.ndarray, np.ndarray] | None = None

    def convert(self, frame: np.ndarray) -> np.ndarray:
        if self._last is None:
            result = self._function(frame)
        else:
            changed = np.flatnonzero(frame != self._last[0]) // 3
            result = self._last[1].copy()
            result.reshape(-1)[changed] = self._function(frame.reshape(-1, 3)[changed]).reshape(-1)
        self._last = frame.copy(), result.copy()
        return result  # type: ignore[no-any-return]
