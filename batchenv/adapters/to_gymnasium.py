"""Adapts an ``Env`` to Gymnasium, as a vector env or as a single env."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from batchenv.adapters.direct_steps import DirectSteps, Results
from batchenv.adapters.next_step import NextStepper
from batchenv.adapters.spaces import spaces_of
from batchenv.adapters.vector import EnvFunctions, VectorAdapter
from batchenv.checkpoints.adapters import Adapter
from batchenv.core.calls import own_rate
from batchenv.core.env import Env
from batchenv.core.seeds import Seed
from batchenv.core.stepper import SingleStepper, Stepper
from batchenv.errors import UsageError
from batchenv.interop.vector_infos import join_infos, same_step_infos, waiting_infos
from batchenv.system.extras import require

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = require("gymnasium", "adapting an env to Gymnasium")

Mode = gymnasium.vector.AutoresetMode


class ToGymnasiumVectorEnv(VectorAdapter, gymnasium.vector.VectorEnv):  # type: ignore[type-arg]
    """A ``gymnasium.vector.VectorEnv``.

    Args:
        env: An ``Env``; or a list of functions that each make a Gymnasium env, as for
            ``SyncVectorEnv``. Those envs run in the fastest way that gives the same results, unless
            ``workers`` or another option of ``PoolEnv`` is given.
        accelerate: As for ``make``.
        autoreset_mode: An ``AutoresetMode`` or its value. In same-step mode, the default, a step
            that ends an episode returns the next one's first observation, with the last one in
            ``infos["final_obs"]`` and its info in ``infos["final_info"]``.

    >>> import batchenv
    >>> envs = ToGymnasiumVectorEnv(batchenv.make("CartPole-v1", num=8), "NextStep")
    >>> obs, infos = envs.reset(seed=0)
    >>> obs, rewards, terminated, truncated, infos = envs.step(envs.action_space.sample())
    >>> envs.close()
    """

    def __init__(
        self,
        env: Env | EnvFunctions,
        autoreset_mode: Any = "SameStep",
        *,
        workers: int | None = None,
        accelerate: bool | Literal["auto"] | None = None,
        **pool: Any,
    ) -> None:
        self.autoreset_mode = mode = _mode(autoreset_mode)
        self._resets_in_same_step = mode is Mode.SAME_STEP
        self._open(env, workers, accelerate, pool)
        env, stepper = self._adapted, self._stepper
        self.num_envs = env.num
        self.single_observation_space, self.single_action_space = spaces_of(env, gymnasium.spaces)
        batch_space = gymnasium.vector.utils.batch_space
        self.observation_space = batch_space(self.single_observation_space, env.num)
        self.action_space = batch_space(self.single_action_space, env.num)
        self.render_mode = stepper.render_mode() or stepper.ask("render_mode")
        own = stepper.ask("metadata") or {}
        self.metadata = {**_metadata(self.render_mode, stepper), **own, "autoreset_mode": mode}
        self._has_objects = any(leaf.is_object for leaf in self._stepper.ob_layout.leaves)

    def _drive(self, env: Env) -> None:
        mode = self.autoreset_mode
        if mode is Mode.NEXT_STEP:
            self._stepper = NextStepper(env, uncast_actions=True)
        else:
            self._stepper = Stepper(env, autoreset=mode is Mode.SAME_STEP, uncast_actions=True)
        self._rows = self._stepper.env
        self._direct = DirectSteps.over(env, self._stepper)

    def reset(
        self, *, seed: Seed = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        options = None if options is None else dict(options)
        mask = options.pop("reset_mask", None) if options else None
        self._note_exchange("options", *(options or {}).values())
        self._before_call()
        ob, reset_infos = self._stepper.reset(seed, mask, options)
        each = [pair for pair in enumerate(reset_infos) if mask is None or mask[pair[0]]]
        infos = join_infos(each, self.num_envs)
        ob = self._stepper.with_last_obs(ob)
        return self._stepper.deliver((self._observation(ob), infos))

    def step(self, actions: Any) -> Results:
        stepper, direct = self._before_step(), self._direct
        if direct is None or stepper.undelivered is not None or not stepper.has_started:
            is_same_step = self._resets_in_same_step
            results = (
                self._step_and_reset(actions) if is_same_step else self._step_and_wait(actions)
            )
        elif self._resets_in_same_step:
            results = direct.step_and_reset(actions)
        else:
            held = None if stepper.last_ob is None else self._rows_to_hold()
            results = direct.step_and_wait(actions, held)
        if self._has_objects:
            results = self._observation(results[0]), *results[1:]
        self._after_step()
        return stepper.deliver(results)

    def _step_and_reset(self, actions: Any) -> Results:
        stepper = self._stepper
        step = stepper.step(actions)
        rewards, truncated = stepper.as_gymnasium_has_them(step)
        parts = stepper.info_parts()
        if step.rows:
            infos = same_step_infos(parts, step.ended, step.last_ob, stepper.ob_layout)
        else:
            infos = {} if parts is None else waiting_infos(parts, None, self.num_envs)
        return step.ob, rewards, step.terminated, truncated, infos

    def _step_and_wait(self, actions: Any) -> Results:
        """Take a step in which the rows that end return their final observations."""
        stepper: Any = self._stepper
        held = self._rows_to_hold()
        step = stepper.step(actions) if held is None else stepper.step_except(actions, held)
        rewards, truncated = stepper.as_gymnasium_has_them(step)
        if held is not None:
            rewards[held] = 0
        parts = stepper.info_parts()
        infos = {} if parts is None else waiting_infos(parts, held, self.num_envs)
        stepper.keep_ended(step)
        ob = step.ob if step.last_ob is None else stepper.where(step.ended, step.last_ob, step.ob)
        return ob, rewards, step.terminated, truncated, infos

    def _rows_to_hold(self) -> np.ndarray | None:
        """Return a mask of the rows that are reset instead of stepped, or ``None``."""
        held = self._stepper.ended_rows()
        if not any(held.tolist()):
            return None
        if self.autoreset_mode is not Mode.NEXT_STEP:
            raise UsageError(
                "the episode is over, and autoreset is disabled; first call "
                "reset(options={'reset_mask': terminated | truncated})",
                held.nonzero()[0],
            )
        return held

    def _observation(self, ob: Any) -> Any:
        if not self._has_objects:
            return ob
        layout = self._stepper.ob_layout  # Gymnasium batches objects as tuples
        pairs = zip(layout.leaves, layout.flatten(ob), strict=True)
        return layout.build([tuple(value) if leaf.is_object else value for leaf, value in pairs])

    def render(self) -> tuple[Any, ...] | None:
        if self.render_mode == "rgb_array":
            return tuple(self._stepper.frames())
        return self.call("render") if self.render_mode else None

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env with the same arguments, or read an attribute."""
        # A batch is always in mid-episode, so start its first episodes if need be.
        if self._was_given_a_batch or name == "render":
            self._stepper.begin()
        return self._call(name, *args, **kwargs)

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        if args or kwargs:
            self._stepper.note_change()
        num = self.num_envs
        each = {key: [value] * num for key, value in kwargs.items()}
        self._before_call()
        results = self._rows.callmethod(name, *([arg] * num for arg in args), **each)
        self._note_exchange(name, *args, *kwargs.values(), *results)
        return tuple(results)

    @property  # type: ignore[misc]
    def np_random_seed(self) -> Any:
        """Each env's seed, as in ``SyncVectorEnv``. For compiled rows, the adapter's seed."""
        try:
            return self.get_attr("np_random_seed")
        except AttributeError:
            return super().np_random_seed

    @property
    def np_random(self) -> Any:
        try:
            return self.get_attr("np_random")
        except AttributeError:
            return super().np_random

    @np_random.setter
    def np_random(self, value: Any) -> None:
        self._np_random = value

    def get_attr(self, name: str) -> tuple[Any, ...]:
        if self._has_moved:
            return tuple(self._fetch(name, range(self.num_envs), calls_methods=True))
        return self._call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of every env. A list or tuple gives each its own value."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise UsageError(f"values must have {self.num_envs} items; got {len(values)}")
        self._stepper.note_change()
        self._note_exchange(name, *values)
        self._rows.callmethod("set_attr", [name] * self.num_envs, values)

    def close_extras(self, **kwargs: Any) -> None:
        self._close_batch()

    def __del__(self) -> None:
        """Do not close the env when the adapter is discarded, as it may be in use elsewhere."""


class ToGymnasiumEnv(Adapter, gymnasium.Env):  # type: ignore[type-arg]
    """An env of one row as a ``gymnasium.Env``.

    >>> import batchenv
    >>> env = ToGymnasiumEnv(batchenv.make("CartPole-v1"))
    >>> ob, info = env.reset(seed=0)
    >>> ob, reward, terminated, truncated, info = env.step(0)
    """

    _stepper: SingleStepper
    _whole_attributes = ("_np_random_seed", "_generator_state")

    def __init__(self, env: Env) -> None:
        self._stepper = SingleStepper(env)
        self.batch = env
        self._adapt(env)
        self.observation_space, self.action_space = spaces_of(env, gymnasium.spaces)
        self.render_mode = self._stepper.render_mode()
        self.metadata = _metadata(self.render_mode, self._stepper)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._stepper.reset_one(seed, options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._stepper.deliver(self._stepper.step_one(action))

    def render(self) -> Any:
        return self._stepper.frames()[0]

    @property
    def _generator_state(self) -> Any:
        """The state of the adapter's own generator, from which a wrapper above it may draw."""
        return self.np_random.bit_generator.state

    @_generator_state.setter
    def _generator_state(self, state: Any) -> None:
        self._np_random = np.random.default_rng()
        self._np_random.bit_generator.state = state

    def close(self) -> None:
        self.batch.close()


def _mode(name: Any) -> Mode:
    for mode in Mode:
        if name is mode or re.sub("[-_ ]", "", str(name)).lower() == mode.value.lower():
            return mode
    raise UsageError(f"autoreset_mode must be one of {[m.value for m in Mode]}; got {name!r}")


def _metadata(render_mode: str | None, stepper: Stepper) -> dict[str, Any]:
    rate = (stepper.ask("metadata") or {}).get("render_fps") or own_rate(stepper.ask) or 30
    return {"render_modes": [render_mode] if render_mode else [], "render_fps": rate}
