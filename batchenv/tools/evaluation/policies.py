"""Turns what the user gives ``evaluate`` as a policy into a function of ``ob`` and ``first``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from batchenv.adapters.zero_based import shifts
from batchenv.core.env import Env
from batchenv.core.policy import told_of_first


def as_function(policy: Any, env: Env) -> Callable[[Any, np.ndarray], Any]:
    is_sb3 = hasattr(policy, "predict") and hasattr(policy, "observation_space")
    return _ModelPolicy(policy, env) if is_sb3 else told_of_first(policy)


class _ModelPolicy:
    """Asks a model of Stable-Baselines3 for its deterministic actions, as ``evaluate_policy`` does.

    The model gets observations as it did in training: with ``ToSB3VecEnv``'s shift of a
    ``Discrete`` that does not start at 0, and with the statistics of its ``VecNormalize``, if it
    has one.
    """

    def __init__(self, model: Any, env: Env) -> None:
        self._model = model
        self._memory = None  # of a recurrent model
        self._normalizer = getattr(model, "get_vec_normalize_env", lambda: None)()
        self._ob_shifts = shifts(env.ob_space, "observation", np.subtract)
        self._ac_shifts = shifts(env.ac_space, "action", np.add)

    def __call__(self, ob: Any, first: np.ndarray) -> Any:
        if self._ob_shifts is not None:
            ob = self._ob_shifts.of_batch(ob)
        if self._normalizer is not None:
            ob = self._normalizer.normalize_obs(ob)
        ac, self._memory = self._model.predict(
            ob, state=self._memory, episode_start=first, deterministic=True
        )
        return ac if self._ac_shifts is None else self._ac_shifts.of_batch(ac)
