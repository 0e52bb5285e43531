"""The base class of wrappers, which forward calls to another env."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchenv.core.env import Ending, Env, Observed, SourceCall, expect_env
from batchenv.core.info import InfoColumns
from batchenv.core.progress import Progress
from batchenv.core.saved import Saveable
from batchenv.core.traits import Traits
from batchenv.types import ValType


class Wrapper(Saveable, Env, changes=()):
    """An ``Env`` that forwards every call to ``self.env``. Override what should differ.

    A subclass may declare what it changes in the class keyword ``changes``, with any of
    ``"observations"``, ``"rewards"``, ``"boundaries"``, ``"infos"``, ``"actions"`` and ``"steps"``.
    Otherwise it is assumed to change everything that its overridden methods could. For example,
    overriding only ``observe`` makes ``ending().ob`` ``None``. To change observations, subclass
    ``MapOb``. To keep state, subclass ``StepWrapper``.

    >>> class Halved(Wrapper, changes="rewards"):
    ...     def observe(self):
    ...         rew, ob, first = self.env.observe()
    ...         return rew / 2, ob, first
    >>> from batchenv.testing import CountingEnv
    >>> env = Halved(CountingEnv(episode_len=1))
    >>> env.act([1])
    >>> env.observe()[0], env.ending().ob
    (array([0.5], dtype=float32), array([1]))
    """

    def __init__(
        self, env: Env, ob_space: ValType | None = None, ac_space: ValType | None = None
    ) -> None:
        expect_env(env, f"{type(self).__name__}'s env")
        super().__init__(
            env.ob_space if ob_space is None else ob_space,
            env.ac_space if ac_space is None else ac_space,
            env.num,
        )
        self.env = env

    def __repr__(self) -> str:
        return f"<{type(self).__name__} over {vars(self).get('env')!r}>"

    # The traits are worked out on first use, and again if `env` has been replaced.
    __traits = Traits()
    __traits_are_of: Env | None = None

    @property
    def _stack_traits(self) -> Traits:
        if getattr(self, "env", None) is not self.__traits_are_of:
            self._stack_traits = self._own_traits(
                self.env._stack_traits.under(self._declared.changes, self._declared.hides_last_ob)
            )
        return self.__traits

    @_stack_traits.setter
    def _stack_traits(self, traits: Traits) -> None:
        self.__traits = traits
        self.__traits_are_of = getattr(self, "env", None)

    def _own_traits(self, derived: Traits) -> Traits:
        """Return this layer's traits. Override it if those derived from ``changes`` are wrong."""
        return derived

    @property
    def _stack_progress(self) -> Progress:  # type: ignore[override]
        return self.env._stack_progress

    def observe(self) -> Observed:
        return self.env.observe()

    def act(self, ac: Any) -> None:
        self.env.act(ac)

    def ending(self) -> Ending:
        return self.env.ending()

    def get_info(self) -> list[dict[str, Any]]:
        return self.env.get_info()

    def callmethod(self, method: str, *args: Sequence[Any], **kwargs: Sequence[Any]) -> list[Any]:
        return self.env.callmethod(method, *args, **kwargs)

    def _call_source(self, call: SourceCall) -> list[Any]:
        if self.num != self.env.num:  # this wrapper's rows do not correspond to its env's
            return super()._call_source(call)
        return self.env._call_source(call)

    def _release(self) -> None:
        self.env.close()

    def _truncated(self) -> np.ndarray:
        return self.env._truncated()

    def _has_no_infos(self) -> bool:
        return self.env._has_no_infos()

    def _info_columns(self) -> InfoColumns | None:
        return self.env._info_columns()

    _may_have_state_methods = False  # a wrapper's `get_state` would be that of the inner env


def layers(env: Env) -> list[Env]:
    """Return ``env`` and everything that it wraps, outermost first."""
    return [env, *layers(env.env)] if isinstance(env, Wrapper) else [env]


def unwrap(env: Env) -> Env:
    """Return the env under all the wrappers."""
    return layers(env)[-1]
