"""The real envs behind a twin. They supply its spaces, arguments, attributes and frames."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from batchenv.core.gym_spaces import from_gym_space
from batchenv.core.layout import Layout
from batchenv.core.per_row import PerRow, of_row
from batchenv.core.random_actions import random_actions
from batchenv.core.snapshot import same, snapshot
from batchenv.errors import UsageError
from batchenv.interop.gym_api import CHECKERS, GymRow, failure_to_make

_ADDED_BY_MAKE = ("TimeLimit", *CHECKERS)
_CONTAINERS = (np.ndarray, list, dict)


class NoTwinError(UsageError):
    """There is no twin that is known to give this env's results."""


class FirstResults(NamedTuple):
    """The results of a real env's reset and first step, as examples of their types and keys."""

    reset_info: dict[str, Any]
    action: Any
    reward: Any
    info: dict[str, Any]
    has_dtypes_of_space: bool  # whether both observations have the dtypes of the space


class RealEnvs:
    """The envs that ``make_env(**kwargs)`` builds. A row's own env is made only if it is needed.

    ``sample`` is a spare env with the arguments of row 0, and ``core`` is that env without its
    wrappers. It belongs to no row, so a twin may step it.
    """

    owns_sample = True
    has_a_users_twin = False
    # This raises `NoTwinError` for a real env that needs a different kind of twin than the sample.
    expect_same_twin: Callable[[Any], None]

    def __init__(self, make_env: Callable[..., Any], kwargs: Mapping[str, Any]) -> None:
        self._make_env = make_env
        self.kwargs = kwargs
        self._change: Callable[[Any], None] = lambda core: None
        self.rows: dict[int, GymRow] = {}
        self.have_been_reset: set[int] = set()
        self.varies = [name for name, value in kwargs.items() if isinstance(value, PerRow)]
        self.render_mode: str | None = kwargs.get("render_mode")
        self.sample = GymRow(self.make(0), None)
        self.env = self.sample.env
        # Makes a row's env, with its wrappers.
        self.make_again: Callable[[int], Any] | None = self.make
        self.backend: Any = None  # the backend of the rows' envs, once they have to run or be saved
        for layer in self.sample.layers()[:-1]:
            if (name := type(layer).__name__) not in _ADDED_BY_MAKE:
                self.env.close()
                raise NoTwinError(
                    f"it is made under the wrapper {name}, and only a TimeLimit may be"
                )
        self.core = self.env.unwrapped
        self.name: str = getattr(self.core.spec, "id", type(self.core).__name__)
        try:
            self._first_ob, self._reset_info = snapshot(self.sample.reset(0, None))
        except Exception as error:
            raise self.refusal(f"its reset raised {type(error).__name__}: {error}") from error
        own = vars(self.core)
        self.attributes_after_reset = own | {
            name: snapshot(value) for name, value in own.items() if type(value) in _CONTAINERS
        }
        limits = [vars(layer).get("_max_episode_steps") for layer in self.sample.layers()[:-1]]
        self.time_limit: int | None = min(filter(None, limits), default=None)
        self.ob_space = from_gym_space(self.env.observation_space)
        self.ac_space = from_gym_space(self.env.action_space)

    def with_arguments(self, kwargs: Mapping[str, Any]) -> RealEnvs:
        """Return a ``RealEnvs`` with these arguments. It shares the sample if they are equal."""
        if self.varies or not same(dict(kwargs), dict(self.kwargs)):
            others = RealEnvs(self._make_env, kwargs)
            others.expect_same_twin = self.expect_same_twin
            others.has_a_users_twin = self.has_a_users_twin
            return others
        others = copy.copy(self)
        others.rows, others.have_been_reset, others.backend = {}, set(), None
        others.make_again, others.owns_sample = others.make, False
        return others

    def make(self, row: int) -> Any:
        """Return a new env with the arguments of ``row``."""
        try:
            return self._make_env(**of_row(self.kwargs, row))
        except Exception as error:
            raise failure_to_make(error, row) from error

    def row(self, row: int, *, reset: bool) -> GymRow:
        """Return the env of ``row``. With ``reset``, reset it if it has never been reset."""
        if row not in self.rows:
            self.rows[row] = GymRow(self.make(row), None)
            self._change(self.rows[row].env.unwrapped)
        if reset and row not in self.have_been_reset:
            self.rows[row].env.reset(seed=0)
            self.have_been_reset.add(row)
        return self.rows[row]

    @functools.cached_property
    def first_results(self) -> FirstResults:
        """The sample's first results. The first read of this property steps the sample."""
        layout = Layout(self.ac_space, "action")
        action = layout.row(next(random_actions(self.ac_space, 1, 0)), 0)
        ob, reward, _, _, info = self.env.step(action)
        layout = Layout(self.ob_space, "observation")
        has_dtypes_of_space = all(
            value.dtype == leaf.dtype
            for each in (self._first_ob, ob)
            for leaf, value in zip(layout.leaves, layout.flatten(each), strict=True)
            if isinstance(value, np.ndarray) and value.ndim
        )
        return FirstResults(self._reset_info, action, reward, snapshot(info), has_dtypes_of_space)

    def change_every_env(self, change: Callable[[Any], None]) -> None:
        """Call ``change`` on each unwrapped real env, including those that are made later."""
        self._change = change
        for gym_row in (self.sample, *self.rows.values()):
            change(gym_row.env.unwrapped)

    def arguments(self) -> dict[str, Any]:
        """Return the arguments of row 0's constructor, with its defaults."""
        parameters = inspect.signature(type(self.core)).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        return {**defaults, **getattr(self.core.spec, "kwargs", {})}

    def settings(self) -> dict[str, Any]:
        """Return the class, the time limit, and the arguments that all rows share."""
        shared = {
            key: value for key, value in self.core.spec.kwargs.items() if key not in self.varies
        }
        return {"class": type(self.core), "arguments": shared, "max_episode_steps": self.time_limit}

    def refusal(self, why: str) -> NoTwinError:
        return NoTwinError(f"{self.name} cannot be accelerated: {why}")

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for gym_row in [*self.rows.values()] + [self.sample] * self.owns_sample:
                stack.callback(gym_row.env.close)
