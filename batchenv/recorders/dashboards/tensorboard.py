"""Panes in TensorBoard's event files."""

from __future__ import annotations

import os
import subprocess
import textwrap
import time
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.pictures.compose import enlarge
from batchenv.pictures.convert import png
from batchenv.recorders.dashboards.sink import Sink
from batchenv.recorders.dashboards.visdom import BINS
from batchenv.system.extras import require
from batchenv.system.files import prepare_directory

# TensorBoard plays only GIFs, which are large: so the start of a video, and small.
_GIF = [
    "-t",
    "30",
    "-vf",
    "fps=15:eof_action=pass,scale='min(320,iw)':-1,split[a][b];[a]palettegen[p];[b][p]paletteuse",
]
_GIF_SECONDS = 120


class TensorBoardSink(Sink):
    """The traces of one pane are runs, in directories of their own, so that they share a chart."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._writer = require(
            "tensorboard.summary.writer.event_file_writer", "TensorBoard"
        ).EventFileWriter
        self._events = require("tensorboard.compat.proto.event_pb2", "TensorBoard")
        self._directory = prepare_directory(directory)
        self._runs: dict[str, Any] = {}

    def __str__(self) -> str:
        return f"TensorBoard's directory {self._directory}"

    def _write(self, pane: str, step: float, run: str = "", **value: Any) -> None:
        if run not in self._runs:
            self._runs[run] = self._writer(str(self._directory / run))
        summary = {"value": [{"tag": pane, **value}]}
        self._runs[run].add_event(
            self._events.Event(wall_time=time.time(), step=int(step), summary=summary)
        )
        self._runs[run].flush()

    def line(self, pane: str, step: float, value: float, trace: str | None = None) -> None:
        self._write(pane, step, trace or "", simple_value=value)

    def stacked_line(self, pane: str, step: float, values: dict[str, float]) -> None:
        for key, value in values.items():
            self.line(f"{pane}/{key}", step, value)

    def heatmap(self, pane: str, step: float, matrix: np.ndarray) -> None:
        cells = np.nan_to_num(matrix, posinf=0, neginf=0)
        shares = (cells - cells.min()) / (np.ptp(cells) or 1)
        colours = np.array([68, 1, 84]) + shares[..., None] * np.array([185, 230, -47])
        self.image(pane, step, enlarge(colours.astype(np.uint8), max(1, 256 // len(cells))))

    def histogram(self, pane: str, step: float, values: np.ndarray) -> None:
        counts, edges = np.histogram(values, BINS)
        figures = {
            "min": values.min(),
            "max": values.max(),
            "num": len(values),
            "sum": values.sum(),
        }
        buckets = {"bucket_limit": edges[1:].tolist(), "bucket": counts.tolist()}
        self._write(pane, step, histo={**figures, **buckets, "sum_squares": values @ values})

    def _picture(self, pane: str, step: float, data: bytes, height: int, width: int) -> None:
        image = {"height": height, "width": width, "colorspace": 3, "encoded_image_string": data}
        self._write(pane, step, image=image)

    def image(self, pane: str, step: float, picture: np.ndarray) -> None:
        self._picture(pane, step, png(picture), *picture.shape[:2])

    def video(self, pane: str, step: float, path: Path) -> None:
        program = require("imageio_ffmpeg", "a video in TensorBoard").get_ffmpeg_exe()
        command = [
            program,
            "-loglevel",
            "error",
            "-i",
            f"file:{path}",
            *_GIF,
            "-f",
            "gif",
            "pipe:1",
        ]
        gif = subprocess.run(
            command, input=b"", capture_output=True, timeout=_GIF_SECONDS, check=True
        ).stdout
        self._picture(
            pane, step, gif, int.from_bytes(gif[8:10], "little"), int.from_bytes(gif[6:8], "little")
        )

    def text(self, pane: str, step: float, text: str) -> None:
        block = textwrap.indent(text, "    ", lambda line: True)  # which Markdown leaves as it is
        tensor = {"dtype": "DT_STRING", "string_val": [block.encode(errors="replace")]}
        self._write(pane, step, tensor=tensor, metadata={"plugin_data": {"plugin_name": "text"}})

    def close(self) -> None:
        for writer in self._runs.values():
            writer.close()
