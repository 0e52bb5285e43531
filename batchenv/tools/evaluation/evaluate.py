"""``evaluate``, which borrows an env for a fixed list of episodes and gives it back as it was."""

from __future__ import annotations

import contextlib
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.checkpoints.layers import keep_wrappers
from batchenv.checkpoints.state import get_state, set_state
from batchenv.core.env import Env, expect_env
from batchenv.core.policy import Policy
from batchenv.core.reset import can_restart, reset
from batchenv.core.saved import StateError
from batchenv.errors import MAX_ROWS, BatchEnvError, NoMethodError, UsageError, whole_number
from batchenv.recorders.video import VideoRecorderWrapper, film_options
from batchenv.system.interrupts import Uninterrupted
from batchenv.system.progress_bar import progress_bar
from batchenv.tools.evaluation import referees
from batchenv.tools.evaluation.outcomes import SUCCESS_KEYS, EpisodeScore, find_repeats
from batchenv.tools.evaluation.policies import as_function
from batchenv.tools.evaluation.result import Evaluation
from batchenv.tools.evaluation.run import Playthrough

_log = logging.getLogger("batchenv")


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
    """Run ``policy`` for ``episodes`` episodes, and return an ``Evaluation``.

    Episode ``k`` has the seed ``seed + k``. So the result does not depend on the number of rows,
    and is not biased towards short episodes. The returns are the env's own, for whole games,
    whatever wrappers it has. If the rows are ``n`` different tasks, episode ``k`` is of task
    ``k % n``. Normalizers do not update their statistics during the evaluation.

    Afterwards the env is restored to its previous state, even after an error. If the env cannot be
    saved, its wrappers and random generators are restored, and its rows begin new episodes.

    Args:
        policy: ``policy(ob)`` returns a batch of actions. A policy with a second parameter,
            ``policy(ob, first)``, also gets the mask of the rows that begin an episode. A
            Stable-Baselines3 model is asked for its deterministic actions.
        video: A directory in which to save videos of the episodes that row 0 plays.
        max_steps: An episode is stopped at this length, and counts with its return so far.
        success_key: The info key that says whether an episode succeeded. By default, ``"success"``
            is read at every step, and ``"is_success"`` at the last step. Any other key is read at
            the last step.
        video_options: Options for ``VideoRecorderWrapper``.

    >>> import batchenv
    >>> with batchenv.make("CartPole-v1", num=2) as env:
    ...     evaluate(env, lambda ob: (ob[:, 2] > 0).astype(int), episodes=3).lengths
    array([41, 51, 35])
    """
    expect_env(env, "env")
    keys = SUCCESS_KEYS if success_key is None else (success_key,)
    run = Playthrough(
        whole_number("episodes", episodes, 1, MAX_ROWS),
        whole_number("seed", seed, 0),
        whole_number("max_steps", max_steps, 1),
        keys,
    )
    choose = as_function(policy, env)
    _check_video(video)
    if not can_restart(env, one_by_one=env.num > 1):
        raise UsageError(
            "evaluate gives each episode its own seed, so it needs an env whose rows can be reset "
            "one by one. The agents of a PettingZoo game cannot be. Make another library's batch "
            "with one row, or give your own env a method restart(seeds, mask)"
        )
    run.expect_whole_games(env)
    give_back = _borrow(env)
    try:
        survey = referees.begin(env, keys)
        with (
            _filmed(env, video, video_options or {}) as top,
            progress_bar(episodes, "episode") as show,
        ):
            run.play(top, choose, survey, referees.referee_of(env), show)
        outcomes = referees.end(env)
    except BaseException:
        with Uninterrupted():
            _give_back_after_failure(env, give_back)
        raise
    with Uninterrupted():
        give_back()
    result = _result_of(run, outcomes, seed)
    _warn_of_weak_spots(result, run, success_key, max_steps)
    return result


def _borrow(env: Env) -> Callable[[], None]:
    """Return a function that puts ``env`` back into its present state, as far as that can be."""
    try:
        state = get_state(env)
    except (StateError, NoMethodError):
        restore_wrappers = keep_wrappers(env)

        def begin_afresh() -> None:
            restore_wrappers()
            reset(env)

        return begin_afresh
    return lambda: set_state(env, state)


def _give_back_after_failure(env: Env, give_back: Callable[[], None]) -> None:
    try:
        try:
            env.observe()
        except BatchEnvError:
            reset(env)  # a step was cut off
        referees.end(env)
        give_back()
    except BatchEnvError as error:
        _log.info("the env could not be restored after its evaluation: %s", str(error))
    finally:
        referees.end_in_this_process(env)


def _result_of(run: Playthrough, outcomes: dict[int, EpisodeScore], seed: int) -> Evaluation:
    returns, successes, repeats = run.returns, run.successes, None
    if outcomes:
        noted = [outcomes.get(seed + number) for number in range(run.count)]
        returns = np.array(
            [r if x is None else x.total for x, r in zip(noted, returns, strict=True)]
        )
        repeats = find_repeats(noted, run.rows)
        if successes is None and any(x and x.success is not None for x in noted):
            successes = np.array([bool(x and x.success) for x in noted])
    # A wrapper that only passes rewards on has still rounded them to float32.
    is_shaped = returns is not run.returns and not np.allclose(returns, run.returns, 1e-5, 1e-4)
    shaped = run.returns if is_shaped else None
    return Evaluation(returns, run.lengths, run.cut, successes, shaped, run.tasks, repeats)


def _warn_of_weak_spots(
    result: Evaluation, run: Playthrough, key: str | None, max_steps: int
) -> None:
    if run.cut.any():
        warnings.warn(f"{run.cut.sum()} episodes were stopped at {max_steps=}", stacklevel=3)
    if key is not None and result.successes is None:
        warnings.warn(f"no episode's last info has the key {key!r}", stacklevel=3)
    if run.unplayed_tasks:
        warnings.warn(
            f"{run.unplayed_tasks} rows' tasks got no episode, and may differ from the others; ask "
            "for more episodes",
            stacklevel=3,
        )
    if result.repeats is not None:
        warnings.warn(
            f"{result.repeats.sum()} episodes were copies of others, since the env ignores "
            "reset(seed=...). Give each row its own seed when it is made",
            stacklevel=3,
        )


def _check_video(directory: Any) -> None:
    if directory is not None and not isinstance(directory, str | os.PathLike):
        raise UsageError(f"video must be the path of a directory; got {directory!r}")
    if directory is not None and Path(directory).suffix in (".mp4", ".gif", ".webm"):
        raise UsageError(
            f"video must be a directory, which gets a file for each episode; got {directory}"
        )


@contextlib.contextmanager
def _filmed(env: Env, directory: Any, options: dict[str, Any]) -> Iterator[Env]:
    if directory is None:
        yield env
        return
    recorder = VideoRecorderWrapper(env, directory, **film_options(env, options))
    try:
        yield recorder
    finally:
        recorder._stop_recording()  # closing it would close the caller's env
