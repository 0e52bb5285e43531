"""The real env behind a twin, which supplies its spaces, its arguments and its frames."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from batchenv.core.gym_spaces import from_gym_space
from batchenv.core.per_row import PerRow, of_row
from batchenv.core.snapshot import snapshot
from batchenv.errors import BatchEnvError, NoMethodError, UsageError, blame
from batchenv.interop.gym_api import GymRow

# What may be asked of a twin by `callmethod`, since no step changes it.
_CONSTANTS = ("spec", "metadata", "render_mode", "observation_space", "action_space")


class NoTwinError(UsageError):
    """There is no twin that is known to give this env's results."""


class Original:
    """The envs that ``make_env(**kwargs)`` builds. Row 0's is ``env``, and that without its
    wrappers is ``core``. Another row's is made only if it is needed."""

    def __init__(self, make_env: Callable[..., Any], kwargs: Mapping[str, Any]) -> None:
        self._make_env = make_env
        self._kwargs = kwargs
        self._rows: dict[int, GymRow] = {}
        self._change: Callable[[Any], None] = lambda core: None
        self.varies = [name for name, value in kwargs.items() if isinstance(value, PerRow)]
        self.render_mode: str | None = kwargs.get("render_mode")
        self.env = self._row(0).env
        self.core = self.env.unwrapped
        self.name = self.env.spec.id
        self.time_limit: int | None = self.env.spec.max_episode_steps
        self.ob_space = from_gym_space(self.env.observation_space)
        self.ac_space = from_gym_space(self.env.action_space)

    def make(self, row: int) -> Any:
        """A new env with the arguments of ``row``."""
        try:
            return self._make_env(**of_row(self._kwargs, row))
        except Exception as error:
            raise blame(error, row, "making the env") from error

    def _row(self, row: int) -> GymRow:
        if row not in self._rows:
            self._rows[row] = gym_row = GymRow(self.make(row), None)
            self._change(gym_row.env.unwrapped)
            gym_row.env.reset(seed=0)
        return self._rows[row]

    def change_every_env(self, change: Callable[[Any], None]) -> None:
        """Call ``change`` with each real env without its wrappers, those made later included."""
        self._change = change
        for gym_row in self._rows.values():
            change(gym_row.env.unwrapped)

    def arguments(self) -> dict[str, Any]:
        """Those of row 0's constructor, with its defaults."""
        parameters = inspect.signature(type(self.core)).parameters.values()
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        return {**defaults, **self.core.spec.kwargs}

    def frame(self, row: int, pose: Callable[[Any, int], None]) -> Any:
        """What the real env draws, once ``pose(core, row)`` has put it in the row's state. Each row
        has an env of its own, since a camera may keep something of the first frame."""
        gym_row = self._row(row)
        try:
            pose(gym_row.env.unwrapped, row)
            return snapshot(gym_row.render())
        except BatchEnvError:
            raise
        except Exception as error:
            raise blame(error, row, "render") from error

    def constant(self, name: str) -> Any:
        if name not in _CONSTANTS:
            raise NoMethodError(
                f"the accelerated {self.name} has no {name!r}, nor the real env's other attributes "
                "and methods; make it without accelerate"
            )
        return getattr(self.env, name)

    def settings(self) -> dict[str, Any]:
        """Return the time limit, and the arguments that the rows share with their class."""
        shared = {
            key: value for key, value in self.core.spec.kwargs.items() if key not in self.varies
        }
        return {"class": type(self.core), "arguments": shared, "max_episode_steps": self.time_limit}

    def refusal(self, why: str) -> NoTwinError:
        return NoTwinError(f"{self.name} cannot be accelerated: {why}")

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for gym_row in self._rows.values():
                stack.callback(gym_row.env.close)
