"""Finds where an env keeps its frames."""

from __future__ import annotations

import contextlib
import functools
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from batchenv.core.batch import keep_last_frames, last_frames
from batchenv.core.calls import ask, call_in_passing
from batchenv.core.env import Env
from batchenv.core.layout import Layout
from batchenv.errors import RemoteError, UsageError, chosen_rows
from batchenv.pictures.convert import Converter
from batchenv.pictures.text import draw_text
from batchenv.types import DictType, Real, TensorType

_SMALLEST_PICTURE = 32  # a side; what is smaller is likelier a grid of codes, if there is an "rgb"


class Camera:
    """Takes pictures from ``info[info_key]`` or ``ob[ob_key]``. With neither, it takes the
    observation if that is a picture, and otherwise ``"rgb"`` from the info or the observation.

    With ``or_text``, an env that has no picture is drawn as its text, or as its observation's, and
    unclear frames are shown by a guess: that is for windows, where nothing is kept.
    """

    def __init__(
        self,
        env: Env,
        ob_key: Any = None,
        info_key: str | None = None,
        *,
        layout: str | None = None,
        value_range: Sequence[float] | None = None,
        or_text: bool = False,
    ) -> None:
        self._env, space = env, env.ob_space
        if ob_key is not None and info_key is not None:
            raise UsageError("give ob_key or info_key, not both")
        if ob_key is not None and not (isinstance(space, DictType) and ob_key in space):
            raise UsageError(f"the observation space {space} has no key {ob_key!r}")
        self._is_text = self._keeps_last = self._must_ask_again = False
        self._name = secrets.token_hex(4)
        self._kept: set[int] = set()
        self._shape: tuple[int, ...] | None = None
        if ob_key is None and info_key is None:
            shape = space.shape if isinstance(space, TensorType) else ()
            children = space.items() if isinstance(space, DictType) else ()
            keys = [key for key, child in children if key == "rgb" or _is_large(child)]
            if not _is_large(space) and "rgb" in env.get_info()[0]:
                info_key = "rgb"
            elif "rgb" in keys or len(keys) == 1:
                ob_key = "rgb" if "rgb" in keys else keys[0]
            elif or_text and not _is_large(space) and (self._renders_text or not _is_rgb(space)):
                self._is_text = True
            elif len(shape) < 2:  # with or_text, the branch above has taken these
                raise UsageError(
                    f"the observation {space} is not a picture, and the info has no 'rgb'. "
                    "Make the env with render_mode='rgb_array', or give ob_key or info_key"
                )
        self._ob_key, self._info_key = ob_key, info_key
        name = f"info[{info_key!r}]" if info_key else "the observation"
        name += "" if ob_key is None else f"[{ob_key!r}]"
        self._convert = Converter(
            name, layout, self._bounds() if value_range is None else value_range, lenient=or_text
        )

    @functools.cached_property
    def _renders_text(self) -> bool:
        return bool(ask(self._env, "render_mode") == "ansi")

    def _bounds(self) -> tuple[float, float] | None:
        """The range that the space declares for frames of reals."""
        space: Any = self._env.ob_space
        real = getattr(space if self._ob_key is None else space[self._ob_key], "eltype", None)
        if self._info_key or not isinstance(real, Real) or real.low is None or real.high is None:
            return None
        low, high = float(np.min(real.low)), float(np.max(real.high))
        return (low, high) if 0 < high - low < 1e6 else None

    def has_picture(self, row: int) -> bool:
        """An env written for gym3 may have no info until its first step."""
        return self._info_key is None or self._info_key in self._env.get_info()[row]

    def pictures(self, rows: Sequence[int]) -> list[np.ndarray]:
        """They may be views of the env's own arrays."""
        if self._is_text:
            return self._texts(rows)
        if self._info_key is None:
            return self._of(self._env.observe()[1], rows)
        infos = self._env.get_info()
        if self._info_key not in infos[rows[0]]:
            raise UsageError(
                f"the info has no {self._info_key!r}; it has {list(infos[rows[0]])}. "
                "For 'rgb', make the env with render_mode='rgb_array'"
            )
        pictures = [self._converted(infos[row].get(self._info_key), row) for row in rows]
        self._shape = pictures[0].shape
        return pictures

    def keep_last(self, rows: Iterable[int]) -> None:
        """Have the source render the last frames of these rows' episodes, before it resets them."""
        wanted = set(rows)
        is_rendered = self._renders_text if self._is_text else self._info_key == "rgb"
        if is_rendered and (wanted != self._kept or self._must_ask_again):
            env = self._env
            mask = [row in wanted for row in range(env.num)]
            with contextlib.suppress(AttributeError, RemoteError):  # not every source can
                keep_last_frames(env, self._name, mask)
                self._keeps_last = True
            self._kept, self._must_ask_again = wanted, False

    def ask_again(self) -> None:
        """After a reset, which may be a restart: a new worker has not heard what to keep."""
        self._must_ask_again = True

    def last_picture(self, row: int) -> np.ndarray | None:
        """The end of the episode that has just ended, if it is known."""
        if self._keeps_last and row in self._kept:
            frame = last_frames(self._env)[row]
            if frame is None or self._is_text:
                return None if frame is None else _draw_rendered(frame)
            picture = self._converted(frame, row)
            # A wrapper may have changed the frames that come by the info, and has not seen this
            # one.
            return picture if self._shape in (None, picture.shape) else None
        last_ob = None if self._info_key or self._is_text else self._env.ending().ob
        return None if last_ob is None else self._of(last_ob, [row])[0]

    def _of(self, ob: Any, rows: Sequence[int]) -> list[np.ndarray]:
        batch = ob if self._ob_key is None else ob[self._ob_key]
        return [self._converted(batch[row], row) for row in rows]

    def _converted(self, frame: Any, row: int) -> np.ndarray:
        try:
            return self._convert(frame)
        except UsageError as error:
            raise UsageError(error.message, [row]) from None

    def _texts(self, rows: Sequence[int]) -> list[np.ndarray]:
        if self._renders_text:
            texts = call_in_passing(self._env, "render")
            return [_draw_rendered(texts[row] or "") for row in rows]
        layout = Layout(self._env.ob_space, "ob")
        pairs = list(zip(layout.leaves, layout.flatten(self._env.observe()[1]), strict=True))
        with np.printoptions(precision=3, suppress=True, linewidth=40, threshold=100):
            pages = ["\n".join(f"{leaf.name}: {x[row]!s}" for leaf, x in pairs) for row in rows]
        return [draw_text("\n".join(line.ljust(44) for line in p.split("\n"))) for p in pages]


def _is_large(space: Any) -> bool:
    shape = getattr(space, "shape", ())
    return len(shape) in (2, 3, 4) and sorted(shape)[-2] >= _SMALLEST_PICTURE


def _is_rgb(space: Any) -> bool:
    """Whether it is colour pixels, however few."""
    return getattr(space, "shape", ())[2:] == (3,) and np.array_equal(
        getattr(space.eltype, "n", 0), 256
    )


def _draw_rendered(text: Any) -> np.ndarray:
    return draw_text(text.getvalue() if hasattr(text, "getvalue") else str(text))  # as in old envs


def choose_view(env_index: int, grid: Iterable[int] | bool, num: int) -> tuple[int, list[int]]:
    """The leading row, and the rows to show."""
    if not -num <= env_index < num:
        raise UsageError(f"env_index must be a row from 0 to {num - 1}; got {env_index}")
    shown = [env_index % num] if grid is False else None if grid is True else grid
    return env_index % num, chosen_rows("grid", shown, num)
