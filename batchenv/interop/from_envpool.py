"""EnvPool's envs by id."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchenv.core.batch import Batch
from batchenv.core.env import Env
from batchenv.core.seeds import Seed, row_seeds, spawn_seeds
from batchenv.errors import UsageError
from batchenv.interop.from_vector import VectorRows
from batchenv.system.extras import require


def make_envpool(id: str, num: int, seed: Seed, copy: bool = True, **options: Any) -> Env:
    if "atari" in options:
        raise UsageError("EnvPool preprocesses Atari by itself, with its own options; drop atari=")
    envpool = require("envpool", f"envpool/{id}")
    if id not in envpool.list_all_envs():
        near = difflib.get_close_matches(id, envpool.list_all_envs(), 3)
        hint = f"Did you mean {', '.join(near)}?" if near else "See envpool.list_all_envs()"
        raise UsageError(f"EnvPool has no env {id!r}. {hint}")

    def build(seeds: Sequence[int | None]) -> Any:
        pairs = zip(seeds, spawn_seeds(None, num), strict=True)
        each = [(fresh if given is None else given) % 2**31 for given, fresh in pairs]
        try:
            return envpool.make(id, env_type="gymnasium", num_envs=num, seed=each, **options)
        except TypeError as error:
            raise UsageError(f"cannot make envpool/{id} with {options}: {error}") from error

    return EnvPoolBatch(_EnvPoolRows(build, row_seeds(seed, num)), copy)


class EnvPoolBatch(Batch, changes=()):
    _is_opaque = True


class _EnvPoolRows(VectorRows):
    """EnvPool takes seeds only when it is made, so new seeds make a new one."""

    def __init__(
        self, build: Callable[[Sequence[int | None]], Any], seeds: Sequence[int | None]
    ) -> None:
        self._build = build
        super().__init__(build(seeds), None)

    def _expect_seedable(self, seeds: Sequence[int | None], mask: np.ndarray) -> None:
        if not mask.all():
            super()._expect_seedable(seeds, mask)

    def _reset_rows(self, seeds: Sequence[int | None], mask: np.ndarray, options: Any) -> None:
        if mask.all() and any(seed is not None for seed in seeds):
            self.vector_env.close()
            self.vector_env = self._build(seeds)
        super()._reset_rows([None] * self.num, mask, options)
