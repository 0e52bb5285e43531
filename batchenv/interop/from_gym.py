"""Steps Gymnasium and gym envs in one loop, into preallocated arrays."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Container, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from batchenv.core.calls import (
    AGENT_MASK,
    GAME_OVER,
    KEEP_LAST_FRAMES,
    LAST_FRAMES,
    SET_STATE,
    VISIT,
    slice_arguments,
)
from batchenv.core.env import Ending, Observed
from batchenv.core.gym_spaces import from_gym_space
from batchenv.core.joined_spaces import join_spaces
from batchenv.core.reset import OPEN, ResetRequest
from batchenv.core.saved import Columns, Restore, in_turn
from batchenv.core.seeds import Seed, row_seeds
from batchenv.core.snapshot import same, snapshot
from batchenv.core.source import BufferedEnv, Buffers, allocate_leaves
from batchenv.core.traits import Traits
from batchenv.errors import BatchEnvError, NoMethodError, SpaceError, UsageError, blame
from batchenv.interop.foreign import ForeignBatch
from batchenv.interop.gym_api import GymRow, from_four_values
from batchenv.interop.gym_checkpoints import GymCheckpoints
from batchenv.interop.lookout import Lookout, find_look

# A callmethod that starts timing the envs' own `step`, and gives each row's seconds so far.
TIME_STEPS = "batchenv: time steps"


class GymBatch(ForeignBatch, changes=()):
    """A row for each of ``gym_envs``, which it closes with itself.

    A row gets its first reset when it is first needed, so that an adapter's can be that one.
    ``make_again(row)`` builds another env like a row's, with which a checkpoint is proved.
    """

    _stack_traits = Traits(counts_moves=True, can_hold=True, is_exact=True)
    _is_opaque = False
    _can_be_copied = False

    def __init__(
        self,
        gym_envs: Sequence[Any],
        render_mode: str | None,
        seed: Seed,
        copy: bool,
        make_again: Callable[[int], Any] | None = None,
    ) -> None:
        self._rows = [GymRow(env, render_mode) for env in gym_envs]
        head = gym_envs[0]
        spaces = _spaces_of(head)
        ob_space = spaces.ob_space
        for row, env in enumerate(gym_envs):
            is_same = env.observation_space == head.observation_space
            if not (is_same and env.action_space == head.action_space):
                ob_space = join_spaces(ob_space, spaces.ac_space, _spaces_of(env), [row])
        super().__init__(ob_space, spaces.ac_space, len(gym_envs), copy)
        self._windows = [row for row in self._rows if row.draws_on_request]
        self._has_frames = self._rows[0].render_mode == "rgb_array"
        self._steps: list[Any] = [None] * self.num  # each is found at its row's first reset
        self._step_seconds: list[float] = []
        self._lookout = Lookout()
        self._checkpoints = GymCheckpoints(self._rows, make_again)
        # The rows that are owed a reset, each with the seed to use if no other is given.
        self._owed = dict(enumerate(row_seeds(seed, self.num)))
        self._stack_progress.owes_resets = True
        self._open_episodes()

    def _open_owed_rows(self) -> None:
        if self._owed and not self._stack_progress.is_patient():
            self._stack_progress.expect_whole()
            self._open_rows(ResetRequest.unseeded(np.ones(self.num, bool)))

    def _open_rows(self, request: ResetRequest) -> list[bool]:
        progress = self._stack_progress
        mask = request.mask.copy()
        if progress.is_whole or not request.is_of_every_row:  # or else it mends every row
            progress.expect_whole()
            mask &= [row in self._owed for row in range(self.num)]
        if not request.is_plain:  # the rows are no longer as `make` would build them
            progress.moves += 1
        progress.is_whole = False
        self._reset_rows(request.seeds, mask, request.options)
        progress.is_whole = True
        return mask.tolist()  # type: ignore[no-any-return]

    def observe(self) -> Observed:
        if self._owed:
            self._open_owed_rows()
        if self._stack_progress.unseen_rows:
            return super().observe()
        return BufferedEnv.observe(self)

    def ending(self) -> Ending:
        self._open_owed_rows()
        return super().ending()

    def get_info(self) -> list[dict[str, Any]]:
        self._open_owed_rows()
        return super().get_info()

    def _bind(self, buffers: Buffers) -> None:
        super()._bind(buffers)
        # Memoryviews store in half of NumPy's time, and check as they do: they refuse a reward of
        # None, which NumPy takes for NaN, and a vector of another length or dtype.
        self._rews: Any = buffers.rew.data
        self._exact_rews: Any = buffers.exact_rew.data
        self._firsts = buffers.first.data
        self._truncateds = buffers.truncated.data
        self._exact_truncateds = buffers.exact_truncated.data
        is_vector = self._is_tensor and buffers.ob[0].ndim == 2
        self._vectors = [buffers.ob[0][row].data if is_vector else None for row in range(self.num)]

    def _step(self, actions: list[np.ndarray]) -> None:
        if self._owed:
            self._reset_owed_rows(but=())
        self._step_every_row(actions, self._steps)

    def _reset_owed_rows(self, but: Container[int]) -> None:
        for row in [row for row in self._owed if row not in but]:
            self._reset_row(row, None, None)

    def _step_every_row(self, actions: list[np.ndarray], steps: list[Any]) -> None:
        # Copies, since an env may keep its action. Each env gets the NumPy scalar or array that
        # Gymnasium's vector envs would give it: a Python number can round differently.
        layout = self._check.layout
        dtypes = self._ac_dtypes
        if self._stack_progress.unseen_rows:
            self._stack_progress.unseen_rows.clear()
        if (real := self._stack_progress.real_dtype) is not None:
            dtypes = [real if dtype.kind == "f" else dtype for dtype in dtypes]
        acs: Any
        if layout.is_leaf:
            acs = actions[0].astype(dtypes[0])
        else:
            acs = layout.rows(list(map(np.ndarray.astype, actions, dtypes)), self.num)
        if self._reset_infos:
            self._reset_infos = {}
            self._buffers.first.fill(False)
        rews, exact_rews, infos = self._rews, self._exact_rews, self._infos
        row, call = 0, "step"
        try:
            # Not strict: an array signals its end by raising, which is slow.
            for step, ac, vector in zip(steps, acs, self._vectors):  # noqa: B905
                result = step(ac)
                try:
                    ob, rew, terminated, truncated, infos[row] = result
                    rews[row] = exact_rews[row] = rew
                except (TypeError, ValueError):
                    ob, rew, terminated, truncated, infos[row] = _mend(result)
                    rews[row] = exact_rews[row] = rew
                if terminated or truncated:
                    self._end_episode(row, ob, terminated, truncated)
                    call = "reset"
                    ob = self._next_episode(row, ob)
                    call = "step"
                if vector is None:
                    self._write_row(row, ob)
                else:
                    try:
                        vector[:] = ob
                    except (TypeError, ValueError, NotImplementedError):
                        self._write_row(row, ob)
                row += 1
        except Exception as error:
            raise blame(error, row, call) from error
        for window in self._windows:
            window.render()

    def _step_holding(self, actions: list[np.ndarray], held: np.ndarray) -> None:
        rows = held.nonzero()[0].tolist()
        self._reset_owed_rows(but=rows)
        reset_infos = self._reset_infos

        # A held row gets a step that gives again what it has, which keeps a test out of the loop.
        def stay(row: int, ac: Any) -> tuple[Any, float, bool, bool, Any]:
            if row in self._owed:  # in its turn, as it would be in a `SyncVectorEnv`
                self._reset_row(row, None, None)
                reset_infos[row] = self._reset_infos[row]
            ob = self._ob_layout.build([array[row] for array in self._buffers.ob])
            return ob, self._exact_rews[row], False, False, self._infos[row]

        steps = list(self._steps)
        for row in rows:
            steps[row] = functools.partial(stay, row)
        self._step_every_row(actions, steps)
        for row in reset_infos.keys() & rows:
            self._firsts[row] = True
            self._reset_infos[row] = reset_infos[row]

    def _end_episode(self, row: int, ob: Any, terminated: Any, truncated: Any) -> None:
        # Before the reset, which may overwrite both in place.
        self._write_last_row(row, ob)
        if self._watchers:
            self._render_last_frames([row], self._frame)
        info = self._infos[row]
        self._infos[row] = snapshot(info) if info else None
        self._firsts[row] = True
        self._truncateds[row] = not terminated
        self._exact_truncateds[row] = bool(truncated)

    def _next_episode(self, row: int, last_ob: Any) -> Any:
        """The observation to show, in a row whose episode has just ended."""
        if self._stack_progress.is_patient():
            self._owed[row] = None
            self._stack_progress.owes_resets = True
            self._reset_infos[row] = {}
            return last_ob
        ob, self._reset_infos[row] = self._rows[row].reset(None, None)
        return ob

    def _options_of(self, request: ResetRequest) -> Any:
        return request.options

    def _reset_rows(self, seeds: Sequence[int | None], mask: np.ndarray, options: Any) -> None:
        for row in mask.nonzero()[0].tolist():
            self._reset_row(row, seeds[row], options and options[row])

    def _reset_row(self, row: int, seed: int | None, options: dict[str, Any] | None) -> None:
        gym_row = self._rows[row]
        try:
            ob, self._reset_infos[row] = gym_row.reset(
                self._owed.get(row) if seed is None else seed, options
            )
            self._write_row(row, ob)
        except Exception as error:
            raise blame(error, row, "reset") from error
        if self._steps[row] is None:
            self._write_last_row(row, ob)
            self._steps[row] = gym_row.direct_step()
            self._checkpoints.states[row].note_first_reset()
        if isinstance(options, dict):
            self._checkpoints.states[row].note_arguments(list(options.values()))
        self._owed.pop(row, None)
        self._stack_progress.owes_resets = bool(self._owed)

    def _has_no_infos(self) -> bool:
        if self._owed:
            self._open_owed_rows()
        return not (any(self._infos) or any(self._reset_infos.values()))

    def _frame(self, row: int) -> Any:
        try:
            return snapshot(self._rows[row].render())
        except Exception as error:
            raise blame(error, row, "render") from error

    def _call(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        """Call each env's method, looking through its wrappers. With no arguments, the name of a
        plain attribute gives its value; ``"set_attr"`` takes names and values."""
        shares = slice_arguments(args, kwargs, self.num, range(self.num))
        if method == VISIT:
            return [self._visit(row, function) for row, function in enumerate(args[0])]
        if method == OPEN:
            return self._open_rows(ResetRequest.of(self.num, *args))
        if method in (KEEP_LAST_FRAMES, LAST_FRAMES):
            return getattr(self, method)(*args)  # type: ignore[no-any-return]
        refuse_stepping(method)
        if method not in (
            AGENT_MASK,
            GAME_OVER,
        ):  # which wrappers ask every env for, as they are made
            self._open_owed_rows()
        if method == TIME_STEPS:
            return self._time_steps()
        targets: list[Any] = []
        for row, gym_row in enumerate(self._rows):
            try:
                own = {"set_attr": gym_row.set_attribute, "render": gym_row.render}
                is_own = method == "set_attr" or (method == "render" and not (args or kwargs))
                targets.append(own[method] if is_own else gym_row.attribute(method))
            except BatchEnvError as error:
                error.rows = (row,)
                raise
        results = []
        for row, (target, (row_args, row_kwargs)) in enumerate(zip(targets, shares, strict=True)):
            try:
                is_call = callable(target) or args or kwargs
                results.append(target(*row_args, **row_kwargs) if is_call else target)
            except Exception as error:
                raise blame(error, row, method) from error
            if (args or kwargs) and method != SET_STATE:
                self._checkpoints.states[row].note_arguments([*row_args, *row_kwargs.values()])
        if method == "get_state":
            for row, state in enumerate(results):
                self._lookout.remember(state, self._shown_by(row))
        return results

    def _shown_by(self, row: int) -> list[Any]:
        return [snapshot(array[row]) for array in self._buffers.arrays()]

    def _set_states(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        shares = slice_arguments(args, kwargs, self.num, range(self.num))
        self._open_owed_rows()
        unseen = self._stack_progress.unseen_rows
        given = [[*row_args, *row_kwargs.values()] for row_args, row_kwargs in shares]
        recalled = [self._lookout.recall(values) for values in given]
        looks = [
            None if shown or row in unseen else find_look(self._rows[row], self._is_shown_in(row))
            for row, shown in enumerate(recalled)
        ]
        unseen.update(range(self.num))  # which stays, if some row's call fails
        try:
            results = self._call(SET_STATE, *args, **kwargs)
        except NoMethodError:
            unseen.clear()
            raise
        for row, (shown, look) in enumerate(zip(recalled, looks, strict=True)):
            if shown is not None:
                for array, value in zip(self._buffers.arrays(), shown, strict=True):
                    array[row] = snapshot(value)
                self._infos[row] = None
                self._reset_infos.pop(row, None)
                self._reset_infos.update({row: {}} if self._firsts[row] else {})
            elif look is not None:
                self._write_row(row, look())
            if shown is not None or look is not None:
                unseen.discard(row)
        return results

    def _is_shown_in(self, row: int) -> Callable[[Any], bool]:
        def is_shown(ob: Any) -> bool:
            spare = allocate_leaves(self._ob_layout, 1, np.zeros)
            self._ob_layout.row_writer(spare)(0, ob)
            return same(spare, [leaf[row : row + 1] for leaf in self._buffers.ob])

        return is_shown

    def _state_kind(self) -> str:
        return "Gymnasium envs"  # each row's state says which

    def _own_state(self) -> Columns:
        self.observe()
        return {
            **super()._own_state(),
            "env": self._checkpoints.save(),
            "info": snapshot(list(self._infos)),
            "reset info": [snapshot(self._reset_infos.get(row)) for row in range(self.num)],
        }

    def _plan_own_state(self, rows: Columns, trusted: bool) -> Restore:
        self._open_owed_rows()  # since a reset may be what makes an env's attributes
        restore_envs = self._checkpoints.plan_restore(rows["env"], trusted)
        infos, reset_infos = snapshot(rows["info"]), snapshot(rows["reset info"])

        def restore_infos() -> None:
            self._infos = infos
            self._reset_infos = {row: x for row, x in enumerate(reset_infos) if x is not None}
            self._stack_progress.unseen_rows.clear()

        return in_turn([restore_envs, restore_infos, super()._plan_own_state(rows, trusted)])

    def _time_steps(self) -> list[float]:
        def timed(row: int, step: Callable[[Any], Any], ac: Any) -> Any:
            start = time.perf_counter()
            result = step(ac)
            self._step_seconds[row] += time.perf_counter() - start
            return result

        if not self._step_seconds:
            self._step_seconds = [0.0] * self.num
            self._steps = [functools.partial(timed, *pair) for pair in enumerate(self._steps)]
        return list(self._step_seconds)

    def _visit(self, row: int, function: Callable[[GymRow], Any] | None) -> Any:
        try:
            return None if function is None else function(self._rows[row])
        except BatchEnvError as error:
            error.rows = (row,)
            raise
        except Exception as error:
            raise blame(error, row, "a method") from error

    def restart(
        self,
        seeds: Sequence[int | None],
        mask: Sequence[bool],
        options: Sequence[dict[str, Any] | None] | None = None,
    ) -> list[None]:
        if any(mask) and self._stack_progress.is_whole:
            self._open_owed_rows()
            self._render_last_frames(np.flatnonzero(mask).tolist(), self._frame)
        return super().restart(seeds, mask, () if options is None else options)

    def _release(self) -> None:
        super()._release()
        close_all([row.env for row in self._rows])


class FromGymEnv(GymBatch):
    """One Gymnasium or gym env as a batch of one row.

    It is reset now. With ``render_mode="rgb_array"``, each info has its frame under ``"rgb"``.

    >>> import gymnasium
    >>> FromGymEnv(gymnasium.make("FrozenLake-v1"), seed=0).observe()
    (array([0.], dtype=float32), array([0]), array([ True]))
    """

    def __init__(
        self, gym_env: Any, render_mode: str | None = None, seed: Seed = None, *, copy: bool = True
    ) -> None:
        super().__init__([gym_env], render_mode, seed, copy)
        self.gym_env = gym_env
        self._open_owed_rows()  # the caller has the env, and may look into it at once


def refuse_stepping(method: str) -> None:
    if method in ("step", "reset", "restart", "close"):
        raise UsageError(
            f"calling {method!r} behind the batch's back would corrupt its transitions; "
            "use env.act(ac), batchenv.reset(env) or env.close()"
        )


def _spaces_of(env: Any) -> SimpleNamespace:
    return SimpleNamespace(
        ob_space=from_gym_space(env.observation_space), ac_space=from_gym_space(env.action_space)
    )


def _mend(result: Any) -> tuple[Any, float, Any, Any, Any]:
    """The result of a step that did not unpack into five values with a plain reward."""
    ob, rew, terminated, truncated, info = result if len(result) == 5 else from_four_values(result)
    number = np.asarray(rew)
    if number.size != 1 or number.dtype.kind not in "biuf":
        raise SpaceError(f"the reward must be one number; got {rew!r}")
    return ob, float(number.item()), terminated, truncated, info


def close_all(gym_envs: Sequence[Any]) -> None:
    """Close every env, even if some raise."""

    def close(row: int) -> None:
        try:
            getattr(gym_envs[row], "close", lambda: None)()
        except Exception as error:
            raise blame(error, row, "close") from error

    with contextlib.ExitStack() as stack:
        for row in reversed(range(len(gym_envs))):
            stack.callback(close, row)
