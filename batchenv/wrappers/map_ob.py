"""Wrappers that transform observations, the last ones of episodes included."""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.env import Ending, Env, Wrapper
from batchenv.errors import UsageError
from batchenv.types import DictType


class MapOb(Wrapper):
    """The base of wrappers that change observations. A subclass defines ``map_ob``.

    >>> from batchenv.testing import CountingEnv
    >>> class Doubled(MapOb):
    ...     def map_ob(self, ob):
    ...         return 2 * ob
    >>> env = Doubled(CountingEnv(episode_len=1))
    >>> env.act([0])
    >>> env.observe()[1], env.ending().ob
    (array([0]), array([2]))
    """

    def map_ob(self, ob: Any) -> Any:
        """A transformed batch. It may be called any number of times, and must not change ``ob``."""
        raise NotImplementedError(f"{type(self).__name__} must define map_ob(ob)")

    def observe(self) -> tuple[np.ndarray, Any, np.ndarray]:
        rew, ob, first = self.env.observe()
        return rew, self.map_ob(ob), first

    def ending(self) -> Ending:
        truncated, ob = self.env.ending()
        return Ending(truncated, None if ob is None else self.map_ob(ob))


class ExtractDictObWrapper(MapOb):
    """Observes one key of a dict observation."""

    def __init__(self, env: Env, key: Any) -> None:
        if not isinstance(env.ob_space, DictType) or key not in env.ob_space:
            raise UsageError(f"the observation space {env.ob_space} has no key {key!r}")
        super().__init__(env, ob_space=env.ob_space[key])
        self._key = key

    def map_ob(self, ob: Any) -> Any:
        return ob[self._key]
