"""The base class of wrappers that update their own state at every step.

The wrapper records each call that may change the env, and then forwards it. During the next call,
or the same one if the wrapper is eager, it *catches up*: it waits for the env, finds out whether
the recorded call took effect, and calls the subclass's hooks. The wait can be interrupted and
retried. The hooks run once, and Ctrl-C is deferred while they do.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from batchenv.core.attempt import DONE, NOTHING, Attempt, OnceOnly
from batchenv.core.batch import occupied_rows
from batchenv.core.calls import EXTEND, SET_STATE, is_per_row
from batchenv.core.env import Ending, Env, Observed, SourceCall
from batchenv.core.events import Event, Jump, Reset, Step
from batchenv.core.info import InfoColumns
from batchenv.core.layout import Layout, Leaf
from batchenv.core.progress import Progress
from batchenv.core.reset import RESTART, ResetRequest, row_mask
from batchenv.core.saved import Columns, Restore
from batchenv.core.snapshot import same, snapshot
from batchenv.core.step_options import StepOptions
from batchenv.core.traits import Change, Traits
from batchenv.core.wrapper import Wrapper, unwrap
from batchenv.errors import BatchEnvError, RecordingError, UsageError
from batchenv.system.interrupts import Uninterrupted
from batchenv.system.locks import Locks, one_thread_at_a_time
from batchenv.types import Real, TensorType, ValType

_KEEPS = ("nothing", "state", "totals", "records")
_REWARD = Leaf(TensorType(Real(), ()), "the reward from on_step")


class _Chore(enum.Enum):
    """Pending work that is not tied to a recorded step, reset or ``set_state``."""

    TELL_OF_GAP = enum.auto()  # the subclass missed an event, or one of its hooks did not finish
    TELL_OF_CALL = enum.auto()
    AFTERWARDS = enum.auto()


_TELL_OF_GAP, _TELL_OF_CALL, _AFTERWARDS = _Chore


class _Move(Attempt):
    """A call that may change the env. If it does, ``Progress.moves`` becomes ``number``."""

    number: int


class _StepMove(_Move):
    ac: Any
    options: StepOptions

    def is_ordinary(self) -> bool:
        """Return True if every row took the step, with no failure or worker restart."""
        progress = self.progress
        is_done = self.has_returned and progress.gaps == self._gaps
        return is_done and self.options.held is None and progress.lost_rows() is None


class _ResetMove(_Move):
    request: ResetRequest
    after_failure: bool


class _JumpMove(_Move):
    mask: np.ndarray
    ob_before: Any

    def rows_moved(self, ob: Any) -> np.ndarray:
        """Return a mask of the rows that were set. If the call raised, only some may have been."""
        if self.has_returned:
            return self.mask
        layout = Layout(self.env.ob_space, "observation")
        rows = range(self.env.num)
        is_same = [same(layout.row(self.ob_before, row), layout.row(ob, row)) for row in rows]
        return self.mask & ~np.array(is_same)  # type: ignore[no-any-return]


class _Truncation:
    """A reset that the subclass requested in ``on_step``. It counts as part of that step."""

    def __init__(self, env: Env, observed: Observed, mask: np.ndarray) -> None:
        self.mask = mask
        self.reset = OnceOnly.call(env, RESTART, [[None] * env.num, mask.tolist()], {})
        self.rew = np.array(observed[0])
        self.first = np.array(observed[2], bool)


class StepWrapper(Wrapper, changes=()):
    """The base class of wrappers that keep state. Define ``on_step`` and ``on_reset``.

    The hooks are called exactly once for each step, forced reset and jump (a change of state such
    as ``set_state``). That holds even after an exception, such as Ctrl-C, a full disk or a worker's
    death. They run during the next call, so ``act`` still returns before a pool's work is done. The
    arrays of an event belong to the env or to the caller. Do not change them, and copy any that you
    keep.

    To support ``get_state``, the class names the attributes that it changes. Those with an item for
    each row go in ``row_state``, and the others in ``shared_state``.

    Args:
        keeps: What the wrapper keeps from the steps, which determines where it can be used. A
            wrapper that keeps ``"nothing"`` can also go inside a wrapper that waits for a remote
            env. Next-step autoreset is not allowed over ``"records"``. Over ``"totals"``, it is
            allowed only if the env can make rows skip a step.
        eager: Make ``act`` wait for its step and call the hooks before it returns. This is ignored
            if the wrapped env is a part of a pool.
        actions: ``False`` sets ``step.ac`` to ``None``, which saves a copy.
        actions: ``False`` makes ``step.ac`` ``None``, which spares a copy.

    >>> class Boredom(StepWrapper, row_state="age"):
    ...     def __init__(self, env):
    ...         super().__init__(env)
    ...         self.age = np.zeros(env.num)
    ...     def on_step(self, step):
    ...         self.age += step.moved
    ...         rew = step.rew - 0.25 * self.age
    ...         self.age[step.ended] = 0
    ...         return rew
    ...     def on_reset(self, reset):
    ...         self.age[reset.mask] = 0
    >>> from batchenv.testing import CountingEnv
    >>> env = Boredom(CountingEnv())
    >>> env.act([1]); env.act([1])
    >>> env.observe()[0]
    array([0.5], dtype=float32)
    """

    _stack_progress = Env._stack_progress  # type: ignore[assignment]  # it has its own, unlike a `Wrapper`

    def __init__(
        self,
        env: Env,
        ob_space: ValType | None = None,
        ac_space: ValType | None = None,
        *,
        keeps: Literal["nothing", "state", "totals", "records"] = "state",
        eager: bool = False,
        actions: bool = True,
    ) -> None:
        super().__init__(env, ob_space, ac_space)
        if keeps not in _KEEPS:
            raise UsageError(f"keeps must be one of {list(_KEEPS)}; got {keeps!r}")
        self._keeps = keeps
        self._stack_progress = Progress()  # type: ignore[misc]
        self._locks = Locks()
        # The remaining names are mangled, so that they cannot clash with those of a subclass.
        self.__is_eager = eager and not env._stack_traits.steps_apart
        self.__keeps_actions = actions
        self.__has_prefetch = type(self).prefetch is not StepWrapper.prefetch
        self.__has_afterwards = type(self).afterwards is not StepWrapper.afterwards
        self.__every_row = np.ones(env.num, bool)
        self.__every_row.flags.writeable = False
        self.__todo: _Move | _Truncation | _Chore | None = None
        self.__is_waiting = False  # stays true if a wait for the env is interrupted or fails
        self.__observed: Observed | None = None  # kept by an eager `act`, to save a second copy
        self.__rew: np.ndarray | None = None  # the rewards to return, if they are not the env's
        self.__is_catching_up = self.__is_in_on_step = False
        self.__to_truncate: np.ndarray | None = None
        # In a game whose agents come and go, a mask of the rows that have an agent.
        self._occupied_rows = self.__ask_who_is_present()

    def _own_traits(self, derived: Traits) -> Traits:
        # This wrapper works out what the env has done, so the layers above can rely on its count of
        # moves. The exception is a subclass that takes steps in its own `act`.
        return derived.replace(
            can_hold=derived.can_hold and self._keeps != "records",
            allows_dummy_steps=derived.allows_dummy_steps and self._keeps in ("nothing", "state"),
            counts_moves=True,
            splits_steps=Change.STEPS in self._declared.changes,
        )

    # The hooks, in the order in which they are called.

    def before_step(self) -> None:
        """Called before each step. If it raises, the step is not taken."""

    def prefetch(self, event: Event) -> None:
        """Read the slow parts of an event, such as its frames, ahead of the hooks below.

        Unlike those hooks, this one can be interrupted by Ctrl-C, and is then called again.
        """

    def on_step(self, step: Step) -> Any:
        """Process a step, and optionally return rewards to replace ``step.rew``.

        If a hook raises, it is not called again for that event, and ``on_jump`` is then called for
        every row.
        """

    def on_reset(self, reset: Reset) -> None:
        """Process a forced reset, or a worker's restart."""

    def on_jump(self, jump: Jump) -> None:
        """Process a jump to another state. By default it is treated as a reset."""
        self.on_reset(
            Reset(self.env, jump.ob, ResetRequest.unseeded(jump.mask), after_failure=True)
        )

    def on_call(self, ob: Any) -> None:
        """Process a call of any other method. ``ob`` is the observation, which may have changed."""

    def afterwards(self) -> None:
        """Do slow work after an event, such as writing files.

        If Ctrl-C interrupts this hook, it is called again. If it raises, the caller gets the error,
        and the event is not lost.
        """

    def show_observed(self, rew: np.ndarray, ob: Any, first: np.ndarray) -> Observed:
        """Return the result of ``observe``. This must have no side effects."""
        return rew, ob, first

    def show_ending(self, ending: Ending) -> Ending:
        """Return the result of ``ending``. Define this if you change observations or boundaries."""
        return ending

    def show_infos(self, infos: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return the result of ``get_info``. Copy a dict to change it, as the env may keep it."""
        return infos

    # What a subclass may call.

    def truncate(self, mask: Sequence[bool] | np.ndarray) -> None:
        """Truncate the episodes of ``mask`` at the current step. Call this only in ``on_step``.

        The step's rewards are kept, and ``on_reset`` is then called for those rows. The env must be
        able to reset individual rows.
        """
        if not self.__is_in_on_step:
            raise UsageError(
                "truncate can be called only inside on_step; elsewhere, call batchenv.reset"
            )
        self.__expect_declared(Change.BOUNDARIES, "truncates episodes")
        rows = row_mask(mask, self.num)
        self.__to_truncate = rows if self.__to_truncate is None else rows | self.__to_truncate

    @one_thread_at_a_time
    def catch_up(self, *, insist: bool = True) -> bool:
        """Run the hooks for the last step if they are pending, and return True on success.

        Call this before the wrapper's state is read from outside. With ``insist=False``, a failure
        of the env is not raised, and a wait that was already interrupted, as by Ctrl-C, is not
        retried.
        """
        if self.closed or (self.__is_waiting and not insist):
            return self.__todo is None
        try:
            self.__catch_up()
        except RecordingError:
            if not insist:  # An inner recorder failed, but the step still has to be processed.
                with contextlib.suppress(BatchEnvError):
                    self.__catch_up()
            raise
        except BatchEnvError:
            if insist:
                raise
        return self.__todo is None

    # The interface.

    @one_thread_at_a_time
    def act(self, ac: Any) -> None:
        if self.__todo is not None:
            self.__catch_up()
        self.before_step()
        self.__observed = None
        progress = self._stack_progress
        move = _StepMove(self.env)
        if self.__keeps_actions and self.num == 1 and np.isscalar(ac):
            ac = np.array([ac])  # gym3's programs write `act(0)`
        move.ac = snapshot(ac) if self.__keeps_actions else None
        move.options = progress.options
        move.number = progress.moves + 1
        self.__todo = move
        self.__is_waiting = True
        try:
            move.act(ac, move.options)
        except (RecordingError, UsageError):
            self.__is_waiting = False
            raise
        self.__is_waiting = False
        progress.moves = move.number
        if self.__is_eager:
            self.__observed = self.__catch_up()

    @one_thread_at_a_time
    def observe(self) -> Observed:
        observed = self.__observed if self.__todo is None else self.__catch_up()
        self.__observed = None
        rew, ob, first = observed or self.env.observe()
        return self.show_observed(rew if self.__rew is None else self.__rew.copy(), ob, first)

    @one_thread_at_a_time
    def ending(self) -> Ending:
        self.__catch_up()
        return self.show_ending(self.env.ending())

    @one_thread_at_a_time
    def get_info(self) -> list[dict[str, Any]]:
        self.__catch_up()
        return self.show_infos(self.env.get_info())

    @one_thread_at_a_time
    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        self.__observed = None
        request = ResetRequest.parse(self.num, method, args, kwargs)
        states = [*args, *kwargs.values()] if method == SET_STATE else []
        move: _Move
        if request is not None and request.mask.any():
            after_failure = not self.__catch_up_before(request)
            move = _ResetMove(self.env)
            move.request, move.after_failure = request, after_failure
        elif states and is_per_row(states[0], self.num):
            self.__catch_up()
            move = _JumpMove(self.env)
            is_numbers = isinstance(states[0], np.ndarray) and states[0].dtype != object
            given = [True] * self.num if is_numbers else [state is not None for state in states[0]]
            move.mask = np.array(given)
            move.ob_before = snapshot(self.env.observe()[1])
        else:
            self.__catch_up()
            if request is None and type(self).on_call is not StepWrapper.on_call:
                self.__todo = _TELL_OF_CALL
            return self.env.callmethod(method, *args, **kwargs)
        move.number = self._stack_progress.moves + 1
        self.__todo = move
        results = move.call(method, args, kwargs)
        self.__catch_up()
        return results

    @one_thread_at_a_time
    def _call_source(self, call: SourceCall) -> list[Any]:
        self.__observed = None
        self.__catch_up()
        if type(self).on_call is not StepWrapper.on_call:
            self.__todo = _TELL_OF_CALL
        return super()._call_source(call)

    def _release(self) -> None:
        try:
            self.catch_up(insist=False)  # so that results read after `close` include the last step
        finally:
            self.env.close()

    @one_thread_at_a_time
    def _truncated(self) -> np.ndarray:
        self.__catch_up()
        return self.env._truncated()

    @one_thread_at_a_time
    def _has_no_infos(self) -> bool:
        self.__catch_up()
        return self.env._has_no_infos()

    @one_thread_at_a_time
    def _info_columns(self) -> InfoColumns | None:
        self.__catch_up()
        return self.env._info_columns()

    def _finish_calls(self) -> None:
        self.__catch_up()

    def _restore_with(self, restore: Restore, was_saved: bool) -> None:
        self.__observed = None
        self._stack_progress.moves += 1
        self._stack_progress.lost = None
        restore()
        if not was_saved:  # this wrapper was not saved, so its state does not match the env's
            self.__todo = _TELL_OF_GAP
            self.__catch_up()

    def _own_state(self) -> Columns:
        rew = self.env.observe()[0] if self.__rew is None else self.__rew
        return {"own reward": np.full(self.num, self.__rew is not None), "reward": snapshot(rew)}

    def _plan_own_state(self, rows: Columns, trusted: bool) -> Restore:
        rew = np.array(rows["reward"], np.float32) if rows["own reward"].any() else None

        def restore() -> None:
            self.__rew = rew

        return restore

    # Catching up. Each part can be interrupted anywhere, and `__todo` then says where to resume.

    def __catch_up(self) -> Observed | None:
        """Do all pending work. Return the result of ``env.observe()``, if that was called."""
        if self.__is_catching_up:  # a hook has called one of this wrapper's own methods
            return None
        observed = None
        try:
            self.__is_catching_up = True
            # On Python 3.13, a Ctrl-C at the end of a `while` with a condition skips `finally`.
            while True:
                if (todo := self.__todo) is None:
                    break
                if todo is not _AFTERWARDS:
                    observed = self.__look_into(todo)
                    continue
                self.__is_waiting = True
                self.afterwards()
                self.__is_waiting = False
                self.__todo = None
        except Exception:
            if self.__todo is _AFTERWARDS:
                self.__is_waiting = False
                self.__todo = None
            raise
        finally:
            self.__is_catching_up = self.__is_in_on_step = False
        return observed

    def __catch_up_before(self, request: ResetRequest) -> bool:
        """Catch up before a reset. Return True if the hooks have seen every earlier event."""
        if self.__todo is _TELL_OF_GAP and request.is_of_every_row:
            return False
        try:
            self.__catch_up()
        except BatchEnvError as error:
            if not request.recovers_from(error):
                raise
        return self.__todo is None

    def __look_into(self, todo: _Move | _Truncation | _Chore) -> Observed:
        self.__is_waiting = True
        try:
            if type(todo) is _Truncation:
                self.__carry_out(todo)
            observed = self.env.observe()
        except (RecordingError, UsageError):
            self.__is_waiting = False
            raise
        if type(todo) is _StepMove and self._occupied_rows is None and todo.is_ordinary():
            self.__take_in_ordinary_step(todo, observed)
            return observed
        present = self._occupied_rows
        if present is not None and (type(todo) is not _StepMove or observed[2].any()):
            present = self.__ask_who_is_present()  # agents come and go only at an episode boundary
        events = self.__events(todo, observed)
        for event in events:
            self.__prefetch(event)
        self.__is_waiting = False
        with Uninterrupted():
            self.__todo = _TELL_OF_GAP  # this value remains if a hook raises
            self._occupied_rows = present
            self.__todo = self.__tell(todo, events, observed)
        return observed

    def __take_in_ordinary_step(self, move: _StepMove, observed: Observed) -> None:
        """Do the rest of ``__look_into`` for an ordinary step, with a third of the calls."""
        progress = self._stack_progress
        progress.moves = move.number
        progress.lost = None
        step = Step(self.env, move.ac, observed, self.__every_row, True)
        if self.__has_prefetch:
            self.__prefetch(step)
        self.__is_waiting = False
        with Uninterrupted():
            self.__todo = _TELL_OF_GAP
            self.__todo = self.__tell_of_step(step, observed)

    def __ask_who_is_present(self) -> np.ndarray | None:
        source = unwrap(self.env)
        if not source._stack_traits.has_empty_rows or source.num != self.num:
            return None
        return occupied_rows(source)

    def __prefetch(self, event: Event) -> None:
        try:
            self.prefetch(event)
        except Exception:  # a retry would fail again, so drop the event
            self.__todo = _TELL_OF_GAP
            raise

    def __carry_out(self, truncation: _Truncation) -> None:
        with Uninterrupted():  # an env in this process cannot continue from a partial reset
            truncation.reset.finish()
        if self._stack_traits.is_real_time:
            self.env.callmethod(EXTEND)

    def __events(self, todo: _Move | _Truncation | _Chore, observed: Observed) -> list[Event]:
        """Return the events for the hooks, and update ``Progress`` for the layers above."""
        env, progress = self.env, self._stack_progress
        if isinstance(todo, _Move):
            outcome = todo.outcome()
            if outcome is NOTHING:
                return self.__instead_of(todo, observed)
            progress.moves = todo.number
            if outcome is not DONE:
                progress.gaps += 1
            elif type(todo) is _StepMove:
                return self.__step_events(todo, observed)
            elif type(todo) is _ResetMove:
                return [Reset(env, observed[1], todo.request, todo.after_failure)]
            elif type(todo) is _JumpMove:
                mask = todo.rows_moved(observed[1])
                return [Jump(env, observed, mask, after_failure=False)] if mask.any() else []
        elif isinstance(todo, _Truncation):
            # In real time, other episodes may have ended meanwhile.
            mask = todo.mask | (np.asarray(observed[2], bool) & ~todo.first)
            return [Reset(env, observed[1], ResetRequest.unseeded(mask))]
        elif todo is _TELL_OF_CALL:
            return []
        return [Jump(env, observed, self.__every_row, after_failure=True)]

    def __instead_of(self, move: _Move, observed: Observed) -> list[Event]:
        """Return the events to report for a call that had no effect."""
        if isinstance(move, _ResetMove) and move.after_failure:
            return [Jump(self.env, observed, self.__every_row, after_failure=True)]
        return []

    def __step_events(self, move: _StepMove, observed: Observed) -> list[Event]:
        env = self.env
        self._stack_progress.lost = lost = move.progress.lost_rows()
        events: list[Event] = []
        held = move.options.held
        moved = np.ones(self.num, bool) if held is None else ~held
        if lost is not None and len(lost) == self.num:
            lost = np.logical_and(lost, observed[2])
            moved &= ~lost
            request = ResetRequest.unseeded(lost)
            events.append(Reset(env, observed[1], request, after_failure=True, is_restart=True))
        if self._occupied_rows is not None:
            # Wrappers see a row without an agent as waiting for a reset, which happens when the
            # agent returns.
            is_reset = moved & ~self._occupied_rows & np.asarray(observed[2], bool)
            moved &= self._occupied_rows
            if is_reset.any():
                events.append(Reset(env, observed[1], ResetRequest.unseeded(is_reset)))
        return [*events, Step(env, move.ac, observed, moved, all_moved=bool(moved.all()))]

    def __tell(
        self, todo: _Move | _Truncation | _Chore, events: list[Event], observed: Observed
    ) -> _Truncation | _Chore | None:
        """Call the hooks, and return the work that is to be done next."""
        if not events and not isinstance(todo, _StepMove):
            self.on_call(observed[1])
        for event in events:
            if type(event) is Step:
                return self.__tell_of_step(event, observed)  # no event comes after a step
            if type(event) is Reset:
                self.__keep_rewards_through(todo, event, observed[0])
                self.on_reset(event)
            elif type(event) is Jump:
                if self.__rew is not None:
                    self.__rew[event.mask] = observed[0][event.mask]
                self.on_jump(event)
        return _AFTERWARDS

    def __tell_of_step(self, step: Step, observed: Observed) -> _Truncation | _Chore | None:
        before = self.__rew
        self.__rew = self.__to_truncate = None
        self.__is_in_on_step = True
        given = self.on_step(step)
        self.__is_in_on_step = False
        if given is not None:
            self.__expect_declared(Change.REWARDS, "returns rewards from on_step")
            self.__rew = _REWARD.fit(given, self.num).astype(np.float32)
        if not step.all_moved and (given is not None or before is not None):
            # A row that did not take the step keeps its previous reward.
            env_rew = observed[0]
            shown = env_rew if self.__rew is None else self.__rew
            if before is None or self._occupied_rows is not None:  # no agent means a reward of 0
                before = env_rew
            self.__rew = np.where(step.moved, shown, before)
        if self.__to_truncate is not None:
            return self.__plan_truncation(self.__to_truncate & step.moved, observed)
        return _AFTERWARDS if self.__has_afterwards else None

    def __expect_declared(self, change: Change, deed: str) -> None:
        if change not in self._declared.changes:
            raise UsageError(
                f"{type(self).__name__} {deed}, but its class does not declare that; add "
                f"{str(change.name).lower()!r} to the changes= of its class"
            )

    def __plan_truncation(self, mask: np.ndarray, observed: Observed) -> _Truncation | _Chore:
        mask = mask & ~np.asarray(observed[2], bool)
        if not mask.any():
            return _AFTERWARDS
        if self.__rew is None:  # keep the rewards, since the reset will zero the env's
            self.__rew = np.array(observed[0], np.float32)
        return _Truncation(self.env, observed, mask)

    def __keep_rewards_through(
        self, todo: _Move | _Truncation | _Chore, reset: Reset, env_rew: np.ndarray
    ) -> None:
        if self.__rew is None:
            return
        if not isinstance(todo, _Truncation):
            self.__rew[reset.mask] = 0
        elif self._stack_traits.is_real_time:  # more reward may have arrived since the step
            self.__rew += env_rew - np.where(todo.mask, 0, todo.rew)
