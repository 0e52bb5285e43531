"""Steps Gymnasium and gym envs in one loop, into preallocated arrays."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from batchenv.core.calls import slice_arguments
from batchenv.core.concat import expect_same_spaces
from batchenv.core.reset import ResetRequest
from batchenv.core.seeds import Seed, row_seeds
from batchenv.core.snapshot import snapshot
from batchenv.core.source import Buffers
from batchenv.core.traits import Traits
from batchenv.errors import BatchEnvError, SpaceError, UsageError, blame
from batchenv.interop.foreign import ForeignBatch
from batchenv.interop.gym_api import GymRow, from_four_values
from batchenv.interop.spaces import from_gym_space

# A callmethod that takes, for each row, a function of its `GymRow`, or None to leave it alone.
VISIT = "batchenv: visit"
# A callmethod that starts timing the envs' own `step`, and gives each row's seconds so far.
TIME_STEPS = "batchenv: time steps"


class GymBatch(ForeignBatch, changes=()):
    """A row for each of ``gym_envs``, which it resets now and closes with itself."""

    _stack_traits = Traits(counts_moves=True, can_hold=True)

    def __init__(
        self, gym_envs: Sequence[Any], render_mode: str | None, seed: Seed, copy: bool
    ) -> None:
        self._rows = [GymRow(env, render_mode) for env in gym_envs]
        head = gym_envs[0]
        spaces = _spaces_of(head)
        for row, env in enumerate(gym_envs):
            if (env.observation_space, env.action_space) != (
                head.observation_space,
                head.action_space,
            ):
                expect_same_spaces(spaces, _spaces_of(env), [row])
        super().__init__(spaces.ob_space, spaces.ac_space, len(gym_envs), copy)
        self._windows = [row for row in self._rows if row.draws_on_request]
        self._has_frames = self._rows[0].render_mode == "rgb_array"
        self._open(row_seeds(seed, self.num))
        self._steps = [row.direct_step() for row in self._rows]
        self._step_seconds: list[float] = []

    def _bind(self, buffers: Buffers) -> None:
        super()._bind(buffers)
        # Memoryviews store in half of NumPy's time, and check as they do: they refuse a reward of
        # None, which NumPy takes for NaN, and a vector of another length or dtype.
        self._rews: Any = buffers.rew.data
        self._firsts, self._truncateds = buffers.first.data, buffers.truncated.data
        is_vector = self._is_tensor and buffers.ob[0].ndim == 2
        self._vectors = [buffers.ob[0][row].data if is_vector else None for row in range(self.num)]

    def _step(self, actions: list[np.ndarray]) -> None:
        # Copies, since an env may keep its action. Each env gets the NumPy scalar or array that
        # Gymnasium's vector envs would give it: a Python number can round differently.
        layout = self._check.layout
        acs: Any
        if layout.is_leaf:
            acs = actions[0].astype(self._ac_dtypes[0])
        else:
            acs = layout.rows(list(map(np.ndarray.astype, actions, self._ac_dtypes)), self.num)
        if self._reset_infos:
            self._reset_infos = {}
            self._buffers.first.fill(False)
        rews, infos = self._rews, self._infos
        row, call = 0, "step"
        try:
            # Not strict: an array signals its end by raising, which is slow.
            for step, ac, vector in zip(self._steps, acs, self._vectors):  # noqa: B905
                result = step(ac)
                try:
                    ob, rews[row], terminated, truncated, infos[row] = result
                except (TypeError, ValueError):
                    ob, rews[row], terminated, truncated, infos[row] = _mend(result)
                if terminated or truncated:
                    self._end_episode(row, ob, not terminated)
                    call = "reset"
                    ob, self._reset_infos[row] = self._rows[row].reset(None, None)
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
        steps, reset_infos = self._steps, self._reset_infos
        rows = held.nonzero()[0].tolist()
        # A held row gets a step that gives again what it has, which keeps a test out of the loop.
        self._steps = list(steps)
        for row in rows:
            ob = self._ob_layout.build([array[row] for array in self._buffers.ob])
            again = ob, self._rews[row], False, False, self._infos[row]
            self._steps[row] = lambda _, again=again: again  # type: ignore[misc]
        try:
            self._step(actions)
        finally:
            self._steps = steps
        for row in reset_infos.keys() & rows:
            self._firsts[row] = True
            self._reset_infos[row] = reset_infos[row]

    def _end_episode(self, row: int, ob: Any, truncated: bool) -> None:
        # Before the reset, which may overwrite both in place.
        self._write_last_row(row, ob)
        info = self._infos[row]
        self._infos[row] = snapshot(info) if info else None
        self._firsts[row] = True
        self._truncateds[row] = truncated

    def _options_of(self, request: ResetRequest) -> Any:
        return request.options

    def _reset_rows(self, seeds: Sequence[int | None], mask: np.ndarray, options: Any) -> None:
        for row in mask.nonzero()[0].tolist():
            try:
                ob, self._reset_infos[row] = self._rows[row].reset(
                    seeds[row], options and options[row]
                )
                self._write_row(row, ob)
            except Exception as error:
                raise blame(error, row, "reset") from error

    def _has_no_infos(self) -> bool:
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
        if method == TIME_STEPS:
            return self._time_steps()
        refuse_stepping(method)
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
        return results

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
        return super().restart(seeds, mask, () if options is None else options)

    def _release(self) -> None:
        super()._release()
        close_all([row.env for row in self._rows])


class FromGymEnv(GymBatch):
    """One Gymnasium or gym env as a batch of one row.

    With ``render_mode="rgb_array"``, each info has the current frame under ``"rgb"``.

    >>> import gymnasium
    >>> FromGymEnv(gymnasium.make("FrozenLake-v1"), seed=0).observe()
    (array([0.], dtype=float32), array([0]), array([ True]))
    """

    def __init__(
        self, gym_env: Any, render_mode: str | None = None, seed: Seed = None, *, copy: bool = True
    ) -> None:
        super().__init__([gym_env], render_mode, seed, copy)
        self.gym_env = gym_env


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
