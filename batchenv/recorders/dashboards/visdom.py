"""Posts panes to Visdom without its client, which no longer installs unaided."""

from __future__ import annotations

import base64
import html
import json
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.errors import RemoteError
from batchenv.pictures.convert import png
from batchenv.recorders.dashboards.sink import Sink
from batchenv.system.files import prepare_directory, writing
from batchenv.system.http_link import HttpLink

BINS = 20
_SECONDS, _RETRY_SECONDS = 5.0, 5.0
_MAX_POINTS, _MAX_LINES = 4096, 1000  # kept of a pane, to open it again on a server that lost it
_LARGEST_VIDEO = 1 << 26


def visdom_sinks(
    server: str | None, port: int, env: str, log_file: str | os.PathLike[str] | None
) -> list[Sink]:
    sinks: list[Sink] = []
    if server is not None:
        link = HttpLink(server if "://" in server else f"http://{server}", _SECONDS, port)
        sinks.append(VisdomSink(f"Visdom at {link}", env, _Poster(link)))
    if log_file is not None:
        path = prepare_directory(Path(log_file).parent) / Path(log_file).name

        def append(endpoint: str, message: dict[str, Any]) -> bool:
            with writing(path), path.open("a", encoding="utf-8") as file:
                print(json.dumps([endpoint, message]), file=file)
            return True

        sinks.append(VisdomSink(f"Visdom's log {path}", env, append))
    return sinks


class _Poster:
    def __init__(self, link: HttpLink) -> None:
        self._link = link
        self._failed = -math.inf

    def __call__(self, endpoint: str, message: dict[str, Any]) -> bool:
        """Gives whether the server had the pane. To an update it would open one with no past."""
        pane = {key: message[key] for key in ("win", "eid")}
        if endpoint == "update" and self._post("win_exists", pane) != b"true":
            return False
        self._post(endpoint, message)
        return True

    def _post(self, endpoint: str, message: dict[str, Any]) -> bytes:
        if time.monotonic() - self._failed < _RETRY_SECONDS:
            raise RemoteError("it is down")
        try:
            status, reply = self._link.request("POST", f"/{endpoint}", json.dumps(message).encode())
        except RemoteError:
            self._failed = time.monotonic()
            raise
        if status != 200:
            raise RemoteError(f"it answered with status {status}")
        return reply


class VisdomSink(Sink):
    """Visdom shows HTML, in its plots' labels too, so all text is escaped."""

    def __init__(self, name: str, env: str, send: Callable[[str, dict[str, Any]], bool]) -> None:
        self._name = name
        self._env = env
        self._send = send
        self._kept: dict[str, Any] = {}
        self._current: set[str] = set()  # the panes that have all that was posted

    def __str__(self) -> str:
        return self._name

    def _open(self, pane: str, data: list[dict[str, Any]], **options: Any) -> None:
        layout = {"title": html.escape(pane), "margin": {"l": 60, "r": 30, "t": 50, "b": 40}}
        message = {"data": data, "layout": layout, "opts": {"title": pane, **options}}
        self._send("events", {**message, "win": pane, "eid": self._env})

    def _extend(
        self, pane: str, additions: list[dict[str, Any]], whole: list[dict[str, Any]]
    ) -> None:
        is_current = pane in self._current
        self._current.discard(pane)
        if not is_current:
            additions = []  # the pane is drawn afresh below
        for item in additions:
            message: dict[str, Any] = {
                "data": [item],
                "name": item.get("name"),
                "append": True,
                "opts": {},
            }
            is_current &= self._send("update", {**message, "win": pane, "eid": self._env})
        if not is_current:
            self._open(pane, whole)
        self._current.add(pane)

    def _plot(self, pane: str, step: float, values: dict[str, float], **style: str) -> None:
        traces = self._kept.setdefault(pane, {})
        additions = []
        for name, value in values.items():
            point = {"x": [step], "y": [value if math.isfinite(value) else None]}
            additions.append(
                {"type": "scatter", "mode": "lines", "name": html.escape(name), **style, **point}
            )
            trace = traces.setdefault(name, {**additions[-1], "x": [], "y": []})
            for axis in "xy":
                trace[axis] = trace[axis][:: 1 + (len(trace[axis]) >= _MAX_POINTS)] + point[axis]
        self._extend(pane, additions, list(traces.values()))

    def line(self, pane: str, step: float, value: float, trace: str | None = None) -> None:
        self._plot(pane, step, {trace or pane: value})

    def stacked_line(self, pane: str, step: float, values: dict[str, float]) -> None:
        self._plot(pane, step, values, stackgroup="all", fill="tonexty")

    def heatmap(self, pane: str, step: float, matrix: np.ndarray) -> None:
        labels = list(map(str, range(len(matrix))))
        cells = np.where(np.isfinite(matrix), matrix, np.array(None)).tolist()
        self._open(
            pane,
            [{"type": "heatmap", "z": cells, "x": labels, "y": labels, "colorscale": "Viridis"}],
        )

    def histogram(self, pane: str, step: float, values: np.ndarray) -> None:
        counts, edges = np.histogram(values, BINS)
        self._open(
            pane,
            [{"type": "bar", "x": ((edges[:-1] + edges[1:]) / 2).tolist(), "y": counts.tolist()}],
        )

    def image(self, pane: str, step: float, picture: np.ndarray) -> None:
        content = {"src": _address("image/png", png(picture)), "caption": None}
        self._open(
            pane,
            [{"type": "image", "content": content}],
            width=picture.shape[1],
            height=picture.shape[0],
        )

    def video(self, pane: str, step: float, path: Path) -> None:
        if path.stat().st_size > _LARGEST_VIDEO:
            content = html.escape(f"{path} is too large to show here")
        else:
            source = _address(
                f"video/{'webm' if path.suffix == '.webm' else 'mp4'}", path.read_bytes()
            )
            content = f'<video controls style="max-width: 100%"><source src="{source}"></video>'
        self._open(pane, [{"type": "text", "content": content}])

    def text(self, pane: str, step: float, text: str) -> None:
        line = html.escape(text).replace("\n", "<br>")
        self._kept[pane] = lines = [*self._kept.get(pane, [])[1 - _MAX_LINES :], line]
        self._extend(
            pane,
            [{"type": "text", "content": line}],
            [{"type": "text", "content": "<br>".join(lines)}],
        )


def _address(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
