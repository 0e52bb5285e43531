"""What a referee notes of one episode, and how success is read from an info."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

# As Meta-World defines it, this key counts at any step. Any other counts at the last one, as
# `is_success` does in Gymnasium-Robotics.
AT_ANY_STEP = "success"
SUCCESS_KEYS = (AT_ANY_STEP, "is_success")
FINGERPRINT_STEPS = 30


@dataclasses.dataclass
class EpisodeScore:
    total: float = 0.0  # of the env's own rewards
    success: bool | None = None
    # A digest of its first steps, if it is not known that the seed has made it unlike the others.
    fingerprint: bytes | None = None
    has_taken_seed: bool = False  # whether the env is known to have seeded its generator with it


def success_after(before: bool | None, info: Mapping[str, Any], keys: Any, is_last: bool) -> Any:
    """Return whether an episode has succeeded, after one more step. ``None`` is for no word yet."""
    for key in keys:
        if key in info and (is_last or key == AT_ANY_STEP):
            before = bool(before or info[key])
    return before


def find_repeats(outcomes: list[EpisodeScore | None], rows: np.ndarray) -> np.ndarray | None:
    """Flag the episodes that are copies of others, because the env has ignored their seeds.

    Two episodes may be equal by chance. But a row is a copy of another if all its episodes are.
    """
    if not any(outcome and outcome.fingerprint for outcome in outcomes):
        return None
    repeats = np.zeros(len(outcomes), bool)
    seen: set[tuple[Any, ...]] = set()  # every beginning of the earlier rows' lists of episodes
    for row in np.unique(rows):
        numbers = np.flatnonzero(rows == row)
        played = [outcomes[number] or EpisodeScore() for number in numbers]
        prints = tuple((each.fingerprint, each.total) for each in played)
        if not all(each.fingerprint for each in played):
            continue
        is_constant = len(prints) > 1 and len(set(prints)) == 1
        if is_constant and played[0].has_taken_seed:
            continue  # it takes seeds, and has no randomness
        repeats[numbers[1:]] = is_constant
        for length in range(1, len(prints) + 1):
            repeats[numbers[length - 1]] |= prints[:length] in seen
        if not repeats[numbers[: min(len(numbers), 2)]].all():
            repeats[numbers[0]] = False  # one equal episode before a different one is chance
        seen.update(prints[:length] for length in range(1, len(prints) + 1))
    return repeats if repeats.any() else None
