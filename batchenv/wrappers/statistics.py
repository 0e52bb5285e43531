"""The return, length and duration of each episode."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from batchenv.core.calls import AGENT_MASK, GAME_OVER, ask, call_in_passing
from batchenv.core.env import Env
from batchenv.core.events import Jump, Reset, Step
from batchenv.core.saved import Columns, Restore, in_turn
from batchenv.core.step_wrapper import StepWrapper
from batchenv.errors import whole_number


class Episodes(NamedTuple):
    """Episodes that have ended, with an item for each in every array."""

    rows: np.ndarray
    returns: np.ndarray
    lengths: np.ndarray
    seconds: np.ndarray


class EpisodeTotals:
    """Adds up the episode that is under way in each row."""

    def __init__(self, num: int, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._step = 0
        self._returns = np.zeros(num)
        self._began = np.zeros(num, np.int64)  # the step at which each episode began
        self._started = np.full(num, clock())

    def add(self, rew: np.ndarray, moved: np.ndarray | None = None) -> None:
        """Count a step of the rows in the mask ``moved``, or of all."""
        self._step += 1
        if moved is None:
            self._returns += rew
        else:
            self._returns += np.where(moved, rew, 0)
            self._began += ~moved

    def end(self, rows: np.ndarray) -> Episodes:
        """Close the episodes of ``rows``, which are indices, and open new ones."""
        now = self._clock()
        ended = Episodes(
            rows, self._returns[rows], self._step - self._began[rows], now - self._started[rows]
        )
        self._returns[rows] = 0
        self._began[rows] = self._step
        self._started[rows] = now
        return ended

    def save(self) -> Columns:
        return {
            "return": self._returns.copy(),
            "length": self._step - self._began,
            "seconds": self._clock() - self._started,
        }

    def restore(self, rows: Columns) -> None:
        self._returns[:] = rows["return"]
        self._began[:] = self._step - rows["length"]
        self._started[:] = self._clock() - rows["seconds"]


class EpisodeStatistics(StepWrapper, changes="infos"):
    """Adds ``info["episode"] = {"r": return, "l": length, "t": seconds}`` when an episode ends.

    ``episodes`` is the number of finished episodes. ``returns`` and ``lengths`` hold the values of
    the last ``window`` episodes, oldest first. An episode that ``batchenv.reset`` truncates is
    counted, unless it had no step. If an Atari game's episodes end at each lost life, whole games
    are counted instead.

    >>> from batchenv.testing import CountingEnv
    >>> env = EpisodeStatistics(CountingEnv(num=2, episode_len=[1, 2]))
    >>> env.act([1, 1]); env.act([0, 1])
    >>> env.episodes, env.returns, env.get_info()[1]["episode"]["l"]
    (3, array([1., 0., 2.]), 2)
    """

    # These are set by the hooks. A checkpoint of a subclass must know them for ours.
    _ended: np.ndarray

    def __init__(self, env: Env, window: int = 100) -> None:
        self._set_up(env, window, keeps="totals", eager=False)

    def _set_up(
        self, env: Env, window: int, keeps: Literal["totals", "records"], eager: bool
    ) -> None:
        super().__init__(env, keeps=keeps, eager=eager, actions=False)
        self._window = whole_number("window", window, 1)
        self._totals = EpisodeTotals(self.num)
        self._count = 0
        self._recent: collections.deque[Episodes] = collections.deque(maxlen=self._window)
        self._shown: list[Episodes] = []  # those whose boundaries the rows are on
        # A user's own game may have an `agent_mask`, which then says whose steps count.
        has_mask = self._occupied_rows is None and ask(env, AGENT_MASK) is not None
        self._acting = self._ask_who_acts() if has_mask else None
        self._has_lives = ask(env, GAME_OVER) is not None

    @property
    def episodes(self) -> int:
        self.catch_up()
        return self._count

    @property
    def returns(self) -> np.ndarray:
        self.catch_up()
        return np.concatenate([np.zeros(0), *(e.returns for e in self._recent)])[-self._window :]

    @property
    def lengths(self) -> np.ndarray:
        self.catch_up()
        nothing = np.zeros(0, np.int64)
        return np.concatenate([nothing, *(e.lengths for e in self._recent)])[-self._window :]

    def _own_state(self) -> Columns:
        shown = np.zeros((self.num, 3))  # a length of 0 is of no episode
        for episodes in self._shown:
            shown[episodes.rows] = np.transpose(episodes[1:])
        # Every row carries the batch's past, so that rows can be picked and split freely.
        past = [(self._count, self.returns, self.lengths)] * self.num
        return {**super()._own_state(), **self._totals.save(), "shown": shown, "past": past}

    def _plan_own_state(self, rows: Columns, trusted: bool) -> Restore:
        ended = rows["shown"][:, 1].nonzero()[0]
        returns, lengths, seconds = rows["shown"][ended].T
        shown = Episodes(ended, returns, lengths.astype(np.int64), seconds)
        count, past_returns, past_lengths = rows["past"][0]
        unknown = np.zeros(len(past_returns))

        def restore() -> None:
            self._totals.restore(rows)
            self._shown = [shown]
            self._count = count
            self._recent.clear()
            self._recent.append(Episodes(unknown, past_returns, past_lengths, unknown))
            if self._acting is not None:
                self._acting = self._ask_who_acts()

        return in_turn([super()._plan_own_state(rows, trusted), restore])

    def _ask_who_acts(self) -> np.ndarray:
        return np.array(call_in_passing(self.env, AGENT_MASK), bool)

    def on_step(self, step: Step) -> None:
        if step.all_moved or self._occupied_rows is not None:
            self._shown = []
        else:
            self._forget(step.moved)
        if self._acting is not None:
            self._totals.add(step.rew, step.moved & self._acting)
        else:
            self._totals.add(step.rew, None if step.all_moved else step.moved)
        self._ended = step.ended  # the rows whose episodes count as over, for a subclass too
        if self._has_lives and step.ended.any():
            is_game_over = np.array(call_in_passing(self.env, GAME_OVER), bool)
            self._ended = step.ended & (is_game_over | step.truncated)
        rows = self._ended.nonzero()[0]
        if len(rows):
            self._end(rows, may_be_empty=self._acting is not None)

    def on_reset(self, reset: Reset) -> None:
        self._forget(reset.mask)
        self._end(reset.mask.nonzero()[0], may_be_empty=True)

    def on_jump(self, jump: Jump) -> None:
        # An episode that has ended unseen has no known return, and does not count.
        self._totals.end((jump.mask & jump.first).nonzero()[0])
        self._forget(jump.mask if jump.after_failure else jump.mask & ~jump.first)

    def _forget(self, mask: np.ndarray) -> None:
        kept = (_only(episodes, ~mask[episodes.rows]) for episodes in self._shown)
        self._shown = [episodes for episodes in kept if len(episodes.rows)]

    def _end(self, rows: np.ndarray, may_be_empty: bool) -> None:
        ended = self._totals.end(rows)
        if may_be_empty:
            ended = _only(ended, ended.lengths > 0)
        if self._acting is not None:
            self._acting = self._ask_who_acts()
        if len(ended.rows):
            self._count += len(ended.rows)
            self._recent.append(ended)
            self._shown.append(ended)
            self._on_episodes(ended)

    def _on_episodes(self, ended: Episodes) -> None:
        """For a subclass that keeps them."""

    def show_infos(self, infos: list[dict[str, Any]]) -> list[dict[str, Any]]:
        infos = list(infos)
        for episodes in self._shown:
            for row, r, length, t in zip(*(column.tolist() for column in episodes), strict=True):
                infos[row] = infos[row].copy()  # the env may keep its own
                infos[row]["episode"] = {"r": r, "l": length, "t": round(t, 6)}
        return infos


def _only(episodes: Episodes, mask: np.ndarray) -> Episodes:
    return Episodes(*(column[mask] for column in episodes))
