"""The result of an evaluation, and its statistics."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from batchenv.system.notebooks import html_table

# The 97.5th percentile of Student's t, for 1 to 4 degrees of freedom, and for very many.
_FEW_DEGREES, _Z = (12.7062, 4.3027, 3.1824, 2.7764), 1.959964


@dataclass(frozen=True)
class Evaluation:
    """The results of ``evaluate``. Each array has an item for each episode, in order of seed.

    Attributes:
        returns: The sum of the env's own rewards, before any wrapper has changed them.
        lengths: The number of actions in the episode.
        cut: Whether the episode was stopped at ``max_steps``.
        successes: Whether the episode succeeded. ``None`` if no info reported that.
        shaped_returns: The sum of the rewards after the wrappers. ``None`` if these equal
            ``returns``.
        tasks: The number of the episode's task. ``None`` if there is only one task. Every task has
            the same weight in ``mean`` and in ``success_rate``.
        repeats: Whether the episode is a copy of an earlier one, because the env ignored its seed.
            Such an episode does not narrow ``interval``. ``None`` if there are no copies.
    """

    returns: np.ndarray
    lengths: np.ndarray
    cut: np.ndarray
    successes: np.ndarray | None
    shaped_returns: np.ndarray | None = None
    tasks: np.ndarray | None = None
    repeats: np.ndarray | None = None

    def _average(self, values: np.ndarray) -> float:
        counts = np.ones(1) if self.tasks is None else np.bincount(self.tasks)
        if self.tasks is None or counts.min() == counts.max():
            return float(values.mean())
        return float(np.average(values, weights=1 / counts[self.tasks]))

    @property
    def mean(self) -> float:
        return self._average(self.returns)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of the mean return, by Student's t."""
        is_new = np.ones(len(self.returns), bool) if self.repeats is None else ~self.repeats
        returns = self.returns[is_new]
        if len(returns) < 2:
            return -math.inf, math.inf
        size = float(len(returns))
        if self.tasks is not None:  # unequal weights make a sample count for fewer episodes
            weights = 1 / np.bincount(self.tasks[is_new])[self.tasks[is_new]]
            size = weights.sum() ** 2 / np.square(weights).sum()
        reach = _t_quantile(len(returns) - 1) * float(returns.std(ddof=1)) / math.sqrt(size)
        return self.mean - reach, self.mean + reach

    @property
    def success_rate(self) -> float | None:
        return None if self.successes is None else self._average(self.successes)

    def __str__(self) -> str:
        low, high = self.interval
        parts = [
            f"{len(self.returns):,} episode{'s' * (len(self.returns) > 1)}: "
            f"mean return {self.mean:.5g} (95% interval {low:.5g} to {high:.5g})",
            f"mean length {self._average(self.lengths):.1f}",
        ]
        if self.success_rate is not None:
            parts.append(f"success {self.success_rate:.1%}")
        if self.shaped_returns is not None:
            parts.append(f"mean shaped return {self._average(self.shaped_returns):.5g}")
        if self.cut.any():
            parts.append(f"{self.cut.sum():,} cut short")
        return ", ".join(parts)

    def __repr__(self) -> str:
        return f"<Evaluation of {self}>"

    def _repr_html_(self) -> str:
        low, high = self.interval
        rows = {
            "episodes": f"{len(self.returns):,}",
            "mean return": f"{self.mean:.5g}",
            "95% interval": f"{low:.5g} to {high:.5g}",
            "mean length": f"{self._average(self.lengths):.1f}",
        }
        if self.success_rate is not None:
            rows["success"] = f"{self.success_rate:.1%}"
        if self.cut.any():
            rows["cut short"] = f"{self.cut.sum():,}"
        return html_table("Evaluation", rows)


def _t_quantile(degrees: int) -> float:
    if degrees <= len(_FEW_DEGREES):
        return _FEW_DEGREES[degrees - 1]
    z = _Z  # The rest is Fisher's expansion, which is right to three places from here on.
    terms = [
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    ]
    return z + sum(term / degrees**power for power, term in enumerate(terms, 1))
