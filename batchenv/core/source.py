"""The arrays that a step writes in place, and the base of envs that keep their state in them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchenv.core.env import Ending, Env
from batchenv.core.layout import ActionCheck, Layout
from batchenv.core.progress import Progress, out_of_step
from batchenv.core.reset import ResetRequest
from batchenv.core.saved import Columns, Restore, store
from batchenv.core.snapshot import copy_rows
from batchenv.core.traits import Change, Traits
from batchenv.errors import UsageError
from batchenv.system.interrupts import Uninterrupted
from batchenv.types import ValType

Allocator = Callable[[tuple[int, ...], np.dtype], np.ndarray]
LARGEST_BATCH_BYTES = 2**36


@dataclass(frozen=True)
class Buffers:
    """A step's outputs, with an array for each leaf. The ending is valid only where ``first``.

    Only a source whose traits say ``is_exact`` fills in the last two.
    """

    rew: np.ndarray
    first: np.ndarray
    truncated: np.ndarray
    ob: list[np.ndarray]
    last_ob: list[np.ndarray]
    exact_rew: np.ndarray  # float64
    exact_truncated: np.ndarray  # which may be true of an episode that has terminated too

    @classmethod
    def allocate(cls, layout: Layout, num: int, allocator: Allocator) -> Buffers:
        expect_room(layout, num)
        return cls(
            allocator((num,), np.dtype(np.float32)),
            allocator((num,), np.dtype(bool)),
            allocator((num,), np.dtype(bool)),
            allocate_leaves(layout, num, allocator),
            allocate_leaves(layout, num, allocator),
            allocator((num,), np.dtype(np.float64)),
            allocator((num,), np.dtype(bool)),
        )

    def arrays(self) -> list[np.ndarray]:
        return [*self.scalars(), *self.ob, *self.last_ob]

    def scalars(self) -> list[np.ndarray]:
        """The arrays that have one number for each row."""
        return [self.rew, self.first, self.truncated, self.exact_rew, self.exact_truncated]

    def __getitem__(self, rows: slice) -> Buffers:
        return Buffers(
            self.rew[rows],
            self.first[rows],
            self.truncated[rows],
            [array[rows] for array in self.ob],
            [array[rows] for array in self.last_ob],
            self.exact_rew[rows],
            self.exact_truncated[rows],
        )

    def cut_short(self, rows: Any) -> None:
        """Mark a forced boundary in ``rows``, whose current observation becomes their last."""
        self.rew[rows] = self.exact_rew[rows] = 0
        self.first[rows] = self.truncated[rows] = self.exact_truncated[rows] = True
        for last, current in zip(self.last_ob, self.ob, strict=True):
            last[rows] = current[rows]


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    memory = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)


def expect_room(layout: Layout, num: int) -> None:
    """Refuse a batch that is too large to be meant, before the system runs out of memory."""
    size = num * sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in layout.leaves)
    if size > LARGEST_BATCH_BYTES:
        raise UsageError(
            f"the observations of {num:,} rows would take {size / 2**30:,.0f} GiB, and the limit "
            f"is {LARGEST_BATCH_BYTES >> 30} GiB; use fewer rows, or smaller observations"
        )


def allocate_leaves(layout: Layout, num: int, allocator: Allocator) -> list[np.ndarray]:
    """An array of ``num`` rows for each leaf. Objects always live in this process."""
    return [
        np.empty(num, object) if leaf.is_object else allocator((num, *leaf.shape), leaf.dtype)
        for leaf in layout.leaves
    ]


class BufferedEnv(Env, changes=()):
    """An ``Env`` whose ``observe`` and ``ending`` read from ``Buffers``."""

    _buffers: Buffers
    _new_progress: Callable[[], Progress] = Progress

    def __init__(self, ob_space: ValType, ac_space: ValType, num: int, copy: bool) -> None:
        super().__init__(ob_space, ac_space, num)
        self._stack_progress = type(self)._new_progress()
        self._ob_layout = Layout(ob_space, "observation")
        self._check = ActionCheck(ac_space, self.num, self._stack_traits.reals)
        self._copy = copy
        self._is_tensor = self._ob_layout.is_leaf and not self._ob_layout.leaves[0].is_object

    def observe(self) -> tuple[np.ndarray, Any, np.ndarray]:
        if not self._stack_progress.is_whole:
            raise out_of_step()
        buffers = self._buffers
        if not self._copy:
            return buffers.rew, self._ob_layout.build(buffers.ob), buffers.first
        if self._is_tensor:
            return buffers.rew.copy(), buffers.ob[0].copy(), buffers.first.copy()
        ob = self._ob_layout.build([copy_rows(array) for array in buffers.ob])
        return buffers.rew.copy(), ob, buffers.first.copy()

    def ending(self) -> Ending:
        self._stack_progress.expect_whole()
        buffers = self._buffers
        rows = buffers.first.nonzero()[0]
        leaves = [copy_rows(array) for array in buffers.ob]
        # A few rows go quicker one by one than through NumPy's indexing by an array.
        indices = rows.tolist() if len(rows) <= 8 else [rows]
        for index in indices:
            for leaf, last in zip(leaves, buffers.last_ob, strict=True):
                leaf[index] = last[index]
        return Ending(buffers.truncated & buffers.first, self._ob_layout.build(leaves))

    def _truncated(self) -> np.ndarray:
        self._stack_progress.expect_whole()
        return self._buffers.truncated & self._buffers.first  # type: ignore[no-any-return]


def direct_progress(env: Env) -> Progress | None:
    """The progress of ``env``, if that is a source or a pool with no code of a user's on top. Only
    then may an adapter have rows wait for their resets, or pass actions on uncast."""
    is_direct = isinstance(env, BufferedEnv) and not env._layer_changes
    return env._stack_progress if is_direct else None


def ending_in_place(env: Env) -> tuple[np.ndarray, Any] | None:
    """The arrays in which a bare source keeps its endings. They are valid only where ``first``, but
    cost nothing to get."""
    if not isinstance(env, Source) or not env._is_movable or env._layer_changes & ~Change.INFOS:
        return None
    return env._buffers.truncated, env._ob_layout.build(env._buffers.last_ob)


class Source(BufferedEnv, changes=()):
    """A ``BufferedEnv`` that computes its own steps. A pool has it write to shared memory."""

    _stack_traits = Traits(counts_moves=True)
    _is_movable = True  # not so if it may lack last observations, which the buffers cannot say

    def __init__(self, ob_space: ValType, ac_space: ValType, num: int, copy: bool) -> None:
        super().__init__(ob_space, ac_space, num, copy)
        self._bind(Buffers.allocate(self._ob_layout, self.num, aligned_zeros))

    def _bind(self, buffers: Buffers) -> None:
        """Write to ``buffers`` from now on."""
        self._buffers = buffers

    def _write_in_place(self, buffers: Buffers) -> None:
        """Carry the current step over to ``buffers``, and go on there."""
        for target, current in zip(buffers.arrays(), self._buffers.arrays(), strict=True):
            target[...] = current
        self._bind(buffers)

    def _step(self, actions: list[np.ndarray]) -> None:
        """Step every row, and fill in the buffers. ``actions`` stay the caller's."""
        raise NotImplementedError

    def _step_holding(self, actions: list[np.ndarray], held: np.ndarray) -> None:
        """``_step``, for all but the rows of the mask ``held``. Only a source whose traits say
        ``can_hold`` is asked. This way is right for one whose whole state is in its buffers."""
        kept = [array[held] for array in self._buffers.arrays()]
        self._step(actions)
        for array, values in zip(self._buffers.arrays(), kept, strict=True):
            array[held] = values

    def act(self, ac: Any) -> None:
        actions = self._check(ac)
        with Uninterrupted():
            self._advance(actions)

    def _advance(self, actions: list[np.ndarray]) -> None:
        """``act``, for actions that have been checked. A failure leaves the env out of step."""
        progress = self._stack_progress
        if not progress.is_whole:
            raise out_of_step()
        # This is `begin_move`, without the cost of a call.
        progress.is_whole = False
        progress.moves += 1
        if progress.hold is None or progress.hold.is_filler:
            self._step(actions)
        else:
            self._step_holding(actions, progress.hold.rows)
        progress.is_whole = True

    @contextlib.contextmanager
    def _resetting(self, request: ResetRequest) -> Iterator[None]:
        """Around the work of a reset. One of every row mends an env that is out of step."""
        if not request.is_of_every_row:
            self._stack_progress.expect_whole()
        self._stack_progress.begin_move()
        yield
        self._stack_progress.is_whole = True

    # The rows whose last frames each layer has asked for, and the frames of those that have ended.
    _watchers: Mapping[str, list[int]] = {}
    _last_frames: Mapping[int, Any] = {}

    def _keep_last_frames(self, names: Sequence[str], mask: Sequence[bool]) -> None:
        watchers = {**self._watchers, names[0]: np.flatnonzero(mask).tolist()}
        self._watchers = {name: rows for name, rows in watchers.items() if rows}

    def _get_last_frames(self) -> list[Any]:
        return [self._last_frames.get(row) for row in range(self.num)]

    def _watched(self, rows: Iterable[int]) -> set[int]:
        return {row for each in self._watchers.values() for row in each}.intersection(rows)

    def _render_last_frames(self, rows: Iterable[int], render: Callable[[int], Any]) -> None:
        """For a source that is about to reset ``rows``."""
        if self._watchers:
            self._last_frames = {**self._last_frames, **{x: render(x) for x in self._watched(rows)}}

    def _state_arrays(self) -> dict[str, np.ndarray]:
        """The arrays that hold its state in place, each with an axis for the rows."""
        buffers, leaves = self._buffers, self._ob_layout.leaves
        scalars = ("rew", "first", "truncated", "exact_rew", "exact_truncated")
        return {
            **{name: getattr(buffers, name) for name in scalars},
            **{leaf.name: array for leaf, array in zip(leaves, buffers.ob, strict=True)},
            **{f"last {x.name}": array for x, array in zip(leaves, buffers.last_ob, strict=True)},
        }

    def _own_state(self) -> Columns:
        self._stack_progress.expect_whole()
        return {name: copy_rows(array) for name, array in self._state_arrays().items()}

    def _plan_own_state(self, rows: Columns, trusted: bool) -> Restore:
        store_arrays = store(self._state_arrays(), rows)

        def restore() -> None:
            self._stack_progress.moves += 1
            self._stack_progress.param_changes += 1
            store_arrays()
            self._stack_progress.is_whole = True

        return restore

    def _open_episodes(self) -> None:
        """Flag the observations that a new env has just written as first ones."""
        self._stack_progress.moves = 0
        self._buffers.first[:] = True
        self._buffers.truncated[:] = self._buffers.exact_truncated[:] = False
        for last, current in zip(self._buffers.last_ob, self._buffers.ob, strict=True):
            last[...] = current

    def _release(self) -> None:
        self._stack_progress.begin_move()  # which ends the lease of every frame


def move_into(env: Env, buffers: Buffers) -> Callable[[list[np.ndarray]], None] | None:
    """Have ``env`` keep its state in ``buffers`` if it can, and give its unchecked step."""
    if not isinstance(env, Source) or not env._is_movable:
        return None
    # A user's subclass or object that has its own methods must be stepped through them.
    methods = {name: getattr(env, name) for name in ("act", "observe", "ending")}
    is_patched = any(
        getattr(method, "__func__", None) is not getattr(type(env), name)
        for name, method in methods.items()
    )
    if env._layer_changes & ~Change.INFOS or is_patched:
        return None
    env._write_in_place(buffers)
    return env._advance
