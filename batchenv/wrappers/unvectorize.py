"""One row by ``reset`` and ``step``."""

from __future__ import annotations

import functools
from typing import Any

from batchenv.core.env import Env
from batchenv.core.gym_spaces import to_gym_space
from batchenv.core.stepper import SingleStepper
from batchenv.core.wrapper import unwrap
from batchenv.system.extras import require


class Unvectorize:
    """Gives an env of one row Gymnasium's ``reset`` and ``step``, with no batch axis.

    It does not need Gymnasium to be installed. For a remote env, ``step`` also takes a list of
    events, as in Universe.

    >>> from batchenv.testing import CountingEnv
    >>> env = Unvectorize(CountingEnv(episode_len=1))
    >>> env.reset()[1], env.step(1)[1:]
    ({}, (1.0, False, True, {}))
    """

    def __init__(self, env: Env) -> None:
        self._stepper = SingleStepper(env)
        self.env = env
        self.ob_space = env.ob_space
        self.ac_space = env.ac_space
        source = unwrap(env)
        self._takes_events = hasattr(source, "current_action") and source.ac_space == env.ac_space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        return self._stepper.reset_one(seed, options)

    @functools.cached_property
    def observation_space(self) -> Any:
        return to_gym_space(self.ob_space, require("gymnasium", "observation_space").spaces)

    @functools.cached_property
    def action_space(self) -> Any:
        return to_gym_space(self.ac_space, require("gymnasium", "action_space").spaces)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if isinstance(action, list) and self._takes_events:
            self.env.callmethod("send_events", [action])
            action = self.env.callmethod("current_action")[0]
        return self._stepper.deliver(self._stepper.step_one(action))

    def render(self) -> Any:
        """Return the current frame, if the env was made with ``render_mode="rgb_array"``."""
        return self._stepper.frames()[0]

    def close(self) -> None:
        self.env.close()

    def __enter__(self) -> Unvectorize:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
