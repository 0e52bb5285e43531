"""Adapts an ``Env`` to Stable-Baselines3."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from batchenv.adapters.spaces import spaces_of
from batchenv.adapters.to_baselines import VecStepper
from batchenv.adapters.vector import EnvFunctions, VectorAdapter
from batchenv.adapters.zero_based import zero_based
from batchenv.core.calls import own_rate
from batchenv.core.env import Env
from batchenv.core.layout import Layout
from batchenv.core.row_calls import RowCall, call_real_envs
from batchenv.core.wrapper import layers
from batchenv.errors import BatchEnvError, NoMethodError, UsageError
from batchenv.interop.foreign import refuse_stepping
from batchenv.interop.from_baselines import TRUNCATED
from batchenv.system.extras import require
from batchenv.wrappers.statistics import EpisodeStatistics

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv
else:
    VecEnv = require("stable_baselines3.common.vec_env", "ToSB3VecEnv").VecEnv


class ToSB3VecEnv(VectorAdapter, VecEnv):  # type: ignore[misc]
    """A Stable-Baselines3 ``VecEnv``, with the results of a ``DummyVecEnv``.

    ``env`` is an ``Env``, or a list of functions that each make a Gymnasium env. The second form
    lets the class serve as ``make_vec_env``'s ``vec_env_cls``. Those envs run in the fastest way
    that gives the same results, unless ``workers`` or another option of ``PoolEnv`` is given.
    ``accelerate`` is as for ``make``. Discrete spaces that do not start at 0 are shifted to do so.

    >>> import batchenv
    >>> envs = ToSB3VecEnv(batchenv.make("CartPole-v1", num=4))
    >>> envs.reset().shape, envs.get_attr("gravity", indices=0)
    ((4, 4), [9.8])
    """

    _stepper: VecStepper
    _row_attributes = ("reset_infos", "_seeds", "_options")

    def __init__(
        self,
        env: Env | EnvFunctions,
        *,
        workers: int | None = None,
        accelerate: bool | Literal["auto"] | None = None,
        **pool: Any,
    ) -> None:
        self._open(env, workers, accelerate, pool)
        shown = self._shown
        self._ac_layout = Layout(shown.ac_space, "action")
        spaces = require("gymnasium", "ToSB3VecEnv").spaces
        self.num_envs = shown.num
        try:
            self._visit([], "attribute", "spec")
            self._has_gym_rows = True
        except (AttributeError, BatchEnvError):
            self._has_gym_rows = False
        VecEnv.__init__(self, shown.num, *spaces_of(shown, spaces))
        own = (
            self.get_attr("metadata", 0)[0]
            if self._has_gym_rows and self.has_attr("metadata")
            else {}
        )
        self.metadata: dict[str, Any] = {
            "render_fps": own_rate(self._stepper.ask) or 30,
            **(own or {}),
            **self.metadata,
        }

    def _drive(self, env: Env) -> None:
        self._shown = zero_based(env)
        self._stepper = VecStepper(self._shown, uncast_actions=True)

    def reset(self) -> Any:
        for given in self._options:
            self._note_exchange("options", *(given or {}).values())
        self._before_call()
        options = [item or None for item in self._options]
        ob, self.reset_infos = self._stepper.reset(self._seeds, None, options)
        self._reset_seeds()
        self._reset_options()
        return self._stepper.deliver(ob)

    def step_async(self, actions: Any) -> None:
        if self._ac_layout.is_leaf and type(actions) is np.ndarray and actions.dtype.kind == "f":
            # Integer actions may arrive as floats, as those of MultiBinary do.
            actions = self._ac_layout.leaves[0].fit(actions, self.num_envs)
        self._before_step()
        self._stepper.start(actions)

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        step, infos = self._stepper.finish_vec({TRUNCATED: False})
        for row in step.rows:
            self.reset_infos[row] = infos[row].pop("reset_info", {})
        self._after_step()
        return self._stepper.deliver((step.ob, step.rew, step.ended, infos))

    def close(self) -> None:
        self._close_batch()

    def get_images(self) -> list[Any]:
        return self._stepper.frames()

    def _rows(self, indices: Any) -> list[int]:
        rows = [indices] if isinstance(indices, np.integer) else list(self._get_indices(indices))
        if not all(-self.num_envs <= row < self.num_envs for row in rows):
            raise UsageError(f"indices must be rows from 0 to {self.num_envs - 1}; got {indices}")
        return [int(row) % self.num_envs for row in rows]

    def _visit(self, indices: Any, method: str, *args: Any) -> list[Any]:
        """Call a method of ``GymRow`` in some rows."""
        self._before_call()
        results = call_real_envs(self._adapted, RowCall(method, args), self._rows(indices))
        self._note_exchange(args[0], *results)
        return results

    def has_attr(self, attr_name: str) -> bool:
        if self._has_gym_rows:
            return all(self._visit(None, "has_attribute", attr_name))
        return any(hasattr(layer, attr_name) for layer in layers(self._adapted))

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        if attr_name == "render_mode" and (mode := self._stepper.render_mode()):
            return [mode for _ in self._rows(indices)]
        if self._has_moved:
            return self._fetch(attr_name, self._rows(indices), calls_methods=False)
        if self._has_gym_rows:
            return self._visit(indices, "attribute", attr_name)
        owner = next((layer for layer in layers(self._adapted) if hasattr(layer, attr_name)), None)
        if owner is None and attr_name != "render_mode":
            raise NoMethodError(f"{type(self._adapted).__name__} has no attribute {attr_name!r}")
        return [getattr(owner, attr_name, None) for _ in self._rows(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        self._stepper.note_change()
        self._note_exchange(attr_name, value)
        if self._has_gym_rows:
            self._visit(indices, "set_attribute", attr_name, value)
        else:
            self.env_method("set_attr", attr_name, value, indices=indices)

    def env_method(
        self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any
    ) -> list[Any]:
        if not self._calls_any_method:
            refuse_stepping(method_name)
        self._note_exchange(method_name, *method_args, *method_kwargs.values())
        # A batch is always in mid-episode, so start its first episodes if need be.
        if self._was_given_a_batch or method_name == "render":
            self._stepper.begin()
        self._stepper.note_change()
        if self._has_gym_rows:
            return self._visit(indices, "call", method_name, method_args, method_kwargs)
        rows, num = self._rows(indices), self.num_envs
        if len(set(rows)) < num:
            raise UsageError(
                f"this env's rows are one batch, so {method_name} is called on all of them; leave "
                "out indices"
            )
        each = {key: [value] * num for key, value in method_kwargs.items()}
        results = self._adapted.callmethod(
            method_name, *([arg] * num for arg in method_args), **each
        )
        return [results[row] for row in rows]

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        """Return whether each row has the wrapper.

        ``EpisodeStatistics`` counts as SB3's ``Monitor``, since it also provides
        ``info["episode"]``.
        """
        is_monitor = wrapper_class is require("stable_baselines3.common.monitor", "SB3").Monitor
        kinds = (wrapper_class, EpisodeStatistics) if is_monitor else (wrapper_class,)
        is_outside = any(isinstance(layer, kinds) for layer in layers(self._adapted))
        if is_outside or not self._has_gym_rows:
            return [is_outside for _ in self._rows(indices)]
        return self._visit(
            indices, "is_wrapped", wrapper_class.__module__, wrapper_class.__qualname__
        )
