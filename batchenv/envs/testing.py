"""Small envs with known answers, for testing agents and wrappers."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchenv import types_np
from batchenv.core.backend import Backend
from batchenv.core.batch import Batch
from batchenv.core.env import Ending, Env
from batchenv.core.layout import ActionCheck, Reals
from batchenv.core.reset import ResetRequest
from batchenv.core.snapshot import snapshot
from batchenv.core.step_options import StepOptions
from batchenv.core.traits import Traits
from batchenv.errors import UsageError, whole_number
from batchenv.types import Discrete, Real, TensorType, ValType, discrete_scalar

_BIT = discrete_scalar(2)
_IMAGE = TensorType(Discrete(256, "uint8"), (64, 64, 3))


class CountingEnv(Batch, changes=()):
    """The observation is the episode's step count, and the reward is the action, 0 or 1.

    An episode is truncated at ``episode_len`` steps: one length, or a list with one for each row.
    """

    _has_own_methods = True
    _can_be_copied = True
    _may_have_state_methods = True

    def __init__(self, num: int = 1, episode_len: int | Sequence[int] = 3) -> None:
        super().__init__(_CountingRows(num, episode_len), copy=True)


class _CountingRows(Backend):
    traits = Traits(counts_moves=True, can_hold=True)

    def __init__(self, num: int, episode_len: int | Sequence[int]) -> None:
        super().__init__(discrete_scalar(2**31), _BIT, num)
        lengths = np.asarray(episode_len)
        if lengths.shape not in ((), (num,)) or np.any(lengths < 1):
            raise UsageError(
                f"episode_len must be one positive length, or {num}; got {episode_len}"
            )
        self._lengths = np.broadcast_to(lengths, num).copy()
        self.buffers.first[:] = True

    def step(self, actions: list[np.ndarray], options: StepOptions) -> None:
        buffers = self.buffers
        moving = np.ones(self.num, bool) if options.held is None else ~options.held
        count = buffers.ob[0]
        count += moving
        buffers.first[moving] = False
        ended = moving & (count >= self._lengths)
        buffers.cut_short(ended)
        count[ended] = 0
        buffers.rew[moving] = actions[0][moving]

    def check_reset(self, request: ResetRequest) -> None:
        """Any reset will do."""

    def reset(self, request: ResetRequest) -> None:
        self.buffers.ob[0][request.mask] = 0

    def state_arrays(self) -> dict[str, np.ndarray]:
        return {**super().state_arrays(), "_lengths": self._lengths}


class IdentityEnv(Env, shared_state=("_rng", "_answers", "_rew", "_time", "_ended")):
    """One row whose right action is the observation from ``delay_steps`` steps ago.

    Each leaf scores 1 for an exact discrete match, or minus half the squared distance for reals.
    The reward is their mean, and 0 until the first delayed observation is due.
    """

    DEFAULT_TYPE = _BIT
    _stack_traits = Traits(reals=Reals.UNCHECKED)  # as in gym3, a wrong answer may be anything

    def __init__(
        self, space: ValType = _BIT, episode_len: int = 1, delay_steps: int = 0, seed: int = 0
    ) -> None:
        super().__init__(space, space, 1)
        self._episode_len = whole_number("episode_len", episode_len, 1)
        self._delay_steps = whole_number("delay_steps", delay_steps, 0)
        self._check = ActionCheck(space, 1, Reals.UNCHECKED)
        self._rng = np.random.RandomState(seed)
        self._answers: deque[Any] = deque(maxlen=delay_steps + 1)  # oldest first
        self._rew = 0.0
        self._begin()
        self._ended = (False, self._answers[-1])

    def _draw(self) -> None:
        self._answers.append(types_np.sample(self.ob_space, (1,), self._rng))

    def _begin(self) -> None:
        self._time = 0
        for _ in range(self._delay_steps + 1):
            self._draw()

    def observe(self) -> tuple[np.ndarray, Any, np.ndarray]:
        rew = np.array([self._rew], np.float32)
        return rew, snapshot(self._answers[-1]), np.array([self._time == 0])

    def act(self, ac: Any) -> None:
        layout = self._check.layout
        scores = [
            -0.5 * np.square(given - wanted).sum()
            if isinstance(getattr(leaf.space, "eltype", None), Real)
            else np.array_equal(given, wanted)
            for leaf, given, wanted in zip(
                layout.leaves, self._check(ac), layout.flatten(self._answers[0]), strict=True
            )
        ]
        self._rew = float(np.mean(scores)) if self._time >= self._delay_steps else 0.0
        self._draw()
        self._time += 1
        if self._time >= self._episode_len:
            self._ended = (False, self._answers[-1])
            self._begin()

    def ending(self) -> Ending:
        truncated, ob = self._ended if self._time == 0 else (False, self._answers[-1])
        return Ending(np.array([truncated]), snapshot(ob))

    def restart(self, seeds: Sequence[int | None], mask: Sequence[bool]) -> list[None]:
        if mask[0]:
            if seeds[0] is not None:
                self._rng = np.random.RandomState(seeds[0])
            self._rew, self._ended = 0.0, (True, self._answers[-1])
            self._begin()
        return [None]


class TimingEnv(Env, shared_state="_left"):
    """Does nothing, as fast as it can: a measure of everything around an env.

    Observations and rewards are zeros, and actions are not even checked.
    """

    def __init__(
        self,
        ob_space: ValType = _IMAGE,
        ac_space: ValType = _BIT,
        num: int = 1,
        episode_len: int = 1000,
        delay_seconds: float = 0.0,
    ) -> None:
        super().__init__(ob_space, ac_space, num)
        self._episode_len = self._left = whole_number("episode_len", episode_len, 1)
        self._delay_seconds = delay_seconds
        rew, ob = np.zeros(num, np.float32), types_np.zeros(ob_space, (num,))
        self._opening, self._midway = (rew, ob, np.ones(num, bool)), (rew, ob, np.zeros(num, bool))

    def observe(self) -> tuple[np.ndarray, Any, np.ndarray]:
        return self._opening if self._left == self._episode_len else self._midway

    def act(self, ac: Any) -> None:
        if self._delay_seconds:
            time.sleep(self._delay_seconds)
        self._left = self._left - 1 or self._episode_len

    def ending(self) -> Ending:
        return Ending(np.zeros(self.num, bool), self._opening[1])


class FixedSequenceEnv(Env, row_state="actions", shared_state="time"):
    """Rewards the actions of one fixed sequence, with nothing to observe: a test of memory.

    As in gym3, the action at time ``t`` is compared with ``sequence[(t + 1) % episode_len]``.
    """

    def __init__(self, n_actions: int = 10, episode_len: int = 100, num: int = 1) -> None:
        super().__init__(discrete_scalar(1), discrete_scalar(n_actions), num)
        self.episode_len = whole_number("episode_len", episode_len, 1)
        self.sequence = np.random.RandomState(0).randint(0, n_actions, size=episode_len)
        self.time = 0
        self.actions = np.full(num, -1)
        self._check = ActionCheck(self.ac_space, num)

    def observe(self) -> tuple[np.ndarray, Any, np.ndarray]:
        rew = (self.actions == self.sequence[self.time]).astype(np.float32)
        return rew, np.zeros(self.num, np.int64), np.full(self.num, self.time == 0)

    def act(self, ac: Any) -> None:
        self.actions = self._check(ac)[0].copy()
        self.time = (self.time + 1) % self.episode_len

    def ending(self) -> Ending:
        return Ending(np.zeros(self.num, bool), np.zeros(self.num, np.int64))
