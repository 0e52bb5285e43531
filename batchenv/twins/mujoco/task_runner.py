"""Calls a task's methods around the physics, and puts their results in a batch's buffers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from batchenv.core.buffers import Buffers
from batchenv.core.layout import Layout
from batchenv.errors import UsageError
from batchenv.twins.mujoco.task import Columns, MujocoTask
from batchenv.twins.tracing import Compiled, traced


class TaskRunner:
    """Runs a task's methods for each step.

    ``steps`` has the length of each row's episode, which the caller increments before
    ``after_step``. The arrays that a method returns are valid until its next call.
    """

    def __init__(
        self,
        task: MujocoTask,
        buffers: Buffers,
        ob_layout: Layout,
        steps: np.ndarray,
        time_limit: int | None,
    ) -> None:
        self._task, self._buffers, self._ob_layout = task, buffers, ob_layout
        self._wrap: Callable[[np.ndarray], Any] = traced if task.is_compiled else np.asarray
        self._compile: Any = Compiled if task.is_compiled else lambda function: function
        self._steps = self._wrap(steps)
        self._time_limit = time_limit or np.iinfo(np.int64).max
        self._by_dtype: dict[np.dtype, tuple[np.ndarray, Any, Any]] = {}
        self._before_step = self._compile(task.before_step)
        self.observe: Callable[[], None] = self._compile(self._observe)
        self.position_info: Callable[[], Columns] = self._compile(task.position_info)

    def before_step(self, ac: np.ndarray) -> np.ndarray:
        """Run the task's ``before_step``, and return the controls for ``ac``."""
        if ac.dtype not in self._by_dtype:
            self._by_dtype[ac.dtype] = self._prepare_for(ac)
        actions, control, self.after_step = self._by_dtype[ac.dtype]
        actions[...] = ac
        self._before_step()
        return control()  # type: ignore[no-any-return]

    after_step: Callable[[], Columns]  # it fills in the buffers, and returns the info

    def _prepare_for(self, ac: np.ndarray) -> tuple[np.ndarray, Any, Any]:
        actions = np.empty(ac.shape, ac.dtype)
        action = self._wrap(actions)
        control = self._compile(lambda: self._task.control(action))
        return actions, control, self._compile(lambda: self._after_step(action))

    def _after_step(self, action: Any) -> Columns:
        buffers, wrap = self._buffers, self._wrap
        reward, terminated, info = self._task.outcome(action)
        for name, value in (("reward", reward), ("terminated", terminated)):
            if getattr(value, "shape", ()) not in ((), buffers.rew.shape):
                raise UsageError(
                    f"{name} must have one value for each row; got shape {value.shape}"
                )
        truncated = (self._steps >= self._time_limit) | self._task.truncated()
        wrap(buffers.exact_rew)[...] = reward
        wrap(buffers.rew)[...] = wrap(buffers.exact_rew)
        wrap(buffers.exact_truncated)[...] = truncated
        wrap(buffers.first)[...] = truncated | terminated
        wrap(buffers.truncated)[...] = np.logical_not(terminated)
        self._observe()
        return info

    def _observe(self) -> None:
        ob = self._task.observation()
        layout = self._ob_layout
        for leaf, target, value in zip(
            layout.leaves, self._buffers.ob, layout.flatten(ob), strict=True
        ):
            if isinstance(value, list | tuple):
                parts = [part.reshape(len(target), -1) for part in value]
                value = np.concatenate(parts, axis=1)
            if value.shape != target.shape:
                raise UsageError(f"{leaf.name} must have shape {target.shape}; got {value.shape}")
            self._wrap(target)[...] = value
