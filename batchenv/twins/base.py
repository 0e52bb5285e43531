"""The base of all twins. A twin and its real env are interchangeable at any step.

A family of twins steps its rows in its own fast way, and defines two more methods: ``write_row``
puts a real env in a row's state, and ``load_row`` does the opposite. Everything else follows:

- An attribute or a frame is read from the row's real env, once that has been written.
- A write or a call that the twin cannot follow *hands the batch over* to the real envs, for good.
- A checkpoint of real envs is restored into the real envs, and the twin then loads from those.

The trap is a reference that the caller keeps, which would see the real env stand still. So reading
anything that can change, such as MuJoCo's ``data``, hands the batch over too.
"""

from __future__ import annotations

import contextlib
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from batchenv.core.backend import Backend
from batchenv.core.calls import SET_PARAMS, slice_arguments
from batchenv.core.reset import ResetRequest
from batchenv.core.row_calls import RowCall
from batchenv.core.saved import Columns, Restore, StateError, in_turn
from batchenv.core.snapshot import IMMUTABLE, same, snapshot
from batchenv.core.step_options import StepOptions
from batchenv.core.traits import Traits
from batchenv.errors import BatchEnvError, UsageError, blame
from batchenv.interop.foreign import refuse_stepping
from batchenv.interop.gym_api import GymRow
from batchenv.interop.gym_rows import REAL_KIND, TWIN_KIND, GymRows, call_row
from batchenv.interop.isolation import is_immutable
from batchenv.twins.harmless_calls import DESCRIPTIONS, changes_nothing, name_read_by
from batchenv.twins.real_envs import NoTwinError, RealEnvs

_log = logging.getLogger("batchenv")

PARAM_CALLS = ("get_params", "get_next_params", "set_params", "check_params")
# A twin need not compare these with the constructor's, when it loads from a real env.
NOT_RULES = (*DESCRIPTIONS, "_np_random", "_np_random_seed", "_ezpickle_args", "_ezpickle_kwargs")
_UNKNOWN_SEED = -1  # as Gymnasium marks it


class Twin(Backend):
    """A family calls ``_begin`` at the end of its constructor."""

    traits = Traits(counts_moves=True, can_hold=True, is_exact=True)
    can_wait = True
    own_arguments: ClassVar[tuple[str, ...]] = ()  # of `make`, which the real env does not take
    # The attributes of the real env that `write_row` sets, and its methods that change nothing.
    state_names: Sequence[str] = ()
    pure_methods: Sequence[str] = ()
    params: Any = None  # an object with the methods of `PARAM_CALLS`, if the rows have parameters

    obstacle: str | None = None  # why it cannot take another step, if that is so
    is_lifted = False  # if so, the `LiftedTwin` above it hands over in its place

    # What a family defines.

    def write_row(self, row: int, core: Any) -> None:
        """Put a real env in the state of ``row``. The base sets its generator and time limit."""
        raise NotImplementedError

    def load_row(self, row: int, core: Any, steps: int, info: Mapping[str, Any]) -> None:
        """Put ``row`` in the state of a real env, whose last step returned ``info``."""
        raise NotImplementedError

    def has_state_of(self, core: Any, row: int) -> bool:
        """Return whether what the observations do not show of ``row`` is as in a real env."""
        return True

    def steps_of(self, row: int) -> int:
        """Return how many steps the row's episode has had."""
        raise NotImplementedError

    def generator_state(self, row: int) -> Mapping[str, Any]:
        raise NotImplementedError

    def set_generator_state(self, row: int, state: Mapping[str, Any]) -> None:
        raise NotImplementedError

    def why_real_envs_cannot_follow(self) -> str | None:
        """Return the reason, if the rows have been given parameters that no real env can take."""
        return None

    def why_not_to_step(self, casts_actions: bool) -> str | None:
        """Return the reason, if the real envs must take the next step."""
        return self.obstacle

    def make_like_new(self) -> Twin:
        """Return a new twin of the same real envs, with their own parameters."""
        raise NotImplementedError

    def release(self) -> None:
        """Free what the twin holds, but not the real envs."""

    # Steps and resets.

    def _begin(self, real: RealEnvs, seeds: Sequence[int | None]) -> None:
        self.real = real
        self.has_frames = real.render_mode == "rgb_array"
        self._first_seeds = list(seeds)
        self._seeds = [_UNKNOWN_SEED if seed is None else seed for seed in seeds]
        self._written_at: dict[int, int] = {}  # by row: the count of moves when it was written
        # The state arrays that the caller has read since the last move, each with a copy.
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
        self.has_pending_rows = bool(self._lent)  # so that `wait` is called before the next move

    def close(self) -> None:
        self.release()
        self.real.close()

    def describe(self) -> str:
        return f"the twin of {self.real.name}"

    # Under lifted wrappers.

    def adopt(self, bases: dict[int, GymRow]) -> None:
        """Stand for these envs, which a user has made. A new twin then draws as they would."""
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
        """These rows now wait for their resets. A wrapper may have ended their episodes."""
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
        """Return the real env of ``row``, in the row's present state."""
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
            if self.progress.is_whole:  # or else the step that is under way may yet reset it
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
        """Return whether any env with the row's arguments would answer ``call`` alike."""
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
        """Return whether ``call`` reads plain data that the real env's next step would replace."""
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
        """Have the real envs go on from here in the twin's place, and return their backend."""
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
        """Hand over at the start of a step, in which nothing has moved yet."""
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
        """The real envs have one backend for good, so that their checkpoints are proved once."""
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
        """Put every row in the state of its real env. Return False if the twin cannot follow
        one."""
        if not self.load_rows(rows):
            return False
        self.continue_from(rows)
        self.has_pending_rows = rows.has_pending_rows
        return True

    def load_rows(self, rows: GymRows) -> bool:
        """Do as ``load_from`` does, but leave the buffers alone."""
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
                return False  # the env has been put in a state that none of its steps leads to
            if not self.has_state_of(core, row):
                return False
            self._seeds[row] = core.np_random_seed
        self.never_reset.clear()
        self._written_at.clear()
        return True

    def continue_from(self, rows: GymRows) -> None:
        """Show what ``rows`` show."""
        self.bind(rows.buffers)

    def _has_first_rules(self, row: int, gym_row: GymRow) -> bool:
        """Return whether the env's settings, such as its gravity, are still its constructor's."""
        limits = [limit._max_episode_steps for limit in time_limits_of(gym_row)]
        if limits != ([] if self.real.time_limit is None else [self.real.time_limit]):
            return False
        if not self.real.varies:
            return self.has_same_rules(gym_row.env.unwrapped, self.real.core)
        with self.real.make(row) as fresh:
            return self.has_same_rules(gym_row.env.unwrapped, fresh.unwrapped)

    def has_same_rules(self, core: Any, fresh: Any) -> bool:
        own, first = vars(core), vars(fresh)
        if any(callable(own[name]) for name in own.keys() - first.keys()):
            return False
        names = first.keys() - {*self.state_names, *NOT_RULES}
        # An attribute that starts as None, and comes to hold an object, is a window or a picture.
        rules = [name for name in names if first[name] is not None or _is_data(own.get(name))]
        return all(same(own.get(name), first[name]) for name in rules)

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
    """A checkpoint of these rows is that of their real envs, once those have been written."""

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
                raise StateError(f"the state is of {layer.kind}, and this env is of {REAL_KIND}")
            return load

        return self._plan_load_into_real_envs(plan)


class HandedOverRows(GymRows):
    """Real envs that have taken a twin's place.

    After a checkpoint of real envs has been restored, they stand in only until the next step, since
    they have the infos of the last one. ``next_twin`` then loads from them, and takes over again.
    """

    next_twin: Twin | None = None

    def __init__(self, envs: list[Any], real: RealEnvs, seeds: list[int | None]) -> None:
        super().__init__(envs, None, seeds, real.make_again)
        self._real = real

    def give_back(self) -> Twin | None:
        """Have the twin take over again, and return it, if it can."""
        twin, self.next_twin = self.next_twin, None
        if twin is None:
            return None
        if not twin.load_from(self):
            _log.info("the twin of %s cannot follow the restored envs", self._real.name)
            self.why_no_twin = "it cannot follow the restored envs"
            twin.release()
            return None
        self.replace_with(twin)
        return twin

    def step(self, actions: list[np.ndarray], options: StepOptions) -> None:
        if self.next_twin is not None:
            keeps_infos = options.held is not None and (options.held & ~self.buffers.waiting).any()
            if not keeps_infos and (twin := self.give_back()) is not None:
                twin.step(actions, options)
                return
        super().step(actions, options)

    def call(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        twin = self.next_twin
        if twin is not None and twin.params is not None and method in PARAM_CALLS:
            if method == SET_PARAMS or method == "get_params":
                twin = self.give_back()
            if twin is not None:
                return twin.call(method, args, kwargs)
        is_call = args or kwargs or callable(self.rows[0].peek(method))
        if method == "set_attr" or self.rows[0].has_attribute(method):
            self._note(
                RowCall("call", (method, (), {})) if is_call else RowCall("peek", (method,)), 0
            )
        return super().call(method, args, kwargs)

    def call_real_envs(self, calls: Sequence[RowCall | None]) -> list[Any]:
        for row, call in enumerate(calls):
            if call is not None:
                self._note(call, row)
        return super().call_real_envs(calls)

    def _note(self, call: RowCall, row: int) -> None:
        """Give the twin up if the caller may keep a reference into a real env."""
        twin = self.next_twin
        if twin is not None and not changes_nothing(call, self.rows[row], twin.pure_methods):
            self.keep_for_good()

    def keep_for_good(self) -> None:
        """Give up the twin that was to take over again, if there is one."""
        twin, self.next_twin = self.next_twin, None
        if twin is not None:
            twin.release()

    def close(self) -> None:
        self.keep_for_good()
        super().close()
        if self._real.owns_sample:
            self._real.sample.env.close()


def _is_data(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_data, value))
    return type(value) in IMMUTABLE or type(value) is np.ndarray or inspect.isroutine(value)


def time_limits_of(gym_row: GymRow) -> list[Any]:
    return [layer for layer in gym_row.layers() if type(layer).__name__ == "TimeLimit"]
