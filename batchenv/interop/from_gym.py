"""Steps Gymnasium and gym envs in one loop, into preallocated arrays."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from batchenv.core.concat import expect_same_spaces, out_of_step
from batchenv.core.env import Idling, idling_of, slice_arguments
from batchenv.core.info import FrameLease, LazyInfo
from batchenv.core.seeds import Seed, row_seeds
from batchenv.core.snapshot import snapshot
from batchenv.core.source import Buffers, Source
from batchenv.errors import BatchEnvError, SpaceError, UsageError, blame
from batchenv.interop.gym_api import GymRow, from_four_values
from batchenv.interop.spaces import from_gym_space

# A callmethod that takes, for each row, a function of its `GymRow`, or None to leave it alone.
VISIT = "batchenv: visit"
# A callmethod that starts timing the envs' own `step`, and gives each row's seconds so far.
TIME_STEPS = "batchenv: time steps"


class GymBatch(Source):
    """A row for each of ``gym_envs``, which it resets now and closes with itself."""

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
        self._ac_dtypes = [leaf.dtype for leaf in self._check.layout.leaves]
        self._infos: list[Any] = [{}] * self.num
        self._reset_infos: dict[int, dict[str, Any]] = {}  # of the rows that are flagged `first`
        self._moment: FrameLease | None = None
        for row, row_seed in enumerate(row_seeds(seed, self.num)):
            self._reset_row(row, row_seed, None)
        self._steps = [row.direct_step() for row in self._rows]
        self._step_seconds: list[float] = []
        self._open_episodes()

    def _bind(self, buffers: Buffers) -> None:
        super()._bind(buffers)
        self._write_ob = self._ob_layout.row_writer(buffers.ob)
        self._write_last_ob = self._ob_layout.row_writer(buffers.last_ob)
        # Memoryviews store in half of NumPy's time, and check as they do: they refuse a reward of
        # None, which NumPy takes for NaN, and a vector of another length or dtype.
        self._rews: Any = buffers.rew.data
        self._firsts, self._truncateds = buffers.first.data, buffers.truncated.data
        is_vector = self._is_tensor and buffers.ob[0].ndim == 2
        self._vectors = [buffers.ob[0][row].data if is_vector else None for row in range(self.num)]

    def _settle(self) -> None:
        raise out_of_step()

    def _advance(self, actions: list[np.ndarray]) -> None:
        if self._unsettled:
            self._settle()
        # Copies, since an env may keep its action. Each env gets the NumPy scalar or array that
        # Gymnasium's vector envs would give it: a Python number can round differently.
        layout = self._check.layout
        acs: Any
        if layout.is_leaf:
            acs = actions[0].astype(self._ac_dtypes[0])
        else:
            acs = layout.rows(list(map(np.ndarray.astype, actions, self._ac_dtypes)), self.num)
        self._unsettled = True
        if self._moment is not None:
            self._end_moment()
        if self._reset_infos:
            self._reset_infos, self._is_as_made = {}, False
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
                    self._write_ob(row, ob)
                else:
                    try:
                        vector[:] = ob
                    except (TypeError, ValueError, NotImplementedError):
                        self._write_ob(row, ob)
                row += 1
        except Exception as error:
            raise blame(error, row, call) from error
        self._unsettled = False
        for window in self._windows:
            window.render()

    def _idling(self) -> Idling:
        return idling_of(self)

    def _act_except(self, ac: Any, held: np.ndarray) -> None:
        steps, reset_infos = self._steps, self._reset_infos
        rows, layout = held.nonzero()[0].tolist(), self._ob_layout
        self._steps = list(steps)
        for row in rows:  # each gives again what it has, which keeps a test out of the loop
            ob = layout.build([array[row] for array in self._buffers.ob])
            again = ob, self._rews[row], False, False, self._infos[row]
            self._steps[row] = lambda _, again=again: again  # type: ignore[misc]
        try:
            self.act(ac)
        finally:
            self._steps = steps
        for row in rows:
            self._firsts[row], self._reset_infos[row] = True, reset_infos[row]

    def _end_episode(self, row: int, ob: Any, truncated: bool) -> None:
        # Before the reset, which may overwrite both in place.
        self._write_last_ob(row, ob)
        info = self._infos[row]
        self._infos[row] = snapshot(info) if info else None
        self._firsts[row] = True
        self._truncateds[row] = truncated

    def _reset_row(self, row: int, seed: int | None, options: dict[str, Any] | None) -> None:
        try:
            ob, self._reset_infos[row] = self._rows[row].reset(seed, options)
            self._write_ob(row, ob)
        except Exception as error:
            raise blame(error, row, "reset") from error

    def _end_moment(self) -> None:
        if self._moment is not None:
            self._moment.over = True
        self._moment = None

    def _has_no_infos(self) -> bool:
        return not (any(self._infos) or any(self._reset_infos.values()))

    def get_info(self) -> list[dict[str, Any]]:
        if self._unsettled:
            self._settle()
        infos: list[Any] = [snapshot(dict(info)) if info else {} for info in self._infos]
        for row, reset_info in self._reset_infos.items():
            infos[row]["reset_info"] = snapshot(reset_info)
        if self._rows[0].render_mode != "rgb_array":
            return infos
        self._moment = moment = self._moment or FrameLease()
        return [
            LazyInfo(info, functools.partial(self._render, row), moment)
            for row, info in enumerate(infos)
        ]

    def _render(self, row: int) -> Any:
        try:
            return snapshot(self._rows[row].render())
        except Exception as error:
            raise blame(error, row, "render") from error

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        """Call each env's method, looking through its wrappers. With no arguments, the name of a
        plain attribute gives its value; ``"set_attr"`` takes names and values."""
        shares = slice_arguments(args, kwargs, self.num, range(self.num))
        if method == "restart" and len(args) + len(kwargs) > 1:
            return self.restart(*args, **kwargs)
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
        if self._unsettled and not all(mask):
            self._settle()
        self._end_moment()
        self._unsettled, self._is_as_made = True, False
        for row in np.flatnonzero(mask).tolist():
            # At a boundary the stored info is of the episode before the one that ends here.
            self._infos[row] = {} if row in self._reset_infos else snapshot(self._infos[row])
            self._buffers.cut_short(row)
            self._reset_row(row, seeds[row], None if options is None else options[row])
        self._unsettled = False
        return [None] * self.num

    def _release(self) -> None:
        self._end_moment()
        self._unsettled = True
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
