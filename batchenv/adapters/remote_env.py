"""Stands for a Gymnasium env in a worker, or for something that is reached by its attributes."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.core.env import Env
from batchenv.core.row_calls import RowCall, call_real_envs
from batchenv.interop.gym_api import STAYS_THERE


class RemoteAttribute:
    """Plain data comes as a copy. Arrays are read-only, since a write to a copy would be lost."""

    def __init__(self, env: Env, row: int, path: tuple[str, ...]) -> None:
        vars(self).update(_env=env, _row=row, _path=path)

    def _ask(self, method: str, path: tuple[str, ...], *args: Any) -> Any:
        (value,) = call_real_envs(self._env, RowCall(method, (path, *args)), [self._row])
        if type(value) is np.ndarray:
            value.flags.writeable = False
        return value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        path = (*self._path, name)
        value = self._ask("get_at", path)
        is_there = isinstance(value, str) and value == STAYS_THERE
        return RemoteAttribute(self._env, self._row, path) if is_there else value

    def __setattr__(self, name: str, value: Any) -> None:
        self._ask("set_at", (*self._path, name), value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._ask("call_at", self._path, args, kwargs)

    def __repr__(self) -> str:
        return f"<{'.'.join(['env', *self._path])} of row {self._row}, in a worker>"
