"""One Gymnasium or gym env as a batch."""

from __future__ import annotations

from typing import Any

from batchenv.core.batch import Batch
from batchenv.core.seeds import Seed
from batchenv.interop.gym_rows import GymRows


class FromGymEnv(Batch, changes=()):
    """One Gymnasium or gym env as a batch of one row.

    It is reset now. With ``render_mode="rgb_array"``, each info has its frame under ``"rgb"``.

    >>> import gymnasium
    >>> FromGymEnv(gymnasium.make("FrozenLake-v1"), seed=0).observe()
    (array([0.], dtype=float32), array([0]), array([ True]))
    """

    def __init__(
        self, gym_env: Any, render_mode: str | None = None, seed: Seed = None, *, copy: bool = True
    ) -> None:
        super().__init__(GymRows([gym_env], render_mode, seed), copy)
        self.gym_env = gym_env
        self._reset_every_waiting_row()  # the caller has the env, and may look into it at once
