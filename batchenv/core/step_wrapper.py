"""The base of wrappers whose state follows every step.

Each call that may move the env is noted before it is passed on. The next call, or the same one if
the wrapper is eager, waits for the env, finds out what became of the noted call, and tells the
subclass. Waiting can be interrupted and begun again. Telling is done once, with Ctrl-C held back.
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
    """What is left to do when there is no call to look into."""

    TELL_OF_GAP = enum.auto()  # the subclass has missed something, or was cut off in a hook
    TELL_OF_CALL = enum.auto()
    AFTERWARDS = enum.auto()


_TELL_OF_GAP, _TELL_OF_CALL, _AFTERWARDS = _Chore


class _Move(Attempt):
    """A call that may move the env. ``number`` is the wrapper's count of moves if it does."""

    number: int


class _StepMove(_Move):
    ac: Any
    options: StepOptions

    def is_ordinary(self) -> bool:
        """Whether every row has taken the step, with no mishap."""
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
        """If the call has raised, it may have been refused by some rows and not by others."""
        if self.has_returned:
            return self.mask
        layout = Layout(self.env.ob_space, "observation")
        rows = range(self.env.num)
        is_same = [same(layout.row(self.ob_before, row), layout.row(ob, row)) for row in rows]
        return self.mask & ~np.array(is_same)  # type: ignore[no-any-return]


class _Truncation:
    """A reset that the subclass has asked for, as part of the step that it was told of."""

    def __init__(self, env: Env, observed: Observed, mask: np.ndarray) -> None:
        self.mask = mask
        self.reset = OnceOnly.call(env, RESTART, [[None] * env.num, mask.tolist()], {})
        self.rew = np.array(observed[0])
        self.first = np.array(observed[2], bool)


class StepWrapper(Wrapper, changes=()):
    """The base of wrappers that keep state. A subclass defines ``on_step`` and ``on_reset``.

    It is told of each step, forced reset and jump exactly once, whatever exception has passed
    through: Ctrl-C, a full disk, a worker's death. It is told during the next call, so ``act``
    still returns before a pool's work is done. The arrays of an event belong to the env or to the
    caller; change none, and copy what you keep.

    For ``get_state``, the class names the attributes that it changes: in ``row_state`` those with
    an item for each row, and in ``shared_state`` the others.

    Args:
        keeps: What it keeps of steps, which decides where it may stand. A wrapper that keeps
            ``"nothing"`` may also stand beneath one that waits for a remote. Next-step autoreset is
            refused over ``"records"``, and over ``"totals"`` if the env cannot hold rows still.
        eager: Have ``act`` wait for its step and tell of it, except over a pool's part.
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
        # The names of the rest are mangled, so that a subclass may choose its own freely.
        self.__is_eager = eager and not env._stack_traits.steps_apart
        self.__keeps_actions = actions
        self.__has_prefetch = type(self).prefetch is not StepWrapper.prefetch
        self.__has_afterwards = type(self).afterwards is not StepWrapper.afterwards
        self.__every_row = np.ones(env.num, bool)
        self.__every_row.flags.writeable = False
        self.__todo: _Move | _Truncation | _Chore | None = None
        self.__is_waiting = False  # stays true if a wait for the env is given up
        self.__observed: Observed | None = None  # from an eager `act`, which saves a second copy
        self.__rew: np.ndarray | None = None  # the rewards to show, if they are not the env's
        self.__is_catching_up = self.__is_in_on_step = False
        self.__to_truncate: np.ndarray | None = None
        # In a game whose agents come and go, the rows that are not empty.
        self._occupied_rows = self.__ask_who_is_present()

    def _own_traits(self, derived: Traits) -> Traits:
        # It sorts out what the env has done, so the layers above can go by its own count, unless
        # a subclass takes steps in an `act` of its own.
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
        """Read here what is slow to get of an event, such as its frames. Unlike the hooks that
        follow, Ctrl-C can cut it short, and it is then called again."""

    def on_step(self, step: Step) -> Any:
        """Take in a step. It may return the rewards to show in place of ``step.rew``. If a hook
        raises, it is not called again for that event, and ``on_jump`` follows for every row."""

    def on_reset(self, reset: Reset) -> None:
        """Take in a forced reset, or a worker's restart."""

    def on_jump(self, jump: Jump) -> None:
        """Take in a jump to another state. By default it is treated as a reset."""
        self.on_reset(
            Reset(self.env, jump.ob, ResetRequest.unseeded(jump.mask), after_failure=True)
        )

    def on_call(self, ob: Any) -> None:
        """Another method has been called, and the env now shows ``ob``, which may have changed."""

    def afterwards(self) -> None:
        """Slow work after an event, such as writing files. If Ctrl-C cuts it short, it is called
        again. If it raises, the caller gets the error, and nothing is lost."""

    def show_observed(self, rew: np.ndarray, ob: Any, first: np.ndarray) -> Observed:
        """What ``observe`` gives. It must have no side effect."""
        return rew, ob, first

    def show_ending(self, ending: Ending) -> Ending:
        """What ``ending`` gives. Define it too, if observations or boundaries are changed."""
        return ending

    def show_infos(self, infos: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """What ``get_info`` gives. Copy a dict before changing it, since the env may keep it."""
        return infos

    # What a subclass may call.

    def truncate(self, mask: Sequence[bool] | np.ndarray) -> None:
        """Within ``on_step``, cut short the episodes of ``mask`` with this step, whose rewards
        stay. ``on_reset`` follows for them. The env must be able to reset rows one by one."""
        if not self.__is_in_on_step:
            raise UsageError("truncate belongs within on_step; elsewhere, call batchenv.reset")
        self.__expect_declared(Change.BOUNDARIES, "truncates episodes")
        rows = row_mask(mask, self.num)
        self.__to_truncate = rows if self.__to_truncate is None else rows | self.__to_truncate

    @one_thread_at_a_time
    def catch_up(self, *, insist: bool = True) -> bool:
        """Take in the last step, and give whether that could be done. Call it before the state is
        read from outside. Without ``insist``, a failure of the env is not raised, and a wait that
        was given up once, as by Ctrl-C, is not begun again."""
        if self.closed or (self.__is_waiting and not insist):
            return self.__todo is None
        try:
            self.__catch_up()
        except RecordingError:
            if not insist:  # a recorder beneath has had its say, and the step is still to be had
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
            self.catch_up(insist=False)  # so that what is read after `close` has the last step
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
        if not was_saved:  # it only watches, and what it saw does not lead here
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

    # Catching up. Each part can be cut off anywhere, and leaves `__todo` saying where to go on.

    def __catch_up(self) -> Observed | None:
        """Do all that is left to do. If that took a look at the env, give what it showed."""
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
        """Give whether the subclass has been told of all that came before this reset."""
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
            present = self.__ask_who_is_present()  # that changes only at a boundary
        events = self.__events(todo, observed)
        for event in events:
            self.__prefetch(event)
        self.__is_waiting = False
        with Uninterrupted():
            self.__todo = _TELL_OF_GAP  # which stays if a hook raises
            self._occupied_rows = present
            self.__todo = self.__tell(todo, events, observed)
        return observed

    def __take_in_ordinary_step(self, move: _StepMove, observed: Observed) -> None:
        """What the rest of ``__look_into`` would do, in a third of the calls."""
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
        except Exception:  # asking again would fail again, so the event is given up
            self.__todo = _TELL_OF_GAP
            raise

    def __carry_out(self, truncation: _Truncation) -> None:
        with Uninterrupted():  # an env in this process could not go on from half a reset
            truncation.reset.finish()
        if self._stack_traits.is_real_time:
            self.env.callmethod(EXTEND)

    def __events(self, todo: _Move | _Truncation | _Chore, observed: Observed) -> list[Event]:
        """What the subclass is to hear of. The layers above can read the same in the progress."""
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
        """What is to be told of a call that has had no effect."""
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
            # To its wrappers, an empty row waits for a reset, which comes when its agent is back.
            is_reset = moved & ~self._occupied_rows & np.asarray(observed[2], bool)
            moved &= self._occupied_rows
            if is_reset.any():
                events.append(Reset(env, observed[1], ResetRequest.unseeded(is_reset)))
        return [*events, Step(env, move.ac, observed, moved, all_moved=bool(moved.all()))]

    def __tell(
        self, todo: _Move | _Truncation | _Chore, events: list[Event], observed: Observed
    ) -> _Truncation | _Chore | None:
        """Call the hooks, and give what is to be done next."""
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
            # A row that has not moved goes on showing the reward that it showed.
            env_rew = observed[0]
            shown = env_rew if self.__rew is None else self.__rew
            if before is None or self._occupied_rows is not None:  # an empty row shows 0
                before = env_rew
            self.__rew = np.where(step.moved, shown, before)
        if self.__to_truncate is not None:
            return self.__plan_truncation(self.__to_truncate & step.moved, observed)
        return _AFTERWARDS if self.__has_afterwards else None

    def __expect_declared(self, change: Change, deed: str) -> None:
        if change not in self._declared.changes:
            raise UsageError(
                f"{type(self).__name__} {deed}, but says that it does not; add "
                f"{str(change.name).lower()!r} to the changes= of its class"
            )

    def __plan_truncation(self, mask: np.ndarray, observed: Observed) -> _Truncation | _Chore:
        mask = mask & ~np.asarray(observed[2], bool)
        if not mask.any():
            return _AFTERWARDS
        if self.__rew is None:  # the reset will zero the env's own
            self.__rew = np.array(observed[0], np.float32)
        return _Truncation(self.env, observed, mask)

    def __keep_rewards_through(
        self, todo: _Move | _Truncation | _Chore, reset: Reset, env_rew: np.ndarray
    ) -> None:
        if self.__rew is None:
            return
        if not isinstance(todo, _Truncation):
            self.__rew[reset.mask] = 0
        elif self._stack_traits.is_real_time:  # more may have come since the step
            self.__rew += env_rew - np.where(todo.mask, 0, todo.rew)
