"""Where a step's time goes, layer by layer, for ``batchenv run --profile``."""

from __future__ import annotations

from typing import Any

from batchenv import profile
from batchenv.cli import terminal
from batchenv.core.batch import Batch
from batchenv.core.env import Env, SourceCall
from batchenv.core.wrapper import unwrap
from batchenv.errors import NoMethodError
from batchenv.interop.gym_rows import GymRows
from batchenv.registry.make import workers_of
from batchenv.wrappers import Timer

_LAYER = "layer."


class Breakdown:
    """Puts a timer above each layer that it is shown. When it is off, it does nothing."""

    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on
        self._layers: list[tuple[str, Env]] = []

    def timed(self, env: Env, name: str) -> Env:
        if not self._is_on or (self._layers and self._layers[-1][1] is env):
            return env
        self._layers.append((name, timer := Timer(env, _LAYER + name)))
        return timer

    def start(self) -> None:
        if self._is_on:
            _seconds_in_steps(unwrap(self._layers[0][1]))
            profile.enable()

    def finish(self, steps: int, seconds: float) -> dict[str, Any]:
        """The seconds of a step that each part takes, and the other timers."""
        timers = profile.export()["timers"]
        profile.disable()
        parts, beneath = {}, 0.0
        for name, _ in self._layers:
            whole = timers.get(f"{_LAYER}{name}.step", {"mean": beneath})["mean"]
            parts[name], beneath = max(whole - beneath, 0), max(whole, beneath)
        parts["choosing actions, and the loop"] = max(seconds / max(steps, 1) - beneath, 0)
        source = unwrap(self._layers[0][1])
        if (own := _seconds_in_steps(source)) is not None:
            shares = [part.rows for part in getattr(source, "parts", [])] or [range(source.num)]
            busiest = max(sum(own[rows.start : rows.stop]) for rows in shares) / max(steps, 1)
            rest = (
                "the pool: checks, copies and waiting"
                if workers_of(source)
                else "checks, copies and resets"
            )
            whole = parts.pop("the env")
            parts = {
                "the envs' own step": min(busiest, whole),
                rest: max(whole - busiest, 0),
                **parts,
            }
        others = {name: entry for name, entry in timers.items() if not name.startswith(_LAYER)}
        return {"seconds_per_step": parts, "timers": others}


def _seconds_in_steps(source: Env) -> list[float] | None:
    """Start timing the own ``step`` of Gymnasium envs, and return each row's seconds so far."""
    try:
        return source._call_source(SourceCall(_time_steps, [None] * source.num))
    except NoMethodError:
        return None


def _time_steps(batch: Batch, items: list[None]) -> list[float]:
    if not isinstance(batch._backend, GymRows):
        raise NoMethodError("these rows are not Gymnasium envs")
    batch.observe()  # since a row's `step` is found at its first reset
    return batch._backend.time_steps()


def text(found: dict[str, Any]) -> str:
    parts, timers = found["seconds_per_step"], found["timers"]
    total = sum(parts.values()) or 1
    rows = [("where a step goes", "µs", "share")]
    rows += [(name, f"{s * 1e6:,.1f}", f"{s / total:.0%}") for name, s in parts.items()]
    if timers:
        rows += [("", "", ""), ("timers", "µs", "calls")]
        rows += [(name, f"{e['mean'] * 1e6:,.1f}", f"{e['calls']:,}") for name, e in timers.items()]
    return terminal.table(rows)
