"""Works out rewards and endings, from a program's screen or from what it prints."""

from __future__ import annotations

import copy
import logging
import math
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from batchenv.errors import EnvError, UsageError

Rule: TypeAlias = "Callable[[np.ndarray], Any] | str | None"
REWARD_LINES, DONE_LINES = r"^reward[ :=]+(\S+)$", r"^done$"

_log = logging.getLogger("batchenv.server")


def _pattern(name: str, rule: Rule, groups: int) -> re.Pattern[str] | None:
    if rule is None or callable(rule):
        return None
    try:
        pattern = re.compile(rule)
    except (re.error, TypeError) as error:
        raise UsageError(
            f"{name} must be a function of the screen, or a pattern for lines: {error}"
        ) from None
    if pattern.groups < groups:
        raise UsageError(rf"{name}'s pattern needs a group around the number, as in 'won (\S+)'")
    return pattern


class Scorer:
    """A function ``reward`` reads the score off the screen, or gives ``None`` if it cannot; the
    reward is the score's change, from 0. A pattern finds rewards in lines. ``done`` is alike."""

    def __init__(self, reward: Rule, done: Rule) -> None:
        self._rules = reward, done
        self._reward_lines = _pattern("reward", reward, 1)
        self._done_lines = _pattern("done", done, 0)
        self.begin()

    def begin(self) -> None:
        """Forget the last episode. A rule that is an object starts again as it was given."""
        self._read_score, self._is_over = (
            copy.deepcopy(rule) if callable(rule) else None for rule in self._rules
        )
        self._score = 0.0

    def look(self, frame: np.ndarray) -> tuple[float, bool]:
        try:
            score = None if self._read_score is None else self._read_score(frame)
            score = self._score if score is None else float(score)
            done = self._is_over is not None and bool(self._is_over(frame))
        except Exception as error:
            raise EnvError(f"scoring the screen raised {type(error).__name__}: {error}") from error
        if not math.isfinite(score):
            raise EnvError(f"the score is {score}; return None when it cannot be read")
        reward, self._score = score - self._score, score
        return reward, done

    def ends(self, line: str) -> bool:
        return bool(self._done_lines and self._done_lines.search(line))

    def hear(self, lines: list[str]) -> tuple[float, bool]:
        total = 0.0
        for line in lines:
            if self._reward_lines and (match := self._reward_lines.search(line)):
                try:
                    if not abs(reward := float(match[1])) < 1e20:
                        raise ValueError
                    total += reward
                except (TypeError, ValueError):
                    _log.warning("the program's line %.80r has no number for a reward", line)
            if self.ends(line):
                return total, True
        return total, False
