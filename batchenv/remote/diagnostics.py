"""Bounds on each lag between a remote and us."""

from __future__ import annotations

from typing import Any

from batchenv.remote.events import KeyEvent
from batchenv.remote.stamps import Stamp

GAUGES = "stats.gauges.diagnostics."
_PROBE_SECONDS = 10.0


class Diagnostics:
    """For one connection. ``probe_key`` is ``None`` for no probes."""

    def __init__(self, probe_key: int | None, ignore_clock_skew: bool) -> None:
        self._probe_key, self._ignores_skew = probe_key, ignore_clock_skew
        self._stamp: Stamp | None = None
        self._probe_sent: float | None = None

    def probe(self, now: float) -> list[KeyEvent]:
        """The events to add to an action. Only a remote that draws stamps can answer them."""
        is_in_flight = self._probe_sent is not None and now - self._probe_sent < _PROBE_SECONDS
        if self._probe_key is None or self._stamp is None or is_in_flight:
            return []
        self._probe_sent = now
        return [KeyEvent(self._probe_key), KeyEvent(self._probe_key, False)]

    def forget_probe(self) -> None:
        self._probe_sent = None

    def gauges(
        self,
        info: dict[str, Any],
        stamp: Stamp | None,
        skew: tuple[float, float] | None,
        now: float,
    ) -> dict[str, Any]:
        """Take in a step's stamp, and give its gauges. ``skew`` bounds their clock less ours."""
        before, self._stamp = self._stamp, stamp
        sent = None
        if stamp is not None and before is not None and stamp.probe != before.probe:
            sent, self._probe_sent = self._probe_sent, None
        if skew is None and not self._ignores_skew:
            return {}
        found: dict[str, Any] = {} if skew is None else {"clock_skew": [-skew[1], -skew[0]]}
        low, high = (0.0, 0.0) if skew is None or self._ignores_skew else skew
        if stamp is not None:
            if before is None or stamp.now != before.now:
                found["lag.observation"] = [
                    stamp.arrived - stamp.now + side for side in (low, high)
                ]
            lag = None if sent is None else [stamp.probe - sent - side for side in (high, low)]
            # A probe cannot arrive before it is sent: that was an earlier one, given up on.
            found["lag.action"] = (
                None if lag is None or (lag[1] < -0.002 and not self._ignores_skew) else lag
            )
        for name, key in (
            ("lag.reward", "rewarder.lag.observation.timestamp"),
            ("lag.rewarder_message", "reward_buffer.remote_time"),
        ):
            if isinstance(then := info.get(key), int | float):
                found[name] = [now - then + low, now - then + high]
        return {GAUGES + name: bounds for name, bounds in found.items()}
