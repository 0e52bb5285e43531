"""``Batch``, the ``Env`` class that is used with every backend.

A ``Batch`` validates actions, counts steps and resets, copies results out, attaches frames to
infos, and resets the rows that are waiting for a reset. Public classes such as ``FromGymEnv`` and
``PoolEnv`` only choose its backend.

To a caller of the public methods, every row is always in the middle of an episode, so each of these
methods first resets any row that is waiting. An adapter needs a row to stay in its final state
after its episode ends. It uses a ``ManualReset``, which is a view of the same batch without those
automatic resets.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.core.backend import Backend
from batchenv.core.buffers import any_of
from batchenv.core.calls import AGENT_MASK, GAME_OVER, SET_STATE, in_passing
from batchenv.core.declaration import is_ours
from batchenv.core.env import Ending, Env, Observed, SourceCall
from batchenv.core.info import InfoColumns, with_frames, without_unread_frame
from batchenv.core.layout import ActionCheck
from batchenv.core.progress import out_of_step, unknown_observation
from batchenv.core.reset import ResetRequest
from batchenv.core.saved import Columns, Restore, Saveable
from batchenv.core.snapshot import copy_rows
from batchenv.core.step_options import USUAL_STEP, StepOptions, plain_options
from batchenv.core.traits import Change
from batchenv.errors import BatchEnvError
from batchenv.system.interrupts import Uninterrupted

# Wrappers query these names in their constructors. That must not trigger the env's first reset.
_ASKED_OF_EVERY_ENV = (AGENT_MASK, GAME_OVER)


class Batch(Saveable, Env, changes=()):
    """An ``Env`` over ``backend``. With ``copy=False``, ``observe`` returns the live buffers."""

    _may_have_state_methods = False
    _can_be_copied = False
    # True if `callmethod` calls this object's own methods, and not those of the envs in its rows.
    _has_own_methods = False

    def __init__(self, backend: Backend, copy: bool) -> None:
        self._stack_traits = backend.traits
        self._stack_progress = backend.progress
        super().__init__(backend.ob_space, backend.ac_space, backend.num)
        self._copy = copy
        self._check = ActionCheck(self.ac_space, self.num, self._stack_traits.reals)
        # The rows whose final frames are kept, by the name of each requester.
        self._watchers: dict[str, list[int]] = {}
        self._last_frames: dict[int, Any] = {}
        self._use_backend(backend)

    def _use_backend(self, backend: Backend) -> None:
        backend.progress = self._stack_progress
        backend.replace_with = _Replacer(self)
        self._backend = backend

    def _summary(self) -> str:
        rows = "1 row runs" if self.num == 1 else f"{self.num:,} rows run"
        return f"{rows} as {self._backend.describe()}, {self._backend.describe_place()}"

    def __repr__(self) -> str:
        is_made = "_backend" in vars(self)
        return f"<{type(self).__name__}: {self._summary()}>" if is_made else super().__repr__()

    # The public interface.

    def act(self, ac: Any) -> None:
        options = self._stack_progress.options
        quick_step = self._backend.quick_step
        if quick_step is None or not quick_step(ac, options):
            self._check_and_step(ac, options)

    def observe(self) -> Observed:
        backend = self._backend
        if backend.has_pending_rows:
            self._reset_every_waiting_row()
        elif self._copy and backend.plain_outputs is not None and self._stack_progress.is_whole:
            # The common case of `_observe` is inlined, which saves a third of a compiled step.
            rew, ob, first = backend.plain_outputs
            return rew.copy(), ob.copy(), first.copy()
        return self._observe()

    def ending(self) -> Ending:
        self._reset_every_waiting_row()
        return self._ending()

    def get_info(self) -> list[dict[str, Any]]:
        self._reset_every_waiting_row()
        return self._get_info()

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        is_reset = ResetRequest.parse(self.num, method, args, kwargs) is not None
        if not is_reset and method not in _ASKED_OF_EVERY_ENV:
            self._reset_every_waiting_row()
        return self._callmethod(method, args, kwargs)

    def restart(
        self, seeds: Sequence[int | None], mask: Sequence[bool], options: Sequence[Any] = ()
    ) -> list[None]:
        """Start new episodes in the rows of ``mask``. This is what ``batchenv.reset`` calls."""
        request = ResetRequest.of(self.num, seeds, mask, options)
        self._backend.check_reset(request)
        if self._backend.is_remote:
            self._backend.reset(request)
        elif request.mask.any():
            self._cut_short(request)
        return [None] * self.num

    def _truncated(self) -> np.ndarray:
        self._reset_every_waiting_row()
        self._stack_progress.expect_whole()
        if self._backend.is_remote:
            self._backend.knows_last_obs()  # this also fetches the endings
        buffers = self._backend.buffers
        return buffers.truncated & buffers.first  # type: ignore[no-any-return]

    def _has_no_infos(self) -> bool:
        self._reset_every_waiting_row()
        return self._backend.has_no_infos()

    def _info_columns(self) -> InfoColumns | None:
        self._reset_every_waiting_row()
        self._stack_progress.expect_whole()
        return self._backend.info_columns()

    def _call_source(self, call: SourceCall) -> list[Any]:
        return call.function(self, call.items)

    def _release(self) -> None:
        self._backend.quick_step = None
        self._stack_progress.begin_move()  # this makes every unread frame stale
        self._backend.close()

    # These methods read the rows without resetting those that are waiting.

    def _observe(self) -> Observed:
        backend = self._backend
        if not self._stack_progress.is_whole:
            raise out_of_step()
        if backend.has_pending_rows and (rows := backend.unknown_rows()):
            raise unknown_observation(rows)
        if backend.plain_outputs is not None:
            rew, ob, first = backend.plain_outputs
            return (rew.copy(), ob.copy(), first.copy()) if self._copy else (rew, ob, first)
        ob = backend.observations(self._copy)
        rew, first = backend.buffers.rew, backend.buffers.first
        return (rew.copy(), ob, first.copy()) if self._copy else (rew, ob, first)

    def _ending(self) -> Ending:
        self._stack_progress.expect_whole()
        knows_last_obs = self._backend.knows_last_obs()
        buffers = self._backend.buffers
        truncated = buffers.truncated & buffers.first
        if not knows_last_obs:
            return Ending(truncated, None)
        rows = buffers.first.nonzero()[0]
        leaves = [copy_rows(array) for array in buffers.ob]
        # A few rows go quicker one by one than through NumPy's indexing by an array.
        for index in rows.tolist() if len(rows) <= 8 else [rows]:
            for leaf, last in zip(leaves, buffers.last_ob, strict=True):
                leaf[index] = last[index]
        return Ending(truncated, self._backend.build_ob(leaves))

    def _get_info(self) -> list[dict[str, Any]]:
        self._stack_progress.expect_whole()
        infos = self._backend.infos()
        if self._backend.has_frames:
            return with_frames(infos, self._render, self._stack_progress)
        return infos

    def _render(self, row: int) -> Any:
        return self._backend.render(row)

    def _callmethod(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        if self._has_own_methods or ResetRequest.parse(self.num, method, args, kwargs) is not None:
            return Env.callmethod(self, method, *args, **kwargs)
        if method == SET_STATE and not self._backend.is_remote:
            self._stack_progress.moves += 1
        return self._backend.call(method, args, kwargs)

    # Steps.

    def _act(self, ac: Any, options: StepOptions) -> None:
        """Take a step with ``options``. ``act`` repeats this code to save a function call."""
        if self.closed:
            self.observe()  # this raises the ClosedError
        quick_step = self._backend.quick_step
        if quick_step is None or not quick_step(ac, options):
            self._check_and_step(ac, options)

    def _check_and_step(self, ac: Any, options: StepOptions) -> None:
        actions = self._check(ac)
        if options.on_repeated is not None:
            self._step_repeatedly(actions, options)
        elif self._backend.may_hang:
            self._step(actions, options)
        else:
            with Uninterrupted():
                self._step(actions, options)

    def _step_repeatedly(self, actions: list[np.ndarray], options: StepOptions) -> None:
        assert options.on_repeated is not None
        once = plain_options(options.autoreset, options.casts_actions)
        count, total = 0, np.zeros(self.num)
        while count < options.repeat and not (count and any_of(self._backend.buffers.first)):
            self._step(actions, once)
            buffers = self._backend.buffers
            total += buffers.exact_rew if self._stack_traits.is_exact else buffers.rew
            count += 1
        options.on_repeated(count, total)

    def _step(self, actions: list[np.ndarray], options: StepOptions) -> None:
        """Take a step with validated actions. After a failure, every row must be reset."""
        if self._backend.is_remote:
            self._backend.step(actions, options)
            return
        if options.is_dummy:  # only the layers above need to know that it is a dummy step
            options = plain_options(options.autoreset, options.casts_actions)
        if self._backend.has_pending_rows:
            self._reset_every_waiting_row(but=options.held)
        progress = self._stack_progress
        if not progress.is_whole:
            raise out_of_step()
        if self._watchers and options.autoreset:
            options = options._replace(before_autoreset=self._keep_last_frame)
        # `begin_move` is inlined here to save a function call.
        progress.is_whole = False
        progress.moves += 1
        self._backend.step(actions, options)
        if options is not USUAL_STEP:
            self._note_waiting_rows(options)
        progress.is_whole = True

    def _note_waiting_rows(self, options: StepOptions) -> None:
        backend = self._backend
        waiting, first = backend.buffers.waiting, backend.buffers.first
        if options.autoreset:
            waiting.fill(False)
        elif options.held is None:
            waiting[:] = first
        else:
            np.greater(first, options.held, out=waiting)
        if any_of(waiting):
            backend.has_pending_rows = True
            backend.quick_step = None
        else:
            backend.note_no_row_waits()

    # Resets.

    def _reset_every_waiting_row(self, but: np.ndarray | None = None) -> None:
        if not self._backend.has_pending_rows:
            return
        self._backend.wait()
        waiting = self._backend.buffers.waiting
        mask = waiting.copy() if but is None or self._backend.never_reset else waiting > but
        if any_of(mask):
            self._stack_progress.expect_whole()
            self._reset_waiting(ResetRequest.unseeded(mask))
        if but is None:
            self._backend.note_no_row_waits()

    def _reset_waiting(self, request: ResetRequest) -> np.ndarray:
        """Reset those of the requested rows that are waiting, and return their mask.

        Without seeds or options this does not count in ``Progress.moves``, since nobody has seen
        the episodes that these rows would have had.
        """
        progress = self._stack_progress
        if not (self._backend.has_pending_rows and progress.is_whole):
            return np.zeros(self.num, bool)
        try:
            self._backend.wait()
        except BatchEnvError as error:
            if not request.recovers_from(error):
                raise
            return np.zeros(self.num, bool)  # the caller then does a forced reset
        request = request.only(request.mask & self._backend.buffers.waiting)
        if not request.mask.any():
            return request.mask
        self._backend.check_reset(request)
        if self._backend.is_remote:
            self._backend.reset_waiting(request)
            return request.mask
        if not request.is_plain:  # seeds or options make the rows differ from what `make` builds
            progress.moves += 1
        for row in request.rows if self._watchers else ():
            self._keep_last_frame(row)
        self._reset(request, cuts_short=False)
        return request.mask

    def _cut_short(self, request: ResetRequest) -> None:
        progress = self._stack_progress
        if progress.is_whole:
            self._reset_every_waiting_row(but=~request.mask)
            self._backend.wait()
            for row in request.rows if self._watchers else ():
                self._keep_last_frame(row)
        elif not request.is_of_every_row:
            raise out_of_step()
        self._reset(request, cuts_short=True)

    def _reset(self, request: ResetRequest, cuts_short: bool) -> None:
        if self._backend.may_hang:
            self._reset_now(request, cuts_short)
        else:
            with Uninterrupted():
                self._reset_now(request, cuts_short)

    def _reset_now(self, request: ResetRequest, cuts_short: bool) -> None:
        backend, progress = self._backend, self._stack_progress
        buffers = backend.buffers
        backend.quick_step = None
        if not progress.is_whole:
            backend.recover()
        progress.is_whole = False
        if cuts_short:
            progress.moves += 1
            backend.cut_short(request.mask)
            backend.reset(request)
        else:
            backend.reset_waiting(request)
        buffers.waiting[request.mask] = False
        if backend.never_reset:
            new_rows = list(backend.never_reset.intersection(request.rows))
            for last, current in zip(buffers.last_ob, buffers.ob, strict=True):
                last[new_rows] = current[new_rows]
            backend.never_reset.difference_update(new_rows)
        progress.is_whole = True

    def _keep_last_frame(self, row: int) -> None:
        is_watched = any(row in rows for rows in self._watchers.values())
        if is_watched and row not in self._backend.never_reset:
            self._last_frames[row] = self._backend.render(row)

    # Checkpoints.

    def _finish_calls(self) -> None:
        if self._backend.never_reset:  # an env may create some attributes in its first reset
            self._reset_every_waiting_row()
        if self._backend.has_pending_rows:
            self._backend.wait()

    def _own_state(self) -> Columns:
        self._stack_progress.expect_whole()
        if rows := self._backend.unknown_rows():
            raise unknown_observation(rows)
        return self._backend.save()

    def _plan_own_state(self, rows: Columns, trusted: bool) -> Restore:
        return self._counted(self._backend.plan_load(rows, trusted))

    def _counted(self, load: Restore) -> Restore:
        """Return a function that calls ``load``, and counts the restore in ``Progress.moves``."""

        def restore() -> None:
            progress = self._stack_progress
            self._backend.quick_step = None
            progress.begin_move()
            progress.param_changes += 1
            load()
            self._backend.never_reset.clear()
            self._backend.has_pending_rows = True  # the state may have waiting rows
            progress.is_whole = True

        return restore

    def _state_kind(self) -> str:
        return self._backend.state_kind() or super()._state_kind()

    def _state_settings(self) -> dict[str, Any] | None:
        return self._backend.state_settings()


class _Replacer:
    """A callable that replaces the backend of a batch.

    It refers to the batch weakly, so that a pool stops its workers as soon as it is dropped.
    """

    def __init__(self, batch: Batch) -> None:
        self._batch: Any = weakref.ref(batch)

    def __call__(self, backend: Backend) -> None:
        self._batch()._use_backend(backend)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Replacer, (self._batch(),)


class ManualReset(Env, changes=()):
    """A view of ``batch`` whose methods do not reset waiting rows, except for ``act``."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch.ob_space, batch.ac_space, batch.num)
        self._stack_traits = batch._stack_traits
        self._stack_progress = batch._stack_progress
        self._batch = batch

    def act(self, ac: Any) -> None:
        self._batch.act(ac)

    def observe(self) -> Observed:
        return self._open_batch()._observe()

    def ending(self) -> Ending:
        return self._open_batch()._ending()

    def get_info(self) -> list[dict[str, Any]]:
        return self._open_batch()._get_info()

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        return self._open_batch()._callmethod(method, args, kwargs)

    def _truncated(self) -> np.ndarray:
        backend = self._batch._backend
        backend.knows_last_obs()  # this also updates the endings
        return backend.buffers.truncated & backend.buffers.first  # type: ignore[no-any-return]

    def infos_without_frames(self) -> list[dict[str, Any]]:
        """Return the infos without frames, as new dicts that the caller may change."""
        backend = self._batch._backend
        infos = backend.infos()
        if backend.is_remote:
            return [info if type(info) is dict else without_unread_frame(info) for info in infos]
        return infos

    def _has_no_infos(self) -> bool:
        return self._batch._backend.has_no_infos()

    def _info_columns(self) -> InfoColumns | None:
        return self._batch._backend.info_columns()

    def _call_source(self, call: SourceCall) -> list[Any]:
        return self._open_batch()._call_source(call)

    def _open_batch(self) -> Batch:
        if self._batch.closed:
            self._batch.observe()  # this raises the ClosedError
        return self._batch


def direct_batch(env: Env, ignored: Change = Change.NOTHING) -> Batch | None:
    """Return ``env`` if it is a ``Batch`` with no methods overridden by user code, or ``None``.

    Only then is it safe to call its private methods instead of its public ones. A subclass that
    makes only the ``ignored`` changes is still accepted.
    """
    if not isinstance(env, Batch) or env._declared.changes & ~ignored:
        return None
    if vars(env).keys() & {"act", "observe", "ending", "get_info", "callmethod", "restart"}:
        return None
    users_classes = [kind for kind in type(env).__mro__ if not is_ours(kind)]
    return None if any(vars(x).keys() & {"callmethod", "restart"} for x in users_classes) else env


def keep_last_frames(env: Env, name: str, mask: Sequence[bool]) -> None:
    """Ask the rows of ``mask`` to render and keep each episode's final frame before the reset.

    This replaces any earlier request with the same ``name``.
    """
    with in_passing():
        env._call_source(SourceCall(_watch, [(name, wanted) for wanted in mask]))


def _watch(batch: Batch, items: list[tuple[str, bool]]) -> list[None]:
    rows = [row for row, (_, wanted) in enumerate(items) if wanted]
    watchers = {**batch._watchers, items[0][0]: rows}
    if batch._backend.can_wait:
        batch._watchers = {name: rows for name, rows in watchers.items() if rows}
        batch._backend.quick_step = None
    return [None] * batch.num


def last_frames(env: Env) -> list[Any]:
    """Return each row's most recently kept final frame, or ``None`` for a row without one."""
    with in_passing():
        return env._call_source(SourceCall(_get_last_frames, [None] * env.num))


def _get_last_frames(batch: Batch, items: list[None]) -> list[Any]:
    return [batch._last_frames.get(row) for row in range(batch.num)]


def occupied_rows(env: Env) -> np.ndarray:
    """Return a mask of the rows that have an agent, in a game whose agents come and go."""
    with in_passing():
        return np.array(env._call_source(SourceCall(_get_occupied_rows, [None] * env.num)), bool)


def _get_occupied_rows(batch: Batch, items: list[None]) -> list[bool]:
    return batch._backend.occupied_rows()
