"""Shows an ``Env`` to Gymnasium, as a vector env or as a single one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from batchenv.env import Env
from batchenv.errors import UsageError
from batchenv.extras import require
from batchenv.interop.spaces import to_gym_space
from batchenv.interop.stepper import SingleStepper, Stepper
from batchenv.seeds import Seed

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = require("gymnasium", "showing an env to Gymnasium")


class ToGymnasiumVectorEnv(gymnasium.vector.VectorEnv):  # type: ignore[type-arg]
    """A ``gymnasium.vector.VectorEnv`` in same-step autoreset mode.

    A step that ends an episode returns the next one's first observation, with the last one in
    ``infos["final_obs"]`` and its info in ``infos["final_info"]``.

    >>> import batchenv
    >>> envs = ToGymnasiumVectorEnv(batchenv.make("CartPole-v1", num=8))
    >>> obs, infos = envs.reset(seed=0)
    >>> obs, rewards, terminated, truncated, infos = envs.step(envs.action_space.sample())
    >>> envs.close()
    """

    def __init__(self, env: Env) -> None:
        self._stepper = Stepper(env)
        self.env = env
        self.num_envs = env.num
        self.single_observation_space = to_gym_space(env.ob_space, gymnasium.spaces)
        self.single_action_space = to_gym_space(env.ac_space, gymnasium.spaces)
        batch_space = gymnasium.vector.utils.batch_space
        self.observation_space = batch_space(self.single_observation_space, env.num)
        self.action_space = batch_space(self.single_action_space, env.num)
        self.render_mode = self._stepper.render_mode()
        self.metadata = {
            **_metadata(self.render_mode),
            "autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP,
        }
        self._has_objects = any(leaf.is_object for leaf in self._stepper.ob_layout.leaves)

    def reset(
        self, *, seed: Seed = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        options = dict(options or {})
        mask = options.pop("reset_mask", None)
        ob, reset_infos = self._stepper.reset(seed, mask, options)
        infos: dict[str, Any] = {}
        for row, info in enumerate(reset_infos):
            if mask is None or mask[row]:
                self._add_info(infos, info, row)
        return self._observation(ob), infos

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        step = self._stepper.step(actions)
        ended = (step.terminated | step.truncated).tolist()
        infos: dict[str, Any] = {}
        for row, info in enumerate(self._stepper.infos()):
            if ended[row]:
                reset_info = info.pop("reset_info", {})
                last_ob = self._stepper.ob_layout.row(step.last_ob, row)
                self._add_info(infos, {"final_obs": last_ob, "final_info": info}, row)
                self._add_info(infos, reset_info, row)
            elif info:
                self._add_info(infos, info, row)
        rewards = np.array(step.rew, np.float64)
        return self._observation(step.ob), rewards, step.terminated, step.truncated, infos

    def _observation(self, ob: Any) -> Any:
        if not self._has_objects:
            return ob
        layout = self._stepper.ob_layout  # Gymnasium batches objects as tuples
        pairs = zip(layout.leaves, layout.flatten(ob), strict=True)
        return layout.build([tuple(value) if leaf.is_object else value for leaf, value in pairs])

    def render(self) -> tuple[Any, ...] | None:
        return tuple(self._stepper.frames()) if self.render_mode else None

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env with the same arguments, or read an attribute."""
        num = self.num_envs
        each = {key: [value] * num for key, value in kwargs.items()}
        return tuple(self.env.callmethod(name, *([arg] * num for arg in args), **each))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every env. A list or tuple gives each its own value."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise UsageError(f"values must have {self.num_envs} items; got {len(values)}")
        self.env.callmethod("set_attr", [name] * self.num_envs, values)

    def close_extras(self, **kwargs: Any) -> None:
        self.env.close()

    def __del__(self) -> None:
        """The env may be in use elsewhere, so it is not closed with a discarded adapter."""


class ToGymnasiumEnv(gymnasium.Env):  # type: ignore[type-arg]
    """An env of one row as a ``gymnasium.Env``.

    >>> import batchenv
    >>> env = ToGymnasiumEnv(batchenv.make("CartPole-v1"))
    >>> ob, info = env.reset(seed=0)
    >>> ob, reward, terminated, truncated, info = env.step(0)
    """

    def __init__(self, env: Env) -> None:
        self._stepper = SingleStepper(env)
        self.batch = env
        self.observation_space = to_gym_space(env.ob_space, gymnasium.spaces)
        self.action_space = to_gym_space(env.ac_space, gymnasium.spaces)
        self.render_mode = self._stepper.render_mode()
        self.metadata = _metadata(self.render_mode)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._stepper.reset_one(seed, options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._stepper.step_one(action)

    def render(self) -> Any:
        return self._stepper.frames()[0]

    def close(self) -> None:
        self.batch.close()


def _metadata(render_mode: str | None) -> dict[str, Any]:
    return {"render_modes": [render_mode] if render_mode else [], "render_fps": 30}
