"""The stages of Gymnasium's wrappers. Each keeps the real one's order of operations and dtypes."""

from __future__ import annotations

import collections
import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchenv.twins.tracing import Compiled, traced
from batchenv.twins.wrappers.stage import (
    EVERY_ROW,
    Checked,
    Observations,
    RealWrappers,
    Returned,
    Stage,
    items_of,
)


def _kind_of(space: Any) -> str:
    return type(space).__name__


class Elementwise(Observations):
    """Filtering, rescaling and casting. The real wrapper's own function takes a batch too."""

    def can_be_batched(self) -> bool:
        wrapper = self.wrappers[0]
        has_axes = _kind_of(wrapper.observation_space) != "Box" or wrapper.observation_space.shape
        return bool(has_axes) and self.are_alike("_saved_kwargs")

    def batched(self, batch: Any, index: Any) -> Any:
        return self.wrappers[0].func(batch)


class Rendering(Observations):
    """The stage of ``AddRenderObservation``. Each row's real env renders its own frame."""

    reads_env = True


class Flattening(Observations):
    def can_be_batched(self) -> bool:
        self._space = self.wrappers[0].env.observation_space
        return all(_kind_of(leaf) in ("Box", "Discrete") for leaf in _leaves_of(self._space))

    def batched(self, batch: Any, index: Any) -> Any:
        return _flattened(self._space, batch)


def _leaves_of(space: Any) -> list[Any]:
    if _kind_of(space) not in ("Dict", "Tuple"):
        return [space]
    children = space.spaces.values() if _kind_of(space) == "Dict" else space.spaces
    return [leaf for child in children for leaf in _leaves_of(child)]


def _flattened(space: Any, batch: Any) -> np.ndarray:
    kind = _kind_of(space)
    if kind == "Box":
        return np.asarray(batch, space.dtype).reshape(len(batch), -1)
    if kind == "Discrete":
        one_hot = np.zeros((len(batch), space.n), space.dtype)
        one_hot[np.arange(len(batch)), batch - space.start] = 1
        return one_hot
    children = space.spaces.items() if kind == "Dict" else enumerate(space.spaces)
    return np.concatenate([_flattened(child, batch[key]) for key, child in children], axis=1)


class Actions(Checked):
    """The stage of ``TransformAction``, which calls the user's function for each row."""

    changes_actions = True

    def act(self, actions: np.ndarray, rows: Sequence[int]) -> np.ndarray:
        if self.is_trusted:
            return self.wrappers[0].func(actions)  # type: ignore[no-any-return]
        each = [self.wrappers[row].action(actions[row]) for row in rows]
        if not all(isinstance(ac, np.ndarray | np.generic | int) for ac in each):
            raise TypeError(
                "an action is not a NumPy value, so the real env might round it differently"
            )
        taken = np.array(each)
        if self.has_batched_form:
            self.note_trial(self.wrappers[0].func(actions)[list(rows)], taken)
        if len(rows) == len(actions):
            return taken
        every = np.repeat(taken[:1], len(actions), axis=0)
        every[list(rows)] = taken
        return every


class ElementwiseActions(Actions):
    def can_be_batched(self) -> bool:
        return self.are_alike("_saved_kwargs")


class Rewards(Stage):
    def step(self, results: Returned) -> None:
        pairs = zip(results.rows, results.rewards, strict=True)
        results.rewards = [self.wrappers[row].func(reward) for row, reward in pairs]


class _Moments:
    """The ``RunningMeanStd`` of every row. Each is updated with one value at a time."""

    def __init__(self, each: list[Any]) -> None:
        self.mean = np.array([moments.mean for moments in each])
        self.var = np.array([moments.var for moments in each])
        # The real count is a Python number, so it takes the dtype of the other operand.
        self.count = np.array([moments.count for moments in each], float)
        self.count = self.count.reshape(-1, *[1] * (self.mean.ndim - 1))

    def load(self, other: _Moments) -> None:
        self.mean[...], self.var[...], self.count[...] = other.mean, other.var, other.count

    def traced(self) -> _Moments:
        """Return a view of these moments with traced arrays, for a compiled function."""
        same = copy.copy(self)
        same.mean, same.var, same.count = traced(self.mean), traced(self.var), traced(self.count)
        return same

    def update(self, values: np.ndarray, index: Any) -> None:
        mean, dtype = self.mean[index], self.mean.dtype
        before = self.count[index]
        after = before + 1
        count, total = before.astype(dtype, copy=False), after.astype(dtype, copy=False)
        delta = values - mean
        # The variance of one value is zero, or NaN if that value is not finite.
        squares = self.var[index] * count + (values - values) + np.square(delta) * count / total
        self.mean[index] = mean + delta / total
        self.var[index] = squares / total
        self.count[index] = after

    def write(self, row: int, moments: Any) -> None:
        moments.mean = self.mean[row].copy()
        moments.var = self.var[row].copy()
        moments.count = self.count[row].item()


class NormalizingObservations(Observations):
    _input: np.ndarray | None = None  # the input array of the compiled function

    def can_be_batched(self) -> bool:
        space = self.wrappers[0].env.observation_space
        is_plain = _kind_of(space) == "Box" and bool(space.shape)
        return is_plain and self.are_alike("epsilon", "_update_running_mean")

    def is_ready(self, results: Returned) -> bool:
        """Return False until the first observation has promoted the real float32 statistics."""
        each, batch = [wrapper.obs_rms for wrapper in self.wrappers], results.batch()
        dtypes = {array.dtype for moments in each for array in (moments.mean, moments.var)}
        moments = _Moments(each)
        if dtypes != {np.result_type(np.mean(np.zeros(1, batch.dtype)), moments.mean)}:
            return False
        if self._input is None:
            self._input = given = np.empty(moments.mean.shape, batch.dtype)
            self._moments = moments
            self._normalize_every_row = Compiled(
                lambda: self._normalize(moments.traced(), traced(given), EVERY_ROW)
            )
        self.load()
        return True

    def load(self) -> None:
        self._moments.load(_Moments([wrapper.obs_rms for wrapper in self.wrappers]))

    def step(self, results: Returned) -> None:
        if self._input is not None and results.batch().dtype != self._input.dtype:
            for row in range(len(self.wrappers)):
                self.write_row(row)
            self.is_trusted = self.has_batched_form = False
        super().step(results)

    def batched(self, batch: Any, index: Any) -> Any:
        if index is not EVERY_ROW or self._input is None:
            return self._normalize(self._moments, batch, index)
        self._input[...] = batch
        return self._normalize_every_row().copy()

    def _normalize(self, moments: _Moments, batch: Any, index: Any) -> Any:
        wrapper = self.wrappers[0]
        if wrapper._update_running_mean:
            moments.update(batch, index)
        deviation = np.sqrt(moments.var[index] + wrapper.epsilon)
        return ((batch - moments.mean[index]) / deviation).astype(np.float32, copy=False)

    def write_row(self, row: int) -> None:
        if self.is_trusted:
            self._moments.write(row, self.wrappers[row].obs_rms)


class NormalizingRewards(Checked):
    def __init__(self, wrappers: list[Any], twin: Any) -> None:
        super().__init__(wrappers, twin)
        self._real = RealWrappers(wrappers, twin)
        self._moments = _Moments([wrapper.return_rms for wrapper in wrappers])
        self._returns, self._rewards = np.zeros((2, len(wrappers)))
        self._terminated = np.zeros(len(wrappers), bool)
        arrays = list(map(traced, (self._returns, self._rewards, self._terminated)))
        self._normalize_every_row = Compiled(
            lambda: self._normalize(self._moments.traced(), arrays, EVERY_ROW)
        )

    def can_be_batched(self) -> bool:
        return self.are_alike("gamma", "epsilon", "_update_running_mean")

    def _load(self) -> None:
        self._moments.load(_Moments([wrapper.return_rms for wrapper in self.wrappers]))
        self._returns[...] = np.concatenate([x.discounted_reward for x in self.wrappers])

    def step(self, results: Returned) -> None:
        if self.is_trusted:
            results.rewards = items_of(self._batched(results))
        elif self.has_batched_form:
            self._load()
            batched = self._batched(results)
            self._real.step(results)
            self.note_trial(batched, np.array(results.rewards))
            self._load()
        else:
            self._real.step(results)

    def _batched(self, results: Returned) -> Any:
        index = results.index
        self._rewards[index], self._terminated[index] = results.rewards, results.terminated
        if index is EVERY_ROW:
            return self._normalize_every_row()
        arrays = [self._returns, self._rewards, self._terminated]
        return self._normalize(self._moments, arrays, index)

    def _normalize(self, moments: _Moments, arrays: list[Any], index: Any) -> Any:
        wrapper, (returns, rewards, terminated) = self.wrappers[0], arrays
        goes_on = 1 - terminated[index].astype(int)
        returns[index] = returns[index] * wrapper.gamma * goes_on + rewards[index]
        if wrapper._update_running_mean:
            moments.update(returns[index], index)
        return rewards[index] / np.sqrt(moments.var[index] + wrapper.epsilon)

    def reset(self, results: Returned, seeds: Sequence[Any], options: Sequence[Any]) -> None:
        # Some releases of Gymnasium define `reset` on this wrapper. If so, use the real one.
        if "reset" in vars(type(self.wrappers[0])):
            self.is_trusted = self.has_batched_form = False
            self._real.reset(results, seeds, options)

    def write_row(self, row: int) -> None:
        if self.is_trusted:
            self._moments.write(row, self.wrappers[row].return_rms)
            self.wrappers[row].discounted_reward = self._returns[row : row + 1].copy()


class _Observed:
    """Stands in for the env beneath a real ``FrameStackObservation``."""

    ob: Any = None

    def __init__(self, space: Any) -> None:
        self.observation_space = space

    def step(self, action: Any) -> Any:
        return self.ob, 0.0, False, False, {}

    def reset(self, **kwargs: Any) -> Any:
        return self.ob, {}


class Stacking(Checked):
    """The stage of ``FrameStackObservation``. Resets use the real wrappers, for their padding."""

    def can_be_batched(self) -> bool:
        self._inner = _Observed(self.wrappers[0].env.observation_space)
        return _kind_of(self._inner.observation_space) == "Box"

    def _load(self) -> None:
        queues = [list(wrapper.obs_queue) for wrapper in self.wrappers]
        self._stacks = np.array(queues, self._inner.observation_space.dtype)

    def step(self, results: Returned) -> None:
        if self.is_trusted:
            results.set_batch(self._batched(results))
            return
        if self.has_batched_form:
            self._load()
            batched = self._batched(results)
        self._run_real_wrappers(results, lambda wrapper: wrapper.step(None))
        if self.has_batched_form:
            self.note_trial(batched, results.batch())

    def _batched(self, results: Returned) -> np.ndarray:
        stacks = np.empty((len(results.rows), *self._stacks.shape[1:]), self._stacks.dtype)
        stacks[:, :-1] = self._stacks[results.index, 1:]
        np.copyto(stacks[:, -1], results.batch(), casting="same_kind")
        self._stacks[results.index] = stacks
        return stacks

    def reset(self, results: Returned, seeds: Sequence[Any], options: Sequence[Any]) -> None:
        self._run_real_wrappers(results, lambda wrapper: wrapper.reset())
        if self.is_trusted:
            self._stacks[results.index] = results.batch()

    def _run_real_wrappers(self, results: Returned, call: Any) -> None:
        each = []
        for row, self._inner.ob in zip(results.rows, results.each(), strict=True):
            wrapper = self.wrappers[row]
            env, wrapper.env = wrapper.env, self._inner
            try:
                each.append(call(wrapper)[0])
            finally:
                wrapper.env = env
        results.set_each(each)

    def write_row(self, row: int) -> None:
        if self.is_trusted:
            wrapper = self.wrappers[row]
            wrapper.obs_queue = collections.deque(self._stacks[row].copy(), wrapper.stack_size)
