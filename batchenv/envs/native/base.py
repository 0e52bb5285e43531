"""The batch around a compiled env's functions for one row."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from batchenv.core.calls import expect_per_row
from batchenv.core.env import Ending
from batchenv.core.info import with_frames
from batchenv.core.layout import Leaf, Reals
from batchenv.core.progress import Progress
from batchenv.core.reset import ResetRequest
from batchenv.core.seeds import Seed, row_seeds
from batchenv.core.source import Buffers, Source, aligned_zeros
from batchenv.core.traits import Traits
from batchenv.envs.native import blueprint as words
from batchenv.envs.native.blueprint import CHECK, OBSERVE, OUTPUTS, RESET, STATUS, STEP, Blueprint
from batchenv.envs.native.jobs import Job, Team
from batchenv.envs.native.machine_code import get_code
from batchenv.envs.native.maths import scramble
from batchenv.errors import EnvError, SpaceError, UsageError, row_count, whole_number
from batchenv.system.interrupts import Uninterrupted
from batchenv.types import Discrete, Real, TensorType

# From this size, observations are written straight into the array that `observe` returns.
_DIRECT_BYTES = 1 << 17


class _CompiledProgress(Progress):
    """The compiled code counts the steps that take one call, so no Ctrl-C can come between a step
    and its count."""

    def __init__(self) -> None:
        self._words: Any = [0] * words.JOB_WORDS
        super().__init__()

    @property
    def moves(self) -> int:
        return self._counted_here + self._words[words.STEPS_TAKEN]  # type: ignore[no-any-return]

    @moves.setter
    def moves(self, count: int) -> None:
        self._counted_here = count - self._words[words.STEPS_TAKEN]

    def follow(self, job: Job) -> None:
        count, self._words = self.moves, job.words
        self.moves = count


class NativeEnv(Source, changes=()):
    """The base of compiled envs. A subclass describes one row, and this runs a batch of them.

    It declares ``ob_space`` and ``ac_space``, each a ``TensorType``; ``state``, a dict from field
    names to dtypes; and, if it has a time limit, ``max_episode_steps``. It defines functions of one
    row's state ``s``, with no ``self``:

    - ``reset(s)`` starts an episode. Every field is 0 before it.
    - ``step(s, ac)`` returns ``(reward, terminated)``.
    - ``write_ob(s, ob)`` fills in the observation, which starts as zeros. It must not change ``s``.
    - ``write_frame(s, frame)``, with ``frame_shape``, draws the ``"rgb"``. It is optional, and
      not needed where the observation is an image.

    For playing it, it may declare ``keys``, as ``{"LEFT": 0, ("UP", "A"): 1, (): 2}``,
    ``action_meanings``, a name for each action, and ``tps``, its steps a second.

    Args:
        seed: An int gives row ``i`` the seed ``seed + i``; a list gives each row its own.
        max_episode_steps: Replaces the class's time limit.
        threads: The default takes as many as the batch can keep busy.
        copy: ``False`` makes ``observe`` return arrays that the next step overwrites.
    """

    state: ClassVar[dict[str, Any]]
    max_episode_steps: int | None = None
    keys: ClassVar[dict[Any, Any]] = {}
    action_meanings: ClassVar[Sequence[str]] = ()
    tps: ClassVar[float | None] = None
    _stack_traits = Traits(reals=Reals.IN_BOUNDS, counts_moves=True, can_hold=True)
    _stack_progress: _CompiledProgress
    _new_progress = _CompiledProgress

    def __init__(
        self,
        num: int = 1,
        seed: Seed = None,
        render_mode: str | None = None,
        *,
        max_episode_steps: int | None = None,
        threads: int | None = None,
        copy: bool = True,
    ) -> None:
        self._blueprint = blueprint = Blueprint.of(self)
        num = row_count(num)
        seeds = row_seeds(seed, num)
        if render_mode not in (None, "rgb_array"):
            raise UsageError(f"render_mode must be 'rgb_array' or None; got {render_mode!r}")
        if render_mode is not None:
            self._frame_shape()
        if max_episode_steps is not None:
            self.max_episode_steps = max_episode_steps
        if self.max_episode_steps is not None:
            whole_number("max_episode_steps", self.max_episode_steps, 1)
        self.render_mode = render_mode
        self._threads = None if threads is None else whole_number("threads", threads, 1)
        self._code = get_code(blueprint, "step")
        self._blocks = aligned_zeros((-(-num // blueprint.lanes),), blueprint.block)
        self._ac = np.zeros((num, *blueprint.ac_space.shape), blueprint.ac_space.eltype.dtype_name)
        self._ac_dtype, self._ac_shape = self._ac.dtype, self._ac.shape
        self._is_direct = False
        self._teams: list[Team] = []
        super().__init__(blueprint.ob_space, blueprint.ac_space, num, copy)

        entropy = secrets.randbits(64)
        self.restart([entropy + i if s is None else s for i, s in enumerate(seeds)], [True] * num)
        self._open_episodes()
        if copy and self._buffers.ob[0].nbytes >= _DIRECT_BYTES:
            self._bind(self._buffers, direct=True)

    def _bind(self, buffers: Buffers, direct: bool = False) -> None:
        super()._bind(buffers)
        self._is_direct = direct
        self._outputs = buffers.rew, buffers.ob[0], buffers.first
        self._template = job = np.zeros(words.JOB_WORDS, np.int64)
        job[words.MAX_STEPS] = min(self.max_episode_steps or 2**62, 2**62)
        arrays = [self._blocks, self._ac, *buffers.ob, *buffers.last_ob, *buffers.arrays()[:3]]
        job[words.STATE :] = [array.ctypes.data for array in arrays]
        tasks = STEP if direct else STEP | OBSERVE
        lanes = self._blueprint.lanes
        self._checker, self._whole, self._resetter = (
            Job(self._code, these, range(self.num), lanes, job)
            for these in (CHECK, CHECK | tasks, RESET)
        )
        self._stepper, self._observer = self._teams = [
            Team(self._code, these, self.num, lanes, job, self._threads)
            for these in (tasks, OBSERVE)
        ]
        # The one call that does a whole step, once the batch is known to need no threads.
        self._run: Any = None
        self._status = self._whole.words
        self._stack_progress.follow(self._whole)

    def act(self, ac: Any) -> None:
        if (
            type(ac) is not np.ndarray
            or ac.dtype is not self._ac_dtype
            or ac.shape != self._ac_shape
        ):
            (ac,) = self._check(ac)
        self._ac[...] = ac
        run = self._run
        if run is None or self._stack_progress.hold is not None:
            self._step_in_stages()
        elif run():
            self._begin_move()
            raise self._whole.error()
        elif self._status[STATUS]:
            self._check(self._ac)  # which says what is wrong

    def _advance(self, actions: list[np.ndarray]) -> None:
        NativeEnv.act(self, actions[0])

    def _step_in_stages(self) -> None:
        self._stack_progress.expect_whole()
        self._checker.run()
        if self._checker.words[STATUS]:
            self._check(self._ac)  # which says what is wrong
        with Uninterrupted():
            self._run = None  # until the step has succeeded
            super()._advance([self._ac])
        if self._stepper.is_alone:
            self._run = self._whole.run

    def _step(self, actions: list[np.ndarray]) -> None:
        self._stepper.run()

    def _step_holding(self, actions: list[np.ndarray], held: np.ndarray) -> None:
        # The kernel steps whole blocks, so these rows are stepped too, and then put back.
        place = self._place(held.nonzero()[0])
        kept = {key: self._blocks[key][place] for key in self._blueprint.row.names or ()}
        super()._step_holding(actions, held)
        for key, values in kept.items():
            self._blocks[key][place] = values

    def _begin_move(self) -> None:
        self._run = None  # so that the next step looks at whether this move has ended
        self._stack_progress.begin_move()

    def observe(self) -> tuple[np.ndarray, Any, np.ndarray]:
        if self._run is None:  # otherwise the last move was a step that has ended
            self._stack_progress.expect_whole()
        if not self._copy:
            return self._outputs
        rew, ob, first = self._outputs
        if not self._is_direct:
            return rew.copy(), ob.copy(), first.copy()
        self._observer.run(ob := np.empty_like(ob))
        return rew.copy(), ob, first.copy()

    def ending(self) -> Ending:
        if self._is_direct and self._stack_progress.is_whole:
            self._write_obs()
        return super().ending()

    def _write_obs(self) -> None:
        self._observer.run(self._buffers.ob[0])

    def _write_in_place(self, buffers: Buffers) -> None:
        self._write_obs()
        super()._write_in_place(buffers)

    def _has_no_infos(self) -> bool:
        return True

    def get_info(self) -> list[dict[str, Any]]:
        self._stack_progress.expect_whole()
        infos = super().get_info()
        return (
            infos
            if self.render_mode is None
            else with_frames(infos, self._frame, self._stack_progress)
        )

    def get_keys_to_action(self) -> list[dict[Any, Any]]:
        return [self.keys] * self.num

    def get_action_meanings(self) -> list[Sequence[str]]:
        return [self.action_meanings] * self.num

    def get_tps(self) -> list[float | None]:
        return [self.tps] * self.num

    def render(self) -> list[np.ndarray]:
        """Each row's frame."""
        return [self._frame(row) for row in range(self.num)]

    def _frame_shape(self) -> tuple[int, ...]:
        if self._blueprint.frame_shape is None:
            raise UsageError(f"{self._blueprint.name} cannot render; define write_frame(s, frame)")
        return self._blueprint.frame_shape

    @functools.cached_property
    def _painter(self) -> Job:
        return Job(get_code(self._blueprint, "frame"), 0, range(self.num), 1, self._template)

    def _frame(self, row: int) -> np.ndarray:
        frame, job = np.zeros(self._frame_shape(), np.uint8), self._painter
        job.words[words.START], job.words[words.OB] = row, frame.ctypes.data
        if job.run():
            raise job.error()
        return frame

    def restart(
        self, seeds: Sequence[int | None], mask: Sequence[bool], options: Sequence[Any] = ()
    ) -> list[None]:
        """What ``batchenv.reset`` calls."""
        request = ResetRequest.of(self.num, seeds, mask, options)
        if any(request.options):
            raise UsageError("a compiled env's reset takes no options; use set_state")
        if not request.mask.any():
            return [None] * self.num
        seeded = [row for row in request.rows if seeds[row] is not None]
        keys = np.array([(seeds[row] or 0) % 2**64 for row in seeded], np.uint64)
        if self._is_direct and self._stack_progress.is_whole:
            self._write_obs()
        self._run = None
        with Uninterrupted(), self._resetting(request):
            self._blocks["rng"][self._place(seeded)] = scramble(keys)
            buffers = self._buffers
            was_first = buffers.first.copy()
            buffers.first[:] = request.mask  # which is how the compiled code is told of the rows
            if self._resetter.run():
                raise self._resetter.error()
            buffers.first[:] = was_first
            buffers.cut_short(request.mask)
            self._write_obs()
        return [None] * self.num

    def _place(self, rows: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.divmod(np.array(rows, np.intp), self._blueprint.lanes)

    def get_state(self) -> list[dict[str, Any]]:
        """Each row's fields, with its ``steps``, ``rng``, ``rew``, ``first`` and ``truncated``."""
        self._stack_progress.expect_whole()
        place = self._place(range(self.num))
        columns = {key: self._blocks[key][place] for key in self._blueprint.row.names or ()}
        columns |= {key: getattr(self._buffers, key).copy() for key in OUTPUTS}
        rows = zip(*columns.values(), strict=True)
        return [dict(zip(columns, values, strict=True)) for values in rows]

    def set_state(self, states: Sequence[Mapping[str, Any] | None]) -> list[None]:
        """Set any of the fields that ``get_state`` gives. ``None`` leaves a row as it is."""
        expect_per_row([states], {}, self.num)
        self._stack_progress.expect_whole()
        changes = self._check_states(states)
        was_first = self._buffers.first.copy()
        with Uninterrupted():
            self._store_states(changes)
            # A row that was on a boundary keeps its ending. One that is put on a boundary has none.
            rows = [row for row, state in enumerate(states) if state and not was_first[row]]
            self._buffers.last_ob[0][rows] = self._buffers.ob[0][rows]
        return [None] * self.num

    def _store_states(self, changes: dict[str, tuple[list[int], list[np.ndarray]]]) -> None:
        saved = [(array, array.copy()) for array in (self._blocks, *self._buffers.arrays()[:3])]
        self._begin_move()
        for key, (rows, values) in changes.items():
            if key in OUTPUTS:
                getattr(self._buffers, key)[rows] = values
            else:
                self._blocks[key][self._place(rows)] = values
        try:
            self._write_obs()
        except EnvError:  # no such state can be
            for array, before in saved:
                array[...] = before
            self._write_obs()
            self._stack_progress.is_whole = True
            raise
        self._stack_progress.is_whole = True

    def _check_states(self, states: Sequence[Any]) -> dict[str, tuple[list[int], list[np.ndarray]]]:
        row_dtype = self._blueprint.row
        dtypes = {key: row_dtype[key] for key in row_dtype.names or ()}
        dtypes |= {key: getattr(self._buffers, key).dtype for key in OUTPUTS}
        leaves = {key: _leaf(key, dtype) for key, dtype in dtypes.items()}
        changes: dict[str, tuple[list[int], list[np.ndarray]]] = {}
        for row, state in enumerate(states):
            if state is not None and not isinstance(state, Mapping):
                raise UsageError(
                    f"a state must be a dict of fields; got {type(state).__name__}", [row]
                )
            for key, value in (state or {}).items():
                if key not in leaves:
                    raise UsageError(
                        f"the state has no field {key!r}; it has {list(leaves)}", [row]
                    )
                rows, values = changes.setdefault(key, ([], []))
                try:
                    values.append(leaves[key].fit(value, None).astype(leaves[key].dtype))
                except SpaceError as error:
                    raise SpaceError(error.message, [row]) from None
                rows.append(row)
        return changes

    def _release(self) -> None:
        self._begin_move()
        for team in self._teams:
            team.close()


def _leaf(key: str, dtype: np.dtype) -> Leaf:
    eltype = Real(dtype.base.name) if dtype.base.kind == "f" else Discrete(1, dtype.base.name)
    return Leaf(TensorType(eltype, dtype.shape), f"state[{key!r}]")
