"""Takes each action several times."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.core.batch import Batch, direct_batch
from batchenv.core.env import Env
from batchenv.core.events import Reset, Step
from batchenv.core.info import without_unread_frame
from batchenv.core.step_options import StepOptions
from batchenv.core.step_wrapper import StepWrapper
from batchenv.core.traits import Traits
from batchenv.core.wrapper import unwrap
from batchenv.errors import UsageError, whole_number
from batchenv.system.interrupts import Uninterrupted


class ActionRepeat(StepWrapper, changes=("steps", "rewards", "infos"), row_state="_last_infos"):
    """Repeats each action ``repeat`` times, and returns the sum of the rewards.

    A row whose episode ends stops there, so no action carries over into the next episode. The
    observation and the info are those of the row's last step. Directly over a twin, a compiled env
    or any other batch in this process, the repeats take one call of the batch, until an episode
    ends.

    >>> import batchenv
    >>> env = ActionRepeat(batchenv.make("CartPole-v1", num=2, seed=0), 4)
    >>> env.act([0, 1])
    >>> env.observe()[0]
    array([4., 4.], dtype=float32)
    """

    def __init__(self, env: Env, repeat: int) -> None:
        super().__init__(env, actions=False)
        self.repeat = whole_number("repeat", repeat, 1)
        if env.num > 1 and repeat > 1 and not env._stack_traits.can_hold:
            raise UsageError(
                "ActionRepeat needs an env that can step only some of its rows, and this "
                "one cannot. If it wraps a recorder, put the recorder around ActionRepeat instead"
            )
        batch = direct_batch(env)
        self._is_one_call = batch is not None and not batch._backend.is_remote
        # By row: the info of a row that has ended its episode before the last repeat.
        self._last_infos: list[dict[str, Any] | None] = [None] * env.num
        self._total = np.zeros(env.num)
        self._ended = np.zeros(env.num, bool)
        self._steps_left = 0
        self._repeated: tuple[int, np.ndarray] | None = None

    def _own_traits(self, derived: Traits) -> Traits:
        return super()._own_traits(derived).replace(can_hold=self.env._stack_traits.can_hold)

    def act(self, ac: Any) -> None:
        self.catch_up()
        progress = self._stack_progress
        given = progress.options
        self._total, self._steps_left = np.zeros(self.num), self.repeat
        self._ended = np.zeros(self.num, bool) if given.held is None else given.held.copy()
        with Uninterrupted():
            try:
                while self._steps_left:
                    progress.options = self._options_for_the_rest(given)
                    super().act(ac)
                    self.catch_up()
                    self._steps_left *= not self._ended.all()
            finally:
                progress.options = given

    def _options_for_the_rest(self, given: StepOptions) -> StepOptions:
        if self._ended.any():
            return given._replace(held=self._ended.copy())
        if self._is_one_call:
            return given._replace(repeat=self._steps_left, on_repeated=self._note_repeats)
        return given

    def _note_repeats(self, count: int, total: np.ndarray) -> None:
        self._repeated = count, total

    def on_step(self, step: Step) -> np.ndarray:
        if self._steps_left == self.repeat:
            for row in step.moved.nonzero()[0].tolist() if any(self._last_infos) else ():
                self._last_infos[row] = None
        count, rewards = self._repeated or (1, self._exact(step.rew))
        self._repeated = None
        self._steps_left -= count
        self._total += np.where(step.moved, rewards, 0)
        self._ended |= step.ended
        if self._steps_left and step.ended.any() and not self.env._has_no_infos():
            infos = self.env.get_info()
            for row in step.ended.nonzero()[0].tolist():
                self._last_infos[row] = without_unread_frame(infos[row])
        return self._total

    def _exact(self, rewards: np.ndarray) -> np.ndarray:
        """Return the env's own float64 rewards, if they are to be had."""
        source = unwrap(self.env)
        is_exact = self.env._stack_traits.is_exact and isinstance(source, Batch)
        return source._backend.buffers.exact_rew if is_exact else rewards  # type: ignore[attr-defined]

    def on_reset(self, reset: Reset) -> None:
        self._ended |= reset.mask
        for row in reset.mask.nonzero()[0].tolist():
            self._last_infos[row] = None

    def show_infos(self, infos: list[dict[str, Any]]) -> list[dict[str, Any]]:
        infos = list(infos)
        for row, kept in enumerate(self._last_infos):
            if kept is not None:
                infos[row] = infos[row].copy()
                infos[row].update(kept)
        return infos
