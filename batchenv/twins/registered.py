"""The registry of users' twins, and the rule for when a subclass inherits its base's twin."""

from __future__ import annotations

import contextlib
import inspect
import pickle
from collections.abc import Collection
from typing import Any

import cloudpickle

from batchenv.envs.native.base import NativeEnv
from batchenv.errors import UsageError
from batchenv.twins.mujoco.task import MujocoTask
from batchenv.twins.real_envs import NoTwinError

TWINS: dict[type, Any] = {}  # by the real env's class

# The names that a subclass may define without affecting `step`. Python itself adds those on the
# last three lines.
_HARMLESS = frozenset(
    {"__init__", "metadata", "__repr__", "__str__", "__del__", "__getstate__", "__setstate__"}
    | {"__module__", "__qualname__", "__doc__", "__dict__", "__weakref__", "__annotations__"}
    | {"__parameters__", "__orig_bases__", "__abstractmethods__", "_abc_impl", "__slotnames__"}
    | {"__firstlineno__", "__static_attributes__", "__annotate_func__", "__annotations_cache__"}
)


def register(real_env: type, twin: Any) -> None:
    """Register ``twin`` to run in place of every env of the class ``real_env``.

    ``make``, ``vectorize_gym``, the adapters and ``batchenv exec`` then use it, provided that it
    gives the real env's results in a self-check.

    Args:
        real_env: A subclass of ``gymnasium.Env``.
        twin: A subclass of ``MujocoTask`` or of ``NativeEnv``. If the class has several tasks, pass
            a function that takes a real env and returns such a class, or raises ``NoTwinError``.
    """
    if not (isinstance(real_env, type) and hasattr(real_env, "unwrapped")):
        raise UsageError(f"real_env must be a subclass of gymnasium.Env; got {real_env!r:.100}")
    if not inspect.isfunction(twin):
        expect_twin_class(twin)
    TWINS[real_env] = twin


def has_a_users_twin(kind: Any) -> bool:
    return not TWINS.keys().isdisjoint(getattr(kind, "__mro__", ()))


class TwinsForWorkers:
    """Registers the user's twins in whichever process unpickles it.

    Pickle it along with the function that builds envs in a worker, since a worker does not run the
    user's program. A twin that cannot be pickled is skipped.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        packed = []
        for pair in TWINS.items():
            with contextlib.suppress(Exception):
                packed.append(cloudpickle.dumps(pair))
        return _register_all, (packed,)


def _register_all(packed: list[bytes]) -> TwinsForWorkers:
    for data in packed:
        with contextlib.suppress(Exception):
            TWINS.setdefault(*pickle.loads(data))
    return TwinsForWorkers()


def expect_twin_class(twin: Any) -> None:
    if not (isinstance(twin, type) and issubclass(twin, MujocoTask | NativeEnv)):
        raise UsageError(f"a twin must be a subclass of MujocoTask or NativeEnv; got {twin!r:.100}")


def expect_same_step(kind: type, base: type, may_override: Collection[str]) -> None:
    """Raise ``NoTwinError`` if ``kind`` overrides a member of ``base`` not in ``may_override``."""
    for own in (each for each in kind.__mro__ if each not in base.__mro__):
        for name, member in vars(own).items():
            if name in _HARMLESS or name in may_override:
                continue
            # A property with a setter can intercept an attribute that the base class assigns.
            is_a_hook = name.startswith("__") or getattr(member, "fset", None) is not None
            if is_a_hook or hasattr(base, name):
                raise NoTwinError(f"{own.__name__} overrides {name} of {base.__name__}")
