"""Selects the info keys that a step in JAX returns. Their shapes must be known in advance."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.core.env import Env
from batchenv.errors import UsageError
from batchenv.interop.vector_infos import get_info_arrays

Path = tuple[str, ...]
_EPISODE = {"r": float, "l": int, "t": float}  # as in `EpisodeStatistics` and Gymnasium


class InfoKeys:
    """The info keys to return. ``wanted`` is a list of keys, or a nested dict of their dtypes."""

    def __init__(self, env: Env, wanted: Sequence[str] | Mapping[str, Any]) -> None:
        if not isinstance(wanted, list | tuple | Mapping):
            raise UsageError(f"info must be a list of keys, such as ['success']; got {wanted!r}")
        self._env = env
        # A key given without a dtype must be in the first step's info. This catches misspellings.
        self._unseen = [] if isinstance(wanted, Mapping) else [x for x in wanted if x != "episode"]
        if not isinstance(wanted, Mapping):
            example = env.get_info()[0] if wanted else {}
            example = {
                **example.get("reset_info", {}),
                **{x: example[x] for x in wanted if x in example},
            }
            wanted = {key: _kind_like(key, example.get(key)) for key in wanted}
        self.kinds: dict[Path, np.dtype] = dict(_flattened(wanted, ()))

    def outputs(self) -> list[Any]:
        num = self._env.num
        return [(_name(path), (num, *x.shape), x.base) for path, x in self.kinds.items()]

    def values(self) -> list[np.ndarray]:
        infos = get_info_arrays(self._env)
        for key in (key for key in self._unseen if key not in infos):
            known = [name for name in infos if not str(name).startswith("_")]
            raise UsageError(
                f"the first step's info has no {key!r}; its keys are {known}. If only some steps "
                f"have that key, give its dtype, as in info={{{key!r}: float}}"
            )
        self._unseen = []
        return [self._column(infos, path, kind) for path, kind in self.kinds.items()]

    def _column(self, infos: Any, path: Path, kind: np.dtype) -> np.ndarray:
        column = np.full(
            (self._env.num, *kind.shape), np.nan if kind.base.kind == "f" else 0, kind.base
        )
        for key in path:
            if not isinstance(infos, dict) or key not in infos:
                return column
            mask, infos = infos[f"_{key}"], infos[key]
        values = np.asarray(infos)
        # NumPy's booleans are stored in object arrays.
        if values.dtype.hasobject and not isinstance(infos, dict):
            given = np.array(values[mask].tolist())
        else:
            given = values[mask] if values.ndim else values
        if given.dtype.kind in "biuf" and given.shape[1:] == kind.shape:
            column[mask] = given
            if kind.base.kind == "f" or np.array_equal(column[mask], given):
                return column
        raise UsageError(
            f"{_name(path)} must be {kind}; got {given!r:.100}. Give a numeric key's dtype, and "
            f"its shape if it has one, as in info={{{path[0]!r}: (np.float32, (3,))}}"
        )

    def tree(self, leaves: Sequence[Any]) -> dict[str, Any]:
        tree: dict[str, Any] = {}
        for (*parents, key), leaf in zip(self.kinds, leaves, strict=True):
            branch = tree
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[key] = leaf
        return tree


def _kind_like(key: str, example: Any) -> Any:
    """Return the dtype, and any shape, for an info key with this example value.

    Every scalar number becomes a float, since an int in a reset's info is often a float in a
    step's.
    """
    if isinstance(example, np.ndarray) and example.ndim and example.dtype.kind in "biuf":
        return example.dtype, example.shape
    if isinstance(example, bool | np.bool_):
        return bool
    return _EPISODE if key == "episode" else float


def _flattened(wanted: Mapping[str, Any], parents: Path) -> Any:
    for key, kind in wanted.items():
        if isinstance(kind, Mapping):
            yield from _flattened(kind, (*parents, key))
            continue
        try:
            dtype = np.dtype(kind)
        except TypeError:
            dtype = np.dtype(object)
        if dtype.base.kind not in "biuf":
            raise UsageError(f"{_name((*parents, key))} needs a dtype of numbers; got {kind!r}")
        yield (*parents, key), dtype


def _name(path: Path) -> str:
    return "info" + "".join(f"[{key!r}]" for key in path)
