"""The score, the pace and the other text that go with a game's picture."""

from __future__ import annotations

import collections
import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from batchenv.core.info import without_unread_frame

_MAX_INFOS, _LONGEST_INFO, _LARGEST_ARRAY = 6, 48, 8
_RATE_SECONDS = 2.0


def texts_in(ob: Any, index: int) -> list[str]:
    """The leaves of a batch of observations that are text, such as MiniGrid's mission."""
    if isinstance(ob, dict | tuple):
        children = ob.values() if isinstance(ob, dict) else ob
        return [text for child in children for text in texts_in(child, index)]
    is_text = getattr(ob, "dtype", None) == np.dtype(object) and isinstance(ob[index], str)
    return [f"\u201c{ob[index]}\u201d"] if is_text and ob[index] else []


@dataclass
class Score:
    """The score of the current episode."""

    steps: int = 0
    total: float = 0.0
    last_reward: float = 0.0
    info: dict[str, Any] = field(default_factory=dict)

    def after(self, reward: float, info: dict[str, Any], is_remote: bool) -> Score:
        worth_showing = {
            key: value
            for key, value in without_unread_frame(info).items()
            if key != "reset_info"
            and not (is_remote and "." in key)
            and not (isinstance(value, np.ndarray) and value.size > _LARGEST_ARRAY)
        }
        return Score(self.steps + 1, self.total + reward, reward, worth_showing)

    def lines(self) -> list[str]:
        return [
            f"step: {self.steps}",
            f"reward: {self.last_reward:.4g}",
            f"return: {self.total:.5g}",
        ]

    def info_lines(self) -> list[str]:
        with np.printoptions(precision=3):
            pairs = itertools.islice(self.info.items(), _MAX_INFOS)
            lines = [f"{k}: {v:.5g}" if isinstance(v, float) else f"{k}: {v}" for k, v in pairs]
        return [line.partition("\n")[0][:_LONGEST_INFO] for line in lines]


class ProgressPrinter:
    """Prints a game's progress in gym3's words: after each turn, or else once a second."""

    def __init__(self, is_turn_based: bool) -> None:
        self.printed_total = 0.0  # the episode's return in the last line
        self._is_turn_based = is_turn_based
        self._printed_at = 0.0

    def after_step(self, now: float, steps: int, score: Score, has_ended: bool) -> None:
        if not (self._is_turn_based or has_ended or now - self._printed_at >= 1):
            return
        gain = f"episode_return_delta={score.total - self.printed_total:g}"
        print(
            f"first={has_ended:d} steps={steps} episode_steps={score.steps}",
            f"rew={score.last_reward:g}" if self._is_turn_based else gain,
            f"episode_return={score.total:g}",
            flush=True,
        )
        self._printed_at = now
        self.printed_total = 0.0 if has_ended else score.total


class RateMeter:
    """Measures the steps a second of the last few moments."""

    def __init__(self) -> None:
        self._times: collections.deque[float] = collections.deque()

    def add(self, now: float) -> None:
        self._times.append(now)
        while len(self._times) > 3 and now - self._times[0] > _RATE_SECONDS:
            self._times.popleft()

    def rate(self) -> float | None:
        span = self._times[-1] - self._times[0] if self._times else 0
        return (len(self._times) - 1) / span if span > _RATE_SECONDS / 4 else None
