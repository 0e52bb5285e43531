"""The base class of a MuJoCo env's task: its observation, reward and ending, for a whole batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np

from batchenv.twins.mujoco.fields import BatchedFields
from batchenv.twins.tracing import traced

Columns = dict[str, Any]
# The reward, whether the episode has terminated, and the info.
Outcome = tuple[Any, Any, Columns]


class Simulations(Protocol):
    """What a task reads. Each array has an axis for the rows, and is kept up to date in place."""

    num: int
    env: Any  # a real env, from which to read the settings that all rows share
    model: Any  # an `MjModel` and an `MjData`, for their names and shapes
    data: Any

    def data_field(self, name: str) -> np.ndarray: ...

    def model_field(self, name: str) -> np.ndarray: ...

    def attribute(self, name: str, dtype: Any) -> np.ndarray: ...


class MujocoTask:
    """The twin of a MuJoCo env. A subclass computes in NumPy what the real ``step`` computes.

    batchenv runs the physics of all rows on threads, and the real envs do the resets. A subclass
    defines ``observation`` and ``reward``, and may override any of the other methods. Every array
    that it reads or returns has an extra leading axis for the rows.

    Attributes:
        data: Is read like ``MjData``: ``data.qpos``, ``data.body("tip").xpos``,
            ``data.joint("hinge").qvel``, ``data.sensor("touch").data``.
        model: Is read like ``MjModel``, with each row's own values: ``model.geom("goal").size``.
        env: The real env, for the settings that all rows share, such as ``env.dt``.
        num: The number of rows.
        is_compiled: If True, the methods run only once, and their NumPy operations are then
            replayed in machine code. That is faster with few rows. The methods may then use only
            operators, ufuncs, slices, ``concatenate`` and ``where``, and keep no Python state.
        raises_on_warnings: Set it to True if the real env raises when MuJoCo warns of an invalid
            state, as dm_control does.
        pure_methods: The real env's methods that have no side effects. Calling any other method
            makes the real envs replace the twin.
    """

    is_compiled: ClassVar[bool] = False
    raises_on_warnings: ClassVar[bool] = False
    pure_methods: ClassVar[tuple[str, ...]] = ("state_vector",)
    _has_spare_infos: ClassVar[bool] = False  # whether to drop info keys that the real env lacks

    def __init__(self, simulations: Simulations) -> None:
        """Set up the task. batchenv calls this, and a subclass need not define it."""
        self._simulations = simulations
        self._wrap: Callable[[np.ndarray], Any] = traced if self.is_compiled else np.asarray
        self.num = simulations.num
        self.env = simulations.env
        self.data = BatchedFields(simulations.data, simulations.data_field, self._wrap)
        self.model = BatchedFields(simulations.model, simulations.model_field, self._wrap)

    def attribute(self, name: str, dtype: Any = None) -> Any:
        """Return an array of an attribute that differs between the real envs, such as a goal.

        The attribute is read again after every reset. If the real ``step`` changes it, change this
        array in place. The name may contain dots. Pass a ``dtype`` if the attribute starts as an
        int and later holds floats.
        """
        return self._wrap(self._simulations.attribute(name, dtype))

    def control(self, action: Any) -> Any:
        """Return what the real env writes to ``data.ctrl``."""
        return action

    def before_step(self) -> None:
        """Keep copies of what the reward needs from before the physics, such as a position."""

    def observation(self) -> Any:
        """Return an array, a list of arrays to concatenate, or a dict for a dict space."""
        raise NotImplementedError(f"{type(self).__name__} must define observation(self)")

    def reward(self, action: Any) -> Any:
        """Return each row's reward, after the physics."""
        raise NotImplementedError(f"{type(self).__name__} must define reward(self, action)")

    def terminated(self) -> Any:
        """Return whether each row's episode has terminated."""
        return False

    def truncated(self) -> Any:
        """Return whether the env itself truncates each episode. ``TimeLimit`` is automatic."""
        return False

    def info(self, action: Any) -> Mapping[str, Any]:
        """Return an array for each key of the real step's info."""
        return {}

    def outcome(self, action: Any) -> Outcome:
        """Return ``reward``, ``terminated`` and ``info`` together.

        Override this instead of those three methods if they share work.
        """
        return self.reward(action), self.terminated(), dict(self.info(action))

    def position_info(self) -> Columns:
        """Return any further info that depends only on the state.

        This is computed only if the info is read.
        """
        return {}

    @staticmethod
    def lengths(vectors: Any) -> Any:
        """Return the length of each row's vector, rounded as in a real env.

        The result matches ``np.linalg.norm`` of a single vector. With ``axis=1``, that function
        adds in a different order.
        """
        vectors = vectors.copy()
        return np.sqrt(vectors[:, None] @ vectors[:, :, None])[:, 0, 0]

    @staticmethod
    def simulator(env: Any) -> tuple[Any, Any]:
        """Return a real env's ``MjModel`` and ``MjData``."""
        return env.model, env.data

    def physics(self) -> Sequence[tuple[str, int]]:
        """Return the MuJoCo functions that a step calls, each with a count.

        The default matches ``do_simulation(ctrl, frame_skip)``.
        """
        return [("mj_step", self.env.frame_skip), ("mj_rnePostConstraint", 1)]
