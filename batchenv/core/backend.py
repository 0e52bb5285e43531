"""The interface between a ``Batch`` and the rows that it steps.

A backend is a set of rows that step and reset only on request. There are backends for Gymnasium
envs, twins, compiled envs, C libraries and a pool of workers. A backend writes the results of
``step`` and ``reset`` into its ``buffers``, and the ``Batch`` above it does everything else::

    backend.reset(request)           # the batch says which rows, with their seeds and options
    backend.step(actions, options)   # "step, and reset what has ended" is one call, for speed
    backend.buffers.rew              # the batch copies the results out

With ``options.autoreset`` false, a row whose episode ends keeps its last state until the batch
resets it. Such a row is said to be *waiting*. This lets an adapter return exactly Gymnasium's
results in every autoreset mode.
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
    """The base class of backends. A subclass must define ``step``; the rest has defaults."""

    traits = Traits(counts_moves=True)
    can_wait = False  # whether `step` follows `options.autoreset` and `options.before_autoreset`
    has_frames = False  # whether each info should include `render(row)` under "rgb"
    may_hang = False  # whether a step can block, so that Ctrl-C must be able to interrupt it
    is_movable = True  # whether it can write its results straight into a pool's shared memory
    # True if the rows are in other processes or on other machines. The backend then updates its
    # `Progress` and marks episode boundaries itself, since only it knows if a call took effect.
    is_remote = False
    uses_threads = False  # whether a step keeps more than one core busy

    # The fast path, if one is available now: a function that checks the actions and takes the whole
    # step. It returns False if it did nothing, and the batch then takes the normal path.
    quick_step: Callable[[Any, StepOptions], bool] | None = None
    # While this is false, no row is waiting for a reset and every observation is known.
    has_pending_rows = False
    # The batch sets this. The backend calls it to have itself replaced by another backend.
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

    # Stepping and resetting.

    def step(self, actions: list[np.ndarray], options: StepOptions) -> None:
        """Step the rows, and fill in the buffers.

        ``actions`` has a validated array for each leaf of the action space. The arrays still belong
        to the caller. ``options.held`` makes rows skip the step, but only if the traits have
        ``can_hold``. A held row that is waiting for a reset must be reset instead.
        """
        raise NotImplementedError

    def check_reset(self, request: ResetRequest) -> None:
        """Raise an error if the reset is not possible. This runs before anything has changed."""
        raise NoMethodError("this env cannot be reset: it has no method 'restart'")

    def reset(self, request: ResetRequest) -> None:
        """Start new episodes in the requested rows, and write their first observations."""
        raise NotImplementedError

    def reset_waiting(self, request: ResetRequest) -> None:
        """Reset rows that are waiting for a reset. Unlike ``reset``, this truncates no episode."""
        self.reset(request)

    def cut_short(self, mask: np.ndarray) -> None:
        """Mark the episodes of ``mask`` as truncated, just before they are reset."""
        self.buffers.cut_short(mask)

    def recover(self) -> None:
        """Discard what a failed step or reset left half done. A reset of every row follows."""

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
        """Return a batch of observations, built from arrays shaped like ``buffers.ob``."""
        return self.ob_layout.build(leaves)

    def unknown_rows(self) -> Sequence[int]:
        """Return the rows whose observation is unknown, after their env's own ``set_state``."""
        return ()

    def knows_last_obs(self) -> bool:
        """Update the endings in the buffers, and return True if final observations are known."""
        self.wait()
        return True

    def infos(self) -> list[dict[str, Any]]:
        """Return the infos as ``get_info`` does, but without the frames."""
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

    # Calls to the underlying envs.

    def call(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Implement ``callmethod``. Each argument, and the result, has an item for each row."""
        raise NoMethodError(f"this env has no method {method!r}")

    def call_real_envs(self, calls: Sequence[Any]) -> list[Any]:
        """Apply a ``RowCall`` to each row's Gymnasium env. ``None`` leaves a row alone."""
        raise NoMethodError("the rows of this env are not Gymnasium envs")

    # Checkpoints.

    def save(self) -> Columns:
        """Return copies of all the state that determines the rows' current and future results."""
        self.wait()
        return {name: copy_rows(array) for name, array in self.state_arrays().items()}

    def plan_load(self, rows: Columns, trusted: bool) -> Restore:
        """Validate a result of ``save``, and return a function that restores it."""
        none_waiting = {"waiting": np.zeros(self.num, bool)}  # version 1 of the format lacks this
        return store(self.state_arrays(), {**none_waiting, **rows})

    def plan_load_of_other_kind(self, layer: Any, trusted: bool) -> Restore | None:
        """Return a function that restores another backend's saved ``Layer``, if compatible."""
        return None

    def state_arrays(self) -> dict[str, np.ndarray]:
        """Return the live arrays that hold the rows' state, by their names in a checkpoint."""
        buffers, leaves = self.buffers, self.ob_layout.leaves
        return {
            **{name: getattr(buffers, name) for name in SCALARS},
            **{leaf.name: array for leaf, array in zip(leaves, buffers.ob, strict=True)},
            **{f"last {x.name}": array for x, array in zip(leaves, buffers.last_ob, strict=True)},
        }

    def state_kind(self) -> str | None:
        """Return the name that a saved state must have, or ``None`` for the env's class name."""
        return None

    def state_settings(self) -> dict[str, Any] | None:
        """Return the arguments whose values must match those of a saved state."""
        return None

    def close(self) -> None:
        """Free the rows' resources."""

    # Descriptions for `batchenv.explain`.

    def describe(self) -> str:
        """Return a description of the implementation, such as ``"the twin of CartPole-v1"``."""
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
        # If the observation is a single numeric array, `observe` needs only these three buffers.
        self.plain_outputs = (buffers.rew, buffers.ob[0], buffers.first) if is_tensor else None

    def move_to(self, buffers: Buffers) -> None:
        """Copy the current results into ``buffers``, and write there from now on."""
        self.wait()
        for target, current in zip(buffers.arrays(), self.buffers.arrays(), strict=True):
            target[...] = current
        self.bind(buffers)

    def note_no_row_waits(self) -> None:
        """Record that the batch has reset all the waiting rows."""
        self.has_pending_rows = bool(self.unknown_rows())

    def begin_waiting(self) -> None:
        """Mark every row of a new backend as waiting, so an adapter can seed its first reset."""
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
