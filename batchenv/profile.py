"""Counters, gauges and timers for the whole process. They cost next to nothing until enabled.

>>> enable()
>>> with push("policy"):
...     incr("frames", 4)
>>> export()["counters"]["frames"]["total"]
4
>>> disable()
"""

from __future__ import annotations

import logging
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from batchenv.errors import UsageError, number

__all__ = ["disable", "enable", "export", "gauge", "incr", "pop", "push", "timing"]

_log = logging.getLogger("batchenv.profile")
_RATE_SECONDS = 5.0  # over which a counter's rate decays by a factor of e


class _Series:
    def __init__(self, unit: str | None, now: float) -> None:
        self.unit, self.calls, self.mean, self.squares = unit, 0, 0.0, 0.0
        self.total: float = 0
        self.value: float = 0
        self.recent, self.began, self.updated = 0.0, now, now

    def add(self, value: float) -> None:
        self.calls += 1
        delta = value - self.mean
        self.mean += delta / self.calls
        self.squares += delta * (value - self.mean)

    def decay(self, now: float) -> None:
        self.recent *= math.exp((self.updated - now) / _RATE_SECONDS)
        self.updated = now

    def summary(self, kind: str, now: float) -> dict[str, Any]:
        std = math.sqrt(self.squares / (self.calls - 1)) if self.calls > 1 else 0.0
        entry = {"calls": self.calls, "mean": self.mean, "std": std, "unit": self.unit}
        if kind == "counters":
            self.decay(now)
            window = -math.expm1((self.began - now) / _RATE_SECONDS) * _RATE_SECONDS
            entry.update(total=self.total, rate=self.recent / window if window > 0 else 0.0)
        elif kind == "gauges":
            entry["value"] = self.value
        return entry


class _Stack(threading.local):
    def __init__(self) -> None:
        self.open: list[tuple[str, float]] = []


class Profile:
    """One set of figures. The module's functions are the methods of the process's own."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.enabled = False
        self._clock, self._lock, self._stack = clock, threading.RLock(), _Stack()
        self._frequency: float | None = None
        self._prefix = ""
        self._clear()

    def _clear(self) -> None:
        self._series: dict[str, dict[str, _Series]] = {"timers": {}, "counters": {}, "gauges": {}}
        self._began = self._clock()

    def enable(self, frequency: float | None = None, prefix: str = "") -> None:
        """Start afresh. With ``frequency``, a summary of the names that start with ``prefix`` is
        logged, and the figures cleared, whenever one comes in after that many seconds."""
        with self._lock:
            self._frequency = None if frequency is None else number("frequency", frequency, 1e-3)
            self._prefix, self.enabled = prefix, True
            if frequency is not None:  # the summaries have been asked for, so they must show
                _log.setLevel(logging.INFO)
                if not _log.hasHandlers():
                    _log.addHandler(logging.StreamHandler())
            self._clear()

    def disable(self) -> None:
        """Stop gathering. The figures stay."""
        self.enabled = False

    def push(self, name: str) -> Profile:
        """Start a timer, which ``pop`` or the end of a ``with`` stops. Each thread has its own."""
        if self.enabled or self._stack.open:
            self._stack.open.append((name, self._clock()))
        return self

    def pop(self) -> None:
        """Stop this thread's latest timer."""
        if self._stack.open:
            name, start = self._stack.open.pop()
            self.timing(name, self._clock() - start)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exc_info: object) -> None:
        self.pop()

    def timing(self, name: str, seconds: float) -> None:
        """Add a time that was measured some other way."""
        if self.enabled:
            with self._lock:
                self._find("timers", name, "seconds").add(seconds)

    def incr(self, name: str, amount: float = 1, unit: str | None = None) -> None:
        """Add to a counter."""
        if self.enabled:
            with self._lock:
                series = self._find("counters", name, unit)
                series.add(amount)
                series.decay(self._clock())
                series.total += amount
                series.recent += amount

    def gauge(self, name: str, value: float, delta: bool = False, unit: str | None = None) -> None:
        """Set a level, or with ``delta`` move it."""
        if self.enabled:
            with self._lock:
                series = self._find("gauges", name, unit)
                series.value = series.value + value if delta else value
                series.add(series.value)

    def _find(self, kind: str, name: str, unit: str | None) -> _Series:
        if self._frequency is not None and self._clock() - self._began >= self._frequency:
            self.export(log=True)
        if name not in self._series[kind]:
            self._series[kind][name] = _Series(unit, self._began)
        return self._series[kind][name]

    def export(self, log: bool = False, reset: bool = True) -> dict[str, Any]:
        """``{"timers", "counters", "gauges", "metadata": {"period"}}``, as plain data. Each entry
        has ``calls``, ``mean``, ``std`` and ``unit``; a counter also has ``total`` and a recent
        ``rate`` a second, and a gauge its ``value``, which a ``reset`` keeps."""
        with self._lock:
            now, gauges = self._clock(), self._series["gauges"]
            figures: dict[str, Any] = {
                kind: {name: series.summary(kind, now) for name, series in sorted(named.items())}
                for kind, named in self._series.items()
            }
            figures["metadata"] = {"period": now - self._began}
            if reset:
                self._clear()
                for name, old in gauges.items():
                    self._series["gauges"][name] = new = _Series(old.unit, now)
                    new.value = old.value
        if log:
            _log.info("%s", _text(figures, self._prefix))
        return figures


def _text(figures: dict[str, Any], prefix: str) -> str:
    shapes: dict[str, Callable[[dict[str, Any]], str]] = {
        "timers": lambda e: f"{e['mean'] * 1e3:.3f} ms ± {e['std'] * 1e3:.3f}, {e['calls']} calls",
        "counters": lambda e: f"{e['total']:g} {e['unit'] or 'in all'}, {e['rate']:.4g} a second",
        "gauges": lambda e: f"{e['value']:g} {e['unit'] or 'now'}, mean {e['mean']:.4g}",
    }
    lines = [f"over {figures['metadata']['period']:.1f} s:"]
    for kind, shape in shapes.items():
        lines += [f"  {k}: {shape(e)}" for k, e in figures[kind].items() if k.startswith(prefix)]
    return "\n".join(lines)


_own = Profile()
enable = _own.enable
disable = _own.disable
export = _own.export
push = _own.push
pop = _own.pop
timing = _own.timing
incr = _own.incr
gauge = _own.gauge

if _frequency := os.environ.get("PYPROFILE_FREQUENCY"):  # Universe's switch
    try:
        enable(float(_frequency), os.environ.get("PYPROFILE_PREFIX", ""))
    except ValueError:
        raise UsageError(f"PYPROFILE_FREQUENCY must be seconds; got {_frequency!r}") from None
