"""Prepares every layer of a stack for an evaluation, in this process and in workers, and undoes it.

Normalizers are frozen. A *referee* is put directly on each source of rewards that has wrappers over
it, and notes the env's own return of each episode, under the episode's seed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchenv.checkpoints.proof import digest
from batchenv.core.batch import Batch, direct_batch
from batchenv.core.concat import ConcatEnv
from batchenv.core.declaration import is_ours
from batchenv.core.env import Env
from batchenv.core.layout import Layout
from batchenv.core.reset import ResetRequest
from batchenv.core.traits import Change
from batchenv.core.wrapper import layers
from batchenv.interop.gym_rows import GymRows
from batchenv.pool.env import WorkerBatch
from batchenv.tools.evaluation import tasks
from batchenv.tools.evaluation.gym_referee import GymReferee, shadow
from batchenv.tools.evaluation.outcomes import FINGERPRINT_STEPS, EpisodeScore
from batchenv.twins.hand_over import HandedOverRows
from batchenv.twins.lifted import LiftedTwin
from batchenv.wrappers.normalize import Normalizer

_HIDES_THE_SCORE = Change.REWARDS | Change.BOUNDARIES | Change.STEPS


@dataclasses.dataclass
class Survey:
    """What ``begin`` has found out about a stack."""

    tasks: list[Any]  # for each row, a value that is equal in rows which are known to be alike
    reads_success: bool  # whether the referees see every info, so that the caller need not


@dataclasses.dataclass
class _Session:
    undo: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)
    outcomes: dict[int, EpisodeScore] = dataclasses.field(default_factory=dict)
    gym_outcomes: dict[int, EpisodeScore] = dataclasses.field(default_factory=dict)
    referee: BatchReferee | None = None


_sessions: dict[int, _Session] = {}  # by the id of the outermost layer


def begin(env: Env, success_keys: tuple[str, ...]) -> Survey:
    """Prepare ``env`` and all that is beneath it. Call ``end`` afterwards, even if this raises."""
    _sessions[id(env)] = session = _Session()
    *wrappers, source = layers(env)
    for wrapper in wrappers:
        if isinstance(wrapper, Normalizer):
            wrapper.catch_up(insist=False)
            shadow(session.undo, wrapper, "_frozen", True)
    is_users_own = not is_ours(type(source)) and direct_batch(source, Change.INFOS) is None
    if any(x._declared.changes & _HIDES_THE_SCORE for x in wrappers) or is_users_own:
        session.referee = BatchReferee(source, session.outcomes, session.undo)

    backend = source._backend if isinstance(source, Batch) else None
    if isinstance(backend, HandedOverRows):
        backend = backend.give_back() or backend
    if isinstance(source, Batch) and isinstance(backend, LiftedTwin):
        source.observe()  # so that every row has had its first reset
        backend = backend.lend_real_envs(session.undo)
    if isinstance(source, Batch) and isinstance(backend, GymRows):
        source.observe()  # so that every row has had its first reset
        referees = [
            GymReferee(row, session.gym_outcomes, success_keys, session.undo)
            for row in backend.rows
        ]
        shadow(session.undo, backend, "steps", [referee.step for referee in referees])
        parts = [Survey(tasks.of_gym_rows(backend), reads_success=True)]
    elif isinstance(source, ConcatEnv):
        parts = [begin(part, success_keys) for part in source.envs]
    elif isinstance(source, WorkerBatch):
        parts = source._apply(functools.partial(begin, success_keys=success_keys))
    else:
        parts = [Survey(tasks.of_source(source), reads_success=False)]
    adds_infos = any(
        x._declared.changes & Change.INFOS for x in layers(env) if not is_ours(type(x))
    )
    return Survey(
        tasks.under_wrappers([task for part in parts for task in part.tasks], wrappers, env.num),
        all(part.reads_success for part in parts) and not adds_infos,
    )


def end(env: Env) -> dict[int, EpisodeScore]:
    """Undo ``begin``, and return what the referees have noted. The innermost one's word counts."""
    session = _sessions.pop(id(env), None)
    if session is None:
        return {}
    session.undo.close()
    source = layers(env)[-1]
    parts = [session.gym_outcomes]
    if isinstance(source, ConcatEnv):
        parts = [end(part) for part in source.envs]
    elif isinstance(source, WorkerBatch):
        parts = source._apply(end)
    return {seed: outcome for each in (session.outcomes, *parts) for seed, outcome in each.items()}


def end_in_this_process(env: Env) -> None:
    """Do what can be done of ``end`` without a worker, after a failure."""
    session = _sessions.pop(id(env), None)
    if session is not None:
        session.undo.close()
    for part in (
        getattr(layers(env)[-1], "envs", ()) if isinstance(layers(env)[-1], ConcatEnv) else ()
    ):
        end_in_this_process(part)


def referee_of(env: Env) -> BatchReferee | None:
    """Return the referee on the source of ``env``, if it has one that sees the same rows."""
    referee = _sessions[id(env)].referee
    return referee if referee is not None and len(referee.is_playing) == env.num else None


class BatchReferee:
    """Keeps the score of a source's rows, by taking the place of its ``act`` and ``callmethod``."""

    def __init__(
        self, source: Env, outcomes: dict[int, EpisodeScore], undo: contextlib.ExitStack
    ) -> None:
        self._source = source
        self._outcomes = outcomes
        self._act, self._callmethod = source.act, source.callmethod
        self.is_playing = np.zeros(source.num, bool)
        self._current = [EpisodeScore()] * source.num
        self._totals = np.zeros(source.num)
        # Our own sources are known to follow their seeds.
        self._layout = None if is_ours(type(source)) else Layout(source.ob_space, "observation")
        self._hashes: dict[int, tuple[Any, int]] = {}  # by row: the hash, and its steps so far
        shadow(undo, source, "act", self.act)
        shadow(undo, source, "callmethod", self.callmethod)

    def act(self, ac: Any) -> None:
        source = self._source
        self._act(ac)
        rew, ob, first = source.observe()
        self._totals += source._backend.buffers.exact_rew if source._stack_traits.is_exact else rew  # type: ignore[attr-defined]
        self._finish(self.is_playing & np.asarray(first, bool))
        for row, (running, steps) in self._hashes.items():
            if steps < FINGERPRINT_STEPS and self._layout is not None:
                running.update(digest(self._layout.row(ob, row)))
                self._hashes[row] = running, steps + 1

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        results = self._callmethod(method, *args, **kwargs)
        request = ResetRequest.parse(self._source.num, method, args, kwargs)
        if request is not None:
            self._finish(self.is_playing & request.mask)
            for row in request.rows:
                if (seed := request.seeds[row]) is not None:
                    self._begin(row, seed)
        return results

    def _begin(self, row: int, seed: int) -> None:
        self._current[row] = self._outcomes[seed] = EpisodeScore()
        self._totals[row] = 0
        self.is_playing[row] = True
        if self._layout is not None:
            ob = self._layout.row(self._source.observe()[1], row)
            self._hashes[row] = hashlib.sha1(digest(ob)), 0

    def _finish(self, mask: np.ndarray) -> None:
        for row in mask.nonzero()[0].tolist():
            self.is_playing[row] = False
            self._current[row].total = float(self._totals[row])
            if row in self._hashes:
                self._current[row].fingerprint = self._hashes.pop(row)[0].digest()
