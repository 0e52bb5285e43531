"""Proxies for a program that accesses the individual envs of an adapter.

A write to a copy of a worker's data would be silently lost. So data from a worker is read-only, and
any other object stays in its worker and is reached through a proxy.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np

from batchenv.core.env import Env
from batchenv.core.row_calls import RowCall, call_real_envs
from batchenv.errors import UsageError
from batchenv.interop.gym_api import LeftInPlace


def _refuse_change(self: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise UsageError(
        "this value is a copy from a worker, so changing it would not change the env. Assign a new "
        "value to the attribute; or keep the envs in this process, with workers=0"
    )


class _ReadOnlyList(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class _ReadOnlyDict(dict[Any, Any]):
    __setitem__ = __delitem__ = __ior__ = _refuse_change
    clear = pop = popitem = setdefault = update = _refuse_change

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _read_only(value: Any) -> Any:
    if type(value) is np.ndarray:
        value.flags.writeable = False
    elif type(value) is list:
        return _ReadOnlyList(map(_read_only, value))
    elif type(value) is dict:
        return _ReadOnlyDict({key: _read_only(item) for key, item in value.items()})
    return frozenset(value) if type(value) is set else value


class EnvList(_ReadOnlyList):
    """An adapter's ``envs``. Assigning to an item calls ``replace(row, env)``."""

    def __init__(self, envs: Iterable[Any], replace: Callable[[int, Any], None]) -> None:
        super().__init__(envs)
        self._replace = replace

    def __setitem__(self, row: Any, env: Any) -> None:  # type: ignore[override]
        self._replace(range(len(self))[row], env)
        list.__setitem__(self, row, env)


class RemoteAttribute:
    """A proxy for the object at the attribute path ``path`` of the env in ``row``."""

    def __init__(self, env: Env, row: int, path: tuple[str, ...], about: LeftInPlace) -> None:
        vars(self).update(_env=env, _row=row, _path=path, _about=about)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """The class of the real object, for ``isinstance``."""
        return getattr(sys.modules.get(self._about.module), self._about.name, RemoteAttribute)

    def _ask(self, method: str, *args: Any) -> Any:
        return call_real_envs(self._env, RowCall(method, args), [self._row])[0]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return fetch(self._env, self._row, (*self._path, name))

    def __setattr__(self, name: str, value: Any) -> None:
        self._ask("set_at", (*self._path, name), value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._ask("call_at", self._path, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle or deep-copy the real object, rather than the proxy."""
        return pickle.loads, (self._ask("pickle_at", self._path),)

    def __repr__(self) -> str:
        return f"<{'.'.join(['env', *self._path])} of row {self._row}, in a worker>"


def fetch(env: Env, row: int, path: tuple[str, ...], *, calls_methods: bool = False) -> Any:
    """Return read-only data, or a proxy. ``calls_methods`` calls a method, as Gymnasium does."""
    (value,) = call_real_envs(env, RowCall("get_at", (path,)), [row])
    if not isinstance(value, LeftInPlace):
        return _read_only(value)
    stand_in = RemoteAttribute(env, row, path, value)
    return stand_in() if calls_methods and value.is_callable else stand_in
