"""What a ``StepWrapper`` is told: each step, forced reset and jump of the env beneath it."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.core.env import Ending, Env, Observed
from batchenv.core.reset import ResetRequest


class Event:
    """Its properties ask the env on first use, so read them within the hook that got the event."""

    _infos: list[dict[str, Any]] | None = None

    def __init__(self, env: Env, ob: Any) -> None:
        self._env = env
        self.ob = ob

    @property
    def infos(self) -> list[dict[str, Any]]:
        """The env's ``get_info()``."""
        if self._infos is None:
            self._infos = self._env.get_info()
        return self._infos

    @property
    def has_infos(self) -> bool:
        """False if the infos are known to be empty but for frames, which is quicker to ask."""
        return not self._env._has_no_infos()


class Step(Event):
    """One step of a batch.

    ``ac`` is a copy of the action, and ``rew`` and ``ob`` are what the env shows after it. The mask
    ``ended`` has the rows whose episodes it has ended; their ``ob`` opens the next.

    The mask ``moved`` has the rows that took the step, and ``all_moved`` says that all did. The
    others stand at the start of an episode, because next-step autoreset has held them or a new
    worker has just reset them; or they are empty, because their agent has left its game. Their
    ``rew`` is 0 and they have not ``ended``.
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
        """The observation that the action led to: ``ob``, but the last one in the rows that ended.
        It is ``None`` if the env does not know its last observations."""
        if self._ending is None:
            self._ending = self._env.ending()
        return self._ending.ob

    @property
    def truncated(self) -> np.ndarray:
        """A mask of the rows whose episodes were cut short, rather than finished."""
        if self._truncated is None:
            flags = self._env._truncated() if self._ending is None else self._ending.truncated
            self._truncated = flags if self.all_moved else flags & self.moved
        return self._truncated


class Reset(Event):
    """The rows of ``mask`` have been made to start new episodes, which ``ob`` opens.

    ``seeds`` and ``options`` have an item for each row. ``after_failure`` says that the rows may
    have moved unseen before it, and ``is_restart`` that this was in a worker which has been
    replaced in the middle of a step. That step follows, and these rows have not ``moved`` in it.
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
    """The rows of ``mask`` are in states that no step has led to, and show ``ob`` and ``first``.

    They were put there by ``set_state``; or, with ``after_failure``, a call was cut off and it is
    not known how far it got.
    """

    def __init__(self, env: Env, observed: Observed, mask: np.ndarray, after_failure: bool) -> None:
        super().__init__(env, observed[1])
        self.first = np.asarray(observed[2], bool)
        self.mask = mask
        self.after_failure = after_failure
