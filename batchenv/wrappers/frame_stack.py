"""Observes the last few observations at once."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.core.env import Ending, Env, Observed
from batchenv.core.events import Jump, Reset, Step
from batchenv.core.layout import Layout
from batchenv.core.saved import Columns, Restore, in_turn, store
from batchenv.core.step_wrapper import StepWrapper
from batchenv.errors import UsageError, whole_number
from batchenv.types import TensorType, ValType, map_space, tensor_of


class FrameStack(StepWrapper, changes="observations", row_state="_first"):
    """Stacks the last ``size`` observations along a new leading axis, oldest first.

    Each array of a dict or tuple is stacked separately. At the start of an episode, the stack is
    padded with copies of the first observation, or with zeros if ``padding="zero"``.

    >>> from batchenv.testing import CountingEnv
    >>> env = FrameStack(CountingEnv(episode_len=3), 3)
    >>> for _ in range(3):
    ...     env.act([0])
    >>> env.observe()[1], env.ending().ob
    (array([[0, 0, 0]]), array([[1, 2, 3]]))
    """

    def __init__(self, env: Env, size: int, padding: str = "reset") -> None:
        super().__init__(env, actions=False)
        self._size = size = whole_number("size", size, 1, 2**16)
        if padding not in ("reset", "zero"):
            raise UsageError(f"padding must be 'reset' or 'zero'; got {padding!r}")
        self._pads_zeros = padding == "zero"
        self._layout = Layout(env.ob_space, "observation")
        self.ob_space = map_space(self._stacked, env.ob_space)
        # A ring for each leaf, so that a step stores one frame. `_order` lists it oldest first.
        self._rings = [
            np.zeros((self.num, size, *leaf.shape), leaf.dtype) for leaf in self._layout.leaves
        ]
        self._order = list(range(size))
        self._first = np.ones(self.num, bool)
        self._fill(np.arange(self.num), env.observe()[1])
        # In rows on a boundary, the ended episode's last stack, all but its newest frame.
        self._tails = [ring[:, :-1].copy() for ring in self._rings]

    def _stacked(self, leaf: ValType) -> TensorType:
        if not isinstance(leaf, TensorType):
            raise UsageError(
                f"FrameStack stacks arrays, but the observation has {leaf}; "
                "drop that with ExtractDictObWrapper or TransformObservation"
            )
        eltype: Any = leaf.eltype
        shape = (self._size, *leaf.shape)
        if not self._pads_zeros:
            return TensorType(eltype, shape)
        low, high = eltype._limits()
        return tensor_of(eltype.dtype_name, shape, np.minimum(low, 0), np.maximum(high, 0))

    def _begin(self, rows: np.ndarray, ob: Any) -> None:
        """Put the stacks of ``rows`` aside for their endings, and start them afresh."""
        for ring, tail in zip(self._rings, self._tails, strict=True):
            tail[rows] = ring[rows[:, None], self._order[:-1]]
        self._fill(rows, ob)

    def _fill(self, rows: np.ndarray, ob: Any) -> None:
        for ring, leaf in zip(self._rings, self._layout.flatten(ob), strict=True):
            ring[rows] = 0 if self._pads_zeros else leaf[rows, None]
            ring[rows, self._order[-1]] = leaf[rows]

    def _store_newest(self, ob: Any) -> None:
        for ring, leaf in zip(self._rings, self._layout.flatten(ob), strict=True):
            ring[:, self._order[-1]] = leaf

    def on_step(self, step: Step) -> None:
        self._first = step.ended | ~step.moved
        self._order = [*self._order[1:], self._order[0]]
        if not step.all_moved:  # the others turn with the ring, and so keep their order
            for ring in self._rings:
                ring[~step.moved] = np.roll(ring[~step.moved], 1, axis=1)
        self._store_newest(step.ob)
        if step.ended.any():
            self._begin(step.ended.nonzero()[0], step.ob)

    def on_reset(self, reset: Reset) -> None:
        self._first |= reset.mask
        self._begin(reset.mask.nonzero()[0], reset.ob)

    def on_jump(self, jump: Jump) -> None:
        # A row that stays on its boundary keeps the ending that it has.
        stays = np.zeros(self.num, bool) if jump.after_failure else self._first & jump.first
        self._begin((jump.mask & ~stays).nonzero()[0], jump.ob)
        self._fill((jump.mask & stays).nonzero()[0], jump.ob)
        self._first = jump.first.copy()

    def on_call(self, ob: Any) -> None:
        self._store_newest(ob)

    def _stacks(self) -> list[np.ndarray]:
        return [ring.take(self._order, axis=1, mode="wrap") for ring in self._rings]

    def show_observed(self, rew: np.ndarray, ob: Any, first: np.ndarray) -> Observed:
        return rew, self._layout.build(self._stacks()), first

    def show_ending(self, ending: Ending) -> Ending:
        if ending.ob is None:
            return ending
        stacks = self._stacks()
        rows = self._first.nonzero()[0]
        for stack, tail, last in zip(
            stacks, self._tails, self._layout.flatten(ending.ob), strict=True
        ):
            stack[rows, :-1] = tail[rows]
            stack[rows, -1] = last[rows]
        return Ending(ending.truncated, self._layout.build(stacks))

    def _state_kind(self) -> str:
        return "FrameStack"

    def _state_settings(self) -> dict[str, Any]:
        return {"size": self._size, "padding": "zero" if self._pads_zeros else "reset"}

    def _named(self, stacks: list[np.ndarray], tails: list[np.ndarray]) -> dict[str, np.ndarray]:
        names = [leaf.name for leaf in self._layout.leaves]
        names += [f"last {name}" for name in names]
        return dict(zip(names, [*stacks, *tails], strict=True))

    def _own_state(self) -> Columns:
        return self._named(self._stacks(), [tail.copy() for tail in self._tails])

    def _plan_own_state(self, rows: Columns, trusted: bool) -> Restore:
        restore_frames = store(self._named(self._rings, self._tails), rows)
        return in_turn([restore_frames, self._order.sort])  # they were saved oldest first
