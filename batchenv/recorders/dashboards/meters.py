"""Named meters, each shown in a pane."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.core.snapshot import snapshot
from batchenv.errors import ClosedError, UsageError, number, whole_number
from batchenv.pictures.convert import Converter
from batchenv.recorders.dashboards.sink import Dashboards, VideoFile
from batchenv.recorders.dashboards.tensorboard import TensorBoardSink
from batchenv.recorders.dashboards.visdom import visdom_sinks

KINDS = ("line", "stacked_line", "heatmap", "histogram", "image", "video", "text")
MODES = ("train", "val", "test")
_MAX_VALUES = 1 << 20  # of a histogram or a text, between two flushes; older ones are dropped


def _numbers(value: Any) -> np.ndarray:
    if value is None:
        raise TypeError("give numbers")
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def _average(sums: list[float], value: Any) -> list[float]:
    values = _numbers(value).astype(float)
    if not values.size:
        raise ValueError("it is empty")
    return [sums[0] + float(values.sum()), sums[1] + values.size]


class MeterLogger:
    """Accumulates values in named meters, and sends them to dashboards on ``flush``.

    The modes train, val and test each have their own values.

    Args:
        title: The prefix of each pane's title.
        env, server, port: Visdom's settings. With ``server=None``, nothing is posted to Visdom.
        log_to_filename: A file for Visdom's ``replay_log``, which is written with or without a
            server.
        plotstylecombined: Plot all modes of a line meter in one pane, instead of one pane each.
        nclass: The number of rows, and of columns, in a heatmap.
        tensorboard: A directory for TensorBoard's files.

    >>> with MeterLogger("demo", server=None) as meters:
    ...     meters.update("loss", 3.0); meters.update("loss", [1.0, 2.0])
    ...     meters.flush(step=1)
    {'loss': 2.0}
    """

    def __init__(
        self,
        title: str = "",
        env: str = "main",
        server: str | None = "localhost",
        port: int = 8097,
        log_to_filename: str | os.PathLike[str] | None = None,
        plotstylecombined: bool = True,
        nclass: int = 21,
        *,
        tensorboard: str | os.PathLike[str] | None = None,
    ) -> None:
        self._title, self._combines = title, plotstylecombined
        self._nclass = whole_number("nclass", nclass, 1)
        sinks = visdom_sinks(server, port, env, log_to_filename)
        self._dashboards = Dashboards(
            sinks + ([] if tensorboard is None else [TensorBoardSink(tensorboard)])
        )
        self._kinds: dict[str, str] = {}
        self._meters: dict[str, dict[str, Any]] = {mode: {} for mode in MODES}

    def add_meter(self, name: str, kind: str = "line") -> None:
        """Declare a meter's kind. A meter that is used without being declared is a line."""
        if kind not in KINDS:
            raise UsageError(f"kind must be one of {KINDS}; got {kind!r}")
        if self._kinds.setdefault(name, kind) != kind:
            raise UsageError(f"the meter {name!r} is a {self._kinds[name]} already")

    def _of(self, mode: str) -> dict[str, Any]:
        if not self._dashboards.close.alive:
            raise ClosedError("this MeterLogger is closed")
        if str(mode).lower() not in MODES:
            raise UsageError(f"mode must be one of {MODES}; got {mode!r}")
        return self._meters[mode.lower()]

    def update(self, name: str, value: Any, mode: str = "train") -> None:
        """Add ``value`` to the meter ``name``. The effect depends on the meter's kind.

        A line averages its values. A stacked line takes dicts, and averages each key. A heatmap
        sums matrices, and a histogram collects numbers. An image or a video keeps the latest value;
        a video is a file or an array of frames. Text is appended.
        """
        meters = self._of(mode)
        kind = self._kinds.get(name, "line")
        try:
            meters[name] = self._combined(kind, meters.get(name), value)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"the {kind} meter {name!r} cannot take {value!r:.60}: {error}"
            ) from None
        self._kinds[name] = kind

    def _combined(self, kind: str, old: Any, value: Any) -> Any:
        if kind == "line":
            return _average(old or [0, 0], value)
        if kind == "stacked_line":
            if not isinstance(value, Mapping):
                raise TypeError("give a dict of numbers")
            old = old or {}
            return old | {str(k): _average(old.get(str(k), [0, 0]), v) for k, v in value.items()}
        if kind == "heatmap":
            if (matrix := _numbers(value).astype(float)).shape != (self._nclass,) * 2:
                raise ValueError(f"its shape must be {(self._nclass,) * 2}, by nclass")
            return matrix if old is None else old + matrix
        if kind == "histogram":
            values = _numbers(value).astype(float).reshape(-1)
            return np.concatenate([[] if old is None else old, values[np.isfinite(values)]])[
                -_MAX_VALUES:
            ]
        if kind == "text":
            return (str(value) if old is None else f"{old}\n{value}")[-_MAX_VALUES:]
        if kind == "video" and isinstance(value, str | os.PathLike):
            if not Path(value).is_file():
                raise ValueError("there is no such file")
            return VideoFile(Path(value))
        convert = Converter("it", None, None)
        return (
            convert(_numbers(value)).copy()
            if kind == "image"
            else np.stack(list(map(convert, _numbers(value))))
        )

    def peek(self, mode: str = "train") -> dict[str, Any]:
        """Return each meter's current value, without clearing it."""
        values = dict(self._of(mode))
        for name, value in values.items():
            if self._kinds[name] == "line":
                values[name] = value[0] / value[1]
            elif self._kinds[name] == "stacked_line":
                values[name] = {key: total / count for key, (total, count) in value.items()}
        return values

    def flush(self, step: float, mode: str = "train") -> dict[str, Any]:
        """Plot the mode's meters at ``step``, clear them, and return the values that they held."""
        values = self.peek(mode)
        step = number("step", step, 0)
        mode = mode.lower()
        for name, value in values.items():
            kind = self._kinds[name]
            if kind == "line" and self._combines:
                self._dashboards.post(kind, f"{self._title} {name}".strip(), step, value, mode)
            elif kind != "histogram" or len(value):
                self._dashboards.post(
                    kind, f"{self._title} {mode} {name}".strip(), step, snapshot(value)
                )
        self._of(mode).clear()
        return values

    def close(self) -> None:
        """Wait up to 10 s for pending posts. Values that were not flushed are not shown."""
        self._dashboards.close()

    def __enter__(self) -> MeterLogger:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
