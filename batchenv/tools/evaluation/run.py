"""Shares the episodes of an evaluation out among the rows, and plays them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from batchenv.core.attempt import Attempt
from batchenv.core.batch import Batch, direct_batch
from batchenv.core.concat import ConcatEnv
from batchenv.core.env import Env
from batchenv.core.reset import RESTART, ResetRequest
from batchenv.core.step_options import USUAL_STEP
from batchenv.core.stepper import Stepper
from batchenv.core.traits import Change
from batchenv.core.wrapper import layers, unwrap
from batchenv.envs.native.tally import EpisodeTable
from batchenv.errors import EnvError, UsageError
from batchenv.tools.evaluation.outcomes import AT_ANY_STEP, success_after
from batchenv.tools.evaluation.referees import BatchReferee, Survey

Choose = Callable[[Any, np.ndarray], Any]
Show = Callable[[int, str], None]


class Playthrough:
    """Hands each row the next episode of its task as soon as it has finished one.

    The arrays have an item for each episode. ``returns`` are those that the outermost layer shows.
    """

    def __init__(self, count: int, seed: int, max_steps: int, keys: tuple[str, ...]) -> None:
        self.count = count
        self._seed = seed
        self._max_steps = max_steps
        self._success_keys = keys
        self.returns = np.zeros(count)
        self.lengths = np.zeros(count, np.int64)
        self.cut = np.zeros(count, bool)
        self.rows = np.zeros(count, np.intp)  # the row that played it
        self.successes: np.ndarray | None = None
        self.tasks: np.ndarray | None = None
        self.unplayed_tasks = 0

    def expect_whole_games(self, env: Env) -> None:
        self._agents = agents = getattr(unwrap(env)._stack_traits.origin, "agents", 1)
        if self.count % agents:
            raise UsageError(
                f"each game counts as {agents} episodes, one for each agent; ask for a multiple of "
                "that"
            )

    def play(
        self, env: Env, choose: Choose, survey: Survey, referee: BatchReferee | None, show: Show
    ) -> None:
        self._env = env
        numbers = {task: number for number, task in enumerate(dict.fromkeys(survey.tasks))}
        games = np.arange(self.count).reshape(-1, self._agents)
        by_task = [games[number :: len(numbers)].ravel() for number in numbers.values()]
        self.unplayed_tasks = max(len(numbers) - len(games), 0)
        if len(numbers) > 1:
            self.tasks = np.arange(self.count) // self._agents % len(numbers)
        task_of_row = [numbers[task] for task in survey.tasks]
        if EpisodeTable.fits(env, self._max_steps):
            self._play_compiled(choose, by_task, task_of_row, show)
            return
        queues = [iter(episodes.tolist()) for episodes in by_task]
        self._queues = [queues[task] for task in task_of_row]
        # Rows that can wait for their reset get only the seeded one.
        self._stepper = Stepper(env, autoreset=direct_batch(env) is None)
        self._stepper.keeps_action_dtype = _passes_actions_on(env)
        self._env = self._stepper.env
        self._play_in_python(choose, not survey.reads_success, referee, show)

    def _play_compiled(
        self, choose: Choose, by_task: list[np.ndarray], task_of_row: list[int], show: Show
    ) -> None:
        """A step of a compiled env takes less time than a Python loop would need to follow it."""
        env, tasks = self._env, np.array(task_of_row)
        shares = [
            (episodes, np.flatnonzero(tasks == task)) for task, episodes in enumerate(by_task)
        ]
        act, observe = env.act, env.observe
        with EpisodeTable(env, self._seed, self.count, shares) as tally:
            _, ob, first = observe()
            while left := tally.count_busy_rows():
                show(self.count - left if left < env.num else 0, "")
                for _ in range(8):
                    act(choose(ob, first))
                    _, ob, first = observe()
            self.returns, self.lengths = tally.results()

    def _play_in_python(
        self,
        choose: Choose,
        reads_success: bool,
        referee: BatchReferee | None,
        show: Show,
    ) -> None:
        env, stepper = self._env, self._stepper
        self._episodes = np.full(env.num, -1)  # each row's; or -1, once it has none left to play
        self._began = np.zeros(env.num, np.int64)
        self._totals = np.zeros(env.num)
        is_exact = env._stack_traits.is_exact
        seeds, playing = self._assign(np.arange(env.num), 0)
        stepper.unclaimed = np.zeros(env.num, bool)  # so that every row starts an episode now
        ob = stepper.deliver(stepper.reset(seeds))[0]
        first, idle = playing, None if playing.all() else ~playing
        nobody = np.zeros(env.num, bool)
        step = finished = 0
        while finished < self.count:
            # Rows with no episode left sit the steps out; or take them, unseen by any wrapper.
            ac, options = stepper.prepare_step(choose(ob, first), idle)
            if options is USUAL_STEP:
                env.act(ac)
            else:
                Attempt(env).act(ac, options)
            rew, ob, first = env.observe()
            step += 1
            self._totals += stepper.exact_rewards() if is_exact else _as_array(rew)
            # A wrapper may show endings that are not the env's, or hide those that are.
            over = playing & (_as_array(first) if referee is None else ~referee.is_playing)
            is_late = nobody
            if step >= self._max_steps:
                is_late = playing & ~over & (step - self._began >= self._max_steps)
            ending = over if is_late is nobody else over | is_late
            if reads_success:
                reads_success = self._read_successes(playing, ending)
            rows = ending.nonzero()[0]
            if not len(rows):
                first = over
                continue
            if (lost := env._stack_progress.lost_rows()) is not None and (lost & playing).any():
                raise EnvError("an episode was lost with its worker", (lost & playing).nonzero()[0])
            self._finish(rows, step, ~over[rows])
            finished += len(rows)
            show(finished, "")
            seeds, first = self._assign(rows, step)
            self._begin(seeds, first | is_late)
            ob = env.observe()[1]
            if not first[rows].all():  # some row has no episode left
                playing = self._episodes >= 0
                idle = ~playing

    def _assign(self, rows: np.ndarray, step: int) -> tuple[list[int | None], np.ndarray]:
        """Give the next episodes to ``rows``, while there are any. The result is for a reset."""
        seeds: list[int | None] = [None] * self._env.num
        mask = np.zeros(self._env.num, bool)
        for row in rows.tolist():
            self._episodes[row] = number = next(self._queues[row], -1)
            if number >= 0:
                seeds[row], mask[row], self.rows[number] = self._seed + number, True, row
                self._began[row], self._totals[row] = step, 0
        return seeds, mask

    def _begin(self, seeds: list[int | None], mask: np.ndarray) -> None:
        env = self._env
        mask = mask & ~self._stepper.reset_waiting(ResetRequest(seeds, mask, [None] * env.num))
        if mask.any():
            env.callmethod(RESTART, seeds, mask.tolist())

    def _finish(self, rows: np.ndarray, step: int, are_cut: np.ndarray) -> None:
        numbers = self._episodes[rows]
        self.returns[numbers] = self._totals[rows]
        self.lengths[numbers] = step - self._began[rows]
        self.cut[numbers] = are_cut

    def _read_successes(self, playing: np.ndarray, ending: np.ndarray) -> bool:
        """Take in the infos of a step, and return whether a later step's may tell of a success."""
        env, keys = self._env, self._success_keys
        if env._has_no_infos():
            return True
        rows = (playing if AT_ANY_STEP in keys else ending).nonzero()[0].tolist()
        infos: Any
        if (columns := env._info_columns()) is not None:
            found = {key: columns.of_step[key] for key in keys if key in columns.of_step}
            if not found:
                return False  # every step has the same columns
            infos = {row: {key: column[row] for key, column in found.items()} for row in rows}
        else:
            infos = env.get_info()
        for row in rows:
            if (success := success_after(None, infos[row], keys, ending[row])) is not None:
                if self.successes is None:
                    self.successes = np.zeros(self.count, bool)
                self.successes[self._episodes[row]] |= success
        return True


def _passes_actions_on(env: Env) -> bool:
    """Return whether the policy's actions reach the rows unchanged. They then keep their dtype, as
    they would in a plain loop."""
    *wrappers, source = layers(env)
    if any(wrapper._declared.changes & Change.ACTIONS for wrapper in wrappers):
        return False
    if isinstance(source, ConcatEnv):
        return all(map(_passes_actions_on, source.envs))
    return isinstance(source, Batch) and not source._declared.changes


def _as_array(value: Any) -> np.ndarray:
    return value if type(value) is np.ndarray else np.asarray(value.tolist())  # a tensor, say
