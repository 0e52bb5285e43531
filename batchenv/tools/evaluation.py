"""Scores a policy on a fixed list of episodes."""

from __future__ import annotations

import contextlib
import math
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.checkpoints.version1 import arguments_as_text as describe_arguments
from batchenv.core.attempt import Attempt
from batchenv.core.calls import EVALUATING
from batchenv.core.concat import ConcatEnv
from batchenv.core.env import Env, expect_env
from batchenv.core.per_row import of_row
from batchenv.core.policy import Policy, told_of_first
from batchenv.core.progress import Hold
from batchenv.core.reset import OPEN, RESTART, can_restart
from batchenv.core.source import direct_progress
from batchenv.core.stepper import Stepper
from batchenv.core.wrapper import layers
from batchenv.errors import (
    MOST_ROWS,
    ClosedError,
    EnvError,
    NoMethodError,
    UsageError,
    whole_number,
)
from batchenv.recorders.recorder import as_schedule
from batchenv.recorders.video import VideoRecorderWrapper, film_options
from batchenv.system.progress_bar import progress_bar

_SUCCESS_KEYS = ("success", "is_success")
# The 97.5th percentile of Student's t, for 1 to 4 degrees of freedom, and for very many.
_FEW_DEGREES, _Z = (12.7062, 4.3027, 3.1824, 2.7764), 1.959964


@dataclass(frozen=True)
class Evaluation:
    """Each array has an item for each episode, in the order of their seeds.

    ``cut`` flags those that were stopped at ``max_steps``. ``successes`` is ``None`` if no
    episode's last info said whether it had succeeded.
    """

    returns: np.ndarray
    lengths: np.ndarray
    cut: np.ndarray
    successes: np.ndarray | None

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of the mean return, by Student's t."""
        count = len(self.returns)
        if count < 2:
            return -math.inf, math.inf
        reach = _t_quantile(count - 1) * float(self.returns.std(ddof=1)) / math.sqrt(count)
        return self.mean - reach, self.mean + reach

    @property
    def success_rate(self) -> float | None:
        return None if self.successes is None else float(self.successes.mean())

    def __str__(self) -> str:
        low, high = self.interval
        parts = [
            f"{len(self.returns):,} episode{'s' * (len(self.returns) > 1)}: "
            f"mean return {self.mean:.5g} (95% interval {low:.5g} to {high:.5g})",
            f"mean length {self.lengths.mean():.1f}",
        ]
        if self.success_rate is not None:
            parts.append(f"success {self.success_rate:.1%}")
        if self.cut.any():
            parts.append(f"{self.cut.sum():,} cut short")
        return ", ".join(parts)


def evaluate(
    env: Env,
    policy: Policy,
    episodes: int = 100,
    seed: int = 0,
    video: str | os.PathLike[str] | None = None,
    *,
    max_steps: int = 100_000,
    success_key: str | None = None,
    video_options: dict[str, Any] | None = None,
) -> Evaluation:
    """Play ``episodes`` episodes, of which number ``k`` has the seed ``seed + k``.

    So the result does not depend on the number of rows, or favour short episodes. Where rows were
    made as ``n`` different tasks, episode ``k`` is of task ``k % n``. Normalizers are frozen
    meanwhile, and do not scale rewards. The episodes that ``env`` had under way are cut short.

    Args:
        policy: ``policy(ob)`` gives a batch of actions. One that has a second parameter,
            ``policy(ob, first)``, is also given the mask of the rows that begin an episode.
        video: A directory in which to film the episodes that row 0 plays.
        max_steps: An episode that is this long is stopped, and counts as it stands.
        success_key: The key of an episode's last info that says whether it succeeded. The default
            is ``"success"`` or ``"is_success"``.
        video_options: Those of ``VideoRecorderWrapper``.

    >>> import batchenv
    >>> with batchenv.make("CartPole-v1", num=2) as env:
    ...     evaluate(env, lambda ob: (ob[:, 2] > 0).astype(int), episodes=3).lengths
    array([41, 51, 35])
    """
    expect_env(env, "env")
    run = _Run(
        whole_number("episodes", episodes, 1, MOST_ROWS),
        whole_number("seed", seed, 0),
        whole_number("max_steps", max_steps, 1),
        _SUCCESS_KEYS if success_key is None else (success_key,),
    )
    choose = told_of_first(policy)
    with contextlib.ExitStack() as stack:
        stack.callback(_set_evaluating, env, False)
        _set_evaluating(env, True)
        if video is not None:
            env = stack.enter_context(_filmed(env, video, run, video_options or {}))
        stepper = Stepper(env)
        show = stack.enter_context(progress_bar(episodes, "episode"))
        stepper.patiently(run.play, stepper, choose, show)
    if run.cut.any():
        warnings.warn(f"{run.cut.sum()} episodes were stopped at {max_steps=}", stacklevel=2)
    if success_key is not None and not run.has_successes:
        warnings.warn(f"no episode's last info has the key {success_key!r}", stacklevel=2)
    successes = run.successes if run.has_successes else None
    return Evaluation(run.returns, run.lengths, run.cut, successes)


class _Run:
    """Hands each row the next episode as soon as it has finished one."""

    def __init__(self, count: int, seed: int, max_steps: int, keys: tuple[str, ...]) -> None:
        self.count = count
        self._seed = seed
        self._max_steps = max_steps
        self._success_keys = keys
        self.begun = 0
        self.returns = np.zeros(count)
        self.lengths = np.zeros(count, np.int64)
        self.cut = np.zeros(count, bool)
        self.successes = np.zeros(count, bool)
        self.has_successes = False

    def play(self, stepper: Stepper, choose: Any, show: Callable[[int, str], None]) -> None:
        self._env = env = stepper.env
        self._episodes = np.full(env.num, -1)  # each row's; or -1, once it has none left to play
        self._began = np.zeros(env.num, np.int64)
        self._totals = np.zeros(env.num)
        exact = layers(env)[-1]._buffers.exact_rew if env._stack_traits.is_exact else None  # type: ignore[attr-defined]
        self._queues = self._share_out()
        seeds, first = self._assign(np.arange(env.num), 0)
        ob = stepper.hand_over(stepper.reset(seeds, first))[0]
        playing, nobody = first, np.zeros(env.num, bool)
        hold = None
        has_idle_rows = not playing.all()
        step = finished = 0
        while finished < self.count:
            ac = choose(ob, first)
            if hold is None:
                env.act(ac)
            else:
                Attempt(env).act(ac, hold)
            rew, ob, first = env.observe()
            step += 1
            self._totals += _as_array(rew) if exact is None else exact
            over = _as_array(first) & playing
            is_late = nobody
            if step >= self._max_steps:
                is_late = playing & ~over & (step - self._began >= self._max_steps)
            rows = (over if is_late is nobody else over | is_late).nonzero()[0]
            if not len(rows):
                first = over
                continue
            if (lost := env._stack_progress.lost_rows()) is not None and (lost & playing).any():
                raise EnvError("an episode was lost with its worker", (lost & playing).nonzero()[0])
            self._finish(rows, step, ~over[rows])
            finished += len(rows)
            show(finished, "")
            seeds, first = self._assign(rows, step)
            self._begin(seeds, first | is_late, over)
            ob = env.observe()[1]
            if not first[rows].all():  # some row has no episode left
                has_idle_rows = True
            if has_idle_rows:
                playing = self._episodes >= 0
                # Only a row that is at the start of an episode can be held.
                idle = ~playing & _as_array(env.observe()[2])
                hold = Hold(idle) if env._stack_traits.can_hold and idle.any() else None

    def _share_out(self) -> list[Iterator[int]]:
        """The episodes that each row draws from. Rows of one task share theirs."""
        env = self._env
        if not can_restart(env, one_by_one=env.num > 1):
            raise UsageError(
                "evaluate gives each episode its own seed, so it needs an env whose rows can be "
                "reset one by one, as a PettingZoo game's cannot. Make another library's batch "
                "with one row, or give your own env a method restart(seeds, mask)"
            )
        agents = getattr(layers(env)[-1]._stack_traits.origin, "agents", 1)
        if self.count % agents:
            raise UsageError(
                f"a game is an episode for each of {agents} agents; ask for a multiple"
            )
        tasks = _tasks_of(env)
        distinct = list(dict.fromkeys(tasks))
        games = np.arange(self.count).reshape(-1, agents)
        if len(games) % len(distinct):
            warnings.warn(f"{len(distinct)} tasks get unequal shares of the episodes", stacklevel=2)
        queues = {
            task: iter(games[number :: len(distinct)].ravel().tolist())
            for number, task in enumerate(distinct)
        }
        return [queues[task] for task in tasks]

    def _assign(self, rows: np.ndarray, step: int) -> tuple[list[int | None], np.ndarray]:
        """Give the next episodes to ``rows``, while there are any. The result is for a reset."""
        self._episodes[rows] = [next(self._queues[row], -1) for row in rows.tolist()]
        rows = rows[self._episodes[rows] >= 0]
        numbers = self._episodes[rows]
        self.begun += len(rows)
        self._began[rows] = step
        self._totals[rows] = 0
        seeds: list[int | None] = [None] * self._env.num
        for row, number in zip(rows.tolist(), numbers.tolist(), strict=True):
            seeds[row] = self._seed + number
        mask = np.zeros(self._env.num, bool)
        mask[rows] = True
        return seeds, mask

    def _begin(self, seeds: list[int | None], mask: np.ndarray, has_ended: np.ndarray) -> None:
        env = self._env
        progress = direct_progress(env)
        if progress is not None and progress.owes_resets:  # so the seeded reset is the only one
            env.callmethod(OPEN, seeds, (mask & has_ended).tolist(), [None] * env.num)
            mask = mask & ~has_ended
        if mask.any():
            env.callmethod(RESTART, seeds, mask.tolist())

    def _finish(self, rows: np.ndarray, step: int, are_cut: np.ndarray) -> None:
        numbers = self._episodes[rows]
        self.returns[numbers] = self._totals[rows]
        self.lengths[numbers] = step - self._began[rows]
        self.cut[numbers] = are_cut
        if not self._env._has_no_infos():
            for number, info in zip(numbers.tolist(), self._last_infos(rows), strict=True):
                for key in info.keys() & self._success_keys:
                    self.successes[number] |= bool(info[key])
                    self.has_successes = True

    def _last_infos(self, rows: np.ndarray) -> list[dict[str, Any]]:
        if (columns := self._env._info_columns()) is not None:
            return [{key: x[row] for key, x in columns.of_step.items()} for row in rows.tolist()]
        infos = self._env.get_info()
        return [infos[row] for row in rows.tolist()]


def _as_array(value: Any) -> np.ndarray:
    return value if type(value) is np.ndarray else np.asarray(value.tolist())  # a tensor, say


def _tasks_of(env: Env) -> list[str]:
    """For each row, a text that is equal in rows that were made alike."""
    source = layers(env)[-1]
    if isinstance(source, ConcatEnv) and source._stack_traits.origin is None:
        return [task for part in source.envs for task in _tasks_of(part)]
    origin = source._stack_traits.origin
    if origin is None:
        return [""] * env.num
    arguments = {"wrappers": origin.wrappers, **origin.kwargs}
    ids = origin.row_ids or [origin.id] * env.num
    rows = range(env.num)
    return [f"{ids[row]} {describe_arguments(of_row(arguments, row))}" for row in rows]


def _set_evaluating(env: Env, has_begun: bool) -> None:
    with contextlib.suppress(NoMethodError, AttributeError, ClosedError):
        env.callmethod(EVALUATING, [has_begun] * env.num)


@contextlib.contextmanager
def _filmed(env: Env, directory: Any, run: _Run, options: dict[str, Any]) -> Iterator[Env]:
    if not isinstance(directory, str | os.PathLike):
        raise UsageError(f"video must be the path of a directory; got {directory!r}")
    if Path(directory).suffix in (".mp4", ".gif", ".webm"):
        raise UsageError(f"video is a directory, for a file of each episode; got {directory}")
    options = film_options(env, options)
    is_due = as_schedule(options.pop("episodes", None))

    def is_wanted(number: int) -> bool:
        return is_due(number) and run.begun < run.count

    recorder = VideoRecorderWrapper(env, directory, episodes=is_wanted, **options)
    try:
        yield recorder
    finally:
        recorder._stop_recording()  # closing it would close the caller's env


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
