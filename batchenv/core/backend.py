"""The interface between a ``Batch`` and the rows that it steps.

A backend is a set of rows that move only when they are told to. Gymnasium envs, twins, compiled
envs, C libraries and a pool of workers are each one. It writes the results of ``step`` and
``reset`` into its ``buffers``, and the ``Batch`` above it does everything else::

    backend.reset(request)           # the batch says which rows, with their seeds and options
    backend.step(actions, options)   # "step, and reset what has ended" is one call, for speed
    backend.buffers.rew              # the batch copies the results out

With ``options.autoreset`` false, a row whose episode ends keeps its last state until the batch
resets it. That is how an adapter gives Gymnasium's own results in every autoreset mode.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.core.buffers import SCALARS, Buffers, aligned_zeros
from batchenv.core.info import InfoColumns, InfoParts
from batchenv.core.layout import Layout
from batchenv.core.progress import Progress
from batchenv.core.reset import ResetRequest
from batchenv.core.saved import Columns, Restore, store
from batchenv.core.snapshot import copy_rows
from batchenv.core.step_options import StepOptions
from batchenv.core.traits import Traits
from batchenv.errors import NoMethodError, row_count
from batchenv.types import ValType


class Backend:
    """A subclass must define ``step``. Every other method has a default."""

    traits = Traits(counts_moves=True)
    can_wait = False  # whether `step` follows `options.autoreset` and `options.before_autoreset`
    has_frames = False  # whether each info is to have `render(row)` under "rgb"
    may_hang = False  # if so, Ctrl-C must be able to interrupt a step
    is_movable = True  # whether it can write its results straight into a pool's shared memory
    # True if the rows are in other processes or on other machines. The backend then counts its own
    # moves and marks its own boundaries, since only it can tell what became of a call.
    is_remote = False
    uses_threads = False  # whether a step keeps more than one core busy

    # A function that checks and takes a whole step in one call, if there is one just now. It
    # returns False if it has done nothing, and the step must go the usual way.
    quick_step: Callable[[Any, StepOptions], bool] | None = None
    # While this is false, no row is waiting for a reset and every observation is known.
    has_pending_rows = False
    # The batch sets this. The backend calls it with another backend that is to take its place.
    replace_with: Callable[[Backend], None]

    def __init__(self, ob_space: ValType, ac_space: ValType, num: int) -> None:
        self.ob_space = ob_space
        self.ac_space = ac_space
        self.num = row_count(num)
        self.ob_layout = Layout(ob_space, "observation")
        self.ac_layout = Layout(ac_space, "action")
        self.progress = Progress()
        self.never_reset: set[int] = set()
        self.bind(self.make_buffers())

    # Moving the rows.

    def step(self, actions: list[np.ndarray], options: StepOptions) -> None:
        """Step the rows, and fill in the buffers.

        ``actions`` has a checked array for each leaf, which stays the caller's. Rows are held only
        if the traits say ``can_hold``. A held row that is waiting must be reset instead.
        """
        raise NotImplementedError

    def check_reset(self, request: ResetRequest) -> None:
        """Refuse a reset that cannot be done, before anything has changed."""
        raise NoMethodError("this env cannot be reset: it has no method 'restart'")

    def reset(self, request: ResetRequest) -> None:
        """Start new episodes in the requested rows, and write their first observations."""
        raise NotImplementedError

    def reset_waiting(self, request: ResetRequest) -> None:
        """Do as ``reset`` does, for rows that are waiting for it. No episode is cut short."""
        self.reset(request)

    def cut_short(self, mask: np.ndarray) -> None:
        """Mark the episodes of ``mask`` as truncated, just before they are reset."""
        self.buffers.cut_short(mask)

    def recover(self) -> None:
        """Forget what a failed move has left half done. A reset of every row follows."""

    def wait(self) -> None:
        """Bring the buffers up to date. Most backends have nothing to do."""

    # Reading the results.

    def observations(self, copy: bool) -> Any:
        if copy and self.plain_outputs is not None and not self.is_remote:
            return self.plain_outputs[1].copy()
        self.wait()
        leaves = self.buffers.ob
        return self.build_ob([copy_rows(leaf) for leaf in leaves] if copy else list(leaves))

    def build_ob(self, leaves: list[np.ndarray]) -> Any:
        """Return a batch of observations, from arrays that are like those of the buffers."""
        return self.ob_layout.build(leaves)

    def unknown_rows(self) -> Sequence[int]:
        """Return the rows whose observation is unknown, after their env's own ``set_state``."""
        return ()

    def knows_last_obs(self) -> bool:
        """Bring the buffers' endings up to date, and return whether they have the observations."""
        self.wait()
        return True

    def infos(self) -> list[dict[str, Any]]:
        """Return what ``get_info`` does, without the frames."""
        return [{} for _ in range(self.num)]

    def has_no_infos(self) -> bool:
        return type(self).infos is Backend.infos

    def info_columns(self) -> InfoColumns | None:
        return None

    def info_parts(self) -> InfoParts | None:
        """Return the infos in their cheapest form, or ``None`` if there are none."""
        if self.has_no_infos():
            return None
        columns = self.info_columns()
        return InfoParts.of(self.infos()) if columns is None else InfoParts(columns, {}, {})

    def render(self, row: int) -> Any:
        raise NotImplementedError

    def occupied_rows(self) -> list[bool]:
        """Return which rows have an agent, in a game whose agents come and go."""
        return [True] * self.num

    # Reaching the envs behind the rows.

    def call(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Do what ``callmethod`` asks. Each argument, and the result, has an item for each row."""
        raise NoMethodError(f"this env has no method {method!r}")

    def call_real_envs(self, calls: Sequence[Any]) -> list[Any]:
        """Apply a ``RowCall`` to each row's Gymnasium env. ``None`` leaves a row alone."""
        raise NoMethodError("the rows of this env are not Gymnasium envs")

    # Checkpoints.

    def save(self) -> Columns:
        """Return copies of all that decides what the rows show now and do next."""
        self.wait()
        return {name: copy_rows(array) for name, array in self.state_arrays().items()}

    def plan_load(self, rows: Columns, trusted: bool) -> Restore:
        """Check a result of ``save``, and return a function that puts it back."""
        none_waiting = {"waiting": np.zeros(self.num, bool)}  # in version 1 of the format
        return store(self.state_arrays(), {**none_waiting, **rows})

    def plan_load_of_other_kind(self, layer: Any, trusted: bool) -> Restore | None:
        """Plan to load a saved ``Layer`` of another backend, if its rows are like this one's."""
        return None

    def state_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that hold the rows' state in place, by their names in a checkpoint."""
        buffers, leaves = self.buffers, self.ob_layout.leaves
        return {
            **{name: getattr(buffers, name) for name in SCALARS},
            **{leaf.name: array for leaf, array in zip(leaves, buffers.ob, strict=True)},
            **{f"last {x.name}": array for x, array in zip(leaves, buffers.last_ob, strict=True)},
        }

    def state_kind(self) -> str | None:
        """Return the name that a saved state must have, if it is not that of the env's class."""
        return None

    def state_settings(self) -> dict[str, Any] | None:
        """Return the arguments that must have had the same values when a state was saved."""
        return None

    def close(self) -> None:
        """Free what the rows hold."""

    # Words for `batchenv.explain`.

    def describe(self) -> str:
        """Return what the rows run as, such as ``"the twin of CartPole-v1"``."""
        return "one batch"

    def describe_place(self) -> str:
        return "in this process"

    def notes(self) -> list[str]:
        """Return sentences that say what keeps the rows from being faster."""
        return []

    # The buffers.

    def make_buffers(self) -> Buffers:
        return Buffers.allocate(self.ob_layout, self.num, aligned_zeros)

    def bind(self, buffers: Buffers) -> None:
        """Write to ``buffers`` from now on."""
        self.buffers = buffers
        is_tensor = self.ob_layout.is_leaf and not self.ob_layout.leaves[0].is_object
        # What `observe` returns, if that is no more than three of the buffers' arrays.
        self.plain_outputs = (buffers.rew, buffers.ob[0], buffers.first) if is_tensor else None

    def move_to(self, buffers: Buffers) -> None:
        """Copy the present results into ``buffers``, and go on writing there."""
        self.wait()
        for target, current in zip(buffers.arrays(), self.buffers.arrays(), strict=True):
            target[...] = current
        self.bind(buffers)

    def note_no_row_waits(self) -> None:
        """The batch has reset all the waiting rows."""
        self.has_pending_rows = bool(self.unknown_rows())

    def begin_waiting(self) -> None:
        """Have every row of a new backend wait for its first reset, which an adapter may seed."""
        self.begin_running()
        self.buffers.waiting[:] = self.has_pending_rows = True
        self.never_reset = set(range(self.num))

    def begin_running(self) -> None:
        """Mark the observations that a new backend has just written as the first ones."""
        buffers = self.buffers
        buffers.first[:] = True
        buffers.truncated[:] = buffers.exact_truncated[:] = False
        for last, current in zip(buffers.last_ob, buffers.ob, strict=True):
            last[...] = current
