"""The events that a ``StepWrapper`` receives: steps, forced resets and jumps in state."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.core.env import Ending, Env, Observed
from batchenv.core.reset import ResetRequest


class Event:
    """The base class of events.

    The properties query the env on first use, so read them inside the hook that gets the event.
    """

    _infos: list[dict[str, Any]] | None = None

    def __init__(self, env: Env, ob: Any) -> None:
        self._env = env
        self.ob = ob

    @property
    def infos(self) -> list[dict[str, Any]]:
        """The result of the env's ``get_info()``."""
        if self._infos is None:
            self._infos = self._env.get_info()
        return self._infos

    @property
    def has_infos(self) -> bool:
        """False if the infos are known to be empty apart from frames. Faster than ``infos``."""
        return not self._env._has_no_infos()


class Step(Event):
    """One step of a batch.

    ``ac`` is a copy of the action, and ``rew`` and ``ob`` are the results. ``ended`` is a mask of
    the rows whose episodes ended in this step. Their ``ob`` is the first of the next episode.

    ``moved`` is a mask of the rows that took the step, and ``all_moved`` is true if all did. A row
    does not take the step if next-step autoreset made it skip this one, or if a restarted worker
    has just reset it. Such a row is at the start of an episode. A row whose agent has left its game
    does not take the step either. In all these rows, ``rew`` is 0 and ``ended`` is false.
    """

    _ending: Ending | None = None
    _truncated: np.ndarray | None = None

    def __init__(
        self, env: Env, ac: Any, observed: Observed, moved: np.ndarray, all_moved: bool
    ) -> None:
        rew, self.ob, first = observed
        self._env = env
        self.ac = ac
        self.moved = moved
        self.all_moved = all_moved
        if all_moved:
            self.rew = rew
            self.ended = np.asarray(first, bool)
        else:
            self.rew = np.where(moved, rew, np.float32(0))
            self.ended = np.logical_and(first, moved)

    @property
    def next_ob(self) -> Any:
        """The observations that the action led to, or ``None`` if the final ones are unknown.

        This is ``ob``, but with the final observation in the rows whose episodes ended.
        """
        if self._ending is None:
            self._ending = self._env.ending()
        return self._ending.ob

    @property
    def truncated(self) -> np.ndarray:
        """A mask of the rows whose episodes were truncated rather than terminated."""
        if self._truncated is None:
            flags = self._env._truncated() if self._ending is None else self._ending.truncated
            self._truncated = flags if self.all_moved else flags & self.moved
        return self._truncated


class Reset(Event):
    """A forced reset of the rows in ``mask``. ``ob`` has their first observations.

    ``seeds`` and ``options`` have an item for each row. ``after_failure`` is true if the rows may
    have changed before the reset without an event. ``is_restart`` is true if the cause is a worker
    that was replaced in the middle of a step. The ``Step`` event for that step comes next, and its
    ``moved`` is false for these rows.
    """

    def __init__(
        self,
        env: Env,
        ob: Any,
        request: ResetRequest,
        after_failure: bool = False,
        is_restart: bool = False,
    ) -> None:
        super().__init__(env, ob)
        self.mask = request.mask
        self.seeds = request.seeds
        self.options = request.options
        self.after_failure = after_failure
        self.is_restart = is_restart


class Jump(Event):
    """A change of state in the rows of ``mask`` that is neither a step nor a reset.

    ``ob`` and ``first`` are what the env returns now. The cause is usually ``set_state``. If
    ``after_failure`` is true, a call was interrupted, and it is not known how far it got.
    """

    def __init__(self, env: Env, observed: Observed, mask: np.ndarray, after_failure: bool) -> None:
        super().__init__(env, observed[1])
        self.first = np.asarray(observed[2], bool)
        self.mask = mask
        self.after_failure = after_failure
