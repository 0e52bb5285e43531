"""The base of layers that pass calls on to another env."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchenv.core.env import Ending, Env, Observed, expect_env
from batchenv.core.progress import Progress
from batchenv.types import ValType


class Wrapper(Env, changes=()):
    """An ``Env`` that passes every call on to ``self.env``. Override what should differ.

    A subclass may say what it changes, with any of ``"observations"``, ``"rewards"``,
    ``"boundaries"``, ``"infos"``, ``"actions"`` and ``"steps"``. One that does not is taken to
    change all that its methods could, so overriding ``observe`` alone makes ``ending().ob``
    ``None``. To change observations, subclass ``MapOb``; to keep state, ``StepWrapper``.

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
        self._traits = env._traits.under(self._changes, self._hides_last_ob)

    @property
    def _progress(self) -> Progress:  # type: ignore[override]
        return self.env._progress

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

    def _release(self) -> None:
        self.env.close()

    def _truncated(self) -> np.ndarray:
        return self.env._truncated()

    def _has_no_infos(self) -> bool:
        return self.env._has_no_infos()


def layers(env: Env) -> list[Env]:
    """``env`` and everything that it wraps, outermost first."""
    return [env, *layers(env.env)] if isinstance(env, Wrapper) else [env]


def unwrap(env: Env) -> Env:
    """The env under all the wrappers."""
    return layers(env)[-1]
