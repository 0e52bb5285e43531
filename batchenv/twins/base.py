"""The base class of all twins. A twin and its real env are interchangeable at any step.

Each kind of twin steps its rows in its own fast way, and defines two more methods. ``write_row``
copies a row's state into a real env, and ``load_row`` copies a real env's state into a row.
Everything else is built on these two:

- An attribute or a frame is read from the row's real env, after ``write_row`` has updated it.
- After an assignment or a call that the twin cannot reproduce, the real envs permanently replace
  the twin. This is called a *hand-over*.
- A checkpoint of real envs is restored into the real envs, and the twin then loads from those.

The danger is that a caller keeps a reference into a real env, which does not change while the twin
steps. So reading a mutable attribute, such as MuJoCo's ``data``, also causes a hand-over.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from batchenv.core.calls import slice_arguments
from batchenv.core.reset import ResetRequest
from batchenv.core.row_calls import RowCall
from batchenv.core.saved import Columns, Restore, StateError, in_turn
from batchenv.core.snapshot import same, snapshot
from batchenv.core.step_options import StepOptions
from batchenv.core.traits import Traits
from batchenv.errors import BatchEnvError, UsageError, blame
from batchenv.interop.foreign import refuse_stepping
from batchenv.interop.gym_api import GymRow
from batchenv.interop.gym_rows import REAL_KIND, TWIN_KIND, GymRows, call_row
from batchenv.interop.isolation import is_immutable
from batchenv.twins.hand_over import PARAM_CALLS, HandedOverRows, Replaceable
from batchenv.twins.harmless_calls import DESCRIPTIONS, changes_nothing, name_read_by
from batchenv.twins.real_envs import NoTwinError, RealEnvs
from batchenv.twins.rules import are_rules_same, time_limits_of

_log = logging.getLogger("batchenv")

_UNKNOWN_SEED = -1  # Gymnasium's value for an unknown seed


class Twin(Replaceable):
    """The base class of twins. A subclass calls ``_begin`` at the end of its constructor."""

    traits = Traits(counts_moves=True, can_hold=True, is_exact=True)
    can_wait = True
    # The arguments of `make` that are for the twin, and that the real env does not take.
    own_arguments: ClassVar[tuple[str, ...]] = ()
    state_names: Sequence[str] = ()  # the real env's attributes that `write_row` sets

    obstacle: str | None = None  # the reason, if the twin cannot take another step
    is_lifted = False  # if true, the `LiftedTwin` around this twin does any hand-over

    # The methods that a subclass defines.

    def write_row(self, row: int, core: Any) -> None:
        """Copy the state of ``row`` into a real env. The base class sets its RNG and step count."""
        raise NotImplementedError

    def load_row(self, row: int, core: Any, steps: int, info: Mapping[str, Any]) -> None:
        """Copy a real env's state into ``row``. ``info`` is from that env's last step."""
        raise NotImplementedError

    def has_state_of(self, core: Any, row: int) -> bool:
        """Return True if the hidden state of ``row`` matches that of the real env ``core``."""
        return True

    def steps_of(self, row: int) -> int:
        """Return how many steps the row's episode has had."""
        raise NotImplementedError

    def generator_state(self, row: int) -> Mapping[str, Any]:
        raise NotImplementedError

    def set_generator_state(self, row: int, state: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def why_real_envs_cannot_follow(self) -> str | None:
        """Return the reason, if the rows have parameters that no real env can represent."""
        return None

    def why_not_to_step(self, casts_actions: bool) -> str | None:
        """Return the reason, if the real envs must take the next step."""
        return self.obstacle

    def make_like_new(self) -> Twin:
        """Return a new twin of the same real envs, with their own parameters."""
        raise NotImplementedError

    # Steps and resets.

    def _begin(self, real: RealEnvs, seeds: Sequence[int | None]) -> None:
        self.real = real
        self.has_frames = real.render_mode == "rgb_array"
        self._first_seeds = list(seeds)
        self._seeds = [_UNKNOWN_SEED if seed is None else seed for seed in seeds]
        self._written_at: dict[int, int] = {}  # by row: `progress.moves` at its last `write_row`
        # The state arrays that the caller has read since the last step or reset. Each is paired
        # with a copy, to detect changes in place.
        self._lent: list[tuple[Any, Any]] = []
        self._lent_at = 0
        self._successor: HandedOverRows | None = None
        self.begin_waiting()

    def _note_reset(self, request: ResetRequest) -> None:
        self._written_at.clear()
        for row in () if request.is_plain else request.rows:
            if (seed := request.seeds[row]) is not None:
                self._seeds[row] = seed

    def wait(self) -> None:
        super().wait()
        if self._lent and self._lent_at != self.progress.moves:
            self._lent = []
        if self._lent and not all(same(value, copy) for value, copy in self._lent):
            self.hand_over("a part of an env's state has been changed in place")

    def note_no_row_waits(self) -> None:
        self.has_pending_rows = bool(self._lent)  # this makes the batch call `wait` first

    def close(self) -> None:
        self.release()
        self.real.close()

    def describe(self) -> str:
        return f"the twin of {self.real.name}"

    # These methods let Gymnasium's wrappers run over the whole twin. See `lifting.py`.

    def adopt(self, bases: dict[int, GymRow]) -> None:
        """Take the place of envs that a user has made, and continue their random streams."""
        fresh = None
        with contextlib.ExitStack() as stack:
            for row, base in bases.items():
                if fresh is None or self.real.varies:
                    fresh = stack.enter_context(self.real.make(row))
                core = base.env.unwrapped
                if not self.has_same_rules(core, fresh.unwrapped):
                    raise NoTwinError("an env has been changed since it was made")
                if self._first_seeds[row] is None:
                    state = core.np_random.bit_generator.state
                    if state["bit_generator"] != "PCG64":
                        raise NoTwinError("an env has been given another kind of generator")
                    self.set_generator_state(row, state)
                    self._seeds[row] = core.np_random_seed
        self.real.rows = bases

    def note_endings(self, ended: np.ndarray) -> None:
        """Mark these rows as waiting for a reset. A wrapper may have ended their episodes."""
        buffers = self.buffers
        buffers.truncated[ended & ~buffers.first] = True
        buffers.first[ended] = buffers.waiting[ended] = True

    def real_rewards(self, rewards: np.ndarray) -> list[Any]:
        """Return the rewards with the types that the real env gives them."""
        kind = type(self.real.first_results.reward)
        if kind is int:
            return [int(x) if x.is_integer() else x for x in rewards.tolist()]
        values: list[Any] = rewards.tolist()
        return list(map(kind, values)) if issubclass(kind, np.floating) else values

    # The real envs.

    def real_row(self, row: int) -> GymRow:
        """Return the real env of ``row``, updated to the row's current state."""
        if row in self.never_reset:
            return self.real.row(row, reset=False)
        gym_row = self.real.row(row, reset=True)
        if self._written_at.get(row) != self.progress.moves:
            core = gym_row.env.unwrapped
            self.write_row(row, core)
            core.np_random.bit_generator.state = self.generator_state(row)
            core._np_random_seed = self._seeds[row]
            for limit in time_limits_of(gym_row):
                limit._elapsed_steps = self.steps_of(row)
            if self.progress.is_whole:  # a step in progress may still reset the row
                self._written_at[row] = self.progress.moves
        return gym_row

    def render(self, row: int) -> Any:
        try:
            return snapshot(self.real_row(row).render())
        except BatchEnvError:
            raise
        except Exception as error:
            raise blame(error, row, "render") from error

    def call(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        if method in PARAM_CALLS and self.params is not None:
            return getattr(self.params, method)(*args, **kwargs)  # type: ignore[no-any-return]
        refuse_stepping(method)
        shares = slice_arguments(args, kwargs, self.num, range(self.num))
        if method == "set_attr":
            return self.hand_over("an attribute has been set").call(method, args, kwargs)
        example = self.real.sample
        if not example.has_attribute(method):  # a lifted wrapper may have it
            example = self.real.rows.get(0, example)
        if args or kwargs or callable(example.attribute(method)):
            return self.call_real_envs([RowCall("call", (method, *share)) for share in shares])
        return self.call_real_envs([RowCall("attribute", (method,))] * self.num)

    def call_real_envs(self, calls: Sequence[RowCall | None]) -> list[Any]:
        self.wait()
        for row, call in enumerate(calls):
            if self._successor is None and call is not None and not self._can_answer(row, call):
                self.hand_over(f"{call.args[0]!r} has been used")
        if self._successor is not None:
            return self._successor.call_real_envs(calls)
        return [call and self._answer(row, call) for row, call in enumerate(calls)]

    def _is_about_the_class(self, row: int, call: RowCall) -> bool:
        """Return True if any env with the row's arguments would give the same answer."""
        if call.method.startswith("set_"):
            return False
        name = call.args[0]
        return call.method == "is_wrapped" or name in DESCRIPTIONS or not self._has(row, name)

    def _has(self, row: int, name: str) -> bool:
        own = self.real.rows.get(row)
        return self.real.sample.has_attribute(name) or (own is not None and own.has_attribute(name))

    def _can_answer(self, row: int, call: RowCall) -> bool:
        if self._is_about_the_class(row, call):
            return True
        gym_row = self.real_row(row)
        return changes_nothing(call, gym_row, self.pure_methods) or self._lends(call, gym_row)

    def _lends(self, call: RowCall, gym_row: GymRow) -> bool:
        """Return True if ``call`` reads a state array or list that the next step would replace."""
        name = name_read_by(call)
        if name is None or name not in self.state_names:
            return False
        value = gym_row.peek(name)
        return type(value) is np.ndarray or (type(value) is list and is_immutable(tuple(value)))

    def _answer(self, row: int, call: RowCall) -> Any:
        if self._is_about_the_class(row, call):
            has_own_env = row in self.real.rows or self.real.varies
            return call_row(
                self.real.row(row, reset=False) if has_own_env else self.real.sample, row, call
            )
        if call.method == "call" and call.args[0] == "render":
            return self.render(row)
        gym_row = self.real_row(row)
        result = call_row(gym_row, row, call)
        if self._lends(call, gym_row):
            self._lent.append((result, snapshot(result)))
            self._lent_at = self.progress.moves
            self.has_pending_rows = True
            self.quick_step = None
        return result

    def hand_over(self, why: str) -> HandedOverRows:
        """Replace the twin with the real envs in their current state, and return their backend."""
        if self._successor is None:
            if (obstacle := self.why_real_envs_cannot_follow()) is not None:
                raise UsageError(
                    f"{why}, which needs the real envs of {self.real.name}. They cannot take over, "
                    f"since {obstacle}. Make the env with accelerate=False"
                )
            rows = self._real_rows_up_to_date()
            rows.why_no_twin = why
            _log.info("the real envs of %s take over from its twin, since %s", self.real.name, why)
            self._make_way_for(rows)
        assert self._successor is not None
        return self._successor

    def step_real_envs_instead(
        self, why: str, actions: list[np.ndarray], options: StepOptions
    ) -> None:
        """Hand over at the start of a step, before any row has moved, and then take the step."""
        self.progress.is_whole = True
        successor = self.hand_over(why)
        self.progress.is_whole = False
        successor.step(actions, options)

    def _real_rows_up_to_date(self) -> HandedOverRows:
        self.progress.expect_whole()
        super().wait()
        rows = self._backend_of([self.real_row(row).env for row in range(self.num)])
        rows.continue_from(self)
        return rows

    def _backend_of(self, envs: list[Any]) -> HandedOverRows:
        """Return the real envs' backend. It is reused, so checkpoints are verified only once."""
        if self.real.backend is None:
            self.real.backend = HandedOverRows(envs, self.real, self._first_seeds)
        self.real.backend.has_pending_rows = True
        return self.real.backend  # type: ignore[no-any-return]

    def _make_way_for(self, rows: HandedOverRows) -> None:
        self._successor = rows
        self._lent = []
        self.replace_with(rows)
        self.release()

    def load_from(self, rows: GymRows) -> bool:
        if not self.load_rows(rows):
            return False
        self.continue_from(rows)
        self.has_pending_rows = rows.has_pending_rows
        return True

    def load_rows(self, rows: GymRows) -> bool:
        """Load the rows as ``load_from`` does, but without changing the buffers."""
        if rows.never_reset or rows.unknown_rows():
            return False
        infos = rows.infos()
        has_just_begun = rows.buffers.first & ~rows.buffers.waiting
        for row, gym_row in self.real.rows.items():
            core = gym_row.env.unwrapped
            if not self._has_first_rules(row, gym_row):
                return False
            counts = [limit._elapsed_steps for limit in time_limits_of(gym_row)]
            steps = counts[0] if counts else int(not has_just_begun[row])
            try:
                self.load_row(row, core, steps, infos[row])
                self.set_generator_state(row, core.np_random.bit_generator.state)
            except (KeyError, ValueError, TypeError, IndexError):
                return False  # the env is in a state that its steps cannot reach
            if not self.has_state_of(core, row):
                return False
            self._seeds[row] = core.np_random_seed
        self.never_reset.clear()
        self._written_at.clear()
        return True

    def continue_from(self, rows: GymRows) -> None:
        """Take over the current results of ``rows``."""
        self.bind(rows.buffers)

    def _has_first_rules(self, row: int, gym_row: GymRow) -> bool:
        """Return True if the env's settings, such as its gravity, are those of a new env."""
        limits = [limit._max_episode_steps for limit in time_limits_of(gym_row)]
        if limits != ([] if self.real.time_limit is None else [self.real.time_limit]):
            return False
        if not self.real.varies:
            return self.has_same_rules(gym_row.env.unwrapped, self.real.core)
        with self.real.make(row) as fresh:
            return self.has_same_rules(gym_row.env.unwrapped, fresh.unwrapped)

    def has_same_rules(self, core: Any, fresh: Any) -> bool:
        return are_rules_same(core, fresh, self.state_names)

    # Checkpoints.

    def state_kind(self) -> str:
        return f"{TWIN_KIND}{self.real.name}"

    def state_settings(self) -> dict[str, Any]:
        return self.real.settings()

    def save(self) -> Columns:
        return {**super().save(), "seed": list(self._seeds)}

    def plan_load(self, rows: Columns, trusted: bool) -> Restore:
        def restore_seeds() -> None:
            self._seeds = list(rows.get("seed", [_UNKNOWN_SEED] * self.num))

        return in_turn([restore_seeds, super().plan_load(rows, trusted)])

    def plan_load_of_other_kind(self, layer: Any, trusted: bool) -> Restore | None:
        if layer.kind != REAL_KIND:
            return None
        return self._plan_load_into_real_envs(lambda rows: rows.plan_load(layer.rows, trusted))

    def _plan_load_into_real_envs(self, plan: Callable[[GymRows], Restore]) -> Restore:
        rows = self._backend_of([self.real.row(row, reset=True).env for row in range(self.num)])
        rows.note_reset_elsewhere(range(self.num))
        load = plan(rows)
        next_twin = self.make_like_new()

        def restore() -> None:
            load()
            if self.is_movable:  # its buffers may be a pool's shared memory
                rows.move_to(self.buffers)
            rows.next_twin = next_twin
            self._make_way_for(rows)

        return restore


class TwinSavedAsRealEnvs(Twin):
    """A twin that is checkpointed by writing its state into the real envs and saving those."""

    def state_kind(self) -> str:
        return REAL_KIND

    def state_settings(self) -> Any:
        return None

    def save(self) -> Columns:
        self.wait()
        return self._real_rows_up_to_date().save()

    def plan_load(self, rows: Columns, trusted: bool) -> Restore:
        return self._plan_load_into_real_envs(lambda real: real.plan_load(rows, trusted))

    def plan_load_of_other_kind(self, layer: Any, trusted: bool) -> Restore | None:
        def plan(real: GymRows) -> Restore:
            load = real.plan_load_of_other_kind(layer, trusted)
            if load is None:
                raise StateError(
                    f"the state was saved from {layer.kind}, but this env has {REAL_KIND}"
                )
            return load

        return self._plan_load_into_real_envs(plan)
