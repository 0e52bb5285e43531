"""Adapts the parts of a pool to EnvPool's ``send`` and ``recv``."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchenv import types_np
from batchenv.adapters.next_step import NextStepper
from batchenv.checkpoints.adapters import Adapter
from batchenv.core.concat import ConcatEnv
from batchenv.core.env import Env, expect_env
from batchenv.core.gym_spaces import to_gym_space
from batchenv.core.joined_spaces import join_spaces
from batchenv.core.layout import ActionCheck
from batchenv.core.saved import Columns, Restore, StateError, in_turn
from batchenv.core.snapshot import snapshot
from batchenv.errors import BatchEnvError, UsageError, name_rows, whole_number
from batchenv.pool.env import PoolEnv
from batchenv.pool.readiness import ready
from batchenv.system.extras import require
from batchenv.system.import_paths import find_func
from batchenv.system.interrupts import Uninterrupted

_Batch = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


class _PartState:
    """One part of the pool, and its state between ``send`` and ``recv``."""

    def __init__(self, env: Env, start: int) -> None:
        self.env = env
        self.stepper = NextStepper(
            env, "Give each part one row, or step the parts by batchenv.ready"
        )
        self.ids = np.arange(start, start + env.num, dtype=np.int32)
        self.elapsed = np.zeros(env.num, np.int32)
        self.ended = np.zeros(env.num, bool)
        self.is_fresh = False  # reset, and not yet received
        self.result: tuple[Any, ...] | None = None  # kept, in case another part of its batch fails

    def send(self, ac: Any) -> None:
        self.stepper.start_except(ac, self.ended)

    def infos(self) -> list[dict[str, Any]]:
        infos = self.stepper.infos()
        opening = [info.pop("reset_info", {}) for info in infos]
        return [(info if self.elapsed[row] else opening[row]) for row, info in enumerate(infos)]

    def recv(self) -> tuple[Any, ...]:
        stepper, num = self.stepper, self.env.num
        if self.is_fresh:
            ob = stepper.deliver(stepper.reset()[0])
            self.is_fresh = False
            self.ended = np.zeros(num, bool)
            self.elapsed = np.zeros(num, np.int32)
            return ob, np.zeros(num, np.float32), self.ended, self.ended, self.ids, self.elapsed
        step = stepper.deliver(stepper.finish_except(self.ended))
        self.elapsed = np.where(self.ended, 0, self.elapsed + 1)
        self.ended = step.ended
        stepper.keep_ended(step)
        ob = stepper.where(step.ended, step.last_ob, step.ob) if step.rows else step.ob
        return ob, step.rew, step.terminated, step.truncated, self.ids, self.elapsed


class ToEnvPool(Adapter):
    """EnvPool's asynchronous interface, with Gymnasium-style results and next-step autoreset.

    Args:
        env: A ``PoolEnv`` or ``RayEnv``; or a list of its parts, each wrapped as you like.
        batch_size: How many rows ``recv`` returns. It must be a whole number of equal-sized parts.
            The default is all the rows.

    Each ``info`` has ``"env_id"``, the rows of this batch, and ``"elapsed_step"``.

    >>> import batchenv
    >>> with ToEnvPool(batchenv.make("CartPole-v1", 8, workers=4), batch_size=4) as envs:
    ...     envs.async_reset()
    ...     for _ in range(10):
    ...         ob, rew, terminated, truncated, info = envs.recv()
    ...         envs.send((ob[:, 3] > 0).astype(int), info["env_id"])
    """

    def __init__(self, env: Env | Sequence[Env], batch_size: int | None = None) -> None:
        is_list = isinstance(env, list | tuple) and len(env) > 0
        self._owned: list[Any] = list(env) if is_list else [env]  # type: ignore[arg-type]
        parts = env.parts if isinstance(env, PoolEnv) else self._owned
        for part in parts:
            expect_env(part, "env, or each of its parts,")
        *starts, self.num_envs = itertools.accumulate([0, *(part.num for part in parts)])
        self.ob_space, self.ac_space = parts[0].ob_space, parts[0].ac_space
        for part, start in zip(parts, starts, strict=True):
            rows = range(start, start + part.num)
            self.ob_space = join_spaces(self.ob_space, self.ac_space, part, rows)
        self.batch_size = self.num_envs if batch_size is None else batch_size
        self._parts_per_batch = _parts_per_batch(
            whole_number("batch_size", self.batch_size, 1), parts
        )
        self._states = [_PartState(part, start) for part, start in zip(parts, starts, strict=True)]
        self._state_of_row = [state for state in self._states for _ in state.ids]
        self._sent: dict[Env, _PartState] = {}
        self._received: list[_PartState] = []
        self._taken: _Batch | None = None  # kept until it is returned, in case of Ctrl-C
        self._has_started = False
        self._wait_for_jax: Callable[[], None] = lambda: None
        self._checks: dict[int, ActionCheck] = {}
        self._reals = max(part._stack_traits.reals for part in parts)
        self._adapt(self._owned[0] if len(self._owned) == 1 else ConcatEnv(self._owned))

    @property
    def observation_space(self) -> Any:
        """The observation space of a single row, as in EnvPool."""
        return to_gym_space(self.ob_space, require("gymnasium.spaces", "observation_space"))

    @property
    def action_space(self) -> Any:
        """The action space of a single row, as in EnvPool."""
        return to_gym_space(self.ac_space, require("gymnasium.spaces", "action_space"))

    def async_reset(self) -> None:
        """Start an episode in every row. ``recv`` then returns the first observations."""
        self._wait_for_jax()
        for state in self._states:
            state.is_fresh = True
            state.result = None
            self._sent[state.env] = state
        self._has_started = True
        self._taken = None

    def recv(self) -> _Batch:
        """Return ``(ob, rew, terminated, truncated, info)`` for ``batch_size`` finished rows.

        These are the rows that have waited longest. The step after the end of an episode returns
        the first observation of the next.
        """
        if self._taken is None:
            states = self._finished()
            with Uninterrupted():
                self._taken = self._take(states)
        batch, self._taken = self._taken, None
        return batch

    def _finished(self) -> list[_PartState]:
        if len(self._sent) < self._parts_per_batch:
            fix = "send actions for the rows received" if self._has_started else "call async_reset"
            raise UsageError(f"recv would wait forever, since too few rows are stepping; {fix}")
        # `_sent` is in the order of sending, so the part that has waited longest comes first.
        finished = set(ready(self._sent, self._parts_per_batch))
        states = [state for env, state in self._sent.items() if env in finished]
        return sorted(states[: self._parts_per_batch], key=lambda state: int(state.ids[0]))

    def _take(self, states: list[_PartState]) -> _Batch:
        for state in states:
            state.result = state.result or state.recv()
        obs, *others = zip(*(state.result or () for state in states), strict=True)
        rew, terminated, truncated, ids, elapsed = map(np.concatenate, others)
        for state in states:
            del self._sent[state.env]
            state.result = None
        self._received = states
        info = {"env_id": ids, "elapsed_step": elapsed}
        return types_np.concat(obs), rew, terminated, truncated, info

    def get_info(self) -> list[dict[str, Any]]:
        """Return the envs' own infos for the rows of the last ``recv``. Call before ``send``."""
        if not self._received or any(state.env in self._sent for state in self._received):
            raise UsageError("call get_info after recv and before send")
        return [info for state in self._received for info in state.infos()]

    def send(self, action: Any, env_id: Any = None) -> None:
        """Start a step of the rows ``env_id``, or of all rows, and return at once.

        The rows must make up whole parts that ``recv`` has returned.
        """
        if env_id is None and isinstance(action, dict) and action.keys() == {"action", "env_id"}:
            action, env_id = action["action"], action["env_id"]  # EnvPool's other form
        ids = np.arange(self.num_envs) if env_id is None else np.asarray(env_id)
        places = self._places(ids)
        if len(ids) not in self._checks:
            self._checks[len(ids)] = ActionCheck(self.ac_space, len(ids), self._reals)
        check = self._checks[len(ids)]
        try:
            leaves = check(action)
        except BatchEnvError as error:
            error.rows = tuple(int(ids[row]) for row in error.rows)
            raise
        with Uninterrupted():
            for state, where in places.items():
                state.send(check.layout.build([leaf[where] for leaf in leaves]))
                self._sent[state.env] = state

    def _places(self, ids: np.ndarray) -> dict[_PartState, list[int]]:
        """Return the positions in ``ids`` of each part's rows."""
        is_list = ids.ndim == 1 and ids.dtype.kind in "iu"
        place = {row: index for index, row in enumerate(ids.tolist() if is_list else [])}
        if not place or len(place) < len(ids) or min(place) < 0 or max(place) >= self.num_envs:
            raise UsageError(
                f"env_id must list different rows from 0 to {self.num_envs - 1}; got {ids!r}"
            )
        places = {}
        for state in dict.fromkeys(self._state_of_row[row] for row in place):
            rows = state.ids.tolist()
            is_kept = self._taken is not None and state in self._received
            if state.env in self._sent or is_kept or not self._has_started:
                raise UsageError(
                    "these rows have not been received; call recv, and pass the env_id that it "
                    "returns",
                    rows,
                )
            if missing := [row for row in rows if row not in place]:
                raise UsageError(
                    f"{name_rows(rows)} step together, but env_id lacks {name_rows(missing)}; "
                    "pass the env_id that recv returned"
                )
            places[state] = [place[row] for row in rows]
        return places

    def step(self, action: Any, env_id: Any = None) -> _Batch:
        """Call ``send``, and return the result of ``recv``."""
        self.send(action, env_id)
        return self.recv()

    def reset(self) -> tuple[Any, dict[str, Any]]:
        """Call ``async_reset``, and return the ``ob`` and ``info`` of one ``recv``."""
        self.async_reset()
        ob, *_, info = self.recv()
        return ob, info

    def xla(self) -> tuple[Any, Any, Any, Any]:
        """Return ``(handle, recv, send, step)`` for use inside JAX, as EnvPool's ``xla`` does."""
        functions = find_func("batchenv.adapters.jax.envpool_xla:XlaFunctions")
        self._wait_for_jax = find_func("batchenv.adapters.jax.host:wait_for_running_calls")
        return functions(self).as_envpool_has_them()  # type: ignore[no-any-return]

    def _is_between_steps(self) -> bool:
        return self._taken is None

    def _save_adapter(self) -> Columns:
        """Return the state. Steps in progress are finished first, and kept for ``recv``."""
        for state in self._sent.values():
            if not state.is_fresh:
                state.result = state.result or state.recv()
        order = [self._states.index(state) for state in self._sent.values()]
        parts = [
            (state.stepper.save(), state.elapsed, state.ended, state.is_fresh, state.result)
            for state in self._states
        ]
        whole = snapshot((parts, order, self._has_started))
        return {"envpool": [whole] * self.num_envs, "row": np.arange(self.num_envs)}

    def _plan_load_adapter(self, rows: Columns) -> Restore:
        parts, order, has_started = snapshot(rows.get("envpool", [([], [], False)])[0])
        has_same_parts = [len(part[1]) for part in parts] == [x.env.num for x in self._states]
        if not (has_same_parts and np.array_equal(rows["row"], np.arange(self.num_envs))):
            raise StateError(
                "a ToEnvPool can load only a state that a ToEnvPool with the same parts saved"
            )
        pairs = list(zip(self._states, parts, strict=True))

        def restore() -> None:
            for state, (_, *values) in pairs:
                state.elapsed, state.ended, state.is_fresh, state.result = values
            self._sent = {self._states[index].env: self._states[index] for index in order}
            self._received = []
            self._taken = None
            self._has_started = has_started

        return in_turn([*(state.stepper.plan_load(part[0]) for state, part in pairs), restore])

    def close(self) -> None:
        self._wait_for_jax()
        with contextlib.ExitStack() as stack:
            for env in self._owned:
                stack.callback(env.close)

    def __len__(self) -> int:
        return self.num_envs  # type: ignore[no-any-return]

    def __enter__(self) -> ToEnvPool:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _parts_per_batch(batch_size: int, parts: Sequence[Env]) -> int:
    sizes = [part.num for part in parts]
    if batch_size == sum(sizes):
        return len(parts)
    if batch_size > sum(sizes) or batch_size % sizes[0] or len(set(sizes)) > 1:
        raise UsageError(
            f"batch_size must be all {sum(sizes)} rows, or a whole number of equal parts; got "
            f"{batch_size} for parts of {sizes}. Choose workers= (on Ray, hosts=) to divide "
            "num, and wrap the parts rather than the pool"
        )
    return batch_size // sizes[0]
