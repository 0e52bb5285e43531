"""Pictures and videos for notebooks, and for machines with no display."""

from __future__ import annotations

import base64
import io
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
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
_MOST_ROWS = 16


@dataclass(frozen=True)
class Shown:
    """A png or an mp4, which a notebook displays."""

    format: str
    data: bytes = field(repr=False)

    def _repr_png_(self) -> bytes | None:
        return self.data if self.format == "png" else None

    def _repr_html_(self) -> str | None:
        source = f"data:video/mp4;base64,{base64.b64encode(self.data).decode()}"
        return (
            f'<video controls autoplay loop muted src="{source}"></video>'
            if self.format == "mp4"
            else None
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to a new file."""
        with writing(Path(path)), open(path, "xb") as file:
            file.write(self.data)


def show(
    env_or_trajectory: Env | Mapping[str, Any],
    *,
    rows: Iterable[int] | None = None,
    scale: int | None = None,
    fps: float = 30,
) -> Shown:
    """A picture of an env's rows, by default the first 16, or a video of a recorded episode.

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

    if isinstance(env := env_or_trajectory, Env):
        shown = choose_view(0, range(min(env.num, _MOST_ROWS)) if rows is None else rows, env.num)[
            1
        ]
        picture = enlarged(compose.tile(Camera(env, or_text=True).pictures(shown)))
        require("PIL.Image", "show").fromarray(picture).save(png := io.BytesIO(), "png")
        return Shown("png", png.getvalue())
    if not isinstance(env, Mapping) or not {"ob", "info"} <= env.keys():
        raise UsageError(
            f"show takes an Env, or one episode from load_trajectories; got {type(env).__name__}"
        )
    if (pictures := stored_pictures(env)) is None:
        raise UsageError(
            "this episode holds no frames. Record with render_mode='rgb_array', or film it with "
            "`batchenv replay DIR --video DIR`"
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


def stored_pictures(episode: Mapping[str, Any]) -> Callable[[int], np.ndarray] | None:
    """The picture at each step, if the episode holds frames in its infos or observations."""
    convert = Converter("the episode's frame", None, None)
    ob = episode["ob"]
    if isinstance(ob, dict) and ob.keys() == {"screen", "task"}:  # a computer's
        return lambda step: mark(ob["screen"][step], episode["act"][step])
    if all("rgb" in info for info in episode["info"]):
        return lambda step: convert(episode["info"][step]["rgb"])
    frames = ob.get("rgb") if isinstance(ob, dict) else ob
    if isinstance(frames, np.ndarray) and frames.ndim > 2:
        return lambda step: convert(frames[step])
    return None
