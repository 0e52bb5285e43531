"""Holds every value that passes to its space, exactly."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.core.env import Ending, Env
from batchenv.core.layout import Layout
from batchenv.core.wrapper import Wrapper
from batchenv.errors import BatchEnvError, SpaceError
from batchenv.types import Discrete


class ContractError(BatchEnvError, AssertionError):
    """An env broke the interface's contract."""


def expect_exact(layout: Layout, batch: Any, num: int) -> None:
    """Refuse ``batch`` unless it is arrays of the space's own dtypes, shapes and integer ranges."""
    try:
        for leaf, value in zip(layout.leaves, layout.flatten(batch), strict=True):
            expect_array(leaf.name, value, leaf.dtype, (num, *leaf.shape))
            eltype = getattr(leaf.space, "eltype", None)
            if isinstance(eltype, Discrete):
                leaf.expect_in_range(value, num)
    except SpaceError as error:
        raise ContractError(error.message, error.rows) from None


def expect_array(name: str, value: Any, dtype: Any, shape: tuple[int, ...]) -> None:
    if not isinstance(value, np.ndarray):
        raise ContractError(f"{name} must be a NumPy array; got {type(value).__name__}")
    if value.dtype != dtype or value.shape != shape:
        raise ContractError(
            f"{name} must be {np.dtype(dtype)} of shape {shape}; "
            f"got {value.dtype} of shape {value.shape}"
        )


class AssertSpacesWrapper(Wrapper, changes=()):
    """Raises an ``AssertionError`` for any action, observation or info that is not as declared."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._ob_layout = Layout(self.ob_space, "observation")
        self._ac_layout = Layout(self.ac_space, "action")

    def observe(self) -> tuple[np.ndarray, Any, np.ndarray]:
        rew, ob, first = self.env.observe()
        expect_array("rew", rew, np.float32, (self.num,))
        expect_array("first", first, bool, (self.num,))
        expect_exact(self._ob_layout, ob, self.num)
        return rew, ob, first

    def act(self, ac: Any) -> None:
        expect_exact(self._ac_layout, ac, self.num)
        self.env.act(ac)

    def ending(self) -> Ending:
        ending = self.env.ending()
        expect_array("ending().truncated", ending.truncated, bool, (self.num,))
        if ending.ob is not None:
            expect_exact(self._ob_layout, ending.ob, self.num)
        return ending

    def get_info(self) -> list[dict[str, Any]]:
        infos = self.env.get_info()
        if len(infos) != self.num or not all(isinstance(info, dict) for info in infos):
            raise ContractError(f"get_info() must give a list of {self.num} dicts; got {infos!r}")
        return infos
