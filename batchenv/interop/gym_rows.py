"""The backend of Gymnasium and gym envs, which it steps in one loop."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from batchenv.core.buffers import Buffers
from batchenv.core.calls import SET_STATE, slice_arguments
from batchenv.core.gym_spaces import from_gym_space
from batchenv.core.info import InfoParts
from batchenv.core.joined_spaces import join_spaces
from batchenv.core.reset import ResetRequest
from batchenv.core.row_calls import RowCall
from batchenv.core.saved import Columns, Restore, in_turn
from batchenv.core.seeds import Seed, row_seeds
from batchenv.core.snapshot import snapshot
from batchenv.core.step_options import USUAL_STEP, StepOptions
from batchenv.core.traits import Traits
from batchenv.errors import BatchEnvError, SpaceError, blame
from batchenv.interop.foreign import ForeignRows, refuse_stepping
from batchenv.interop.gym_api import GymRow, from_four_values
from batchenv.interop.gym_checkpoints import GymCheckpoints
from batchenv.interop.seen_states import SeenStates
from batchenv.system.import_paths import PROVIDERS, call_func

# The kinds of saved state. Each row's state of the first kind says which env it is of.
REAL_KIND, TWIN_KIND = "Gymnasium envs", "the accelerated "


class GymRows(ForeignRows):
    """A row for each of ``gym_envs``, which it closes with itself.

    Each row waits for its first reset, so that an adapter's reset can be that one. ``seed`` is for
    that reset, if it has no other. ``make_again(row)`` builds another env like a row's, with which
    a checkpoint is proved.
    """

    traits = Traits(counts_moves=True, can_hold=True, is_exact=True)
    can_wait = True

    def __init__(
        self,
        gym_envs: Sequence[Any],
        render_mode: str | None,
        seed: Seed,
        make_again: Callable[[int], Any] | None = None,
    ) -> None:
        self.rows = [GymRow(env, render_mode) for env in gym_envs]
        head = gym_envs[0]
        spaces = _spaces_of(head)
        ob_space = spaces.ob_space
        for row, env in enumerate(gym_envs):
            is_same = env.observation_space == head.observation_space
            if not (is_same and env.action_space == head.action_space):
                ob_space = join_spaces(ob_space, spaces.ac_space, _spaces_of(env), [row])
        super().__init__(ob_space, spaces.ac_space, len(gym_envs))
        self.has_frames = self.rows[0].render_mode == "rgb_array"
        self.checkpoints = GymCheckpoints(self.rows, make_again)
        self.steps: list[Any] = [None] * self.num  # each is found at its row's first reset
        self._first_seeds = row_seeds(seed, self.num)
        self._windows = [row for row in self.rows if row.draws_on_request]
        self._step_seconds: list[float] = []
        self._seen_states = SeenStates()
        self._make_again = make_again
        self.shortcuts: list[Any] = []  # for Atari's wrappers, each a `Shortcut` or `None`
        self.why_no_twin: str | None = None
        self.begin_waiting()

    def continue_from(self, other: Any) -> None:
        """Show what the backend ``other`` shows. The envs must be in the states of its rows."""
        buffers = other.buffers
        if other.is_movable:  # its buffers may be a pool's shared memory
            self.bind(buffers)
        else:
            for target, source in zip(self.buffers.scalars(), buffers.scalars(), strict=True):
                target[...] = source
            self._write_ob(other.build_ob(list(buffers.ob)))
            self.ob_layout.batch_writer(self.buffers.last_ob)(other.build_ob(list(buffers.last_ob)))
        self._infos = other.infos()
        self._reset_infos = {
            row: self._infos[row].pop("reset_info", {})
            for row in buffers.first.nonzero()[0].tolist()
        }
        self.never_reset = set(other.never_reset)
        self.note_reset_elsewhere(set(range(self.num)) - self.never_reset)

    def share(self, rows: range) -> GymRows:
        """Return a backend that goes on with some of the rows. This one must not move again."""
        run, make_again = slice(rows.start, rows.stop), self._make_again
        envs = [row.env for row in self.rows[run]]
        with self._without_shortcuts():
            share = GymRows(
                envs, None, self._first_seeds[run], make_again and (lambda i: make_again(rows[i]))
            )
        share.checkpoints.states = self.checkpoints.states[run]
        share.shortcuts, share.why_no_twin = self.shortcuts[run], self.why_no_twin
        share.bind(self.buffers[run])
        share._infos = self._infos[run]
        share._reset_infos = {
            x - rows.start: self._reset_infos[x] for x in self._reset_infos.keys() & rows
        }
        share.never_reset = set()
        share.steps = self.steps[run]
        return share

    def replace_env(self, row: int, env: Any) -> None:
        """Go on with ``env`` in ``row``. It is usually the row's env, under one more wrapper."""
        self.rows[row] = GymRow(env, None)
        with self._without_shortcuts():
            self.checkpoints = GymCheckpoints(self.rows, None)
            self.note_reset_elsewhere(set(range(self.num)) - self.never_reset)
        self.steps = [
            step and each.env.step for step, each in zip(self.steps, self.rows, strict=True)
        ]

    def abandon(self) -> None:
        """Drop the envs without closing them, since forks of them have taken over."""
        for layer in (layer for row in self.rows for layer in row.layers()):
            vars(layer).get("recorded_frames", []).clear()  # or `RecordVideo` would warn of them
        self.rows = []

    @contextlib.contextmanager
    def _without_shortcuts(self) -> Iterator[None]:
        """Within this, the wrappers have their own methods, and all their state."""
        with contextlib.ExitStack() as stack:
            for shortcut in filter(None, self.shortcuts):
                stack.enter_context(shortcut.set_aside())
            yield

    def describe(self) -> str:
        core = self.rows[0].layers()[-1]
        name = getattr(getattr(core, "spec", None), "id", type(core).__name__)
        return f"the real {name}{', with compiled frames' if any(self.shortcuts) else ''}"

    def notes(self) -> list[str]:
        is_worth_saying = self.why_no_twin and not any(self.shortcuts)
        return [f"No twin runs, since {self.why_no_twin}."] if is_worth_saying else []

    def note_reset_elsewhere(self, rows: Any) -> None:
        for row in rows:
            self._note_first_reset(row)

    def bind(self, buffers: Buffers) -> None:
        super().bind(buffers)
        # Memoryviews store in half of NumPy's time, and check as they do: they refuse a reward of
        # None, which NumPy takes for NaN, and a vector of another length or dtype.
        self._rews: Any = buffers.rew.data
        self._exact_rews: Any = buffers.exact_rew.data
        self._firsts = buffers.first.data
        self._truncateds = buffers.truncated.data
        self._exact_truncateds = buffers.exact_truncated.data
        is_vector = self.plain_outputs is not None and buffers.ob[0].ndim == 2
        self._vectors = [buffers.ob[0][row].data if is_vector else None for row in range(self.num)]

    # Steps.

    def step(self, actions: list[np.ndarray], options: StepOptions) -> None:
        if self._unknown:
            self._unknown.clear()
        if options.held is None:
            self._step_every_row(actions, self.steps, options)
        else:
            self._step_holding(actions, options.held, options)

    def _step_every_row(
        self, actions: list[np.ndarray], steps: list[Any], options: StepOptions
    ) -> None:
        # Copies, since an env may keep its action. Each env gets the NumPy scalar or array that
        # Gymnasium's vector envs would give it: a Python number can round differently.
        layout = self.ac_layout
        dtypes = self._ac_dtypes
        if not options.casts_actions:
            pairs = zip(actions, dtypes, strict=True)
            dtypes = [array.dtype if dtype.kind == "f" else dtype for array, dtype in pairs]
        acs: Any
        if layout.is_leaf:
            acs = actions[0].astype(dtypes[0])
        else:
            acs = layout.rows(list(map(np.ndarray.astype, actions, dtypes)), self.num)
        if self._reset_infos:
            self._reset_infos = {}
            self.buffers.first.fill(False)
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
                    ob = self._next_episode(row, ob, options)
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

    def _step_holding(
        self, actions: list[np.ndarray], held: np.ndarray, options: StepOptions
    ) -> None:
        rows = held.nonzero()[0].tolist()
        waiting = self.buffers.waiting
        reset_infos = self._reset_infos

        # A held row gets a step that gives again what it has, which keeps a test out of the loop.
        def stay(row: int, ac: Any) -> tuple[Any, float, bool, bool, Any]:
            if waiting[row]:  # in its turn, as it would be in a `SyncVectorEnv`
                self._reset_row(row, None, None)
                reset_infos[row] = self._reset_infos[row]
            ob = self._vectors[row] or self.ob_layout.build([x[row] for x in self.buffers.ob])
            return ob, self._exact_rews[row], False, False, self._infos[row]

        steps = list(self.steps)
        for row in rows:
            steps[row] = functools.partial(stay, row)
        self._step_every_row(actions, steps, options)
        for row in reset_infos.keys() & rows:
            self._firsts[row] = True
            self._reset_infos[row] = reset_infos[row]

    def _end_episode(self, row: int, ob: Any, terminated: Any, truncated: Any) -> None:
        # Before the reset, which may overwrite both in place.
        self._write_last_row(row, ob)
        info = self._infos[row]
        self._infos[row] = snapshot(info) if info else None
        self._firsts[row] = True
        self._truncateds[row] = not terminated
        self._exact_truncateds[row] = bool(truncated)

    def _next_episode(self, row: int, last_ob: Any, options: StepOptions) -> Any:
        """Return the observation to show, in a row whose episode has just ended."""
        if options is not USUAL_STEP:
            if not options.autoreset:
                self._reset_infos[row] = {}
                return last_ob
            if options.before_autoreset is not None:
                options.before_autoreset(row)
        ob, self._reset_infos[row] = self.rows[row].reset(None, None)
        return ob

    # Resets.

    def _options_of(self, request: ResetRequest) -> Any:
        return request.options

    def _reset_rows(self, seeds: Sequence[int | None], mask: np.ndarray, options: Any) -> None:
        for row in mask.nonzero()[0].tolist():
            self._reset_row(row, seeds[row], options and options[row])

    def _reset_row(self, row: int, seed: int | None, options: dict[str, Any] | None) -> None:
        if seed is None and row in self.never_reset:
            seed = self._first_seeds[row]
        try:
            ob, self._reset_infos[row] = self.rows[row].reset(seed, options)
            self._write_row(row, ob)
        except Exception as error:
            raise blame(error, row, "reset") from error
        if self.steps[row] is None:
            self._note_first_reset(row)
        if isinstance(options, dict):
            self.checkpoints.states[row].note_arguments(list(options.values()))

    def _note_first_reset(self, row: int) -> None:
        self.steps[row] = self.rows[row].direct_step()
        self.checkpoints.states[row].note_first_reset()

    # Infos, frames and calls.

    def has_no_infos(self) -> bool:
        return not (any(self._infos) or any(self._reset_infos.values()))

    def info_parts(self) -> InfoParts | None:
        if self.has_no_infos():
            return None
        of_step = {row: info for row, info in enumerate(self._infos) if info}
        return InfoParts(None, of_step, self._reset_infos)

    def render(self, row: int) -> Any:
        try:
            return snapshot(self.rows[row].render())
        except Exception as error:
            raise blame(error, row, "render") from error

    def _call(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Call each env's method, looking through its wrappers. With no arguments, the name of a
        plain attribute gives its value; ``"set_attr"`` takes names and values."""
        shares = slice_arguments(args, kwargs, self.num, range(self.num))
        refuse_stepping(method)
        targets: list[Any] = []
        for row, gym_row in enumerate(self.rows):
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
                self.checkpoints.states[row].note_arguments([*row_args, *row_kwargs.values()])
        if method == "get_state":
            for row in set(range(self.num)) - self._unknown:
                shown = [snapshot(array[row]) for array in self.buffers.arrays()]
                self._seen_states.remember(row, results[row], shown)
        return results

    def _set_states(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        shares = slice_arguments(args, kwargs, self.num, range(self.num))
        given = [[*row_args, *row_kwargs.values()] for row_args, row_kwargs in shares]
        recalled = [
            self._seen_states.recall(row, values[0]) if len(values) == 1 else None
            for row, values in enumerate(given)
        ]
        results = super()._set_states(args, kwargs)
        for row, shown in enumerate(recalled):
            if shown is not None:
                for array, value in zip(self.buffers.arrays(), shown, strict=True):
                    array[row] = snapshot(value)
                self._infos[row] = None
                self._reset_infos.pop(row, None)
                self._reset_infos.update({row: {}} if self._firsts[row] else {})
                self._unknown.discard(row)
        return results

    def call_real_envs(self, calls: Sequence[RowCall | None]) -> list[Any]:
        for shortcut in filter(None, self.shortcuts):
            shortcut.write_back()
        return [call and call_row(self.rows[row], row, call) for row, call in enumerate(calls)]

    def time_steps(self) -> list[float]:
        """Start timing the envs' own ``step``, and return each row's seconds so far."""

        def timed(row: int, step: Callable[[Any], Any], ac: Any) -> Any:
            start = time.perf_counter()
            result = step(ac)
            self._step_seconds[row] += time.perf_counter() - start
            return result

        if not self._step_seconds:
            self._step_seconds = [0.0] * self.num
            self.steps = [functools.partial(timed, *pair) for pair in enumerate(self.steps)]
        return list(self._step_seconds)

    # Checkpoints.

    def state_kind(self) -> str:
        return REAL_KIND

    def save(self) -> Columns:
        with self._without_shortcuts():
            envs = self.checkpoints.save()
        return {
            **super().save(),
            "env": envs,
            "info": snapshot(list(self._infos)),
            "reset info": [snapshot(self._reset_infos.get(row)) for row in range(self.num)],
        }

    def plan_load(self, rows: Columns, trusted: bool) -> Restore:
        with self._without_shortcuts():
            restore_envs = self.checkpoints.plan_restore(rows["env"], trusted)
        infos, reset_infos = snapshot(rows["info"]), snapshot(rows["reset info"])

        def restore() -> None:
            with self._without_shortcuts():
                restore_envs()
            self._infos = infos
            self._reset_infos = {row: x for row, x in enumerate(reset_infos) if x is not None}
            self._unknown.clear()

        return in_turn([restore, super().plan_load(rows, trusted)])

    def plan_load_of_other_kind(self, layer: Any, trusted: bool) -> Restore | None:
        if not layer.kind.startswith(TWIN_KIND):
            return None
        envs = [row.env for row in self.rows]
        rows = call_func(PROVIDERS["real state of a twin"], layer=layer, envs=envs, trusted=trusted)
        return self.plan_load(rows, trusted)

    def close(self) -> None:
        close_all([row.env for row in self.rows])


def call_row(gym_row: GymRow, row: int, call: RowCall) -> Any:
    try:
        return getattr(gym_row, call.method)(*call.args)
    except BatchEnvError as error:
        error.rows = (row,)
        raise
    except Exception as error:
        raise blame(error, row, "a method") from error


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
