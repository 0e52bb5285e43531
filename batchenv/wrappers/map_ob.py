"""Wrappers that transform observations, the last ones of episodes included."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable
from typing import Any, TypeAlias

import cloudpickle
import numpy as np

from batchenv.core.env import Ending, Env, expect_env
from batchenv.core.layout import Layout
from batchenv.core.wrapper import Wrapper
from batchenv.errors import UsageError
from batchenv.types import (
    DictType,
    ObjectType,
    TensorType,
    TupleType,
    ValType,
    map_space,
    tensor_of,
)

# What a leaf's space becomes, and the function that maps a batch of it.
LeafMap: TypeAlias = tuple[TensorType, Callable[[np.ndarray], np.ndarray]]


class MapOb(Wrapper, changes="observations"):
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
        """Return the transformed batch. This may be called many times; do not modify ``ob``."""
        raise NotImplementedError(f"{type(self).__name__} must define map_ob(ob)")

    def observe(self) -> tuple[np.ndarray, Any, np.ndarray]:
        rew, ob, first = self.env.observe()
        return rew, self.map_ob(ob), first

    def ending(self) -> Ending:
        truncated, ob = self.env.ending()
        return Ending(truncated, None if ob is None else self.map_ob(ob))

    def _state_settings(self) -> dict[str, Any]:
        return {}


class ExtractDictObWrapper(MapOb):
    """Replaces a dict observation with the value of one of its keys."""

    def __init__(self, env: Env, key: Any) -> None:
        expect_env(env, "env")
        if not isinstance(env.ob_space, DictType) or key not in env.ob_space:
            raise UsageError(f"the observation space {env.ob_space} has no key {key!r}")
        super().__init__(env, ob_space=env.ob_space[key])
        self._key = key

    def map_ob(self, ob: Any) -> Any:
        return ob[self._key]

    def _state_settings(self) -> dict[str, Any]:
        return {"key": self._key}


class Vision(MapOb):
    """Keeps only the pixels: the one image in a dict, or an observation that is itself an image."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        space = env.ob_space
        children = dict(space.items()) if isinstance(space, DictType) else {None: space}
        keys = [key for key, child in children.items() if len(getattr(child, "shape", ())) > 1]
        keys = [key for key in keys if key in ("vision", "rgb")] or keys
        if len(keys) != 1:
            raise UsageError(f"Vision needs one image in the observation; it is {space}")
        self._key = keys[0]
        self.ob_space = children[keys[0]]

    def map_ob(self, ob: Any) -> Any:
        return ob if self._key is None else ob[self._key]


class TransformObservation(MapOb):
    """Replaces observations with ``func(ob)``. ``func`` maps a whole batch, and must not modify it.

    Without ``ob_space``, the shapes and dtypes are inferred from one result, and there are no
    bounds.

    >>> from batchenv.testing import CountingEnv
    >>> TransformObservation(CountingEnv(2), lambda ob: {"half": ob / 2}).ob_space
    <DictType: Dict(half=R[])>
    """

    def __init__(
        self, env: Env, func: Callable[[Any], Any], ob_space: ValType | None = None
    ) -> None:
        super().__init__(env, ob_space=ob_space)
        self._func = func
        result = func(env.observe()[1])
        if ob_space is None:
            self.ob_space = _space_of(result)
        layout = Layout(self.ob_space, "the result of func")
        for leaf, value in zip(layout.leaves, layout.flatten(result), strict=True):
            leaf.fit(value, self.num)

    def map_ob(self, ob: Any) -> Any:
        return self._func(ob)

    def _state_settings(self) -> dict[str, Any]:
        return {"func": self._func}


def _space_of(batch: Any) -> ValType:
    if isinstance(batch, dict):
        return DictType({key: _space_of(value) for key, value in batch.items()})
    if isinstance(batch, tuple):
        return TupleType(*map(_space_of, batch))
    array = np.asarray(batch)
    return ObjectType() if array.dtype == object else tensor_of(array.dtype, array.shape[1:])


class _ByValue:
    """Pickles as the function that it holds, even if that was defined in another function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self._function, functools.partial):
            return functools.partial, (self._function,)
        return pickle.loads, (cloudpickle.dumps(self._function),)


class LeafMaps:
    """Maps the tensors of ``space`` for which ``plan`` gives a map, and passes the others on."""

    def __init__(
        self, space: ValType, name: str, plan: Callable[[TensorType], LeafMap | None], needs: str
    ) -> None:
        self.layout = Layout(space, name)
        self._maps: list[Callable[[np.ndarray], np.ndarray] | None] = []

        def visit(leaf: ValType) -> ValType:
            planned = plan(leaf) if isinstance(leaf, TensorType) else None
            self._maps.append(None if planned is None else planned[1])
            return leaf if planned is None else planned[0]

        self.space = map_space(visit, space)
        if not any(self._maps):
            raise UsageError(f"{needs}; the {name} space is {space}")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_maps": [f and _ByValue(f) for f in self._maps]}

    def of_batch(self, batch: Any) -> Any:
        return self(self.layout.flatten(batch))

    def __call__(self, leaves: list[Any]) -> Any:
        if self.layout.is_leaf:
            return self._maps[0](leaves[0])  # type: ignore[misc]
        pairs = zip(self._maps, leaves, strict=True)
        return self.layout.build([leaf if f is None else f(leaf) for f, leaf in pairs])
