"""Pictures and videos for notebooks, and for machines with no display."""

from __future__ import annotations

import base64
import io
import os
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.core.env import Env
from batchenv.errors import UsageError, whole_number
from batchenv.pictures import compose
from batchenv.pictures.camera import Camera, choose_view
from batchenv.pictures.convert import Converter
from batchenv.pictures.marks import mark
from batchenv.recorders.encoder import Encoder, Settings, expect_filmable
from batchenv.system.extras import require
from batchenv.system.files import writing

_COMFORTABLE_SIDE = 256
_MAX_ROWS = 16
_MAX_FILE_BYTES = 200_000_000  # a notebook keeps a copy of what it shows
_MEDIA_TYPES = {"mp4": "video/mp4", "webm": "video/webm", "gif": "image/gif", "png": "image/png"}


@dataclass(frozen=True)
class Shown:
    """A picture or a video, which a notebook displays."""

    format: str
    data: bytes = field(repr=False)

    def _repr_png_(self) -> bytes | None:
        return self.data if self.format == "png" else None

    def _repr_html_(self) -> str | None:
        if self.format == "png":
            return None
        source = f"data:{_MEDIA_TYPES[self.format]};base64,{base64.b64encode(self.data).decode()}"
        if self.format == "gif":
            return f'<img src="{source}">'
        return f'<video controls autoplay loop muted src="{source}"></video>'

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to a new file."""
        with writing(Path(path)), open(path, "xb") as file:
            file.write(self.data)


def show(
    env_or_trajectory: Env | Mapping[str, Any] | str | os.PathLike[str],
    *,
    rows: Iterable[int] | None = None,
    scale: int | None = None,
    fps: float = 30,
) -> Shown:
    """Return what a notebook displays: a picture of an env's rows, by default the first 16; a video
    of a recorded episode; or the video in an mp4, webm or gif file.

    Small frames are enlarged, unless ``scale`` says by how much.

    >>> import batchenv
    >>> show(batchenv.make("native/Snake-v0", num=4))
    Shown(format='png')
    """

    def enlarged(picture: np.ndarray) -> np.ndarray:
        usual = max(1, _COMFORTABLE_SIDE // max(picture.shape[:2]))
        factor = usual if scale is None else whole_number("scale", scale, 1)
        expect_filmable(np.broadcast_to(0, np.multiply(picture.shape[:2], factor)))
        return compose.enlarge(picture, factor)

    if isinstance(env_or_trajectory, str | os.PathLike):
        if rows is not None or scale is not None:
            raise UsageError("a file is shown as it is; leave out rows and scale")
        return _read_file(Path(env_or_trajectory).expanduser())
    if isinstance(env := env_or_trajectory, Env):
        shown = choose_view(0, range(min(env.num, _MAX_ROWS)) if rows is None else rows, env.num)[1]
        picture = enlarged(compose.tile(Camera(env, or_text=True).pictures(shown)))
        require("PIL.Image", "show").fromarray(picture).save(png := io.BytesIO(), "png")
        return Shown("png", png.getvalue())
    if not isinstance(env, Mapping) or not {"ob", "info"} <= env.keys():
        raise UsageError(
            "show takes an Env, one episode from load_trajectories, or the path of a video; got "
            + type(env).__name__
        )
    if (pictures := stored_pictures(env)) is None:
        raise UsageError(
            "this episode holds no frames. Record with render_mode='rgb_array', or make a video "
            "with `batchenv replay DIR --video DIR`"
        )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "episode.mp4")
        encoder = Encoder(path, Settings("mp4", fps, {}), enlarged(pictures(0)))
        try:
            for step in range(len(env["info"])):
                encoder.write(enlarged(pictures(step)))
        finally:
            encoder.close()
        return Shown("mp4", path.read_bytes())


def _read_file(path: Path) -> Shown:
    format = path.suffix.lower().removeprefix(".")
    if format not in _MEDIA_TYPES or not path.is_file():
        raise UsageError(f"{path} is not an mp4, webm, gif or png file; give the path of one")
    if not 0 < path.stat().st_size <= _MAX_FILE_BYTES:
        raise UsageError(f"{path} is empty, or over the limit of {_MAX_FILE_BYTES:,} bytes")
    return Shown(format, path.read_bytes())


class StoredPictures:
    """The picture at each step of an episode; and after those its last, if that is stored."""

    def __init__(
        self, episode: Mapping[str, Any], frames: Any, last: Any, is_computer: bool = False
    ) -> None:
        self._frames = frames
        self._last = last
        self._actions = episode["act"] if is_computer else None
        self._convert = Converter("the episode's frame", None, None)
        self.is_computer = is_computer

    def __len__(self) -> int:
        return len(self._frames) + (self._last is not None)

    def __call__(self, step: int) -> np.ndarray:
        if step == len(self._frames):
            return self._convert(self._last)
        picture = self._convert(self._frames[step])
        return picture if self._actions is None else mark(picture, self._actions[step])


def stored_pictures(episode: Mapping[str, Any]) -> StoredPictures | None:
    """``None`` unless the episode holds frames, in its infos or its observations."""
    ob, last = episode["ob"], episode.get("last_ob")
    if isinstance(ob, dict) and ob.keys() == {"screen", "task"}:
        return StoredPictures(episode, ob["screen"], last and last["screen"], is_computer=True)
    if all("rgb" in info for info in episode["info"]):
        return StoredPictures(episode, [info["rgb"] for info in episode["info"]], None)
    if isinstance(ob, dict):
        ob, last = ob.get("rgb"), last and last.get("rgb")
    return StoredPictures(episode, ob, last) if isinstance(ob, np.ndarray) and ob.ndim > 2 else None
