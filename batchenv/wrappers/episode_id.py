"""Numbers the episodes of a batch."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.core.env import Ending, Env, Observed
from batchenv.core.events import Jump, Reset, Step
from batchenv.core.info import with_items
from batchenv.core.step_wrapper import StepWrapper
from batchenv.errors import whole_number


class EpisodeID(
    StepWrapper,
    changes=("rewards", "boundaries", "infos"),
    row_state=("_next", "_shown", "_has_begun", "_is_hidden"),
):
    """Numbers the episodes, in ``info["vectorized.episode_id"]``.

    Row ``i`` numbers its episodes ``i``, ``i + num`` and so on. In the step that ends an episode,
    the id is that of the episode which has ended.

    ``done_to``, also in ``info["vectorized.done_to"]``, is the largest ``k`` such that episodes 0
    to ``k`` are all over. A row whose next number is above ``episode_limit`` keeps running, but
    reports the id ``None``, no reward and no episode boundaries. A forced reset keeps a row's
    number, unless the episode had already taken a step.

    >>> from batchenv.testing import CountingEnv
    >>> env = EpisodeID(CountingEnv(2, episode_len=[1, 3]), episode_limit=3)
    >>> while env.done_to < 3:
    ...     env.act([1, 1])
    >>> [info["vectorized.episode_id"] for info in env.get_info()]
    [None, 3]
    """

    def __init__(self, env: Env, episode_limit: int | None = None) -> None:
        super().__init__(env, actions=False)
        self._limit = (
            np.inf if episode_limit is None else whole_number("episode_limit", episode_limit, 0)
        )
        self._next = np.arange(self.num)  # the number of the episode that each row is in
        self._shown = self._next.copy()
        self._has_begun = np.zeros(self.num, bool)
        self._is_hidden = np.zeros(self.num, bool)

    @property
    def done_to(self) -> int:
        self.catch_up()
        return int(self._next.min()) - 1

    def _turn(self, rows: np.ndarray, ended: np.ndarray) -> None:
        """``rows`` have something new to show, and those of them in ``ended`` a new number."""
        self._shown[rows] = self._next[rows]
        self._is_hidden[rows] = self._next[rows] > self._limit
        self._next[rows & ended & ~self._is_hidden] += self.num

    def on_step(self, step: Step) -> None:
        self._turn(step.moved, step.ended)
        self._has_begun = step.moved & ~step.ended

    def on_reset(self, reset: Reset) -> None:
        self._turn(reset.mask, self._has_begun)
        self._has_begun &= ~reset.mask

    def on_jump(self, jump: Jump) -> None:
        if jump.after_failure:  # an episode may have ended unseen
            self._turn(jump.first & self._has_begun, self._has_begun)
            self._has_begun = ~jump.first

    def show_observed(self, rew: np.ndarray, ob: Any, first: np.ndarray) -> Observed:
        hidden = self._is_hidden
        return np.where(hidden, np.float32(0), rew), ob, first & ~hidden

    def show_ending(self, ending: Ending) -> Ending:
        return ending._replace(truncated=ending.truncated & ~self._is_hidden)

    def show_infos(self, infos: list[dict[str, Any]]) -> list[dict[str, Any]]:
        done_to = self.done_to
        ids = [None if id > self._limit else id for id in self._shown.tolist()]
        items = ({"vectorized.episode_id": id, "vectorized.done_to": done_to} for id in ids)
        return with_items(infos, items)

    def _state_settings(self) -> dict[str, Any]:
        return {"episode_limit": self._limit}

    def _rows_that_stay_together(self) -> tuple[int, str]:
        return self.num, "two rows would get the same episode ids"
