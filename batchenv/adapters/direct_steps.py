"""A fast path for the ``step`` of a Gymnasium vector env, which uses the backend directly.

``Stepper`` drives any ``Env`` through its public methods. With a few cheap rows, those calls cost
more than the envs do. If the adapter holds an unwrapped batch of Gymnasium envs or their twin, this
module reads the backend's buffers instead. It keeps the stepper up to date, so resets, calls and
checkpoints still take the normal path.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.core.attempt import Attempt
from batchenv.core.batch import Batch, direct_batch
from batchenv.core.env import Env
from batchenv.core.stepper import Stepper
from batchenv.interop.vector_infos import same_step_infos, waiting_infos

Results = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


class DirectSteps:
    def __init__(self, stepper: Stepper, batch: Batch) -> None:
        self._stepper, self._batch = stepper, batch
        self._nobody = np.zeros(batch.num, bool)
        self._nobody_as_bytes = self._nobody.tobytes()  # comparing bytes is quicker than `any`

    @classmethod
    def over(cls, env: Env, stepper: Stepper) -> DirectSteps | None:
        batch = direct_batch(env)
        if batch is None or batch._backend.is_remote or not batch._stack_traits.is_exact:
            return None
        return cls(stepper, batch) if batch._backend.can_wait else None

    def _act(self, ac: Any, held: np.ndarray | None) -> Any:
        """Take the step, and return the backend, which the step may have replaced."""
        stepper = self._stepper
        ac, options = stepper.prepare_step(ac, held)
        stepper.undelivered = Attempt(stepper.env)
        self._batch._act(ac, options)
        stepper.undelivered.has_returned = True
        stepper.unclaimed, stepper.last_ob = self._nobody, None
        return self._batch._backend

    def step_and_wait(self, ac: Any, held: np.ndarray | None) -> Results:
        """Step in next-step mode, or with no autoreset. The rows of ``held`` are reset instead."""
        backend = self._act(ac, held)
        buffers = backend.buffers
        ob, rewards = backend.observations(True), buffers.exact_rew.copy()
        if held is not None:
            rewards[held] = 0
        if buffers.waiting.tobytes() == self._nobody_as_bytes:
            terminated, truncated = self._nobody.copy(), self._nobody.copy()
        else:
            ended = buffers.waiting.copy()
            terminated, truncated = ended > buffers.truncated, ended & buffers.exact_truncated
            self._stepper.unclaimed, self._stepper.last_ob = ended, ob
        parts = backend.info_parts()
        infos = {} if parts is None else waiting_infos(parts, held, backend.num)
        return ob, rewards, terminated, truncated, infos

    def step_and_reset(self, ac: Any) -> Results:
        """Step in same-step mode."""
        backend = self._act(ac, None)
        buffers = backend.buffers
        ob, rewards = backend.observations(True), buffers.exact_rew.copy()
        parts = backend.info_parts()
        if buffers.first.tobytes() == self._nobody_as_bytes:
            infos = {} if parts is None else waiting_infos(parts, None, backend.num)
            return ob, rewards, self._nobody.copy(), self._nobody.copy(), infos
        ended = buffers.first.copy()
        last_ob = backend.build_ob(list(buffers.last_ob))
        infos = same_step_infos(parts, ended, last_ob, self._stepper.ob_layout)
        return ob, rewards, ended > buffers.truncated, ended & buffers.exact_truncated, infos
